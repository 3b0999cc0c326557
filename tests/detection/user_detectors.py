"""A detector class as a user would write it."""

from holo.detection.features import DetectorInputs, DetectorLevel, DetectorOutput


class SentinelDetector:
    name, level = "sentinel", DetectorLevel.VALUE

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput:
        features = inputs.features
        texts = features.batch.scorer.model.vocabulary.texts[features.distinct_codes.cpu().numpy()]
        return DetectorOutput(features.is_missing.new_tensor(texts == "1"))
