"""Evaluate a temporal dependency as a denial constraint."""

from collections.abc import Mapping

import pyarrow as pa
import torch
from torch import Tensor

from holo.errors import InputError
from holo.rules.constraints import SECONDS_BY_UNIT, SECONDS_PER_DAY, TemporalDependency
from holo.rules.predicates import (
    BinaryOperation,
    CellReference,
    ComparisonPredicate,
    NumberLiteral,
    swap_rows,
)
from holo.rules.rule import Rule, build_conditional_rule
from holo.rules.violations import ViolationCounter
from holo.table.formats import ValueFormat, infer_value_format
from holo.table.strings import is_nonblank, match_pattern
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary

_COMPACT_DATE_PATTERN = r"(?:19|20)\d\d[01]\d[0-3]\d"


def infer_time_format(dependency: TemporalDependency, times: pa.Array, kind: str | None) -> ValueFormat:
    """Return the format of the time column `times`, whose explicit type is `kind`. Raise if it has none."""
    name, time_format = dependency.time_column, infer_value_format(times, kind)
    times = times.filter(is_nonblank(times))
    if not len(times):
        return ValueFormat(kind="number")
    if not kind and time_format.kind == "number" and match_pattern(times, _COMPACT_DATE_PATTERN).mean() > 0.5:
        time_format = infer_value_format(times, "date")
    if time_format.kind == "text":
        problem = "holds neither dates nor numbers"
    elif time_format.is_order_ambiguous:
        problem = "has dates that could be day-first or month-first"
    elif time_format.kind == "date" and not SECONDS_BY_UNIT[dependency.duration.unit]:
        raise InputError(
            f"In `{dependency.text}`, a {dependency.duration.unit} has no fixed length. "
            "Give the duration in days."
        )
    else:
        return time_format
    raise InputError(
        f"The time column {name!r} of `{dependency.text}` {problem}. "
        f"State its format, as in --type {name}=date:%d/%m/%Y."
    )


def get_max_gap(dependency: TemporalDependency, time_format: ValueFormat) -> float:
    """Return the duration in days for a date column. A number column counts in the duration's own unit."""
    amount, unit_seconds = float(dependency.duration.amount), SECONDS_BY_UNIT[dependency.duration.unit]
    return amount * unit_seconds / SECONDS_PER_DAY if unit_seconds and time_format.kind == "date" else amount


def build_temporal_counter(
    dependency: TemporalDependency, table: Table, types: Mapping[str, str], device: torch.device | str
) -> tuple[ViolationCounter, Tensor]:
    """Return a counter for `dependency`, and the `[rows, rule columns]` codes of `table` that it reads."""
    time_column, names = dependency.time_column, dependency.columns
    time_format = infer_time_format(dependency, table.get_column(time_column), types.get(time_column))
    formats = [
        time_format if name == time_column else infer_value_format(table.get_column(name), types.get(name))
        for name in names
    ]
    vocabulary, codes = Vocabulary.from_columns(names, formats).encode_table(table)
    counter = ViolationCounter(build_denial_constraint(dependency, time_format), vocabulary, device)
    return counter, torch.as_tensor(codes, device=device)


def build_denial_constraint(dependency: TemporalDependency, time_format: ValueFormat) -> Rule:
    """Return the rule that the same pairs of rows violate as `dependency`."""
    gap = BinaryOperation(
        CellReference(dependency.time_column, 0), "-", CellReference(dependency.time_column, 1)
    )
    is_near = ComparisonPredicate(gap, "<=", NumberLiteral(repr(get_max_gap(dependency, time_format))))
    rule = build_conditional_rule(dependency.conditions, dependency.determinant, dependency.dependent)
    return Rule((*rule.predicates, is_near, swap_rows(is_near)))
