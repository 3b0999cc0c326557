"""The Hydra jobs of train.py and evaluate.py: run a task, compute its metrics, and log it to MLflow."""

import json
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from hydra.utils import instantiate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from holo.cleaning.options import CleaningOptions, CleaningSettings
from holo.cleaning.runs import run_clean, run_score
from holo.errors import InputError, suggest_name
from holo.evaluation.cell_metrics import evaluate_cleaning_run
from holo.evaluation.pair_metrics import evaluate_matching_run
from holo.experiments.graph_tasks import GRAPH_TASKS
from holo.experiments.holdout import TRAINING_LABELS_FILE_NAME, HoldoutSplit
from holo.experiments.schema import EvaluateConfig, TrainConfig, to_paths
from holo.experiments.sweeps import attach_trial_to_sweep, get_objective_sign
from holo.experiments.tracking import MlflowTracker, is_mlflow_reference
from holo.intension.trainer import use_training_driver
from holo.io.columns import ColumnOptions
from holo.io.read_options import use_read_options
from holo.io.redaction import redact_passwords
from holo.io.results import write_result_csv
from holo.io.sources import TableLocation
from holo.io.summary import RunOutput
from holo.matching.artifacts import run_cluster_assignment, run_matching
from holo.matching.model_format import MATCHER_FORMAT
from holo.matching.settings import MatchSettings, build_match_overrides
from holo.progress import StageTracker
from holo.rules.related import RelatedTables
from holo.settings import flatten_settings

_DEFAULT_DATA_CONFIG = "example"
_TABLE_KEYS = ("path", "sheet", "table", "query", "right", "right_sheet", "right_table", "right_query")


def run_entry_point(main: Callable[[], Any]) -> None:
    """Call a Hydra `main`. An invalid config exits with 2, because Hydra's status 1 means drift here."""
    try:
        main()
    except SystemExit as system_exit:
        if isinstance(system_exit.__context__, HydraException):
            sys.exit(2)
        raise


def launch_job(job: Callable[[Any, Path], float | None], config: DictConfig) -> float | None:
    """Run `job` with Hydra's output directory, and map its exceptions to the exit statuses of `holo`."""
    output_directory = Path(HydraConfig.get().runtime.output_dir)
    try:
        resolved = _resolve_config(config)
        with use_read_options(resolved.data.encoding, resolved.data.header):
            objective = job(resolved, output_directory)
    except InputError as error:
        tracking_directory = Path(config.tracking.folder).resolve()
        with suppress(OSError):  # remove the directories that Hydra created, as far as they are empty
            for directory in (output_directory, *output_directory.parents):
                if directory.is_relative_to(tracking_directory):
                    directory.rmdir()
        _exit_with_error(str(error))
    except Exception:  # noqa: BLE001 (Hydra's handler would print the overrides, with any password)
        print(redact_passwords(traceback.format_exc()), file=sys.stderr)
        sys.exit(3)
    if keys := _find_inapplicable_keys(config.data):
        names = ", ".join(f"data.{key}" for key in keys)
        print(
            f"Not used, because the data config gives them for another table: {names}. Override to set them."
        )
    return objective


def run_training(config: TrainConfig, output_directory: Path) -> float | None:
    """Fit a model for `data.task`, and return the value of the objective, if it can be computed."""
    data, tracker = config.data, MlflowTracker(config.tracking) if config.tracking.enabled else None
    if data.task != "clean" and config.holdout.share:
        raise InputError(
            f"holdout.share applies to cell labels, but data.task is {data.task}. "
            "Set holdout.share=0, and objective to a metric of that task."
        )
    if data.task in GRAPH_TASKS:
        return _report_run(GRAPH_TASKS[data.task].run_task(config, output_directory), config, tracker)
    locations = data.locations
    if data.task != "clean":
        return _report_run(_fit_matcher(config, locations, output_directory), config, tracker)
    setting_names = CleaningSettings().to_flat_dict()
    options = CleaningOptions(
        rules=[Path(data.rules)] if data.rules and config.rules.enabled else [],
        reference=to_paths(data.reference),
        mappings=to_paths(data.mappings),
        related=data.related,
        source=data.source,
        key=data.key,
        ignore=data.ignore,
        read_only=data.read_only,
        types=data.types,
        settings={name: value for name, value in config.to_flat_dict().items() if name in setting_names},
        resume_directory=Path(config.tracking.folder, "unfinished") if config.resume else None,
    )
    label_paths, split = to_paths(data.labels), None
    if config.holdout.share:
        split = HoldoutSplit.from_labels(
            label_paths,
            data.location.read_source().table,
            options.columns,
            config.holdout,
            options.resolved_settings.supervision.hyperparameters,
        )
        label_paths = [output_directory / TRAINING_LABELS_FILE_NAME] if len(split.training_labels) else []
        for path in label_paths:
            write_result_csv(split.training_labels, path)
    from holo.intension.lightning_driver import LightningDriver  # slow to import, and only this task trains

    options = replace(options, labels=label_paths)
    with use_training_driver(LightningDriver(_instantiate_trainer_arguments(config.lightning))):
        run = run_clean(data.location, output_directory, options, StageTracker(True))
    return _report_run(run, config, tracker, split)


