"""Run a SELECT in a DuckDB without file or network access, and aggregate its results over possible worlds."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.errors import InputError
from holo.io.headers import deduplicate_column_names
from holo.query.lineage import SqlNode, iterate_nodes, trace_aggregates
from holo.settings import choice_field, fraction_field

_SANDBOX_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_external_access": False,
    "python_enable_replacements": False,  # otherwise a table name could resolve to a caller's variable
    "temp_directory": "",
    "threads": 1,  # makes floating-point sums and tie order deterministic
    "lock_configuration": True,
}
_SIMPLE_SOURCE_TYPES = ("BASE_TABLE", "SUBQUERY", "EMPTY")
_SYNTAX_HINT = 'The table is called t, and a column name with spaces takes "double quotes".'

MAX_RESULT_CELLS = 100_000_000  # in the results of all samples together


@dataclass
class QuerySamplingSettings:
    samples: int = 200
    """Number of possible worlds (clean tables) to sample."""
    level: float = fraction_field(0.9)
    """Coverage probability of the interval reported for each aggregate."""
    certain: bool = False
    """Return only the answers that occur in every sample."""
    unlisted: str = choice_field("borrow", "blank")
    """Value sampled when the true value is not among the candidates: `borrow` (another row's) or `blank`."""


class SelectQuery:
    """A validated SELECT statement over the table `t`."""

    def __init__(self, sql: str) -> None:
        import duckdb  # lazy, because every cleaning result imports this module

        self._sql, self.connection = sql, duckdb.connect(config=_SANDBOX_CONFIG)
        with _translate_errors():
            statements = self.connection.extract_statements(sql)
            (tree,) = self.connection.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0]
        if [statement.type for statement in statements] != [duckdb.StatementType.SELECT] or json.loads(tree)[
            "error"
        ]:
            raise InputError(
                "A query must be one SELECT, such as: SELECT city, count(*) FROM t GROUP BY city"
            )
        self._root: SqlNode = json.loads(tree)["statements"][0]["node"]

    @property
    def has_order_by(self) -> bool:
        return any(modifier["type"] == "ORDER_MODIFIER" for modifier in self._root["modifiers"])

    def find_referenced_columns(self, names: Sequence[str]) -> Sequence[str]:
        """Return the `names` that the result can depend on: all, unless every reference is explicit."""
        nodes = list(iterate_nodes(self._root))
        sources = [node["from_table"] for node in nodes if "from_table" in node]
        tables = {source.get(key, "").casefold() for source in sources for key in ("table_name", "alias")}
        # In city.upper(), the parser takes the column for a schema.
        identifiers = [
            node["column_names"][-1] if "column_names" in node else node.get("schema") for node in nodes
        ]
        referenced = {identifier.casefold() for identifier in identifiers if identifier}
        is_explicit = (
            all(
                source["type"] in _SIMPLE_SOURCE_TYPES and not source.get("column_name_alias")
                for source in sources
            )
            and not any(node.get("class") in ("STAR", "POSITIONAL_REFERENCE") for node in nodes)
            and referenced.isdisjoint(tables)  # a table name refers to its whole row
            and len(set(map(str.casefold, names))) == len(names)  # or DuckDB renames some
        )
        return [name for name in names if name.casefold() in referenced] if is_explicit else names

    def execute_on_table(self, table: pa.Table) -> pa.Table:
        with _translate_errors():
            self.connection.register("t", table)
            return pa.table(self.connection.sql(self._sql))

    def find_aggregate_columns(self, schema: pa.Schema, column_count: int) -> list[bool]:
        """Return whether each of the `column_count` result columns derives from an aggregate.

        `schema` is that of `t`. If the plan cannot be traced, no column is an aggregate, so whole rows are
        the answers.
        """
        import duckdb

        with _translate_errors(), duckdb.connect(config=_SANDBOX_CONFIG) as connection:
            connection.from_arrow(schema.empty_table()).create("t")  # an Arrow scan cannot be serialized
            [(plan,)] = connection.execute(
                "SELECT json_serialize_plan(?, optimize := false)", [self._sql]
            ).fetchall()
        with suppress(LookupError, ValueError):
            if len(flags := trace_aggregates(json.loads(plan)["plans"][0], {})) == column_count:
                return flags
        return [False] * column_count


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert DuckDB and Arrow errors to `InputError`."""
    import duckdb

    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        cause = " ".join(str(error).partition("\n\n")[0].split())[:400].rstrip(".")
        raise InputError(f"The query failed. {cause}{'.' * (cause[-1:] != '?')} {_SYNTAX_HINT}") from None


def aggregate_sample_results(
    query: SelectQuery, tables: Iterable[pa.Table], sample_count: int, settings: QuerySamplingSettings
) -> pd.DataFrame:
    """Run `query` on each of `tables`, and return every answer with its probability.

    An answer is a result row without its aggregates. Each aggregate gets a median and an interval.
    """
    sample_results = []
    for sample_index, table in enumerate(tables):
        result = query.execute_on_table(table)
        if len(result) * (result.num_columns + 2) * sample_count > MAX_RESULT_CELLS:
            raise InputError(
                f"The query returns {len(result):,} rows, too many for {sample_count:,} samples. "
                "Aggregate or filter them, or ask for fewer samples."
            )
        index_columns = [np.full(len(result), sample_index, np.int32), np.arange(len(result), dtype=np.int32)]
        # Keep user-defined names out of the generated SQL.
        internal_names = [f"c{index}" for index in range(result.num_columns)]
        sample_results.append(
            pa.table([*result.columns, *index_columns], [*internal_names, "world", "row_index"])
        )
    connection = query.connection
    connection.register("results", pa.concat_tables(sample_results))
    aggregate_flags = query.find_aggregate_columns(table.schema, result.num_columns)
    interval_columns = [
        name
        for name, is_aggregate, field in zip(internal_names, aggregate_flags, result.schema, strict=True)
        if is_aggregate and _supports_quantiles(field.type)
    ]
    keys = [name for name in internal_names if name not in interval_columns]
    duplicate_key_sql = (
        f"SELECT 1 FROM results GROUP BY {', '.join(['world', *keys])} HAVING count(*) > 1 LIMIT 1"
    )
    if interval_columns and connection.execute(duplicate_key_sql).fetchall():
        # Without unique keys, rows cannot be aligned across samples.
        keys, interval_columns = internal_names, []

    tail_probability, outputs, names = (1 - settings.level) / 2, [], []
    for name, display_name in zip(internal_names, result.column_names, strict=True):
        display_name = display_name.replace("count_star()", "count(*)")
        if name in interval_columns:
            for quantile in (0.5, tail_probability, 1 - tail_probability):
                outputs.append(f"quantile_disc({name}, {round(quantile, 12)})")
            names += [display_name, f"{display_name}_low", f"{display_name}_high"]
        else:
            outputs.append(name)
            names.append(display_name)
    order = ["avg(row_index)"] * query.has_order_by + ["count(DISTINCT world) DESC", *keys]
    min_world_count = sample_count if settings.certain else 1
    summary = connection.sql(
        f"SELECT {', '.join(outputs)}, count(DISTINCT world) / {sample_count} FROM results "
        f"GROUP BY ({', '.join(keys)}) HAVING count(DISTINCT world) >= {min_world_count} "
        f"ORDER BY {', '.join(order)}"
    )
    # Deduplicate with "probability" first, so that a result column of that name is the one renamed.
    probability_name, *names = deduplicate_column_names(["probability", *names])
    return _to_pandas(pa.table(summary).rename_columns([*names, probability_name]))


def _supports_quantiles(data_type: pa.DataType) -> bool:
    types = pa.types
    return any(
        predicate(data_type)
        for predicate in (types.is_integer, types.is_floating, types.is_decimal, types.is_temporal)
    )


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    """Convert to pandas. Cast decimals, which DuckDB returns for integer sums, to avoid the object dtype."""
    for index, field in enumerate(table.schema):
        if pa.types.is_decimal(field.type):
            floats = table[index].cast(pa.float64())
            fits_int64 = not field.type.scale and not (np.abs(floats.to_numpy()) >= 2.0**63).any()
            table = table.set_column(
                index, field.name, table[index].cast(pa.int64()) if fits_int64 else floats
            )
    try:
        return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(f"A value of the result cannot be shown ({error}). Cast it to VARCHAR.") from None
