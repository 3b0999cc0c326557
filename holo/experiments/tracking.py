"""Log runs to MLflow, and fetch their model files."""

import logging
import os
import re
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from holo.errors import InputError
from holo.experiments.relocation import ARTIFACT_DIRECTORY, relocate_store
from holo.io.base import compute_file_sha256
from holo.io.redaction import redact_passwords
from holo.io.sources import build_sqlite_url
from holo.io.summary import MODEL_FILE, RunOutput
from holo.settings import apply_overrides

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import RunInfo

_FIT_COMMANDS = ("clean", "dedupe", "link")
_RUN_ID_PATTERN = "[0-9a-f]{32}"
_MAX_EXPERIMENT_NAME_LENGTH = 256  # the width of the column in MLflow's SQL stores
_MAX_PARAM_LENGTH, _MAX_TAG_LENGTH = 500, 5000  # longer values are truncated


@dataclass
class TrackingSettings:
    enabled: bool = True
    """Log the run to MLflow. The `holo` command also requires `--track`."""
    uri: str = ""
    """MLflow tracking URI. If empty, mlflow.db in `tracking.folder`. MLFLOW_TRACKING_URI is not read."""
    folder: str = "runs"
    """Directory for the local MLflow store, its artifacts, and the results of train.py and evaluate.py."""
    experiment: str = "holo"
    """MLflow experiment name. A deleted experiment is rejected before the run starts."""
    upload_model: bool = False
    """Upload the model to a remote tracking server. The model contains values from the table."""

    def with_overrides(self, overrides: Mapping[str, Any]) -> "TrackingSettings":
        return apply_overrides(self, overrides, "tracking.")


