"""Query a cleaned table under its posterior, and sample possible worlds as frames."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.io.columns import find_non_empty_rows
from holo.io.dataframes import read_frame
from holo.io.output_directory import stage_outputs
from holo.io.results import ResultDirectory, write_result_csv
from holo.io.sources import EXCEL_SUFFIXES
from holo.io.summary import MODEL_FILE, RunOutput, describe_input, describe_run, finish_run
from holo.progress import StageTracker
from holo.query.possible_worlds import PossibleWorldSampler
from holo.query.sql import QuerySamplingSettings, SelectQuery, aggregate_sample_results
from holo.rules.parser import parse_rules, read_rules_text
from holo.settings import RunSettings
from holo.table.dtypes import serialize_value
from holo.table.formats import ValueFormat, infer_value_format
from holo.table.strings import is_nonblank
from holo.table.table import Table

_POSTERIOR_COLUMNS = ["row", "column", "value", "probability"]
# A text column with at least this many distinct values per row is treated as an identifier.
_MAX_DONOR_DISTINCT_FRACTION = 0.5


@dataclass
class QuerySettings(RunSettings):
    query: QuerySamplingSettings = field(default_factory=QuerySamplingSettings)
    """Sampling of possible worlds and aggregation of their results."""


@dataclass(frozen=True)
class ProbabilisticTable:
    """A cleaned table and the posterior of its uncertain cells. Row indices refer to the input table."""

    table: Table
    posterior: pd.DataFrame
    cells: pd.DataFrame
    rules_text: str
    types: Mapping[str, str]
    dropped_rows: np.ndarray  # the rows that `table` lacks, ascending

    @classmethod
    def from_directory(cls, path: Path, types: Mapping[str, str]) -> tuple[Self, dict[str, Any]]:
        """Load the output directory of `holo clean`. Also return the table's description for summary.json."""
        directory = ResultDirectory(path)
        summary = directory.summary
        directory.check_command("cleaned" in summary and summary.get("command") != "score", "clean")
        location = directory.get_cleaned_location()
        source = location.read_source()
        posterior = directory.read_parquet("posterior.parquet", _POSTERIOR_COLUMNS)
        dropped_rows = np.zeros(0, int)
        if summary["counts"].get("dropped"):
            dropped_rows = directory.read_csv("dropped.csv").iloc[:, 0].to_numpy(int)
        if len(dropped_rows) and source.suffix in EXCEL_SUFFIXES:  # Excel keeps them as empty rows
            posterior, dropped_rows = posterior[~posterior["row"].isin(dropped_rows)], dropped_rows[:0]
        elif len(source.table) + len(dropped_rows) != summary["counts"]["rows"]:
            raise InputError(
                f"{location.address} has gained or lost rows since it was written. Run holo clean again."
            )
        for name in types:
            source.table.get_column_index(name)
        rules = read_rules_text(directory.get_path("rules.txt"))
        column_types = {**summary.get("types", {}), **types}
        table = cls(
            source.table, posterior, directory.read_csv("cells.csv"), rules, column_types, dropped_rows
        )
        return table, describe_input(location, source)

    def answer_query(self, sql: str, settings: QuerySettings, stages: StageTracker) -> pd.DataFrame:
        query = SelectQuery(sql)
        sampler = self._build_sampler(query.find_referenced_columns(self.table.column_names), settings)
        sample_count = settings.query.samples if len(sampler.row_indices) else 1
        tables = self._sample_typed_tables(sampler, sample_count, settings.seed, stages)
        return aggregate_sample_results(query, tables, sample_count, settings.query)

    def sample_frames(self, frame: Any, settings: QuerySettings) -> list[Any]:
        """Sample copies of the cleaned `frame`. A cell keeps its value if its dtype rejects the sample."""
        source, rng = read_frame(frame), np.random.default_rng(settings.seed)
        sampler = self._build_sampler(self.table.column_names, settings)
        sampled_edits = (sampler.to_edits(sampler.sample_codes(rng)) for _ in range(settings.query.samples))
        return list(map(source.apply_storable_edits, sampled_edits))

    @cached_property
    def _formats(self) -> dict[str, ValueFormat]:
        return {
            name: infer_value_format(self.table.get_column(name), self.types.get(name))
            for name in self.table.column_names
        }

    def _build_sampler(self, names: Sequence[str], settings: QuerySettings) -> PossibleWorldSampler:
        """Build a sampler for the uncertain cells in the columns `names`."""
        table, cell_key = self.table, ["row", "column"]
        is_sampled = self.posterior["column"].isin(names) & ~self.posterior["row"].isin(self.dropped_rows)
        posterior = self.posterior.loc[is_sampled, _POSTERIOR_COLUMNS]
        posterior = posterior.merge(
            self.cells[[*cell_key, "observed"]].astype({"row": int}), how="left", on=cell_key
        )
        posterior["row"] -= np.searchsorted(self.dropped_rows, posterior["row"])
        observed = posterior["observed"].to_numpy(object, copy=True)
        for name, indices in posterior.groupby("column").indices.items():
            unflagged_indices = indices[pd.isna(observed[indices])]
            observed[unflagged_indices] = (
                table.get_column(name).take(posterior["row"].to_numpy()[unflagged_indices]).to_pylist()
            )
        # Another row's category or number can replace an unknown value, but its identifier cannot.
        donor_columns = [
            name
            for name in self._formats
            if settings.query.unlisted == "borrow" and not self._is_identifier(name)
        ]
        rules = parse_rules(self.rules_text, table.column_names, "rules.txt").rules
        return PossibleWorldSampler(table, posterior.assign(observed=observed), rules, donor_columns)

    def _is_identifier(self, name: str) -> bool:
        if self._formats[name].kind != "text":
            return False
        distinct_count = pc.count_distinct(self.table.get_column(name)).as_py()
        return distinct_count >= _MAX_DONOR_DISTINCT_FRACTION * len(self.table)

    def _sample_typed_tables(
        self, sampler: PossibleWorldSampler, sample_count: int, seed: int, stages: StageTracker
    ) -> Iterator[pa.Table]:
        """Yield `sample_count` possible worlds as typed Arrow tables, without empty rows."""
        table, rows, rng = self.table, find_non_empty_rows(self.table), np.random.default_rng(seed)
        texts = (sampler.vocabularies.get(index, column) for index, column in enumerate(table.columns))
        typed_columns = list(map(_parse_column, texts, self._formats.values()))
        base_columns = [
            column if index in sampler.codes else column.take(rows)
            for index, column in enumerate(typed_columns)
        ]
        for _ in stages.track_progress("samples", range(sample_count)):
            sampled_codes, columns = sampler.sample_codes(rng), list(base_columns)
            for column, codes in sampler.codes.items():
                codes, in_column = codes.copy(), sampler.column_indices == column
                codes[sampler.row_indices[in_column]] = sampled_codes[in_column]
                columns[column] = typed_columns[column].take(codes[rows])
            yield pa.table(columns, list(table.column_names))


