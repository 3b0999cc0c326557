"""The shards of a fit on Spark, and co-occurrence counts that are too large for the driver.

Counts of columns with many groups stay distributed. The groups that a task reads depend on its imputed cells,
so they are unknown in advance: the task records the groups that it misses, and is rerun until it has all.
"""

import copyreg
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import add
from threading import Lock
from typing import Any, Self

import torch
from pyspark import RDD, StorageLevel
from torch import Tensor

from holo.inference.shards import Shard
from holo.intension.cooccurrence import CooccurrenceCounts, aggregate_group_counts, get_key_columns
from holo.progress import StageTracker
from holo.table.partitions import Partitions, deserialize_part, serialize_part
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    SparseSums,
    concatenate_fields,
    expand_segments,
    find_nonzero,
    find_sorted,
    gather_or_default,
    index_fields,
    pack_keys,
    segment_sum,
    unpack_keys,
)


@dataclass(frozen=True)
class KeyedCounts:
    """The count of each (group, value) entry, as `[entries]` tensors.

    Groups are identified by key, because group ids differ between shards.
    """

    group_keys: Tensor
    codes: Tensor
    counts: Tensor

    @classmethod
    def from_sums(cls, group_keys: Tensor, group_value_counts: SparseSums) -> Self:
        group_ids, codes = unpack_keys(group_value_counts.keys)
        return cls(group_keys[group_ids], codes, group_value_counts.sums)

    def sum_duplicates(self) -> tuple[Tensor, SparseSums]:
        """Return the distinct group keys, and the counts summed by group id and code."""
        group_keys, group_ids = self.group_keys.unique(return_inverse=True)
        return group_keys, SparseSums.from_weights(pack_keys(group_ids, self.codes), self.counts)

    def select_groups(self, keys: Tensor) -> "KeyedCounts":
        """Return the entries of the groups `keys`. `group_keys` must be sorted."""
        starts, ends = (torch.searchsorted(self.group_keys, keys, right=right) for right in (False, True))
        key_indices, offsets = expand_segments(ends - starts)
        return index_fields(self, starts[key_indices] + offsets)


def partition_keys(keys: Tensor, bucket_count: int) -> Iterator[tuple[int, Tensor]]:
    """Yield each non-empty bucket and the ascending indices of its `keys`."""
    buckets, order = (keys % bucket_count).sort(stable=True)
    bucket_ids, lengths = buckets.unique_consecutive(return_counts=True)
    return zip(bucket_ids.tolist(), order.split(lengths.tolist()), strict=True)


def add_keyed_counts(counts: CooccurrenceCounts, additions: list[KeyedCounts]) -> CooccurrenceCounts:
    if not additions:
        return counts
    merged = concatenate_fields(
        [KeyedCounts.from_sums(counts.group_counts.keys, counts.group_value_counts), *additions]
    )
    group_counts, group_value_counts = aggregate_group_counts(*merged.sum_duplicates(), counts.value_counts)
    return replace(counts, group_counts=group_counts, group_value_counts=group_value_counts)


def _collect_columns(buckets: RDD[tuple[int, KeyedCounts]], is_selected: Tensor) -> list[KeyedCounts]:
    """Collect the entries whose group belongs to a column in the mask `is_selected` `[columns]`."""

    def select_entries(entries: KeyedCounts) -> KeyedCounts:
        return index_fields(entries, find_nonzero(is_selected[get_key_columns(entries.group_keys)]))

    return buckets.values().map(select_entries).collect()


FetchedGroups = tuple[Tensor, list[KeyedCounts]]  # requested group keys, and the counts of those that exist
CacheFunction = Callable[[RDD[Any]], RDD[Any]]


