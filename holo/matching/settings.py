"""The settings of matching."""

from dataclasses import dataclass, field
from typing import Any

from holo.matching.hyperparameters import MatchHyperparameters
from holo.settings import RunSettings, choice_field, fraction_field, non_negative_field

CARDINALITIES = ("one-to-one", "one-to-many", "many-to-one", "many-to-many")
DEFAULT_SCORER = "fellegi_sunter"


@dataclass
class BlockingSettings:
    neighbours: int = 10
    """Nearest neighbours, by character n-grams, that are kept as candidates for each row."""
    partners: int = non_negative_field(2)
    """Candidates that exact search adds for each rare value of a row, from the rows with that value."""
    dimensions: int = 128
    """Half the dimension of the random projection of the n-gram vectors in exact search."""
    exact_up_to: int = non_negative_field(12_000)
    """Maximum number of distinct rows for exact neighbour search. Larger tables use MinHash signatures."""
    probes: int = 4
    """Adjacent rows that approximate search compares a row with, in each of its sort orders."""


@dataclass
class WeightEstimationSettings:
    passes: int = 3
    """Maximum passes of EM. Large clusters update the value frequencies between passes."""
    rounds: int = 20
    """Maximum EM iterations in each pass."""
    sample: int = 40_000
    """Candidate pairs sampled for training."""
    self_teaching: bool = True
    """For `link`, self-train on pseudo-labels from the cardinality constraint."""
    scorer: str = DEFAULT_SCORER
    """Name of the pair scorer: `fellegi_sunter`, or one that `weighing.custom` loads."""
    custom: str = ""
    """Your own comparisons and pair scorers, as comma-separated `module:Class` paths."""
    hyperparameters: MatchHyperparameters = field(default_factory=MatchHyperparameters)
    """Constants of the match model."""


@dataclass
class MatchDecisionSettings:
    min_probability: float = fraction_field(0.5)
    """Minimum probability of a match."""
    shape: str = choice_field("auto", *CARDINALITIES)
    """Link cardinality: `auto`, `one-to-one`, `one-to-many`, `many-to-one` or `many-to-many`."""
    keep: str = ""
    """The rules of `--keep` for the surviving value of a cluster, separated by semicolons."""


@dataclass
class ActiveLearningSettings:
    questions: int = non_negative_field(50)
    """Pairs to label in each active learning round."""
    committee: int = 32
    """Models in the committee that selects the pairs to label."""
    budget: int = non_negative_field(0)
    """Total number of pair labels to request. 0 disables budgeted resolution."""


@dataclass
class MatchSettings(RunSettings):
    blocking: BlockingSettings = field(default_factory=BlockingSettings)
    """Generation of candidate pairs."""
    weighing: WeightEstimationSettings = field(default_factory=WeightEstimationSettings)
    """Training of the pair scorer."""
    deciding: MatchDecisionSettings = field(default_factory=MatchDecisionSettings)
    """Selection of matches from the scored pairs."""
    asking: ActiveLearningSettings = field(default_factory=ActiveLearningSettings)
    """Selection of the pairs to label."""


def build_match_overrides(
    min_probability: float | None,
    shape: str | None,
    seed: int | None,
    device: str | None,
    budget: int | None = None,
    keep: str | None = None,
) -> dict[str, Any]:
    """Map the arguments that are not None to their dotted setting names."""
    overrides = {
        "deciding.min_probability": min_probability,
        "deciding.shape": shape,
        "deciding.keep": keep,
        "asking.budget": budget,
        "seed": seed,
        "device": device,
    }
    return {name: value for name, value in overrides.items() if value is not None}
