from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import load_workbook

from holo.review.server import open_session

CLUSTER_ROWS = [10, 130, 160, 161, 162, 163]


def list_members(page, row):
    return sorted(member["row"] for member in page("get_cluster", row=row)["members"])


def read_members(row):
    clusters = pd.read_csv("out/clusters.csv")["cluster"]
    return np.flatnonzero(clusters == clusters[row]).tolist()


@pytest.mark.parametrize("directory", ["out", "linked"])
def test_pair_labels_and_threshold_are_replayed(
    matched_directory, enter_copy, start_review, run_holo, directory
):
    enter_copy(matched_directory)
    page = start_review(directory)
    question_rows, match = page("get_pair", queue="questions")["rows"], page("get_pair", queue="matches")
    step = page("label_pair", rows=question_rows, match="yes")["step"]
    assert page("get_pair", queue="questions")["rows"] != question_rows
    page("undo_step", step=step)
    assert page("get_pair", queue="questions")["rows"] == question_rows
    assert page("get_pair", queue="questions", previous=question_rows)["rows"] != question_rows

    assert match["matched"]
    page("label_pair", rows=match["rows"], match="no")
    page = start_review(directory)
    assert (page("get_pair", queue="answered")["answer"], page("get_state")["unlearned"]) == ("no", True)
    page("set_threshold", threshold=0.6)
    run_holo(page("get_state")["replay"])
    pairs = pd.read_csv(Path(directory, "pairs.csv")).query("matched")
    assert len(pairs) > 0
    assert match["rows"] not in pairs[["left_row", "right_row"]].values.tolist()
    state = page("get_state")
    assert (state["unlearned"], state["trained_threshold"], state["matches"]) == (False, 0.6, len(pairs))
    assert (
        page.client.get(f"/token/files/{state['files'][0]}").content
        == Path(directory, state["files"][0]).read_bytes()
    )


def test_pair_label_is_independent_of_row_order(matched_directory, enter_copy, start_review):
    enter_copy(matched_directory)
    page = start_review()
    page("label_pair", rows=[3, 9], match="yes")
    page("label_pair", rows=[9, 3], match="no")
    assert pd.read_csv("out/labels.csv")["match"].tolist() == ["no"]
    page("label_pair", 409, rows=[3, 3], match="no")
    page("label_pair", rows=[3, 9], match=None)
    assert page("get_state")["answered"] == 0


def test_cluster_decisions_apply_immediately_and_are_replayed(
    matched_directory, enter_copy, start_review, run_holo
):
    enter_copy(matched_directory)
    page = start_review()
    assert list_members(page, 161) == CLUSTER_ROWS
    page("split_cluster", row=10, size=6, selected_rows=[130])
    page("split_cluster", row=10, size=5, selected_rows=[10, 160])
    page("merge_clusters", rows=[161, 50], sizes=[3, 1])
    expected = {130: [130], 10: [10, 160], 50: [50, 161, 162, 163]}
    assert {row: list_members(page, row) for row in expected} == expected
    assert [item["row"] for item in page("list_clusters", show="confirmed", order="size")["items"]] == [
        50,
        10,
        130,
    ]
    run_holo(page("get_state")["replay"])
    assert {row: read_members(row) for row in expected} == expected
    assert page("get_state")["change_count"] == 0


def test_any_sequence_of_cluster_decisions_yields_its_partition(matched_directory, enter_copy):
    enter_copy(matched_directory)
    rows = st.sampled_from([*CLUSTER_ROWS, 11, 131, 50])

    @settings(max_examples=15, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(rows, st.sets(rows, min_size=1), st.booleans()), min_size=3, max_size=6))
    def check_decisions(decisions):
        expected, steps = session.state.clusters.copy(), []
        try:
            for row, other_rows, is_split in decisions:
                members, other_row = np.flatnonzero(expected == expected[row]), min(other_rows)
                if is_split:
                    selected_rows = sorted(other_rows.intersection(members) - {row})
                    steps.append(session.split_cluster(row, selected_rows, len(members))["step"])
                    expected[selected_rows] = expected.max() + 1
                elif other_row not in members:
                    is_other = expected == expected[other_row]
                    steps.append(
                        session.merge_clusters((row, other_row), (len(members), is_other.sum()))["step"]
                    )
                    expected[is_other] = expected[row]
                assert (pd.factorize(session.state.clusters)[0] == pd.factorize(expected)[0]).all()
                assert not len(session.state.find_contradiction())
        finally:
            for step in reversed(steps):
                session.undo_step(step)

    with open_session(Path("out")) as session:
        check_decisions()


