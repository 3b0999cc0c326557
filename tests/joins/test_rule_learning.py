from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from holo.array_ops import concatenate_pairs, pack_row_pairs
from holo.errors import InputError
from holo.joins.executor import SimilarityJoin
from holo.joins.parser import format_condition, parse_condition
from holo.joins.rule_learning import MatchRuleLearner, RuleSearchSettings, TrainingPairs, search_clauses
from holo.joins.scores import JoinTables
from holo.table.table import Table

ROW_COUNT, NO_PAIRS = 300, (np.zeros(0, int), np.zeros(0, int))


@pytest.fixture(scope="module")
def people():
    """Two tables of the same people. In the second, each row lacks the phone or the misspelled name."""
    rng = np.random.default_rng(0)

    def generate_words(alphabet, size):
        return ["".join(characters) for characters in rng.choice(list(alphabet), (ROW_COUNT, size))]

    names, phones, towns = (
        generate_words("abcdefghij", 9),
        generate_words("0123456789", 8),
        generate_words("xy", 2),
    )
    misspelled_names = [name.upper()[1:] * (row % 3 > 0) for row, name in enumerate(names)]
    partial_phones = [phone * (row % 3 == 0) for row, phone in enumerate(phones)]
    return [
        Table(header, tuple(pa.array(column, pa.large_string()) for column in columns))
        for header, columns in [
            (("name", "phone", "town"), (names, phones, towns)),
            (("Full name", "tel", "town"), (misspelled_names, partial_phones, towns)),
        ]
    ]


def create_learner(left, right, **settings):
    fields = [
        ((left_name,), (right_name,))
        for left_name, right_name in zip(left.column_names, (right or left).column_names, strict=True)
    ]
    return MatchRuleLearner(JoinTables(left, right), fields, RuleSearchSettings(**settings), 0)


def compute_join_f1(rules, left, right, true_pairs):
    predicted_keys = pack_row_pairs(
        *concatenate_pairs(SimilarityJoin(left, right, parse_condition(format_condition(rules.condition))))
    )
    return (
        2
        * np.isin(predicted_keys, pack_row_pairs(*true_pairs)).sum()
        / (len(predicted_keys) + len(true_pairs[0]))
    )


def test_search_recovers_planted_measures_and_thresholds():
    levels = np.random.default_rng(0).integers(21, size=(6000, 6)).astype(np.uint8)
    planted = [{0: 12, 3: 8}, {1: 16, 2: 15, 4: 5}]
    is_match = TrainingPairs(levels, *np.zeros((2, len(levels)))).evaluate_clauses(*planted)
    assert (
        search_clauses(TrainingPairs(levels, is_match * 1.0, ~is_match * 1.0), RuleSearchSettings())
        == planted
    )


def test_more_clauses_raise_f1_and_metrics_match_the_join(people):
    true_pairs = np.arange(ROW_COUNT), np.arange(ROW_COUNT)
    single_clause, multi_clause = (
        create_learner(*people, clauses=count).learn_from_matches(true_pairs, NO_PAIRS) for count in (1, 5)
    )
    assert [len(rules.condition.clauses) for rules in (single_clause, multi_clause)] == [1, 2]
    for rules, expected in (single_clause, 0.8), (multi_clause, 1):
        assert rules.metrics[-1]["f1"] == pytest.approx(compute_join_f1(rules, *people, true_pairs), abs=1e-4)
        assert rules.metrics[-1]["f1"] == pytest.approx(expected, abs=0.005)


def test_positive_labels_alone_yield_a_precise_rule(people):
    rows = np.arange(30)  # all matches, which `equal(town)` would explain
    rules = create_learner(*people).learn_from_labels((rows, rows), np.ones(30, bool))
    assert compute_join_f1(rules, *people, (np.arange(ROW_COUNT), np.arange(ROW_COUNT))) > 0.95


def test_learn_from_clusters_reproduces_the_clusters(people):
    stacked = Table(
        people[0].column_names,
        tuple(map(pa.concat_arrays, zip(*(table.columns for table in people), strict=True))),
    )
    true_pairs = np.arange(ROW_COUNT), np.arange(ROW_COUNT) + ROW_COUNT
    rules = create_learner(stacked, None).learn_from_clusters(np.tile(np.arange(ROW_COUNT), 2), NO_PAIRS)
    assert compute_join_f1(rules, stacked, None, true_pairs) > 0.99


def test_distil_command_writes_rules_that_join_runs(run_holo, people):
    for name, table in zip(("a.csv", "b.csv"), people, strict=True):
        pa.table(table.columns, table.column_names).to_pandas().to_csv(name, index=False)
    Path("labels.csv").write_text("left_row,right_row,match\n" + "".join(f"{n},{n},yes\n" for n in range(30)))
    align_arguments = "--align", "phone=tel", "--align", "name=Full name"
    for label_arguments in (), ("--labels", "labels.csv", "--labels-only"):
        assert (
            run_holo("distil", "a.csv", "b.csv", *align_arguments, *label_arguments, "--out", "out")[
                "counts"
            ]["clauses"]
            <= 5
        )
        run_holo("join", "a.csv", "b.csv", "--rules", "out/match_rules.txt", "--out", "joined")
        joined = pd.read_csv("joined/joined.csv")
        assert (joined["left_row"] == joined["right_row"]).mean() > 0.95
        assert len(joined) > 0.6 * ROW_COUNT
    assert "labelled yes" in run_holo("distil", "a.csv", "--labels-only", expect_error=True)


def test_learn_from_clusters_rejects_input_without_matches(people):
    with pytest.raises(InputError, match="no matches"):
        create_learner(people[0], None).learn_from_clusters(np.arange(ROW_COUNT), NO_PAIRS)
