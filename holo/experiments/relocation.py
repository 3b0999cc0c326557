"""Update the absolute paths in a local MLflow store after its directory was moved or copied.

MLflow has no API that changes an artifact location, so this edits its SQLite database.
"""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

ARTIFACT_DIRECTORY = "artifacts"
_PATH_TAGS = "key IN ('checkpoint.path', 'best.out', 'sweep.folder')"
# The table, column and row filter of each stored path or file URI.
_PATH_COLUMNS = (
    ("experiments", "artifact_location", "true"),
    ("runs", "artifact_uri", "true"),
    ("logged_models", "artifact_location", "true"),
    ("model_versions", "source", "true"),
    ("model_versions", "storage_location", "true"),
    ("tags", "value", _PATH_TAGS),
)


def relocate_store(directory: Path) -> None:
    """Replace the former locations of `directory`, which contains mlflow.db, with the current one."""
    with closing(sqlite3.connect(directory / "mlflow.db", timeout=30)) as connection, connection:
        table_names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if not {"experiments", "runs"} <= table_names:
            return
        for former_directory in _find_former_directories(connection, directory):
            prefixes = [(former_directory.as_uri(), directory.as_uri()), (former_directory, directory)]
            for table, column, row_filter in _PATH_COLUMNS:
                if table in table_names:
                    connection.executemany(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE substr({column}, 1, length(:old) + 1) = :old || '/' AND {row_filter}",
                        [{"old": str(old), "new": str(new)} for old, new in prefixes],
                    )


def _find_former_directories(connection: sqlite3.Connection, directory: Path) -> set[Path]:
    """Return the other directories that the store records for runs whose artifacts are in `directory`."""
    runs = connection.execute(
        "SELECT artifact_location, run_uuid FROM experiments JOIN runs USING (experiment_id) "
        "WHERE artifact_location LIKE ? AND artifact_location != ?",
        [f"file:%/{ARTIFACT_DIRECTORY}", (directory / ARTIFACT_DIRECTORY).as_uri()],
    )
    return {
        Path(url2pathname(urlparse(location).path)).parent
        for location, run_id in runs
        if (directory / ARTIFACT_DIRECTORY / run_id).is_dir()
    } - {directory}
