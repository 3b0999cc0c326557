"""Hashing, gathering, segment reductions and batching on tensors.

A `segment_*` function reduces `values[i]` into segment `segment_ids[i]`. The ids need not be sorted.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator, contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property, reduce
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from holo.errors import InputError

_MIN_HASHED_KEYS, _MIN_HASHED_LOOKUPS = 32, 1500  # below either, binary search is as fast as hashing
_MAX_BINS_PER_KEY = 8  # key range per element up to which bincount is faster than sorting
_BASE_BIN_COUNT = 1500  # key range that bincount may use for any number of elements
_GOLDEN_RATIO_MULTIPLIER = 0x9E3779B97F4A7C15  # of Fibonacci hashing
# Random odd numbers. A sum of small integers, each times one of these, is a cheap 64-bit hash.
LINEAR_HASH_FACTORS = (
    6364136223846793005,
    -2685821657736338717,
    7109453100751455733,
    -4265267296055464877,
    3935559000370003845,
)
_MIN_EXPONENT = -50  # a lower term cannot change a sum, and its subnormal exponential is ten times slower
_CACHE_BITS = 20  # of the number of entries in a `KeyCache`
_INDEX_MASK = 2**31 - 1  # of an int32 entry of a hash table
_MIN_BACKGROUND_SIZE = 20_000  # below it, two threads would mostly wait for the interpreter lock
_MAX_WORKERS = 4  # each holds a chunk in memory
_MAX_BATCH_SCALE = 64  # keeps indices within a batch in 32 bits


def resolve_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device='cuda', but PyTorch finds no CUDA GPU. Set device to auto or cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


class _Float32Default(ContextDecorator):
    """Makes float32 torch's default dtype while any thread is inside, then restores the caller's default."""

    def __init__(self) -> None:
        self._lock, self._depth, self._caller_dtype = Lock(), 0, torch.float32

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                self._caller_dtype = torch.get_default_dtype()
                torch.set_default_dtype(torch.float32)
            self._depth += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                torch.set_default_dtype(self._caller_dtype)


# For every entry point that fits or scores, since even dividing two integer tensors gives the default dtype.
use_float32_default = _Float32Default()


def get_batch_size(cpu_batch_size: int, device: torch.device) -> int:
    """Return `cpu_batch_size`, which should fit the CPU cache, or on a GPU that much per GiB of memory."""
    if device.type != "cuda":
        return cpu_batch_size
    memory_gib = torch.cuda.get_device_properties(device).total_memory >> 30
    return cpu_batch_size * min(max(memory_gib, 1), _MAX_BATCH_SCALE)


def map_parallel[Chunk, Result](
    function: Callable[[Chunk], Result], chunks: Sequence[Chunk], device: torch.device
) -> Iterator[Result]:
    """Yield `function(chunk)` in order.

    On a CPU, one chunk per thread is faster than all threads on each small tensor operation.
    """
    thread_count = torch.get_num_threads()
    if device.type != "cpu" or min(thread_count, len(chunks)) < 2:
        yield from map(function, chunks)
        return
    worker_count = min(thread_count, len(chunks), _MAX_WORKERS)
    pool = ThreadPoolExecutor(
        worker_count, initializer=torch.set_num_threads, initargs=(thread_count // worker_count,)
    )
    try:
        yield from pool.map(function, chunks)
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)  # the workers' setting also became the default of new threads


@contextmanager
def run_in_background[Result](function: Callable[[], Result], size: int) -> Iterator[Callable[[], Result]]:
    """Start `function` in a thread, and yield a function that waits for its result.

    The thread uses the cores that the caller's sequential steps leave idle. If `function` processes a `size`
    of only a few values, or there is one core, it runs when its result is first requested.
    """
    thread_count = torch.get_num_threads()
    if thread_count < 2 or size < _MIN_BACKGROUND_SIZE:
        yield cache(function)
        return
    pool = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(thread_count // 2,))
    try:
        yield pool.submit(function).result
    finally:
        pool.shutdown(wait=False)  # an interrupt must not wait for `function`
        torch.set_num_threads(thread_count)


def hash_combine(key: Tensor, *parts: Tensor | int) -> Tensor:
    """Return a 64-bit hash of `key` and `parts`. Model files store these hashes, so it must never change."""
    if key.is_cpu and key.dim():  # NumPy is twice as fast, since it can shift unsigned integers
        operands = (part.numpy() if isinstance(part, Tensor) else part for part in parts)
        return torch.from_numpy(reduce(_mix_hash, operands, key.numpy()))
    return reduce(_mix_hash, parts, key)


def _mix_hash(key: Any, part: Any) -> Any:
    key = _multiply_folded(key, -7046029254386353131) + part
    return _multiply_folded(key, -4658895280553007687)


def _multiply_folded(key: Any, multiplier: int) -> Any:
    """XOR the high 32 bits into the low, then multiply. Sign extension would make k and ~k collide."""
    is_tensor = isinstance(key, Tensor)
    folded = (key >> 32).bitwise_and_(0xFFFFFFFF) if is_tensor else (key.view(np.uint64) >> 32).view(np.int64)
    folded ^= key
    folded *= multiplier
    return folded


def hash_to_uniform(keys: Tensor, seed: int, stream: int = 1) -> Tensor:
    """Map each key to a uniform number in [0, 1). Each `seed` and `stream` gives an independent mapping."""
    return (hash_combine(keys, seed, stream) >> 40) / (1 << 24) + 0.5


def sample_uniform_like(tensor: Tensor, seed: int) -> Tensor:
    """Return uniform numbers in [0, 1) with the shape of `tensor` that are the same on every device."""
    return hash_to_uniform(torch.arange(tensor.numel(), device=tensor.device), seed).view(tensor.shape)


def sample_permutation(tensor: Tensor, seed: int) -> Tensor:
    """Return a random permutation of `len(tensor)` indices that is the same on every device."""
    return hash_combine(arange_like(tensor), seed, 1).argsort()


def pack_keys(high: Tensor, low: Tensor | int) -> Tensor:
    """Pack two non-negative integers, with `low` below 2^31, into one key that sorts as the pair does."""
    return torch.add(low, high, alpha=1 << 31) if isinstance(low, Tensor) else (high << 31) + low


def unpack_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    return keys >> 31, keys & ((1 << 31) - 1)


def arange_like(tensor: Tensor) -> Tensor:
    return torch.arange(len(tensor), device=tensor.device)


def find_nonzero(mask: Tensor) -> Tensor:
    """Return the indices of the nonzero elements of the flattened `mask`."""
    if mask.is_cpu:  # NumPy is several times faster than torch
        return torch.from_numpy(np.flatnonzero(mask.detach().numpy()))
    return mask.flatten().nonzero().squeeze(1)


def find_nonzero_cells(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the row indices and the column indices of the nonzero elements of a matrix."""
    indices = find_nonzero(mask)
    rows = indices // max(mask.shape[1], 1)
    return rows, indices.sub_(rows, alpha=mask.shape[1])


