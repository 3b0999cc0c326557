"""Rewrites are learned from a few labelled rows of tables whose errors are systematic."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holo.datasets.generators import make_orders
from holo.intension.hyperparameters import PurityHyperparameters
from holo.io.dataframes import read_frame
from holo.realizer.hyperparameters import EnumerationHyperparameters, RealizerHyperparameters
from holo.realizer.synthesis.enumeration import synthesize_programs
from holo.realizer.synthesis.learning import learn_rewrites
from holo.realizer.synthesis.programs import ConstantProgram, ReplaceProgram
from holo.realizer.synthesis.rewrites import EncodedRows, apply_rewrites, summarize_rewrites
from holo.table.formats import ValueFormat
from holo.table.vocabulary import NULL_CODE, build_vocabulary

ROW_COUNT = 600


@pytest.fixture(scope="module")
def clean():
    rng, orders = np.random.default_rng(0), make_orders(ROW_COUNT, 2).clean
    digits = pd.Series(rng.integers(2_000_000_000, 9_999_999_999, ROW_COUNT)).astype(str)
    return orders[["customer", "city", "state", "zip", "category", "ordered_on", "unit_price"]].assign(
        phone=digits.str.replace(r"(...)(...)(....)", r"\1-\2-\3", regex=True),
        grams=rng.integers(200, 4000, ROW_COUNT).astype(str),
        note=rng.choice(["", "fragile", "urgent"], ROW_COUNT),
        buyer=orders["customer"].str.split().str[0] + " " + orders["city"].str.split().str[-1],
    )


def learn_and_apply(dirty, clean, rows, columns=slice(None)):
    """Return the rewritten table, the mask of flagged cells, the rewrites and their summary."""
    vocabulary, all_codes = build_vocabulary(read_frame(pd.concat([dirty, clean])).table)
    codes, label_codes = all_codes[: len(dirty)], np.full(dirty.shape, NULL_CODE)
    label_codes[rows, columns] = all_codes[len(dirty) :][rows, columns]
    value_counts = np.bincount(codes.flatten(), minlength=len(vocabulary))
    rewrites = learn_rewrites(
        vocabulary,
        codes,
        label_codes,
        range(dirty.shape[1]),
        value_counts,
        0,
        PurityHyperparameters(),
        RealizerHyperparameters(),
    )
    result, is_flagged = dirty.to_numpy(object, copy=True), np.zeros(dirty.shape, bool)
    if not rewrites:
        return result, is_flagged, rewrites, None
    predictions = apply_rewrites(
        rewrites, EncodedRows(vocabulary, codes, value_counts, RealizerHyperparameters())
    )
    confident, flagged = (
        predictions[predictions["p_text"] >= RealizerHyperparameters().rewrites.apply_threshold],
        predictions[predictions["p_error"] >= 0.5],
    )
    result[confident["row"], confident["column"]] = confident["text"]
    is_flagged[flagged["row"], flagged["column"]] = True
    return result, is_flagged, rewrites, summarize_rewrites(rewrites, vocabulary)


def make_date_formatter(date_format):
    return lambda rows: pd.to_datetime(rows["ordered_on"]).dt.strftime(date_format)


SYSTEMATIC_ERRORS = {
    "a unit": {"grams": lambda rows: rows["grams"] + np.resize([" g", "g", " grams"], len(rows))},
    "a currency": {"unit_price": lambda rows: "USD " + rows["unit_price"]},
    "another scale": {"grams": lambda rows: (rows["grams"].astype(int) * 1000).astype(str)},
    "no separators": {"phone": lambda rows: rows["phone"].str.replace("-", "")},
    "other separators": {"phone": lambda rows: "(" + rows["phone"].str.replace("-", ") ", n=1)},
    "day first": {"ordered_on": make_date_formatter("%d.%m.%Y")},
    "unpadded make_date_formatter": {"ordered_on": make_date_formatter("%-m/%-d/%y")},
    "named months": {"ordered_on": make_date_formatter("%d %b %Y")},
    "capitals": {"city": lambda rows: rows["city"].str.upper()},
    "stray spaces": {"category": lambda rows: rows["category"] + " "},
    "last name first": {"buyer": lambda rows: rows["buyer"].str.replace(r"(.*) (.*)", r"\2, \1", regex=True)},
    "a placeholder": {"note": lambda rows: rows["note"].replace("", "n/a")},
    "lost zeros": {"zip": lambda rows: rows["zip"].str.lstrip("0")},
    "an abbreviation": {"category": lambda rows: rows["category"].replace("Technology", "Tech")},
    "a moved word": {"city": lambda rows: rows["city"] + " " + rows["state"], "state": lambda rows: ""},
}


@pytest.mark.parametrize("error_name", SYSTEMATIC_ERRORS)
def test_systematic_error_is_learned_from_few_rows(clean, error_name):
    rng = np.random.default_rng(1)
    is_corrupted, dirty = rng.random(ROW_COUNT) < 0.3, clean.copy()
    for name, corrupt in SYSTEMATIC_ERRORS[error_name].items():
        dirty.loc[is_corrupted, name] = corrupt(clean[is_corrupted])
    is_error = (dirty != clean).to_numpy()
    rows = [
        *rng.permutation(np.flatnonzero(is_error.any(1)))[:5],
        *rng.permutation(np.flatnonzero(~is_corrupted))[:7],
    ]
    result, _, rewrites, _ = learn_and_apply(dirty, clean, rows)
    is_correct = result == clean.to_numpy()
    assert is_correct[is_error].mean() > 0.9
    assert is_correct[~is_error].all()
    assert rewrites[0].error_rate == pytest.approx(is_error[:, rewrites[0].column].mean(), rel=0.2)


def test_corruption_program_reproduces_error(clean):
    dirty = clean.assign(ordered_on=make_date_formatter("%d.%m.%Y")(clean))
    (rewrite,) = learn_and_apply(dirty, clean, [0, 1, 2, 3])[2]
    assert rewrite.corruption_program.transform_texts(
        pa.array(["1999-12-31"], pa.large_string())
    ).to_pylist() == ["31.12.1999"]


def test_a_blank_is_filled_from_another_column(clean):
    clean = clean.assign(billed_to=clean["customer"])
    dirty = clean.assign(billed_to=clean["billed_to"].mask(clean.index % 4 == 0, ""))
    result, *_, table = learn_and_apply(dirty, clean, [0, 1, 2, 4, 8])
    assert (result == clean.to_numpy()).all()
    assert table["rewrite"][0] == "take the value of customer"


def test_copied_cell_is_flagged_and_not_changed(clean):
    clean = clean.assign(
        born=(pd.to_datetime(clean["ordered_on"]) - pd.to_timedelta(clean.index + 1, "D")).astype(str)
    )
    dirty = clean.assign(born=clean["born"].mask(clean.index % 20 == 0, clean["ordered_on"]))
    result, is_flagged, *_ = learn_and_apply(dirty, clean, [0, 1, 2, 20])
    assert (result == dirty.to_numpy()).all()
    assert (is_flagged == (dirty != clean).to_numpy()).all()


def test_rewrite_transfers_to_unlabelled_column(clean):
    clean = clean.assign(buyer="O'" + clean["buyer"], city=clean["city"].replace("Denver", "Coeur d'Alene"))
    dirty = clean.apply(lambda cells: cells.str.replace("'", "''"))
    result, *_ = learn_and_apply(dirty, clean, np.flatnonzero(clean["city"] == "Chicago")[:3])
    assert (result == clean.to_numpy()).all()


def test_one_label_corrects_conflicting_group(clean):
    dirty = clean.copy()
    rows = np.flatnonzero(clean["city"] == "Chicago")
    dirty.loc[rows[::2], "state"] = "TX"
    result, *_ = learn_and_apply(dirty, clean, rows[:1])
    assert (result == clean.to_numpy()).all()


@pytest.mark.parametrize("seed", range(4))
def test_random_errors_yield_no_harmful_rewrites(seed):
    example = make_orders(ROW_COUNT, seed)
    dirty, clean = example.dirty.drop(columns="order_id"), example.clean.drop(columns="order_id")
    is_error = (dirty != clean).to_numpy()
    result, is_flagged, *_ = learn_and_apply(dirty, clean, np.flatnonzero(is_error.any(1))[:25])
    assert (result == clean.to_numpy())[~is_error].all()
    assert (is_flagged & ~is_error).sum() <= 3


RANDOM_ERRORS = {
    "state": lambda cells: cells.replace("TX", "OR"),
    "grams": lambda cells: (cells.astype(int) / 1000).astype(str),
    "note": lambda cells: cells.replace("urgent", "fragile"),
    "city": lambda cells: cells.str.replace("a", "o", n=1),
    "buyer": lambda cells: cells + " Ltd",
}


@pytest.mark.parametrize("name", RANDOM_ERRORS)
@pytest.mark.parametrize("whole_rows", [False, True])
def test_error_only_labels_change_no_correct_cells(clean, name, whole_rows):
    corrupted = RANDOM_ERRORS[name](clean[name])
    rows = np.flatnonzero(corrupted != clean[name])[:8]
    dirty = clean.assign(**{name: clean[name].mask(clean.index.isin(rows), corrupted)})
    result, is_flagged, *_ = learn_and_apply(
        dirty, clean, rows[:6], slice(None) if whole_rows else list(clean).index(name)
    )
    is_correct = (dirty == clean).to_numpy()
    assert (result == clean.to_numpy())[is_correct].all()
    assert not is_flagged[is_correct].any()


def test_single_cells_in_another_order_do_not_reorder_their_column():
    clean = pd.DataFrame(
        {"day": pd.date_range("2020-01-01", periods=400).strftime("%m/%d/%Y"), "a": "", "b": ""}
    )
    rows = [1, 35, 70, 100]
    dirty = clean.copy()
    dirty.loc[rows, "day"] = clean["day"][rows].str.replace(r"(..)/(..)", r"\2/\1", regex=True)
    assert (learn_and_apply(dirty, clean, rows, 0)[0] != dirty.to_numpy()).sum() <= len(rows)


texts = st.text("ab AB019-.,\\'é$(\n", max_size=8)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(texts, texts)
def test_every_synthesised_program_runs_and_gives_its_example(input_text, output_text):
    if input_text == output_text:
        return
    programs = synthesize_programs(input_text, output_text, ValueFormat(), EnumerationHyperparameters())
    results = {
        program: program.transform_texts(pa.array([input_text], pa.large_string()))[0].as_py()
        for program in programs
    }
    assert [result for program, result in results.items() if isinstance(program, ConstantProgram)] == [
        output_text
    ]
    assert all(
        result == output_text
        for program, result in results.items()
        if not isinstance(program, ReplaceProgram)
    )


def test_labelled_column_swaps_change_no_correct_cells(clean):
    dirty, rows = clean.copy(), [3, 50, 90, 200]
    dirty.loc[rows, ["grams", "zip"]] = clean.loc[rows, ["zip", "grams"]].to_numpy()
    result, *_ = learn_and_apply(dirty, clean, [*rows[:3], *range(300, 310)])
    assert (result == clean.to_numpy())[(dirty == clean).to_numpy()].all()