def build_query_overrides(
    samples: int | None, level: float | None, certain: bool, seed: int | None
) -> dict[str, Any]:
    """Map the arguments that were given to their dotted setting names."""
    overrides = {
        "query.samples": samples,
        "query.level": level,
        "query.certain": certain or None,
        "seed": seed,
    }
    return {name: value for name, value in overrides.items() if value is not None}


def run_query(
    result_directory: Path,
    sql: str,
    output_directory: Path | None,
    types: Mapping[str, str],
    settings: QuerySettings,
    stages: StageTracker,
) -> tuple[pd.DataFrame, RunOutput]:
    """Query the cleaned table in `result_directory`. Write no files if `output_directory` is None."""
    with stages.time_stage("read"):
        table, input_summary = ProbabilisticTable.from_directory(result_directory, types)
    with stages.time_stage("query"):
        answers = table.answer_query(sql, settings, stages)
    summary = {"command": "query", "input": input_summary, "sql": sql, "counts": {"answers": len(answers)}}
    if output_directory is None:
        summary |= describe_run(settings.to_flat_dict(), stages)
        return answers, RunOutput(result_directory, summary, {})
    with stage_outputs(
        output_directory, [], [output_directory / MODEL_FILE, output_directory / "posterior.parquet"]
    ) as staging:
        # A list or a struct would be written as a blank.
        texts = {
            name: column.map(serialize_value) if column.dtype == object else column
            for name, column in answers.items()
        }
        write_result_csv(pd.DataFrame(texts), staging / "answers.csv")
        return answers, finish_run(staging, output_directory, summary, settings, stages)


def _parse_column(texts: pa.Array, value_format: ValueFormat) -> pa.Array:
    """Convert `texts` to the type of `value_format`. Blank and unparsable values become null."""
    if value_format.kind == "text" or value_format.is_order_ambiguous:
        return pc.if_else(is_nonblank(texts), texts, None)
    numbers = value_format.parse_values(texts)
    is_unparsed = ~np.isfinite(numbers)
    numbers = np.where(is_unparsed, 0, numbers)
    is_integral = bool(((numbers % 1 == 0) & (np.abs(numbers) < 2.0**53)).all())
    if value_format.kind == "number":
        return pa.array(numbers.astype(np.int64) if is_integral else numbers, mask=is_unparsed)
    timestamps = pa.array((numbers * 86_400_000).round().astype(np.int64), pa.timestamp("ms"), is_unparsed)
    return timestamps.cast(pa.date32()) if is_integral else timestamps