def safe_log(values: Tensor) -> Tensor:
    return values.clamp(min=torch.finfo(values.dtype).tiny).log()


def pad_to_length(values: Tensor, length: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, length - len(values)))


def gather_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Return `table[indices]` for non-negative indices, several times faster than indexing on a CPU."""
    if indices.dim() == 1:
        return table.index_select(0, indices)
    return table.index_select(0, indices.flatten()).view(indices.shape + table.shape[1:])


def gather_rows_column_major(matrix: Tensor, indices: Tensor) -> Tensor:
    """Return `matrix[indices]` in column-major order, in which reducing or scaling short rows is fast."""
    return matrix.T.contiguous().index_select(1, indices).T


def gather_cells(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return `table[rows, columns]` for non-negative indices."""
    if table.dim() == 2 and table.stride(0) == 1:  # column-major
        return gather_rows(table.T.flatten(), rows.add(columns, alpha=len(table)))
    return gather_rows(table.flatten(0, 1), columns.add(rows, alpha=table.shape[1]))


def gather_or_default(table: Tensor, indices: Tensor, default: float = 0) -> Tensor:
    """Return `table[indices]`, with `default` where an index is negative or past the end."""
    if len(table) <= indices.numel():
        default_row = table.new_full((1, *table.shape[1:]), default)
        return gather_rows(
            torch.cat([default_row, table, default_row]), (indices + 1).clamp_(0, len(table) + 1)
        )
    clamped = indices.clamp(0, len(table) - 1)
    is_out_of_range = (clamped != indices).reshape(indices.shape + (1,) * (table.dim() - 1))
    return gather_rows(table, clamped).masked_fill_(is_out_of_range, default)


