"""Approximate nearest neighbours of records, in time that grows as a sort does.

Each record has a weighted MinHash signature of its character 3-grams. The records are sorted in many orders,
by the values of two fields or by part of the signature, and adjacent records are ranked by their signatures.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain, combinations

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from holo.matching.records import Records
from holo.similarity.sorting import mark_run_starts
from holo.tensor_ops import (
    arange_like,
    count_indices,
    find_nonzero,
    gather_rows,
    get_batch_size,
    hash_combine,
    map_parallel,
    pack_keys,
    sort_keys,
    unpack_keys,
)

SIGNATURE_LENGTH = 64  # hash functions, of which one byte each is kept
_FEATURE_BITS = 15  # width of the hash of a 3-gram
_HASH_MULTIPLIER = -1640531535  # the 32-bit constant of Fibonacci hashing
_SCORE_SCALE = 1500  # int16 steps per unit of log weight
_MIN_SCORE = -(1 << 15)  # of the padding feature, which is feature 0
_IDF_SAMPLE_SIZE = 20_000  # records
_ORDER_COUNT = 32  # sort orders
_MAX_FIELD_ORDERS = 21  # of them, by the values of two fields
_SECOND_FIELD_BITS = 12  # of a sort key; it only has to separate the records that share the first field
# Similarity of a neighbour per power of 10 records, since the highest similarity by chance grows with them
_MIN_SIMILARITY_PER_DECADE = 0.055
# Dissimilar neighbours are kept too: this many per query, or more until the table has about that many pairs.
_MIN_NEIGHBORS, _MIN_PAIR_COUNT = 1, 150_000
# A query without more neighbours than that also keeps those that are its best in this many orders.
_MIN_ORDER_COUNT = 3
_FEATURE_BATCH_SIZE = 1 << 14
_RECORD_BATCH_SIZE = 1 << 13
_SPACE = ord(" ")


@dataclass(frozen=True)
class MinHashIndex:
    records: Records
    seed: int

    def find_neighbors(self, queries: Tensor, targets: Tensor, count: int, window: int) -> Tensor:
        """Return `[2, pairs]` record indices: queries, and up to `count` neighbours of each among `targets`.

        A query is compared with `window` adjacent targets in each sort order. Its neighbours do not depend on
        the other queries, unless the queries are the targets: then no record is its own neighbour.
        """
        if not len(queries) or not len(targets):
            return queries.new_zeros((2, 0))
        is_self_join, radius = torch.equal(queries, targets), (window + 1) // 2
        field_pairs = self._select_field_pairs(targets)
        signatures = self.signatures
        target_parts = self._gather_key_parts(targets, field_pairs)
        query_parts = target_parts if is_self_join else self._gather_key_parts(queries, field_pairs)
        best = queries.new_empty((_ORDER_COUNT, len(queries)))

        def search_order(index: int) -> None:
            fields = field_pairs[index] if index < len(field_pairs) else ()
            target_keys, target_order = _sort_by_keys(target_parts.build_keys(index, fields))
            sorted_targets = gather_rows(targets, target_order)
            if is_self_join:
                best[index].scatter_(0, target_order, _find_best_adjacent(signatures, sorted_targets, radius))
                return
            query_keys = query_parts.build_keys(index, fields)
            query_order = _sort_by_keys(query_keys)[1]  # only for cache locality
            query_keys = gather_rows(query_keys, query_order) & -(1 << len(targets).bit_length())
            positions = torch.searchsorted(target_keys, query_keys)
            sorted_queries = gather_rows(queries, query_order)
            best[index].scatter_(
                0, query_order, _find_best_near(signatures, sorted_queries, sorted_targets, positions, radius)
            )

        list(map_parallel(search_order, range(_ORDER_COUNT), queries.device))
        batch_size = get_batch_size(_RECORD_BATCH_SIZE, queries.device)
        batches = list(zip(queries.split(batch_size), best.split(batch_size, 1), strict=True))
        record_count = max(self.records.fitted_record_count, 1)
        min_count = max(_MIN_NEIGHBORS, _MIN_PAIR_COUNT // record_count)
        min_equal_bytes = round(_MIN_SIMILARITY_PER_DECADE * math.log10(record_count) * SIGNATURE_LENGTH)
        pair_blocks = map_parallel(
            lambda batch: _select_neighbors(*batch, min_equal_bytes, min_count, count),
            batches,
            queries.device,
        )
        return torch.cat(list(pair_blocks), 1)

    @cached_property
    def signatures(self) -> Tensor:
        """`[records, SIGNATURE_LENGTH]` bytes. The fraction of equal ones estimates similarity.

        Each byte identifies the 3-gram with the highest log weight plus Gumbel noise. The maximum over a
        record is the maximum over its fields, so each distinct value is hashed once.
        """
        records, device = self.records, self.records.device
        columns = [
            (texts, column.codes)
            for texts, column in zip(records.text_prefixes, records.text_fields, strict=True)
        ]
        feature_scores = self._compute_feature_scores(columns)
        signatures = torch.empty((len(records), SIGNATURE_LENGTH), dtype=torch.uint8, device=device)
        batch_size = get_batch_size(_RECORD_BATCH_SIZE, device)
        value_scores = [_compute_max_scores(texts, feature_scores) for texts, _ in columns]

        def reduce_batch(start: int) -> None:
            batch = slice(start, start + batch_size)
            parts = (
                gather_rows(scores, codes[batch])
                for scores, (_, codes) in zip(value_scores, columns, strict=True)
            )
            signatures[batch] = reduce(torch.maximum, parts)

        list(map_parallel(reduce_batch, range(0, len(records), batch_size), device))
        return signatures

    def _compute_feature_scores(self, columns: list[tuple[np.ndarray, Tensor]]) -> Tensor:
        """Return `[features, SIGNATURE_LENGTH]` int16 scores. The weight of a feature is its IDF."""
        device, fitted_count = self.records.device, self.records.fitted_record_count
        sample = slice(0, fitted_count, fitted_count // _IDF_SAMPLE_SIZE + 1)
        counts = torch.zeros(1 << _FEATURE_BITS, device=device)
        for texts, codes in columns:
            distinct_codes, code_counts = codes[sample].unique(return_counts=True)
            features = _hash_ngrams(texts[distinct_codes.cpu().numpy()], device)
            weights = code_counts.float().repeat_interleave(features.shape[1])
            counts.index_add_(0, features.flatten(), weights)
        idf = ((len(range(fitted_count)[sample]) + 2) / (counts + 1)).log1p()
        uniform = (torch.arange(1 << 16, device=device) + 0.5) / (1 << 16)
        gumbel_quantiles = (-(-uniform.log()).log() * _SCORE_SCALE).short()
        hashes = hash_combine(torch.arange(len(counts) * SIGNATURE_LENGTH // 4, device=device), self.seed, 3)
        noise = gather_rows(gumbel_quantiles, hashes.view(torch.int16).int() + (1 << 15))
        scores = noise.view(len(counts), -1) + (idf.log() * _SCORE_SCALE).short()[:, None]
        scores[0] = _MIN_SCORE
        return scores

    def _gather_key_parts(self, rows: Tensor, field_pairs: list[tuple[int, ...]]) -> "_SortKeyParts":
        fields, codes = self.records.encoded_fields, {}
        for index in set(chain(*field_pairs)):
            # The code of a value that was not fitted depends on the other new records.
            codes[index] = (
                gather_rows(fields[index].codes, rows).clamp_(max=fields[index].fitted_value_count).int()
            )
        words = gather_rows(self.signatures, rows).view(torch.int64).T.contiguous()
        return _SortKeyParts(words, codes, [field.fitted_value_count.bit_length() for field in fields])

    def _select_field_pairs(self, targets: Tensor) -> list[tuple[int, ...]]:
        """Return index pairs of the fields with the most values that several `targets` share."""
        fields = self.records.encoded_fields
        shared_counts = torch.stack(
            [
                (count_indices(gather_rows(field.codes, targets), len(field.values))[1:] > 1).sum()
                for field in fields
            ]
        )
        ranked = shared_counts.argsort(descending=True, stable=True).tolist()
        rank_pairs = sorted(combinations(range(len(fields)), 2), key=sum)[:_MAX_FIELD_ORDERS]
        return [(ranked[first], ranked[second]) for first, second in rank_pairs]


@dataclass(frozen=True)
class _SortKeyParts:
    words: Tensor  # [SIGNATURE_LENGTH / 8, rows]: the signatures as 64-bit integers
    codes: dict[int, Tensor]  # by field index, [rows]
    code_bit_counts: list[int]  # by field index

    def build_keys(self, order_index: int, field_indices: tuple[int, ...]) -> Tensor:
        """Return `[rows]` keys: the codes of the fields, then signature bytes chosen by `order_index`."""
        rotation, word_index = divmod(order_index, len(self.words))
        keys = self.words[word_index]
        if shift := 3 * rotation % 8 * 8:
            keys = (keys >> (64 - shift)).bitwise_and_((1 << shift) - 1).add_(keys, alpha=1 << shift)
        if not field_indices:
            return keys
        first, second = field_indices
        first_bit_count = self.code_bit_counts[first]
        bit_count = first_bit_count + min(self.code_bit_counts[second], _SECOND_FIELD_BITS)
        second_codes = self.codes[second] & ((1 << _SECOND_FIELD_BITS) - 1)
        codes = second_codes.long().add_(self.codes[first], alpha=1 << (bit_count - first_bit_count))
        keys = (keys >> bit_count).bitwise_and_((1 << (64 - bit_count)) - 1)
        return keys.add_(codes, alpha=1 << (64 - bit_count))


def _hash_ngrams(texts: np.ndarray, device: torch.device) -> Tensor:
    """Return `[texts, longest text]` features: of the 3-gram centred on each character, and then 0."""
    characters = texts.astype(str)
    code_points = torch.as_tensor(
        characters.view(np.int32).reshape(-1, characters.itemsize // 4), device=device
    )
    padded = pad(code_points, (1, 1)).clamp_(min=_SPACE)
    hashes = padded[:, :-2] * _HASH_MULTIPLIER
    for following in (padded[:, 1:-1], padded[:, 2:]):
        hashes.bitwise_xor_(following).mul_(_HASH_MULTIPLIER)
    features = hashes.bitwise_right_shift_(32 - _FEATURE_BITS).bitwise_and_((1 << _FEATURE_BITS) - 1)
    return features.clamp_(min=1).mul_(code_points.clamp(max=1))


def _compute_max_scores(texts: np.ndarray, feature_scores: Tensor) -> Tensor:
    """Return the maximum of `feature_scores` over the 3-grams of each text, `[texts, SIGNATURE_LENGTH]`."""
    device = feature_scores.device
    scores = feature_scores.new_empty((len(texts), SIGNATURE_LENGTH))
    batch_size = get_batch_size(_RECORD_BATCH_SIZE, device)

    def reduce_batch(start: int) -> None:
        features = _hash_ngrams(texts[start : start + batch_size], device)
        row_count = get_batch_size(_FEATURE_BATCH_SIZE, device) // features.shape[1] + 1
        for part_scores, part in zip(
            scores[start : start + batch_size].split(row_count), features.split(row_count), strict=True
        ):
            torch.amax(gather_rows(feature_scores, part), 1, out=part_scores)

    list(map_parallel(reduce_batch, range(0, len(texts), batch_size), device))
    return scores


def _sort_by_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted `keys` and their order. The lowest bits of each key are replaced by its index."""
    index_mask = (1 << len(keys).bit_length()) - 1
    sorted_keys = sort_keys((keys & ~index_mask).bitwise_or_(arange_like(keys)))
    return sorted_keys, sorted_keys & index_mask


