import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook
from typer.testing import CliRunner

import holo
from holo.cli.main import app


@pytest.fixture(scope="module")
def unlabelled_result(parcels, clean_quickly):
    return clean_quickly(parcels[0], key="order_id")


@pytest.fixture(scope="module")
def labelled_result(parcels, unlabelled_result, clean_quickly):
    rows = unlabelled_result.questions["_row"][:8]
    return clean_quickly(parcels[0], key="order_id", labels=parcels[1].iloc[rows].assign(_row=rows.tolist()))


def test_answered_questions_yield_rewrites_for_systematic_errors(parcels, unlabelled_result, labelled_result):
    dirty, clean = parcels
    rewritten_columns = ["grams", "courier"]
    assert unlabelled_result.table[rewritten_columns].equals(dirty[rewritten_columns])
    assert labelled_result.table[rewritten_columns].equals(clean[rewritten_columns])
    assert not (labelled_result.table.fillna("") != clean)[dirty == clean].any().any()
    reasons = labelled_result.cells.query("kind == 'rewrite' and column == 'courier'")["reason"]
    assert reasons.str.contains("write a repeated ' once").all()
    assert set(rewritten_columns) <= set(
        labelled_result.realizer.rewrites.query("probability > 0.8")["column"]
    )
    assert (labelled_result.cells["p_suggestion"] <= labelled_result.cells["p_error"]).all()
    assert (
        labelled_result.posterior.groupby(["row", "column"])["probability"].sum().between(0.999, 1.001).all()
    )


def test_questions_exclude_labelled_rows(unlabelled_result, labelled_result):
    assert len(labelled_result.questions) == labelled_result.questions["_row"].nunique() == 20
    assert not set(labelled_result.questions["_row"]) & set(unlabelled_result.questions["_row"][:8])


def test_saved_model_applies_rewrites_independently_of_batch(parcels, labelled_result, tmp_path):
    labelled_result.save(tmp_path / "model.holo")
    cleaner, dirty = holo.load(tmp_path / "model.holo"), parcels[0]
    assert cleaner.transform(dirty).equals(labelled_result.table)
    assert cleaner.transform(dirty[40:43]).equals(labelled_result.table[40:43])
    new_rows = dirty[:60].assign(order_id="new", quantity="7", grams="9999 g")
    assert cleaner.adapt(new_rows).table["grams"].eq("9999").all()


def test_labels_override_model_predictions(parcels, unlabelled_result, clean_quickly, tmp_path):
    dirty, repairs = parcels[0], unlabelled_result.cells.query("action == 'repaired' and kind == 'typo'")
    confirmed, rejected, corrected = (repairs.iloc[index] for index in range(3))
    unflagged_rows = dirty.index.difference(unlabelled_result.cells["row"])[:2]
    labels = pd.DataFrame(
        [
            (confirmed["row"], confirmed["column"], confirmed["observed"], "is"),
            (rejected["row"], rejected["column"], rejected["suggestion"], "is_not"),
            (corrected["row"], corrected["column"], "Something else", "is"),
            (unflagged_rows[0], "state", dirty["state"][unflagged_rows[0]], "is_not"),
            (unflagged_rows[1], "order_id", "changed", "is"),
        ],
        columns=["row", "column", "value", "verdict"],
    )
    result = clean_quickly(dirty, key="order_id", labels=labels)
    result.save(tmp_path / "model.holo")
    for scored in (result, holo.load(tmp_path / "model.holo").inspect(dirty)):
        cells = scored.cells.set_index(["row", "column"])
        assert (confirmed["row"], confirmed["column"]) not in cells.index
        assert scored.table[rejected["column"]][rejected["row"]] != rejected["suggestion"]
        assert scored.table[corrected["column"]][corrected["row"]] == "Something else"
        assert cells["p_error"][unflagged_rows[0], "state"] == 1
        assert scored.table["order_id"].equals(dirty["order_id"])
    assert "'order_id' is a key" in result.notes[0]


def test_label_applies_to_only_one_of_identical_rows(clean_quickly, tmp_path):
    frame = pd.DataFrame({"size": ["S", "L"] * 30, "gift": ["no", "no", "yes"] * 20})
    result = clean_quickly(frame, labels=pd.DataFrame({"_row": [0], "gift": ["yes"]}))
    assert np.flatnonzero(result.table["gift"] != frame["gift"]).tolist() == [0]
    result.save(tmp_path / "model.holo")
    assert holo.load(tmp_path / "model.holo").transform(frame).equals(frame)


