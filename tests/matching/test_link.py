import numpy as np
import pandas as pd
import pytest

import holo
from holo.datasets.generators import make_people


def link_and_score(left, right, labels=None, **options):
    """Link two (table, entity ids) pairs, and return the result and its pair F1."""
    result = holo.link(left[0], right[0], labels, progress=False, **options)
    true_positives = (left[1][result.matches["left_row"]] == right[1][result.matches["right_row"]]).sum()
    return result, 2 * true_positives / max(len(result.matches) + (left[1][:, None] == right[1]).sum(), 1)


def test_link_aligns_columns_by_values(linkage_tables):
    left, (table, entity_ids) = linkage_tables
    right = table.assign(
        who=table["first_name"] + " " + table["surname"],
        born=pd.to_datetime(table["born"], errors="coerce").dt.strftime("%d/%m/%Y"),
    )
    right = right[["phone", "who", "born", "postcode", "town", "address"]].set_axis(list("abcdef"), axis=1)
    result, f1 = link_and_score(left, (right.assign(remark="none so far"), entity_ids))
    assert result.alignment == {
        "first_name+surname": "b",
        "born": "c",
        "address": "f",
        "town": "e",
        "postcode": "d",
        "phone": "a",
    }
    assert f1 > 0.97 and result.shape == "one-to-one"
    assert "only the right table has them: remark" in result.notes[0]


def test_explicit_alignment_overrides_column_names(linkage_tables):
    left, (table, entity_ids) = linkage_tables
    result, f1 = link_and_score(
        left,
        (table.rename(columns={"town": "surname", "surname": "town"}), entity_ids),
        align={"town": "surname"},
    )
    assert (result.alignment["town"], result.alignment["surname"]) == ("surname", "town") and f1 > 0.97
    with pytest.raises(holo.InputError, match="no column 'twon'"):
        link_and_score(left, left, align={"twon": "town"})


def test_link_detects_or_enforces_cardinality():
    table, entity_ids = make_people(600, 2, duplicate_fraction=0.7)
    is_first = ~pd.Series(entity_ids).duplicated().to_numpy()
    unique_side, repeated_side = (
        (table[is_first], entity_ids[is_first]),
        (table[~is_first], entity_ids[~is_first]),
    )
    for tables, shape in (
        ((unique_side, repeated_side), "one-to-many"),
        ((repeated_side, unique_side), "many-to-one"),
    ):
        result, f1 = link_and_score(*tables)
        assert result.shape == shape and f1 > 0.97
    matches = link_and_score(unique_side, repeated_side, shape="one-to-one")[0].matches
    assert matches["left_row"].is_unique and len(matches) > 100


def test_link_finds_few_matches_between_disjoint_entities():
    table, entity_ids = make_people(1000, 2, duplicate_fraction=0)
    assert len(holo.link(table[entity_ids % 2 == 0], table[entity_ids % 2 == 1], progress=False).matches) < 5


def test_link_returns_no_matches_for_unrelated_or_empty_tables(people):
    colours = pd.DataFrame({"colour": ["красный", "синий"]})
    result = holo.link(people[0][:20], colours, progress=False)
    assert result.counts["candidates"] == len(result.matches) == len(result.questions) == 0
    assert "No columns look alike" in result.notes[0]
    assert holo.link(people[0][:0], people[0], progress=False).matches.empty


def test_link_matches_differently_worded_product_titles():
    rng = np.random.default_rng(0)
    brand = rng.choice(["Norvik", "Altona", "Kestrel", "Brightline", "Osaki"], 300)
    item = rng.choice(["blender", "toaster oven", "coffee maker", "stand mixer"], 300)
    series, number = rng.choice(["KX", "TM", "BL"], 300), rng.choice(9000, 300, replace=False) + 1000
    left = pd.DataFrame(
        {"name": brand + " " + item + " in brushed steel " + series + "-" + number.astype(str)}
    )
    right = pd.DataFrame(
        {"title": series + number.astype(str) + " " + item + " by " + brand + ", free delivery"}
    )
    assert link_and_score((left[:250], number[:250]), (right[30:], number[30:]))[1] > 0.9


def test_labels_override_predicted_links(linkage_tables):
    left, right = linkage_tables
    matching_row = int(np.flatnonzero(left[1] == right[1][0])[0])
    labels = pd.DataFrame(
        {"left_row": [matching_row, matching_row + 1], "right_row": 0, "match": ["no", "yes"]}
    )
    matches = link_and_score(left, right, labels)[0].matches
    assert matches.query("right_row == 0")[["left_row", "probability"]].to_numpy().tolist() == [
        [matching_row + 1, 1]
    ]


def test_explicit_alignment_can_include_row_number_column():
    right = pd.DataFrame({"shelf": ["north"] * 30, "slot": range(100, 130)})
    left = pd.DataFrame({"spot": right["shelf"] + " " + right["slot"].astype(str)})
    assert holo.link(left, right, align={"spot": "shelf+slot"}, progress=False).alignment == {
        "spot": "shelf+slot"
    }
