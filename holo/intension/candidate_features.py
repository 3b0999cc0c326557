"""The `CandidateFeature` protocol, its registry and the built-in features.

To add a feature, subclass `CandidateFeature` and set `intension.custom=module:Class`.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.errors import InputError, suggest_name
from holo.registry import Registry
from holo.table.vocabulary import NULL_CODE, UNSEEN_CODE, Vocabulary

# A model file without a list of features has these, in this order.
DEFAULT_FEATURES = (
    "pooled_lift",
    "max_lift",
    "min_lift",
    "max_fraction",
    "unseen_value",
    "singleton",
    "trend",
    "user_rule_violations",
    "learned_rule_violations",
    "context_lift",
    "context_fraction",
    "unseen_context",
)


@dataclass(frozen=True)
class CandidateRows:
    """Candidates and the rows that they belong to. Tensors are [candidates] unless stated.

    Each cell has two candidates with negative codes: one for all pruned values, and one for any unseen value.
    """

    vocabulary: Vocabulary
    context_codes: Tensor  # [rows, columns]: the rows, without the errors that are already identified
    rows: Tensor
    columns: Tensor
    codes: Tensor
    trend_lifts: Tensor  # the log lift of the row's numbers under the additive models
    user_rule_violations: Tensor  # log(1 + violation count)
    learned_rule_violations: Tensor

    def get_values(self) -> pd.Series:
        """Return the candidates as strings, with nulls for negative codes."""
        return self._decode_values(self.codes)

    def get_context_values(self, column_name: str) -> pd.Series:
        """Return the value of `column_name` in each candidate's row, or null if it is masked as an error.

        It is also null for the column's own candidates, since a feature must not read the observed value.
        """
        names = self.vocabulary.column_names
        if column_name not in names:
            raise InputError(
                f"A feature reads the unknown column {column_name!r}. {suggest_name(column_name, names)}"
            )
        column = names.index(column_name)
        codes = self.context_codes[self.rows, column]
        return self._decode_values(codes.masked_fill(self.columns == column, NULL_CODE))

    def _decode_values(self, codes: Tensor) -> pd.Series:
        values = self.vocabulary.texts[codes.clamp(min=0).cpu().numpy()]
        return pd.Series(values, dtype="string").mask((codes < 0).cpu().numpy())


@dataclass(frozen=True)
class FeatureInputs:
    """Candidates and their leave-one-out statistics. Tensors are [candidates, contexts] unless stated."""

    candidates: CandidateRows
    column_counts: Tensor  # [candidates]: the other rows that hold the candidate
    lifts: Tensor  # log P(candidate | context) - log P(candidate)
    fractions: Tensor  # of the rows with the same context, those that hold the candidate
    context_weights: Tensor  # the reliability of each context; they sum to 1
    is_unseen_context: Tensor  # no other row has this context


class CandidateFeature(Protocol):
    """A term of a candidate's logit, with a trained weight for each column.

    Subclass it to inherit the defaults. An instance has no state and is constructed without arguments.
    """

    name: ClassVar[str]
    initial_weight: ClassVar[float] = 0.0  # also the mean of the weight's prior
    max_weight: ClassVar[float] = math.inf
    is_per_context: ClassVar[bool] = False  # it has one value and one weight for each context

    @abstractmethod
    def compute_values(self, inputs: FeatureInputs) -> Tensor | np.ndarray:
        """Return finite values: [candidates, contexts] if `is_per_context`, else [candidates]."""


CANDIDATE_FEATURES = Registry[CandidateFeature]("candidate feature", "intension.custom")


@CANDIDATE_FEATURES.register_class
class PooledLift(CandidateFeature):
    name = "pooled_lift"
    initial_weight = 1.0

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return (inputs.lifts * inputs.context_weights).sum(1)


@CANDIDATE_FEATURES.register_class
class MaxLift(CandidateFeature):
    name = "max_lift"

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.lifts.amax(1)


@CANDIDATE_FEATURES.register_class
class MinLift(CandidateFeature):
    name = "min_lift"
    initial_weight = 0.1

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.lifts.amin(1)


@CANDIDATE_FEATURES.register_class
class MaxFraction(CandidateFeature):
    name = "max_fraction"

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return 4 * inputs.fractions.amax(1)


@CANDIDATE_FEATURES.register_class
class UnseenValue(CandidateFeature):
    name = "unseen_value"

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return 2.0 * (inputs.candidates.codes == UNSEEN_CODE)


@CANDIDATE_FEATURES.register_class
class Singleton(CandidateFeature):
    name = "singleton"

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.column_counts == 1


@CANDIDATE_FEATURES.register_class
class TrendLift(CandidateFeature):
    name = "trend"
    initial_weight = 0.8

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.candidates.trend_lifts


@CANDIDATE_FEATURES.register_class
class UserRuleViolations(CandidateFeature):
    """Training cannot weaken the penalty, however often the table violates the user's rules."""

    name = "user_rule_violations"
    initial_weight = -0.7
    max_weight = -0.7

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.candidates.user_rule_violations


@CANDIDATE_FEATURES.register_class
class LearnedRuleViolations(CandidateFeature):
    name = "learned_rule_violations"
    initial_weight = -0.3
    max_weight = 0.0

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.candidates.learned_rule_violations


@CANDIDATE_FEATURES.register_class
class ContextLift(CandidateFeature):
    name = "context_lift"
    is_per_context = True

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.lifts / 4


@CANDIDATE_FEATURES.register_class
class ContextFraction(CandidateFeature):
    name = "context_fraction"
    is_per_context = True

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return 2 * inputs.fractions


@CANDIDATE_FEATURES.register_class
class UnseenContext(CandidateFeature):
    """The candidate is an unseen value in an unseen context."""

    name = "unseen_context"
    is_per_context = True

    def compute_values(self, inputs: FeatureInputs) -> Tensor:
        return inputs.is_unseen_context.float().mul_(2.0 * (inputs.candidates.codes == UNSEEN_CODE)[:, None])


def create_features(names: tuple[str, ...]) -> list[CandidateFeature]:
    return [CANDIDATE_FEATURES.get_class(name)() for name in names]


def compute_feature_matrix(names: tuple[str, ...], inputs: FeatureInputs) -> Tensor:
    """Return [candidates, weights], column-major: the values of the features `names`, in that order."""
    lifts, blocks = inputs.lifts, []
    for feature in create_features(names):
        values = feature.compute_values(inputs)
        block = values.to(lifts) if isinstance(values, Tensor) else lifts.new_tensor(np.array(values))
        expected_shape = lifts.shape if feature.is_per_context else lifts.shape[:1]
        if block.shape != expected_shape:
            raise InputError(
                f"compute_values of the candidate feature {feature.name!r} returned the shape "
                f"{tuple(block.shape)}, but must return {tuple(expected_shape)}."
            )
        blocks.append(block.T if feature.is_per_context else block[None])
    return torch.cat(blocks).T
