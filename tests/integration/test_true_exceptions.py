"""Cleaning keeps valid exceptions to a dependency."""

import numpy as np
import pandas as pd

import holo
from holo.datasets.generators import inject_typos


def make_panel(person_count=350, year_count=8):
    """Return one row per person and year, in which a quarter of the people change region once."""
    rng, regions = np.random.default_rng(0), np.array(["north", "south", "coast", "hills", "plain", "delta"])
    person, year = np.divmod(np.arange(person_count * year_count), year_count)
    first_region = rng.integers(6, size=person_count)
    second_region = (first_region + rng.integers(1, 6, person_count)) % 6
    has_moved = (rng.random(person_count) < 0.25)[person] & (
        year >= rng.integers(1, year_count, person_count)[person]
    )
    return pd.DataFrame(
        {
            "person": person + 1000,
            "year": year + 2010,
            "born": rng.integers(1950, 1990, person_count)[person],
            "region": regions[np.where(has_moved, second_region[person], first_region[person])],
        }
    )


def test_clean_keeps_region_changes_in_first_or_last_year():
    assert holo.clean(make_panel(), progress=False).counts["corrected"] == 0


def test_clean_repairs_typos_in_column_with_valid_exceptions():
    table = make_panel()
    rows = np.flatnonzero(table["region"] == "coast")[::60]
    dirty = table.copy()
    dirty.loc[rows, "region"] = [
        "caost",
        "coasst",
        "cost",
        "coazt",
        "xoast",
        "coadt",
        "oast",
        "coat",
        "coas",
    ][: len(rows)]
    result = holo.clean(dirty, progress=False)
    assert result.cells["suggestion"].tolist() == ["coast"] * len(rows)
    # A typo that is itself a word is only flagged, as the row does not determine the region.
    assert set(result.table["region"]) - set(table["region"]) <= {"cost", "coat", "oast", "coas"}
    assert result.counts["corrected"] >= 5


def test_clean_does_not_classify_frequent_value_as_repeated_typo():
    rng = np.random.default_rng(0)
    status = rng.choice(["delivered", "shipped", "open"], 100_000, p=[0.62, 0.18, 0.2]).astype(object)
    day = np.where(status == "open", "", rng.integers(1000, size=len(status)).astype(str))
    status[::150] = inject_typos(status[::150], rng)
    table = pd.DataFrame({"status": status, "day": day})
    result = holo.clean(table, settings={"detection.steps": 0}, progress=False)
    model = result._outcome.checkpoint.model
    assert (
        model.cooccurrence.value_counts[model.vocabulary.texts.tolist().index("delivered")]
        >= (status == "delivered").sum()
    )
    assert result.table["status"].isin(["delivered", "shipped", "open"]).mean() > 0.998
