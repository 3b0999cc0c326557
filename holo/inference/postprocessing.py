"""Update scoring results with external predictions, rejected values and calibration on labelled cells.

External predictions come from labels, rewrites, reference tables and detectors.
"""

from dataclasses import fields, replace

import pandas as pd
import torch
from torch import Tensor

from holo.inference.batch import CellIndices, CellScorer, ScoringBatch
from holo.inference.hyperparameters import CalibrationHyperparameters, ScoringHyperparameters
from holo.inference.model import CleaningModel
from holo.inference.posterior import Posterior
from holo.inference.predictions import (
    CandidateProbabilities,
    CellPredictions,
)
from holo.inference.scoring import ScoringResult, score_rows
from holo.progress import StageTracker
from holo.supervision.preprocessing import EXTERNAL_PREDICTION_DTYPES, PreprocessedTable
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    SparseSums,
    arange_like,
    concatenate_fields,
    find_nonzero,
    find_sorted,
    gather_or_default,
    index_fields,
    pack_keys,
    segment_argmax,
    segment_sum,
    unpack_keys,
)


def merge_predictions(batch: ScoringBatch, scores: ScoringResult, external: pd.DataFrame) -> ScoringResult:
    """Merge `external`, which has the columns of `EXTERNAL_PREDICTION_DTYPES`, into `scores`.

    An external prediction redistributes `p_correct`, the probability that the model left to the value it
    read:

        P(v) = P_model(v) + p_correct * P_external(v)

    If preprocessing applied the suggestion, the model read that value, and redistributes its `p_suggestion`.
    """
    params = batch.scorer.settings.inference.hyperparameters.scoring
    if external.empty:
        return scores
    external = external.sort_values(["row", "column"], ignore_index=True)
    rows, columns, observed_codes, suggested_codes, p_error, p_suggestion, p_guess, is_applied = (
        torch.tensor(external[name].to_numpy(), device=batch.context_codes.device)
        for name in list(EXTERNAL_PREDICTION_DTYPES)[:-2]
    )
    cells, all_cells = CellIndices(rows, columns), arange_like(rows)
    (predictions, candidate_probs), (other_predictions, other_probs) = _partition_scores(scores, cells)
    guess_predictions, guess_probs = _predict_from_context(
        batch, index_fields(cells, find_nonzero(p_guess > 0))
    )
    baseline = _overwrite_predictions(
        _overwrite_predictions(CellPredictions.from_correct_cells(cells), guess_predictions), predictions
    )

    p_correct = 1 - baseline.p_error
    model_weights = torch.where(is_applied, p_suggestion, 1)
    candidate_cells = _find_cell_indices(cells, candidate_probs)
    guess_cells = _find_cell_indices(cells, guess_probs)
    updated, updated_probs = _rebuild_predictions(
        replace(baseline, observed_codes=observed_codes),
        (candidate_cells, candidate_probs.codes, candidate_probs.probs * model_weights[candidate_cells]),
        (all_cells, suggested_codes, p_suggestion * p_correct),
        (all_cells, observed_codes, (1 - p_error) * torch.where(is_applied, 1, p_correct)),
        (guess_cells, guess_probs.codes, guess_probs.probs * (p_guess * p_correct)[guess_cells]),
        params=params,
    )
    uses_external_reason = (
        is_applied
        | (2 * p_error * p_correct > baseline.p_error)
        | ((updated.suggested_codes == suggested_codes) & (suggested_codes >= 0))
    )
    merged = replace(
        updated,
        explanation_indices=torch.where(
            uses_external_reason, all_cells + len(scores.explanations), baseline.explanation_indices
        ),
    )
    explanations = pd.concat([scores.explanations, external[list(scores.explanations)]], ignore_index=True)
    return _concatenate_scores(
        replace(scores, explanations=explanations),
        [other_predictions, merged],
        [other_probs, updated_probs],
        params,
    )


def exclude_candidates(
    scores: ScoringResult, cells: CellIndices, codes: Tensor, params: ScoringHyperparameters
) -> ScoringResult:
    """Remove the candidate `codes[i]` from cell `i` of `cells` and renormalize. Cells may repeat."""
    distinct_cells = CellIndices(*unpack_keys(pack_keys(cells.rows, cells.columns).unique()))
    (predictions, candidate_probs), (other_predictions, other_probs) = _partition_scores(
        scores, distinct_cells
    )
    candidate_cells = _find_cell_indices(predictions.cells, candidate_probs)
    excluded_cells = _find_cell_indices(predictions.cells, cells)
    is_excluded = torch.isin(
        pack_keys(candidate_cells, candidate_probs.codes), pack_keys(excluded_cells, codes)
    )
    remaining_mass = (
        1 - segment_sum(candidate_probs.probs * is_excluded, candidate_cells, len(predictions.rows))
    ).clamp(min=1e-12)
    updated, updated_probs = _rebuild_predictions(
        predictions,
        (
            candidate_cells,
            candidate_probs.codes,
            candidate_probs.probs * ~is_excluded / remaining_mass[candidate_cells],
        ),
        (arange_like(remaining_mass), predictions.observed_codes, (1 - predictions.p_error) / remaining_mass),
        params=params,
    )
    return _concatenate_scores(scores, [other_predictions, updated], [other_probs, updated_probs], params)


