"""The `ErrorType` protocol, its registry, and a base class for error types that transform strings.

To add an error type, subclass `StringErrorType` and set `realizer.custom=module:Class`.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Protocol

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.errors import InputError
from holo.realizer.error_inputs import (
    CellEvidence,
    CorruptionRequest,
    DetectedErrors,
    ProposalRequest,
    ProposedValues,
    RateEstimates,
    ValuePairs,
)
from holo.registry import Registry

MAX_QUOTED_LENGTH = 40  # characters of a value in an explanation


class ErrorType[Evidence](Protocol):
    """One way in which a true value becomes a wrong one: a component of the realizer's mixture.

    Subclass it to inherit the defaults. `Evidence` is `ValuePairs` if `leaves_trace`, else `CellEvidence`.
    An instance has no state and is constructed without arguments.
    """

    name: ClassVar[str]  # the value of `kind` in the results
    leaves_trace: ClassVar[bool] = True  # the observed value is a function of the true spelling
    identifies_true_value: ClassVar[bool] = True  # so the suggestion may serve as context for other cells
    is_self_evident: ClassVar[bool] = True  # it is recognised without the rest of the row
    is_fitted_by_em: ClassVar[bool] = True  # else measured on confident predictions; needs `leaves_trace`
    mimics_valid_value: ClassVar[bool] = False  # a true exception would look the same
    uses_near_spellings: ClassVar[bool] = False  # it needs the shared search by edit distance
    forces_comparison: ClassVar[bool] = True  # its proposals enter `ValuePairs` at any edit distance
    cites_frequency: ClassVar[bool] = True  # a reason may compare the counts of the two values
    indicates_drift: ClassVar[bool] = True  # many equal errors in a batch suggest that a fact has changed

    def propose_candidates(self, request: ProposalRequest) -> Iterable[ProposedValues]:
        """Return possible true values of the requested values, in addition to those that contexts supply."""
        return ()

    @abstractmethod
    def compute_likelihood(self, evidence: Evidence) -> Tensor:
        """Return the likelihood of the observed values.

        For `ValuePairs` it is [pairs], P(observed | true, this type), and the caller multiplies by the rate.
        For `CellEvidence` it is [candidates], P(observed, this type | candidate), which includes the rate.
        """

    def compute_guess_likelihood(self, evidence: CellEvidence, guess_indices: Tensor) -> Tensor:
        """Return [cells]: P(observed | best guess, this type), from which the rate is measured.

        It is called only without `leaves_trace`. `guess_indices` is [cells] and indexes the candidates.
        """
        return torch.zeros_like(evidence.observed_fraction)

    def estimate_rate(self, estimates: RateEstimates) -> Tensor:
        """Return [columns]: the fraction of each column's cells that have this error."""
        return estimates.default

    @abstractmethod
    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        """Return [cells] of str: the values with this error, or unchanged where it does not apply."""

    @abstractmethod
    def explain_error(self, errors: DetectedErrors) -> str | Sequence[str]:
        """Return a clause for the `reason` column: one for all `errors`, or one for each."""


ERROR_TYPES = Registry[ErrorType[Any]]("error type", "realizer.custom")


