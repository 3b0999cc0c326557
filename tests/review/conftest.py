import csv
import os
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from string import ascii_lowercase, digits
from threading import Thread

import numpy as np
import pandas as pd
import pytest
import uvicorn
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from holo.cli.main import app
from holo.datasets.generators import write_orders
from holo.review.server import build_app, open_session

FAST_SETTINGS = "--set trainer.steps=0 --set inference.rounds=2"
MARKUP = [
    "<script>window.ran = 1</script>",
    "<img src=x onerror='window.ran = 1'>",
    '"><svg onload="window.ran = 1">',
    "</textarea></style><b>&amp; {{ 7 * 7 }}",
    "=1+1, 'quoted' and \"quoted\"",
]
MARKUP_NAMES = ['<i onclick="window.ran = 1">code</i>', "</title><u>text</u> & 'more'"]


def run_command(command_line, exit_code=0):
    result = CliRunner().invoke(app, shlex.split(command_line.removeprefix("holo ")))
    assert result.exit_code == exit_code, result.output
    return result


@pytest.fixture(scope="session")
def run_holo():
    """Run a command line in this process."""
    return run_command


@pytest.fixture(scope="session")
def cleaned_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cleaned")
    write_orders(directory, 400, 1)
    (directory / "given.txt").write_text("sku -> category\nrequired status\n")
    with chdir(directory):
        run_command(f"clean dirty.csv --key order_id --rules given.txt {FAST_SETTINGS}")
    return directory


@pytest.fixture(scope="session")
def matched_directory(tmp_path_factory):
    """Rows 120 to 159 duplicate rows 0 to 39, half with a typo. The result in linked/ links both parts.

    Rows 160 to 163 are further duplicates of row 10.
    """
    directory = tmp_path_factory.mktemp("matched")
    rng = np.random.default_rng(0)

    def generate_texts(alphabet, length):
        return pd.Series(map("".join, rng.choice(list(alphabet), (120, length))))

    left = pd.DataFrame(
        {
            "order_id": "SO-" + pd.Series(range(1000, 1120)).astype(str),
            "ordered_on": (pd.Timestamp("2000") + pd.to_timedelta(rng.integers(9000, size=120), "D")).astype(
                str
            ),
            "customer": generate_texts(ascii_lowercase, 6) + " " + generate_texts(ascii_lowercase, 8),
            "street": generate_texts(ascii_lowercase, 9) + " road",
            "phone": "555-" + generate_texts(digits, 7),
            "city": rng.choice(["Boston", "Denver", "Austin"], 120),
        }
    )
    left["customer"] = [
        f"{text} {MARKUP[row % 5]}" if row < 5 else text for row, text in left["customer"].items()
    ]
    right = left[:40].assign(order_id=lambda rows: "X" + rows["order_id"])
    right.loc[1::2, "customer"] = right["customer"].str[1:]
    copies = left.loc[[10] * 4].assign(
        order_id=list("ABCD"), customer=lambda rows: rows["customer"] + list("abcd")
    )
    for name, table in {"left": left, "right": right, "both": pd.concat([left, right, copies])}.items():
        table.to_csv(directory / f"{name}.csv", index=False)
    with chdir(directory):
        run_command("dedupe both.csv --key order_id")
        run_command("link left.csv right.csv --key order_id --out linked")
    return directory


@pytest.fixture(scope="session")
def variants_directory(tmp_path_factory):
    """A table with variants of two countries, and 10 dates in a second format."""
    directory = tmp_path_factory.mktemp("variants")
    counts = {"Canada": 80, "canada": 12, "CANADA": 5, "Germany": 60, "germany": 6, "France": 30, "Brazil": 7}
    dates = pd.date_range("2024-01-13", periods=200, freq="MS") + pd.Timedelta(days=14)
    frame = pd.DataFrame(
        {
            "country": np.random.default_rng(0).permutation(np.repeat(list(counts), list(counts.values()))),
            "joined": np.where(np.arange(200) % 20, dates.strftime("%Y-%m-%d"), dates.strftime("%d/%m/%Y")),
        }
    )
    frame.to_csv(directory / "dirty.csv", index=False)
    with chdir(directory):
        run_command(f"clean dirty.csv {FAST_SETTINGS}")
    return directory


