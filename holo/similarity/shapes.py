"""Group texts by shape, the sequence of their character classes, so that work is done once per shape."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from holo.similarity.characters import PackedStrings, get_text_lengths
from holo.tensor_ops import (
    LINEAR_HASH_FACTORS,
    deduplicate_keys,
    expand_segments,
    gather_rows,
    hash_combine,
)


def pack_prefixes(
    texts: np.ndarray, max_length: int, device: torch.device, suffix: str = ""
) -> PackedStrings:
    """Pack the first `max_length` characters of each text, followed by `suffix`."""
    strings, lengths = texts.tolist(), get_text_lengths(texts)
    for index in np.flatnonzero(lengths > max_length).tolist():
        strings[index] = strings[index][:max_length]
    packed_lengths = torch.as_tensor(lengths.clip(max=max_length) + len(suffix), device=device)
    return PackedStrings.from_joined(suffix.join([*strings, ""]), packed_lengths, device)


def sum_by_text(characters: PackedStrings, values: Tensor) -> Tensor:
    """Return [texts]: the sum of the [characters] integer `values`, modulo 2^64."""
    sums = torch.nn.functional.pad(values.cumsum(0), (1, 0))
    return gather_rows(sums, torch.nn.functional.pad(characters.lengths.cumsum(0), (1, 0))).diff()


def get_position_factors(characters: PackedStrings, shift: int = 0) -> Tensor:
    """Return [characters]: a random 64-bit number that depends only on the position plus `shift`."""
    length = int(characters.lengths.max()) if len(characters.lengths) else 0
    positions = torch.arange(shift, shift + length, device=characters.lengths.device)
    return gather_rows(hash_combine(positions, 1, 2), characters.positions)


def hash_sequences(characters: PackedStrings, symbols: Tensor) -> Tensor:
    """Return [texts]: a hash of each text's sequence of the non-negative [characters] `symbols`."""
    factors = get_position_factors(characters)
    return sum_by_text(characters, factors.addcmul_(factors, symbols))


@dataclass(frozen=True)
class TextShapes:
    """One representative text for each distinct shape."""

    representatives: PackedStrings
    classes: Tensor  # of the characters of `representatives`
    text_indices: Tensor  # [shapes]: the index of each representative among all texts
    shape_indices: Tensor  # [texts]

    @classmethod
    def from_classes(cls, characters: PackedStrings, classes: Tensor, groups: Tensor | None = None) -> Self:
        """Texts share a shape if they have the same [characters] `classes` and the same [texts] `groups`."""
        keys = hash_sequences(characters, classes)
        if groups is not None:
            keys.add_(groups, alpha=LINEAR_HASH_FACTORS[0])
        text_indices, shape_indices = deduplicate_keys(keys)
        lengths = gather_rows(characters.lengths, text_indices)
        shapes, positions = expand_segments(lengths)
        starts = gather_rows(characters.lengths.cumsum(0), text_indices) - lengths
        indices = gather_rows(starts, shapes) + positions
        representatives = PackedStrings(
            gather_rows(characters.code_points, indices), lengths, shapes, positions
        )
        return cls(representatives, gather_rows(classes, indices), text_indices, shape_indices)

    def expand_to_texts(self, values: Tensor) -> Tensor:
        """Return [texts, ...] for the [shapes, ...] `values`."""
        return gather_rows(values, self.shape_indices)

    def expand_to_characters(self, values: Tensor, characters: PackedStrings) -> Tensor:
        """Return one of `values`, which follow `representatives`, for each of all `characters`."""
        lengths = self.representatives.lengths
        starts = gather_rows(self.expand_to_texts(lengths.cumsum(0) - lengths), characters.text_indices)
        return gather_rows(values, starts.add_(characters.positions))
