"""Rules, rule sets and tolerances.

A `Rule` is a denial constraint: a conjunction of predicates that no row `t1`, or no pair of distinct rows
`t1` and `t2`, may satisfy. Dependencies, keys and required columns are shorthands for such conjunctions.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Self

from holo.errors import InputError
from holo.rules.constraints import Constraint
from holo.rules.predicates import (
    BlankPredicate,
    CellReference,
    ComparisonPredicate,
    LiteralValue,
    MembershipPredicate,
    Predicate,
    RegexPredicate,
    build_pair_comparison,
    collect_columns,
    format_column_name,
    format_condition,
    get_referenced_rows,
    iterate_cell_references,
    negate_predicate,
    normalize_operand_order,
    swap_rows,
)


@dataclass(frozen=True)
class Tolerance:
    """The number of exception rows that a rule may have before its check fails."""

    amount: Decimal  # rows or percent; with a float, 29% of 100 rows would round down to 28
    is_percent: bool

    @classmethod
    def from_text(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,15})|([0-9]*\.?[0-9]+) *%", text.strip())
        if not match or (match[2] and Decimal(match[2]) > 100):
            raise InputError(
                f"The tolerance {text[:40]!r} is not valid. Give a number of rows, such as 5, "
                "or a percentage of the rows up to 100%, such as 0.5%."
            )
        return cls(Decimal(match[1] or match[2]), is_percent=not match[1])

    def get_max_exceptions(self, row_count: int) -> int:
        return int(self.amount * row_count / 100 if self.is_percent else self.amount)

    def __str__(self) -> str:
        return f"{self.amount:f}{'%' * self.is_percent}"


@dataclass(frozen=True)
class FunctionalDependency:
    """Rows that agree on the `determinant` columns also agree on the `dependent` column."""

    determinant: tuple[str, ...]
    dependent: str
    is_conditional: bool = False  # whether it applies only to rows that satisfy a condition


@dataclass(frozen=True)
class Rule:
    """A denial constraint: a violation is a row, or a pair of rows, that satisfies all `predicates`."""

    predicates: tuple[Predicate, ...]  # normalized, so that equivalent notations compare equal
    is_learned: bool = False  # whether holo discovered the rule; false if the user asserted it

    def __post_init__(self) -> None:
        object.__setattr__(self, "predicates", _normalize_predicates(self.predicates))

    @cached_property
    def text(self) -> str:
        """The rule as one line that parses back to an equal rule."""
        shorthand = self._format_pair_shorthand() if self.is_pairwise else self._format_row_shorthand()
        return "learned " * self.is_learned + (
            shorthand or f"never {' and '.join(map(str, self.predicates))}"
        )

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return collect_columns(self.predicates)

    @cached_property
    def is_pairwise(self) -> bool:
        return any(1 in get_referenced_rows(predicate) for predicate in self.predicates)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether `(t1, t2)` violates the rule exactly when `(t2, t1)` does."""
        predicates, equal_columns = set(self.predicates), set(self.get_compared_columns("="))
        return all(
            swap_rows(predicate) in predicates or _holds_for_both_rows(predicate, equal_columns)
            for predicate in predicates
        )

    @property
    def required_column(self) -> str | None:
        """The column of a `required` rule, or None for any other rule."""
        column = self.columns[0]
        return column if self.predicates == (BlankPredicate(CellReference(column)),) else None

    @property
    def key_columns(self) -> tuple[str, ...] | None:
        """The columns of a `unique` rule, or None for any other rule."""
        return self.columns if len(self.get_compared_columns("=")) == len(self.predicates) else None

    @cached_property
    def dependency(self) -> FunctionalDependency | None:
        """The functional dependency that the rule expresses, if any."""
        equal_columns, unequal_columns = self.get_compared_columns("="), self.get_compared_columns("!=")
        conditions = [predicate for predicate in self.predicates if len(get_referenced_rows(predicate)) == 1]
        if len(unequal_columns) != 1 or len(conditions) + len(equal_columns) + 1 != len(self.predicates):
            return None
        determinant = tuple(column for column in self.columns if column != unequal_columns[0])
        if not determinant or unequal_columns[0] in equal_columns or not self.is_symmetric:
            return None
        return FunctionalDependency(determinant, unequal_columns[0], bool(conditions))

    def get_compared_columns(self, operator: str) -> list[str]:
        """Return each column `c` for which the rule has the predicate `t1.c <operator> t2.c`."""
        leading_columns = (
            (predicate, next(iterate_cell_references(predicate)).column) for predicate in self.predicates
        )
        return [
            column
            for predicate, column in leading_columns
            if predicate == build_pair_comparison(column, operator)
        ]

    def _format_row_shorthand(self) -> str | None:
        if self.required_column is not None:
            return f"required {format_column_name(self.required_column)}"
        if len(self.predicates) == 1 and isinstance(self.predicates[0], MembershipPredicate | RegexPredicate):
            return format_condition(negate_predicate(self.predicates[0]))
        return None

    def _format_pair_shorthand(self) -> str | None:
        if self.key_columns:
            return f"unique {_format_column_names(self.key_columns)}"
        if self.dependency is None:
            return None
        equal_columns = self.get_compared_columns("=")
        conditions = [
            predicate
            for predicate in self.predicates
            if get_referenced_rows(predicate) == {0} and _is_condition(predicate)
        ]
        dependent = self.dependency.dependent
        if build_conditional_rule(conditions, equal_columns, dependent).predicates != self.predicates:
            return None
        left_side = [*map(format_condition, conditions), *map(format_column_name, equal_columns)]
        return f"{', '.join(left_side)} -> {format_column_name(dependent)}"


