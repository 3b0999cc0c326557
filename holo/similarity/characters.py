"""Character classes, case folding, and texts packed into one tensor of code points."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from holo.tensor_ops import arange_like, expand_segments, factorize_keys, gather_rows

# Character classes. An ASCII character that is neither a letter nor a digit is its own class, below 128.
END_CLASS, DIGIT_CLASS, LOWERCASE_CLASS, UPPERCASE_CLASS, OTHER_LETTER_CLASS, OTHER_SYMBOL_CLASS = range(
    128, 134
)
_IRREGULAR_SPACE_PATTERN = r"[\s\pZ]{2,}|[^\S ]|[^\PZ ]"  # skips single spaces, which are slow to replace
# The approximate number of characters in each class.
_CLASS_SIZES = [1.0] * 129 + [10.0, 26.0, 26.0, 200.0, 200.0]


def _classify_character(character: str) -> int:
    if not character.isascii():
        return OTHER_LETTER_CLASS if character.isalpha() else OTHER_SYMBOL_CLASS
    if character.isalpha():
        return LOWERCASE_CLASS if character.islower() else UPPERCASE_CLASS
    return DIGIT_CLASS if character.isdigit() else ord(character)


def classify_characters(code_points: Tensor) -> Tensor:
    alphabet, symbols = factorize_keys(code_points)
    return gather_rows(
        code_points.new_tensor([_classify_character(chr(code_point)) for code_point in alphabet.tolist()]),
        symbols,
    )


def get_class_sizes(classes: Tensor) -> Tensor:
    """Return the approximate number of characters in each of `classes`."""
    return gather_rows(torch.tensor(_CLASS_SIZES, device=classes.device), classes)


def get_text_lengths(texts: np.ndarray) -> np.ndarray:
    return np.fromiter(map(len, texts), np.int64, len(texts))


def fold_case_and_spacing(texts: np.ndarray) -> np.ndarray:
    """Normalize `texts` to NFC and lowercase, and collapse and trim their whitespace."""
    lowercase = pc.utf8_lower(pc.utf8_normalize(pa.array(texts, pa.large_string()), "NFC"))
    return pc.utf8_trim(pc.replace_substring_regex(lowercase, _IRREGULAR_SPACE_PATTERN, " "), " ").to_numpy(
        False
    )


@dataclass(frozen=True)
class PackedStrings:
    """Concatenated texts."""

    code_points: Tensor  # [characters]
    lengths: Tensor  # [texts]
    text_indices: Tensor  # [characters]: the text that contains each character
    positions: Tensor  # [characters]: the offset in that text

    @classmethod
    def from_texts(cls, texts: np.ndarray, device: torch.device) -> Self:
        return cls.from_joined("".join(texts), torch.from_numpy(get_text_lengths(texts)), device)

    @classmethod
    def from_joined(cls, joined: str, lengths: Tensor, device: torch.device) -> Self:
        """Split `joined` into texts of `lengths`."""
        code_points = np.frombuffer(joined.encode("utf-32-le"), np.int32).astype(np.int64)
        lengths = lengths.to(device)
        return cls(torch.as_tensor(code_points, device=device), lengths, *expand_segments(lengths))

    @cached_property
    def character_classes(self) -> Tensor:
        return classify_characters(self.code_points)

    def shift_right(self, values: Tensor, steps: int) -> Tensor:
        """Return, for each character, the value `steps` positions earlier in its text, or -1."""
        return values.roll(steps).masked_fill(self.positions < steps, -1)

    def compute_prefix_sums(self, values: Tensor) -> Tensor:
        """Return, for each character, the sum of `values` over the earlier characters of its text."""
        cumulative = values.cumsum(0) - values
        return cumulative - gather_rows(cumulative, arange_like(cumulative) - self.positions)
