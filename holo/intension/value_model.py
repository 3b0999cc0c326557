"""Attributes of distinct values as tensors indexed by code, and substring dependencies between columns."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from holo.intension.character_model import CharacterModel, TextScores
from holo.intension.hyperparameters import (
    CharacterHyperparameters,
    IntensionHyperparameters,
    SubstringHyperparameters,
)
from holo.intension.numeric_model import QuantileTransform, compute_quantile_bins
from holo.intension.tokens import Tokenizer
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    find_nonzero,
    gather_rows,
    hash_combine,
    index_fields,
    pack_keys,
    segment_rank,
    unpack_keys,
)


@dataclass(frozen=True)
class ValueAttributes(TextScores):
    """Every tensor is [codes]."""

    columns: Tensor
    is_missing: Tensor  # blank, or a placeholder
    is_numeric: Tensor  # a valid number or date
    is_zero: Tensor
    log_amounts: Tensor  # log |number| in a fractional column, else NaN
    normal_scores: Tensor  # see `QuantileTransform`
    bins: Tensor  # the quantile bin, or NULL_CODE

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.columns, self.is_missing, self.bins)

    def tokenize_rows(self, codes: Tensor) -> Tensor:
        return self.tokenizer.tokenize_rows(codes)


@dataclass(frozen=True)
class ValueModel:
    """The attributes of a vocabulary, and the models that compute them for new values."""

    quantile_transform: QuantileTransform
    character_model: CharacterModel
    attributes: ValueAttributes

    @classmethod
    def fit(
        cls,
        vocabulary: Vocabulary,
        quantile_transform: QuantileTransform,
        is_missing: Tensor,
        is_training_value: Tensor,
        previous_model: Self | None,
        is_reused_column: Tensor,
        params: IntensionHyperparameters,
    ) -> Self:
        """Fit the character model to the values marked by `is_training_value` [codes].

        Columns marked by `is_reused_column` have the training values of `previous_model`, and so take their
        attributes from it.
        """
        columns = torch.as_tensor(vocabulary.column_indices, device=is_missing.device)
        character_model = CharacterModel.fit(
            vocabulary.texts[is_training_value.cpu().numpy()], columns[is_training_value], params.characters
        )
        stale_codes = find_nonzero(~is_reused_column[columns])
        attributes = _compute_attributes(
            vocabulary,
            stale_codes,
            quantile_transform,
            character_model,
            is_missing[stale_codes],
            is_training_value[stale_codes],
            params,
        )
        if previous_model and len(stale_codes) < len(columns):
            indices = arange_like(columns).index_copy(0, stale_codes, arange_like(stale_codes) + len(columns))
            attributes = index_fields(concatenate_fields([previous_model.attributes, attributes]), indices)
        return cls(quantile_transform, character_model, attributes)

    def extend_vocabulary(self, vocabulary: Vocabulary, params: IntensionHyperparameters) -> "ValueModel":
        """Return the model with attributes for the values that were appended to `vocabulary`."""
        first_new_code = len(self.attributes.columns)
        if first_new_code == len(vocabulary):
            return self
        device = self.attributes.columns.device
        is_blank = torch.as_tensor(vocabulary.is_blank[first_new_code:], device=device)
        new_attributes = _compute_attributes(
            vocabulary,
            arange_like(is_blank) + first_new_code,
            self.quantile_transform,
            self.character_model,
            is_blank,
            torch.zeros_like(is_blank),
            params,
        )
        attributes = concatenate_fields([self.attributes, new_attributes])
        return ValueModel(self.quantile_transform, self.character_model, attributes)


def sample_training_values(
    is_valid: Tensor, columns: Tensor, seed: int, params: CharacterHyperparameters
) -> Tensor:
    """Return a [codes] mask of up to `max_training_values_per_column` random valid values of each column."""
    valid_codes = find_nonzero(is_valid)
    columns, hashes = gather_rows(columns, valid_codes), hash_combine(valid_codes, seed, 1)
    # Ranking sorts, so first drop the values whose hash is far too low to be among the highest.
    fractions = (2 * params.max_training_values_per_column + 100) / torch.bincount(columns)
    indices = find_nonzero(hashes / 2.0**64 >= 0.5 - gather_rows(fractions, columns))
    valid_codes, columns, hashes = (gather_rows(values, indices) for values in (valid_codes, columns, hashes))
    ranks = segment_rank(columns, hashes)
    return torch.zeros_like(is_valid).index_fill(
        0, valid_codes[ranks < params.max_training_values_per_column], True
    )


def _compute_attributes(
    vocabulary: Vocabulary,
    codes: Tensor,
    quantile_transform: QuantileTransform,
    character_model: CharacterModel,
    is_missing: Tensor,
    is_training_value: Tensor,
    params: IntensionHyperparameters,
) -> ValueAttributes:
    """Return the attributes of `codes`. Both masks are aligned with `codes`."""
    indices = codes.cpu().numpy()
    columns = torch.as_tensor(vocabulary.column_indices[indices], device=is_missing.device)
    numbers = torch.as_tensor(vocabulary.numbers[indices], device=is_missing.device)
    scores = quantile_transform.compute_normal_scores(numbers.masked_fill(is_missing, torch.nan), columns)
    text_scores = character_model.score_texts(
        vocabulary.texts[indices], columns, is_training_value, params.characters
    )
    is_fractional = quantile_transform.is_fractional[columns]
    return ValueAttributes(
        **vars(text_scores),
        columns=columns,
        is_missing=is_missing,
        is_numeric=~numbers.isnan(),
        is_zero=numbers == 0,
        log_amounts=numbers.abs().log().float().masked_fill(~is_fractional, torch.nan),
        normal_scores=scores,
        bins=compute_quantile_bins(scores, params.numeric),
    )


@dataclass(frozen=True)
class SubstringDependency:
    """One column's value contains another's, ignoring case, as a product code contains its country."""

    containing_column: int
    substring_column: int

    def compute_log_lifts(
        self,
        texts: np.ndarray,
        containing_codes: Tensor,
        substring_codes: Tensor,
        params: SubstringHyperparameters,
    ) -> Tensor:
        """Return [pairs]: `violation_log_lift` where both codes are known and containment fails, else 0."""
        is_known = (containing_codes >= 0) & (substring_codes >= 0)
        pair_keys = pack_keys(containing_codes[is_known], substring_codes[is_known])
        distinct_keys, inverse = pair_keys.unique(return_inverse=True)
        strings, substrings = (_to_lowercase(texts[ids.cpu().numpy()]) for ids in unpack_keys(distinct_keys))
        is_contained = torch.as_tensor(_contains_substrings(strings, substrings), device=is_known.device)
        is_violation = torch.zeros_like(is_known)
        is_violation[is_known] = ~is_contained[inverse]
        return is_violation * params.violation_log_lift


def find_substring_dependencies(
    texts: np.ndarray, codes: Tensor, related_columns: list[list[int]], params: SubstringHyperparameters
) -> list[SubstringDependency]:
    """Test on a sample of the rows of `codes` whether each column contains its `related_columns`."""
    sample_codes = codes[:: max(len(codes) // params.substring_sample_size, 1)].cpu().numpy().T
    sample_texts, dependencies = _to_lowercase(texts[sample_codes]), []
    for column, substring_columns in enumerate(related_columns):
        for substring_column in substring_columns:
            is_present = (sample_codes[column] != NULL_CODE) & (sample_codes[substring_column] != NULL_CODE)
            strings, substrings = sample_texts[column, is_present], sample_texts[substring_column, is_present]
            if len(strings) < params.min_substring_rows:
                continue
            containment_rate = (_contains_substrings(strings, substrings) & (strings != substrings)).mean()
            if containment_rate < params.min_containment_rate:
                continue
            # Control for chance: most strings contain a common letter or digit from any row.
            controls = np.roll(substrings, len(substrings) // 2)
            is_different = controls != substrings
            chance_count = _contains_substrings(strings, controls)[is_different].sum()
            if chance_count < params.max_chance_containment_rate * is_different.sum():
                dependencies.append(SubstringDependency(column, substring_column))
    return dependencies[: params.max_substring_dependencies]


def _to_lowercase(texts: np.ndarray) -> np.ndarray:
    return np.strings.lower(texts.astype(np.dtypes.StringDType()))


def _contains_substrings(strings: np.ndarray, substrings: np.ndarray) -> np.ndarray:
    return np.strings.find(strings, substrings) >= 0