def _count_equal_bytes(left: Tensor, right: Tensor) -> Tensor:
    """Return `[pairs]` counts for two `[pairs, SIGNATURE_LENGTH]` signatures, adding eight flags at once."""
    return (left == right).view(torch.int64).sum(1).mul_(0x0101010101010101).bitwise_right_shift_(56)


def _find_best_adjacent(signatures: Tensor, rows: Tensor, radius: int) -> Tensor:
    """Return the most similar of the `rows` within `radius` positions of each, as `pack_keys(count, row)`."""
    best, batch_size = torch.zeros_like(rows), get_batch_size(_RECORD_BATCH_SIZE, rows.device)
    for start in range(0, len(rows), batch_size):
        batch_rows, batch_best = (values[start : start + batch_size + radius] for values in (rows, best))
        batch = gather_rows(signatures, batch_rows)
        for lag in range(1, min(radius + 1, len(batch))):
            counts = _count_equal_bytes(batch[lag:], batch[:-lag])
            batch_best[lag:].clamp_(min=pack_keys(counts, batch_rows[:-lag]))
            batch_best[:-lag].clamp_(min=pack_keys(counts, batch_rows[lag:]))
    return best


def _find_best_near(
    signatures: Tensor, queries: Tensor, targets: Tensor, positions: Tensor, radius: int
) -> Tensor:
    """As `_find_best_adjacent`, for `queries` that would be inserted into `targets` at `positions`."""
    best, batch_size = torch.zeros_like(queries), get_batch_size(_RECORD_BATCH_SIZE, queries.device)
    for batch_queries, batch_positions, batch_best in zip(
        *(values.split(batch_size) for values in (queries, positions, best)), strict=True
    ):
        batch = gather_rows(signatures, batch_queries)
        for offset in range(-radius, radius):
            rows = gather_rows(targets, (batch_positions + offset).clamp_(0, len(targets) - 1))
            batch_best.clamp_(min=pack_keys(_count_equal_bytes(batch, gather_rows(signatures, rows)), rows))
    return best


def _select_neighbors(
    queries: Tensor, best: Tensor, min_equal_bytes: int, min_count: int, max_count: int
) -> Tensor:
    """Return `[2, pairs]`: the best distinct neighbours of `queries`. `best` is `[orders, queries]`."""
    keys = sort_keys(best.T.contiguous()).flip(1)
    is_distinct = mark_run_starts(keys)
    ranks = is_distinct.cumsum(1, dtype=torch.int16)
    lag = _MIN_ORDER_COUNT - 1
    is_recurrent = pad(keys[:, lag:] == keys[:, :-lag], (0, lag))
    is_similar = keys >= min_equal_bytes << 31
    is_recurrent &= (is_similar & is_distinct).sum(1, keepdim=True) <= min_count
    is_selected = is_similar | is_recurrent | (ranks <= min_count)
    is_selected &= is_distinct & (ranks <= max_count) & (keys >= 1 << 31)
    indices = find_nonzero(is_selected)
    neighbors = unpack_keys(gather_rows(keys.flatten(), indices))[1]
    return torch.stack([gather_rows(queries, indices // keys.shape[1]), neighbors])
