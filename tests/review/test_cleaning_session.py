import shutil
from pathlib import Path

import pandas as pd
import pytest
from openpyxl import load_workbook

from holo.io.results import read_result_csv


def read_csv(name):
    return pd.read_csv(name, dtype=str, keep_default_na=False)


def read_labels():
    return read_result_csv(Path("out/labels.csv")).iloc[:, :4].values.tolist()


def list_patterns(page, **selection):
    return page("list_patterns", selection=selection)["patterns"]


def test_export_without_labels_equals_cleaned_table(page):
    assert Path(page("export_table")["path"]).read_bytes() == Path("out/cleaned.csv").read_bytes()
    assert not page("get_state")["unlearned"]


@pytest.mark.parametrize(
    ("verdict", "status", "expected_labels", "expected_field"),
    [
        ("accept", "accepted", [("suggestion", "is")], "suggestion"),
        ("reject", "kept", [("observed", "is")], "observed"),
        ("edit", "edited", [("typed", "is")], "typed"),
        ("neither", "wrong", [("observed", "is_not"), ("suggestion", "is_not")], "observed"),
    ],
)
def test_decision_is_persisted_immediately_and_affects_one_cell(
    page, verdict, status, expected_labels, expected_field
):
    cell = list_patterns(page, show="repaired")[0] | {"typed": '=A1, "b"\nc'}
    step = page.decide_cells(verdict, 1, cell["typed"], cell=cell["cell"])["step"]
    assert read_labels() == [
        [str(cell["row"]), cell["column"], cell[name], label_verdict]
        for name, label_verdict in expected_labels
    ]
    assert [pattern["status"] for pattern in list_patterns(page, show="decided")] == [status]
    expected = read_csv("out/cleaned.csv")
    expected.loc[cell["row"], cell["column"]] = cell[expected_field]
    assert page.export_frame().equals(expected)
    page("undo_step", step=step)
    assert read_labels() == []
    assert page.export_frame().equals(read_csv("out/cleaned.csv"))


def test_pattern_decision_skips_already_decided_cells(page):
    group = list_patterns(page)[0]
    assert group["cells"] > 1
    page.decide_cells("reject", 1, cell=group["cell"])
    page.decide_cells("accept", group["cells"] - 1, like=group["cell"])
    [decided] = list_patterns(page, show="decided")
    assert {name: count for name, count in decided["statuses"].items() if count} == {
        "kept": 1,
        "accepted": group["cells"] - 1,
    }
    page.decide_cells("reopen", group["cells"], show="decided", like=group["cell"])
    assert read_labels() == []


def test_pagination_lists_every_suspect_cell_once(page):
    first = page("list_patterns", selection={})
    pages = [
        page("list_patterns", selection={}, offset=offset)
        for offset in range(0, first["count"], first["size"])
    ]
    listed = [pattern for response in pages for pattern in response["patterns"]]
    assert len(pages) > 1
    assert len({pattern["pattern"] for pattern in listed}) == len(listed)
    assert sum(pattern["cells"] for pattern in listed) == len(read_csv("out/cells.csv"))
    assert page("list_patterns", selection={}, offset=10**6)["patterns"] == pages[-1]["patterns"]
    confidences = [
        pattern["lowest"] for pattern in page("list_patterns", selection={}, order="confidence")["patterns"]
    ]
    assert confidences == sorted(confidences)
    assert {pattern["column"] for pattern in list_patterns(page, column="city")} == {"city"}
    assert list_patterns(page, search="no such text (") == []


def test_stale_decision_and_stale_undo_are_rejected(page):
    group = list_patterns(page)[0]
    step = page.decide_cells("reject", group["cells"], like=group["cell"])["step"]
    assert "meanwhile" in page.decide_cells("accept", group["cells"], status=409, like=group["cell"])["error"]
    page.decide_cells("accept", 1, show="all", cell=group["cell"])
    before = read_labels()
    assert "later decision" in page("undo_step", 409, step=step)["error"]
    assert read_labels() == before


def test_labelled_row_is_removed_from_questions(page):
    question = page("get_question")
    [question_row] = question["rows"]
    values = dict(zip(question["names"], question_row["texts"], strict=True))
    assert "key or ignored" in page("correct_row", 409, row=question_row["row"], values=values)["error"]
    del values["order_id"]
    page("correct_row", row=question_row["row"], values=values)
    assert {column: value for _, column, value, _ in read_labels()} == values
    assert page("get_question")["count"] == question["count"] - 1


