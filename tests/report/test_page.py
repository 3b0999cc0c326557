import re
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest

import holo
from holo.cleaning.report import CleaningReportData, render_cleaning_report
from holo.io.dataframes import read_frame
from holo.report.patterns import CELL_RESULT_COLUMNS

REWRITE_COLUMNS = ["column", "rewrite", "probability", "examples", "observed", "label", "share"]


def extract_text(html):
    return " ".join(
        unescape(re.sub(r"<[^>]+>", "", html[html.index("<main>") : html.index("</main>")])).split()
    )


def make_report_data(frame, cells, **changes):
    cells = pd.DataFrame(cells, columns=CELL_RESULT_COLUMNS).astype(
        {"row": int, "p_error": float, "p_suggestion": float}
    )
    repaired = int((cells["action"] == "repaired").sum())
    counts = {"rows": len(frame), "columns": frame.shape[1], "corrected": repaired, "filled": 0}
    counts["flagged"] = len(cells) - repaired
    table, empty_frame = read_frame(frame).table, pd.DataFrame()
    return replace(
        CleaningReportData(
            "t.csv", table, [], [], cells, counts, "", empty_frame, empty_frame, 0.8, "posterior", []
        ),
        **changes,
    )


@pytest.fixture
def cities():
    frame = pd.DataFrame(
        {"zip": "60608", "city": ["Cicago"] * 14 + ["???"] + ["Chicago"] * 85, "secret": "hidden"}
    )
    cells = [
        (row, "city", "Cicago", "Chicago", 1, 0.9, "repaired", "85 rows say so", "typo") for row in range(14)
    ]
    return frame, [*cells, (14, "city", "???", "", 0.7, 0, "flagged", "it is odd", "junk")]


def test_cleaning_report_lists_errors_repairs_and_rules(cities):
    rules = "learned zip -> city  # 97% agreement\nrequired zip\noff city -> zip\n"
    html = render_cleaning_report(
        make_report_data(*cities, rules_text=rules, ignored_columns=["secret"])
    ).html
    for expected in (
        "15 cells look wrong, 5.0% of those in 100 rows and 3 columns.",
        "holo repaired 14, and left 1 for you to check.",
        "city Cicago→Chicago Misspelled 14 cells 90% confidence 85 rows say so",
        "city ??? Unrelated text 1 cell 70% wrong it is odd",
        "holo expects about 1 of its 14 repairs to be wrong",
        "zip -> city learned 97% agreement required zip given city -> zip off",
    ):
        assert expected in extract_text(html)
    assert "C<mark>h</mark>icago" in html
    assert html.count("<rect") == 2
    assert "hidden<" not in html
    assert not re.search(r"https?:|<link(?![^>]*data:)|\bsrc=", html)


def test_report_lists_source_accuracy_and_groups_rewrite_as_one_pattern():
    frame = pd.DataFrame({"size": ["12 oz", "16 oz", "8 oz"]})
    cells = [(n, "size", t, t[:-3], 1, 1, "repaired", "drop oz", "rewrite") for n, t in frame["size"].items()]
    rewrites = pd.DataFrame([("size", "drop ' oz'", 0.99, 2, "12 oz", "12", 1.0)], columns=REWRITE_COLUMNS)
    trust = pd.DataFrame({"size": [0.25]}, pd.Index(["shop"], name="source"))
    text = extract_text(
        render_cleaning_report(make_report_data(frame, cells, rewrites=rewrites, trust=trust)).html
    )
    assert "12 oz→12 and 2 other values Learned rewrite 3 cells" in text
    assert "size drop ' oz' 12 oz→12 2 99%" in text
    assert "shop25%" in text


def test_report_counts_columns_that_ranking_omits():
    frame = pd.DataFrame({f"c{index}": ["x", "y"] for index in range(11)})
    cells = [(0, name, "x", "y", 1, 0.9, "repaired", "", "typo") for name in frame]
    text = extract_text(render_cleaning_report(make_report_data(frame, cells)).html)
    assert "And 3 cells in 3 more" in text
    assert "50%of input rows had a suspect cell" in text


def test_report_shows_threshold_unrounded(cities):
    assert "at least 98.5%," in render_cleaning_report(make_report_data(*cities, min_confidence=0.985)).html


@pytest.mark.parametrize("rows", [0, 3])
def test_report_states_that_no_errors_were_found(rows):
    text = extract_text(
        render_cleaning_report(make_report_data(pd.DataFrame({"a": ["x"] * rows}, dtype=str), [])).html
    )
    assert f"No cell looks wrong in {rows} rows and 1 column. Nothing was changed." in text


def test_report_states_dropped_rows_and_flag_only_mode(cities):
    result = make_report_data(*cities)
    subset_result = replace(result, counts={**result.counts, "dropped": 15}, method="subset")
    assert "holo dropped 15 rows of 100" in extract_text(render_cleaning_report(subset_result).html)
    assert "as you asked" in extract_text(render_cleaning_report(replace(result, min_confidence=None)).html)


def test_report_with_long_values_stays_under_5_mb():
    texts = pd.Series(np.arange(1500)).astype(str) + "\U000e0001&" * 300
    frame = pd.DataFrame({f"{index}" + "&" * 99: texts for index in range(13)})
    actions = ["repaired", "flagged"]
    cells = [
        (row, frame.columns[0], text, f"x{text}", 1, 0.9, actions[row // 3 % 2], text, "typo")
        for row, text in enumerate(texts[::3].repeat(3))
    ]
    report = render_cleaning_report(make_report_data(frame, cells))
    assert 10**6 < len(report.to_bytes()) < 5 * 10**6
    assert "Not shown:" in report.html


def test_discovery_report_is_saved_and_rendered_in_notebook(tmp_path):
    frame = pd.DataFrame({"<zip>": np.arange(400) % 20, "city": [f"c{n % 5}" for n in range(400)]})
    discovery = holo.discover(frame, progress=False)
    discovery.report().save(tmp_path / "rules.html")
    html = (tmp_path / "rules.html").read_text()
    assert '"<zip>" -> city dependency 400 0' in extract_text(html)
    assert "<zip>" not in html
    assert (
        unescape(re.fullmatch(r'<iframe [^>]*srcdoc="([^"]*)"></iframe>', discovery._repr_html_())[1]) == html
    )


@pytest.mark.parametrize("rows", [1, 30])
def test_clean_dedupe_and_link_results_have_reports(rows):
    frame = pd.DataFrame({"name": [f"{n * 7919:x} {n * 104729:o}" for n in range(rows)]})
    cleaned = holo.clean(frame, settings={"trainer.steps": 0}, progress=False)
    assert extract_text(cleaned.report().html).startswith("Cleaned table")
    assert "No duplicate was found" in extract_text(holo.dedupe(frame, progress=False).report().html)
    assert "on the left" in extract_text(holo.link(frame, frame, progress=False).report().html)