def _rebuild_predictions(
    baseline: CellPredictions, *terms: tuple[Tensor, Tensor, Tensor], params: ScoringHyperparameters
) -> tuple[CellPredictions, CandidateProbabilities]:
    """Update `baseline` from the sum of `terms`, each a tuple of (cell indices, codes, probabilities)."""
    cell_indices, codes, probs = (torch.cat(tensors) for tensors in zip(*terms, strict=True))
    summed_probs = SparseSums.from_weights(pack_keys(cell_indices, codes)[codes >= 0], probs[codes >= 0])
    (cell_indices, codes), cell_count = unpack_keys(summed_probs.keys), len(baseline.rows)
    is_observed = codes == baseline.observed_codes[cell_indices]
    alternative_probs = summed_probs.sums * ~is_observed
    best_indices = segment_argmax(alternative_probs, cell_indices, cell_count)
    p_error = (1 - segment_sum(summed_probs.sums * is_observed, cell_indices, cell_count)).clamp(0, 1)
    p_suggestion = torch.minimum(gather_or_default(alternative_probs, best_indices), p_error)
    suggested_codes = gather_or_default(codes, best_indices, NULL_CODE).masked_fill(
        p_suggestion == 0, NULL_CODE
    )
    # The stored counts describe the baseline's suggestion, so they are cleared if it changes.
    is_same_suggestion = suggested_codes == baseline.suggested_codes
    predictions = replace(
        baseline,
        suggested_codes=suggested_codes,
        p_error=p_error,
        p_suggestion=p_suggestion,
        agreeing_row_counts=baseline.agreeing_row_counts * is_same_suggestion,
        suggested_value_counts=baseline.suggested_value_counts * is_same_suggestion,
    )
    indices = find_nonzero(alternative_probs >= params.min_candidate_probability)
    return predictions, CandidateProbabilities(
        baseline.rows[cell_indices[indices]],
        baseline.columns[cell_indices[indices]],
        codes[indices],
        alternative_probs[indices],
    )


def _predict_from_context(
    batch: ScoringBatch, cells: CellIndices
) -> tuple[CellPredictions, CandidateProbabilities]:
    """Return the intension's distribution over the alternatives of `cells`, with `p_error` set to 0."""
    predictions = [CellPredictions.from_correct_cells(index_fields(cells, cells.rows[:0]))]
    candidate_probs = [CandidateProbabilities.create_empty(cells.rows)]
    for indices in filter(len, arange_like(cells.rows).split(batch.scorer.posterior_batch_size)):
        posterior = Posterior.from_cells(batch, index_fields(cells, indices))
        candidates = posterior.candidates
        alternative_probs = candidates.normalize_by_cell(
            posterior.smoothed_prior.index_fill(0, candidates.observed_indices, 0)
        )
        predictions.append(
            replace(
                CellPredictions.from_posterior(posterior, alternative_probs),
                p_error=alternative_probs.new_zeros(len(indices)),
            )
        )
        candidate_probs.append(CandidateProbabilities.from_candidates(candidates, alternative_probs))
    return concatenate_fields(predictions), concatenate_fields(candidate_probs)


def _find_cell_indices(
    cells: CellIndices, queries: CellIndices | CellPredictions | CandidateProbabilities
) -> Tensor:
    """Return the index of each of `queries` in the sorted `cells`, or -1."""
    return find_sorted(pack_keys(cells.rows, cells.columns), pack_keys(queries.rows, queries.columns))


def _overwrite_predictions(predictions: CellPredictions, updates: CellPredictions) -> CellPredictions:
    indices = (_find_cell_indices(predictions.cells, updates),)
    names = [field.name for field in fields(CellPredictions)]
    return CellPredictions(
        **{name: getattr(predictions, name).index_put(indices, getattr(updates, name)) for name in names}
    )


def _partition_scores(
    scores: ScoringResult, cells: CellIndices
) -> tuple[tuple[CellPredictions, CandidateProbabilities], tuple[CellPredictions, CandidateProbabilities]]:
    """Return the predictions and candidate probabilities of the sorted `cells`, then of all other cells."""
    is_selected = _find_cell_indices(cells, scores.predictions) >= 0
    is_selected_candidate = _find_cell_indices(cells, scores.candidate_probs) >= 0
    predictions = index_fields(scores.predictions, find_nonzero(is_selected))
    has_prediction = _find_cell_indices(predictions.cells, scores.candidate_probs) >= 0
    remainder = (
        index_fields(scores.predictions, find_nonzero(~is_selected)),
        index_fields(scores.candidate_probs, find_nonzero(~is_selected_candidate)),
    )
    return (predictions, index_fields(scores.candidate_probs, find_nonzero(has_prediction))), remainder


