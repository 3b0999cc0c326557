"""Load, validate and run user-defined detectors and classifier features."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from holo.detection.detectors import DETECTORS
from holo.detection.features import CellDetector, DetectorInputs, DetectorLevel, DetectorOutput
from holo.errors import InputError, suggest_name
from holo.registry import import_object


class DataFrameFunction(Protocol):
    """A callable detector, identified by its `name` attribute or else its function or class name.

    With `feature = True` it flags nothing, and its output, of any magnitude, is only a classifier feature.
    """

    def __call__(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Return each cell's error probability, for any subset of the columns.

        `rows` contains text. The result for a row must not depend on other rows, because some are corrupted
        copies and a batch may have one row.
        """


type Detector = DataFrameFunction | CellDetector


@dataclass(frozen=True)
class DataFrameDetector:
    """Adapts a function of a DataFrame to the `CellDetector` protocol."""

    function: DataFrameFunction
    name: str
    level: DetectorLevel = DetectorLevel.ROW

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput:
        scores = run_detector(self.function, inputs.features.text_frame)
        return DetectorOutput.from_scores(inputs.features.descriptors.measurements.new_tensor(scores))


def adapt_detector(detector: Detector) -> CellDetector:
    """Return `detector` itself if it implements `CellDetector`, and otherwise an adapter."""
    return (
        detector
        if isinstance(detector, CellDetector)
        else DataFrameDetector(detector, get_detector_name(detector))
    )


def get_detector_name(detector: Detector) -> str:
    return str(getattr(detector, "name", getattr(detector, "__name__", type(detector).__name__)))


def is_feature_only(detector: Detector) -> bool:
    return bool(getattr(detector, "feature", False))


def load_detectors(sources: Iterable[Detector | str]) -> list[Detector]:
    """Import and instantiate `sources`, and check that their names are unique.

    A string is an import path `module:name`. It must come from the user, never from a model file.
    """
    imported: list[Any] = [
        import_object(source, "detector") if isinstance(source, str) else source for source in sources
    ]
    # A registered class already runs in every fit.
    registered_classes = list(map(DETECTORS.get_class, DETECTORS))
    detectors = [
        source() if isinstance(source, type) else source
        for source in imported
        if source not in registered_classes
    ]
    names = [*DETECTORS, "model", "classifier", "row", "column", *map(get_detector_name, detectors)]
    for detector in detectors:
        if not callable(detector) and not isinstance(detector, CellDetector):
            raise InputError(f"The detector {detector!r} is not callable. Pass a function of a DataFrame.")
        if names.count(get_detector_name(detector)) > 1:
            raise InputError(
                f"The detector name {get_detector_name(detector)!r} is not unique. Rename the detector."
            )
    return detectors


def match_fitted_detectors(detectors: Sequence[Detector], names: Sequence[str]) -> list[Detector]:
    """Return `detectors` in the order of the fitted `names`, or raise if the two sets differ."""
    detectors_by_name = {get_detector_name(detector): detector for detector in detectors}
    if set(detectors_by_name) != set(names):
        raise InputError(
            f"The model was fitted with these custom detectors: {', '.join(names) or 'none'}. A model file "
            "contains no code. Pass exactly those, as detection.custom or detectors=."
        )
    return [detectors_by_name[name] for name in names]


def run_detector(detector: DataFrameFunction, rows: pd.DataFrame) -> np.ndarray:
    """Return the validated `[rows, columns]` scores of `detector`, with 0 where it gives none."""
    name, result = get_detector_name(detector), detector(rows.copy())
    if not isinstance(result, pd.DataFrame) or len(result) != len(rows):
        raise InputError(f"The detector {name!r} must return a DataFrame with one row for each input row.")
    for column in result.columns.difference(rows.columns):
        hint = suggest_name(str(column), rows.columns)
        raise InputError(f"The detector {name!r} returned the unknown column {column!r}. {hint}")
    try:
        scores = result.astype(float).reindex(columns=rows.columns).to_numpy()
    except (TypeError, ValueError):
        raise InputError(f"The detector {name!r} must return numbers or booleans.") from None
    scores = np.nan_to_num(scores, posinf=1e30, neginf=-1e30)
    if not is_feature_only(detector) and ((scores < 0) | (scores > 1)).any():
        raise InputError(f"The detector {name!r} must return probabilities, or else have feature = True.")
    return scores
