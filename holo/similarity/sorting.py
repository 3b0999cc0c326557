"""Sorting and deduplication of integer keys, several times as fast on a CPU as `Tensor.sort` and `unique`.

Torch always computes the order as well. Sorting only values is vectorized in NumPy, so an order is obtained
by storing each key's index in its lowest bits.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from holo.tensor_ops import (
    arange_like,
    can_use_bincount,
    factorize_keys,
    find_nonzero,
    gather_rows,
    sort_keys,
)


def find_distinct_keys(keys: Tensor) -> Tensor:
    """Return the sorted distinct values of the 1-D `keys`."""
    keys = sort_keys(keys)
    return gather_rows(keys, find_nonzero(mark_run_starts(keys)))


def mark_run_starts(keys: Tensor) -> Tensor:
    """Return whether each key differs from the previous one along the last axis."""
    return pad(keys[..., 1:] != keys[..., :-1], (min(keys.shape[-1], 1), 0), value=True)


def sort_with_order(keys: Tensor, key_limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the sorted 1-D `keys` and their stable order. `key_limit` bounds their magnitude, if known."""
    if key_limit is None:
        key_limit = max(map(abs, map(int, keys.aminmax()))) if keys.is_cpu and len(keys) else 0
    index_bits = len(keys).bit_length()
    if not keys.is_cpu or key_limit.bit_length() + index_bits > 63:
        return keys.sort(stable=True)
    packed = sort_keys(torch.add(arange_like(keys), keys, alpha=1 << index_bits))
    return packed >> index_bits, packed.bitwise_and_((1 << index_bits) - 1)


def factorize_by_sorting(keys: Tensor, key_limit: int | None = None) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct `keys`, and each key's index among them. See `sort_with_order`."""
    keys, order = sort_with_order(keys, key_limit)
    is_start = mark_run_starts(keys)
    inverse = torch.empty_like(order).scatter_(0, order, is_start.cumsum(0).sub_(1))
    return gather_rows(keys, find_nonzero(is_start)), inverse


def factorize_pairs(first: Tensor, second: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return both elements of the sorted distinct pairs, and each pair's index among them.

    The elements are from 0 to `limit`.
    """
    bit_count = limit.bit_length()
    keys = torch.add(second, first, alpha=1 << bit_count)
    if keys.is_cpu and can_use_bincount(keys):
        distinct_keys, inverse = factorize_keys(keys)
    else:
        distinct_keys, inverse = factorize_by_sorting(keys, (1 << 2 * bit_count) - 1)
    return distinct_keys >> bit_count, distinct_keys & ((1 << bit_count) - 1), inverse


def factorize_unordered_pairs(first: Tensor, second: Tensor, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """As `factorize_pairs`, with the lower element of each pair first."""
    return factorize_pairs(torch.minimum(first, second), torch.maximum(first, second), limit)
