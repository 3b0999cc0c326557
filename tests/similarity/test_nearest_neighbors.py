import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rapidfuzz.distance import OSA

from holo.similarity.nearest_neighbors import VectorIndex, find_top_dot_products
from holo.similarity.spellings import SingleEditIndex
from holo.tensor_ops import get_batch_size

CPU = torch.device("cpu")


def sample_unit_vectors(count):
    vectors = torch.randn(count, 32, generator=torch.Generator().manual_seed(0))
    return torch.nn.functional.normalize(vectors)


def test_exact_search_equals_brute_force():
    vectors = sample_unit_vectors(300)
    expected = (vectors[:40] @ vectors.T).argsort(descending=True)[:, :5]
    assert torch.equal(VectorIndex(vectors).find_neighbors(vectors[:40], 5), expected)
    assert torch.equal(find_top_dot_products(vectors[:40], vectors, 5), expected)
    assert VectorIndex(vectors[:0]).find_neighbors(vectors, 5).shape == (300, 0)


def test_approximate_search_finds_near_copies():
    vectors = sample_unit_vectors(3000)
    index = VectorIndex(vectors, max_exact_targets=100)
    neighbors = index.find_neighbors(vectors + 0.2 * vectors.roll(1, 0), 1)[:, 0]
    assert not index.is_exact
    assert (neighbors == torch.arange(3000)).float().mean() > 0.98


@pytest.mark.parametrize("max_exact_targets", [0, 100])
@pytest.mark.parametrize("count", [0, 1, 2, 7, 60])
def test_search_accepts_few_targets_nan_and_non_contiguous_vectors(count, max_exact_targets, capfd):
    vectors = sample_unit_vectors(count).double().T.contiguous().T
    with_nan = torch.cat([vectors, torch.full((min(count, 1), 32), torch.nan)])
    index = VectorIndex(with_nan, max_exact_targets=max_exact_targets, probe_count=1)
    neighbors = index.find_neighbors(with_nan, 1000)
    assert neighbors.shape == (len(with_nan), len(with_nan))
    assert neighbors[:count, :1].flatten().tolist() == list(range(count))
    assert (neighbors >= 0).all() or not index.is_exact
    assert all(len(set(row[row >= 0].tolist())) == (row >= 0).sum() for row in neighbors)
    assert index.find_neighbors(vectors[:0], 3).shape == (0, min(len(with_nan), 3))
    assert not capfd.readouterr().err  # FAISS would warn of too few training points


def test_batch_size_scales_with_gpu_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=8 << 30))
    assert [get_batch_size(100, torch.device(name)) for name in ("cpu", "cuda")] == [100, 800]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_search_matches_cpu():
    vectors = sample_unit_vectors(300)
    cuda_neighbors = VectorIndex(vectors.cuda()).find_neighbors(vectors.cuda(), 3)
    assert torch.equal(cuda_neighbors.cpu(), VectorIndex(vectors).find_neighbors(vectors, 3))


@pytest.mark.parametrize("seed", range(5))
def test_single_edit_index_finds_every_pair_within_one_edit(seed):
    rng = random.Random(seed)
    targets = sorted({"".join(rng.choices("abcdé北", k=rng.randint(4, 6))) for _ in range(60)})
    queries = ["".join(rng.choices("abcdé北", k=rng.randint(3, 6))) for _ in range(400)]
    matches = set(
        zip(
            *(
                side.tolist()
                for side in SingleEditIndex(np.array(targets, object), CPU).find_neighbors(
                    np.array(queries, object)
                )
            ),
            strict=True,
        )
    )
    distances = {
        (i, j): OSA.distance(query, target)
        for i, query in enumerate(queries)
        for j, target in enumerate(targets)
    }
    expected = {pair for pair, distance in distances.items() if distance <= 1}
    assert expected and expected <= matches
    assert max(distances[pair] for pair in matches) <= 2