def run_evaluation(config: EvaluateConfig, output_directory: Path) -> float | None:
    """Score a table with a saved model, and return the objective. Outside a sweep, drift exits with 1."""
    is_from_mlflow = is_mlflow_reference(config.checkpoint)
    tracker = MlflowTracker(config.tracking) if config.tracking.enabled or is_from_mlflow else None
    with TemporaryDirectory() as download_directory:
        model_path = Path(config.checkpoint)
        if tracker and is_from_mlflow:
            model_path = tracker.fetch_model_file(config.checkpoint, Path(download_directory))
        run = _score_with_model(model_path, config, output_directory)
    objective = _report_run(run, config, tracker if config.tracking.enabled else None)
    if run.summary.get("drift") and HydraConfig.get().mode == RunMode.RUN:
        sys.exit(1)
    return objective


class PasswordGuardCallback(Callback):
    """Reject a sweep whose config contains a password, because Hydra logs and stores that config."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        config_text = OmegaConf.to_yaml(config)
        if redact_passwords(config_text) != config_text:
            _exit_with_error("A sweep would store a password in its logs. Give the URL as ${oc.env:NAME}.")


def _resolve_config(config: DictConfig) -> Any:
    """Resolve interpolations, and return `config` as a `TrainConfig` or an `EvaluateConfig`."""
    if "${benchmarks}" in OmegaConf.to_yaml(config.data) and not config.benchmarks:
        raise InputError(
            "This data config needs the benchmarks directory. Set benchmarks=DIR or HOLO_BENCHMARKS."
        )
    try:
        resolved: Any = OmegaConf.to_object(config)
    except MissingMandatoryValue as error:
        raise InputError(f"No value is given for {error.full_key}. Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        raise InputError(f"Cannot resolve {error.full_key}: {str(error).splitlines()[0]}") from None
    resolved.data = replace(resolved.data, **dict.fromkeys(_find_inapplicable_keys(resolved.data)))
    if resolved.data.truth:
        TableLocation(resolved.data.truth).check_files()
    return resolved


def _find_inapplicable_keys(data: Any) -> list[str]:
    """Return the keys of `data` that describe the config's own table, if an override selects another table.

    The truth never carries over. A config that was selected with `data=` keeps its other keys, which describe
    the schema; the default config keeps none.
    """
    names = _get_override_names()
    if names.isdisjoint(f"data.{key}" for key in _TABLE_KEYS):
        return []
    is_default_config = "data" not in names and _get_group_choices().get("data") == _DEFAULT_DATA_CONFIG
    keys = ("truth", "key", "rules") if is_default_config else ("truth",)
    return [key for key in keys if getattr(data, key) and f"data.{key}" not in names]


def _instantiate_trainer_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return instantiate(arguments, _convert_="all")
    except HydraException as error:
        raise InputError(f"Cannot instantiate a class in the lightning config: {error}") from None


def _fit_matcher(config: TrainConfig, locations: list[TableLocation], output_directory: Path) -> RunOutput:
    data = config.data
    overrides = {"seed": config.seed, "device": config.device, **dict(flatten_settings(config.matching, ""))}
    settings = MatchSettings().with_overrides(overrides)
    columns = ColumnOptions.from_arguments(data.key, data.ignore, (), data.types, data.source)
    # The rules of the default data config are for cleaning.
    is_default_data = _get_group_choices().get("data") == _DEFAULT_DATA_CONFIG
    has_rules = config.rules.enabled and (not is_default_data or "data.rules" in _get_override_names())
    rules_path = Path(data.rules) if data.rules and has_rules else None
    labels, stages = to_paths(data.labels), StageTracker(True)
    return run_matching(
        locations, output_directory, labels, columns, data.align, settings, stages, rules_path
    )


def _score_with_model(model_path: Path, config: EvaluateConfig, output_directory: Path) -> RunOutput:
    stages = StageTracker(True)
    if MATCHER_FORMAT.matches_file(model_path):
        overrides = build_match_overrides(config.min_probability, None, None, config.device)
        overrides["weighing.custom"] = config.weighing.custom
        return run_cluster_assignment(
            model_path, config.data.locations[-1:], output_directory, overrides, config.adapt, stages
        )
    overrides = {
        "device": config.device,
        "detection.custom": config.detection.custom,
        "realizer.custom": config.realizer.custom,
        "intension.custom": config.intension.custom,
        **_select_scoring_overrides(config.decision, "decision."),
        **_select_scoring_overrides(config.drift, "drift."),
    }
    related = RelatedTables(config.data.related)
    return run_score(
        model_path, [config.data.location], output_directory, overrides, config.adapt, stages, related
    )


def _select_scoring_overrides(group: Any, prefix: str) -> dict[str, Any]:
    """Return the settings in `group`, except unset hyperparameters, which keep the model's saved values.

    A hyperparameter is set if the command line names it, or if its value is not the default.
    """
    defaults = CleaningSettings().to_flat_dict()
    explicit_names = _get_override_names()
    return {
        name: value
        for name, value in flatten_settings(group, prefix)
        if ".hyperparameters." not in name or name in explicit_names or value != defaults[name]
    }


def _report_run(
    run: RunOutput,
    config: TrainConfig | EvaluateConfig,
    tracker: MlflowTracker | None,
    split: HoldoutSplit | None = None,
) -> float | None:
    """Compute, log and print the metrics of `run`, write metrics.json, and return the objective.

    `data.truth` is read only here, after the results are written, so it cannot influence them.
    """
    is_matching, metrics = run.summary.get("task") == "matching", {}
    graph_task = GRAPH_TASKS.get(run.summary.get("command", ""))
    if (truth := config.data.truth) and graph_task:
        metrics = graph_task.compute_metrics(run, TableLocation(truth).read_source().table)
    elif truth:
        arguments = run.output_directory, truth, config.data.truth_sheet
        metrics = (
            evaluate_matching_run(*arguments) if is_matching else evaluate_cleaning_run(*arguments).metrics
        )
    default_objective = (
        graph_task.default_objective if graph_task else "pair_f1" if is_matching else "repair_f1"
    )
    objective = config.objective or default_objective
    metrics |= split.compute_metrics(run) if split else {}
    record: dict[str, Any] = {"out": str(run.output_directory), **run.summary["counts"], **metrics}
    _write_metrics(run, record)
    _print_record(record)
    for note in run.summary["notes"]:
        print(note)
    if tracker:
        run_ids = _track_run(tracker, run, config, metrics, record.get(objective))
        _write_metrics(run, record | run_ids)
        _print_record(run_ids)
    if metrics and objective not in record:
        raise InputError(f"objective={objective!r} is not a metric. {suggest_name(objective, metrics)}")
    if objective not in record and get_objective_sign():  # Optuna would fail on None, with a traceback
        raise InputError(
            f"A search needs the metric {objective!r}. Set data.truth, or data.labels and holdout.share."
        )
    return record.get(objective)


def _track_run(
    tracker: MlflowTracker,
    run: RunOutput,
    config: TrainConfig | EvaluateConfig,
    metrics: dict[str, float],
    objective: float | None,
) -> dict[str, str]:
    """Log `run`, and return its `run_id` and `sweep_id`. A tracker error does not stop a sweep."""
    run_ids = {}
    try:
        run_ids["run_id"] = tracker.log_run(run, asdict(config) | {"choices": _get_group_choices()}, metrics)
        if sweep_id := attach_trial_to_sweep(tracker, run_ids["run_id"], objective):
            run_ids["sweep_id"] = sweep_id
    except InputError as error:
        message = f"The results in {run.output_directory} are complete, but were not tracked. {error}"
        if HydraConfig.get().mode == RunMode.RUN:
            raise InputError(message) from None
        print(f"Warning: {redact_passwords(message)}", file=sys.stderr)
    return run_ids


def _write_metrics(run: RunOutput, record: dict[str, Any]) -> None:
    content = json.dumps({"choices": _get_group_choices(), **record}, indent=2)
    (run.output_directory / "metrics.json").write_text(content + "\n")


def _print_record(record: dict[str, Any]) -> None:
    for name, value in record.items():
        print(f"{name:20} {round(value, 4):.10g}" if isinstance(value, float) else f"{name:20} {value}")


def _get_override_names() -> set[str]:
    """Return the keys and groups that the command line or the sweeper sets."""
    return {override.lstrip("+").partition("=")[0] for override in HydraConfig.get().overrides.task}


def _get_group_choices() -> dict[str, str]:
    """Return the selected option of each config group, except Hydra's own groups."""
    choices = HydraConfig.get().runtime.choices
    return {str(name): option for name, option in choices.items() if option and not name.startswith("hydra/")}


def _exit_with_error(message: str) -> NoReturn:
    print(f"Error: {redact_passwords(message)}", file=sys.stderr)
    sys.exit(2)
