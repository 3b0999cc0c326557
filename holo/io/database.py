"""Read a table or query from a SQL database and write new tables, with passwords redacted from errors."""

import json
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import quote_plus

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import sqlalchemy as sa

from holo.errors import InputError, suggest_name
from holo.io.base import TableSource
from holo.io.headers import build_table
from holo.io.postgres import TEXT_STYLE_STATEMENTS, PostgresType
from holo.io.redaction import SECRET_KEY_REGEX
from holo.table.dtypes import (
    CANONICAL_NUMBER_REGEX,
    TEXT_TYPE,
    UNREPRESENTABLE,
    UntypedColumn,
    parse_typed_value,
    to_arrow_array,
)
from holo.table.numbers import PLAIN_NUMBER_PATTERN
from holo.table.source_table import SourceColumn
from holo.table.table import (
    CellEdits,
    check_column_count,
    group_edits_by_column,
    group_edits_by_row,
    iterate_edits,
)

READ_ONLY_STATEMENTS = {"sqlite": "PRAGMA query_only = ON", "postgresql": "SET TRANSACTION READ ONLY"}
_BATCH_ROWS = 5000  # per INSERT, because PostgreSQL limits a statement to 1 GB


class Database:
    def __init__(self, location: str) -> None:
        self._url = url = _parse_url(location)
        secret_parameters = {
            key: values for key, values in url.normalized_query.items() if SECRET_KEY_REGEX.search(key)
        }
        self._secrets = [
            str(url.password or ""),
            *(value for values in secret_parameters.values() for value in values),
        ]
        redacted_url = url.update_query_dict(dict.fromkeys(secret_parameters, "***"))
        self.display_name = redacted_url.render_as_string().replace(quote_plus("***"), "***")
        self.backend = url.get_backend_name()
        self.path = _get_sqlite_path(url) if self.backend == "sqlite" else None

    def run_transaction[Result](self, operation: Callable[[sa.Connection], Result], remedy: str) -> Result:
        """Run `operation` in a transaction that is rolled back unless it commits. `remedy` ends any error."""
        try:
            with sa.create_engine(self._url, poolclass=sa.NullPool).connect() as connection:
                if self.backend == "sqlite":  # its driver would leave CREATE TABLE outside the transaction
                    connection.exec_driver_sql("BEGIN")
                return operation(connection)
        except InputError:
            raise
        except (ImportError, sa.exc.NoSuchModuleError) as error:
            cause = f"the database driver is missing ({error})"
            package = "holo-cleaning[postgres]" if self.backend == "postgresql" else "its SQLAlchemy driver"
            remedy = f"Check the start of the URL, or install {package}."
        except (sa.exc.SQLAlchemyError, ValueError, TypeError, OverflowError) as error:
            cause = str(getattr(error, "orig", error)).partition("\n")[0].rstrip(".")
        for secret in filter(None, self._secrets):
            cause = cause.replace(secret, "***")
        # Raised outside the handlers, so that the driver's error is not chained to it.
        raise InputError(f"{self.display_name}: {cause}. {remedy}")


