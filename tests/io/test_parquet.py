import json

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from holo.errors import InputError
from holo.io.dataframes import read_frame
from holo.io.sources import open_source, read_source
from holo.io.writers import to_contiguous_array
from holo.table.source_table import check_readable_columns


def test_binary_strings_and_pandas_extensions_are_read_as_text(tmp_path, read_cells, make_edits):
    frame = pd.DataFrame(
        {
            "city": [b"Cicago", "München".encode(), None],
            "month": pd.PeriodIndex(["2021-03", None, "2021-05"], freq="M"),
            "bin": pd.interval_range(0, 3),
        }
    )
    frame.to_parquet(tmp_path / "in.parquet")
    for source in (read_frame(frame), read_source(tmp_path / "in.parquet")):
        assert read_cells(source) == {
            "city": ["Cicago", "München", ""],
            "month": ["2021-03", "", "2021-05"],
            "bin": ["(0, 1]", "(1, 2]", "(2, 3]"],
        }
        check_readable_columns(source.table, frame.columns)
        edits = make_edits((0, 0, "Chicago"), (1, 1, "2021-04"), (0, 1, ""))
        assert source.get_storable_mask(edits).tolist() == [True, False, False]
    source.write_copy(tmp_path / "out", make_edits((0, 0, "Chicago")))
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), frame.replace(b"Cicago", b"Chicago"))


@pytest.mark.parametrize("values", [[b"text", b"\xff\x00"], [[1], None], [{"a": 1}, None]])
def test_rule_on_unreadable_column_raises(make_edits, values):
    for frame in (pa.table({"blob": values}), pd.DataFrame({"blob": values})):
        source = read_frame(frame)
        assert not source.get_storable_mask(make_edits((isinstance(values[0], bytes), 0, "x"))).any()
        with pytest.raises(InputError, match="'blob', which holo cannot read"):
            check_readable_columns(source.table, ["blob"])


def test_copy_keeps_logical_types_that_arrow_lacks(tmp_path, make_edits):
    query = """SELECT 'Cicago' AS city, INTERVAL '1 month 3 days' AS span, [INTERVAL 1 DAY] AS spans,
        {'a': 1.5}::VARIANT AS extra, TIMETZ '01:02:03+00' AS clock, 12.5::DECIMAL(5, 2) AS price"""
    duckdb.sql(query).to_parquet(str(tmp_path / "in.parquet"))
    read_source(tmp_path / "in.parquet").write_copy(tmp_path / "out.parquet", make_edits((0, 0, "Chicago")))
    before, after = (duckdb.read_parquet(str(tmp_path / name)) for name in ("in.parquet", "out.parquet"))
    assert after.types == before.types
    assert after.fetchall() == [("Chicago", *before.fetchall()[0][1:])]
    assert pq.read_table(tmp_path / "out.parquet")["city"].to_pylist() == ["Chicago"]


@pytest.mark.parametrize("chunk_cells", [10**6, 250])
def test_categories_may_overflow_int8_across_row_groups(tmp_path, read_cells, make_edits, chunk_cells):
    schema = pa.schema({"code": pa.dictionary(pa.int8(), pa.string())})
    codes = [f"c{number}" for number in range(381)]
    with pq.ParquetWriter(tmp_path / "in.parquet", schema) as writer:
        for start in (0, 127, 254):
            writer.write_table(pa.table({"code": codes[start : start + 127]}).cast(schema))
    source = open_source(tmp_path / "in.parquet")
    with source.open_copy(tmp_path / "out.parquet") as append_chunk:
        for chunk in source.iterate_chunks(chunk_cells):
            first_row, texts = (
                codes.index(chunk.table.columns[0][0].as_py()),
                chunk.table.columns[0].to_pylist(),
            )
            edits = make_edits((0, 0, texts[-1]))
            assert chunk.get_storable_mask(edits).all()
            append_chunk(chunk, edits)
            codes[first_row] = texts[-1]
    assert read_cells(read_source(tmp_path / "out.parquet"))["code"] == codes
    assert pq.read_schema(tmp_path / "out.parquet") == schema
    assert len(to_contiguous_array(source.get_typed_column(0))) == len(codes)


def test_partitioned_directory_is_one_table(tmp_path, read_cells, make_edits):
    table = pa.table({"zip": ["02134", "02134", "a/b", None], "n": [1, 2, 3, 4]})
    pq.write_to_dataset(table, tmp_path / "in", ["zip"], basename_template="part-{i}")
    pq.write_table(pa.table({"n": [5], "note": ["new"]}), tmp_path / "in" / "zip=a%2Fb" / "z.parquet")
    (tmp_path / "in" / "_SUCCESS").write_text("x")
    expected = {"n": list("12435"), "zip": ["02134", "02134", "", "a/b", "a/b"], "note": [*[""] * 4, "new"]}
    source = read_source(tmp_path / "in")
    assert read_cells(source) == expected
    assert [text for chunk in source.iterate_chunks(6) for text in read_cells(chunk)["n"]] == expected["n"]
    source.write_copy(tmp_path / "out.parquet", make_edits((2, 1, "02135")))
    expected["zip"][2] = "02135"
    assert read_cells(read_source(tmp_path / "out.parquet")) == expected


@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_removed_files_of_delta_table_are_skipped(delta_directory, read_cells, has_checkpoint):
    if has_checkpoint:
        first_commit = delta_directory / "_delta_log" / f"{0:020}.json"
        actions = [json.loads(line) for line in first_commit.read_text().splitlines()]
        pq.write_table(pa.Table.from_pylist(actions), first_commit.with_suffix(".checkpoint.parquet"))
        first_commit.unlink()
    assert read_cells(read_source(delta_directory)) == {"city": ["kept", "new"], "day": ["1", "1"]}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ({"add": {"path": "day=1/kept.parquet", "deletionVector": {"cardinality": 1}}}, "deletion vectors"),
        ({"metaData": {"configuration": {"delta.columnMapping.mode": "name"}}}, "column mapping"),
        ({"add": {"path": "s3://bucket/x.parquet"}}, "not in its directory"),
    ],
)
def test_unsupported_delta_feature_raises(delta_directory, action, message):
    (delta_directory / "_delta_log" / f"{2:020}.json").write_text(json.dumps(action))
    with pytest.raises(InputError, match=message):
        read_source(delta_directory)


@pytest.fixture
def delta_directory(tmp_path):
    (tmp_path / "day=1").mkdir()
    for name in ("kept", "old", "new"):
        pq.write_table(pa.table({"city": [name]}), tmp_path / "day=1" / f"{name}.parquet")
    (tmp_path / "_delta_log").mkdir()
    commits = [("add", "kept"), ("add", "old")], [("remove", "old"), ("add", "new")]
    for version, actions in enumerate(commits):
        lines = [json.dumps({action: {"path": f"day%3D1/{name}.parquet"}}) for action, name in actions]
        (tmp_path / "_delta_log" / f"{version:020}.json").write_text("\n".join(lines))
    return tmp_path
