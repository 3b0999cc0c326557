import json
import os
import subprocess
import sys
from pathlib import Path
from shutil import copy, copytree

import pandas as pd
import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from holo.cleaning.options import CleaningSettings
from holo.datasets.generators import make_orders, make_people
from holo.experiments import schema
from holo.experiments.tracking import MlflowTracker, TrackingSettings
from holo.io.base import compute_file_sha256
from holo.matching.settings import MatchSettings
from holo.settings import flatten_settings

ROOT = Path(__file__).parents[2]
GROUP_OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in ROOT.glob("configs/*/*.yaml"))
FAST_OVERRIDES = "trainer.steps=5 inference.rounds=2"
SPECIAL_NAMES = {"order_id": "N° (order), id", "zip": "zip='code' #1", "note": "${note}"}
DATA_CONFIG = r"""
path: my orders (1).csv
truth: truth.csv
key: N° (order), id
ignore: ['\${note}']
types: {"zip='code' #1": text}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy of the scripts and configs, with a data config for a custom table."""
    directory, orders = tmp_path_factory.mktemp("project"), make_orders(200, 1)
    copytree(ROOT / "configs", directory / "configs")
    for script in ("train.py", "evaluate.py"):
        copy(ROOT / script, directory)
    (directory / "configs/data/mine.yaml").write_text(DATA_CONFIG, encoding="utf-8")
    orders.dirty.rename(columns=SPECIAL_NAMES).to_csv(directory / "my orders (1).csv", index=False)
    orders.clean.rename(columns=SPECIAL_NAMES).to_csv(directory / "truth.csv", index=False)
    return directory


def parse_output(output):
    return dict(line.split(maxsplit=1) for line in output.splitlines())


@pytest.fixture(scope="module")
def training_record(project):
    command = [sys.executable, "train.py", "data=mine", *FAST_OVERRIDES.split()]
    return parse_output(
        subprocess.run(command, cwd=project, check=True, capture_output=True, text=True).stdout
    )


def create_client(project):
    return MlflowTracker(TrackingSettings(folder=str(project / "runs"))).client


@pytest.mark.parametrize("option", [option for option in GROUP_OPTIONS if not option.startswith("hydra=")])
def test_group_option_composes_into_valid_settings(option):
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        config = OmegaConf.to_object(compose("train", [option]))
    assert isinstance(config, schema.TrainConfig) and config.data.path
    settings = {name: config.to_flat_dict()[name] for name in CleaningSettings().to_flat_dict()}
    assert CleaningSettings().with_overrides(settings).to_flat_dict() == settings
    match_settings = dict(flatten_settings(config.matching, ""))
    assert match_settings.items() <= MatchSettings().with_overrides(match_settings).to_flat_dict().items()


def test_evaluate_config_composes():
    with initialize_config_dir(str(ROOT / "configs"), version_base="1.3"):
        config = OmegaConf.to_object(compose("evaluate", ["checkpoint=model.holo"]))
    assert isinstance(config, schema.EvaluateConfig) and config.data.path


def test_training_run_is_logged_to_mlflow(project, training_record, tmp_path):
    mlflow, run_id, output_directory = (
        create_client(project),
        training_record["run_id"],
        Path(training_record["out"]),
    )
    run = mlflow.get_run(run_id)
    assert run.info.status == "FINISHED"
    assert run.data.tags["data.sha256"] == compute_file_sha256(project / "my orders (1).csv")
    assert (run.data.params["trainer.steps"], run.data.params["choices.data"]) == ("5", "mine")
    assert run.data.metrics["repair_f1"] > 0.6 and run.data.metrics["seconds.train"] > 0
    assert [loss.step for loss in mlflow.get_metric_history(run_id, "loss")] == [0, 1]
    artifacts = Path(mlflow.download_artifacts(run_id, "", str(tmp_path)))
    assert (artifacts / "checkpoint/model.holo").read_bytes() == (
        output_directory / "model.holo"
    ).read_bytes()
    assert "N°" in (artifacts / "config.yaml").read_text().replace(r"\xB0", "°")
    columns = json.loads((output_directory / "summary.json").read_text())["columns"]
    assert set(SPECIAL_NAMES.values()) & set(columns) == {SPECIAL_NAMES["zip"]}
    assert not (project / "mlruns").exists()