class _GroupCache:
    """The counts available to one process: `replicated_counts`, plus the fetched groups of other columns.

    `is_distributed` is `[columns]`. Without `fetch`, groups that are absent are added to `missing_keys`.
    """

    def __init__(
        self,
        replicated_counts: CooccurrenceCounts,
        is_distributed: Tensor,
        fetch: Callable[[Tensor], list[KeyedCounts]] | None = None,
    ) -> None:
        self.replicated_counts, self.is_distributed = replicated_counts, is_distributed
        self._fetch, self._lock = fetch, Lock()
        self.reset_groups(replicated_counts.group_counts.keys[:0], [])

    def reset_groups(self, keys: Tensor, entries: list[KeyedCounts]) -> None:
        self.keys, self.missing_keys = keys, keys[:0]
        self.counts = add_keyed_counts(self.replicated_counts, entries)

    def ensure_groups(self, keys: Tensor) -> CooccurrenceCounts:
        """Return the cached counts, after fetching or recording the groups in `keys` that they lack."""
        with self._lock:
            keys = keys[
                (keys != NULL_CODE) & gather_or_default(self.is_distributed, get_key_columns(keys))
            ].unique()
            if len(missing_keys := keys[find_sorted(self.keys, keys) < 0]):
                if self._fetch:
                    self.keys = torch.cat([self.keys, missing_keys]).unique()
                    self.counts = add_keyed_counts(self.counts, self._fetch(missing_keys))
                else:
                    self.missing_keys = torch.cat([self.missing_keys, missing_keys])
            return self.counts

    def __reduce__(self) -> tuple[Any, ...]:
        """Drop `fetch` and the fetched groups, because a task cannot start a job."""
        return _GroupCache, (self.replicated_counts, self.is_distributed)


@dataclass(frozen=True)
class _PartialCounts(CooccurrenceCounts):
    """Co-occurrence counts that look up the groups of distributed columns in `group_cache`."""

    group_cache: _GroupCache

    def fetch_groups(self, keys: Tensor) -> CooccurrenceCounts:
        return self.group_cache.ensure_groups(keys)


