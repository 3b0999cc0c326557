import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import holo
from holo.datasets.generators import make_orders, make_people
from holo.evaluation.pair_metrics import compute_cluster_metrics

CONTACTS = pd.DataFrame(
    [
        ("John Smith", "12 Oak Street", "Boston", "617-555-0101"),
        ("Jon Smith", "12 Oak St", "Boston", "(617) 555-0101"),
        ("Mary Jones", "4 Elm Road", "Denver", "303-555-0188"),
        ("Mary Jones", "4 Elm Rd.", "Denver", None),
        ("Peter Brown", "99 Pine Ave", "Austin", "512-555-0147"),
        ("Alice Green", "7 Lake Drive", "Boston", "617-555-0999"),
    ],
    columns=["name", "address", "city", "phone"],
)


def predict_clusters(table, labels=None, **options):
    return holo.dedupe(table, labels, progress=False, **options).clusters["cluster"].to_numpy()


def compute_pair_f1(predicted_clusters, true_clusters):
    return compute_cluster_metrics(np.asarray(predicted_clusters), np.asarray(true_clusters))["pair_f1"]


def make_labels(*rows, **extra_columns):
    return pd.DataFrame(rows, columns=["left_row", "right_row", "match"]).assign(**extra_columns)


def test_dedupe_finds_duplicates_and_separates_households(people, dedupe_result):
    assert compute_pair_f1(dedupe_result.clusters["cluster"], people[1]) > 0.98
    pairs = dedupe_result.pairs
    is_true_match = people[1][pairs["left_row"]] == people[1][pairs["right_row"]]
    assert abs(pairs["probability"].mean() - is_true_match.mean()) < 0.03


def test_dedupe_merges_nothing_without_duplicates():
    assert len(set(predict_clusters(make_people(600, 2, duplicate_fraction=0)[0]))) == 600


def test_dedupe_reads_orders_as_events_and_names_the_other_reading():
    orders = make_orders(600, 1)
    result = holo.dedupe(orders.dirty, key="order_id", progress=False)
    metrics = compute_cluster_metrics(
        result.clusters["cluster"].to_numpy(), orders.clusters["cluster"].to_numpy()
    )
    assert metrics["pair_f1"] > 0.75
    assert any("For one cluster per customer, add --ignore ordered_on" in note for note in result.notes)


def test_dedupe_ignores_row_metadata_columns(people):
    rng = np.random.default_rng(0)
    table = people[0].assign(
        number=range(600),
        token=[f"{value:016x}" for value in rng.integers(2**62, size=600)],
        entered=np.datetime64("2020-01-01") + rng.integers(1500, size=600).astype("m8[D]"),
    )
    result = holo.dedupe(table, progress=False)
    assert compute_pair_f1(result.clusters["cluster"], people[1]) > 0.95
    assert "only number the rows: number" in result.notes[0]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([0, 1, 2, 3, 4, 5], [0, 0, 1, 1, 2, 3]),
        ([0, 1], [0, 0]),
        ([1, 2], [0, 1]),
        ([4], [0]),
        ([], []),
        ([2] * 300 + [4], [0] * 300 + [1]),
    ],
)
def test_dedupe_handles_tiny_tables_and_exact_duplicates(rows, expected):
    result = holo.dedupe(CONTACTS.iloc[rows], progress=False)
    assert result.clusters["cluster"].tolist() == expected
    assert len(result.merged) == len(set(expected))
    assert result.clusters.index.tolist() == rows


def test_dedupe_uses_unique_code_if_no_other_field_identifies_rows():
    rng = np.random.default_rng(0)
    codes = [f"{value:010x}" for value in rng.integers(2**40, size=200)]
    assert (
        len(set(predict_clusters(pd.DataFrame({"code": codes, "colour": rng.choice(["red", "navy"], 200)}))))
        == 200
    )


def test_empty_rows_form_singleton_clusters():
    assert predict_clusters(CONTACTS.reindex([0, 9, 1, 8])).tolist() == [0, 1, 0, 2]