class DatabaseSource(TableSource):
    """A table or a query result, read whole. A copy goes to a Parquet file or to a new table."""

    suffix = ".parquet"

    def __init__(self, location: str, table: str | None, query: str | None) -> None:
        if table and query:
            raise InputError("Both a table and a query are given. Choose --table or --query.")
        self.database = Database(location)
        self.display_name, self.path = self.database.display_name, self.database.path
        self.is_postgres = self.database.backend == "postgresql"
        self.table_name, self.query = table, (query or "").strip().rstrip(";")
        self.declared_types: list[Any] = []  # the type of each column, as far as it is known
        self.postgres_types: list[PostgresType] = []
        self._is_accepted: dict[tuple[int, str], bool] = {}  # PostgreSQL's answers, by column and text
        self.database.run_transaction(self._read_rows, "Check the URL and the table or query.")
        self._get_untyped_column = cache(
            lambda column: UntypedColumn(self.column_values[column], allow_floats=not self.is_postgres)
        )
        digest = sha256(json.dumps(self.table.column_names).encode())
        for column in self.table.columns:
            digest.update(json.dumps(column.to_pylist()).encode())
        self.sha256 = digest.hexdigest()

    def can_store(self, row: int, column: int, text: str) -> bool:
        return bool(
            self.get_storable_mask(CellEdits(np.array([row]), np.array([column]), np.array([text], object)))[
                0
            ]
        )

    def get_storable_mask(self, edits: CellEdits) -> np.ndarray:
        is_storable = np.array([self._can_declared_type_store(*edit) for edit in iterate_edits(edits)], bool)
        if not self.is_postgres:
            return is_storable
        rows_by_value = {
            (column, text): row for row, column, text in iterate_edits(edits.select_edits(is_storable))
        }

        def ask_server(connection: sa.Connection) -> None:
            self._begin_reading(connection)
            for column, text in rows_by_value.keys() - self._is_accepted.keys():
                value = self._get_untyped_column(column).parse_value(rows_by_value[column, text], text)
                self._is_accepted[column, text] = self.postgres_types[column].accepts_value(connection, value)

        if rows_by_value.keys() - self._is_accepted.keys():
            self.database.run_transaction(ask_server, "Check that the server is still running.")
        return is_storable & np.array(
            [self._is_accepted.get(edit[1:], False) for edit in iterate_edits(edits)], bool
        )

    def _can_declared_type_store(self, row: int, column: int, text: str) -> bool:
        untyped_column = self._get_untyped_column(column)
        value = untyped_column.parse_value(row, text)
        if (
            isinstance(value, str)
            and CANONICAL_NUMBER_REGEX.fullmatch(text.lstrip("0"))
            and untyped_column.observed_types != [TEXT_TYPE]
        ):
            return False  # SQLite would store 007 as 7
        # SQLite enforces no declared type.
        is_type_enforced = self.database.backend != "sqlite" and bool(text)
        return value is not UNREPRESENTABLE and (
            not is_type_enforced or _can_type_store(self.declared_types[column], value, text)
        )

    def get_typed_column(self, column: int) -> Any:
        values = self.column_values[column]
        is_inexact = self.is_postgres and not self.postgres_types[column].is_json
        is_inexact = is_inexact and self.postgres_types[column].needs_text_copy(values)
        return self.fetched_values[column] if is_inexact else values

    def write_copy(self, path: Path, edits: CellEdits) -> None:
        columns = list(map(to_arrow_array, self._build_edited_columns(edits)))
        pq.write_table(pa.table(columns, self.table.column_names), path)

    def check_new_table(self, name: str) -> None:
        def try_creating_table(connection: sa.Connection) -> None:
            _check_table_name(connection, name)
            if self.database.backend in READ_ONLY_STATEMENTS:  # other databases may commit it at once
                self._create_table(connection, name)

        self.database.run_transaction(try_creating_table, _build_creation_remedy(name))

    def write_table(self, name: str, edits: CellEdits) -> None:
        """Create a table with the source's column types and the edited rows, in one transaction."""

        def create_and_fill_table(connection: sa.Connection) -> None:
            _check_table_name(connection, name)
            self._create_table(connection, name)
            if len(self.table) > len(edits.dropped_rows):
                (self._insert_literals if self.is_postgres else self._insert_values)(connection, name, edits)
            connection.commit()

        self.database.run_transaction(create_and_fill_table, _build_creation_remedy(name))

    def _create_table(self, connection: sa.Connection, name: str) -> None:
        definition = self._build_table_definition(connection)
        connection.execute(_to_statement(f"CREATE TABLE {_quote_table_name(connection, name)} {definition}"))

    def _begin_reading(self, connection: sa.Connection) -> None:
        if self.database.backend in READ_ONLY_STATEMENTS:
            connection.exec_driver_sql(READ_ONLY_STATEMENTS[self.database.backend])
        for statement in TEXT_STYLE_STATEMENTS if self.is_postgres else ():
            connection.exec_driver_sql(statement)

    def _read_rows(self, connection: sa.Connection) -> None:
        self._begin_reading(connection)
        self.query = self.query or self._build_table_query(connection)
        header_query = f"SELECT * FROM ({self.query}\n) AS source LIMIT 0"
        result = connection.execute(_to_statement(header_query if self.is_postgres else self.query))
        self.column_names, descriptions = list(result.keys()), result.cursor.description
        check_column_count(len(self.column_names))
        self.declared_types = self.declared_types or list(map(_infer_declared_type, descriptions))
        if self.is_postgres:
            columns = self._read_postgres_columns(
                connection, [description[1] for description in descriptions]
            )
        else:
            self.column_values = self.fetched_values = _transpose_rows(result)
            columns = list(map(SourceColumn.from_values, self.column_values))
        self.table = build_table(self.column_names, columns)

    def _read_postgres_columns(self, connection: sa.Connection, type_oids: list[Any]) -> list[SourceColumn]:
        aliases = [f"c{column}" for column in range(len(type_oids))]
        source = f"({self.query}\n) AS source ({', '.join(aliases)})"
        type_names = connection.execute(
            _to_statement(
                f"SELECT {', '.join(f'format_type(pg_typeof({alias}), -1)' for alias in aliases)} "
                f"FROM (SELECT) AS one_row LEFT JOIN (SELECT * FROM {source} LIMIT 0) AS no_rows ON true"
            )
        ).one()
        self.postgres_types = list(map(PostgresType, type_oids, type_names))
        expressions = ", ".join(map(PostgresType.build_select_expression, self.postgres_types, aliases))
        # Row literals round-trip every type exactly, which Python values do not.
        result = connection.execute(
            _to_statement(f"SELECT {expressions}, CAST(ROW(source.*) AS text) FROM {source}")
        )
        *self.fetched_values, self.row_literals = _transpose_rows(result)
        self.column_values = list(map(PostgresType.parse_values, self.postgres_types, self.fetched_values))
        return [
            replace(column, version_1_texts=pc.utf8_slice_codeunits(column.texts, 0, 0))
            if column_type.was_read_as_blank
            else column
            for column_type, column in zip(
                self.postgres_types, map(SourceColumn.from_values, self.column_values), strict=True
            )
        ]

    def _build_table_query(self, connection: sa.Connection) -> str:
        self.table_name, columns, primary_key = inspect_table(connection, self.display_name, self.table_name)
        self.declared_types = list(columns.values())
        quoted_keys = ", ".join(_quote_identifier(connection, key) for key in primary_key)
        order_clause = f" ORDER BY {quoted_keys}" if primary_key else ""
        return f"SELECT * FROM {_quote_table_name(connection, self.table_name)}{order_clause}"

    def _build_table_definition(self, connection: sa.Connection) -> str:
        if self.database.backend != "sqlite":
            return f"AS SELECT * FROM ({self.query}\n) AS source WHERE 1 = 0"
        # CREATE TABLE AS would reduce DATE or VARCHAR(5) to a storage class.
        connection.execute(_to_statement(f"CREATE TEMP VIEW holo_source AS {self.query}"))
        parameters = {"name": split_qualified_name(connection, self.table_name or "holo_source")[1]}
        column_query = sa.text("SELECT name, type FROM pragma_table_xinfo(:name) WHERE hidden <> 1")
        columns = connection.execute(column_query, parameters).all()
        is_strict = connection.scalar(sa.text("SELECT strict FROM pragma_table_list(:name)"), parameters)
        connection.exec_driver_sql("DROP VIEW temp.holo_source")
        definitions = [
            _quote_identifier(connection, name)
            + (f" {type_name}" if is_strict or _keeps_values(type_name, values) else "")
            for (name, type_name), values in zip(columns, self.column_values, strict=True)
        ]
        return f"({', '.join(definitions)}){' STRICT' if is_strict else ''}"

    def _insert_literals(self, connection: sa.Connection, name: str, edits: CellEdits) -> None:
        """Insert into PostgreSQL from the row literals, with the edits merged in as JSON."""
        changes = ["{}"] * len(self.table)
        for row, texts in group_edits_by_row(edits).items():
            new_values = {
                self.column_names[column]: self._encode_json_member(row, column, text)
                for column, text in texts.items()
            }
            changes[row] = json.dumps(new_values)
        for style_statement in TEXT_STYLE_STATEMENTS:
            connection.exec_driver_sql(style_statement)
        # Without its schema, the row type of a table named `date` would be the built-in type.
        schema, table_name = split_qualified_name(connection, name)
        parts = schema or connection.scalar(sa.text("SELECT current_schema()")), table_name
        target = ".".join(_quote_identifier(connection, part) for part in parts).replace(":", r"\:")
        statement = (
            f"INSERT INTO {target} SELECT edited.* "
            "FROM unnest(CAST(:rows AS text[]), CAST(:changes AS text[])) AS given (literal, change), "
            f"jsonb_populate_record(CAST(literal AS {target}), CAST(change AS jsonb)) AS edited"
        )
        remaining_rows = edits.get_remaining_rows(len(changes)).tolist()
        for start in range(0, len(remaining_rows), _BATCH_ROWS):
            rows = remaining_rows[start : start + _BATCH_ROWS]
            parameters = {
                "rows": [self.row_literals[row] for row in rows],
                "changes": [changes[row] for row in rows],
            }
            connection.execute(sa.text(statement), parameters)

    def _encode_json_member(self, row: int, column: int, text: str) -> Any:
        value = self._get_untyped_column(column).parse_value(row, text)
        if value is UNREPRESENTABLE:
            return text
        return (
            value
            if self.postgres_types[column].is_json
            else self.postgres_types[column].format_literal(value)
        )

    def _insert_values(self, connection: sa.Connection, name: str, edits: CellEdits) -> None:
        keys = [f"value{column}" for column in range(len(self.column_names))]
        target = _quote_table_name(connection, name).replace(":", r"\:")
        rows = [
            dict(zip(keys, row, strict=True)) for row in zip(*self._build_edited_columns(edits), strict=True)
        ]
        connection.execute(sa.text(f"INSERT INTO {target} VALUES (:{', :'.join(keys)})"), rows)

    def _build_edited_columns(self, edits: CellEdits) -> list[list[Any]]:
        """Return the values for a copy, which are PostgreSQL's own texts where Python's would differ."""
        text_types = {
            column: column_type
            for column, column_type in enumerate(self.postgres_types)
            if column_type.needs_text_copy(self.column_values[column])
        }
        columns = [
            list(self.fetched_values[column] if column in text_types else values)
            for column, values in enumerate(self.column_values)
        ]
        for column, texts in group_edits_by_column(edits).items():
            for row, text in texts.items():
                value = self._get_untyped_column(column).parse_value(row, text)
                columns[column][row] = (
                    text_types[column].format_literal(value) if column in text_types else value
                )
        if not len(edits.dropped_rows):
            return columns
        remaining_rows = edits.get_remaining_rows(len(self.table)).tolist()
        return [[column[row] for row in remaining_rows] for column in columns]


