"""Nest the trials of a Hydra sweep under one parent MLflow run.

Each trial updates the parent run, so it is correct with any launcher and after an interrupted sweep.
"""

from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from holo.experiments.tracking import MlflowTracker
from holo.io.redaction import redact_passwords

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_SIGN_BY_DIRECTION = {"maximize": 1, "minimize": -1}
_MAX_RUN_NAME_LENGTH = 250  # the width of the column in MLflow's SQL stores


def get_objective_sign() -> int | None:
    """Return 1 if the sweeper maximizes the objective, -1 if it minimizes it, and None outside a search."""
    hydra = HydraConfig.get()
    direction = hydra.sweeper.get("direction") if hydra.mode == RunMode.MULTIRUN else None
    return _SIGN_BY_DIRECTION.get(str(getattr(direction, "name", direction)))


def attach_trial_to_sweep(tracker: MlflowTracker, run_id: str, objective: float | None) -> str | None:
    """Nest the run `run_id` under the sweep's run, and return that run's id, or None outside a sweep."""
    hydra, client = HydraConfig.get(), tracker.client
    if hydra.mode != RunMode.MULTIRUN:
        return None
    sweep_directory = Path(hydra.runtime.cwd, hydra.sweep.dir).resolve()
    sign = get_objective_sign()
    with tracker.translate_errors(), FileLock(sweep_directory / ".lock"):
        trial = client.get_run(run_id)
        sweep = _get_or_create_sweep_run(client, trial.info.experiment_id, sweep_directory)
        sweep_id, best_objective = sweep.info.run_id, sweep.data.tags.get("best.objective")
        client.set_tag(run_id, "mlflow.parentRunId", sweep_id)
        client.set_tag(run_id, "trial", hydra.job.num)
        client.update_run(run_id, name=build_trial_name(hydra.overrides.task) or f"trial {hydra.job.num}")
        if objective is not None:
            client.log_metric(sweep_id, "objective", objective, step=hydra.job.num)
        if (
            objective is not None
            and sign
            and (best_objective is None or sign * objective > sign * float(best_objective))
        ):
            best_tags = {"objective": objective, "run_id": run_id, "out": hydra.runtime.output_dir}
            for name, value in best_tags.items():
                client.set_tag(sweep_id, f"best.{name}", value)
        client.set_terminated(sweep_id)
    return sweep_id


def build_trial_name(overrides: Sequence[str]) -> str:
    """Join the `overrides` that can affect the result. If they are too long, the shortest come first."""
    parts = [redact_passwords(override) for override in overrides if not override.startswith("tracking.")]
    if len(" ".join(parts)) > _MAX_RUN_NAME_LENGTH:
        parts.sort(key=len)
    return " ".join(parts)[:_MAX_RUN_NAME_LENGTH]


def _get_or_create_sweep_run(client: "MlflowClient", experiment_id: str, sweep_directory: Path) -> "Run":
    digest = sha256(bytes(sweep_directory)).hexdigest()  # a filter cannot contain a path's quotes
    if runs := client.search_runs([experiment_id], f"tags.sweep = '{digest}'"):
        return runs[0]
    tags = {"sweep": digest, "sweep.folder": str(sweep_directory)}
    return client.create_run(experiment_id, tags=tags, run_name=f"sweep {sweep_directory.name}")
