"""Active learning: select the rows whose labels would be most informative.

Uncertain cells are grouped into error patterns, and a greedy cover selects rows that represent the largest
patterns.
"""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.detection.hyperparameters import QuestionHyperparameters
from holo.detection.pipeline import DetectionRun
from holo.inference.batch import CellIndices
from holo.inference.scoring import ScoringResult
from holo.intension.cooccurrence import compute_group_purity
from holo.settings import non_negative_field
from holo.supervision.cell_labels import (
    CHECKED_COLUMN,
    FINGERPRINT_COLUMN,
    REASON_COLUMN,
    RESERVED_COLUMNS,
    ROW_COLUMN,
)
from holo.table.fingerprints import compute_fingerprints
from holo.table.table import Table
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    count_occurrences,
    expand_segments,
    find_nonzero,
    find_sorted,
    gather_or_default,
    hash_combine,
    index_fields,
    sample_uniform_like,
    segment_max,
    segment_sum,
)


@dataclass
class QuestionSettings:
    rows: int = non_negative_field(20)
    """The number of rows to label in `questions.xlsx`."""
    hyperparameters: QuestionHyperparameters = field(default_factory=QuestionHyperparameters)
    """The hyperparameters of the uncertainty scores and the row selection."""


@dataclass(frozen=True)
class CellUncertainties:
    """One entry per cell and error pattern, so a cell may occur several times."""

    rows: Tensor
    columns: Tensor
    pattern_hashes: Tensor  # equal for one error pattern, also across columns
    uncertainty: Tensor


def select_rows_to_label(
    run: DetectionRun,
    scores: ScoringResult,
    settings: QuestionSettings,
    seed: int,
    uncertain_cells: pd.DataFrame | None = None,
) -> tuple[Tensor, Tensor]:
    """Return up to `settings.rows` rows, and a `[rows, columns]` mask of the cells to highlight in them.

    A pattern belongs to one column, and its family is the same pattern in all columns. Each step selects the
    row with the largest gain and then reduces the utility of its patterns and their families.
    `uncertain_cells` adds those of normalization, with `row`, `column`, `cluster` and `uncertainty`.
    """
    codes, is_labelled, params = run.preprocessed.codes, run.is_labelled, settings.hyperparameters
    candidate_rows = find_nonzero(
        is_labelled.any(1)
        | (sample_uniform_like(codes[:, 0], seed) * len(codes) <= params.max_candidate_rows)
    )
    uncertainties = compute_cell_uncertainties(run, scores, candidate_rows, params)
    if uncertain_cells is not None:
        uncertain_cells = uncertain_cells[uncertain_cells["row"].isin(candidate_rows.cpu().numpy())]
        rows, columns, clusters = (
            codes.new_tensor(uncertain_cells[name].to_numpy()) for name in ("row", "column", "cluster")
        )
        weights = (
            uncertainties.uncertainty.new_tensor(uncertain_cells["uncertainty"].to_numpy())
            * params.normalization_weight
        )
        uncertainties = concatenate_fields(
            [uncertainties, CellUncertainties(rows, columns, hash_combine(clusters, columns, -1), weights)]
        )
    # Count a pattern once per cell, even if the cell has several runs of that punctuation.
    occurrences, inverse = hash_combine(
        uncertainties.pattern_hashes, uncertainties.rows, uncertainties.columns
    ).unique(return_inverse=True)
    uncertainties = index_fields(uncertainties, segment_max(arange_like(inverse), inverse, len(occurrences)))
    entry_keys = hash_combine(uncertainties.pattern_hashes, uncertainties.columns, 0)
    pattern_keys, pattern_ids = entry_keys.unique(return_inverse=True)
    family_ids = torch.zeros_like(pattern_keys).scatter(
        0, pattern_ids, uncertainties.pattern_hashes.unique(return_inverse=True)[1]
    )
    pattern_count = len(pattern_keys)
    is_answered = CellIndices(uncertainties.rows, uncertainties.columns).gather_values(is_labelled)
    totals = segment_sum(uncertainties.uncertainty * ~is_answered, pattern_ids, pattern_count)
    utility = totals**params.pattern_size_exponent
    utility *= params.labelled_decay ** segment_sum(is_answered, pattern_ids, pattern_count)
    family_label_counts = segment_sum(is_answered, family_ids[pattern_ids], pattern_count)
    utility *= (
        params.cross_column_decay ** family_label_counts.clamp(max=params.max_cross_column_labels)[family_ids]
    )
    maxima = segment_max(uncertainties.uncertainty, pattern_ids, pattern_count)
    relevance = uncertainties.uncertainty / maxima[pattern_ids] * ~is_answered

    is_available = ~(is_labelled[candidate_rows] | run.is_skipped_column).all(1)
    tie_breakers = sample_uniform_like(is_available, seed).double() * 1e-9
    row_indices = torch.searchsorted(candidate_rows, uncertainties.rows)
    selected_rows, highlights = [], []
    for _ in range(min(settings.rows, int(is_available.sum()))):
        gains = utility[pattern_ids] * relevance
        row_gains = segment_sum(gains.double(), row_indices, len(tie_breakers)) + tie_breakers
        row = row_gains.masked_fill(~is_available, -1).argmax()
        entries = find_nonzero(row_indices == row)
        column_gains = segment_sum(gains[entries], uncertainties.columns[entries], codes.shape[1])
        highlights.append(column_gains > params.min_highlight_ratio * column_gains.max())
        utility[pattern_ids[entries]] *= 1 - (1 - params.labelled_decay) * relevance[entries]
        utility[torch.isin(family_ids, family_ids[pattern_ids[entries]])] *= params.cross_column_decay
        is_available[row] = False
        selected_rows.append(candidate_rows[row])
    if not selected_rows:
        return codes[:0, 0], is_labelled[:0]
    return torch.stack(selected_rows), torch.stack(highlights)


