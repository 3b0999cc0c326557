"""`holo verify`."""

from pathlib import Path
from typing import Annotated

import typer

from holo.cli.joins import print_result_path
from holo.cli.options import (
    OutputDirectoryOption,
    OverridesOption,
    QueryOption,
    SeedOption,
    SheetOption,
    TableNameOption,
    TrackOption,
    declare_option,
    resolve_locations,
    resolve_run_options,
    track_run,
)
from holo.progress import StageTracker

app = typer.Typer()


@app.command("verify")
def verify_claims(
    claims: Annotated[
        str, typer.Argument(help="A table with one claim per row: subject, predicate, object.")
    ],
    reference: Annotated[
        str, declare_option("--reference", "TABLE", "Table of facts, with the claims' columns.")
    ],
    output_directory: OutputDirectoryOption = Path("verified"),
    subject_column: Annotated[str, declare_option("--subject", "COL", "Column of the subject.")] = "subject",
    predicate_column: Annotated[
        str, declare_option("--predicate", "COL", "Column of the predicate.")
    ] = "predicate",
    object_column: Annotated[str, declare_option("--object", "COL", "Column of the object.")] = "object",
    min_confidence: Annotated[
        float | None,
        declare_option(
            "--min-confidence", "P", "Use only rules with at least this confidence (default 0.9)."
        ),
    ] = None,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    reference_sheet: Annotated[
        str | None, declare_option("--reference-sheet", "NAME", "As --sheet, for the reference.")
    ] = None,
    reference_table: Annotated[
        str | None, declare_option("--reference-table", "NAME", "As --table, for the reference.")
    ] = None,
    seed: SeedOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Judge claims as supported, refuted or unknown by a reference of facts and the rules mined from it."""
    stages = StageTracker(True)
    claim_location, reference_location = resolve_locations(
        claims, (sheet, table_name, query), reference, (reference_sheet, reference_table)
    )
    with stages.time_stage("start"):
        from holo.claims.api import JUDGMENTS_FILE_NAME, VerifySettings, run_verify

        option_overrides = {"verify.min_confidence": min_confidence, "seed": seed}
        overrides, tracker = resolve_run_options(VerifySettings(), assignments, option_overrides, track)
    columns, settings = (
        (subject_column, predicate_column, object_column),
        VerifySettings().with_overrides(overrides),
    )
    run = run_verify(claim_location, reference_location, columns, output_directory, settings, stages)
    print(
        "{claims:,} claims: {supported:,} supported, {refuted:,} refuted, {unknown:,} unknown, "
        "by {facts:,} facts and {rules:,} rules".format(**run.summary["counts"])
    )
    print_result_path(run, JUDGMENTS_FILE_NAME)
    track_run(run, tracker, stages)
