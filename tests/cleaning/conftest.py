import pytest

import holo
from holo.datasets.generators import make_orders


@pytest.fixture(scope="session")
def fast_settings():
    return {"trainer.steps": 5, "inference.rounds": 2}


@pytest.fixture(scope="session")
def orders():
    return make_orders(400, 1)


@pytest.fixture(scope="session")
def result(orders, fast_settings):
    return holo.clean(orders.dirty, key="order_id", settings=fast_settings)


@pytest.fixture(scope="session")
def model_file(result, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.holo"
    result.save(path)
    return path


@pytest.fixture
def cleaner(model_file):
    return holo.load(model_file)


@pytest.fixture
def typo_rows(orders):
    """A new row with one letter deleted from its product, and the correct row."""
    expected = orders.clean[:1].assign(order_id="SO-20000", quantity="2", ordered_on="2025-01-03")
    return expected.assign(product=expected["product"].str.slice_replace(3, 4, "")), expected
