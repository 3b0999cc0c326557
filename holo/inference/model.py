"""The fitted cleaning model, and the settings that configure it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from holo.discovery.contexts import DiscoverySettings
from holo.errors import InputError
from holo.inference.adjustments import parse_adjustment_names
from holo.inference.hyperparameters import InferenceHyperparameters
from holo.inference.proposals import NearSpellings, SpellingIndex
from holo.inference.source_model import SourceModel
from holo.intension.candidate_features import CANDIDATE_FEATURES, DEFAULT_FEATURES
from holo.intension.cooccurrence import CooccurrenceCounts, PaddedContexts, TrainingRowIndex
from holo.intension.hyperparameters import IntensionHyperparameters
from holo.intension.missingness import MissingnessModel
from holo.intension.model import IntensionSettings, TrainerSettings
from holo.intension.numeric_model import AdditiveModel
from holo.intension.value_model import SubstringDependency, ValueModel
from holo.realizer.channel import Realizer, RealizerSettings
from holo.realizer.column_swaps import ColumnSwapModel
from holo.realizer.error_types import ERROR_TYPES
from holo.realizer.typos import CharacterSubstitution
from holo.realizer.units import UnitRewrite
from holo.registry import Registry, split_names
from holo.rules.rule import Rule
from holo.settings import RunSettings
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.table.vocabulary import Vocabulary


@dataclass
class InferenceSettings:
    rounds: int = 3
    """EM rounds of counting, training and cleaning. At most 2 run on a table of 3,000,000 cells or more."""
    memory_cells: int = 16_000_000
    """`holo clean` processes a CSV or Parquet file with more cells than this in chunks, where possible."""
    fit_rows: int = 60_000
    """Rows sampled for training if a table has over twice as many. All rows are still counted and cleaned."""
    fit_cells: int = 45_000
    """Approximate number of cells that each round trains on."""
    chunk_cells: int = 200_000
    """Cells scored per batch. It affects memory use, but not the results."""
    disabled_adjustments: str = ""
    """Comma-separated names of the probability adjustments to skip, for ablation experiments."""
    hyperparameters: InferenceHyperparameters = field(default_factory=InferenceHyperparameters)
    """Hyperparameters of EM training and scoring."""


@dataclass
class SupervisionSettings:
    hyperparameters: SupervisionHyperparameters = field(default_factory=SupervisionHyperparameters)
    """Hyperparameters of the use of labels and reference tables."""


@dataclass
class ModelSettings(RunSettings):
    discovery: DiscoverySettings = field(default_factory=DiscoverySettings)
    """Selection of each column's contexts and dependencies."""
    intension: IntensionSettings = field(default_factory=IntensionSettings)
    """The model of clean values."""
    realizer: RealizerSettings = field(default_factory=RealizerSettings)
    """The model of errors."""
    inference: InferenceSettings = field(default_factory=InferenceSettings)
    """EM rounds, sample sizes and batch sizes."""
    trainer: TrainerSettings = field(default_factory=TrainerSettings)
    """Gradient training of the intension weights."""
    supervision: SupervisionSettings = field(default_factory=SupervisionSettings)
    """Labels and reference tables."""


@dataclass(frozen=True)
class FittedRule:
    """A rule, with the training rows that a scored row is compared with."""

    rule: Rule
    training_rows: Tensor  # [rows, rule columns]; no rows for a single-row rule
    median_violation_count: float  # per training row
    is_claim_rule: bool = False  # inferred from the table's claim structure, not given by the user

    @classmethod
    def from_codes(
        cls, rule: Rule, column_names: tuple[str, ...], counted_codes: Tensor, is_claim_rule: bool = False
    ) -> "FittedRule":
        return cls(
            rule,
            counted_codes[
                : len(counted_codes) * rule.is_pairwise, list(map(column_names.index, rule.columns))
            ],
            0,
            is_claim_rule,
        )


