"""`holo dedupe`, `holo link` and `holo explain`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from holo.cli.options import (
    COLUMNS_PANEL,
    AlignOption,
    DeviceOption,
    IgnoreOption,
    KeyOption,
    OutputDirectoryOption,
    OverridesOption,
    QueryOption,
    RightQueryOption,
    RightSheetOption,
    RightTableNameOption,
    SeedOption,
    SheetOption,
    TableArgument,
    TableNameOption,
    TrackOption,
    declare_option,
    parse_assignments,
    resolve_locations,
    resolve_model_path,
    resolve_run_options,
    track_run,
)
from holo.errors import InputError
from holo.matching.settings import CARDINALITIES, MatchSettings, build_match_overrides
from holo.progress import StageTracker

if TYPE_CHECKING:
    from holo.io.columns import ColumnOptions
    from holo.io.sources import TableLocation

app = typer.Typer()

PairLabelsOption = Annotated[
    list[Path] | None,
    declare_option(
        "--labels", "FILE", "File of labelled pairs, such as a completed questions.xlsx. Repeatable."
    ),
]
MinProbabilityOption = Annotated[
    float | None, declare_option("--min-probability", "P", "Minimum probability of a match (default 0.5).")
]
BudgetOption = Annotated[
    int | None,
    declare_option(
        "--budget",
        "N",
        "Resolve the table with at most N pair labels in total, allowing for incorrect labels.",
    ),
]
MatchRulesOption = Annotated[
    Path | None,
    declare_option(
        "--rules", "FILE", "File of rules such as 'must match: same tax_id' or 'never match: different size'."
    ),
]
ComparisonTypesOption = Annotated[
    list[str] | None,
    declare_option(
        "--type",
        "COL=KIND",
        "Comparison type: name, address, date, phone, code, price, number, coordinates, list or text, "
        "or a format such as date:%d/%m/%Y. Repeatable.",
        COLUMNS_PANEL,
    ),
]


@app.command("dedupe")
def dedupe_table(
    table: TableArgument,
    output_directory: OutputDirectoryOption = Path("out"),
    label_paths: PairLabelsOption = None,
    rules_path: MatchRulesOption = None,
    min_probability: MinProbabilityOption = None,
    budget: BudgetOption = None,
    keep: Annotated[
        list[str] | None,
        declare_option(
            "--keep",
            "[COL=]RULE",
            "Surviving value of a cluster: likeliest (default), commonest, longest, newest:COL, "
            "oldest:COL or source:A,B. Repeatable.",
        ),
    ] = None,
    source: Annotated[
        str | None,
        declare_option(
            "--source",
            "COL",
            "Column that names each row's source. A cluster has at most one row from each.",
            COLUMNS_PANEL,
        ),
    ] = None,
    key: KeyOption = None,
    ignore: IgnoreOption = None,
    types: ComparisonTypesOption = None,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Cluster the rows that refer to the same entity, and merge each cluster into one record."""
    from holo.io.columns import ColumnOptions

    columns = ColumnOptions.from_arguments(key, ignore, (), parse_assignments(types, "--type"), source)
    option_overrides = build_match_overrides(
        min_probability, None, seed, device, budget, ";".join(keep or ()) or None
    )
    locations = resolve_locations(table, (sheet, table_name, query))
    _run_matching_command(
        locations,
        output_directory,
        label_paths,
        rules_path,
        columns,
        {},
        assignments,
        option_overrides,
        track,
    )


@app.command("link")
def link_tables(
    left: TableArgument,
    right: Annotated[str, typer.Argument(help="The right table: a file or a database URL.")],
    output_directory: OutputDirectoryOption = Path("out"),
    label_paths: PairLabelsOption = None,
    rules_path: MatchRulesOption = None,
    min_probability: MinProbabilityOption = None,
    budget: BudgetOption = None,
    cardinality: Annotated[
        str | None,
        declare_option(
            "--shape", "SHAPE", f"Link cardinality: {', '.join(CARDINALITIES)} (default: detected)."
        ),
    ] = None,
    key: KeyOption = None,
    ignore: IgnoreOption = None,
    types: ComparisonTypesOption = None,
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
    """Match the rows of two tables that refer to the same entity."""
    from holo.io.columns import ColumnOptions

    locations = resolve_locations(
        left, (sheet, table_name, query), right, (right_sheet, right_table, right_query)
    )
    columns = ColumnOptions.from_arguments(key, ignore, (), parse_assignments(types, "--type"))
    option_overrides = build_match_overrides(min_probability, cardinality, seed, device, budget)
    alignment = parse_assignments(align, "--align")
    _run_matching_command(
        locations,
        output_directory,
        label_paths,
        rules_path,
        columns,
        alignment,
        assignments,
        option_overrides,
        track,
    )


@app.command("explain")
def explain_match(
    model_path: Annotated[
        Path,
        typer.Argument(metavar="model", help="The model.holo of dedupe or link, or their output directory."),
    ],
    left_row: Annotated[int, typer.Argument(help="Zero-based index of a row; for link, in the left table.")],
    right_row: Annotated[
        int, typer.Argument(help="Zero-based index of the other row; for link, in the right table.")
    ],
    assignments: Annotated[
        list[str] | None,
        declare_option(
            "--set",
            "NAME=VALUE",
            "Only weighing.custom: the custom comparisons and pair scorer that the model uses, as "
            "comma-separated module:Class paths.",
        ),
    ] = None,
) -> None:
    """Show each field's contribution to the log odds that two rows match."""
    from holo.cli.output import print_match_explanation
    from holo.matching.model_format import MATCHER_FORMAT
    from holo.tensor_ops import resolve_device

    overrides = parse_assignments(assignments, "--set")
    import_paths = overrides.pop("weighing.custom", "")
    if overrides:
        raise InputError(f"explain accepts only the setting weighing.custom, not {next(iter(overrides))!r}.")
    model_path = resolve_model_path(model_path)
    if not MATCHER_FORMAT.matches_file(model_path):
        raise InputError(
            f"{model_path} is not a matching model. Give the model.holo that dedupe or link wrote."
        )
    checkpoint = MATCHER_FORMAT.read_file(model_path, resolve_device("cpu"))
    checkpoint.load_components(import_paths)
    print_match_explanation(checkpoint.explain_pair(left_row, right_row))


def _run_matching_command(
    locations: list["TableLocation"],
    output_directory: Path,
    label_paths: list[Path] | None,
    rules_path: Path | None,
    columns: "ColumnOptions",
    alignment: dict[str, str],
    assignments: list[str] | None,
    option_overrides: dict[str, Any],
    track: bool,
) -> None:
    stages = StageTracker(True)
    with stages.time_stage("start"):
        overrides, tracker = resolve_run_options(MatchSettings(), assignments, option_overrides, track)
        from holo.cli.output import print_matching_summary
        from holo.matching.artifacts import run_matching
    settings = MatchSettings().with_overrides(overrides)
    run = run_matching(
        locations, output_directory, label_paths or [], columns, alignment, settings, stages, rules_path
    )
    print_matching_summary(run)
    track_run(run, tracker, stages)
