"""The code paths of large tables, run on small ones and compared with the exact results."""

from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from rapidfuzz.distance import OSA

import holo
from holo.evaluation.pair_metrics import compute_cluster_metrics
from holo.matching import column_types, minhash
from holo.matching.column_types import ColumnValues, compute_bounded_distances, normalize_text
from holo.matching.estimation import _truncate_outlier_weights
from holo.matching.minhash import MinHashIndex

CPU = torch.device("cpu")
APPROXIMATE = {"blocking.exact_up_to": 0}


def make_column(values):
    return ColumnValues(np.array(["", *values], object), len(values) + 1, (), CPU)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_approximate_blocking_is_as_accurate_as_exact(people, dedupe_result, device, monkeypatch):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("requires a CUDA GPU")
    monkeypatch.setattr(minhash, "_MIN_PAIR_COUNT", 0)
    result = holo.dedupe(people[0], device=device, settings=APPROXIMATE, progress=False)
    approximate_f1, exact_f1 = (
        compute_cluster_metrics(frame["cluster"].to_numpy(), people[1])["pair_f1"]
        for frame in (result.clusters, dedupe_result.clusters)
    )
    assert approximate_f1 > exact_f1 - 0.02
    assert result.counts["candidates"] < dedupe_result.counts["candidates"] / 2


def test_minhash_neighbors_do_not_depend_on_batches_or_other_queries(dedupe_result, monkeypatch):
    records = dedupe_result._result.fit.records
    targets, queries = torch.arange(400), torch.arange(400, 600)

    def find_pairs(rows):
        return set(map(tuple, MinHashIndex(records, 0).find_neighbors(rows, targets, 5, 4).T.tolist()))

    query_pairs, target_pairs = find_pairs(queries), find_pairs(targets)
    assert find_pairs(queries[:50]) == {pair for pair in query_pairs if pair[0] < 450}
    assert all(query != target for query, target in target_pairs)
    monkeypatch.setattr(minhash, "_RECORD_BATCH_SIZE", 133)
    assert (find_pairs(queries), find_pairs(targets)) == (query_pairs, target_pairs)


@pytest.mark.parametrize(
    "names", [["Ann Holt"], ["Ann Holt", "Ann Holt"], ["", ""], ["北京盛恒", "Иван", ""]]
)
def test_approximate_blocking_accepts_degenerate_tables(names):
    frame = pd.DataFrame({"name": names, "note": ""})
    matcher = holo.Matcher(settings=APPROXIMATE).fit(frame)
    assert matcher.labels_.tolist() == holo.Matcher().fit(frame).labels_.tolist()
    assert len(matcher.predict(frame)) == len(frame)


def test_outlier_weight_is_truncated_and_bulk_is_kept():
    scores, weights = torch.tensor([0.9, 0.6, 0.8, 0.3, 0.2]), torch.tensor([10, 1e7, 20, 1e6, 1e7])
    assert _truncate_outlier_weights(weights, scores, 100).tolist() == [10, 130, 20, 1e6, 1e7]


@pytest.mark.parametrize("repetitions", [1, 30])
def test_bounded_distances_equal_osa(repetitions):
    values = [prefix + "tail " * repetitions for prefix in ("abcdef", "bacdfe", "badcfe", "abc", "abcdefg")]
    left, right = torch.cartesian_prod(*[torch.arange(1, len(values) + 1)] * 2).T
    expected = [min(OSA.distance(*pair), 3) for pair in product(values, values)]
    assert compute_bounded_distances(make_column(values), left, right, 2).tolist() == expected


def test_few_pairs_have_the_similarities_of_the_whole_column(people, monkeypatch):
    monkeypatch.setattr(column_types, "_IDF_SAMPLE_SIZE", 100)
    column = make_column(people[0]["address"].unique())
    left, right = torch.arange(1, 21), torch.arange(11, 31)

    def compare_pairs():
        return torch.stack(
            [*column.compute_ngram_similarities(left, right), *column.count_shared_words(left, right)]
        )

    separate = compare_pairs()
    assert not {"ngram_vectors", "word_vectors"} & vars(column).keys()
    assert len(column.ngram_vectors) == len(column.word_vectors)
    torch.testing.assert_close(separate, compare_pairs())


def test_plain_texts_are_normalized_as_irregular_ones():
    values = ["Oak-Street 12", "NA", "Not Known", "none", "a", "", "555-0101", "A - B", "A  B", "10.0", "Zoë"]
    texts = pa.array(values, pa.large_string())
    assert normalize_text(texts).equals(column_types._normalize_irregular_text(texts))
