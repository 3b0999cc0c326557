"""`holo clean`."""

from pathlib import Path
from typing import Annotated

import typer

from holo.cli.options import (
    DeviceOption,
    FlagOnlyOption,
    IgnoreOption,
    KeyOption,
    MinConfidenceOption,
    OutputDirectoryOption,
    OverridesOption,
    QueryOption,
    ReadOnlyOption,
    RelatedOption,
    SeedOption,
    SheetOption,
    TableArgument,
    TableNameOption,
    ToTableOption,
    TrackOption,
    TypeOption,
    declare_option,
    parse_assignments,
    resolve_run_options,
    track_run,
)
from holo.cli.precompute import start_cleaning_worker
from holo.progress import StageTracker

app = typer.Typer()


@app.command("clean")
def clean_table(
    table: TableArgument,
    output_directory: OutputDirectoryOption = Path("out"),
    rule_paths: Annotated[
        list[Path] | None,
        declare_option("--rules", "FILE", "File of rules that the table should satisfy. Repeatable."),
    ] = None,
    label_paths: Annotated[
        list[Path] | None,
        declare_option(
            "--labels",
            "FILE",
            "File of labelled rows or cells, such as a completed questions.xlsx. Repeatable.",
        ),
    ] = None,
    reference_paths: Annotated[
        list[Path] | None,
        declare_option(
            "--reference", "FILE", "Reference table whose values are known to be correct. Repeatable."
        ),
    ] = None,
    mapping_paths: Annotated[
        list[Path] | None,
        declare_option(
            "--mappings",
            "FILE",
            "Table of `column, observed, expected` that is always obeyed, such as an edited "
            "mappings.csv. Repeatable.",
        ),
    ] = None,
    related_assignments: RelatedOption = None,
    source_column: Annotated[
        str | None,
        declare_option(
            "--source",
            "COL",
            "Column that identifies the source of each row, if rows are claims about entities.",
        ),
    ] = None,
    dedupe: Annotated[
        bool,
        declare_option(
            "--dedupe", None, "Cluster duplicate rows first, and use them as evidence for each other."
        ),
    ] = False,
    method: Annotated[
        str | None,
        declare_option(
            "--method",
            "NAME",
            "Repair method: posterior (default), or one that enforces the rules: holistic, subset or joint.",
        ),
    ] = None,
    resume: Annotated[
        bool,
        declare_option(
            "--resume",
            None,
            "Save a checkpoint after each EM iteration, and resume an identical interrupted run from it. "
            "The interrupted run also needs this option.",
        ),
    ] = False,
    min_confidence: MinConfidenceOption = None,
    flag_only: FlagOnlyOption = False,
    key: KeyOption = None,
    ignore: IgnoreOption = None,
    read_only: ReadOnlyOption = None,
    types: TypeOption = None,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    to_table: ToTableOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Fit a model to a table, and detect and repair its erroneous cells."""
    column_types = parse_assignments(types, "--type")
    if not any("memory_cells" in assignment for assignment in assignments or ()):  # the worker loads all rows
        start_cleaning_worker(table, key, ignore, column_types)
    from holo.io.sources import TableLocation

    stages, location = StageTracker(True), TableLocation(table, sheet, table_name, query, to_table)
    location.check_files()
    with stages.time_stage("start"):
        from holo.cleaning.options import CleaningOptions, CleaningSettings, merge_overrides
        from holo.cleaning.runs import run_clean
        from holo.cli.output import print_cleaning_summary
        from holo.rules.related import RelatedTables

        option_overrides = merge_overrides(
            None, min_confidence, flag_only or None, seed, device, method, dedupe or None
        )
        overrides, tracker = resolve_run_options(CleaningSettings(), assignments, option_overrides, track)
    options = CleaningOptions(
        rules=rule_paths,
        labels=label_paths,
        reference=reference_paths,
        mappings=mapping_paths,
        related=RelatedTables.from_assignments(related_assignments),
        source=source_column,
        key=key,
        ignore=ignore,
        read_only=read_only,
        types=column_types,
        settings=overrides,
        resume_directory=output_directory / ".holo" if resume else None,
    )
    run = run_clean(location, output_directory, options, stages)
    print_cleaning_summary(run)
    track_run(run, tracker, stages)