def test_corrupt_applies_learned_rewrites_and_rates(parcels, labelled_result):
    clean = parcels[1]
    noisy = holo.corrupt(clean, labelled_result.realizer, seed=1)
    assert noisy.equals(holo.corrupt(clean, labelled_result.realizer, seed=1))
    assert noisy["order_id"].equals(clean["order_id"])
    assert (noisy["grams"] == clean["grams"] + " g").mean() > 0.9
    assert (noisy["courier"] == "O''Neil").sum() > 10
    error_rates = (noisy.fillna("") != clean)[["customer", "city", "product"]].mean()
    assert error_rates.to_numpy() == pytest.approx(
        labelled_result.realizer.rates.sum(axis=1)[error_rates.index], abs=0.025
    )
    assert holo.corrupt(clean, labelled_result.realizer, rate=0).equals(clean)
    with pytest.raises(holo.InputError, match="lacks columns"):
        holo.corrupt(clean.drop(columns="city"), labelled_result.realizer)


def test_clean_command_learns_from_answered_workbook(parcels, tmp_path, monkeypatch):
    def run_command(line):
        invocation = CliRunner().invoke(app, line.split())
        assert invocation.exit_code == 0, invocation.output
        return invocation.stdout

    dirty, clean = parcels
    monkeypatch.chdir(tmp_path)
    dirty.to_csv("dirty.csv", index=False)
    clean.to_csv("clean.csv", index=False)
    command = "clean dirty.csv --key order_id --set trainer.steps=5 --set inference.rounds=1"
    assert "answer out/questions.xlsx" in run_command(command)
    workbook = load_workbook("out/questions.xlsx")
    header, *rows = workbook.active.iter_rows(max_row=6)
    for cells in rows:
        cells_by_name = dict(zip((cell.value for cell in header), cells, strict=True))
        assert any(cell.fill.fill_type for cell in cells)
        for name, value in {**clean.iloc[int(cells_by_name["_row"].value)], "_checked": "yes"}.items():
            cells_by_name[name].value = value
    workbook.save("out/questions.xlsx")
    answered_bytes = (tmp_path / "out/questions.xlsx").read_bytes()

    dirty.sample(frac=1, random_state=0).to_csv("dirty.csv", index=False)
    assert "Learned for grams" in run_command(f"{command} --labels out/questions.xlsx")
    assert (tmp_path / "out/questions.xlsx").read_bytes() == answered_bytes
    cleaned = pd.read_csv("out/cleaned.csv", dtype=str).sort_values("order_id")
    assert cleaned["grams"].tolist() == clean.sort_values("order_id")["grams"].tolist()
    assert "grams" in pd.read_csv("out/rewrites.csv")["column"].tolist()
    evaluation = run_command("evaluate out --truth clean.csv")
    assert "Without the labelled rows" in evaluation
    assert "Wrong cells that both detectors find" in evaluation


def test_dedupe_repairs_cells_from_duplicate_rows(clean_quickly, tmp_path):
    rng = np.random.default_rng(0)
    syllables = ["ka", "lor", "mi", "den", "sa", "tur", "vo", "bel", "ne", "rix"]
    names = {
        name: list(map("".join, rng.choice(syllables, (150, 4))))
        for name in ("first", "last", "street", "town")
    }
    clean = pd.concat([pd.DataFrame(names)] * 3, ignore_index=True)
    dirty = clean.mask(rng.random(clean.shape) < 0.08, clean.map(lambda text: text[:2] + text[3:]))
    result = clean_quickly(dirty, dedupe=True)
    assert (result.table != clean).sum().sum() < 0.3 * (dirty != clean).sum().sum()
    assert result.cells["reason"].str.contains("cluster of duplicates").any()
    result.save(tmp_path / "model.holo")
    assert holo.load(tmp_path / "model.holo").transform(dirty[:100]).equals(result.table[:100])


def test_questions_handle_columns_with_reserved_names(clean_quickly):
    frame = pd.DataFrame({"_row": ["7", "8"] * 20, "_checked": "no", "size": ["S", "L"] * 20})
    answers = clean_quickly(frame).questions[:2].assign(_checked="yes", size="M")
    repaired = clean_quickly(frame, labels=answers).cells.query("kind == 'label'")
    assert set(zip(repaired["row"], repaired["column"], strict=True)) == {
        (row, "size") for row in answers["_row"]
    }
