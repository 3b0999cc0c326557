"""A model that uses custom classes works in evaluate.py, `holo explain` and `holo.load`."""

import sys
from pathlib import Path
from shutil import copy, copytree

import pandas as pd
import pytest
from sklearn.base import clone
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.datasets.generators import make_people
from holo.intension.candidate_features import CANDIDATE_FEATURES
from holo.matching.scorers import PAIR_SCORERS
from holo.realizer.error_types import ERROR_TYPES

ROOT = Path(__file__).parents[2]
CLEANER_SETTINGS = {"realizer.custom": "word_order:WordOrder", "intension.custom": "same_initial:SameInitial"}
MATCHER_SETTINGS = {"weighing.custom": "capped_scorer:CappedScorer"}
PLUGINS = {"word_order": ERROR_TYPES, "same_initial": CANDIDATE_FEATURES, "capped_scorer": PAIR_SCORERS}
NAMES = pd.Series(["Ada Lovelace", "Grace Hopper", "Edsger Dijkstra", "Barbara Liskov"] * 50)
CLEAN_TABLE = pd.DataFrame({"name": NAMES, "login": NAMES.str[0].str.lower() + NAMES.index.astype(str)})
DIRTY_TABLE = CLEAN_TABLE.assign(name=["Lovelace Ada", *NAMES[1:]])
PEOPLE = make_people(100)[0]


def unload_plugins():
    """Each plugin's module has the name under which its class is registered."""
    for name, registry in PLUGINS.items():
        sys.modules.pop(name, None)
        registry._classes.pop(name, None)


def format_overrides(settings):
    return " ".join(f"{name}={value}" for name, value in settings.items())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of evaluate.py and its configs, with a cleaner and a matcher that use the plugins."""
    directory = tmp_path_factory.mktemp("project")
    copytree(ROOT / "configs", directory / "configs")
    copy(ROOT / "evaluate.py", directory)
    for name, frame in {"logins": DIRTY_TABLE, "people": PEOPLE}.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
        (directory / f"configs/data/{name}.yaml").write_text(f"path: {name}.csv\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "tests/plugins")
        cleaner_settings = CLEANER_SETTINGS | {"trainer.steps": 5, "inference.rounds": 2}
        holo.clean(DIRTY_TABLE, settings=cleaner_settings).save(directory / "cleaner.holo")
        matcher_settings = MATCHER_SETTINGS | {"weighing.scorer": "capped_scorer"}
        holo.dedupe(PEOPLE, settings=matcher_settings).save(directory / "matcher.holo")
        yield directory


@pytest.fixture(autouse=True)
def unloaded_plugins(project):
    unload_plugins()
    yield
    unload_plugins()


@pytest.mark.parametrize(
    ("arguments", "settings", "expected_count"),
    [
        ("data=logins checkpoint=cleaner.holo", CLEANER_SETTINGS, "corrected 1 "),
        ("data=people checkpoint=matcher.holo", MATCHER_SETTINGS, "matched 100 "),
    ],
)
def test_evaluate_registers_custom_classes(run_script, arguments, settings, expected_count):
    command_line = f"evaluate.py {arguments} tracking.enabled=false"
    assert ".custom=module:Class" in run_script(command_line, exit_code=2)
    assert expected_count in " ".join(run_script(f"{command_line} {format_overrides(settings)}").split())


def test_explain_registers_custom_classes(project):
    def run_explain(*options):
        return CliRunner().invoke(app, ["explain", str(project / "matcher.holo"), "0", "1", *options])

    assert "weighing.custom=module:Class" in run_explain().stderr
    assert "only the setting weighing.custom, not 'seed'" in run_explain("--set", "seed=1").stderr
    result = run_explain("--set", format_overrides(MATCHER_SETTINGS))
    assert result.exit_code == 0 and "probability" in result.stdout, result.output


def test_load_registers_custom_classes_of_cleaner(project):
    with pytest.raises(holo.InputError, match=r"realizer\.custom"):
        holo.load(project / "cleaner.holo")
    cleaner = holo.load(project / "cleaner.holo", settings=CLEANER_SETTINGS)
    assert cleaner.transform(DIRTY_TABLE).equals(CLEAN_TABLE)
    unload_plugins()
    assert "word_order" in clone(cleaner).fit(DIRTY_TABLE).realizer_.rates


def test_load_registers_custom_classes_of_matcher(project):
    with pytest.raises(holo.InputError, match=r"weighing\.custom"):
        holo.load(project / "matcher.holo")
    matcher = holo.load(project / "matcher.holo", settings=MATCHER_SETTINGS)
    assert matcher.predict(PEOPLE[:10]).tolist() == matcher.labels_[:10].tolist()
