import pyarrow as pa
import pytest

from holo.table.records import find_non_record_rows
from holo.table.table import Table

NAMES = ("site", "species", "mass", "count")


def describe_row(*values):
    rows = [("North", "Heron", "1.5", "3"), values]
    table = Table(NAMES, tuple(pa.array(column, pa.large_string()) for column in zip(*rows, strict=True)))
    return find_non_record_rows(table).to_dict()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (NAMES, "a repeated header"),
        (("Grand Total", "", "1,204.50", "88"), "a total"),
        (("", " Summe: ", "", "88"), "a total"),
        (("", "", "(kg)", "pcs"), "a row of units"),
        (("Source: field survey, 2024", "", "", ""), "a footer"),
    ],
)
def test_row_that_is_not_a_record_is_described(values, expected):
    assert describe_row(*values) == {1: expected}


@pytest.mark.parametrize(
    "values",
    [
        ("Total", "Heron", "1.5", ""),
        ("Sumatra", "", "1.5", "3"),
        ("site", "Heron", "1.5", "3"),
        ("M", "L", "", ""),
        ("North", "", "", ""),
        ("Page", "Heron", "", ""),
    ],
)
def test_record_is_not_described(values):
    assert describe_row(*values) == {}
