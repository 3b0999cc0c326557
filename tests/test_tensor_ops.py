import threading
from collections import Counter

import pytest
import torch

from holo.tensor_ops import (
    KeyCache,
    SparseSums,
    count_occurrences,
    deduplicate_keys,
    expand_segments,
    find_nonzero_cells,
    find_sorted,
    gather_cells,
    gather_or_default,
    hash_combine,
    run_in_background,
    sample_uniform_like,
    segment_argmax,
    segment_logsumexp,
    segment_rank,
    segment_sum,
    use_float32_default,
)


@pytest.mark.parametrize("seed", range(10))
def test_segment_operations_match_brute_force(seed):
    rng = torch.Generator().manual_seed(seed)
    segment_ids = torch.randint(6, (seed * 5,), generator=rng)
    values = torch.randint(4, segment_ids.shape, generator=rng).float()
    argmax, logsumexp = segment_argmax(values, segment_ids, 7), segment_logsumexp(values, segment_ids, 7)
    ranks = segment_rank(segment_ids, values)
    for segment in range(7):
        members = sorted(
            (segment_ids == segment).nonzero().flatten().tolist(), key=lambda index: -values[index]
        )
        assert argmax[segment] == (members[0] if members else -1)
        assert ranks[members].tolist() == list(range(len(members)))
        assert logsumexp[segment].item() == pytest.approx(values[members].logsumexp(0).item(), abs=1e-5)


def test_sparse_sums_add_and_return_zero_for_absent_keys():
    left_keys, right_keys = [5, 3, 5, -9], [3, 8]
    left, right = (
        SparseSums.from_weights(torch.tensor(keys), torch.ones(len(keys))) for keys in (left_keys, right_keys)
    )
    query_keys = [5, 3, 8, -9, 4, 100]
    assert (left + right)[torch.tensor(query_keys)].tolist() == [
        Counter(left_keys + right_keys)[key] for key in query_keys
    ]


def test_out_of_range_lookups_return_default():
    table, indices = torch.tensor([10, 20]), torch.tensor([-2, 0, 1, 2])
    assert gather_or_default(table, indices, 7).tolist() == [7, 10, 20, 7]
    assert gather_or_default(table[:0], indices, 7).tolist() == [7] * 4
    assert find_sorted(table[:0], indices).tolist() == [-1] * 4


def test_expand_segments_returns_ids_and_offsets():
    segment_ids, offsets = expand_segments(torch.tensor([2, 0, 3]))
    assert (segment_ids.tolist(), offsets.tolist()) == ([0, 0, 2, 2, 2], [0, 1, 0, 1, 2])


def test_hash_has_no_collisions_on_small_integers_and_samples_are_uniform():
    grid = torch.arange(-150, 150)
    assert len(hash_combine(grid[:, None], grid, 0).unique()) == 300**2
    samples = sample_uniform_like(torch.empty(20_000), 3)
    assert samples.min() >= 0 and samples.max() < 1
    assert torch.histc(samples, 4, 0, 1).sub(5000).abs().max() < 300


@pytest.mark.parametrize(("size", "key_range"), [(0, 1), (40, 9), (20_000, 50), (20_000, 30_000)])
def test_hashed_grouping_matches_counter(size, key_range):
    keys = torch.randint(key_range, (size,), generator=torch.Generator().manual_seed(0)) * -(3**30)
    counts = Counter(keys.tolist())
    assert count_occurrences(keys).tolist() == [counts[key] for key in keys.tolist()]
    indices, inverse = deduplicate_keys(keys)
    assert len(indices) == len(counts) and keys[indices][inverse].equal(keys)
    sums, queries = SparseSums.from_weights(keys, torch.ones(size)), torch.cat([keys, keys + 1])
    assert sums[queries].tolist() == [counts[key] for key in queries.tolist()]
    assert sums.index.find_keys(queries).equal(find_sorted(sums.keys, queries))


def test_hash_of_array_equals_hash_of_scalars():
    """Arrays on a CPU are hashed by NumPy, and scalars by the torch code that a GPU runs."""
    keys = torch.tensor([0, -1, 5, 2**63 - 1, -(2**63), -(3**39)])
    assert hash_combine(keys, keys, -7).tolist() == [int(hash_combine(key, key, -7)) for key in keys]


def test_results_do_not_depend_on_memory_layout():
    matrix, indices = torch.arange(12.0).view(4, 3), torch.tensor([2, 0, 2, 1])
    for table in (matrix, matrix.T.contiguous().T):
        assert gather_cells(table, indices, indices.flip(0)).tolist() == [7, 2, 6, 5]
        assert segment_sum(table, indices, 3).tolist() == [[3, 4, 5], [9, 10, 11], [6, 8, 10]]
        assert torch.stack(find_nonzero_cells(table % 5 == 0), 1).tolist() == [[0, 0], [1, 2], [3, 1]]


def test_float32_default_is_restored_after_nested_use_and_error():
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(KeyError), use_float32_default:
            with use_float32_default:
                pass
            assert torch.get_default_dtype() == torch.float32
            raise KeyError
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_key_cache_holds_only_added_keys():
    cache, keys = KeyCache(torch.device("cpu")), hash_combine(torch.arange(2000), 1)
    assert not cache.contains_keys(torch.tensor([0, -1, 1])).any()
    cache.add_keys(keys[:1000])
    is_cached = cache.contains_keys(keys)
    assert is_cached[:1000].sum() >= 990 and not is_cached[1000:].any()


@pytest.mark.parametrize(("size", "is_threaded"), [(10, False), (10**6, True)])
def test_run_in_background_returns_result_and_restores_thread_count(size, is_threaded):
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with run_in_background(threading.get_ident, size) as wait_for_result:
            assert (wait_for_result() != threading.get_ident()) == is_threaded
        with pytest.raises(ZeroDivisionError), run_in_background(lambda: 1 / 0, size) as wait_for_result:
            wait_for_result()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(thread_count)
