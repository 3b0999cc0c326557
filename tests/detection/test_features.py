from types import SimpleNamespace

import numpy as np
import torch

from holo.detection import features
from holo.detection.features import DetectorFeatures
from holo.similarity.characters import PackedStrings


def hash_bigrams(texts):
    model = SimpleNamespace(vocabulary=SimpleNamespace(texts=np.array(texts, object)))
    codes = torch.arange(len(texts))
    inputs = SimpleNamespace(batch=SimpleNamespace(scorer=SimpleNamespace(model=model)), distinct_codes=codes)
    return DetectorFeatures._hash_bigrams(inputs, codes)


def test_bigrams_of_long_text_are_computed_from_its_ends(monkeypatch):
    texts = ["", "a", *(("aB3 é-" * 9)[:length] for length in range(20, 30)), "Ab 1" * 900_000]
    character_counts, from_texts = [], PackedStrings.from_texts

    def count_characters(packed_texts, device):
        character_counts.append(sum(map(len, packed_texts)))
        return from_texts(packed_texts, device)

    with monkeypatch.context() as patch:
        patch.setattr(features, "get_text_lengths", lambda values: np.zeros(len(values)))  # none is shortened
        expected = hash_bigrams([text[:4000] for text in texts])
    monkeypatch.setattr(PackedStrings, "from_texts", count_characters)
    assert hash_bigrams(texts).equal(expected)
    assert sum(character_counts) < 400
