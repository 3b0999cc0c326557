"""Count the violations of a rule per row, and find conflicting rows without listing all pairs.

The parameter `role` says which row of the rule a probe is bound to: 0 for t1, 1 for t2.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import cached_property, partial, reduce

import numpy as np
import torch
from torch import Tensor

from holo.errors import InputError, suggest_name
from holo.rules.compiler import (
    CompiledPredicate,
    LookupTableBuilder,
    PredicateCompiler,
    SlotPairs,
    build_slot_table,
)
from holo.rules.counting import (
    MAX_COMPARISONS,
    MAX_NOT_EQUAL_PREDICATES,
    MAX_ORDER_PREDICATES,
    JoinKeys,
    ReferenceRanges,
    build_join_keys,
    build_single_group,
    count_matching_rows,
    factorize_rows,
    find_reference_ranges,
    find_unique_rows,
    iterate_matching_pairs,
    refine_groups,
)
from holo.rules.predicates import FLIPPED_OPERATORS, Predicate, build_pair_comparison
from holo.rules.rule import Rule
from holo.table.table import Table
from holo.table.vocabulary import NULL_CODE, Vocabulary, build_vocabulary
from holo.tensor_ops import arange_like, expand_segments, find_nonzero, segment_argmax

# Equality on the extra last column that `ViolationCounter.partitioned_counter` expects.
_SAME_PARTITION = CompiledPredicate(
    {0, 1}, lambda rows: rows[0][:, -1] == rows[1][:, -1], lambda rows: (rows[0][:, -1], rows[1][:, -1]), "="
)


class ViolationCounter:
    """Counts the violations of one rule in rows that are encoded with one vocabulary.

    `pair_filter` is a further symmetric predicate on the slots of t1 and t2, which the rule cannot express.
    """

    def __init__(
        self,
        rule: Rule,
        vocabulary: Vocabulary,
        device: torch.device | str,
        pair_filter: Callable[[SlotPairs], Tensor] | None = None,
    ) -> None:
        self.rule, self.has_pair_filter = rule, pair_filter is not None
        self.rule_text = rule.text  # names the rule in error messages
        self.column_indices = [_get_column_index(column, vocabulary.column_names) for column in rule.columns]
        self._slot_table = torch.as_tensor(build_slot_table(vocabulary, self.column_indices), device=device)
        compiler = PredicateCompiler(LookupTableBuilder(vocabulary), rule.columns, device)
        self._predicates = [compiler.compile_predicate(predicate) for predicate in rule.predicates]
        if pair_filter:
            self._predicates.append(CompiledPredicate({0, 1}, pair_filter))
        self._join_predicates = [
            predicate for predicate in self._predicates if len(predicate.referenced_rows) == 2
        ]

    @cached_property
    def partitioned_counter(self) -> "ViolationCounter":
        """A counter for rows with a partition ID as an extra column. Partitions never conflict."""
        counter = copy(self)
        counter._predicates = [*self._predicates, _SAME_PARTITION]
        counter._join_predicates = [*self._join_predicates, _SAME_PARTITION]
        return counter

    def count_violations(
        self, probes: Tensor, reference: Tensor, excluded_rows: Tensor | None = None
    ) -> Tensor:
        """Count the violations of each probe, alone or paired with `reference` rows, as `[probes]`.

        All arguments are `[rows, rule columns]` codes, as from `select_rule_columns`. `excluded_rows[p]` is
        the reference row that represents probe `p` and is left out of its count, or all `NULL_CODE` if there
        is none.
        """
        slots = self._convert_to_slots(probes)
        if not self.rule.is_pairwise:
            return _evaluate_conjunction(self._predicates, 0, slots, slots).long()
        reference_slots = slots if reference is probes else self._convert_to_slots(reference)
        roles = (0,) if self.rule.is_symmetric else (0, 1)
        counts = reduce(torch.add, (self._count_in_role(role, slots, reference_slots) for role in roles))
        if excluded_rows is not None:
            excluded_rows = slots if excluded_rows is probes else self._convert_to_slots(excluded_rows)
            for role in roles:
                counts -= _evaluate_conjunction(self._predicates, role, slots, excluded_rows).long()
        return counts.clamp_(min=0)  # ranks and direct comparison can disagree within rounding error

    def count_table_violations(self, codes: Tensor) -> Tensor:
        """Count the violations that each row of the `[rows, columns]` table takes part in."""
        rows = self.select_rule_columns(codes)
        return self.count_violations(rows, rows, rows)

    def select_rule_columns(self, codes: Tensor) -> Tensor:
        return torch.stack([codes[:, index] for index in self.column_indices], dim=1)

    def compute_equality_keys(self, codes: Tensor, operator: str) -> Tensor:
        """Return `[rows, compared columns]` keys for the columns in `t1.c <operator> t2.c` predicates.

        Equal values get equal keys.
        """
        slots = self._convert_to_slots(self.select_rule_columns(codes))
        comparisons = [
            build_pair_comparison(name, operator) for name in self.rule.get_compared_columns(operator)
        ]
        predicates = (self._predicates[self.rule.predicates.index(comparison)] for comparison in comparisons)
        keys = [
            predicate.compute_keys((slots, slots[:0]))[0][:, None]
            for predicate in predicates
            if predicate.compute_keys
        ]
        return torch.cat([codes[:, :0], *keys], 1)

    def find_violating_pairs(self, rows: Tensor) -> Tensor:
        """Return the row indices of t1 and t2 as `[2, violations]`, which can be quadratic in size."""
        slots = self._convert_to_slots(rows)
        t1_rows, t2_rows = (find_nonzero(self._get_eligible_mask(role, slots)) for role in (0, 1))
        pair_batches = [rows.new_zeros((2, 0))]
        if len(t1_rows) and len(t2_rows):
            side_slots = slots[t1_rows], slots[t2_rows]
            batches = iterate_matching_pairs(
                *side_slots,
                self._find_candidate_ranges(0, *side_slots),
                partial(_evaluate_conjunction, self._join_predicates, 0),
            )
            pair_batches += [torch.stack([t1_rows[left], t2_rows[right]]) for left, right in batches]
        pairs = torch.cat(pair_batches, 1)
        return pairs[:, pairs[0] < pairs[1] if self.rule.is_symmetric else pairs[0] != pairs[1]]

    def _convert_to_slots(self, rows: Tensor) -> Tensor:
        column_count = len(self.column_indices)
        slots = self._slot_table.take(rows[:, :column_count])
        return slots if rows.shape[1] == column_count else torch.cat([slots, rows[:, column_count:].int()], 1)

    def _count_in_role(self, role: int, probes: Tensor, reference: Tensor) -> Tensor:
        counts = probes.new_zeros(len(probes), dtype=torch.int64)
        eligible_rows = find_nonzero(self._get_eligible_mask(role, probes))
        reference = reference.index_select(0, find_nonzero(self._get_eligible_mask(1 - role, reference)))
        if len(eligible_rows) and len(reference):
            count_pairs = (
                self._count_by_sorting
                if _can_count_by_sorting(self._join_predicates)
                else self._count_by_comparing
            )
            counts[eligible_rows] = count_pairs(role, probes.index_select(0, eligible_rows), reference)
        return counts

    def _get_eligible_mask(self, role: int, slots: Tensor) -> Tensor:
        """Return which rows satisfy the one-row predicates of `role` and have no null join key."""
        row_predicates = [predicate for predicate in self._predicates if predicate.referenced_rows == {role}]
        is_eligible = _evaluate_conjunction(row_predicates, role, slots, slots)
        for predicate in self._join_predicates:
            if predicate.compute_keys:
                is_eligible &= predicate.compute_keys(_bind_roles(role, slots, slots[:0]))[role] != NULL_CODE
        return is_eligible

    def _count_by_sorting(self, role: int, probes: Tensor, reference: Tensor) -> Tensor:
        return count_matching_rows(*self._build_rule_keys(role, probes, reference))

    def _count_by_comparing(self, role: int, probes: Tensor, reference: Tensor) -> Tensor:
        probes, probe_ids, _ = find_unique_rows(probes)
        reference, _, reference_counts = find_unique_rows(reference)
        counts = reference_counts.new_zeros(len(probes))
        evaluate_pairs = partial(_evaluate_conjunction, self._join_predicates, role)
        for left, right in iterate_matching_pairs(
            probes, reference, self._find_candidate_ranges(role, probes, reference), evaluate_pairs
        ):
            counts.index_add_(0, left, reference_counts[right])
        return counts[probe_ids]

    def _find_candidate_ranges(self, role: int, probes: Tensor, reference: Tensor) -> ReferenceRanges:
        """Find the reference rows to compare with each probe, up to `MAX_COMPARISONS` in total."""
        groups, _, order_keys = self._build_rule_keys(role, probes, reference)
        ranges = find_reference_ranges(groups, order_keys[0] if order_keys else None)
        comparison_count = int((ranges.stops - ranges.starts).sum())
        if comparison_count > MAX_COMPARISONS:
            raise InputError(
                f"The rule `{self.rule_text}` needs {comparison_count:,} comparisons of rows; the limit is "
                f"{MAX_COMPARISONS:,}. Add an equality such as t1.group = t2.group, or simplify the rule."
            )
        return ranges

    def _build_rule_keys(
        self, role: int, probes: Tensor, reference: Tensor
    ) -> tuple[JoinKeys, list[JoinKeys], list[JoinKeys]]:
        """Return the groups formed by the `=` predicates, the keys of `!=`, and those of the orderings."""
        groups = build_single_group(probes, reference)
        not_equal_keys = list[JoinKeys]()
        order_keys = list[JoinKeys]()
        for predicate in self._join_predicates:
            if predicate.compute_keys:
                side_keys = predicate.compute_keys(_bind_roles(role, probes, reference))
                operator = FLIPPED_OPERATORS[predicate.operator] if role else predicate.operator
                keys = build_join_keys(side_keys[role], operator, side_keys[1 - role])
                if operator == "=":
                    groups = refine_groups(groups, keys)
                else:
                    (not_equal_keys if operator == "!=" else order_keys).append(keys)
        return groups, not_equal_keys, order_keys


def evaluate_conditions(
    conditions: Sequence[Predicate], table: Table, types: Mapping[str, str] | None = None
) -> np.ndarray:
    """Return the `[rows]` mask of the rows of `table` that meet all one-row `conditions`."""
    if not conditions:
        return np.ones(len(table), bool)
    rule = Rule(tuple(conditions))
    vocabulary, codes = build_vocabulary(table.select_columns(rule.columns), types)
    return (
        ViolationCounter(rule, vocabulary, "cpu").count_table_violations(torch.as_tensor(codes)).numpy() > 0
    )


def find_first_conflicts(
    counter: ViolationCounter, codes: Tensor, violation_counts: Tensor | None = None
) -> Tensor:
    """Return, for each row, the index of the first row that violates the rule with it, or -1.

    `violation_counts` is the result of `count_table_violations(codes)`, if already computed.
    """
    partners = codes.new_full((len(codes),), -1)
    violating_rows = find_nonzero(
        (counter.count_table_violations(codes) if violation_counts is None else violation_counts) > 0
    )
    if counter.rule.is_pairwise and len(violating_rows):
        rows = codes[violating_rows]
        groups, classes = partition_conflicting_rows([counter], rows)
        partner_indices = (
            _find_partners_by_bisection(counter, rows, groups)
            if classes is None
            else _find_partners_by_class(groups, classes)
        )
        partners[violating_rows] = violating_rows[partner_indices]
    return partners


def partition_conflicting_rows(
    counters: Sequence[ViolationCounter], codes: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Assign violating rows a group, by the first rule's equalities, and a class; both are `[rows]`.

    Two rows conflict exactly if they have the same group and different classes. Classes exist only for a
    single key, or for dependencies with a common left side; otherwise they are None.
    """
    rules = [counter.rule for counter in counters]
    groups = factorize_rows(counters[0].compute_equality_keys(codes, "="))
    if any(counter.has_pair_filter for counter in counters):
        return groups, None
    if len(rules) == 1 and rules[0].key_columns:
        return groups, arange_like(codes)
    if all(rule.dependency for rule in rules) and len({rule.predicates[:-1] for rule in rules}) == 1:
        dependent_keys = [counter.compute_equality_keys(codes, "!=") for counter in counters]
        if not any((keys < 0).any() for keys in dependent_keys):  # a blank is compatible with several classes
            return groups, factorize_rows(torch.cat([groups[:, None], *dependent_keys], 1))
    return groups, None


