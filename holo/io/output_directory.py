"""Publish result files atomically, without overwriting inputs or files that the user has edited.

A run writes to a staging directory. A journal records the moves into the output directory, so that an
interrupted publication can be rolled back. A manifest records the hash of each file that holo wrote.
"""

import errno
import json
import os
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count, islice
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock, Timeout

from holo.errors import InputError
from holo.io.base import compute_file_sha256

# All relative to the output directory.
STATE_DIRECTORY = ".holo"
LOCK_PATH = ".holo/lock"
MANIFEST_PATH = ".holo/manifest.json"
WORK_DIRECTORY = ".holo/work"
STAGING_DIRECTORY = f"{WORK_DIRECTORY}/new"
BACKUP_DIRECTORY = f"{WORK_DIRECTORY}/old"
JOURNAL_PATH = f"{WORK_DIRECTORY}/journal.json"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
FileMove = tuple[str, str, str]  # source, target and SHA-256 of the file


@dataclass(frozen=True)
class StagingDirectory:
    """The directory that a run writes its results to. `staging / name` is a path in it."""

    path: Path
    renamed_paths: dict[Path, Path] = field(default_factory=dict)  # once published: default to actual path

    def __truediv__(self, name: str | Path) -> Path:
        return self.path / name

    def __fspath__(self) -> str:
        return str(self.path)


