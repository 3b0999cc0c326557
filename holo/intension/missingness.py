"""Missing values: P(cell is missing | rest of the row), and the detection of placeholders such as N/A."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.intension.hyperparameters import MissingnessHyperparameters
from holo.table.strings import MISSING_VALUE_PATTERN
from holo.table.vocabulary import Vocabulary
from holo.tensor_ops import (
    SparseSums,
    concatenate_fields,
    find_nonzero,
    gather_cells,
    gather_rows,
    hash_combine,
    segment_sum,
)

_PREDICTOR_COUNT = 3  # tokens that predict each column's missingness
_SMOOTHING_GRID = (0.25, 2.0, 16.0)  # pseudo-counts that are tried for each predictor
_SENTINEL_PATTERN = r"-?9{2,}(?:[.,]0+)?|-1(?:[.,]0+)?"
_PERSONAL_NAMES = ("Na", "Nan", "Nat", "Nil")  # no program capitalises its nulls like this


def score_mask_predictors(
    masks: Tensor, tokens: Tensor, params: MissingnessHyperparameters
) -> tuple[Tensor, Tensor]:
    """Return two [tokens, masks] tensors: the evidence that a token predicts a mask, and its best smoothing.

    `masks` is [rows, masks]. The evidence is the leave-one-out log likelihood ratio of the rates by token
    against the overall rate, in nats, minus a penalty for multiple testing.
    """
    stride = max(len(tokens) // params.selection_sample_size, 1)
    masks, tokens = masks[::stride].float(), tokens[::stride]
    base_rates = masks.mean(0).clamp(1e-6, 1 - 1e-6)
    smoothing = base_rates.new_tensor(_SMOOTHING_GRID)[:, None, None]
    maxima = []
    for token_column in tokens.T:
        _, group_ids, sizes = token_column.unique(return_inverse=True, return_counts=True)
        positive_counts, sizes = segment_sum(masks, group_ids, len(sizes))[sizes > 1], sizes[sizes > 1, None]
        positive_evidence, negative_evidence = (
            counts * (((counts - 1).clamp(min=0) / priors + smoothing) / (sizes - 1 + smoothing)).log()
            for counts, priors in ((positive_counts, base_rates), (sizes - positive_counts, 1 - base_rates))
        )
        maxima.append((positive_evidence + negative_evidence).sum(1).max(0))
    evidence = (
        torch.stack([best.values for best in maxima]) - params.selection_penalty - math.log(tokens.shape[1])
    )
    return evidence, smoothing.flatten()[torch.stack([best.indices for best in maxima])]


@dataclass(frozen=True)
class MissingnessModel:
    """Predicts the cells that are legitimately missing, such as the answers to a skipped survey question."""

    missing_rates: Tensor  # [columns]
    predictor_indices: Tensor  # [columns, predictors]: token indices, padded with that of the constant token
    smoothing: Tensor  # [columns, predictors]
    group_counts: SparseSums  # by token, column and predictor: (rows, missing cells)

    @classmethod
    def fit(
        cls,
        is_missing: Tensor,
        tokens: Tensor,
        is_excluded_column: Tensor,
        params: MissingnessHyperparameters,
    ) -> Self:
        """Fit to `is_missing` [rows, columns]. Columns marked by `is_excluded_column` get no predictors."""
        column_count, constant_index = is_missing.shape[1], tokens.shape[1] - 1
        predictor_indices = tokens.new_full((column_count, _PREDICTOR_COUNT), constant_index)
        smoothing = torch.ones_like(predictor_indices).float()
        columns = find_nonzero(is_missing.any(0) & ~is_missing.all(0) & ~is_excluded_column)
        if len(columns):
            evidence, best_smoothing = score_mask_predictors(is_missing[:, columns], tokens, params)
            mask_indices = torch.arange(len(columns), device=tokens.device)
            # A column's own value and bin must not predict it.
            evidence[columns, mask_indices] = evidence[columns + column_count, mask_indices] = -1
            best = evidence.topk(_PREDICTOR_COUNT, dim=0)
            predictor_indices[columns] = best.indices.masked_fill(best.values <= 0, constant_index).T
            smoothing[columns] = best_smoothing.gather(0, best.indices).T
        missing_rates = is_missing.sum(0) / max(len(is_missing), 1)
        group_counts = _count_missing_by_token(predictor_indices, is_missing, tokens)
        return cls(missing_rates, predictor_indices, smoothing, group_counts)

    def count_groups(self, is_missing: Tensor, tokens: Tensor) -> SparseSums:
        """Return the contribution of these rows to `group_counts`."""
        return _count_missing_by_token(self.predictor_indices, is_missing, tokens)

    def predict_missing_probs(
        self, tokens: Tensor, own_tokens: Tensor, rows: Tensor, columns: Tensor, own_counts: Tensor
    ) -> Tensor:
        """Return [cells]: the maximum over predictors of (missing + smoothing * rate) / (rows + smoothing).

        The counts leave out the cell's own row. `own_tokens` has the rows as counted, and `own_counts` is
        [cells, 2]: whether the row was counted, and whether the cell was missing in it.
        """
        token_indices = gather_rows(self.predictor_indices, columns)
        predictor_tokens = gather_cells(tokens, rows[:, None], token_indices)
        slots = torch.arange(_PREDICTOR_COUNT, device=rows.device)
        includes_own_row = predictor_tokens == gather_cells(own_tokens, rows[:, None], token_indices)
        counts = (
            self.group_counts[hash_combine(predictor_tokens, columns[:, None], slots)]
            - includes_own_row[..., None] * own_counts[:, None]
        )
        sizes, missing_counts = counts.clamp(min=0).unbind(-1)
        base_rates, smoothing = gather_rows(self.missing_rates, columns), gather_rows(self.smoothing, columns)
        is_used = token_indices != tokens.shape[1] - 1
        probs = (missing_counts + smoothing * base_rates[:, None]) / (sizes + smoothing)
        return torch.where(is_used.any(1), (probs * is_used).amax(1), base_rates)


def _count_missing_by_token(predictor_indices: Tensor, is_missing: Tensor, tokens: Tensor) -> SparseSums:
    parts = [SparseSums(predictor_indices.new_zeros(0), tokens.new_zeros((0, 2)).float())]
    for column, slot in (predictor_indices != tokens.shape[1] - 1).nonzero().tolist():
        indicators = is_missing[:, column].float()
        token_counts = SparseSums.from_repeated_keys(
            tokens[:, predictor_indices[column, slot]].long(),
            torch.stack([torch.ones_like(indicators), indicators], 1),
        )
        parts.append(SparseSums(hash_combine(token_counts.keys, column, slot), token_counts.sums))
    counts = concatenate_fields(parts)
    return SparseSums.from_weights(counts.keys, counts.sums)


@dataclass(frozen=True)
class PlaceholderPatterns:
    """What the text alone says about each value. The masks are [codes]."""

    texts: pd.Series  # trimmed and in lowercase
    is_null_word: np.ndarray
    has_letters: np.ndarray
    has_digits: np.ndarray
    is_two_letters: np.ndarray
    is_sentinel: np.ndarray

    @classmethod
    def from_vocabulary(cls, vocabulary: Vocabulary) -> Self:
        texts = pd.Series(vocabulary.texts, dtype="string[pyarrow]").str.strip().str.lower()

        def match_pattern(pattern: str, is_possible: np.ndarray | None = None) -> np.ndarray:
            if is_possible is None:
                return texts.str.contains(pattern).to_numpy(bool)
            is_match = is_possible.copy()
            is_match[is_possible] = texts[is_possible].str.contains(pattern).to_numpy(bool)
            return is_match

        has_digits = match_pattern("[0-9]")
        return cls(
            texts,
            match_pattern(f"^(?:{MISSING_VALUE_PATTERN})$", ~has_digits),
            match_pattern(r"[^\x00-@\[-`{-\x7f]"),
            has_digits,
            match_pattern("^[a-z]{2}$", ~has_digits),
            match_pattern(f"^(?:{_SENTINEL_PATTERN})$", texts.str.startswith(("9", "-")).to_numpy(bool)),
        )


def find_placeholders(
    vocabulary: Vocabulary,
    patterns: PlaceholderPatterns,
    counts: np.ndarray,
    is_explained: np.ndarray,
    params: MissingnessHyperparameters,
) -> np.ndarray:
    """Return a [codes] mask of the non-blank values that mean "missing".

    `is_explained` marks the values that a context predicts, or that look like a typo of another value.
    """
    columns, is_present = vocabulary.column_indices, ~vocabulary.is_blank

    weights = counts * is_present
    other_counts = np.maximum(np.bincount(columns, weights)[columns] - weights, 1)

    def compute_column_fraction(mask: np.ndarray) -> np.ndarray:
        """Return [codes]: the fraction of the column's cells with other values that are in `mask`."""
        return (np.bincount(columns, weights * mask)[columns] - weights * mask) / other_counts

    is_typed = np.array([value_format.kind != "text" for value_format in vocabulary.formats], bool)[columns]
    texts, is_null_word = patterns.texts, patterns.is_null_word
    has_letters, has_digits = patterns.has_letters, patterns.has_digits
    # NA among two-letter codes is Namibia, and a dash among other symbols is a grade.
    is_two_letters, is_symbols = patterns.is_two_letters, ~has_letters & ~has_digits
    is_typical = is_two_letters & (compute_column_fraction(is_two_letters) > params.dominant_fraction)
    is_typical |= is_symbols & (compute_column_fraction(is_symbols) > params.symbol_column_fraction)
    is_typical[is_null_word] |= np.isin(vocabulary.texts[is_null_word], _PERSONAL_NAMES)
    has_wrong_type = np.where(
        is_typed,
        ~has_digits,
        ~has_letters & (compute_column_fraction(has_letters) > params.dominant_fraction),
    )
    column_totals = np.bincount(columns, counts)[columns]
    is_frequent = counts >= np.maximum(
        params.min_placeholder_count, params.min_placeholder_fraction * column_totals
    )
    is_sentinel = patterns.is_sentinel & is_typed

    is_placeholder = is_null_word & (is_typed | ~(is_typical | is_explained))
    is_placeholder |= has_wrong_type & is_frequent & ~is_explained
    is_placeholder |= _find_outlying_sentinels(vocabulary, is_sentinel, counts, params)
    is_placeholder_elsewhere = texts.isin(texts[is_placeholder & has_letters]).to_numpy(bool)
    is_placeholder |= is_placeholder_elsewhere & is_frequent & ~is_explained & ~is_null_word
    return is_placeholder & is_present


def _find_outlying_sentinels(
    vocabulary: Vocabulary, is_sentinel: np.ndarray, counts: np.ndarray, params: MissingnessHyperparameters
) -> np.ndarray:
    """Return a [codes] mask of the repeated sentinels, such as 9999 or -1, outside their column's range."""
    numbers = vocabulary.numbers
    if not (is_sentinel & (counts >= params.min_sentinel_count)).any():
        return np.zeros_like(is_sentinel)
    other_numbers = pd.Series(np.where(is_sentinel, np.nan, numbers)).groupby(vocabulary.column_indices)
    low, high, other_counts = (other_numbers.transform(name).to_numpy() for name in ("min", "max", "count"))
    # number - high > (high - low) / 2, halved to avoid overflow
    is_outlier = (numbers / 2 - high / 2 > high / 4 - low / 4) | ((numbers < 0) & (low >= 0))
    return (
        is_sentinel
        & is_outlier
        & (other_counts >= params.min_other_numbers)
        & (counts >= params.min_sentinel_count)
    )