class MlflowTracker:
    def __init__(self, settings: TrackingSettings) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # read when MLflow is imported
        os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"  # the URL may contain a password
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        self.settings, self.directory = settings, Path(settings.folder).resolve()
        self.uri = settings.uri or build_sqlite_url(self.directory / "mlflow.db")
        self.is_remote = self.uri.startswith(("http", "databricks"))
        self._start_time_ms = _get_time_ms()
        if not 0 < len(settings.experiment) <= _MAX_EXPERIMENT_NAME_LENGTH:
            raise InputError(
                f"The setting tracking.experiment must have 1 to {_MAX_EXPERIMENT_NAME_LENGTH} characters."
            )
        if settings.uri or (self.directory / "mlflow.db").exists():  # fail before the run starts
            with self.translate_errors():
                self._find_experiment_id()

    @cached_property
    def client(self) -> "MlflowClient":
        from mlflow import MlflowClient

        for name in ("mlflow", "alembic", "urllib3"):
            logging.getLogger(name).setLevel(logging.ERROR)
        with self._lock_store():
            if not self.settings.uri and (self.directory / "mlflow.db").exists():
                relocate_store(self.directory)
            return MlflowClient(self.uri)

    def log_run(
        self,
        run: RunOutput,
        config: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> str:
        """Log `run`, and return its MLflow run id. `config` defaults to the settings in its summary."""
        from mlflow.entities import Metric, Param, RunTag

        summary, timestamp = run.summary, _get_time_ms()
        inputs = list(summary["tables"].values()) if "tables" in summary else [summary["input"]]
        inputs += [summary["right_input"]] if "right_input" in summary else []
        redacted_config = _redact_config(dict(config or summary["settings"]))
        all_metrics = {
            **summary["counts"],
            **(metrics or {}),
            "drifted_columns": len(summary.get("drift", ())),
        }
        all_metrics |= {f"seconds.{stage}": seconds for stage, seconds in summary["seconds"].items()}
        tags = {
            "data.path": " ".join(entry["path"] for entry in inputs),
            "data.sha256": " ".join(entry["sha256"] for entry in inputs),
            **{f"version.{name}": version for name, version in summary["versions"].items()},
        }
        has_model = summary["command"] in _FIT_COMMANDS or summary.get("adapted")
        model_path = run.get_path(MODEL_FILE).resolve() if has_model else None
        if model_path:
            tags |= {"checkpoint.path": str(model_path), "checkpoint.sha256": compute_file_sha256(model_path)}
        with self._start_run(summary["command"]) as info:
            self.client.log_batch(
                info.run_id,
                metrics=[Metric(name, value, timestamp, 0) for name, value in all_metrics.items()]
                + [
                    Metric("loss", loss, timestamp, step)
                    for step, loss in enumerate(summary.get("losses", ()))
                ],
                params=[
                    Param(name, str(value)[:_MAX_PARAM_LENGTH])
                    for name, value in _flatten_config(redacted_config)
                ],
                tags=[RunTag(name, value[:_MAX_TAG_LENGTH]) for name, value in tags.items()],
            )
            self.client.log_dict(info.run_id, redacted_config, "config.yaml")
            is_local = not self.is_remote and info.artifact_uri.startswith(("file:", "/"))
            if model_path and (is_local or self.settings.upload_model):
                self._upload_model(info.run_id, model_path)
        return info.run_id

    def fetch_model_file(self, reference: str, directory: Path) -> Path:
        """Download the model of `reference` to `directory`. If it was not uploaded, return its original path.

        `reference` is a run id, a `runs:/` URI or a `models:/` URI.
        """
        with self.translate_errors():
            run_id = self._resolve_run_id(reference)
            tags = self.client.get_run(run_id).data.tags
            for artifact in self.client.list_artifacts(run_id, "checkpoint"):
                if artifact.path.endswith(Path(MODEL_FILE).suffix):
                    return Path(self.client.download_artifacts(run_id, artifact.path, str(directory)))
        local_path = Path(tags.get("checkpoint.path", ""))
        if not local_path.is_file() or compute_file_sha256(local_path) != tags["checkpoint.sha256"]:
            raise InputError(
                f"The run {run_id} has no uploaded model, and its local model file is missing or changed. "
                "Set checkpoint to the model's path, or train with tracking.upload_model=true."
            )
        return local_path

    def _resolve_run_id(self, reference: str) -> str:
        if not reference.startswith("models:/"):
            return reference.removeprefix("runs:/").partition("/")[0]
        if not (parts := re.fullmatch(r"models:/([^/@]+)(?:@([^/]+)|/(\d+|latest))/?", reference)):
            raise InputError(
                f"checkpoint={reference!r} names no model version. "
                "Write models:/NAME@ALIAS, models:/NAME/VERSION or models:/NAME/latest."
            )
        name, alias, number = parts.groups()
        if number == "latest":
            versions = self.client.get_registered_model(name).latest_versions
            number = str(max((int(version.version) for version in versions), default=1))
        version = (
            self.client.get_model_version_by_alias(name, alias)
            if alias
            else self.client.get_model_version(name, number)
        )
        # A version that was created from a source URI alone has no run id, but the URI contains it.
        if not (run_id := re.search(_RUN_ID_PATTERN, version.run_id or version.source or "")):
            raise InputError(f"{reference} was not registered from a run. Register runs:/RUN_ID/checkpoint.")
        return run_id[0]

    def _upload_model(self, run_id: str, model_path: Path) -> None:
        from holo.experiments.serving import build_pyfunc_files

        self.client.log_artifact(run_id, str(model_path), "checkpoint")
        for name, text in build_pyfunc_files(model_path, run_id).items():
            self.client.log_text(run_id, text, f"checkpoint/{name}")

    @contextmanager
    def _start_run(self, name: str) -> Iterator["RunInfo"]:
        """Create a run, and mark it as finished or failed on exit, which `MlflowClient` does not do."""
        with self.translate_errors():
            client, experiment_name = self.client, self.settings.experiment
            artifact_uri = None if self.is_remote else (self.directory / ARTIFACT_DIRECTORY).as_uri()
            with self._lock_store():
                experiment_id = self._find_experiment_id() or client.create_experiment(
                    experiment_name, artifact_uri
                )
            info = client.create_run(experiment_id, self._start_time_ms, run_name=name).info
            try:
                yield info
            except BaseException:
                client.set_terminated(info.run_id, "FAILED")
                raise
            client.set_terminated(info.run_id)

    def _find_experiment_id(self) -> str | None:
        """Return the experiment's id if it exists. A deleted one keeps its name but accepts no runs."""
        experiment = self.client.get_experiment_by_name(self.settings.experiment)
        if experiment and experiment.lifecycle_stage == "deleted":
            raise InputError(
                f"The MLflow experiment {experiment.name!r} is deleted. "
                "Restore it, or set tracking.experiment."
            )
        return experiment.experiment_id if experiment else None

    def _lock_store(self) -> AbstractContextManager[Any]:
        """Serialize parallel runs, which would otherwise each create the SQLite store or the experiment."""
        return FileLock(self.directory / ".lock") if self.uri.startswith("sqlite") else nullcontext()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert MLflow and storage exceptions to an `InputError` with passwords redacted."""
        from mlflow.exceptions import MlflowException
        from sqlalchemy.exc import SQLAlchemyError

        try:
            yield
        except InputError:
            raise
        except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError, ImportError, ValueError) as error:
            uri, cause = (redact_passwords(str(detail).partition("\n")[0]) for detail in (self.uri, error))
            raise InputError(
                f"MLflow at {uri} failed: {cause}. Check tracking.uri and any checkpoint."
            ) from None


def is_mlflow_reference(text: str) -> bool:
    """Return whether `text` is a run id, a `runs:/` URI or a `models:/` URI, and not a path."""
    return bool(re.fullmatch(f"{_RUN_ID_PATTERN}|(runs|models):/.*", text)) and not Path(text).exists()


def _get_time_ms() -> int:
    return int(time.time() * 1000)


def _redact_config(config: Any) -> Any:
    if isinstance(config, dict):
        return {name: _redact_config(value) for name, value in config.items()}
    return redact_passwords(config) if isinstance(config, str) else config


def _flatten_config(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        # The keys of `types` and `align` are column names, which may be invalid as MLflow parameter names.
        if isinstance(value, dict) and name not in ("types", "align"):
            yield from _flatten_config(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
