import numpy as np
import pandas as pd
import pytest

from holo.errors import InputError
from holo.io.dataframes import read_frame
from holo.supervision.cell_labels import read_cell_labels
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.table.fingerprints import compute_fingerprints

FRAME = pd.DataFrame({"id": ["a", "b", "c"], "city": ["Bonn", "=Ulm", "Ki\x00el"], "zip": ["1", "2", "3"]})
TABLE = read_frame(FRAME).table


def read_labels(*labels, keys=(), table=TABLE):
    named_tables = [
        (f"file{number}", read_frame(pd.DataFrame(columns)).table) for number, columns in enumerate(labels, 1)
    ]
    return read_cell_labels(named_tables, table, keys, SupervisionHyperparameters())


def read_label_tuples(*labels, **options):
    return sorted(map(tuple, read_labels(*labels, **options).cells.to_numpy().tolist()))


def test_row_labels_use_only_checked_rows_and_keep_blanks():
    labels = {"_row": [0, 1, 2], "_checked": [" Yes", "", "no"], "city": ["", "x", "y"], "_why": "hint"}
    assert read_label_tuples(labels) == [(0, "city", "", True)]
    assert "holds no answer" in read_labels(labels | {"_checked": ""}).notes[0]


def test_cell_labels_parse_positive_and_negative_labels():
    labels = {
        "row": [0, 1, 2],
        "column": "city",
        "value": ["Köln", "'=Ulm", "x"],
        "verdict": ["is", "is_not", ""],
    }
    assert read_label_tuples(labels) == [(0, "city", "Köln", True), (1, "city", "=Ulm", False)]


def test_text_sanitized_for_excel_is_not_a_correction():
    assert read_label_tuples({"_row": [2], "city": ["Ki\ufffdel"]}) == [(2, "city", "Ki\x00el", True)]


def test_labels_match_reordered_rows_by_fingerprint_or_key():
    export = read_frame(FRAME[::-1][:2]).table
    fingerprinted = {
        "_row": [0, 2],
        "zip": ["8", "9"],
        "_fingerprint": compute_fingerprints(TABLE, [], np.array([0, 2])),
    }
    assert read_label_tuples(fingerprinted, table=export) == [(0, "zip", "9", True)]
    assert read_labels(fingerprinted, table=export).notes == [
        "Labels ignored because their row is not in the table: file1, line 2"
    ]
    assert (0, "zip", "9", True) in read_label_tuples(
        {"_row": [2], "id": ["c"], "zip": ["9"]}, keys=["id"], table=export
    )
    assert (1, "zip", "9", True) in read_label_tuples({"id": ["b"], "zip": ["9"]}, keys=["id"])


def test_worker_labels_are_aggregated_by_consensus():
    votes = {"row": [0, 0, 0, 1, 1], "column": "zip", "value": list("77845"), "worker": list("uvwxy")}
    assert read_label_tuples(votes) == [(0, "zip", "7", True)]
    assert "workers disagree: 1 cells, such as row 1, zip" in read_labels(votes).notes[0]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([{"_row": [0, 3], "zip": "1"}], "file1, line 3: there is no row '3'.* 0 to 2"),
        ([{"_row": [-1], "zip": "1"}], "there is no row '-1'"),
        ([{"_row": ["first"], "zip": "1"}], "there is no row 'first'"),
        ([{"_row": [0], "town": "x", "zips": "1"}], "line 1: the table has no column 'town'"),
        ([{"row": [0], "column": "Zap", "value": "1"}], "line 2: the table has no column 'Zap'.*'zip'"),
        ([{"zip": ["1"]}], "does not say which rows it labels"),
        ([{"_row": [0]}], "none of the table's columns"),
        ([{"_row": [0], "_checked": "maybe", "zip": "1"}], "line 2: _checked must be yes or no"),
        ([{"row": [0], "column": "zip", "value": "1", "verdict": "was"}], "must be is or is_not"),
        (
            [{"_row": [0], "zip": "1", "_fingerprint": "r0123456789abcdef"}],
            "No row of file1 is in this table",
        ),
        (
            [{"_row": [1, 0], "zip": "5"}, {"row": [0], "column": "zip", "value": "6"}],
            "row 0, column 'zip': file1, line 3 says '5', and file2, line 2 says '6'",
        ),
        ([{"row": [0, 0], "column": "zip", "value": "5", "verdict": ["is", "is_not"]}], "says not '5'"),
    ],
)
def test_invalid_labels_raise(labels, message):
    with pytest.raises(InputError, match=message):
        read_labels(*labels)
