"""What scoring one chunk needs to know about the others: the counts of orphan keys, and the histories."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.hashed_keys import restore_key_values
from holo.cleaning.result import CleaningResult
from holo.cleaning.score import BatchScorer
from holo.io.base import EditableTable
from holo.io.columns import check_required_columns
from holo.repair.constraints import TableEvidence
from holo.repair.temporal import HistoryAnalysis
from holo.table.chunked_table import ChunkedTable
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table


@dataclass(frozen=True)
class ChunkSummary:
    first_row: int
    orphan_counts: list[pd.Series]  # by foreign key
    # The preprocessed columns that histories read: their distinct values, which differ in number, and the
    # [encoded rows, columns] indices into those.
    history_values: Table
    history_indices: np.ndarray


# Applied to the scorer of a process and to some chunks, each with its first row.
Summarizer = Callable[[BatchScorer, Iterator[tuple[int, EditableTable]]], list[ChunkSummary]]


@dataclass(frozen=True)
class ChunkEvidence:
    """The evidence of a table that is scored in chunks. By default, each chunk is judged by itself."""

    table_evidence: TableEvidence | None = None
    first_indices: dict[int, int] = field(default_factory=dict)  # among the encoded rows, by first row
    notes: list[str] = field(default_factory=list)

    def apply_to_result(self, result: CleaningResult, first_row: int) -> CleaningResult:
        """Return the `result` of the chunk that starts at `first_row`, judged as part of the table."""
        if self.table_evidence is None:
            return result
        evidence = replace(self.table_evidence, first_index=self.first_indices[first_row])
        return replace(result, table_evidence=evidence)


def needs_table_evidence(checkpoint: CleaningCheckpoint) -> bool:
    return bool(checkpoint.constraints.foreign_keys or checkpoint.constraints.histories)


def collect_evidence(
    checkpoint: CleaningCheckpoint, row_count: int, map_chunks: Callable[[Summarizer], Iterable[ChunkSummary]]
) -> ChunkEvidence:
    """Summarize a table of `row_count` rows in one pass. `map_chunks` returns the summaries of all chunks."""
    constraints, notes = checkpoint.constraints, []
    history_names = {name for history in constraints.histories for name in history.column_names}
    if (cell_count := row_count * len(history_names)) > checkpoint.settings.inference.memory_cells:
        history_names = set()
        notes.append(
            f"Each chunk was judged without the histories in the others, since those have {cell_count:,} "
            "cells, more than inference.memory_cells. Raise that setting to judge them together."
        )
    if not (history_names or constraints.foreign_keys):
        return ChunkEvidence(notes=notes)
    # A key that a rule names is stored as a hash, which only the table's own values resolve.
    names = [
        name
        for name in checkpoint.modelled_names
        if name in history_names or (history_names and name in checkpoint.column_options.key_columns)
    ]
    summaries = sorted(
        map_chunks(lambda scorer, chunks: [_summarize_chunk(scorer, *chunk, names) for chunk in chunks]),
        key=lambda summary: summary.first_row,
    )
    orphan_counts = [
        pd.concat(parts).groupby(level=0, sort=False).sum()
        for parts in zip(*(summary.orphan_counts for summary in summaries), strict=True)
    ]
    starts = np.cumsum([0, *(len(summary.history_indices) for summary in summaries)]).tolist()
    return ChunkEvidence(
        TableEvidence(orphan_counts, _analyze_histories(checkpoint, summaries) if names else []),
        {summary.first_row: start for summary, start in zip(summaries, starts, strict=False)},
        notes,
    )


def _summarize_chunk(
    batch_scorer: BatchScorer, first_row: int, source: EditableTable, names: Sequence[str]
) -> ChunkSummary:
    constraints, table = batch_scorer.checkpoint.constraints, ChunkedTable.from_table(source.table)
    check_required_columns(source.table, batch_scorer.checkpoint.modelled_names)
    orphan_counts = [key.count_orphans(table, constraints.types) for key in constraints.foreign_keys]
    if not names:
        return ChunkSummary(first_row, orphan_counts, Table((), ()), np.empty((0, 0), np.int32))
    preprocessed = batch_scorer.encode_batch(source).preprocessed
    vocabulary = preprocessed.vocabulary
    codes = preprocessed.codes[:, list(map(vocabulary.column_names.index, names))].cpu().numpy()
    indices, distinct_codes = zip(*map(pd.factorize, codes.T), strict=True)
    values = tuple(pa.array(vocabulary.texts[column_codes], TEXT_TYPE) for column_codes in distinct_codes)
    return ChunkSummary(
        first_row, orphan_counts, Table(tuple(names), values), np.stack(indices, 1).astype(np.int32)
    )


def _analyze_histories(
    checkpoint: CleaningCheckpoint, summaries: Sequence[ChunkSummary]
) -> list[HistoryAnalysis]:
    """Encode the values of all chunks in one vocabulary, and analyze each history with its training rows."""
    vocabulary, constraints, parts = checkpoint.model.vocabulary, checkpoint.constraints, []
    names = summaries[0].history_values.column_names
    columns = list(map(vocabulary.column_names.index, names))
    for summary in summaries:
        vocabulary = restore_key_values(vocabulary, checkpoint, summary.history_values)
        vocabulary, value_codes = vocabulary.encode_columns(
            dict(zip(columns, summary.history_values.columns, strict=True))
        )
        column_codes = map(np.take, value_codes.values(), summary.history_indices.T)
        parts.append(np.stack(list(column_codes), 1).astype(np.int32))
    codes, params = np.concatenate(parts), checkpoint.settings.constraints.hyperparameters.temporal
    return [
        history.analyze_new_rows(
            vocabulary, codes[:, list(map(names.index, history.column_names))], constraints.types, params
        )
        for history in constraints.histories
    ]
