"""Overridden hyperparameters change the results, and are used by a saved model."""

import pytest

import holo
from holo.datasets.generators import make_orders

ORDERS = make_orders(300, 1)
FAST_SETTINGS = {"trainer.steps": 5, "inference.rounds": 1}


def fit_cleaner(overrides):
    reference = ORDERS.clean[["zip", "city"]].drop_duplicates()
    return holo.Cleaner(key="order_id", reference=reference, settings=FAST_SETTINGS | overrides).fit(
        ORDERS.dirty
    )


def predict_error_probs(cleaner):
    """Return the unrounded `p_error` of each uncertain cell in a batch with new misspellings of `city`."""
    batch = ORDERS.dirty.copy()
    batch.loc[::30, "city"] = ORDERS.clean["city"][::30] + "x"
    return cleaner.inspect(batch)._outcome.scores.predictions.p_error.tolist()


@pytest.fixture(scope="module")
def default_error_probs():
    return predict_error_probs(fit_cleaner({}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("inference.hyperparameters.smoothing.new_entity_rate", 0.1),
        ("intension.hyperparameters.contexts.max_abs_log_lift", 1.0),
        ("realizer.hyperparameters.typos.extra_edit_penalty", 4.0),
        ("supervision.hyperparameters.misspelling_weight", 0.5),
    ],
)
def test_override_changes_the_result_and_is_saved(default_error_probs, name, value, tmp_path):
    cleaner = fit_cleaner({name: value})
    error_probs = predict_error_probs(cleaner)
    assert error_probs != default_error_probs
    cleaner.save(tmp_path / "model.holo")
    loaded = holo.load(tmp_path / "model.holo")
    assert loaded.checkpoint_.settings.to_flat_dict()[name] == value
    assert predict_error_probs(loaded) == error_probs
