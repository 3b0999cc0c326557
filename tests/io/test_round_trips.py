"""In every format, a copy changes the edited cells and no others."""

import csv
import json
import sqlite3
from contextlib import closing

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holo.io.results import read_result_csv, write_result_csv
from holo.io.sources import read_source

NAMES = ["id", "a", "b"]
TEXTS = st.text("a0 ,;|\t\n\r\"'=-+@<&\\é東😀\u00a0\u2028", max_size=6) | st.sampled_from(
    ["NA", "007", "1.50"]
)


def save_delimited(path, rows):
    with path.open("w", newline="", encoding="utf-16" if path.suffix == ".tsv" else "utf-8") as file:
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([NAMES, *rows])


def save_json_lines(path, rows):
    lines = (json.dumps(dict(zip(NAMES, row, strict=True)), ensure_ascii=False) + "\n" for row in rows)
    path.write_text("".join(lines), encoding="utf-8")


def save_parquet(path, rows):
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), NAMES), path)


def save_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in [NAMES, *rows]:
        workbook.active.append([cell.replace("=", "") for cell in row])
    workbook.save(path)


def save_sqlite(path, rows):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE t (id TEXT, a TEXT, b TEXT)")
        connection.executemany("INSERT INTO t VALUES (?, ?, ?)", rows)


SAVERS = {
    ".csv": save_delimited,
    ".tsv": save_delimited,
    ".jsonl": save_json_lines,
    ".parquet": save_parquet,
    ".xlsx": save_workbook,
    ".db": save_sqlite,
}


@pytest.mark.parametrize("suffix", SAVERS)
@settings(derandomize=True, deadline=None, max_examples=50)
@given(pairs=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), data=st.data())
def test_only_edited_cells_change(tmp_path_factory, read_cells, make_edits, suffix, pairs, data):
    directory = tmp_path_factory.mktemp("round_trip")
    rows = [[str(row), *pair] for row, pair in enumerate(pairs)]
    SAVERS[suffix](directory / f"in{suffix}", rows)
    source = read_source(directory / f"in{suffix}")
    expected, copy = read_cells(source), directory / f"out{source.suffix}"
    if suffix != ".xlsx":  # openpyxl does not save carriage returns
        assert list(map(list, zip(*expected.values(), strict=True))) == rows
    source.write_copy(copy, make_edits())
    if suffix not in (".parquet", ".db"):
        assert copy.read_bytes() == source.path.read_bytes()

    new_texts = data.draw(st.dictionaries(st.tuples(st.integers(0, len(rows) - 1), st.integers(1, 2)), TEXTS))
    edits = make_edits(*((row, column, text) for (row, column), text in new_texts.items()))
    for (row, column), text in new_texts.items():
        expected[NAMES[column]][row] = text
    assert source.get_storable_mask(edits).all()
    source.write_copy(copy, edits)
    assert read_cells(read_source(copy)) == expected


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(TEXTS, min_size=1, max_size=5), st.integers(1, 2))
def test_result_csv_round_trips(tmp_path_factory, texts, width):
    path = tmp_path_factory.mktemp("result") / "cells.csv"
    frame = pd.DataFrame([[text] * width for text in texts[1:]], columns=texts[:1] * width, dtype=object)
    write_result_csv(frame, path)
    loaded = read_result_csv(path)
    assert (list(loaded), loaded.to_numpy().tolist()) == (list(frame), frame.to_numpy().tolist())


def test_formulas_are_escaped_but_negative_numbers_are_not(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", "-5", "-5+x", "@a", "'=b"], "p": [-0.5, 1, None, 0.25, 0]})
    write_result_csv(frame, tmp_path / "cells.csv")
    assert (tmp_path / "cells.csv").read_text() == "'=name,p\n'=1+1,-0.5\n-5,1\n'-5+x,\n'@a,0.25\n''=b,0\n"