@dataclass(frozen=True)
class DistributedCounts:
    """Co-occurrence counts summed by Spark."""

    group_cache: _GroupCache
    buckets: RDD[tuple[int, KeyedCounts]]  # the counts of all columns, partitioned by group key

    @classmethod
    def from_partitions(
        cls, parts: RDD[CooccurrenceCounts], value_columns: Tensor, max_counts: int, cache: CacheFunction
    ) -> Self:
        """Sum `parts`, and replicate the columns with the fewest counts, up to `max_counts` in total.

        `value_columns` is the column of each value code. `cache` persists an RDD.
        """
        bucket_count, parts = parts.getNumPartitions(), cache(parts)
        value_counts, column_totals = parts.map(
            lambda part: (part.value_counts.double(), part.column_totals.double())
        ).treeReduce(lambda left, right: (left[0] + right[0], left[1] + right[1]))

        def split_into_buckets(part: CooccurrenceCounts) -> Iterator[tuple[int, KeyedCounts]]:
            entries = KeyedCounts.from_sums(part.group_counts.keys, part.group_value_counts)
            return (
                (bucket, index_fields(entries, indices))
                for bucket, indices in partition_keys(entries.group_keys, bucket_count)
            )

        buckets = cache(
            parts.flatMap(split_into_buckets)
            .groupByKey(bucket_count)
            .mapValues(
                lambda bucket_parts: KeyedCounts.from_sums(
                    *concatenate_fields(list(bucket_parts)).sum_duplicates()
                )
            )
        )
        column_count = len(column_totals)
        by_bucket = buckets.values().map(
            lambda entries: torch.bincount(get_key_columns(entries.group_keys), minlength=column_count)
        )
        entry_counts, order = by_bucket.fold(torch.zeros(column_count, dtype=torch.long), torch.add).sort(
            stable=True
        )
        is_distributed = torch.zeros(column_count, dtype=torch.bool).scatter(
            0, order, entry_counts.cumsum(0) > max_counts
        )
        parts.unpersist()

        singleton_counts = segment_sum(value_counts == 1, value_columns, column_count)
        value_counts = value_counts.float()
        empty_sums = SparseSums(value_columns[:0], value_counts[:0])
        no_groups = aggregate_group_counts(value_columns[:0], empty_sums, value_counts)
        marginals = CooccurrenceCounts(value_counts, column_totals.float(), singleton_counts, *no_groups)
        replicated_counts = add_keyed_counts(marginals, _collect_columns(buckets, ~is_distributed))
        group_cache = _GroupCache(
            replicated_counts,
            is_distributed,
            lambda keys: buckets.values().map(lambda entries: entries.select_groups(keys)).collect(),
        )
        return cls(group_cache, buckets)

    @property
    def counts(self) -> CooccurrenceCounts:
        replicated_counts = self.group_cache.replicated_counts
        if not self.group_cache.is_distributed.any():
            return replicated_counts
        return _PartialCounts(
            replicated_counts.value_counts,
            replicated_counts.column_totals,
            replicated_counts.singleton_counts,
            replicated_counts.group_counts,
            replicated_counts.group_value_counts,
            self.group_cache,
        )

    def collect_counts(self) -> CooccurrenceCounts:
        """Gather the counts of all columns on the driver."""
        replicated_counts, is_distributed = (
            self.group_cache.replicated_counts,
            self.group_cache.is_distributed,
        )
        if not is_distributed.any():
            return replicated_counts
        return add_keyed_counts(replicated_counts, _collect_columns(self.buckets, is_distributed))

    def map_with_counts(
        self, parts: RDD[tuple[int, Any]], function: Callable[[Any], Any], cache: CacheFunction
    ) -> RDD[tuple[int, Any]]:
        """Apply `function` to each part, rerunning it with fetched groups until it misses none."""
        if not self.group_cache.is_distributed.any():
            return parts.mapValues(function)
        group_cache, bucket_count = self.group_cache, self.buckets.getNumPartitions()

        def run_attempt(part: Any, fetched: Iterable[FetchedGroups] = ()) -> _Attempt:
            """Run `function`. It is pickled together with `group_cache`, so both share one cache object."""
            keys = torch.cat([group_cache.keys[:0], *(keys for keys, _ in fetched)]).unique()
            group_cache.reset_groups(
                keys, [entries for _, group_entries in fetched for entries in group_entries]
            )
            result = function(part)
            if len(group_cache.missing_keys):
                return _Attempt(None, torch.cat([keys, group_cache.missing_keys]).unique())
            return _Attempt(result, keys[:0])

        def split_requests(item: tuple[int, _Attempt]) -> Iterator[tuple[int, tuple[int, Tensor]]]:
            part_index, keys = item[0], item[1].required_keys
            return (
                (bucket, (part_index, keys[indices]))
                for bucket, indices in partition_keys(keys, bucket_count)
            )

        def serve_requests(
            grouped: tuple[Iterable[tuple[int, Tensor]], Iterable[KeyedCounts]],
        ) -> Iterator[tuple[int, FetchedGroups]]:
            requested, bucket = grouped  # `bucket` is empty if it has no group
            return (
                (part_index, (keys, [entries.select_groups(keys) for entries in bucket]))
                for part_index, keys in requested
            )

        def retry_attempt(
            grouped: tuple[Iterable[tuple[Any, _Attempt]], Iterable[FetchedGroups]],
        ) -> _Attempt:
            [(part, attempt)], fetched = grouped
            return run_attempt(part, fetched) if len(attempt.required_keys) else attempt

        attempts, part_count = cache(parts.mapValues(run_attempt)), parts.getNumPartitions()
        while attempts.values().filter(lambda attempt: len(attempt.required_keys) > 0).count():
            fetched = (
                attempts.flatMap(split_requests)
                .cogroup(self.buckets, bucket_count)
                .values()
                .flatMap(serve_requests)
            )
            attempts = cache(
                parts.join(attempts, part_count).cogroup(fetched, part_count).mapValues(retry_attempt)
            )
        return attempts.mapValues(lambda attempt: attempt.result)


