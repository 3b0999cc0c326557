"""Learn a short join condition from labelled pairs or from a matcher's result.

The search chooses measures and thresholds greedily, and then tunes each clause against the others, as in
Wang, Li, Yu and Feng, "Entity Matching: How Similar Is Similar" (VLDB 2011). Scores are quantized to levels.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow.compute as pc

from holo.array_ops import (
    RowPairs,
    concatenate_ranges,
    pack_row_pairs,
    rank_within_runs,
    sort_unique,
    unpack_row_pairs,
)
from holo.errors import InputError
from holo.joins.conditions import JoinCondition, JoinPredicate, Measure, Operand
from holo.joins.planner import JoinPlan, JoinPlanner, sample_indices
from holo.joins.scores import JoinTables
from holo.settings import fraction_field
from holo.table.strings import get_string_lengths

Conjunction = dict[int, int]  # measure index -> minimum level
ColumnGroupPair = tuple[tuple[str, ...], tuple[str, ...]]  # the left and the right columns of one field

THRESHOLD_LEVEL_COUNT = 21  # gives similarity thresholds in readable steps of 0.05
_MAX_LEVEL = THRESHOLD_LEVEL_COUNT - 1
_SIMILARITY_THRESHOLDS = np.arange(1, THRESHOLD_LEVEL_COUNT) / _MAX_LEVEL
_MAX_EDITS = 3  # largest threshold of an `edit` predicate

_MAX_EDIT_MEAN_LENGTH = 16  # of a field that gets `edit`
_MIN_EDIT_SIMILARITY_MEAN_LENGTH = 5  # of a field that gets `edit_similarity`, exclusive
_MAX_EDIT_SIMILARITY_MEAN_LENGTH = 100  # of a field that gets `edit_similarity`
_MIN_WORD_MEAN_SPACES = 0.2  # spaces per value of a field that gets word measures, exclusive
_MIN_NGRAM_MEAN_LENGTH = 8  # of a field that gets n-gram Jaccard, exclusive
_NGRAM_SIZE = 3  # of n-gram Jaccard

_STARTS_PER_COST_FACTOR = 3  # one-predicate clauses from which the local search starts
_START_COST_FACTORS = (0.02, 0.2)  # discounts on a start's false positives, which later predicates remove
_SWEEP_COUNT = 2  # passes over the clauses
_INITIAL_F1 = 0.8  # assumed before the first clause, to set the cost of a false positive

_MATCH_SAMPLE_SIZE = 8_000  # target number of matches among the examples
_HARD_NEGATIVE_SAMPLE_SIZE = 20_000  # candidate pairs added to the examples in one iteration
_RANDOM_PAIR_SAMPLE_SIZE = 10_000  # random pairs among the examples
_MIN_SAMPLED_ROWS = 50  # left rows sampled even if they have more matches than the target
_MAX_MINING_ITERATIONS = 6  # of hard negative mining
_NON_MATCH_QUANTILE = 0.05  # of the labelled matches' similarity; unlabelled pairs below it are non-matches
_MAX_PREDICTED_PAIRS = 1_000_000  # a trial join stops after this many pairs, which suffice as negatives


@dataclass
class RuleSearchSettings:
    clauses: int = 5
    """Maximum number of or-clauses in the condition."""
    predicates: int = 3
    """Maximum number of predicates in a clause."""
    whole_rows: bool = False
    """Also consider measures on all columns concatenated. These are less interpretable and slower."""
    min_gain: float = fraction_field(0.002)
    """Minimum reduction in errors that a predicate must achieve, as a fraction of the number of matches."""


@dataclass(frozen=True)
class TrainingPairs:
    levels: np.ndarray  # [pairs, measures], from 0 to _MAX_LEVEL; higher is more similar
    match_weights: np.ndarray  # [pairs], the number of matches that each pair represents
    non_match_weights: np.ndarray  # [pairs], the number of non-matches that each pair represents

    def __getitem__(self, selection: np.ndarray) -> "TrainingPairs":
        return TrainingPairs(
            self.levels[selection], self.match_weights[selection], self.non_match_weights[selection]
        )

    def __add__(self, other: "TrainingPairs") -> "TrainingPairs":
        return TrainingPairs(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def evaluate_clauses(self, *clauses: Conjunction) -> np.ndarray:
        """Return `[pairs]`: whether each pair satisfies at least one of `clauses`."""
        is_predicted = np.zeros(len(self.levels), bool)
        for clause in clauses:
            is_predicted |= (self.levels[:, list(clause)] >= list(clause.values())).all(1)
        return is_predicted

    def compute_metrics(self, *clauses: Conjunction) -> dict[str, float]:
        is_predicted = self.evaluate_clauses(*clauses)
        true_positives, false_positives, match_count = (
            self.match_weights @ is_predicted,
            self.non_match_weights @ is_predicted,
            self.match_weights.sum(),
        )
        metrics = (
            true_positives / max(true_positives + false_positives, 1e-9),
            true_positives / match_count,
            2 * true_positives / (true_positives + false_positives + match_count),
        )
        return dict(zip(("precision", "recall", "f1"), np.round(metrics, 4).tolist(), strict=True))


@dataclass(frozen=True)
class MatchRules:
    condition: JoinCondition
    metrics: list[dict[str, float]]  # cumulative, on the examples: entry i covers clauses 0 to i


class MatchRuleLearner:
    """Learns match rules with hard negative mining.

    Pairs are packed into integer keys. In a self-join, the smaller row index is on the left.
    """

    def __init__(
        self, tables: JoinTables, fields: Sequence[ColumnGroupPair], settings: RuleSearchSettings, seed: int
    ) -> None:
        self.tables, self.settings, self.seed = tables, settings, seed
        self.measures = propose_measures(tables, fields, settings.whole_rows)
        self.rng = np.random.default_rng(seed)
        if not self.measures:
            raise InputError("No column has text to compare. Remove a text column from key or ignore.")

    def learn_from_labels(self, pairs: RowPairs, is_match: np.ndarray) -> MatchRules:
        """Learn from labels. Unlabelled pairs less similar than nearly all matches count as non-matches."""
        labelled = TrainingPairs(
            self._compute_levels(pack_row_pairs(*pairs)), is_match * 1.0, ~is_match * 1.0
        )
        rows = sample_indices(len(self.tables.left), _MATCH_SAMPLE_SIZE, self.rng)
        min_similarity = np.quantile(
            compute_total_similarity(labelled.levels[is_match], self.measures), _NON_MATCH_QUANTILE
        )
        weight = min(is_match.sum() / len(rows), 1)  # assumes about one true match per row

        def label_pairs(keys: np.ndarray) -> TrainingPairs:
            levels = self._compute_levels(keys)
            return TrainingPairs(
                levels,
                np.zeros(len(keys)),
                weight * (compute_total_similarity(levels, self.measures) < min_similarity),
            )

        clauses, _ = self._search_with_mining(labelled, self._to_unique_keys(pairs), rows, label_pairs)
        return self._build_rules(clauses, labelled)

    def learn_from_clusters(self, cluster_ids: np.ndarray, candidates: RowPairs) -> MatchRules:
        """Learn from `cluster_ids` `[rows]`. Pairs grow quadratically, so only sampled rows' are listed."""
        order = cluster_ids.argsort(kind="stable")
        successor_counts = np.empty_like(order)
        successor_counts[order] = rank_within_runs(cluster_ids[order][::-1])[::-1]
        rows = self._sample_left_rows(successor_counts.sum())
        right_rows = order[concatenate_ranges(order.argsort()[rows] + 1, successor_counts[rows])]
        return self._learn_from_complete_matches(
            (np.repeat(rows, successor_counts[rows]), right_rows), candidates, rows
        )

    def learn_from_matches(self, matches: RowPairs, candidates: RowPairs) -> MatchRules:
        return self._learn_from_complete_matches(matches, candidates, self._sample_left_rows(len(matches[0])))

    def _sample_left_rows(self, match_count: int) -> np.ndarray:
        if not match_count:
            raise InputError("The matcher finds no matches to describe. Pass some with --labels.")
        row_count = len(self.tables.left)
        return sample_indices(
            row_count, max(row_count * _MATCH_SAMPLE_SIZE // match_count, _MIN_SAMPLED_ROWS), self.rng
        )

    def _learn_from_complete_matches(
        self, matches: RowPairs, candidates: RowPairs, rows: np.ndarray
    ) -> MatchRules:
        """Learn with all other pairs of the left `rows` as non-matches, of which `candidates` are hardest."""
        match_keys, candidate_keys = (
            _filter_by_left_rows(self._to_unique_keys(pairs), rows) for pairs in (matches, candidates)
        )

        def label_pairs(keys: np.ndarray) -> TrainingPairs:
            is_match = np.isin(keys, match_keys)
            return TrainingPairs(self._compute_levels(keys), is_match * 1.0, ~is_match * 1.0)

        seen_keys = np.union1d(match_keys, self._sample_keys(candidate_keys))
        return self._build_rules(
            *self._search_with_mining(label_pairs(seen_keys), seen_keys, rows, label_pairs)
        )

    def _search_with_mining(
        self,
        examples: TrainingPairs,
        seen_keys: np.ndarray,
        rows: np.ndarray,
        label_pairs: Callable[[np.ndarray], TrainingPairs],
    ) -> tuple[list[Conjunction], TrainingPairs]:
        """Alternate between searching clauses and adding the unseen pairs that they predict for `rows`.

        Return the clauses with the best F1, and the examples on which it was measured.
        """
        random_pairs = (
            self.rng.choice(rows, _RANDOM_PAIR_SAMPLE_SIZE),
            self.rng.choice(len(self.tables.right), _RANDOM_PAIR_SAMPLE_SIZE),
        )
        sampled_keys = np.setdiff1d(_filter_by_left_rows(self._to_unique_keys(random_pairs), rows), seen_keys)
        new_examples, trials = label_pairs(sampled_keys), []
        for _ in range(_MAX_MINING_ITERATIONS):
            seen_keys, examples = np.union1d(seen_keys, sampled_keys), examples + new_examples
            clauses = search_clauses(examples, self.settings)
            unseen_keys = np.setdiff1d(self._predict_pair_keys(clauses, rows), seen_keys, assume_unique=True)
            sampled_keys = self._sample_keys(unseen_keys)
            new_examples = label_pairs(sampled_keys)
            reweighted_examples = replace(
                new_examples,
                non_match_weights=new_examples.non_match_weights
                * len(unseen_keys)
                / max(len(sampled_keys), 1),
            )
            trials.append((clauses, examples + reweighted_examples))
            if (
                reweighted_examples.non_match_weights.sum()
                <= self.settings.min_gain * examples.match_weights.sum()
            ):
                break
        return max(trials, key=lambda trial: trial[1].compute_metrics(*trial[0])["f1"])

    def _predict_pair_keys(self, clauses: list[Conjunction], rows: np.ndarray) -> np.ndarray:
        clause_plans = map(
            JoinPlanner(self.tables, self.seed).plan_clause, build_condition(clauses, self.measures).clauses
        )
        key_batches = []
        for pairs in JoinPlan(self.tables, tuple(clause_plans), self.tables.is_self_join).iterate_pairs(rows):
            key_batches.append(pack_row_pairs(*pairs))
            if sum(map(len, key_batches)) > _MAX_PREDICTED_PAIRS:
                break
        return np.concatenate(key_batches)

    def _build_rules(self, clauses: list[Conjunction], examples: TrainingPairs) -> MatchRules:
        metrics = [examples.compute_metrics(*clauses[: count + 1]) for count in range(len(clauses))]
        return MatchRules(build_condition(clauses, self.measures), metrics)

    def _compute_levels(self, keys: np.ndarray) -> np.ndarray:
        return compute_threshold_levels(self.tables, self.measures, *unpack_row_pairs(keys))

    def _to_unique_keys(self, pairs: RowPairs) -> np.ndarray:
        left, right = pairs
        if self.tables.is_self_join:
            left, right = np.minimum(left, right)[left != right], np.maximum(left, right)[left != right]
        return sort_unique(pack_row_pairs(left, right))

    def _sample_keys(self, keys: np.ndarray) -> np.ndarray:
        return keys[sample_indices(len(keys), _HARD_NEGATIVE_SAMPLE_SIZE, self.rng)]


def _filter_by_left_rows(keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return keys[np.isin(unpack_row_pairs(keys)[0], rows)]


def search_clauses(examples: TrainingPairs, settings: RuleSearchSettings) -> list[Conjunction]:
    """Return clauses in order of decreasing contribution to F1. The first is kept even without gain."""
    predicate_penalty, clauses = settings.min_gain * examples.match_weights.sum(), list[Conjunction]()
    for index in [*range(settings.clauses)] * _SWEEP_COUNT:
        other_clauses = clauses[:index] + clauses[index + 1 :]
        # With a false positive cost of f1 / (2 - f1), a positive gain implies a higher F1.
        f1 = examples.compute_metrics(*clauses)["f1"] if clauses else _INITIAL_F1
        uncovered = examples[~examples.evaluate_clauses(*other_clauses)]
        search = _ClauseSearch(uncovered, f1 / (2 - f1), predicate_penalty, settings.predicates)
        if index <= len(clauses):
            best_clause = search.find_best_clause(clauses[index : index + 1])
            clauses[index : index + 1] = (
                [best_clause] if search.compute_gain(best_clause) > 0 or not other_clauses else []
            )
    ordered = list[Conjunction]()
    while clauses:
        clauses.sort(key=lambda clause: examples.compute_metrics(*ordered, clause)["f1"])
        ordered.append(clauses.pop())
    return ordered


class _ClauseSearch:
    """Local search for the clause with the highest gain: covered pair utility minus a predicate penalty."""

    def __init__(
        self,
        examples: TrainingPairs,
        false_positive_cost: float,
        predicate_penalty: float,
        max_predicates: int,
    ) -> None:
        self.examples, self.predicate_penalty, self.max_predicates = (
            examples,
            predicate_penalty,
            max_predicates,
        )
        self.utilities = examples.match_weights - false_positive_cost * examples.non_match_weights

    def compute_gain(self, clause: Conjunction) -> float:
        return float(self.utilities @ self.examples.evaluate_clauses(clause)) - self.predicate_penalty * len(
            clause
        )

    def find_best_clause(self, initial_clauses: list[Conjunction]) -> Conjunction:
        starts = list(initial_clauses)
        for cost_factor in _START_COST_FACTORS:
            utilities = np.where(self.utilities > 0, self.utilities, cost_factor * self.utilities)
            gains, levels = _find_best_levels(self.examples.levels, utilities)
            starts += [
                {int(measure_index): int(levels[measure_index])}
                for measure_index in np.argsort(-gains, kind="stable")[:_STARTS_PER_COST_FACTOR]
            ]
        return max(map(self._improve_clause, starts), key=self.compute_gain)

    def _improve_clause(self, clause: Conjunction) -> Conjunction:
        """Add, replace or drop one predicate at a time until the gain stops increasing."""
        while True:
            reduced_clauses = [
                {
                    measure_index: level
                    for measure_index, level in clause.items()
                    if measure_index != dropped_index
                }
                for dropped_index in clause
            ]
            base_clauses = (
                [*reduced_clauses, clause] if len(clause) < self.max_predicates else reduced_clauses
            )
            neighbors = [*filter(None, reduced_clauses), *map(self._add_best_predicate, base_clauses)]
            best_clause = max(neighbors, key=self.compute_gain)
            if self.compute_gain(best_clause) <= self.compute_gain(clause) + 1e-9:
                return self._center_thresholds(clause)
            clause = best_clause

    def _add_best_predicate(self, clause: Conjunction) -> Conjunction:
        is_covered = self.examples.evaluate_clauses(clause)
        gains, levels = _find_best_levels(self.examples.levels[is_covered], self.utilities[is_covered])
        return clause | {int(measure_index := gains.argmax()): int(levels[measure_index])}

    def _center_thresholds(self, clause: Conjunction) -> Conjunction:
        """Move each threshold to the middle of the levels that maximize the gain."""
        for measure_index in list(clause):
            is_covered = self.examples.evaluate_clauses(
                {other_index: level for other_index, level in clause.items() if other_index != measure_index}
            )
            _, [level] = _find_best_levels(
                self.examples.levels[is_covered, measure_index, None], self.utilities[is_covered]
            )
            clause = clause | {measure_index: int(level)}
        return clause


def _find_best_levels(levels: np.ndarray, utilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each measure, the maximum gain of a threshold and the median level that attains it."""
    level_utilities = np.array([np.bincount(column, utilities, THRESHOLD_LEVEL_COUNT) for column in levels.T])
    gains = level_utilities[:, ::-1].cumsum(1)[:, ::-1][:, 1:]
    is_best = gains >= gains.max(1, keepdims=True) - 1e-9
    middle = (is_best.cumsum(1) > (is_best.sum(1, keepdims=True) - 1) // 2).argmax(1)
    return gains.max(1), middle + 1


def propose_measures(
    tables: JoinTables, fields: Sequence[ColumnGroupPair], whole_rows: bool
) -> list[Measure]:
    """Return measures for each field, simplest first. `whole_rows` adds the concatenation of all fields."""
    if whole_rows and len(fields) > 1:
        left_columns, right_columns = (tuple(chain(*side)) for side in zip(*fields, strict=True))
        fields = [*fields, (left_columns, right_columns)]
    return [measure for field in fields for measure in _propose_field_measures(tables, *field)]


def _propose_field_measures(
    tables: JoinTables, left_columns: tuple[str, ...], right_columns: tuple[str, ...]
) -> Iterator[Measure]:
    sides = (left_columns, tables.left), (right_columns, tables.right)
    folded = [Operand(names, is_folded=True).extract_texts(table) for names, table in sides]
    needs_folding = folded != [Operand(names).extract_texts(table) for names, table in sides]
    operands = Operand(left_columns, is_folded=needs_folding), Operand(right_columns, is_folded=needs_folding)
    sizes = get_string_lengths(folded[0])
    if not sizes.any():
        return
    mean_length, mean_spaces = (
        sizes[sizes > 0].mean(),
        pc.count_substring(folded[0], " ").to_numpy()[sizes > 0].mean(),
    )
    if mean_length <= _MAX_EDIT_MEAN_LENGTH:
        yield Measure("edit", *operands)
    if mean_spaces > _MIN_WORD_MEAN_SPACES:
        yield Measure("jaccard", *operands)
        yield Measure("cosine", *operands)
    if _MIN_EDIT_SIMILARITY_MEAN_LENGTH < mean_length <= _MAX_EDIT_SIMILARITY_MEAN_LENGTH:
        yield Measure("edit_similarity", *operands)
    if mean_length > _MIN_NGRAM_MEAN_LENGTH:
        yield Measure("jaccard", *operands, ngram_size=_NGRAM_SIZE)


def compute_threshold_levels(
    tables: JoinTables, measures: Sequence[Measure], left: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """Return `[pairs, measures]`: the highest level whose predicate each pair satisfies, or 0."""
    levels = np.zeros((len(left), len(measures)), np.uint8)
    for index, measure in enumerate(measures):
        scores = tables.get_scorer(measure).score_pairs(left, right)
        if measure.is_distance:
            levels[:, index] = np.where(scores <= _MAX_EDITS, _MAX_EDITS + 1 - scores, 0)
        else:
            levels[:, index] = _SIMILARITY_THRESHOLDS.searchsorted(np.nan_to_num(scores), "right")
    return levels


def compute_total_similarity(levels: np.ndarray, measures: Sequence[Measure]) -> np.ndarray:
    """Return `[pairs]`: the sum of the levels, each scaled to [0, 1]."""
    return levels @ np.array(
        [1 / (_MAX_EDITS + 1 if measure.is_distance else _MAX_LEVEL) for measure in measures]
    )


def build_condition(clauses: Sequence[Conjunction], measures: Sequence[Measure]) -> JoinCondition:
    def build_predicate(measure_index: int, level: int) -> JoinPredicate:
        measure = measures[measure_index]
        bound = (
            max(_MAX_EDITS + 1 - level, 0)
            if measure.is_distance
            else float(_SIMILARITY_THRESHOLDS[level - 1])
        )
        return JoinPredicate.from_bound(measure, bound)

    return JoinCondition(
        tuple(tuple(build_predicate(*item) for item in sorted(clause.items())) for clause in clauses)
    )
