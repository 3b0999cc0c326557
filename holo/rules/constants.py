"""Detect rules that can never apply, because a constant is spelled differently than the table's values."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.rules.frames import TableReader
from holo.rules.predicates import (
    CellReference,
    ComparisonPredicate,
    MembershipPredicate,
    Predicate,
    TextLiteral,
)
from holo.similarity.characters import fold_case_and_spacing
from holo.table.dtypes import TEXT_TYPE


def check_constant_spellings(rule_text: str, predicates: Iterable[Predicate], table: TableReader) -> None:
    """Raise if one of `predicates` requires a text that its column has only in another case or spacing.

    No row could satisfy such a predicate, so the rule would pass without testing the rows that it means.
    """
    for column, constants in _iterate_required_texts(predicates):
        cells = table.read_columns([column]).columns[0]
        if all(pc.index(cells, pa.scalar(constant, TEXT_TYPE)).as_py() >= 0 for constant in constants):
            continue
        values = pc.unique(cells).to_numpy(zero_copy_only=False)
        is_named, folded_values = np.isin(values, constants), _fold_texts(values)
        for constant, folded in zip(constants, _fold_texts(np.array(constants, object)), strict=True):
            is_variant = folded_values == folded
            if is_variant.any() and not (is_variant & is_named).any():
                raise InputError(
                    f"The rule `{rule_text}` names {TextLiteral(constant)}, but the column {column!r} has "
                    f"only {TextLiteral(values[is_variant][0])}, and texts are compared exactly. Correct the "
                    "constant. To test for that exact spelling, use `matches`."
                )


def _iterate_required_texts(predicates: Iterable[Predicate]) -> Iterator[tuple[str, list[str]]]:
    """Yield the column and the text constants of each `=` and `in` predicate."""
    for predicate in predicates:
        match predicate:
            case ComparisonPredicate(CellReference(column), "=", TextLiteral(text)):
                yield column, [text]
            case MembershipPredicate(cell, values, False):
                yield cell.column, [value.text for value in values if isinstance(value, TextLiteral)]


def _fold_texts(texts: np.ndarray) -> np.ndarray:
    folded = pa.array(fold_case_and_spacing(texts), TEXT_TYPE)
    return pc.replace_substring_regex(folded, "[‘’]", "'").to_numpy(zero_copy_only=False)
