import numpy as np
import pyarrow as pa
import pytest

import holo
import holo.spark
from holo.io.dataframes import read_frame
from holo.joins.parser import parse_condition
from holo.spark import joining
from holo.spark.routing import SignatureScheme


def make_texts(count, seed, alphabet="abc é", max_length=14):
    rng = np.random.default_rng(seed)
    stems = ["".join(rng.choice(list(alphabet), rng.integers(max_length))) for _ in range(count // 3)]
    edits = zip(rng.choice(stems, count), rng.integers(0, max_length, count), strict=True)
    return [stem[:position] + rng.choice(["", *alphabet]) + stem[position + 1 :] for stem, position in edits]


def assert_same_pairs(joined, expected):
    assert len(expected) > 0
    assert joined.toArrow().to_pylist() == pa.table(expected).to_pylist()


@pytest.mark.parametrize(
    "on",
    [
        "edit(a) <= 0",
        "edit(a) <= 1",
        "edit(a) < 3",
        "edit_similarity(a) >= 0.8",
        "jaccard(a) >= 0.5",
        "jaccard(a) = 1",
        "cosine(a, grams=2) >= 0.7",
    ],
)
def test_matching_rows_share_a_signature(on):
    left, right = (pa.table({"a": make_texts(400, 0)[side::2]}) for side in (0, 1))
    tables = read_frame(left).table, read_frame(right).table
    samples = read_frame(left[:20]).table, read_frame(right[:20]).table
    scheme = SignatureScheme.from_samples(parse_condition(on).clauses[0][0], samples, blanks_match=True)
    (left_rows, left_signatures), (right_rows, right_signatures) = (
        scheme.compute_signatures(table, side) for side, table in enumerate(tables)
    )
    left_indices, right_indices = (left_signatures[:, None] == right_signatures).nonzero()
    candidates = set(zip(left_rows[left_indices], right_rows[right_indices], strict=True))
    pairs = holo.join(left, right, on=on, settings={"blanks_match": True}, progress=False)
    assert len(pairs) > 20 and set(zip(pairs["left_row"], pairs["right_row"], strict=True)) <= candidates
    assert len(candidates) < len(left) * len(right)


def test_heavy_signature_is_spread_without_duplicate_pairs(to_spark, monkeypatch):
    names = make_texts(900, 1, "abcdefghijklmnop", 30)
    table = pa.table({"the.name": [*names[:400], *["acme trading"] * 70, *names[400:]], "n": range(970)})
    route_rows, routes = joining.route_rows, []
    monkeypatch.setattr(
        joining, "route_rows", lambda *arguments: routes.append(route_rows(*arguments)) or routes[-1]
    )
    on = 'edit("the.name") <= 1'
    assert_same_pairs(holo.spark.join(to_spark(table), on=on, task_rows=100), holo.join(table, on=on))
    assert routes[0].heavy_signature_count > 0


def test_top_k_ranks_across_tasks(to_spark):
    table, on = (
        pa.table({"a": make_texts(150, 2), "b": make_texts(150, 3)}),
        "edit(a) or jaccard(b) > 0.9",
    )
    assert_same_pairs(
        holo.spark.join(to_spark(table), on=on, top=2, task_rows=120), holo.join(table, on=on, top=2)
    )


def test_selection_equals_in_memory_join_and_max_pairs_is_enforced(to_spark):
    table, on = pa.table({"a": make_texts(150, 2), "b": range(150)}), "edit(a, 'abca') <= 3"
    assert_same_pairs(
        holo.spark.join(to_spark(table), on=on, top=9, keep="b", task_rows=120),
        holo.join(table, on=on, top=9, keep="b"),
    )
    with pytest.raises(holo.InputError, match="more than 5 pairs"):
        holo.spark.join(to_spark(table), to_spark(table), on="edit(a) <= 3", settings={"max_pairs": 5})
