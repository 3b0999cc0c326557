"""Open a table from a file path or a database URL. SQLAlchemy and openpyxl are imported on demand."""

import re
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from holo.errors import InputError
from holo.io.base import TableSource
from holo.io.csv import CsvSource
from holo.io.input_file import InputFile, check_input_file, resolve_input_file, translate_read_errors
from holo.io.json_file import JsonSource
from holo.io.parquet import ParquetSource
from holo.io.read_options import get_read_options

URL_REGEX = re.compile(r"[A-Za-z][\w+:]+:/")  # accepts one slash, because a Path drops the second
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods")
SQLITE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
UNSUPPORTED_SUFFIXES = (".numbers", ".pdf", ".xml", ".html", ".tar", ".tgz", ".zip", ".bz2", ".xz", ".zst")
SOURCE_CLASSES_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".pq"), ParquetSource),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JsonSource),
}
_NO_SHEETS_MESSAGE = "Only a workbook has sheets. Leave out --sheet."


def read_source(
    location: str | Path, *, sheet: str | None = None, table: str | None = None, query: str | None = None
) -> TableSource:
    """Read a file, or a table or query at a SQLAlchemy URL. The `header` read option does not apply."""
    return TableLocation(str(location), sheet, table, query, header=None).read_source()


def open_source(
    location: str | Path, *, sheet: str | None = None, table: str | None = None, query: str | None = None
) -> TableSource:
    """Like `read_source`, but the rows of delimited text and Parquet are not read yet."""
    return TableLocation(str(location), sheet, table, query, header=None).open_source()


def to_database_url(address: str) -> str | None:
    """Return the URL of `address` if it is a URL or a SQLite file, and None otherwise."""
    if URL_REGEX.match(address):
        return address
    return build_sqlite_url(Path(address)) if Path(address).suffix.lower() in SQLITE_SUFFIXES else None


def build_sqlite_url(path: Path) -> str:
    import sqlalchemy as sa  # slow to import, and most tables are files

    return sa.URL.create("sqlite", database=str(path)).render_as_string()  # escapes ? and %


def open_file(file: InputFile) -> TableSource:
    extension = file.suffix.removesuffix(".gz")
    if extension in UNSUPPORTED_SUFFIXES or (extension != file.suffix and extension in EXCEL_SUFFIXES):
        raise InputError(
            f"holo does not read {file.suffix} files. Unpack {file.display_name} or save it as .xlsx or CSV."
        )
    if extension in EXCEL_SUFFIXES:
        from holo.io.excel import ExcelSource

        return ExcelSource(file)
    if file.sheet is not None:
        raise InputError(_NO_SHEETS_MESSAGE)
    return SOURCE_CLASSES_BY_SUFFIX.get(extension, CsvSource)(file)


@dataclass(frozen=True)
class TableLocation:
    """A file or a database URL, and the part of it that holds the table."""

    address: str = field(repr=False)  # may hold a password
    sheet: str | None = None
    table: str | None = None
    query: str | None = None
    to_table: str | None = None  # a new table in the same database, for the result
    _: KW_ONLY
    encoding: str | None = field(default_factory=lambda: get_read_options().encoding)
    header: bool | None = field(default_factory=lambda: get_read_options().header)

    @property
    def files(self) -> list[Path]:
        """The file or directory that holds the table, unless it is on a server."""
        if not URL_REGEX.match(self.address):
            return [Path(self.address)]
        sqlite_url = re.match(r"sqlite(?:\+\w+)?:///(?:file:)?([^?]+)", self.address)
        return [Path(unquote(sqlite_url[1]))] if sqlite_url else []

    def check_files(self) -> None:
        if not URL_REGEX.match(self.address):
            check_input_file(Path(self.address))

    def read_source(self) -> TableSource:
        """Read the table, and check that `to_table` can be created."""
        source = self.open_source()
        if not source.table.column_names:
            raise InputError(f"{source.display_name} has no columns. Give a file that holds a table.")
        return source

    def open_source(self) -> TableSource:
        """Like `read_source`, but do not read the rows of a chunked file yet."""
        source = self._open_unchecked_source()
        if self.to_table is not None:
            source.check_new_table(self.to_table)
        return source

    def _open_unchecked_source(self) -> TableSource:
        if not (url := to_database_url(self.address)):
            self.check_files()
            with translate_read_errors(self.address):
                file = resolve_input_file(Path(self.address)).unpack()
                if file.suffix not in SQLITE_SUFFIXES:
                    if self.table is not None or self.query is not None:
                        raise InputError(
                            "Only a database has tables and queries. "
                            "Give its URL, or leave out --table and --query."
                        )
                    return open_file(
                        replace(file, encoding=self.encoding, header=self.header, sheet=self.sheet)
                    )
            if file.temporary_directory:
                raise InputError(
                    f"{file.display_name} holds a SQLite database. Save it as a file of its own."
                )
            url = build_sqlite_url(file.path)
        if self.sheet is not None:
            raise InputError(_NO_SHEETS_MESSAGE)
        from holo.io.database import DatabaseSource

        return DatabaseSource(url, self.table, self.query)