def build_labelling_form(
    table: Table, column_names: list[str], keys: list[str], rows: np.ndarray, cells: pd.DataFrame
) -> pd.DataFrame:
    """Return `rows` of `table` as row labels to fill in, with hints from the suspect `cells`."""
    suspects = cells[cells["row"].isin(rows)]
    hints = suspects["column"] + np.where(
        suspects["suggestion"] == "", ": suspect", ": " + suspects["suggestion"] + "?"
    )
    reasons = hints.groupby(suspects["row"]).agg("; ".join).reindex(rows, fill_value="").to_numpy(object)
    return pd.DataFrame(
        {
            ROW_COLUMN: rows,
            CHECKED_COLUMN: "",
            **{
                name: table.get_column(name).take(rows).to_numpy(False)
                for name in column_names
                if name not in RESERVED_COLUMNS
            },
            REASON_COLUMN: reasons,
            FINGERPRINT_COLUMN: compute_fingerprints(table, keys, rows),
        }
    )


def compute_cell_uncertainties(
    run: DetectionRun, scores: ScoringResult, rows: Tensor, params: QuestionHyperparameters
) -> CellUncertainties:
    """Return the positive uncertainties of the cells in `rows`, which must be sorted."""
    scorers = (
        _score_predictions,
        _score_unusual_values,
        _score_punctuation,
        _score_duplicated_values,
        _score_split_groups,
    )
    parts = [scorer(run, scores, rows, params) for scorer in scorers]
    uncertainties = concatenate_fields(
        [
            CellUncertainties(*part[:2], hash_combine(part[2], scorer_index, 0), part[3].float())
            for scorer_index, part in enumerate(parts)
        ]
    )
    return index_fields(
        uncertainties,
        find_nonzero((uncertainties.uncertainty > 0) & ~run.is_skipped_column[uncertainties.columns]),
    )


_UncertaintyFields = tuple[Tensor, Tensor, Tensor, Tensor]  # in the order of `CellUncertainties`


