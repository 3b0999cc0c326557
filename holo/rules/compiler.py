"""Compile predicates to tensor functions.

String operations run once per distinct value and produce lookup tables indexed by slot. The slots of a column
are 0 for `NULL_CODE`, 1 for `UNSEEN_CODE`, and 2 onwards for its values. Arithmetic propagates a bound on its
rounding error, so that `0.1 + 0.2 = 0.3` holds.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from holo.errors import InputError
from holo.rules.predicates import (
    BinaryOperation,
    BlankPredicate,
    CellReference,
    ComparisonPredicate,
    Expression,
    LiteralValue,
    MembershipPredicate,
    NumberLiteral,
    Predicate,
    RegexPredicate,
    TextLiteral,
    get_referenced_rows,
    iterate_cell_references,
)
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat
from holo.table.strings import match_pattern
from holo.table.vocabulary import NULL_CODE, UNSEEN_CODE, Vocabulary

RELATIVE_ERROR = 1e-13  # rounding error assumed for each input; spreadsheets export 15 digits
_EXACT_INTEGER_LIMIT = 2.0**53  # above it, different identifiers can parse to the same float
_COMPARATORS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}


SlotPairs = tuple[Tensor, Tensor]  # the slots of t1 and of t2, each [rows, rule columns]


@dataclass(frozen=True)
class CompiledPredicate:
    referenced_rows: set[int]  # 0 for t1, 1 for t2
    evaluate_pairs: Callable[[SlotPairs], Tensor]  # row i of t1 with row i of t2, as [rows] booleans
    # Set if the predicate is `key(t1) <operator> key(t2)`, which can be counted without listing pairs.
    compute_keys: Callable[[SlotPairs], tuple[Tensor, Tensor]] | None = None
    operator: str = ""  # empty unless the predicate is a comparison


class ValueWithError(NamedTuple):
    value: Tensor
    error: Tensor  # bound on the absolute rounding error of `value`


class _ParsedValues(NamedTuple):
    texts: pa.Array
    numbers: np.ndarray  # NaN for values that are compared as text


def build_slot_table(vocabulary: Vocabulary, column_indices: Sequence[int]) -> np.ndarray:
    """Map each code to its slot, as `[codes + 2]`. `NULL_CODE` and `UNSEEN_CODE` index from the end."""
    slots = np.zeros(len(vocabulary) + 2, np.int32)
    slots[UNSEEN_CODE] = 1
    for column_index in column_indices:
        codes = vocabulary.codes_by_column[column_index]
        slots[codes] = np.arange(2, len(codes) + 2)
    return slots


class LookupTableBuilder:
    """Builds the `[slots]` tables from which predicates are evaluated."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._texts_by_column = vocabulary, dict[str, pa.Array]()

    def build_truth_table(
        self, predicate: BlankPredicate | MembershipPredicate | RegexPredicate
    ) -> np.ndarray:
        """Return whether `predicate` holds for each slot of its column."""
        is_blank = self._get_blank_mask(predicate.cell)
        if isinstance(predicate, BlankPredicate):
            return np.concatenate([[False, predicate.is_negated], is_blank != predicate.is_negated])
        if isinstance(predicate, RegexPredicate):
            is_match = match_pattern(self._get_texts(predicate.cell), predicate.pattern)
        else:
            is_match = self._compute_membership(predicate.cell, predicate.values)
        return np.concatenate([[False, False], (is_match != predicate.is_negated) & ~is_blank])

    def build_key_tables(
        self, comparison: ComparisonPredicate, sides: Sequence[CellReference | LiteralValue]
    ) -> list[np.ndarray]:
        """Return, for each of `sides`, integer keys that compare as its values do.

        A cell gets one key per slot and a literal gets one key. The key is `NULL_CODE` where the comparison
        cannot hold.
        """
        has_literal = any(isinstance(side, LiteralValue) for side in sides)
        is_numeric = self._get_comparison_format(comparison).kind != "text" or any(
            isinstance(side, NumberLiteral) for side in sides
        )
        values = [self._parse_operand(comparison, side, is_numeric) for side in sides]
        keys = (
            _compute_rank_keys(values, is_numeric)
            if comparison.is_ordering
            else _compute_identity_keys(values)
        )
        unseen_key = UNSEEN_CODE if comparison.operator == "!=" and not has_literal else NULL_CODE
        return [
            np.concatenate([[NULL_CODE, unseen_key], np.where(self._get_blank_mask(side), NULL_CODE, key)])
            if isinstance(side, CellReference)
            else key
            for side, key in zip(sides, keys, strict=True)
        ]

    def build_number_table(self, cell: CellReference) -> np.ndarray:
        return np.concatenate([[np.nan, np.nan], self._vocabulary.numbers[self._get_codes(cell)]])

    def parse_constant(self, comparison: ComparisonPredicate, literal: LiteralValue) -> float:
        """Parse an operand of an ordering or of arithmetic, which must be a number or a date."""
        number = _parse_literals([literal], self._get_comparison_format(comparison)).numbers[0]
        if np.isnan(number):
            raise InputError(
                f"In the predicate `{comparison}`, {literal} is not a number or date that the column could "
                "hold. Write it like the column's values, or state the column's type with --type."
            )
        return float(number)

    def check_date_order(self, comparison: ComparisonPredicate) -> None:
        """Raise InputError if `comparison` reads dates whose day and month order is ambiguous."""
        for cell in iterate_cell_references(comparison):
            if self._get_column_format(cell).is_order_ambiguous:
                raise InputError(
                    f"The dates in {cell.column!r} could be day-first or month-first, and `{comparison}` "
                    f"depends on which. State the format, as in --type {cell.column}=date:%d/%m/%Y."
                )

    def _compute_membership(self, cell: CellReference, literals: Sequence[LiteralValue]) -> np.ndarray:
        value_format, texts = self._get_column_format(cell), self._get_texts(cell)
        parsed_literals = [
            literal
            for literal in literals
            if value_format.kind != "text" or isinstance(literal, NumberLiteral)
        ]
        literal_texts = pa.array(
            [literal.text for literal in literals if isinstance(literal, TextLiteral)], TEXT_TYPE
        )
        column_values = _ParsedValues(texts, self.build_number_table(cell)[2:])
        keys, literal_keys = _compute_identity_keys(
            [column_values, _parse_literals(parsed_literals, value_format)]
        )
        return np.isin(keys, literal_keys) | pc.is_in(texts, literal_texts).to_numpy(zero_copy_only=False)

    def _parse_operand(
        self, comparison: ComparisonPredicate, side: CellReference | LiteralValue, is_numeric: bool
    ) -> _ParsedValues:
        texts = self._get_texts(side) if isinstance(side, CellReference) else pa.array([side.text], TEXT_TYPE)
        value_format = self._get_comparison_format(comparison)
        if not is_numeric:
            return _ParsedValues(texts, np.full(len(texts), np.nan))
        if not isinstance(side, CellReference):
            if comparison.is_ordering:
                return _ParsedValues(texts, np.array([self.parse_constant(comparison, side)]))
            return _parse_literals([side], value_format)
        if self._get_column_format(side).kind == "text" and value_format.kind != "text":
            return _ParsedValues(texts, value_format.parse_values(texts))
        return _ParsedValues(texts, self.build_number_table(side)[2:])

    def _get_comparison_format(self, comparison: ComparisonPredicate) -> ValueFormat:
        """Return the format in which `comparison` parses text: date before number before text."""
        formats = map(self._get_column_format, iterate_cell_references(comparison))
        return min(formats, key=lambda value_format: ("date", "number", "text").index(value_format.kind))

    def _get_column_format(self, cell: CellReference) -> ValueFormat:
        return self._vocabulary.formats[self._vocabulary.column_names.index(cell.column)]

    def _get_codes(self, cell: CellReference) -> np.ndarray:
        return self._vocabulary.codes_by_column[self._vocabulary.column_names.index(cell.column)]

    def _get_texts(self, cell: CellReference) -> pa.Array:
        if cell.column not in self._texts_by_column:
            self._texts_by_column[cell.column] = pa.array(
                self._vocabulary.texts[self._get_codes(cell)], TEXT_TYPE
            )
        return self._texts_by_column[cell.column]

    def _get_blank_mask(self, cell: CellReference) -> np.ndarray:
        return self._vocabulary.is_blank[self._get_codes(cell)]


