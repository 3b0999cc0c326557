"""Detection settings, and the detector combinations of Abedjan et al. (VLDB 2016).

The combinations are union, min-k, and ordering by precision.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from holo.detection.detectors import DETECTORS
from holo.detection.hyperparameters import DetectionHyperparameters
from holo.errors import InputError, suggest_name
from holo.inference.batch import CellIndices
from holo.registry import split_names
from holo.settings import choice_field, fraction_field, non_negative_field


@dataclass
class DetectionSettings:
    combine: str = choice_field("posterior", "union", "min_k", "ordered")
    """How suspect cells are selected: `posterior` uses the model's probabilities, and `union`, `min_k` and
    `ordered` combine the detectors' flags."""
    detectors: str = ""
    """Comma-separated names of the detectors to combine. Empty selects the built-in and custom ones."""
    k: int = 2
    """For `min_k`, the number of detectors that must flag a cell."""
    min_precision: float = fraction_field(0.5)
    """For `ordered`, the lowest estimated precision at which a detector is used. Set it to the cost of
    checking a cell divided by that cost plus the value of finding an error."""
    custom: str = ""
    """Custom detectors, as comma-separated `module:name` import paths."""
    augmentation: str = choice_field("learned", "random", "none")
    """How the classifier's synthetic errors are generated: with the `learned` error rates, with `random`
    error types, or `none`."""
    examples: int = 2500
    """The approximate number of synthetic errors on which the classifier is trained."""
    steps: int = non_negative_field(50)
    """The number of optimizer steps for the classifier. 0 disables the classifier."""
    hyperparameters: DetectionHyperparameters = field(default_factory=DetectionHyperparameters)
    """The hyperparameters of the detectors and the classifier."""


def select_detector_names(settings: DetectionSettings, custom_names: Sequence[str]) -> list[str]:
    """Validate `settings`, and return the names of the detectors to combine."""
    known_names = [*DETECTORS, "model", "classifier", *custom_names]
    for name in split_names(settings.detectors):
        if name not in known_names:
            raise InputError(f"There is no detector {name!r}. {suggest_name(name, known_names)}")
    if settings.detectors and settings.combine == "posterior":
        raise InputError("detection.detectors needs detection.combine set to union, min_k or ordered.")
    names = list(dict.fromkeys(split_names(settings.detectors))) or [*DETECTORS, *custom_names]
    if settings.combine == "min_k" and settings.k > len(names):
        raise InputError(
            f"detection.k is {settings.k}, but only {len(names)} detectors are selected. Lower it."
        )
    return names


def order_by_precision(
    flags: dict[str, Tensor],
    is_labelled: Tensor,
    is_error: Tensor,
    p_error: Tensor,
    settings: DetectionSettings,
) -> dict[str, float]:
    """Order detectors greedily by their precision on the cells that earlier ones did not flag.

    All tensors have one element per cell. The mean `p_error` is the prior of each precision, so it dominates
    where labels are few. Detectors below `settings.min_precision` are omitted.
    """
    precisions: dict[str, float] = {}
    prior_count = settings.hyperparameters.precision_prior_label_count
    is_remaining = torch.ones_like(is_labelled)
    while True:
        estimates = {
            name: float(
                (is_error[hits & is_labelled].sum() + prior_count * p_error[hits].mean())
                / ((hits & is_labelled).sum() + prior_count)
            )
            for name, detector_flags in flags.items()
            if (hits := detector_flags & is_remaining).any()
        }
        best_name = max(estimates, key=estimates.__getitem__, default=None)
        if best_name is None or estimates[best_name] < settings.min_precision:
            return precisions
        precisions[best_name] = round(estimates[best_name], 4)
        is_remaining &= ~flags[best_name]


def format_detector_names(flags: dict[str, Tensor], names: Sequence[str], cells: CellIndices) -> np.ndarray:
    """Return, for each of `cells`, the comma-separated `names` of the detectors that flag it."""
    is_flagged = torch.stack([cells.gather_values(flags[name]) for name in names], 1).cpu().numpy()
    patterns, pattern_indices = np.unique(is_flagged, axis=0, return_inverse=True)
    return np.array([", ".join(compress(names, pattern)) for pattern in patterns], object)[pattern_indices]


def combine_flags(flags: dict[str, Tensor], names: Sequence[str], settings: DetectionSettings) -> Tensor:
    """Return the `[rows, columns]` mask of the cells that enough of the detectors in `names` flag."""
    votes = torch.zeros_like(flags["model"], dtype=torch.int8)
    for name in names:
        votes += flags.get(name, False)
    return votes >= (settings.k if settings.combine == "min_k" else 1)
