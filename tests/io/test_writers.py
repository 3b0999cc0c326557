from datetime import date, datetime
from decimal import Decimal

import openpyxl

from holo.io.writers import create_writer


def test_excel_writer_stores_formula_like_texts_as_strings(tmp_path):
    writer = create_writer(None, "xlsx")
    writer.write_batches(tmp_path / "out.xlsx", ["=1+1"], iter([[writer.encode_column(["=2+2"])]]))
    written = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in written] == [("=1+1", "s"), ("=2+2", "s")]


def test_excel_writer_stores_inexact_values_as_text(tmp_path):
    exact = [Decimal("12.50"), datetime(1900, 3, 1, 5), 7, True]
    inexact = {
        Decimal("1234567890.1234567891"): "1234567890.1234567891",
        Decimal(10**19 + 1): "10000000000000000001",
        date(1850, 1, 2): "1850-01-02",
        datetime(2021, 3, 4, microsecond=7): "2021-03-04T00:00:00.000007",
    }
    writer = create_writer(None, "xlsx")
    writer.write_batches(tmp_path / "out.xlsx", ["a"], iter([[writer.encode_column([*exact, *inexact])]]))
    written = [cell.value for cell in openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]]
    assert written == ["a", *exact, *inexact.values()]