@contextmanager
def stage_outputs(
    output_directory: Path, protected_paths: Sequence[Path], upstream_paths: Sequence[Path] = ()
) -> Iterator[StagingDirectory]:
    """Yield a staging directory, and publish its files in `output_directory` unless the block raises.

    Files in `protected_paths` are never replaced. Nor are those in `upstream_paths`, or any other file of
    the earlier result that contains one of them. A result is accessible only to those who can read them all.
    """
    publisher = _OutputPublisher(output_directory, [*protected_paths, *upstream_paths], upstream_paths)
    staging = StagingDirectory(output_directory / STAGING_DIRECTORY)
    try:
        created_directories = [
            directory for directory in (output_directory / LOCK_PATH).parents if not directory.exists()
        ]
        (output_directory / LOCK_PATH).parent.mkdir(parents=True, exist_ok=True)
        with FileLock(output_directory / LOCK_PATH, timeout=0):
            publisher.roll_back()  # a run may have been killed
            try:
                staging.path.mkdir(parents=True)
                mode = _restrict_mode(staging.path, publisher.protected_paths)
                _set_mode(output_directory / STATE_DIRECTORY, mode)  # it contains the staged files
                yield staging
                for path in filter(Path.is_file, staging.path.rglob("*")):
                    _set_mode(path, path.stat().st_mode & mode)
                staging.renamed_paths.update(publisher.publish_files())
            finally:
                publisher.roll_back()
                if created_directories and not (output_directory / MANIFEST_PATH).exists():
                    with suppress(OSError):
                        (output_directory / LOCK_PATH).unlink()
                        for directory in created_directories:
                            directory.rmdir()
    except Timeout:
        raise InputError(
            f"Another run is writing to {output_directory}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        path = error.filename
        if error.errno in DISK_FULL_ERRNOS:
            remedy = "Free some disk space or choose another --out"
        elif path and (Path(path).is_relative_to(output_directory) or output_directory.is_relative_to(path)):
            remedy = "Close any of its files that are open, or choose a writable directory"
        else:
            raise
        cause = os.strerror(error.errno or errno.EIO)
        raise InputError(
            f"Cannot write to {output_directory}: {cause}. {remedy}. Earlier results are intact."
        ) from None


def resolve_output_path(output_directory: Path, name: str) -> Path:
    """Return the path that the last run gave the result `name`, which differs if that name was in use."""
    if not (output_directory / MANIFEST_PATH).exists() and (output_directory.parent / MANIFEST_PATH).exists():
        return resolve_output_path(output_directory.parent, f"{output_directory.name}/{name}")
    manifest = _read_json(output_directory / MANIFEST_PATH) or {}
    names = [
        alternative
        for alternative in islice(_iterate_alternative_names(name), len(manifest) + 100)
        if alternative in manifest
    ]
    return output_directory / max(names, key=list(manifest).index, default=name)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to a temporary file and rename it to `path`.

    It is as private as the file that it replaces, and as the results in its directory.
    """
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        temporary_path.touch()
        _set_mode(temporary_path, _restrict_mode(temporary_path, [path, path.parent / STATE_DIRECTORY]))
        temporary_path.write_bytes(content)
        _sync_file(temporary_path)
        temporary_path.replace(path)
    except OSError as error:
        remedy = "Check the directory and its free space."
        raise InputError(f"Cannot write {path}: {error.strerror}. {remedy}") from None
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@dataclass(frozen=True)
class _OutputPublisher:
    """Moves staged files into the output directory `path`. All names are relative to it."""

    path: Path
    protected_paths: Sequence[Path]
    upstream_paths: Sequence[Path]

    def publish_files(self) -> dict[Path, Path]:
        """Move the previous result out and then the new one in, so that the two never mix.

        Return the actual path, by default path, of each file whose name was in use.
        """
        previous_files = {
            name: digest for name, digest in self._read_manifest().items() if self._has_file(name, digest)
        }
        if any(self._is_any_of(name, self.upstream_paths) for name in self._read_manifest()):
            previous_files = {}  # this run depends on them, so they become the user's files
        manifest = {
            name: digest
            for name, digest in previous_files.items()
            if self._is_any_of(name, self.protected_paths)
        }
        obsolete_files = {name: digest for name, digest in previous_files.items() if name not in manifest}
        moves = [(name, f"{BACKUP_DIRECTORY}/{name}", digest) for name, digest in obsolete_files.items()]
        staged_files, renamed_paths = self._hash_staged_files(), {}
        for name, digest in staged_files.items():
            if name not in obsolete_files and self._has_file(name, digest):
                continue  # a file that must stay already has this content
            target = next(
                alternative
                for alternative in _iterate_alternative_names(name)
                if (alternative in obsolete_files or not os.path.lexists(self.path / alternative))
                and (alternative == name or alternative not in staged_files)
            )
            moves.append((f"{STAGING_DIRECTORY}/{name}", target, digest))
            manifest[target] = digest
            if target != name:
                renamed_paths[self.path / name] = self.path / target
        self._commit_moves(moves, manifest)
        for name in obsolete_files:
            with suppress(OSError):
                os.removedirs((self.path / name).parent)  # removes only empty subdirectories
        return renamed_paths

    def roll_back(self) -> None:
        """Undo the moves of an unfinished publication, and delete the work directory."""
        for source, target, digest in reversed(_read_json(self.path / JOURNAL_PATH) or []):
            was_moved = self._contains_path(source) and not os.path.lexists(self.path / source)
            if (
                was_moved
                and self._has_file(target, digest)
                and not self._is_any_of(target, self.protected_paths)
            ):
                (self.path / target).rename(self.path / source)
        (self.path / JOURNAL_PATH).unlink(missing_ok=True)
        shutil.rmtree(self.path / WORK_DIRECTORY, ignore_errors=True)

    def _commit_moves(self, moves: list[FileMove], manifest: dict[str, str]) -> None:
        """Journal and perform `moves`, with the manifest last. Deleting the journal commits them."""
        new_manifest_path = f"{WORK_DIRECTORY}/manifest.json"
        _write_json(self.path / new_manifest_path, manifest)
        if (self.path / MANIFEST_PATH).exists():
            digest = compute_file_sha256(self.path / MANIFEST_PATH)
            moves.append((MANIFEST_PATH, f"{BACKUP_DIRECTORY}/{MANIFEST_PATH}", digest))
        moves.append((new_manifest_path, MANIFEST_PATH, compute_file_sha256(self.path / new_manifest_path)))
        _write_json(self.path / JOURNAL_PATH, moves)
        for source, target, _ in moves:
            (self.path / target).parent.mkdir(parents=True, exist_ok=True)
            (self.path / source).rename(self.path / target)
        (self.path / JOURNAL_PATH).unlink()

    def _hash_staged_files(self) -> dict[str, str]:
        """Flush the staged files to disk, and return their hashes by name."""
        files = sorted(path for path in (self.path / STAGING_DIRECTORY).rglob("*") if path.is_file())
        for path in files:
            _sync_file(path)
        return {
            path.relative_to(self.path / STAGING_DIRECTORY).as_posix(): compute_file_sha256(path)
            for path in files
        }

    def _read_manifest(self) -> dict[str, str]:
        manifest = _read_json(self.path / MANIFEST_PATH)
        return manifest if isinstance(manifest, dict) else {}

    def _contains_path(self, name: str) -> bool:
        return (self.path / name).resolve().is_relative_to(self.path.resolve())

    def _has_file(self, name: str, digest: str) -> bool:
        """Return whether `name` is a regular file inside the directory with the SHA-256 `digest`."""
        path = self.path / name
        is_regular_file = self._contains_path(name) and path.is_file() and not path.is_symlink()
        return is_regular_file and compute_file_sha256(path) == digest

    def _is_any_of(self, name: str, paths: Sequence[Path]) -> bool:
        file = self.path / name
        return file.exists() and any(path.exists() and path.samefile(file) for path in paths)


def _restrict_mode(path: Path, input_paths: Sequence[Path]) -> int:
    """Return the mode of the new `path`, without the group or others if they cannot read an input."""
    status = path.stat()
    mode = stat.S_IMODE(status.st_mode)
    for input_path in filter(Path.exists, input_paths):
        is_table_directory = input_path.is_dir() and input_path.name != STATE_DIRECTORY
        members = filter(Path.is_file, input_path.rglob("*.parquet")) if is_table_directory else ()
        for input_status in map(Path.stat, [input_path, *members]):
            is_public = input_status.st_mode & stat.S_IROTH
            is_shared = input_status.st_mode & stat.S_IRGRP and input_status.st_gid == status.st_gid
            mode &= ~(0 if is_public else stat.S_IRWXO if is_shared else stat.S_IRWXO | stat.S_IRWXG)
    return mode


def _set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # another user owns it, or the file system has no modes
        path.chmod(mode)


def _iterate_alternative_names(name: str) -> Iterator[str]:
    """Yield rules.txt, rules.new.txt, rules.new2.txt and so on."""
    yield name
    path = PurePosixPath(name)
    stem, dot, extensions = path.name.partition(".")
    for number in count(1):
        yield str(path.with_name(f"{stem}.new{number if number > 1 else ''}{dot}{extensions}"))


def _read_json(path: Path) -> Any:
    """Return the JSON in `path`, or None if the file is missing or truncated."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    return None


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1))
    _sync_file(path)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())
