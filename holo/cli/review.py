"""`holo review`."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from holo.cli.options import declare_option
from holo.progress import StageTracker

app = typer.Typer()


@app.command("review")
def review_result(
    run_directory: Annotated[
        Path,
        typer.Argument(metavar="directory", help="The output directory of clean, score, dedupe or link."),
    ] = Path("out"),
    inputs: Annotated[
        list[str] | None,
        declare_option(
            "--input",
            "TABLE",
            "Input table of the run, if it has moved or its URL needs a password. Give it twice for link.",
        ),
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            "--port", min=0, max=65535, metavar="N", help="Port to listen on; 0 selects a free port."
        ),
    ] = 0,
    open_browser: Annotated[
        bool,
        declare_option("--browser/--no-browser", None, "Open the page in a browser, if run from a terminal."),
    ] = True,
) -> None:
    """Review a result on a local web page: accept, reject or correct suggestions, add labels, and refit."""
    import webbrowser
    from threading import Thread

    with StageTracker(True).time_stage("start"):
        from holo.review.server import open_session, run_server

    def on_server_start(url: str) -> None:
        print(f"Review at {url}\nEvery decision is saved at once. Press Ctrl-C to stop.", flush=True)
        if open_browser and sys.stdout.isatty():
            Thread(target=webbrowser.open, args=[url], daemon=True).start()

    with open_session(run_directory, inputs or ()) as session, suppress(KeyboardInterrupt):
        run_server(session, port, on_server_start)

    decision_files = [file for file in session.list_decision_files() if len(file.frame)]
    for file in decision_files:
        print(f"\nDecisions in {file.path}: {file.frame.index.nunique():,}.")
    if session.can_retrain and (decision_files or session.needs_retraining()):
        print(f"To replay the review, run:\n{session.format_replay_command()}")
