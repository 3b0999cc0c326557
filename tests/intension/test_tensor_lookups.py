import pytest
import torch

from holo.tensor_ops import HashIndex, factorize_keys, find_sorted, gather_or_default, pack_keys


@pytest.mark.parametrize("size", [0, 40, 50_000])
@pytest.mark.parametrize(
    "transform_keys", [lambda keys: keys * 7919 - 10**6, lambda keys: pack_keys(keys // 9, keys % 9)]
)
def test_hash_index_matches_binary_search(size, transform_keys):
    generator = torch.Generator().manual_seed(size)
    keys = transform_keys(torch.randint(100_000, (size,), generator=generator)).unique()
    queries = transform_keys(torch.randint(100_000, (30_000, 2), generator=generator))
    assert torch.equal(HashIndex(keys).find_keys(queries), find_sorted(keys, queries))


@pytest.mark.parametrize("key_limit", [5, 10**12])
def test_factorize_keys_matches_unique(key_limit):
    keys = torch.randint(key_limit, (300,), generator=torch.Generator().manual_seed(0))
    assert all(map(torch.equal, factorize_keys(keys), keys.unique(return_inverse=True)))


@pytest.mark.parametrize("size", [0, 3, 40])
def test_gather_or_default_returns_default_out_of_range(size):
    indices = torch.tensor([-2, -1, 0, 2, 3, 39, 40])
    assert gather_or_default(torch.arange(size) + 5, indices, -9).tolist() == [
        index + 5 if 0 <= index < size else -9 for index in indices.tolist()
    ]
