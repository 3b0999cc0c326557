"""The error types that a model has by default."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import torch
from rapidfuzz.distance import OSA, Levenshtein
from torch import Tensor

from holo.realizer.error_inputs import (
    CellEvidence,
    CorruptionRequest,
    DetectedErrors,
    ProposalRequest,
    ProposedValues,
    RateEstimates,
    ValuePairs,
)
from holo.realizer.error_types import ERROR_TYPES, ErrorType, truncate_text
from holo.realizer.hyperparameters import ErrorHyperparameters
from holo.realizer.typos import randomize_characters, sample_typos, truncate_randomly
from holo.realizer.units import UnitSymbolRewrite
from holo.similarity.edit_operations import EditOperations
from holo.tensor_ops import gather_rows

# A model file without a list of error types has these, in this order.
DEFAULT_ERROR_TYPES = ("typo", "case", "unit", "digits", "partial", "exchange", "swap", "junk", "missing")


@ERROR_TYPES.register_class
class Typo(ErrorType[ValuePairs]):
    """A few characters are replaced, inserted, deleted or transposed."""

    name = "typo"
    uses_near_spellings = True
    forces_comparison = False

    def propose_candidates(self, request: ProposalRequest) -> Iterator[ProposedValues]:
        """Undo the character substitutions that recur in a column, such as 0 for O."""
        if request.character_model is None:
            return
        is_rare = request.is_requested & (request.counts <= request.params.errors.max_restored_count)
        for substitution in request.character_substitutions:
            codes = request.vocabulary.codes_by_column[substitution.column]
            if len(codes := codes[is_rare[codes]]):
                source_indices, values = substitution.propose_corrections(
                    request.vocabulary.texts[codes],
                    request.character_model,
                    request.device,
                    request.intension_params,
                    request.params.typos,
                )
                yield ProposedValues(substitution.column, codes[source_indices], values)

    def compute_likelihood(self, evidence: ValuePairs) -> Tensor:
        return evidence.edit_likelihood * ~evidence.differences.is_digit_change

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        return sample_typos(request.values, request.columns, request.typos, request.rng, request.params.typos)

    def explain_error(self, errors: DetectedErrors) -> list[str]:
        return list(map(_describe_edits, errors.true_values, errors.observed_values))


@ERROR_TYPES.register_class
class CaseChange(ErrorType[ValuePairs]):
    """Only letter case or spacing differs."""

    name = "case"
    uses_near_spellings = True
    indicates_drift = False

    def compute_likelihood(self, evidence: ValuePairs) -> Tensor:
        return evidence.differences.is_case_change / evidence.params.errors.case_variant_count

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        values = request.values
        strings = pd.Series(values, dtype=object).str
        return request.choose_variants(strings.upper(), strings.lower(), strings.title(), values + " ")

    def explain_error(self, errors: DetectedErrors) -> str:
        return "only letter case or spacing differs"


@ERROR_TYPES.register_class
class UnitMismatch(ErrorType[ValuePairs]):
    """A number is off by a power of ten, or has a unit symbol that its column does not use."""

    name = "unit"
    cites_frequency = False

    def propose_candidates(self, request: ProposalRequest) -> Iterator[ProposedValues]:
        for rewrite in request.unit_rewrites:
            codes = rewrite.find_affected_codes(request.vocabulary)
            codes = codes[request.is_requested[codes]]
            yield ProposedValues(rewrite.column, codes, rewrite.correct_values(request.vocabulary, codes))

    def compute_likelihood(self, evidence: ValuePairs) -> Tensor:
        return evidence.is_unit_rewrite

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        values = request.values
        for column in np.unique(request.columns).tolist():
            if request.vocabulary.formats[column].kind == "number":
                in_column = request.columns == column
                codes = request.codes[request.rows[in_column], column]
                values[in_column] = self._change_unit(request, column, codes)
        return values

    def explain_error(self, errors: DetectedErrors) -> str:
        return "its unit is not the column's"

    def _change_unit(self, request: CorruptionRequest, column: int, codes: np.ndarray) -> np.ndarray:
        """Apply the inverse of the column's unit rewrite to `codes`, or multiply by 1000 if it has none."""
        vocabulary = request.vocabulary
        values, numbers = vocabulary.texts[codes], vocabulary.numbers[codes]
        rewrite = next((rewrite for rewrite in request.unit_rewrites if rewrite.column == column), None)
        if isinstance(rewrite, UnitSymbolRewrite):
            return values + rewrite.symbol if rewrite.symbol.strip() == "%" else rewrite.symbol + values
        is_scalable = np.abs(numbers) < 1e100
        scaled_numbers = np.where(is_scalable, numbers, 0) * 10.0 ** (
            -rewrite.exponent if rewrite else request.params.errors.default_scale_exponent
        )
        return np.where(is_scalable, vocabulary.formats[column].format_values(scaled_numbers), values)


