"""Mine approximate functional dependencies (simple, composite and conditional) and predictable columns.

`ColumnLattice` screens candidates on sampled row pairs; this module measures them exactly on all rows. The
majority value of a group is its most frequent one, and the other values are its minority.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from statistics import median
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from rapidfuzz.distance import OSA
from rapidfuzz.process import cpdist
from torch import Tensor

from holo.discovery.hyperparameters import MinorityHyperparameters
from holo.discovery.lattice import ColumnLattice
from holo.discovery.profile import ColumnSet, MinedRule, MiningSettings, TableProfile
from holo.rules.counting import renumber_keys
from holo.rules.implication import DependencyGraph, IndexedDependency
from holo.rules.predicates import CellReference, ComparisonPredicate
from holo.rules.rule import build_conditional_rule, build_dependency_rule
from holo.table.strings import MISSING_VALUE_PATTERN, get_string_lengths, match_pattern
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    arange_like,
    count_keys,
    find_nonzero,
    gather_rows,
    index_fields,
    segment_argmax,
    segment_max,
    segment_sum,
)


@dataclass(frozen=True)
class GroupValueCounts:
    """A sparse contingency table, with one entry per (group, value). All tensors are `[entries]`."""

    groups: Tensor  # ascending dense IDs
    values: Tensor
    counts: Tensor  # rows, as float64

    @classmethod
    def from_groups(cls, groups: Tensor, values: Tensor) -> Self:
        """Count the `[rows]` pairs of `groups` and `values`, skipping rows in which either is negative."""
        value_count = int(values.max()) + 1 if len(values) else 1
        keys = gather_rows(groups * value_count + values, find_nonzero((groups | values) >= 0))
        keys, counts = count_keys(keys)
        return cls(
            (keys // value_count).unique_consecutive(return_inverse=True)[1],
            keys % value_count,
            counts.double(),
        )

    def select_entries(self, mask: Tensor) -> "GroupValueCounts":
        return index_fields(self, mask)

    def sum_by_group(self, amounts: Tensor) -> Tensor:
        """Return, for each entry, the sum of `amounts` over the entries of its group."""
        return gather_rows(segment_sum(amounts, self.groups, self._group_count), self.groups)

    def sum_by_value(self, amounts: Tensor) -> Tensor:
        """Return, for each entry, the sum of `amounts` over the entries with its value."""
        return gather_rows(torch.bincount(self.values, amounts), self.values)

    @cached_property
    def group_sizes(self) -> Tensor:
        return self.sum_by_group(self.counts)

    @cached_property
    def majority_indices(self) -> Tensor:
        """The index of the majority entry of each entry's group. The overall count breaks ties."""
        scores = self.counts + self.sum_by_value(self.counts) / (self.counts.sum() + 1)
        return segment_argmax(scores, self.groups, self._group_count)[self.groups]

    @cached_property
    def minority_counts(self) -> Tensor:
        """`counts`, with 0 for majority entries."""
        return self.counts * (self.majority_indices != arange_like(self.majority_indices))

    @cached_property
    def runner_up_counts(self) -> Tensor:
        """The largest minority count in each entry's group."""
        return segment_max(self.minority_counts, self.groups, self._group_count)[self.groups]

    def is_minority_systematic(self, params: MinorityHyperparameters) -> bool:
        """Return whether minority values repeat far beyond chance. If so, they are valid, not errors."""
        frequencies = self.sum_by_value(self.counts) / self.counts.sum()
        error_probability = (
            self.minority_counts.sum()
            / self.counts.sum()
            * frequencies
            / (1 - frequencies[self.majority_indices]).clamp(min=1e-9)
        )
        repeat_probability = 1 - (1 - error_probability.clamp(max=1)) ** (self.group_sizes - 2).clamp(min=0)
        is_bloc = (self.counts > 1) & (params.bloc_size_divisor * self.counts >= self.group_sizes)
        return bool(
            (self.minority_counts * (is_bloc.double() - repeat_probability)).sum()
            > self.minority_counts.sum() / params.systematic_divisor
        )

    @cached_property
    def _group_count(self) -> int:
        return int(self.groups[-1]) + 1 if len(self.groups) else 0


@dataclass(frozen=True)
class DependencyMetrics:
    support: int = 0  # rows that share their determinant with another row
    exception_count: int = 0  # minority rows
    effective_group_count: float = 0  # rows divided by the mean group size of a row
    strength: float = 0  # agreement beyond chance (μ⁺), excluding typos and placeholders
    lower_bound: float = 0  # lower confidence bound of `strength`
    repeated_exception_fraction: float = 0  # rows that share a minority value, beyond chance


