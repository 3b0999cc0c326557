"""A character n-gram model of each column: the probability of a text as a new value.

P(text) is the product over positions of P(class | preceding classes) P(character | class, preceding
characters). The sequence of character classes is the text's shape.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from torch import Tensor

from holo.intension.hyperparameters import CharacterHyperparameters
from holo.similarity.characters import END_CLASS, PackedStrings, classify_characters, get_class_sizes
from holo.similarity.shapes import TextShapes, pack_prefixes
from holo.tensor_ops import (
    LINEAR_HASH_FACTORS,
    SparseSums,
    concatenate_fields,
    deduplicate_keys,
    gather_rows,
    get_batch_size,
    hash_combine,
    map_parallel,
    segment_argmax,
    segment_sum,
)

_TEXT_BATCH_SIZE = 20_000
_CLASS_COUNT = 256  # above every character class


@dataclass(frozen=True)
class TextScores:
    """Every tensor is [texts]."""

    shape_log_probs: Tensor  # log P(shape)
    novel_log_probs: Tensor  # log P(text | valid value that is new to the column)
    random_text_log_probs: Tensor  # log P(text | random text error)
    typo_template_log_probs: Tensor  # log P(a value that differs in the least likely character, a typo there)
    least_likely_code_points: Tensor


@dataclass(frozen=True)
class NgramCounts:
    """Counts of each symbol after the contexts of one order."""

    symbol_counts: SparseSums  # by hash of context and symbol
    context_counts: SparseSums  # by context: (occurrences, distinct symbols)

    @classmethod
    def from_symbols(cls, contexts: Tensor, symbols: Tensor) -> Self:
        ngrams = hash_combine(contexts, symbols)
        keys, inverse, counts = ngrams.unique(return_inverse=True, return_counts=True)
        context_weights = torch.stack([torch.ones_like(inverse), 1 / counts[inverse]], 1)
        return cls(SparseSums(keys, counts.float()), SparseSums.from_weights(contexts, context_weights))

    def interpolate_probs(
        self, backoff_probs: Tensor, contexts: Tensor, symbols: Tensor, own_counts: Tensor
    ) -> Tensor:
        """Return the Witten-Bell estimate (count + escape * backoff_prob) / (context total + escape).

        escape = 1 + distinct symbols in the context. `own_counts` is 1 for the characters of a training
        text, whose own occurrence is left out, else 0. All tensors are [characters].
        """
        counts = self.symbol_counts[hash_combine(contexts, symbols)] - own_counts
        totals, distinct_counts = self.context_counts[contexts].unbind(1)
        escape_counts = 1 + distinct_counts.round() - own_counts * (counts == 0)
        return (counts + escape_counts * backoff_probs) / (totals - own_counts + escape_counts)


@dataclass(frozen=True)
class CharacterModel:
    shape_ngrams: list[NgramCounts]  # of character classes, lowest order first
    character_ngrams: list[NgramCounts]  # of characters given their class, lowest order first
    unigrams: NgramCounts  # of characters given the column alone

    @classmethod
    def fit(cls, texts: np.ndarray, columns: Tensor, params: CharacterHyperparameters) -> Self:
        characters, classes = _encode_texts(texts, columns.device, params)
        character_columns = gather_rows(columns, characters.text_indices)
        shape_contexts = _hash_shape_contexts(characters, classes, character_columns)
        character_contexts = _hash_character_contexts(
            _get_previous_code_points(characters), classes, character_columns
        )
        return cls(
            [NgramCounts.from_symbols(contexts, classes) for contexts in shape_contexts],
            [NgramCounts.from_symbols(contexts, characters.code_points) for contexts in character_contexts],
            NgramCounts.from_symbols(character_columns, characters.code_points),
        )

    def compute_unigram_probs(
        self, code_points: Tensor, columns: Tensor, params: CharacterHyperparameters
    ) -> Tensor:
        """Return [characters]: P(character | column)."""
        base_probs = params.unigram_base_class_prob / get_class_sizes(classify_characters(code_points))
        return self.unigrams.interpolate_probs(base_probs, columns, code_points, torch.zeros_like(base_probs))

    def score_texts(
        self, texts: np.ndarray, columns: Tensor, is_training_text: Tensor, params: CharacterHyperparameters
    ) -> TextScores:
        """Score `texts`. The own n-grams of those marked by `is_training_text` are left out of the counts."""

        def score_slice(batch: slice) -> TextScores:
            return self._score_batch(texts[batch], columns[batch], is_training_text[batch], params)

        batch_size = get_batch_size(_TEXT_BATCH_SIZE, columns.device)
        batches = [slice(start, start + batch_size) for start in range(0, max(len(texts), 1), batch_size)]
        return concatenate_fields(list(map_parallel(score_slice, batches, columns.device)))

    def _score_batch(
        self, texts: np.ndarray, columns: Tensor, is_training_text: Tensor, params: CharacterHyperparameters
    ) -> TextScores:
        characters, classes = _encode_texts(texts, columns.device, params)
        text_indices, code_points, text_count = characters.text_indices, characters.code_points, len(texts)
        groups = is_training_text.long().add_(columns, alpha=2)
        shapes = TextShapes.from_classes(characters, classes, groups)
        class_probs = self._compute_class_probs(shapes, groups, params)
        character_probs = self._compute_character_probs(characters, classes, groups)
        log_probs = (shapes.expand_to_characters(class_probs, characters) * character_probs).log()
        text_log_probs = segment_sum(log_probs, text_indices, text_count)

        # A wrong character also lowers the probability of the next one, whose context it is.
        next_losses = (math.log(params.typical_character_prob) - log_probs.roll(-1)).clamp(min=0)
        surprisals = (next_losses - log_probs).masked_fill(classes == END_CLASS, -1)
        least_likely_indices = segment_argmax(surprisals, text_indices, text_count)
        template_log_probs = (
            text_log_probs + gather_rows(surprisals, least_likely_indices) - (2 * characters.lengths).log()
        )

        def sum_by_shape(values: Tensor) -> Tensor:
            sums = segment_sum(values, shapes.representatives.text_indices, len(shapes.text_indices))
            return shapes.expand_to_texts(sums)

        # Random text is an equal mixture of this model, random characters in its shapes, and uniform text.
        components = [
            text_log_probs,
            sum_by_shape((class_probs * (1 / get_class_sizes(shapes.classes))).log()),
            characters.lengths * math.log(params.uniform_character_prob),
        ]
        random_log_probs = torch.stack(components).logsumexp(0) - math.log(len(components))
        return TextScores(
            shape_log_probs=sum_by_shape(class_probs.log()),
            novel_log_probs=torch.logaddexp(
                text_log_probs, random_log_probs + math.log(params.random_text_weight)
            ),
            random_text_log_probs=random_log_probs,
            typo_template_log_probs=template_log_probs,
            least_likely_code_points=gather_rows(code_points, least_likely_indices),
        )

    def _compute_class_probs(
        self, shapes: TextShapes, groups: Tensor, params: CharacterHyperparameters
    ) -> Tensor:
        """Return P(class) for the representatives. `groups` is [texts]: 2 * column + is_training_text."""
        characters = shapes.representatives
        groups = gather_rows(gather_rows(groups, shapes.text_indices), characters.text_indices)
        own_counts = (groups & 1).float()
        return _interpolate_orders(
            self.shape_ngrams,
            torch.full_like(own_counts, params.base_class_prob),
            _hash_shape_contexts(characters, shapes.classes, groups >> 1),
            shapes.classes,
            own_counts,
        )

    def _compute_character_probs(self, characters: PackedStrings, classes: Tensor, groups: Tensor) -> Tensor:
        """Return [characters]: P(character | class), computed once per distinct n-gram."""
        groups, previous = gather_rows(groups, characters.text_indices), _get_previous_code_points(characters)
        # The class tells an end marker from a line break.
        keys = classes.add(groups, alpha=_CLASS_COUNT)
        for code_points, factor in zip(
            [characters.code_points, *previous], LINEAR_HASH_FACTORS, strict=False
        ):
            keys.add_(code_points, alpha=factor)
        indices, inverse = deduplicate_keys(keys)
        groups, classes, code_points, *previous = (
            gather_rows(values, indices) for values in (groups, classes, characters.code_points, *previous)
        )
        probs = _interpolate_orders(
            self.character_ngrams,
            1 / get_class_sizes(classes),
            _hash_character_contexts(previous, classes, groups >> 1),
            code_points,
            (groups & 1).float(),
        )
        return gather_rows(probs, inverse)


def _interpolate_orders(
    orders: list[NgramCounts], probs: Tensor, contexts: list[Tensor], symbols: Tensor, own_counts: Tensor
) -> Tensor:
    """Return [characters]: the estimate of the highest order. `probs` backs off the lowest."""
    for ngrams, order_contexts in zip(orders, contexts, strict=True):
        probs = ngrams.interpolate_probs(probs, order_contexts, symbols, own_counts)
    return probs


def _encode_texts(
    texts: np.ndarray, device: torch.device, params: CharacterHyperparameters
) -> tuple[PackedStrings, Tensor]:
    """Return the truncated `texts`, each with an end marker, and the class of each character."""
    characters = pack_prefixes(texts, params.max_scored_length, device, "\n")
    end_indices = characters.lengths.cumsum(0) - 1
    return characters, classify_characters(characters.code_points).index_fill_(0, end_indices, END_CLASS)


def _get_previous_code_points(characters: PackedStrings) -> list[Tensor]:
    """Return the [characters] code points 1, 2 and 3 positions earlier, or -1 before the text."""
    starts, shifted = characters.lengths.cumsum(0) - characters.lengths, [characters.code_points]
    for _ in range(3):
        shifted.append(shifted[-1].roll(1).index_fill_(0, starts, -1))
    return shifted[1:]


def _hash_shape_contexts(characters: PackedStrings, classes: Tensor, columns: Tensor) -> list[Tensor]:
    """Return the [characters] hashes of the last 1, 3 and all classes, which predict the next class."""
    last_class = hash_combine(columns, characters.shift_right(classes, 1))
    last_three_classes = hash_combine(
        last_class, characters.shift_right(classes, 2), characters.shift_right(classes, 3)
    )
    all_classes = hash_combine(
        columns, characters.compute_prefix_sums(hash_combine(classes, characters.positions, 0))
    )
    return [last_class, last_three_classes, all_classes]


def _hash_character_contexts(previous: list[Tensor], classes: Tensor, columns: Tensor) -> list[Tensor]:
    """Return the [characters] hashes of the class with the last 0 to 3 code points."""
    return list(accumulate(previous, hash_combine, initial=hash_combine(columns, classes)))
