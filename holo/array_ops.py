"""Segments, row pairs, bit sketches and probabilities in NumPy, without the import of torch or SciPy."""

import math
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

RowPairs = tuple[np.ndarray, np.ndarray]  # left row indices and right row indices
HashSalts = tuple[np.ndarray, np.ndarray]  # a hash per left and per right row; only equal hashes can pair
HASH_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)  # odd, so multiplication modulo 2^64 is invertible
FILTER_TOLERANCE = 1e-9  # margin that keeps rounding errors from filtering out a matching pair


def concatenate_ranges(starts: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
    """Concatenate `range(start, start + size)` for each of `starts` and `sizes`."""
    values = np.repeat(starts - compute_segment_starts(sizes), sizes)
    values += np.arange(len(values))
    return values


def compute_segment_starts(sizes: np.ndarray) -> np.ndarray:
    return sizes.cumsum() - sizes


def compute_segment_ids(sizes: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(sizes)), sizes)


def rank_within_runs(sorted_keys: np.ndarray) -> np.ndarray:
    """Return each element's offset in its run of equal keys."""
    return concatenate_ranges(
        0, np.diff(np.flatnonzero(_mark_run_starts(sorted_keys)), append=len(sorted_keys))
    )


def split_by_size(sizes: np.ndarray, max_total: int) -> Iterator[slice]:
    """Yield consecutive slices whose `sizes`, excluding the last, sum to less than `max_total`."""
    starts = np.flatnonzero(_mark_run_starts(compute_segment_starts(sizes) // max_total))
    return (slice(*bounds) for bounds in pairwise([*starts, len(sizes)]))


def sort_unique(keys: np.ndarray) -> np.ndarray:
    sorted_keys = np.sort(keys)  # several times faster than np.unique, which hashes
    return sorted_keys[_mark_run_starts(sorted_keys)]


def pack_row_pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left << 32) + right


def unpack_row_pairs(keys: np.ndarray) -> RowPairs:
    return keys >> 32, keys & 0xFFFFFFFF


def deduplicate_pairs(left: np.ndarray, right: np.ndarray) -> RowPairs:
    return unpack_row_pairs(sort_unique(pack_row_pairs(left, right)))


def concatenate_pairs(pair_batches: Iterable[RowPairs]) -> RowPairs:
    empty = np.zeros(0, int)
    left, right = map(np.concatenate, zip((empty, empty), *pair_batches, strict=True))
    return left, right


def union_pairs(pair_batches: Iterable[RowPairs]) -> RowPairs:
    """Return the distinct pairs of all batches, sorted."""
    return deduplicate_pairs(*concatenate_pairs(pair_batches))


def rank_by_frequency(codes: np.ndarray) -> np.ndarray:
    """Renumber `codes` by ascending frequency, so that the rarest is 0."""
    return np.bincount(codes).argsort(kind="stable").argsort()[codes]


def compute_bit_sketches(ranks: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a 64-bit sketch per set. `ranks` holds the elements of consecutive sets of these `sizes`.

    The Hamming distance of two sketches is at most the size of the sets' symmetric difference.
    """
    prefix_xor = np.zeros(len(ranks) + 1, np.uint64)
    np.bitwise_xor.accumulate(np.uint64(1) << (ranks % 64).astype(np.uint64), out=prefix_xor[1:])
    return prefix_xor[compute_segment_starts(sizes)] ^ prefix_xor[sizes.cumsum()]


def compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-np.asarray(logits, float)))


def compute_binomial_tail(successes: np.ndarray, trials: np.ndarray, rates: np.ndarray | float) -> np.ndarray:
    """Return P(X >= successes) for X ~ Binomial(trials, rates), in the time of sum(trials - successes)."""
    arguments = np.broadcast_arrays(successes, trials, rates)
    successes, trials, rates = map(np.ravel, arguments)
    term_counts = (trials - successes + 1).clip(0)
    tests, counts = compute_segment_ids(term_counts), concatenate_ranges(successes, term_counts)
    log_factorials = np.fromiter(map(math.lgamma, range(1, trials.max(initial=0) + 2)), float)
    trials, rates, failures = trials[tests], rates[tests], trials[tests] - counts
    with np.errstate(divide="ignore", invalid="ignore"):  # a rate of 0 or 1
        log_terms = np.where(counts > 0, counts * np.log(rates), 0)
        log_terms += np.where(failures > 0, failures * np.log1p(-rates), 0)
    log_terms += log_factorials[trials] - log_factorials[counts] - log_factorials[failures]
    return np.bincount(tests, np.exp(log_terms), len(term_counts)).reshape(arguments[0].shape)


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    return np.concatenate([np.ones(min(len(values), 1), bool), values[1:] != values[:-1]])
