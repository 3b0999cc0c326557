import logging
import signal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch

import holo
from holo import progress

CITIES = [("Chicago", 60608), ("Boston", 2134), ("Denver", 80203), ("Seattle", 98101), ("Austin", 78701)]


def make_cities(has_typo):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame([CITIES[row % 5] for row in range(200)], columns=["city", "zip"])
    frame.loc[10, "city"] = "Chicgo" if has_typo else "Chicago"
    return frame.assign(weight=rng.normal(50, 5, 200).round(1))


def add_extension_dtypes(frame):
    return frame.astype({"city": pd.CategoricalDtype([*dict(CITIES), "Chicgo"]), "zip": "Int64"}).assign(
        day=pd.date_range("2024-01-01", periods=200, tz="Europe/Berlin"),
        mixed=pd.Series([1, "two", None, 4.5] * 50, dtype=object),
        paid=pd.array([True, False, None, True] * 50, "boolean"),
    )


CONVERTERS = {
    "typed": lambda frame: add_extension_dtypes(frame).set_axis([7, 3] * 100),
    "labels": lambda frame: frame.set_axis([0, ("a", "b"), 0], axis=1).set_axis(list("ab") * 100),
    "levels": lambda frame: pd.concat({"outer": pd.concat({"x": frame}, axis=1)}),
    "polars": pl.from_pandas,
    "arrow": pa.Table.from_pandas,
    "numpy": lambda frame: frame.to_numpy(object),
}


def is_equal(left, right):
    if isinstance(left, pd.DataFrame):
        pd.testing.assert_frame_equal(left, right)
        return True
    return type(left) is type(right) and (
        np.array_equal(left, right) if isinstance(left, np.ndarray) else left.equals(right)
    )


@pytest.mark.parametrize("table_type", CONVERTERS)
def test_clean_preserves_table_type_and_does_not_modify_input(table_type, fast_settings):
    frame = CONVERTERS[table_type](make_cities(has_typo=True))
    assert is_equal(
        holo.clean(frame, settings=fast_settings).table, CONVERTERS[table_type](make_cities(has_typo=False))
    )
    assert is_equal(frame, CONVERTERS[table_type](make_cities(has_typo=True)))


def test_table_differs_from_input_only_in_repaired_cells(orders, result):
    rows, columns = np.nonzero((result.table != orders.dirty).to_numpy())
    repaired = result.cells[result.cells["action"] == "repaired"]
    assert set(zip(rows, orders.dirty.columns[columns], strict=True)) == set(
        zip(repaired["row"], repaired["column"], strict=True)
    )
    assert len(repaired) == result.counts["corrected"] + result.counts["filled"]
    assert (result.table != orders.clean).sum().sum() < (orders.dirty != orders.clean).sum().sum() / 3
    assert result.cells["order_id"].tolist() == orders.dirty["order_id"][result.cells["row"]].tolist()


def test_result_is_independent_of_chunk_size(orders, result, fast_settings):
    second_result = holo.clean(
        orders.dirty, key="order_id", settings=fast_settings | {"inference.chunk_cells": 1500}
    )
    pd.testing.assert_frame_equal(second_result.cells, result.cells)


def test_result_rules_are_accepted_as_input(orders, result, fast_settings, tmp_path):
    assert any(rule.startswith("learned sku -> product") for rule in result.rules)
    (tmp_path / "rules.txt").write_text("\n".join(result.rules[1:]))
    rules = [result.rules[0], str(tmp_path / "rules.txt")]
    second_result = holo.clean(orders.dirty, rules, key="order_id", settings=fast_settings)
    assert {rule.partition("  #")[0] for rule in result.rules} <= {
        rule.partition("  #")[0] for rule in second_result.rules
    }


def test_read_only_column_is_flagged_but_not_changed(fast_settings):
    frame = make_cities(has_typo=True).set_axis(range(3), axis=1)
    result = holo.clean(frame, read_only=0, settings=fast_settings)
    assert result.table.equals(frame)
    (cell,) = result.cells[result.cells["column"] == "0"].itertuples()
    assert (cell.row, cell.suggestion, cell.action) == (10, "Chicago", "flagged")
    assert "read-only" in cell.reason


def test_key_and_ignored_columns_are_not_stored_in_model(fast_settings, tmp_path):
    frame = make_cities(has_typo=True).assign(id=[f"KEY{row}" for row in range(200)], remark="confidential")
    result = holo.clean(frame, "unique id", key="id", ignore=["remark"], settings=fast_settings)
    result.save(tmp_path / "model.holo")
    model_bytes = (tmp_path / "model.holo").read_bytes()
    assert b"Chicago" in model_bytes and b"KEY" not in model_bytes and b"confidential" not in model_bytes
    assert result.notes == []


def test_rule_on_key_is_applied_and_the_saved_model_recognizes_its_values(fast_settings, tmp_path):
    cities = ["Austin", "Boston", "Denver", "Madison"]
    frame = pd.DataFrame([(f"KEY{row % 12}", cities[row % 4]) for row in range(72)], columns=["id", "city"])
    frame.loc[71, "id"] = "KEY11 "  # a normalizer would store both forms
    dirty = frame.assign(city=["Boston", *frame["city"][1:]])
    result = holo.clean(dirty, "id -> city", key="id", settings=fast_settings)
    assert result.table.equals(frame)
    for _ in range(2):
        result.save(tmp_path / "model.holo")
        assert b"KEY" not in (tmp_path / "model.holo").read_bytes()
        result = holo.load(tmp_path / "model.holo").adapt(dirty[:3])
        assert result.table.equals(frame[:3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frame": "orders.csv"}, "A path is not a table"),
        ({"key": "cty"}, "Did you mean 'city'"),
        ({"ignore": ["city", "zip", "weight"]}, "Leave at least one"),
        ({"types": {"zip": int}}, "not a column type"),
        ({"rules": ["zip -> city", "zip -> cty"]}, r"rules\[1\], line 1, position 8.*'city'"),
        ({"rules": "absent.txt"}, "Cannot read the rules file"),
        ({"settings": {"steps": 5}}, "Did you mean 'trainer.steps'"),
        ({"min_confidence": 80}, "at most 1"),
        ({"device": "gpu"}, "auto, cpu or cuda"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    with pytest.raises(holo.InputError, match=message):
        holo.clean(**{"frame": make_cities(has_typo=False)} | arguments)


def test_clean_does_not_change_process_state(fast_settings, result, tmp_path, monkeypatch, capfd):
    def get_process_state():
        loggers = map(logging.getLogger, ("", "pytorch_lightning", "lightning_fabric"))
        return (
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            [(logger.level, list(logger.handlers)) for logger in loggers],
            torch.get_rng_state().tolist(),
        )

    monkeypatch.chdir(tmp_path)
    before = get_process_state()
    holo.clean(make_cities(has_typo=True), settings=fast_settings, progress=False)
    assert get_process_state() == before
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_clean_works_in_inference_mode(fast_settings):
    with torch.inference_mode():
        assert holo.clean(make_cities(has_typo=True), settings=fast_settings).table["city"][10] == "Chicago"


def test_progress_prints_lines_without_terminal(monkeypatch, capsys):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    list(progress.StageTracker(True).track_progress("short", range(2)))
    monkeypatch.setattr(progress, "PROGRESS_LINE_INTERVAL_SECONDS", 0)
    list(progress.StageTracker(False).track_progress("hidden", range(2)))
    assert capsys.readouterr().err == ""
    list(progress.StageTracker(True).track_progress("rows", range(2)))
    assert "s: rows 1/2\n" in capsys.readouterr().err