def measure_dependency(profile: TableProfile, groups: Tensor, dependent: int) -> DependencyMetrics:
    """Measure how well the `[rows]` keys `groups` determine the column `dependent`."""
    all_entries = GroupValueCounts.from_groups(groups, profile.value_ids[dependent])
    all_entries = all_entries.select_entries(all_entries.group_sizes > 1)
    if not len(all_entries.counts):
        return DependencyMetrics()
    entries = all_entries.select_entries(~_find_typo_entries(profile, all_entries, dependent))
    entries = entries.select_entries(entries.group_sizes > 1)
    row_count = float(entries.counts.sum())
    if not row_count:
        return DependencyMetrics()
    frequencies = entries.sum_by_value(entries.counts) / row_count
    chance = float((entries.counts * frequencies).sum()) / row_count
    agreement = float((entries.counts * (entries.counts - 1) / (entries.group_sizes - 1)).sum()) / row_count
    # The first row of a group cannot contradict the dependency, so it is not a trial.
    trial_count = row_count - float((entries.counts / entries.group_sizes).sum())
    variance = (max(agreement * (1 - agreement), 0) + 1 / trial_count) / trial_count
    margin = profile.hyperparameters.dependencies.confidence_z_score * math.sqrt(variance)
    scale = max(1 - chance, 1e-9)
    minority_mass = (1 - frequencies[entries.majority_indices]).clamp(min=1e-9)
    other_exceptions = (entries.sum_by_group(entries.minority_counts) - 1).clamp(min=0)
    repeat_probability = 1 - (1 - (frequencies / minority_mass).clamp(max=1)) ** other_exceptions
    excess_repeats = entries.minority_counts * ((entries.counts > 1).double() - repeat_probability)
    return DependencyMetrics(
        support=int(all_entries.counts.sum()),
        exception_count=int(all_entries.minority_counts.sum()),
        effective_group_count=row_count**2 / float((entries.counts * entries.group_sizes).sum()),
        strength=(agreement - chance) / scale,
        lower_bound=(agreement - margin - chance) / scale,
        repeated_exception_fraction=float(excess_repeats.sum()) / row_count,
    )


def is_typo_or_placeholder(
    profile: TableProfile, column: int, values: Tensor, intended_values: Tensor
) -> Tensor:
    """Return which value IDs are placeholders, or rare near matches of the paired `intended_values`."""
    params = profile.hyperparameters.typos
    texts = pa.array(profile.get_distinct_texts(column), pa.large_string())
    counts = profile.value_counts[column]
    observed_ids, intended_ids = values.cpu().numpy(), intended_values.cpu().numpy()
    text_pair = [
        pc.utf8_lower(pc.utf8_slice_codeunits(texts.take(ids), 0, params.max_compared_length))
        for ids in (observed_ids, intended_ids)
    ]
    max_lengths = np.maximum(*map(get_string_lengths, text_pair))
    distances = cpdist(*(side.to_pylist() for side in text_pair), scorer=OSA.distance)
    is_similar = distances <= np.maximum(max_lengths / params.characters_per_edit, max_lengths > 1)
    # Similar digits do not make one valid number a typo of another.
    is_text = profile.get_column_kind(column) == "text"
    is_similar &= is_text | np.isnan(profile.get_distinct_numbers(column)[observed_ids])
    is_placeholder = match_pattern(text_pair[0], rf"\s*(?i:{MISSING_VALUE_PATTERN})\s*")
    is_rare = params.min_frequency_ratio * counts[values] <= counts[intended_values]
    is_typo = is_rare & torch.as_tensor(is_similar, device=is_rare.device)
    return is_typo | torch.as_tensor(is_placeholder, device=is_rare.device)


def _find_typo_entries(profile: TableProfile, entries: GroupValueCounts, column: int) -> Tensor:
    """Mask the minority entries whose value is mostly in a minority, and is a typo or placeholder."""
    suspects = find_nonzero(
        (entries.minority_counts > 0)
        & (2 * entries.sum_by_value(entries.minority_counts) > entries.sum_by_value(entries.counts))
    )
    is_typo = torch.zeros_like(entries.counts, dtype=torch.bool)
    if not len(suspects):
        return is_typo
    intended_values = entries.values[entries.majority_indices[suspects]]
    is_typo[suspects] = is_typo_or_placeholder(profile, column, entries.values[suspects], intended_values)
    return is_typo


