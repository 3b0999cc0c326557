"""Score a Spark DataFrame with a fitted model, which is broadcast to the executors."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from operator import add
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pyspark import Broadcast
from pyspark.sql import DataFrame
from pyspark.sql import functions as sql
from pyspark.sql.pandas.types import from_arrow_schema
from pyspark.sql.types import StructType

from holo.cleaning.artifacts import ResultTotals
from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cleaning.options import CleaningSettings, merge_overrides
from holo.cleaning.result import CleaningResult
from holo.cleaning.score import BatchScorer, DriftStatistics, score_batches
from holo.cleaning.table_evidence import (
    ChunkEvidence,
    ChunkSummary,
    Summarizer,
    collect_evidence,
    needs_table_evidence,
)
from holo.detection.custom import Detector
from holo.drift import ColumnDrift
from holo.errors import InputError
from holo.io.output_directory import write_atomically
from holo.progress import StageTracker
from holo.registry import split_names
from holo.spark.frames import (
    Chunk,
    IndexedFrame,
    cache_frame,
    cast_to_schema,
    make_positional_names,
    read_header,
    rename_by_position,
    spark_job_scope,
    to_spark_schema,
)
from holo.tensor_ops import resolve_device


@dataclass(frozen=True, repr=False)
class Result:
    """The result of `score` or `clean`. Public fields have the same meaning as in `holo.Result`."""

    table: DataFrame
    cells: DataFrame
    drift: list[ColumnDrift]
    notes: list[str]
    totals: ResultTotals
    rules: list[str]
    _collect_checkpoint: Callable[[], CleaningCheckpoint]
    _cache_scope: ExitStack

    @property
    def counts(self) -> dict[str, int]:
        return self.totals.counts

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model file. This collects all distributed counts on the driver."""
        write_atomically(Path(path), CLEANER_FORMAT.to_bytes(self._collect_checkpoint()))

    def unpersist(self) -> None:
        """Release Spark's cache. Reading `table` or `cells` afterwards recomputes them."""
        self._cache_scope.close()

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={count}' for name, count in self.counts.items())})"


@dataclass(frozen=True)
class SparkResultSchema:
    """A task's output: repaired rows with their flagged cells, and statistics on a chunk's first row.

    Statistics travel with the data because an accumulator would count a retried task twice.
    """

    column_names: list[str]
    cell_column_names: list[str]
    cell_schema: pa.Schema
    schema: StructType

    @classmethod
    def from_empty_result(cls, frame: DataFrame, empty_result: CleaningResult) -> Self:
        """Derive the schema from `frame` and the result of scoring zero rows."""
        cell_schema = to_spark_schema(pa.Schema.from_pandas(empty_result.cells, preserve_index=False))
        extra_fields = from_arrow_schema(
            pa.schema({"cells": pa.list_(pa.struct(cell_schema)), "statistics": pa.binary()})
        )
        return cls(
            frame.columns,
            list(empty_result.cells),
            cell_schema,
            StructType([*rename_by_position(frame).schema, *extra_fields]),
        )

    def pack_result(self, chunk: Chunk, result: CleaningResult, statistics: object) -> pa.Table:
        row_count, cells = len(chunk.row_indices), result.cells.sort_values("row", kind="stable")
        offsets = cells["row"].searchsorted(np.arange(row_count + 1)).astype(np.int32)
        cell_table = pa.Table.from_pandas(
            cells.assign(row=chunk.row_indices[cells["row"]]), preserve_index=False
        )
        cells_by_row = pa.ListArray.from_arrays(
            offsets, cast_to_schema(cell_table, self.cell_schema).to_struct_array().combine_chunks()
        )
        statistics_column = pa.concat_arrays(
            [pa.array([pickle.dumps(statistics)]), pa.nulls(row_count - 1, pa.binary())]
        )
        repaired = chunk.source.apply_edits(result.edits).rename_columns(
            make_positional_names(len(self.column_names))
        )
        return repaired.append_column("cells", cells_by_row).append_column("statistics", statistics_column)

    def sum_statistics[Statistics](self, scored: DataFrame, zero: Statistics) -> Statistics:
        return reduce(
            add,
            (pickle.loads(row.statistics) for row in scored.select("statistics").dropna().collect()),
            zero,
        )

    def unpack_frames(self, scored: DataFrame) -> tuple[DataFrame, DataFrame]:
        """Return the repaired table and its flagged cells."""
        table, cells = scored.drop("cells", "statistics"), scored.select(sql.inline("cells"))
        return table.toDF(*self.column_names), cells.toDF(*self.cell_column_names)