def _score_predictions(
    run: DetectionRun, scores: ScoringResult, rows: Tensor, params: QuestionHyperparameters
) -> _UncertaintyFields:
    """Score the model's predictions by the probability that the best decision is wrong."""
    predictions = index_fields(
        scores.predictions, find_nonzero(find_sorted(rows, scores.predictions.rows) >= 0)
    )
    p_wrong_decision = 1 - torch.maximum(predictions.p_suggestion, 1 - predictions.p_error)
    uncertainty = (
        torch.minimum(p_wrong_decision, params.max_correction_uncertainty + 1 - predictions.p_error)
        + params.confirmation_uncertainty * predictions.p_error
    )
    is_rewrite = scores.explanations["kind"] == "rewrite"
    explanations = scores.explanations.assign(reason=scores.explanations["reason"].where(is_rewrite, ""))
    explanation_ids = predictions.rows.new_tensor(
        explanations.groupby(["kind", "reason"]).ngroup().to_numpy()
    )
    is_rewritten = gather_or_default(
        run.is_skipped_column.new_tensor(is_rewrite.to_numpy()), predictions.explanation_indices
    )
    # Cells on which a rewrite's hypotheses disagree in the same way share a pattern.
    explanation_hashes = hash_combine(
        gather_or_default(explanation_ids, predictions.explanation_indices),
        (predictions.p_suggestion * params.suggestion_bin_count).long() * is_rewritten,
        1,
    )
    pattern_hashes = torch.where(
        predictions.explanation_indices >= 0, explanation_hashes, predictions.error_types
    )
    uncertainty = torch.where(
        is_rewritten,
        params.rewrite_weight * p_wrong_decision + params.confirmation_uncertainty,
        params.random_error_weight * uncertainty,
    )
    if source_model := run.batch.scorer.model.source_model:  # one label resolves an entity
        is_attribute = source_model.is_attribute[predictions.columns]
        entities = run.batch.context_codes[predictions.rows, source_model.entity_column]
        type_count = len(run.batch.scorer.model.realizer.error_types)
        pattern_hashes = torch.where(is_attribute, hash_combine(entities, type_count, 2), pattern_hashes)
        # Entities are numerous, so the exponent selects the most uncertain ones.
        uncertainty = torch.where(
            is_attribute, params.entity_weight * p_wrong_decision**params.entity_exponent, uncertainty
        )
    return predictions.rows, predictions.columns, pattern_hashes, uncertainty


def _score_unusual_values(
    run: DetectionRun, scores: ScoringResult, rows: Tensor, params: QuestionHyperparameters
) -> _UncertaintyFields:
    """Score missing values, repeated spelling variants and rare shapes."""
    features, model = run.features, run.batch.scorer.model
    flags, outlier_scores = features.value_flags, features.outlier_scores
    min_count = run.batch.scorer.settings.intension.hyperparameters.purity.min_group_size
    is_repeated = gather_or_default(model.observed_counts, features.distinct_codes) >= min_count
    is_blank = flags["missing"].new_tensor(model.vocabulary.is_blank)[features.distinct_codes]
    is_variant = flags["spelling"] & is_repeated
    value_uncertainty = (
        flags["missing"]
        * torch.where(
            is_blank, params.blank_uncertainty, params.placeholder_factor * params.blank_uncertainty
        )
        + params.spelling_variant_uncertainty * is_variant
    )
    shape_uncertainty = params.rare_shape_uncertainty * (
        outlier_scores.is_rare_bin[:, 0] + params.type_error_factor * flags["type"]
    )
    pattern_hashes = torch.where(
        value_uncertainty > 0, features.distinct_codes, features.descriptors.histogram_keys[:, 0]
    )
    uncertainty = torch.where(value_uncertainty > 0, value_uncertainty, shape_uncertainty)
    cells = _find_unmodified_cells(run, rows, uncertainty > 0)
    value_indices = cells.gather_values(features.value_indices)
    return (
        cells.rows,
        cells.columns,
        pattern_hashes[value_indices],
        uncertainty[value_indices] * _compute_unexplained_weights(run, cells, params),
    )


def _score_punctuation(
    run: DetectionRun, scores: ScoringResult, rows: Tensor, params: QuestionHyperparameters
) -> _UncertaintyFields:
    """Score each run of punctuation that occurs in a minority of its column."""
    features, descriptors = run.features, run.features.descriptors
    fractions = features.profiles.compute_punctuation_fractions(descriptors)
    uncertainty = torch.where(
        descriptors.is_irregular_punctuation,
        params.irregular_punctuation_uncertainty,
        params.regular_punctuation_uncertainty,
    ) * (fractions < params.max_minority_fraction)
    run_indices = find_nonzero(
        (uncertainty > 0) & ~features.value_flags["missing"][descriptors.punctuation_value_indices]
    )
    run_counts = torch.bincount(
        descriptors.punctuation_value_indices[run_indices], minlength=len(features.distinct_codes)
    )
    cells = _find_unmodified_cells(run, rows, run_counts > 0)
    value_indices = cells.gather_values(features.value_indices)
    cell_indices, offsets = expand_segments(run_counts[value_indices])
    cell_runs = run_indices[(run_counts.cumsum(0) - run_counts)[value_indices[cell_indices]] + offsets]
    weights = _compute_unexplained_weights(run, cells, params)[cell_indices]
    return (
        cells.rows[cell_indices],
        cells.columns[cell_indices],
        descriptors.punctuation_keys[cell_runs],
        uncertainty[cell_runs] * weights,
    )


