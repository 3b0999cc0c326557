"""Each matching stage, compared with brute force or a reference library."""

from itertools import combinations, product

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from sklearn.linear_model import LogisticRegression

from holo.io.dataframes import read_frame
from holo.matching.agglomeration import ClusterEdges, merge_clusters, sample_member_pairs
from holo.matching.blocking import Blocker, find_transitive_pairs
from holo.matching.cardinality import Cardinality
from holo.matching.comparisons import ComparisonVectors
from holo.matching.correction import BayesianLogisticRegression
from holo.matching.fields import MatchField
from holo.matching.merging import select_canonical_values
from holo.matching.records import RecordPairs, Records, find_connected_components
from holo.matching.sampling import PairSample
from holo.matching.settings import BlockingSettings

CPU = torch.device("cpu")
hypothesis_settings = settings(max_examples=30, deadline=None, derandomize=True)
edge_lists = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=16)


def make_pairs(edge_list):
    return RecordPairs.from_indices(*torch.tensor(list(edge_list), dtype=torch.long).view(-1, 2).T)


def to_pair_set(pairs):
    return set(zip(pairs.left.tolist(), pairs.right.tolist(), strict=True))


def cluster_records(record_count, pairs, probabilities, threshold, must_link, cannot_link):
    edges = ClusterEdges.from_probabilities(pairs, probabilities)
    return merge_clusters(find_connected_components(record_count, must_link), edges, threshold, cannot_link)


def make_records(*columns):
    cells = [pa.array(column, pa.large_string()) for column in columns]
    return Records.from_tables([MatchField.from_columns("", [column]) for column in cells], [cells], CPU)


@pytest.mark.parametrize(
    ("column_type", "equal_values", "similar_value", "different_value"),
    [
        ("name", ("José O'Neil", "JOSE ONEIL"), "Oneil, Jose", "Mary Stone"),
        ("name", ("Иван Петров", "иван  петров"), "Иван Петрав", "Ольга Смирнова"),
        ("address", ("12 Oak Street", "12 oak street."), "12 Oak St", "97 Oak Street"),
        ("date", ("1999-12-31", "31 Dec 1999"), "1999-12-30", "1954-03-08"),
        ("date", ("19991231", "19991231"), "19991213", "19540308"),
        ("phone", ("(617) 555-0101", "+1 617 555 0101"), "617-555-0110", "303-212-9988"),
        ("code", ("AB-1234", "ab 1234"), "AB-1243", "ZX-9087"),
        ("code", ("60608.0", "60608"), "60609.0", "10017.0"),
        ("price", ("$1,200.50", "1200.5"), "$1,150.00", "$19.99"),
        ("name", ("Acme Tools Inc.", "ACME TOOLS, INC"), "Acme Tools Limited", "Zenith Tools Inc."),
        ("name", ("北京盛恒物流", "北京盛恒物流"), "北京盛恒物流有限公司", "北京天瑞物流"),
        ("address", ("9 Elm Avenue Apt 4", "9 elm avenue, apt 4"), "9 Elm Ave #4", "9 Elm Avenue Apt 5"),
        ("list", ("red; green", "Green|Red"), "red; blue", "pink; black"),
        ("coordinates", ("43.3009, -71.8839", "43.30090 -71.88390"), "43.3, -71.88", "44.3009, -71.8839"),
        ("number", ("41.8781", "41.87810"), "41.8790", "-87.6298"),
        (
            "text",
            ("A thin blue pen, model 7", "a thin blue pen (model 7)"),
            "thin blue pen model 7",
            "A thin blue pen, model 9",
        ),
    ],
)
def test_column_type_is_detected_and_orders_similarities(
    column_type, equal_values, similar_value, different_value
):
    records = make_records([*equal_values, similar_value, different_value, "", "N/A"])
    similarities = ComparisonVectors.from_pairs(
        records, make_pairs((0, row) for row in range(1, 6))
    ).similarities[:, 0]
    assert records.encoded_fields[0].field.column_type == column_type
    assert similarities[0] > 0.98 and similarities[0] > similarities[1] > similarities[2]
    assert similarities[3:].isnan().all()


