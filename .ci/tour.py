"""Use an installed holo as a new user would. Run it with that environment's Python, in an empty directory."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

import holo

COMMAND = str(Path(sys.executable).with_name("holo"))
PROGRESS_LINE = re.compile(r"[\d,]+ s: .*")


def run_holo(arguments: str) -> None:
    """Run the command, which must succeed and write only progress to standard error."""
    print(f"$ holo {arguments}", flush=True)
    process = subprocess.run([COMMAND, *arguments.split()], stderr=subprocess.PIPE, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert all(map(PROGRESS_LINE.fullmatch, process.stderr.splitlines())), process.stderr


def read_rows(path: str) -> list[dict[str, str]]:
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_summary(output_directory: str) -> Any:
    return json.loads(Path(output_directory, "summary.json").read_text())


def check_demo() -> None:
    run_holo("demo")
    assert read_summary("out")["counts"]["corrected"] > 100
    assert len(read_rows("out/dedupe/merged.csv")) < len(read_rows("out/cleaned.csv"))


def check_labels() -> None:
    Path("labels.csv").write_text("row,column,value\n0,note,Ring twice\n")
    options = "--key order_id --labels labels.csv --out labelled --set inference.rounds=1"
    run_holo(f"clean out/example/dirty.csv {options}")
    assert read_rows("labelled/cleaned.csv")[0]["note"] == "Ring twice"


def check_scoring() -> None:
    lines = Path("out/example/dirty.csv").read_text().splitlines(keepends=True)
    Path("batch.csv").write_text("".join(lines[:201]))
    run_holo("score out/model.holo batch.csv")
    assert read_rows("scored/cleaned.csv") == read_rows("out/cleaned.csv")[:200] != read_rows("batch.csv")


def check_review_page() -> None:
    open_url = build_opener(ProxyHandler({})).open
    with subprocess.Popen([COMMAND, "review", "out"], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().split()[-1]
            assets = re.findall(r'"([\w./]+\.(?:js|css))"', open_url(url, timeout=60).read().decode())
            assert assets and all(open_url(url + asset, timeout=60).read() for asset in assets)
            state_request = Request(url + "api/get_state", b"{}", {"Content-Type": "application/json"})
            assert json.load(open_url(state_request, timeout=60))["command"] == "clean"
            print("The review page loads and responds")
        finally:
            server.terminate()


if __name__ == "__main__":
    assert Path(holo.__file__).is_relative_to(sys.prefix), f"holo comes from {holo.__file__}"
    for check in (check_demo, check_labels, check_scoring, check_review_page):
        check()
