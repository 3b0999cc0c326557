"""Exact candidate generators: a full scan, a prefix index for token sets, and a segment index for edits.

A generator first finds the ranges of index entries that each left row must read, and then filters those
entries into candidate pairs. The size of each step is known before it runs, which bounds memory.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
import pandas as pd

from holo.array_ops import (
    FILTER_TOLERANCE,
    HASH_MULTIPLIER,
    HashSalts,
    RowPairs,
    compute_bit_sketches,
    compute_segment_ids,
    compute_segment_starts,
    concatenate_ranges,
    rank_by_frequency,
    rank_within_runs,
    split_by_size,
)
from holo.joins.conditions import JoinPredicate
from holo.joins.scores import MeasureScorer, TokenSetScorer, to_code_points

_SCAN_SIZE_PER_COST = 12  # characters or tokens that a scan compares for the cost of one index entry
_SIZE_BITS = 24  # enough for the length of any cell
_HASH_BASE = 0x9E3779B97F4A7C15  # odd, so invertible modulo 2**64. A collision only adds a candidate.
_EFFECTIVE_ALPHABET_SIZE = 8.0  # inverse probability that two texts have the same character at a position
_SEGMENT_LOOKUP_COST = 8  # relative to reading one entry
_CHARACTER_BATCH_SIZE = 1 << 20
_MAX_SKETCH_MEAN_LENGTH = 128  # for longer texts the count filter costs more than it saves
_EMPTY_SEGMENT = -1  # number of the segment that all texts of one length share


@dataclass(frozen=True)
class IndexRanges:
    """Ranges of index entries that left rows must read. Each field is `[ranges]`, sorted by `rows`."""

    rows: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    filter_limits: np.ndarray  # the left row's input to the generator's filter

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        return type(self)(
            self.rows[selection], self.starts[selection], self.sizes[selection], self.filter_limits[selection]
        )

    def select_rows(self, rows: np.ndarray) -> Self:
        return self[slice(*self.rows.searchsorted([rows[0], rows[-1] + 1]))]

    def sum_sizes_by_row(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows.searchsorted(self.rows), self.sizes, len(rows))

    def get_left_rows(self, positions: np.ndarray) -> np.ndarray:
        """Return the left row of each of `positions` in the concatenation of all ranges."""
        return self.rows[self.sizes.cumsum().searchsorted(positions, "right")]


class CandidateGenerator(ABC):
    """Proposes the pairs on which a clause is verified. Left `rows` must be in ascending order."""

    name: str
    read_cost = 1.0  # relative cost of reading one entry of a range

    @abstractmethod
    def estimate_cost(self, rows: np.ndarray) -> np.ndarray:
        """Return an upper bound on the number of ranges of each row."""

    @abstractmethod
    def find_ranges(self, rows: np.ndarray, upper_triangle_only: bool) -> IndexRanges:
        """Look up `rows`. With `upper_triangle_only`, right rows up to the left row may be omitted."""

    @abstractmethod
    def generate_candidates(self, ranges: IndexRanges) -> RowPairs:
        """Return the candidate pairs in `ranges`, possibly with duplicates."""


class ExhaustiveGenerator(CandidateGenerator):
    """Gives each left row one range, which spans the right table."""

    def __init__(self, scorer: MeasureScorer) -> None:
        self.scorer = scorer

    def estimate_cost(self, rows: np.ndarray) -> np.ndarray:
        return np.ones_like(rows)

    def find_ranges(self, rows: np.ndarray, upper_triangle_only: bool) -> IndexRanges:
        rows = rows[self.scorer.is_comparable[rows]]
        # Blocks are as wide as the right table, also where only a part of it is needed.
        sizes = np.full(len(rows), len(self.scorer.texts) - self.scorer.right_offset)
        return IndexRanges(rows, (rows + 1) * upper_triangle_only, sizes, rows)


class FullScan(ExhaustiveGenerator):
    """Compares all pairs in blocks, which is faster than an index if the threshold is loose."""

    name = "scan"

    def __init__(self, scorer: MeasureScorer, predicate: JoinPredicate) -> None:
        super().__init__(scorer)
        self.predicate = predicate
        self.read_cost = 1 + float(scorer.sizes.mean()) / _SCAN_SIZE_PER_COST

    def generate_candidates(self, ranges: IndexRanges) -> RowPairs:
        right = self.scorer.right_rows
        right = right[right >= ranges.starts.min(initial=len(self.scorer.texts))]
        scores = self.scorer.score_matrix(ranges.rows, right, self.predicate.bound)
        left_indices, right_indices = self.predicate.evaluate_scores(scores).nonzero()
        return ranges.rows[left_indices], right[right_indices]


class PrefixIndex(CandidateGenerator):
    """Index for Jaccard and cosine, with prefix, length, position and count filters.

    With the tokens of every set sorted rarest first, two sets with a large overlap share a prefix token.
    """

    name = "prefixes"
    read_cost = 3.0

    def __init__(self, scorer: TokenSetScorer, bound: float, salts: HashSalts) -> None:
        self.scorer, self.bound, self.salts = scorer, bound * (1 - FILTER_TOLERANCE), salts[0]
        self.is_jaccard = scorer.measure.function == "jaccard"
        self.token_offsets, self.sketches = (
            compute_segment_starts(scorer.sizes),
            compute_bit_sketches(scorer.token_ids, scorer.sizes),
        )
        text_indices, tokens, sizes, remaining_counts = self._list_prefix_tokens(
            scorer.right_rows + scorer.right_offset
        )
        keys = _pack_token_keys(tokens, salts[1][text_indices - scorer.right_offset]) + sizes
        order = keys.argsort(kind="stable")
        self.keys, self.rows = keys[order], text_indices[order] - scorer.right_offset
        self.sizes, self.remaining_token_counts = (
            sizes[order].astype(np.int32),
            remaining_counts[order].astype(np.int32),
        )
        self.entry_sketches = self.sketches[text_indices[order]]

    def estimate_cost(self, rows: np.ndarray) -> np.ndarray:
        sizes = self.scorer.sizes[rows]
        return (sizes - self._compute_min_overlap(sizes) + 1).clip(0)

    def find_ranges(self, rows: np.ndarray, upper_triangle_only: bool) -> IndexRanges:
        """Apply the length filter: the later the first shared token, the smaller the right set must be."""
        rows, tokens, sizes, remaining_counts = self._list_prefix_tokens(
            rows[self.scorer.is_comparable[rows]]
        )
        if self.is_jaccard:
            max_sizes = remaining_counts / self.bound + remaining_counts - sizes
        else:
            max_sizes = (remaining_counts / self.bound) ** 2 / sizes
        max_sizes = max_sizes.clip(0, 2**_SIZE_BITS - 1).astype(int)
        token_keys = _pack_token_keys(tokens, self.salts[rows])
        starts = self.keys.searchsorted(token_keys + self._compute_min_overlap(sizes))
        stops = self.keys.searchsorted(token_keys + max_sizes, "right")
        return IndexRanges(rows, starts, (stops - starts).clip(0), sizes.astype(np.int32))

    def generate_candidates(self, ranges: IndexRanges) -> RowPairs:
        """Apply the position and count filters, each of which bounds the overlap."""
        entries = concatenate_ranges(ranges.starts, ranges.sizes)
        left_sizes, right_sizes = np.repeat(ranges.filter_limits, ranges.sizes), self.sizes.take(entries)
        differences = np.repeat(self.sketches[ranges.rows], ranges.sizes) ^ self.entry_sketches.take(entries)
        count_bound = (left_sizes + right_sizes - np.bitwise_count(differences)) >> 1
        max_overlap = np.minimum(self.remaining_token_counts.take(entries), count_bound)
        passing_indices = np.flatnonzero(
            self.scorer.score_overlap(max_overlap, left_sizes.astype(float), right_sizes) >= self.bound
        )
        return ranges.get_left_rows(passing_indices), self.rows[entries[passing_indices]]

    def _compute_min_overlap(self, sizes: np.ndarray) -> np.ndarray:
        """Return the minimum overlap that can pass, which is also the minimum size of the other set."""
        return np.ceil(sizes * self.bound ** (1 if self.is_jaccard else 2)).astype(int).clip(1)

    def _list_prefix_tokens(
        self, text_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return, per prefix token, its text index, token id, set size and the token count from it onward."""
        prefix_lengths = self.estimate_cost(text_indices)
        text_indices, positions = (
            np.repeat(text_indices, prefix_lengths),
            concatenate_ranges(0, prefix_lengths),
        )
        sizes = self.scorer.sizes[text_indices]
        return (
            text_indices,
            self.scorer.token_ids[self.token_offsets[text_indices] + positions],
            sizes,
            sizes - positions,
        )


