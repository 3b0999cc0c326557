import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx2
import pandas as pd
import pytest

import holo
from holo.datasets.generators import make_orders
from holo.evaluation.cell_metrics import evaluate_cleaning_run
from holo.experiments import jobs
from holo.experiments.holdout import HoldoutSettings, HoldoutSplit
from holo.experiments.schema import TrainConfig
from holo.experiments.tracking import MlflowTracker, TrackingSettings
from holo.io.columns import ColumnOptions
from holo.io.dataframes import read_frame
from holo.io.summary import RunOutput
from holo.supervision.hyperparameters import SupervisionHyperparameters

ROOT = Path(__file__).parents[2]
ORDERS = make_orders(200, 1)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """Run two parallel trials on a fully labelled table. Return the tracker, the sweep run and the trials."""
    directory = tmp_path_factory.mktemp("search")
    ORDERS.dirty.to_csv(directory / "dirty.csv", index=False)
    ORDERS.clean.to_csv(directory / "labels.csv", index=False)
    command_line = (
        "train.py experiment=search hydra/launcher=joblib hydra.launcher.n_jobs=2 hydra.sweeper.n_trials=2 "
        f"data=example data.path={directory}/dirty.csv data.labels={directory}/labels.csv trainer=none "
        f"inference.rounds=1 decision.min_confidence=interval(0.3,0.999) tracking.folder={directory}/runs"
    )
    process = subprocess.run(
        [sys.executable, *command_line.split()], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    tracker = MlflowTracker(TrackingSettings(folder=str(directory / "runs")))
    runs = tracker.client.search_runs([tracker.client.get_experiment_by_name("search").experiment_id])
    sweep, *trials = sorted(runs, key=lambda run: run.data.tags.get("trial", ""))
    return tracker, sweep, trials


def test_trials_are_nested_under_sweep_run_with_best_trial(search):
    tracker, sweep, trials = search
    assert [run.data.tags["mlflow.parentRunId"] for run in trials] == [sweep.info.run_id] * 2
    assert len({run.data.params["decision.min_confidence"] for run in trials}) == 2
    for run in trials:
        assert f"decision.min_confidence={run.data.params['decision.min_confidence']}" in run.info.run_name
    scores = [run.data.metrics["holdout_repair_f1"] for run in trials]
    history = tracker.client.get_metric_history(sweep.info.run_id, "objective")
    assert {metric.step: metric.value for metric in history} == dict(enumerate(scores))
    best_run = tracker.client.get_run(sweep.data.tags["best.run_id"])
    assert best_run.data.metrics["holdout_repair_f1"] == max(scores) > 0.5 and sweep.info.status == "FINISHED"


def test_holdout_metrics_equal_metrics_of_unlabelled_rows(search):
    output_directory = Path(search[1].data.tags["best.out"])
    assert len(json.loads((output_directory / "summary.json").read_bytes())["labelled_rows"]) in (99, 100)
    holdout_metrics = json.loads((output_directory / "metrics.json").read_bytes())
    expected_metrics = evaluate_cleaning_run(
        output_directory, str(output_directory.parents[3] / "labels.csv")
    ).metrics
    for name in ("repair_f1", "detect_f1", "wrong_before", "right_cells_changed"):
        assert holdout_metrics[f"holdout_{name}"] == pytest.approx(expected_metrics[f"unlabelled_{name}"])


def test_holdout_rejects_labels_without_corrections():
    with pytest.raises(holo.InputError, match="correct at least one cell"):
        HoldoutSplit.from_labels(
            ORDERS.dirty[:9],
            read_frame(ORDERS.dirty).table,
            ColumnOptions.from_arguments("order_id"),
            HoldoutSettings(0.5),
            SupervisionHyperparameters(),
        )


def test_search_without_objective_raises_input_error(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "get_objective_sign", lambda: 1)
    monkeypatch.setattr(jobs, "_get_group_choices", dict)
    with pytest.raises(holo.InputError, match="A search needs the metric 'repair_f1'"):
        jobs._report_run(RunOutput(tmp_path, {"counts": {}, "notes": []}, {}), TrainConfig(), None)


def test_registered_model_is_served_on_loopback(search, monkeypatch, tmp_path):
    tracker, sweep, _ = search
    tracker.client.create_registered_model("orders")
    tracker.client.create_model_version("orders", f"runs:/{sweep.data.tags['best.run_id']}/checkpoint")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracker.uri)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        port = free_socket.getsockname()[1]
    command_line = (
        f"mlflow models serve -m models:/orders/1 --env-manager local --host 127.0.0.1 --port {port}"
    )
    rows = ORDERS.dirty.assign(order_id="00" + ORDERS.dirty["order_id"])[:60]
    expected = holo.load(Path(sweep.data.tags["best.out"], "model.holo")).inspect(rows)
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)
    with client, subprocess.Popen(command_line.split(), cwd=tmp_path, start_new_session=True) as server:
        try:
            while server.poll() is None:
                with suppress(httpx2.TransportError):
                    client.get("/ping")
                    break
                time.sleep(0.2)
            table_response = client.post(
                "/invocations", content=rows.to_csv(index=False), headers={"Content-Type": "text/csv"}
            )
            request_body = {"dataframe_records": rows.to_dict("records"), "params": {"output": "cells"}}
            cells_response = client.post("/invocations", json=request_body)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)
    assert expected.counts["corrected"] > 0
    assert pd.DataFrame(table_response.json()["predictions"]).fillna("").to_dict(
        "list"
    ) == expected.table.to_dict("list")
    assert cells_response.json()["predictions"] == expected.cells.to_dict("records")
