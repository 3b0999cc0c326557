import numpy as np
import pandas as pd

from holo.io.dataframes import read_frame
from holo.repair.update_rules import CellCorrection, propose_update_rules


def make_addresses():
    rng = np.random.default_rng(0)
    zips = rng.integers(0, 20, 600)
    cities = np.array(["Chicago", "Boston", "Denver", "Austin", "Miami"], object)[zips % 5]
    return pd.DataFrame({"zip": 60600 + zips, "city": cities, "size": rng.integers(0, 3, 600)}).astype(str)


def propose_rules(frame, row, column, value, labelled_rows=()):
    observed, corrected = read_frame(frame).table.get_column(column), frame.copy()
    corrected.loc[row, column] = value
    is_labelled = frame.index.isin([row, *labelled_rows])
    return propose_update_rules(
        CellCorrection(read_frame(corrected).table, observed, row, column, is_labelled)
    )


def test_misspelling_is_replaced_in_all_rows():
    frame = make_addresses()
    error_rows = frame.index[frame["city"] == "Chicago"][:15]
    frame.loc[error_rows, "city"] = "Cicago"
    best = propose_rules(frame, error_rows[0], "city", "Chicago")[0]
    assert (best.conditions, best.affected_rows.tolist()) == ({"city": "Cicago"}, error_rows[1:].tolist())


def test_valid_value_is_replaced_only_where_determinant_matches():
    frame = make_addresses()
    error_rows = frame.index[frame["zip"] == "60605"][:6]
    frame.loc[error_rows, "city"] = "Boston"
    best, *others = propose_rules(frame, error_rows[0], "city", "Chicago")
    assert (best.conditions, best.affected_rows.tolist()) == ({"zip": "60605"}, error_rows[1:].tolist())
    assert best.support_count == (frame["zip"] == "60605").sum() - 6
    assert [rule.conditions for rule in others] == [{"city": "Boston"}]


def test_rule_can_have_two_column_determinant():
    frame = make_addresses()
    frame["rate"] = ((frame["zip"].astype(int) * 7 + frame["size"].astype(int) * 3) % 11).astype(str)
    assert set(propose_rules(frame, 0, "rate", "12")[0].conditions) == {"zip", "size"}


def test_rules_do_not_change_labelled_cells_or_fill_all_blanks():
    frame = make_addresses()
    error_rows = frame.index[frame["zip"] == "60605"][:6]
    frame.loc[[*error_rows, *range(500, 600)], "city"] = ""
    assert all("zip" in rule.conditions for rule in propose_rules(frame, error_rows[0], "city", "Chicago"))
    assert all(
        error_rows[1] not in rule.affected_rows
        for rule in propose_rules(frame, error_rows[0], "city", "Chicago", error_rows[1:2])
    )


def test_single_row_table_yields_no_rules():
    assert propose_rules(make_addresses()[:1], 0, "city", "Paris") == []
