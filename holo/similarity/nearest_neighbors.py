"""Nearest-neighbour search over dense vectors, by dot product.

Only this module imports FAISS, and lazily, because it can conflict with torch.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from holo.tensor_ops import (
    get_batch_size,
)

MAX_EXACT_TARGETS = 12_000  # with more targets, vector search on a CPU is approximate
_DEFAULT_PROBE_COUNT = 8  # inverted lists searched per query
_LIST_COUNT_FACTOR = 2.5  # inverted lists per square root of the target count
_KMEANS_ITERATIONS = 4  # to train the centroids of the lists
_TRAINING_VECTORS_PER_LIST = 24  # sample size for that training
_SCORE_BATCH_SIZE = 1 << 25  # dot products per batch in torch
_QUERY_BATCH_SIZE = 1 << 16  # queries per FAISS call


class VectorIndex:
    """Maximum inner product search over `[targets, dimensions]` vectors.

    It is exact on a GPU and for up to `max_exact_targets`. Otherwise it searches the `probe_count` nearest
    lists of an inverted file index.
    """

    def __init__(
        self,
        targets: Tensor,
        seed: int = 0,
        max_exact_targets: int = MAX_EXACT_TARGETS,
        probe_count: int = _DEFAULT_PROBE_COUNT,
    ) -> None:
        self.is_exact = targets.is_cuda or len(targets) <= max_exact_targets
        self._targets = _prepare_vectors(targets)
        self._index = (
            None if targets.is_cuda else _build_faiss_index(self._targets, self.is_exact, seed, probe_count)
        )

    def find_neighbors(self, queries: Tensor, count: int) -> Tensor:
        """Return `[queries, count]` target indices, best first; -1 if the probed lists have too few."""
        queries, count = _prepare_vectors(queries), min(count, len(self._targets))
        if self._index is None or not count or not len(queries):  # FAISS rejects empty searches
            return find_top_dot_products(queries, self._targets, count)
        batches = queries.split(_QUERY_BATCH_SIZE)
        return torch.cat([torch.from_numpy(self._search_faiss(batch.numpy(), count)) for batch in batches])

    def _search_faiss(self, queries: np.ndarray, count: int) -> np.ndarray:
        index: Any = self._index
        if self.is_exact:
            return index.search(queries, count)[1]
        centroid_scores, list_ids = index.quantizer.search(queries, index.nprobe)
        order = list_ids[:, 0].argsort(kind="stable")  # group queries by list, for cache locality
        _, neighbors = index.search_preassigned(
            queries[order], count, list_ids[order], centroid_scores[order]
        )
        return neighbors[order.argsort()]


def find_top_dot_products(queries: Tensor, targets: Tensor, count: int) -> Tensor:
    """Return the `[queries, count]` indices of the exact best targets, on the vectors' device."""
    batch_size = max(get_batch_size(_SCORE_BATCH_SIZE, targets.device) // max(len(targets), 1), 1)
    return torch.cat([(batch @ targets.T).topk(count).indices for batch in queries.split(batch_size)])


def _prepare_vectors(vectors: Tensor) -> Tensor:
    """Convert to contiguous, finite float32. FAISS cannot train on NaN, and torch would rank it first."""
    vectors = vectors.detach().float().contiguous()
    return vectors if vectors.sum().isfinite() else vectors.nan_to_num(0, 0, 0)


def _build_faiss_index(targets: Tensor, is_exact: bool, seed: int, probe_count: int) -> Any:
    import faiss

    vectors, dimensions = targets.numpy(), targets.shape[1]
    index: Any
    if is_exact:
        index = faiss.IndexFlatIP(dimensions)
    else:
        # Training needs at least one vector per list.
        list_count = min(int(_LIST_COUNT_FACTOR * len(targets) ** 0.5), len(targets))
        index = faiss.index_factory(dimensions, f"IVF{list_count},Flat", faiss.METRIC_INNER_PRODUCT)
        index.nprobe = min(probe_count, list_count)
        index.cp.seed, index.cp.niter = seed % 2**31, _KMEANS_ITERATIONS
        index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, _TRAINING_VECTORS_PER_LIST
        index.train(vectors)
    index.add(vectors)
    return index
