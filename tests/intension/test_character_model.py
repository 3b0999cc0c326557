import numpy as np
import pytest
import torch

from holo.intension.character_model import (
    CharacterModel,
    _encode_texts,
    _get_previous_code_points,
    _hash_character_contexts,
)
from holo.intension.hyperparameters import CharacterHyperparameters

CPU = torch.device("cpu")


def test_character_model_is_normalised_and_prefers_column_format():
    codes = np.array([f"AB-{number}" for number in range(100, 400, 7)], object)
    model = CharacterModel.fit(codes, torch.zeros(len(codes), dtype=torch.long), CharacterHyperparameters())
    texts = np.array([f"AB-1{digit}" for digit in range(10)], object)
    column, own_counts = torch.zeros(10, dtype=torch.long), torch.zeros(10)
    characters, classes = _encode_texts(texts, CPU, CharacterHyperparameters())
    is_last, probs = characters.positions == 4, torch.full((10,), 0.1)
    all_contexts = _hash_character_contexts(_get_previous_code_points(characters), classes, classes * 0)
    for ngrams, contexts in zip(model.character_ngrams, all_contexts, strict=True):
        probs = ngrams.interpolate_probs(
            probs, contexts[is_last], characters.code_points[is_last], own_counts
        )
    assert probs.sum().item() == pytest.approx(1)

    scores = model.score_texts(
        np.array(["AB-255", "AB-2x5", "hello!"], object),
        column[:3],
        own_counts[:3] > 0,
        CharacterHyperparameters(),
    )
    assert scores.novel_log_probs[0] > scores.novel_log_probs[1] + 5
    assert chr(scores.least_likely_code_points[1]) == "x"
    assert (
        scores.random_text_log_probs[0] < scores.novel_log_probs[0]
        and scores.random_text_log_probs[2] > scores.novel_log_probs[2]
    )
