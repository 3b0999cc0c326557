"""Exact scores of join measures, the verification of row pairs, and the tokenizers shared with Spark."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist, cpdist
from scipy.sparse import csr_array

from holo.array_ops import (
    HASH_MULTIPLIER,
    HashSalts,
    RowPairs,
    compute_segment_ids,
    compute_segment_starts,
    concatenate_ranges,
    deduplicate_pairs,
    rank_by_frequency,
    split_by_size,
    union_pairs,
)
from holo.joins.conditions import SET_FUNCTIONS, JoinCondition, JoinPredicate, Measure
from holo.table.strings import get_string_lengths
from holo.table.table import Table

CODE_POINT_RADIX = 0x110001  # the number of code points, plus one for padding
_TOKEN_BATCH_SIZE = 1 << 21


def is_nonblank(texts: pa.Array) -> np.ndarray:
    return get_string_lengths(pc.utf8_trim_whitespace(texts)) > 0


def to_code_points(strings: np.ndarray) -> np.ndarray:
    return np.frombuffer("".join(strings).encode("utf-32-le"), np.int32)


def tokenize_words(texts: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Return the text index and the string of each word. An empty text has one empty word."""
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))
    return pc.list_parent_indices(words).to_numpy(), words.flatten()


def tokenize_ngrams(texts: pa.Array, size: int) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Return the text index of each n-gram, and `size` arrays `[n-grams]` of its code points plus one.

    A text shorter than `size` is one n-gram, padded with 0.
    """
    lengths = get_string_lengths(texts)
    ngram_counts = np.maximum(lengths - size + 1, 1)
    rows, starts = (
        compute_segment_ids(ngram_counts),
        concatenate_ranges(compute_segment_starts(lengths), ngram_counts),
    )
    code_points = np.append(to_code_points(texts.to_numpy(zero_copy_only=False)), np.zeros(size, np.int32))
    return rows, (
        (code_points[offset:].take(starts) + 1) * np.repeat(offset < lengths, ngram_counts)
        for offset in range(size)
    )


class MeasureScorer(ABC):
    """Scores one measure. `texts` holds both sides, with right row 0 at `right_offset`.

    Unless `blanks_match` is set, a pair with a blank text scores NaN, which fails every comparison.
    """

    sizes: np.ndarray  # of each text, in characters or tokens

    def __init__(
        self, measure: Measure, left: Table, right: Table, blanks_match: bool, eligible_rows: np.ndarray
    ) -> None:
        self.measure, self.texts, self.right_offset = measure, measure.left.extract_texts(left), 0
        if left is not right or measure.left != measure.right:
            self.texts, self.right_offset = (
                pa.concat_arrays([self.texts, measure.right.extract_texts(right)]),
                len(left),
            )
        self.is_comparable = is_nonblank(self.texts) | blanks_match
        self.right_rows = eligible_rows[self.is_comparable[eligible_rows + self.right_offset]]
        self._prepare_texts()

    @staticmethod
    def from_measure(
        measure: Measure, left: Table, right: Table, blanks_match: bool, eligible_rows: np.ndarray
    ) -> "MeasureScorer":
        scorer_class = TokenSetScorer if measure.function in SET_FUNCTIONS else EditDistanceScorer
        return scorer_class(measure, left, right, blanks_match, eligible_rows)

    def score_pairs(self, left: np.ndarray, right: np.ndarray, bound: float | None = None) -> np.ndarray:
        """Return `[pairs]` scores. A score worse than `bound` may be replaced by any other such score."""
        right = right + self.right_offset
        scores = self._compute_pair_scores(left, right, bound) if len(left) else np.zeros(0)
        return np.where(self.is_comparable[left] & self.is_comparable[right], scores, np.nan)

    def score_matrix(self, left: np.ndarray, right: np.ndarray, bound: float | None = None) -> np.ndarray:
        """Return `[left, right]` scores, with `bound` as in `score_pairs`."""
        right = right + self.right_offset
        scores = self._compute_score_matrix(left, right, bound)
        scores[~self.is_comparable[left]] = scores[:, ~self.is_comparable[right]] = np.nan
        return scores

    @abstractmethod
    def _prepare_texts(self) -> None: ...

    @abstractmethod
    def _compute_pair_scores(
        self, left: np.ndarray, right: np.ndarray, bound: float | None
    ) -> np.ndarray: ...

    @abstractmethod
    def _compute_score_matrix(
        self, left: np.ndarray, right: np.ndarray, bound: float | None
    ) -> np.ndarray: ...

    @cached_property
    def strings(self) -> np.ndarray:
        return self.texts.to_numpy(zero_copy_only=False)


class EditDistanceScorer(MeasureScorer):
    def _prepare_texts(self) -> None:
        self.sizes = get_string_lengths(self.texts)

    def _compute_pair_scores(self, left: np.ndarray, right: np.ndarray, bound: float | None) -> np.ndarray:
        distances = self._compute_distances(cpdist, left, right, bound)
        return self._distances_to_scores(distances, self.sizes[left], self.sizes[right])

    def _compute_score_matrix(self, left: np.ndarray, right: np.ndarray, bound: float | None) -> np.ndarray:
        distances = self._compute_distances(cdist, left, right, bound)
        return self._distances_to_scores(distances, self.sizes[left, None], self.sizes[right])

    def _compute_distances(
        self, compare: Callable[..., np.ndarray], left: np.ndarray, right: np.ndarray, bound: float | None
    ) -> np.ndarray:
        """Run RapidFuzz's `compare`. The cutoff from `bound` makes the cost linear in the text length."""
        if bound is not None and not self.measure.is_distance:
            bound = (1 - bound) * max(self.sizes[indices].max(initial=0) for indices in (left, right)) + 1
        cutoff = None if bound is None else int(min(bound, 2**30))
        texts = self.strings[left], self.strings[right]
        return compare(*texts, scorer=Levenshtein.distance, score_cutoff=cutoff, dtype=np.float64)

    def _distances_to_scores(
        self, distances: np.ndarray, left_sizes: np.ndarray, right_sizes: np.ndarray
    ) -> np.ndarray:
        if self.measure.is_distance:
            return distances
        max_sizes = np.maximum(np.maximum(left_sizes, 1), right_sizes)
        return (max_sizes - distances) / max_sizes  # one rounding, so that 4 of 5 is 0.8 exactly


