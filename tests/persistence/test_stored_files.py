"""Files that a released holo wrote must keep opening. Never regenerate the files in `stored`.

Each subdirectory holds generated inputs, the `result` directory that commit c87ec9d wrote for them, and what
its model returned for `batch.csv`:

- `parcels`: row labels, cell labels, an answered workbook, rules, a reference, rewrites and a classifier
- `claims`: a source model
- `units`: scale and unit-symbol rewrites
- `link`: a matching model of two tables, with pair labels
"""

import json
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import holo
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cli.main import app
from holo.matching.model_format import MATCHER_FORMAT
from holo.review.server import build_app, open_session

STORED = Path(__file__).parent / "stored"
OUTPUT_NAMES = {"parcels": "cells.csv", "claims": "cells.csv", "units": "cells.csv", "link": "clusters.csv"}


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    return lambda name: monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / name))


def run_holo(arguments):
    result = CliRunner().invoke(app, shlex.split(arguments))
    assert result.exit_code == 0, result.output
    return result.output


def read_text_table(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_stored_model_scores_as_its_release_did(enter_copy, name, is_saved_again):
    enter_copy(name)
    if is_saved_again:
        holo.load("result", device="cpu").save("result/model.holo")
    run_holo("score result batch.csv --device cpu")
    actual, expected = (
        pd.read_csv(prefix + OUTPUT_NAMES[name]).drop(columns="reason", errors="ignore")
        for prefix in ("scored/", "expected_")
    )
    assert len(expected) > 0
    if name == "link":  # probabilities follow the comparisons of this release
        actual, expected = (frame.drop(columns=["probability", "bridges"]) for frame in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-3)


def test_stored_model_keeps_source_accuracy():
    result = holo.load(STORED / "claims/result", device="cpu").inspect(
        read_text_table(STORED / "claims/batch.csv")
    )
    expected = json.loads((STORED / "claims/result/summary.json").read_text())["trust"]
    pd.testing.assert_frame_equal(result.trust, pd.DataFrame(expected), check_names=False, atol=1e-3)


def test_stored_label_and_rules_files_apply(enter_copy):
    enter_copy("parcels")
    labels = "--labels row_labels.csv --labels cell_labels.csv --labels answers.xlsx"
    run_holo(f"clean table.csv --key id --rules result/rules.txt {labels} --set trainer.steps=0")
    expected_rows = json.loads(Path("result/summary.json").read_text())["labelled_rows"]
    assert json.loads(Path("out/summary.json").read_text())["labelled_rows"] == expected_rows
    cleaned, answered_rows = read_text_table("out/cleaned.csv"), pd.read_excel("answers.xlsx")["_row"][:3]
    rows = [*range(30), *answered_rows]
    assert cleaned.loc[rows].equals(read_text_table("truth.csv").loc[rows])
    assert cleaned.loc[35, "carrier"] == "Sea freight"
    assert cleaned.loc[58, "state"] != "TX"


def test_stored_pair_labels_apply(enter_copy):
    enter_copy("link")
    run_holo("link left.csv right.csv --key id --labels pair_labels.csv")
    pairs = pd.read_csv("pair_labels.csv").merge(pd.read_csv("out/matches.csv"), on=["left_row", "right_row"])
    assert pairs["match"].tolist() == ["yes"] * 6


@pytest.mark.parametrize(("name", "command"), [("parcels", "clean"), ("link", "link")])
def test_stored_result_directory_opens_for_review(enter_copy, name, command):
    enter_copy(name)
    with (
        open_session(Path("result")) as session,
        TestClient(build_app(session, "token"), "http://127.0.0.1:8000") as client,
    ):
        assert client.post("/token/api/get_state", json={}).json()["command"] == command


def test_stored_result_directory_is_evaluated_and_queried(enter_copy):
    enter_copy("parcels")
    assert "repair_f1" in run_holo("evaluate result --truth truth.csv")
    assert "280" in run_holo("query result 'SELECT count(*) FROM t'")


def test_stored_link_result_explains_a_pair():
    assert "surname" in run_holo(f"explain {shlex.quote(str(STORED / 'link/result'))} 0 0")


@pytest.mark.parametrize(
    ("model_format", "prefix", "first_version"),
    [(CLEANER_FORMAT, "cleaner", 1), (MATCHER_FORMAT, "matcher", 2)],
)
def test_every_format_version_has_a_stored_file(model_format, prefix, first_version):
    """Version 1 of the matcher is in tests/matching/stored."""
    for version in range(first_version, model_format.version + 1):
        assert model_format.matches_file(STORED / f"{prefix}_version{version}.holo")


def test_cleaner_version_3_keeps_its_error_processes():
    batch = read_text_table(STORED / "units/batch.csv")
    cells = holo.load(STORED / "cleaner_version3.holo", device="cpu").inspect(batch).cells
    expected = read_text_table(STORED / "units/expected_cells.csv")
    columns = ["column", "observed", "suggestion", "action", "kind"]
    assert cells[columns].to_numpy().tolist() == expected[columns].to_numpy().tolist()


def test_cleaner_version_4_keeps_its_conventions_and_mappings():
    rows = pd.DataFrame(
        [
            ["United States", "5 Mar 2024", "6'2\"", "2139", "Acme Corp."],
            ["Canada ", "45400", "181cm", "02110", "Initech"],
        ],
        columns=["country", "sent", "height", "zip", "firm"],
    )
    assert holo.load(STORED / "cleaner_version4.holo", device="cpu").transform(rows).to_numpy().tolist() == [
        ["USA", "2024-03-05", "188 cm", "02139", "Acme Corporation"],
        ["Canada", "2024-04-18", "181 cm", "02110", "Initech Group"],
    ]


def test_matcher_version_2_assigns_new_rows():
    clusters = holo.load(STORED / "matcher_version2.holo").predict(read_text_table(STORED / "link/batch.csv"))
    assert list(clusters) == pd.read_csv(STORED / "link/expected_clusters.csv")["cluster"].tolist()


def test_cleaner_version_1_repairs_cells():
    cleaner = holo.load(STORED / "cleaner_version1.holo", device="cpu")
    rows = pd.DataFrame(
        [
            ["1", "60608", "Cicago", "IL", "IL-60608", "1250", "open"],
            ["2", "02134", "Boston", "", "MA-02134", "1.31", "void"],
            ["3", "33101", "Miami", "FL", "FL-33101", "990", "paid"],
        ],
        columns=["id", "zip", "city", "state", "route", "grams", "status"],
    )
    result = cleaner.inspect(rows)
    assert result.cells[["id", "column", "action"]].to_numpy().tolist() == [
        ["1", "city", "repaired"],
        ["2", "state", "repaired"],
        ["2", "grams", "repaired"],
        ["2", "status", "flagged"],
    ]
    assert result.cells["suggestion"].tolist()[:3] == ["Chicago", "MA", "1310"]
    assert result.rules[:2] == ["zip -> city", "status in ('open', 'paid')"]


def test_cleaner_version_2_keeps_labels_rewrites_and_reference():
    cleaner = holo.load(STORED / "cleaner_version2.holo", device="cpu")
    rows = pd.DataFrame(
        [
            ["1", "60608", "Chicago", "IL", "1000", "2025-02-02", "open"],
            ["2", "53703", "Madisen", "WI", "1234 g", "31.01.2025", "paid"],
        ],
        columns=["id", "zip", "city", "state", "grams", "day", "status"],
    )
    result = cleaner.inspect(rows)
    assert result.cells[["id", "suggestion", "action", "kind"]].to_numpy().tolist() == [
        ["1", "paid", "repaired", "label"],
        ["2", "Madison", "repaired", "reference"],
        ["2", "1234", "repaired", "rewrite"],
        ["2", "2025-01-31", "repaired", "rewrite"],
    ]
    assert {"classifier", "pattern"} < set(result.detections)
