"""Build the `reason` column of cells.csv: why each suspect cell is considered wrong."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import pandas as pd
from torch import Tensor

from holo.inference.hyperparameters import ScoringHyperparameters
from holo.inference.model import CleaningModel
from holo.inference.predictions import CellPredictions
from holo.realizer.error_inputs import DetectedErrors
from holo.realizer.error_types import truncate_text
from holo.table.vocabulary import NULL_CODE

type StringArray = np.ndarray  # of str objects, one per cell


@dataclass(frozen=True)
class _SuspectArrays:
    """The fields of `CellPredictions` that reasons need, as `[cells]` NumPy arrays."""

    rows: np.ndarray
    columns: np.ndarray
    observed_codes: np.ndarray
    suggested_codes: np.ndarray
    error_types: np.ndarray
    violated_rule_indices: np.ndarray
    best_context_slots: np.ndarray
    agreeing_row_counts: np.ndarray
    group_sizes: np.ndarray
    observed_value_counts: np.ndarray
    suggested_value_counts: np.ndarray
    explanation_indices: np.ndarray

    @classmethod
    def from_predictions(cls, predictions: CellPredictions) -> Self:
        return cls(*(getattr(predictions, field.name).cpu().numpy() for field in fields(cls)))

    def select_texts(
        self, *choices: tuple[np.ndarray | bool, str | Callable[[Self], StringArray]]
    ) -> StringArray:
        """Return each cell's text from the first `(condition, text)` choice that applies, or an empty one."""
        texts, is_pending = np.full(len(self.rows), "", object), np.ones(len(self.rows), bool)
        for condition, text in choices:
            if len(indices := np.flatnonzero(is_pending & condition)):
                texts[indices] = text if isinstance(text, str) else text(self._select_cells(indices))
                is_pending[indices] = False
        return texts

    def _select_cells(self, indices: np.ndarray) -> Self:
        return type(self)(*(array[indices] for array in vars(self).values()))


def explain_suspects(
    model: CleaningModel,
    codes: Tensor,
    predictions: CellPredictions,
    explanations: pd.DataFrame,
    min_cited_fraction: float,
    scoring_params: ScoringHyperparameters,
) -> StringArray:
    """Return one reason per cell. `explanations` are those of the external predictions."""
    formatter = _ReasonFormatter(
        model,
        predictions.cells.scatter_values(codes, predictions.get_imputed_codes(scoring_params)).cpu().numpy(),
        min_cited_fraction,
    )
    suspects = _SuspectArrays.from_predictions(predictions)
    external_reasons = explanations["reason"].to_numpy(object)
    external_suggestions = explanations["suggestion"].to_numpy(int)

    def explain_external(suspects: _SuspectArrays) -> StringArray:
        evidence_texts = suspects.select_texts(
            (
                suspects.suggested_codes != external_suggestions[suspects.explanation_indices],
                formatter.describe_evidence,
            )
        )
        return _join_clauses(external_reasons[suspects.explanation_indices], evidence_texts)

    return suspects.select_texts(
        (suspects.explanation_indices >= 0, explain_external), (True, formatter.explain_prediction)
    )


