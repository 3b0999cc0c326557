import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from holo.io.sources import read_source

FRAME = pd.DataFrame({"city": ["Cicago", "Ulm", None], "n": [1, 2, 3]})


def test_copy_changes_only_edited_values(tmp_path, read_cells, make_edits):
    before = '{ "n":1.50, "deep": {"city": 1}, "city" : "Cicago" }\r\n\n{"n":2e0}\n{"n": 3, "city": null}'
    (tmp_path / "in.jsonl").write_bytes(before.encode())
    source = read_source(tmp_path / "in.jsonl")
    assert read_cells(source) == {"n": ["1.5", "2", "3"], "deep": [""] * 3, "city": ["Cicago", "", ""]}
    assert not source.get_storable_mask(make_edits((0, 0, "many"), (0, 1, "x"))).any()
    source.write_copy(tmp_path / "out", make_edits((0, 2, "Chicago"), (1, 2, "7"), (2, 0, "4")))
    after = before.replace("Cicago", "Chicago").replace("2e0", '2e0, "city": "7"').replace("3", "4.0")
    assert (tmp_path / "out").read_bytes() == after.encode()


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table", "values"])
def test_each_pandas_orient_is_read_and_edited_in_place(tmp_path, read_cells, make_edits, orient, indent):
    def format_json(frame):
        return frame.to_json(orient=orient, indent=indent, **{"index": False} if orient == "table" else {})

    (tmp_path / "in.json").write_text(format_json(FRAME))
    source = read_source(tmp_path / "in.json")
    assert list(read_cells(source).values()) == [["Cicago", "Ulm", ""], ["1", "2", "3"]]
    assert source.table.column_names == (("column_1", "column_2") if orient == "values" else ("city", "n"))
    edited = FRAME.assign(city=["Chicago", "Ulm", "Bonn"])
    for dropped_rows in ([], [1], [0, 2]):
        edits = make_edits((0, 0, "Chicago"), (2, 0, "Bonn"))
        source.write_copy(tmp_path / "out", replace(edits, dropped_rows=np.array(dropped_rows, int)))
        assert (tmp_path / "out").read_text() == format_json(edited.drop(dropped_rows))


@pytest.mark.parametrize(
    "document",
    [
        FRAME.fillna("").to_dict("list"),
        {"count": 3, "results": FRAME.fillna("").to_dict("records")},
        FRAME.fillna("").set_axis(list("abc")).to_dict("index"),
        FRAME.fillna("").set_axis(list("abc")).to_dict(),
    ],
)
def test_other_json_layouts_are_read(tmp_path, read_cells, document):
    (tmp_path / "in.json").write_text(json.dumps(document))
    assert read_cells(read_source(tmp_path / "in.json")) == {
        "city": ["Cicago", "Ulm", ""],
        "n": ["1", "2", "3"],
    }


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_single_record_with_nested_values_is_one_row(tmp_path, read_cells, name):
    (tmp_path / name).write_text('{"id": 7, "tags": ["a"], "more": {"x": 1}}\n')
    assert read_cells(read_source(tmp_path / name)) == {"id": ["7"], "tags": [""], "more": [""]}
