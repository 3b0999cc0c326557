"""Score rows: screen all cells cheaply, then compute the posteriors of those that may be wrong.

The cells of a row are scored jointly, so that one error does not make the row's other cells look wrong.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pandas as pd
import torch
from torch import Tensor

from holo.inference.adjustments import AdjustmentStage, apply_adjustments
from holo.inference.attribution import ErrorAttribution, attribute_errors, discount_new_entities
from holo.inference.batch import CellIndices, CellScorer, ScoringBatch
from holo.inference.posterior import Posterior
from holo.inference.predictions import (
    CandidateProbabilities,
    CellPredictions,
)
from holo.inference.screening import screen_cells, select_cells
from holo.progress import StageTracker
from holo.supervision.preprocessing import LabelMasks
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    find_nonzero,
    find_nonzero_cells,
    gather_rows,
    index_fields,
    map_parallel,
    pack_keys,
)

_MIN_SPLIT_DIVISOR = 4  # from this fraction of a full batch, two cores are faster than one
# the default of `ScoringResult.explanations`
_NO_EXPLANATIONS = pd.DataFrame(columns=["suggestion", "kind", "reason"])


@dataclass(frozen=True)
class ScoringResult:
    """The predictions for a batch of rows."""

    predictions: CellPredictions  # the cells with `p_error >= min_error_probability`
    candidate_probs: CandidateProbabilities
    is_selected: Tensor  # [rows, columns]: the cell has a posterior, or a dependency contradicts it
    explanations: pd.DataFrame = field(default_factory=lambda: _NO_EXPLANATIONS)  # of external predictions


def score_rows(
    scorer: CellScorer,
    codes: Tensor,
    stages: StageTracker,
    is_suspect: Tensor | None = None,
    skipped_columns: Sequence[int] = (),
    label_masks: LabelMasks | None = None,
    counted_codes: Tensor | None = None,
    is_tested_column: Tensor | bool = True,
    is_dependency_context: Tensor | None = None,
) -> ScoringResult:
    """Predict the errors in the [rows, columns] `codes`.

    `is_suspect`, `is_tested_column` and `is_dependency_context` are passed to `screen_cells`.
    `skipped_columns` are neither scored nor used as context. `counted_codes` holds each row as it was
    counted, and defaults to a lookup among the training rows.
    """
    masks = label_masks or LabelMasks.empty_like(codes)
    counted_codes = (
        scorer.model.training_row_index.lookup_rows(codes) if counted_codes is None else counted_codes
    )
    is_skipped = torch.isin(arange_like(codes.T), codes.new_tensor(skipped_columns))

    is_suspect = torch.zeros_like(masks.is_known_correct) if is_suspect is None else is_suspect

    def mask_context(batch: ScoringBatch, rows: slice | Tensor) -> ScoringBatch:
        # Two swapped cells would support each other as context.
        is_masked = (
            (batch.is_swapped & ~masks.is_known_correct[rows]) | is_skipped | masks.is_known_error[rows]
        )
        return replace(batch, context_codes=batch.observed_codes.masked_fill(is_masked, NULL_CODE))

    full_batch = ScoringBatch(scorer, codes, codes, counted_codes)
    cache = full_batch.create_screening_cache()

    def screen_chunk(chunk: ScoringBatch, rows: slice) -> tuple[Tensor, Tensor]:
        chunk, is_eligible = mask_context(chunk, rows), ~is_skipped & ~masks.is_known_correct[rows]
        is_selected, is_uncertain = select_cells(
            chunk, is_suspect[rows], is_tested_column, is_dependency_context, cache
        )
        return is_selected & is_eligible, is_uncertain & is_eligible

    is_selected, is_scored = map(torch.cat, zip(*full_batch.map_chunks(screen_chunk), strict=True))

    def score_batch(rows: Tensor) -> tuple[CellPredictions, CandidateProbabilities]:
        if not len(rows):
            return CellPredictions.from_correct_cells(
                CellIndices(rows, rows)
            ), CandidateProbabilities.create_empty(rows)
        row_masks = (gather_rows(mask, rows) for mask in (is_scored, is_suspect, masks.is_known_correct))
        predictions, candidate_probs = _score_rows_jointly(
            mask_context(full_batch.select_rows(rows), rows), *row_masks
        )
        predictions = replace(predictions, rows=rows[predictions.rows])
        return predictions, replace(candidate_probs, rows=rows[candidate_probs.rows])

    row_batches = _split_row_batches(is_scored, scorer.posterior_batch_size)
    parts = zip(
        map_parallel(score_batch, row_batches, codes.device),
        stages.track_progress("rows", row_batches),
        strict=True,
    )
    predictions, candidate_probs = zip(*(part for part, _ in parts), strict=True)
    return ScoringResult(
        concatenate_fields(list(predictions)), concatenate_fields(list(candidate_probs)), is_selected
    )


def _split_row_batches(is_scored: Tensor, batch_size: int) -> list[Tensor]:
    """Split the rows that have cells to score into one or more batches of about equal cell count."""
    rows, cell_counts = find_nonzero_cells(is_scored)[0].unique_consecutive(return_counts=True)
    total_count = int(cell_counts.sum())
    # An even count balances the load on two cores.
    batch_count = (
        1 if total_count <= batch_size // _MIN_SPLIT_DIVISOR else 2 * -(-total_count // (2 * batch_size))
    )
    ends = torch.searchsorted(
        cell_counts.cumsum(0),
        rows.new_tensor(range(1, batch_count)) * total_count // batch_count,
    )
    return list(rows.tensor_split(ends.tolist()))


def _score_rows_jointly(
    batch: ScoringBatch, is_scored: Tensor, is_suspect: Tensor, is_known_correct: Tensor
) -> tuple[CellPredictions, CandidateProbabilities]:
    """Score the `is_scored` cells, attribute errors, and rescore the cells whose context changed."""
    params = batch.scorer.settings.inference.hyperparameters.scoring
    is_missing = gather_rows(batch.scorer.value_attributes.is_missing, batch.observed_codes)
    # A missing cell conflicts with other cells only through a rule, so without rules it is deferred.
    is_deferred = is_scored & is_missing & (not batch.scorer.model.fitted_rules)
    first_pass, first_probs = _score_cells(batch, CellIndices.from_mask(is_scored & ~is_deferred))
    can_conflict = ~first_pass.cells.gather_values(is_missing) | (first_pass.violated_rule_indices >= 0)
    suspects = index_fields(
        first_pass, find_nonzero((first_pass.p_error >= params.suspect_threshold) & can_conflict)
    )
    attribution = apply_adjustments(
        AdjustmentStage.ROW,
        batch.scorer.model.disabled_adjustments,
        ErrorAttribution.from_context(batch.context_codes),
        {
            "row_attribution": partial(attribute_errors, batch, suspects, is_known_correct),
            "new_entity_discount": partial(discount_new_entities, batch),
        },
    )

    # A cell is not its own context, so it is rescored only if another cell of its row changed.
    is_changed = attribution.context_codes != batch.context_codes
    has_changed_context = is_changed.sum(1, keepdim=True) > is_changed
    # Screen again: most of those cells conflicted only with an error that has been masked.
    batch = replace(batch, context_codes=attribution.context_codes)
    rows = find_nonzero((is_scored & has_changed_context).any(1))
    is_cleared = torch.zeros_like(has_changed_context)
    if len(rows):
        is_cleared.index_copy_(0, rows, ~screen_cells(batch.select_rows(rows), is_suspect[rows]).is_selected)
    is_cleared &= has_changed_context & ~attribution.is_accepted_error & ~is_missing
    # An accepted cell that was not a suspect takes its probability from the attribution alone.
    is_attributed = attribution.is_accepted_error & ~suspects.cells.to_mask(is_scored)
    is_stale = is_deferred | is_attributed | (is_scored & has_changed_context)

    def get_scale(predictions: CellPredictions) -> Tensor:
        scale = predictions.cells.gather_values(attribution.attribution_probs)
        return torch.where(
            predictions.cells.gather_values(is_attributed),
            scale.clamp(max=params.max_conflicting_cell_probability) / predictions.p_error.clamp(min=1e-300),
            scale,
        )

    is_current = ~is_stale & first_pass.cells.scatter_values(
        is_stale, first_pass.p_error >= params.min_error_probability
    )
    predictions = index_fields(first_pass, first_pass.cells.gather_values(is_current))
    probs = index_fields(first_probs, first_probs.cells.gather_values(is_current))
    if len(cells := CellIndices.from_mask(is_stale & ~is_cleared)):
        rescored, rescored_probs = _score_cells(batch, cells, get_scale)
        predictions = concatenate_fields([predictions, rescored])
        probs = concatenate_fields([probs, rescored_probs])
        predictions = index_fields(predictions, pack_keys(predictions.rows, predictions.columns).argsort())
        probs = index_fields(probs, pack_keys(probs.rows, probs.columns).argsort(stable=True))
    if not len(predictions.rows):
        return predictions, probs

    scale = get_scale(predictions)
    probs = probs.scale_cells(predictions.cells.scatter_values(attribution.attribution_probs, scale), params)
    predictions = replace(
        predictions,
        p_error=predictions.p_error * scale,
        p_suggestion=predictions.p_suggestion * scale,
        p_error_unadjusted=(predictions.p_error_unadjusted * scale).clamp(max=1),
        is_violation_cause=predictions.cells.gather_values(attribution.is_accepted_error)
        & (predictions.violated_rule_indices >= 0)
        & (predictions.p_error >= params.suspect_threshold),
    )
    return index_fields(predictions, predictions.p_error >= params.min_error_probability), probs


def _score_cells(
    batch: ScoringBatch, cells: CellIndices, get_scale: Callable[[CellPredictions], Tensor] | None = None
) -> tuple[CellPredictions, CandidateProbabilities]:
    """Return the predictions, and the alternatives that are probable once multiplied by `get_scale`."""
    if not len(cells):
        return CellPredictions.from_correct_cells(cells), CandidateProbabilities.create_empty(cells.rows)
    posterior = Posterior.from_cells(batch, cells)
    predictions = CellPredictions.from_posterior(posterior)
    scale = get_scale(predictions) if get_scale else None
    return predictions, CandidateProbabilities.from_candidates(posterior.candidates, posterior.probs, scale)