def test_merged_keeps_dtypes_and_conflicts_list_other_values():
    table = CONTACTS.assign(id=list("abcdef"), visits=pd.array([None, 3, 1, 1, 2, 5], "Int64"))
    result = holo.dedupe(table, key="id", ignore="visits", progress=False)
    merged = result.merged
    assert merged.dtypes[table.columns].equals(table.dtypes)
    assert merged[["id", "visits", "_rows"]].to_numpy().tolist()[:2] == [["a", 3, "0 1"], ["c", 1, "2 3"]]
    assert merged["phone"][1] == "303-555-0188"
    for name in CONTACTS:
        conflicts = result.conflicts.query("column == @name")
        assert {*merged[name].dropna(), *conflicts["value"]} == set(table[name].dropna())
    views = pa.table({name: pa.array(CONTACTS[name]).cast(pa.string_view()) for name in CONTACTS})
    assert holo.dedupe(views, progress=False).merged["name"][1].as_py() == "Mary Jones"
    assert isinstance(holo.dedupe(pl.from_pandas(CONTACTS), progress=False).merged, pl.DataFrame)


def test_explain_terms_sum_to_pair_probability(dedupe_result):
    pair = dedupe_result.pairs.sort_values("probability").iloc[0]
    terms = dedupe_result.explain(pair["left_row"], pair["right_row"])
    assert terms["probability"].iloc[-1] == pytest.approx(pair["probability"], abs=1e-3)
    assert terms["field"].tolist()[1:] == list(dedupe_result.kinds)
    with pytest.raises(holo.InputError, match="no row 600"):
        dedupe_result.explain(0, 600)


def test_match_weight_is_zero_for_missing_and_larger_for_rare_values(people, dedupe_result):
    def get_name_weight(rows):
        return dedupe_result.explain(*rows[:2]).set_index("field")["weight"]["first_name"]

    first_rows = people[0][~pd.Series(people[1]).duplicated()]
    by_name = sorted(first_rows.groupby("first_name").groups.items(), key=lambda item: len(item[1]))
    rows_by_frequency = [list(rows) for name, rows in by_name if name and len(rows) > 1]
    assert get_name_weight(rows_by_frequency[0]) > get_name_weight(rows_by_frequency[-1]) + 0.5 > 1
    assert get_name_weight([people[0].index[people[0]["first_name"] == ""][0], rows_by_frequency[0][0]]) == 0


def test_labels_override_predictions():
    predicted_clusters = predict_clusters(CONTACTS, make_labels((1, 0, "no"), (4, 5, "YES"), (2, 3, None)))
    assert predicted_clusters[0] != predicted_clusters[1] and predicted_clusters[4] == predicted_clusters[5]
    assert len(set(predict_clusters(CONTACTS.iloc[[0, 0, 0]], make_labels((1, 2, "no")))[1:])) == 2


def test_wrong_labels_do_not_affect_other_pairs(people, dedupe_result):
    wrong_labels = dedupe_result.pairs.nlargest(2, "probability")[["left_row", "right_row"]].assign(
        match="no"
    )
    for labels in (wrong_labels[:1], wrong_labels, make_labels((0, 1, "yes"))):
        assert compute_pair_f1(predict_clusters(people[0], labels), people[1]) > 0.95


def test_conflicting_worker_labels_follow_majority():
    votes = [
        make_labels((0, 1, label), (2, 3, "yes"), worker=worker)
        for worker, label in zip("abc", ("no", "no", "yes"), strict=True)
    ]
    predicted_clusters = predict_clusters(CONTACTS, votes)
    assert predicted_clusters[0] != predicted_clusters[1] and predicted_clusters[2] == predicted_clusters[3]


