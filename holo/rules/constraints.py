"""The rules that are not plain denial constraints: they read another table, time, similarity or a row count.

`text` is one line of a rules file that parses back to an equal constraint.
"""

from dataclasses import dataclass
from decimal import Decimal

from holo.rules.predicates import Predicate, collect_columns, format_column_name, format_condition

SECONDS_PER_DAY = 86_400
# None marks a unit without a fixed length, which applies only to a number column.
SECONDS_BY_UNIT = {
    "year": None,
    "month": None,
    "week": 7 * SECONDS_PER_DAY,
    "day": SECONDS_PER_DAY,
    "hour": 3_600,
    "minute": 60,
    "second": 1,
}


@dataclass(frozen=True)
class Duration:
    amount: Decimal
    unit: str  # a key of `SECONDS_BY_UNIT`

    def __str__(self) -> str:
        return f"{self.amount:f} {self.unit}{'s' * (self.amount != 1)}"


@dataclass(frozen=True)
class InclusionDependency:
    """A foreign key: each row that meets `conditions` has its `key_columns` values in a row of `parent`."""

    key_columns: tuple[str, ...]
    parent: str  # the name of a related table
    parent_columns: tuple[str, ...]
    conditions: tuple[Predicate, ...] = ()
    parent_conditions: tuple[Predicate, ...] = ()  # select the parent rows that may be referenced
    is_learned: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*collect_columns(self.conditions), *self.key_columns]))

    @property
    def all_parent_columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*collect_columns(self.parent_conditions), *self.parent_columns]))

    @property
    def target(self) -> str:
        """The referenced columns, as in `customers.id`."""
        parent = format_column_name(self.parent)
        return ", ".join(f"{parent}.{format_column_name(name)}" for name in self.parent_columns)

    @property
    def text(self) -> str:
        left_side = _format_left_side(self.conditions, self.key_columns)
        selection = " and ".join(map(format_condition, self.parent_conditions))
        where_clause = selection and f" where {selection}"
        return f"{'learned ' * self.is_learned}{left_side} references {self.target}{where_clause}"


@dataclass(frozen=True)
class TemporalDependency:
    """Rows that agree on `determinant`, and are at most `duration` apart, agree on `dependent`."""

    determinant: tuple[str, ...]
    dependent: str
    time_column: str
    duration: Duration
    conditions: tuple[Predicate, ...] = ()
    is_learned: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        names = [*collect_columns(self.conditions), *self.determinant, self.dependent, self.time_column]
        return tuple(dict.fromkeys(names))

    @property
    def text(self) -> str:
        left_side = _format_left_side(self.conditions, self.determinant)
        window = f"within {self.duration} of {format_column_name(self.time_column)}"
        return f"{'learned ' * self.is_learned}{left_side} -> {format_column_name(self.dependent)} {window}"


@dataclass(frozen=True)
class MatchingDependency:
    """Rows that satisfy all `similarities`, and agree on `determinant`, agree on `dependent`."""

    similarities: tuple[str, ...]  # predicates of a join condition, such as `edit(name) <= 1`
    similar_columns: tuple[str, ...]  # the columns that they read
    determinant: tuple[str, ...]
    dependent: str
    conditions: tuple[Predicate, ...] = ()
    is_learned: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        names = [*collect_columns(self.conditions), *self.similar_columns, *self.determinant, self.dependent]
        return tuple(dict.fromkeys(names))

    @property
    def left_side(self) -> str:
        return ", ".join(
            filter(None, [*self.similarities, _format_left_side(self.conditions, self.determinant)])
        )

    @property
    def text(self) -> str:
        return f"{'learned ' * self.is_learned}{self.left_side} -> {format_column_name(self.dependent)}"


@dataclass(frozen=True)
class MinRowCount:
    """The table has at least `row_count` non-empty rows."""

    row_count: int
    is_learned: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        return ()

    @property
    def text(self) -> str:
        return f"{'learned ' * self.is_learned}at least {self.row_count} row{'s' * (self.row_count != 1)}"


Constraint = InclusionDependency | TemporalDependency | MatchingDependency | MinRowCount


def _format_left_side(conditions: tuple[Predicate, ...], column_names: tuple[str, ...]) -> str:
    return ", ".join([*map(format_condition, conditions), *map(format_column_name, column_names)])
