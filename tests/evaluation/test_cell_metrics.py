import pandas as pd
import pytest

from holo.errors import InputError
from holo.evaluation.cell_metrics import compute_cell_metrics, count_cell_outcomes
from holo.io.dataframes import read_frame

HEADER = ["row", "column", "observed", "suggestion", "p_suggestion", "action"]
NO_CELLS = pd.DataFrame(columns=HEADER)


def make_table(**columns):
    return read_frame(pd.DataFrame({name: list(cells) for name, cells in columns.items()})).table


def test_metrics_count_correct_missed_and_harmful_repairs():
    cells = [
        (0, "v", "x", "a", 0.9, "repaired"),
        (1, "v", "b", "y", 0.9, "repaired"),
        (2, "v", "x", "c", 0.6, "flagged"),
    ]
    counts = count_cell_outcomes(
        make_table(v="ayxxe"), pd.DataFrame(cells, columns=HEADER), make_table(v="abcde"), []
    )
    assert compute_cell_metrics(counts.sum()) == pytest.approx(
        {
            "wrong_before": 3,
            "wrong_after": 3,
            "right_cells_changed": 1,
            "detect_precision": 2 / 3,
            "detect_recall": 2 / 3,
            "detect_f1": 2 / 3,
            "repair_precision": 1 / 2,
            "repair_recall": 1 / 3,
            "repair_f1": 2 / 5,
            "calibration_gap": 0.4,
        }
    )


def test_rows_are_aligned_by_key_or_by_position():
    cleaned, truth = make_table(id="12", v="ab"), make_table(id="321", v="cba")
    assert count_cell_outcomes(cleaned, NO_CELLS, truth, ["id"])["wrong"].sum() == 0
    with pytest.raises(InputError, match="3 rows and the result 2"):
        count_cell_outcomes(cleaned, NO_CELLS, truth, [])
    with pytest.raises(InputError, match="none of the result's columns"):
        count_cell_outcomes(cleaned, NO_CELLS, make_table(other="ab"), [])


def test_trailing_zeros_matter_only_in_exact_comparison():
    cleaned, truth = make_table(v=["13.2", "5", "1", "7"]), make_table(v=["13.20", "5.00", "100", "07"])
    assert [
        count_cell_outcomes(cleaned, NO_CELLS, truth, [], exact)["wrong"].sum() for exact in (True, False)
    ] == [4, 2]