def _concatenate_scores(
    scores: ScoringResult,
    predictions: list[CellPredictions],
    candidate_probs: list[CandidateProbabilities],
    params: ScoringHyperparameters,
) -> ScoringResult:
    """Return `scores` with these parts: predictions are sorted, and dropped below `min_error_probability`."""
    combined = concatenate_fields(predictions)
    combined = index_fields(combined, find_nonzero(combined.p_error >= params.min_error_probability))
    return replace(
        scores,
        predictions=index_fields(combined, pack_keys(combined.rows, combined.columns).argsort()),
        candidate_probs=concatenate_fields(candidate_probs),
    )


def predict_labelled_cells(scorer: CellScorer, preprocessed: PreprocessedTable) -> CellPredictions:
    """Predict the labelled cells from their original values, with their rows left out of the counts."""
    params = scorer.settings.inference.hyperparameters.calibration
    model = scorer.model
    rows = preprocessed.codes.new_tensor(preprocessed.labels.entries[:, 0]).unique()[
        : params.max_calibration_rows
    ]
    observed_codes = preprocessed.codes_without_labels[rows]
    counted_codes = model.training_row_index.lookup_rows(preprocessed.codes[rows])
    scorer = CellScorer.from_model(model, scorer.settings, model.vocabulary, observed_codes)
    predictions = score_rows(scorer, observed_codes, StageTracker(), counted_codes=counted_codes).predictions
    predictions = replace(predictions, rows=rows[predictions.rows])
    return index_fields(
        predictions, find_nonzero(predictions.cells.gather_values(preprocessed.label_masks.is_known_correct))
    )


def fit_calibration_offsets(
    model: CleaningModel,
    preprocessed: PreprocessedTable,
    predictions: CellPredictions,
    params: CalibrationHyperparameters,
) -> Tensor:
    """Return [columns, error types]: log odds offsets fitted to the output of `predict_labelled_cells`.

        P(error) = sigmoid(logit(p_error) + offset[type] + offset[column, type])

    The offsets have Gaussian priors and are fitted by alternating Newton steps. Rows are selected for
    labelling by their predictions, not by their true values, so the selection does not bias the offsets.
    """
    is_known_correct = preprocessed.label_masks.is_known_correct
    # A label takes part in the source vote on its entity, so it leaks into those predictions.
    is_voted = (
        model.source_model.is_attribute if model.source_model else torch.zeros_like(is_known_correct[0])
    )
    predictions = index_fields(predictions, find_nonzero(~is_voted[predictions.columns]))
    is_error = predictions.cells.gather_values(
        preprocessed.codes_without_labels != preprocessed.codes
    ).double()
    log_odds = predictions.p_error.logit(1e-9).clamp(
        -params.max_calibration_log_odds, params.max_calibration_log_odds
    )

    type_count = len(model.realizer.error_types)
    group_ids = (predictions.error_types, predictions.columns * type_count + predictions.error_types)
    offsets = [log_odds.new_zeros(type_count), log_odds.new_zeros(is_known_correct.shape[1] * type_count)]
    prior_stds = (params.type_offset_std, params.column_offset_std)
    for _ in range(params.calibration_iterations):
        for offset, ids, prior_std in zip(offsets, group_ids, prior_stds, strict=True):
            p_error = (log_odds + offsets[0][group_ids[0]] + offsets[1][group_ids[1]]).sigmoid()
            gradient = segment_sum(is_error - p_error, ids, len(offset)) - offset / prior_std**2
            curvature = segment_sum(p_error * (1 - p_error), ids, len(offset)) + 1 / prior_std**2
            offset += (gradient / curvature).clamp(-1, 1)
    return ((offsets[0] + offsets[1].view(-1, type_count)) * ~is_voted[:, None]).clamp(
        max=params.max_calibration_offset
    )


def apply_calibration_offsets(
    scores: ScoringResult, offsets: Tensor, params: ScoringHyperparameters
) -> ScoringResult:
    """Add the [columns, error types] `offsets` to the error log odds of cells that violate no user rule."""
    predictions, candidate_probs = scores.predictions, scores.candidate_probs
    cell_offsets = offsets[predictions.columns, predictions.error_types] * (
        predictions.violated_rule_indices < 0
    )
    scale = 1 / (predictions.p_error + (1 - predictions.p_error) * (-cell_offsets).exp())
    cell_indices = find_sorted(
        pack_keys(predictions.rows, predictions.columns),
        pack_keys(candidate_probs.rows, candidate_probs.columns),
    )
    predictions = replace(
        predictions, p_error=predictions.p_error * scale, p_suggestion=predictions.p_suggestion * scale
    )
    return replace(
        scores,
        predictions=index_fields(
            predictions, find_nonzero(predictions.p_error >= params.min_error_probability)
        ),
        candidate_probs=replace(
            candidate_probs, probs=candidate_probs.probs * gather_or_default(scale, cell_indices, 1)
        ),
    )