@ERROR_TYPES.register_class
class DigitTypo(ErrorType[ValuePairs]):
    """A typo in digits alone, whose result is as plausible as the true value."""

    name = "digits"
    is_self_evident = False
    is_fitted_by_em = False
    mimics_valid_value = True
    uses_near_spellings = True

    def compute_likelihood(self, evidence: ValuePairs) -> Tensor:
        return evidence.edit_likelihood * evidence.differences.is_digit_change

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        return randomize_characters(
            request.values, request.params.errors.digit_typo_fraction, request.rng, include_letters=False
        )

    def explain_error(self, errors: DetectedErrors) -> list[str]:
        return list(map(_describe_edits, errors.true_values, errors.observed_values))


@ERROR_TYPES.register_class
class PartialValue(ErrorType[ValuePairs]):
    """The value is truncated, or has extra text attached."""

    name = "partial"
    is_fitted_by_em = False
    mimics_valid_value = True
    uses_near_spellings = True

    def compute_likelihood(self, evidence: ValuePairs) -> Tensor:
        return compute_containment_likelihood(evidence.differences, evidence.params.errors)

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        truncated_values = truncate_randomly(request.values, request.rng)
        suffixes = truncate_randomly(request.sample_values(request.columns), request.rng)
        return request.choose_variants(truncated_values, request.values + " " + suffixes)

    def explain_error(self, errors: DetectedErrors) -> list[str]:
        return [
            "it is cut short" if len(observed_value) < len(true_value) else "it has extra text attached"
            for true_value, observed_value in zip(errors.true_values, errors.observed_values, strict=True)
        ]


@ERROR_TYPES.register_class
class ColumnSwap(ErrorType[CellEvidence]):
    """Two cells of a row hold each other's values. The partner cell supplies the candidate."""

    name = "exchange"
    leaves_trace = False
    is_fitted_by_em = False

    def compute_likelihood(self, evidence: CellEvidence) -> Tensor:
        return evidence.exchange_rates

    def compute_guess_likelihood(self, evidence: CellEvidence, guess_indices: Tensor) -> Tensor:
        return evidence.exchange_rates[guess_indices] > 0

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        return request.vocabulary.texts[request.codes[request.rows, request.partner_columns[request.columns]]]

    def explain_error(self, errors: DetectedErrors) -> list[str]:
        return [f"it has changed places with {name}" for name in errors.partner_names]


class UnrelatedValue(ErrorType[CellEvidence]):
    """Base class of the error types whose result carries no information about the true value."""

    leaves_trace = False
    identifies_true_value = False
    is_self_evident = False
    is_fitted_by_em = False

    def explain_error(self, errors: DetectedErrors) -> list[str]:
        predicates = np.where(
            errors.is_seen, "does not fit the rest of this row", "is unlike what such rows hold"
        )
        return [
            "" if violates_rule else f"{truncate_text(value)} {predicate}"
            for value, predicate, violates_rule in zip(
                errors.observed_values, predicates, errors.violates_rule, strict=True
            )
        ]


@ERROR_TYPES.register_class
class Substitution(UnrelatedValue):
    """The cell holds another row's value."""

    name = "swap"
    mimics_valid_value = True

    def compute_likelihood(self, evidence: CellEvidence) -> Tensor:
        fraction = evidence.observed_fraction
        likelihood = (
            evidence.rates[self.name] * fraction
            + evidence.overwrite_rates
            + evidence.params.min_rate * fraction
        )
        return gather_rows(likelihood, evidence.cell_indices) + evidence.repeat_probability

    def compute_guess_likelihood(self, evidence: CellEvidence, guess_indices: Tensor) -> Tensor:
        return evidence.observed_fraction

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        return request.sample_values(request.columns)