def _find_partners_by_class(groups: Tensor, classes: Tensor) -> Tensor:
    """Return the first row of each row's group that has a different class."""
    group_count = int(groups.max()) + 1
    first_rows = segment_argmax(torch.zeros_like(groups), groups, group_count)[groups]
    is_other_class = classes != classes[first_rows]
    return torch.where(
        is_other_class, first_rows, segment_argmax(is_other_class.long(), groups, group_count)[groups]
    )


def _find_partners_by_bisection(counter: ViolationCounter, codes: Tensor, groups: Tensor) -> Tensor:
    """Binary-search all groups at once: each count tells whether the lower half contains a partner."""
    rows = counter.select_rule_columns(codes)
    sizes = torch.bincount(groups)
    order = groups.argsort(stable=True)
    positions = torch.empty_like(order).scatter(0, order, expand_segments(sizes)[1])
    partner_positions = torch.zeros_like(positions)
    for bit in reversed(range(int(positions.max()).bit_length())):
        partitioned_rows = torch.cat([rows, positions[:, None] >> bit], 1)
        probes = torch.cat([rows, 2 * partner_positions[:, None]], 1)
        is_lower_half = (partitioned_rows[:, -1] & 1) == 0
        reference = partitioned_rows[is_lower_half]
        counts = counter.partitioned_counter.count_violations(probes, reference, partitioned_rows)
        partner_positions = 2 * partner_positions + (counts == 0)
    starts = sizes.cumsum(0) - sizes
    return order[starts[groups] + partner_positions.minimum(sizes[groups] - 1)]


def _get_column_index(column: str, column_names: Sequence[str]) -> int:
    if column not in column_names:
        raise InputError(
            f"The table has no column {column!r} for a rule. {suggest_name(column, column_names)}"
        )
    return column_names.index(column)


def _can_count_by_sorting(predicates: Sequence[CompiledPredicate]) -> bool:
    not_equal_count = sum(predicate.operator == "!=" for predicate in predicates)
    order_count = sum(predicate.operator not in ("=", "!=") for predicate in predicates)
    return (
        all(predicate.compute_keys for predicate in predicates)
        and not_equal_count <= MAX_NOT_EQUAL_PREDICATES
        and order_count <= MAX_ORDER_PREDICATES
    )


def _bind_roles(role: int, slots: Tensor, partner_slots: Tensor) -> SlotPairs:
    return (partner_slots, slots) if role else (slots, partner_slots)


def _evaluate_conjunction(
    predicates: Sequence[CompiledPredicate], role: int, slots: Tensor, partner_slots: Tensor
) -> Tensor:
    is_satisfied = slots.new_ones(len(slots), dtype=torch.bool)
    for predicate in predicates:
        is_satisfied &= predicate.evaluate_pairs(_bind_roles(role, slots, partner_slots))
    return is_satisfied
