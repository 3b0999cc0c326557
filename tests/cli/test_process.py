"""Behavior that needs a separate process: imports, network access, terminals and signals."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

AUDITED_SCRIPT = """
import atexit, json, sys

network, imported = [], []
EVENTS = ("connect", "sendto", "sendmsg", "getaddrinfo", "gethostbyname", "gethostbyaddr", "getnameinfo")

@sys.addaudithook
def block_network(event, arguments):
    if event.removeprefix("socket.") in EVENTS:
        network.append(repr(arguments))
        raise OSError("no network")

# Registered first, so it runs after whatever a library sends at exit.
atexit.register(lambda: json.dump({"network": network, "imported": imported}, open("audit.json", "w")))

from holo.cli.main import main

for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as system_exit:
        assert not system_exit.code
    libraries = ("torch", "torch._dynamo", "pytorch_lightning", "mlflow")  # torch.optim imports _dynamo
    imported.append([name for name in libraries if name in sys.modules])
"""


def test_commands_import_lazily_and_open_no_connection():
    telemetry_switches = (
        "CI",
        "MLFLOW_DISABLE_TELEMETRY",
        "DO_NOT_TRACK",
        "PYTEST_CURRENT_TEST",
        "GITHUB_ACTIONS",
    )
    command_lines = [
        "--help",
        "evaluate out --truth clean.csv",
        "score out/model.holo dirty.csv",
        "clean dirty.csv",
        "clean dirty.csv --track",
    ]
    environment = {name: value for name, value in os.environ.items() if name not in telemetry_switches}
    result = subprocess.run(
        [sys.executable, "-c", AUDITED_SCRIPT, *command_lines], env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    assert b"MLflow run: " in result.stdout
    assert all(line[:1].isdigit() for line in result.stderr.splitlines())  # only progress, on a slow machine
    libraries = ["torch", "mlflow"]
    assert json.loads(Path("audit.json").read_text()) == {
        "network": [],
        "imported": [[], [], libraries[:1], libraries[:1], libraries],
    }
    assert Path("runs/mlflow.db").exists() and not Path("mlruns").exists()


def test_import_sets_openmp_wait_policy_before_torch_loads():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    script = "import holo, os, sys; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"PASSIVE False\n"


@pytest.mark.parametrize(("argument", "exit_code"), [("--version", 0), ("--no-such-option", 2)])
def test_exit_without_teardown_keeps_output_and_status(argument, exit_code):
    result = subprocess.run([sys.executable, "-m", "holo", argument], capture_output=True)
    assert result.returncode == exit_code and b"holo" in (result.stderr if exit_code else result.stdout)


# The signal is raised in a training step, where Lightning's signal handlers are installed.
SIGNAL_SCRIPT = """
import signal, sys
from holo.cli.main import main
from holo.intension.model import IntensionModel

signal.signal(signal.SIGINT, signal.default_int_handler)
signal_number, compute_loss = int(sys.argv.pop()), IntensionModel.compute_loss
IntensionModel.compute_loss = lambda *args: signal.raise_signal(signal_number) or compute_loss(*args)
main()
"""


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_terminal_shows_progress_and_signal_keeps_previous_result(
    run_holo, snapshot_files, signal_number, exit_code
):
    before, (reader_fd, terminal_fd), output = snapshot_files(), pty.openpty(), b""
    command = [sys.executable, "-c", SIGNAL_SCRIPT, "clean", "clean.csv", str(signal_number.value)]
    with subprocess.Popen(command, stderr=terminal_fd, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal_fd)
        with suppress(OSError):
            while chunk := os.read(reader_fd, 4096):
                output += chunk
    os.close(reader_fd)
    assert process.returncode == exit_code
    assert b"start" in output and b"rounds" in output and b"Traceback" not in output
    assert before.items() <= snapshot_files().items()
    run_holo("clean dirty.csv")
    assert snapshot_files().keys() == before.keys()