def inspect_table(
    connection: sa.Connection, display_name: str, table_name: str | None
) -> tuple[str, dict[str, Any], list[str]]:
    """Return the name, declared column types and primary key of `table_name`, or of the only table."""
    inspector = sa.inspect(connection)
    table_names = inspector.get_table_names() + inspector.get_view_names()
    if not table_name and len(table_names) != 1:
        listed_names = ", ".join(table_names[:12]) or "none"
        raise InputError(
            f"Say what to read from {display_name} with --table or --query. Its tables: {listed_names}."
        )
    table_name = table_name or table_names[0]
    schema, name = split_qualified_name(connection, table_name)
    if not inspector.has_table(name, schema):
        remedy = suggest_name(name, table_names) if table_names else "It has no tables at all: check the URL."
        raise InputError(f"{display_name} has no table {table_name!r}. {remedy}")
    with warnings.catch_warnings(action="ignore"):  # about types that SQLAlchemy does not know
        columns = {column["name"]: column["type"] for column in inspector.get_columns(name, schema)}
    return table_name, columns, inspector.get_pk_constraint(name, schema)["constrained_columns"]


def _to_statement(statement: str) -> sa.TextClause:
    """Wrap SQL text so that no colon starts a bind parameter."""
    return sa.text(statement.replace(":", r"\:"))


