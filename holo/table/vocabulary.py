"""Integer codes for the distinct values of a table, on which all models operate."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.table.formats import ValueFormat, infer_value_format
from holo.table.strings import is_nonblank
from holo.table.table import Table

NULL_CODE = -1  # sentinel for a missing or unknown value
UNSEEN_CODE = -2  # sentinel for a value that differs from all values in the vocabulary
_MAX_RECENT_VALUES = 1024  # that can be appended before an array is copied or an index is rebuilt
_MAX_SCANNED_RATIO = 16  # of known to requested texts, up to which a scan is faster than a hash table
_MAX_SCANNED_BYTES = 48  # per text; a scan needs a copy of the known texts
_MIN_THREADED_ROWS = 20_000
_BLOCK_ROWS = 4096  # of the code matrix, which fit in the CPU cache


@dataclass
class _KnownTexts:
    """The distinct texts of a column, with lookup structures that are built on first use."""

    texts: np.ndarray

    @cached_property
    def index(self) -> pd.Index:
        return pd.Index(self.texts, object)

    @cached_property
    def array(self) -> pa.Array:
        return pa.array(self.texts, pa.large_string())

    def find_indices(self, texts: pa.Array) -> np.ndarray:
        """Return the index of each of the distinct `texts`, or -1."""
        if not len(self.texts):
            return np.full(len(texts), -1)
        if len(self.texts) > _MAX_SCANNED_RATIO * len(texts) or texts.nbytes > _MAX_SCANNED_BYTES * len(
            texts
        ):
            return self.index.get_indexer(pd.Index(texts.to_numpy(zero_copy_only=False), object))
        indices = np.full(len(texts) + 1, -1)
        indices[pc.index_in(self.array, texts).fill_null(-1).to_numpy()] = np.arange(len(self.texts))
        return indices[:-1]


@dataclass(frozen=True)
class _TextIndex:
    """The codes of one column's texts. Extensions of a vocabulary share `known`."""

    known: _KnownTexts
    codes: np.ndarray  # of `known`
    recent_codes: dict[str, int] = field(default_factory=dict)  # of the texts that were appended later

    def encode_cells(self, cells: pa.Array) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """Return the distinct texts, their codes or `NULL_CODE`, and the index of each cell's text."""
        if len(cells) == 1 and not pa.types.is_dictionary(cells.type):  # ten times faster for a single row
            text, index = cells[0].as_py(), self.known.index
            code = (
                self.codes[index.get_loc(text)] if text in index else self.recent_codes.get(text, NULL_CODE)
            )
            return cells, np.array([code]), np.zeros(1, int)
        encoded = cells.dictionary_encode()
        indices = self.known.find_indices(encoded.dictionary)
        codes = np.full(len(indices), NULL_CODE)
        codes[indices >= 0] = self.codes[indices[indices >= 0]]
        if self.recent_codes and len(misses := np.flatnonzero(indices < 0)):
            recent = _KnownTexts(np.array(list(self.recent_codes), object))
            recent_indices = recent.find_indices(encoded.dictionary.take(misses))
            codes[misses] = np.array([*self.recent_codes.values(), NULL_CODE])[recent_indices]
        return encoded.dictionary, codes, encoded.indices.to_numpy()


@dataclass
class _LookupCache:
    """Lookup structures that are derived from a vocabulary on first use."""

    is_blank: np.ndarray | None = None
    codes_by_column: list[np.ndarray] | None = None
    text_indexes: dict[int, _TextIndex] = field(default_factory=dict)  # by column
    # The longer arrays of which the vocabulary's are prefixes. Its first extension takes and fills them.
    spare_buffers: dict[str, np.ndarray] = field(default_factory=dict)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _LookupCache, ()  # a pickle would otherwise hold each array twice


