"""The data flow of cleaning and of scoring, for a table in memory and for a file read in chunks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate
from operator import add
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast
from zlib import crc32

import numpy as np
import pandas as pd
import torch

from holo.cleaning.artifacts import ResultTotals, ResultWriter
from holo.cleaning.encoded_chunks import EncodedChunk, EncodedChunks
from holo.cleaning.fit import FitConfig, index_training_rows
from holo.cleaning.options import CleaningOptions, CleaningSettings
from holo.cleaning.result import CleaningResult
from holo.cleaning.score import Batch, BatchScorer, DriftStatistics, read_chunks, score_batches
from holo.cleaning.table_evidence import ChunkEvidence, collect_evidence, needs_table_evidence
from holo.cleaning.training import fit_chunks
from holo.drift import ColumnDrift
from holo.errors import InputError
from holo.inference.shards import FileShards, InMemoryShards, Shard
from holo.io.base import ChunkedSource, EditableTable, prefetch_items
from holo.progress import StageTracker
from holo.table.chunked_table import ChunkedTable, build_text_chunks
from holo.table.partitions import FilePartitions
from holo.table.table import Table
from holo.tensor_ops import resolve_device, use_float32_default


@use_float32_default
@torch.inference_mode(False)  # tensors created in inference mode cannot be used for training
def clean_table(source: EditableTable, options: CleaningOptions, stages: StageTracker) -> CleaningResult:
    """Fit a model to a table in memory, and score the table as one batch."""
    # 1. Validate the options, encode the table with its labels and references, and fit the model.
    config = FitConfig(source.table, options)
    fitted = fit_chunks(ChunkedTable.from_table(source.table), _build_single_shard, options, config, stages)
    fit, chunk_scorer, [chunk] = fitted.fit, fitted.chunk_scorer, _iterate_chunks(fitted.chunks)

    # 2. Score every row. If the training sample is the whole table, the fit has already done so.
    if fit.is_sampled:
        chunk_scorer = chunk_scorer.with_checkpoint(index_training_rows(fit.checkpoint, fit.shards))
    result = replace(
        chunk_scorer.score_chunk(source, chunk, stages, fit), losses=fit.losses, notes=fitted.notes
    )
    if fitted.checkpoint_store:
        fitted.checkpoint_store.delete_checkpoint()

    # 3. Choose the repairs. The posterior method does so when the result's cells are first read.
    if config.settings.method.name == "posterior":
        return result
    with stages.time_stage("method"):
        return result.apply_repair_method()


@dataclass(frozen=True)
class CleanedFile:
    first_result: CleaningResult  # of the first chunk, with the losses and notes of the fit
    totals: ResultTotals
    mappings: pd.DataFrame  # `CleaningResult.mappings` of the whole table


def clean_file(
    source: ChunkedSource, cleaned_path: Path, options: CleaningOptions, stages: StageTracker
) -> CleanedFile:
    """Clean a file that exceeds memory, and write `cleaned_path` and the result tables in its directory."""
    settings = options.resolved_settings
    reader = _RepeatedReader(source, settings, stages)
    with stages.time_stage("read"):
        config = FitConfig(next(source.iterate_chunks(settings.inference.chunk_cells)).table, options)
    with TemporaryDirectory(dir=cleaned_path.parent) as chunk_directory:
        with TemporaryDirectory(dir=chunk_directory) as shard_directory:
            text_chunks = build_text_chunks(chunk.table for chunk in reader.read_chunks())
            table = ChunkedTable(
                FilePartitions.from_parts(text_chunks, Path(chunk_directory)), config.column_names
            )
            build_shards = partial(_write_shards, Path(shard_directory), resolve_device(settings.device))
            fitted = fit_chunks(table, build_shards, options, config, stages)
            chunk_scorer = fitted.chunk_scorer.with_checkpoint(
                index_training_rows(fitted.chunk_scorer.checkpoint, fitted.fit.shards)
            )
        chunks, losses, notes = _iterate_chunks(fitted.chunks), fitted.fit.losses, fitted.notes
        del fitted  # frees the predictions for the sample

        results = map(partial(chunk_scorer.score_chunk, stages=stages), reader.read_chunks(), chunks)
        with ResultWriter(source, cleaned_path, stages, include_posterior=True) as writer:
            writer.write_result(first_result := next(results))
            mappings = first_result.mappings
            for result in results:
                writer.write_result(result)
                # A result omits the lines that conflict with its own repairs.
                mappings = mappings.merge(result.mappings.drop_duplicates())
                del result  # frees its scores before the next chunk is scored
    note = (
        "Cleaned in chunks, so the report and the questions cover the first "
        f"{len(first_result.source.table):,} of {writer.totals.row_count:,} rows. cells.csv covers them all."
    )
    return CleanedFile(replace(first_result, losses=losses, notes=[*notes, note]), writer.totals, mappings)


@dataclass
class _RepeatedReader:
    """Reads a file in chunks more than once, and raises if it differs from the first time."""

    source: ChunkedSource
    settings: CleaningSettings
    stages: StageTracker
    checksums: list[int] = field(default_factory=list)  # by chunk

    def read_chunks(self) -> Iterator[EditableTable]:
        expected_checksums, self.checksums = self.checksums, []
        for chunk in read_chunks(self.source, self.settings, self.stages):
            self.checksums.append(_compute_checksum(chunk.table))
            self._check_checksums(expected_checksums[: len(self.checksums)])
            yield chunk
        self._check_checksums(expected_checksums)

    def _check_checksums(self, expected_checksums: list[int]) -> None:
        if expected_checksums and expected_checksums != self.checksums:
            raise InputError(
                f"{self.source.display_name} changed while it was being cleaned. "
                "Run again when nothing writes to it, or clean a copy."
            )


def _compute_checksum(table: Table) -> int:
    checksum = 0
    for column in filter(len, table.columns):
        _, offset_buffer, text_buffer = column.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[column.offset :][: len(column) + 1]
        checksum = crc32(np.diff(offsets).data, checksum)
        checksum = crc32(memoryview(text_buffer or b"")[offsets[0] : offsets[-1]], checksum)
    return checksum


def _iterate_chunks(chunks: EncodedChunks) -> Iterable[EncodedChunk]:
    """Return `chunks`, which are in memory or in files, in table order."""
    return cast(Iterable[EncodedChunk], chunks)


def _build_single_shard(
    chunks: EncodedChunks, build_shard: Callable[[EncodedChunk], Shard]
) -> InMemoryShards:
    [chunk] = _iterate_chunks(chunks)
    return InMemoryShards(build_shard(chunk))


def _write_shards(
    directory: Path, device: torch.device, chunks: EncodedChunks, build_shard: Callable[[EncodedChunk], Shard]
) -> FileShards:
    return FileShards.from_shards(map(build_shard, _iterate_chunks(chunks)), directory, device)


@use_float32_default
def score_table(
    source: EditableTable, batch_scorer: BatchScorer, should_adapt: bool = False
) -> CleaningResult:
    """Score a table in memory. With `should_adapt` and no drift, the result's model also counts its rows."""
    batch = batch_scorer.encode_batch(source)
    drift = score_batches(_SingleBatch(batch), batch_scorer)
    if should_adapt and not drift:
        batch.adapt_model()
    notes = batch_scorer.build_notes(source.table.column_names, drift, should_adapt)
    return replace(batch.build_result(drift), notes=notes)