def _parse_literals(literals: Sequence[LiteralValue], value_format: ValueFormat) -> _ParsedValues:
    texts = pa.array([literal.text for literal in literals], TEXT_TYPE)
    parsed = zip(literals, value_format.parse_values(texts), strict=True)
    numbers = [
        float(literal.text) if isinstance(literal, NumberLiteral) else number for literal, number in parsed
    ]
    return _ParsedValues(texts, np.array(numbers))


def compute_value_keys(columns: Sequence[pa.Array], formats: Sequence[ValueFormat]) -> list[np.ndarray]:
    """Return keys for the texts of `columns` that are equal for equal parsed values, or else equal texts."""
    return _compute_identity_keys(
        [
            _ParsedValues(
                texts,
                np.full(len(texts), np.nan)
                if value_format.kind == "text"
                else value_format.parse_values(texts),
            )
            for texts, value_format in zip(columns, formats, strict=True)
        ]
    )


def _compute_identity_keys(sides: Sequence[_ParsedValues]) -> list[np.ndarray]:
    """Return keys that are equal, across all `sides`, for equal numbers or else equal texts."""
    texts, numbers = _concatenate_sides(sides)
    is_exact = np.abs(numbers) < _EXACT_INTEGER_LIMIT
    keys = np.empty(len(texts), np.int64)
    distinct_numbers, keys[is_exact] = np.unique(numbers[is_exact], return_inverse=True)
    keys[~is_exact] = len(distinct_numbers) + texts.filter(~is_exact).dictionary_encode().indices.to_numpy()
    return _split_by_side(keys, sides)


