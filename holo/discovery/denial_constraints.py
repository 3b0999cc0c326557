"""Mine denial constraints: orders, arithmetic formulas, and implications between the cells of a row.

The evidence set of a sample records the outcome of every comparison for each row or row pair. Matrix products
over it score all candidates at once, and the few that pass are verified on the whole table.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from holo.discovery.dependencies import GroupValueCounts
from holo.discovery.lattice import ColumnLattice
from holo.discovery.profile import ColumnSet, MinedRule, TableProfile
from holo.rules.counting import renumber_keys
from holo.rules.implication import DependencyGraph, IndexedDependency, compute_minimal_cover
from holo.rules.predicates import (
    BinaryOperation,
    BlankPredicate,
    CellReference,
    ComparisonPredicate,
    Predicate,
    build_pair_comparison,
    negate_predicate,
)
from holo.rules.rule import Rule
from holo.similarity.sorting import sort_with_order
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import find_nonzero, segment_rank


class OrderConstraintSearch:
    """Finds order rules on number and date columns: bounds, trends and non-overlapping intervals.

    A context is a set of columns on which two rows must agree. `low`, `high`, `left` and `right` index the
    ordered columns `_columns`, not the table.
    """

    def __init__(
        self, lattice: ColumnLattice, dependency_graph: DependencyGraph, max_exception_rate: float
    ) -> None:
        self._lattice = lattice
        self._dependency_graph = dependency_graph
        self._max_exception_rate = max_exception_rate
        self._profile = profile = lattice.profile
        self._params = profile.hyperparameters.orders
        self._alias_columns = dependency_graph.find_alias_columns()
        ordered_columns = list(filter(self._is_ordered_column, range(len(profile.value_counts))))
        self._columns = ordered_columns[: self._params.max_columns]
        self._column_names = profile.get_column_names(self._columns)
        self._numbers = profile.get_number_matrix(self._columns)

    def find_rules(self) -> list[MinedRule]:
        if len(self._columns) < 2:
            return []
        return [*self._bound_rules.values(), *self._find_trend_rules(), *self._find_overlap_rules()]

    def _is_ordered_column(self, column: int) -> bool:
        """Return whether `column` has orderable numbers or dates and is not a row counter."""
        profile = self._profile
        if profile.get_column_kind(column) == "text" or profile.vocabulary.formats[column].is_order_ambiguous:
            return False
        numbers = (
            torch.as_tensor(profile.get_distinct_numbers(column), device=profile.codes.device).sort().values
        )
        is_row_counter = (
            profile.get_column_kind(column) == "number"
            and (numbers.diff() == 1).sum() > self._params.max_serial_fraction * profile.row_count
        )
        return len(numbers) > 2 and not is_row_counter

    @cached_property
    def _bound_rules(self) -> dict[tuple[int, int], MinedRule]:
        """The rules `low <= high` within a row that shuffled rows would often violate."""
        params = self._params
        sample, rules = self._numbers[: params.bound_sample_rows], {}
        violation_counts = (sample[:, :, None] > sample[:, None]).sum(0)
        chance_counts = (sample[:, :, None] > sample.roll(1, 0)[:, None]).sum(0)
        for low, high in (
            (chance_counts >= params.min_chance_ratio * (violation_counts + 2)).nonzero().tolist()
        ):
            differences = self._numbers[:, low] - self._numbers[:, high]
            support, exception_count = int(differences.isfinite().sum()), int((differences > 0).sum())
            low_kind, high_kind = (self._profile.get_column_kind(self._columns[i]) for i in (low, high))
            if (
                low_kind == high_kind
                and (differences < 0).sum() > params.min_strict_ratio * exception_count
                and self._meets_thresholds(support, exception_count)
            ):
                low_cell, high_cell = (CellReference(self._column_names[i]) for i in (low, high))
                rule = Rule((ComparisonPredicate(low_cell, ">", high_cell),), is_learned=True)
                rules[(low,), high] = MinedRule(rule, "order", support, exception_count)
        # Order is transitive, like functional dependency, so the same minimal cover applies.
        return {(low, high): rules[(low,), high] for (low,), high in compute_minimal_cover(list(rules))}

    @cached_property
    def _pairs_by_context(self) -> dict[ColumnSet, tuple[Tensor, Tensor]]:
        """Per context, most general first: the numbers of sampled t1 and t2, `[pairs, columns]` each."""
        profile, statistics = self._profile, self._lattice.statistics
        contexts = [
            columns
            for columns in statistics
            if len(columns) <= 2 and not self._alias_columns.intersection(columns)
        ]
        contexts.sort(key=lambda columns: (len(columns), -statistics[columns].duplicate_fraction))
        pairs = {
            context: profile.sample_group_pairs(profile.compute_group_keys(context, profile.sample_size))
            for context in [(), *contexts[: self._params.max_contexts]]
        }
        return {
            context: (self._numbers[t1_rows], self._numbers[t2_rows])
            for context, (t1_rows, t2_rows, _) in pairs.items()
        }

    def _find_trend_rules(self) -> Iterator[MinedRule]:
        """Yield rules that one column is monotonic in another within a context, unless implied."""
        trends, verified_count = list[tuple[ColumnSet, int, int]](), 0
        for context, left, right, is_increasing in self._iterate_trend_candidates():
            closure = self._dependency_graph.compute_closure(context)
            known_pairs = [pair for general_context, *pair in trends if closure.issuperset(general_context)]
            trend_graph = DependencyGraph(
                ((source,), target) for pair in known_pairs for source, target in (pair, pair[::-1])
            )
            both_vary = closure.isdisjoint((self._columns[left], self._columns[right]))
            if both_vary and right not in trend_graph.compute_closure([left]):
                if mined_rule := self._verify_trend(context, left, right, is_increasing):
                    trends.append((context, left, right))
                    yield mined_rule
                if (verified_count := verified_count + 1) == self._params.max_verified_trends:
                    return

    def _iterate_trend_candidates(self) -> Iterator[tuple[ColumnSet, int, int, bool]]:
        """Yield (context, left, right, is_increasing) for trends that hold in the sample.

        The context must lower the fraction of discordant pairs, since smaller groups alone lower their count.
        """
        params = self._params
        min_pair_count = self._profile.hyperparameters.min_support_rows
        discordance: dict[ColumnSet, Tensor] = {}
        for context, (t1_numbers, t2_numbers) in self._pairs_by_context.items():
            signs = (t1_numbers - t2_numbers).nan_to_num().sign().float()
            balance, pair_counts = signs.T @ signs, signs.abs().T @ signs.abs()
            discordant_counts = (pair_counts - balance.abs()) / 2
            discordance[context] = discordant_counts / pair_counts.clamp(min=1)
            is_candidate = discordance[context] <= params.discordance_factor * self._max_exception_rate
            is_candidate &= pair_counts >= max(min_pair_count, len(signs) / params.trend_support_divisor)
            for general_context in (columns for columns in discordance if set(columns) < set(context)):
                expected_counts = discordance[general_context] * pair_counts
                is_candidate &= expected_counts >= params.min_context_ratio * (discordant_counts + 2)
            for left, right in is_candidate.triu(1).nonzero().tolist():
                yield context, left, right, bool(balance[left, right] > 0)

    def _verify_trend(
        self, context: ColumnSet, left: int, right: int, is_increasing: bool
    ) -> MinedRule | None:
        params = self._params
        numbers = self._numbers[:, [left, right]]
        groups = renumber_keys(self._profile.compute_group_keys(context))
        rows = find_nonzero((groups != NULL_CODE) & numbers.isfinite().all(1))
        groups, ranks = groups[rows], [values.unique(return_inverse=True)[1] for values in numbers[rows].T]
        signed_ranks = ranks[1] * (1 if is_increasing else -1)
        inversion_rate = _compute_inversion_rate(groups, ranks[0], signed_ranks)
        if inversion_rate > params.inversion_factor * self._max_exception_rate:
            return None
        entries_by_column = [GroupValueCounts.from_groups(groups, column_ranks) for column_ranks in ranks]
        rare_counts = [
            entries.counts[segment_rank(entries.groups, entries.counts) >= 2] for entries in entries_by_column
        ]
        # Two columns of which one is zero in every row would be trivially ordered.
        both_vary = (ranks[0] != ranks[0].bincount().argmax()) & (ranks[1] != ranks[1].bincount().argmax())
        informative_rows = min(both_vary.sum(), *(counts.sum() for counts in rare_counts))
        if informative_rows < len(rows) / params.trend_support_divisor:
            return None
        if min(map(len, rare_counts)) < params.min_trend_values:
            return None
        support = min(
            int(entries.counts[entries.counts < entries.group_sizes].sum()) for entries in entries_by_column
        )
        left_size, right_size = (len(entries.counts) for entries in entries_by_column)
        leading, trailing = (left, right) if left_size >= right_size else (right, left)
        order_predicates = (
            build_pair_comparison(self._column_names[leading], ">"),
            build_pair_comparison(self._column_names[trailing], "<" if is_increasing else ">"),
        )
        return self._verify_rule(context, order_predicates, support)

    def _find_overlap_rules(self) -> Iterator[MinedRule]:
        """Yield rules that the intervals between two bounded columns never overlap within a context."""
        for low, high in self._bound_rules:
            overlaps_by_context = {
                context: (t1_numbers[:, low] < t2_numbers[:, high])
                & (t2_numbers[:, low] < t1_numbers[:, high])
                for context, (t1_numbers, t2_numbers) in self._pairs_by_context.items()
                if len(context) <= 1
            }
            chance_rate, accepted_columns = float(overlaps_by_context.pop(()).float().mean()), list[int]()
            for context, is_overlap in overlaps_by_context.items():
                closure = self._dependency_graph.compute_closure(context)
                is_implied = not closure.isdisjoint(
                    (*accepted_columns, self._columns[low], self._columns[high])
                )
                if is_implied or chance_rate * len(is_overlap) < self._params.min_chance_ratio * (
                    is_overlap.sum() + 1
                ):
                    continue
                start = self._column_names[low]
                end = self._column_names[high]
                sizes = self._profile.value_counts[context[0]]
                starts_before_end = ComparisonPredicate(CellReference(start), "<", CellReference(end, 1))
                order_predicates = (
                    starts_before_end,
                    ComparisonPredicate(CellReference(end), ">", CellReference(start, 1)),
                )
                if mined_rule := self._verify_rule(context, order_predicates, int(sizes[sizes > 1].sum())):
                    accepted_columns += context
                    yield mined_rule

    def _verify_rule(
        self, context: ColumnSet, order_predicates: tuple[Predicate, ...], support: int
    ) -> MinedRule | None:
        equalities = (build_pair_comparison(name, "=") for name in self._profile.get_column_names(context))
        rule = Rule((*equalities, *order_predicates), is_learned=True)
        exception_count = self._profile.count_exceptions(rule)
        is_accepted = self._meets_thresholds(support, exception_count, len(rule.columns))
        return MinedRule(rule, "order", support, exception_count) if is_accepted else None

    def _meets_thresholds(self, support: int, exception_count: int, column_count: int = 2) -> bool:
        """Test support and exceptions. The allowance grows with the cells that can be wrong."""
        max_exceptions = column_count * self._max_exception_rate * support / 2
        return support >= self._profile.min_support and exception_count <= max_exceptions


def _compute_inversion_rate(groups: Tensor, leading_ranks: Tensor, trailing_ranks: Tensor) -> float:
    """Return how often `trailing_ranks` falls between adjacent `leading_ranks` within a group.

    The rate is near 0 for a monotonic trend and near 0.5 for a mere correlation.
    """
    keys, order = sort_with_order(groups * len(leading_ranks) + leading_ranks)
    sizes = keys.unique_consecutive(return_counts=True)[1]
    first_rows = order[sizes.cumsum(0) - sizes]
    weights = sizes[1:].minimum(sizes[:-1]) * (groups[first_rows].diff() == 0)
    return float((weights * (trailing_ranks[first_rows].diff() < 0)).sum() / weights.sum().clamp(min=1))


_OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {"+": torch.add, "*": torch.mul}


def find_formula_rules(
    profile: TableProfile, max_exception_rate: float
) -> Iterator[tuple[MinedRule, list[IndexedDependency]]]:
    """Yield rules `c = a + b` and `c = a * b`, each with the dependencies that it implies."""
    params = profile.hyperparameters.formulas
    columns = [
        column
        for column, counts in enumerate(profile.value_counts)
        if profile.get_column_kind(column) == "number" and len(counts) > 2
    ]
    columns, target_columns = columns[: params.max_columns], set[int]()
    sample = profile.get_number_matrix(columns, params.sample_rows)
    # Both operations commute, so each pair of operands is tested once.
    operand_pairs = torch.triu_indices(len(columns), len(columns), 1, device=sample.device)
    targets, (left_operands, right_operands) = sample[:, :, None], sample[:, None, operand_pairs].unbind(2)
    for operator, operation in _OPERATIONS.items():
        results = operation(left_operands, right_operands)
        # Adding zero or multiplying by one is no evidence.
        is_informative = (
            (results != left_operands) & (results != right_operands) & (results - targets).isfinite()
        )
        match_counts = (torch.isclose(results, targets, 1e-9, 0) & is_informative).sum(0)
        is_candidate = match_counts >= params.min_match_fraction * is_informative.sum(0)
        is_candidate &= match_counts >= len(sample) / params.support_divisor
        for target_index, pair_index in is_candidate.nonzero().tolist():
            indices = [target_index, *operand_pairs[:, pair_index].tolist()]
            target, *operand_columns = formula_columns = [columns[index] for index in indices]
            result, *operands = map(CellReference, profile.get_column_names(formula_columns))
            formula = BinaryOperation(operands[0], operator, operands[1])
            rule = Rule((ComparisonPredicate(result, "!=", formula),), is_learned=True)
            support = int(profile.get_number_matrix(formula_columns).isfinite().all(1).sum())
            if target in target_columns or support < profile.min_support:
                continue
            exception_count = profile.count_exceptions(rule)
            if exception_count <= params.exception_factor * max_exception_rate * support:
                target_columns.add(target)
                determinants = (
                    combinations(sorted(formula_columns), 2) if operator == "+" else [tuple(operand_columns)]
                )
                dependencies = [
                    (determinant, sum(formula_columns) - sum(determinant)) for determinant in determinants
                ]
                yield MinedRule(rule, "formula", support, exception_count), dependencies


class _CellTest(NamedTuple):
    """A predicate on one cell, with its outcome in every row."""

    column: int
    predicate: Predicate
    holds: Tensor  # [rows]
    fails: Tensor  # [rows]; a comparison with a blank neither holds nor fails


def find_implication_rules(
    profile: TableProfile, dependency_graph: DependencyGraph, max_exception_rate: float
) -> Iterator[MinedRule]:
    """Yield, for each cell test as a consequence, the condition that implies it in the most rows."""
    params = profile.hyperparameters.implications
    aliases = dependency_graph.find_alias_columns()
    tests = [
        test
        for column in range(len(profile.value_counts))
        if column not in aliases
        for test in _iterate_cell_tests(profile, column)
    ]
    if not tests:
        return
    sample_size = max(params.sample_cells // len(tests), params.min_sample_rows)
    holds = torch.stack([test.holds[:sample_size] for test in tests], 1).float()
    fails = torch.stack([test.fails[:sample_size] for test in tests], 1).float()
    support_counts, violation_counts = holds.T @ holds, holds.T @ fails
    base_rates = holds.sum(0) / (holds + fails).sum(0).clamp(min=1)
    columns = profile.codes.new_tensor([test.column for test in tests])
    max_rates = torch.clamp((1 - base_rates) / params.min_chance_ratio, max=max_exception_rate)
    is_candidate = violation_counts <= (support_counts + violation_counts) * max_rates
    is_candidate &= support_counts * -base_rates.log() >= params.min_evidence
    is_candidate &= columns[:, None] != columns
    closures = {
        column: dependency_graph.compute_closure([column]) for column in range(len(profile.value_counts))
    }
    used_pairs = set[frozenset[int]]()
    for consequence_index, consequence in enumerate(tests):
        condition_indices = find_nonzero(is_candidate[:, consequence_index])
        order = support_counts[condition_indices, consequence_index].argsort(descending=True, stable=True)
        for condition_index in condition_indices[order].tolist():
            condition = tests[condition_index]
            pair = frozenset((condition.column, consequence.column))
            if consequence.column in closures[condition.column] or pair in used_pairs:
                continue
            exception_count = int((condition.holds & consequence.fails).sum())
            is_supporting = condition.holds & consequence.holds
            support = int(is_supporting.sum()) + exception_count
            if support < profile.min_support or exception_count > max_exception_rate * support:
                continue
            # Rows that describe the same entity count as one observation.
            entity_counts = (
                len(profile.value_ids[column][is_supporting].unique())
                for column in closures
                if closures[column] >= pair
            )
            evidence = min(entity_counts, default=support) * -float(base_rates[consequence_index].log())
            if evidence >= params.min_evidence:
                used_pairs.add(pair)
                rule = Rule((condition.predicate, negate_predicate(consequence.predicate)), is_learned=True)
                yield MinedRule(rule, "implication", support, exception_count)
                break


def _iterate_cell_tests(profile: TableProfile, column: int) -> Iterator[_CellTest]:
    values, counts = profile.value_ids[column], profile.value_counts[column]
    cell, is_blank = CellReference(profile.vocabulary.column_names[column]), values == NULL_CODE
    if profile.min_support <= is_blank.sum() <= profile.row_count - profile.min_support:
        yield _CellTest(column, BlankPredicate(cell), is_blank, ~is_blank)
        yield _CellTest(column, BlankPredicate(cell, is_negated=True), ~is_blank, is_blank)
    # In a high-cardinality column, a frequent value (a large customer) gives a fact, not a rule.
    is_low_cardinality = (
        len(counts) > 1
        and profile.chance_agreement[column] >= profile.hyperparameters.implications.min_chance_agreement
    )
    for value in find_nonzero(counts >= profile.min_support).tolist() if is_low_cardinality else []:
        is_equal = values == value
        predicate = ComparisonPredicate(cell, "=", profile.build_literal(column, value))
        yield _CellTest(column, predicate, is_equal, ~is_equal & ~is_blank)
