"""The arguments and options that commands share, and their conversion to locations and settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from holo.errors import InputError
from holo.progress import StageTracker
from holo.settings import RunSettings

if TYPE_CHECKING:
    from holo.experiments.tracking import MlflowTracker
    from holo.io.sources import TableLocation
    from holo.io.summary import RunOutput

TableSelector = tuple[str | None, ...]  # the values of --sheet, --table and --query

COLUMNS_PANEL = "Columns"
_INPUT_PANEL = "Input"
_RUN_PANEL = "Run"


def declare_option(name: str, metavar: str | None, help_text: str, panel: str | None = None) -> Any:
    """Return an option for `Annotated`. `metavar` is None for a flag, and `panel` is its --help section."""
    return typer.Option(name, metavar=metavar, help=help_text, rich_help_panel=panel)


TABLE_HELP = "A CSV, Parquet, JSON or spreadsheet file, a Parquet directory, a database URL, or - for stdin."
TableArgument = Annotated[str, typer.Argument(help=TABLE_HELP)]
RightTableArgument = Annotated[
    str | None,
    typer.Argument(
        help="The right table. If omitted, the rows of the left table are compared with each other."
    ),
]

OutputDirectoryOption = Annotated[Path, declare_option("--out", "DIR", "Output directory.")]
MinConfidenceOption = Annotated[
    float | None,
    declare_option(
        "--min-confidence",
        "P",
        "Repair a cell only if its p_suggestion is at least P (default 0.8; for score, the value that "
        "the model was fitted with).",
    ),
]
FlagOnlyOption = Annotated[
    bool, declare_option("--flag-only", None, "List suspect cells without repairing them.")
]
RelatedOption = Annotated[
    list[str] | None,
    declare_option(
        "--related",
        "NAME=TABLE",
        "Another table, which `references` rules call NAME: a file or a database URL. Repeatable.",
    ),
]

SheetOption = Annotated[
    str | None, declare_option("--sheet", "NAME", "Sheet to read from a workbook.", _INPUT_PANEL)
]
TableNameOption = Annotated[
    str | None, declare_option("--table", "NAME", "Table to read from a database.", _INPUT_PANEL)
]
QueryOption = Annotated[
    str | None, declare_option("--query", "SQL", "SQL query to read from a database.", _INPUT_PANEL)
]
ToTableOption = Annotated[
    str | None,
    declare_option(
        "--to-table",
        "NAME",
        "Also write the cleaned table to the input database, as a new table with this name.",
        _INPUT_PANEL,
    ),
]
RightSheetOption = Annotated[
    str | None, declare_option("--right-sheet", "NAME", "As --sheet, for the right table.", _INPUT_PANEL)
]
RightTableNameOption = Annotated[
    str | None, declare_option("--right-table", "NAME", "As --table, for the right table.", _INPUT_PANEL)
]
RightQueryOption = Annotated[
    str | None, declare_option("--right-query", "SQL", "As --query, for the right table.", _INPUT_PANEL)
]

KeyOption = Annotated[
    list[str] | None,
    declare_option(
        "--key",
        "COL",
        "Identifier column. Results show it. It is never changed or stored in a model, and is evidence only "
        "if a given rule names it. Repeatable.",
        COLUMNS_PANEL,
    ),
]
IgnoreOption = Annotated[
    list[str] | None,
    declare_option(
        "--ignore",
        "COL",
        "Column that is never changed, used as evidence or stored in a model. Repeatable.",
        COLUMNS_PANEL,
    ),
]
ReadOnlyOption = Annotated[
    list[str] | None,
    declare_option(
        "--read-only",
        "COL",
        "Column that is used as evidence and flagged, but never changed. Repeatable.",
        COLUMNS_PANEL,
    ),
]
TypeOption = Annotated[
    list[str] | None,
    declare_option(
        "--type",
        "COL=KIND",
        "Column type: text, number, date, or a format such as date:%d/%m/%Y. Repeatable.",
        COLUMNS_PANEL,
    ),
]
AlignOption = Annotated[
    list[str] | None,
    declare_option(
        "--align",
        "LEFT=RIGHT",
        "Compare this left column with this right column. Either side may concatenate several, as in "
        "name=first+last. Repeatable.",
        COLUMNS_PANEL,
    ),
]

SeedOption = Annotated[
    int | None,
    declare_option(
        "--seed", "N", "Random seed (default 0). The same seed gives the same result.", _RUN_PANEL
    ),
]
DeviceOption = Annotated[
    str | None,
    declare_option(
        "--device",
        "auto|cpu|cuda",
        "Compute device. The default, auto, uses a CUDA GPU if there is one.",
        _RUN_PANEL,
    ),
]
OverridesOption = Annotated[
    list[str] | None,
    declare_option("--set", "NAME=VALUE", "Override a setting by its dotted name. Repeatable.", _RUN_PANEL),
]
TrackOption = Annotated[bool, declare_option("--track", None, "Log the run to MLflow.", _RUN_PANEL)]


def parse_assignments(assignments: list[str] | None, option_name: str) -> dict[str, str]:
    """Parse the NAME=VALUE arguments of a repeatable option.

    A setting's value may contain "=", so --set splits at the first one. A column name may contain it too,
    so the other options split at the last one.
    """
    partition = str.partition if option_name == "--set" else str.rpartition
    values = {}
    for assignment in assignments or []:
        name, separator, value = partition(assignment, "=")
        if not separator:
            raise InputError(f"{option_name} takes a name and a value joined by =, not {assignment!r}.")
        values[name] = value
    return values


def resolve_locations(
    left: str, left_selector: TableSelector, right: str | None = None, right_selector: TableSelector = ()
) -> list["TableLocation"]:
    """Return one or two checked locations. Without `right`, `right_selector` selects from `left`."""
    from holo.io.sources import TableLocation

    locations = [TableLocation(left, *left_selector)]
    if right is not None or any(value is not None for value in right_selector):
        locations.append(TableLocation(left if right is None else right, *right_selector))
    for location in locations:
        location.check_files()
    return locations


def resolve_model_path(path: Path) -> Path:
    """Return `path`, or its model file if it is an output directory."""
    from holo.io.output_directory import resolve_output_path
    from holo.io.summary import MODEL_FILE

    return resolve_output_path(path, MODEL_FILE) if path.is_dir() else path


def resolve_run_options(
    defaults: RunSettings, assignments: list[str] | None, option_overrides: Mapping[str, Any], track: bool
) -> tuple[dict[str, Any], "MlflowTracker | None"]:
    """Return the overrides, validated against `defaults`, and a tracker if `track` is set.

    `assignments` are the --set arguments. `option_overrides` has the settings that have options of their
    own; each takes precedence unless it is None.
    """
    overrides: dict[str, Any] = parse_assignments(assignments, "--set")
    tracking_overrides = {
        name.removeprefix("tracking."): overrides.pop(name)
        for name in list(overrides)
        if name.startswith("tracking.")
    }
    if tracking_overrides and not track:
        raise InputError("Tracking settings have no effect without --track. Add it.")
    overrides |= {name: value for name, value in option_overrides.items() if value is not None}
    defaults.with_overrides(overrides)
    if not track:
        return overrides, None
    from holo.experiments.tracking import MlflowTracker, TrackingSettings

    return overrides, MlflowTracker(TrackingSettings().with_overrides(tracking_overrides))


def track_run(run: "RunOutput", tracker: "MlflowTracker | None", stages: StageTracker) -> None:
    """Log `run` to MLflow and print its id, if tracking is enabled."""
    if tracker and tracker.settings.enabled:
        with stages.time_stage("track"):
            run_id = tracker.log_run(run)
        print(f"MLflow run: {run_id}")