@pytest.mark.parametrize(
    ("first", "variant", "other_value"),
    [
        ("Katherine", "Kathrine", "Josephine"),
        ("Katherine", "K", "Mary"),
        ("1950-03-10", "1950-03-11", "1984-11-25"),
        (
            "Annabel B Holtham, Carlos Westby",
            "Carlos D Westby, Annabel Holtham",
            "Eve Marsh and Tom Lockwood",
        ),
        ("60608", "60608-1234", "10017"),
        ("202 Oak Road Flat 502", "202 Oak Rd #502", "202 Oak Road Flat 202"),
        (
            "Causes of early asthma, part I",
            "Causes of erly asthma, part I",
            "Causes of early asthma, part II",
        ),
        (
            "Soft cotton shirt in navy for men",
            "Cotton shirt in navy for men",
            "Soft cotton shirt in white for men",
        ),
    ],
)
def test_conflict_is_another_valid_value_and_not_a_typo(first, variant, other_value):
    records = make_records([first, variant, other_value])
    vectors = ComparisonVectors.from_pairs(records, make_pairs([(0, 1), (0, 2)]))
    assert vectors.detect_conflicts(records)[:, 0].tolist() == [False, True]


def test_exchanged_fields_are_compared_crosswise():
    records = make_records(["Ann", "Holt", "Holt", "Holt"], ["Holt", "Ann", "Anne", "Peter"])
    similarities = ComparisonVectors.from_pairs(records, make_pairs([(0, 1), (0, 2), (0, 3)])).similarities
    assert (similarities.amin(1) > 0.7).tolist() == [True, True, False]


def test_timestamp_similarity_equals_date_similarity():
    days = ["2013-04-09", "2013-04-16"]
    records = make_records(days, [f"{day} 15:00:00" for day in days])
    assert ComparisonVectors.from_pairs(records, make_pairs([(0, 1)])).similarities.tolist() == [[0.75, 0.75]]


@hypothesis_settings
@given(edge_lists)
def test_connected_components_equal_scipy(edge_list):
    pairs = make_pairs(edge_list)
    components = connected_components(coo_array((np.ones(len(pairs)), (pairs.left, pairs.right)), (12, 12)))[
        1
    ]
    assert find_connected_components(12, pairs).tolist() == [
        list(components).index(component) for component in components
    ]


@hypothesis_settings
@given(edge_lists)
def test_member_pairs_equal_brute_force_for_small_clusters(edge_list):
    clusters = torch.arange(12) % 4
    cluster_pairs = make_pairs((left % 4, right % 4) for left, right in edge_list)
    expected_pairs = {
        (left, right)
        for left, right in combinations(range(12), 2)
        if tuple(sorted((left % 4, right % 4))) in to_pair_set(cluster_pairs)
    }
    assert to_pair_set(sample_member_pairs(clusters, cluster_pairs, torch.arange(12))) == expected_pairs


def test_transitive_pairs_complete_many_to_many_group():
    assert (0, 3) in to_pair_set(find_transitive_pairs(make_pairs([(0, 2), (1, 2), (1, 3)])))


@pytest.mark.parametrize("exact_up_to", [10_000, 0])
def test_blocking_recalls_exact_nearest_neighbors(people, exact_up_to):
    records = make_records(*read_frame(people[0]).table.columns)
    rows = records.side_indices[0]
    cosines = (
        records.ngram_vectors.compute_dot_products(*torch.cartesian_prod(rows, rows).T)
        .view(len(rows), -1)
        .fill_diagonal_(0)
    )
    has_neighbor = cosines.amax(1) > 0.5
    candidates = to_pair_set(
        Blocker(records, BlockingSettings(partners=0, exact_up_to=exact_up_to), 0).generate_candidates()
    )
    nearest = to_pair_set(RecordPairs.from_indices(rows[has_neighbor], rows[cosines.argmax(1)[has_neighbor]]))
    assert len(nearest) > 100 and len(candidates) < 10 * len(rows)
    assert len(nearest & candidates) >= (1 if exact_up_to else 0.95) * len(nearest)


def test_weighted_pair_sample_estimates_population_counts(people):
    records = make_records(*read_frame(people[0].drop_duplicates()).table.columns)
    all_pairs = ComparisonVectors.from_pairs(
        records, make_pairs(combinations(records.side_indices[0].tolist(), 2))
    )
    candidates = ComparisonVectors.from_pairs(
        records, Blocker(records, BlockingSettings(), 0).generate_candidates()
    )
    sample = PairSample.from_candidates(records, candidates, 2000, 0)
    assert sample.sampling_weights.sum() == pytest.approx(len(all_pairs), rel=0.03)
    estimated_equal_counts = sample.sampling_weights @ (sample.comparison_vectors.similarities == 1).float()
    assert estimated_equal_counts.tolist() == pytest.approx(
        (all_pairs.similarities == 1).sum(0).tolist(), rel=0.15
    )


