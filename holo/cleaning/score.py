"""Score a table in batches with a fitted model. A batch is a whole table, a file chunk or a Spark chunk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add
from typing import Protocol, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.hashed_keys import restore_key_values
from holo.cleaning.options import CleaningSettings
from holo.cleaning.result import CleaningResult
from holo.detection.custom import Detector, load_detectors, match_fitted_detectors
from holo.detection.pipeline import DetectionRun
from holo.detection.predictions import (
    DetectorPredictions,
    apply_negative_labels,
    build_detection_run,
    score_with_supervision,
)
from holo.drift import (
    OUTDATED_MEASURE,
    ColumnDrift,
    DriftBaseline,
    InputDrift,
    PredictionDrift,
    find_drifted_columns,
    find_outdated_columns,
)
from holo.inference.batch import CellScorer, ScoringBatch
from holo.inference.incremental import add_rows_to_model
from holo.inference.predictions import CellPredictions
from holo.inference.scoring import ScoringResult
from holo.io.base import ChunkedSource, EditableTable, prefetch_items
from holo.io.columns import check_required_columns
from holo.progress import StageTracker
from holo.repair.decision import DecisionSettings, select_suspects
from holo.repair.normalized import NormalizedCells
from holo.supervision.preprocessing import PreprocessedTable
from holo.table.records import find_record_rows
from holo.tensor_ops import find_nonzero, index_fields

_MAX_CACHED_VALUES = 500_000  # values outside the model's vocabulary whose features later batches reuse
# In units of inference.chunk_cells. Each file chunk has a fixed cost that grows with the vocabulary.
_FILE_CHUNK_SIZE = 10


@dataclass(frozen=True)
class DriftStatistics:
    """What drift is computed from. The sum over the batches of a table equals the statistics of the table."""

    row_count: int
    inputs: tuple[InputDrift, ...]  # one per batch; empty if the table has too few rows to drift
    predictions: PredictionDrift
    excluded_columns: frozenset[str]  # treated as drifted while `predictions` was computed
    anticipated_columns: frozenset[str] = frozenset()  # also treated as drifted in the output of the pass

    def __add__(self, other: Self) -> "DriftStatistics":
        return DriftStatistics(
            self.row_count + other.row_count,
            self.inputs + other.inputs,
            self.predictions + other.predictions,
            other.excluded_columns,
            other.anticipated_columns,
        )


class BatchProvider(Protocol):
    """A table that can be scored several times. Each pass replaces the output of the previous one."""

    def score_all(self, drift: Sequence[ColumnDrift] | None) -> DriftStatistics:
        """Score every batch without the columns in `drift`. If it is None, use any estimate of it."""


def score_batches(batches: BatchProvider, batch_scorer: "BatchScorer") -> list[ColumnDrift]:
    """Score all batches, and return the drifted columns, which are neither repaired nor used as context.

    Drift is a property of the whole table but determines how each batch is scored. So the first pass uses
    an estimate, and another pass runs only if the summed statistics give different columns.
    """
    statistics = batches.score_all(None)
    drift = batch_scorer.find_input_drift(statistics.inputs)
    if {entry.column for entry in drift} != statistics.excluded_columns:
        statistics = batches.score_all(drift)
    prediction_drift = batch_scorer.find_prediction_drift(statistics)
    if {entry.column for entry in prediction_drift} != statistics.anticipated_columns:
        batches.score_all(drift + prediction_drift)
    return drift + prediction_drift


class BatchScorer:
    """A fitted model with the state that its batches share.

    Args:
        checkpoint: The fitted model.
        stages: Records the duration of each stage and shows progress.
        detectors: The custom detectors that the model was fitted with.
        cached_scorer: The scorer of the fit, whose per-value features are then not computed again.
    """

    def __init__(
        self,
        checkpoint: CleaningCheckpoint,
        stages: StageTracker,
        detectors: Sequence[Detector | str] = (),
        cached_scorer: CellScorer | None = None,
    ) -> None:
        self.checkpoint, self.stages = checkpoint, stages
        self.baseline = DriftBaseline(checkpoint.model, checkpoint.settings.drift.hyperparameters)
        fitted_names = checkpoint.detection_model.custom_detector_names if checkpoint.detection_model else ()
        self.detectors = match_fitted_detectors(load_detectors(detectors), fitted_names)
        self._cached_scorer = cached_scorer and replace(cached_scorer, model=checkpoint.model)

    def encode_batch(self, source: EditableTable) -> "Batch":
        """Encode the non-empty rows of `source`, normalize them, and apply the model's supervision."""
        checkpoint, model, supervision = self.checkpoint, self.checkpoint.model, self.checkpoint.supervision
        check_required_columns(source.table, checkpoint.modelled_names)
        if (
            self._cached_scorer
            and len(self._cached_scorer.is_searched) > len(model.vocabulary) + _MAX_CACHED_VALUES
        ):
            self._cached_scorer = None
        with self.stages.time_stage("encode"):
            vocabulary = (self._cached_scorer.model if self._cached_scorer else model).vocabulary
            vocabulary = restore_key_values(vocabulary, checkpoint, source.table)
            vocabulary, codes = vocabulary.encode_table(checkpoint.build_model_input(source.table))
            row_indices = find_record_rows(source.table, vocabulary, codes)
            codes, normalized = codes[row_indices], None
            if normalizer := checkpoint.normalizer:
                params = checkpoint.settings.normalization.hyperparameters
                mapping = normalizer.map_codes(vocabulary, pd.unique(codes.ravel()), params)
                normalized = NormalizedCells(normalizer, mapping, codes, params.converted_probability)
                vocabulary, codes = mapping.vocabulary, mapping.normalize_codes(codes)
            observed = supervision.restore_cluster_codes(torch.as_tensor(codes, device=model.device))
            labels = supervision.labels.match_rows(supervision.drop_context_columns(observed))
            preprocessed = PreprocessedTable.from_supervision(
                supervision,
                vocabulary,
                observed,
                labels,
                checkpoint.settings.realizer.hyperparameters,
                checkpoint.settings.supervision.hyperparameters,
            )
        with self.stages.time_stage("score"):
            self._cached_scorer = CellScorer.from_model(
                model, checkpoint.settings, preprocessed.vocabulary, preprocessed.codes, self._cached_scorer
            )
        return Batch(self, checkpoint, self._cached_scorer, source, row_indices, normalized, preprocessed)

    def find_input_drift(self, inputs: Sequence[InputDrift]) -> list[ColumnDrift]:
        """Return the columns with too many blank or unseen values, given the statistics of each batch."""
        if not inputs:
            return []
        total = reduce(add, inputs)
        return self._compare_rates(total.rates, total.row_count)

    def find_prediction_drift(self, statistics: DriftStatistics) -> list[ColumnDrift]:
        """Return the columns with too many suspect cells, or in which the model's facts are outdated."""
        predictions, row_count = statistics.predictions, statistics.row_count
        drift = self._compare_rates({"suspect": predictions.suspect_counts / max(row_count, 1)}, row_count)
        names, settings = self.checkpoint.model.vocabulary.column_names, self.checkpoint.settings.drift
        drifted_names = {entry.column for entry in drift}
        outdated = find_outdated_columns(
            names, predictions.compute_outdated_fractions(row_count, settings.hyperparameters), settings
        )
        return drift + [entry for entry in outdated if entry.column not in drifted_names]

    def build_notes(
        self, column_names: Sequence[str], drift: Sequence[ColumnDrift], should_adapt: bool = False
    ) -> list[str]:
        """Return the messages about the drifted and the unknown columns of a scored table."""
        notes = [f"Nothing was repaired in {entry}" for entry in drift]
        if drift:
            remedy = (
                "If the facts have changed, train again on recent rows; else set drift.limit=1."
                if all(entry.measure == OUTDATED_MEASURE for entry in drift)
                else "Check for swapped columns or a new unit, or raise drift.limit."
            )
            notes.append(remedy + (" The rows were not added to the model." if should_adapt else ""))
        notes += self.checkpoint.constraints.describe_stored_parents()
        known_names = {
            *self.checkpoint.modelled_names,
            *self.checkpoint.column_options.key_columns,
            *self.checkpoint.column_options.ignored_columns,
        }
        if unknown_names := [name for name in column_names if name not in known_names]:
            notes.append(f"Copied unchecked, as the model does not know them: {', '.join(unknown_names)}")
        return notes

    def _compare_rates(self, rates: dict[str, Tensor], row_count: int) -> list[ColumnDrift]:
        checkpoint, names = self.checkpoint, self.checkpoint.model.vocabulary.column_names
        drift = find_drifted_columns(
            names, checkpoint.baseline_rates, rates, row_count, checkpoint.settings.drift
        )
        compared_names = set(checkpoint.modelled_names) - set(checkpoint.column_options.key_columns)
        return [entry for entry in drift if entry.column in compared_names]


