"""Near twins, large clusters and labels, on tables whose column roles are known."""

import numpy as np
import pandas as pd
import pytest

import holo
from holo.datasets.generators import inject_typos, make_people

ENTITY_COUNT, PAIR_COUNT = 120, 8


@pytest.fixture(scope="module")
def entities():
    table = make_people(ENTITY_COUNT, 4, duplicate_fraction=0)[0]
    return table.assign(size=np.random.default_rng(0).integers(36, 44, len(table)).astype(str))


def append_duplicates_and_twins(entities, name, values):
    """Repeat the first rows with a typo, and the next ones with other `values` in the column `name`."""
    duplicates = entities[:PAIR_COUNT].assign(surname=entities["surname"].str[:-1])
    twins = entities[PAIR_COUNT : 2 * PAIR_COUNT].assign(**{name: values})
    return pd.concat([entities, duplicates, twins], ignore_index=True)


def count_merged_rows(result):
    """Return the number of duplicates and of twins that are in the cluster of their original."""
    clusters = result.clusters["cluster"].to_numpy()
    return (clusters[ENTITY_COUNT:] == clusters[: 2 * PAIR_COUNT]).reshape(2, -1).sum(1).tolist()


@pytest.mark.parametrize(
    ("name", "values"), [("first_name", "Maximilian"), ("born", "2019-11-28"), ("size", "50")]
)
def test_other_valid_value_separates_twins_and_is_reported(entities, name, values):
    result = holo.dedupe(append_duplicates_and_twins(entities, name, values), progress=False)
    assert count_merged_rows(result) == [PAIR_COUNT, 0]
    assert result.roles[name] == "distinguishing" and result.roles["surname"] == "identifying"
    assert (result.near_twins["column"] == name).sum() >= PAIR_COUNT
    assert "near_twins.csv" in result.notes[0] and "kept apart by" in result.report().to_bytes().decode()


def test_first_questions_settle_role(entities):
    table = append_duplicates_and_twins(entities, "size", "50")
    labels = []
    for _ in range(2):
        questions = holo.dedupe(table, labels, progress=False).questions[:3]
        is_same = (
            table["born"].to_numpy()[questions["left_row"]]
            == table["born"].to_numpy()[questions["right_row"]]
        )
        labels.append(questions.assign(match=is_same))
    assert count_merged_rows(holo.dedupe(table, labels, progress=False)) == [PAIR_COUNT, PAIR_COUNT]


def test_record_without_separating_value_does_not_merge_twins(entities):
    table = append_duplicates_and_twins(entities, "size", "50")
    bridges = entities[PAIR_COUNT : 2 * PAIR_COUNT].assign(size="")
    clusters = holo.dedupe(pd.concat([table, bridges]), progress=False).clusters["cluster"].to_numpy()
    assert not (
        clusters[PAIR_COUNT : 2 * PAIR_COUNT] == clusters[ENTITY_COUNT + PAIR_COUNT : len(table)]
    ).any()


@pytest.mark.parametrize("other_count", [0, ENTITY_COUNT])
def test_hundreds_of_variants_form_one_cluster(entities, other_count):
    rng = np.random.default_rng(0)
    variants = entities.iloc[[0] * 500, :-1].reset_index(drop=True)
    for name in variants:
        is_corrupted = rng.random(len(variants)) < 0.3
        variants.loc[is_corrupted, name] = inject_typos(
            variants.loc[is_corrupted, name].to_numpy(object), rng
        )
    result = holo.dedupe(pd.concat([variants, entities.iloc[1:other_count, :-1]]), progress=False)
    assert result.counts["largest_cluster"] in range(490, 501)


def test_name_identifies_entity_if_other_columns_list_items_of_the_row(entities):
    rng = np.random.default_rng(0)
    companies = rng.zipf(1.5, 300) % 30
    tags = ("T" + pd.Series(rng.integers(400, size=300)).astype(str) for _ in range(3))
    table = pd.DataFrame({"company": entities["address"].str.split().str[1].unique()[companies]})
    result = holo.dedupe(table.assign(tags=pd.concat(tags, axis=1).agg(";".join, axis=1)), progress=False)
    assert result.clusters["cluster"].groupby(companies).nunique().max() == 1
    assert result.roles == {"company": "identifying", "tags": "descriptive"}


def test_one_label_changes_few_probabilities(people, dedupe_result):
    pairs = dedupe_result.pairs
    uncertain = pairs.loc[[(pairs["probability"] - 0.5).abs().idxmin()], ["left_row", "right_row"]]
    result = holo.dedupe(people[0], uncertain.assign(match="no"), progress=False)
    assert abs(result.counts["clusters"] - dedupe_result.counts["clusters"]) <= 2


def test_link_compares_coordinates_by_distance():
    rng = np.random.default_rng(0)
    points = pd.DataFrame(rng.uniform((43, -74), (46, -71), (80, 2)).round(5), columns=["lat", "lon"])
    left = points.assign(name=rng.choice(["Mill Pond", "Long Lake", "Round Lake"], 80))
    right = (points[20:] + rng.normal(0, 2e-4, (60, 2))).round(4).assign(name=left["name"])
    result = holo.link(left[:60], right, progress=False)
    assert result.kinds == {"lat+lon": "coordinates", "name": "name"}
    assert result.matches[["left_row", "right_row"]].to_numpy().tolist() == [
        [row + 20, row] for row in range(40)
    ]


def test_unique_code_does_not_separate_exact_duplicates(entities):
    tokens = [f"{value:016x}" for value in np.random.default_rng(0).integers(2**62, size=2 * ENTITY_COUNT)]
    result = holo.dedupe(pd.concat([entities, entities]).assign(token=tokens), progress=False)
    assert result.counts["clusters"] == ENTITY_COUNT and result.roles["token"] == "descriptive"


@pytest.mark.parametrize("name_count", [16, 100])
def test_few_duplicates_in_one_column_are_found(entities, name_count):
    names = pd.Series(entities["surname"].unique()[:name_count]) + " Motors"
    result = holo.dedupe(pd.concat([names, names[:4] + " Inc."]).to_frame("company"), progress=False)
    assert result.clusters["cluster"].tolist() == [*range(len(names)), 0, 1, 2, 3]
