"""List the files of a table that is stored as a directory of Parquet files, plain or Delta Lake."""

import json
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from holo.errors import InputError

DELTA_LOG_DIRECTORY = "_delta_log"
HIVE_NULL_VALUE = "__HIVE_DEFAULT_PARTITION__"
_DELTA_ACTIONS = ("add", "remove", "metaData", "sidecar")
# These formats also keep replaced files, and only their own libraries can tell which are current.
_UNSUPPORTED_FORMAT_MARKERS = {"Iceberg": "metadata/*.metadata.json", "Hudi": ".hoodie"}
_EXPORT_REMEDY = "Export the table as plain Parquet, or pass it to holo from Python as a DataFrame."


def list_parquet_files(directory: Path) -> list[Path]:
    """Return the data files of the table in `directory`, sorted by path."""
    if is_delta_table(directory):
        files = _list_delta_files(directory)
    else:
        check_table_format(directory)
        files = [
            path
            for path in directory.rglob("*")
            if not any(map(_is_metadata_name, path.relative_to(directory).parts))
            and path.is_file()
            and path.stat().st_size
        ]
        for path in sorted(files):
            with path.open("rb") as file:
                if file.read(4) != b"PAR1":
                    raise InputError(
                        f"{directory} is a directory, and {path} is not Parquet. "
                        "Give the path of one file, or of a directory of Parquet files."
                    )
    if not files:
        raise InputError(f"{directory} is a directory without Parquet files. Give the path of one file.")
    return sorted(files, key=str)


def check_table_format(directory: Path) -> None:
    """Raise if `directory` holds replaced files that holo cannot tell from current ones."""
    for name, pattern in _UNSUPPORTED_FORMAT_MARKERS.items():
        if any(directory.glob(pattern)):
            raise InputError(
                f"{directory} is in the {name} format, which holo does not read. {_EXPORT_REMEDY}"
            )


def is_delta_table(path: Path) -> bool:
    return (path / DELTA_LOG_DIRECTORY).is_dir()


def parse_partition_values(directory: Path, path: Path) -> dict[str, str | None]:
    """Return the values that `name=value` subdirectories give to all rows of the file `path`, as text."""
    pairs = (part.split("=", 1) for part in path.relative_to(directory).parts[:-1] if "=" in part)
    return {unquote(name): None if value == HIVE_NULL_VALUE else unquote(value) for name, value in pairs}


def _is_metadata_name(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name


def _list_delta_files(directory: Path) -> list[Path]:
    """Replay the transaction log, and return the files that were added and not removed."""
    try:
        actions = _read_delta_actions(directory / DELTA_LOG_DIRECTORY)
        added_files: dict[str, dict[str, Any]] = {}
        metadata: dict[str, Any] = {}
        for commit in actions:
            for action in commit:
                added_files.pop((action.get("remove") or {}).get("path", ""), None)
                metadata = action.get("metaData") or metadata
            added_files |= {action["add"]["path"]: action["add"] for action in commit if action.get("add")}
    except (ValueError, LookupError, AttributeError, pa.ArrowException) as error:
        raise InputError(f"The Delta log of {directory} is damaged ({error}). {_EXPORT_REMEDY}") from None
    files = [directory / unquote(path) for path in added_files]
    unsupported_features = {
        "deletion vectors": any(action.get("deletionVector") for action in added_files.values()),
        "column mapping": dict(metadata.get("configuration") or {}).get("delta.columnMapping.mode", "none")
        != "none",
        "checkpoint sidecars": any(action.get("sidecar") for commit in actions for action in commit),
        "files that are not in its directory": not all(
            path.is_file() and path.resolve().is_relative_to(directory.resolve()) for path in files
        ),
    }
    for feature, is_used in unsupported_features.items():
        if is_used:
            raise InputError(f"The Delta table {directory} has {feature}. {_EXPORT_REMEDY}")
    if any(
        set(metadata.get("partitionColumns") or ()) - parse_partition_values(directory, path).keys()
        for path in files
    ):
        raise InputError(f"The Delta table {directory} has partitions without directories. {_EXPORT_REMEDY}")
    return files


def _read_delta_actions(log_directory: Path) -> list[list[dict[str, Any]]]:
    """Return the actions of the latest checkpoint, and those of each later commit."""
    checkpoints = sorted(log_directory.glob("[0-9]*.checkpoint*.parquet"))
    version = max((_get_version(path) for path in checkpoints), default=-1)
    checkpoint_actions = []
    for path in checkpoints:
        if _get_version(path) == version:
            with pq.ParquetFile(path) as file:
                checkpoint_actions += file.read(list(_DELTA_ACTIONS)).to_pylist()
    commits = sorted(
        path for path in log_directory.glob("*.json") if path.stem.isdigit() and _get_version(path) > version
    )
    if list(map(_get_version, commits)) != list(range(version + 1, version + 1 + len(commits))):
        raise ValueError("a commit is missing")
    return [
        checkpoint_actions,
        *([json.loads(line) for line in path.read_bytes().splitlines() if line.strip()] for path in commits),
    ]


def _get_version(path: Path) -> int:
    return int(path.name.partition(".")[0])
