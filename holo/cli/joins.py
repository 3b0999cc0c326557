"""`holo join`, `holo distil` and `holo consensus`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from holo.cli.options import (
    AlignOption,
    DeviceOption,
    IgnoreOption,
    KeyOption,
    OutputDirectoryOption,
    OverridesOption,
    QueryOption,
    RightQueryOption,
    RightSheetOption,
    RightTableArgument,
    RightTableNameOption,
    SeedOption,
    SheetOption,
    TableArgument,
    TableNameOption,
    TrackOption,
    declare_option,
    parse_assignments,
    resolve_locations,
    resolve_run_options,
    track_run,
)
from holo.errors import InputError
from holo.progress import StageTracker

if TYPE_CHECKING:
    from holo.io.summary import RunOutput

app = typer.Typer()

OutputFormatOption = Annotated[
    str | None,
    declare_option("--format", "csv|parquet|xlsx|jsonl", "Output format (default: that of the first table)."),
]


@app.command("join")
def join_tables(
    left: TableArgument,
    right: RightTableArgument = None,
    condition_text: Annotated[
        str | None,
        declare_option(
            "--on", "EXPR", 'Join condition, such as "jaccard(name, brand) >= 0.8 and edit(size) <= 1".'
        ),
    ] = None,
    condition_path: Annotated[
        Path | None,
        declare_option("--rules", "FILE", "File that contains the join condition, in place of --on."),
    ] = None,
    top_k: Annotated[
        int | None,
        declare_option(
            "--top",
            "K",
            "Keep the best K pairs of each left row, or the best K rows of a selection, ranked by the "
            "measures in the order written.",
        ),
    ] = None,
    approximate: Annotated[
        bool,
        declare_option(
            "--approximate",
            None,
            "Use approximate vector search, which can miss pairs, and estimate its recall.",
        ),
    ] = False,
    output_columns: Annotated[
        list[str] | None,
        declare_option("--keep", "COL", "Copy only this column into the result. Repeatable."),
    ] = None,
    file_format: OutputFormatOption = None,
    output_directory: OutputDirectoryOption = Path("out"),
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    right_sheet: RightSheetOption = None,
    right_table: RightTableNameOption = None,
    right_query: RightQueryOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Find all pairs of rows that satisfy a similarity condition."""
    if (condition_text is None) == (condition_path is None):
        raise InputError('Give the condition once: with --on, as in --on "edit(name) <= 2", or with --rules.')
    stages = StageTracker(True)
    locations = resolve_locations(
        left, (sheet, table_name, query), right, (right_sheet, right_table, right_query)
    )
    with stages.time_stage("start"):
        from holo.joins.api import run_join
        from holo.joins.parser import load_condition
        from holo.joins.results import JoinJob
        from holo.joins.settings import JoinSettings

        condition = load_condition(condition_path or condition_text or "")
        option_overrides = {"approximate.enabled": approximate or None, "seed": seed, "device": device}
        overrides, tracker = resolve_run_options(JoinSettings(), assignments, option_overrides, track)
    settings = JoinSettings().with_overrides(overrides)
    job = JoinJob(locations, condition, top_k, output_columns or [], file_format, settings)
    run = run_join(job, output_directory, [condition_path] if condition_path else [], stages)
    counts, recall = run.summary["counts"], run.summary["recall"]
    row_counts = " and ".join(f"{counts[side]:,}" for side in ("left_rows", "right_rows") if side in counts)
    print(f"{counts['pairs']:,} {'selected' if condition.is_selection else 'pairs'} from {row_counts} rows")
    if recall and recall["sampled_pairs"]:
        estimate, sample_size = recall["estimate"], recall["sampled_pairs"]
        print(f"Recall is about {estimate:.3f}, estimated from {sample_size:,} exact pairs of a sample")
    elif recall:
        print("Recall is unknown, as the sample has no pair; raise the setting approximate.sample")
    print_result_path(run, run.summary["joined"])
    track_run(run, tracker, stages)