def _compute_rank_keys(sides: Sequence[_ParsedValues], is_numeric: bool) -> list[np.ndarray]:
    """Return dense ranks across all `sides`. If `is_numeric`, a non-number gets `NULL_CODE`."""
    texts, numbers = _concatenate_sides(sides)
    if is_numeric:
        return _split_by_side(
            np.where(np.isnan(numbers), NULL_CODE, np.unique(numbers, return_inverse=True)[1]), sides
        )
    return _split_by_side(pc.rank(texts, tiebreaker="dense").to_numpy().astype(np.int64), sides)


def _concatenate_sides(sides: Sequence[_ParsedValues]) -> _ParsedValues:
    texts, numbers = zip(*sides, strict=True)
    return _ParsedValues(pa.concat_arrays(texts), np.concatenate(numbers))


def _split_by_side(keys: np.ndarray, sides: Sequence[_ParsedValues]) -> list[np.ndarray]:
    return np.split(keys, np.cumsum([len(side.texts) for side in sides])[:-1])


@dataclass(frozen=True)
class PredicateCompiler:
    table_builder: LookupTableBuilder
    columns: Sequence[str]  # the columns of the rule, in the order of the slot tensors
    device: torch.device | str

    def compile_predicate(self, predicate: Predicate) -> CompiledPredicate:
        if not isinstance(predicate, ComparisonPredicate):
            return CompiledPredicate(
                get_referenced_rows(predicate),
                self._compile_lookup(predicate.cell, self.table_builder.build_truth_table(predicate)),
            )
        left, right = predicate.left, predicate.right
        if isinstance(left, BinaryOperation) or isinstance(right, BinaryOperation):
            return self._compile_arithmetic_comparison(predicate)
        return self._compile_comparison(predicate, (left, right))

    def _compile_comparison(
        self, comparison: ComparisonPredicate, sides: Sequence[CellReference | LiteralValue]
    ) -> CompiledPredicate:
        if comparison.is_ordering:
            self.table_builder.check_date_order(comparison)
        get_left_keys, get_right_keys = map(
            self._compile_lookup, sides, self.table_builder.build_key_tables(comparison, sides)
        )

        def evaluate_pairs(slots: SlotPairs) -> Tensor:
            left_keys, right_keys = get_left_keys(slots), get_right_keys(slots)
            # Only the key tables of `!=` contain UNSEEN_CODE, which differs even from itself.
            is_satisfied = _COMPARATORS[comparison.operator](left_keys, right_keys) | (
                left_keys == UNSEEN_CODE
            )
            return is_satisfied & (left_keys != NULL_CODE) & (right_keys != NULL_CODE)

        return _build_compiled_comparison(
            comparison, evaluate_pairs, lambda slots: (get_left_keys(slots), get_right_keys(slots))
        )

    def _compile_arithmetic_comparison(self, original: ComparisonPredicate) -> CompiledPredicate:
        self.table_builder.check_date_order(original)
        comparison = separate_row_terms(original)
        evaluate_left, evaluate_right = (
            self._compile_expression(original, side) for side in (comparison.left, comparison.right)
        )

        def evaluate_pairs(slots: SlotPairs) -> Tensor:
            difference = subtract_with_tolerance(evaluate_left(slots), evaluate_right(slots))
            return _COMPARATORS[comparison.operator](difference, 0) & difference.isfinite()

        return _build_compiled_comparison(
            comparison,
            evaluate_pairs,
            lambda slots: rank_with_tolerance(evaluate_left(slots), evaluate_right(slots)),
        )

    def _compile_expression(
        self, comparison: ComparisonPredicate, expression: Expression
    ) -> Callable[[SlotPairs], ValueWithError]:
        if isinstance(expression, BinaryOperation):
            evaluate_left = self._compile_expression(comparison, expression.left)
            evaluate_right = self._compile_expression(comparison, expression.right)
            return lambda slots: apply_operator(
                evaluate_left(slots), expression.operator, evaluate_right(slots)
            )
        if isinstance(expression, CellReference):
            get_numbers = self._compile_lookup(expression, self.table_builder.build_number_table(expression))
        else:
            get_numbers = self._compile_lookup(
                expression, np.array([self.table_builder.parse_constant(comparison, expression)])
            )
        return lambda slots: add_error_bound(get_numbers(slots))

    def _compile_lookup(
        self, side: CellReference | LiteralValue, table: np.ndarray
    ) -> Callable[[SlotPairs], Tensor]:
        entries = torch.as_tensor(table, device=self.device)
        if not isinstance(side, CellReference):
            return lambda _: entries
        column_index = self.columns.index(side.column)
        return lambda slots: entries.index_select(0, slots[side.row][:, column_index])


