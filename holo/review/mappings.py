"""The mappings file of a review, in the format that --mappings reads: one decision per distinct value."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.io.base import TableSource
from holo.normalization.mappings import read_mappings
from holo.review.labels import LabelFile, UndoCallback, check_storable
from holo.review.revisions import RevisionLog
from holo.review.run_directory import RunDirectory
from holo.supervision.inputs import read_named_tables
from holo.table.fingerprints import ROW_NOT_FOUND

_FIELDS = ["column", "observed", "expected"]


@dataclass(frozen=True)
class DistinctValues:
    """The distinct values of an input column. A code is an index into `texts`."""

    texts: pd.Series
    counts: np.ndarray  # [values] of cells
    codes: np.ndarray  # [rows]

    @classmethod
    def from_column(cls, column: pa.Array) -> Self:
        encoded = column.dictionary_encode()
        codes = encoded.indices.to_numpy().astype(np.int64)
        return cls(
            encoded.dictionary.to_pandas(), np.bincount(codes, minlength=len(encoded.dictionary)), codes
        )

    def find_codes(self, texts: pd.Series) -> np.ndarray:
        """Return the code of each of `texts`, or -1 if the column lacks it."""
        values = pa.array(self.texts, pa.large_string())
        return pc.index_in(pa.array(texts, values.type), values).fill_null(-1).to_numpy().astype(np.int64)


class MappingStore:
    """Validates value mappings and stores them. The id of a value is `code * column_count + column_index`."""

    def __init__(self, run_directory: RunDirectory, log: RevisionLog, source: TableSource) -> None:
        self._log, self._source, self._table = log, source, source.table
        self._column_count = len(self._table.column_names)
        self.get_values = cache(lambda name: DistinctValues.from_column(self._table.get_column(name)))
        self.file = LabelFile(run_directory, log, "review_mappings.csv", _FIELDS, self._compute_value_ids)
        self.external_paths: list[str] = []
        self._external_mappings = self.file.frame[:0]
        self._cached_lines: tuple[int, pd.DataFrame] | None = None  # with its revision

    def load_external_mappings(self, paths: Sequence[str]) -> None:
        """Read the run's --mappings files, other than the review's own."""
        self._cached_lines = None
        self.external_paths = [path for path in paths if Path(path) != self.file.path.resolve()]
        names = self._table.column_names
        lines = read_mappings(read_named_tables(self.external_paths, "mappings"), names, names)
        lines = lines.loc[lines["apply"], _FIELDS].astype(str)
        self._external_mappings = lines.set_axis(self._compute_value_ids(lines)).drop(
            ROW_NOT_FOUND, errors="ignore"
        )

    def get_mappings(self, column: str) -> pd.DataFrame:
        """Return the mappings of `column` by code: `expected`, and whether it `is_external`."""
        lines = self._get_lines()
        lines = lines[lines["column"] == column]
        return lines[["expected", "is_external"]].set_axis(lines.index // self._column_count)

    def map_texts(self, column: str, texts: pd.Series) -> pd.Series:
        """Apply the mappings of `column` to `texts`."""
        expected = self.get_mappings(column)["expected"]
        return expected.reindex(self.get_values(column).find_codes(texts)).set_axis(texts.index).fillna(texts)

    def map_suggestions(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Apply the mappings to the suggestions of `cells`, so that no repair restores a renamed value."""
        suggestions = cells["suggestion"].reset_index(drop=True)
        for column in self._get_lines()["column"].unique():
            is_selected = ((cells["column"] == column) & (cells["p_suggestion"] > 0)).to_numpy()
            suggestions[is_selected] = self.map_texts(column, suggestions[is_selected])
        return cells.assign(suggestion=suggestions.array)

    def list_mapped_cells(self) -> pd.Series:
        """Return the expected text of every cell whose value has a mapping, by cell id."""
        parts = [pd.Series(index=np.empty(0, np.int64), dtype=str)]
        for column in self._get_lines()["column"].unique():
            parts.append(self._expand_to_cells(column, self.get_mappings(column)["expected"]))
        return pd.concat(parts)

    def replace_mappings(self, column: str, codes: np.ndarray, expected: pd.Series) -> UndoCallback:
        """Replace the mappings of the values `codes` of `column` with `expected`, indexed by code."""
        mappings = self.get_mappings(column)
        external = mappings["expected"][mappings["is_external"] & mappings.index.isin(codes)]
        texts = self.get_values(column).texts
        for code in external.index[external != expected.reindex(external.index)][:1]:
            raise InputError(
                f"{' or '.join(Path(path).name for path in self.external_paths)} maps {texts[code]!r} to "
                f"{external[code]!r}. Edit the line in that file."
            )
        check_storable(self._source, self._expand_to_cells(column, expected))
        lines = pd.DataFrame({"column": column, "observed": texts[expected.index], "expected": expected})
        column_index = self._table.get_column_index(column)
        return self.file.replace_labels(
            codes * self._column_count + column_index,
            lines.set_axis(lines.index * self._column_count + column_index),
        )

    def _get_lines(self) -> pd.DataFrame:
        """Return the external mappings and then those of the review, by value id."""
        if not self._cached_lines or self._cached_lines[0] != self._log.revision:
            lines = pd.concat(
                [self._external_mappings.assign(is_external=True), self.file.frame.assign(is_external=False)]
            )
            self._cached_lines = self._log.revision, lines[~lines.index.duplicated()]
        return self._cached_lines[1]

    def _expand_to_cells(self, column: str, texts: pd.Series) -> pd.Series:
        """Convert `texts` by code of `column` to texts by cell id."""
        indices = texts.index.get_indexer(self.get_values(column).codes)
        rows = np.flatnonzero(indices >= 0)
        return texts.iloc[indices[rows]].set_axis(
            rows * self._column_count + self._table.get_column_index(column)
        )

    def _compute_value_ids(self, lines: pd.DataFrame) -> np.ndarray:
        value_ids = np.full(len(lines), ROW_NOT_FOUND)
        for column, indices in lines.groupby("column").indices.items():
            if column in self._table.column_names:
                codes = self.get_values(column).find_codes(lines["observed"].iloc[indices])
                column_index = self._table.get_column_index(column)
                value_ids[indices[codes >= 0]] = codes[codes >= 0] * self._column_count + column_index
        return value_ids
