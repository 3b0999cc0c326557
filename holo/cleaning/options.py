"""The settings and options shared by `holo.clean`, `holo.Cleaner`, `holo.spark.clean` and the commands."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any, Self

from holo.detection.active_learning import QuestionSettings
from holo.detection.custom import Detector
from holo.detection.ensemble import DetectionSettings
from holo.drift import DriftSettings
from holo.errors import InputError
from holo.inference.model import ModelSettings
from holo.intension.candidate_features import CANDIDATE_FEATURES
from holo.io.columns import ColumnNames, ColumnOptions
from holo.normalization.hyperparameters import NormalizationSettings
from holo.realizer.error_types import ERROR_TYPES
from holo.repair.constraints import ConstraintSettings
from holo.repair.decision import DecisionSettings
from holo.repair.methods import MethodSettings
from holo.rules.parser import RulesInput
from holo.rules.related import RelatedInput, RelatedTables
from holo.supervision.inputs import TableInputs, to_list

# These name modules to import, so they are never written to a model file or read from one.
IMPORT_PATH_SETTINGS = ("detection.custom", "realizer.custom", "intension.custom")
# The settings that can differ from those of the fit.
_SCORING_SETTING_PREFIXES = (
    "device",
    "seed",
    "decision.",
    "drift.",
    "inference.chunk_cells",
    "inference.memory_cells",
    *IMPORT_PATH_SETTINGS,
)


@dataclass
class CleaningSettings(ModelSettings):
    dedupe: bool = False
    """Cluster duplicate rows before the fit, and use each row as evidence for its duplicates."""
    normalization: NormalizationSettings = field(default_factory=NormalizationSettings)
    """Errors that a value shows by itself: formats, units, variants, misspellings and placeholders."""
    constraints: ConstraintSettings = field(default_factory=ConstraintSettings)
    """Foreign keys, and columns that change over time."""
    detection: DetectionSettings = field(default_factory=DetectionSettings)
    """The error detectors, and how their outputs are combined."""
    questions: QuestionSettings = field(default_factory=QuestionSettings)
    """The selection of rows to label."""
    decision: DecisionSettings = field(default_factory=DecisionSettings)
    """The thresholds for flagging and repairing a cell."""
    method: MethodSettings = field(default_factory=MethodSettings)
    """The repair method."""
    drift: DriftSettings = field(default_factory=DriftSettings)
    """The drift check that runs when new rows are scored."""

    def with_scoring_overrides(self, overrides: Mapping[str, Any]) -> "CleaningSettings":
        """Apply the user's `overrides`, and register the error types and features that they name."""
        settings = self.with_overrides(overrides)
        for name in overrides:
            if not name.startswith(_SCORING_SETTING_PREFIXES):
                raise InputError(
                    f"The setting {name!r} is fixed when a model is fitted. Fit again to change it."
                )
        ERROR_TYPES.register_paths(str(overrides.get("realizer.custom", "")))
        CANDIDATE_FEATURES.register_paths(str(overrides.get("intension.custom", "")))
        return settings


IN_MEMORY_FEATURES = "dedupe or a method other than posterior"


@dataclass
class CleaningOptions:
    """Everything that a fit receives besides the table. The fields are the parameters of `holo.clean`.

    Attributes:
        resume_directory: Where the fit saves each iteration, and where it looks for one to resume from.
        columns: `key`, `ignore`, `read_only`, `types` and `source`, normalized.
        related_tables: `related`, opened.
        resolved_settings: The default settings, overridden by `settings` and then by the named fields.
    """

    rules: RulesInput = None
    labels: TableInputs = None
    reference: TableInputs = None
    related: RelatedInput | RelatedTables = None
    mappings: TableInputs = None
    source: Any = None
    detectors: Sequence[Detector | str] = ()
    dedupe: bool | None = None
    key: ColumnNames = ()
    ignore: ColumnNames = ()
    read_only: ColumnNames = ()
    types: Mapping[Any, str] | None = None
    method: str | None = None
    min_confidence: float | None = None
    flag_only: bool | None = None
    seed: int | None = None
    device: str | None = None
    settings: Mapping[str, Any] | None = None
    resume_directory: Path | None = None
    columns: ColumnOptions = field(init=False)
    related_tables: RelatedTables = field(init=False)
    resolved_settings: CleaningSettings = field(init=False)

    def __post_init__(self) -> None:
        self.columns = ColumnOptions.from_arguments(
            self.key, self.ignore, self.read_only, self.types, self.source
        )
        self.related_tables = RelatedTables.from_input(self.related)
        overrides = merge_overrides(
            self.settings,
            self.min_confidence,
            self.flag_only,
            self.seed,
            self.device,
            self.method,
            self.dedupe,
        )
        self.resolved_settings = CleaningSettings().with_overrides(overrides)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Select the options from the `locals()` of a public function. Other names are ignored."""
        names = {option.name for option in fields(cls) if option.init}
        return cls(**{name: value for name, value in arguments.items() if name in names})

    @property
    def input_paths(self) -> list[Path]:
        """The rule, label, reference and mapping files, which a run must not overwrite."""
        inputs = [
            *to_list(self.rules),
            *to_list(self.labels),
            *to_list(self.reference),
            *to_list(self.mappings),
        ]
        return [Path(path) for path in inputs if isinstance(path, PathLike)]

    @property
    def is_shardable(self) -> bool:
        """Whether the fit can run in chunks. Resuming and `IN_MEMORY_FEATURES` need all rows in memory."""
        settings = self.resolved_settings
        return not (self.resume_directory or settings.dedupe) and settings.method.name == "posterior"


def merge_overrides(
    settings: Mapping[str, Any] | None = None,
    min_confidence: float | None = None,
    flag_only: bool | None = None,
    seed: int | None = None,
    device: str | None = None,
    method: str | None = None,
    dedupe: bool | None = None,
) -> dict[str, Any]:
    """Return `settings` plus each other argument that is not None, under its dotted setting name."""
    overrides = {
        "decision.min_confidence": min_confidence,
        "decision.flag_only": flag_only,
        "method.name": method,
        "seed": seed,
        "device": device,
        "dedupe": dedupe,
    }
    return {**(settings or {}), **{name: value for name, value in overrides.items() if value is not None}}
