import numpy as np
import pyarrow as pa
import pytest

from holo.intension.hyperparameters import MissingnessHyperparameters
from holo.intension.missingness import PlaceholderPatterns, find_placeholders
from holo.table.table import Table
from holo.table.vocabulary import build_vocabulary


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([*map(str, range(18, 80)), "N/A", "?", "9999", "9999", "-1", "-1"], {"N/A", "?", "9999", "-1"}),
        ([*map(str, range(-20, 120)), "99", "-1"], set()),
        (["US", "DE", "FR", "NA"] * 20, set()),
        (
            ["Chicago", "Boston"] * 40 + ["NA", "-", "unknown"] + ["00000"] * 6,
            {"NA", "-", "unknown", "00000"},
        ),
        (["Nan", "Nat", "Maria", "Omar"] * 5, set()),
    ],
)
def test_find_placeholders_excludes_valid_values(cells, expected):
    vocabulary, codes = build_vocabulary(Table(("a",), (pa.array(cells, pa.large_string()),)))
    is_placeholder = find_placeholders(
        vocabulary,
        PlaceholderPatterns.from_vocabulary(vocabulary),
        np.bincount(codes[:, 0]),
        np.zeros(len(vocabulary), bool),
        MissingnessHyperparameters(),
    )
    assert set(vocabulary.texts[is_placeholder]) == expected
