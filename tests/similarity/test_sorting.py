"""Sorting and deduplication of keys, compared with torch."""

import pytest
import torch

from holo.similarity.sorting import factorize_pairs, find_distinct_keys, sort_with_order


@pytest.mark.parametrize("length", [0, 1, 500])
@pytest.mark.parametrize("limit", [3, 100_000, 2**31 - 1])
def test_sorting_equals_torch(length, limit):
    generator = torch.Generator().manual_seed(length)
    pairs = limit - torch.randint(4, (2, length), generator=generator) * (limit // 3)
    assert torch.equal(find_distinct_keys(pairs[0]), pairs[0].unique())
    assert torch.equal(sort_with_order(pairs[0], limit)[1], pairs[0].argsort(stable=True))
    *distinct, inverse = factorize_pairs(*pairs, limit)
    assert torch.stack(distinct, 1).tolist() == sorted(map(list, set(map(tuple, pairs.T.tolist()))))
    assert torch.equal(torch.stack(distinct)[:, inverse], pairs)


@pytest.mark.parametrize("max_key", [5, 2**40, 2**62])
@pytest.mark.parametrize("key_count", [0, 1, 300])
def test_sort_with_order_without_limit_equals_stable_sort(max_key, key_count):
    keys = torch.randint(-1, max_key, (key_count,), generator=torch.Generator().manual_seed(0))
    assert all(map(torch.equal, sort_with_order(keys), keys.sort(stable=True)))