@dataclass(frozen=True)
class RuleSet:
    """The contents of one or more rules files."""

    rules: tuple[Rule, ...] = ()
    disabled_dependencies: tuple[FunctionalDependency, ...] = ()  # from `off` lines; never learned
    # From `tolerate` clauses.
    tolerances: Mapping[Rule | Constraint, Tolerance] = field(default_factory=dict, hash=False)
    constraints: tuple[Constraint, ...] = ()

    @property
    def all_rules(self) -> tuple[Rule | Constraint, ...]:
        return (*self.rules, *self.constraints)

    @classmethod
    def from_rule_sets(cls, rule_sets: Sequence["RuleSet"]) -> Self:
        """Merge `rule_sets`. A repeated rule is kept once, with its last tolerance."""
        return cls(
            tuple(dict.fromkeys(rule for rule_set in rule_sets for rule in rule_set.rules)),
            tuple(
                dict.fromkeys(
                    dependency for rule_set in rule_sets for dependency in rule_set.disabled_dependencies
                )
            ),
            {rule: tolerance for rule_set in rule_sets for rule, tolerance in rule_set.tolerances.items()},
            tuple(dict.fromkeys(rule for rule_set in rule_sets for rule in rule_set.constraints)),
        )

    def to_lines(self) -> list[str]:
        off_lines = [
            f"off {_format_column_names(disabled.determinant)} -> {format_column_name(disabled.dependent)}"
            for disabled in self.disabled_dependencies
        ]
        suffixes = {rule: f" tolerate {tolerance}" for rule, tolerance in self.tolerances.items()}
        return [rule.text + suffixes.get(rule, "") for rule in self.all_rules] + off_lines


def build_dependency_rule(determinant: Sequence[str], dependent: str, is_learned: bool = False) -> Rule:
    return Rule(build_conditional_rule((), determinant, dependent).predicates, is_learned)


def build_conditional_rule(
    conditions: Sequence[Predicate], determinant: Sequence[str], dependent: str
) -> Rule:
    """Build `determinant -> dependent` for the rows that satisfy `conditions`, which refer to t1."""
    equalities = (build_pair_comparison(column, "=") for column in determinant)
    return Rule(
        (*conditions, *map(swap_rows, conditions), *equalities, build_pair_comparison(dependent, "!="))
    )


def format_rules_file(user_rules: RuleSet, learned_lines: Iterable[str]) -> str:
    header = '# Drop "learned" to have a rule believed; write "off" in its place to forbid a dependency.'
    return "\n".join([header, *user_rules.to_lines(), *learned_lines, ""])


def _normalize_predicates(predicates: Sequence[Predicate]) -> tuple[Predicate, ...]:
    """Deduplicate, orient and sort `predicates`, so that equivalent notations of a rule compare equal."""
    references_only_t2 = all(get_referenced_rows(predicate) == {1} for predicate in predicates)
    return tuple(
        sorted(
            dict.fromkeys(map(swap_rows if references_only_t2 else normalize_operand_order, predicates)),
            key=_get_sort_key,
        )
    )


def _get_sort_key(predicate: Predicate) -> int:
    """Sort predicates on t1 first, then those on t2, then cross-row equalities, then the rest."""
    rows = get_referenced_rows(predicate)
    if len(rows) == 1:
        return min(rows)
    return 2 if isinstance(predicate, ComparisonPredicate) and predicate.operator == "=" else 3


def _is_condition(predicate: Predicate) -> bool:
    """Return whether `predicate` tests one cell against constants, so that it may precede `->`."""
    if isinstance(predicate, ComparisonPredicate):
        return isinstance(predicate.left, CellReference) and isinstance(predicate.right, LiteralValue)
    return True


def _holds_for_both_rows(predicate: Predicate, equal_columns: set[str]) -> bool:
    """Return whether a one-row `predicate` also holds for every row that agrees on `equal_columns`."""
    # A pattern can distinguish texts that are equal as values, such as "1" and "1.0".
    compares_value = _is_condition(predicate) and not isinstance(predicate, RegexPredicate)
    return compares_value and next(iterate_cell_references(predicate)).column in equal_columns


def _format_column_names(names: Iterable[str]) -> str:
    return ", ".join(map(format_column_name, names))
