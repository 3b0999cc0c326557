"""Clean a Spark DataFrame. Tasks count and repair the rows, and the driver trains on a sample."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa
import torch
from pyspark import RDD
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema
from torch import Tensor

from holo.cleaning.artifacts import ResultTotals
from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.encoded_chunks import EncodedChunk, EncodedChunks
from holo.cleaning.encoding import TableEncoding
from holo.cleaning.fit import FitConfig, index_training_rows
from holo.cleaning.options import IN_MEMORY_FEATURES, CleaningOptions
from holo.cleaning.pipeline import clean_table
from holo.cleaning.result import CleaningResult
from holo.cleaning.score import BatchScorer
from holo.cleaning.training import fit_chunks
from holo.detection.custom import Detector
from holo.errors import InputError
from holo.inference.shards import InMemoryShards, Shard, ShardedTable, collect_rows
from holo.intension.cooccurrence import TrainingRowIndex, hash_code_rows
from holo.io.arrow import ArrowFrame
from holo.io.columns import ColumnNames
from holo.io.dataframes import read_frame
from holo.io.read_options import apply_encoding_argument
from holo.progress import StageTracker
from holo.rules.parser import RulesInput
from holo.rules.related import RelatedInput
from holo.spark.frames import (
    Chunk,
    IndexedFrame,
    cache_frame,
    cast_to_schema,
    check_limits,
    collect_arrow,
    materialize_frame,
    read_header,
    rename_by_position,
    spark_job_scope,
    to_spark_schema,
)
from holo.spark.scoring import Result, SparkResultSchema
from holo.spark.shards import SparkPartitions, SparkShards, cache_rdd
from holo.supervision.inputs import TableInputs
from holo.table.chunked_table import ChunkedTable, TextChunk
from holo.table.partitions import deserialize_part, serialize_part

# For a chunk that is one cell of a DataFrame. The JVM copies such a cell several times to pass it to an RDD.
_ROW_COMPRESSION = "zstd"


@apply_encoding_argument
def clean(
    frame: DataFrame,
    rules: RulesInput = None,
    *,
    labels: TableInputs = None,
    reference: TableInputs = None,
    related: RelatedInput = None,
    mappings: TableInputs = None,
    source: Any = None,
    detectors: Sequence[Detector | str] = (),
    dedupe: bool | None = None,
    key: ColumnNames = (),
    ignore: ColumnNames = (),
    read_only: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    method: str | None = None,
    min_confidence: float | None = None,
    flag_only: bool | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    max_counts: int = 5_000_000,
    encoding: str | None = None,
) -> Result:
    """Like `holo.clean`, with the same options and repairs.

    The driver holds up to `max_counts` co-occurrence counts. The rest stay distributed. A DataFrame in
    `labels`, `reference`, `related` or `mappings` is collected on the driver.
    """
    check_limits(max_counts=max_counts)
    labels, reference, mappings, related = map(_collect_frames, (labels, reference, mappings, related))
    options = CleaningOptions.from_arguments({**locals(), "device": "cpu"})
    header, stages = read_header(frame).table, StageTracker(progress)
    config, row_count = FitConfig(header, options), frame.count()
    if row_count and options.is_shardable:
        return _clean_on_cluster(frame, options, config, max_counts, stages)
    if (cell_count := row_count * len(header.column_names)) > config.settings.inference.memory_cells:
        raise InputError(
            f"A fit with {IN_MEMORY_FEATURES} runs on the driver, and {cell_count:,} cells are more than "
            "inference.memory_cells. Raise that setting, or fit on fewer rows with holo.clean and pass its "
            "result to holo.spark.score."
        )
    local_source = read_frame(collect_arrow(frame))
    result = clean_table(local_source, options, stages)
    return _to_spark_result(local_source.apply_edits(result.edits), result, frame)


def _collect_frames(inputs: Any) -> Any:
    """Return `inputs` with an Arrow table for each DataFrame, alone or in a list or mapping."""
    if isinstance(inputs, Mapping):
        return {name: _collect_frames(table) for name, table in inputs.items()}
    if isinstance(inputs, list | tuple):
        return list(map(_collect_frames, inputs))
    return collect_arrow(inputs) if isinstance(inputs, DataFrame) else inputs


def _clean_on_cluster(
    frame: DataFrame, options: CleaningOptions, config: FitConfig, max_counts: int, stages: StageTracker
) -> Result:
    """Fit on distributed shards and repair them. The result owns the caches that `save` needs."""
    with spark_job_scope() as cache_scope, ExitStack() as fit_scope:
        with stages.time_stage("read"):
            sources = cache_rdd(
                _partition_chunks(IndexedFrame.from_frame(frame, cache_scope), cache_scope), cache_scope
            )
            text_chunks = SparkPartitions.from_parts(sources.mapValues(_read_text_chunk), cache_scope)
            table = ChunkedTable(text_chunks, config.column_names)

        def build_shards(chunks: EncodedChunks, build_shard: Callable[[EncodedChunk], Shard]) -> SparkShards:
            assert isinstance(chunks, SparkPartitions)
            return SparkShards(
                cache_rdd(chunks.apply_function(build_shard), fit_scope), max_counts, fit_scope
            )

        fitted = fit_chunks(table, build_shards, options, config, stages)
        chunks, shards, chunk_scorer = fitted.chunks, fitted.fit.shards, fitted.chunk_scorer
        assert isinstance(chunks, SparkPartitions) and isinstance(shards, SparkShards)
        checkpoint, labelled_row_index = (
            chunk_scorer.checkpoint,
            _index_labelled_rows(shards, chunk_scorer.encoding),
        )
        empty_result = (
            BatchScorer(checkpoint, StageTracker(), config.detectors, chunk_scorer.scorer)
            .encode_batch(read_header(frame))
            .build_result()
        )
        result_schema = SparkResultSchema.from_empty_result(frame, empty_result)

        def repair_chunk(parts: tuple[tuple[bytes, bytes], Shard]) -> tuple[bytes]:
            (serialized_source, serialized_chunk), shard = parts
            source, chunk = _read_source(serialized_source), deserialize_part(serialized_chunk)
            task_scorer = chunk_scorer.with_checkpoint(
                _index_rows(checkpoint, InMemoryShards(shard), labelled_row_index)
            )
            result = task_scorer.score_chunk(source.source, chunk, StageTracker())
            packed = result_schema.pack_result(source, result, ResultTotals.from_result(result))
            return (serialize_part(packed, _ROW_COMPRESSION),)

        with stages.time_stage("score"):
            count = sources.getNumPartitions()
            parts = sources.join(chunks.serialized_parts, count).join(shards.partitions, count)
            pickled_results = shards.map_with_counts(parts, repair_chunk, cache_scope).values()
            scored = materialize_frame(
                frame.sparkSession.createDataFrame(pickled_results, "part binary").mapInArrow(
                    _unpickle_batches, result_schema.schema
                )
            )
        result_scope = fit_scope.pop_all()

    def collect_checkpoint() -> CleaningCheckpoint:
        assert shards.distributed_counts
        model = replace(checkpoint.model, cooccurrence=shards.distributed_counts.collect_counts())
        return _index_rows(
            replace(checkpoint, model=model), replace(shards, distributed_counts=None), labelled_row_index
        )

    result_scope.callback(scored.unpersist)
    totals = result_schema.sum_statistics(scored, ResultTotals.from_result(empty_result))
    return Result(
        *result_schema.unpack_frames(scored),
        [],
        fitted.notes,
        totals,
        checkpoint.rule_lines,
        collect_checkpoint,
        result_scope,
    )


def _index_labelled_rows(shards: SparkShards, encoding: TableEncoding) -> TrainingRowIndex | None:
    """Index the first row that equals each labelled row.

    Equal rows are counted alike unless a label tells them apart. Then the table's first one stands for all,
    which a task cannot tell from its own shard.
    """
    if not len(indices := torch.tensor(encoding.labels.entries[:, 0])):
        return None
    row_hashes = hash_code_rows(
        collect_rows(shards, lambda shard: torch.isin(shard.row_indices, indices)).codes
    )

    def select_first_rows(shard: Shard) -> Tensor:
        hashes = pd.Series(hash_code_rows(shard.codes).numpy())
        return torch.tensor((hashes.isin(row_hashes.numpy()) & ~hashes.duplicated()).to_numpy())

    rows = collect_rows(shards, select_first_rows)
    return TrainingRowIndex.from_codes(rows.codes, rows.counted_codes)


def _index_rows(
    checkpoint: CleaningCheckpoint, shards: ShardedTable, labelled_row_index: TrainingRowIndex | None
) -> CleaningCheckpoint:
    """Like `index_training_rows`, but the rows of `labelled_row_index` take precedence."""
    checkpoint = index_training_rows(checkpoint, shards)
    if labelled_row_index is None:
        return checkpoint
    row_index = labelled_row_index + checkpoint.model.training_row_index
    return replace(checkpoint, model=replace(checkpoint.model, training_row_index=row_index))


def _partition_chunks(table: IndexedFrame, cache_scope: ExitStack) -> RDD[tuple[int, bytes]]:
    """Return one serialized chunk per partition, keyed by its position in the table."""

    def pickle_chunks(chunks: Iterator[Chunk]) -> Iterator[pa.Table]:
        for chunk in chunks:
            part = serialize_part((chunk.row_indices, chunk.source.arrow_table), _ROW_COMPRESSION)
            yield pa.table({"first_row": chunk.row_indices[:1], "part": [part]})

    pickled_chunks = cache_frame(
        table.map_partitions(pickle_chunks, "first_row long, part binary"), cache_scope
    )
    first_rows = sorted(row[0] for row in pickled_chunks.select("first_row").collect())
    chunk_indices = {first_row: index for index, first_row in enumerate(first_rows)}
    return pickled_chunks.rdd.map(lambda row: (chunk_indices[row[0]], bytes(row[1]))).partitionBy(
        len(chunk_indices)
    )


def _read_source(serialized: bytes) -> Chunk:
    row_indices, arrow_table = deserialize_part(serialized)
    return Chunk(row_indices, ArrowFrame(arrow_table))


def _read_text_chunk(serialized: bytes) -> TextChunk:
    source = _read_source(serialized)
    return TextChunk(int(source.row_indices[0]), source.table)


def _unpickle_batches(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for part in batch["part"]:
            yield from deserialize_part(part.as_py()).to_batches()


def _to_spark_result(repaired: pa.Table, result: CleaningResult, frame: DataFrame) -> Result:
    """Convert the `result` of cleaning on the driver to DataFrames in the session of `frame`."""
    session, schema, checkpoint = frame.sparkSession, rename_by_position(frame).schema, result.checkpoint
    cell_table = pa.Table.from_pandas(result.cells, preserve_index=False)
    cell_schema = to_spark_schema(cell_table.schema)
    with spark_job_scope():
        table = session.createDataFrame(repaired.rename_columns(schema.names), schema)
        cells = session.createDataFrame(
            cast_to_schema(cell_table, cell_schema), from_arrow_schema(cell_schema)
        )
    return Result(
        table.toDF(*frame.columns),
        cells.toDF(*cell_table.column_names),
        [],
        result.notes,
        ResultTotals.from_result(result),
        checkpoint.rule_lines,
        lambda: checkpoint,
        ExitStack(),
    )
