"""An exact candidate generator for long texts, which compares bit sketches of all pairs.

Long texts share frequent words and n-grams, so an index proposes a large fraction of all pairs, and each
costs microseconds to verify. A sketch has the parity of a text's hashed tokens. Its Hamming distance to
another is at most the number of tokens in which the texts differ, and takes nanoseconds to compute.
"""

from functools import cached_property

import numpy as np

from holo.array_ops import (
    FILTER_TOLERANCE,
    HASH_MULTIPLIER,
    RowPairs,
    compute_segment_ids,
    compute_segment_starts,
    concatenate_pairs,
    split_by_size,
)
from holo.joins.indexes import ExhaustiveGenerator, IndexRanges
from holo.joins.scores import MeasureScorer, TokenSetScorer, tokenize_ngrams

_NGRAM_SIZE = 3  # for edit distance; an edit removes at most this many n-grams, and adds at most as many
_BITS_PER_DIFFERENCE = 5  # with fewer, collisions bring unrelated texts within the allowed distance
_MAX_WORDS = 64  # of 64 bits
_WORD_COST = 0.15  # of comparing one word, relative to reading one index entry
_BLOCK_PAIRS = 1 << 15  # compared at a time; small enough for the CPU cache
_BATCH_TOKENS = 1 << 18


class SketchScan(ExhaustiveGenerator):
    """The constructor computes only `read_cost`, so that a planner can reject the generator for free."""

    name = "sketches"

    def __init__(self, scorer: MeasureScorer, bound: float) -> None:
        super().__init__(scorer)
        limits = _compute_max_differences(scorer, bound) * (1 + FILTER_TOLERANCE)
        self.word_count = int(np.clip(np.ceil(limits.mean() * _BITS_PER_DIFFERENCE / 64), 1, _MAX_WORDS))
        self.max_distances = limits.clip(0, 64 * self.word_count).astype(np.uint16)
        self.read_cost = _WORD_COST * (self.word_count + 1)

    def generate_candidates(self, ranges: IndexRanges) -> RowPairs:
        rows, right_rows = ranges.rows, self.scorer.right_rows
        left_words, limits = self._sketches[:, rows, None], self.max_distances[rows, None]
        first = right_rows.searchsorted(ranges.starts.min(initial=len(self.scorer.texts)))
        pairs, block_size = [], _BLOCK_PAIRS // max(len(rows), 1) + 1
        for start in range(first, len(right_rows), block_size):
            right_words = self._right_sketches[:, start : start + block_size]
            distances = np.zeros((len(rows), right_words.shape[1]), np.uint16)
            for left_word, right_word in zip(left_words, right_words, strict=True):
                distances += np.bitwise_count(left_word ^ right_word)
            left_indices, right_indices = np.divmod(np.flatnonzero(distances <= limits), distances.shape[1])
            pairs.append((rows[left_indices], right_rows[start + right_indices]))
        return concatenate_pairs(pairs)

    @cached_property
    def _sketches(self) -> np.ndarray:
        """`[words, texts]`."""
        bit_count, sizes = 64 * self.word_count, self.scorer.sizes
        sketches, offsets = np.empty((self.word_count, len(sizes)), np.uint64), compute_segment_starts(sizes)
        for batch in split_by_size(sizes + bit_count, _BATCH_TOKENS):
            if isinstance(self.scorer, TokenSetScorer):
                rows = compute_segment_ids(sizes[batch])
                token_columns = iter([self.scorer.token_ids[offsets[batch.start] :][: len(rows)]])
            else:
                rows, token_columns = tokenize_ngrams(self.scorer.texts[batch], _NGRAM_SIZE)
            hashes = np.zeros(len(rows), np.uint64)
            for tokens in token_columns:
                hashes = (hashes + tokens.astype(np.uint64)) * HASH_MULTIPLIER
            bits = ((hashes >> np.uint64(32)).view(np.int64) * bit_count) >> 32
            counts = np.bincount(rows * bit_count + bits, minlength=len(sizes[batch]) * bit_count)
            sketches[:, batch] = np.packbits(counts & 1).view(np.uint64).reshape(-1, self.word_count).T
        return sketches

    @cached_property
    def _right_sketches(self) -> np.ndarray:
        return self._sketches.take(self.scorer.right_rows + self.scorer.right_offset, 1)


def _compute_max_differences(scorer: MeasureScorer, bound: float) -> np.ndarray:
    """Return, for each text, the most tokens in which it can differ from a text that satisfies `bound`."""
    sizes, function = scorer.sizes.astype(float), scorer.measure.function
    if scorer.measure.is_distance:
        return np.full(len(sizes), 2 * _NGRAM_SIZE * bound)
    max_growth = 1 / max(bound, FILTER_TOLERANCE) ** (2 if function == "cosine" else 1) - 1
    differences = sizes * max_growth + FILTER_TOLERANCE * (sizes + 1)
    return differences if isinstance(scorer, TokenSetScorer) else 2 * _NGRAM_SIZE * np.floor(differences)