def _score_duplicated_values(
    run: DetectionRun, scores: ScoringResult, rows: Tensor, params: QuestionHyperparameters
) -> _UncertaintyFields:
    """Score the cells that repeat another cell of their row."""
    is_copy = run.features.is_duplicated_in_row[rows]
    lengths = run.features.descriptors.measurements[:, 1]
    min_length = run.batch.scorer.settings.intension.hyperparameters.purity.min_group_size
    is_copy = is_copy & (lengths >= min_length)[run.features.value_indices[rows]]
    cells = CellIndices.from_mask(is_copy & (is_copy.float().mean(0) < params.max_minority_fraction))
    return (
        rows[cells.rows],
        cells.columns,
        cells.rows * 0,
        torch.full_like(cells.rows, 1) * params.duplicate_uncertainty,
    )


def _score_split_groups(
    run: DetectionRun, scores: ScoringResult, rows: Tensor, params: QuestionHyperparameters
) -> _UncertaintyFields:
    """Score large minorities in the groups of a context whose groups are mostly pure."""
    model, codes, empty = run.batch.scorer.model, run.preprocessed.codes[rows], rows[:0]
    parts, is_accepted = [(empty, empty, empty, empty.float())], run.p_error[rows] < 0.5
    host_codes = codes.cpu().numpy()
    purity_params = run.batch.scorer.settings.intension.hyperparameters.purity
    for column, contexts in enumerate(model.contexts.to_term_lists() if len(rows) else []):
        context_columns = [
            terms[0].column for terms in contexts if len(terms) == 1 and not terms[0].is_binned
        ]
        dependency_slots = find_nonzero(run.detection_model.is_dependency_context[column]).tolist()
        if any(len(contexts[slot]) == 1 for slot in dependency_slots):
            continue  # the model already has a determinant of this column
        for context_column in context_columns[: params.max_split_contexts]:
            purity = compute_group_purity(
                host_codes[:, context_column], host_codes[:, column], purity_params
            )[0]
            if purity > params.min_split_context_purity:
                pair_hashes = hash_combine(codes[:, column], codes[:, context_column], context_column)
                group_ids = codes[:, context_column].unique(return_inverse=True)[1]
                value_counts = count_occurrences(pair_hashes)
                group_sizes = torch.bincount(group_ids)[group_ids]
                majority_counts = segment_max(value_counts, group_ids, len(group_ids))[group_ids]
                indices = find_nonzero(
                    (value_counts >= purity_params.min_group_size)
                    & (value_counts < majority_counts)
                    & (majority_counts < purity_params.purity_threshold * group_sizes)
                    & is_accepted[:, column]
                )
                size_discounts = (1 - group_sizes[indices] / len(rows)) ** params.group_size_exponent
                # A group that covers much of the table is a default value, such as 0, and determines nothing.
                uncertainty = params.split_group_uncertainty * purity**params.purity_exponent * size_discounts
                parts.append(
                    (rows[indices], torch.full_like(indices, column), pair_hashes[indices], uncertainty)
                )
    cell_rows, columns, pattern_hashes, uncertainty = (
        torch.cat(tensors) for tensors in zip(*parts, strict=True)
    )
    return cell_rows, columns, pattern_hashes, uncertainty


def _compute_unexplained_weights(
    run: DetectionRun, cells: CellIndices, params: QuestionHyperparameters
) -> Tensor:
    """Return `[cells]` weights that discount the anomalies which the model already predicts as errors."""
    return 1 - params.explained_discount * cells.gather_values(run.p_error)


def _find_unmodified_cells(run: DetectionRun, rows: Tensor, value_mask: Tensor) -> CellIndices:
    """Return the cells of `rows` whose value is in `value_mask` and that preprocessing did not replace."""
    is_unmodified = run.preprocessed.observed_codes[rows] == run.preprocessed.codes_without_labels[rows]
    cells = CellIndices.from_mask(value_mask[run.features.value_indices[rows]] & is_unmodified)
    return CellIndices(rows[cells.rows], cells.columns)
