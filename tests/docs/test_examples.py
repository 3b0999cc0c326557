"""Run the examples of each page in order, as a reader would. CONTRIBUTING.md has the conventions."""

import re
import shlex
import subprocess
from pathlib import Path
from runpy import run_path
from unittest.mock import patch

import pandas as pd
import pytest
import typer
from omegaconf import OmegaConf
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.rules.parser import parse_rules

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
NOT_RUN = "# Not run in CI: "


def run_shell(block, _):
    for line in block.splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["holo"]:
            result = CliRunner().invoke(app, words[1:])
            assert result.exit_code == ("# exits 1" in line), f"{line}\n{result.output}"
        elif words[:2] in (["python", "train.py"], ["python", "evaluate.py"]):
            with patch("sys.argv", words[1:]):
                run_path(words[1], run_name="__main__")
        elif words[:1] == ["make"]:  # CI is already inside it
            subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True)
        elif words[:1] != ["source"]:
            subprocess.run(["bash", "-c", line], check=True)


def run_python(block, namespace):
    if not save_if_named(block):  # a named module runs when a later example imports it
        exec(block, namespace)


def check_options(block):
    """Check the option names of commands that cannot run."""
    commands = typer.main.get_command(app).commands
    for name, rest in re.findall(r"(?m)^holo (\w+)(.*)", block):
        valid_options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r" (--[\w-]+)", rest)) <= valid_options


def save_if_named(block):
    if name := re.match(r"# (\S+\.\w+)\n", block):
        Path(name[1]).write_text(block, encoding="utf-8")
    return bool(name)


def read_rules(block, _):
    names = re.findall(r'"((?:[^"]|"")+)"|(\w+)', block)
    assert parse_rules(block, sorted(set(map("".join, names)))).all_rules
    save_if_named(block)


def read_yaml(block, _):
    assert OmegaConf.create(block)
    save_if_named(block)


RUNNERS = {"sh": run_shell, "python": run_python, "rules": read_rules, "yaml": read_yaml}


@pytest.mark.usefixtures("enter_example_directory")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page):
    names = {"holo": holo, "pd": pd}
    for name in ("orders", "people", "left", "right", "monday", "new_people", "answers"):
        names[name] = pd.read_csv(f"{name}.csv", dtype=str, keep_default_na=False)
    for language, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8")):
        assert language in (*RUNNERS, "text"), f"Name the language of:\n{block}"
        if block.startswith(NOT_RUN):
            compile(block, page.name, "exec") if language == "python" else check_options(block)
        elif language in RUNNERS:
            RUNNERS[language](block, names)
