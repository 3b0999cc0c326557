import re
from datetime import date, datetime
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from openpyxl import load_workbook

from holo.errors import InputError
from holo.io.labeling_workbook import sanitize_excel_text, write_labeling_workbook
from holo.io.read_options import InputWarning
from holo.io.sources import read_source
from holo.io.workbook_conversion import rewrite_members
from holo.table.fingerprints import compute_fingerprints, locate_rows
from holo.table.source_table import check_readable_columns


@pytest.fixture
def workbook_path(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Orders")
    for row in [
        ["Orders of March"],
        [],
        [None, "city", "price", "day", "double"],
        [None, "Cicago", 1.5, date(2021, 3, 4), "=C4*2"],
        [None, "007", 2, None, 4],
    ]:
        sheet.append(row)
    sheet["C4"].number_format = "0.00"
    workbook.save(tmp_path / "plain.xlsx")
    # openpyxl stores no cached values, so put one in as Excel would.
    with (
        ZipFile(tmp_path / "plain.xlsx") as source_archive,
        ZipFile(tmp_path / "in.xlsx", "w") as target_archive,
    ):
        for name in source_archive.namelist():
            target_archive.writestr(
                name,
                source_archive.read(name).replace(b"<v />", b"<v>3</v>").replace(b"<v></v>", b"<v>3</v>"),
            )
    return tmp_path / "in.xlsx"


def test_copy_keeps_types_formats_formulas_and_sheets(workbook_path, tmp_path, read_cells, make_edits):
    source = read_source(workbook_path)
    assert read_cells(source) == {
        "city": ["Cicago", "007"],
        "price": ["1.5", "2"],
        "day": ["2021-03-04", ""],
        "double": ["3", "4"],
    }
    edits = make_edits((0, 3, "5"), (0, 1, "cheap"), (0, 0, "a\x00"), (1, 3, "5.5"))
    assert source.get_storable_mask(edits).tolist() == [False, False, False, True]
    source.write_copy(tmp_path / "out.xlsx", make_edits((0, 0, "=1<2"), (0, 1, "2.5"), (1, 2, "2022-01-02")))
    workbook = openpyxl.load_workbook(tmp_path / "out.xlsx")
    sheet = workbook["Orders"]
    assert workbook.worksheets[0]["A1"].value == "Read me first"
    assert (sheet["B4"].value, sheet["B4"].data_type) == ("=1<2", "s")
    assert (sheet["C4"].value, sheet["C4"].number_format) == (2.5, "0.00")
    assert (sheet["D5"].value, sheet["E4"].value) == (datetime(2022, 1, 2), "=C4*2")
    assert read_cells(read_source(tmp_path / "out.xlsx", sheet="Orders"))["double"] == ["3", "4"]


def test_unknown_sheet_suggests_nearest_name(workbook_path):
    with pytest.raises(InputError, match="Did you mean 'Orders'"):
        read_source(workbook_path, sheet="order")


def test_escaped_carriage_returns_and_format_only_cells_are_handled(tmp_path, read_cells, make_edits):
    workbook = openpyxl.Workbook()
    for row in [["note", "n"], ["two_x000D_\nlines", 1], ["img_x1080_a", 2]]:
        workbook.active.append(row)
    workbook.active["XFD1"].number_format = "0.00"
    workbook.calculation.fullCalcOnLoad = False
    workbook.save(tmp_path / "in.xlsx")
    source = read_source(tmp_path / "in.xlsx")
    assert read_cells(source) == {"note": ["two\r\nlines", "img_x1080_a"], "n": ["1", "2"]}
    assert max(map(len, source._read_rows(None))) == 2
    source.write_copy(tmp_path / "out.xlsx", make_edits((0, 1, "3"), (1, 0, "two\r\nlines")))
    assert read_cells(read_source(tmp_path / "out.xlsx"))["note"] == ["two\r\nlines"] * 2
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").calculation.fullCalcOnLoad


def test_labeling_workbook_stores_text_and_round_trips(tmp_path):
    texts = ["=1+1", "007", " padded ", "1/2/03", "#N/A", "a\x00b", "two\r\nlines", "", "x" * 40_000]
    frame = pd.DataFrame({"_row": range(len(texts)), "=name": texts, "_checked": ""})
    write_labeling_workbook(
        tmp_path / "form.xlsx", frame, np.eye(len(texts), 3, dtype=bool), {"_checked": ["yes", "no"]}
    )
    sheet = load_workbook(tmp_path / "form.xlsx").active
    assert {cell.data_type for row in sheet.iter_rows() for cell in row if cell.value} == {"s"}
    assert [cell.coordinate for row in sheet.iter_rows() for cell in row if cell.fill.fill_type] == [
        "A2",
        "B3",
        "C4",
    ]
    assert read_source(tmp_path / "form.xlsx").table.get_column("=name").to_pylist() == list(
        map(sanitize_excel_text, texts)
    )


def save_rows(path, rows, number_format="General"):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell in workbook.active["A"]:
        cell.number_format = number_format
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("number_format", "value", "expected"),
    [
        ("00000", 7113, "07113"),
        ("00000", 123456, "123456"),
        ("00000", 1.5, "1.5"),
        (r"000\-00\-0000", 12345678, "012-34-5678"),
        ('"ID-"0000;@', 7, "ID-0007"),
        ("[<=99999]00000;00000-0000", 21081234, "02108-1234"),
        (r"\0##\ ####", 301234, "030 1234"),
        ("0.00", 5, "5"),
        ("#,##0", 7113, "7113"),
        ("00%", 1, "1"),
    ],
)
def test_number_with_code_format_is_read_as_shown(tmp_path, read_cells, number_format, value, expected):
    assert read_cells(read_source(save_rows(tmp_path / "in.xlsx", [["a"], [value]], number_format))) == {
        "a": [expected]
    }


