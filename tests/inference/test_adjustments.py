"""Switching off the corrections to the posterior."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

import holo
from holo.datasets.generators import make_orders
from holo.inference.adjustments import ADJUSTMENTS, AdjustmentStage, apply_adjustments, parse_adjustment_names

ADJUSTMENT_NAMES = tuple(adjustment.name for adjustment in ADJUSTMENTS)
ORDERS = make_orders(400, 1)
FAST_SETTINGS = {"trainer.steps": 5, "inference.rounds": 1}
LABELLED_ROWS = list(range(30))


def flag_rare_status(rows):
    return pd.DataFrame({"status": 0.9 * (rows["status"] == ORDERS.clean["status"].value_counts().index[-1])})


def make_batch():
    """Return the training table, in which some unlabelled rows have other rows' values or unseen ones."""
    batch, columns = ORDERS.dirty.copy(), ["state", "category", "customer"]
    batch.loc[100:119, columns] = ORDERS.clean.loc[200:219, columns].to_numpy()
    batch.loc[120:123, ["customer", "customer_id", "status"]] += "s"
    return batch


def fit_cleaner(disabled_names):
    labels = ORDERS.clean.iloc[LABELLED_ROWS].assign(_row=LABELLED_ROWS)
    settings = FAST_SETTINGS | {"inference.disabled_adjustments": disabled_names}
    return holo.Cleaner("zip -> city", key="order_id", detectors=[flag_rare_status], settings=settings).fit(
        ORDERS.dirty, labels=labels
    )


def get_log_odds(result):
    """Return the unrounded log odds of an error for each uncertain cell."""
    return result._outcome.scores.predictions.p_error.logit().tolist()


def assert_labels_are_applied(table):
    assert not ORDERS.dirty.iloc[LABELLED_ROWS].equals(ORDERS.clean.iloc[LABELLED_ROWS])
    assert table.iloc[LABELLED_ROWS].equals(ORDERS.clean.iloc[LABELLED_ROWS])


@pytest.fixture(scope="module")
def cleaner():
    return fit_cleaner("")


@pytest.mark.parametrize("name", ADJUSTMENT_NAMES)
def test_each_adjustment_can_be_disabled(cleaner, name, monkeypatch):
    default_result, checkpoint = cleaner.inspect(make_batch()), cleaner.checkpoint_
    model = replace(checkpoint.model, disabled_adjustments=(name,))
    monkeypatch.setattr(cleaner, "checkpoint_", replace(checkpoint, model=model))
    result = cleaner.inspect(make_batch())
    assert_labels_are_applied(result.table)
    assert result.posterior["probability"].between(0, 1).all()
    # These two need sources and a reference table, and have their own tests.
    if name not in ("source_vote", "external_predictions"):
        assert get_log_odds(result) != get_log_odds(default_result)


def test_source_vote_can_be_disabled():
    rng = np.random.default_rng(0)
    flights, sources = np.divmod(np.arange(360), 6)
    gates = np.where(rng.random(360) < 0.1 * sources, rng.integers(40, size=360), flights % 40)
    claims = pd.DataFrame({"flight": flights, "feed": sources, "gate": gates}).astype(str).radd("x")
    default_result, ablated_result = (
        holo.clean(
            claims,
            "flight -> gate",
            source="feed",
            settings=FAST_SETTINGS | {"inference.disabled_adjustments": names},
        )
        for names in ("", "source_vote")
    )
    assert not ablated_result.posterior.equals(default_result.posterior)


def test_external_predictions_can_be_disabled():
    reference = ORDERS.clean[["zip", "city", "state"]].drop_duplicates()
    default_result, ablated_result = (
        holo.clean(
            ORDERS.dirty,
            key="order_id",
            reference=reference,
            settings=FAST_SETTINGS | {"inference.disabled_adjustments": names},
        )
        for names in ("", "external_predictions")
    )
    assert (ablated_result.cells["kind"] == "reference").sum() < (
        default_result.cells["kind"] == "reference"
    ).sum()


def test_config_disables_all_adjustments_in_saved_model(tmp_path):
    config = OmegaConf.load(Path(__file__).parents[2] / "configs/inference/no_adjustments.yaml")
    assert parse_adjustment_names(config.disabled_adjustments) == ADJUSTMENT_NAMES
    fit_cleaner(config.disabled_adjustments).save(tmp_path / "model.holo")
    loaded_cleaner = holo.load(tmp_path / "model.holo", detectors=[flag_rare_status])
    assert loaded_cleaner.checkpoint_.model.disabled_adjustments == ADJUSTMENT_NAMES
    assert_labels_are_applied(loaded_cleaner.transform(ORDERS.dirty))


def test_stage_runs_enabled_adjustments_in_list_order():
    functions = {name: lambda calls, name=name: [*calls, name] for name in reversed(ADJUSTMENT_NAMES)}
    calls = []
    for stage in AdjustmentStage:
        calls = apply_adjustments(stage, {"source_vote"}, calls, functions)
    assert calls == [name for name in ADJUSTMENT_NAMES if name != "source_vote"]
