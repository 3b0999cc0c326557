import errno
import json
import os
import shutil
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from holo.errors import InputError
from holo.io.output_directory import stage_outputs, write_atomically
from holo.io.sources import TableLocation

FIRST_RESULT = {"cleaned.csv": "1", "rules.txt": "1", "part/cells.csv": "1"}
SECOND_RESULT = {"cleaned.csv": "2", "rules.txt": "2"}


def publish_files(output_directory, files, protected_paths=(), error=None):
    with stage_outputs(output_directory, protected_paths) as staging:
        for name, text in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)
        if error:
            raise error
    return {
        default_path.name: actual_path.name for default_path, actual_path in staging.renamed_paths.items()
    }


def read_published_files(output_directory):
    paths = (path for path in output_directory.rglob("*") if path.is_file() and ".holo" not in path.parts)
    return {path.relative_to(output_directory).as_posix(): path.read_text() for path in paths}


@pytest.fixture
def output_directory(tmp_path):
    publish_files(tmp_path / "out", FIRST_RESULT)
    return tmp_path / "out"


def test_rerun_replaces_only_files_in_manifest(output_directory):
    (output_directory / "notes.txt").write_text("mine")
    assert publish_files(output_directory, SECOND_RESULT) == {}
    assert read_published_files(output_directory) == SECOND_RESULT | {"notes.txt": "mine"}
    assert not (output_directory / "part").exists()


def test_edited_files_are_not_overwritten(output_directory):
    (output_directory / "rules.txt").write_text("edited")
    for _ in range(2):
        assert publish_files(output_directory, SECOND_RESULT) == {"rules.txt": "rules.new.txt"}
        assert read_published_files(output_directory) == SECOND_RESULT | {
            "rules.txt": "edited",
            "rules.new.txt": "2",
        }
    (output_directory / "rules.new.txt").write_text("edited too")
    assert publish_files(output_directory, SECOND_RESULT) == {"rules.txt": "rules.new2.txt"}


def test_protected_paths_are_kept_even_through_symlink(output_directory, tmp_path):
    (tmp_path / "link.csv").symlink_to(output_directory / "cleaned.csv")
    assert publish_files(
        output_directory, SECOND_RESULT, [tmp_path / "link.csv", output_directory / "part/cells.csv"]
    ) == {"cleaned.csv": "cleaned.new.csv"}
    assert read_published_files(output_directory) == FIRST_RESULT | {"rules.txt": "2", "cleaned.new.csv": "2"}
    publish_files(output_directory, SECOND_RESULT)
    assert read_published_files(output_directory) == SECOND_RESULT


@pytest.mark.parametrize(
    ("error", "expected_error"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "full"), InputError),
        (KeyError(), KeyError),
    ],
)
def test_failure_keeps_previous_result(output_directory, error, expected_error):
    with pytest.raises(expected_error):
        publish_files(output_directory, SECOND_RESULT, error=error)
    assert read_published_files(output_directory) == FIRST_RESULT
    assert not (output_directory / ".holo/work").exists()


def test_interruption_at_any_move_is_rolled_back(output_directory, tmp_path, monkeypatch):
    rename = Path.rename
    for step in count():
        crash_directory, calls = tmp_path / f"killed{step}", count()

        def rename_and_interrupt(source, target, step=step, crash_directory=crash_directory, calls=calls):
            rename(source, target)
            if next(calls) == step:
                shutil.copytree(output_directory, crash_directory)  # the state after a SIGKILL
                raise KeyboardInterrupt

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "rename", rename_and_interrupt)
                publish_files(output_directory, SECOND_RESULT)
            break
        except KeyboardInterrupt:
            assert read_published_files(output_directory) == FIRST_RESULT
        assert len(set(read_published_files(crash_directory).values())) <= 1
        with stage_outputs(crash_directory, []):
            assert read_published_files(crash_directory) == FIRST_RESULT
        assert read_published_files(crash_directory) == {}
    assert step > len(FIRST_RESULT)


def test_manifest_entry_outside_directory_is_ignored(output_directory, tmp_path):
    digest = json.loads((output_directory / ".holo/manifest.json").read_text())["rules.txt"]
    (tmp_path / "other.txt").write_text("1")
    (output_directory / ".holo/manifest.json").write_text(json.dumps({"../other.txt": digest}))
    publish_files(output_directory, SECOND_RESULT)
    assert (tmp_path / "other.txt").exists()


def test_unwritable_or_locked_directory_raises(output_directory):
    with pytest.raises(InputError, match="Cannot write"):
        publish_files(output_directory / "rules.txt", SECOND_RESULT)
    with stage_outputs(output_directory, []), pytest.raises(InputError, match="Another run"):
        publish_files(output_directory, SECOND_RESULT)


@pytest.mark.parametrize(("input_mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o444, 0o644)])
def test_results_are_as_private_as_the_input(tmp_path, request, input_mode, expected):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    table_path, output_directory = tmp_path / "in.db", tmp_path / "out"
    table_path.touch(0o600)
    for mode in (0o600, input_mode):  # an earlier private run has no effect
        table_path.chmod(mode)
        with stage_outputs(output_directory, [], TableLocation(f"sqlite:///{table_path}").files) as staging:
            (staging / "part").mkdir()
            (staging / "part/cleaned.csv").write_text(str(mode))
    write_atomically(output_directory / "labels.csv", b"")
    for name in ("part/cleaned.csv", "labels.csv"):
        assert (output_directory / name).stat().st_mode & 0o777 == expected
