"""The files that the manual's examples take for granted."""

import sqlite3
from contextlib import chdir, closing
from functools import partialmethod
from pathlib import Path
from shutil import copy, copytree

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from holo.cli.main import app
from holo.datasets.generators import make_orders, make_people
from holo.detection.ensemble import DetectionSettings
from holo.inference.model import InferenceSettings

ROOT = Path(__file__).parents[2]
ROW_COUNT, BATCH_SIZE = 300, 20
SHORT_FITS = {
    InferenceSettings: {"rounds": 1},
    DetectionSettings: {"steps": 5},
}


def write_orders():
    example = make_orders(ROW_COUNT + 2 * BATCH_SIZE, 1)
    truth = example.clean[:ROW_COUNT]
    example.dirty[:ROW_COUNT].to_csv("orders.csv", index=False)
    example.dirty[:ROW_COUNT].to_parquet("orders.parquet")
    truth.to_csv("truth.csv", index=False)
    for day, start in (("monday", ROW_COUNT), ("tuesday", ROW_COUNT + BATCH_SIZE)):
        example.clean[start : start + BATCH_SIZE].to_csv(f"{day}.csv", index=False)
    for number in (1, 2):
        truth[10 * number - 10 : 10 * number].to_excel(f"round{number}.xlsx", index_label="_row")
    truth[["zip", "city", "state"]].drop_duplicates().to_csv("postcodes.csv", index=False)
    copy(ROOT / "data/example/rules.txt", ".")
    with closing(sqlite3.connect("shop.db")) as database:
        example.dirty[:ROW_COUNT].to_sql("orders", database, index=False)


def write_people():
    people, person = make_people(ROW_COUNT + BATCH_SIZE, 1)
    people = people.assign(id=[f"P{row}" for row in people.index])
    people[:ROW_COUNT].to_csv("people.csv", index=False)
    people[ROW_COUNT:].to_csv("new_people.csv", index=False)
    is_first = ~pd.Series(person).duplicated()
    people[is_first].to_csv("left.csv", index=False)
    people[~is_first].to_csv("right.csv", index=False)
    left, right = np.nonzero(np.triu(person[:ROW_COUNT, None] == person[:ROW_COUNT], 1))
    pd.DataFrame({"left_row": left, "right_row": right, "match": "yes"})[:5].to_excel(
        "pairs.xlsx", index=False
    )
    answers = [(task, worker, "no" if task == worker else "yes") for task in range(9) for worker in range(3)]
    pd.DataFrame(answers, columns=["task", "worker", "answer"]).to_csv("answers.csv", index=False)


@pytest.fixture(scope="session")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    with chdir(directory):
        write_orders()
        write_people()
        assert CliRunner().invoke(app, ["clean", "orders.csv", "--key", "order_id"]).exit_code == 0
        copytree(ROOT / "configs", "configs")
        copytree(ROOT / "data/example", "data/example")
        for script in ("train.py", "evaluate.py"):
            copy(ROOT / script, ".")
    return directory


@pytest.fixture
def enter_example_directory(example_directory, tmp_path, monkeypatch):
    """Work in a copy of the example files, with short fits."""
    monkeypatch.chdir(copytree(example_directory, tmp_path / "work"))
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr("holo.review.server.run_server", lambda *_: None)  # it would wait for Ctrl-C
    for settings, overrides in SHORT_FITS.items():
        monkeypatch.setattr(settings, "__init__", partialmethod(settings.__init__, **overrides))
    # Hydra would replace pytest's logging.
    monkeypatch.setattr("logging.config.dictConfig", lambda config: None)
    monkeypatch.setattr("logging.root.handlers", [])