@ERROR_TYPES.register_class
class RandomText(UnrelatedValue):
    """The cell holds text that is unrelated to its column."""

    name = "junk"
    mimics_valid_value = True

    def compute_likelihood(self, evidence: CellEvidence) -> Tensor:
        probability = evidence.random_text_probability
        likelihood = evidence.rates[self.name] * probability + evidence.params.min_rate * probability
        return gather_rows(likelihood * ~evidence.is_missing, evidence.cell_indices)

    def compute_guess_likelihood(self, evidence: CellEvidence, guess_indices: Tensor) -> Tensor:
        return evidence.random_text_probability * (evidence.observed_fraction == 0) * ~evidence.is_missing

    def estimate_rate(self, estimates: RateEstimates) -> Tensor:
        return torch.where(estimates.is_measurable, estimates.default, estimates.anchor_median)

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        garbled_values = randomize_characters(
            request.values, request.params.errors.random_text_fraction, request.rng
        )
        random_columns = request.rng.integers(request.codes.shape[1], size=len(request.rows))
        return request.choose_variants(garbled_values, request.sample_values(random_columns))


@ERROR_TYPES.register_class
class MissingValue(UnrelatedValue):
    """The cell is blank or holds a placeholder.

    The posterior applies its rate, relative to the probability that the cell is legitimately missing.
    """

    name = "missing"
    cites_frequency = False
    indicates_drift = False

    def compute_likelihood(self, evidence: CellEvidence) -> Tensor:
        return gather_rows(evidence.is_missing, evidence.cell_indices)

    def compute_guess_likelihood(self, evidence: CellEvidence, guess_indices: Tensor) -> Tensor:
        return evidence.is_missing

    def estimate_rate(self, estimates: RateEstimates) -> Tensor:
        params = estimates.params
        limited_rates = estimates.measured.clamp(
            max=params.max_unanchored_missing_ratio * estimates.anchor_median
        )
        return params.missing_rate_margin * torch.where(
            estimates.is_anchored, estimates.measured, limited_rates
        )

    def corrupt_values(self, request: CorruptionRequest) -> np.ndarray:
        values = request.values
        for column in np.unique(request.columns).tolist():
            in_column = request.columns == column
            values[in_column] = request.rng.choice(request.placeholders[column], in_column.sum())
        return values

    def explain_error(self, errors: DetectedErrors) -> list[str]:
        return [
            (f"{truncate_text(value)} is a placeholder" if value.strip() else "the cell is blank")
            + ("" if violates_rule else ", and nothing in the row explains that")
            for value, violates_rule in zip(errors.observed_values, errors.violates_rule, strict=True)
        ]


def compute_containment_likelihood(differences: EditOperations, params: ErrorHyperparameters) -> Tensor:
    """Return [pairs]: the probability of the target as a truncation or an extension of the source."""
    extension_likelihood = (
        params.attached_character_probability ** differences.length_changes.clamp(min=0).double()
        / params.extension_variant_count
    )
    likelihood = torch.where(
        differences.length_changes > 0,
        extension_likelihood,
        params.truncation_probability / differences.source_lengths,
    )
    return likelihood * (
        differences.is_prefix_or_suffix & ~differences.is_case_change & (differences.length_changes.abs() > 1)
    )


def _describe_edits(true_value: str, observed_value: str) -> str:
    if not true_value:
        return "it looks misspelled"
    edits: list[Any] = Levenshtein.editops(true_value, observed_value).as_list()
    if len(edits) == 2 and OSA.distance(true_value, observed_value) == 1:
        return "two characters are the wrong way round"
    if all(operation == "replace" for operation, _, _ in edits):
        replacements = {(observed_value[target], true_value[source]) for _, source, target in edits}
        if len(replacements) == 1:
            return "{!r} stands for {!r}".format(*replacements.pop())
    if len(edits) > 1:
        return f"{len(edits)} characters differ"
    [(operation, source, target)] = edits
    is_deletion = operation == "delete"
    character = true_value[source] if is_deletion else observed_value[target]
    noun = "letter" if character.isalpha() else "digit" if character.isdigit() else "character"
    return f"one {noun} is {'missing' if is_deletion else 'extra'}"
