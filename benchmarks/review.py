"""Measure the latency of the review page, and the render time and size of a large report.

holo clean tax50k.csv --out out && python benchmarks/review.py page out
holo dedupe people.csv --out people && python benchmarks/review.py page people
python benchmarks/review.py report --rows 1000000
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import typer
from playwright.sync_api import CDPSession, Page, sync_playwright

from holo.io.replay import ReplayCommand

MIN_CONFIDENCE = 0.8  # the repair threshold of the synthetic report
# `(name, input)` steps by view. An input is keys, or a verb and its argument. Named steps are timed.
CLEANING_STEPS = {
    "repairs": [
        ("Show a pattern's rows", "Enter"),
        ("", "Enter"),
        ("Decide a pattern", "r"),
        ("Undo", "u"),
        ("Preview accepting all", "click button.align-end"),
        ("Accept all", "a"),
        ("Undo accepting all", "u"),
    ],
    "columns": [
        ("Open a column", "Enter"),
        ("List its values", "select #list"),
        ("", "x j x m"),
        ("Merge two values", "Enter"),
        ("Undo a merge", "u"),
        ("", "Escape"),
    ],
    "questions": [("Confirm a row", "Enter"), ("", "u")],
    "table": [
        ("", "/"),
        ("", "type an"),
        ("Search the table", "Enter"),
        ("", "g"),
        ("", "type 900"),
        ("Go to a row", "Enter"),
        ("", "e"),
        ("", "type x"),
        ("Edit a cell, with update rules", "Enter"),
        ("", "Escape u"),
    ],
    "rules": [],
    "confidence": [("Change the threshold", "click #threshold"), ("", "u")],
}
PAIR_STEPS = [("Answer a pair", "y"), ("Undo an answer", "u")]
SEARCH_STEPS = [("", "/"), ("", "type an"), ("Search", "Enter"), ("Open an item", "Enter")]
CLEAR_SEARCH_STEPS = [("", "Escape / Control+a Backspace Enter")]
STEPS_BY_COMMAND = {
    "clean": CLEANING_STEPS,
    "dedupe": {
        "matches": PAIR_STEPS,
        "clusters": [
            *SEARCH_STEPS,
            ("Remove a row", "r"),
            ("Compare two clusters", "1"),
            ("Merge two clusters", "y"),
            ("", "u u"),
            *CLEAR_SEARCH_STEPS,
        ],
    },
    "link": {
        "matches": PAIR_STEPS,
        "candidates": [*SEARCH_STEPS, ("Choose a candidate", "c"), ("", "u"), *CLEAR_SEARCH_STEPS],
    },
}
# Records the time from the last input to the last DOM change of the view or of a dialog, including layout.
TIMER_SCRIPT = """
const startTimer = () => (window.start = performance.now());
for (const type of ["keydown", "click", "change"]) addEventListener(type, startTimer, true);
new MutationObserver(() => {
  document.body.offsetHeight;
  window.latency = performance.now() - window.start;
}).observe(document.body, { attributeFilter: ["open", "aria-busy"], subtree: true });
"""

app = typer.Typer()


@contextmanager
def serve_review(result_directory: Path, table_paths: list[str]) -> Iterator[tuple[str, int]]:
    """Run `holo review` on a copy of `result_directory`, and yield its URL and its process id."""
    with TemporaryDirectory() as temporary_directory:
        copied_directory = shutil.copytree(result_directory, Path(temporary_directory, "out"))
        inputs = [f"--input={path}" for path in table_paths]
        command = [sys.executable, "-m", "holo", "review", str(copied_directory), *inputs]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield next(iter(process.stdout or ())).split()[-1], process.pid
            finally:
                process.terminate()


@contextmanager
def open_page() -> Iterator[Page]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


def run_step(page: Page, step: str) -> float:
    """Perform the input `step`, and return the latency of its last event in milliseconds."""
    verb, _, argument = step.partition(" ")
    for key in [step] if verb in ("type", "click", "select") else step.split():
        page.evaluate("window.latency = null")
        if verb == "select":
            page.select_option(argument, label="Values, most cells first")
        elif verb == "type":
            page.keyboard.type(argument)
        elif verb == "click":
            page.click(argument)
            page.wait_for_function("() => window.latency !== null")
        else:
            page.keyboard.press(key)
        page.wait_for_selector("body[aria-busy=false], dialog[open]:not([aria-busy=true])")
    if error := page.query_selector("#toast.error:visible"):
        raise RuntimeError(f"The step {step!r} failed: {error.inner_text()}")
    return page.evaluate("window.latency")


def read_cpu_ms(server_pid: int, devtools: CDPSession) -> float:
    """Return the CPU time so far of the server and of the page's main thread. Requires Linux."""
    server_ticks = sum(
        map(int, Path(f"/proc/{server_pid}/stat").read_text().rpartition(")")[2].split()[11:13])
    )
    metrics = {
        metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]
    }
    return 1000 * (server_ticks / os.sysconf("SC_CLK_TCK") + metrics["TaskDuration"])


