from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from holo.table.dtypes import (
    UNREPRESENTABLE,
    column_to_texts,
    parse_typed_value,
    replace_column_cells,
    values_to_texts,
)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (5, "5"),
        (5.0, "5"),
        (-0.0, "0"),
        (1e-7, "0.0000001"),
        (1.5e15, "1500000000000000"),
        (1e300, "1e+300"),
        (Decimal("100.50"), "100.5"),
        (True, "true"),
        (date(2021, 3, 4), "2021-03-04"),
        (datetime(2021, 3, 4), "2021-03-04"),
        (datetime(2021, 3, 4, 5, 6, 0, 500_000), "2021-03-04T05:06:00.5"),
        (datetime(2021, 3, 4, tzinfo=UTC), "2021-03-04T00:00:00Z"),
        (time(5, 6), "05:06:00"),
        (timedelta(minutes=2), "120"),
        (UUID(int=1), "00000000-0000-0000-0000-000000000001"),
    ],
)
def test_value_round_trips_through_canonical_text(value, text):
    column = pa.array([value, None])
    assert values_to_texts([value, None]).to_pylist() == column_to_texts(column).to_pylist() == [text, ""]
    assert parse_typed_value(text, column.type) == value


@pytest.mark.parametrize(
    ("text", "arrow_type"),
    [
        ("007", pa.int64()),
        ("1.5", pa.int64()),
        ("300", pa.int8()),
        ("0.123456789", pa.float32()),
        ("nan", pa.float64()),
        ("1.234", pa.decimal128(5, 2)),
        ("1", pa.bool_()),
        ("2021-03-04T05:00:00", pa.date32()),
        ("2021-03-04T05:00:00Z", pa.timestamp("s")),
        ("2021-03-04T05:00:00.5", pa.timestamp("s")),
        ("05:00:00.5", pa.time32("s")),
        ("x", pa.null()),
    ],
)
def test_lossy_text_is_unrepresentable(text, arrow_type):
    assert parse_typed_value(text, arrow_type) is UNREPRESENTABLE


def test_replace_column_cells_handles_over_two_gigabytes():
    column = pa.chunked_array([pa.array(["x" * 2**20, "y"])] * 2100)  # one chunk, many times
    edited = replace_column_cells(column, pa.field("text", pa.string()), {1: "first", 4199: "last"})
    assert (edited.type, len(edited)) == (pa.string(), 4200)
    assert [edited[row].as_py() for row in (1, 3, 4199)] == ["first", "y", "last"]
