import json
import os
import re
from pathlib import Path
from uuid import uuid4

import pandas as pd
import pytest
import sqlalchemy as sa
import typer

from holo.cli.main import app
from holo.io.base import compute_file_sha256


def read_csv(path):
    return pd.read_csv(path, dtype=str, keep_default_na=False)


def read_summary(directory):
    return json.loads(Path(directory, "summary.json").read_text())


def parse_metrics(result):
    return {name: float(value) for name, value in re.findall(r"(?m)^(\w+) +([\d.]+)$", result.stdout)}


def test_clean_writes_results_and_summary():
    names = {"cleaned.csv", "cells.csv", "posterior.parquet", "rules.txt", "model.holo", "summary.json"}
    names |= {"questions.xlsx", "detections.parquet", "report.html", "mappings.csv"}
    assert {path.name for path in Path("out").glob("[!.]*")} == names
    header = "row order_id column observed suggestion p_error p_suggestion action reason kind"
    assert list(read_csv("out/cells.csv")) == header.split()
    summary, changed_counts = (
        read_summary("out"),
        (read_csv("out/cleaned.csv") != read_csv("dirty.csv")).sum(),
    )
    assert summary["input"]["sha256"] == compute_file_sha256(Path("dirty.csv"))
    assert summary["counts"]["corrected"] + summary["counts"]["filled"] == changed_counts.sum() > 30
    assert summary["columns"]["city"]["repaired"] == changed_counts["city"]
    assert summary["settings"]["trainer.steps"] == 5
    assert {"read", "train", "score", "write"} <= set(summary["seconds"])


def test_demo_cleans_and_evaluates(run_holo):
    result = run_holo("demo --out shown")
    assert parse_metrics(result)["repair_f1"] > 0.7
    assert "other rows with" in result.stdout


def test_column_options_rules_and_settings_are_applied(run_holo):
    dirty = read_csv("dirty.csv").rename(columns={"zip": "a=b"})
    dirty.loc[3, "status"] = "=1+1"
    dirty.to_csv("odd.csv", index=False)
    Path("mine.txt").write_text("status in ('open', 'shipped', 'delivered', 'cancelled')\n")
    run_holo(
        "clean odd.csv --rules mine.txt --ignore category --read-only status --read-only city "
        "--type a=b=text --min-confidence 0.9 --seed 3 --device cpu"
    )
    summary, cells, unchanged_columns = (
        read_summary("out"),
        read_csv("out/cells.csv"),
        ["category", "status", "city"],
    )
    assert read_csv("out/cleaned.csv")[unchanged_columns].equals(dirty[unchanged_columns])
    assert "category" not in summary["columns"] and summary["columns"]["city"]["flagged"]
    assert (summary["columns"]["a=b"]["type"], summary["settings"]["seed"]) == ("text", 3)
    assert cells[cells["action"] == "repaired"]["p_suggestion"].astype(float).min() >= 0.9
    assert "'=1+1" in cells["observed"].tolist()
    assert not cells.stack().str.startswith("=").any()
    assert "status in (" in Path("out/rules.txt").read_text()


def test_score_reproduces_clean_and_flag_only_changes_nothing(run_holo):
    run_holo("score out/model.holo dirty.csv")
    for name in ("cleaned.csv", "cells.csv"):
        assert Path("scored", name).read_bytes() == Path("out", name).read_bytes()
    run_holo("score out/model.holo dirty.csv --flag-only")
    assert Path("scored/cleaned.csv").read_bytes() == Path("dirty.csv").read_bytes()
    assert len(read_csv("scored/cells.csv")) == len(read_csv("out/cells.csv"))


def test_score_accepts_model_directory_and_prints_repairs_by_column(run_holo):
    result = run_holo("score out dirty.csv")
    assert read_summary("scored")["model"]["path"] == str(Path("out/model.holo"))
    problems = read_summary("scored")["columns"]["zip"]["problems"]
    assert f"  zip: lost leading zero ({problems['leading_zero']['repaired']} repaired)" in result.stdout
    assert f"The cleaned table is {Path('scored/cleaned.csv')}" in result.stdout
    assert "model.holo does not exist" in run_holo("score scored dirty.csv --out again", exit_code=2).stderr


def test_version_matches_summary(run_holo):
    assert run_holo("--version").stdout == f"holo {read_summary('out')['versions']['holo']}\n"


