"""`holo discover` and `holo check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from holo.cli.options import (
    DeviceOption,
    IgnoreOption,
    KeyOption,
    OutputDirectoryOption,
    OverridesOption,
    QueryOption,
    RelatedOption,
    SeedOption,
    SheetOption,
    TableArgument,
    TableNameOption,
    TrackOption,
    TypeOption,
    declare_option,
    parse_assignments,
    resolve_run_options,
    track_run,
)
from holo.progress import StageTracker

if TYPE_CHECKING:
    from holo.io.summary import RunOutput

app = typer.Typer()


@app.command("discover")
def discover_rules(
    table: TableArgument,
    output_directory: OutputDirectoryOption = Path("discovered"),
    rule_paths: Annotated[
        list[Path] | None,
        declare_option(
            "--rules",
            "FILE",
            "File of known rules. They are kept, and rules that they imply or turn off are not proposed. "
            "Repeatable.",
        ),
    ] = None,
    related_assignments: RelatedOption = None,
    key: KeyOption = None,
    ignore: IgnoreOption = None,
    types: TypeOption = None,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """Discover the rules that a table satisfies apart from noise."""
    from holo.io.columns import ColumnOptions
    from holo.io.sources import TableLocation

    stages, location = StageTracker(True), TableLocation(table, sheet, table_name, query)
    location.check_files()
    columns = ColumnOptions.from_arguments(key, ignore, types=parse_assignments(types, "--type"))
    with stages.time_stage("start"):
        from holo.discovery.api import DiscoverSettings, run_discover
        from holo.rules.related import RelatedTables

        overrides, tracker = resolve_run_options(
            DiscoverSettings(), assignments, {"seed": seed, "device": device}, track
        )
    settings = DiscoverSettings().with_overrides(overrides)
    related = RelatedTables.from_assignments(related_assignments)
    run = run_discover(location, output_directory, rule_paths or [], related, columns, settings, stages)
    lines = ["{rows:,} rows, {columns:,} columns: {rules:,} rules".format(**run.summary["counts"])]
    for rule in run.summary["rules"]:
        lines.append("  {rule}  # exceptions: {exceptions:,} of {support:,}".format(**rule))
    for use, verb in (("repair", "repaired"), ("impute", "imputed, with lower confidence,")):
        if names := [entry["column"] for entry in run.summary["predictable"] if entry["use"] == use]:
            lines.append(f"Can be {verb} from other columns: {', '.join(names)}")
    _print_summary(run, lines, f"The rules are in {run.get_path('rules.txt')}")
    track_run(run, tracker, stages)


@app.command("check")
def check_rules(
    table: TableArgument,
    rule_paths: Annotated[
        list[Path] | None,
        declare_option(
            "--rules",
            "FILE",
            "File of rules to check. Repeatable. Required, unless a database declares foreign keys.",
        ),
    ] = None,
    output_directory: OutputDirectoryOption = Path("checked"),
    tolerance: Annotated[
        str | None,
        declare_option(
            "--tolerance",
            "N|P%",
            "Exceptions allowed for a rule without its own tolerance: a row count or a percentage "
            "(default 0).",
        ),
    ] = None,
    related_assignments: RelatedOption = None,
    key: KeyOption = None,
    types: TypeOption = None,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    seed: SeedOption = None,
    device: DeviceOption = None,
    assignments: OverridesOption = None,
    track: TrackOption = False,
) -> None:
    """List the rows that violate rules. Exit with 1 if a rule has more exceptions than it tolerates."""
    from holo.io.columns import ColumnOptions
    from holo.io.sources import TableLocation

    stages, location = StageTracker(True), TableLocation(table, sheet, table_name, query)
    location.check_files()
    columns = ColumnOptions.from_arguments(key, types=parse_assignments(types, "--type"))
    with stages.time_stage("start"):
        from holo.rules.api import CheckSettings, run_check
        from holo.rules.related import RelatedTables

        option_overrides = {"seed": seed, "device": device, "tolerance": tolerance}
        overrides, tracker = resolve_run_options(CheckSettings(), assignments, option_overrides, track)
    settings = CheckSettings().with_overrides(overrides)
    related = RelatedTables.from_assignments(related_assignments)
    run = run_check(location, output_directory, rule_paths or [], related, columns, settings, stages)
    counts, lines = run.summary["counts"], []
    violated_rules = [rule for rule in run.summary["rules"] if rule["violations"]]
    for rule in violated_rules:
        details = "exceptions: {exceptions:,}, allowed: {allowed:,}, rows involved: {rows:,}".format(**rule)
        lines.append(f"{'tolerated' if rule['passed'] else 'FAILED':9} {rule['rule']}  # {details}")
    lines.append("{rows:,} rows, {rules:,} rules: {failed_rules:,} failed".format(**counts))
    _print_summary(
        run, lines, f"{counts['violating_rows']:,} violating rows are in {run.get_path('violations.csv')}"
    )
    track_run(run, tracker, stages)
    if not run.summary["passed"]:
        raise typer.Exit(1)


def _print_summary(run: "RunOutput", lines: list[str], last_line: str) -> None:
    from holo.cli.output import escape_unprintable, print_notes

    print("\n".join(map(escape_unprintable, lines)))
    print_notes(run)
    print(last_line)
