import numpy as np
import pytest

import holo
from holo.datasets.generators import make_orders


@pytest.fixture(scope="session")
def clean_quickly():
    def run_clean(frame, settings=None, **options):
        fast_settings = {"trainer.steps": 5, "inference.rounds": 2, "detection.steps": 10}
        return holo.clean(frame, settings=fast_settings | (settings or {}), progress=False, **options)

    return run_clean


@pytest.fixture(scope="session")
def parcels():
    """Dirty and clean orders, with random errors and two systematic errors that only labels reveal."""
    example, rng = make_orders(500, 3), np.random.default_rng(3)
    clean = example.clean.assign(
        grams=rng.integers(200, 4000, 500).astype(str),
        courier=rng.choice(["Ann", "Bo", "O'Neil"], 500, p=[0.48, 0.48, 0.04]),
    )
    dirty = example.dirty.assign(grams=clean["grams"] + " g", courier=clean["courier"].str.replace("'", "''"))
    return dirty, clean
