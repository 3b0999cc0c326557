import gzip
import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openpyxl import Workbook, load_workbook

from holo.errors import InputError
from holo.io import writers
from holo.joins import results
from holo.joins.api import join

PEOPLE = pd.DataFrame({"name": ["Jon Smith", "John Smith", None, "=1+1", "=1+2"], "age": [40, 41, 9, 1, 2]})
ON = ("--on", "edit(name) <= 1")


def test_join_writes_scores_clause_and_exact_copies(run_holo):
    Path("a.csv").write_bytes("name;zip\nCafé Nord;00901\nSun;\n=x;7\n".encode("cp1252"))
    Path("b.tsv").write_text('brand\tzip\nnord cafe\t1\n"東; ""京"""\t7\nMoon\t\n')
    summary = run_holo(
        "join", "a.csv", "b.tsv", "--on", "jaccard(fold(name), fold(brand)) >= 0.8 or equal(zip)"
    )
    joined = pd.read_csv("out/joined.csv", sep=";", dtype=str, encoding="utf-8-sig")
    assert list(joined)[:4] == ["left_row", "right_row", "jaccard(fold(name), fold(brand))", "clause"]
    assert joined.to_numpy().tolist() == [
        ["0", "0", "1", "1", "Café Nord", "00901", "nord cafe", "1"],
        ["2", "1", "0", "2", "=x", "7", '東; "京"', "7"],
    ]
    assert summary["counts"] == {"left_rows": 3, "right_rows": 3, "pairs": 2}
    assert "2 in zip" in summary["notes"][0]


def test_parquet_and_jsonl_preserve_types(run_holo, monkeypatch):
    monkeypatch.setattr(results, "MAX_BATCH_ROWS", 1)
    typed = pa.Table.from_pandas(PEOPLE).append_column("day", pa.array([date(2020, 1, 2)] * 5))
    pq.write_table(typed, "a.parquet")
    run_holo("join", "a.parquet", *ON)
    joined = pq.read_table("out/joined.parquet")
    assert joined["right_age"].to_pylist() == [41, 2]
    assert joined.schema.field("left_day").type == pa.date32()

    Path("a.jsonl.gz").write_bytes(gzip.compress(b'{"name": "ab", "x": [1]}\n{"name": "ac", "x": 1.5}\n'))
    run_holo("join", "a.jsonl.gz", *ON, "--keep", "x")
    line = json.loads(gzip.decompress(Path("out/joined.jsonl.gz").read_bytes()))
    assert line == {"left_row": 0, "right_row": 1, "edit(name)": 1, "left_x": [1], "right_x": 1.5}
    run_holo("join", "a.jsonl.gz", *ON, "--keep", "x", "--format", "csv")
    assert pd.read_csv("out/joined.csv")["left_x"].tolist() == ["[1]"]


def test_long_cells_reduce_batch_size(monkeypatch):
    monkeypatch.setattr(results, "MAX_BATCH_BYTES", 10_000)
    notes = pd.DataFrame({"name": ["Ann"] * 9, "note": "x" * 1000})
    assert max(map(len, join(notes, on="equal(name)", chunks=True))) == 5
    assert max(map(len, join(notes, on="equal(name)", keep="name", chunks=True))) == 36


@pytest.mark.parametrize("arrow_type", [pa.string_view(), pa.string()])
def test_string_views_and_oversized_strings_become_large_strings(run_holo, arrow_type, monkeypatch):
    monkeypatch.setattr(writers, "MAX_STRING_ARRAY_BYTES", 10)
    names = pa.array(["Jon Smith", "John Smith"], arrow_type)
    pq.write_table(pa.table({"name": names}), "a.parquet", row_group_size=1)
    run_holo("join", "a.parquet", *ON)
    copied = pq.read_table("out/joined.parquet")["right_name"]
    assert (copied.to_pylist(), copied.type) == (["John Smith"], pa.large_string())


def test_workbook_has_no_formulas_and_enforces_row_limit(run_holo, monkeypatch):
    workbook = Workbook()
    for row in ["name", "age"], ["=1+1", 1], ["=1+2", 2]:
        workbook.active.append(row)
    workbook.active["A2"].data_type = workbook.active["A3"].data_type = "s"
    workbook.save("a.xlsx")
    run_holo("join", "a.xlsx", *ON)
    cells = load_workbook("out/joined.xlsx").active[2]
    assert [(cell.value, cell.data_type) for cell in cells[3:5]] == [("=1+1", "s"), (1, "n")]
    monkeypatch.setattr(writers, "MAX_SHEET_ROWS", 0)
    assert "--format csv" in run_holo("join", "a.xlsx", *ON, expect_error=True)
    assert Path("out/joined.xlsx").exists()


@pytest.mark.parametrize("file_format", writers.OUTPUT_FORMATS)
def test_empty_result_writes_output_file(run_holo, file_format):
    PEOPLE.to_csv("a.csv", index=False)
    assert run_holo("join", "a.csv", "--on", "equal(name)", "--format", file_format)["counts"]["pairs"] == 0
    assert Path(f"out/joined.{file_format}").exists()


def test_invalid_input_fails_without_output(run_holo):
    PEOPLE.to_csv("a.csv", index=False)
    for arguments, message in [
        ((), "Give the condition"),
        (("--on", "edit(nme) <= 1"), "Did you mean 'name'"),
        (("a.csv", "--on", "edit(name, x) <= 1"), "The right table has no column 'x'"),
        ((*ON, "--top", "0"), "from 1"),
        ((*ON, "--keep", "ages"), "Did you mean 'age'"),
        ((*ON, "--format", "xls"), "Did you mean 'xlsx'"),
        ((*ON, "--set", "max_pairs=1"), "Tighten"),
        (("--rules", "none.txt"), "does not exist"),
    ]:
        assert message in run_holo("join", "a.csv", *arguments, expect_error=True)
    assert not Path("out").exists()


def test_exact_join_does_not_import_torch():
    code = "import sys, holo.cli.joins, holo.joins.api, holo.joins.sql; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_frames_preserve_dtypes_with_and_without_chunks(monkeypatch):
    monkeypatch.setattr(results, "MAX_BATCH_ROWS", 1)
    people = PEOPLE.astype({"age": "Int8"}).set_axis(list("vwxyz"))
    joined = join(people, on=ON[1])
    assert joined[["left_row", "right_row", "right_age"]].to_numpy().tolist() == [[0, 1, 41], [3, 4, 2]]
    assert joined["right_age"].dtype == "Int8"
    assert pd.concat(join(people, on=ON[1], chunks=True), ignore_index=True).equals(joined)
    assert join(pl.from_pandas(PEOPLE), on=ON[1], keep="name")["right_name"].tolist() == [
        "John Smith",
        "=1+2",
    ]
    assert list(join(people, people[:0], on=ON[1])) == list(joined)
    with pytest.raises(InputError, match="chunks=True"):
        join(people, on=ON[1], settings={"max_cells": 10})


def test_selection_compares_rows_with_literal():
    assert join(PEOPLE, on="edit(name, 'Joan Smith') <= 1")["left_row"].tolist() == [0, 1]
    best = join(PEOPLE, on="edit(name, 'Johnn Smith')", top=2)
    assert best.to_numpy().tolist() == [[1, 0, 1, "John Smith", 41], [0, 0, 2, "Jon Smith", 40]]
    assert list(best)[2] == "edit(name, 'Johnn Smith')"