def test_evaluate_accepts_path_or_run_id(run_script, training_record):
    for checkpoint in (f"{training_record['out']}/model.holo", training_record["run_id"]):
        scored = parse_output(run_script(f"evaluate.py data=mine checkpoint={checkpoint}"))
        assert (scored["corrected"], scored["repair_f1"]) == (
            training_record["corrected"],
            training_record["repair_f1"],
        )


def test_evaluate_does_not_apply_truth_or_default_config_to_another_table(run_script, training_record):
    pd.read_csv("truth.csv", dtype=str)[:30].to_csv("new.csv", index=False)
    model_path = f"{training_record['out']}/model.holo"
    command_line = f"evaluate.py data.path=new.csv checkpoint={model_path} tracking.enabled=false"
    assert "data.truth, data.key, data.rules." in run_script(command_line)
    output = run_script(f"{command_line} data=mine")
    assert "another table: data.truth." in output and "repair_f1" not in output
    assert "repair_f1" in run_script(f"{command_line} data=mine data.truth=new.csv")


def test_moved_store_loads_registered_model_and_logs_runs(run_script, project, training_record, tmp_path):
    client, run_id = create_client(project), training_record["run_id"]
    client.create_registered_model("moved")
    client.create_model_version("moved", f"{client.get_run(run_id).info.artifact_uri}/checkpoint")
    client.set_registered_model_alias("moved", "production", "1")
    moved = copytree(project / "runs", tmp_path / "runs")
    original = (project / "runs").rename(project / "renamed")
    try:
        command_line = f"evaluate.py data=mine tracking.folder={moved} checkpoint="
        record = parse_output(run_script(f"{command_line}models:/moved@production"))
        assert not (project / "runs").exists()
    finally:
        original.rename(project / "runs")
    assert record["repair_f1"] == training_record["repair_f1"]
    assert (moved / "artifacts" / record["run_id"] / "artifacts/config.yaml").exists()
    tracker = MlflowTracker(TrackingSettings(folder=str(moved)))
    assert str(moved) in tracker.client.get_model_version_download_uri("moved", "1")
    for reference in ("models:/moved/1", "models:/moved/latest", f"runs:/{run_id}/checkpoint"):
        assert tracker.fetch_model_file(reference, tmp_path).is_file()
    assert "names no model version" in run_script(f"{command_line}models:/moved", exit_code=2)


@pytest.mark.parametrize(("mode", "exit_code"), [("", 2), ("-m", 0)])
def test_tracker_error_keeps_results(run_script, training_record, monkeypatch, mode, exit_code):
    def fail_to_log(*arguments, **options):
        raise OSError("the store is read-only")

    monkeypatch.setattr("mlflow.MlflowClient.create_run", fail_to_log)
    output = run_script(f"evaluate.py {mode} data=mine checkpoint={training_record['run_id']}", exit_code)
    assert "repair_f1" in output and "were not tracked" in output and "read-only" in output
    output_directory = Path(parse_output(output)["out"])
    assert json.loads((output_directory / "metrics.json").read_text())["repair_f1"] > 0.6