def test_repaired_code_is_stored_as_a_number_and_earlier_fingerprints_match(tmp_path, read_cells, make_edits):
    rows = [["zip", "city"], [7113, "Newark"], [60608, "Chicago"]]
    source = read_source(save_rows(tmp_path / "in.xlsx", rows, "00000"))
    source.write_copy(tmp_path / "out.xlsx", make_edits((0, 0, "07114"), (1, 0, "608")))
    assert [cell.value for cell in load_workbook(tmp_path / "out.xlsx").active["A"]] == ["zip", 7114, "608"]
    assert read_cells(read_source(tmp_path / "out.xlsx"))["zip"] == ["07114", "608"]
    fingerprints = compute_fingerprints(
        read_source(save_rows(tmp_path / "old.xlsx", rows)).table, [], np.arange(2)
    )
    assert locate_rows(source.table, [], np.arange(2), fingerprints).tolist() == [0, 1]


@pytest.mark.parametrize("placeholder", [b"<v></v>", b"<v>0</v>"])
def test_formula_without_result_warns_and_fails_rules(tmp_path, read_cells, placeholder):
    path = save_rows(tmp_path / "in.xlsx", [["n", "double"], [1, "=A2*2"], [2, "=A3*2"]])
    path.write_bytes(
        rewrite_members(path.read_bytes(), lambda _, xml: re.sub(rb"<v ?/>|<v></v>", placeholder, xml))
    )
    with pytest.warns(InputWarning, match="'double' are read as blank"):
        source = read_source(path)
    assert read_cells(source)["double"] == ["", ""]
    check_readable_columns(source.table, ["n"])
    with pytest.raises(InputError, match=r"'double'.* no stored results"):
        check_readable_columns(source.table, ["double"])


def test_strict_workbook_is_read_and_stays_strict(workbook_path, tmp_path, read_cells, make_edits):
    def convert_to_strict(_, xml):
        pattern = rb"http://schemas.openxmlformats.org/(spreadsheetml|officeDocument)/2006/"
        return re.sub(pattern, rb"http://purl.oclc.org/ooxml/\1/", xml)

    (tmp_path / "strict.xlsx").write_bytes(rewrite_members(workbook_path.read_bytes(), convert_to_strict))
    read_source(tmp_path / "strict.xlsx").write_copy(tmp_path / "out.xlsx", make_edits((0, 0, "Chicago")))
    assert read_cells(read_source(tmp_path / "out.xlsx")) == read_cells(read_source(workbook_path)) | {
        "city": ["Chicago", "007"]
    }
    with ZipFile(tmp_path / "out.xlsx") as archive:
        assert b"purl.oclc.org" in archive.read("xl/worksheets/sheet2.xml")


@pytest.mark.parametrize("name", ["orders.xls", "orders.ods"])
def test_other_workbook_formats_are_copied_as_xlsx(tmp_path, read_cells, make_edits, name):
    source = read_source(Path(__file__).parent / "stored" / name, sheet="Orders")
    expected = {
        "zip": ["07113", "60608"],
        "city": ["Cicago", "=Ulm"],
        "price": ["1.5", "2"],
        "day": ["2021-03-04", ""],
    }
    assert (source.suffix, read_cells(source)) == (".xlsx", expected)
    source.write_copy(tmp_path / "out.xlsx", make_edits((0, 1, "Chicago")))
    assert read_cells(read_source(tmp_path / "out.xlsx")) == expected | {"city": ["Chicago", "=Ulm"]}
    assert load_workbook(tmp_path / "out.xlsx")["Notes"]["A1"].value == "Read me"