def _quote_identifier(connection: sa.Connection, name: str) -> str:
    quoted = connection.dialect.identifier_preparer.quote_identifier(name)
    doubles_percent = "format" in connection.dialect.paramstyle  # sa.text would double them again
    return quoted.replace("%%", "%") if doubles_percent else quoted


def split_qualified_name(connection: sa.Connection, name: str) -> tuple[str | None, str]:
    """Split `name` into schema and table. A dot that follows no existing schema is part of the table name."""
    schema, _, table = name.partition(".")
    if table and schema in sa.inspect(connection).get_schema_names():
        return schema, table
    return None, name


def _quote_table_name(connection: sa.Connection, name: str) -> str:
    return ".".join(
        _quote_identifier(connection, part)
        for part in split_qualified_name(connection, name)
        if part is not None
    )


def _transpose_rows(result: sa.CursorResult[Any]) -> list[Sequence[Any]]:
    return list(zip(*result, strict=True)) or [()] * len(result.keys())


def _keeps_values(type_name: str, values: Sequence[Any]) -> bool:
    """Return whether the affinity of a SQLite type leaves `values` as they are.

    It may not for a STRICT table's ANY column or a compound query: '007' would become 7, or 7 become '7'.
    """
    if re.search("CHAR|CLOB|TEXT", type_name.upper()) and "INT" not in type_name.upper():
        return not any(isinstance(value, int | float) for value in values)
    if not type_name or "BLOB" in type_name.upper():
        return True
    return not any(
        isinstance(value, str) and re.fullmatch(PLAIN_NUMBER_PATTERN, value.strip()) for value in values
    )


