"""The typed configs of train.py and evaluate.py, registered with Hydra."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING

from holo.claims.mining import RuleMiningSettings
from holo.cleaning.options import CleaningSettings
from holo.crowd.dawid_skene import TruthInferenceSettings
from holo.drift import DriftSettings
from holo.errors import InputError
from holo.experiments.holdout import HoldoutSettings
from holo.experiments.tracking import TrackingSettings
from holo.io.sources import EXCEL_SUFFIXES, TableLocation
from holo.joins.settings import MultijoinQuestionSettings
from holo.matching.settings import (
    ActiveLearningSettings,
    BlockingSettings,
    MatchDecisionSettings,
    WeightEstimationSettings,
)
from holo.repair.decision import DecisionSettings


@dataclass
class DataConfig:
    path: str = MISSING
    """Path or database URL of the input table."""
    task: str = "clean"
    """The task to run: clean, dedupe, link, multijoin, consensus or verify."""
    key: Any = None
    """Identifier column, or a list of them. Results show it; it is never changed or used as evidence."""
    ignore: Any = None
    """Column to copy without using it, or a list of them."""
    read_only: Any = None
    """Column that is used as evidence and flagged but never changed, or a list of them."""
    types: dict[str, str] = field(default_factory=dict)
    """Column types by name, as for `--type`."""
    rules: str | None = None
    """Path of a rules file."""
    labels: Any = None
    """Path of a label file, or a list of them."""
    reference: Any = None
    """Path of a table of correct values, or a list of them."""
    mappings: Any = None
    """Path of a table of `column, observed, expected`, or a list of them."""
    related: dict[str, str] = field(default_factory=dict)
    """Paths or database URLs of parent tables by name, as for `--related`."""
    source: str | None = None
    """Column that identifies the source of each row, for claims about entities or for `dedupe`."""
    truth: str | None = None
    """Path of the ground truth: the correct table, clusters or pairs. It is used only for metrics."""
    sheet: str | None = None
    """Sheet to read from a workbook. It also applies to `truth`, if that is a workbook."""
    table: str | None = None
    """Table to read from a database."""
    query: str | None = None
    """SQL query to read from a database."""
    encoding: str | None = None
    """Encoding of the text files that are not Unicode. By default it is detected."""
    header: bool | None = None
    """Whether the first row of the table has the column names. By default it is detected."""
    right: str | None = None
    """Path or database URL of the right table. Required if `task` is link, and invalid otherwise."""
    right_sheet: str | None = None
    """As `sheet`, for the right table."""
    right_table: str | None = None
    """As `table`, for the right table."""
    right_query: str | None = None
    """As `query`, for the right table."""
    align: dict[str, str] = field(default_factory=dict)
    """The right column to compare with each left column, as for `--align`."""
    tables: dict[str, Any] = field(default_factory=dict)
    """For multijoin, the other tables by name: a path, or a mapping of path and sheet, table or query."""
    condition: str | None = None
    """For multijoin, the condition, as for `--on`."""
    keep: Any = None
    """For multijoin, a column to copy into the result, or a list of them."""
    pairs: Any = None
    """For consensus, the table of same/different answers, given as a value of `tables` is."""
    columns: dict[str, str] = field(default_factory=dict)
    """For consensus and verify, the column of each role, such as `worker` or `subject`."""

    @property
    def locations(self) -> list[TableLocation]:
        if self.task not in ("clean", "dedupe", "link"):
            raise InputError(
                "data.task must be clean, dedupe or link, or in train.py also multijoin, consensus or "
                f"verify, not {self.task!r}."
            )
        if (self.task == "link") != bool(self.right):
            raise InputError("data.right and data.task=link require each other. Set both or neither.")
        if not self.right:
            return [self.location]
        return [
            self.location,
            TableLocation(self.right, self.right_sheet, self.right_table, self.right_query),
        ]

    @property
    def location(self) -> TableLocation:
        return TableLocation(self.path, self.sheet, self.table, self.query)

    @property
    def truth_sheet(self) -> str | None:
        return self.sheet if str(self.truth).lower().endswith(EXCEL_SUFFIXES) else None


@dataclass
class RulesConfig:
    enabled: bool = True
    """Apply the rules in `data.rules`."""


@dataclass
class CustomClassesConfig:
    custom: str = ""
    """The custom classes that the model was fitted with, as comma-separated `module:Class` paths."""


@dataclass
class MatchingConfig:
    blocking: BlockingSettings = field(default_factory=BlockingSettings)
    """The generation of candidate pairs."""
    weighing: WeightEstimationSettings = field(default_factory=WeightEstimationSettings)
    """The estimation of match weights."""
    deciding: MatchDecisionSettings = field(default_factory=MatchDecisionSettings)
    """The match threshold and the link cardinality."""
    asking: ActiveLearningSettings = field(default_factory=ActiveLearningSettings)
    """The selection of pairs to label."""


@dataclass
class TrainConfig(CleaningSettings):
    data: DataConfig = field(default_factory=DataConfig)
    """The input table and the task."""
    rules: RulesConfig = field(default_factory=RulesConfig)
    """The use of the rules file."""
    holdout: HoldoutSettings = field(default_factory=HoldoutSettings)
    """The split of the labels into a training set and a holdout set."""
    lightning: dict[str, Any] = field(default_factory=dict)
    """Arguments of Lightning's `Trainer`, such as `logger` and `callbacks`. `_target_` names a class."""
    resume: bool = True
    """Save a checkpoint after each EM iteration, and resume an identical interrupted fit from it."""
    matching: MatchingConfig = field(default_factory=MatchingConfig)
    """The settings for the tasks dedupe and link."""
    multijoin: MultijoinQuestionSettings = field(default_factory=MultijoinQuestionSettings)
    """The settings for the task multijoin."""
    consensus: TruthInferenceSettings = field(default_factory=TruthInferenceSettings)
    """The settings for the task consensus."""
    verify: RuleMiningSettings = field(default_factory=RuleMiningSettings)
    """The settings for the task verify."""
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    """The logging of the run to MLflow."""
    benchmarks: str = "${oc.env:HOLO_BENCHMARKS,''}"
    """Directory of the public benchmarks. It defaults to the environment variable HOLO_BENCHMARKS."""
    objective: str = ""
    """Metric that the run returns to a sweeper. If empty, the task's default, such as repair_f1."""


