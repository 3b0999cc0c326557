"""`holo multijoin`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from holo.cli.joins import OutputFormatOption, print_result_path
from holo.cli.options import (
    OutputDirectoryOption,
    OverridesOption,
    SeedOption,
    TrackOption,
    declare_option,
    parse_assignments,
    resolve_locations,
    resolve_run_options,
    track_run,
)
from holo.errors import InputError, suggest_name
from holo.progress import StageTracker

if TYPE_CHECKING:
    from holo.io.sources import TableLocation

app = typer.Typer()


@app.command("multijoin")
def join_several_tables(
    tables: Annotated[
        list[str],
        typer.Argument(help="The tables, each as NAME=TABLE, or as a file that is named by its stem."),
    ],
    condition_texts: Annotated[
        list[str] | None,
        declare_option(
            "--on",
            "EXPR",
            'Condition on table.column operands, such as "jaccard(a.firm, b.name) >= 0.4". Repeatable.',
        ),
    ] = None,
    condition_paths: Annotated[
        list[Path] | None,
        declare_option("--rules", "FILE", "File that contains a condition, as for --on. Repeatable."),
    ] = None,
    label_paths: Annotated[
        list[Path] | None,
        declare_option("--labels", "FILE", "Answered questions of an earlier round. Repeatable."),
    ] = None,
    budget: Annotated[
        int | None,
        declare_option("--budget", "N", "Ask at most N questions in all, about the most probable results."),
    ] = None,
    tolerance: Annotated[
        float | None,
        declare_option("--tolerance", "N", "Stop asking when at most N results are expected to be missing."),
    ] = None,
    output_columns: Annotated[
        list[str] | None,
        declare_option("--keep", "COL", "Copy only this column or table.column into the result. Repeatable."),
    ] = None,
    file_format: OutputFormatOption = None,
    output_directory: OutputDirectoryOption = Path("joined"),
    sheets: Annotated[
        list[str] | None,
        declare_option("--sheet", "NAME=SHEET", "Sheet to read for the table NAME. Repeatable."),
    ] = None,
    table_names: Annotated[
        list[str] | None,
        declare_option(
            "--table", "NAME=TABLE", "Database table to read for the table NAME (default NAME). Repeatable."
        ),
    ] = None,
    seed: SeedOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Join several tables on fuzzy conditions, and confirm the pairs with few questions."""
    if not (conditions := [*(condition_texts or ()), *(condition_paths or ())]):
        raise InputError(
            'Give a condition with --on, as in --on "edit(a.firm, b.name) <= 2", or with --rules.'
        )
    stages = StageTracker(True)
    with stages.time_stage("start"):
        from holo.joins.multijoin import QUESTIONS_FILE_NAME, MultijoinJob, run_multijoin
        from holo.joins.settings import MultijoinSettings

        locations = _resolve_named_locations(
            tables, parse_assignments(sheets, "--sheet"), parse_assignments(table_names, "--table")
        )
        option_overrides = {"multijoin.budget": budget, "multijoin.tolerance": tolerance, "seed": seed}
        overrides, tracker = resolve_run_options(MultijoinSettings(), assignments, option_overrides, track)
    settings = MultijoinSettings().with_overrides(overrides)
    job = MultijoinJob(locations, conditions, label_paths or [], output_columns or [], file_format, settings)
    run = run_multijoin(job, output_directory, stages)
    counts = run.summary["counts"]
    print(
        "{results:,} confirmed rows. Of {pairs:,} pairs, {answers:,} are answered, "
        "{pruned_pairs:,} need no answer and {open_pairs:,} are open".format(**counts)
    )
    print_result_path(run, run.summary["joined"])
    if counts["questions"]:
        path = run.get_path(QUESTIONS_FILE_NAME)
        print(f"Answer the {counts['questions']:,} questions in {path}, and add it with --labels")
    track_run(run, tracker, stages)


def _resolve_named_locations(
    arguments: list[str], sheets: dict[str, str], table_names: dict[str, str]
) -> dict[str, "TableLocation"]:
    from holo.io.sources import TableLocation, to_database_url
    from holo.joins.multijoin import infer_table_name

    locations = {}
    for argument in arguments:
        parts = None if Path(argument).is_file() else re.fullmatch(r"([^=:/\\]+)=(.+)", argument)
        name, address = parts.groups() if parts else (infer_table_name(TableLocation(argument)), argument)
        if name in locations:
            raise InputError(f"Two tables are named {name!r}. Give each its own name, as NAME=TABLE.")
        table_name = table_names.get(name, name if to_database_url(address) else None)
        [locations[name]] = resolve_locations(address, (sheets.get(name), table_name, None))
    if unknown_names := [name for name in (*sheets, *table_names) if name not in locations]:
        raise InputError(
            f"There is no table {unknown_names[0]!r}. {suggest_name(unknown_names[0], locations)}"
        )
    return locations