@app.command("page")
def benchmark_page(result_directory: Path, repeats: int = 10) -> None:
    """Time each action of the review page in Chromium, from the key press to the updated page."""
    summary = json.loads((result_directory / "summary.json").read_bytes())
    replay = ReplayCommand.from_summary(summary, result_directory)
    timings_ms: dict[str, list[tuple[float, float]]] = defaultdict(list)  # wall and CPU
    with serve_review(result_directory, replay.tables) as (url, server_pid), open_page() as page:
        page.goto(f"{url}#export")
        page.wait_for_selector("body[aria-busy=false]")
        page.evaluate(f"() => {{{TIMER_SCRIPT}}}")
        devtools = page.context.new_cdp_session(page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        for view, steps in [*STEPS_BY_COMMAND[replay.command].items()] * repeats:
            for name, step in [(f"Open the {view} view", f"click nav [href='#{view}']"), *steps]:
                start_cpu_ms = read_cpu_ms(server_pid, devtools)
                timings_ms[name].append(
                    (run_step(page, step), read_cpu_ms(server_pid, devtools) - start_cpu_ms)
                )
    print("| Action | Median, ms | Maximum, ms | Median CPU, ms | Maximum CPU, ms |\n|---|---|---|---|---|")
    for name in filter(None, timings_ms):
        columns = zip(*timings_ms[name], strict=True)
        print(f"| {name} |", *(f"{median(values):.0f} | {max(values):.0f} |" for values in columns))


@app.command("report")
def benchmark_report(rows: int = 1_000_000, columns: int = 15) -> None:
    """Render and open the report of a synthetic result with one distinct suspect cell in every second row."""
    from holo.cleaning.report import CleaningReportData, render_cleaning_report
    from holo.io.dataframes import read_frame

    texts = "value " + pd.Series(np.arange(rows)).astype(str)
    column_names, observed = [f"c{index}" for index in range(columns)], texts[::2]
    p_suggestion = np.random.default_rng(0).random(len(observed))
    is_repaired = p_suggestion >= MIN_CONFIDENCE
    cells = pd.DataFrame(
        {
            "row": observed.index,
            "column": np.resize(column_names, len(observed)),
            "observed": observed,
            "suggestion": observed + "x",
            "p_error": 1.0,
            "p_suggestion": p_suggestion,
            "action": np.where(is_repaired, "repaired", "flagged"),
            "reason": "212 other rows say " + observed + "x; one letter is missing",
            "kind": "typo",
        }
    )
    counts = {
        "rows": rows,
        "columns": columns,
        "corrected": int(is_repaired.sum()),
        "filled": 0,
        "flagged": int((~is_repaired).sum()),
    }
    table, empty = read_frame(pd.DataFrame(dict.fromkeys(column_names, texts))).table, pd.DataFrame()
    data = CleaningReportData(
        "large", table, [], [], cells, counts, "", empty, empty, MIN_CONFIDENCE, "posterior", []
    )
    start = time.perf_counter()
    report = render_cleaning_report(data)
    seconds = time.perf_counter() - start
    print(f"{len(cells):,} suspect cells: {seconds:.1f} s, {len(report.to_bytes()) / 1e6:.2f} MB")
    with TemporaryDirectory() as temporary_directory, open_page() as page:
        report.save(report_path := Path(temporary_directory, "report.html"))
        start = time.perf_counter()
        page.goto(report_path.as_uri())
        page.evaluate("new Promise(requestAnimationFrame)")
        print(f"Chromium load time: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    app()
