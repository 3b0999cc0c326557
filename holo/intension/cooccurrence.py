"""Leave-one-out counts of values, in their column and within the groups of each context.

A context is a set of other columns that predicts a column, and a group is the rows that agree on it. Each
context of a column has one slot. `tokens` is always the result of `Tokenizer.tokenize_rows`, and `own_codes`
is the code with which a cell's own row was counted, or `NULL_CODE` if it was not counted.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import pairwise
from operator import and_, or_
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from holo.intension.hyperparameters import PurityHyperparameters
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    HashIndex,
    SparseSums,
    arange_like,
    concatenate_fields,
    expand_segments,
    find_nonzero,
    find_nonzero_cells,
    find_sorted,
    gather_cells,
    gather_or_default,
    gather_rows,
    gather_rows_column_major,
    get_batch_size,
    hash_combine,
    map_parallel,
    pack_keys,
    pad_to_length,
    segment_argmax,
    segment_sum,
    unpack_keys,
)

_HASH_BITS = 50  # the low bits of a group key; the high bits hold its column
_HASH_MASK = (1 << _HASH_BITS) - 1
_ROW_BATCH_SIZE = 20_000
_PAIR_BATCH_SIZE = 1 << 19  # counted pairs or codes per batch, which bounds temporary memory
_MAX_COUNT = 2**31 - 1  # the largest low part of a packed key


class ContextTerm(NamedTuple):
    """A column, read by its exact value or by the quantile bin of its number."""

    column: int
    is_binned: bool = False

    def get_token_index(self, column_count: int) -> int:
        return self.column + column_count * self.is_binned


@dataclass(frozen=True)
class Context:
    terms: tuple[ContextTerm, ...]
    smoothing: float = 1.0  # the pseudo-count of the column's marginal distribution in each group
    information_gain: float = 0.1  # about the predicted column, in nats


def hash_group_keys(tokens: Tensor, salt: Tensor) -> Tensor:
    """Return the hash of `tokens` along the last axis, or `NULL_CODE` where any token is null."""
    keys = hash_combine(salt, *tokens.unbind(-1)) & _HASH_MASK
    return keys.masked_fill((tokens == NULL_CODE).any(-1), NULL_CODE)


def count_codes(codes: Tensor, code_count: int) -> Tensor:
    """Return [codes]: the number of occurrences of each code, ignoring `NULL_CODE`."""
    counts = codes.new_zeros(code_count + 1, dtype=torch.int32)
    for batch in codes.flatten().split(get_batch_size(_PAIR_BATCH_SIZE, codes.device)):
        counts.index_add_(0, batch - NULL_CODE, counts.new_ones(1).expand(len(batch)))
    return counts[1:].long()


def get_key_columns(keys: Tensor) -> Tensor:
    """Return the predicted column of each group key of `PaddedContexts`."""
    return keys >> _HASH_BITS


@dataclass(frozen=True)
class PaddedContexts:
    """The contexts of all columns, padded to equal numbers of slots and terms.

    A group key identifies a column, a slot and its tokens. Keys sort by column. The key is `NULL_CODE` if
    the slot is unused or a token is null.
    """

    token_indices: Tensor  # [columns, slots, terms], padded with the index of the constant token
    is_used: Tensor  # [columns, slots]
    smoothing: Tensor  # [columns, slots]
    information_gain: Tensor  # [columns, slots]

    @classmethod
    def from_lists(cls, contexts_by_column: Sequence[Sequence[Context]], device: torch.device) -> Self:
        column_count, slot_count = len(contexts_by_column), max([1, *map(len, contexts_by_column)])
        term_count = max([1, *(len(context.terms) for row in contexts_by_column for context in row)])
        padding = Context((), information_gain=0)
        padded_contexts = [[*row, *[padding] * (slot_count - len(row))] for row in contexts_by_column]

        def pad_token_indices(context: Context) -> list[int]:
            indices = [term.get_token_index(column_count) for term in context.terms]
            return indices + [2 * column_count] * (term_count - len(indices))

        def build_tensor(get_value: Callable[[Context], object]) -> Tensor:
            return torch.tensor([list(map(get_value, row)) for row in padded_contexts], device=device)

        return cls(
            token_indices=build_tensor(pad_token_indices),
            is_used=build_tensor(lambda context: bool(context.terms)),
            smoothing=build_tensor(lambda context: float(context.smoothing)),
            information_gain=build_tensor(lambda context: float(context.information_gain)),
        )

    def compute_cell_keys(self, tokens: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return [cells, slots]: the group keys of the cells (`rows`, `columns`)."""
        return self.hash_terms(
            self.gather_cell_tokens(tokens, rows, columns), columns[:, None], arange_like(self.is_used.T)
        )

    def gather_cell_tokens(self, tokens: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return [terms, cells, slots]: the tokens that each context reads in the cell's row."""
        return gather_cells(
            tokens, rows[:, None], self.token_indices.permute(2, 0, 1).index_select(1, columns)
        )

    def compare_cell_tokens(self, is_equal: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """Return [cells, slots]: whether `is_equal` [rows, tokens] holds for every token of each context."""
        return reduce(and_, self.gather_cell_tokens(is_equal, rows, columns))

    def compute_entry_keys(
        self, tokens: Tensor, rows: Tensor, columns: Tensor, slots: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each entry's group key, and the [terms, entries] indices of its tokens in flat `tokens`."""
        context_indices = slots.add(columns, alpha=self.is_used.shape[1])
        token_indices = self.token_indices.flatten(0, 1).T.contiguous().index_select(1, context_indices)
        token_indices.add_(rows, alpha=tokens.shape[1])
        return self.hash_terms(gather_rows(tokens.flatten(), token_indices), columns, slots), token_indices

    def to_term_lists(self) -> list[list[list[ContextTerm]]]:
        """Return the terms by column and slot, without padding terms."""
        column_count = len(self.token_indices)

        def decode_terms(indices: list[int]) -> list[ContextTerm]:
            return [
                ContextTerm(index % column_count, index >= column_count)
                for index in indices
                if index < 2 * column_count
            ]

        return [list(map(decode_terms, slots)) for slots in self.token_indices.tolist()]

    def hash_terms(self, term_tokens: Tensor, columns: Tensor, slots: Tensor) -> Tensor:
        """Return the group keys for `term_tokens` [terms, ...], which broadcasts with the other arguments."""
        # The arithmetic shift turns any negative number into all ones, which is NULL_CODE.
        null_bits = reduce(or_, term_tokens, gather_cells(self.is_used, columns, slots).long() - 1) >> 63
        keys = hash_combine(slots, *term_tokens).bitwise_and_(_HASH_MASK).bitwise_or_(columns << _HASH_BITS)
        return keys.bitwise_or_(null_bits)


@dataclass(frozen=True)
class ContextGroups:
    """The groups of some cells, without each cell's own row. Every tensor is [cells, slots]."""

    counts: "CooccurrenceCounts"
    group_ids: Tensor  # -1 if no counted row has this context
    has_context: Tensor  # the slot is used and none of its tokens is null
    sizes: Tensor
    singleton_counts: Tensor  # rows whose value occurs only once in the column
    includes_own_row: Tensor  # 1.0 if `counts` has the cell's own row in this group

    def count_support(self, cell_indices: Tensor, codes: Tensor, own_codes: Tensor) -> Tensor:
        """Return [candidates, slots]: the number of other rows of each group that have the candidate.

        `cell_indices` and `codes` are [candidates]; `own_codes` is [cells].
        """
        is_queried = gather_rows_column_major(self.sizes > 0, cell_indices).T & (codes >= 0)
        query_indices = find_nonzero(is_queried)
        keys = gather_rows_column_major(pack_keys(self.group_ids, 0), cell_indices).T.add_(codes)
        query_counts = self.counts.group_value_counts[gather_rows(keys.flatten(), query_indices)]
        support = query_counts.new_zeros(keys.numel()).scatter_(0, query_indices, query_counts)
        is_own_code = (codes == gather_rows(own_codes, cell_indices)).float()
        own_counts = gather_rows_column_major(self.includes_own_row, cell_indices).T
        return support.view(keys.shape).addcmul_(own_counts, is_own_code, value=-1).clamp_(min=0).T


@dataclass(frozen=True)
class GroupSupport:
    """The support of one value in each of some groups, without the own row. Every tensor is [groups]."""

    counts: "CooccurrenceCounts"
    group_ids: Tensor  # -1 if no counted row has this context
    has_context: Tensor  # none of the context's tokens is null
    sizes: Tensor
    support: Tensor


@dataclass(frozen=True)
class CooccurrenceCounts:
    value_counts: Tensor  # [codes]
    column_totals: Tensor  # [columns]: non-null cells
    singleton_counts: Tensor  # [columns]: values that occur once
    group_counts: SparseSums  # by group key: (rows, singletons); a group id is an index into its keys
    group_value_counts: SparseSums  # by packed (group id, code)

    @classmethod
    def from_parts(cls, parts: Sequence["CooccurrenceCounts"], columns: Tensor) -> "CooccurrenceCounts":
        """Sum the counts of several tables. `columns` is [codes] and covers the codes of all `parts`."""
        value_counts = torch.stack([pad_to_length(part.value_counts, len(columns)) for part in parts]).sum(0)
        column_totals = torch.stack([part.column_totals for part in parts]).sum(0)
        keys = torch.cat([part.group_counts.keys for part in parts]).unique()
        pairs = concatenate_fields([part._reindex_groups(keys) for part in parts])
        return CooccurrenceCounts(
            value_counts,
            column_totals,
            segment_sum(value_counts == 1, columns, len(column_totals)),
            *aggregate_group_counts(keys, SparseSums.from_weights(pairs.keys, pairs.sums), value_counts),
        )

    def _reindex_groups(self, keys: Tensor) -> SparseSums:
        """Return `group_value_counts` with group ids that index the sorted `keys`."""
        group_ids, codes = unpack_keys(self.group_value_counts.keys)
        return SparseSums(
            pack_keys(gather_rows(find_sorted(keys, self.group_counts.keys), group_ids), codes),
            self.group_value_counts.sums,
        )

    def build_indexes(self) -> None:
        """Build what lookups would otherwise build on first use, in parallel and only once."""
        builders = (
            self.group_value_counts.index.build_table,
            lambda: self.top_value_counts,
            self.group_counts.index.build_table,
        )
        list(map_parallel(lambda build: build(), builders, self.value_counts.device))

    def fetch_groups(self, keys: Tensor) -> "CooccurrenceCounts":
        """Return counts that include the groups `keys`. Distributed counts override this."""
        return self

    @property
    def singleton_rates(self) -> Tensor:
        """[columns]: the probability of an unseen value, (singletons + 1) / (cells + 2)."""
        return (self.singleton_counts + 1) / (self.column_totals + 2)

    def count_leave_one_out(self, codes: Tensor, own_codes: Tensor) -> Tensor:
        """Return the number of other rows that have each of `codes`."""
        own_counts = ((codes == own_codes) & (own_codes != NULL_CODE)).float()
        return gather_or_default(self.value_counts, codes) - own_counts

    def find_groups(self, keys: Tensor, is_counted_key: Tensor, own_codes: Tensor) -> ContextGroups:
        """Look up `keys` [cells, slots]. `is_counted_key` marks the keys that the row was counted with."""
        counts, group_ids, own_counts = self._lookup_groups(keys, is_counted_key, own_codes[:, None])
        sizes, singleton_counts = gather_or_default(counts.group_counts.sums, group_ids).unbind(-1)
        is_own_singleton = (gather_or_default(self.value_counts, own_codes) == 1)[:, None]
        return ContextGroups(
            counts,
            group_ids,
            has_context=keys != NULL_CODE,
            sizes=sizes - own_counts,
            singleton_counts=singleton_counts - own_counts * is_own_singleton,
            includes_own_row=own_counts,
        )

    def count_agreeing_rows(
        self, keys: Tensor, codes: Tensor, is_counted_key: Tensor, own_codes: Tensor
    ) -> GroupSupport:
        """Look up the groups `keys`, and one of `codes` in each."""
        counts, group_ids, own_counts = self._lookup_groups(keys, is_counted_key, own_codes)
        support = counts.group_value_counts[pack_keys(group_ids, codes)]
        support.addcmul_(own_counts, (codes == own_codes).float(), value=-1)
        sizes = gather_or_default(counts.group_counts.sums.flatten(), 2 * group_ids).sub_(own_counts)
        return GroupSupport(counts, group_ids, keys != NULL_CODE, sizes, support)

    def _lookup_groups(
        self, keys: Tensor, is_counted_key: Tensor, own_codes: Tensor
    ) -> tuple["CooccurrenceCounts", Tensor, Tensor]:
        """Return counts that include the groups, their ids there, and 1.0 where they include the own row."""
        counts = self.fetch_groups(keys)
        group_ids = counts.group_counts.index.find_keys(keys)
        return counts, group_ids, (is_counted_key & (group_ids >= 0) & (own_codes != NULL_CODE)).float()

    def get_top_values(self, group_ids: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return (index into `group_ids`, code, count) for the `limit` most frequent values of each group."""
        order, bounds = self._frequency_order
        starts = gather_rows(bounds, group_ids)
        query_indices, ranks = expand_segments(
            (gather_rows(bounds, group_ids + 1) - starts).clamp(max=limit).long()
        )
        pair_indices = gather_rows(order, gather_rows(starts, query_indices) + ranks)
        return (
            query_indices,
            unpack_keys(gather_rows(self.group_value_counts.keys, pair_indices))[1],
            gather_rows(self.group_value_counts.sums, pair_indices),
        )

    @cached_property
    def top_value_counts(self) -> Tensor:
        """[groups]: the count of each group's most frequent value."""
        order, bounds = self._frequency_order
        return gather_rows(self.group_value_counts.sums, gather_rows(order, bounds[:-1]))

    @cached_property
    def _frequency_order(self) -> tuple[Tensor, Tensor]:
        """The order of `group_value_counts` by group and descending count, and the [groups + 1] bounds."""
        pairs, group_count = self.group_value_counts, len(self.group_counts.keys)
        bounds = pairs.keys.new_zeros(group_count + 1, dtype=torch.int32)
        for keys in pairs.keys.split(_PAIR_BATCH_SIZE):
            bounds[1:].scatter_add_(0, unpack_keys(keys)[0], bounds.new_ones(1).expand(len(keys)))
        bounds = bounds.cumsum(0, dtype=torch.int32)

        def sort_pairs(pair_range: slice) -> Tensor:
            keys = pack_keys(
                unpack_keys(pairs.keys[pair_range])[0], _MAX_COUNT - pairs.sums[pair_range].long()
            )
            return keys.argsort(stable=True).int() + pair_range.start

        # Each batch starts with the first pair of a group.
        first_keys = pairs.keys[:: get_batch_size(_PAIR_BATCH_SIZE, bounds.device)]
        starts = [0, *gather_rows(bounds, unpack_keys(first_keys[1:])[0]).tolist(), len(pairs.keys)]
        ranges = [slice(start, stop) for start, stop in pairwise(starts)]
        return torch.cat(list(map_parallel(sort_pairs, ranges, bounds.device))), bounds


def aggregate_group_counts(
    keys: Tensor, pair_counts: SparseSums, value_counts: Tensor
) -> tuple[SparseSums, SparseSums]:
    """Return `group_counts` and `group_value_counts`, given the group `keys` and the latter."""
    is_singleton, sums = (value_counts == 1).float(), pair_counts.sums.new_zeros((len(keys), 2))
    batches = (values.split(_PAIR_BATCH_SIZE) for values in (pair_counts.keys, pair_counts.sums))
    for pair_keys, counts in zip(*batches, strict=True):
        group_ids, codes = unpack_keys(pair_keys)
        sums[:, 0].index_add_(0, group_ids, counts)
        sums[:, 1].index_add_(0, group_ids, gather_rows(is_singleton, codes))
    return SparseSums(keys, sums), pair_counts


def hash_code_rows(codes: Tensor) -> Tensor:
    return torch.cat([hash_combine(batch, 1, 2).sum(1) for batch in codes.split(_ROW_BATCH_SIZE)])


@dataclass(frozen=True)
class TrainingRowIndex:
    """The codes with which each training row was counted, so that scoring it again can leave it out."""

    row_hashes: Tensor  # [distinct rows]: sorted hashes of the observed codes
    changed_cell_keys: Tensor  # [changes]: sorted (index into `row_hashes`, column) where counted != observed
    counted_codes: Tensor  # [changes]

    @classmethod
    def from_codes(cls, observed_codes: Tensor, counted_codes: Tensor) -> Self:
        row_hashes, inverse = hash_code_rows(observed_codes).unique(return_inverse=True)
        first_rows = segment_argmax(torch.zeros_like(inverse), inverse, len(row_hashes))
        hash_indices, columns = find_nonzero_cells(gather_rows(observed_codes != counted_codes, first_rows))
        changed_codes = counted_codes[first_rows[hash_indices], columns]
        return cls(row_hashes, pack_keys(hash_indices, columns), changed_codes)

    def __add__(self, other: "TrainingRowIndex") -> "TrainingRowIndex":
        """Return the union. A row that is in both keeps the codes of the left operand."""
        row_hashes = torch.cat([self.row_hashes, other.row_hashes]).unique()
        left_indices, left_columns = unpack_keys(self.changed_cell_keys)
        right_indices, right_columns = unpack_keys(other.changed_cell_keys)
        is_new = find_sorted(self.row_hashes, other.row_hashes[right_indices]) < 0
        changed_hashes = torch.cat([self.row_hashes[left_indices], other.row_hashes[right_indices[is_new]]])
        columns = torch.cat([left_columns, right_columns[is_new]])
        cell_keys, order = pack_keys(find_sorted(row_hashes, changed_hashes), columns).sort()
        counted_codes = torch.cat([self.counted_codes, other.counted_codes[is_new]])
        return TrainingRowIndex(row_hashes, cell_keys, counted_codes[order])

    def contains_rows(self, observed_codes: Tensor) -> Tensor:
        return find_sorted(self.row_hashes, hash_code_rows(observed_codes)) >= 0

    def lookup_rows(self, observed_codes: Tensor) -> Tensor:
        """Return [rows, columns]: the counted codes of each row, or `NULL_CODE` for an unknown row."""
        hash_indices = self._hash_index.find_keys(hash_code_rows(observed_codes))
        starts, lengths = self._change_segments
        rows, offsets = expand_segments(gather_or_default(lengths, hash_indices))
        change_indices = gather_or_default(starts, hash_indices)[rows] + offsets
        columns = unpack_keys(self.changed_cell_keys[change_indices])[1]
        counted_codes = observed_codes.masked_fill(hash_indices[:, None] < 0, NULL_CODE)
        counted_codes[rows, columns] = self.counted_codes[change_indices]
        return counted_codes

    @cached_property
    def _hash_index(self) -> HashIndex:
        return HashIndex(self.row_hashes)

    @cached_property
    def _change_segments(self) -> tuple[Tensor, Tensor]:
        """The start and length of each row's segment of `changed_cell_keys`."""
        lengths = torch.bincount(unpack_keys(self.changed_cell_keys)[0], minlength=len(self.row_hashes))
        return lengths.cumsum(0) - lengths, lengths


def compute_group_purity(
    group_codes: np.ndarray, value_codes: np.ndarray, params: PurityHyperparameters
) -> tuple[float, float]:
    """Return the fraction of pure groups beyond chance, and the fraction of their rows that disagree.

    The first is (pure - expected) / (groups + 1 - expected), where `expected` is the number of groups in
    which every row would have the column's mode by chance. Both arguments are [rows].
    """
    pair_keys, pair_counts = np.unique((group_codes << 31) + value_codes, return_counts=True)
    starts = np.unique(pair_keys >> 31, return_index=True)[1]
    sizes, mode_counts = np.add.reduceat(pair_counts, starts), np.maximum.reduceat(pair_counts, starts)
    sizes, mode_counts = sizes[sizes >= params.min_group_size], mode_counts[sizes >= params.min_group_size]
    mode_fraction = np.bincount(value_codes - value_codes.min()).max() / len(value_codes)
    if len(sizes) < params.min_purity_groups or mode_fraction >= params.purity_threshold:
        return 0, 1
    expected_count = (mode_fraction**sizes).sum()
    is_pure = mode_counts >= params.purity_threshold * sizes
    noise_rate = ((sizes - mode_counts)[is_pure].sum() + 1) / (sizes[is_pure].sum() + 1)
    return float((is_pure.sum() - expected_count) / (len(sizes) + 1 - expected_count)), float(noise_rate)
