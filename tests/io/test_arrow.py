from dataclasses import replace
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from holo.io.dataframes import read_frame
from holo.io.sources import read_source


def test_parquet_copy_keeps_schema(tmp_path, read_cells, make_edits):
    columns = {
        "city": pa.array(["Cicago", None]).dictionary_encode(),
        "size": pa.array([1.5, float("nan")], pa.float32()),
        "when": pa.array([0, 1], pa.timestamp("ns", "Europe/Berlin")),
        "tags": pa.array([[1], None]),
    }
    table = pa.table(columns, metadata={"owner": "sales"})
    pq.write_table(table, tmp_path / "in.parquet")
    source = read_source(tmp_path / "in.parquet")
    assert (read_cells(source)["size"], read_cells(source)["tags"]) == (["1.5", ""], ["", ""])
    assert not source.get_storable_mask(make_edits((0, 1, "big"), (0, 3, "x"), (1, 3, ""))).any()
    source.write_copy(
        tmp_path / "out", make_edits((0, 0, "Chicago"), (1, 1, "2.0"), (0, 2, "2020-01-01T00:00:00Z"))
    )
    written = pq.read_table(tmp_path / "out")
    assert written.schema.equals(pq.read_schema(tmp_path / "in.parquet"), check_metadata=True)
    assert written.select(["city", "size", "tags"]).to_pydict() == {
        "city": ["Chicago", None],
        "size": [1.5, 2],
        "tags": [[1], None],
    }
    assert written["when"].cast(pa.int64()).to_pylist() == [1577836800 * 10**9, 1]


@pytest.mark.parametrize(
    ("text", "unit"), [("9999-12-31T23:59:59", "us"), ("2021-03-04T05:06:07.123456789", "ns")]
)
@pytest.mark.parametrize("with_schema", [False, True])
def test_int96_timestamps_round_trip(tmp_path, read_cells, make_edits, text, unit, with_schema):
    table = pa.table({"until": pa.array([text]).cast(pa.timestamp(unit)), "city": ["Cicago"]})
    path, copy = tmp_path / "in.parquet", tmp_path / "out.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, store_schema=with_schema)
    read_source(path).write_copy(copy, make_edits((0, 1, "Chicago")))
    assert read_cells(read_source(copy)) == {"until": [text], "city": ["Chicago"]}
    assert pq.read_metadata(copy).schema.column(0).physical_type == "INT96"


def test_rows_are_dropped_from_columns_of_any_type(make_edits):
    columns = {
        "view": pa.array(["a", "b", "c"], pa.string_view()),
        "coded": pa.array(["a", "b", "c"]).dictionary_encode(),
        "nested": [[{"n": 1}], None, []],
        "id": pa.array([UUID(int=1)] * 3),
    }
    table = pa.table(columns, metadata={"owner": "sales"})
    result = read_frame(table).apply_edits(replace(make_edits((0, 0, "z")), dropped_rows=np.array([1])))
    assert result.schema.equals(table.schema, check_metadata=True)
    assert result.to_pylist() == [table.to_pylist()[0] | {"view": "z"}, table.to_pylist()[2]]
