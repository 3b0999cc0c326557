"""Rewrites for numbers that are off by a power of ten, or have a unit symbol that their column lacks."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.intension.hyperparameters import MissingnessHyperparameters
from holo.intension.missingness import score_mask_predictors
from holo.realizer.hyperparameters import UnitHyperparameters
from holo.table.vocabulary import Vocabulary
from holo.tensor_ops import find_nonzero

_SYMBOL_PATTERN = r"\s*[%$€£¥₹]\s*"


@dataclass(frozen=True)
class ScaleRewrite:
    """Multiplies the numbers from `min_magnitude` to `max_magnitude` in absolute value by 10 ** exponent."""

    column: int
    min_magnitude: float
    max_magnitude: float
    exponent: int

    @classmethod
    def detect_in_column(
        cls,
        column: int,
        numbers: Tensor,
        tokens: Tensor,
        intension_params: MissingnessHyperparameters,
        params: UnitHyperparameters,
    ) -> list[Self]:
        """Find outlying clusters of `numbers` [rows] that match the others after rescaling."""
        log_magnitudes = numbers.abs().log10().nan_to_num(torch.nan, torch.nan, torch.nan)
        sorted_logs = log_magnitudes[~log_magnitudes.isnan()].sort().values
        gap_indices = find_nonzero(sorted_logs.diff() >= params.min_log10_gap) + 1
        median_index = len(sorted_logs) // 2
        start = max([0, *gap_indices[gap_indices <= median_index].tolist()])
        end = min([len(sorted_logs), *gap_indices[gap_indices > median_index].tolist()])
        inliers, rewrites = sorted_logs[start:end], []
        for outliers in (sorted_logs[:start], sorted_logs[end:]):
            is_too_large = len(outliers) > params.max_scaled_fraction * len(sorted_logs)
            if len(outliers.unique()) < params.min_affected_values or is_too_large:
                continue
            min_inlier, max_inlier = float(inliers[0]), float(inliers[-1])
            exponent = round(float(inliers.median() - outliers.median()))
            min_log, max_log = (
                min_inlier - exponent - params.log10_margin,
                max_inlier - exponent + params.log10_margin,
            )
            if exponent > 0:
                max_log = min(max_log, min_inlier - params.min_log10_gap / 2)
            else:
                min_log = max(min_log, max_inlier + params.min_log10_gap / 2)
            is_affected = (log_magnitudes >= min_log) & (log_magnitudes <= max_log)
            if (
                abs(exponent) >= params.min_abs_exponent
                and is_affected.sum() >= params.min_cluster_coverage * len(outliers)
                and _has_similar_median(outliers + exponent, inliers, params)
                and _is_independent_of_row(column, is_affected, tokens, intension_params, params)
            ):
                rewrites.append(cls(column, 10**min_log, 10**max_log, exponent))
        return rewrites

    def find_affected_codes(self, vocabulary: Vocabulary) -> np.ndarray:
        codes = vocabulary.codes_by_column[self.column]
        magnitudes = np.abs(vocabulary.numbers[codes])
        return codes[(magnitudes >= self.min_magnitude) & (magnitudes <= self.max_magnitude)]

    def correct_values(self, vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
        return vocabulary.formats[self.column].format_values(vocabulary.numbers[codes] * 10.0**self.exponent)


@dataclass(frozen=True)
class UnitSymbolRewrite:
    """Removes a percent or currency symbol from numbers that are distributed like those without it."""

    column: int
    symbol: str

    @classmethod
    def detect_in_column(
        cls,
        column: int,
        vocabulary: Vocabulary,
        codes: Tensor,
        tokens: Tensor,
        intension_params: MissingnessHyperparameters,
        params: UnitHyperparameters,
    ) -> list[Self]:
        """Return at most one rewrite for the column whose cells are `codes` [rows]."""
        texts = pd.Series(vocabulary.texts[vocabulary.codes_by_column[column]], dtype=object)
        texts = texts[texts.astype("string[pyarrow]").str.contains(_SYMBOL_PATTERN)]
        symbols = texts.str.extract(f"({_SYMBOL_PATTERN})")[0]
        if (
            len(symbols) < params.min_affected_values or symbols.nunique() > 1
        ):  # several currencies are information
            return []
        rewrite = cls(column, symbols.iloc[0])
        is_affected = torch.isin(codes, codes.new_tensor(rewrite.find_affected_codes(vocabulary)))
        numbers = torch.as_tensor(vocabulary.numbers, device=codes.device)[codes]
        plain_numbers = numbers[~is_affected & ~numbers.isnan()]
        if (
            0 < is_affected.sum() <= params.max_symbol_fraction * (is_affected.sum() + len(plain_numbers))
            and _has_similar_median(numbers[is_affected], plain_numbers, params)
            and _is_independent_of_row(column, is_affected, tokens, intension_params, params)
        ):
            return [rewrite]
        return []

    def find_affected_codes(self, vocabulary: Vocabulary) -> np.ndarray:
        codes = vocabulary.codes_by_column[self.column]
        texts = pd.Series(vocabulary.texts[codes], dtype="string[pyarrow]")
        has_symbol = texts.str.contains(self.symbol, regex=False).to_numpy(bool)
        return codes[has_symbol & ~np.isnan(vocabulary.numbers[codes])]

    def correct_values(self, vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
        texts = pd.Series(vocabulary.texts[codes], dtype="string[pyarrow]")
        return texts.str.replace(self.symbol, "").to_numpy(object)


UnitRewrite = ScaleRewrite | UnitSymbolRewrite


def _has_similar_median(sample: Tensor, reference: Tensor, params: UnitHyperparameters) -> bool:
    """Return whether the median of `sample` ranks near 0.5 in `reference`, allowing for sampling noise."""
    median = sample.median()
    rank = ((reference < median).float().mean() + (reference <= median).float().mean()) / 2
    return bool(
        (rank - 0.5).abs() <= params.median_rank_tolerance + params.median_rank_noise / len(sample) ** 0.5
    )


def _is_independent_of_row(
    column: int,
    is_affected: Tensor,
    tokens: Tensor,
    intension_params: MissingnessHyperparameters,
    params: UnitHyperparameters,
) -> bool:
    """Return whether no other column predicts `is_affected`. Predictable cells may be a valid subgroup."""
    evidence, _ = score_mask_predictors(is_affected[:, None], tokens, intension_params)
    evidence[[column, column + tokens.shape[1] // 2]] = 0
    return bool(evidence.max() <= params.max_evidence_per_cell * is_affected.sum())