@dataclass(frozen=True)
class Vocabulary:
    """Maps each code to one exact text in one column."""

    column_names: tuple[str, ...]
    formats: tuple[ValueFormat, ...]  # by column
    texts: np.ndarray  # `[codes]`, of str objects
    column_indices: np.ndarray  # `[codes]`, the column of each code
    numbers: np.ndarray  # `[codes]`, the number, or days since 1970 in a date column; NaN if unparsable

    @classmethod
    def from_columns(
        cls, names: Sequence[str], formats: Sequence[ValueFormat], values: Iterable[pa.Array] = ()
    ) -> "Vocabulary":
        empty = cls(tuple(names), tuple(formats), np.empty(0, object), np.empty(0, np.int64), np.empty(0))
        return empty.encode_columns(dict(enumerate(values)))[0]

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def is_blank(self) -> np.ndarray:
        """Whether each text is empty or whitespace, `[codes]`."""
        if self._cache.is_blank is None:
            self._cache.is_blank = ~is_nonblank(pa.array(self.texts, pa.large_string()))
        return self._cache.is_blank

    @property
    def codes_by_column(self) -> list[np.ndarray]:
        """The ascending codes of each column."""
        if self._cache.codes_by_column is None:
            ends = np.bincount(self.column_indices, minlength=len(self.column_names)).cumsum()
            self._cache.codes_by_column = np.split(np.argsort(self.column_indices, kind="stable"), ends)[:-1]
        return self._cache.codes_by_column

    def encode_columns(self, texts: Mapping[int, pa.Array]) -> tuple["Vocabulary", dict[int, np.ndarray]]:
        """Return the extended vocabulary and the codes of `texts`, which maps column indices to cells.

        Known values keep their codes, and new values get the next free ones.
        """
        indexes = {column: self._get_text_index(column) for column in texts}
        lookups = map_columns(
            lambda column: indexes[column].encode_cells(texts[column]),
            texts,
            max(map(len, texts.values()), default=0),
        )
        codes, new_texts, code_count = {}, {}, len(self)
        for column, (distinct_texts, distinct_codes, cell_indices) in zip(texts, lookups, strict=True):
            if new_count := np.count_nonzero(is_new := distinct_codes == NULL_CODE):
                distinct_codes[is_new] = np.arange(code_count, code_count + new_count)
                new_texts[column] = distinct_texts if is_new.all() else distinct_texts.filter(is_new)
                code_count += new_count
            codes[column] = distinct_codes[cell_indices]
        return self._append_texts(new_texts) if new_texts else self, codes

    def _get_text_index(self, column: int) -> _TextIndex:
        if column not in self._cache.text_indexes:
            codes = self.codes_by_column[column]
            self._cache.text_indexes[column] = _TextIndex(_KnownTexts(self.texts[codes]), codes)
        return self._cache.text_indexes[column]

    @cached_property
    def _cache(self) -> _LookupCache:
        return _LookupCache()

    def _append_texts(self, new_texts: dict[int, pa.Array]) -> "Vocabulary":
        """Add `new_texts`, by column. The cache is extended, not rebuilt, so a small batch is cheap."""
        texts, counts = pa.concat_arrays(list(new_texts.values())), list(map(len, new_texts.values()))
        columns = np.repeat(list(new_texts), counts)
        additions = {
            "texts": texts.to_numpy(zero_copy_only=False),
            "column_indices": columns,
            "numbers": self._parse_texts(new_texts),
            "is_blank": ~is_nonblank(texts),
        }
        cache, length = _LookupCache(), len(self) + len(texts)
        arrays = {}
        for name, addition in additions.items():
            buffer = self._cache.spare_buffers.pop(name, None)
            if buffer is None or len(buffer) < length:
                buffer = np.empty(length + _MAX_RECENT_VALUES, addition.dtype)
                buffer[: len(self)] = getattr(self, name)
            buffer[len(self) : length] = addition
            arrays[name], cache.spare_buffers[name] = buffer[:length], buffer
        cache.is_blank = arrays.pop("is_blank")
        cache.codes_by_column, cache.text_indexes = list(self.codes_by_column), dict(self._cache.text_indexes)
        start = len(self)
        for column, count in zip(new_texts, counts, strict=True):
            codes, start = range(start, start + count), start + count
            cache.codes_by_column[column] = np.append(
                cache.codes_by_column[column], np.arange(codes.start, codes.stop)
            )
            index = cache.text_indexes.pop(column)
            if len(index.recent_codes) + count <= _MAX_RECENT_VALUES:
                added_codes = dict(zip(arrays["texts"][codes.start : codes.stop], codes, strict=True))
                cache.text_indexes[column] = replace(index, recent_codes=index.recent_codes | added_codes)
        extended = Vocabulary(self.column_names, self.formats, **arrays)
        object.__setattr__(extended, "_cache", cache)
        return extended

    def _parse_texts(self, texts: dict[int, pa.Array]) -> np.ndarray:
        """Return the numbers of `texts`, by column, in one array, with one parser call per format."""
        columns_by_format = defaultdict(list)
        for column in texts:
            columns_by_format[self.formats[column]].append(column)
        numbers: dict[int, np.ndarray] = {}
        for value_format, columns in columns_by_format.items():
            parsed = value_format.parse_values(pa.concat_arrays([texts[column] for column in columns]))
            ends = list(accumulate(len(texts[column]) for column in columns))
            numbers |= dict(zip(columns, np.split(parsed, ends), strict=False))
        return np.concatenate([numbers[column] for column in texts])

    def encode_table(self, table: Table) -> tuple["Vocabulary", np.ndarray]:
        """Return the extended vocabulary and the codes of `table`, `[rows, columns]`."""
        extended, codes = self.encode_columns(
            dict(enumerate(table.select_columns(self.column_names).columns))
        )
        matrix = np.empty((len(table), len(self.column_names)), np.int64)
        for start in range(0, len(table), _BLOCK_ROWS):
            for column, column_codes in codes.items():
                matrix[start : start + _BLOCK_ROWS, column] = column_codes[start : start + _BLOCK_ROWS]
        return extended, matrix


def build_vocabulary(table: Table, kinds: Mapping[str, str] | None = None) -> tuple[Vocabulary, np.ndarray]:
    """Infer the column formats and encode `table`. `kinds` fixes the type of some columns, by name."""
    explicit_kinds = kinds or {}
    columns = map_columns(pc.dictionary_encode, table.columns, len(table))
    formats = list(map(infer_value_format, columns, map(explicit_kinds.get, table.column_names)))
    vocabulary = Vocabulary.from_columns(table.column_names, formats)
    return vocabulary.encode_table(Table(table.column_names, tuple(columns)))


def map_columns[Column, Result](
    function: Callable[[Column], Result], columns: Iterable[Column], row_count: int
) -> list[Result]:
    """Apply `function`, which spends its time in Arrow or NumPy, in threads if the columns are long."""
    if row_count < _MIN_THREADED_ROWS:
        return list(map(function, columns))
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        return list(executor.map(function, columns))