def _build_compiled_comparison(
    comparison: ComparisonPredicate,
    evaluate_pairs: Callable[[SlotPairs], Tensor],
    compute_keys: Callable[[SlotPairs], tuple[Tensor, Tensor]],
) -> CompiledPredicate:
    is_separable = get_referenced_rows(comparison.left) == {0} and get_referenced_rows(comparison.right) == {
        1
    }
    return CompiledPredicate(
        get_referenced_rows(comparison),
        evaluate_pairs,
        compute_keys if is_separable else None,
        comparison.operator,
    )


def add_error_bound(value: Tensor) -> ValueWithError:
    return ValueWithError(value, value.abs() * RELATIVE_ERROR)


def apply_operator(left: ValueWithError, operator: str, right: ValueWithError) -> ValueWithError:
    """Apply `+`, `-`, `*` or `/` and propagate the error to first order. Division by zero gives NaN."""
    if operator == "*":
        error = left.error * right.value.abs() + right.error * left.value.abs()
        return ValueWithError(left.value * right.value, error)
    if operator == "/":
        divisor = _round_to_zero(right)
        quotient = left.value / torch.where(divisor == 0, torch.nan, divisor)
        return ValueWithError(quotient, (left.error + right.error * quotient.abs()) / divisor.abs())
    value = left.value + right.value if operator == "+" else left.value - right.value
    return ValueWithError(value, left.error + right.error)


def subtract_with_tolerance(left: ValueWithError, right: ValueWithError) -> Tensor:
    """Return `left - right`: zero if within the rounding error, not finite if an operand is not."""
    return _round_to_zero(apply_operator(left, "-", right))


def rank_with_tolerance(left: ValueWithError, right: ValueWithError) -> tuple[Tensor, Tensor]:
    """Rank both operands jointly. Values within rounding error tie; non-finite ones get `NULL_CODE`."""
    value, order = torch.cat([left.value, right.value]).sort(stable=True)
    error = torch.cat([left.error, right.error])[order]
    ranks = torch.zeros_like(order)
    ranks[order[1:]] = (~(value.diff() <= error[1:] + error[:-1]) | ~value[:-1].isfinite()).cumsum(0)
    ranks[order[~value.isfinite()]] = NULL_CODE
    return ranks[: len(left.value)], ranks[len(left.value) :]


def separate_row_terms(comparison: ComparisonPredicate) -> ComparisonPredicate:
    """Move the summands of t1 to the left and those of t2 to the right, unless one reads both rows."""
    summands = [*_iterate_summands(comparison.left, True), *_iterate_summands(comparison.right, False)]
    if len(get_referenced_rows(comparison)) == 1 or any(
        len(get_referenced_rows(expression)) == 2 for expression, _ in summands
    ):
        return comparison
    left: Expression = NumberLiteral("0")
    right: Expression = NumberLiteral("0")
    for expression, is_positive in summands:
        if 1 in get_referenced_rows(expression):
            right = BinaryOperation(right, "-" if is_positive else "+", expression)
        else:
            left = BinaryOperation(left, "+" if is_positive else "-", expression)
    return ComparisonPredicate(left, comparison.operator, right)


def _iterate_summands(expression: Expression, is_positive: bool) -> Iterator[tuple[Expression, bool]]:
    if isinstance(expression, BinaryOperation) and expression.operator in "+-":
        yield from _iterate_summands(expression.left, is_positive)
        yield from _iterate_summands(expression.right, is_positive == (expression.operator == "+"))
    else:
        yield expression, is_positive


def _round_to_zero(number: ValueWithError) -> Tensor:
    """Replace each value that is within its error bound of zero by zero."""
    return torch.where((number.value.abs() <= number.error) & number.value.isfinite(), 0.0, number.value)
