"""The distinct values of one column, and the findings that a convention reports about them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat
from holo.table.strings import MISSING_VALUE_PATTERN, get_string_bytes, match_pattern

FINDING_DTYPES = {
    "suggestion": object,  # meaningful only if `p_suggestion` is positive
    "p_error": float,
    "p_suggestion": float,
    "kind": object,
    "reason": object,
}
NO_FINDINGS = pd.DataFrame(columns=list(FINDING_DTYPES), index=np.empty(0, int)).astype(FINDING_DTYPES)
_DIGIT_MASK = bytes.maketrans(b"012345678", b"9" * 9)


def build_findings(
    indices: np.ndarray, kind: object, reason: object, p_error: object, suggestion: object = None
) -> pd.DataFrame:
    """Return findings about the values at `indices`, from scalars or arrays.

    A suggestion that is not None gets all of `p_error`.
    """
    if not len(indices):
        return NO_FINDINGS
    suggestions = np.full(len(indices), suggestion, object)
    has_suggestion = pd.notna(suggestions)
    p_suggestion = np.asarray(p_error, float) * has_suggestion
    fields = (np.where(has_suggestion, suggestions, ""), p_error, p_suggestion, kind, reason)
    return pd.DataFrame(
        {
            name: pd.Series(np.full(len(indices), values, dtype), indices, dtype)
            for (name, dtype), values in zip(FINDING_DTYPES.items(), fields, strict=True)
        }
    )


class Finding(NamedTuple):
    kind: str
    reason: str
    p_error: float
    suggestion: str | None = None


def judge_values(
    values: "ColumnValues", mask: np.ndarray, judge_text: Callable[[str], Finding | None]
) -> pd.DataFrame:
    """Return the findings of `judge_text` about the values in `mask`."""
    indices = np.flatnonzero(mask)
    findings = dict(zip(indices.tolist(), map(judge_text, values.get_texts(indices)), strict=True))
    present = {index: finding for index, finding in findings.items() if finding}
    return (
        build_findings(np.array(list(present)), *zip(*present.values(), strict=True))
        if present
        else NO_FINDINGS
    )


def combine_findings(*parts: pd.DataFrame) -> pd.DataFrame:
    """Concatenate findings, and keep the first about each value."""
    if len(filled_parts := [part for part in parts if len(part)]) < 2:
        return filled_parts[0] if filled_parts else NO_FINDINGS
    findings = pd.concat(filled_parts)
    return findings[~findings.index.duplicated()]


@dataclass(frozen=True)
class ColumnValues:
    """Arrays are `[values]`. After `with_texts`, two values may have the same text."""

    texts: pa.Array
    counts: np.ndarray  # of cells
    value_format: ValueFormat
    numbers: np.ndarray  # as `value_format` parses `texts`

    def __len__(self) -> int:
        return len(self.texts)

    def get_texts(self, selection: np.ndarray) -> list[str]:
        """Return the texts at the indices or in the mask `selection`."""
        indices = np.flatnonzero(selection) if selection.dtype == bool else selection
        return self.texts.take(indices).to_pylist() if len(indices) else []

    def with_texts(self, indices: np.ndarray, texts: np.ndarray) -> "ColumnValues":
        """Return a copy in which the values at `indices` are replaced."""
        if not len(indices):
            return self
        new_texts, positions, numbers = pa.array(texts, TEXT_TYPE), np.arange(len(self)), self.numbers.copy()
        positions[indices] = len(self) + np.arange(len(indices))
        numbers[indices] = self.value_format.parse_values(new_texts)
        return replace(self, texts=pa.concat_arrays([self.texts, new_texts]).take(positions), numbers=numbers)

    @cached_property
    def shapes(self) -> pa.DictionaryArray:
        """The texts with every digit replaced by 9. A column of numbers or codes has few distinct shapes."""
        texts = pa.concat_arrays([self.texts])  # its offsets start at 0
        content = bytes(get_string_bytes(texts)).translate(_DIGIT_MASK)
        masked = pa.LargeStringArray.from_buffers(len(texts), texts.buffers()[1], pa.py_buffer(content))
        return masked.dictionary_encode()

    @cached_property
    def shape_ids(self) -> np.ndarray:
        return self.shapes.indices.to_numpy()

    @cached_property
    def dominant_shape_id(self) -> int:
        """The index into `shapes.dictionary` of the shape with the most present cells."""
        return int(np.bincount(self.shape_ids, self.counts * self.is_present).argmax())

    def match_shapes(self, pattern: str) -> np.ndarray:
        """Return the mask of the texts that fully match `pattern`, which must treat all digits alike."""
        return match_pattern(self.shapes.dictionary, pattern)[self.shape_ids]

    @cached_property
    def is_blank(self) -> np.ndarray:
        return pc.equal(self.texts, "").to_numpy(zero_copy_only=False)

    @cached_property
    def is_present(self) -> np.ndarray:
        """The value is neither blank nor a marker of a missing value."""
        return ~self.match_shapes(f"(?i:{MISSING_VALUE_PATTERN})?")

    def compute_fraction(self, mask: np.ndarray, total_mask: np.ndarray | None = None) -> float:
        """Return the fraction in `mask` of the cells in `total_mask`, by default the present ones."""
        total_mask = self.is_present if total_mask is None else total_mask
        return float(self.counts[mask & total_mask].sum() / max(self.counts[total_mask].sum(), 1))

    def compute_quantiles(self, numbers: np.ndarray, fractions: list[float]) -> np.ndarray:
        """Return quantiles of the cells, given a number or NaN for each value."""
        is_finite = np.isfinite(numbers)
        return np.quantile(
            numbers[is_finite], fractions, weights=self.counts[is_finite], method="inverted_cdf"
        )

    def sample_indices(self, mask: np.ndarray, sample_size: int) -> np.ndarray:
        """Return at most `sample_size` evenly spaced indices of `mask`."""
        indices = np.flatnonzero(mask)
        return indices[:: max(-(-len(indices) // sample_size), 1)]


class Convention(Protocol):
    """What a column's values have in common, and so one class of errors that single values can show."""

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        """Return the convention of the training values, or None if the column has none of this class."""

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        """Return findings by index of `values`. Each depends on its text alone, and not on other values."""