def index_fields[Record: Any](record: Record, indices: Tensor) -> Record:
    """Apply a mask or non-negative `indices` to every field of a dataclass of tensors."""
    indices = find_nonzero(indices) if indices.dtype == torch.bool else indices
    return replace(
        record, **{field.name: gather_rows(getattr(record, field.name), indices) for field in fields(record)}
    )


def concatenate_fields[Record: Any](records: list[Record]) -> Record:
    names = [field.name for field in fields(records[0])]
    return replace(
        records[0], **{name: torch.cat([getattr(record, name) for record in records]) for name in names}
    )


def can_use_bincount(keys: Tensor) -> bool:
    """Return whether the range of `keys` is small enough for `bincount`, which is far faster than a sort."""
    return len(keys) > 0 and int(keys.max()) < _MAX_BINS_PER_KEY * len(keys) + _BASE_BIN_COUNT


def factorize_keys(keys: Tensor, index_dtype: torch.dtype = torch.long) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct values of the non-negative `keys`, and each key's index among them."""
    if not can_use_bincount(keys):
        distinct_keys, indices = keys.unique(return_inverse=True)
        return distinct_keys, indices.to(index_dtype)
    is_present = torch.bincount(keys) > 0
    return find_nonzero(is_present), gather_rows(is_present.cumsum(0, dtype=index_dtype) - 1, keys)


def count_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct values of the non-negative `keys`, and the count of each."""
    if not len(keys) or int(keys.max()) >= len(keys) + _BASE_BIN_COUNT:
        return sort_keys(keys).unique_consecutive(return_counts=True)
    counts = torch.bincount(keys)
    distinct_keys = find_nonzero(counts > 0)
    return distinct_keys, gather_rows(counts, distinct_keys)


def sort_keys(keys: Tensor) -> Tensor:
    """Return the 1-D `keys` in ascending order."""
    if keys.is_cpu:  # NumPy is several times faster, since it computes no indices
        return torch.from_numpy(np.sort(keys.numpy()))
    return keys.sort().values


def find_representatives(keys: Tensor, level: int = 0) -> Tensor:
    """Return an index into the 1-D `keys` for each key. Equal keys get the same index, which holds that key.

    On a CPU this hashes instead of sorting. Colliding keys are retried with the hash of the next `level`.
    """
    positions = arange_like(keys)
    if not keys.is_cpu or len(keys) < _MIN_HASHED_LOOKUPS:
        inverse = keys.unique(return_inverse=True)[1]
        return gather_rows(torch.empty_like(positions).scatter_(0, inverse, positions), inverse)
    bit_count = len(keys).bit_length()
    buckets = _hash_to_buckets(keys, bit_count, level)
    indices = gather_rows(positions.new_empty(1 << bit_count).scatter_(0, buckets, positions), buckets)
    misses = find_nonzero(gather_rows(keys, indices) != keys)
    retry_indices = find_representatives(gather_rows(keys, misses), level + 1)
    return indices.scatter_(0, misses, gather_rows(misses, retry_indices))


def deduplicate_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of one element for each distinct key, and each element's index among those."""
    representatives = find_representatives(keys)
    indices = find_nonzero(representatives == arange_like(keys))
    ranks = torch.empty_like(representatives).scatter_(0, indices, arange_like(indices))
    return indices, gather_rows(ranks, representatives)


def count_occurrences(keys: Tensor) -> Tensor:
    """Return, for each element, the number of elements with the same key."""
    if keys.is_floating_point():
        keys = keys.unique(return_inverse=True)[1]
    representatives = find_representatives(keys.flatten().long())
    return gather_rows(count_indices(representatives, len(representatives)), representatives).view(keys.shape)


def count_indices(indices: Tensor, length: int) -> Tensor:
    """Return `bincount` of a known `length`, without its search for the range of `indices`."""
    return indices.new_zeros(length).scatter_add_(0, indices, indices.new_ones(1).expand(len(indices)))


def _hash_to_buckets(keys: Tensor, bit_count: int, level: int) -> Tensor:
    hashes = keys * (_GOLDEN_RATIO_MULTIPLIER * (2 * level + 1) % 2**63)
    return hashes.bitwise_right_shift_(64 - bit_count).bitwise_and_((1 << bit_count) - 1)


