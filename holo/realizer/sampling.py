"""Sample synthetic errors from a fitted realizer and from learned rewrites."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.realizer.error_inputs import CorruptionRequest
from holo.realizer.error_types import ErrorTypeList
from holo.realizer.hyperparameters import RealizerHyperparameters, TypoHyperparameters
from holo.realizer.synthesis.rewrites import LearnedRewrite
from holo.realizer.typos import TypoModel
from holo.realizer.units import UnitRewrite
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import Vocabulary

REWRITE_TYPE_INDEX = -1  # the error type index of an error that a learned rewrite produced


@dataclass(frozen=True)
class ErrorSampler:
    error_rates: np.ndarray  # [columns, error types]
    typo_model: TypoModel
    placeholders: list[np.ndarray]  # by column: a sample of the texts of its missing cells
    partner_columns: np.ndarray  # [columns]: the column that each one swaps values with
    unit_rewrites: list[UnitRewrite]
    rewrites: list[LearnedRewrite]
    error_types: ErrorTypeList

    @property
    def total_error_rates(self) -> np.ndarray:
        """[columns]: the sum of the rates of all error types and rewrites."""
        totals = self.error_rates.sum(1)
        columns = [rewrite.column for rewrite in self.rewrites]
        np.add.at(totals, columns, [rewrite.error_rate for rewrite in self.rewrites])
        return totals

    def with_uniform_error_types(self, params: TypoHyperparameters) -> "ErrorSampler":
        """Return a sampler with the same total rates, uniform error types and no learned parameters."""
        rates = np.repeat(self.total_error_rates[:, None] / len(self.error_types), len(self.error_types), 1)
        typo_model = TypoModel.from_prior(len(rates), self.typo_model.edit_type_probs.device, params)
        return replace(self, error_rates=rates, typo_model=typo_model, unit_rewrites=[], rewrites=[])

    def sample_errors(
        self,
        vocabulary: Vocabulary,
        codes: np.ndarray,
        rate_factors: np.ndarray,
        rng: np.random.Generator,
        params: RealizerHyperparameters,
    ) -> pd.DataFrame:
        """Return the `row`, `column`, new `text` and error type index (`kind`) of each corrupted cell.

        `codes` is [rows, columns]. `rate_factors` is [columns] and multiplies the error rates.
        """
        cumulative_rates = (self.error_rates * rate_factors[:, None]).cumsum(1)
        uniforms = rng.random(codes.shape) * np.maximum(cumulative_rates[:, -1], 1)
        rows, columns = np.nonzero((uniforms < cumulative_rates[:, -1]) & ~vocabulary.is_blank[codes])
        type_indices = (cumulative_rates[columns] <= uniforms[rows, columns, None]).sum(1)
        texts = vocabulary.texts[codes[rows, columns]]
        for type_index in np.unique(type_indices):
            has_type = type_indices == type_index
            request = CorruptionRequest(
                vocabulary,
                codes,
                rows[has_type],
                columns[has_type],
                rng,
                self.typo_model,
                self.placeholders,
                self.partner_columns,
                self.unit_rewrites,
                params,
            )
            texts[has_type] = self.error_types[type_index].corrupt_values(request)
        parts = [pd.DataFrame({"row": rows, "column": columns, "text": texts, "kind": type_indices})]
        for rewrite in self.rewrites:
            column, texts = rewrite.column, _corrupt_with_rewrite(rewrite, vocabulary, codes)
            eligible_rows = np.flatnonzero(pd.notna(texts) & (texts != vocabulary.texts[codes[:, column]]))
            expected_count = rewrite.error_rate * rate_factors[column] * len(codes)
            rows = eligible_rows[rng.random(len(eligible_rows)) * len(eligible_rows) < expected_count]
            parts.append(
                pd.DataFrame({"row": rows, "column": column, "text": texts[rows], "kind": REWRITE_TYPE_INDEX})
            )
        errors = pd.concat(parts, ignore_index=True).drop_duplicates(["row", "column"])
        original_texts = vocabulary.texts[codes[errors["row"], errors["column"]]]
        return errors[errors["text"].to_numpy(object) != original_texts].reset_index(drop=True)


def _corrupt_with_rewrite(rewrite: LearnedRewrite, vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
    """Return [rows]: the text with the error that `rewrite` corrects, or None where it does not apply."""
    if rewrite.corruption_program:
        inverse, distinct_codes = pd.factorize(codes[:, rewrite.column])
        distinct_texts = pa.array(vocabulary.texts[distinct_codes], TEXT_TYPE)
        return rewrite.corruption_program.transform_texts(distinct_texts).to_numpy(False)[inverse]
    best_hypothesis = rewrite.hypotheses[0]
    if best_hypothesis.program:
        return np.full(len(codes), None)
    condition = best_hypothesis.conditions[0]
    if condition.operator == "repeats":
        return vocabulary.texts[codes[:, condition.column]]
    return np.full(len(codes), condition.text, object)
