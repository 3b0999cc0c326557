"""The encoded chunks of a training table, and the passes that count and collect their rows."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from holo.table.chunked_table import select_index_range
from holo.table.partitions import Partitions, map_in_order


@dataclass(frozen=True)
class EncodedChunk:
    """The records and labelled rows of a `TextChunk`, as `[rows, columns]` codes.

    The encoded rows of all chunks are numbered consecutively. Those numbers are their *indices*.
    """

    first_row: int  # of the text chunk, in the table
    row_indices: np.ndarray  # [rows]: the row of the text chunk
    first_index: int
    observed_codes: np.ndarray
    codes: np.ndarray  # `observed_codes`, once normalized
    proposals: pd.DataFrame | None = None  # the result of `predict_errors` for `codes`

    @property
    def indices(self) -> np.ndarray:
        return np.arange(len(self.codes)) + self.first_index

    def select_local_rows(self, indices: np.ndarray) -> np.ndarray:
        """Return the rows of `codes` that have one of the ascending `indices`."""
        return select_index_range(indices, self.first_index, len(self.codes))


EncodedChunks = Partitions[EncodedChunk]


def number_rows(chunks: EncodedChunks, table_rows: np.ndarray) -> tuple[EncodedChunks, int, np.ndarray]:
    """Set each `first_index`. Also return the number of encoded rows, and the indices of `table_rows`."""
    distinct_rows, positions = np.unique(table_rows, return_inverse=True)

    def describe_chunk(chunk: EncodedChunk) -> tuple[int, int, np.ndarray]:
        is_selected = np.isin(chunk.row_indices + chunk.first_row, distinct_rows)
        return chunk.first_row, len(chunk.codes), np.flatnonzero(is_selected)

    first_rows, sizes, local_rows = zip(*map_in_order(chunks, describe_chunk), strict=True)
    *starts, row_count = np.cumsum([0, *sizes]).tolist()
    first_indices = dict(zip(first_rows, starts, strict=True))
    indices = np.concatenate([rows + start for rows, start in zip(local_rows, starts, strict=True)])
    chunks = chunks.map_parts(lambda chunk: replace(chunk, first_index=first_indices[chunk.first_row]))
    return chunks, row_count, indices[positions]


def count_codes(chunks: EncodedChunks, code_count: int) -> np.ndarray:
    """Return the `[codes]` number of cells with each code."""
    return chunks.map_sum(lambda chunk: np.bincount(chunk.codes.ravel(), minlength=code_count))


def collect_codes(chunks: EncodedChunks, indices: np.ndarray) -> np.ndarray:
    """Return the codes of the rows with the ascending `indices`. Indices past the last row are skipped."""
    return np.concatenate(map_in_order(chunks, lambda chunk: chunk.codes[chunk.select_local_rows(indices)]))


def collect_proposals(chunks: EncodedChunks, indices: np.ndarray) -> pd.DataFrame | None:
    """Return the proposals for the rows with the ascending `indices`, with `row` as a position in them."""

    def select_proposals(chunk: EncodedChunk) -> pd.DataFrame | None:
        if chunk.proposals is None:
            return None
        proposals = chunk.proposals[chunk.proposals["row"].isin(chunk.select_local_rows(indices))]
        return proposals.assign(row=indices.searchsorted(proposals["row"] + chunk.first_index))

    parts = map_in_order(chunks, select_proposals)
    return None if parts[0] is None else pd.concat(parts, ignore_index=True)
