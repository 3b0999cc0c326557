"""The arguments of the methods of an `ErrorType`. A code is an index into `Vocabulary.texts`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.intension.character_model import CharacterModel
from holo.intension.hyperparameters import CharacterHyperparameters
from holo.realizer.hyperparameters import ErrorHyperparameters, RealizerHyperparameters
from holo.realizer.typos import CharacterSubstitution, TypoModel
from holo.realizer.units import UnitRewrite
from holo.similarity.edit_operations import EditOperations
from holo.table.vocabulary import Vocabulary


@dataclass(frozen=True)
class ProposalRequest:
    """The distinct values that need candidates. The last three fields are empty before the first EM round."""

    vocabulary: Vocabulary
    is_requested: np.ndarray  # [codes]
    counts: np.ndarray  # [codes]: occurrences in the training table
    allows_unseen_values: bool  # whether a candidate may have a count of zero
    device: torch.device
    params: RealizerHyperparameters
    intension_params: CharacterHyperparameters
    unit_rewrites: Sequence[UnitRewrite] = ()
    character_substitutions: Sequence[CharacterSubstitution] = ()
    character_model: CharacterModel | None = None


@dataclass(frozen=True)
class ProposedValues:
    """Candidates for values of one column. A code repeats if it has several candidates."""

    column: int
    observed_codes: np.ndarray  # [proposals]
    candidate_values: np.ndarray  # [proposals] of str


@dataclass(frozen=True)
class ValuePairs:
    """Distinct pairs of a candidate and an observed value that are spelled similarly or were proposed."""

    texts: np.ndarray  # [codes] of str
    true_codes: Tensor  # [pairs]: the candidates
    observed_codes: Tensor  # [pairs]
    columns: Tensor  # [pairs]
    is_unit_rewrite: Tensor  # [pairs]: a unit rewrite maps the observed value to the candidate
    differences: EditOperations  # from the candidate to the observed value
    typos: TypoModel
    params: RealizerHyperparameters

    @cached_property
    def edit_likelihood(self) -> Tensor:
        """[pairs]: the probability of the observed value as a misspelling of the candidate."""
        params = self.params.typos
        differences = self.differences
        character_probabilities = self.typos.compute_character_probs(
            differences.added_code_points, self.columns[differences.added_pair_indices], params
        )
        return (
            self.typos.compute_likelihood(differences, self.columns, character_probabilities, params)
            * ~differences.is_case_change
        )


@dataclass(frozen=True)
class CellEvidence:
    """Cells and their candidates, for the error types whose result does not depend on the true spelling."""

    cell_indices: Tensor  # [candidates]: the cell of each candidate
    rates: Mapping[str, Tensor]  # [cells] by error type name: the rate in the cell's column, in float64
    is_missing: Tensor  # [cells]
    observed_fraction: Tensor  # [cells]: the fraction of the column's other cells with the observed value
    random_text_probability: Tensor  # [cells]: the probability of the observed value as random text
    overwrite_rates: Tensor  # [cells]: the rate at which the observed value overwrites other values
    repeat_probability: Tensor  # [candidates]: of an error that repeats another one in the same group
    exchange_rates: Tensor  # [candidates]: nonzero if the partner column holds the candidate
    params: ErrorHyperparameters


@dataclass(frozen=True)
class RateEstimates:
    """Estimates of one error type's rate. Tensors are [columns] unless stated."""

    default: Tensor  # the M step's estimate, or `measured` limited by the rates of the anchored columns
    measured: Tensor  # among the cells whose true value is predicted with confidence
    anchor_median: Tensor  # scalar: the median of `measured` over the anchored columns
    is_measurable: Tensor  # the column has enough confident predictions
    is_anchored: Tensor  # it is measurable, and other columns determine its values
    params: ErrorHyperparameters

    @classmethod
    def from_em(cls, rates: Tensor, params: ErrorHyperparameters) -> Self:
        """Wrap the [columns] `rates` of an M step, which are valid in every column."""
        is_valid = torch.ones_like(rates, dtype=torch.bool)
        return cls(rates, rates, rates.median(), is_valid, is_valid, params)


@dataclass(frozen=True)
class CorruptionRequest:
    """Correct, non-blank cells that are to get an error of one type."""

    vocabulary: Vocabulary
    codes: np.ndarray  # [rows, columns]: the whole table
    rows: np.ndarray  # [cells]
    columns: np.ndarray  # [cells]
    rng: np.random.Generator
    typos: TypoModel
    placeholders: Sequence[np.ndarray]  # by column: a sample of the texts of its missing cells
    partner_columns: np.ndarray  # [columns]: the column that each one exchanges values with
    unit_rewrites: Sequence[UnitRewrite]
    params: RealizerHyperparameters

    @property
    def values(self) -> np.ndarray:
        """[cells] of str: a new array of the correct values."""
        return self.vocabulary.texts[self.codes[self.rows, self.columns]]

    def choose_variants(self, *variants: np.ndarray | pd.Series) -> np.ndarray:
        """Return one of the [cells] `variants` for each cell, uniformly at random."""
        choices = self.rng.integers(len(variants), size=len(self.rows))
        return np.choose(choices, [np.asarray(variant, object) for variant in variants])

    def sample_values(self, columns: np.ndarray) -> np.ndarray:
        """Return a random row's value in each of the [cells] `columns`, or the cell's own for a blank."""
        codes = self.codes[self.rng.integers(len(self.codes), size=len(self.rows)), columns]
        return np.where(self.vocabulary.is_blank[codes], self.values, self.vocabulary.texts[codes])


@dataclass(frozen=True)
class DetectedErrors:
    """Distinct errors of one type that need an explanation. Every array is [errors]."""

    true_values: np.ndarray  # the suggestions; "" where there is none
    observed_values: np.ndarray
    partner_names: np.ndarray  # the column that the cell's column exchanges values with
    violates_rule: np.ndarray  # the reason also cites a rule of the user's
    is_seen: np.ndarray  # another row has the observed value
