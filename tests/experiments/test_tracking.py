import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from uuid import uuid4

import pytest
from sqlalchemy import make_url

from holo.errors import InputError
from holo.experiments.tracking import MlflowTracker, TrackingSettings
from holo.io.summary import RunOutput

SUMMARY = {
    "command": "clean",
    "input": {"path": "orders.csv", "sha256": "0"},
    **{name: {} for name in ("settings", "counts", "seconds", "versions")},
    **{name: [] for name in ("drift", "losses")},
}


class FakeMlflow(BaseHTTPRequestHandler):
    """Record request bodies, and respond to every request with one experiment and one run."""

    def handle_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received += body
        if self.path.endswith("log-batch"):
            self.server.tags = json.loads(body).get("tags") or self.server.tags
        info = {"run_id": self.server.run_id, "experiment_id": "1", "artifact_uri": self.server.artifacts}
        run = {"info": info, "data": {"tags": self.server.tags}}
        self.send_response(200)
        self.end_headers()
        experiment = {"experiment_id": "1", "name": "holo", "lifecycle_stage": self.server.stage}
        self.wfile.write(json.dumps({"experiment": experiment, "run": run}).encode())

    do_GET = do_POST = do_PUT = handle_request

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "model.holo").write_bytes(b"private values")
    with HTTPServer(("127.0.0.1", 0), FakeMlflow) as server:
        server.received, server.tags, server.run_id = b"", [], uuid4().hex
        server.stage = "active"
        server.uri = f"http://me:hunter2@127.0.0.1:{server.server_port}"
        server.artifacts = f"http://127.0.0.1:{server.server_port}/api/2.0/mlflow-artifacts/artifacts/1"
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("upload_model", [False, True])
def test_remote_tracker_receives_model_only_with_upload_model(
    server, tmp_path, capsys, monkeypatch, upload_model
):
    monkeypatch.setattr(
        "holo.experiments.serving._read_input_columns", lambda model: {"private column": True}
    )
    tracker = MlflowTracker(TrackingSettings(uri=server.uri, upload_model=upload_model))
    assert (
        tracker.log_run(RunOutput(tmp_path, SUMMARY, {}), {"tracking": {"uri": server.uri}}) == server.run_id
    )
    assert (b"private values" in server.received) == (b"private column" in server.received) == upload_model
    assert b"hunter2" not in server.received
    assert capsys.readouterr() == ("", "")


def test_local_model_is_fetched_only_while_unchanged(server, tmp_path):
    server.artifacts = str(tmp_path / "shared")
    tracker = MlflowTracker(TrackingSettings(uri=server.uri))
    tracker.log_run(RunOutput(tmp_path, SUMMARY, {}))
    assert tracker.fetch_model_file(server.run_id, tmp_path / "fetched") == tmp_path / "model.holo"
    (tmp_path / "model.holo").write_bytes(b"another")
    with pytest.raises(InputError, match="upload_model"):
        tracker.fetch_model_file(server.run_id, tmp_path / "fetched")


def test_invalid_experiment_is_rejected_before_run(server):
    server.stage = "deleted"
    with pytest.raises(InputError, match=r"^The MLflow experiment 'holo' is deleted"):
        MlflowTracker(TrackingSettings(uri=server.uri))
    with pytest.raises(InputError, match="1 to 256 characters"):
        MlflowTracker(TrackingSettings(uri=server.uri, experiment=""))


def test_logging_failure_marks_run_as_failed(server, tmp_path):
    tracker = MlflowTracker(TrackingSettings(uri=server.uri, upload_model=True))
    with pytest.raises(InputError, match="not a valid holo model"):
        tracker.log_run(RunOutput(tmp_path, SUMMARY, {}))
    assert b"FAILED" in server.received and b"FINISHED" not in server.received


def test_local_store_supports_special_characters_in_directory(tmp_path):
    tracker = MlflowTracker(TrackingSettings(folder=str(tmp_path / "why? 100%25")))
    assert make_url(tracker.uri).database == str(tmp_path.resolve() / "why? 100%25" / "mlflow.db")