@dataclass(eq=False, repr=False)
class Batch:
    """Encoded rows. In every method, `drift` lists the columns to exclude from scoring and from context."""

    batch_scorer: BatchScorer
    checkpoint: CleaningCheckpoint
    scorer: CellScorer  # its vocabulary covers the values of this batch
    source: EditableTable
    row_indices: np.ndarray  # the row of `source` for each encoded row
    normalized: NormalizedCells | None
    preprocessed: PreprocessedTable
    _counted_codes: Tensor | None = field(default=None, init=False)
    _cached_scores: tuple[list[int], ScoringBatch, ScoringResult] | None = field(default=None, init=False)

    def measure_drift(
        self, drift: Sequence[ColumnDrift] | None, include_inputs: bool = True
    ) -> DriftStatistics:
        """Score the batch and return its statistics. If `drift` is None, use the batch's own input drift."""
        inputs = (self._input_statistics,) if include_inputs else ()
        drift = self.batch_scorer.find_input_drift(inputs) if drift is None else drift
        _, scoring_batch, scores = self._compute_scores(drift)
        suspects = _select_suspects(scores, self.preprocessed)
        predictions = PredictionDrift.from_predictions(
            self.scorer.model, suspects, ~scoring_batch.is_training_row
        )
        excluded_columns = frozenset(entry.column for entry in drift)
        return DriftStatistics(len(self.row_indices), inputs, predictions, excluded_columns)

    def adapt_model(self) -> None:
        """Add the rows to the counts of `checkpoint` and `scorer`."""
        stages = self.batch_scorer.stages
        with stages.time_stage("adapt"):
            self.scorer = add_rows_to_model(
                self.scorer, self.preprocessed.codes, stages, self.preprocessed.label_masks
            )
        constraints = self.checkpoint.constraints.add_rows(self.preprocessed)
        self.checkpoint = replace(self.checkpoint, model=self.scorer.model, constraints=constraints)
        self._counted_codes = self._cached_scores = None

    def run_detectors(
        self,
        drift: Sequence[ColumnDrift] = (),
        unlabelled_predictions: CellPredictions | None = None,
        sample_run: DetectionRun | None = None,
    ) -> DetectorPredictions | None:
        """Score the batch and apply the detectors. Return None for a model of format 1, which has none.

        The last two arguments are for the training table: the predictions for its labelled cells without
        their labels, and the run on the training sample, whose per-value features are reused.
        """
        if (detection := self.checkpoint.detection_model) is None:
            return None
        excluded_indices, scoring_batch, scores = self._compute_scores(drift)
        with self.batch_scorer.stages.time_stage("detect"):
            run = build_detection_run(
                scoring_batch,
                scores,
                self.preprocessed,
                self.checkpoint.supervision,
                detection,
                self.checkpoint.settings.detection.hyperparameters,
                self.batch_scorer.detectors,
                unlabelled_predictions,
                excluded_indices,
            )
            return DetectorPredictions(
                replace(run, cached_descriptors=sample_run.cached_descriptors) if sample_run else run
            )

    def build_result(
        self, drift: Sequence[ColumnDrift] = (), predictions: DetectorPredictions | None = None
    ) -> CleaningResult:
        """Merge the model's scores with the detectors' `predictions`, which are computed if not given."""
        if predictions := predictions or self.run_detectors(drift):
            with self.batch_scorer.stages.time_stage("detect"):
                scores = predictions.merge_scores(self.checkpoint.settings.detection)
        else:
            scores = self._compute_scores(drift)[2]
        scores = apply_negative_labels(
            scores, self.preprocessed, self.checkpoint.settings.inference.hyperparameters.scoring
        )
        return CleaningResult(
            self.source,
            self.checkpoint,
            self.scorer,
            self.row_indices,
            self.normalized,
            self.preprocessed,
            scores,
            predictions,
            list(drift),
        )

    @cached_property
    def _input_statistics(self) -> InputDrift:
        with self.batch_scorer.stages.time_stage("drift"):
            return self.batch_scorer.baseline.measure_input_drift(
                self.scorer.model, self.preprocessed.codes, self._lookup_counted_codes()
            )

    def _lookup_counted_codes(self) -> Tensor:
        if self._counted_codes is None:
            self._counted_codes = self.scorer.model.training_row_index.lookup_rows(self.preprocessed.codes)
        return self._counted_codes

    def _compute_scores(self, drift: Sequence[ColumnDrift]) -> tuple[list[int], ScoringBatch, ScoringResult]:
        """Return the indices of the excluded columns, the rows as scored, and their scores."""
        excluded_indices = [self.checkpoint.modelled_names.index(entry.column) for entry in drift]
        if self._cached_scores is None or self._cached_scores[0] != excluded_indices:
            stages, supervision = self.batch_scorer.stages, self.checkpoint.supervision
            detection = self.checkpoint.detection_model
            with stages.time_stage("score"):
                scored = score_with_supervision(
                    self.scorer,
                    self.preprocessed,
                    supervision,
                    stages,
                    detection.is_dependency_context if detection else None,
                    excluded_indices,
                    self._lookup_counted_codes(),
                )
            self._cached_scores = excluded_indices, *scored
        return self._cached_scores


def read_chunks(
    source: ChunkedSource, settings: CleaningSettings, stages: StageTracker
) -> Iterator[EditableTable]:
    """Iterate over the chunks of a file, timed as the stage "read"."""
    chunks = source.iterate_chunks(_FILE_CHUNK_SIZE * settings.inference.chunk_cells)
    return stages.track_progress("chunks", stages.time_iterator("read", prefetch_items(chunks)))


def compute_suspect_rates(scores: ScoringResult, preprocessed: PreprocessedTable) -> dict[str, Tensor]:
    """Return the [columns] fraction of suspect cells, under the name of its drift measure."""
    row_count, column_count = preprocessed.codes.shape
    suspect_counts = torch.bincount(_select_suspects(scores, preprocessed).columns, minlength=column_count)
    return {"suspect": suspect_counts / max(row_count, 1)}


def _select_suspects(scores: ScoringResult, preprocessed: PreprocessedTable) -> CellPredictions:
    """Return the suspect cells that preprocessing left unchanged: a learned rewrite is no sign of drift."""
    suspects = select_suspects(scores.predictions, DecisionSettings())
    return index_fields(
        suspects, find_nonzero(suspects.cells.gather_values(preprocessed.codes) == suspects.observed_codes)
    )
