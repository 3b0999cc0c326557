import pandas as pd
import pytest

import holo
from holo.datasets.generators import make_people


@pytest.fixture(scope="session")
def people():
    """A table with duplicates and households, and the entity id of each row."""
    return make_people(600, seed=1)


@pytest.fixture(scope="session")
def dedupe_result(people):
    return holo.dedupe(people[0], progress=False)


@pytest.fixture(scope="session")
def linkage_tables(people):
    """Two (table, entity ids) pairs: the first and the second row of each entity."""
    table, entity_ids = people
    occurrences = pd.Series(entity_ids).groupby(entity_ids).cumcount().to_numpy()
    return [
        (table[occurrences == occurrence].reset_index(drop=True), entity_ids[occurrences == occurrence])
        for occurrence in (0, 1)
    ]
