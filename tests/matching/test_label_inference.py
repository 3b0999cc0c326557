from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.special import expit

from holo.matching.active_learning import select_pairs_by_expected_error
from holo.matching.api import dedupe, link
from holo.matching.label_inference import CandidateGraph, count_dominated, count_dominating, propagate_labels


def build_graph(record_count, *pairs, **options):
    """Build a graph from (left, right, probability, vote) tuples, without similarity vectors."""
    left, right, probabilities, votes = np.array(pairs).reshape(-1, 4).T
    similarities = np.zeros((len(left), 0))
    return CandidateGraph(
        record_count, left.astype(int), right.astype(int), probabilities, similarities, votes, **options
    )


def build_ambiguous_graph(seed):
    """Build a graph of pairs of similar entities that the probabilities cannot separate, and its truth."""
    rng = np.random.default_rng(seed)
    true_clusters = np.repeat(np.arange(24), rng.integers(1, 14, 24))
    centres = rng.normal(0, 3, (12, 4)).repeat(2, 0) + rng.normal(0, 0.5, (24, 4))
    points = centres[true_clusters] + rng.normal(0, 0.18, (len(true_clusters), 4))
    left, right = np.triu_indices(len(true_clusters), 1)
    differences = np.abs(points[left] - points[right])
    probabilities = expit(8 - 4 * np.linalg.norm(differences, axis=1))
    is_candidate = probabilities > 0.001
    votes = np.zeros(is_candidate.sum(), int)
    return CandidateGraph(
        len(true_clusters),
        left[is_candidate],
        right[is_candidate],
        probabilities[is_candidate],
        np.exp(-differences[is_candidate]),
        votes,
    ), true_clusters


def compute_pair_f1(clusters, true_clusters):
    is_predicted, is_true = (
        np.triu(cluster_ids[:, None] == cluster_ids, 1) for cluster_ids in (clusters, true_clusters)
    )
    return 2 * (is_predicted & is_true).sum() / (is_predicted.sum() + is_true.sum())


def test_one_label_merges_or_separates_two_clusters():
    groups = [(0, 1, 0.99, 0), (2, 3, 0.99, 0)]
    across = [(0, 3), (1, 2), (1, 3)]
    merged = propagate_labels(build_graph(4, *groups, (0, 2, 0.2, 1), *((*pair, 0.2, 0) for pair in across)))
    separated = propagate_labels(
        build_graph(4, *groups, (0, 2, 0.8, -1), *((*pair, 0.8, 0) for pair in across))
    )
    assert merged.clusters.tolist() == [0, 0, 0, 0]
    assert separated.clusters.tolist() == [0, 0, 2, 2]
    assert (separated.log_odds > 0).tolist() == separated.is_match.tolist()


def test_labels_propagate_along_similarity_dominance():
    graph = build_graph(
        10, (0, 1, 0.45, 1), (2, 3, 0.45, 0), (4, 5, 0.55, -1), (6, 7, 0.55, 0), (8, 9, 0.45, 0)
    )
    similarities = np.array([[0.7, 0.7], [0.8, 0.7], [0.9, 0.2], [0.8, 0.1], [0.3, 1]])
    assert propagate_labels(replace(graph, similarities=similarities)).is_match.tolist() == [1, 1, 0, 0, 0]


def test_dominance_counts_equal_brute_force():
    levels, reference_levels = np.split(
        np.random.default_rng(0).integers(11, size=(90, 3)).astype(np.uint8), [70]
    )
    assert (
        count_dominated(levels, reference_levels) == (levels[:, None] >= reference_levels).all(2).sum(1)
    ).all()
    assert (
        count_dominating(levels, reference_levels) == (levels[:, None] <= reference_levels).all(2).sum(1)
    ).all()


@pytest.mark.parametrize(("error_rate", "min_f1"), [(0, 0.95), (0.1, 0.9)])
def test_few_labels_reach_high_f1_despite_label_noise(error_rate, min_f1):
    (graph, true_clusters), rng = build_ambiguous_graph(0), np.random.default_rng(1)
    assert compute_pair_f1(propagate_labels(graph).clusters, true_clusters) < 0.85
    for _ in range(6):
        selected = select_pairs_by_expected_error(propagate_labels(graph), 25)
        assert len(set(selected)) == 25
        assert not graph.votes[selected].any()
        endpoints = graph.left[selected], graph.right[selected]
        # The selected pairs form a forest, so no label follows from the others.
        assert (
            connected_components(coo_array((np.ones(25), endpoints), (graph.record_count,) * 2))[0]
            == graph.record_count - 25
        )
        graph.votes[selected] = np.where(
            (true_clusters[endpoints[0]] == true_clusters[endpoints[1]]) ^ (rng.random(25) < error_rate),
            1,
            -1,
        )
    resolution = propagate_labels(graph)
    assert compute_pair_f1(resolution.clusters, true_clusters) >= min_f1
    assert (resolution.noise_model.error_rate > 0.03) == bool(error_rate)


def test_one_to_one_match_excludes_competing_pairs():
    pairs = (0, 2, 0.9, 0), (0, 3, 0.6, 1), (1, 2, 0.7, 0), (1, 3, 0.6, 0)
    resolution = propagate_labels(build_graph(4, *pairs, is_one_to_one=True))
    assert resolution.is_match.tolist() == [False, True, True, False]
    assert select_pairs_by_expected_error(resolution, 9).tolist() == [2]


def test_graph_without_pairs_selects_nothing():
    resolution = propagate_labels(build_graph(3))
    assert resolution.clusters.tolist() == [0, 1, 2]
    assert not len(select_pairs_by_expected_error(resolution, 5))


@pytest.fixture(scope="module")
def duplicates():
    """Thirty entities, each in four rows with one corrupted cell."""
    rng = np.random.default_rng(0)
    cells = np.array([[rng.bytes(5).hex() for _ in range(4)] for _ in range(30)], object).repeat(4, 0)
    cells[np.arange(120), np.arange(120) % 4] += "x"
    return pd.DataFrame(cells, columns=list("abcd"))


def test_dedupe_respects_budget_and_overrides_inconsistent_label(duplicates):
    first = dedupe(duplicates, budget=8, progress=False)
    assert len(first.questions) == 8
    labels = [(0, 1, "yes"), (1, 2, "yes"), (2, 3, "yes"), (1, 3, "yes"), (0, 2, "yes"), (0, 3, "no")]
    second = dedupe(duplicates, pd.DataFrame(labels, columns=["left_row", "right_row", "match"]), budget=8)
    assert len(second.questions) == 2
    assert second.clusters["cluster"].tolist() == np.arange(30).repeat(4).tolist()
    assert "outweighs: 1." in second.notes[-1]


@pytest.mark.parametrize("shape", ["one-to-one", "many-to-many"])
def test_link_applies_consistent_labels(duplicates, shape):
    labels = pd.DataFrame({"left_row": [0], "right_row": [0], "match": ["no"]})
    matches = link(duplicates[::4], duplicates[1::4], labels, shape=shape, budget=5).matches
    assert matches["left_row"].tolist() == matches["right_row"].tolist() == list(range(1, 30))
