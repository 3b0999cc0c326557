"""Row identifiers that survive reordering. Label files store them, so the hash must never change."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from pandas.util import hash_array

from holo.table.source_table import to_version_1_table
from holo.table.table import Table

ROW_NOT_FOUND = -1
_FINGERPRINT_PATTERN = r"^r([0-9a-f]{16})(?:-([0-9a-f]{16}))?$"


def compute_fingerprints(table: Table, keys: Sequence[str], rows: np.ndarray) -> np.ndarray:
    """Return `r<hash of all cells>-<hash of keys>` for each of `rows`, without the second part if no `keys`.

    The prefix prevents a spreadsheet from converting it to a number.
    """
    column_groups = [table.column_names, keys] if keys else [table.column_names]
    hashes = zip(*(_hash_rows(table, names, rows).tolist() for names in column_groups), strict=True)
    return np.array(
        ["r" + "-".join(f"{value:016x}" for value in row_hashes) for row_hashes in hashes], object
    )


def locate_rows(table: Table, keys: Sequence[str], rows: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """Return the current index, or `ROW_NOT_FOUND`, of each row that had these indices and fingerprints.

    A row is matched by its cells, or else by its key if that is unique. Duplicate rows are matched in the
    order of their former indices.
    """
    queries = pd.DataFrame({"row": rows, "fingerprint": fingerprints})
    all_rows, unique_queries = np.arange(len(table)), queries.drop_duplicates().sort_values("row")
    query_cell_hashes, query_key_hashes = _parse_fingerprints(unique_queries["fingerprint"].to_numpy())
    cell_hashes = _hash_rows(table, table.column_names, all_rows)
    hashes_at_old_rows = pd.Series(cell_hashes).reindex(unique_queries["row"], fill_value=1)
    current_rows = np.where(hashes_at_old_rows == query_cell_hashes, unique_queries["row"], ROW_NOT_FOUND)

    has_moved = current_rows == ROW_NOT_FOUND
    unassigned_rows = all_rows[np.isin(cell_hashes, query_cell_hashes) & ~np.isin(all_rows, current_rows)]
    occurrences = _index_occurrences(cell_hashes[unassigned_rows])
    match_indices = occurrences.get_indexer(_index_occurrences(query_cell_hashes[has_moved]))
    current_rows[has_moved] = np.append(unassigned_rows, ROW_NOT_FOUND)[match_indices]
    if keys and (current_rows == ROW_NOT_FOUND).any():
        unique_key_hashes = pd.Series(_hash_rows(table, keys, all_rows)).drop_duplicates(keep=False)
        key_indices = pd.Index(unique_key_hashes).get_indexer(query_key_hashes)
        rows_by_key = np.append(unique_key_hashes.index, ROW_NOT_FOUND)[key_indices]
        current_rows = np.where(current_rows == ROW_NOT_FOUND, rows_by_key, current_rows)
    located = queries.merge(unique_queries.assign(current_row=current_rows), how="left")
    located_rows = located["current_row"].to_numpy(np.int64)
    if (located_rows == ROW_NOT_FOUND).any() and (earlier_table := to_version_1_table(table)) is not None:
        earlier_rows = locate_rows(earlier_table, keys, rows, fingerprints)
        return np.where(located_rows == ROW_NOT_FOUND, earlier_rows, located_rows)
    return located_rows


def find_candidate_rows(table: Table, keys: Sequence[str], fingerprints: np.ndarray) -> np.ndarray:
    """Return the ascending rows that `locate_rows` needs besides the former ones. `table` may be a chunk.

    Of the rows with one hash, that is one per fingerprint, and another to show that a key is not unique.
    """
    all_rows, parts = np.arange(len(table)), []
    for names, query_hashes in zip(
        (table.column_names, keys), _parse_fingerprints(fingerprints), strict=True
    ):
        hashes = pd.Series(_hash_rows(table, names, all_rows) if names else query_hashes[:0])
        hashes = hashes[hashes.isin(query_hashes)]
        max_occurrences = pd.Series(query_hashes).value_counts().reindex(hashes).to_numpy()
        parts.append(hashes.index[hashes.groupby(hashes).cumcount().to_numpy() <= max_occurrences])
    if (earlier_table := to_version_1_table(table)) is not None:
        parts.append(find_candidate_rows(earlier_table, keys, fingerprints))
    return np.unique(np.concatenate(parts))


def build_key_index(table: Table, keys: Sequence[str]) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([table.get_column(key).to_numpy(zero_copy_only=False) for key in keys])


def _parse_fingerprints(fingerprints: np.ndarray) -> list[np.ndarray]:
    """Return the cell hashes and the key hashes. A missing or malformed hash is 0."""
    hex_hashes = pd.Series(fingerprints).astype(str).str.strip().str.extract(_FINGERPRINT_PATTERN)
    return [
        np.array([int(digits, 16) for digits in hex_hashes[group].fillna("0")], np.uint64) for group in (0, 1)
    ]


def _hash_rows(table: Table, names: Sequence[str], rows: np.ndarray) -> np.ndarray:
    """Hash the columns `names` of each row, independently of the column order."""
    row_hashes = np.zeros(len(rows), np.uint64)
    for name, salt in zip(names, hash_array(np.array(names, object)), strict=True):
        cells = table.get_column(name).take(rows).dictionary_encode()
        value_hashes = hash_array(cells.dictionary.to_numpy(zero_copy_only=False), categorize=False)
        row_hashes += hash_array(value_hashes ^ salt)[cells.indices.to_numpy()]
    return row_hashes


def _index_occurrences(hashes: np.ndarray) -> pd.MultiIndex:
    """Pair each hash with its occurrence number, which makes duplicates unique."""
    return pd.MultiIndex.from_arrays([hashes, pd.Series(hashes).groupby(hashes).cumcount()])