def score(
    model: Any,
    frame: DataFrame,
    *,
    detectors: Sequence[Detector | str] = (),
    min_confidence: float | None = None,
    flag_only: bool | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Repair `frame` with `model`: a model file's path, a fitted `Cleaner`, or the result of `clean`."""
    overrides = merge_overrides(settings, min_confidence, flag_only)
    detectors = [
        *(detectors or getattr(model, "detectors", ())),
        *split_names(overrides.get("detection.custom", "")),
    ]
    return score_frame(read_model(model, overrides), frame, detectors)


def read_model(model: Any, overrides: Mapping[str, Any]) -> CleaningCheckpoint:
    """Load `model` on the CPU and apply the scoring `overrides`. An object is first saved to a file."""
    if hasattr(model, "save"):
        with TemporaryDirectory() as directory:
            model.save(path := Path(directory, "model.holo"))
            return read_model(path, overrides)
    if not isinstance(model, str | PathLike) or not CLEANER_FORMAT.matches_file(Path(model)):
        raise InputError("Spark scores only with cleaning models. Pass the model.holo that holo clean wrote.")
    if overrides.get("device") == "cuda":
        raise InputError("device='cuda' is not supported: Spark tasks score on the CPU. Omit device.")
    # This registers the classes of realizer.custom and intension.custom, which reading the file requires.
    CleaningSettings().with_scoring_overrides(overrides)
    checkpoint = CLEANER_FORMAT.read_file(Path(model), resolve_device("cpu"))
    return replace(checkpoint, settings=checkpoint.settings.with_scoring_overrides(overrides))


def score_frame(
    checkpoint: CleaningCheckpoint, frame: DataFrame, detectors: Sequence[Detector | str]
) -> Result:
    """Score `frame` on the executors. Drift is computed from the summed statistics of all partitions."""
    batch_scorer = BatchScorer(checkpoint, StageTracker(), detectors)
    # This reports a missing column before any job starts.
    empty_batch = batch_scorer.encode_batch(read_header(frame))
    empty_result = empty_batch.build_result()
    result_schema = SparkResultSchema.from_empty_result(frame, empty_result)
    zero = _ChunkStatistics(empty_batch.measure_drift([]), ResultTotals.from_result(empty_result))
    broadcast_model = frame.sparkSession.sparkContext.broadcast(checkpoint)
    task = _ScoringTask(broadcast_model, batch_scorer.detectors, result_schema)
    with spark_job_scope() as input_cache, ExitStack() as output_cache:
        table = IndexedFrame.from_frame(frame, input_cache)
        if needs_table_evidence(checkpoint) and (row_count := table.frame.count()):
            task = replace(
                task, evidence=collect_evidence(checkpoint, row_count, partial(task.summarize_table, table))
            )
        batches = _SparkBatches(table, task, zero, output_cache)
        drift = score_batches(batches, batch_scorer)
        return Result(
            *result_schema.unpack_frames(batches.scored_frame),
            drift,
            batch_scorer.build_notes(table.column_names, drift) + task.evidence.notes,
            batches.totals,
            checkpoint.rule_lines,
            lambda: checkpoint,
            output_cache.pop_all(),
        )


@dataclass(frozen=True)
class _ChunkStatistics:
    drift_statistics: DriftStatistics
    totals: ResultTotals

    def __add__(self, other: Self) -> "_ChunkStatistics":
        return _ChunkStatistics(self.drift_statistics + other.drift_statistics, self.totals + other.totals)


@dataclass(frozen=True)
class _ScoringTask:
    """The work of one partition. It is pickled, so it must hold no DataFrame."""

    checkpoint: Broadcast[CleaningCheckpoint]
    detectors: Sequence[Detector]
    result_schema: SparkResultSchema
    drift: tuple[ColumnDrift, ...] = ()
    evidence: ChunkEvidence = field(default_factory=ChunkEvidence)

    def summarize_table(self, table: IndexedFrame, summarize: Summarizer) -> list[ChunkSummary]:
        def summarize_partition(chunks: Iterator[Chunk]) -> list[ChunkSummary]:
            batch_scorer = BatchScorer(self.checkpoint.value, StageTracker(), self.detectors)
            return summarize(batch_scorer, ((int(chunk.row_indices[0]), chunk.source) for chunk in chunks))

        return [
            summary for summaries in table.collect_partitions(summarize_partition) for summary in summaries
        ]

    def score_chunks(self, chunks: Iterator[Chunk]) -> Iterator[pa.Table]:
        batch_scorer = BatchScorer(self.checkpoint.value, StageTracker(), self.detectors)
        for chunk in chunks:
            batch = batch_scorer.encode_batch(chunk.source)
            result = self.evidence.apply_to_result(batch.build_result(self.drift), int(chunk.row_indices[0]))
            statistics = _ChunkStatistics(batch.measure_drift(self.drift), ResultTotals.from_result(result))
            yield self.result_schema.pack_result(chunk, result, statistics)


@dataclass
class _SparkBatches:
    """The `BatchProvider` for a DataFrame. Each pass is one Spark job, and the first assumes no drift."""

    table: IndexedFrame
    task: _ScoringTask
    zero: _ChunkStatistics  # of a table without rows
    output_cache: ExitStack
    scored_frame: DataFrame = field(init=False)
    totals: ResultTotals = field(init=False)

    def score_all(self, drift: Sequence[ColumnDrift] | None) -> DriftStatistics:
        self.output_cache.close()
        task = replace(self.task, drift=tuple(drift or ()))
        scored_frame = self.table.map_partitions(task.score_chunks, task.result_schema.schema)
        self.scored_frame = cache_frame(scored_frame, self.output_cache)
        statistics: _ChunkStatistics = task.result_schema.sum_statistics(self.scored_frame, self.zero)
        self.totals = statistics.totals
        return statistics.drift_statistics
