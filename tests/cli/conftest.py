from contextlib import chdir
from shutil import copytree

import pytest
from typer.testing import CliRunner

from holo.cli.main import app
from holo.datasets.generators import write_orders


@pytest.fixture(scope="session")
def run_holo():
    """Return a function that runs a command in this process with a short fit, and checks its exit code."""

    def run_command(command_line, *extra_arguments, exit_code=0):
        fast_options = "--set trainer.steps=5 --set inference.rounds=2" * command_line.startswith(
            ("clean", "demo")
        )
        command, *arguments = command_line.split()
        result = CliRunner().invoke(app, [command, *fast_options.split(), *arguments, *extra_arguments])
        assert result.exit_code == exit_code, result.output
        return result

    return run_command


@pytest.fixture(scope="session")
def initial_directory(run_holo, tmp_path_factory):
    directory = tmp_path_factory.mktemp("first")
    write_orders(directory, 300, 1)
    with chdir(directory):
        run_holo("clean dirty.csv --key order_id")
    return directory


@pytest.fixture(autouse=True)
def working_directory(initial_directory, tmp_path, monkeypatch):
    """Change to a directory with dirty.csv, clean.csv, and the result for dirty.csv in out."""
    monkeypatch.chdir(copytree(initial_directory, tmp_path / "here"))
    return tmp_path / "here"


@pytest.fixture
def snapshot_files(working_directory):
    """Return a function that maps each path in the working directory to its content."""
    return lambda: {path: path.is_file() and path.read_bytes() for path in working_directory.rglob("*")}