def test_correction_proposes_update_rule_that_changes_previewed_cells(page):
    table = read_csv("out/cleaned.csv")
    row = int(table.index[table["sku"] == table["sku"].mode()[0]][0])
    page("correct_row", row=row, values={"unit_price": "999.99"})
    best = page("list_update_rules", row=row, column="unit_price")["updates"][0]
    names = [name for name, _ in best["conditions"]]
    matching_rows = table.index[(table[names] == table.loc[row, names]).all(axis=1)]
    assert set(names) & {"sku", "product"}
    assert [preview["row"] for preview in best["rows"]] == matching_rows.drop(row)[:8].tolist()
    arguments = {"row": row, "column": "unit_price", "value": "999.99", "conditions": names}
    page("apply_update", 409, count=best["count"] + 1, **arguments)
    page("apply_update", count=best["count"], **arguments)
    table.loc[matching_rows, "unit_price"] = "999.99"
    assert page.export_frame().equals(table)


def test_row_search_matches_current_and_observed_values(page):
    typo = list_patterns(page, show="repaired", kind="typo")[0]
    page("correct_row", row=3, values={"note": "Ünique (x)"})
    assert [entry["row"] for entry in page("list_rows", search="ünique (")["rows"]] == [3]
    assert page("list_rows", search=typo["observed"])["count"] >= 1


def test_threshold_is_replayed_and_persists_across_restart(page, start_review, run_holo):
    before, after = (page("preview_threshold", threshold=threshold)["acted"] for threshold in (0.8, 0.99))
    assert 0 < after < before == page("get_state")["changed"]
    page("set_threshold", threshold=0.99)
    page = start_review()
    exported = page.export_frame()
    assert (exported != read_csv("dirty.csv")).sum().sum() == after
    run_holo(page("get_state")["replay"])
    assert read_csv("out/cleaned.csv").equals(exported)
    page("set_threshold", threshold=None)
    page = start_review()
    assert page("get_state")["last_threshold"] == 0.99
    assert page.export_frame().equals(read_csv("dirty.csv"))


def test_all_decision_types_replay_on_reordered_table(page, start_review, run_holo):
    cells = list_patterns(page, show="repaired", kind="typo")[:5]
    for cell, verdict, value in zip(
        cells, ("accept", "reject", "edit", "edit", "neither"), ("", "", "=1+1", "", ""), strict=True
    ):
        page.decide_cells(verdict, 1, value, cell=cell["cell"])
    command, expected = page("get_state")["replay"], page.export_frame()
    read_csv("dirty.csv")[::-1].to_csv("dirty.csv", index=False)
    run_holo(command)
    assert "another table" in page("get_state", 409)["error"]
    page, replayed = start_review(), read_csv("out/cleaned.csv")
    assert page.export_frame().equals(replayed)
    assert (page("get_state")["decided"], page("get_state")["unlearned"]) == (5, False)
    for cell in cells[:4]:
        assert replayed[cell["column"]][399 - cell["row"]] == expected[cell["column"]][cell["row"]]
    assert replayed[cells[4]["column"]][399 - cells[4]["row"]] != cells[4]["suggestion"]

    # Removing a label also removes the repair that it caused.
    page.decide_cells("reopen", 5, show="decided")
    assert page.export_frame()[cells[2]["column"]][399 - cells[2]["row"]] == cells[2]["observed"]


def test_toggled_and_added_rules_are_replayed(page, run_holo):
    def get_rule_states():
        return {rule["text"]: (rule["standing"], rule["on"]) for rule in page("list_rules")["rules"]}

    initial_states = get_rule_states()
    learned = next(text for text, (standing, _) in initial_states.items() if standing == "learned")
    page("undo_step", step=page("switch_rule", text=learned, on=False)["step"])
    assert (get_rule_states(), page("get_state")["unlearned"]) == (initial_states, False)
    for text in (learned, "sku -> category", "required status"):
        page("switch_rule", text=text, on=False)
    assert "Did you mean 'city'" in page("add_rule", 409, text="required citty")["error"]
    assert "Switch it off" in page("delete_rule", 409, text="required status")["error"]
    page("add_rule", text="required city")
    assert page("get_state")["unlearned"]
    run_holo(page("get_state")["replay"])
    written = Path("out/rules.txt").read_text().splitlines()
    assert {f"off {learned}", "off sku -> category", "required city"} <= set(written)
    assert not {"required status", "sku -> category"} & set(written)
    assert (get_rule_states()["sku -> category"], get_rule_states()[learned]) == (
        ("given", False),
        ("learned", False),
    )
    page("switch_rule", text=learned, on=True)
    assert get_rule_states()[learned] == ("learned", True)
    page("delete_rule", text="required city")
    assert "required city" not in get_rule_states()
    page("switch_rule", text="sku -> category", on=True)
    assert "\nsku -> category\n" in Path("out/review_rules.txt").read_text()
    assert "off sku -> category" not in Path("out/review_rules.txt").read_text()
    assert Path("given.txt").read_text() == "sku -> category\nrequired status\n"


