"""Score a preprocessed table: the model's posterior, then external predictions, then the detectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.detection.custom import Detector
from holo.detection.detectors import DETECTORS
from holo.detection.ensemble import DetectionSettings, combine_flags, format_detector_names
from holo.detection.hyperparameters import DetectionHyperparameters
from holo.detection.pipeline import ClassifierOutput, DetectionModel, DetectionRun
from holo.inference.adjustments import AdjustmentStage, apply_adjustments
from holo.inference.batch import CellIndices, CellScorer, ScoringBatch
from holo.inference.hyperparameters import ScoringHyperparameters
from holo.inference.postprocessing import apply_calibration_offsets, exclude_candidates, merge_predictions
from holo.inference.predictions import CellPredictions
from holo.inference.scoring import ScoringResult, score_rows
from holo.progress import StageTracker
from holo.supervision.preprocessing import PreprocessedTable, Supervision
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import arange_like


def score_with_supervision(
    scorer: CellScorer,
    preprocessed: PreprocessedTable,
    supervision: Supervision,
    stages: StageTracker,
    is_dependency_context: Tensor | None = None,
    skipped_columns: Sequence[int] = (),
    counted_codes: Tensor | None = None,
) -> tuple[ScoringBatch, ScoringResult]:
    """Return the batch and its scores, with external predictions merged in.

    In `skipped_columns`, only labels apply. Those columns and known errors are not used as context.
    `is_dependency_context` is that of the `DetectionModel` that will read the scores.
    """
    codes = preprocessed.codes
    label_masks = preprocessed.label_masks
    external_predictions = preprocessed.external_predictions
    if counted_codes is None:
        counted_codes = scorer.model.training_row_index.lookup_rows(codes)
    scores = score_rows(
        scorer,
        codes,
        stages,
        skipped_columns=skipped_columns,
        label_masks=label_masks,
        counted_codes=counted_codes,
        is_dependency_context=is_dependency_context,
    )
    is_skipped_column = torch.isin(arange_like(codes.T), codes.new_tensor(skipped_columns))
    is_masked = label_masks.is_known_error | is_skipped_column
    batch = ScoringBatch(
        scorer, codes, codes.masked_fill(is_masked, NULL_CODE) if is_masked.any() else codes, counted_codes
    )
    if skipped_columns:
        external_predictions = external_predictions[
            ~external_predictions["column"].isin(skipped_columns) | (external_predictions["kind"] == "label")
        ]
    # Labels are final, and a value that preprocessing replaced must be reported with its original.
    is_required = (external_predictions["kind"] == "label") | external_predictions["made"]
    offsets, params = supervision.calibration_offsets, scorer.settings.inference.hyperparameters.scoring
    return batch, apply_adjustments(
        AdjustmentStage.TABLE,
        scorer.model.disabled_adjustments,
        scores,
        {
            "label_calibration": lambda scores: (
                scores if offsets is None else apply_calibration_offsets(scores, offsets, params)
            ),
            "external_predictions": lambda scores: merge_predictions(batch, scores, external_predictions),
        },
        fallbacks={
            "external_predictions": lambda scores: merge_predictions(
                batch, scores, external_predictions[is_required]
            )
        },
    )


def build_detection_run(
    batch: ScoringBatch,
    scores: ScoringResult,
    preprocessed: PreprocessedTable,
    supervision: Supervision,
    detection_model: DetectionModel,
    hyperparameters: DetectionHyperparameters,
    detectors: Sequence[Detector],
    unlabelled_predictions: CellPredictions | None = None,
    skipped_columns: Sequence[int] = (),
) -> DetectionRun:
    """Build a run. `unlabelled_predictions` are those of the labelled cells, ignoring their labels."""
    is_changed = preprocessed.codes_without_labels != preprocessed.observed_codes
    # Without supervision, the zeros take no memory.
    p_error_without_labels = (
        is_changed.float()
        if is_changed.any()
        else is_changed.new_zeros((), dtype=torch.float32).expand_as(is_changed)
    )
    if unlabelled_predictions is not None:
        p_error_without_labels = torch.maximum(
            p_error_without_labels,
            unlabelled_predictions.cells.scatter_values(
                p_error_without_labels, unlabelled_predictions.p_error.float()
            ),
        )
    for name in detection_model.registered_detector_names:
        DETECTORS.get_class(name)  # raises for an unknown name, even if no detector output is needed
    columns = arange_like(preprocessed.codes.T)
    table_column_count = preprocessed.codes.shape[1] - len(supervision.context_columns)
    is_skipped_column = (columns >= table_column_count) | torch.isin(
        columns, columns.new_tensor(skipped_columns)
    )
    return DetectionRun(
        detection_model,
        hyperparameters,
        supervision,
        detectors,
        batch,
        preprocessed,
        scores,
        p_error_without_labels,
        is_skipped_column,
    )


@dataclass(frozen=True)
class DetectorPredictions:
    """A detection run, whose detectors and classifier are applied when their output is first needed."""

    detection_run: DetectionRun
    training_output: ClassifierOutput | None = None  # set if training has classified the same cells

    @cached_property
    def classifier_output(self) -> ClassifierOutput:
        classifier = self.detection_run.detection_model.classifier
        return self.training_output or self.detection_run.run_classifier(
            classifier.network if classifier else None
        )

    @cached_property
    def flags(self) -> dict[str, Tensor]:
        return self.detection_run.compute_flags(self.classifier_output)

    def merge_scores(self, settings: DetectionSettings) -> ScoringResult:
        """Return the run's scores, with the detector evidence added if `settings.combine` is `posterior`."""
        run = self.detection_run
        if settings.combine != "posterior" or not run.can_report_cells:
            return run.scores
        return apply_adjustments(
            AdjustmentStage.DETECTION,
            run.batch.scorer.model.disabled_adjustments,
            run.scores,
            {"detector_evidence": self._merge_detector_evidence},
        )

    def _merge_detector_evidence(self, scores: ScoringResult) -> ScoringResult:
        return merge_predictions(
            self.detection_run.batch,
            scores,
            self.detection_run.build_external_predictions(self.classifier_output, self.flags),
        )

    def select_flagged_cells(self, names: Sequence[str], settings: DetectionSettings) -> pd.DataFrame:
        """Return the cells that the combination of `names` flags, each with its posterior `p_error`."""
        run, names = self.detection_run, [name for name in names if name in self.flags]
        cells = CellIndices.from_mask(
            combine_flags(self.flags, names, settings) & ~run.preprocessed.label_masks.is_known_correct
        )
        return self._build_cell_frame(cells).assign(
            observed=run.batch.scorer.model.vocabulary.texts[
                cells.gather_values(run.preprocessed.observed_codes).cpu().numpy()
            ],
            p_error=cells.gather_values(run.p_error).double().round(decimals=4).cpu().numpy(),
            detectors=format_detector_names(self.flags, names or ["model"], cells),
        )

    @property
    def flag_frame(self) -> pd.DataFrame:
        """One row per cell that any detector flags, with a boolean column per detector."""
        cells = CellIndices.from_mask(reduce(or_, self.flags.values()))
        return self._build_cell_frame(cells).assign(
            **{
                name: cells.gather_values(detector_flags).cpu().numpy()
                for name, detector_flags in self.flags.items()
            }
        )

    def _build_cell_frame(self, cells: CellIndices) -> pd.DataFrame:
        names = np.array(self.detection_run.batch.scorer.model.vocabulary.column_names, object)
        return pd.DataFrame({"row": cells.rows.cpu().numpy(), "column": names[cells.columns.cpu().numpy()]})


def apply_negative_labels(
    scores: ScoringResult, preprocessed: PreprocessedTable, params: ScoringHyperparameters
) -> ScoringResult:
    """Return `scores` without the candidates that `is_not` labels exclude."""
    entries = preprocessed.labels.entries
    rows, columns, codes = preprocessed.codes.new_tensor(entries[entries[:, 3] == 0, :3]).view(-1, 3).T
    is_alternative = codes != preprocessed.observed_codes[rows, columns]
    return (
        exclude_candidates(
            scores, CellIndices(rows[is_alternative], columns[is_alternative]), codes[is_alternative], params
        )
        if is_alternative.any()
        else scores
    )
