from pathlib import Path

import pandas as pd
import pytest

from holo.report.page import Report

expect = pytest.importorskip("playwright.sync_api").expect
INJECTED_ELEMENTS = (
    "main script, main img, main svg[onload], main u, main i[onclick], dialog img, dialog u, h1 b"
)


def read_csv(name):
    return pd.read_csv(name, dtype=str, keep_default_na=False)


def expect_decision_count(tab, count):
    expect(tab.locator("#tally")).to_contain_text(f"{count} decision")


def wait_until_idle(tab):
    expect(tab.locator("body")).to_have_attribute("aria-busy", "false")


def open_view(tab, url):
    tab.goto(url)
    expect(tab.locator("nav [aria-current]")).to_have_count(1)
    wait_until_idle(tab)


def press_keys(tab, *keys):
    """Press `keys`, and wait for the page to process each one or to open a dialog."""
    for key in keys:
        tab.keyboard.press(key)
        expect(tab.locator("body[aria-busy=false], dialog[open]:not([aria-busy=true])")).not_to_have_count(0)


def submit_text(tab, text):
    tab.keyboard.type(text)
    press_keys(tab, "Enter")


def start_training(tab):
    tab.get_by_role("button", name="Retrain").click()
    expect(tab.locator("#step")).to_contain_text("Retraining")


def get_pair_rows(tab):
    return [int(heading.split()[-1]) for heading in tab.locator(".pair thead th").all_inner_texts()[1:]]


def get_member_rows(tab):
    return sorted(map(int, tab.locator("#view .records tbody td:nth-child(2)").all_inner_texts()))


def test_review_survives_crash_and_replays_from_command_line(
    cleaned_directory, enter_copy, spawn_review, serve_review, tab, run_holo
):
    enter_copy(cleaned_directory)
    with spawn_review() as url:
        tab.goto(url)
        size = int(tab.locator(".current .size").inner_text().split()[1])
        assert size > 1
        tab.keyboard.press("r")
        expect_decision_count(tab, size)
        tab.keyboard.press("u")
        expect_decision_count(tab, 0)
        tab.keyboard.press("a")
        expect_decision_count(tab, size)

        tab.get_by_role("link", name="Table").click()
        tab.locator(".grid tbody tr").nth(2).locator("td").nth(9).click()
        expect(tab.get_by_label("The right value")).to_be_focused()
        submit_text(tab, "Renamed product")
        expect(tab.locator(".offer").first).to_contain_text("Set product = Renamed product where")
        updated_count = int(tab.locator(".offer b").nth(2).inner_text().split()[0])
        tab.keyboard.press("y")
        expect_decision_count(tab, size + 1 + updated_count)

        start_training(tab)
        expect(tab.locator("#toast")).to_have_text("Retrained", timeout=180_000)
    expect(tab.locator("#trouble")).to_contain_text("has stopped")

    tab.goto(f"{serve_review()}#export")
    expect_decision_count(tab, size + 1 + updated_count)
    expect(tab.locator("main")).to_contain_text("This command gives the same table.")
    with tab.expect_download() as download:
        tab.get_by_role("button", name="Export the table").click()
    exported, command = download.value.path().read_bytes(), tab.locator("#replay").inner_text()
    run_holo(command.replace("--out out", "--out again"))
    assert Path("again/cleaned.csv").read_bytes() == exported
    assert (read_csv("again/cleaned.csv")["product"] == "Renamed product").sum() >= 1 + updated_count


