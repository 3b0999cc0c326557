"""Reading and copying a file in chunks gives the same result for every chunk size."""

import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from holo.errors import InputError
from holo.io.sources import open_source


def copy_in_chunks(path, chunk_cells, get_row_edits, make_edits):
    """Return the rows, read in chunks, and the path of a copy with the edits of `get_row_edits(row)`."""
    source, rows, copy = open_source(path), [], path.with_name(f"copy{path.suffix}")
    with source.open_copy(copy) as append_chunk:
        for chunk in source.iterate_chunks(chunk_cells):
            table = chunk.table
            chunk_edits = [
                (row, *edit) for row in range(len(table)) for edit in get_row_edits(len(rows) + row)
            ]
            append_chunk(chunk, make_edits(*chunk_edits))
            rows += pa.table(list(table.columns), list(table.column_names)).to_pylist()
    return rows, copy


def test_rows_copy_and_errors_do_not_depend_on_chunk_size(tmp_path, make_edits):
    rng, path, error_count = random.Random(1), tmp_path / "in.csv", 0
    lines = ["x,y,z", '"p\nq",é,', '"a ""b""",,c', "x", ",,", "", " ", 'x,12" pipe,z,,']

    def get_result_or_error(chunk_cells):
        try:
            rows, copy = copy_in_chunks(
                path, chunk_cells, lambda row: [(row % 3, "new, too")] * (row % 2), make_edits
            )
        except InputError as error:
            return str(error)
        return rows, copy.read_bytes()

    for _ in range(40):
        body = rng.choices([*lines, "1,2,3,4", '"x,y,z'], [9] * len(lines) + [1, 1], k=rng.randrange(16))
        text = rng.choice(["\n", "\r\n", "\r"]).join(["a,b,c", "1,2,3", *body])
        path.write_bytes(text.encode(rng.choice(["utf-8", "utf-16", "cp1252"])))
        expected = get_result_or_error(10**9)
        assert get_result_or_error(1) == get_result_or_error(20) == expected, text
        error_count += isinstance(expected, str)
    assert 0 < error_count < 20


def test_unnamed_column_with_only_a_late_value_is_in_every_chunk(tmp_path, make_edits):
    (tmp_path / "in.csv").write_text(",a,b,c,\n" + ",1,2,3,\n" * 150 + ",1,2,3,late\n")
    rows, _ = copy_in_chunks(tmp_path / "in.csv", 200, lambda row: [], make_edits)
    assert [row["column_4"] for row in rows] == [""] * 150 + ["late"]


def test_unclosed_quote_raises_before_end_of_file(tmp_path, monkeypatch):
    monkeypatch.setattr("holo.io.csv.MAX_CELL_LENGTH", 100)
    (tmp_path / "in.csv").write_text("a,b\n1,2\n" + '"3,4\n' + "5\n" * 500 + '6",7\n')
    with pytest.raises(InputError, match=re.escape("line 3: a quote")):
        list(open_source(tmp_path / "in.csv").iterate_chunks(50))


def test_chunked_parquet_copy_keeps_schema(tmp_path, make_edits):
    grades = pa.DictionaryArray.from_arrays(
        pa.array([1, 0] * 25, pa.int8()), ["low", "high", "top"], ordered=True
    )
    table = pa.table({"n": np.arange(50) / 2, "grade": grades, "tags": [[1, 2]] * 50}, metadata={"by": "me"})
    pq.write_table(table, path := tmp_path / "in.parquet", row_group_size=20, compression="zstd")
    assert len(list(open_source(path).iterate_chunks(21))) > 5

    def get_row_edits(row):
        return [(0, "0.25"), (1, "top")] * (row % 9 == 0)

    rows, copy = copy_in_chunks(path, 10**9, get_row_edits, make_edits)
    expected = pq.read_table(copy)
    assert copy_in_chunks(path, 21, get_row_edits, make_edits)[0] == rows
    assert pq.read_table(copy).to_pandas().equals(expected.to_pandas())
    assert pq.read_table(copy).schema.equals(pq.read_schema(path), check_metadata=True)
    assert expected["n"][45].as_py() == 0.25