@pytest.mark.parametrize("extra_match_factors", [(0.0, 0.0), (1.0, 0.0), (0.2, 0.01)])
def test_assignment_offsets_give_exact_marginals_on_tree(extra_match_factors):
    edge_list, logits = [(0, 3), (0, 4), (1, 4), (1, 5), (2, 4)], torch.tensor([2.0, 3.0, 1.0, -1.0, 2.5])
    worlds = torch.tensor(list(product([0.0, 1.0], repeat=5)))
    weights = (worlds @ logits).exp()
    for row in range(6):
        match_counts = worlds[:, [row in pair for pair in edge_list]].sum(1)
        weights *= extra_match_factors[row >= 3] ** (match_counts - 1).clamp(min=0)
    probabilities = (
        logits + Cardinality(extra_match_factors).compute_assignment_offsets(make_pairs(edge_list), logits)
    ).sigmoid()
    assert torch.allclose(probabilities, weights @ worlds / weights.sum(), atol=1e-4)


def test_single_false_match_does_not_merge_clusters():
    pairs = make_pairs(combinations(range(8), 2))
    probabilities = ((pairs.left // 4 == pairs.right // 4) * 0.9).masked_fill(
        (pairs.left == 3) & (pairs.right == 4), 0.85
    )
    for is_compared in (probabilities >= 0, probabilities > 0):  # with and without the non-matching pairs
        assert (
            cluster_records(
                8, pairs[is_compared], probabilities[is_compared], 0.5, pairs[:0], pairs[:0]
            ).tolist()
            == [0] * 4 + [4] * 4
        )


@hypothesis_settings
@given(edge_lists, st.lists(st.integers(0, 3), min_size=12, max_size=12), st.integers(0, 99))
def test_clustering_satisfies_must_link_and_cannot_link(labelled_pairs, entities, seed):
    pairs, labelled_pairs, entities = (
        make_pairs(combinations(range(12), 2)),
        make_pairs(labelled_pairs),
        torch.tensor(entities),
    )
    probabilities = torch.rand(len(pairs), generator=torch.Generator().manual_seed(seed)) ** 0.3
    is_match = entities[labelled_pairs.left] == entities[labelled_pairs.right]
    clusters = cluster_records(
        12, pairs, probabilities, 0.5, labelled_pairs[is_match], labelled_pairs[~is_match]
    )
    assert torch.equal(clusters[labelled_pairs.left] == clusters[labelled_pairs.right], is_match)


def test_logistic_regression_equals_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(200, 4))
    targets = features @ [2, -1, 0, 1] > rng.logistic(size=200)
    fitted = BayesianLogisticRegression.fit(
        torch.tensor(features), torch.tensor(targets), torch.zeros(200), torch.full((4,), 2.0)
    )
    expected = LogisticRegression(C=4, fit_intercept=False).fit(features, targets).coef_[0]
    assert fitted.mean.tolist() == pytest.approx(expected, abs=0.01)
    assert torch.allclose(
        fitted.sample_weight_deviations(4000, 0).cov().double(), fitted.precision.inverse(), atol=0.01
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["Cicago", "Chicago"], "Chicago"),
        (["CHICAGO", "Chicago"], "Chicago"),
        (["Spring", "Springfield Gardens"], "Springfield Gardens"),
        (["Boston", "Denver", "Denver", "Denver"], "Denver"),
        (["", "N/A", "N/A", " ", "Salem"], "Salem"),
        (["", "N/A"], "N/A"),
    ],
)
def test_merging_selects_most_probable_source_value(values, expected):
    other_values = ["Chicago", "Boston", "Denver", "Austin", "Dallas"] * 4
    for cells in ([*values, *other_values], [*values[::-1], *other_values]):
        clusters = torch.tensor([0] * len(values) + list(range(1, len(other_values) + 1)))
        selection = select_canonical_values(pa.array(cells, pa.large_string()), clusters)
        assert [cells[row] for row in selection.selected_rows] == [expected, *other_values]
        assert sorted(cells[row] for row in selection.conflicting_rows) == sorted(
            value for value in values if value.strip() and value != expected
        )