class TokenSetScorer(MeasureScorer):
    """Scores Jaccard and cosine. Token ids ascend with frequency, and empty texts share one token."""

    def _prepare_texts(self) -> None:
        text_indices, tokens = deduplicate_pairs(*_encode_tokens(self.texts, self.measure.ngram_size))
        text_indices, self.token_ids = deduplicate_pairs(text_indices, rank_by_frequency(tokens))
        self.sizes = np.bincount(text_indices, minlength=len(self.texts))
        ends = np.append(0, self.sizes.cumsum())
        shape = len(self.texts), self.token_ids.max(initial=0) + 1
        self.token_matrix = csr_array((np.ones(len(text_indices), np.float32), self.token_ids, ends), shape)

    def score_overlap(
        self, overlap: np.ndarray, left_sizes: np.ndarray, right_sizes: np.ndarray
    ) -> np.ndarray:
        if self.measure.function == "jaccard":
            return overlap / (left_sizes + right_sizes - overlap)
        return overlap / np.sqrt(left_sizes * right_sizes)

    def _compute_pair_scores(self, left: np.ndarray, right: np.ndarray, bound: float | None) -> np.ndarray:
        left_sizes, right_sizes = self.sizes[left], self.sizes[right]
        blocks = split_by_size(left_sizes + right_sizes, _TOKEN_BATCH_SIZE)
        overlap = [
            self.token_matrix[left[block]].multiply(self.token_matrix[right[block]]).sum(1)
            for block in blocks
        ]
        return self.score_overlap(np.concatenate(overlap), left_sizes, right_sizes)

    def _compute_score_matrix(self, left: np.ndarray, right: np.ndarray, bound: float | None) -> np.ndarray:
        if 8 * len(right) < len(self.texts) - self.right_offset:
            overlap = (self.token_matrix[left] @ self.token_matrix[right].T).toarray()
        else:
            overlap = (self.token_matrix[left] @ self._inverted_index).toarray()[:, right - self.right_offset]
        return self.score_overlap(overlap, self.sizes[left, None], self.sizes[right])

    @cached_property
    def _inverted_index(self) -> csr_array:
        """The inverted index `[tokens, right rows]`."""
        return self.token_matrix[self.right_offset :].T.tocsr()


