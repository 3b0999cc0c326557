import resource
from pathlib import Path

import pytest

from holo.cleaning import runs

URL = "postgresql+absent://me:hunter2@127.0.0.1/shop"  # no such driver, so nothing is contacted


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("clean drity.csv", "Did you mean 'dirty.csv'"),
        ("clean out", "is a directory"),
        ("clean dirty.csv --rules absent.txt", "Cannot read the rules file"),
        ("clean dirty.csv --rules bad.txt --track", "bad.txt, line 2, position 8"),
        ("clean dirty.csv --key orderid", "Did you mean 'order_id'"),
        ("clean dirty.csv --type zip=code", "not a column type"),
        ("clean dirty.csv --set trainer.step=5", "Did you mean 'trainer.steps'"),
        ("clean dirty.csv --set seed", "joined by ="),
        ("clean dirty.csv --set tracking.folder=x", "without --track"),
        ("clean dirty.csv --track --set tracking.url=x", "Did you mean 'tracking.uri'"),
        (f"clean dirty.csv --track --set tracking.uri={URL}?a=b", "me:***@127.0.0.1/shop?a=b"),
        ("clean dirty.csv --to-table new", "Only a database"),
        ("clean absent.db", "does not exist"),
        (f"clean {URL}", "driver is missing"),
        ("demo --device gpu", "auto, cpu or cuda"),
        ("score absent.holo dirty.csv", "does not exist"),
        ("score cut.holo dirty.csv", "truncated"),
        (f"score {URL} dirty.csv", "does not exist"),
        ("score out/model.holo dirty.csv absent.csv", "does not exist"),
        ("score out/model.holo dirty.csv clusters.csv", "lacks columns"),
        ("score out/model.holo dirty.csv --set trainer.steps=1", "Fit again"),
        ("evaluate absent --truth clean.csv", "holds no result"),
        ("evaluate out --truth absent.csv", "does not exist"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(run_holo, snapshot_files, command_line, message):
    Path("bad.txt").write_text("zip -> city\nzip -> stat\n")
    Path("cut.holo").write_bytes(Path("out/model.holo").read_bytes()[:5000])
    before = snapshot_files()
    result = run_holo(
        command_line + " --out new/deep" * (not command_line.startswith("evaluate")), exit_code=2
    )
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1
    assert message in result.stderr and "hunter2" not in result.output
    assert snapshot_files() == before


def test_usage_error_redacts_password(run_holo):
    assert "hunter2" not in run_holo(f"clean dirty.csv {URL}", exit_code=2).output


@pytest.mark.parametrize(("error", "exit_code"), [(KeyboardInterrupt, 130), (RuntimeError, 3)])
def test_interrupted_run_keeps_previous_result(run_holo, snapshot_files, monkeypatch, error, exit_code):
    def raise_error(*arguments):
        raise error

    before = snapshot_files()
    monkeypatch.setattr(runs, "write_summary", raise_error)
    run_holo("clean clean.csv", exit_code=exit_code)
    assert snapshot_files() == before


def test_full_disk_keeps_previous_result(run_holo, snapshot_files):
    before, limits = snapshot_files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        result = run_holo("clean clean.csv", exit_code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some disk space" in result.stderr
    assert snapshot_files() == before


@pytest.mark.parametrize("command_line", ["clean out/cleaned.csv", "score out/model.holo clean.csv"])
def test_run_with_input_in_output_directory_keeps_previous_result(run_holo, command_line):
    previous_files = {path: path.read_bytes() for path in Path("out").glob("[!.]*")}
    for _ in range(2):
        assert "the new one is out/cells.new.csv" in run_holo(f"{command_line} --out out").stdout
        assert {path: path.read_bytes() for path in previous_files} == previous_files
    assert not Path("out/cells.new2.csv").exists()


def test_edited_results_are_kept_and_evaluate_reads_new_ones(run_holo):
    expected = run_holo("evaluate out --truth clean.csv").stdout
    edited = [Path("out", name) for name in ("cleaned.csv", "cells.csv", "summary.json", "rules.txt")]
    for path in edited:
        path.write_text("# mine\n")
    run_holo("clean dirty.csv --key order_id --rules out/rules.txt")
    assert {path.read_text() for path in edited} == {"# mine\n"}
    assert run_holo("evaluate out --truth clean.csv").stdout == expected