def test_contradictory_and_stale_answers_are_refused(matched_directory, enter_copy, start_review):
    enter_copy(matched_directory)
    page = start_review()
    displayed = page("get_state")
    page("label_pair", rows=[10, 130], match="yes")
    page("label_pair", rows=[130, 160], match="yes")
    conflicts = page("label_pair", 409, rows=[10, 160], match="no")["conflicts"]
    assert sorted(conflict["rows"] for conflict in conflicts) == [[10, 130], [130, 160]]
    assert page("get_pair", queue="matches", current=[10, 160])["inferred_answer"] == "yes"
    page("label_pair", rows=[160, 161], match="no")
    assert page("get_cluster", row=10)["status"] == "disputed"
    assert {"rows": [160, 161], "match": "no"} in page("label_pair", 409, rows=[10, 161], match="yes")[
        "conflicts"
    ]
    assert "another tab" in page("label_pair", 409, displayed, rows=[10, 130], match="no")["error"]
    assert (
        "another tab" in page("split_cluster", 409, displayed, row=10, size=6, selected_rows=[163])["error"]
    )
    page("label_pair", 200, displayed, rows=[1, 2], match="no")
    assert page("get_state")["decided"] == 4


def test_workbook_answers_are_shown_overridden_and_replayed(
    matched_directory, enter_copy, start_review, run_holo
):
    enter_copy(matched_directory)
    page = start_review()
    workbook = load_workbook("out/questions.xlsx")
    for line, answer in enumerate([(10, 130, "yes"), (130, 160, "yes"), (10, 160, "no")], 2):
        for cell, value in zip(workbook.active[line], [*answer, *[None] * 99], strict=False):
            cell.value = value
    workbook.save("out/questions.xlsx")
    state, pair = page("get_state"), page("get_pair", queue="answered")
    assert (state["answered"], pair["answer"], pair["is_external"]) == (3, "yes", True)
    assert "go to row 10" in state["notes"][0]
    page("split_cluster", row=10, size=6, selected_rows=[160])
    assert page("get_state")["notes"] == []
    run_holo(page("get_state")["replay"])
    assert (read_members(160), page("get_state")["unlearned"]) == ([160], False)


@pytest.mark.parametrize("directory", ["out", "linked"])
def test_changes_of_later_run_are_listed(matched_directory, enter_copy, start_review, run_holo, directory):
    enter_copy(matched_directory)
    page = start_review(directory)
    Path("first.csv").write_text(f"left_row,right_row,match\n20,{140 if directory == 'out' else 20},no\n")
    command = page("get_state")["replay"]
    run_holo(f"{command} --labels first.csv")
    assert page("list_changes")["changes"] == []  # the label itself is the user's decision
    run_holo(command)
    [change] = page("list_changes")["changes"]
    assert (change["row"], change.get("old_count", 2), change.get("matched", True)) == (20, 2, True)


def test_choosing_candidate_replaces_match_of_row(matched_directory, enter_copy, start_review, run_holo):
    enter_copy(matched_directory)
    page = start_review("linked")
    best, rival, *_ = page("get_candidates", side=1, row=7)["candidates"]
    assert (best["row"], best["matched"], rival["matched"]) == (7, True, False)
    page("choose_candidate", side=1, row=7, candidate=99)
    candidates = page("get_candidates", side=1, row=7)["candidates"]
    assert [candidate["row"] for candidate in candidates if candidate["matched"]] == [99]
    assert page("get_candidates", side=0, row=7)["candidates"][0]["other_matches"] == [99]
    assert page("list_linked_rows", show="matched")["count"] == 40
    run_holo(page("get_state")["replay"])
    assert pd.read_csv("linked/matches.csv").query("right_row == 7")["left_row"].tolist() == [99]