def test_retraining_that_ends_during_edit_changes_nothing(
    cleaned_directory, enter_copy, serve_review, finish_training, tab
):
    enter_copy(cleaned_directory)
    open_view(tab, f"{serve_review()}#questions")
    press_keys(tab, "s")
    heading = tab.locator("h2").inner_text()
    start_training(tab)
    press_keys(tab, "e")
    tab.keyboard.type("a run ")  # each letter is also a keyboard shortcut
    finish_training()
    expect(tab.locator("#load")).to_contain_text("new result")
    submit_text(tab, "of 166.0 oz")
    expect_decision_count(tab, 14)
    assert read_csv("out/labels.csv").query("value == 'a run of 166.0 oz'")["row"].tolist() == [
        heading.split()[2]
    ]
    press_keys(tab, "Escape")
    expect(tab.locator("h2")).not_to_have_text(heading)
    press_keys(tab, "ArrowLeft")
    expect(tab.locator("h2")).to_have_text(heading)

    tab.get_by_role("link", name="Repairs").click()
    column, size = (tab.locator(f".current .{name}").inner_text() for name in ("name", "size"))
    start_training(tab)
    press_keys(tab, "e")
    tab.keyboard.type("typed ")
    finish_training()
    expect(tab.locator("#load")).to_contain_text("new result")
    submit_text(tab, "meanwhile")
    expect_decision_count(tab, 14 + int(size.split()[1]))
    assert set(read_csv("out/labels.csv").query("value == 'typed meanwhile'")["column"]) == {column}
    press_keys(tab, "Escape")
    press_keys(tab, "l")
    expect(tab.locator("#load")).to_be_hidden()
    tab.get_by_role("link", name="Run").click()
    expect(tab.locator("main")).not_to_contain_text("Retrain to see")


def test_conflicting_edit_is_refused_and_keeps_its_text(cleaned_directory, enter_copy, serve_review, tab):
    enter_copy(cleaned_directory)
    url, second_tab = f"{serve_review()}#table", tab.context.new_page()
    for page, text in ((second_tab, "second"), (tab, "first")):
        open_view(page, url)
        press_keys(page, "g")
        submit_text(page, "399")
        press_keys(page, "ArrowRight", "e")
        page.keyboard.type(text)
    press_keys(tab, "Enter")
    expect_decision_count(second_tab, 1)
    press_keys(second_tab, "Enter")
    expect(second_tab.locator("dialog")).to_contain_text("another tab")
    expect(second_tab.get_by_label("The right value")).to_have_value("second")
    assert read_csv("out/labels.csv")[["row", "value"]].values.tolist() == [["399", "first"]]


def test_rules_search_and_threshold_respond_to_keys(cleaned_directory, enter_copy, serve_review, tab):
    enter_copy(cleaned_directory)
    open_view(tab, f"{serve_review()}#rules")
    tab.get_by_label("A new rule").click()
    submit_text(tab, "required citty")
    expect(tab.locator("#toast")).to_contain_text("Did you mean")
    press_keys(tab, "Backspace", "Backspace")
    submit_text(tab, "y")
    expect(tab.get_by_label("A new rule")).to_have_value("")
    tab.get_by_label("required status").click()
    tab.get_by_role("button", name="Delete").click()
    expect(tab.locator("#toast")).to_have_text("Deleted: required city")
    assert "# switched off: required status" in Path("out/review_rules.txt").read_text()

    press_keys(tab, "[", "/")
    submit_text(tab, read_csv("dirty.csv")["order_id"][77])
    expect(tab.locator(".grid tbody td:first-child")).to_have_text(["77"])

    tab.get_by_role("link", name="Confidence").click()
    tab.get_by_label("Threshold").focus()
    for key in ("End", "ArrowLeft", "ArrowLeft", "ArrowLeft"):
        tab.keyboard.press(key)
    for expected in ("off", "98.5%"):
        wait_until_idle(tab)
        tab.get_by_label("Change only the cells").click()
        expect(tab.locator(".threshold-value")).to_have_text(expected)


def test_accept_all_asks_first_and_failed_undo_is_repeatable(
    cleaned_directory, enter_copy, serve_review, tab
):
    enter_copy(cleaned_directory)
    open_view(tab, serve_review())
    tab.get_by_role("button", name="Accept all").dblclick()
    expect(tab.locator("dialog")).to_contain_text("below the threshold of 80%")
    press_keys(tab, "Enter")
    expect_decision_count(tab, (pd.read_csv("out/cells.csv")["p_suggestion"] >= 0.8).sum())
    expect(tab.locator("dialog")).to_have_count(0)
    tab.route("**/undo_step*", lambda route: route.abort(), times=1)
    press_keys(tab, "u")
    expect(tab.locator("#toast")).to_have_class("error")
    press_keys(tab, "u")
    expect_decision_count(tab, 0)


