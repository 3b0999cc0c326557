"""The tasks multijoin, consensus and verify of train.py. They fit no model file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from holo.claims.api import JUDGMENTS_FILE_NAME, VerifySettings, run_verify
from holo.claims.judgments import REFUTED, SUPPORTED, TRIPLE_COLUMNS, UNKNOWN
from holo.crowd.api import COLUMN_ROLES, ConsensusRunSettings, run_consensus
from holo.errors import InputError, suggest_name
from holo.evaluation.cell_metrics import compute_precision_recall_f1
from holo.evaluation.pair_metrics import MATCH_ANSWERS
from holo.experiments.schema import DataConfig, TrainConfig, to_paths
from holo.io.columns import ColumnOptions
from holo.io.results import read_result_csv
from holo.io.sources import TableLocation, read_source
from holo.io.summary import RunOutput
from holo.joins.multijoin import MultijoinJob, infer_table_name, run_multijoin
from holo.joins.settings import MultijoinSettings
from holo.progress import StageTracker
from holo.settings import RunSettings, flatten_settings
from holo.similarity.characters import fold_case_and_spacing
from holo.table.roles import read_trimmed_column
from holo.table.table import Table


@dataclass(frozen=True)
class GraphTask:
    run_task: Callable[[TrainConfig, Path], RunOutput]
    compute_metrics: Callable[[RunOutput, Table], dict[str, float]]  # from the table `data.truth`
    default_objective: str


def _run_multijoin(config: TrainConfig, output_directory: Path) -> RunOutput:
    data = config.data
    if not data.condition:
        raise InputError("data.task=multijoin needs data.condition, and the other tables in data.tables.")
    locations = {infer_table_name(data.location): data.location}
    locations |= {name: _to_location(value, f"data.tables.{name}") for name, value in data.tables.items()}
    keep, settings = (
        ColumnOptions.from_arguments(data.keep).key_columns,
        _build_settings(MultijoinSettings(), config),
    )
    job = MultijoinJob(locations, [data.condition], to_paths(data.labels), keep, None, settings)
    return run_multijoin(job, output_directory, StageTracker(True))


def _run_consensus(config: TrainConfig, output_directory: Path) -> RunOutput:
    data, settings = config.data, _build_settings(ConsensusRunSettings(), config)
    pairs = _to_location(data.pairs, "data.pairs") if data.pairs else None
    columns = _resolve_roles(data, COLUMN_ROLES)
    return run_consensus(data.location, columns, pairs, output_directory, settings, StageTracker(True))


def _run_verify(config: TrainConfig, output_directory: Path) -> RunOutput:
    data, settings = config.data, _build_settings(VerifySettings(), config)
    reference, columns = (
        _to_location(data.reference, "data.reference"),
        _resolve_roles(data, tuple(TRIPLE_COLUMNS)),
    )
    return run_verify(data.location, reference, columns, output_directory, settings, StageTracker(True))


def _compute_join_metrics(run: RunOutput, truth: Table) -> dict[str, float]:
    names = [f"{name}_row" for name in run.summary["tables"]]
    actual, expected = (
        pd.MultiIndex.from_arrays(_read_truth_columns(table, names)).unique()
        for table in (read_source(run.get_path(run.summary["joined"])).table, truth)
    )
    return compute_precision_recall_f1("result", actual.isin(expected).sum(), len(actual), len(expected))


def _compute_consensus_metrics(run: RunOutput, truth: Table) -> dict[str, float]:
    tasks, expected = _read_truth_columns(truth, ["task", "answer"])
    actual = (
        read_result_csv(run.get_path("consensus.csv"))
        .set_index("task")["answer"]
        .reindex(tasks, fill_value="")
    )
    return {
        "accuracy": float(
            np.mean(fold_case_and_spacing(actual.to_numpy(object)) == fold_case_and_spacing(expected))
        )
    }


def _compute_claim_metrics(run: RunOutput, truth: Table) -> dict[str, float]:
    judgments = read_result_csv(run.get_path(JUDGMENTS_FILE_NAME))["verdict"]
    answers = pd.Series(*_read_truth_columns(truth, ["is_true"]), dtype=str).str.casefold().map(MATCH_ANSWERS)
    if len(answers) != len(judgments) or answers.isna().any():
        raise InputError(
            f"data.truth must have one row for each of the {len(judgments):,} claims, with is_true yes or no."
        )
    metrics = {"coverage": float((judgments != UNKNOWN).mean())}
    for prefix, verdict, answer in (("support", SUPPORTED, "yes"), ("refute", REFUTED, "no")):
        is_predicted, is_expected = (judgments == verdict) & (answers != ""), answers == answer
        metrics |= compute_precision_recall_f1(
            prefix, (is_predicted & is_expected).sum(), is_predicted.sum(), is_expected.sum()
        )
    return metrics


GRAPH_TASKS = {
    "multijoin": GraphTask(_run_multijoin, _compute_join_metrics, "result_f1"),
    "consensus": GraphTask(_run_consensus, _compute_consensus_metrics, "accuracy"),
    "verify": GraphTask(_run_verify, _compute_claim_metrics, "refute_f1"),
}


def _build_settings[Settings: RunSettings](defaults: Settings, config: TrainConfig) -> Settings:
    """Validate and apply the seed, and the config group that is named after the task."""
    group = flatten_settings(getattr(config, config.data.task), f"{config.data.task}.")
    return defaults.with_overrides({"seed": config.seed, "device": config.device, **dict(group)})


def _resolve_roles(data: DataConfig, roles: tuple[str, ...]) -> tuple[str, ...]:
    if unknown_roles := [role for role in data.columns if role not in roles]:
        raise InputError(
            f"data.columns has no role {unknown_roles[0]!r}. {suggest_name(unknown_roles[0], roles)}"
        )
    return tuple(data.columns.get(role, role) for role in roles)


def _to_location(value: object, key: str) -> TableLocation:
    if isinstance(value, str):
        return TableLocation(value)
    if not (isinstance(value, dict) and {"path"} <= set(value) <= {"path", "sheet", "table", "query"}):
        raise InputError(f"{key} must be a path, or a mapping of path and one of sheet, table and query.")
    return TableLocation(value["path"], value.get("sheet"), value.get("table"), value.get("query"))


def _read_truth_columns(table: Table, names: list[str]) -> list[np.ndarray]:
    columns = [cells for name in names if (cells := read_trimmed_column(table, name)) is not None]
    if len(columns) < len(names):
        raise InputError(
            f"data.truth needs the columns {', '.join(names)}, but has {', '.join(table.column_names)}."
        )
    return columns