@dataclass(frozen=True)
class CleaningModel:
    """Everything needed to score rows: the parameters, and the counts without the predicted errors."""

    vocabulary: Vocabulary
    value_model: ValueModel
    observed_counts: Tensor  # [codes]: value counts before cleaning
    contexts: PaddedContexts
    cooccurrence: CooccurrenceCounts
    missingness_model: MissingnessModel
    additive_models: list[AdditiveModel]
    substring_dependencies: list[SubstringDependency]
    fitted_rules: list[FittedRule]
    training_row_index: TrainingRowIndex
    intension_weights: Tensor  # [columns, features]
    realizer: Realizer
    column_swaps: ColumnSwapModel
    unit_rewrites: list[UnitRewrite]
    character_substitutions: list[CharacterSubstitution]
    source_model: SourceModel | None = None
    feature_names: tuple[str, ...] = DEFAULT_FEATURES  # in the order of `intension_weights`
    disabled_adjustments: tuple[str, ...] = ()
    near_spellings: NearSpellings | None = None

    def __getstate__(self) -> tuple[dict[str, Any], list[type], list[type]]:
        """Pickle the component classes too, so that a Spark worker has the driver's custom ones."""
        return vars(self), *self.get_component_classes()

    def __setstate__(self, state: tuple[dict[str, Any], list[type], list[type]]) -> None:
        attributes, error_type_classes, feature_classes = state
        for error_type_class in error_type_classes:
            ERROR_TYPES.register_class(error_type_class)
        for feature_class in feature_classes:
            CANDIDATE_FEATURES.register_class(feature_class)
        for name, value in attributes.items():
            object.__setattr__(self, name, value)

    def get_component_classes(self) -> tuple[list[type], list[type]]:
        """Return the classes of the error types and features. Raise `InputError` if one is not registered."""
        return (
            [ERROR_TYPES.get_class(name) for name in self.realizer.error_type_names],
            [CANDIDATE_FEATURES.get_class(name) for name in self.feature_names],
        )

    @cached_property
    def spelling_index(self) -> SpellingIndex:
        return SpellingIndex(self.vocabulary, self.cooccurrence.value_counts, self.near_spellings)

    def extend_vocabulary(
        self, vocabulary: Vocabulary, intension_params: IntensionHyperparameters
    ) -> "CleaningModel":
        """Return a copy for `vocabulary`, which must extend the model's own."""
        return replace(
            self,
            vocabulary=vocabulary,
            value_model=self.value_model.extend_vocabulary(vocabulary, intension_params),
        )

    @property
    def device(self) -> torch.device:
        return self.intension_weights.device


@dataclass(frozen=True)
class ComponentNames:
    """Validated names, in the order in which the model stores their parameters."""

    error_types: tuple[str, ...]
    features: tuple[str, ...]
    disabled_adjustments: tuple[str, ...]

    @classmethod
    def from_settings(cls, settings: ModelSettings) -> Self:
        """Resolve the names. This imports the `custom` modules, so those must not come from a model file."""
        realizer, intension = settings.realizer, settings.intension
        return cls(
            _resolve_names(ERROR_TYPES, "realizer.error_types", realizer.error_types, realizer.custom),
            _resolve_names(CANDIDATE_FEATURES, "intension.features", intension.features, intension.custom),
            parse_adjustment_names(settings.inference.disabled_adjustments),
        )


def _resolve_names(
    registry: Registry[Any], setting_name: str, setting_value: str, import_paths: str
) -> tuple[str, ...]:
    """Return the names in `setting_value`, then those of the classes at `import_paths`, without repeats."""
    names = tuple(dict.fromkeys([*split_names(setting_value), *registry.register_paths(import_paths)]))
    if not names:
        raise InputError(f"{setting_name} is empty. List at least one of: {', '.join(registry)}.")
    for name in names:
        constructor: Callable[[], Any] = registry.get_class(name)
        try:
            constructor()
        except TypeError as error:
            raise InputError(f"Cannot construct the {registry.kind} {name!r}: {error}.") from None
    return names
