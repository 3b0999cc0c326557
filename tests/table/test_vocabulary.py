import pickle

import numpy as np
import pyarrow as pa
import pytest

from holo.table import vocabulary as vocabulary_module
from holo.table.formats import ValueFormat
from holo.table.vocabulary import Vocabulary


@pytest.mark.parametrize("max_recent_values", [3, 1024])
def test_branching_extensions_equal_a_dictionary(monkeypatch, max_recent_values):
    monkeypatch.setattr(vocabulary_module, "_MAX_RECENT_VALUES", max_recent_values)
    rng, formats = np.random.default_rng(0), [ValueFormat(), ValueFormat(kind="number"), ValueFormat()]
    versions = [(Vocabulary.from_columns("abc", formats), {})]
    for _ in range(150):
        vocabulary, expected = versions[-rng.integers(1, min(len(versions), 3) + 1)]
        expected = dict(expected)
        cells = {
            column: [str(number or "") for number in rng.integers(80, size=rng.choice([0, 1, 1, 6]))]
            for column in rng.permutation(3).tolist()
        }
        arrays = {column: pa.array(texts, pa.large_string()) for column, texts in cells.items()}
        vocabulary, codes = vocabulary.encode_columns(arrays)
        for column, texts in cells.items():
            expected_codes = [expected.setdefault((column, text), len(expected)) for text in texts]
            assert codes[column].tolist() == expected_codes
        if rng.random() < 0.1:
            vocabulary = pickle.loads(pickle.dumps(vocabulary))
        versions.append((vocabulary, expected))
    for vocabulary, expected in versions:
        assert list(zip(vocabulary.column_indices, vocabulary.texts, strict=True)) == list(expected)
        assert vocabulary.is_blank.tolist() == [not text for _, text in expected]
        np.testing.assert_array_equal(vocabulary.numbers, [float(text or "nan") for _, text in expected])
        for column, codes in enumerate(vocabulary.codes_by_column):
            assert codes.tolist() == [code for key, code in expected.items() if key[0] == column]