def test_pyfunc_model_accepts_numeric_dtypes(project, training_record):
    from mlflow.pyfunc import load_model

    artifact_uri = create_client(project).get_run(training_record["run_id"]).info.artifact_uri
    model = load_model(f"{artifact_uri}/checkpoint", suppress_warnings=True)
    numeric_names = ["unit_price", SPECIAL_NAMES["zip"]]
    texts = pd.read_csv(project / "truth.csv", dtype=str)[:60]
    texts.loc[0, "unit_price"] = "6430.00"
    rows = texts.astype(dict(zip(numeric_names, (float, int), strict=True)))
    expected_cells = model.predict(texts, {"output": "cells"})
    assert len(expected_cells) and model.predict(rows.assign(extra=1), {"output": "cells"}).equals(
        expected_cells
    )
    assert (
        model.predict(rows)[numeric_names]
        .astype(float)
        .equals(model.predict(texts)[numeric_names].astype(float))
    )
    with pytest.raises(Exception, match="missing inputs"):
        model.predict(rows.drop(columns="city"))


def test_matching_tasks_are_trained_tracked_and_evaluated(run_script, project):
    people, person_ids = make_people(300)
    people.to_csv("people.csv", index=False)
    pd.DataFrame({"cluster": person_ids}).to_csv("persons.csv", index=False)
    Path("configs/data/people.yaml").write_text("task: dedupe\npath: people.csv\ntruth: persons.csv\n")
    fitted = parse_output(run_script("train.py data=people matching=wide matching.asking.questions=7"))
    run = create_client(project).get_run(fitted["run_id"]).data
    assert run.metrics["pair_f1"] > 0.95 and run.metrics["seconds.block"] > 0
    assert run.params["matching.blocking.neighbours"] == "25"
    assert len(json.loads(Path(fitted["out"], "summary.json").read_text())["questions"]) == 7
    assigned = parse_output(run_script(f"evaluate.py data=people checkpoint={fitted['run_id']}"))
    assert (assigned["new"], assigned["pair_f1"]) == ("0", fitted["pair_f1"])

    link_command = "train.py data=people data.task=link data.truth=null"
    assert "require each other" in run_script(link_command, exit_code=2)
    assert int(parse_output(run_script(f"{link_command} data.right=people.csv"))["left_matched"]) == 300


@pytest.mark.parametrize(
    ("overrides", "metric"),
    [
        ("data=example_join multijoin=tolerant", "result_f1"),
        ("data=example_labels consensus=classes", "accuracy"),
        ("data=example_claims verify.folds=3", "refute_precision"),
    ],
)
def test_graph_tasks_are_run_tracked_and_evaluated(run_script, project, overrides, metric):
    copytree(ROOT / "data/example", project / "data/example", dirs_exist_ok=True)
    record = parse_output(run_script(f"train.py {overrides}"))
    assert create_client(project).get_run(record["run_id"]).data.metrics[metric] > 0.9
    assert Path(record["out"], "report.html").exists()


def test_evaluate_exits_1_on_drift(run_script, training_record):
    pd.read_csv("truth.csv", dtype=str).assign(city="").to_csv("blank.csv", index=False)
    run_id = training_record["run_id"]
    command_line = f"evaluate.py data=mine data.path=blank.csv checkpoint={run_id} tracking.enabled=false"
    assert "Nothing was repaired in 'city'" in run_script(command_line, exit_code=1)


def test_evaluate_keeps_saved_hyperparameters_unless_overridden(run_script):
    name = "drift.hyperparameters.min_drifted_cells"
    record = parse_output(
        run_script(f"train.py data=mine {FAST_OVERRIDES} tracking.enabled=false {name}=500")
    )
    pd.read_csv("truth.csv", dtype=str).assign(city="").to_csv("blank.csv", index=False)
    command_line = f"evaluate.py data=mine data.path=blank.csv checkpoint={record['out']}/model.holo"
    assert "Nothing was repaired" not in run_script(f"{command_line} tracking.enabled=false")
    assert "Nothing was repaired" in run_script(
        f"{command_line} tracking.enabled=false {name}=8", exit_code=1
    )


