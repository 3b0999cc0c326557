import numpy as np
import pandas as pd
import pytest
from stdnum import ean

RNG = np.random.default_rng(0)
DAYS = pd.date_range("2022-01-01", periods=200, freq="3D")
ISO_DATES, BRITISH_DATES = (list(DAYS.strftime(form)) for form in ("%Y-%m-%d", "%d/%m/%Y"))
HEIGHTS = [f"{number} cm" for number in RNG.integers(155, 200, 200)]
AMOUNTS = [f"{number:.2f}" for number in RNG.uniform(5, 4000, 200)]
COUNTS = list(RNG.integers(1, 900, 200).astype(str))
AGES = list(RNG.integers(18, 80, 200).astype(str))
POSTCODES = [f"{number:05}" for number in RNG.choice([2110, 2139, 7102, 10001, 60614, 94110], 200)]
PHONES = [f"(212) 555-{number:04}" for number in RNG.integers(10_000, size=100)]
BARCODES = [
    (digits := f"50{number:010}") + ean.calc_check_digit(digits) for number in RNG.integers(10**10, size=60)
]
EMAILS = [f"user{number}@example.org" for number in range(60)]
STREETS = [f"{number} Mill Road" for number in range(1, 100)]
TOWNS = ["Bristol", "Leeds", "York", "Bath"] * 30


@pytest.mark.parametrize(
    ("column", "repairs"),
    [
        (STREETS, {" 200 Mill Road\n": "200 Mill Road", "201  Mill\u00a0Road": "201 Mill Road"}),
        (
            TOWNS,
            {
                "KÃ¶ln": "Köln",
                "Mu\u0308nster": "Münster",
                "Tyne &amp; Wear": "Tyne & Wear",
                "  Leeds": "Leeds",
            },
        ),
        (ISO_DATES, {"March 5, 2022": "2022-03-05", "25/12/2022": "2022-12-25", "44700": "2022-05-19"}),
        (
            ISO_DATES,
            {"20220607": "2022-06-07", "2022/7/8": "2022-07-08", "5 Jan 2023 14:30": "2023-01-05 14:30"},
        ),
        (BRITISH_DATES, {"2022-03-04": "04/03/2022", "4/3/2023": "04/03/2023"}),
        (HEIGHTS, {"6'2\"": "188 cm", "1.8 m": "180 cm", "175cm": "175 cm", "170 CM.": "170 cm"}),
        (AMOUNTS, {"1,234.50": "1234.50", "12,50": "12.50", "2.345,10": "2345.10", "$1,200.00": "1200.00"}),
        ([f"{number / 200}" for number in range(10, 190)], {"45%": "0.45"}),
        (COUNTS, {"1.6K": "1600", "forty-two": "42", "17.0": "17"}),
        (POSTCODES, {"2110": "02110", "7105": "07105", "2139.0": "02139", "60614.0": "60614"}),
        (PHONES, {"212.555.0100": "(212) 555-0100", "2125550101": "(212) 555-0101"}),
    ],
)
def test_other_representation_is_repaired(normalize, column, repairs):
    assert normalize([*column, *repairs]) == (repairs, {})


@pytest.mark.parametrize(
    ("column", "flags"),
    [
        (
            ISO_DATES,
            {"03/04/2022": "date", "soon": "type", "1900-01-01": "placeholder", "2022-02-30": "type"},
        ),
        (BRITISH_DATES, {"12/25/2022": "date", "TBD": "placeholder"}),
        ([f"${amount}" for amount in AMOUNTS], {"€25.00": "unit"}),
        (
            AGES,
            {
                "1000": "magnitude",
                "old": "type",
                "-": "placeholder",
                "0": "placeholder",
                "-99": "placeholder",
            },
        ),
        (POSTCODES, {"00000": "placeholder", "311": "leading_zero"}),
        (
            BARCODES,
            {"5.02974E+12": "invalid", BARCODES[0][:-1] + str((int(BARCODES[0][-1]) + 1) % 10): "invalid"},
        ),
        (EMAILS, {"user@example": "invalid", "#REF!": "invalid"}),
        ([f"GENE{number}" for number in range(60)], {"2-Sep": "converted"}),
        (TOWNS, {"17": "type"}),
        (["annual report", "housing benefit", "travel costs"], {"maintenace contract": "misspelling"}),
    ],
)
def test_lost_or_invalid_value_is_flagged_and_kept(normalize, column, flags):
    assert normalize([*column, *flags]) == ({}, flags)


