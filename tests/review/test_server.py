import shutil
import socket
import time
from pathlib import Path

import pytest

from holo.errors import InputError
from holo.review.server import open_session
from holo.review.training import TrainingProcess


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/api/correct_row", {}),
        ("/tokem/api/correct_row", {}),
        ("/token/api/correct_row", {"Host": "elsewhere.example"}),
        ("/token/api/correct_row", {"Host": "127.0.0.1.elsewhere.example:8000"}),
        ("/token/api/correct_row", {"Origin": "https://elsewhere.example"}),
        ("/token/api/correct_row", {"Origin": "http://127.0.0.1:9000"}),
        ("/token/api/correct_row", {"Origin": "null"}),
        ("/token/api/correct_row", {"Sec-Fetch-Site": "cross-site"}),
    ],
)
def test_invalid_host_origin_or_token_is_rejected(page, path, headers):
    response = page.client.post(path, json={"row": 0, "values": {"city": "x"}}, headers=headers)
    assert response.status_code == 403
    assert not Path("out/labels.csv").exists()


def test_only_assets_and_listed_downloads_are_served(page):
    statuses = {
        "/": 403,
        "/main.js": 403,
        "/token/": 200,
        "/token/files/report.html": 200,
        "/token/files/model.holo": 404,
        "/token/docs": 404,
    }
    assert {path: page.client.get(path).status_code for path in statuses} == statuses
    assert "default-src 'none'" in page.client.get("/token/").headers["Content-Security-Policy"]


def test_invalid_requests_leave_state_unchanged(page):
    page("load", 404)
    page("correct_row", 422, row=-1, values={"city": "x"})
    page("set_threshold", 422, threshold=2)
    assert "no row 400" in page("correct_row", 409, row=400, values={"city": "x"})["error"]
    assert "Did you mean" in page("correct_row", 409, row=0, values={"citty": "x"})["error"]
    assert page("get_state")["decided"] == 0


def test_user_files_are_never_overwritten(cleaned_directory, enter_copy, start_review):
    enter_copy(cleaned_directory)
    user_files = {
        Path("out/labels.csv"): "_row,city\n0,Mine\n",
        Path("out/review_rules.txt"): "required zip\n",
    }
    for path, text in user_files.items():
        path.write_text(text)
    page = start_review()
    page("correct_row", row=0, values={"city": "x"})
    page("add_rule", text="required city")
    assert {"out/labels.2.csv", "out/review_rules.2.txt"} <= set(page("get_state")["replay"].split())
    assert page("export_table")["name"] == page("export_table")["name"] == "reviewed.csv"
    Path("out/reviewed.csv").write_text(user_files.setdefault(Path("out/reviewed.csv"), "edited by hand"))
    assert page("export_table")["name"] == "reviewed.2.csv"
    assert {path: path.read_text() for path in user_files} == user_files


def test_labels_and_rules_of_different_table_are_ignored(page, start_review, run_holo):
    page("correct_row", row=0, values={"city": "x"})
    page("add_rule", text="required city")
    Path("other.csv").write_text("a,b\n1,2\n3,4\n")
    run_holo("clean other.csv --set trainer.steps=0")
    page = start_review()
    page("correct_row", row=0, values={"a": "5"})
    assert page("get_state")["replay"].endswith("steps=0 --labels out/labels.2.csv --out out")
    assert page("list_rules")["rules"] == []


def test_externally_edited_label_file_is_reloaded(page):
    page("correct_row", row=0, values={"city": "first"})
    path = Path("out/labels.csv")
    path.write_text(path.read_text().replace("first", "by hand") + "7,city,gone,is,r0123456789abcdef\n")
    page("correct_row", row=1, values={"city": "second"})
    assert page.export_frame()["city"][:2].tolist() == ["by hand", "second"]
    assert "gone" in path.read_text()


def test_failed_write_discards_label(page, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched:
        patched.setattr(Path, "write_bytes", raise_disk_full)
        assert "No space" in page("correct_row", 409, row=0, values={"city": "x"})["error"]
    assert page("get_state")["decided"] == 0


def test_review_respects_external_labels_read_only_columns_and_encoding(
    cleaned_directory, enter_copy, start_review, run_holo
):
    enter_copy(cleaned_directory)
    Path("latin.csv").write_bytes(Path("dirty.csv").read_text().replace("Dental", "Dentál").encode("cp1252"))
    Path("external.csv").write_text("row,column,value\n0,city,External\n")
    run_holo(
        "clean latin.csv --key order_id --labels external.csv --read-only zip --ignore note "
        "--set trainer.steps=0"
    )
    page = start_review()
    assert "external.csv says otherwise" in page("correct_row", 409, row=0, values={"city": "Mine"})["error"]
    assert "cannot hold" in page("correct_row", 409, row=1, values={"city": "東京"})["error"]
    assert "note" not in page("list_rows")["names"]
    flagged = page("list_patterns", selection={"column": "zip"})
    page.decide_cells("accept", flagged["cells"], column="zip")
    assert Path(page("export_table")["path"]).read_bytes() == Path("out/cleaned.csv").read_bytes()
    assert "--ignore note --read-only zip" in page("get_state")["replay"]
    assert "--labels external.csv --labels out/labels.csv" in page("get_state")["replay"]


def test_moved_or_modified_input_table_is_reported(cleaned_directory, enter_copy, start_review, run_holo):
    enter_copy(cleaned_directory)
    shutil.move("dirty.csv", "moved.csv")
    assert "--input" in run_holo("review out", 2).output
    assert "has changed" in run_holo("review out --input clean.csv", 2).output
    assert "holds no result" in run_holo("review .", 2).output
    assert start_review("out", ["moved.csv"])("get_state")["replay"].startswith("holo clean moved.csv ")


def test_concurrent_review_and_occupied_port_are_rejected(cleaned_directory, enter_copy, run_holo):
    enter_copy(cleaned_directory)
    with open_session(Path("out")), pytest.raises(InputError, match="Another holo review"):
        open_session(Path("out")).__enter__()
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        assert "is taken" in run_holo(f"review out --port {occupied_socket.getsockname()[1]}", 2).output


def test_stop_training_preserves_previous_result(page):
    before = page("get_state")["result"]
    page("start_training")
    assert page("get_state")["training"]["status"] == "running"
    for _ in range(2):  # as from two tabs
        page("stop_training")
    assert (page("get_state")["training"]["status"], page("get_state")["result"]) == ("stopped", before)


def test_failed_training_reports_error_message(tmp_path):
    training = TrainingProcess(["clean", str(tmp_path / "absent.csv")])
    while training.is_running:
        time.sleep(0.05)
    assert training.get_status()["error"].endswith("absent.csv does not exist. Check the path.")