def test_column_view_splits_renames_merges_and_accepts(variants_directory, enter_copy, serve_review, tab):
    enter_copy(variants_directory)
    open_view(tab, f"{serve_review()}#columns")
    press_keys(tab, "Enter")
    expect(tab.locator(".profile")).to_contain_text("200 cells · 7 distinct")
    press_keys(tab, "Enter", "j", "j", "j", "r", "k", "k", "k", "k", "e")
    submit_text(tab, "Kanada")
    press_keys(tab, "v")
    for query in ("fran", "brazil"):
        press_keys(tab, "/", "Control+a")
        submit_text(tab, query)
        press_keys(tab, "x")
    press_keys(tab, "m")
    submit_text(tab, "Other")
    press_keys(tab, "ArrowRight", "a")
    mappings = read_csv("out/review_mappings.csv").set_index("column")
    assert dict(mappings.loc["country"].values.tolist()) == {
        "Canada": "Kanada",
        "canada": "Kanada",
        "CANADA": "CANADA",
        "France": "Other",
        "Brazil": "Other",
    }
    assert len(mappings.loc["joined"]) == 10


def test_review_and_report_escape_markup(markup_dataset, enter_copy, serve_review, tab):
    directory, texts, names = markup_dataset
    enter_copy(directory)

    def expect_plain_texts(*expected):
        for text in expected:
            expect(tab.locator("body")).to_contain_text(text)
        assert (tab.locator(INJECTED_ELEMENTS).count(), tab.evaluate("window.ran")) == (0, None)

    open_view(tab, serve_review())
    expect_plain_texts("<b>.csv", names[1], *texts)
    press_keys(tab, "Enter")
    expect_plain_texts(names[0])
    press_keys(tab, "e")
    submit_text(tab, texts[1] + texts[3])
    expect_plain_texts("Does it hold for more cells?", texts[1] + texts[3])
    press_keys(tab, "Escape")
    for view, expected in {
        "Table": texts,
        "Columns": [*names, *texts],
        "Questions": names,
        "Rules": names[1:],
        "Confidence": names[1:],
    }.items():
        tab.get_by_role("link", name=view).click()
        expect(tab.locator("nav [aria-current]")).to_contain_text(view)
        expect_plain_texts(*expected)
    assert read_csv("out/labels.csv")["value"].tolist() == [texts[1] + texts[3]]
    tab.goto(Path("out/report.html").resolve().as_uri())
    expect_plain_texts("<b>.csv", *names, *texts)


def test_pair_stays_during_retraining_and_back_shows_answered_pair(
    matched_directory, enter_copy, serve_review, finish_training, tab
):
    enter_copy(matched_directory)
    open_view(tab, f"{serve_review('linked')}#matches")
    first_rows = get_pair_rows(tab)
    press_keys(tab, "ArrowLeft", "y")
    second_rows = get_pair_rows(tab)
    press_keys(tab, "ArrowLeft")
    assert get_pair_rows(tab) == first_rows
    expect(tab.locator("main")).to_contain_text("you said the same")
    press_keys(tab, "s")
    start_training(tab)
    finish_training()
    expect(tab.locator("#load")).to_contain_text("new result")
    for key in "nsnu":  # without waiting
        tab.keyboard.press(key)
    expect(tab.locator("#toast")).to_contain_text("Undone")
    answers = pd.read_csv("linked/labels.csv").iloc[:, :3].values.tolist()
    assert sorted(answers) == sorted([[*first_rows, "yes"], [*second_rows, "no"]])


