"""Write the cleaned copy of a table and its result tables, and sum the counts for summary.json."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, Self

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pandas.api.types import is_numeric_dtype

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.result import CleaningResult
from holo.drift import ColumnDrift
from holo.io.base import ChunkedSource, ChunkWriter, TableSource
from holo.io.results import serialize_result_csv
from holo.progress import StageTracker
from holo.table.dtypes import TEXT_TYPE


@dataclass(frozen=True)
class ResultTotals:
    """The counts of a result. Add those of a table's chunks in row order to get those of the table."""

    counts: dict[str, int] = field(default_factory=dict)
    action_counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by column name and action
    labelled_rows: list[int] = field(default_factory=list)
    kind_counts: Counter[tuple[str, str, str]] = field(
        default_factory=Counter
    )  # by column name, kind and action

    @classmethod
    def from_result(cls, result: CleaningResult) -> Self:
        action_counts = result.cells.groupby(["column", "action"]).size().to_dict()
        kind_counts = result.cells.groupby(["column", "kind", "action"]).size().to_dict()
        return cls(result.counts, Counter(action_counts), result.labelled_rows, Counter(kind_counts))

    @property
    def row_count(self) -> int:
        return self.counts.get("rows", 0)

    def __add__(self, other: Self) -> "ResultTotals":
        counts = {name: self.counts.get(name, 0) + count for name, count in other.counts.items()}
        return ResultTotals(
            counts | {"columns": other.counts["columns"]},
            self.action_counts + other.action_counts,
            self.labelled_rows + [self.row_count + row for row in other.labelled_rows],
            self.kind_counts + other.kind_counts,
        )

    def to_summary(
        self, checkpoint: CleaningCheckpoint, drift: list[ColumnDrift], notes: list[str]
    ) -> dict[str, Any]:
        """Return the entries of summary.json that describe the table and its repairs."""
        formats = zip(checkpoint.modelled_names, checkpoint.model.vocabulary.formats, strict=False)
        problems: dict[str, dict[str, dict[str, int]]] = defaultdict(dict)
        for (name, kind, action), count in sorted(self.kind_counts.items()):
            problems[name].setdefault(kind, {"repaired": 0, "flagged": 0})[action] = count
        return {
            "keys": list(checkpoint.column_options.key_columns),
            "types": checkpoint.column_options.types,
            "counts": self.counts,
            "columns": {
                name: {
                    "type": value_format.kind,
                    **{action: self.action_counts[name, action] for action in ("repaired", "flagged")},
                    "problems": problems[name],
                }
                for name, value_format in formats
            },
            "labelled_rows": self.labelled_rows,
            "drift": list(map(asdict, drift)),
            "notes": notes,
        }


class ResultWriter(ExitStack):
    """A context manager that writes the result for a whole `source`, or for each of its chunks in order.

    It writes the repaired table to `cleaned_path`. In the same directory it writes cells.csv,
    detections.parquet and, with `include_posterior`, posterior.parquet.
    """

    def __init__(
        self, source: TableSource, cleaned_path: Path, stages: StageTracker, include_posterior: bool = False
    ) -> None:
        super().__init__()
        self.totals = ResultTotals()
        self._source, self._cleaned_path, self._stages = source, cleaned_path, stages
        self._include_posterior = include_posterior
        self._parquet_writers: dict[str, pq.ParquetWriter] = {}

    def write_result(self, result: CleaningResult) -> None:
        with self._stages.time_stage("decide"):
            edits = result.edits
        with self._stages.time_stage("detect"):
            detections = result.detections
        with self._stages.time_stage("write"):
            if result.source is self._source:
                self._source.write_copy(self._cleaned_path, edits)
            else:
                self._append_chunk(result.source, edits)
            self._cells_file.write(
                serialize_result_csv(self._offset_rows(result.cells), header=not self._parquet_writers)
            )
            self._append_parquet("detections.parquet", detections)
            if self._include_posterior:
                self._append_parquet("posterior.parquet", result.posterior)
            self.totals += ResultTotals.from_result(result)

    @cached_property
    def _append_chunk(self) -> ChunkWriter:
        assert isinstance(self._source, ChunkedSource)
        return self.enter_context(self._source.open_copy(self._cleaned_path))

    @cached_property
    def _cells_file(self) -> BinaryIO:
        return self.enter_context(self._cleaned_path.with_name("cells.csv").open("wb"))

    def _offset_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame.assign(row=frame["row"] + self.totals.row_count)

    def _append_parquet(self, file_name: str, frame: pd.DataFrame) -> None:
        columns = self._offset_rows(frame).items()
        table = pa.table(
            {
                name: pa.array(values, None if is_numeric_dtype(values) else TEXT_TYPE)
                for name, values in columns
            }
        )
        if file_name not in self._parquet_writers:
            writer = pq.ParquetWriter(self._cleaned_path.with_name(file_name), table.schema)
            self._parquet_writers[file_name] = self.enter_context(writer)
        self._parquet_writers[file_name].write_table(table)
