from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal

from holo.errors import InputError
from holo.io.dataframes import read_frame


@pytest.mark.parametrize(
    ("values", "dtype", "texts", "unstorable_text"),
    [
        ([1, 2], "int8", ["1", "2"], ""),
        ([1.5, np.nan], "float32", ["1.5", ""], "x"),
        ([2**60 + 1, None], "Int64", [str(2**60 + 1), ""], "1.5"),
        ([True, False], "bool", ["true", "false"], ""),
        ([True, None], "boolean", ["true", ""], "maybe"),
        (["a", None], "string", ["a", ""], None),
        (["a", None], str, ["a", ""], None),
        (["a", None], object, ["a", ""], None),
        ([7, "x"], object, ["7", "x"], None),
        ([date(2021, 3, 4), pd.NaT], object, ["2021-03-04", ""], "soon"),
        (["a", None], "category", ["a", ""], None),
        ([3, 4], pd.CategoricalDtype([4, 3], ordered=True), ["3", "4"], "5"),
        (["2021-03-04", None], "datetime64[ns]", ["2021-03-04", ""], "2021-13-01"),
        (["2021-03-04", None], "datetime64[us, Europe/Berlin]", ["2021-03-03T23:00:00Z", ""], "2021-03-04"),
        (["1min", None], "timedelta64[ns]", ["60", ""], "x"),
        ([1.5, None], "double[pyarrow]", ["1.5", ""], "x"),
        (["a", None], pd.ArrowDtype(pa.string()), ["a", ""], None),
    ],
)
def test_pandas_columns_keep_their_dtype(read_cells, make_edits, values, dtype, texts, unstorable_text):
    frame = pd.Series(values, ["same", "same"], dtype).to_frame(0)
    original = frame.copy(deep=True)
    source = read_frame(frame)
    assert read_cells(source) == {"0": texts}
    assert source.get_storable_mask(make_edits((1, 0, texts[0]))).all()
    assert unstorable_text is None or not source.get_storable_mask(make_edits((1, 0, unstorable_text))).any()
    pd.testing.assert_frame_equal(source.apply_edits(make_edits((1, 0, texts[0]))), original.iloc[[0, 0]])
    pd.testing.assert_frame_equal(frame, original)
    if source.get_storable_mask(make_edits((0, 0, ""))).all():
        assert source.apply_edits(make_edits((0, 0, ""))).iloc[0].isna().all()


def test_pandas_multiindex_labels_and_unsupported_dtypes(read_cells, make_edits):
    columns = [
        pd.Categorical(["Cicago"]),
        [[1]],
        [1j],
        pd.period_range("2021", periods=1),
        pd.arrays.SparseArray([1]),
    ]
    frame = pd.DataFrame(dict(enumerate(columns)), pd.MultiIndex.from_tuples([(1, 2)]))
    frame.columns = pd.MultiIndex.from_tuples([("a", "x"), ("a", "x"), ("b", ""), ("c", 1), ("d", 1)])
    source = read_frame(frame)
    assert read_cells(source) == {
        "a.x": ["Cicago"],
        "a.x_2": [""],
        "b": ["1j"],
        "c.1": ["2021-01-01"],
        "d.1": ["1"],
    }
    assert not source.get_storable_mask(make_edits(*((0, column, "2") for column in range(1, 5)))).any()
    result = source.apply_edits(make_edits((0, 0, "Chicago")))
    assert (result.iloc[0, 0], result.dtypes.iloc[0].name) == ("Chicago", "category")
    pd.testing.assert_frame_equal(result.iloc[:, 1:], frame.iloc[:, 1:])


def test_polars_edits_keep_schema(read_cells, make_edits):
    schema = {
        "t": pl.String,
        "c": pl.Categorical,
        "e": pl.Enum(["lo", "hi"]),
        "n": pl.UInt8,
        "l": pl.List(int),
    }
    source = read_frame(pl.DataFrame([("a", "a", "lo", None, [1])], schema, orient="row"))
    assert read_cells(source) == {"t": ["a"], "c": ["a"], "e": ["lo"], "n": [""], "l": [""]}
    assert not source.get_storable_mask(make_edits((0, 2, "mid"), (0, 3, "-1"))).any()
    edits = make_edits((0, 0, "b"), (0, 1, "b"), (0, 2, "hi"), (0, 3, "4"))
    assert source.get_storable_mask(edits).all()
    assert_frame_equal(
        source.apply_edits(edits), pl.DataFrame([("b", "b", "hi", 4, [1])], schema, orient="row")
    )


def test_chunked_arrow_edits_keep_schema(make_edits):
    fields = [pa.field("t", pa.string_view()), pa.field("n", pa.int8(), nullable=False)]
    schema = pa.schema([*fields, pa.field("c", pa.dictionary(pa.int8(), pa.string()))])
    table = pa.concat_tables(pa.table([[text], [1], [text]], schema=schema) for text in "ab")
    source = read_frame(table)
    assert not source.get_storable_mask(make_edits((0, 1, ""))).any()
    result = source.apply_edits(make_edits((1, 0, "z"), (0, 2, "")))
    assert result.schema == schema
    assert result.to_pydict() == {"t": ["a", "z"], "n": [1, 1], "c": [None, "b"]}


@pytest.mark.parametrize("dtype", [str, object, float, int])
def test_numpy_edits_keep_dtype_and_input(make_edits, dtype):
    array = np.array([[1, 2], [3, 4]]).astype(dtype)
    result = read_frame(array).apply_edits(make_edits((1, 0, "1")))
    assert (result.dtype, result[1, 0]) == (array.dtype, array[0, 0])
    assert array[1, 0] != array[0, 0]


@pytest.mark.parametrize(
    "frame",
    [[[1]], np.zeros(3), pd.Series([1]), pd.DataFrame(), pl.LazyFrame({"a": [1]}), np.zeros((1, 4001))],
)
def test_unsupported_frame_raises_input_error(frame):
    with pytest.raises(InputError):
        read_frame(frame)
