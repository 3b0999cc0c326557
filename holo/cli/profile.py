"""`holo profile`."""

from pathlib import Path

import typer

from holo.cli.options import (
    IgnoreOption,
    OutputDirectoryOption,
    OverridesOption,
    QueryOption,
    SheetOption,
    TableArgument,
    TableNameOption,
    TypeOption,
    parse_assignments,
)
from holo.progress import StageTracker

app = typer.Typer()


@app.command("profile")
def profile_columns(
    table: TableArgument,
    output_directory: OutputDirectoryOption = Path("profile"),
    ignore: IgnoreOption = None,
    types: TypeOption = None,
    sheet: SheetOption = None,
    table_name: TableNameOption = None,
    query: QueryOption = None,
    assignments: OverridesOption = None,
) -> None:
    """Show each column's type, formats, units, placeholders and value clusters. It fits no model."""
    from holo.cli.output import escape_unprintable, print_notes
    from holo.io.columns import ColumnOptions
    from holo.io.sources import TableLocation
    from holo.normalization.hyperparameters import ProfileSettings
    from holo.normalization.mappings import MAPPINGS_FILE
    from holo.normalization.profile import format_column_profile, run_profile

    location = TableLocation(table, sheet, table_name, query)
    location.check_files()
    columns = ColumnOptions.from_arguments(ignore=ignore, types=parse_assignments(types, "--type"))
    settings = ProfileSettings().with_overrides(parse_assignments(assignments, "--set"))
    profile, run = run_profile(location, output_directory, columns, settings, StageTracker(True))
    for column in profile.columns:
        print(*map(escape_unprintable, format_column_profile(column)), sep="\n")
    print_notes(run)
    if len(profile.mappings):
        print(
            f"A ? marks a doubtful variant. Edit {run.get_path(MAPPINGS_FILE)}, and pass it to holo "
            "clean with --mappings"
        )
