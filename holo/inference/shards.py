"""Sharded tables, so that one fit serves a table in memory, in files or on Spark, and their row samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from holo.discovery.claims import ClaimColumns
from holo.inference.hyperparameters import SamplingHyperparameters
from holo.inference.model import ModelSettings
from holo.intension.cooccurrence import CooccurrenceCounts
from holo.supervision.preprocessing import LabelMasks
from holo.table.partitions import reduce_tree
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    find_nonzero,
    gather_rows,
    hash_to_uniform,
    index_fields,
    segment_sum,
)

_INT32_FIELDS = ("codes", "counted_codes")  # stored as int32, to halve their size


@dataclass(frozen=True)
class Shard:
    """A subset of a table's rows. Tensors other than `row_indices` are [rows, columns]."""

    row_indices: Tensor  # [rows]: indices among the table's non-empty rows
    codes: Tensor
    counted_codes: Tensor  # `codes` with the latest predicted errors imputed or masked
    is_known_correct: Tensor
    is_known_error: Tensor

    @classmethod
    def from_codes(
        cls, codes: Tensor, label_masks: LabelMasks | None = None, first_row_index: int = 0
    ) -> "Shard":
        label_masks = label_masks or LabelMasks.empty_like(codes)
        return cls(
            arange_like(codes) + first_row_index,
            codes,
            codes,
            label_masks.is_known_correct,
            label_masks.is_known_error,
        )

    @property
    def label_masks(self) -> LabelMasks:
        return LabelMasks(self.is_known_correct, self.is_known_error)


class ShardedTable(Protocol):
    """A table in shards. A mapped `function` may run in another process, in any order, and more than once."""

    def map_sum[Sum: Any](self, function: Callable[[Shard], Sum]) -> Sum:
        """Return the sum of `function(shard)` over all shards, using `+`."""

    def map_sum_counts(
        self, function: Callable[[Shard], CooccurrenceCounts], columns: Tensor
    ) -> CooccurrenceCounts:
        """Sum counts like `map_sum`; the groups may stay distributed. `columns` is [codes]."""

    def map_shards(self, function: Callable[[Shard], Shard]) -> "ShardedTable":
        """Return the table of `function(shard)` for all shards. This table must not be used afterwards."""


@dataclass(frozen=True)
class InMemoryShards:
    shard: Shard

    def map_sum[Sum: Any](self, function: Callable[[Shard], Sum]) -> Sum:
        return function(self.shard)

    def map_sum_counts(
        self, function: Callable[[Shard], CooccurrenceCounts], columns: Tensor
    ) -> CooccurrenceCounts:
        return function(self.shard)

    def map_shards(self, function: Callable[[Shard], Shard]) -> "InMemoryShards":
        return InMemoryShards(function(self.shard))


def collect_rows(shards: ShardedTable, select_rows: Callable[[Shard], Tensor]) -> Shard:
    """Return the rows in the [rows] masks `select_rows(shard)` as one shard, in table order."""
    collected = concatenate_fields(shards.map_sum(lambda shard: [index_fields(shard, select_rows(shard))]))
    return index_fields(collected, torch.argsort(collected.row_indices))


@dataclass(frozen=True)
class FileShards:
    """Shards in safetensors files, for a table that is too large for memory."""

    paths: list[Path]
    device: torch.device

    @classmethod
    def from_shards(cls, shards: Iterable[Shard], directory: Path, device: torch.device) -> Self:
        return cls(
            [_write_shard(shard, directory / f"{index}.shard") for index, shard in enumerate(shards)], device
        )

    def map_sum[Sum](self, function: Callable[[Shard], Sum]) -> Sum:
        return reduce_tree(map(function, self._read_shards()), lambda parts: reduce(add, parts))

    def map_sum_counts(
        self, function: Callable[[Shard], CooccurrenceCounts], columns: Tensor
    ) -> CooccurrenceCounts:
        return reduce_tree(
            map(function, self._read_shards()), lambda parts: CooccurrenceCounts.from_parts(parts, columns)
        )

    def map_shards(self, function: Callable[[Shard], Shard]) -> "FileShards":
        for shard, path in zip(self._read_shards(), self.paths, strict=True):
            _write_shard(function(shard), path)
        return self

    def _read_shards(self) -> Iterator[Shard]:
        for path in self.paths:
            # Copy, so that no tensor stays memory-mapped to a file that is about to be replaced.
            stored = {name: tensor.to(self.device, copy=True) for name, tensor in load_file(path).items()}
            yield Shard(**stored | {name: stored[name].long() for name in _INT32_FIELDS})