def test_cluster_view_removes_splits_and_merges(matched_directory, enter_copy, serve_review, tab):
    enter_copy(matched_directory)
    open_view(tab, f"{serve_review()}#clusters")
    press_keys(tab, "/")
    submit_text(tab, "onerror")
    press_keys(tab, "Enter")
    assert (get_member_rows(tab), tab.locator(INJECTED_ELEMENTS).count()) == ([1, 121], 0)
    press_keys(tab, "g")
    submit_text(tab, "161")
    press_keys(tab, "r")
    assert get_member_rows(tab) == [10, 130, 160, 162, 163]
    press_keys(tab, "g")
    submit_text(tab, "160")
    press_keys(tab, "x", "s")
    assert get_member_rows(tab) == [10, 130, 162, 163]
    press_keys(tab, "m")
    submit_text(tab, "161")
    expect(tab.locator("dialog tbody tr")).to_have_count(5)
    press_keys(tab, "y")
    expect(tab.locator("main h2")).to_have_text("Cluster of 5 rows")
    press_keys(tab, "u", "u", "u")
    assert get_member_rows(tab) == [10, 130, 160, 161, 162, 163]


def test_different_pair_within_cluster_asks_for_stray_row(matched_directory, enter_copy, serve_review, tab):
    enter_copy(matched_directory)
    Path("out/labels.csv").write_text("left_row,right_row,match,left_print,right_print\n10,130,yes,,\n")
    open_view(tab, f"{serve_review()}#answered")
    press_keys(tab, "n")
    expect(tab.locator("dialog")).to_contain_text("cluster of 6")
    press_keys(tab, "2")
    expect(tab.locator("#toast")).to_have_text("Moved row 130 out of a cluster of 6")
    expect(tab.locator("dialog")).to_have_count(0)
    press_keys(tab, "y", "c")
    assert get_member_rows(tab) == [10, 130, 160, 161, 162, 163]


def test_contradictory_answer_leads_to_earlier_answer(matched_directory, enter_copy, serve_review, tab):
    enter_copy(matched_directory)
    labels = "left_row,right_row,match,left_print,right_print\n10,130,yes,,\n10,160,yes,,\n130,160,yes,,\n"
    Path("out/labels.csv").write_text(labels)
    open_view(tab, f"{serve_review()}#answered")
    press_keys(tab, "n")
    expect(tab.locator("dialog")).to_contain_text("contradicts earlier answers")
    press_keys(tab, "2")
    expect(tab.locator(".pair thead")).to_contain_text("row 160")
    assert Path("out/labels.csv").read_text() == labels


def test_candidates_view_replaces_match(matched_directory, enter_copy, serve_review, tab):
    enter_copy(matched_directory)
    open_view(tab, f"{serve_review('linked')}#candidates")
    press_keys(tab, "g")
    submit_text(tab, "7")
    press_keys(tab, "j")
    rival = int(tab.locator(".current td").first.inner_text().split()[1])
    press_keys(tab, "c")
    answers = pd.read_csv("linked/labels.csv").iloc[:, :3].values.tolist()
    assert sorted(answers) == sorted([[7, 7, "no"], [7, rival, "yes"]])


@pytest.mark.parametrize("directory", ["out", "linked"])
def test_matching_report_escapes_rows_and_shows_weights(matched_directory, tab, directory):
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.goto((matched_directory / directory / "report.html").as_uri())
    tab.locator("#weakest input").press_sequentially("onerror")
    card = tab.locator("#weakest .match:visible")
    expect(card.first).to_contain_text("<img src=x onerror=")
    expect(card.first.locator("tr:has-text('ordered_on') .weight")).to_contain_text("+")
    assert tab.locator(INJECTED_ELEMENTS).count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_printed_report_has_every_pattern(cleaned_directory, browser, tab):
    if browser.browser_type.name == "firefox":
        pytest.skip("Playwright cannot emulate print media in a stock Firefox")
    tab.goto((cleaned_directory / "out/report.html").as_uri())
    tab.emulate_media(media="print")
    assert tab.locator(".pattern:visible").count() == tab.locator(".pattern").count() > 30


def test_report_filters_and_links_work_in_notebook_iframe(cleaned_directory, tab):
    tab.set_content(Report((cleaned_directory / "out/report.html").read_text())._repr_html_())
    frame = tab.frame_locator("iframe")
    patterns = frame.locator("#repairs .pattern:visible")
    expect(patterns).to_have_count(15)
    frame.locator("#repairs select").select_option(label="city")
    assert set(patterns.locator(".column").all_inner_texts()) == {"city"}
    frame.get_by_role("link", name="Rules").click()
    expect(frame.locator("#rules h2")).to_be_in_viewport()
