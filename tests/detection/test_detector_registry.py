"""Detectors that implement `CellDetector`, and the names that a model file stores for them."""

import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

import holo
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.datasets.generators import make_orders
from holo.detection.detectors import DETECTORS
from holo.detection.features import DetectorLevel, DetectorOutput

SETTINGS = {"trainer.steps": 5, "inference.rounds": 1, "detection.steps": 10}
MODULE_NAME = "user_detectors"
IMPORT_PATH = f"{MODULE_NAME}:SentinelDetector"


@pytest.fixture(autouse=True)
def user_module(monkeypatch):
    """Make the user's module importable, and restore the registry afterwards."""
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(DETECTORS, "_classes", dict(DETECTORS._classes))
    yield
    sys.modules.pop(MODULE_NAME, None)


@pytest.fixture(scope="module")
def orders():
    return make_orders(150, 1).dirty.drop(columns="order_id")


@pytest.fixture(scope="module")
def default_model_path(orders, tmp_path_factory):
    path = tmp_path_factory.mktemp("cleaner") / "model.holo"
    holo.clean(orders, settings=SETTINGS, progress=False).save(path)
    return path


def assert_sentinels_flagged(result, orders):
    flagged_cells = result.detections.query("sentinel")
    assert len(flagged_cells) == (orders == "1").sum().sum() > 0


@pytest.mark.parametrize("route", ["argument", "setting", "registry"])
def test_detector_class_runs_in_fit_and_in_saved_model(orders, tmp_path, route):
    detector_class = import_module(MODULE_NAME).SentinelDetector
    if route == "registry":
        DETECTORS.register_class(detector_class)
    result = holo.clean(
        orders,
        detectors=[detector_class] if route == "argument" else [],
        settings=SETTINGS | {"detection.custom": IMPORT_PATH if route == "setting" else ""},
        progress=False,
    )
    assert_sentinels_flagged(result, orders)
    result.save(tmp_path / "model.holo")
    cleaner = holo.load(tmp_path / "model.holo", detectors=[IMPORT_PATH])
    assert "flag:sentinel" in cleaner.checkpoint_.detection_model.classifier.network.feature_names
    assert_sentinels_flagged(cleaner.inspect(orders), orders)


def test_model_with_unregistered_detector_raises_and_imports_nothing(orders, tmp_path):
    DETECTORS.register_class(import_module(MODULE_NAME).SentinelDetector)
    holo.clean(orders, settings=SETTINGS, progress=False).save(tmp_path / "model.holo")
    del DETECTORS._classes["sentinel"], sys.modules[MODULE_NAME]
    with pytest.raises(holo.InputError, match=r"'sentinel'.*detection\.custom=module:Class"):
        holo.load(tmp_path / "model.holo").inspect(orders)
    assert MODULE_NAME not in sys.modules


def test_registering_detector_does_not_change_stored_model(orders, default_model_path):
    expected = holo.load(default_model_path).inspect(orders).detections
    DETECTORS.register_class(import_module(MODULE_NAME).SentinelDetector)
    pd.testing.assert_frame_equal(holo.load(default_model_path).inspect(orders).detections, expected)


def test_classifier_inputs_follow_stored_feature_names(orders, default_model_path):
    run = holo.load(default_model_path).inspect(orders)._outcome.detector_predictions.detection_run
    all_features = run.features.compute_cell_features(run.suspect_cells)
    names = ("flag:pattern", "log_frequency")
    selected_features = run.features.compute_cell_features(run.suspect_cells, names).features
    column_indices = [all_features.feature_names.index(name) for name in names]
    assert selected_features.equal(all_features.features[:, column_indices])


def test_unknown_stored_feature_name_raises(orders, default_model_path, tmp_path):
    checkpoint = holo.load(default_model_path).checkpoint_
    classifier = checkpoint.detection_model.classifier
    classifier = replace(classifier, network=replace(classifier.network, feature_names=("new_feature",)))
    checkpoint = replace(
        checkpoint, detection_model=replace(checkpoint.detection_model, classifier=classifier)
    )
    (tmp_path / "model.holo").write_bytes(CLEANER_FORMAT.to_bytes(checkpoint))
    with pytest.raises(holo.InputError, match=r"'new_feature'.*Upgrade holo"):
        _ = holo.load(tmp_path / "model.holo").inspect(orders).detections


def test_detector_output_with_wrong_shape_raises(orders):
    class WrongLevelDetector:
        name, level = "wrong_level", DetectorLevel.ROW

        def detect_errors(self, inputs):
            return DetectorOutput(inputs.features.is_missing)

    with pytest.raises(holo.InputError, match=r"'wrong_level'.*flags of shape"):
        holo.clean(orders[:40], detectors=[WrongLevelDetector], settings=SETTINGS, progress=False)