def test_ablation_sweeps_benchmark_directory(run_script, project, monkeypatch):
    directory, orders = project / "public/cleaning/hospital", make_orders(200, 1)
    directory.mkdir(parents=True)
    for name in ("dirty", "clean"):
        getattr(orders, name)[["zip", "city", "state"]].to_csv(directory / f"{name}.csv", index=False)
    (directory / "constraints.txt").write_text("zip -> city\n")
    monkeypatch.setenv("HOLO_BENCHMARKS", "public")
    run_script(f"train.py experiment=ablation data=hospital {FAST_OVERRIDES}")
    mlflow = create_client(project)
    experiment = mlflow.get_experiment_by_name("ablation").experiment_id
    runs = mlflow.search_runs([experiment], "attributes.run_name LIKE '%realizer=%'")
    stages = {
        tuple(run.data.params[f"{stage}.enabled"] for stage in ("realizer", "discovery", "rules"))
        for run in runs
    }
    assert len(stages) == len(runs) == 8
    assert len({run.data.metrics["repair_f1"] for run in runs}) > 1
    monkeypatch.delenv("HOLO_BENCHMARKS")
    output = run_script(
        f"train.py -m data=hospital benchmarks=public seed=0,1 tracking.enabled=false {FAST_OVERRIDES}"
    )
    assert output.count("repair_f1") == 2


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train.py data=hospital", "benchmarks=DIR or HOLO_BENCHMARKS"),
        ("train.py data=hospital benchmarks=absent", "does not exist"),
        ("train.py data=mine data.truth=absent.csv", "does not exist"),
        ("train.py data=mine data.path=${oc.env:HOLO_ABSENT}", "Cannot resolve data.path"),
        ("train.py data=mine inference.rounds=0", "must be above 0"),
        ("train.py -m data=mine data.path=postgresql://me:hunter2@127.0.0.1/shop seed=0,1", "oc.env"),
        ("evaluate.py data=mine", "Add checkpoint="),
        ("evaluate.py data=mine checkpoint=absent.holo", "does not exist"),
    ],
)
def test_invalid_input_prints_one_error_and_writes_nothing(run_script, tmp_path, command_line, message):
    output = run_script(f"{command_line} tracking.folder={tmp_path}/runs", exit_code=2)
    assert output.startswith("Error: ") and output.count("\n") == 1
    assert message in output and "hunter2" not in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("override", ["trainer.step=3", "data=absent", "seed=many", "seed=("])
def test_invalid_hydra_config_exits_2(run_script, override):
    assert "Traceback" not in run_script(f"train.py {override}", exit_code=2)


def test_internal_error_exits_3_and_redacts_password(run_script, monkeypatch):
    monkeypatch.setattr("holo.experiments.jobs.run_clean", lambda *arguments: 1 / 0)
    output = run_script("train.py data=mine data.path=postgresql://me:hunter2@127.0.0.1/shop", exit_code=3)
    assert "ZeroDivisionError" in output and "hunter2" not in output


def test_unknown_run_id_exits_2(run_script, training_record):
    assert "not found" in run_script(f"evaluate.py data=mine checkpoint={'a' * 32}", exit_code=2)


@pytest.mark.filterwarnings("ignore:Query string argument")
@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_password_is_never_printed_or_stored(run_script, project, backend):
    url, secret = "sqlite:///shop.db?password=hunter2", "hunter2"
    if backend == "postgres":
        url = os.environ.get("HOLO_TEST_POSTGRES") or pytest.skip("run under .ci/with-postgres")
        secret = url.partition("@")[0].rpartition(":")[2]
    orders = make_orders(200, 1).dirty[["order_id", "zip", "city"]]
    orders.to_sql("hydra_orders", url.partition("?")[0], index=False, if_exists="replace")
    source = f"data.path='{url}' data.table=hydra_orders data.rules=null data.truth=null"
    assert secret not in run_script(f"train.py {source} {FAST_OVERRIDES}")
    artifacts = [path.read_bytes() for path in (project / "runs").rglob("*") if path.is_file()]
    assert any(b"***" in content for content in artifacts)
    assert not any(secret.encode() in content for content in artifacts)