def score_file(
    source: ChunkedSource, cleaned_path: Path, batch_scorer: BatchScorer
) -> tuple[ResultTotals, list[ColumnDrift], list[str]]:
    """Score a file in chunks, and write `cleaned_path` and the result tables in its directory.

    Returns:
        The totals, the drifted columns and the notes, which equal those of `score_table` for the whole file.
    """
    evidence = _collect_file_evidence(source, batch_scorer)
    batches = _FileBatches(source, cleaned_path, batch_scorer, evidence)
    drift = score_batches(batches, batch_scorer)
    return batches.totals, drift, batch_scorer.build_notes(batches.column_names, drift) + evidence.notes


def _collect_file_evidence(source: ChunkedSource, batch_scorer: BatchScorer) -> ChunkEvidence:
    checkpoint = batch_scorer.checkpoint
    if not needs_table_evidence(checkpoint):
        return ChunkEvidence()
    iterate_chunks = partial(read_chunks, source, checkpoint.settings, batch_scorer.stages)
    *first_rows, row_count = accumulate((len(chunk.table) for chunk in iterate_chunks()), initial=0)
    if len(first_rows) == 1:
        return ChunkEvidence()
    chunks = zip(first_rows, iterate_chunks(), strict=False)
    return collect_evidence(checkpoint, row_count, lambda summarize: summarize(batch_scorer, chunks))


@dataclass(frozen=True)
class _SingleBatch:
    """The `BatchProvider` for a table in memory. The batch caches its scores."""

    batch: Batch

    def score_all(self, drift: Sequence[ColumnDrift] | None) -> DriftStatistics:
        # Input statistics take time proportional to the vocabulary, and a few rows cannot drift.
        min_row_count = self.batch.checkpoint.settings.drift.hyperparameters.min_drifted_cells
        return self.batch.measure_drift(drift, include_inputs=len(self.batch.row_indices) >= min_row_count)


@dataclass
class _FileBatches:
    """The `BatchProvider` for a file. Each pass writes all outputs. The first chunk estimates the drift."""

    source: ChunkedSource
    cleaned_path: Path
    batch_scorer: BatchScorer
    evidence: ChunkEvidence
    column_names: tuple[str, ...] = ()
    totals: ResultTotals = field(default_factory=ResultTotals)

    def score_all(self, drift: Sequence[ColumnDrift] | None) -> DriftStatistics:
        batch_scorer, stages, statistics = self.batch_scorer, self.batch_scorer.stages, []
        anticipated: list[ColumnDrift] = []  # the first chunk's drift in its predictions

        chunks = read_chunks(self.source, batch_scorer.checkpoint.settings, stages)
        with (
            closing(prefetch_items(map(batch_scorer.encode_batch, chunks))) as batches,
            ResultWriter(self.source, self.cleaned_path, stages) as writer,
        ):
            for batch in batches:
                statistics.append(batch.measure_drift(drift))
                if drift is None:
                    drift = batch_scorer.find_input_drift(statistics[0].inputs)
                    anticipated = batch_scorer.find_prediction_drift(statistics[0])
                self.column_names, result = (
                    batch.source.table.column_names,
                    batch.build_result([*drift, *anticipated]),
                )
                writer.write_result(self.evidence.apply_to_result(result, writer.totals.row_count))
                del batch, result  # frees the scores before the next chunk is scored
        self.totals = writer.totals
        return replace(
            reduce(add, statistics), anticipated_columns=frozenset(entry.column for entry in anticipated)
        )