def _pack_token_keys(tokens: np.ndarray, salts: np.ndarray) -> np.ndarray:
    """Return keys whose low `_SIZE_BITS` are free for a set size. A collision only adds a candidate."""
    return (tokens + (salts >> np.uint64(_SIZE_BITS + 2)).view(np.int64)) << _SIZE_BITS


class SegmentIndex(CandidateGenerator):
    """Index for edit distance, after Pass-Join (Li, Deng, Wang and Feng, VLDB 2011).

    If a text is split into k + 1 segments, k edits leave one segment intact and shift it by at most k.
    """

    name = "segments"

    def __init__(self, scorer: MeasureScorer, bound: float, salts: HashSalts) -> None:
        self.scorer, self.bound, self.salts, sizes = scorer, bound, salts[0], scorer.sizes
        self.text_offsets, code_points = compute_segment_starts(sizes), to_code_points(scorer.strings)
        powers, self.inverse_powers = (
            _compute_powers(base, sizes.max() + 1) for base in (_HASH_BASE, pow(_HASH_BASE, -1, 2**64))
        )
        self.prefix_hashes = np.zeros(len(code_points) + 1, np.uint64)
        for batch in split_by_size(sizes, _CHARACTER_BATCH_SIZE):
            terms, start = powers[concatenate_ranges(0, sizes[batch])], self.text_offsets[batch.start]
            self.prefix_hashes[start + 1 :][: len(terms)] = terms * code_points[start:][: len(terms)].astype(
                np.uint64
            )
        self.prefix_hashes.cumsum(out=self.prefix_hashes)
        self.sketches = _compute_character_sketches(code_points, sizes)

        rows = scorer.right_rows
        lengths = sizes[rows + scorer.right_offset]
        self.lengths, self.length_counts = np.unique(lengths, return_counts=True)
        counts = self._count_segments(lengths) + 1
        rows, lengths, segment_numbers = (
            np.repeat(rows, counts),
            np.repeat(lengths, counts),
            concatenate_ranges(-1, counts),
        )
        self.row_mask = np.uint64(2 ** (len(sizes) + 1).bit_length() - 1)
        labels = _pack_segment_labels(lengths, segment_numbers).view(np.uint64) + salts[1][rows]
        keys = self._hash_segments(
            rows + scorer.right_offset, *self._locate_segments(lengths, segment_numbers), labels
        )
        self.keys = np.sort(keys | rows.astype(np.uint64))
        self.rows = (self.keys & self.row_mask).astype(np.int64)
        self.entry_sketches = self.sketches[self.rows + scorer.right_offset]
        self._get_probes = lru_cache(256)(self._build_probes)

    def estimate_cost(self, rows: np.ndarray) -> np.ndarray:
        length_ids, lengths = pd.factorize(self.scorer.sizes[rows])
        return np.array([self._get_probes(length).shape[1] for length in lengths], int)[length_ids]

    def find_ranges(self, rows: np.ndarray, upper_triangle_only: bool) -> IndexRanges:
        rows = rows[self.scorer.is_comparable[rows]]
        length_ids, lengths = pd.factorize(self.scorer.sizes[rows])
        probes = [self._get_probes(length) for length in lengths]
        probe_counts = np.array([length_probes.shape[1] for length_probes in probes], int)
        probe_table = np.concatenate([np.zeros((4, 0), int), *probes], 1)
        positions, sizes, labels, limits = probe_table.take(
            concatenate_ranges(compute_segment_starts(probe_counts)[length_ids], probe_counts[length_ids]), 1
        )
        rows = np.repeat(rows, probe_counts[length_ids])
        keys = self._hash_segments(rows, positions, sizes, labels.view(np.uint64) + self.salts[rows])
        starts = self.keys.searchsorted(keys | ((rows + 1) * upper_triangle_only).astype(np.uint64))
        # Most probes find nothing, and need no second search.
        hits = np.flatnonzero(starts < len(self.keys))
        hits = hits[self.keys[starts[hits]] <= keys[hits] | self.row_mask]
        stops = self.keys.searchsorted(keys[hits] | self.row_mask)
        return IndexRanges(
            rows[hits], starts[hits], stops - starts[hits], limits[hits].clip(max=64).astype(np.uint8)
        )

    def generate_candidates(self, ranges: IndexRanges) -> RowPairs:
        """Apply the count filter: an edit removes at most one character and adds at most one."""
        entries = concatenate_ranges(ranges.starts, ranges.sizes)
        differences = self.entry_sketches.take(entries)
        differences ^= np.repeat(self.sketches[ranges.rows], ranges.sizes)
        passing_indices = np.flatnonzero(
            np.bitwise_count(differences) <= np.repeat(ranges.filter_limits, ranges.sizes)
        )
        return ranges.get_left_rows(passing_indices), self.rows[entries[passing_indices]]

    def _build_probes(self, length: int) -> np.ndarray:
        """Return `[4, probes]` for a left text: substring start, size, label and maximum sketch difference.

        A right length for which segment lookups cost more than reading all its rows gets one empty probe.
        """
        max_edits = self._compute_max_edits(np.maximum(self.lengths, length))
        is_reachable = np.abs(length - self.lengths) <= max_edits
        lengths, max_edits, row_counts = (
            self.lengths[is_reachable],
            max_edits[is_reachable],
            self.length_counts[is_reachable],
        )
        counts, length_gaps = self._count_segments(lengths), length - lengths
        lookup_counts = (max_edits**2 - length_gaps**2) // 2 + max_edits + 1
        collision_probability = _EFFECTIVE_ALPHABET_SIZE ** -(lengths // np.maximum(counts, 1))
        use_segments = (max_edits < counts) & (
            _SEGMENT_LOOKUP_COST * lookup_counts + lookup_counts * row_counts * collision_probability
            < row_counts
        )

        used_counts = np.where(use_segments, max_edits + 1, 1)
        lengths, max_edits, length_gaps = (
            np.repeat(values, used_counts) for values in (lengths, max_edits, length_gaps)
        )
        segment_numbers = concatenate_ranges(np.where(use_segments, 0, _EMPTY_SEGMENT), used_counts)
        positions, sizes = self._locate_segments(lengths, segment_numbers)
        # Some intact segment has no more edits on either side than it has segments on that side.
        earliest = (
            positions + np.maximum(-segment_numbers, length_gaps - (max_edits - segment_numbers))
        ).clip(0)
        latest = (positions + np.minimum(segment_numbers, length_gaps + (max_edits - segment_numbers))).clip(
            max=length - sizes
        )
        earliest[segment_numbers == _EMPTY_SEGMENT] = latest[segment_numbers == _EMPTY_SEGMENT] = 0
        shift_counts = (latest - earliest + 1).clip(0)
        probe_fields = np.repeat(
            [sizes, _pack_segment_labels(lengths, segment_numbers), 2 * max_edits - np.abs(length_gaps)],
            shift_counts,
            1,
        )
        return np.vstack([concatenate_ranges(earliest, shift_counts), probe_fields])

    def _compute_max_edits(self, max_lengths: np.ndarray) -> np.ndarray:
        if self.scorer.measure.is_distance:
            return np.minimum(max_lengths, self.bound).astype(int)
        return np.floor((1 - self.bound) * max_lengths + FILTER_TOLERANCE * (max_lengths + 1)).astype(int)

    def _count_segments(self, lengths: np.ndarray) -> np.ndarray:
        """Return enough segments for the longest text that could match, and at most one per character."""
        longest = lengths if self.scorer.measure.is_distance else lengths / max(self.bound, 0.5)
        return np.minimum(self._compute_max_edits(longest) + 1, lengths)

    def _locate_segments(
        self, lengths: np.ndarray, segment_numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and size of each segment."""
        counts = np.maximum(self._count_segments(lengths), 1)
        positions = lengths * segment_numbers.clip(0) // counts
        return positions, lengths * (segment_numbers + 1) // counts - positions

    def _hash_segments(
        self, text_indices: np.ndarray, positions: np.ndarray, sizes: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        """Hash substrings with their `labels`, leaving the bits of `row_mask` free for a row index."""
        starts = self.text_offsets[text_indices] + positions
        hashes = (self.prefix_hashes[starts + sizes] - self.prefix_hashes[starts]) * self.inverse_powers[
            positions
        ]
        return ((hashes * HASH_MULTIPLIER) ^ labels) * HASH_MULTIPLIER & ~self.row_mask


def _pack_segment_labels(lengths: np.ndarray, segment_numbers: np.ndarray) -> np.ndarray:
    return (lengths << 24) + segment_numbers + 1


def _compute_powers(base: int, count: int) -> np.ndarray:
    return np.append(np.uint64(1), np.full(count, base, np.uint64).cumprod())


def _compute_character_sketches(code_points: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a bit sketch of each text's character multiset: a second `a` differs from the first."""
    if sizes.mean() > _MAX_SKETCH_MEAN_LENGTH:
        return np.zeros(len(sizes), np.uint64)
    characters = np.sort((compute_segment_ids(sizes) << 21) + code_points)
    elements = (rank_within_runs(characters) << 21) + (characters & (2**21 - 1))
    return compute_bit_sketches(rank_by_frequency(pd.factorize(elements)[0]), sizes)
