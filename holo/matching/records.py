"""Normalized, dictionary-encoded records of one table or two concatenated ones, and sets of record pairs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from holo.matching.canonical_forms import extract_numerals, space_ideographs
from holo.matching.column_types import ColumnValues, Comparison, gather_pair
from holo.matching.fields import MatchField
from holo.similarity.sorting import find_distinct_keys
from holo.similarity.tfidf import SparseVectors
from holo.table.dtypes import TEXT_TYPE
from holo.tensor_ops import (
    arange_like,
    find_nonzero,
    find_representatives,
    gather_rows,
    hash_combine,
    map_parallel,
    pack_keys,
    segment_max,
    segment_sum,
    unpack_keys,
)

MISSING_CODE = 0  # the code of the empty value
_MAX_TEXT_PREFIX_LENGTH = 100  # characters per value in a record's text, so that long values do not dominate
_IDF_SAMPLE_SIZE = 20_000  # records from which the IDF weights of words are estimated
NO_CLUSTER = -1
CPU = torch.device("cpu")


@dataclass(frozen=True)
class EncodedField:
    field: MatchField
    values: np.ndarray  # distinct normalized strings
    codes: Tensor  # [records], indices into `values`
    fitted_value_count: int  # the leading values that determine IDF weights

    def append_cells(self, cells: pa.Array, side: int) -> Self:
        """Return a copy with one more record for each of `cells`, from the fitted table `side`.

        Existing codes do not change. `cells` may be dictionary-encoded already.
        """
        encoded_cells = cells.dictionary_encode()
        normalized = self.field.normalize_values(encoded_cells.dictionary, side)
        encoded = pa.concat_arrays([self.distinct_values.texts, normalized]).dictionary_encode()
        codes = encoded.indices.to_numpy()[len(self.values) :].take(encoded_cells.indices.to_numpy())
        new_values = encoded.dictionary[len(self.values) :].to_numpy(zero_copy_only=False)
        return replace(
            self,
            values=np.concatenate([self.values, new_values]),
            codes=torch.cat([self.codes, self.codes.new_tensor(codes)]),
        )

    @cached_property
    def distinct_values(self) -> ColumnValues:
        return ColumnValues(self.values, self.fitted_value_count, self.field.formats, self.codes.device)


@dataclass(frozen=True)
class Records:
    encoded_fields: tuple[EncodedField, ...]
    fitted_record_count: int  # the leading records that determine IDF weights
    right_offset: int | None = None  # where the second of two linked tables starts

    @classmethod
    def from_tables(
        cls, fields: Sequence[MatchField], tables: Sequence[Sequence[pa.Array]], device: torch.device
    ) -> Self:
        """Encode one or two `tables`, each given as one array per field."""
        empty_codes = torch.zeros(0, dtype=torch.long, device=device)
        records = cls(
            tuple(EncodedField(field, np.array([""], object), empty_codes, 0) for field in fields), 0
        )
        for side, table in enumerate(tables):
            records = records.append_table(table, side)
        return replace(records.mark_all_fitted(), right_offset=len(tables[0][0]) if len(tables) > 1 else None)

    def append_table(self, table: Sequence[pa.Array], side: int) -> Self:
        """Return a copy with the records of `table`, parsed with the formats of the fitted table `side`."""
        tasks = list(zip(self.encoded_fields, table, strict=True))
        columns = map_parallel(lambda task: task[0].append_cells(task[1], side), tasks, CPU)
        return replace(self, encoded_fields=tuple(columns))

    def mark_all_fitted(self) -> Self:
        columns = tuple(
            replace(column, fitted_value_count=len(column.values)) for column in self.encoded_fields
        )
        return replace(self, encoded_fields=columns, fitted_record_count=len(self))

    def __len__(self) -> int:
        return len(self.encoded_fields[0].codes)

    @property
    def device(self) -> torch.device:
        return self.encoded_fields[0].codes.device

    def build_field_mask(self, predicate: Callable[[Comparison], bool]) -> Tensor:
        """Return whether `predicate` holds for the comparison of each field, `[fields]`."""
        return torch.tensor(
            [predicate(column.field.comparison) for column in self.encoded_fields], device=self.device
        )

    @cached_property
    def nonempty_indices(self) -> Tensor:
        """The records with at least one non-missing value."""
        return find_nonzero(
            torch.stack([column.codes != MISSING_CODE for column in self.encoded_fields]).any(0)
        )

    @cached_property
    def content_hashes(self) -> Tensor:
        """A hash of each record's codes, `[records]`."""
        first_codes, *other_codes = (column.codes for column in self.encoded_fields)
        return hash_combine(first_codes, *other_codes, 0)

    @cached_property
    def representative_indices(self) -> Tensor:
        """The index of the first record that is identical to each record, `[records]`."""
        group_ids = find_representatives(self.content_hashes)
        return gather_rows(-segment_max(-arange_like(group_ids), group_ids, len(self)), group_ids)

    @cached_property
    def is_representative(self) -> Tensor:
        return self.representative_indices == arange_like(self.representative_indices)

    @cached_property
    def side_indices(self) -> tuple[Tensor, Tensor]:
        """The left and right records to pair. In one table, both are the non-empty representatives."""
        if self.right_offset is None:
            distinct_indices = self.nonempty_indices[
                gather_rows(self.is_representative, self.nonempty_indices)
            ]
            return distinct_indices, distinct_indices
        is_left = self.nonempty_indices < self.right_offset
        return self.nonempty_indices[is_left], self.nonempty_indices[~is_left]

    @cached_property
    def swappable_fields(self) -> list[tuple[int, int, Tensor]]:
        """The pairs of fields whose values some fitted records exchange, such as first name and surname.

        Each entry has both field indices and, for each code of the first, the code of the same value in the
        second, or -1.
        """
        text_indices = [
            index for index, column in enumerate(self.encoded_fields) if column.field.is_free_text
        ]
        swappable = []
        for first_index, second_index in pairwise(text_indices):
            first, second = self.encoded_fields[first_index], self.encoded_fields[second_index]
            positions = pc.index_in(first.distinct_values.texts, second.distinct_values.texts)
            translation = first.codes.new_tensor(positions.fill_null(-1).to_numpy())
            translation[MISSING_CODE] = -1
            first_codes = gather_rows(translation, first.codes[: self.fitted_record_count])
            second_codes = second.codes[: self.fitted_record_count]
            is_shared = (first_codes >= 0) & (first_codes != second_codes)
            first_codes, second_codes = first_codes[is_shared], second_codes[is_shared]
            if torch.isin(pack_keys(first_codes, second_codes), pack_keys(second_codes, first_codes)).any():
                swappable.append((first_index, second_index, translation))
        return swappable

    @cached_property
    def text_fields(self) -> Sequence[EncodedField]:
        """The fields in the text of a record: all but the numbers, unless there are no others."""
        columns = [column for column in self.encoded_fields if column.field.comparison.value_type != "number"]
        return columns or self.encoded_fields

    @cached_property
    def text_prefixes(self) -> list[np.ndarray]:
        """For each of `text_fields`, the part of each distinct value that is in the text of a record."""
        return [
            column.distinct_values.rewrite_values(_to_text_prefixes).values for column in self.text_fields
        ]

    def build_texts(self, rows: Tensor | slice) -> np.ndarray:
        """Return each of `rows` as one string, so that a value in the wrong column still contributes."""
        cells = []
        for column in self.text_fields:
            codes = column.codes[rows].cpu().numpy()
            prefixes = column.distinct_values.rewrite_values(_to_text_prefixes).texts
            cells.append(prefixes.take(pa.array(codes, mask=codes == MISSING_CODE)))
        empty_text, space = pa.scalar("", TEXT_TYPE), pa.scalar(" ", TEXT_TYPE)
        joined = pc.binary_join_element_wise(empty_text, *cells, space, null_handling="skip")
        return pc.utf8_ltrim(joined, " ").to_numpy(zero_copy_only=False)

    @cached_property
    def ngram_vectors(self) -> SparseVectors:
        """TF-IDF vectors of the 3-grams of all records."""
        return self._vectorize_records(_TOKENIZERS[0], None)

    def get_text_vector_spaces(
        self, pairs: "RecordPairs", space_count: int = 4
    ) -> tuple[list[SparseVectors], "RecordPairs"]:
        """Return vectors of records' n-grams, words, numerals and their n-grams, and `pairs` in them.

        Only the first `space_count` are returned. In a large table, only the records of `pairs` are
        vectorized, until that has cost as much as vectorizing all records once.
        """
        rows, pair_counts = None, self.get_cached("vectorized_pair_counts", list)
        pair_counts.append(len(pairs) * space_count)
        if len(self) > _IDF_SAMPLE_SIZE and sum(pair_counts) <= len(self) * len(_TOKENIZERS) / 2:
            rows, indices = torch.cat([pairs.left, pairs.right]).unique(return_inverse=True)
            pairs = RecordPairs(*indices.view(2, -1))
        vectorize = partial(self._vectorize_records, rows=rows)
        return list(map_parallel(vectorize, _TOKENIZERS[:space_count], self.device)), pairs

    def get_cached[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the result of `compute`, which is called only the first time that `key` is given."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    @cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}

    def _vectorize_records(self, tokenize: "_Tokenizer", rows: Tensor | None) -> SparseVectors:
        """Return the TF-IDF vectors of `rows`, or the cached ones of all records if it is None."""
        fitted_count = self.fitted_record_count

        def compute_idf(vectors: SparseVectors) -> Tensor:
            if rows is None and fitted_count < _IDF_SAMPLE_SIZE:
                return vectors.compute_idf(fitted_count)
            texts = self.build_texts(slice(0, fitted_count, fitted_count // _IDF_SAMPLE_SIZE + 1))
            return tokenize(texts, self.device).compute_idf()

        def vectorize() -> SparseVectors:
            vectors = tokenize(self.build_texts(slice(None) if rows is None else rows), self.device)
            return vectors.apply_idf(self.get_cached(("idf", tokenize), lambda: compute_idf(vectors)))

        return self.get_cached(("vectors", tokenize), vectorize) if rows is None else vectorize()


@dataclass(frozen=True)
class RecordPairs:
    """Pairs of record indices. `from_indices` makes them unique and sorted, with `left < right`."""

    left: Tensor
    right: Tensor

    @classmethod
    def from_indices(cls, first: Tensor, second: Tensor) -> Self:
        keys = gather_rows(pack_unordered_pairs(first, second), find_nonzero(first != second))
        return cls(*unpack_keys(find_distinct_keys(keys)))

    def __len__(self) -> int:
        return len(self.left)

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(*select_rows(index, self.left, self.right))

    def __or__(self, other: Self) -> Self:
        return type(self)(*unpack_keys(find_distinct_keys(torch.cat([self.keys, other.keys]))))

    @cached_property
    def keys(self) -> Tensor:
        return pack_keys(self.left, self.right)

    def gather_values(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the entries of `values`, `[records]`, for the left and the right records."""
        return gather_pair(values, self.left, self.right)

    def is_within(self, groups: Tensor) -> Tensor:
        """Return whether both records of each pair have the same entry in `groups`, `[records]`."""
        return torch.eq(*self.gather_values(groups))

    def sum_by_record(self, values: Tensor, record_count: int) -> Tensor:
        """Sum `values`, `[pairs]`, over the pairs that contain each record."""
        return segment_sum(values, self.left, record_count) + segment_sum(values, self.right, record_count)


@dataclass(frozen=True)
class MatchLabels:
    pairs: RecordPairs
    is_match: Tensor

    def find_match_components(self, record_count: int) -> Tensor:
        """Return the lowest record index that positive labels connect to each record."""
        return find_connected_components(record_count, self.pairs[self.is_match])

    def find_contradictions(self, record_count: int) -> RecordPairs:
        """Return the negatively labelled pairs whose records are connected by positive labels."""
        components, negative_pairs = self.find_match_components(record_count), self.pairs[~self.is_match]
        return negative_pairs[components[negative_pairs.left] == components[negative_pairs.right]]


def select_rows(index: Tensor | slice, *tables: Tensor) -> list[Tensor]:
    """Return `table[index]` for each of `tables`. `index` is a slice, a mask or non-negative indices."""
    if isinstance(index, slice):
        return [table[index] for table in tables]
    indices = find_nonzero(index) if index.dtype == torch.bool else index
    return [gather_rows(table, indices) for table in tables]


def pack_unordered_pairs(first: Tensor, second: Tensor) -> Tensor:
    return pack_keys(torch.minimum(first, second), torch.maximum(first, second))


def find_connected_components(record_count: int, pairs: RecordPairs) -> Tensor:
    """Return the lowest record index in each record's connected component, `[records]`."""
    roots = torch.arange(record_count, device=pairs.left.device)
    while len(pairs := pairs[pairs.left != pairs.right]):
        lower, upper = torch.minimum(pairs.left, pairs.right), torch.maximum(pairs.left, pairs.right)
        roots.scatter_reduce_(0, upper, lower, "amin")
        while not torch.equal(ancestors := gather_rows(roots, roots), roots):
            roots = ancestors
        pairs = RecordPairs(*pairs.gather_values(roots))
    return roots


def _to_text_prefixes(values: pa.Array) -> pa.Array:
    return space_ideographs(pc.utf8_slice_codeunits(values, 0, _MAX_TEXT_PREFIX_LENGTH))


def _extract_numerals(texts: np.ndarray) -> np.ndarray:
    return extract_numerals(pa.array(texts, TEXT_TYPE)).to_numpy(zero_copy_only=False)


def _vectorize_numerals(texts: np.ndarray, device: torch.device) -> SparseVectors:
    return SparseVectors.from_words(_extract_numerals(texts), device)


def _vectorize_numeral_ngrams(texts: np.ndarray, device: torch.device) -> SparseVectors:
    return SparseVectors.from_ngrams(_extract_numerals(texts), device)


type _Tokenizer = Callable[[np.ndarray, torch.device], SparseVectors]
_TOKENIZERS: tuple[_Tokenizer, ...] = (
    SparseVectors.from_ngrams,
    SparseVectors.from_words,
    _vectorize_numerals,
    _vectorize_numeral_ngrams,
)
