"""Collections of large objects, in memory or in temporary files, that are processed one at a time."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add, itemgetter
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

_MERGE_FAN_IN = 4  # partial results merged at a time


class Partitions[Part](Protocol):
    """At least one part. A mapped `function` may run in another process, in any order, and more than once."""

    def map_sum[Sum: Any](self, function: Callable[[Part], Sum]) -> Sum:
        """Return the sum of `function(part)` over all parts, using `+`."""

    def map_parts[Output](self, function: Callable[[Part], Output]) -> "Partitions[Output]":
        """Compute and store `function(part)` for all parts. These partitions must not be used afterwards."""


@dataclass
class InMemoryPartitions[Part](Partitions[Part]):
    parts: list[Part]

    def __iter__(self) -> Iterator[Part]:
        return iter(self.parts)

    def map_sum[Sum: Any](self, function: Callable[[Part], Sum]) -> Sum:
        return reduce(add, map(function, self.parts))

    def map_parts[Output](self, function: Callable[[Part], Output]) -> Partitions[Output]:
        outputs = list(map(function, self.parts))
        self.parts = []  # frees them, whoever still refers to this object
        return InMemoryPartitions(outputs)


@dataclass(frozen=True)
class FilePartitions[Part](Partitions[Part]):
    """One pickle file per part. Only this process may be able to write to their directory."""

    paths: list[Path]

    @staticmethod
    def from_parts[Output](parts: Iterable[Output], directory: Path) -> "FilePartitions[Output]":
        paths: list[Path] = []
        for part in parts:
            paths.append(directory / f"{len(paths)}.part")
            paths[-1].write_bytes(serialize_part(part))
        return FilePartitions(paths)

    def __iter__(self) -> Iterator[Part]:
        return (deserialize_part(path.read_bytes()) for path in self.paths)

    def map_sum[Sum: Any](self, function: Callable[[Part], Sum]) -> Sum:
        return reduce_tree(map(function, self), lambda sums: reduce(add, sums))

    def map_parts[Output](self, function: Callable[[Part], Output]) -> Partitions[Output]:
        for path in self.paths:
            path.write_bytes(serialize_part(function(deserialize_part(path.read_bytes()))))
        return FilePartitions(self.paths)


class SumTuple(tuple[Any, ...]):
    """A tuple that `+` adds element by element, so that one pass computes several sums."""

    def __add__(self, other: tuple[Any, ...]) -> "SumTuple":
        return SumTuple(map(add, self, other))


class RowRange(Protocol):
    @property
    def first_row(self) -> int: ...


def map_in_order[Part: RowRange, Output](
    partitions: Partitions[Part], function: Callable[[Part], Output]
) -> list[Output]:
    """Return `function(part)` for each part, in the order of the table's rows."""
    outputs = partitions.map_sum(lambda part: [(part.first_row, function(part))])
    return [output for _, output in sorted(outputs, key=itemgetter(0))]


def reduce_tree[Sum](parts: Iterator[Sum], merge: Callable[[list[Sum]], Sum]) -> Sum:
    """Reduce `parts` as a tree, so that few are in memory at once and each is merged few times."""
    pending: list[Sum] = []
    for part_count, part in enumerate(parts, 1):
        pending.append(part)
        while part_count % _MERGE_FAN_IN == 0:
            pending[-_MERGE_FAN_IN:], part_count = (
                [merge(pending[-_MERGE_FAN_IN:])],
                part_count // _MERGE_FAN_IN,
            )
    return merge(pending)


def serialize_part(part: object, compression: str = "lz4") -> bytes:
    """Return `part` as a compressed pickle. `compression` is the name of an Arrow codec."""
    content = pickle.dumps(part, pickle.HIGHEST_PROTOCOL)
    return pickle.dumps((pa.compress(content, compression, asbytes=True), len(content), compression))


def deserialize_part(serialized: bytes) -> Any:
    return pickle.loads(pa.decompress(*pickle.loads(serialized)))