@app.command("distil")
def distil_rules(
    left: TableArgument,
    right: RightTableArgument = None,
    output_directory: OutputDirectoryOption = Path("distilled"),
    max_clauses: Annotated[
        int | None,
        declare_option("--clauses", "N", "Maximum number of or-clauses in the condition (default 5)."),
    ] = None,
    label_paths: Annotated[
        list[Path] | None, declare_option("--labels", "FILE", "File of labelled pairs. Repeatable.")
    ] = None,
    labels_only: Annotated[
        bool,
        declare_option(
            "--labels-only",
            None,
            "Learn from the labels without the matcher. Metrics are then computed on the training labels.",
        ),
    ] = False,
    key: KeyOption = None,
    ignore: IgnoreOption = None,
    align: AlignOption = None,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    right_sheet: RightSheetOption = None,
    right_table: RightTableNameOption = None,
    right_query: RightQueryOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Learn a readable join condition that approximates the matches of dedupe or link."""
    stages = StageTracker(True)
    locations = resolve_locations(
        left, (sheet, table_name, query), right, (right_sheet, right_table, right_query)
    )
    with stages.time_stage("start"):
        from holo.io.columns import ColumnOptions
        from holo.joins.distillation import MATCH_RULES_FILENAME, DistilSettings, run_distil

        option_overrides = {
            "rules.clauses": max_clauses,
            "labels_only": labels_only or None,
            "seed": seed,
            "device": device,
        }
        overrides, tracker = resolve_run_options(DistilSettings(), assignments, option_overrides, track)
    columns, alignment = ColumnOptions.from_arguments(key, ignore), parse_assignments(align, "--align")
    settings = DistilSettings().with_overrides(overrides)
    run = run_distil(locations, output_directory, label_paths or [], columns, alignment, settings, stages)
    print(run.get_path(MATCH_RULES_FILENAME).read_text(encoding="utf-8"))
    print_result_path(run, MATCH_RULES_FILENAME)
    track_run(run, tracker, stages)


@app.command("consensus")
def find_consensus(
    answers: Annotated[str, typer.Argument(help="A table with one row per answer.")],
    output_directory: OutputDirectoryOption = Path("out"),
    pairs: Annotated[
        str | None,
        declare_option(
            "--pairs", "TABLE", "Same/different answers on pairs of tasks: left_task, right_task, answer."
        ),
    ] = None,
    task_column: Annotated[str, declare_option("--task", "COL", "Column that identifies the task.")] = "task",
    worker_column: Annotated[
        str, declare_option("--worker", "COL", "Column that identifies the worker who answered.")
    ] = "worker",
    answer_column: Annotated[
        str, declare_option("--answer", "COL", "Column with the answer: a class or free text.")
    ] = "answer",
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    pair_sheet: Annotated[
        str | None, declare_option("--pairs-sheet", "NAME", "As --sheet, for the pairs.")
    ] = None,
    pair_table: Annotated[
        str | None, declare_option("--pairs-table", "NAME", "As --table, for the pairs.")
    ] = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Infer one answer per task from the answers of several workers, and from answers on pairs of tasks."""
    stages = StageTracker(True)
    location, *pair_locations = resolve_locations(
        answers, (sheet, table_name, query), pairs, (pair_sheet, pair_table)
    )
    with stages.time_stage("start"):
        from holo.crowd.api import ConsensusRunSettings, run_consensus

        overrides, tracker = resolve_run_options(
            ConsensusRunSettings(), assignments, {"seed": seed, "device": device}, track
        )
    column_names = task_column, worker_column, answer_column
    settings = ConsensusRunSettings().with_overrides(overrides)
    run = run_consensus(
        location, column_names, next(iter(pair_locations), None), output_directory, settings, stages
    )
    print(
        "{tasks:,} tasks, {answers:,} answers from {workers:,} workers; "
        "another answer is needed for {doubtful:,}".format(**run.summary["counts"])
    )
    if pair_locations:
        print(
            "{pairs:,} pairs changed {changed:,} answers, and {overruled_pairs:,} pairs are overruled".format(
                **run.summary["counts"]
            )
        )
    print_result_path(run, "consensus.csv")
    track_run(run, tracker, stages)


def print_result_path(run: "RunOutput", file_name: str) -> None:
    from holo.cli.output import print_notes

    print_notes(run)
    print(f"The result is {run.get_path(file_name)}")