def _encode_tokens(texts: pa.Array, ngram_size: int) -> RowPairs:
    """Return the text index and id of each token. Tokens are words if `ngram_size` is 0."""
    if not ngram_size:
        rows, words = tokenize_words(texts)
        return rows, words.dictionary_encode().indices.to_numpy().astype(np.int64)
    rows, ngram_columns = tokenize_ngrams(texts, ngram_size)
    token_ids, id_count = np.zeros(len(rows), np.int64), 1
    for code_points in ngram_columns:
        if id_count * CODE_POINT_RADIX >= 2**63:
            token_ids, id_count = pd.factorize(token_ids)[0], len(token_ids)
        token_ids, id_count = token_ids * CODE_POINT_RADIX + code_points, id_count * CODE_POINT_RADIX
    return rows, pa.array(token_ids).dictionary_encode().indices.to_numpy().astype(np.int64)


class JoinTables:
    """The two tables of a join, with a cached scorer for each measure.

    `right=None` means a self-join. Only the right rows in `eligible_rows` (default: all) become candidates.
    """

    def __init__(
        self,
        left: Table,
        right: Table | None,
        blanks_match: bool = False,
        eligible_rows: np.ndarray | None = None,
    ) -> None:
        self.left, self.right, self.is_self_join = left, left if right is None else right, right is None
        self.eligible_right_rows = np.arange(len(self.right)) if eligible_rows is None else eligible_rows
        self.get_scorer = cache(
            lambda measure: MeasureScorer.from_measure(
                measure, left, self.right, blanks_match, self.eligible_right_rows
            )
        )

    def compute_equality_salts(self, equalities: Iterable[JoinPredicate]) -> HashSalts:
        """Hash the operands of `equalities` per row. An index adds them to its keys to skip unequal rows."""
        left_salts, right_salts = np.zeros(len(self.left), np.uint64), np.zeros(len(self.right), np.uint64)
        for scorer in (self.get_scorer(predicate.measure) for predicate in equalities):
            codes = scorer.texts.dictionary_encode().indices.to_numpy().astype(np.uint64)
            left_salts, right_salts = (
                (left_salts + codes[: len(left_salts)]) * HASH_MULTIPLIER,
                (right_salts + codes[scorer.right_offset :]) * HASH_MULTIPLIER,
            )
        return left_salts, right_salts

    def filter_by_predicates(
        self, predicates: Iterable[JoinPredicate], left: np.ndarray, right: np.ndarray
    ) -> RowPairs:
        for predicate in predicates:
            is_match = predicate.evaluate_scores(
                self.get_scorer(predicate.measure).score_pairs(left, right, predicate.bound)
            )
            left, right = left[is_match], right[is_match]
        return left, right

    def filter_by_condition(self, condition: JoinCondition, left: np.ndarray, right: np.ndarray) -> RowPairs:
        return union_pairs(self.filter_by_predicates(clause, left, right) for clause in condition.clauses)

    def evaluate_cross_product(
        self, condition: JoinCondition, left: np.ndarray, right: np.ndarray
    ) -> tuple[np.ndarray, dict[Measure, np.ndarray]]:
        """Return whether each pair satisfies `condition`, and each measure's scores, as `[left, right]`."""
        scores = {
            measure: self.get_scorer(measure).score_matrix(left, right) for measure in condition.measures
        }
        is_match = np.zeros((len(left), len(right)), bool)
        for clause in condition.clauses:
            is_match |= np.all(
                [predicate.evaluate_scores(scores[predicate.measure]) for predicate in clause], 0
            )
        return (is_match & (left[:, None] != right) if self.is_self_join else is_match), scores
