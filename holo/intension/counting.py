"""Count how often each value occurs in each group of each context of its column.

The tokens of a context and the value form one mixed-radix number per row. Only the distinct numbers are
decoded and hashed.
"""

from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import Self

import torch
from torch import Tensor

from holo.intension.cooccurrence import (
    CooccurrenceCounts,
    PaddedContexts,
    aggregate_group_counts,
    count_codes,
)
from holo.intension.tokens import Tokenizer
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    SparseSums,
    arange_like,
    concatenate_fields,
    count_indices,
    count_keys,
    find_nonzero,
    gather_rows,
    get_batch_size,
    map_parallel,
    pack_keys,
    segment_sum,
)

_BATCH_CELLS = 200_000
_MAX_INT32, _MAX_INT64 = 2**31 - 1, 2**63 - 1


@dataclass(frozen=True)
class _Digits:
    """Combinations of tokens as consecutive integers."""

    digits: Tensor  # [rows]; not read if the radix is 1 and another term precedes
    tokens: Tensor  # [terms, radix]: the tokens of each digit

    @classmethod
    def from_terms(cls, terms: list["_Digits"]) -> Self:
        """Return one digit for each combination of `terms` that occurs."""
        numbers, digits = _combine_digits(terms).unique(return_inverse=True)
        return cls(digits, _decode_numbers(numbers.long(), terms))

    @property
    def radix(self) -> int:
        return self.tokens.shape[1]


def count_cooccurrences(codes: Tensor, tokenizer: Tokenizer, contexts: PaddedContexts) -> CooccurrenceCounts:
    """Count the cells of the [rows, columns] `codes` that are neither null nor missing."""
    column_count, columns = codes.shape[1], tokenizer.columns
    value_counts = (count_codes(codes, len(columns)) * ~tokenizer.is_missing).float()
    digits = _encode_digits(codes, tokenizer, value_counts, contexts)
    token_indices, is_used = contexts.token_indices.tolist(), contexts.is_used.tolist()

    def count_column(column: int) -> tuple[Tensor, SparseSums]:
        slots = [slot for slot, is_slot_used in enumerate(is_used[column]) if is_slot_used]
        if not slots:
            return codes.new_zeros(0), SparseSums(codes.new_zeros(0), value_counts[:0])
        parts = [
            _count_pairs([digits[index] for index in token_indices[column][slot]], digits[column])
            for slot in slots
        ]
        group_tokens, group_lengths, value_digits, counts = (
            torch.cat(part, -1) for part in zip(*parts, strict=True)
        )
        group_slots = codes.new_tensor(slots).repeat_interleave(
            codes.new_tensor([len(part[1]) for part in parts])
        )
        keys = contexts.hash_terms(group_tokens, codes.new_tensor([column]), group_slots)
        keys, group_ids = keys.unique(return_inverse=True)
        null_count = int((keys[:1] == NULL_CODE).sum())
        group_ids = gather_rows(group_ids - null_count, torch.repeat_interleave(group_lengths))
        indices = find_nonzero(group_ids >= 0)
        return keys[null_count:], SparseSums.from_weights(
            gather_rows(pack_keys(group_ids, gather_rows(digits[column].tokens[0], value_digits)), indices),
            gather_rows(counts, indices).float(),
        )

    keys, pair_counts = zip(*map_parallel(count_column, range(column_count), codes.device), strict=True)
    # Offset each column's group ids by the number of groups in the preceding columns.
    for id_offset, counts in zip(accumulate(map(len, keys), initial=0), pair_counts, strict=False):
        counts.keys.add_(pack_keys(counts.keys.new_tensor(id_offset), 0))
    all_pair_counts = concatenate_fields(list(pair_counts))
    del pair_counts  # the largest temporary
    return CooccurrenceCounts(
        value_counts,
        segment_sum(value_counts.double(), columns, column_count).float(),
        segment_sum(value_counts == 1, columns, column_count),
        *aggregate_group_counts(torch.cat(keys), all_pair_counts, value_counts),
    )