def _write_shard(shard: Shard, path: Path) -> Path:
    stored = vars(shard) | {name: getattr(shard, name).int() for name in _INT32_FIELDS}
    save_file({name: tensor.contiguous().clone() for name, tensor in stored.items()}, path)
    return path


@dataclass(frozen=True)
class TableSample:
    """The value counts of a whole table, and a sample of its rows for training."""

    vocabulary: Vocabulary
    shards: ShardedTable
    value_counts: Tensor  # [codes]
    row_count: int
    sampled_rows: Shard
    claims: ClaimColumns | None  # set if the rows are claims by sources

    @classmethod
    def from_shards(
        cls,
        vocabulary: Vocabulary,
        shards: ShardedTable,
        settings: ModelSettings,
        claims: ClaimColumns | None,
        required_rows: Sequence[int] | np.ndarray = (),
    ) -> Self:
        """Count all values and sample about `inference.fit_rows` rows, always including `required_rows`."""
        params = settings.inference.hyperparameters.sampling
        code_count, sample_size, seed = len(vocabulary), settings.inference.fit_rows, settings.seed
        counts = shards.map_sum(lambda shard: torch.bincount(shard.codes.flatten(), minlength=code_count))
        row_count = int(counts.sum()) // len(vocabulary.column_names)
        sample_fraction = sample_size / row_count if row_count > 2 * sample_size else 1
        is_small_group = (counts > 1) & (
            counts * sample_fraction
            < (params.min_sampled_claim_group_size if claims else params.min_sampled_group_size)
        )
        grouping_columns = (
            [claims.entity]
            if claims
            else _select_grouping_columns(vocabulary, counts * is_small_group / max(row_count, 1), params)
        )

        def select_rows(shard: Shard) -> Tensor:
            is_sampled = torch.isin(shard.row_indices, shard.row_indices.new_tensor(required_rows)) | (
                sample_fraction == 1
            )
            for column in grouping_columns or [0]:
                codes = shard.codes[:, column]
                sampling_keys = torch.where(
                    gather_rows(is_small_group, codes), NULL_CODE - codes, shard.row_indices
                )
                is_sampled |= hash_to_uniform(sampling_keys, seed, column) < sample_fraction / max(
                    len(grouping_columns), 1
                )
            return is_sampled

        return cls(vocabulary, shards, counts.float(), row_count, collect_rows(shards, select_rows), claims)

    @property
    def is_subsampled(self) -> bool:
        return len(self.sampled_rows.row_indices) < self.row_count

    def with_shards(self, shards: ShardedTable) -> "TableSample":
        """Return a copy with the same sampled rows, read from `shards`."""
        rows = self.sampled_rows.row_indices
        return replace(
            self,
            shards=shards,
            sampled_rows=collect_rows(shards, lambda shard: torch.isin(shard.row_indices, rows)),
        )


def _select_grouping_columns(
    vocabulary: Vocabulary, small_group_fractions: Tensor, params: SamplingHyperparameters
) -> list[int]:
    """Return the columns that define small groups, such as a customer's orders, to be sampled as units.

    Sampling their rows independently would hide dependencies. `small_group_fractions` is [codes].
    """
    columns = torch.as_tensor(vocabulary.column_indices, device=small_group_fractions.device)
    column_fractions = segment_sum(small_group_fractions, columns, len(vocabulary.column_names))
    order = column_fractions.argsort(descending=True, stable=True)[: params.max_grouping_columns]
    return order[find_nonzero(column_fractions[order] >= params.min_small_group_fraction)].tolist()