@dataclass(frozen=True)
class _Attempt:
    result: Any
    required_keys: Tensor  # all group keys that the run read, or empty if it missed none


copyreg.pickle(StageTracker, lambda _: (StageTracker, ()))  # tasks display no progress


@dataclass(frozen=True)
class SparkPartitions[Part](Partitions[Part]):
    """The `Partitions` for Spark: one part per partition, keyed by its position in the table."""

    serialized_parts: RDD[tuple[int, bytes]]
    cache_scope: ExitStack

    @staticmethod
    def from_parts[Output](
        parts: RDD[tuple[int, Output]], cache_scope: ExitStack
    ) -> "SparkPartitions[Output]":
        """Compute `parts`, and cache them compressed."""
        serialized_parts = cache_rdd(parts.mapValues(serialize_part), cache_scope)
        serialized_parts.count()
        return SparkPartitions(serialized_parts, cache_scope)

    def apply_function[Output](self, function: Callable[[Part], Output]) -> RDD[tuple[int, Output]]:
        return self.serialized_parts.mapValues(lambda part: _run_task(function, deserialize_part(part)))

    def map_sum[Sum](self, function: Callable[[Part], Sum]) -> Sum:
        return self.apply_function(function).values().treeReduce(add)

    def map_parts[Output](self, function: Callable[[Part], Output]) -> Partitions[Output]:
        outputs = SparkPartitions.from_parts(self.apply_function(function), self.cache_scope)
        self.serialized_parts.unpersist()
        return outputs


@dataclass
class SparkShards:
    """The `ShardedTable` for Spark: one shard per partition, keyed by its position in the table."""

    partitions: RDD[tuple[int, Shard]]
    max_counts: int
    cache_scope: ExitStack
    distributed_counts: DistributedCounts | None = None  # the latest counts, which later passes may read

    def map_sum[Sum](self, work: Callable[[Shard], Sum]) -> Sum:
        with ExitStack() as pass_scope:
            return self.map_with_counts(self.partitions, work, pass_scope).values().treeReduce(add)

    def map_sum_counts(
        self, work: Callable[[Shard], CooccurrenceCounts], columns: Tensor
    ) -> CooccurrenceCounts:
        self.distributed_counts = DistributedCounts.from_partitions(
            self.partitions.values().map(work),
            columns,
            self.max_counts,
            partial(cache_rdd, cache_scope=self.cache_scope),
        )
        return self.distributed_counts.counts

    def map_shards(self, work: Callable[[Shard], Shard]) -> "SparkShards":
        with ExitStack() as pass_scope:
            parts = cache_rdd(self.map_with_counts(self.partitions, work, pass_scope), self.cache_scope)
            parts.count()
        self.partitions.unpersist()
        self.partitions = parts
        return self

    def map_with_counts(
        self, parts: RDD[tuple[int, Any]], function: Callable[[Any], Any], cache_scope: ExitStack
    ) -> RDD[tuple[int, Any]]:
        """Apply `function` to each part, supplying the groups that it reads from the latest counts."""
        function = partial(_run_task, function)
        return (
            self.distributed_counts.map_with_counts(
                parts, function, partial(cache_rdd, cache_scope=cache_scope)
            )
            if self.distributed_counts
            else parts.mapValues(function)
        )


def _run_task[Part, Output](function: Callable[[Part], Output], part: Part) -> Output:
    _freeze_imported_objects(len(sys.modules))
    return function(part)


@lru_cache(1)
def _freeze_imported_objects(module_count: int) -> None:
    """Exempt the existing objects from garbage collection, once for each `module_count`.

    PySpark's worker collects garbage after every task, and scanning torch takes longer than most tasks.
    """
    gc.collect()
    gc.freeze()


def cache_rdd(rdd: RDD[Any], cache_scope: ExitStack) -> RDD[Any]:
    """Persist `rdd` until `cache_scope` closes."""
    cache_scope.callback(rdd.persist(StorageLevel.MEMORY_AND_DISK).unpersist)
    return rdd