class _ReasonFormatter:
    """Formats reason clauses. `imputed_codes` is the `[rows, columns]` table with suspect cells imputed."""

    def __init__(self, model: CleaningModel, imputed_codes: np.ndarray, min_cited_fraction: float) -> None:
        self.model, self.imputed_codes, self.min_cited_fraction = model, imputed_codes, min_cited_fraction
        self.texts = model.vocabulary.texts
        self.column_names = np.array(model.vocabulary.column_names, object)
        # One reason per rule, and an empty last one for the rule index -1.
        rule_reasons = [
            "" if fitted.is_claim_rule else f"it breaks the rule {fitted.rule.text}"
            for fitted in model.fitted_rules
        ]
        self.rule_reasons = np.array([*rule_reasons, ""], object)

    def explain_prediction(self, suspects: _SuspectArrays) -> StringArray:
        no_suggestion_texts = suspects.select_texts(
            (suspects.suggested_codes == NULL_CODE, "no known value fits well enough to suggest")
        )
        return _join_clauses(
            self.describe_evidence(suspects),
            self._describe_error(suspects),
            self.rule_reasons[suspects.violated_rule_indices],
            no_suggestion_texts,
        )

    def describe_evidence(self, suspects: _SuspectArrays) -> StringArray:
        """Return the evidence for each suggestion: the sources, a context group, or the frequencies."""
        is_attribute: np.ndarray | bool = False
        if source_model := self.model.source_model:
            is_attribute = source_model.is_attribute.cpu().numpy()[suspects.columns]
            is_attribute &= self.imputed_codes[suspects.rows, source_model.entity_column] >= 0
        has_context = self.model.contexts.is_used.cpu().numpy()[suspects.columns, suspects.best_context_slots]
        is_more_frequent = suspects.suggested_value_counts > suspects.observed_value_counts
        cites_frequency = np.array(
            [error_type.cites_frequency for error_type in self.model.realizer.error_types]
        )
        min_agreeing_counts = np.maximum(1, self.min_cited_fraction * suspects.group_sizes.astype(float))
        return suspects.select_texts(
            (suspects.suggested_codes == NULL_CODE, ""),
            (is_attribute, self._describe_sources),
            (has_context & (suspects.agreeing_row_counts >= min_agreeing_counts), self._describe_group),
            (is_more_frequent & cites_frequency[suspects.error_types], self._describe_frequencies),
            (
                True,
                lambda suspects: (
                    "the rest of the row and column suggest " + self._format_values(suspects.suggested_codes)
                ),
            ),
        )

    def _describe_sources(self, suspects: _SuspectArrays) -> StringArray:
        source_model = self.model.source_model
        assert source_model
        entity = f"{self.column_names[source_model.entity_column]} " + self._format_values(
            self.imputed_codes[suspects.rows, source_model.entity_column]
        )
        suffix = f", each weighed by the trust in its {self.column_names[source_model.source_column]}"
        return "the rows with " + entity + " say " + self._format_values(suspects.suggested_codes) + suffix

    def _describe_group(self, suspects: _SuspectArrays) -> StringArray:
        def format_counts(agreeing_count: float, group_size: float) -> str:
            total = f" of {group_size:,.0f}" if group_size > agreeing_count else ""
            return f"{agreeing_count:,.0f}{total} other {'row' if group_size == 1 else 'rows'} with "

        verb = suspects.select_texts((suspects.agreeing_row_counts == 1, " says "), (True, " say "))
        return (
            _map_distinct(format_counts, suspects.agreeing_row_counts, suspects.group_sizes)
            + self._describe_context(suspects)
            + verb
            + self._format_values(suspects.suggested_codes)
        )

    def _describe_context(self, suspects: _SuspectArrays) -> StringArray:
        """Return the context values that the rows of each cell's group share."""
        column_count, phrases = len(self.column_names), []

        def format_term(column: int, code: int) -> str:
            name = self.column_names[column]
            return f"a similar {name}" if code == NULL_CODE else f"{name} {truncate_text(self.texts[code])}"

        for token_indices in (
            self.model.contexts.token_indices.cpu().numpy()[suspects.columns, suspects.best_context_slots].T
        ):
            columns = token_indices % column_count
            is_exact = token_indices < column_count
            is_term = token_indices < 2 * column_count
            codes = np.where(is_exact, self.imputed_codes[suspects.rows, columns], NULL_CODE)
            phrases.append(np.where(is_term, _map_distinct(format_term, columns, codes), ""))
        return _join_clauses(*phrases, separator=" and ")

    def _describe_frequencies(self, suspects: _SuspectArrays) -> StringArray:
        suggested_texts = _map_distinct(
            lambda count: f"{count:,.0f} other {'row says' if count == 1 else 'rows say'} ",
            suspects.suggested_value_counts,
        )
        observed_texts = _map_distinct(
            lambda count: f", and {count:,.0f} this" if count else ", and none this",
            suspects.observed_value_counts,
        )
        return suggested_texts + self._format_values(suspects.suggested_codes) + observed_texts

    def _describe_error(self, suspects: _SuspectArrays) -> StringArray:
        """Return each cell's explanation by its error type, which receives every distinct error once."""
        violates_rule = self.rule_reasons[suspects.violated_rule_indices] != ""
        is_seen = suspects.observed_value_counts != 0
        representatives, inverse = _find_distinct(
            suspects.error_types, suspects.suggested_codes, suspects.observed_codes, violates_rule, is_seen
        )
        partner_names = self.column_names[self.model.column_swaps.partner_columns.cpu().numpy()]
        explanations = np.empty(len(representatives), object)
        type_indices = suspects.error_types[representatives]
        for type_index in np.unique(type_indices).tolist():
            has_type = type_indices == type_index
            indices = representatives[has_type]
            suggestions = suspects.suggested_codes[indices]
            errors = DetectedErrors(
                true_values=np.where(suggestions == NULL_CODE, "", self.texts[suggestions]),
                observed_values=self.texts[suspects.observed_codes[indices]],
                partner_names=partner_names[suspects.columns[indices]],
                violates_rule=violates_rule[indices],
                is_seen=is_seen[indices],
            )
            explanations[has_type] = self.model.realizer.error_types[type_index].explain_error(errors)
        return explanations[inverse]

    def _format_values(self, codes: np.ndarray) -> StringArray:
        return _map_distinct(lambda code: truncate_text(self.texts[code]), codes)


def _map_distinct(formatter: Callable[..., str], *arrays: np.ndarray) -> StringArray:
    """Map `formatter` over `arrays`, calling it once per distinct combination of their elements."""
    representatives, inverse = _find_distinct(*arrays)
    texts = list(map(formatter, *(array[representatives].tolist() for array in arrays)))
    return np.array(texts, object)[inverse]


def _find_distinct(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one cell's index per distinct combination of `arrays`, and each cell's combination index."""
    keys = np.zeros(len(arrays[0]), np.int64)
    for array in arrays:
        keys, distinct = pd.factorize(keys * len(keys) + pd.factorize(array)[0])
    representatives = np.empty(len(distinct), np.int64)
    representatives[keys] = np.arange(len(keys))
    return representatives, keys


def _join_clauses(*clauses: StringArray, separator: str = "; ") -> StringArray:
    """Join the non-empty `clauses` of each cell with `separator`."""
    sentence = clauses[0].copy()
    for clause in clauses[1:]:
        indices = np.flatnonzero(clause.astype(bool))
        sentence[indices] += np.where(
            sentence[indices].astype(bool), separator + clause[indices], clause[indices]
        )
    return sentence
