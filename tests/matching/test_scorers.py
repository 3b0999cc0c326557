"""A user's comparison and pair scorer: in Python, through settings, and in a saved model."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from shutil import copytree

import pandas as pd
import pytest
import torch
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf, open_dict
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.experiments.jobs import run_training
from holo.matching.column_types import COMPARISONS, Comparison
from holo.matching.model_format import MATCHER_FORMAT
from holo.matching.scorers import PAIR_SCORERS, DefaultPairScorer

MODULE_NAME = "user_components"
IMPORT_PATHS = f"{MODULE_NAME}:TagComparison,{MODULE_NAME}:MeanScorer"
SETTINGS = {"weighing.custom": IMPORT_PATHS, "weighing.scorer": "mean"}


@pytest.fixture(autouse=True)
def user_module(monkeypatch):
    """Make the user's module importable, and restore the registries afterwards."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    for registry in (COMPARISONS, PAIR_SCORERS):
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    yield
    sys.modules.pop(MODULE_NAME, None)


@pytest.fixture(scope="module")
def table(people):
    """People with a tag that identifies each person."""
    frame, person_ids = people
    return frame.assign(tag=[f"#p{person_id}" for person_id in person_ids])[:200]


@pytest.fixture
def model_path(table, tmp_path):
    """A model that uses both classes, in a process that has not loaded them."""
    holo.dedupe(table, settings=SETTINGS, progress=False).save(tmp_path / "model.holo")
    del COMPARISONS._classes["tag"], PAIR_SCORERS._classes["mean"], sys.modules[MODULE_NAME]
    return tmp_path / "model.holo"


def assert_components_used(explanation):
    terms = explanation.set_index("field")
    assert terms.loc["tag", ["kind", "similarity"]].tolist() == ["tag", 0.25]
    assert terms.loc["tag", "left"].startswith("#P")
    assert terms["weight"].sum() == pytest.approx(30 * (terms["similarity"].mean() - 0.7), abs=1e-3)


def test_registered_classes_are_selected_by_name(table):
    module = import_module(MODULE_NAME)
    COMPARISONS.register_class(module.TagComparison)
    PAIR_SCORERS.register_class(module.MeanScorer)
    labels = pd.DataFrame({"left_row": [0], "right_row": [2], "match": ["yes"]})
    result = holo.dedupe(
        table, labels, types={"tag": "tag"}, settings={"weighing.scorer": "mean"}, progress=False
    )
    assert_components_used(result.explain(0, 1))
    assert result.clusters["cluster"][0] == result.clusters["cluster"][2]
    assert len(result.questions) == 50


def test_comparison_detects_columns_only_in_runs_that_list_it(table):
    assert_components_used(holo.dedupe(table, settings=SETTINGS, progress=False).explain(0, 1))
    assert holo.dedupe(table, progress=False).kinds["tag"] != "tag"


def test_custom_scorer_links_tables(linkage_tables):
    (left_table, left_ids), (right_table, right_ids) = linkage_tables
    result = holo.link(left_table, right_table, settings=SETTINGS, progress=False)
    is_correct = left_ids[result.matches["left_row"]] == right_ids[result.matches["right_row"]]
    assert result.shape == "one-to-one"
    assert is_correct.sum() > 0.8 * len(right_table)


def test_subclass_of_default_scorer_overrides_prediction(table, tmp_path):
    @PAIR_SCORERS.register_class
    class RejectingScorer(DefaultPairScorer):
        name = "rejecting"

        def predict_log_odds(self, fitted, pairs):
            return super().predict_log_odds(fitted, pairs).clamp(max=-5)

    result = holo.dedupe(table, settings={"weighing.scorer": "rejecting"}, progress=False)
    assert result.counts["duplicates"] == 0
    result.save(tmp_path / "model.holo")
    assert holo.load(tmp_path / "model.holo").inspect(table[:5])["is_new"].all()


def test_saved_model_scores_and_explains_with_custom_argument(table, model_path):
    matcher = holo.Matcher.load(model_path, custom=IMPORT_PATHS)
    assert_components_used(matcher.explain(0, 1))
    assert matcher.predict(table[:20]).tolist() == matcher.labels_[:20].tolist()


def test_score_command_loads_classes_from_setting(table, model_path, tmp_path):
    table[:20].to_csv(tmp_path / "new.csv", index=False)
    arguments = ["score", str(model_path), str(tmp_path / "new.csv"), "--out", str(tmp_path / "scored")]
    assert CliRunner().invoke(app, arguments).exit_code != 0
    result = CliRunner().invoke(app, [*arguments, "--set", f"weighing.custom={IMPORT_PATHS}"])
    assert result.exit_code == 0, result.output
    assert not pd.read_csv(tmp_path / "scored/clusters.csv")["is_new"].any()


def test_model_file_never_causes_import(model_path):
    checkpoint = MATCHER_FORMAT.read_file(model_path, torch.device("cpu"))
    assert checkpoint.settings.weighing.custom == ""
    model_path.write_bytes(
        MATCHER_FORMAT.to_bytes(replace(checkpoint, settings=checkpoint.settings.with_overrides(SETTINGS)))
    )
    with pytest.raises(holo.InputError, match=r"comparison 'tag'.*weighing\.custom=module:Class"):
        holo.load(model_path)
    assert MODULE_NAME not in sys.modules
    with pytest.raises(holo.InputError, match="pair scorer 'mean'"):
        holo.Matcher.load(model_path, custom=f"{MODULE_NAME}:TagComparison")


def test_hydra_config_group_swaps_components(table, tmp_path, monkeypatch):
    config_directory = copytree(Path(__file__).parents[2] / "configs", tmp_path / "configs")
    (config_directory / "matching/mean.yaml").write_text(
        f"weighing:\n  scorer: mean\n  custom: {IMPORT_PATHS}\n"
    )
    (config_directory / "data/people.yaml").write_text("task: dedupe\npath: people.csv\n")
    monkeypatch.chdir(tmp_path)
    table.to_csv("people.csv", index=False)
    with initialize_config_dir(str(config_directory), version_base="1.3"):
        config = compose(
            "train", ["data=people", "matching=mean", "tracking.enabled=false"], return_hydra_config=True
        )
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    HydraConfig.instance().set_config(config)
    with open_dict(config):
        del config["hydra"]
    run_training(OmegaConf.to_object(config), tmp_path / "output")
    assert_components_used(holo.load(tmp_path / "output").explain(0, 1))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weighing.scorer": "felegi_sunter"}, "Did you mean 'fellegi_sunter'"),
        ({"weighing.custom": "no_such_module:Scorer"}, "Cannot load the comparison or pair scorer"),
        ({"weighing.custom": "pathlib:Path"}, "neither a subclass of Comparison"),
    ],
)
def test_invalid_component_setting_raises(table, settings, message):
    with pytest.raises(holo.InputError, match=message):
        holo.dedupe(table, settings=settings, progress=False)


def test_similarity_with_wrong_shape_raises(table):
    @COMPARISONS.register_class
    class ScalarComparison(Comparison):
        name = "scalar"

        def compute_similarity(self, column, left_codes, right_codes):
            return 0.5

    with pytest.raises(holo.InputError, match="'scalar' must return a tensor of shape"):
        holo.dedupe(table, types={"tag": "scalar"}, progress=False)
