"""Run the detectors and the classifier on scored rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.detection.classifier import FOLD_COUNT, CalibratedClassifier, ClassifierExamples, FittedClassifier
from holo.detection.custom import Detector, adapt_detector, get_detector_name, is_feature_only
from holo.detection.detectors import DETECTORS
from holo.detection.ensemble import format_detector_names
from holo.detection.features import CellFeatures, DetectorFeatures
from holo.detection.hyperparameters import DetectionHyperparameters
from holo.detection.profiling import ColumnProfiles, ValueDescriptors, describe_distinct_values
from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.scoring import (
    ScoringResult,
)
from holo.intension.cooccurrence import hash_code_rows
from holo.supervision.preprocessing import (
    NO_EXTERNAL_PREDICTIONS,
    PreprocessedTable,
    Supervision,
    build_external_predictions,
)
from holo.tensor_ops import arange_like, concatenate_fields, gather_or_default, index_fields, map_parallel

_HASH_BATCH_SIZE = 20_000  # rows hashed per call
_ROUNDING_MARGIN = 1e-9  # keeps a probability of exactly 0.5 at the flag threshold after merging


@dataclass(frozen=True)
class DetectionModel:
    """The fitted state of the detectors."""

    profiles: ColumnProfiles
    is_dependency_context: Tensor  # [columns, slots]: the context is a verified dependency
    custom_detector_names: tuple[str, ...]
    classifier: CalibratedClassifier | None = None
    ordered_precisions: dict[str, float] = field(default_factory=dict)  # for `ordered`, in order of use
    registered_detector_names: tuple[str, ...] = ()  # the names in DETECTORS at fit time


@dataclass(frozen=True)
class ClassifierOutput:
    """One element per cell of `DetectionRun.suspect_cells`."""

    logits: Tensor  # zero without a classifier
    violates_dependency: Tensor


def build_examples(
    cell_features: CellFeatures, columns: Tensor, folds: Tensor, targets: Tensor | float = 0
) -> ClassifierExamples:
    """Return examples with unit sample weights."""
    ones = torch.ones_like(columns).float()
    return ClassifierExamples(
        cell_features.features, cell_features.bigram_hashes, columns, folds, ones * targets, ones
    )


@dataclass(frozen=True)
class DetectionRun:
    """The detectors applied to one batch. Masks and probabilities are `[rows, columns]` unless stated."""

    detection_model: DetectionModel
    hyperparameters: DetectionHyperparameters
    supervision: Supervision
    custom_detectors: Sequence[Detector]
    batch: ScoringBatch  # of the preprocessed table
    preprocessed: PreprocessedTable
    scores: ScoringResult
    p_error_without_labels: Tensor  # for labelled cells, the prediction that ignores their labels
    is_skipped_column: Tensor  # [columns]: the column is only context, or has drifted
    cached_descriptors: ValueDescriptors | None = None  # of the training values, reused during a fit
    cached_run: "DetectionRun | None" = None  # the same batch without a classifier; shares its properties

    def build_features(self, batch: ScoringBatch) -> DetectorFeatures:
        """Return the features of `batch`, with the registered and custom detectors of the model."""
        values = describe_distinct_values(
            batch.scorer.model.vocabulary, batch.observed_codes, self.cached_descriptors
        )
        detection_model = self.detection_model
        registered_detectors = [
            DETECTORS.get_class(name)() for name in detection_model.registered_detector_names
        ]
        return DetectorFeatures(
            batch,
            *values,
            detection_model.profiles,
            detection_model.is_dependency_context,
            self.supervision.references,
            [*registered_detectors, *map(adapt_detector, self.custom_detectors)],
            self.hyperparameters,
        )

    def with_detection_model(self, detection_model: DetectionModel) -> "DetectionRun":
        """Return a copy with `detection_model` that reuses the cached properties of this run."""
        return replace(self, detection_model=detection_model, cached_run=self.cached_run or self)

    @cached_property
    def features(self) -> DetectorFeatures:
        """The features of the observed values, with the preprocessed rows as their context."""
        if self.cached_run:
            return self.cached_run.features
        return self.build_features(
            ScoringBatch(
                self.batch.scorer,
                self.preprocessed.observed_codes,
                self.batch.context_codes,
                self.batch.counted_codes,
            )
        )

    @cached_property
    def p_error(self) -> Tensor:
        if self.cached_run:
            return self.cached_run.p_error
        predictions = self.scores.predictions
        p_error = self.p_error_without_labels.new_zeros(self.p_error_without_labels.shape)
        return p_error.index_put_((predictions.rows, predictions.columns), predictions.p_error.float())

    @cached_property
    def is_labelled(self) -> Tensor:
        return self.preprocessed.label_masks.is_known_correct & ~self.is_skipped_column

    @cached_property
    def row_folds(self) -> Tensor:
        """`[rows]`: the fold, by row hash. Unseen values are excluded: their codes depend on the batch."""
        if self.cached_run:
            return self.cached_run.row_folds
        codes, counts = self.preprocessed.codes, self.batch.scorer.model.observed_counts
        row_hashes = [
            hash_code_rows(rows * (gather_or_default(counts, rows) > 0))
            for rows in codes.split(_HASH_BATCH_SIZE)
        ]
        return (torch.cat(row_hashes) >> 20) % FOLD_COUNT

    @cached_property
    def suspect_cells(self) -> CellIndices:
        """The cells to classify: those that the model or any detector considers possibly wrong."""
        if self.cached_run:
            return self.cached_run.suspect_cells
        is_suspect = self.features.is_outlier | self.scores.is_selected | (self.p_error > 0)
        return CellIndices.from_mask(is_suspect & ~self.is_skipped_column)

    @property
    def can_report_cells(self) -> bool:
        """Whether `build_external_predictions` can return a cell, whatever the batch holds."""
        classifier, threshold = self.detection_model.classifier, self.hyperparameters.min_reported_probability
        return bool(
            self.detection_model.custom_detector_names
            or (classifier and classifier.residual_calibrator.probabilities.max() >= threshold)
        )

    def run_classifier(self, network: FittedClassifier | None) -> ClassifierOutput:
        """Score `suspect_cells` in batches. With `network=None`, find only the dependency violations."""

        def classify_cells(indices: Tensor) -> ClassifierOutput:
            cells = index_fields(self.suspect_cells, indices)
            cell_features = self.features.compute_cell_features(
                cells, network.feature_names if network else None
            )
            examples = build_examples(cell_features, cells.columns, self.row_folds[cells.rows])
            return ClassifierOutput(
                network.predict_logits(examples) if network else examples.targets,
                cell_features.violates_dependency,
            )

        if not len(self.suspect_cells):
            return ClassifierOutput(self.p_error.new_zeros(0), self.is_skipped_column[:0])
        index_batches = arange_like(self.suspect_cells.rows).split(self.batch.scorer.posterior_batch_size)
        return concatenate_fields(
            list(map_parallel(classify_cells, index_batches, self.is_skipped_column.device))
        )

    def compute_flags(self, classifier_output: ClassifierOutput) -> dict[str, Tensor]:
        """Return the flags of the model, the classifier and each detector, by name."""
        no_flags, classifier = torch.zeros_like(self.is_labelled), self.detection_model.classifier
        classifier_flags = no_flags
        if classifier:
            is_flagged = classifier.marginal_calibrator(classifier_output.logits) >= 0.5
            classifier_flags = self.suspect_cells.scatter_values(no_flags, is_flagged)
        violates_dependency = self.suspect_cells.scatter_values(
            no_flags, classifier_output.violates_dependency
        )
        flags = {
            "model": ((self.p_error >= 0.5) & ~self.is_labelled)
            | ((self.p_error_without_labels >= 0.5) & self.is_labelled),
            "classifier": classifier_flags,
            **self.features.compute_cell_flags(violates_dependency),
        }
        feature_only_names = [
            get_detector_name(detector) for detector in self.custom_detectors if is_feature_only(detector)
        ]
        has_skipped_columns = bool(self.is_skipped_column.any())
        return {
            name: detector_flags & ~self.is_skipped_column if has_skipped_columns else detector_flags
            for name, detector_flags in flags.items()
            if name not in feature_only_names
        }

    def build_external_predictions(
        self, classifier_output: ClassifierOutput, flags: dict[str, Tensor]
    ) -> pd.DataFrame:
        """Return the cells that the classifier or a custom detector scores above `p_error`.

        These predictions have no suggestion, so they can flag a cell but never repair it.
        """
        classifier = self.detection_model.classifier
        probs_by_detector: dict[str, Tensor] = {}
        if classifier:
            residual_probs = classifier.residual_calibrator(classifier_output.logits)
            probs_by_detector["classifier"] = torch.zeros_like(self.p_error).index_put_(
                (self.suspect_cells.rows, self.suspect_cells.columns), residual_probs
            )
        probs_by_detector |= {
            name: self.features.external_scores.get(name, flags[name]).float()
            for name in self.detection_model.custom_detector_names
            if name in flags
        }
        max_probs = reduce(torch.maximum, list(probs_by_detector.values()) or [self.p_error])
        cells = CellIndices.from_mask(
            (max_probs >= self.hyperparameters.min_reported_probability)
            & (max_probs > self.p_error)
            & ~self.preprocessed.label_masks.is_known_correct
            & ~self.is_skipped_column
        )
        if not len(cells):
            return NO_EXTERNAL_PREDICTIONS
        p_error = cells.gather_values(self.p_error).double()
        detector_indices = torch.stack(list(map(cells.gather_values, probs_by_detector.values()))).argmax(0)
        detector_names = np.array(list(probs_by_detector), object)[detector_indices.cpu().numpy()]
        agreeing_names = format_detector_names(
            flags, [name for name in self.detection_model.registered_detector_names if name in flags], cells
        )
        classifier_reasons = "it looks like this table's errors" + np.where(
            agreeing_names == "", "", "; the detectors agree: " + agreeing_names
        )
        # merge_predictions applies this to the remaining probability 1 - p_error, which gives max_probs.
        p_additional = (cells.gather_values(max_probs) - p_error) / (1 - p_error)
        return build_external_predictions(
            row=cells.rows.cpu().numpy(),
            column=cells.columns.cpu().numpy(),
            observed=cells.gather_values(self.preprocessed.observed_codes).cpu().numpy(),
            p_error=(p_additional + _ROUNDING_MARGIN).clamp(max=1).cpu().numpy(),
            kind=np.where(detector_names == "classifier", "classifier", "detector"),
            reason=np.where(
                detector_names == "classifier", classifier_reasons, "flagged by " + detector_names
            ),
        )
