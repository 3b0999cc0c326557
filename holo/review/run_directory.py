"""The output directory of a run, and access to the run's input tables."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from hashlib import sha256
from itertools import chain, count
from pathlib import Path
from typing import Any, Self

import pandas as pd

from holo.errors import InputError
from holo.io.base import TableSource, compute_file_sha256
from holo.io.output_directory import MANIFEST_PATH, resolve_output_path, write_atomically
from holo.io.replay import ReplayCommand
from holo.io.results import ResultDirectory
from holo.io.summary import SUMMARY_FILE

_REVIEWABLE_COMMANDS = ("clean", "score", "dedupe", "link")
_STATE_PATH = ".holo/review.json"


@dataclass(frozen=True)
class RunDirectory:
    """A snapshot of the metadata of a clean, score, dedupe or link result."""

    path: Path
    summary: dict[str, Any]
    replay: ReplayCommand
    summary_digest: str  # SHA-256 of summary.json; identifies the result
    manifest_signature: tuple[int, ...] | None  # of the manifest when the result was loaded

    @classmethod
    def from_path(cls, path: Path, input_locations: Sequence[str] = ()) -> Self:
        """Load the result in `path`. `input_locations` override the recorded input table locations."""
        signature = get_file_signature(path / MANIFEST_PATH)
        try:
            content = resolve_output_path(path, SUMMARY_FILE).read_bytes()
            summary = json.loads(content)
            is_reviewable = summary["command"] in _REVIEWABLE_COMMANDS
        except (OSError, ValueError, LookupError, TypeError):
            is_reviewable = False
        ResultDirectory(path).check_command(is_reviewable, "clean, score, dedupe or link")
        if summary["command"] == "score" and summary.get("task") == "matching":
            raise InputError(
                f"{path} holds cluster assignments, whose known rows are not in a table. "
                "To review them, run holo dedupe or holo link on the old and the new rows."
            )
        if "replay" not in summary:
            raise InputError(
                f"The result in {path} is from an earlier holo or from Spark. "
                f"Run holo {summary['command']} again, without Spark."
            )
        replay = ReplayCommand.from_summary(summary, path)
        if input_locations and len(input_locations) != len(replay.tables):
            expected_usage = "twice: left, then right" if len(replay.tables) > 1 else "once"
            raise InputError(f"For a result of holo {replay.command}, give --input {expected_usage}.")
        replay = replace(replay, tables=list(input_locations) or replay.tables)
        return cls(path, summary, replay, sha256(content).hexdigest(), signature)

    @property
    def is_stale(self) -> bool:
        """Whether a newer result exists. A run publishes its manifest last, so that result is complete."""
        return get_file_signature(self.path / MANIFEST_PATH) not in (self.manifest_signature, None)

    @property
    def input_digests(self) -> list[str]:
        """The SHA-256 digest of each input table."""
        return [self.summary[name]["sha256"] for name in ("input", "right_input") if name in self.summary]

    @property
    def read_only_columns(self) -> list[str]:
        return self.replay.options.get("--read-only", [])

    def read_parquet(self, name: str) -> pd.DataFrame:
        return ResultDirectory(self.path).read_parquet(name)

    def get_file_path(self, name: str) -> Path:
        return resolve_output_path(self.path, name)

    def read_sources(self) -> list[TableSource]:
        """Read the input tables. Raise `InputError` if one is missing or has changed since the run."""
        sources = []
        for location, digest in zip(self.replay.get_locations(), self.input_digests, strict=True):
            if "***" in location.address and not location.files:
                raise InputError(f"Passwords are not stored. Pass {location.address} in full with --input.")
            if not all(path.exists() for path in location.files):
                raise InputError(
                    f"The table {location.address} does not exist. Pass its location with --input."
                )
            sources.append(source := location.read_source())
            if source.sha256 != digest:
                raise InputError(
                    f"{source.display_name} has changed since this result was made. Pass the original table "
                    f"with --input, or run holo {self.replay.command} again: labels are matched to rows "
                    "by fingerprint."
                )
        return sources

    def find_available_path(self, name: str, is_review_file: Callable[[Path], bool]) -> Path:
        """Return the first of `stem.ext`, `stem.2.ext`, ... that is unused or satisfies `is_review_file`.

        Symbolic links and input tables are never returned.
        """
        stem, _, extensions = name.partition(".")
        paths = (
            self.path / candidate
            for candidate in chain([name], (f"{stem}.{n}.{extensions}" for n in count(2)))
        )
        input_paths = [path.resolve() for location in self.replay.get_locations() for path in location.files]
        return next(
            path
            for path in paths
            if not path.is_symlink()
            and (
                not path.exists()
                or (path.is_file() and path.resolve() not in input_paths and is_review_file(path))
            )
        )

    def is_run_input(self, path: Path) -> bool:
        return str(path.resolve()) in self.replay.get_input_files()

    def load_state(self) -> dict[str, Any]:
        """Return the persisted review state: the threshold and the digests of the result and the export."""
        with suppress(OSError, ValueError):
            return dict(json.loads((self.path / _STATE_PATH).read_bytes()))
        return {}

    def update_state(self, **changes: Any) -> None:
        write_atomically(self.path / _STATE_PATH, json.dumps(self.load_state() | changes, indent=2).encode())


def get_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of `path`, cached by file signature because the client polls every second."""
    return _compute_cached_digest(path.resolve(), get_file_signature(path))


@lru_cache(64)
def _compute_cached_digest(path: Path, signature: tuple[int, ...] | None) -> str:
    return compute_file_sha256(path)


def get_file_signature(path: Path) -> tuple[int, ...] | None:
    """Return the inode, size and modification time of `path`, or None if it does not exist."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None