@pytest.fixture(scope="session")
def markup_dataset(tmp_path_factory):
    """A table of HTML markup. Each of the first five rows lacks the last character of its text."""
    directory = tmp_path_factory.mktemp("marked_up")
    rows = [[f"<a{row % 5}>", MARKUP[row % 5][: -1 if row < 5 else None]] for row in range(200)]
    with (directory / "<b>.csv").open("w", newline="") as file:
        csv.writer(file).writerows([MARKUP_NAMES, *rows])
    with chdir(directory):
        run_command(f"clean '<b>.csv' {FAST_SETTINGS}")
    return directory, MARKUP, MARKUP_NAMES


@pytest.fixture
def enter_copy(tmp_path, monkeypatch):
    """Change the working directory to a copy of the given directory."""
    return lambda directory: monkeypatch.chdir(shutil.copytree(directory, tmp_path / "here"))


class ReviewClient:
    """Calls the API of the server as the browser client does."""

    def __init__(self, client):
        self.client = client

    def __call__(self, action, status=200, displayed=None, **arguments):
        """Call `action`. `displayed` is the response of get_state that the client has rendered."""
        query = displayed and {name: displayed[name] for name in ("result", "revision")}
        response = self.client.post(f"/token/api/{action}", json=arguments, params=query)
        assert response.status_code == status, response.text
        return response.json()

    def decide_cells(self, verdict, count, value="", status=200, **selection):
        return self("decide_cells", status, selection=selection, verdict=verdict, count=count, value=value)

    def export_frame(self):
        return pd.read_csv(self("export_table")["path"], dtype=str, keep_default_na=False)


@pytest.fixture
def start_review():
    """Start a review in this process, after closing any previous one."""
    with ExitStack() as stack:

        def start_session(directory="out", input_locations=()):
            stack.close()
            session = stack.enter_context(open_session(Path(directory), input_locations))
            return ReviewClient(
                stack.enter_context(TestClient(build_app(session, "token"), "http://127.0.0.1:8000"))
            )

        yield start_session


@pytest.fixture
def page(cleaned_directory, enter_copy, start_review):
    enter_copy(cleaned_directory)
    return start_review()


@pytest.fixture
def serve_review():
    """Return a function that serves a review from a thread, and returns its URL."""
    with ExitStack() as stack:

        def start_server(directory="out"):
            app = build_app(stack.enter_context(open_session(Path(directory))), "token")
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            server = uvicorn.Server(uvicorn.Config(app, log_config=None))
            thread = Thread(target=server.run, args=[[listener]])
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return f"http://127.0.0.1:{listener.getsockname()[1]}/token/"

        yield start_server


@pytest.fixture
def finish_training(monkeypatch):
    """Make Retrain wait, and return a function that runs its command in this process."""
    trainings = []

    class DeferredTraining:
        def __init__(self, arguments):
            self.arguments, self.is_running = arguments, True
            trainings.append(self)

        def get_status(self):
            return {"status": "running" if self.is_running else "done", "seconds": 0, "step": "start"}

        def stop_process(self):
            self.is_running = False

    def run_training():
        run_command(shlex.join(trainings[-1].arguments))
        trainings[-1].stop_process()

    monkeypatch.setattr("holo.review.session.TrainingProcess", DeferredTraining)
    return run_training


@pytest.fixture
def spawn_review():
    """Run holo review in a subprocess and yield its URL. Kill it on exit, to simulate a crash."""

    @contextmanager
    def run_server_process(directory="out"):
        command = [sys.executable, "-m", "holo", "review", directory]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process.stdout.readline().split()[-1]
            finally:
                process.kill()

    return run_server_process


@pytest.fixture(scope="module")
def browser():
    """Chromium or, if HOLO_TEST_FIREFOX is the path of one, Firefox."""
    firefox_path = os.environ.get("HOLO_TEST_FIREFOX")
    path = firefox_path or os.environ.get("HOLO_TEST_CHROMIUM")
    if not (path := path or shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on the PATH, or its path in HOLO_TEST_CHROMIUM")
    playwright = pytest.importorskip("playwright.sync_api")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        browser_type, channel = (driver.firefox, "moz-firefox") if firefox_path else (driver.chromium, None)
        with browser_type.launch(executable_path=path, channel=channel) as launched_browser:
            yield launched_browser


@pytest.fixture
def tab(browser):
    """A browser tab that fails the test on a script error, a CSP violation or a non-local request."""
    errors = []
    with browser.new_context() as context:
        context.on("weberror", lambda event: errors.append(event.error))
        context.on(
            "console",
            lambda message: "Content Security Policy" in message.text and errors.append(message.text),
        )
        local_prefixes = ("http://127.0.0.1:", "file:", "data:")
        context.on(
            "request", lambda request: request.url.startswith(local_prefixes) or errors.append(request.url)
        )
        yield context.new_page()
    assert not errors