def find_sorted(sorted_keys: Tensor, keys: Tensor) -> Tensor:
    """Return the index of each of `keys` in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return torch.full_like(keys, -1)
    indices = torch.searchsorted(sorted_keys, keys.contiguous()).clamp_(max=len(sorted_keys) - 1)
    return indices.masked_fill_(gather_rows(sorted_keys, indices) != keys, -1)


class HashIndex:
    """`find_sorted` through a hash table, since binary search in many keys misses the cache at every step.

    Colliding keys go to an overflow index, whose higher `level` selects another hash function.
    """

    def __init__(self, sorted_keys: Tensor, level: int = 0) -> None:
        self.keys, self._level = sorted_keys, level

    def find_keys(self, keys: Tensor) -> Tensor:
        """Return the index of each of `keys`, or -1."""
        if not self._uses_hashing(keys):
            return find_sorted(self.keys, keys)
        indices, misses = self._probe_table(keys.flatten())
        return indices.long().index_fill_(0, misses, -1).view(keys.shape)

    def gather_values(self, values: Tensor, keys: Tensor) -> Tensor:
        """Return the row of `values` at the index of each of `keys`, or zeros for an absent key."""
        if not self._uses_hashing(keys):
            return gather_or_default(values, find_sorted(self.keys, keys))
        indices, misses = self._probe_table(keys.flatten())
        return gather_rows(values, indices).index_fill_(0, misses, 0).view(keys.shape + values.shape[1:])

    def build_table(self) -> None:
        """Build the hash table now. Otherwise each of several threads would build it at its first lookup."""
        if self._uses_hashing(self.keys):
            self._hash_table[2].build_table()

    def _uses_hashing(self, keys: Tensor) -> bool:
        """On a GPU, binary search is fast and does not synchronize with the host."""
        return keys.is_cpu and len(self.keys) >= _MIN_HASHED_KEYS and keys.numel() >= _MIN_HASHED_LOOKUPS

    def _probe_table(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Return the int32 index of each key, arbitrary for an absent key, and the positions of those."""
        table, overflow_indices, overflow = self._hash_table
        entries = gather_rows(table, self._compute_buckets(keys))
        indices = entries & _INDEX_MASK
        is_miss = gather_rows(self.keys, indices) != keys
        retries = find_nonzero(is_miss & (entries != indices))
        retry_indices = overflow.find_keys(gather_rows(keys, retries))
        hits = find_nonzero(retry_indices >= 0)
        retries = gather_rows(retries, hits)
        indices.scatter_(0, retries, gather_rows(overflow_indices, gather_rows(retry_indices, hits)))
        return indices, find_nonzero(is_miss.index_fill_(0, retries, False))

    def _compute_buckets(self, keys: Tensor) -> Tensor:
        return _hash_to_buckets(keys, (2 * len(self.keys)).bit_length(), self._level)

    @cached_property
    def _hash_table(self) -> tuple[Tensor, Tensor, "HashIndex"]:
        """The buckets, the indices of the keys that overflowed, and the index of those keys.

        A bucket holds the index of one key. Its sign bit is set if other keys of that bucket overflowed.
        """
        buckets = self._compute_buckets(self.keys)
        entries = torch.arange(len(buckets), dtype=torch.int32, device=buckets.device)
        table = entries.new_zeros(1 << (2 * len(self.keys)).bit_length()).scatter_(0, buckets, entries)
        overflow_indices = find_nonzero(gather_rows(table, buckets) != entries)
        full_buckets = gather_rows(buckets, overflow_indices)
        table.scatter_(0, full_buckets, gather_rows(table, full_buckets) | ~_INDEX_MASK)
        overflow = HashIndex(gather_rows(self.keys, overflow_indices), self._level + 1)
        return table, overflow_indices.int(), overflow


class KeyCache:
    """A direct-mapped set of 64-bit hashes, in which a new key may evict another. Threads can share it."""

    def __init__(self, device: torch.device) -> None:
        # An empty entry holds a key that belongs to another bucket.
        self._entries = torch.zeros(1 << _CACHE_BITS, dtype=torch.long, device=device)
        self._entries[0] = -1

    def contains_keys(self, keys: Tensor) -> Tensor:
        return gather_rows(self._entries, self._compute_buckets(keys)) == keys

    def add_keys(self, keys: Tensor) -> None:
        self._entries.scatter_(0, self._compute_buckets(keys), keys)

    def _compute_buckets(self, keys: Tensor) -> Tensor:
        return (keys >> (64 - _CACHE_BITS)).bitwise_and_((1 << _CACHE_BITS) - 1)