def test_rejected_repairs_return_after_retraining(page, start_review, finish_training):
    first, second = list_patterns(page, show="repaired")[:2]
    steps = [
        page.decide_cells("reject", group["cells"], show="repaired", like=group["cell"])["step"]
        for group in (first, second)
    ]
    page("start_training")
    finish_training()
    old_state = page("get_state")
    page("undo_step", step=steps[0])
    assert page.export_frame().loc[first["row"], first["column"]] == first["suggestion"]
    page = start_review()
    page.decide_cells("reopen", second["cells"], show="decided")
    exported = page.export_frame()
    assert [exported.loc[group["row"], group["column"]] for group in (first, second)] == [
        first["suggestion"],
        second["suggestion"],
    ]
    assert (old_state["unlearned"], page("get_state")["unlearned"]) == (False, True)


def test_tab_keeps_its_result_and_changes_are_listed(page, run_holo):
    displayed, old_patterns, old_table = page("get_state"), list_patterns(page), page.export_frame()
    run_holo(f"{displayed['replay']} --ignore city")
    assert (
        page("list_patterns", 200, displayed, selection={})["patterns"][0]["reason"]
        == old_patterns[0]["reason"]
    )
    assert page("get_state", 200, displayed)["latest_result"] != displayed["result"]
    assert page("get_state", 409, displayed | {"result": "unknown"})["is_result_expired"]
    changes = [
        change
        for offset in range(0, page("get_state")["change_count"], 25)
        for change in page("list_changes", offset=offset)["changes"]
    ]
    changed_cell_count = sum(
        change["cell_count"] for change in changes if change["old_value"] != change["new_value"]
    )
    assert changed_cell_count == (page.export_frame() != old_table).sum().sum() > 0


def test_edit_of_cell_that_changed_elsewhere_is_refused(page):
    displayed = page("get_state")
    page("correct_row", row=0, values={"city": "first"})
    assert "another tab" in page("correct_row", 409, displayed, row=0, values={"city": "second"})["error"]
    page("correct_row", 200, displayed, row=0, values={"state": "other"})
    displayed, path = page("get_state"), Path("out/labels.csv")
    path.write_text(path.read_text().replace("first", "by hand"))
    page("correct_row", 409, displayed, row=0, values={"city": "second"})
    assert [label[2] for label in read_labels()] == ["by hand", "other"]


def test_download_of_earlier_export_is_current(page):
    page("export_table")
    page("correct_row", row=0, values={"city": "Latest"})
    assert b"Latest" in page.client.get("/token/files/reviewed.csv").content


def test_workbook_answers_are_shown_and_replayed(page):
    before, workbook = page("get_state"), load_workbook("out/questions.xlsx")
    cells = {
        heading.value: cell for heading, cell in zip(workbook.active[1], workbook.active[2], strict=True)
    }
    cells["_checked"].value, cells["city"].value = "yes", "From the workbook"
    workbook.save("out/questions.xlsx")
    state = page("get_state")
    assert (state["questions"], state["external_count"]) == (before["questions"] - 1, 14)
    assert "--labels out/questions.xlsx" in state["replay"]
    assert [pattern["status"] for pattern in list_patterns(page, show="decided", search="the workbook")] == [
        "labelled"
    ]
    Path("out/questions.xlsx").write_text("not a workbook")
    assert page("get_state")["notes"][-1].startswith("Labels not shown")


def test_score_result_is_reviewed_without_retraining(cleaned_directory, enter_copy, start_review, run_holo):
    enter_copy(cleaned_directory)
    shutil.copy("dirty.csv", "monday.csv")
    run_holo("score out dirty.csv monday.csv --out scored")
    assert "Name one, such as scored/dirty" in run_holo("review scored", 2).output
    page = start_review("scored/monday")
    cell = list_patterns(page, show="repaired")[0]
    page.decide_cells("reject", 1, cell=cell["cell"])
    expected = read_csv("scored/monday/cleaned.csv")
    expected.loc[cell["row"], cell["column"]] = cell["observed"]
    assert page.export_frame().equals(expected)
    assert "fits no model" in page("start_training", 409)["error"]
