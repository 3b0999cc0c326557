import json
from dataclasses import asdict
from datetime import date, datetime, timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holo.errors import InputError
from holo.table.formats import ValueFormat, infer_value_format


def to_texts(*cells):
    return pa.array(cells, pa.large_string())


def to_days(iso):
    return (datetime.fromisoformat(iso) - datetime(1970, 1, 1)) / timedelta(days=1)


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1", "-20", "3000"], [1, -20, 3000]),
        (["1.50", "0.25", "1234.00"], [1.5, 0.25, 1234]),
        (["5.3", "0.0", "4.25"], [5.3, 0, 4.25]),
        (["1,5", "22,25", "3"], [1.5, 22.25, 3]),
        (["1.234,50", "12,00", "1.000.000,10"], [1234.5, 12, 1000000.1]),
        (["1,234", "987", "12,000"], [1234, 987, 12000]),
        (["1.234", "987", "12.000"], [1234, 987, 12000]),
        (["1.234", "0.987", "12.000"], [1.234, 0.987, 12]),
        (["1 234,5", "7,5"], [1234.5, 7.5]),
        (["1\u00a0234,50\u00a0€", "-7,50\u00a0€"], [1234.5, -7.5]),
        (["CHF 1'234.50", "CHF 9.00"], [1234.5, 9]),
        (["₹12,34,567", "₹1,000"], [1234567, 1000]),
        (["$1,200.00", "($35.10)"], [1200, -35.1]),
        (["12.5%", "100.0%"], [12.5, 100]),
        (["−4", "5"], [-4, 5]),
    ],
)
def test_numbers_round_trip_in_column_format(cells, numbers):
    value_format = infer_value_format(to_texts(*cells))
    assert value_format.kind == "number"
    assert value_format.parse_values(to_texts(*cells)).tolist() == numbers
    assert value_format.format_values(np.array(numbers)).tolist() == cells


@pytest.mark.parametrize(
    ("cells", "first_date"),
    [
        (["2021-03-04", "2020-12-31"], "2021-03-04"),
        (["04/03/2021", "31/12/2020"], "2021-03-04"),
        (["3/4/21", "12/31/99"], "2021-03-04"),
        (["04.03.2021", "05.06.2020"], "2021-03-04"),
        (["2021/03/04", "2020/01/02"], "2021-03-04"),
        (["4 March 2021", "31 December 2020"], "2021-03-04"),
        (["Mar 4, 2021", "Dec 31, 2020"], "2021-03-04"),
        (["04-MAR-21", "31-DEC-20"], "2021-03-04"),
        (["4. März 2021", "31. Dezember 2020"], "2021-03-04"),
        (["Thursday, March 4, 2021", "Friday, March 5, 2021"], "2021-03-04"),
        (["2021-03", "2020-12"], "2021-03-01"),
        (["March 2021", "June 2020"], "2021-03-01"),
        (["2021-03-04 05:06:07", "2021-03-04 23:59:59"], "2021-03-04T05:06:07"),
        (["2021-03-04T05:06:07.569+03:00", "2021-03-04T00:00:00.001+03:00"], "2021-03-04T02:06:07.569"),
        (["2021-03-04T05:06:07Z"], "2021-03-04T05:06:07"),
        (["3/14/2021 1:05 PM", "3/4/2021 12:00 AM"], "2021-03-14T13:05"),
        (["7:10 p.m.", "12:05 a.m.", "12:30 p.m."], "1970-01-01T19:10"),
        (["07:10", "23:05"], "1970-01-01T07:10"),
    ],
)
def test_dates_round_trip_in_column_format(cells, first_date):
    value_format = infer_value_format(to_texts(*cells))
    assert (value_format.kind, value_format.is_order_ambiguous) == ("date", False)
    numbers = value_format.parse_values(to_texts(*cells))
    assert numbers[0] == pytest.approx(to_days(first_date), abs=1e-9)
    assert value_format.format_values(numbers).tolist() == cells
    assert value_format.parse_values(to_texts("2000-02-03")).tolist() == [to_days("2000-02-03")]
    assert ValueFormat(**json.loads(json.dumps(asdict(value_format)))) == value_format