@pytest.mark.parametrize(
    "column",
    [
        pytest.param(["Assets", "  Cash", "  Stock", "    Raw", "Debts", "  Loans"] * 5, id="indentation"),
        pytest.param([f"{town:<8}" for town in TOWNS], id="fixed width"),
        pytest.param(["It rained.  We left.", "a  b\nc  d", "It is dry"], id="layout"),
        pytest.param(
            [f"{number:,}".replace(",", "\u00a0") for number in range(900, 9000, 90)], id="digit groups"
        ),
        pytest.param(["250 ml", "330 ml", "500 ml"] * 20 + ["2 l", "5 l"], id="choice of scale"),
        pytest.param([*COUNTS, "12A", "12B", "221B"] * 1 + ["12C"] * 30, id="house numbers"),
        pytest.param([*AGES, "<18", "80+", "20-25", "30?", "NULL"], id="qualified numbers"),
        pytest.param(list(RNG.poisson(1.5, 500).astype(str)), id="counts from 0"),
        pytest.param([f"{number:05}" for number in range(200)], id="counter"),
        pytest.param([f"{number:.0f}" for number in RNG.lognormal(8, 1.5, 2000)], id="heavy tail"),
        pytest.param([*ISO_DATES, "2022-03-04T10:15:00.5", "2022-03"], id="other precision"),
        pytest.param([*TOWNS, "word " * 12 + "end\u200bnext", "\u00ad item"], id="invisible layout"),
        pytest.param(["+", "-"] * 40, id="signs"),
    ],
)
def test_intended_irregularity_is_kept(normalize, column):
    assert normalize(column) == ({}, {})


def test_zero_that_a_category_explains_is_no_placeholder(normalize):
    prices = [*AGES, *["0"] * 20]
    assert normalize(prices)[1] == {"0": "placeholder"}
    assert normalize(prices, plan=["paid"] * len(AGES) + ["free"] * 20) == ({}, {})


def test_zero_that_accompanies_another_placeholder_is_one(normalize):
    doses = [f"{number:.0f}" for number in 15 + RNG.lognormal(4.5, 0.8, len(AGES))] + ["0"] * 20
    assert "0" not in normalize(doses)[1]
    assert normalize(doses, age=[*AGES, *["0"] * 20])[1]["0"] == "placeholder"


@pytest.mark.parametrize("seed", range(5))
def test_reformatted_dates_keep_their_day(normalize, seed):
    rng = np.random.default_rng(seed)
    forms = rng.permutation(["%Y-%m-%d", "%d %B %Y", "%b %d, %Y", "%Y/%m/%d", "%d-%b-%Y"]).tolist()
    days = DAYS[DAYS.month != 5]  # May is its own abbreviation
    texts = [day.strftime(forms[0] if rng.random() < 0.8 else forms[rng.integers(5)]) for day in days]
    repairs, flags = normalize(texts)
    assert [repairs.get(text, text) for text in texts] == list(days.strftime(forms[0])) and not flags


@pytest.mark.parametrize("seed", range(3))
def test_arbitrary_texts_give_valid_findings(normalize, seed):
    rng = np.random.default_rng(seed)
    parts = [
        *"0123456789 \t\n.,-/:'\"()[]{}\\%$€?&+é\u0301ß東٣²İ",
        "Ã©",
        "Mar",
        "kg",
        "N/A",
        "the ",
        "St.",
        "1e9",
        "inf",
    ]
    for column in (
        ISO_DATES,
        HEIGHTS,
        AMOUNTS,
        POSTCODES,
        PHONES,
        BARCODES,
        TOWNS,
        ["Peru", "Chile"] * 40,
        [],
    ):
        noise = ["".join(rng.choice(parts, rng.integers(5))) for _ in range(6)]
        noise += [text + rng.choice(parts) for text in column[:3]]
        repairs, _ = normalize([*column, *noise])
        assert all(observed != suggestion for observed, suggestion in repairs.items())
        assert set(repairs) <= set(noise)
