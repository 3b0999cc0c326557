import numpy as np
import pandas as pd
import pytest

from holo.io.dataframes import read_frame
from holo.table.fingerprints import ROW_NOT_FOUND, compute_fingerprints, locate_rows


def to_table(frame):
    return read_frame(frame).table


@pytest.mark.parametrize("seed", range(5))
def test_rows_are_located_after_shuffle(seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers(0, 3, (40, 3)).astype(str), columns=["a", "b", "c"])
    rows = rng.integers(0, 40, 25)
    fingerprints = compute_fingerprints(to_table(frame), [], rows)
    assert (locate_rows(to_table(frame), [], rows, fingerprints) == rows).all()
    shuffled = frame.sample(frac=1, random_state=seed)[["c", "a", "b"]]
    located_rows = locate_rows(to_table(shuffled), [], rows, fingerprints)
    assert (shuffled[frame.columns].to_numpy()[located_rows] == frame.to_numpy()[rows]).all()
    assert len(set(located_rows)) == len(set(rows))


def test_changed_row_is_located_only_by_unique_key():
    before = to_table(pd.DataFrame({"id": ["1", "2", "2", "3"], "city": ["a", "b", "c", "d"]}))
    after = to_table(pd.DataFrame({"id": ["2", "2", "1"], "city": ["x", "b", "y"]}))
    rows = np.arange(4)
    assert locate_rows(after, ["id"], rows, compute_fingerprints(before, ["id"], rows)).tolist() == [
        2,
        1,
        ROW_NOT_FOUND,
        ROW_NOT_FOUND,
    ]
    assert locate_rows(after, [], rows, compute_fingerprints(before, [], rows)).tolist() == [
        ROW_NOT_FOUND,
        1,
        ROW_NOT_FOUND,
        ROW_NOT_FOUND,
    ]
    assert locate_rows(after, [], np.array([-1, 99]), np.array(["", "nonsense"])).tolist() == [
        ROW_NOT_FOUND,
        ROW_NOT_FOUND,
    ]
    assert not len(locate_rows(after, ["id"], rows[:0], np.array([], object)))


def test_fingerprint_matches_stored_label_files():
    stored = compute_fingerprints(
        to_table(pd.DataFrame({"id": ["1"], "city": ["Zürich"]})), ["id"], np.array([0])
    )
    assert stored.tolist() == ["rc3d9e0be1e8c911d-c4b6fe28aa17e435"]