class StringErrorType(ErrorType[ValuePairs]):
    """An error type that is defined on Series of strings, and whose rate is fitted by EM.

    A subclass sets `name` and implements `restore_strings`, `compute_string_likelihood`, `corrupt_strings`
    and `explain_error`. No Series is empty, and each element must be processed independently.
    """

    proposes_unseen_values: ClassVar[bool] = False  # else a candidate must occur in the training column

    @abstractmethod
    def restore_strings(self, observed_values: pd.Series) -> pd.Series:
        """Return candidates for distinct `observed_values`, by their index labels.

        A label may repeat or be absent. Null and unchanged values are ignored.
        """

    @abstractmethod
    def compute_string_likelihood(self, true_values: pd.Series, observed_values: pd.Series) -> pd.Series:
        """Return P(observed | true, this type) for distinct pairs, as floats or booleans."""

    @abstractmethod
    def corrupt_strings(self, true_values: pd.Series, rng: np.random.Generator) -> pd.Series:
        """Return `true_values` with this error, in the same order, and unchanged where it does not apply."""

    def propose_candidates(self, request: ProposalRequest) -> Iterator[ProposedValues]:
        vocabulary = request.vocabulary
        for column, column_codes in enumerate(vocabulary.codes_by_column):
            codes = column_codes[~vocabulary.is_blank[column_codes]]
            requested_codes = codes[request.is_requested[codes]]
            if not len(requested_codes):
                continue
            observed_values = pd.Series(vocabulary.texts[requested_codes], requested_codes, dtype=object)
            candidates = self.restore_strings(observed_values).dropna().astype(object)
            observed_codes, candidate_values = candidates.index.to_numpy(np.int64), candidates.to_numpy()
            is_valid = candidate_values != vocabulary.texts[observed_codes]
            if not (self.proposes_unseen_values and request.allows_unseen_values):
                is_valid &= candidates.isin(vocabulary.texts[codes[request.counts[codes] > 0]]).to_numpy()
            if is_valid.any():
                yield ProposedValues(column, observed_codes[is_valid], candidate_values[is_valid])

    def compute_likelihood(self, evidence: ValuePairs) -> Tensor:
        likelihood = np.zeros(0)
        if pair_count := len(evidence.columns):
            true_values, observed_values = (
                pd.Series(evidence.texts[codes.cpu().numpy()], dtype=object)
                for codes in (evidence.true_codes, evidence.observed_codes)
            )
            likelihood = np.array(self.compute_string_likelihood(true_values, observed_values), float)
        if likelihood.shape != (pair_count,) or not ((likelihood >= 0) & (likelihood <= 1)).all():
            raise InputError(
                f"compute_string_likelihood of the error type {self.name!r} must return one probability "
                f"from 0 to 1 for each of the {pair_count} pairs."
            )
        return torch.as_tensor(likelihood, device=evidence.columns.device)

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        return self.corrupt_strings(pd.Series(request.values, dtype=object), request.rng).to_numpy(object)


class ErrorTypeList:
    """A model's error types, in the order of the last axis of its rates and likelihoods."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._error_types = [ERROR_TYPES.get_class(name)() for name in names]
        for error_type in self:
            if error_type.is_fitted_by_em and not error_type.leaves_trace:
                raise InputError(
                    f"The error type {error_type.name!r} has leaves_trace=False, so EM cannot fit its rate. "
                    "Set is_fitted_by_em=False."
                )
        self.trace_indices = self.find_indices(lambda error_type: error_type.leaves_trace)
        self.em_indices = self.find_indices(lambda error_type: error_type.is_fitted_by_em)
        self.mimic_indices = self.find_indices(lambda error_type: error_type.mimics_valid_value)
        self.uses_near_spellings = any(error_type.uses_near_spellings for error_type in self)

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[ErrorType[Any]]:
        return iter(self._error_types)

    def __getitem__(self, index: int) -> ErrorType[Any]:
        return self._error_types[index]

    def find_indices(self, predicate: Callable[[ErrorType[Any]], bool]) -> list[int]:
        return [index for index, error_type in enumerate(self) if predicate(error_type)]

    def get_indices(self, *names: str) -> list[int]:
        """Return the indices of the types with these `names`, omitting those that the model lacks."""
        return [self.names.index(name) for name in names if name in self.names]

    def select_values(self, values: Tensor, name: str) -> Tensor:
        """Return one type's slice of [..., error types] `values`, or zeros if the model lacks the type."""
        if name not in self.names:
            return values.new_zeros(values.shape[:-1])
        return values[..., self.names.index(name)]

    def evaluate_trait(self, predicate: Callable[[ErrorType[Any]], bool], type_indices: Tensor) -> Tensor:
        """Return whether `predicate` holds for the type at each of `type_indices`, in the same shape."""
        return type_indices.new_tensor(list(map(predicate, self)), dtype=torch.bool)[type_indices]


def truncate_text(text: str) -> str:
    """Return `text` on one line, cut to `MAX_QUOTED_LENGTH` characters."""
    line = " ".join(text[: MAX_QUOTED_LENGTH + 1].splitlines())
    return line if len(text) <= MAX_QUOTED_LENGTH else f"{line[:MAX_QUOTED_LENGTH]}…"
