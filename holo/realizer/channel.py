"""The noisy channel: P(observed | true) is the sum over error types of rate * P(observed | true, type)."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from holo.intension.character_model import CharacterModel
from holo.intension.hyperparameters import CharacterHyperparameters
from holo.realizer.builtin_errors import DEFAULT_ERROR_TYPES, compute_containment_likelihood
from holo.realizer.error_inputs import ValuePairs
from holo.realizer.error_types import ErrorTypeList
from holo.realizer.hyperparameters import RealizerHyperparameters
from holo.realizer.typos import TypoModel, get_valid_variant_factors
from holo.similarity.edit_operations import EditOperations
from holo.tensor_ops import gather_rows


@dataclass
class RealizerSettings:
    enabled: bool = True
    """Learn how errors change values. If false, a wrong value carries no information about the true one."""
    rewrites: bool = True
    """Also suggest values that do not occur in the table, and learn rewrites from labels."""
    error_types: str = ",".join(DEFAULT_ERROR_TYPES)
    """The names of the error types, separated by commas."""
    custom: str = ""
    """Additional error types as `module:Class`, separated by commas."""
    hyperparameters: RealizerHyperparameters = field(default_factory=RealizerHyperparameters)
    """Hyperparameters of the model of errors."""


@dataclass(frozen=True)
class Realizer:
    """The rates of errors, and of the valid values that resemble errors."""

    error_rates: Tensor  # [columns, error types]
    overwrite_rates: Tensor  # [codes]: at which one particular value overwrites others
    repeated_error_rates: Tensor  # [columns]: of errors in a dependent column, which may repeat each other
    known_value_exception_rates: Tensor  # [columns]: of valid known values against a confident prediction
    novel_value_exception_rates: Tensor  # [columns]: likewise, of valid unseen values
    numeric_jitter_rates: Tensor  # [columns]: of valid numbers near the prediction, as after rounding
    typo_model: TypoModel
    similar_value_rates: Tensor  # [columns]: of valid unseen values that are spelled almost like a known one
    error_type_names: tuple[str, ...] = DEFAULT_ERROR_TYPES  # in the order of `error_rates`

    @classmethod
    def from_prior(
        cls, similar_value_rates: Tensor, error_type_names: tuple[str, ...], params: RealizerHyperparameters
    ) -> Self:
        column_count, zeros = len(similar_value_rates), torch.zeros_like(similar_value_rates)
        return cls(
            error_rates=zeros.new_full(
                (column_count, len(error_type_names)), params.errors.initial_error_rate
            ),
            overwrite_rates=zeros[:0],
            repeated_error_rates=zeros,
            known_value_exception_rates=zeros,
            novel_value_exception_rates=zeros,
            numeric_jitter_rates=zeros,
            typo_model=TypoModel.from_prior(column_count, zeros.device, params.typos),
            similar_value_rates=similar_value_rates,
            error_type_names=error_type_names,
        )

    @cached_property
    def error_types(self) -> ErrorTypeList:
        return ErrorTypeList(self.error_type_names)

    def get_rates(self, name: str) -> Tensor:
        """Return [columns]: the rates of the error type `name`, or zeros if the model lacks it."""
        return self.error_types.select_values(self.error_rates, name)

    def get_trace_rates(self, columns: Tensor) -> Tensor:
        """Return [len(columns), error types that leave a trace]: the rates for `compute_emission_probs`."""
        return gather_rows(self.error_rates[:, self.error_types.trace_indices], columns)

    def compute_emission_probs(self, pairs: ValuePairs) -> Tensor:
        """Return [pairs, error types that leave a trace]: P(observed | true, error type), in float64."""
        likelihoods = [
            error_type.compute_likelihood(pairs).double()
            for error_type in self.error_types
            if error_type.leaves_trace
        ]
        if not likelihoods:
            return self.error_rates.new_zeros((len(pairs.columns), 0), dtype=torch.float64)
        return torch.stack(likelihoods, 1)

    def compute_valid_variant_probs(
        self,
        differences: EditOperations,
        columns: Tensor,
        character_model: CharacterModel,
        intension_params: CharacterHyperparameters,
        params: RealizerHyperparameters,
    ) -> Tensor:
        """Return [pairs]: P(target | it is a valid new value that resembles the source)."""
        character_probs = character_model.compute_unigram_probs(
            differences.added_code_points, columns[differences.added_pair_indices], intension_params
        )
        # Valid values differ by every type of edit and at every position, whichever the typos favour.
        prior_model = TypoModel.from_prior(len(self.similar_value_rates), columns.device, params.typos)
        variant_model = replace(
            self.typo_model,
            edit_type_probs=torch.maximum(self.typo_model.edit_type_probs, prior_model.edit_type_probs),
            position_weights=self.typo_model.position_weights.clamp(min=1),
        )
        probs = variant_model.compute_likelihood(differences, columns, character_probs, params.typos)
        probs = probs * get_valid_variant_factors(differences)
        probs = torch.where(differences.is_case_change, params.errors.case_variant_prob, probs)
        probs = probs * torch.where(differences.is_digit_change, 1.0, self.similar_value_rates[columns])
        return probs + compute_containment_likelihood(differences, params.errors)
