"""The registry of detectors, and the built-in ones."""

import numpy as np

from holo.detection.features import CellDetector, DetectorInputs, DetectorLevel, DetectorOutput
from holo.registry import Registry
from holo.supervision.preprocessing import predict_reference_errors

# Every registered detector runs in every fit. The order is that of the columns of detections.parquet.
DETECTORS = Registry[CellDetector]("detector", "detection.custom")


@DETECTORS.register_class
class MissingValueDetector:
    """Flags empty values and placeholders such as `N/A`."""

    name, level = "missing", DetectorLevel.VALUE

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput:
        return DetectorOutput(inputs.features.is_missing)


@DETECTORS.register_class
class TypeDetector:
    """Flags values that do not parse in a column of numbers or dates."""

    name, level = "type", DetectorLevel.VALUE

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput:
        features, scorer = inputs.features, inputs.features.batch.scorer
        is_parsed = scorer.value_attributes.is_numeric[features.distinct_codes]
        formats = scorer.model.vocabulary.formats
        is_typed = is_parsed.new_tensor([value_format.kind != "text" for value_format in formats])
        return DetectorOutput(is_typed[features.descriptors.columns] & ~is_parsed & ~features.is_missing)


class _ProfileDetector:
    """Flags the non-missing values that fail the column profile's test called `name`."""

    name: str
    level = DetectorLevel.VALUE

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput:
        return DetectorOutput(inputs.features.outlier_flags[self.name] & ~inputs.features.is_missing)


@DETECTORS.register_class
class PatternDetector(_ProfileDetector):
    """Flags a rare character pattern or a rare run of punctuation."""

    name = "pattern"


@DETECTORS.register_class
class HistogramDetector(_ProfileDetector):
    """Flags a rare bin of a peaked histogram of a derived field, as in dBoost."""

    name = "histogram"


@DETECTORS.register_class
class GaussianDetector(_ProfileDetector):
    """Flags a number, date or length that is many standard deviations from the column mean."""

    name = "gaussian"


@DETECTORS.register_class
class MixtureDetector(_ProfileDetector):
    """Flags a number or date with a low density under the column's Gaussian mixture."""

    name = "mixture"


@DETECTORS.register_class
class SpellingDetector(_ProfileDetector):
    """Flags a value with a more frequent variant: one with the same fingerprint or a small edit distance."""

    name = "spelling"

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput:
        params = inputs.features.hyperparameters.outliers
        distance, log_ratio = inputs.features.nearest_spellings.T
        has_variant = (distance <= params.max_spelling_distance) & (log_ratio > params.min_spelling_log_ratio)
        flags = super().detect_errors(inputs).flags
        return DetectorOutput(flags | (has_variant & ~inputs.features.is_missing))


@DETECTORS.register_class
class RuleDetector:
    """Flags the cells that violate a user's rule or a discovered dependency."""

    name, level = "rules", DetectorLevel.TABLE

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput:
        assert inputs.violates_dependency is not None
        return DetectorOutput(inputs.violates_dependency | (inputs.features.violation_counts > 0))


@DETECTORS.register_class
class ReferenceDetector:
    """Flags the cells that contradict a reference table. It has no output without one."""

    name, level = "reference", DetectorLevel.ROW

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput | None:
        features = inputs.features
        if not features.references:
            return None
        scorer, codes = features.batch.scorer, features.batch.observed_codes.cpu().numpy()
        predictions = predict_reference_errors(
            features.references, scorer.model.vocabulary, codes, scorer.settings.supervision.hyperparameters
        )
        scores = np.zeros(codes.shape)
        np.maximum.at(scores, (predictions["row"], predictions["column"]), predictions["p_error"])
        return DetectorOutput.from_scores(features.descriptors.measurements.new_tensor(scores))
