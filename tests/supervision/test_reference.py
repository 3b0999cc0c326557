import numpy as np
import pandas as pd
import pytest

import holo
from holo.io.dataframes import read_frame
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.supervision.reference import align_reference_columns


@pytest.fixture(scope="module")
def postcodes():
    rng = np.random.default_rng(0)
    towns = [
        "".join(rng.choice(["ber", "lin", "ham", "ton", "wick", "ash", "dale", "mor"], 4)) for _ in range(400)
    ]
    codes = rng.permutation(90_000)[:400] + 10_000
    regions = rng.choice(["North", "South", "East", "West"], 400)
    return pd.DataFrame({"n": range(400), "postcode": codes, "place": towns, "region": regions}).astype(str)


@pytest.fixture(scope="module")
def visits(postcodes):
    """Rows with unique postcodes, so that only the reference determines the town."""
    visited = postcodes[:300]
    depots = visited["region"].map({"North": "Oslo", "South": "Rome", "East": "Kyiv", "West": "Cork"})
    ages = np.random.default_rng(1).integers(18, 80, 300).astype(str)
    return pd.DataFrame(
        {"zip": visited["postcode"], "town": visited["place"].str.upper(), "depot": depots, "age": ages}
    )


def test_align_reference_columns_matches_by_value(postcodes, visits):
    two_addresses = visits.assign(
        to_zip=visits["zip"].to_numpy()[::-1], to_town=visits["town"].to_numpy()[::-1]
    )
    assert align_reference_columns(
        read_frame(two_addresses).table, read_frame(postcodes).table, SupervisionHyperparameters()
    ) == [
        {"zip": "postcode", "town": "place"},
        {"to_zip": "postcode", "to_town": "place"},
    ]


def test_reference_repairs_flags_and_adds_context(postcodes, visits, clean_quickly, tmp_path):
    dirty = visits.copy()
    dirty.loc[0, "town"] = dirty["town"][0][:-1]
    dirty.loc[1, "town"] = ""
    dirty.loc[2, "town"] = dirty["town"][3]
    dirty.loc[10:40:5, "depot"] = "Roma"
    result = clean_quickly(dirty, reference=postcodes)
    assert result.notes == [
        "the reference lists 99% of the rows by zip as postcode, town as place, and adds region as evidence"
    ]
    assert result.table[:2].equals(visits[:2])
    assert result.cells["reason"][0] == f"the reference has {visits['town'][0]} with this row's zip"
    assert result.cells.query("row == 2")["action"].tolist() in (["flagged"], ["flagged", "flagged"])
    assert set(result.cells["row"]) <= {0, 1, 2, *range(10, 41, 5)}
    assert set(result.cells["column"]) | set(result.posterior["column"]) <= set(dirty)
    assert list(result.questions)[2:-2] == list(dirty)
    assert not any("region" in rule for rule in result.rules)

    result.save(tmp_path / "model.holo")
    new_rows = pd.DataFrame({"zip": [postcodes["postcode"][350]], "town": "", "depot": "", "age": "30"})
    assert (
        holo.load(tmp_path / "model.holo").transform(new_rows)["town"][0] == postcodes["place"][350].upper()
    )


def test_incomplete_reference_does_not_flag_unlisted_rows(postcodes, visits, clean_quickly):
    assert clean_quickly(visits, reference=postcodes[:170]).cells.empty


def test_unrelated_reference_raises(visits, clean_quickly):
    with pytest.raises(holo.InputError, match="No column of the reference"):
        clean_quickly(visits, reference=pd.DataFrame({"n": range(100), "fruit": "pear"}))


def test_saved_hyperparameter_changes_reference_predictions(postcodes, visits, clean_quickly, tmp_path):
    settings = {"supervision.hyperparameters.misspelling_weight": 0.5}
    clean_quickly(visits, settings, reference=postcodes).save(tmp_path / "model.holo")
    checkpoint = holo.load(tmp_path / "model.holo").checkpoint_
    reference = checkpoint.supervision.references[0]
    misspelled = read_frame(visits[:1].assign(town=visits["town"][0][:-1])).table
    saved_probability, default_probability = (
        reference.predict_errors(misspelled, params)["p_error"].max()
        for params in (checkpoint.settings.supervision.hyperparameters, SupervisionHyperparameters())
    )
    assert saved_probability < default_probability
