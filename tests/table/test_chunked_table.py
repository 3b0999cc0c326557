"""The queries of a table in chunks equal those of the whole table."""

import numpy as np
import pandas as pd
import pytest

from holo.discovery.history_samples import TimeOrder
from holo.io.dataframes import read_frame
from holo.supervision.cell_labels import read_cell_labels
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.table.chunked_table import ChunkedTable, build_text_chunks
from holo.table.code_table import CodeTable
from holo.table.fingerprints import ROW_NOT_FOUND, compute_fingerprints, locate_rows
from holo.table.formats import drop_missing_cells, get_sample_indices
from holo.table.partitions import FilePartitions, InMemoryPartitions


def split_rows(row_count, rng):
    bounds = np.unique([0, *rng.integers(row_count, size=9), row_count])
    return list(map(slice, bounds[:-1], bounds[1:]))


def split_frame(frame, rng):
    """Return `frame` in chunks, which are visited in random order, as on Spark."""
    chunks = list(build_text_chunks(read_frame(frame[rows]).table for rows in split_rows(len(frame), rng)))
    rng.shuffle(chunks)
    return ChunkedTable(InMemoryPartitions(chunks), frame.columns)


def to_frame(table):
    return pd.DataFrame(
        dict(zip(table.column_names, (column.to_pylist() for column in table.columns), strict=True))
    )


@pytest.mark.parametrize("seed", range(3))
def test_queries_equal_those_of_whole_table(seed, tmp_path):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"a": rng.integers(900, size=3000).astype(str), "b": rng.choice(["", "n/a", " x", "y"], 3000)}
    )
    table = split_frame(frame, rng)
    if not seed:
        table.chunks = FilePartitions.from_parts(table.chunks, tmp_path)
    assert len(table) == 3000
    assert [values.to_pylist() for values in table.collect_distinct_values(["a", "b"])] == [
        list(frame[name].unique()) for name in "ab"
    ]

    combinations, counts = table.count_combinations(["b", "a"])
    expected = frame.groupby(["b", "a"], sort=False).size()
    assert list(to_frame(combinations).itertuples(index=False)) == list(expected.index)
    assert counts.tolist() == expected.tolist()

    rows = np.array([2999, -1, 5, 3000, 5, 0])
    assert (
        to_frame(table.take_rows(rows)).to_numpy().tolist()
        == frame.reindex(rows, fill_value="").to_numpy().tolist()
    )
    for sample, column in zip(
        table.sample_format_cells(["a", "b"]), read_frame(frame).table.columns, strict=True
    ):
        cells = drop_missing_cells(column)
        assert sample.to_pylist() == cells.take(get_sample_indices(len(cells))).to_pylist()


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("keys", [[], ["id"]])
def test_labels_find_same_rows_as_in_whole_table(seed, keys):
    """Rows and keys repeat, and rows have been moved, edited and deleted since they were labelled."""
    rng = np.random.default_rng(seed)
    before = pd.DataFrame({"id": rng.integers(40, size=60), "x": rng.integers(2, size=60)}).astype(str)
    after = before.sample(45, random_state=seed, ignore_index=True) if seed % 2 else before[:45].copy()
    after.loc[::4, "x"] = "edited"
    rows, whole_table = rng.permutation(60)[:25], read_frame(after).table
    fingerprints = compute_fingerprints(read_frame(before).table, keys, rows)

    def locate_labels(**columns):
        labels = read_frame(pd.DataFrame({"_row": rows % 45, "x": "new", **columns})).table
        named_tables, params = [("labels", labels)], SupervisionHyperparameters()
        return list(
            read_cell_labels(named_tables, split_frame(after, rng), keys, params).cells["row"].unique()
        )

    expected = pd.unique(locate_rows(whole_table, keys, rows, fingerprints))
    assert locate_labels(_row=rows, _fingerprint=fingerprints) == [
        row for row in expected if row != ROW_NOT_FOUND
    ]
    if keys:
        ids = before["id"].drop_duplicates().to_numpy()[:25]
        matches = [np.flatnonzero(after["id"] == key) for key in ids]
        # A repeated key is replaced by the stated row, which is here its last one.
        stated_rows = [found[-1] if len(found) > 1 else 0 for found in matches]
        assert locate_labels(_row=stated_rows, id=ids) == [found[-1] for found in matches if len(found)]


@pytest.mark.parametrize("seed", range(3))
def test_time_order_equals_stable_sort(seed):
    rng = np.random.default_rng(seed)
    codes, times = rng.integers(30, size=(500, 2)), rng.choice([np.nan, *range(12)], 30)
    parts = InMemoryPartitions([*split_rows(500, rng)[::-1], slice(0, 0)])
    table = CodeTable(lambda function: parts.map_sum(lambda rows: function(rows.start, codes[rows])), 2)
    order = TimeOrder.from_times(table, 1, np.arange(30), times, np.bincount(codes[:, 1], minlength=30))
    expected = np.argsort(times[codes[:, 1]], kind="stable")[: len(order)]
    assert order.find_rows(np.arange(len(order))).tolist() == expected.tolist()

    [sample] = order.sample_entities([(0,)], np.arange(30) % 4, 40)
    assert len(order) // 40 >= 4  # so only entity 0 is sampled
    assert sample.rows.tolist() == expected[codes[expected, 0] % 4 == 0][:80].tolist()
