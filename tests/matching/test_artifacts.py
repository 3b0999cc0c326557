import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook
from typer.testing import CliRunner

from holo.cli.main import app
from holo.evaluation.pair_metrics import compute_cluster_metrics


def run_cli(command, exit_code=0):
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == exit_code, result.output
    return result.output


def run_evaluation(command):
    return {name: float(value) for name, value in map(str.split, run_cli(command).splitlines())}


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


@pytest.fixture(autouse=True)
def table(people, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = people[0][:300].assign(id=[f"p{row * 7}" for row in range(300)], town="=" + people[0]["town"])
    table.to_csv("people.csv", index=False, sep=";")
    table[["id"]].assign(cluster=people[1][:300])[::-1].to_csv("truth.csv", index=False)
    return table


def test_dedupe_command_reads_labelled_workbook_and_evaluates(table):
    assert "300 rows in" in run_cli("dedupe people.csv --key id")
    clusters, merged = pd.read_csv("out/clusters.csv"), pd.read_csv("out/merged.csv", sep=";", dtype=str)
    assert clusters["id"].tolist() == table["id"].tolist()
    assert sorted(map(int, " ".join(merged["_rows"]).split())) == list(range(300))
    assert merged["town"].str.startswith("=").all() and ",'=" in Path("out/conflicts.csv").read_text()
    assert "first_name" in run_cli("explain out 0 1")

    workbook = load_workbook("out/questions.xlsx")
    assert {cell.data_type for row in workbook.active for cell in row if cell.value} == {"s"}
    workbook.active["C2"], workbook.active["C3"] = "yes", "no"
    workbook.save("out/questions.xlsx")
    first_questions = read_summary("out")["questions"]
    assert "Kept your" in run_cli("dedupe people.csv --key id --labels out/questions.xlsx")
    assert read_summary("out")["labelled_pairs"] == sorted(first_questions[:2])
    assert (
        len(read_summary("out")["questions"]) == 50
        and first_questions[0] not in read_summary("out")["questions"]
    )
    metrics = run_evaluation("evaluate out --truth truth.csv")
    assert min(metrics["unlabelled_pair_f1"], metrics["blocking_recall"]) > 0.9


def test_score_command_assigns_tables_sequentially(table):
    table[:200].to_parquet("old.parquet")
    table[200:].to_csv("new.csv", index=False)
    run_cli("dedupe old.parquet --key id")
    assert pd.read_parquet("out/merged.parquet")["_cluster"].is_unique
    run_cli("score out/model.holo new.csv new.csv --adapt")
    assert (
        read_summary("scored/new")["counts"]["new"] > 30
        and read_summary("scored/new-2")["counts"]["new"] == 0
    )
    assert run_evaluation("evaluate scored/new --truth truth.csv")["pair_precision"] == 1
    assert "0 are new" in run_cli("score scored/model.holo people.csv --out again")
    assert "Fit again" in run_cli("score out/model.holo new.csv --set weighing.rounds=1", exit_code=2)
    assert "changes no cells" in run_cli("score out/model.holo new.csv --flag-only", exit_code=2)


def test_link_command_evaluates_truth_by_rows_or_keys(table, people):
    table[:150].to_csv("left.csv", index=False)
    table[150:].rename(columns={"id": "ref", "phone": "tel"}).to_excel("right.xlsx", index=False)
    assert "phone = tel" in run_cli("link left.csv right.xlsx --key id --key ref --shape many-to-many")
    assert list(pd.read_csv("out/matches.csv")) == [
        "left_row",
        "right_row",
        "probability",
        "left_id",
        "right_ref",
    ]
    left, right = np.nonzero(people[1][:150, None] == people[1][150:300])
    pd.DataFrame({"left_row": left, "right_row": right}).to_csv("rows.csv", index=False)
    pd.DataFrame({"a": table["id"].to_numpy()[left], "b": table["id"].to_numpy()[right + 150]}).to_csv(
        "keys.csv", index=False
    )
    assert run_evaluation("evaluate out --truth rows.csv") == run_evaluation("evaluate out --truth keys.csv")
    assert run_evaluation("evaluate out --truth rows.csv")["pair_f1"] > 0.9


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("dedupe people.csv --labels absent.csv", "does not exist"),
        ("link people.csv people.csv --shape some", "one-to-one"),
        ("link people.csv people.csv --align town", "joined by ="),
        ("explain people.csv 0 1", "not a valid holo model"),
    ],
)
def test_invalid_input_reports_error_and_writes_no_output(command, message):
    assert message in run_cli(command, exit_code=2)
    assert not Path("out").exists()


def test_cluster_metrics_equal_brute_force():
    predicted_clusters, true_clusters = np.random.default_rng(0).integers(12, size=(2, 40))
    predicted_clusters[:20] = true_clusters[:20]
    predicted_pairs, true_pairs = (
        {pair for pair in combinations(range(40), 2) if clusters[pair[0]] == clusters[pair[1]]}
        for clusters in (predicted_clusters, true_clusters)
    )
    assert compute_cluster_metrics(predicted_clusters, true_clusters)["pair_precision"] == pytest.approx(
        len(predicted_pairs & true_pairs) / len(predicted_pairs)
    )
    assert compute_cluster_metrics(predicted_clusters, true_clusters)["pair_recall"] == pytest.approx(
        len(predicted_pairs & true_pairs) / len(true_pairs)
    )
    assert compute_cluster_metrics(np.array([0, 0, 1, 1, 2]), np.array([5, 5, 6, 6, 6]))["cluster_f1"] == 0.5