@pytest.mark.parametrize(
    "cells",
    [
        [],
        ["", " "],
        ["02134", "60608", "10005"],
        ["1234567890123456789", "1234567890123456780"],
        ["+4915112345678", "+4915112345679"],
        ["744-9007", "517-7658"],
        ["1.2.10", "2.1.11"],
        ["10.0.0.1", "192.168.1.20"],
        ["1", "a", "b"],
        ["Main Street 12", "High Road 14"],
    ],
)
def test_identifiers_and_words_are_typed_as_text(cells):
    assert infer_value_format(to_texts(*cells)).kind == "text"


def test_full_width_digits_are_parsed():
    cells = to_texts("１２．５", "３")
    assert infer_value_format(cells).parse_values(cells).tolist() == [12.5, 3]


def test_few_outliers_do_not_change_decimal_mark():
    integers = infer_value_format(to_texts(*map(str, range(500, 800)), "3.164", "2.500", "1.999", "N/A"))
    assert (integers.kind, integers.decimal_mark) == ("number", ".")
    assert infer_value_format(to_texts(*["1,234"] * 50, "1,23")).parse_values(to_texts("1,234")).tolist() == [
        1234
    ]


@pytest.mark.parametrize("kind", ["text", "number", "number:,", "date"])
def test_unparsable_texts_give_nan(kind):
    cells = to_texts("", "inf", "NaN", "1e999", "$1e999", "(5", "--5", "2021-02-30", "25:00", "1,2,3", "٣")
    assert np.isnan(infer_value_format(cells, kind).parse_values(cells)).all()


def test_ambiguous_date_order_is_flagged_and_explicit_format_resolves_it():
    cells = to_texts("01/02/2024", "03/04/2024")
    assert infer_value_format(cells).is_order_ambiguous
    explicit_format = infer_value_format(cells, "date:%d/%m/%Y")
    assert not explicit_format.is_order_ambiguous
    assert (
        explicit_format.parse_values(to_texts("01/02/2024", "2024-02-01")).tolist()
        == [to_days("2024-02-01")] * 2
    )
    assert explicit_format.format_values(np.array([to_days("2024-02-01"), np.nan])).tolist() == [
        "01/02/2024",
        "",
    ]
    assert infer_value_format(to_texts("20240201"), "date").parse_values(to_texts("20240201")) == to_days(
        "2024-02-01"
    )


@pytest.mark.parametrize("kind", ["integer", "date:dd/mm", "date:%Q", "number:x", "text:a"])
def test_invalid_column_type_raises(kind):
    with pytest.raises(InputError):
        infer_value_format(to_texts("1"), kind)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.text("0129.,-/: ()%$eTZ+", max_size=12) | st.sampled_from(["1/2/03", "1:05", "May 2020"])),
    st.sampled_from([None, "number", "number:,", "date"]),
)
def test_arbitrary_cells_parse_and_format_without_error(cells, kind):
    value_format = infer_value_format(to_texts(*cells), kind)
    numbers = value_format.parse_values(to_texts(*cells))
    assert not np.isinf(numbers).any()
    assert len(value_format.format_values(numbers)) == len(cells)


@pytest.mark.parametrize("kind", [None, "date:%d/%m/%y"])
@pytest.mark.parametrize(("min_age", "max_age"), [(32, 69), (0, 90), (67, 92), (0, 5), (-8, -1), (-30, 0)])
def test_two_digit_years_take_the_century_of_their_column(kind, min_age, max_age):
    years = date.today().year - np.arange(min_age, max_age + 1)
    cells = pa.array([f"25/10/{year % 100:02}" for year in years], pa.large_string())
    days = infer_value_format(cells, kind).parse_values(cells)
    assert days.tolist() == [(date(year, 10, 25) - date(1970, 1, 1)).days for year in years]


@pytest.mark.parametrize(
    ("cells", "kind", "year"),
    [
        (["25/10/1955", "25/10/1980"], None, 1961),
        (["25/10/99"], "date:@2000", 2061),
        (["25/10/61"], "date:%d/%m/%y@1800", 1861),
    ],
)
def test_century_follows_four_digit_years_or_the_declared_type(cells, kind, year):
    value_format = infer_value_format(pa.array(cells, pa.large_string()), kind)
    assert (
        value_format.parse_values(pa.array(["25/10/61"]))[0] == (date(year, 10, 25) - date(1970, 1, 1)).days
    )
