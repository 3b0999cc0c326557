"""Count, for each probe row, the reference rows whose integer keys satisfy join predicates.

Equalities partition the rows into groups, `!=` is counted by inclusion-exclusion, one order predicate by
sorting and two by a wavelet matrix. None of these lists pairs. `iterate_matching_pairs` is the fallback for
other predicates.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from holo.similarity.sorting import factorize_by_sorting, sort_with_order
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import can_use_bincount, factorize_keys

MAX_ORDER_PREDICATES = 2  # that `count_matching_rows` supports
MAX_NOT_EQUAL_PREDICATES = 6  # each one doubles the work
MAX_COMPARISONS = 200_000_000  # row pairs per rule in the pairwise fallback
_MAX_DENSE_KEYS = 1 << 20  # up to this key count, a dense histogram is faster than a sort
_PAIR_BATCH_CELLS = 1 << 20  # row pairs times columns per batch


class JoinKeys(NamedTuple):
    """One integer in `[0, key_count)` for each probe and for each reference row."""

    probes: Tensor
    reference: Tensor
    key_count: int


class ReferenceRanges(NamedTuple):
    """The candidates of probe `p` are the reference rows `order[starts[p]:stops[p]]`."""

    order: Tensor
    starts: Tensor
    stops: Tensor


def build_single_group(probes: Tensor, reference: Tensor) -> JoinKeys:
    probe_keys, reference_keys = (
        rows.new_zeros(len(rows), dtype=torch.int64) for rows in (probes, reference)
    )
    return JoinKeys(probe_keys, reference_keys, 1)


def build_join_keys(probes: Tensor, operator: str, reference: Tensor) -> JoinKeys:
    """Build keys for `probe <operator> reference`. Every ordering becomes `probe > reference`.

    A negative input equals nothing, not even itself.
    """
    max_key = int(torch.maximum(probes.max(), reference.max()).clamp(min=0))
    if operator in ("=", "!="):
        probes = torch.where(probes < 0, max_key + 1, probes)
        return JoinKeys(probes, torch.where(reference < 0, max_key + 2, reference), max_key + 3)
    if operator in ("<", "<="):
        probes, reference = max_key - probes, max_key - reference
    return JoinKeys(probes + int(operator.endswith("=")), reference, max_key + 2)


def refine_groups(groups: JoinKeys, keys: JoinKeys) -> JoinKeys:
    """Split `groups` by `keys`, and renumber them if there are more than `_MAX_DENSE_KEYS`."""
    probes, reference, key_count = _combine_keys(groups, keys)
    if key_count <= _MAX_DENSE_KEYS:
        return JoinKeys(probes, reference, key_count)
    is_self_join = torch.equal(probes, reference)  # true when a table is checked against itself
    distinct_keys, reference = factorize_by_sorting(reference)
    if is_self_join:
        return JoinKeys(reference, reference, len(distinct_keys))
    indices = torch.searchsorted(distinct_keys, probes).clamp_(max=len(distinct_keys) - 1)
    return JoinKeys(
        torch.where(distinct_keys[indices] == probes, indices, len(distinct_keys)),
        reference,
        len(distinct_keys) + 1,
    )


def count_matching_rows(
    groups: JoinKeys, not_equal_keys: Sequence[JoinKeys], order_keys: Sequence[JoinKeys]
) -> Tensor:
    """Count the matching reference rows in the group of each probe, as `[probes]`.

    A row matches if it differs from the probe in all `not_equal_keys` and is below it in all `order_keys`.
    """
    if not_equal_keys:
        first_keys, *remaining_keys = not_equal_keys
        return count_matching_rows(groups, remaining_keys, order_keys) - count_matching_rows(
            refine_groups(groups, first_keys), remaining_keys, order_keys
        )
    if not order_keys:
        return _count_group_sizes(groups)[groups.probes]
    if len(order_keys) == 2:
        return _count_in_two_orders(groups, *order_keys)
    ranges = find_reference_ranges(groups, order_keys[0])
    return ranges.stops - ranges.starts


def find_reference_ranges(groups: JoinKeys, order_keys: JoinKeys | None) -> ReferenceRanges:
    """Find the reference rows in each probe's group; with `order_keys`, only those below the probe."""
    sizes = _count_group_sizes(groups)
    starts = (sizes.cumsum(0) - sizes)[groups.probes]
    if order_keys is None:
        return ReferenceRanges(sort_with_order(groups.reference)[1], starts, starts + sizes[groups.probes])
    combined = _combine_keys(groups, order_keys)
    sorted_keys, order = sort_with_order(combined.reference)
    return ReferenceRanges(order, starts, torch.searchsorted(sorted_keys, combined.probes))


