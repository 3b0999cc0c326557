"""`holo score` and `holo evaluate`."""

from pathlib import Path
from typing import Annotated

import typer

from holo.cli.options import (
    DeviceOption,
    FlagOnlyOption,
    MinConfidenceOption,
    OutputDirectoryOption,
    OverridesOption,
    QueryOption,
    RelatedOption,
    SeedOption,
    SheetOption,
    TableNameOption,
    ToTableOption,
    TrackOption,
    declare_option,
    resolve_model_path,
    resolve_run_options,
    track_run,
)
from holo.errors import InputError
from holo.matching.settings import MatchSettings, build_match_overrides
from holo.progress import StageTracker

app = typer.Typer()


@app.command("score")
def score_tables(
    model_path: Annotated[
        Path, typer.Argument(metavar="model", help="A model.holo, or the output directory that contains it.")
    ],
    tables: Annotated[
        list[str],
        typer.Argument(
            help="Files or database URLs. If there are several, each gets a subdirectory of --out."
        ),
    ],
    output_directory: OutputDirectoryOption = Path("scored"),
    should_adapt: Annotated[
        bool,
        declare_option(
            "--adapt",
            None,
            "Add the rows to the model unless a column has drifted, and write the updated model.",
        ),
    ] = False,
    spark_master: Annotated[
        str | None,
        declare_option(
            "--spark",
            "MASTER",
            "Score one Parquet file or directory on Spark with this master URL, such as local[4].",
        ),
    ] = None,
    related_assignments: RelatedOption = None,
    min_confidence: MinConfidenceOption = None,
    flag_only: FlagOnlyOption = False,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    to_table: ToTableOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Repair new rows with a saved model, or assign them to its clusters. Exit with 1 if a column drifted."""
    from holo.io.sources import TableLocation

    stages = StageTracker(True)
    locations = [TableLocation(table, sheet, table_name, query, to_table) for table in tables]
    if spark_master is None:
        for location in locations:
            location.check_files()
    elif should_adapt or related_assignments or locations != [TableLocation(tables[0])]:
        raise InputError(
            "--spark takes one Parquet file or directory. Leave out any other table, --adapt, --sheet, "
            "--table, --query, --related and --to-table."
        )
    with stages.time_stage("start"):
        from holo.matching.model_format import MATCHER_FORMAT

    model_path = resolve_model_path(model_path)
    if spark_master is None and MATCHER_FORMAT.matches_file(model_path):
        if flag_only or related_assignments or to_table is not None:
            raise InputError(
                "A matching model changes no cells. Leave out --flag-only, --related and --to-table."
            )
        option_overrides = build_match_overrides(min_confidence, None, seed, device)
        overrides, tracker = resolve_run_options(MatchSettings(), assignments, option_overrides, track)
        from holo.cli.output import print_matching_summary
        from holo.matching.artifacts import run_cluster_assignment

        run = run_cluster_assignment(model_path, locations, output_directory, overrides, should_adapt, stages)
        print_matching_summary(run)
        track_run(run, tracker, stages)
        return
    with stages.time_stage("start"):
        from holo.cleaning.options import CleaningSettings, merge_overrides
        from holo.cleaning.runs import run_score
        from holo.cli.output import print_cleaning_summary
        from holo.rules.related import RelatedTables

        option_overrides = merge_overrides(None, min_confidence, flag_only or None, seed, device)
        overrides, tracker = resolve_run_options(CleaningSettings(), assignments, option_overrides, track)
    if spark_master is None:
        related = RelatedTables.from_assignments(related_assignments)
        run = run_score(model_path, locations, output_directory, overrides, should_adapt, stages, related)
    else:
        from holo.spark.runs import run_spark_score

        run = run_spark_score(model_path, Path(tables[0]), spark_master, output_directory, overrides, stages)
    print_cleaning_summary(run)
    track_run(run, tracker, stages)
    if run.summary["drift"]:
        raise typer.Exit(1)


@app.command("evaluate")
def evaluate_run(
    run_directory: Annotated[
        Path,
        typer.Argument(metavar="directory", help="The output directory of clean, dedupe, link or score."),
    ],
    truth: Annotated[
        str,
        declare_option("--truth", "FILE", "Ground truth: the correct table, or the true clusters or pairs."),
    ],
    sheet: Annotated[
        str | None, declare_option("--sheet", "NAME", "Sheet to read if the ground truth is a workbook.")
    ] = None,
) -> None:
    """Compute the precision, recall and F1 of a result against the ground truth."""
    from holo.cli.output import print_evaluation, print_metrics
    from holo.evaluation.cell_metrics import evaluate_cleaning_run
    from holo.evaluation.pair_metrics import evaluate_matching_run, is_matching_run

    if is_matching_run(run_directory):
        print_metrics(evaluate_matching_run(run_directory, truth, sheet))
    else:
        print_evaluation(evaluate_cleaning_run(run_directory, truth, sheet))