def _build_creation_remedy(name: str) -> str:
    return f"Choose another --to-table, or check that you may create the table {name!r}."


def _check_table_name(connection: sa.Connection, name: str) -> None:
    schema, table = split_qualified_name(connection, name)
    if (
        connection.dialect.name == "postgresql"
        and len(table.encode()) > connection.dialect.max_identifier_length
    ):
        raise InputError(
            f"The table name {table!r} is longer than PostgreSQL's limit of "
            f"{connection.dialect.max_identifier_length} bytes. Choose a shorter --to-table."
        )
    if sa.inspect(connection).has_table(table, schema):
        raise InputError(f"The table {name!r} exists, and holo only writes new tables. Choose another name.")


def _infer_declared_type(description: Any) -> Any:
    """Derive the type of a query's column from the driver's cursor description."""
    length, _, precision, scale = description[2:6]
    return sa.Numeric(precision, scale) if precision and scale is not None else sa.String(length)


def _can_type_store(declared_type: Any, value: Any, text: str) -> bool:
    """Check lengths, ranges and precisions. PostgreSQL is asked about the rest."""
    if isinstance(declared_type, sa.Enum):
        return text in declared_type.enums
    if isinstance(value, str):
        return len(text) <= (getattr(declared_type, "length", None) or len(text)) and "\0" not in text
    if isinstance(declared_type, sa.Integer) and not isinstance(declared_type, sa.BigInteger):
        arrow_type = pa.int16() if isinstance(declared_type, sa.SmallInteger) else pa.int32()
    elif isinstance(declared_type, sa.REAL):
        arrow_type = pa.float32()
    elif (
        isinstance(declared_type, sa.Numeric) and declared_type.precision and declared_type.scale is not None
    ):
        arrow_type = pa.decimal256(min(declared_type.precision, 76), declared_type.scale)
    else:
        return True
    return parse_typed_value(text, arrow_type) is not UNREPRESENTABLE


def _parse_url(location: str) -> sa.URL:
    try:
        url = sa.make_url(re.sub("^postgres://", "postgresql://", location))
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # After an unescaped @ in a password, the remainder would be parsed as the host.
    if url is None or (url.password is not None and location.split(":", 2)[2].count("@") > 1):
        raise InputError(
            "The database URL is malformed. Write it as postgresql://user:password@host:port/database "
            "or sqlite:///path, with %40 for any @ in the password."
        )
    return url


def _get_sqlite_path(url: sa.URL) -> Path:
    path = Path((url.database or "").removeprefix("file:" if url.query.get("uri") else ""))
    if not path.is_file():
        raise InputError(f"The SQLite file {path} does not exist. An absolute path follows sqlite:////.")
    return path
