from datetime import date

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest

from holo.errors import InputError
from holo.io.dataframes import read_frame
from holo.io.labeling_workbook import write_labeling_workbook
from holo.supervision.cell_labels import read_cell_labels
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.supervision.inputs import read_named_tables
from holo.supervision.reformatting import ColumnRestorer
from holo.table.chunked_table import ChunkedTable
from holo.table.fingerprints import compute_fingerprints
from holo.table.source_table import CellOrigin

ZIPS, PRICES, DOLLARS = (
    ["02108", "60608", "97201", "00901"],
    ["12.50", "4.20", "89.00"],
    ["$1,234.50", "$5.00"],
)
ISO_DATES, EUROPEAN_DATES = ["2025-01-06", "2025-03-25"], ["05/06/2020", "25/10/2020", "13/01/2021"]
FRAME = pd.DataFrame(
    {"id": ["001", "002", "003"], "Zip Code": ZIPS[:3], "price": PRICES, "day": [*ISO_DATES, ""]}
)
TABLE = read_frame(FRAME).table


def restore_label(cells, text, origin=CellOrigin.UNKNOWN):
    """Restore a label of the first of `cells`. The others are the majority of the column."""
    table = ChunkedTable.from_table(read_frame(pa.table({"cells": cells + cells[1:] * 30})).table)
    restorer = ColumnRestorer(table, "cells", np.array([text], object))
    return restorer.restore_labels(np.array(cells[:1], object), np.array([origin]))[0]


@pytest.mark.parametrize(
    ("cells", "text"),
    [
        (ZIPS, "2108"),
        (ZIPS, "2108.0"),
        (["8", "12"], "8.0"),
        (["1245.00", "4.20"], "1.245,00"),
        (ISO_DATES, "6 Jan 2025"),
        (["007", "12", "345"], "7"),
        (PRICES, "12.5"),
        (PRICES, "12,5"),
        (["12,50", "4,20"], "12,5"),
        (["1.10", "1.2", "2.15"], "1.1"),
        (["1,234.50", "2,000.00"], "1234.5"),
        (["12.5%", "7.5%"], "12.50%"),
        (["$5.5", "$6.5"], "$5.50 "),
        (["+4915112345678", "+4930123456"], "4.91511E+12"),
        (["+4930123456", "+4930123457"], "4930123456"),
        (["1234567890123456789", "1234567890123456788"], "1234567890123450000"),
        (["0.123456789012", "0.5"], "0.123456789"),
        (["12E3", "AB12"], "1.20E+04"),
        (ISO_DATES, "1/6/2025"),
        (ISO_DATES, "06.01.2025"),
        (ISO_DATES, "1/6/25"),
        (ISO_DATES, "45663"),
        (EUROPEAN_DATES, "5/6/2020"),
        (EUROPEAN_DATES, "2020-05-06"),
        (["Mar 4, 2021", "Jun 15, 2021"], "4-Mar-21"),
        (["2021-03-04 17:06:47", "2021-03-05 05:06:07"], "3/4/2021 17:06"),
        (["2021-03-04 17:06:47.123", "2021-03-05 05:06:07.456"], "06:47.1"),
        (["07:10", "08:15"], "7:10"),
        (["2021-03", "2021-04"], "Mar-21"),
        (["1-2", "3-5"], "2-Jan"),
        (["MARCH1", "TP53"], "1-Mar"),
        (["true", "false"], "TRUE"),
        (["-see note", "other"], "#NAME?"),
        (["Łódź", "Ulm"], "?ód?"),
        (["München", "Ulm"], "MÃ¼nchen"),
    ],
)
def test_reformatted_label_confirms_the_cell(cells, text):
    assert restore_label(cells, text) == cells[0]


