"""Selecting built-in error types and candidate features, and adding custom ones."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import holo
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cli.main import app
from holo.datasets.generators import make_orders
from holo.intension.candidate_features import CANDIDATE_FEATURES, DEFAULT_FEATURES
from holo.realizer.builtin_errors import DEFAULT_ERROR_TYPES
from holo.realizer.error_types import ERROR_TYPES, StringErrorType

ROOT = Path(__file__).parents[2]
PLUGIN_DIRECTORY = ROOT / "tests" / "plugins"
PLUGIN_MODULES = {"word_order", "same_initial"}
CUSTOM_SETTINGS = {"realizer.custom": "word_order:WordOrder", "intension.custom": "same_initial:SameInitial"}
FAST_SETTINGS = {"trainer.steps": 5, "inference.rounds": 2}
NAMES = ["Ada Lovelace", "Grace Hopper", "Edsger Dijkstra", "Barbara Liskov", "Niklaus Wirth", "John Backus"]
CORRUPTED_ROWS = list(range(0, 400, 25))


def make_tables():
    """Return a table with reversed names in `CORRUPTED_ROWS`, and its correct version."""
    rng = np.random.default_rng(0)
    names = pd.Series(rng.choice(NAMES, 400))
    logins = names.str[0].str.lower() + pd.Series(rng.permutation(400)).astype(str)
    expected = pd.DataFrame({"name": names, "login": logins, "site": rng.choice(["north", "south"], 400)})
    dirty = expected.copy()
    dirty.loc[CORRUPTED_ROWS, "name"] = names.str.split().str[::-1].str.join(" ")
    return dirty, expected


def unload_plugins():
    for module_name in PLUGIN_MODULES:
        sys.modules.pop(module_name, None)
    ERROR_TYPES._classes = {name: ERROR_TYPES.get_class(name) for name in DEFAULT_ERROR_TYPES}
    CANDIDATE_FEATURES._classes = {name: CANDIDATE_FEATURES.get_class(name) for name in DEFAULT_FEATURES}


@pytest.fixture(scope="module", autouse=True)
def plugin_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(PLUGIN_DIRECTORY)
        yield
    unload_plugins()


@pytest.fixture(scope="module")
def fitted_result(plugin_path):
    return holo.clean(make_tables()[0], settings=FAST_SETTINGS | CUSTOM_SETTINGS)


@pytest.fixture
def result(fitted_result):
    """The result of a fit with both plugins, which are registered."""
    ERROR_TYPES.register_paths(CUSTOM_SETTINGS["realizer.custom"])
    CANDIDATE_FEATURES.register_paths(CUSTOM_SETTINGS["intension.custom"])
    return fitted_result


@pytest.fixture
def model_path(result, tmp_path):
    """The saved model of `result`, with the plugins unloaded."""
    result.save(tmp_path / "model.holo")
    unload_plugins()
    return tmp_path / "model.holo"


def test_custom_error_type_repairs_and_explains_cells(result):
    assert result.table.equals(make_tables()[1])
    assert result.cells["row"].tolist() == CORRUPTED_ROWS
    assert (result.cells["kind"] == "word_order").all()
    assert result.cells["reason"].str.contains("its words are in reverse order").all()


def test_custom_error_rate_is_fitted(result):
    rates = result.realizer.rates
    assert list(rates) == [*DEFAULT_ERROR_TYPES, "word_order", "rewrite"]
    assert rates.loc["name", "word_order"] == pytest.approx(len(CORRUPTED_ROWS) / 400, rel=0.5)
    assert rates.loc["site", "word_order"] < 0.005


def test_corrupt_applies_custom_error_type(result):
    dirty, expected = make_tables()
    corrupted = holo.corrupt(expected, result.realizer, rate=0.1)
    assert corrupted["name"].isin(dirty["name"][CORRUPTED_ROWS]).sum() > 20


def test_custom_feature_gets_a_trained_weight(result):
    model = result._outcome.checkpoint.model
    assert model.feature_names == (*DEFAULT_FEATURES, "same_initial")
    assert model.intension_weights[model.vocabulary.column_names.index("name"), -1] > 1


def test_custom_error_type_can_propose_unseen_values():
    @ERROR_TYPES.register_class
    class Brackets(StringErrorType):
        name = "brackets"
        proposes_unseen_values = True

        def restore_strings(self, observed_values):
            return observed_values.str.strip("[]")

        def compute_string_likelihood(self, true_values, observed_values):
            return "[[" + true_values + "]]" == observed_values

        def corrupt_strings(self, true_values, rng):
            return "[[" + true_values + "]]"

        def explain_error(self, errors):
            return "it is in brackets"

    expected = make_tables()[1]
    dirty = expected.copy()
    dirty.loc[[3, 50, 200], "login"] = "[[" + dirty["login"] + "]]"
    result = holo.clean(dirty, settings=FAST_SETTINGS | {"realizer.error_types": "typo,brackets"})
    assert result.table.equals(expected)
    assert set(result.cells["kind"]) == {"brackets"}


def test_load_requires_registered_classes(model_path):
    with pytest.raises(holo.InputError, match=r"'word_order'.*realizer\.custom=module:Class"):
        holo.load(model_path)
    assert not PLUGIN_MODULES & set(sys.modules)
    ERROR_TYPES.register_paths(CUSTOM_SETTINGS["realizer.custom"])
    with pytest.raises(holo.InputError, match=r"'same_initial'.*intension\.custom=module:Class"):
        holo.load(model_path)
    CANDIDATE_FEATURES.register_paths(CUSTOM_SETTINGS["intension.custom"])
    dirty, expected = make_tables()
    assert holo.load(model_path).transform(dirty).equals(expected)
    assert not any(path.encode() in model_path.read_bytes() for path in CUSTOM_SETTINGS.values())


def test_import_paths_in_a_model_file_are_ignored(tmp_path):
    unload_plugins()
    dirty = make_tables()[0]
    checkpoint = holo.clean(dirty, settings=FAST_SETTINGS)._outcome.checkpoint
    checkpoint = replace(checkpoint, settings=checkpoint.settings.with_overrides(CUSTOM_SETTINGS))
    (tmp_path / "model.holo").write_bytes(CLEANER_FORMAT.to_bytes(checkpoint))
    cleaner = holo.load(tmp_path / "model.holo")
    cleaner.transform(dirty)
    cleaner.fit(dirty)
    assert not PLUGIN_MODULES & set(sys.modules)


def test_score_command_accepts_custom_classes(model_path, tmp_path):
    make_tables()[0].to_csv(tmp_path / "batch.csv", index=False)
    arguments = ["score", str(model_path), str(tmp_path / "batch.csv"), "--out", str(tmp_path / "scored")]
    assert CliRunner().invoke(app, arguments).exit_code == 2
    overrides = [f"--set={name}={value}" for name, value in CUSTOM_SETTINGS.items()]
    assert CliRunner().invoke(app, [*arguments, *overrides]).exit_code == 0
    assert pd.read_csv(tmp_path / "scored" / "cells.csv")["kind"].tolist() == ["word_order"] * 16


def test_unpickling_a_model_registers_its_classes(result):
    model = result._outcome.checkpoint.model
    # The copy has no cached instances, whose module another test may have unloaded.
    pickled_model = pickle.dumps(replace(model, realizer=replace(model.realizer)))
    unload_plugins()
    assert pickle.loads(pickled_model).feature_names[-1] in CANDIDATE_FEATURES
    assert "word_order" in ERROR_TYPES


def test_train_script_adds_error_type_with_one_override(tmp_path):
    make_tables()[0].to_csv(tmp_path / "people.csv", index=False)
    data_overrides = ["data.path=people.csv", "data.key=null", "data.rules=null", "data.truth=null"]
    run_overrides = ["tracking.enabled=false", "trainer=none", "hydra.run.dir=output"]
    subprocess.run(
        [
            sys.executable,
            ROOT / "train.py",
            "realizer.custom=word_order:WordOrder",
            *data_overrides,
            *run_overrides,
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, PLUGIN_DIRECTORY]))},
        check=True,
    )
    cells = pd.read_csv(tmp_path / "output" / "cells.csv")
    assert cells["kind"].tolist() == ["word_order"] * len(CORRUPTED_ROWS)


@pytest.mark.parametrize("names", [["typo"], ["swap"], ["missing", "exchange"], DEFAULT_ERROR_TYPES[::-1]])
def test_model_uses_only_selected_error_types(names):
    orders = make_orders(300, 1)
    settings = FAST_SETTINGS | {"realizer.error_types": ",".join(names), "normalization.enabled": False}
    result = holo.clean(orders.dirty, "zip -> city", key="order_id", settings=settings)
    assert list(result.realizer.rates) == [*names, "rewrite"]
    assert np.isfinite(result.realizer.rates.to_numpy()).all()
    assert result._outcome.checkpoint.model.intension_weights.isfinite().all()
    assert names[0] in set(result.cells["kind"])
    assert set(result.cells["kind"]) - {"classifier", "detector"} <= set(names)


def test_model_uses_only_selected_features():
    result = holo.clean(
        make_tables()[0], settings=FAST_SETTINGS | {"intension.features": "trend,pooled_lift"}
    )
    assert result._outcome.checkpoint.model.intension_weights.shape == (3, 2)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("realizer.error_types", "typos", "Did you mean 'typo'"),
        ("realizer.error_types", "", "realizer.error_types is empty"),
        ("realizer.custom", "word_order:Absent", "Cannot load the error type"),
        ("realizer.custom", "word_order:reverse_words", "must be a class"),
        ("intension.features", "trends", "Did you mean 'trend'"),
        ("inference.disabled_adjustments", "source_votes", "Did you mean 'source_vote'"),
    ],
)
def test_invalid_component_setting_is_refused(name, value, message):
    with pytest.raises(holo.InputError, match=message):
        holo.clean(make_tables()[0], settings={name: value})
