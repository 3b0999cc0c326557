"""`holo query`."""

from pathlib import Path
from typing import Annotated

import typer

from holo.cli.options import (
    DeviceOption,
    OverridesOption,
    SeedOption,
    TrackOption,
    TypeOption,
    declare_option,
    parse_assignments,
    resolve_run_options,
    track_run,
)
from holo.progress import StageTracker

app = typer.Typer()
_MAX_PRINTED_ANSWERS = 1000


@app.command("query")
def query_result(
    run_directory: Annotated[
        Path, typer.Argument(metavar="directory", help="The output directory of clean.")
    ],
    sql: Annotated[str, typer.Argument(help="A SELECT statement in DuckDB SQL. The table is named t.")],
    sample_count: Annotated[
        int | None, declare_option("--samples", "N", "Number of clean tables to sample (default 200).")
    ] = None,
    level: Annotated[
        float | None, declare_option("--level", "P", "Coverage level of the intervals (default 0.9).")
    ] = None,
    certain: Annotated[
        bool, declare_option("--certain", None, "Keep only the answers that occur in every sample.")
    ] = False,
    output_directory: Annotated[
        Path | None,
        declare_option(
            "--out",
            "DIR",
            "Also write answers.csv and summary.json to this directory. The terminal shows at most 1,000 "
            "answers.",
        ),
    ] = None,
    types: TypeOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Run SQL on tables sampled from the posterior, and report answers with probabilities and intervals."""
    stages = StageTracker(True)
    with stages.time_stage("start"):
        from holo.cli.output import escape_unprintable
        from holo.query.api import QuerySettings, build_query_overrides, run_query

        option_overrides = build_query_overrides(sample_count, level, certain, seed) | {"device": device}
        overrides, tracker = resolve_run_options(QuerySettings(), assignments, option_overrides, track)
    column_types = parse_assignments(types, "--type")
    settings = QuerySettings().with_overrides(overrides)
    answers, run = run_query(run_directory, sql, output_directory, column_types, settings, stages)
    printed = answers[:_MAX_PRINTED_ANSWERS].astype(object).where(answers.notna(), "NULL")
    printed = printed.map(
        lambda value: f"{value:.10g}" if isinstance(value, float) else escape_unprintable(str(value))
    )
    print(printed.rename(columns=escape_unprintable).to_string(index=False) if len(answers) else "No answers")
    if output_directory is not None:
        print(f"All {len(answers):,} answers are in {run.get_path('answers.csv')}")
    elif len(answers) > _MAX_PRINTED_ANSWERS:
        print(f"These are {_MAX_PRINTED_ANSWERS:,} of {len(answers):,} answers; --out writes them all")
    track_run(run, tracker, stages)