@pytest.mark.parametrize(
    ("cells", "text", "expected"),
    [
        (["02109", *ZIPS], "2108", "02108"),
        (["02109", *ZIPS], "2134", "02134"),
        (["2108", *ZIPS], "02108", "02108"),
        (["12.05", *PRICES], "12.5", "12.50"),
        (["12.05", *PRICES], "12.125", "12.125"),
        (["12.5", *PRICES], "12.50", "12.50"),
        (["12,50", *PRICES], "12.50", "12.50"),
        (["7.0", "3", "12"], "7", "7"),
        (["12.05", *PRICES], "4,30", "4.30"),
        (["1234", "1.5", "2.125"], "1.234", "1.234"),
        (["2108", "2109", "60608"], "02108", "02108"),
        (["2025-13-06", *ISO_DATES], "45663", "2025-01-06"),
        (["12 oz", "16 oz"], "12", "12"),
        (DOLLARS, "1234.5", "1234.5"),
        (["5%", "0.06", "0.07"], "0.05", "0.05"),
        (["2025-13-06", *ISO_DATES], "1/16/2025", "2025-01-16"),
        (["2025-13-06", *ISO_DATES], "1/6/2025", None),
        (["1/16/2025", *ISO_DATES], "2025-01-16", "2025-01-16"),
        (EUROPEAN_DATES, "06/05/2020", "06/05/2020"),
        (EUROPEAN_DATES, "7/6/2020", "07/06/2020"),
        (["true", "false"], "FALSE", "false"),
        (["true", "TRUE"], "TRUE", "TRUE"),
        (["Bostn", "Boston"], "Boston", "Boston"),
        (["Mary", "Ann"], "May", "May"),
        (PRICES, "", ""),
    ],
)
def test_correction_is_kept_in_the_format_of_its_column(cells, text, expected):
    assert restore_label(cells, text) == expected


@pytest.mark.parametrize(
    ("cells", "text", "expected"),
    [
        (DOLLARS, "1234.5", "$1,234.50"),
        (DOLLARS, "6", "$6.00"),
        (["12%", "7%"], "0.12", "12%"),
        (["12%", "7%"], "0.07", "7%"),
    ],
)
def test_typed_label_regains_its_symbol(cells, text, expected):
    assert restore_label(cells, text, CellOrigin.TYPED) == expected


def read_changes(labels, keys=()):
    """Return the labels that do not confirm their cell."""
    result = read_cell_labels(read_named_tables(labels, "labels"), TABLE, keys, SupervisionHyperparameters())
    return [
        label
        for label in map(tuple, result.cells.to_numpy())
        if label[2:] != (FRAME[label[1]][label[0]], True)
    ]


def test_labels_saved_as_csv_or_workbook_give_only_the_correction(tmp_path):
    rows = [
        ["ID", " zip_code", "Price", "Day", "_Checked"],
        [1, 2108, 12.5, date(2025, 1, 6), True],
        [2, 60608, 4.3, date(2025, 3, 25), True],
    ]
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(tmp_path / "labels.xlsx")
    (tmp_path / "labels.csv").write_bytes(
        b"ID;zip code;PRICE;day;Checked\r\n1;2108;12,5;06.01.2025;TRUE\r\n2;60608;4,3;25.03.2025;TRUE\r\n"
    )
    for labels in (
        tmp_path / "labels.xlsx",
        tmp_path / "labels.csv",
        pd.DataFrame(rows[1:], columns=rows[0]),
    ):
        assert read_changes(labels, ["id"]) == [(1, "price", "4.30", True)]


def test_format_can_be_changed_in_the_questions_and_in_review(tmp_path):
    fingerprints = compute_fingerprints(TABLE, [], np.array([0]))
    questions = pd.DataFrame({"_row": ["0"], "price": "12.5", "_fingerprint": fingerprints})
    write_labeling_workbook(tmp_path / "questions.xlsx", questions)
    review_text = f"row,column,value,_fingerprint\n0,price,12.5,{fingerprints[0]}\n"
    (tmp_path / "labels.csv").write_bytes(review_text.encode())
    for labels in (questions, tmp_path / "questions.xlsx", tmp_path / "labels.csv"):
        assert read_changes(labels) == [(0, "price", "12.5", True)]
    (tmp_path / "labels.csv").write_bytes(review_text.replace("\n", "\r\n").encode())
    assert read_changes(tmp_path / "labels.csv") == []


def test_cell_label_headers_match_in_any_case():
    labels = pd.DataFrame({"Row": [0], "COLUMN": "zip code", "Value ": "2108", "Verdict": "Is Not"})
    assert read_changes(labels) == [(0, "Zip Code", "02108", False)]
    with pytest.raises(InputError, match=r"'Judgement' has is_not\. Name it verdict"):
        read_changes(labels.rename(columns={"Verdict": "Judgement"}))
