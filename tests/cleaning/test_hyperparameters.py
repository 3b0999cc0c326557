"""A hyperparameter override changes the result, both in the fit and after the model is saved and loaded."""

from dataclasses import replace

import pytest

import holo

OVERRIDES = {
    "detection.hyperparameters.outliers.max_z_score": 1.0,
    "detection.hyperparameters.calibration.max_probability": 0.4,
    "decision.hyperparameters.min_cited_fraction": 1.0,
    "drift.hyperparameters.min_drifted_cells": 101,
}


@pytest.fixture(scope="module")
def tuned_result(orders, fast_settings):
    return holo.clean(orders.dirty, key="order_id", settings=fast_settings | OVERRIDES)


@pytest.fixture
def tuned_cleaner(tuned_result, tmp_path):
    tuned_result.save(tmp_path / "model.holo")
    return holo.load(tmp_path / "model.holo")


def test_overrides_are_saved_with_the_model(tuned_cleaner):
    assert OVERRIDES.items() <= tuned_cleaner.checkpoint_.settings.to_flat_dict().items()


def test_detection_overrides_change_flags(orders, result, tuned_result, tuned_cleaner):
    assert result.detections["classifier"].any()
    for tuned in (tuned_result, tuned_cleaner.inspect(orders.dirty)):
        assert tuned.detections["gaussian"].sum() > result.detections["gaussian"].sum()
        assert not tuned.detections["classifier"].any()


def test_decision_override_changes_reasons(orders, result, tuned_result, tuned_cleaner):
    for tuned in (tuned_result, tuned_cleaner.inspect(orders.dirty)):
        repairs = result.cells.query("action == 'repaired'").merge(tuned.cells, on=["row", "column"])
        assert (repairs["reason_x"] != repairs["reason_y"]).any()


def test_drift_override_ignores_small_batch(orders, cleaner, tuned_cleaner):
    batch = orders.dirty[:100].assign(city="")
    with pytest.warns(holo.DriftWarning):
        assert cleaner.inspect(batch).drift
    assert tuned_cleaner.inspect(batch).drift == []


def test_question_override_changes_selected_rows(result):
    outcome = result._outcome
    settings = outcome.checkpoint.settings.with_overrides({"questions.hyperparameters.max_candidate_rows": 5})
    tuned = replace(outcome, checkpoint=replace(outcome.checkpoint, settings=settings))
    assert 0 < len(tuned.questions[0]) < len(outcome.questions[0])