@dataclass
class EvaluateConfig:
    checkpoint: str = MISSING
    """Path of a model file, or the id of the MLflow run that logged it."""
    adapt: bool = False
    """Add the scored rows to the model, and write the updated model."""
    min_probability: float | None = None
    """Minimum probability of a match, for a matching model. It defaults to the model's threshold."""
    device: str = CleaningSettings.device
    """Compute device: auto, cpu or cuda."""
    data: DataConfig = field(default_factory=DataConfig)
    """The table to score."""
    detection: CustomClassesConfig = field(default_factory=CustomClassesConfig)
    """The custom detectors of a cleaning model."""
    realizer: CustomClassesConfig = field(default_factory=CustomClassesConfig)
    """The custom error types of a cleaning model."""
    intension: CustomClassesConfig = field(default_factory=CustomClassesConfig)
    """The custom candidate features of a cleaning model."""
    weighing: CustomClassesConfig = field(default_factory=CustomClassesConfig)
    """The custom comparisons and pair scorer of a matching model."""
    decision: DecisionSettings = field(default_factory=DecisionSettings)
    """The thresholds for flagging and repairing a cell. Unset hyperparameters keep the model's values."""
    drift: DriftSettings = field(default_factory=DriftSettings)
    """The drift check. Unset hyperparameters keep the model's values."""
    tracking: TrackingSettings = field(default_factory=TrackingSettings)
    """The logging of the run to MLflow."""
    benchmarks: str = TrainConfig.benchmarks
    """Directory of the public benchmarks, as for train.py."""
    objective: str = TrainConfig.objective
    """Metric that the run returns to a sweeper, as for train.py."""


def to_paths(paths: str | list[str] | None) -> list[Path]:
    return list(map(Path, [paths] if isinstance(paths, str) else paths or []))


ConfigStore.instance().store("train_schema", TrainConfig)
ConfigStore.instance().store("evaluate_schema", EvaluateConfig)