def expand_segments(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return each element's segment and its offset in it, for consecutive segments of these `lengths`."""
    segment_ids = torch.repeat_interleave(lengths)
    return segment_ids, arange_like(segment_ids) - gather_rows(lengths.cumsum(0) - lengths, segment_ids)


def segment_sum(values: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    values = values.float() if values.dtype == torch.bool else values
    if values.dim() == 2 and values.stride(0) == 1:  # column-major
        sums = values.new_zeros((values.shape[1], segment_count))
        return sums.scatter_add_(1, segment_ids.long().expand(len(sums), -1), values.T).T
    return values.new_zeros((segment_count, *values.shape[1:])).index_add_(0, segment_ids, values)


def segment_max(values: Tensor, segment_ids: Tensor, segment_count: int, empty_value: float = 0) -> Tensor:
    return values.new_full((segment_count,), empty_value).scatter_reduce_(
        0, segment_ids, values, "amax", include_self=False
    )


def segment_argmax(values: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    """Return the index of each segment's first maximum, or -1 for an empty segment."""
    max_indices = find_nonzero(
        values == gather_rows(segment_max(values, segment_ids, segment_count), segment_ids)
    )
    return -segment_max(-max_indices, gather_rows(segment_ids, max_indices), segment_count, empty_value=1)


def segment_logsumexp(values: Tensor, segment_ids: Tensor, segment_count: int) -> Tensor:
    maxima = values.new_full((segment_count,), -1e30).scatter_reduce_(0, segment_ids, values.detach(), "amax")
    shifted = (values - gather_rows(maxima, segment_ids)).clamp(min=_MIN_EXPONENT)
    return maxima + segment_sum(shifted.exp(), segment_ids, segment_count).log()


def segment_argsort(segment_ids: Tensor, scores: Tensor) -> Tensor:
    """Return the stable order by ascending segment and then by descending score."""
    score_order = scores.argsort(descending=True, stable=True)
    return gather_rows(score_order, gather_rows(segment_ids, score_order).argsort(stable=True))


def segment_rank(segment_ids: Tensor, scores: Tensor) -> Tensor:
    """Return each element's rank in its segment, 0 for the highest score."""
    order = segment_argsort(segment_ids, scores)
    _, ranks = expand_segments(gather_rows(segment_ids, order).unique_consecutive(return_counts=True)[1])
    return torch.empty_like(ranks).scatter(0, order, ranks)


def fit_isotonic(numerators: Tensor, denominators: Tensor) -> Tensor:
    """Fit a non-decreasing sequence to `numerators / denominators` along the last axis.

    This is isotonic regression weighted by `denominators`, computed by the min-max formula over the
    interval sums `[..., start, end]`.
    """
    interval_sums = [
        values.cumsum(-1)[..., None, :] - (values.cumsum(-1) - values)[..., :, None]
        for values in (numerators.double(), denominators.double())
    ]
    is_empty_interval = torch.ones_like(interval_sums[0], dtype=torch.bool).tril(-1)
    ratios = (interval_sums[0] / interval_sums[1]).masked_fill(is_empty_interval, torch.inf)
    min_ratios = ratios.flip(-1).cummin(-1).values.flip(-1)
    return min_ratios.masked_fill(is_empty_interval, -torch.inf).amax(-2)


@dataclass(frozen=True)
class SparseSums:
    """Sums by integer key. An absent key has the sum 0."""

    keys: Tensor  # `[keys]`, sorted and distinct
    sums: Tensor  # `[keys, ...]`

    @classmethod
    def from_weights(cls, keys: Tensor, weights: Tensor) -> Self:
        keys, inverse = keys.unique(return_inverse=True)
        return cls(keys, segment_sum(weights, inverse, len(keys)))

    @classmethod
    def from_repeated_keys(cls, keys: Tensor, weights: Tensor) -> Self:
        """Return `from_weights`, which this outperforms if few of the `keys` are distinct."""
        indices, inverse = deduplicate_keys(keys)
        return cls.from_weights(gather_rows(keys, indices), segment_sum(weights, inverse, len(indices)))

    def __add__(self, other: Self) -> Self:
        return self.from_weights(torch.cat([self.keys, other.keys]), torch.cat([self.sums, other.sums]))

    def __getitem__(self, keys: Tensor) -> Tensor:
        return self.index.gather_values(self.sums, keys)

    @cached_property
    def index(self) -> HashIndex:
        return HashIndex(self.keys)