def _encode_digits(
    codes: Tensor, tokenizer: Tokenizer, value_counts: Tensor, contexts: PaddedContexts
) -> dict[int, _Digits]:
    """Return the digits of each column, and of each binned column in `contexts`. Digit 0 is `NULL_CODE`."""
    column_count, present_codes = codes.shape[1], find_nonzero(value_counts > 0)
    columns, order = gather_rows(tokenizer.columns, present_codes).sort(stable=True)
    present_codes, lengths = gather_rows(present_codes, order), count_indices(columns, column_count)
    ranks = arange_like(columns) + 1 - gather_rows(lengths.cumsum(0) - lengths, columns)
    digit_table = codes.new_zeros(len(value_counts), dtype=torch.int32).scatter_(
        0, present_codes, ranks.int()
    )
    null_token = codes.new_tensor([NULL_CODE])
    digits = {
        column: _Digits(column_digits, torch.cat([null_token, column_codes])[None])
        for column, (column_digits, column_codes) in enumerate(
            zip(_map_codes_by_column(codes, digit_table), present_codes.split(lengths.tolist()), strict=True)
        )
    }
    digits[2 * column_count] = _Digits(digit_table[:0], codes.new_zeros((1, 1)))  # the constant token
    for index in contexts.token_indices.unique().tolist():
        if column_count <= index < 2 * column_count:
            exact = digits[index - column_count]
            bins = torch.cat([null_token, gather_rows(tokenizer.bins, exact.tokens[0, 1:])])
            bins, bin_digits = bins.unique(return_inverse=True)
            digits[index] = _Digits(gather_rows(bin_digits.int(), exact.digits), bins[None])
    return digits


def _map_codes_by_column(codes: Tensor, table: Tensor) -> Tensor:
    """Return [columns, rows]: the entry of the [codes] `table` for each of `codes`, and 0 for `NULL_CODE`."""
    table, mapped = torch.nn.functional.pad(table, (1, 0)), table.new_empty(codes.T.shape)
    batch_size = get_batch_size(_BATCH_CELLS, codes.device) // codes.shape[1] + 1
    for mapped_batch, batch in zip(mapped.split(batch_size, 1), codes.split(batch_size), strict=True):
        mapped_batch.copy_(gather_rows(table, batch - NULL_CODE).T)
    return mapped


def _count_pairs(terms: list[_Digits], values: _Digits) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the [terms, groups] tokens, the [groups] number of pairs, and each pair's digit and count."""
    while _compute_range([*terms, values]) > _MAX_INT64:
        terms = [_Digits.from_terms(terms[:2]), *terms[2:]]
    numbers, counts = count_keys(_combine_digits([*terms, values]))
    groups = numbers // values.radix
    value_digits = numbers.sub_(groups, alpha=values.radix)
    if len(indices := find_nonzero(value_digits > 0)) < len(value_digits):
        groups, value_digits, counts = (gather_rows(part, indices) for part in (groups, value_digits, counts))
    groups, lengths = groups.unique_consecutive(return_counts=True)
    return _decode_numbers(groups, terms), lengths, value_digits, counts


def _compute_range(terms: list[_Digits]) -> int:
    return prod(term.radix for term in terms)


def _combine_digits(terms: list[_Digits]) -> Tensor:
    """Return [rows]: the mixed-radix number of each row, in 32 bits if they suffice."""
    numbers = terms[0].digits.to(torch.int32 if _compute_range(terms) <= _MAX_INT32 else torch.long)
    for term in terms[1:]:
        if term.radix > 1:
            numbers = torch.add(term.digits, numbers, alpha=term.radix)
    return numbers


def _decode_numbers(numbers: Tensor, terms: list[_Digits]) -> Tensor:
    """Return [terms, numbers]: the tokens that `_combine_digits` encoded."""
    tokens = []
    for term in terms[:0:-1]:
        if term.radix == 1:
            tokens.append(term.tokens.expand(-1, len(numbers)))
        else:
            tokens.append(term.tokens.index_select(1, numbers % term.radix))
            numbers = numbers // term.radix
    return torch.cat([terms[0].tokens.index_select(1, numbers), *tokens[::-1]])
