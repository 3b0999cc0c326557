import sys
from runpy import run_path

import pytest


@pytest.fixture
def run_script(project, monkeypatch, capsys):
    """Return a function that runs a script in `project`, checks its exit code, and returns its output."""
    monkeypatch.chdir(project)
    monkeypatch.delenv("HOLO_BENCHMARKS", raising=False)
    # Hydra would replace pytest's logging.
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)
    monkeypatch.setattr("logging.root.handlers", [])

    def run_script(command_line, exit_code=0):
        monkeypatch.setattr(sys, "argv", command_line.split())
        try:
            run_path(sys.argv[0], run_name="__main__")
            actual_exit_code = 0
        except SystemExit as system_exit:
            actual_exit_code = system_exit.code
        output = "".join(capsys.readouterr())
        assert actual_exit_code == exit_code, output
        return output

    return run_script
