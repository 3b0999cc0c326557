"""Read PostgreSQL values exactly, and let the server decide which new values its types accept.

A driver rejects dates outside Python's range, and changes intervals, zoned times and JSON numbers. So these
types, and those that holo does not know, are read as the server's text and converted here.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import INTERVAL

from holo.table.dtypes import value_to_text

TEXT_STYLE_STATEMENTS = ("SET LOCAL DateStyle = ISO", "SET LOCAL IntervalStyle = postgres")
# bool, bytea, "char", name, int8, int2, int4, text, float4, float8, char, varchar and uuid, and their arrays.
_DRIVER_TYPE_OIDS = {16, 17, 18, 19, 20, 21, 23, 25, 700, 701, 1042, 1043, 2950}
_DRIVER_TYPE_OIDS |= {1000, 1001, 1005, 1007, 1009, 1014, 1015, 1016, 1021, 1022, 2951}
_JSON_OIDS = (114, 3802)
_ZONED_TIME_OID = 1266
_OBJECT_TYPE_REGEX = re.compile(r"inet|cidr|.*range|.*\[\]")  # earlier versions read these as blank
_INTERVAL_REGEX = re.compile(r"(?:([-+]?\d+) days? ?)?(?:([-+]?)(\d+):(\d\d):([\d.]+))?")


def _parse_interval(text: str) -> timedelta:
    if not (match := _INTERVAL_REGEX.fullmatch(text)):
        raise ValueError("a month has no fixed length")
    days, sign, hours, minutes, seconds = match.groups("0")
    clock_time = timedelta(hours=int(hours), minutes=int(minutes), seconds=float(seconds))
    return timedelta(int(days)) + (-clock_time if sign == "-" else clock_time)


def _parse_time(text: str) -> time:
    if text.startswith("24"):
        raise ValueError("Python has no end of day")
    return time.fromisoformat(text)


_PARSERS_BY_OID: dict[int, Callable[[str], Any]] = {
    26: int,
    1082: date.fromisoformat,
    1083: _parse_time,
    1114: datetime.fromisoformat,
    1184: lambda text: datetime.fromisoformat(text).astimezone(UTC),
    1186: _parse_interval,
    1700: Decimal,
    _ZONED_TIME_OID: _parse_time,
    **dict.fromkeys(_JSON_OIDS, json.loads),
}


@dataclass(frozen=True)
class PostgresType:
    oid: int  # of the base type, for a domain
    name: str  # as SQL, without a length or a precision

    @property
    def is_json(self) -> bool:
        return self.oid in _JSON_OIDS

    @property
    def was_read_as_blank(self) -> bool:
        return bool(_OBJECT_TYPE_REGEX.fullmatch(self.name))

    def build_select_expression(self, expression: str) -> str:
        if self.oid in _DRIVER_TYPE_OIDS:
            return expression
        return f"CASE WHEN num_nulls({expression}) = 0 THEN concat({expression}) END"  # a cast would add /32

    def parse_values(self, fetched_values: Sequence[Any]) -> Sequence[Any]:
        """Convert the results of `build_select_expression`. A value that Python lacks stays text."""
        if (parse := _PARSERS_BY_OID.get(self.oid)) is None:
            return fetched_values
        values = {text: text for text in fetched_values}
        for text in filter(None, values):
            with suppress(ValueError, OverflowError, RecursionError):
                values[text] = parse(text)
        return [values[text] for text in fetched_values]

    def needs_text_copy(self, values: Sequence[Any]) -> bool:
        """Return whether no Parquet type but text stores the parsed `values` exactly."""
        return self.oid in (*_JSON_OIDS, _ZONED_TIME_OID) or (
            self.oid in _PARSERS_BY_OID
            and any(
                isinstance(value, str) or (isinstance(value, Decimal) and not value.is_finite())
                for value in values
            )
        )

    def format_literal(self, value: Any) -> str | None:
        """Return the server's input text for a Python value."""
        if value is not None and self.is_json:
            return json.dumps(value, ensure_ascii=False)
        return value_to_text(value) or None

    def accepts_value(self, connection: sa.Connection, value: Any) -> bool:
        """Return whether the type stores `value` unchanged. This checks a domain's constraints too."""
        expression = self.build_select_expression(
            f"CAST(CAST(:literal AS text) AS {self.name.replace(':', r'\:')})"
        )
        with (
            suppress(sa.exc.DataError, sa.exc.IntegrityError, sa.exc.ProgrammingError),
            connection.begin_nested(),
        ):
            result = connection.execute(
                sa.text(f"SELECT {expression}"), {"literal": self.format_literal(value)}
            )
            [stored_value] = self.parse_values([result.scalar()])
            return value_to_text(stored_value) == value_to_text(value)
        return False


def has_inexact_values(
    connection: sa.Connection, table: sa.TableClause, declared_types: Mapping[str, Any]
) -> bool:
    """Return whether a driver would reject or change a date or an interval of `table`."""
    conditions = [
        sa.not_(table.c[name].between(sa.text("'0001-01-02'"), sa.text("'9999-12-31'")))
        if isinstance(declared_type, sa.Date | sa.DateTime)
        else sa.cast(table.c[name], sa.Text).regexp_match("mon|year|infinity")
        for name, declared_type in declared_types.items()
        if isinstance(declared_type, sa.Date | sa.DateTime | INTERVAL)
    ]
    return bool(conditions and connection.scalar(sa.select(sa.exists().where(sa.or_(*conditions)))))
