"""The interfaces of table sources: read the cells as text, and write a copy with edits."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import copy_context
from functools import cache, cached_property
from hashlib import file_digest
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from holo.errors import InputError
from holo.io.input_file import InputFile
from holo.table.table import CellEdits, Table, iterate_edits

ChunkWriter = Callable[[Any, CellEdits], object]  # appends a chunk, with its edits, to a copy
BYTES_PER_CELL = 32  # nominal size; a chunk of longer texts has fewer cells


class EditableTable(ABC):
    table: Table

    @abstractmethod
    def can_store(self, row: int, column: int, text: str) -> bool:
        """Return whether the cell's type and format can store `text` exactly."""

    def get_storable_mask(self, edits: CellEdits) -> np.ndarray:
        return np.array([self.can_store(*edit) for edit in iterate_edits(edits)], bool)

    def get_storable_mask_by_column(self, edits: CellEdits) -> np.ndarray:
        """Compute `get_storable_mask` once per column and text, for sources where the row has no effect."""
        can_store_cached = cache(lambda column, text: self.can_store(0, column, text))
        return np.fromiter(map(can_store_cached, edits.columns.tolist(), edits.texts), bool, len(edits))


class FrameSource(EditableTable):
    """A table that the user passed in memory."""

    @abstractmethod
    def apply_edits(self, edits: CellEdits) -> Any:
        """Return a frame of the original type with `edits`, which must be storable."""

    def apply_storable_edits(self, edits: CellEdits) -> Any:
        """Apply the storable edits and skip the others."""
        return self.apply_edits(edits.select_edits(self.get_storable_mask(edits)))


class TableSource(EditableTable):
    """A table in a file or a database."""

    suffix: str  # of the file that `write_copy` creates
    display_name: str  # the path or URL, without any password
    path: Path | None
    sha256: str
    has_header: bool = True  # False if the column names are generated
    encoding: str | None = None  # of a text file

    @abstractmethod
    def write_copy(self, path: Path, edits: CellEdits) -> None:
        """Write a copy with `edits`, which must be storable."""

    def get_typed_column(self, column: int) -> Any:
        """Return the column in the source's own types, as an Arrow array or a sequence of Python values."""
        return self.table.columns[column]

    def check_new_table(self, name: str) -> None:
        """Raise if `write_table(name, ...)` would fail, so that a run can stop before it starts."""
        raise InputError(f"Only a database can take a new table {name!r}. Leave out --to-table.")

    def write_table(self, name: str, edits: CellEdits) -> None:
        """Write a copy with `edits` to the new table `name` in the source's database."""
        self.check_new_table(name)


class FileSource(TableSource):
    def __init__(self, file: InputFile, sha256: str | None = None) -> None:
        self.file, self.path, self.display_name, self.suffix = file, file.path, file.display_name, file.suffix
        self.sha256 = sha256 or compute_file_sha256(file.path)


class ChunkedSource[Chunk: EditableTable](FileSource):
    """A file that is read lazily, in chunks of rows or whole as `single_chunk`."""

    @abstractmethod
    def iterate_chunks(self, chunk_cells: int) -> Iterator[Chunk]:
        """Yield chunks of about `chunk_cells` cells. There is at least one, which may be empty."""

    @abstractmethod
    def open_copy(self, path: Path) -> AbstractContextManager[ChunkWriter]:
        """Open a copy at `path`, and yield the function that appends an edited chunk to it."""

    @cached_property
    def single_chunk(self) -> Chunk:
        [chunk] = self.iterate_chunks(sys.maxsize)
        return chunk

    @cached_property
    def table(self) -> Table:  # type: ignore[override]
        return self.single_chunk.table

    def can_store(self, row: int, column: int, text: str) -> bool:
        return self.single_chunk.can_store(row, column, text)

    def get_storable_mask(self, edits: CellEdits) -> np.ndarray:
        return self.single_chunk.get_storable_mask(edits)

    def write_copy(self, path: Path, edits: CellEdits) -> None:
        with self.open_copy(path) as append_chunk:
            append_chunk(self.single_chunk, edits)


def prefetch_items[Item](items: Iterator[Item]) -> Generator[Item]:
    """Yield `items`, and produce the next one in a thread while the caller processes the current one."""
    context = copy_context()

    def take_item() -> list[Item]:
        return context.run(lambda: list(islice(items, 1)))

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(take_item)
        while next_items := future.result():
            future = executor.submit(take_item)
            yield next_items.pop()


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()
