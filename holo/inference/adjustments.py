"""The ordered list of adjustments to the model's probabilities.

`inference.disabled_adjustments` switches them off by name. Labels are not adjustments, and always apply.
The module that runs a stage supplies its functions, since the later stages call the earlier ones.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from holo.errors import InputError, suggest_name
from holo.registry import split_names


class AdjustmentStage(Enum):
    """The quantity that an adjustment transforms, in order of computation."""

    PRIOR = auto()  # [candidates]: the network's output
    INTENSION = auto()  # [candidates]: the prior, after unseen candidates have received their mass
    POSTERIOR = auto()  # [candidates]: the normalised product of the intension and the likelihood
    ROW = auto()  # which of a row's suspect cells are errors
    TABLE = auto()  # the predictions for all cells
    DETECTION = auto()  # the same, after the detectors have run


@dataclass(frozen=True)
class Adjustment:
    """A switchable step. `name` is its value in `inference.disabled_adjustments`."""

    name: str
    stage: AdjustmentStage
    description: str


ADJUSTMENTS = (
    Adjustment(
        "alternative_discount",
        AdjustmentStage.PRIOR,
        "Lower the prior of other values where all contexts agree, as the swap rate already covers them.",
    ),
    Adjustment(
        "prior_smoothing",
        AdjustmentStage.PRIOR,
        "Add prior mass for true exceptions, weakly supported predictions and new entities.",
    ),
    Adjustment(
        "unseen_value_smoothing",
        AdjustmentStage.INTENSION,
        "Add prior mass for the observed value as a valid new value where no context determines the cell.",
    ),
    Adjustment(
        "rule_reweighting",
        AdjustmentStage.POSTERIOR,
        "Move probability from values that violate the user's rules to candidates that satisfy them.",
    ),
    Adjustment(
        "source_vote",
        AdjustmentStage.POSTERIOR,
        "Replace the posterior by a vote weighted by source accuracy, where rows are claims by sources.",
    ),
    Adjustment(
        "row_attribution",
        AdjustmentStage.ROW,
        "Choose which of a row's conflicting cells are wrong, and rescore the others without them.",
    ),
    Adjustment(
        "new_entity_discount",
        AdjustmentStage.ROW,
        "Lower the error probability in rows with so many attributed errors that they may be new entities.",
    ),
    Adjustment(
        "label_calibration",
        AdjustmentStage.TABLE,
        "Shift the log odds of each column and error type to fit the labelled cells.",
    ),
    Adjustment(
        "external_predictions",
        AdjustmentStage.TABLE,
        "Merge the predictions of rewrites and reference tables that preprocessing did not apply.",
    ),
    Adjustment(
        "detector_evidence",
        AdjustmentStage.DETECTION,
        "Merge the error probabilities of the classifier and of custom detectors.",
    ),
)


def parse_adjustment_names(setting_value: str) -> tuple[str, ...]:
    """Split and validate the value of `inference.disabled_adjustments`."""
    names, valid_names = split_names(setting_value), [adjustment.name for adjustment in ADJUSTMENTS]
    for name in names:
        if name not in valid_names:
            raise InputError(
                f"inference.disabled_adjustments has the unknown name {name!r}. "
                f"{suggest_name(name, valid_names)}"
            )
    return tuple(names)


def apply_adjustments[Value](
    stage: AdjustmentStage,
    disabled_names: Collection[str],
    value: Value,
    functions: Mapping[str, Callable[[Value], Value]],
    fallbacks: Mapping[str, Callable[[Value], Value]] | None = None,
) -> Value:
    """Pass `value` through the adjustments of `stage`, in the order of `ADJUSTMENTS`.

    `functions` implements each of them by name. `fallbacks` has the part of an adjustment that must run
    even if it is among `disabled_names`.
    """
    for adjustment in ADJUSTMENTS:
        if adjustment.stage is not stage:
            continue
        if adjustment.name not in disabled_names:
            value = functions[adjustment.name](value)
        elif fallbacks and adjustment.name in fallbacks:
            value = fallbacks[adjustment.name](value)
    return value
