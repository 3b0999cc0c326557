"""The command line that repeats a run, as stored under `replay` in summary.json."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from holo.io.base import compute_file_sha256
from holo.io.columns import ColumnOptions
from holo.io.input_file import STANDARD_INPUT
from holo.io.read_options import get_read_options
from holo.io.redaction import redact_passwords
from holo.io.sources import URL_REGEX, TableLocation
from holo.settings import RunSettings

_FILE_OPTIONS = ("--rules", "--labels", "--reference", "--mappings")
_TABLE_OPTION_PREFIXES = ("--", "--right-")  # for the first and the second table
_HEADER_FLAGS = {"--header": True, "--no-header": False}  # stored with the empty text as their value
_TABLE_OPTION_NAMES = ("sheet", "table", "query")


@dataclass(frozen=True)
class ReplayCommand:
    command: str
    tables: list[str]
    options: dict[str, list[str]]  # values by option, except --out and --to-table
    hashes: dict[str, str]  # SHA-256 by path of the files that options name, taken before the run

    @classmethod
    def from_run(
        cls,
        command: str,
        locations: Sequence[TableLocation],
        columns: ColumnOptions,
        settings: RunSettings,
        files: Mapping[str, Any],
        align: Mapping[str, str] | None = None,
    ) -> Self:
        """Record a run. `files` maps --rules, --labels and --reference to their arguments."""
        defaults = type(settings)().to_flat_dict()
        overrides = {
            name: value for name, value in settings.to_flat_dict().items() if value != defaults[name]
        }
        options: dict[str, Sequence[Any]] = {
            "--key": columns.key_columns,
            "--ignore": columns.ignored_columns,
            "--read-only": columns.read_only_columns,
            "--source": [columns.source_column],
            "--type": _format_assignments(columns.types),
            "--align": _format_assignments(align or {}),
            "--set": _format_assignments(overrides),
            "--encoding": [locations[0].encoding],
            **{flag: [""] * (locations[0].header is value) for flag, value in _HEADER_FLAGS.items()},
        }
        for option, argument in files.items():
            options[option] = argument if isinstance(argument, list | tuple) else [argument]
        for prefix, location in zip(_TABLE_OPTION_PREFIXES, locations, strict=False):
            options |= {
                prefix + option_name: [getattr(location, option_name)] for option_name in _TABLE_OPTION_NAMES
            }
        texts = {
            option: [str(value) for value in values if isinstance(value, str | os.PathLike)]
            for option, values in options.items()
        }
        paths = [path for option in files for path in texts[option] if os.path.isfile(path)]  # noqa: PTH113
        return cls(
            command,
            [location.address for location in locations],
            {option: values for option, values in texts.items() if values},
            {path: compute_file_sha256(Path(path)) for path in paths},
        )

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any], output_directory: Path) -> Self:
        """Load the command, with its paths resolved against `output_directory`."""
        return cls(summary["command"], **summary["replay"])._map_paths(
            lambda path: (output_directory / path).resolve()
        )

    def to_summary(self, output_directory: Path) -> dict[str, Any]:
        """Redact passwords, and rebase relative paths on `output_directory` so that a project can move."""
        mapped = self._map_paths(
            lambda path: path if path.is_absolute() else _make_relative(path, output_directory)
        )
        options = {
            name: list(map(redact_passwords, values)) if name.endswith(("query", "related")) else values
            for name, values in mapped.options.items()
        }
        tables = list(map(redact_passwords, mapped.tables))
        return {"tables": tables, "options": options, "hashes": mapped.hashes}

    def to_arguments(self, output_directory: Path) -> list[str]:
        """Return the arguments after `holo`. Paths inside the working directory are relative to it."""
        working_directory = Path.cwd().resolve()

        def shorten_path(path: Path) -> Path:
            is_inside = path.is_relative_to(working_directory) and not str(
                path.relative_to(working_directory)
            ).startswith("-")
            return path.relative_to(working_directory) if is_inside else path

        mapped = self._map_paths(shorten_path)
        options = [
            argument
            for name, values in mapped.options.items()
            for value in values
            for argument in ((name,) if name in _HEADER_FLAGS else (name, value))
        ]
        return [
            self.command,
            *mapped.tables,
            *options,
            "--out",
            str(shorten_path(output_directory.resolve())),
        ]

    def get_locations(self) -> list[TableLocation]:
        encoding = get_read_options().encoding or self.options.get("--encoding", [None])[0]
        header = next((value for flag, value in _HEADER_FLAGS.items() if flag in self.options), None)
        return [
            TableLocation(
                table,
                *(self.options.get(prefix + option_name, [None])[0] for option_name in _TABLE_OPTION_NAMES),
                encoding=encoding,
                header=header,
            )
            for prefix, table in zip(_TABLE_OPTION_PREFIXES, self.tables, strict=False)
        ]

    def with_option(self, option: str, values: Sequence[str]) -> Self:
        options = self.options | {option: list(values)}
        return replace(
            self, options={name: option_values for name, option_values in options.items() if option_values}
        )

    def with_settings(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with these `--set` values. None resets a setting to its default."""
        unchanged = [
            assignment
            for assignment in self.options.get("--set", [])
            if assignment.partition("=")[0] not in overrides
        ]
        return self.with_option("--set", unchanged + _format_assignments(overrides))

    def get_input_files(self) -> list[str]:
        return [path for option in _FILE_OPTIONS for path in self.options.get(option, [])]

    def _map_paths(self, map_path: Callable[[Path], Path]) -> Self:
        """Apply `map_path` to every file path. URLs and standard input stay unchanged."""

        def map_address(address: str) -> str:
            is_path = address != STANDARD_INPUT and not URL_REGEX.match(address)
            return str(map_path(Path(address))) if is_path else address

        files = {
            name: list(map(map_address, paths))
            for name, paths in self.options.items()
            if name in _FILE_OPTIONS
        }
        if "--related" in self.options:
            assignments = (assignment.partition("=") for assignment in self.options["--related"])
            files["--related"] = [f"{name}={map_address(address)}" for name, _, address in assignments]
        hashes = {map_address(path): digest for path, digest in self.hashes.items()}
        tables = list(map(map_address, self.tables))
        return replace(self, tables=tables, options=self.options | files, hashes=hashes)


def _format_assignments(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items() if value is not None]


def _make_relative(path: Path, start: Path) -> Path:
    with suppress(ValueError):  # they are on different drives
        return Path(os.path.relpath(path.resolve(), start.resolve()))
    return path.resolve()