def test_score_writes_subdirectory_per_table_and_exits_1_on_drift(run_holo):
    Path("next").mkdir()
    read_csv("dirty.csv").assign(city="").to_csv("next/dirty.csv", index=False)
    result = run_holo("score out/model.holo dirty.csv next/dirty.csv", exit_code=1)
    assert "dirty-2: Nothing was repaired in 'city'" in result.stdout
    assert [(drift["table"], drift["measure"]) for drift in read_summary("scored")["drift"]] == [
        ("dirty-2", "blank")
    ]
    assert set(read_csv("scored/dirty-2/cleaned.csv")["city"]) == {""}
    assert "scored/dirty" in run_holo("evaluate scored --truth clean.csv", exit_code=2).stderr
    assert parse_metrics(run_holo("evaluate scored/dirty --truth clean.csv"))["repair_f1"] > 0.7
    run_holo("score out/model.holo next/dirty.csv --set drift.limit=1")


def test_adapt_writes_model_unless_batch_drifted(run_holo):
    new_rows = read_csv("clean.csv")[:12].assign(customer_id="C7777", customer="Zephyr Quarry", zip="74103")
    new_rows.assign(city="Tulsa", state="OK").to_csv("new.csv", index=False)
    new_rows.assign(city="").to_csv("drifted.csv", index=False)
    run_holo("score out/model.holo new.csv --adapt")
    assert b"Zephyr Quarry" in Path("scored/model.holo").read_bytes()
    run_holo("score out/model.holo drifted.csv --adapt --out other", exit_code=1)
    assert not read_summary("other")["adapted"] and not Path("other/model.holo").exists()


def save_workbook(frame, path):
    with pd.ExcelWriter(path) as workbook:
        frame[:3].to_excel(workbook, sheet_name="sample", index=False)
        frame.to_excel(workbook, sheet_name="orders", index=False)


@pytest.mark.parametrize(
    ("suffix", "write_table", "options"),
    [
        ("xlsx", save_workbook, "--sheet orders"),
        ("parquet", pd.DataFrame.to_parquet, ""),
        ("jsonl", lambda frame, path: frame.to_json(path, orient="records", lines=True), ""),
        ("tsv.gz", lambda frame, path: frame.to_csv(path, sep="\t", index=False), ""),
    ],
)
def test_clean_and_evaluate_support_file_format(run_holo, suffix, write_table, options):
    dirty = read_csv("dirty.csv")
    numeric_columns = [] if suffix == "tsv.gz" else ["unit_price", "quantity"]
    write_table(
        dirty.assign(**{name: pd.to_numeric(dirty[name]) for name in numeric_columns}), f"orders.{suffix}"
    )
    read_csv("clean.csv")[::-1].to_csv("sorted.csv", index=False)
    run_holo(f"clean orders.{suffix} --key order_id --out typed {options}")
    assert Path(f"typed/cleaned.{suffix}").exists()
    typed_metrics, text_metrics = (
        parse_metrics(run_holo(f"evaluate {directory} --truth sorted.csv")) for directory in ("typed", "out")
    )
    assert typed_metrics["wrong_before"] == text_metrics["wrong_before"]
    assert typed_metrics["wrong_after"] < typed_metrics["wrong_before"] / 3


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    if request.param == "sqlite":
        return "sqlite:///shop.db"
    return os.environ.get("HOLO_TEST_POSTGRES") or pytest.skip("run under .ci/with-postgres")


def test_clean_writes_new_database_table(run_holo, url, snapshot_files):
    engine, name = sa.create_engine(url, poolclass=sa.NullPool), f"orders_{uuid4().hex}"
    read_csv("dirty.csv").to_sql(name, engine, index=False)
    result = run_holo(f"clean {url} --table {name} --to-table {name}_clean --key order_id --out db")
    run_holo(f"score db/model.holo {url} --to-table {name}_scored --query", f"SELECT * FROM {name}")
    for table, expected in ((name, "dirty.csv"), (f"{name}_clean", "out/cleaned.csv")):
        assert pd.read_sql_table(table, engine).equals(read_csv(expected))
    assert pd.read_sql_table(f"{name}_scored", engine).equals(pd.read_parquet("db/cleaned.parquet"))
    rejected = run_holo(f"clean {url} --table {name} --to-table {name}", exit_code=2)
    assert "only writes new tables" in rejected.stderr
    if password := engine.url.password:
        assert password not in result.output + rejected.output + str(snapshot_files())


def test_every_command_and_parameter_has_help_text():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.help, name
        assert [parameter.name for parameter in command.params if not parameter.help] == []
