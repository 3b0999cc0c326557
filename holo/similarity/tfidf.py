"""Sparse TF-IDF vectors of character n-grams or words, their dot products and dense projections."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from holo.similarity.characters import PackedStrings, get_text_lengths
from holo.similarity.sorting import find_distinct_keys
from holo.tensor_ops import (
    arange_like,
    count_indices,
    find_nonzero,
    gather_rows,
    get_batch_size,
    hash_combine,
    segment_sum,
)

_HASH_BITS = 20  # width of a feature hash
FEATURE_COUNT = 1 << _HASH_BITS  # features are hashed, so separately built vectors need no shared vocabulary
_BATCH_SIZE = 1 << 16  # elements per batch; small enough for the CPU cache
_DENSE_BUFFER_CELLS = 1 << 20  # approximate size of the buffer in `compute_dot_products`
_CHUNK_SIZE = 8  # features per storage chunk
_SPACE = ord(" ")


@dataclass(frozen=True)
class SparseVectors:
    """One sparse vector per text, stored in consecutive fixed-size chunks, which are fast to gather."""

    feature_counts: Tensor  # [texts]
    feature_ids: Tensor  # [chunks, _CHUNK_SIZE]; feature 0, of weight 0, pads a vector's last chunk
    norms: Tensor  # [texts]: the length of each vector before normalization
    idf: Tensor | None = None  # [FEATURE_COUNT], the weight of each feature; None for binary vectors

    @classmethod
    def from_ngrams(cls, texts: np.ndarray, device: torch.device, size: int = 3) -> Self:
        """Build binary vectors of character n-grams of `size`, with each text padded by one space."""

        def extract_ngrams(characters: PackedStrings) -> tuple[Tensor, Tensor]:
            keys = characters.code_points
            for offset in range(1, size):
                keys = characters.code_points.roll(offset).add_(keys, alpha=1_114_111)
            ngram_ends = find_nonzero(characters.positions >= size - 1)
            return gather_rows(characters.text_indices, ngram_ends), gather_rows(keys, ngram_ends)

        return cls._from_tokenizer(texts, device, extract_ngrams)

    @classmethod
    def from_words(cls, texts: np.ndarray, device: torch.device) -> Self:
        """Build binary vectors of space-separated words."""

        def extract_words(characters: PackedStrings) -> tuple[Tensor, Tensor]:
            is_space = characters.code_points == _SPACE
            is_word_start = ~is_space & is_space.roll(1)
            starts, letters = find_nonzero(is_word_start), find_nonzero(~is_space)
            word_indices = gather_rows(is_word_start.cumsum(0) - 1, letters)
            # One round of `hash_combine` is nearly linear in the position, which gives anagrams equal sums.
            offsets = letters - gather_rows(starts, word_indices)
            hashes = hash_combine(gather_rows(characters.code_points, letters), offsets, 0)
            return gather_rows(characters.text_indices, starts), segment_sum(
                hashes, word_indices, len(starts)
            )

        return cls._from_tokenizer(texts, device, extract_words)

    @classmethod
    def _from_tokenizer(
        cls,
        texts: np.ndarray,
        device: torch.device,
        tokenize: Callable[[PackedStrings], tuple[Tensor, Tensor]],
    ) -> Self:
        """Build binary vectors. `tokenize` returns the text index and the key of each token."""
        feature_counts, chunks = [], []
        padded_lengths = torch.from_numpy(get_text_lengths(texts) + 2)
        for batch in _build_slices(
            _compute_batch_bounds(padded_lengths, get_batch_size(_BATCH_SIZE, device))
        ):
            text_indices, keys = tokenize(
                PackedStrings.from_joined(
                    f" {'  '.join(texts[batch].tolist())} " * (batch.stop > 0), padded_lengths[batch], device
                )
            )
            features = (hash_combine(keys, 0) >> 24).bitwise_and_(FEATURE_COUNT - 1).clamp_(min=1)
            packed_features = find_distinct_keys(features.add_(text_indices, alpha=FEATURE_COUNT))
            text_indices = packed_features >> _HASH_BITS
            feature_counts.append(counts := count_indices(text_indices, batch.stop - batch.start))
            chunk_counts = _count_chunks(counts)
            chunks.append(counts.new_zeros((int(chunk_counts.sum()), _CHUNK_SIZE), dtype=torch.int32))
            padding_counts = chunk_counts * _CHUNK_SIZE - counts
            offsets = gather_rows(padding_counts.cumsum(0) - padding_counts, text_indices)
            offsets += arange_like(offsets)
            chunks[-1].view(-1).scatter_(0, offsets, packed_features.bitwise_and_(FEATURE_COUNT - 1).int())
        return cls(torch.cat(feature_counts), torch.cat(chunks), torch.ones(len(texts), device=device))

    def __len__(self) -> int:
        return len(self.feature_counts)

    def compute_idf(self, max_texts: int | None = None) -> Tensor:
        """Return the `[FEATURE_COUNT]` inverse document frequencies in the first `max_texts` texts."""
        text_count = len(self) if max_texts is None else max_texts
        features = self.feature_ids[: int(self._chunk_counts[:text_count].sum())].flatten()
        idf = torch.ones(FEATURE_COUNT, device=features.device)
        idf.index_add_(0, features, idf.new_ones(1).expand(len(features)))
        idf = idf.reciprocal_().mul_(text_count + 2).log_()
        idf[0] = 0
        return idf

    def apply_idf(self, idf: Tensor | None = None) -> Self:
        """Return unit-length TF-IDF vectors. `idf` defaults to that of these texts."""
        idf = self.compute_idf() if idf is None else idf
        batches = self.feature_ids.split(get_batch_size(_BATCH_SIZE, idf.device))
        squares = torch.cat([gather_rows(idf, batch).square_().sum(1) for batch in batches])
        text_indices = torch.repeat_interleave(self._chunk_counts, output_size=len(squares))
        return replace(
            self, norms=segment_sum(squares, text_indices, len(self)).sqrt().clamp(min=1e-12), idf=idf
        )

    def compute_cosine_and_containment(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Return, for pairs of TF-IDF vectors, the cosine and how much of the smaller the larger contains."""
        cosines, ratios = self.compute_dot_products(left, right), self.norms[left] / self.norms[right]
        return cosines, (cosines * torch.maximum(ratios, 1 / ratios)).clamp(max=1)

    def project_to_dense(self, dimensions: int, seed: int = 0, rows: Tensor | None = None) -> Tensor:
        """Return `[rows, dimensions]` unit vectors whose dot products estimate the cosines.

        `rows` defaults to all. This is signed feature hashing. Projections with one `seed` are comparable.
        """
        buckets, signs = _build_projection(dimensions, seed, self.feature_counts.device)
        rows = arange_like(self.feature_counts) if rows is None else rows
        dense = self.norms.new_zeros((len(rows), dimensions))
        bounds = _compute_batch_bounds(self.feature_counts[rows], get_batch_size(_BATCH_SIZE, dense.device))
        for batch, chunk_count in zip(
            _build_slices(bounds),
            _sum_before_bounds(self._chunk_counts[rows], bounds).diff().tolist(),
            strict=True,
        ):
            text_indices, features = self._gather_chunks(rows[batch], chunk_count)
            cells = gather_rows(buckets, features).add_(text_indices[:, None] * dimensions)
            signed_weights = self._get_weights(features).mul_(gather_rows(signs, features))
            dense[batch].view(-1).index_add_(0, cells.flatten(), signed_weights.flatten())
        return dense.div_(dense.norm(dim=1, keepdim=True).clamp(min=1e-12))

    def compute_dot_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the exact `[pairs]` dot products of the vectors at the indices `left` and `right`.

        It is fastest if `left` is sorted.
        """
        result = self.norms.new_zeros(len(left))
        if not len(left):
            return result
        rows, row_ids, counts = left.unique_consecutive(return_inverse=True, return_counts=True)
        left_chunk_counts = gather_rows(self._chunk_counts, rows)
        sizes = left_chunk_counts * _CHUNK_SIZE + 1
        max_cells = get_batch_size(_DENSE_BUFFER_CELLS, left.device)
        bounds = _compute_batch_bounds(sizes, int((max_cells * float(sizes.float().mean())) ** 0.5))
        # All batch sizes are computed up front, so that the loop never synchronizes with the GPU.
        pair_bounds = _sum_before_bounds(counts, bounds)
        chunk_counts = (
            _sum_before_bounds(left_chunk_counts, bounds).diff(),
            _sum_before_bounds(gather_rows(self._chunk_counts, right), pair_bounds).diff(),
        )
        batches = zip(
            _build_slices(bounds),
            _build_slices(pair_bounds),
            *(totals.tolist() for totals in chunk_counts),
            strict=True,
        )
        slots, dense = left.new_zeros(FEATURE_COUNT, dtype=torch.int32), result[:0]
        # Scatter a batch of left vectors into a dense buffer over their own features; the right vectors
        # gather from it. Slot 0 stands for features that the batch lacks.
        for batch, pairs, left_chunk_count, right_chunk_count in batches:
            text_indices, features = self._gather_chunks(rows[batch], left_chunk_count)
            width, left_features = features.numel() + 1, features.flatten().long()
            if len(dense) < len(rows[batch]) * width:
                dense = dense.new_zeros(len(rows[batch]) * width * 5 // 4)
            slots.scatter_(0, left_features, torch.arange(1, width, dtype=torch.int32, device=left.device))
            filled_cells = (gather_rows(slots, features) + text_indices[:, None] * width).flatten()
            dense.scatter_(0, filled_cells, self._get_weights(features).square_().flatten())
            text_indices, features = self._gather_chunks(right[pairs], right_chunk_count)
            starts = ((row_ids[pairs] - batch.start) * width).int().index_select(0, text_indices)
            products = gather_rows(dense, gather_rows(slots, features).add_(starts[:, None]))
            result[pairs].index_add_(0, text_indices, products @ products.new_ones(_CHUNK_SIZE))
            slots.index_fill_(0, left_features, 0)
            dense.index_fill_(0, filled_cells, 0)
        return result.div_(gather_rows(self.norms, left)).div_(gather_rows(self.norms, right))

    def _get_weights(self, features: Tensor) -> Tensor:
        return (features > 0).float() if self.idf is None else gather_rows(self.idf, features)

    @cached_property
    def _chunk_counts(self) -> Tensor:
        return _count_chunks(self.feature_counts)

    @cached_property
    def _chunk_starts(self) -> Tensor:
        return self._chunk_counts.cumsum(0) - self._chunk_counts

    def _gather_chunks(self, rows: Tensor, chunk_count: int) -> tuple[Tensor, Tensor]:
        """Return the `chunk_count` chunks of the vectors `rows`: the index into `rows`, and the features."""
        chunk_counts = gather_rows(self._chunk_counts, rows)
        segment_ids = torch.repeat_interleave(chunk_counts, output_size=chunk_count)
        offsets = gather_rows(self._chunk_starts, rows).sub_(chunk_counts.cumsum(0)).add_(chunk_counts)
        chunk_indices = gather_rows(offsets, segment_ids).add_(arange_like(segment_ids))
        return segment_ids, gather_rows(self.feature_ids, chunk_indices)


@lru_cache(maxsize=1)
def _build_projection(dimensions: int, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the dimension and the sign of each feature."""
    hashes = hash_combine(torch.arange(FEATURE_COUNT, device=device), seed, 1) >> 16
    return (hashes >> 1) % dimensions, (hashes & 1) * 2.0 - 1


def _count_chunks(feature_counts: Tensor) -> Tensor:
    return (feature_counts + _CHUNK_SIZE - 1) // _CHUNK_SIZE


def _compute_batch_bounds(sizes: Tensor, batch_size: int) -> Tensor:
    """Return the `[batches + 1]` boundaries of runs whose `sizes` sum to about `batch_size`."""
    counts = ((sizes.cumsum(0) - sizes) // batch_size).unique_consecutive(return_counts=True)[1]
    return pad(counts.cumsum(0), (1, 0 if len(counts) else 1))  # empty input gives one empty batch


def _sum_before_bounds(sizes: Tensor, bounds: Tensor) -> Tensor:
    return pad(sizes.cumsum(0), (1, 0))[bounds]


def _build_slices(bounds: Tensor) -> list[slice]:
    return [slice(*ends) for ends in pairwise(bounds.tolist())]
