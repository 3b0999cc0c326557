"""Approximate candidate generation: embed texts as unit vectors and retrieve their nearest neighbors.

Candidates are verified exactly, so the join can miss pairs but never returns a wrong one.
"""

import numpy as np
import pandas as pd
import torch
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist
from torch import Tensor

from holo.array_ops import RowPairs, compute_segment_starts, concatenate_ranges
from holo.joins.conditions import SET_FUNCTIONS, JoinPredicate, Measure
from holo.joins.indexes import CandidateGenerator, IndexRanges
from holo.joins.scores import MeasureScorer
from holo.joins.settings import JoinSettings
from holo.similarity.nearest_neighbors import VectorIndex
from holo.similarity.tfidf import SparseVectors
from holo.tensor_ops import resolve_device

_NGRAM_DIMENSIONS = 128  # of the random projection of tokens
_EDIT_NGRAM_SIZE = 2  # of the n-grams that are projected for an edit measure
_STRING_MAP_DIMENSIONS = 24  # maximum number of StringMap axes
_PIVOT_ITERATIONS = 2  # farthest-point steps that choose the pivots of an axis
_PROJECTION_HEIGHT_FACTOR = 4  # StringMap's constant coordinate, relative to the RMS norm of the points
_NEIGHBOR_COUNT_FACTORS = (1, 4, 16)  # multiples of the neighbor count in successive searches


class ApproximateNeighborIndex(CandidateGenerator):
    """Searches distinct texts, so that duplicates of one text do not fill the neighbor list."""

    name = "neighbours"

    def __init__(
        self, scorer: MeasureScorer, predicate: JoinPredicate, settings: JoinSettings, min_neighbor_count: int
    ) -> None:
        self.scorer, self.predicate = scorer, predicate
        self.neighbor_count = max(settings.approximate.neighbours, min_neighbor_count)
        self.codes, texts = pd.factorize(scorer.strings)
        device, seed = resolve_device(settings.device), settings.seed
        embedding = settings.approximate.embedding
        if embedding == "stringmap" or (embedding == "auto" and scorer.measure.is_distance):
            self.vectors = embed_string_map(texts, device, seed)
        else:
            self.vectors = embed_ngrams(texts, scorer.measure, device, seed)
        right_codes = self.codes[scorer.right_rows + scorer.right_offset]
        self.rows = scorer.right_rows[right_codes.argsort(kind="stable")]
        distinct_codes, self.text_row_counts = np.unique(right_codes, return_counts=True)
        self.text_row_offsets = compute_segment_starts(self.text_row_counts)
        self.index = VectorIndex(self.vectors[distinct_codes], seed, probe_count=settings.approximate.probes)

    def estimate_cost(self, rows: np.ndarray) -> np.ndarray:
        return np.full(len(rows), self.neighbor_count)

    def find_ranges(self, rows: np.ndarray, upper_triangle_only: bool) -> IndexRanges:
        """Search each row, and repeat with more neighbors if any in the farther half still passes."""
        rows, matches = rows[self.scorer.is_comparable[rows]], []
        for factor in _NEIGHBOR_COUNT_FACTORS:
            neighbor_count = factor * self.neighbor_count
            neighbors = (
                self.index.find_neighbors(self.vectors[self.codes[rows]], neighbor_count).cpu().numpy()
            )
            query_indices, ranks = (neighbors >= 0).nonzero()
            text_ids = neighbors[query_indices, ranks]
            scores = self.scorer.score_pairs(
                rows[query_indices], self.rows[self.text_row_offsets[text_ids]], self.predicate.bound
            )
            is_match = self.predicate.evaluate_scores(scores)
            needs_retry = np.zeros(len(rows), bool)
            if self.predicate.bound is not None and factor < _NEIGHBOR_COUNT_FACTORS[-1]:
                needs_retry[query_indices[is_match & (ranks >= neighbor_count // 2)]] = True
            is_match &= ~needs_retry[query_indices]
            matches.append((rows[query_indices[is_match]], text_ids[is_match]))
            rows = rows[needs_retry]
        left_rows, text_ids = map(np.concatenate, zip(*matches, strict=True))
        ranges = IndexRanges(
            left_rows, self.text_row_offsets[text_ids], self.text_row_counts[text_ids], left_rows
        )
        return ranges[left_rows.argsort(kind="stable")]

    def generate_candidates(self, ranges: IndexRanges) -> RowPairs:
        entries = concatenate_ranges(ranges.starts, ranges.sizes)
        return np.repeat(ranges.rows, ranges.sizes), self.rows[entries]


def embed_ngrams(texts: np.ndarray, measure: Measure, device: torch.device, seed: int) -> Tensor:
    """Return `[texts, dimensions]`: a random projection of the measure's tokens, or of bigrams for edits."""
    if measure.function in SET_FUNCTIONS and not measure.ngram_size:
        vectors = SparseVectors.from_words(texts, device)
    else:
        vectors = SparseVectors.from_ngrams(texts, device, measure.ngram_size or _EDIT_NGRAM_SIZE)
    return vectors.project_to_dense(_NGRAM_DIMENSIONS, seed)


def embed_string_map(texts: np.ndarray, device: torch.device, seed: int) -> Tensor:
    """Embed `texts` with StringMap (Jin, Li and Mehrotra, DASFAA 2003): each axis joins two pivots."""
    points, rng = np.zeros((len(texts), _STRING_MAP_DIMENSIONS)), np.random.default_rng(seed)

    def compute_residual_distances(pivot: int) -> np.ndarray:
        """Return the squared edit distances from `pivot`, minus the part that earlier axes explain."""
        distances = cdist(texts[[pivot]], texts, scorer=Levenshtein.distance, dtype=np.float64)[0]
        return np.abs(distances**2 - np.square(points - points[pivot]).sum(1))

    for axis in range(_STRING_MAP_DIMENSIONS):
        second_distances = compute_residual_distances(int(rng.integers(len(texts))))
        for _ in range(_PIVOT_ITERATIONS):
            first_distances, pivot = second_distances, int(second_distances.argmax())
            second_distances = compute_residual_distances(pivot)
        if first_distances[pivot] < 1e-9:
            break
        points[:, axis] = (first_distances + first_distances[pivot] - second_distances) / (
            2 * np.sqrt(first_distances[pivot])
        )
    points -= points.mean(0)
    # A large constant coordinate makes angles proportional to distances, for dot-product search.
    height = _PROJECTION_HEIGHT_FACTOR * np.sqrt(np.square(points).sum(1).mean()) + 1
    vectors = torch.tensor(np.c_[points, np.full(len(texts), height)], dtype=torch.float32, device=device)
    return torch.nn.functional.normalize(vectors)