def test_labels_improve_f1_and_apply_after_row_reordering():
    """The labels define a person with a new address as a different entity."""
    table, entity_ids = make_people(600, 3, duplicate_fraction=0.5)
    town = table["town"].mask(table["town"] == "").groupby(entity_ids).transform("first")
    moved = (np.arange(600) % 4 == 0) & (table["address"] != "")
    table = table.assign(
        town=town, address=table["address"].mask(moved, table["address"].iloc[::-1].to_numpy())
    )
    true_clusters = pd.factorize(
        pd.Series(entity_ids).astype(str) + table["address"].str[:1].where(moved, "")
    )[0]
    initial_result, labels = holo.dedupe(table, progress=False), []
    result = initial_result
    for _ in range(2):
        questions = result.questions
        labels.append(
            questions.assign(
                match=true_clusters[questions["left_row"]] == true_clusters[questions["right_row"]]
            )
        )
        result = holo.dedupe(table, labels, progress=False)
    assert not pd.concat([*labels, result.questions]).duplicated(["left_row", "right_row"]).any()
    assert compute_pair_f1(result.clusters["cluster"], true_clusters) > compute_pair_f1(
        initial_result.clusters["cluster"], true_clusters
    )
    reordered_clusters = predict_clusters(table[::-1], labels)[::-1]
    assert (
        (reordered_clusters[labels[0]["left_row"]] == reordered_clusters[labels[0]["right_row"]])
        == labels[0]["match"]
    ).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": make_labels((0, 9, "yes"))}, "has 6 rows"),
        ({"labels": make_labels((0, 1, "maybe"))}, "neither yes nor no"),
        ({"labels": make_labels((-1, 1, "no"))}, "no row number"),
        ({"labels": make_labels((1, 1, "no"))}, "with itself"),
        ({"labels": make_labels((0, 1, "no"), (1, 0, "yes"))}, "both yes and no"),
        ({"labels": make_labels((0, 1, "yes"), (1, 2, "yes"), (0, 2, "no"))}, "rows 0 and 2 do not match"),
        ({"labels": make_labels((0, 1, "yes"), left_print="r" + "0" * 16)}, "None of the labelled rows"),
        ({"labels": CONTACTS}, "no column 'left_row'"),
        ({"key": "nam"}, "Did you mean 'name'"),
        ({"ignore": list(CONTACTS)}, "Every column"),
        ({"types": {"city": "place"}}, "not a column type"),
        ({"min_probability": 2}, "at most 1"),
        ({"settings": {"deciding.shape": "one-to-one"}}, "Only a link"),
    ],
)
def test_invalid_argument_raises_input_error(options, message):
    with pytest.raises(holo.InputError, match=message):
        predict_clusters(CONTACTS, **options)


def test_dedupe_separates_items_by_serial_number():
    rng = np.random.default_rng(0)
    models = pd.DataFrame(
        {
            "model": [
                f"Type {word}"
                for word in ["alder", "birch", "cedar", "dogwood", "elm", "fir", "gum", "hazel"]
            ]
        }
    )
    models = models.assign(
        maker=["Norda", "Sudwerk"] * 4, seats=range(50, 450, 50), engine=["fan"] * 6 + ["jet"] * 2
    )
    fleet = models.sample(600, replace=True, random_state=0).assign(year=rng.integers(2000, 2006, 600))
    fleet = fleet.sort_values(["model", "year"]).assign(tail=[f"N{number}XY" for number in range(100, 700)])
    cluster_ids = holo.dedupe(pd.concat([fleet, fleet[:600:60]]), progress=False).clusters["cluster"]
    assert cluster_ids.nunique() == 600
    assert cluster_ids[600:].tolist() == cluster_ids[:600:60].tolist()


def generate_words(count, rng):
    letters = [rng.choice(list(alphabet), (count, 4)) for alphabet in ("bcdfgklmnprstv", "aeiou")]
    return np.stack(letters, 2).reshape(count, 8).view("U8")[:, 0].astype(object)


def test_journeys_on_one_route_do_not_match():
    rng = np.random.default_rng(0)
    routes = pd.DataFrame({name: generate_words(50, rng) for name in ("line", "origin", "goal", "operator")})
    routes = routes.assign(**{name: rng.integers(1000, 9999, 50) for name in ("leaves", "arrives", "km")})
    journeys = routes.sample(900, replace=True, random_state=0).assign(
        day=np.datetime64("2024-01-01T08:00:00") + rng.integers(300, size=900).astype("m8[D]"),
        **{name: rng.integers(100, 200, 900) for name in ("passengers", "wagon", "fuel")},
    )
    journeys["arrived"] = journeys["arrives"] + rng.integers(60, size=900)
    assert len(set(predict_clusters(journeys))) > 890
    assert len(holo.link(journeys[::2], journeys[1::2], progress=False).matches) < 10


def test_dedupe_separates_similar_rows_in_table_without_typos():
    rng = np.random.default_rng(0)
    makers = pd.DataFrame({"maker": generate_words(120, rng), "town": generate_words(120, rng)})
    goods = makers.sample(900, replace=True, random_state=0, ignore_index=True).assign(
        name=generate_words(900, rng),
        strength=rng.integers(300, 900, 900),
        bitterness=rng.integers(10, 99, 900),
    )
    siblings = goods[100:250].assign(name=generate_words(150, rng))
    predicted_clusters = predict_clusters(pd.concat([goods, goods[:100], siblings]))
    assert predicted_clusters[900:1000].tolist() == predicted_clusters[:100].tolist()
    assert (predicted_clusters[1000:] == predicted_clusters[100:250]).mean() < 0.3