def _count_in_two_orders(groups: JoinKeys, first_keys: JoinKeys, second_keys: JoinKeys) -> Tensor:
    """Count the rows below each probe in both keys. Probes are sorted first, for memory locality."""
    order = sort_with_order(_combine_keys(groups, first_keys).probes)[1]
    groups, first_keys, second_keys = (
        keys._replace(probes=keys.probes.index_select(0, order)) for keys in (groups, first_keys, second_keys)
    )
    return torch.empty_like(order).scatter_(
        0, order, _count_below(find_reference_ranges(groups, first_keys), second_keys).long()
    )


def _count_below(ranges: ReferenceRanges, keys: JoinKeys) -> Tensor:
    """Count the reference keys in each probe's range that are below its key, with a wavelet matrix.

    Each pass stably moves the rows with a 0 bit to the front, and maps each range to the part that matches
    the bit of its probe.
    """
    values, probes = keys.reference.index_select(0, ranges.order).int(), keys.probes.int()
    starts, stops, size = ranges.starts.int(), ranges.stops.int(), len(ranges.order) + 1
    counts, positions = torch.zeros_like(starts), torch.arange(size, dtype=torch.int32, device=starts.device)
    for bit in reversed(range(keys.key_count.bit_length())):
        value_bits, probe_bits = (values >> bit) & 1, (probes >> bit) & 1
        one_counts = torch.cat([value_bits.new_zeros(1), value_bits.cumsum(0, dtype=torch.int32)])
        # The next position of each position: the first half for a 0 bit, the second for a 1 bit.
        destinations = torch.cat([positions - one_counts, one_counts + (size - 1 - one_counts[-1])])
        previous_sizes = stops - starts
        starts, stops = (
            destinations.index_select(0, bounds.add(probe_bits, alpha=size)) for bounds in (starts, stops)
        )
        counts += (previous_sizes - stops + starts) * probe_bits
        new_positions = destinations.index_select(0, positions[:-1].add(value_bits, alpha=size))
        values = torch.empty_like(values).scatter_(0, new_positions.long(), values)
    return counts


def _combine_keys(major: JoinKeys, minor: JoinKeys) -> JoinKeys:
    probes = major.probes * minor.key_count + minor.probes
    return JoinKeys(
        probes, major.reference * minor.key_count + minor.reference, major.key_count * minor.key_count
    )


def _count_group_sizes(groups: JoinKeys) -> Tensor:
    return torch.bincount(groups.reference, minlength=groups.key_count)


def iterate_matching_pairs(
    probes: Tensor,
    reference: Tensor,
    ranges: ReferenceRanges,
    evaluate_pairs: Callable[[Tensor, Tensor], Tensor],
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield batches of (probe indices, reference indices) in `ranges` that satisfy `evaluate_pairs`."""
    ends = (ranges.stops - ranges.starts).cumsum(0)
    shifts = ranges.stops - ends
    pair_count, batch_size = int(ends[-1]), _PAIR_BATCH_CELLS // probes.shape[1]
    for batch_start in range(0, pair_count, batch_size):
        pair_indices = torch.arange(
            batch_start, min(batch_start + batch_size, pair_count), device=ends.device
        )
        probe_indices = torch.searchsorted(ends, pair_indices, right=True)
        reference_indices = ranges.order.index_select(0, pair_indices + shifts.index_select(0, probe_indices))
        is_match = evaluate_pairs(
            probes.index_select(0, probe_indices), reference.index_select(0, reference_indices)
        )
        yield probe_indices[is_match], reference_indices[is_match]


def renumber_keys(keys: Tensor) -> Tensor:
    """Replace `keys` by their dense ranks from 0. `NULL_CODE`, the only negative key allowed, is kept."""
    keys = keys - NULL_CODE
    distinct_keys, ranks = factorize_keys(keys) if can_use_bincount(keys) else factorize_by_sorting(keys)
    return ranks - (distinct_keys[:1] == 0).sum()


def factorize_rows(rows: Tensor) -> Tensor:
    """Return the index of each row of `[rows, columns]` among the sorted distinct rows."""
    row_ids = rows.new_zeros(len(rows), dtype=torch.int64)
    for column in rows.T if len(rows) else ():  # much faster than unique(dim=0)
        minimum, maximum = map(int, column.aminmax())
        row_ids = renumber_keys(row_ids * (maximum - minimum + 1) + (column - minimum))
    return row_ids


def find_unique_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the distinct rows, the index of each row among them, and their occurrence counts."""
    row_ids = factorize_rows(rows)
    counts = torch.bincount(row_ids)
    distinct_rows = rows.new_empty(len(counts), rows.shape[1])
    distinct_rows[row_ids] = rows
    return distinct_rows, row_ids, counts