MetricsByDeterminant = dict[ColumnSet, DependencyMetrics]  # for one dependent


class DependencySearch:
    """Finds the determinants of each column, width by width. The constructor runs the search.

    `noise_rate` is the table's typical exception fraction, from which the required strength is derived.
    """

    def __init__(
        self,
        lattice: ColumnLattice,
        disabled_dependencies: Collection[IndexedDependency],
        settings: MiningSettings,
    ) -> None:
        self._lattice = lattice
        self._profile = lattice.profile
        self._params = params = settings.hyperparameters.dependencies
        self._disabled_dependencies = disabled_dependencies
        single_metrics = {
            dependent: self._measure_determinants(
                [columns for columns, estimate in column_sets if estimate >= params.min_screened_strength],
                dependent,
            )
            for dependent, column_sets in lattice.rank_determinants(1, params.max_single_candidates).items()
        }
        self._min_strength = settings.min_strength
        self.noise_rate, self._required_strength = self._estimate_noise(single_metrics, self._min_strength)
        self._accepted_by_dependent = {
            dependent: self._select_determinants(candidates)
            for dependent, candidates in single_metrics.items()
        }
        for width in range(2, settings.width + 1):
            self._search_width(width)

    @property
    def dependencies(self) -> dict[IndexedDependency, DependencyMetrics]:
        """The accepted dependencies, strongest first."""
        items = (
            ((columns, dependent), metrics)
            for dependent, accepted in self._accepted_by_dependent.items()
            for columns, metrics in accepted.items()
        )
        return dict(sorted(items, key=lambda item: -item[1].strength))

    def build_mined_rule(self, dependency: IndexedDependency) -> MinedRule:
        *determinant_names, dependent_name = self._profile.get_column_names([*dependency[0], dependency[1]])
        metrics = self._accepted_by_dependent[dependency[1]][dependency[0]]
        rule = build_dependency_rule(determinant_names, dependent_name, is_learned=True)
        return MinedRule(rule, "dependency", metrics.support, metrics.exception_count)

    def find_conditional_dependencies(self) -> list[MinedRule]:
        """Find the best supported `column = value, determinant -> dependent` per undetermined column."""
        profile, best_rules = self._profile, dict[int, MinedRule]()
        for column, value, determinant, dependent in self._iterate_conditional_candidates():
            is_excluded = (
                determinant in profile.continuous_columns
                or ((determinant,), dependent) in self._disabled_dependencies
            )
            if self._accepted_by_dependent[dependent] or is_excluded:
                continue
            groups = profile.value_ids[determinant].masked_fill(profile.value_ids[column] != value, NULL_CODE)
            metrics = measure_dependency(profile, groups, dependent)
            best_support = best_rules[dependent].support if dependent in best_rules else 0
            if (
                metrics.support > best_support
                and metrics.effective_group_count >= self._params.min_conditional_groups
                and self._meets_thresholds(metrics, self._required_strength, 0)
            ):
                condition_name, determinant_name, dependent_name = profile.get_column_names(
                    [column, determinant, dependent]
                )
                condition = ComparisonPredicate(
                    CellReference(condition_name), "=", profile.build_literal(column, value)
                )
                rule = replace(
                    build_conditional_rule([condition], [determinant_name], dependent_name), is_learned=True
                )
                best_rules[dependent] = MinedRule(
                    rule, "conditional", metrics.support, metrics.exception_count
                )
        return list(best_rules.values())

    def _estimate_noise(
        self, single_metrics: dict[int, MetricsByDeterminant], min_strength: float
    ) -> tuple[float, float]:
        """Return the table's median exception fraction, and the strength to require of a dependency.

        Only dependencies with many groups and values are used, because a mere correlation cannot explain
        them.
        """
        params = self._params
        reliable = [
            [
                metrics
                for metrics in candidates.values()
                if metrics.effective_group_count >= params.min_reliable_groups
                and self._meets_thresholds(metrics, min_strength, params.strength_slack)
            ]
            for dependent, candidates in single_metrics.items()
            if self._profile.chance_agreement[dependent] <= params.max_reliable_chance_agreement
        ]
        best_metrics = [
            max(candidates, key=lambda metrics: metrics.strength) for candidates in reliable if candidates
        ]
        if not best_metrics:
            return 0, max(params.noise_free_strength, min_strength)
        deficit = median(1 - metrics.strength for metrics in best_metrics)
        required_strength = min(
            1 - params.noise_deficit_factor * deficit - params.strength_margin, params.noise_free_strength
        )
        noise_rate = median(metrics.exception_count / metrics.support for metrics in best_metrics)
        return noise_rate, max(required_strength, min_strength)

    def _search_width(self, width: int) -> None:
        """Search determinants of `width` columns. One must be far stronger than narrower ones."""
        params = self._params
        lattice = self._lattice
        open_dependents = [
            dependent
            for dependent, accepted in self._accepted_by_dependent.items()
            if _compute_deficit(accepted) > params.strength_margin
        ]
        lattice.expand_level(width, open_dependents, DependencyGraph(self.dependencies))
        strongest = lattice.rank_determinants(width, params.max_composite_candidates)
        for dependent in open_dependents:
            previous_deficit = _compute_deficit(self._accepted_by_dependent[dependent])
            required_strength = (
                max(self._required_strength - 2 * self.noise_rate, 1 - previous_deficit / 2)
                - params.strength_slack
            )
            candidates = [
                columns for columns, estimate in strongest.get(dependent, []) if estimate >= required_strength
            ]
            improved = {
                columns: metrics
                for columns, metrics in self._measure_determinants(candidates, dependent).items()
                if 1 - metrics.lower_bound
                < params.max_subset_deficit_ratio * (1 - self._get_best_subset_strength(columns, dependent))
            }
            accepted = self._select_determinants(improved)
            if accepted and (
                previous_deficit == 1
                or _compute_deficit(accepted) < previous_deficit / params.min_deficit_reduction
            ):
                cardinalities = [len(counts) for counts in self._profile.value_counts]
                simplest = min(accepted, key=lambda columns: math.prod(cardinalities[i] for i in columns))
                self._accepted_by_dependent[dependent] = {simplest: accepted[simplest]}

    def _get_best_subset_strength(self, columns: ColumnSet, dependent: int) -> float:
        subset_statistics = (
            self._lattice.statistics.get(subset) for subset in combinations(columns, len(columns) - 1)
        )
        return max(float(statistics.strength[dependent]) for statistics in subset_statistics if statistics)

    def _measure_determinants(self, column_sets: list[ColumnSet], dependent: int) -> MetricsByDeterminant:
        return {
            columns: measure_dependency(
                self._profile, renumber_keys(self._profile.compute_group_keys(columns)), dependent
            )
            for columns in column_sets
            if (columns, dependent) not in self._disabled_dependencies
            and self._profile.continuous_columns.isdisjoint(columns)
        }

    def _select_determinants(self, candidates: MetricsByDeterminant) -> MetricsByDeterminant:
        accepted = {
            columns: metrics
            for columns, metrics in candidates.items()
            if self._is_acceptable(columns, metrics)
        }
        # Noise in a determinant can double its deficit.
        max_deficit = 2 * _compute_deficit(accepted) + self._params.strength_margin
        return {
            columns: metrics for columns, metrics in accepted.items() if 1 - metrics.strength <= max_deficit
        }

    def _is_acceptable(self, columns: ColumnSet, metrics: DependencyMetrics) -> bool:
        """Test composites strictly, since many are tried; allow single columns some sampling error."""
        if len(columns) > 1:
            return self._meets_thresholds(metrics, self._required_strength, 0)
        sampling_allowance = min((metrics.strength - metrics.lower_bound) / 2, self.noise_rate) * (
            metrics.effective_group_count >= self._params.min_reliable_groups
        )
        return self._meets_thresholds(
            metrics,
            max(self._required_strength - sampling_allowance, self._min_strength),
            self._params.strength_slack,
        )

    def _meets_thresholds(self, metrics: DependencyMetrics, required_strength: float, slack: float) -> bool:
        """Apply all thresholds. Repeated exceptions indicate two entities with one name, not errors."""
        params = self._params
        return (
            metrics.support >= self._profile.min_support
            and metrics.effective_group_count >= params.min_effective_groups
            and metrics.strength >= required_strength
            and metrics.lower_bound >= required_strength - slack
            and metrics.exception_count <= params.max_exception_fraction * metrics.support
            and metrics.repeated_exception_fraction
            <= max(
                params.max_repeated_exception_floor,
                params.max_repeated_exception_ratio * (1 - metrics.strength),
            )
        )

    def _iterate_conditional_candidates(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield the (column, value ID, determinant, dependent) tuples that pass screening."""
        profile, lattice = self._profile, self._lattice
        pairs = [
            pair
            for pair in lattice.get_column_sets(2)
            if not lattice.statistics[pair].is_duplicate_record_key
        ]
        for column in profile.groupable_columns:
            frequent_values = find_nonzero(profile.value_counts[column] >= profile.min_support)
            if not len(frequent_values):
                continue
            chance = _compute_agreement_by_value(profile, (column,))[frequent_values]
            for determinant in (sum(pair) - column for pair in pairs if column in pair):
                agreement = _compute_agreement_by_value(profile, (column, determinant))[frequent_values]
                strength = (agreement - chance) / (1 - chance)
                is_candidate = strength >= self._required_strength - self._params.strength_slack
                for index, dependent in is_candidate.nonzero().tolist():
                    if dependent not in (column, determinant) and dependent in self._accepted_by_dependent:
                        yield column, int(frequent_values[index]), determinant, dependent


def _compute_agreement_by_value(profile: TableProfile, columns: ColumnSet) -> Tensor:
    """Return each column's agreement among row pairs that agree on `columns`.

    The result is `[values of columns[0], all columns]`.
    """
    *rows, _ = profile.sample_group_pairs(profile.compute_group_keys(columns, profile.sample_size))
    left_ids, right_ids = (profile.value_ids_by_row.index_select(0, row_indices) for row_indices in rows)
    is_compared = (left_ids | right_ids) >= 0
    values, value_count = left_ids[:, columns[0]].long(), len(profile.value_counts[columns[0]])
    agreement_counts = segment_sum((left_ids == right_ids) & is_compared, values, value_count)
    return agreement_counts / (segment_sum(is_compared, values, value_count) + 1)


def _compute_deficit(candidates: MetricsByDeterminant) -> float:
    """Return 1 minus the highest strength among `candidates`, or 1 if there are none."""
    return 1 - max((metrics.strength for metrics in candidates.values()), default=0)


@dataclass(frozen=True)
class PredictableColumn:
    column: str
    by: list[str]  # the predictor columns
    accuracy: float  # of the majority value among the other rows that agree on `by`
    baseline: float  # accuracy of always predicting the most frequent value
    use: str  # "repair" if a dependency holds, else "impute"


def find_predictable_columns(
    lattice: ColumnLattice, dependencies: Collection[IndexedDependency]
) -> Iterator[PredictableColumn]:
    """Yield the dependents of `dependencies`, and other columns that are predicted above baseline."""
    params = lattice.profile.hyperparameters.predictors
    profile = lattice.profile
    column_sets = [
        columns
        for columns, statistics in lattice.statistics.items()
        if not statistics.is_duplicate_record_key
    ]
    if not column_sets:
        return
    set_statistics = [lattice.statistics[columns] for columns in column_sets]
    scores = torch.stack(
        [statistics.strength * statistics.duplicate_fraction**0.5 for statistics in set_statistics], 1
    )
    best_indices = scores.argsort(descending=True, stable=True)[:, : params.max_column_sets].tolist()
    for column in profile.groupable_columns:
        determinants = [columns for columns, dependent in dependencies if dependent == column]
        candidates = determinants or [
            column_sets[index] for index in best_indices[column] if column not in column_sets[index]
        ]
        accuracies = {columns: _compute_accuracy(profile, columns, column) for columns in candidates}
        if not accuracies:
            continue
        predictors = max(
            accuracies, key=lambda columns: accuracies[columns] - params.column_penalty * len(columns)
        )
        counts = profile.value_counts[column]
        baseline = float(counts.max() / counts.sum())
        min_gain = max(params.min_error_reduction * (1 - baseline), 2 / float(counts.sum()) ** 0.5)
        if determinants or accuracies[predictors] - baseline >= min_gain:
            name, use = profile.vocabulary.column_names[column], "repair" if determinants else "impute"
            accuracy = round(accuracies[predictors], 4)
            yield PredictableColumn(
                name, profile.get_column_names(predictors), accuracy, round(baseline, 4), use
            )


def _compute_accuracy(profile: TableProfile, columns: ColumnSet, dependent: int) -> float:
    """Return the leave-one-out accuracy of the group majority, falling back on the column's mode."""
    counts = profile.value_counts[dependent]
    entries = GroupValueCounts.from_groups(
        renumber_keys(profile.compute_group_keys(columns)), profile.value_ids[dependent]
    )
    margins = entries.counts[entries.majority_indices] - entries.runner_up_counts
    is_majority = entries.minority_counts == 0
    majority_hits = entries.counts[is_majority & (margins > 1)].sum()
    is_tied = is_majority & (margins == 1)
    is_mode = entries.values == counts.argmax()
    fallback_hits = counts.max() - entries.counts[is_mode & ~is_tied].sum()
    return float((majority_hits + fallback_hits) / counts.sum())
