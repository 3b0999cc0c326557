"""Build and write summary.json, which records the inputs, settings, versions and timings of a run."""

import json
import platform
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from holo.io.base import TableSource
from holo.io.output_directory import StagingDirectory
from holo.io.redaction import redact_passwords
from holo.io.sources import TableLocation
from holo.progress import StageTracker
from holo.settings import RunSettings

MODEL_FILE, SUMMARY_FILE = "model.holo", "summary.json"


@dataclass(frozen=True)
class RunOutput:
    output_directory: Path
    summary: dict[str, Any]
    renamed_paths: dict[Path, Path]  # default path to actual path, where a user's file has the default

    def get_path(self, name: str) -> Path:
        return self.renamed_paths.get(self.output_directory / name, self.output_directory / name)


def describe_input(location: TableLocation, source: TableSource) -> dict[str, Any]:
    return {
        "path": source.display_name,
        "sha256": source.sha256,
        "sheet": location.sheet,
        "table": location.table,
        "query": location.query and redact_passwords(location.query),
        "encoding": source.encoding,
        "header": source.has_header,
    }


def describe_run(settings: Mapping[str, Any], stages: StageTracker) -> dict[str, Any]:
    return {
        "settings": dict(settings),
        "versions": {
            "python": platform.python_version(),
            "holo": version("holo-cleaning"),
            **{name: version(name) for name in ("torch", "pandas", "pyarrow")},
        },
        "seconds": {stage: round(seconds, 3) for stage, seconds in stages.seconds.items()},
        "cpu_seconds": {stage: round(seconds, 3) for stage, seconds in stages.cpu_seconds.items()},
        "peak_mb": dict(stages.peak_mb),
    }


def write_summary(directory: Path, summary: dict[str, Any]) -> None:
    (directory / SUMMARY_FILE).write_text(json.dumps(summary, indent=2) + "\n", encoding="utf-8")


def choose_subdirectory_name(source: TableSource, used_names: Mapping[str, Any]) -> str:
    """Return the file stem of `source`, numbered if it is among `used_names` in any letter case."""
    stem = source.path.name.removesuffix(source.suffix).strip(". ") if source.path else ""
    names = [stem or "table", *(f"{stem or 'table'}-{number}" for number in range(2, len(used_names) + 2))]
    return next(name for name in names if name.casefold() not in map(str.casefold, used_names))


def finish_run(
    staging: StagingDirectory,
    output_directory: Path,
    results: dict[str, Any],
    settings: RunSettings,
    stages: StageTracker,
) -> RunOutput:
    """Write the summary of a run that fits no model.

    If `output_directory` holds a model, the file is `<command>-summary.json`, so that other commands still
    find the model's summary.
    """
    summary = results | describe_run(settings.to_flat_dict(), stages)
    write_summary(staging.path, summary)
    if (output_directory / MODEL_FILE).exists():
        (staging / SUMMARY_FILE).rename(staging / f"{summary['command']}-{SUMMARY_FILE}")
    return RunOutput(output_directory, summary, staging.renamed_paths)
