"""Resolve a path to a seekable file of a known format: spool streams, unpack archives, sniff content."""

import bz2
import lzma
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import pyarrow as pa

from holo.errors import InputError, suggest_name

STANDARD_INPUT = "-"
TABLE_SUFFIX_REGEX = re.compile(
    r"\.(csv|tsv|tab|psv|dat|parquet|pq|jsonl?|ndjson|xls[xmb]?|ods)(\.gz)?$", re.I
)
_SUFFIXES_BY_SIGNATURE = {
    b"PAR1": ".parquet",
    b"PK\x03\x04": ".zip",
    b"\xd0\xcf\x11\xe0": ".xls",
    b"SQLite format 3\0": ".sqlite",
    b"\x1f\x8b": ".gz",
    b"\xfd7zXZ\0": ".xz",
    b"\x28\xb5\x2f\xfd": ".zst",
    **{b"BZh%d1AY&SY" % level: ".bz2" for level in range(1, 10)},
}
_WORKBOOK_SUFFIXES_BY_MEMBER = {"xl/workbook.xml": ".xlsx", "xl/workbook.bin": ".xlsb", "content.xml": ".ods"}
_DECOMPRESSORS: dict[str, Any] = {
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
_JSON_START_REGEX = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"')
_HEAD_BYTES = 256


@dataclass(frozen=True)
class InputFile:
    """A regular file or a directory, with the options for reading it."""

    path: Path  # a temporary file, if the input is a stream or an archive
    display_name: str
    encoding: str | None = None
    header: bool | None = None
    sheet: str | None = None
    # Deletes the temporary file when the last reference to it ends.
    temporary_directory: TemporaryDirectory[str] | None = field(default=None, compare=False)

    @property
    def suffix(self) -> str:
        """The extension of the file's format, followed by `.gz` if it is compressed with gzip.

        A binary signature takes precedence over the file name, since exports are often misnamed.
        """
        if self.path.is_dir():
            return ".parquet"
        with self.path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        sniffed = next(
            (suffix for start, suffix in _SUFFIXES_BY_SIGNATURE.items() if head.startswith(start)), ""
        )
        named = PurePosixPath(self.path.name.lower().removesuffix(".gz")).suffix
        if sniffed == ".zip":
            with self._open_archive() as archive:
                members = set(archive.namelist()) & _WORKBOOK_SUFFIXES_BY_MEMBER.keys()
            sniffed = _WORKBOOK_SUFFIXES_BY_MEMBER[min(members)] if members else sniffed
        if (named in (".xlsx", ".xlsm") and sniffed in (".xlsx", ".zip")) or (named, sniffed) == (
            ".pq",
            ".parquet",
        ):
            return named
        if sniffed not in ("", ".gz"):
            return sniffed
        if named == ".xls":  # many systems give this extension to delimited text and to HTML
            named = ".html" if head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"<") else ".csv"
        if not re.fullmatch(r"\.[a-z]+", named):
            named = ".json" if _JSON_START_REGEX.match(head) else ".csv"
        return named + sniffed

    def unpack(self) -> "InputFile":
        """Return the table in a zip archive or a bzip2, xz or Zstandard file. Return any other file as is."""
        suffix = self.suffix
        if suffix in _DECOMPRESSORS:
            with self._translate_archive_errors(), _DECOMPRESSORS[suffix](self.path) as content:
                return self._copy_to_temporary_file(content, self.path.name.removesuffix(suffix))
        if suffix != ".zip":
            return self
        with self._open_archive() as archive:
            member = self._select_member(archive.namelist())
            with archive.open(member) as content:
                unpacked = self._copy_to_temporary_file(
                    content, PurePosixPath(member.replace("\\", "/")).name
                )
        return unpacked

    def _select_member(self, names: list[str]) -> str:
        """Return the only table of an archive. Documentation and the metadata that macOS adds are skipped."""
        files = [name for name in names if not re.search(r"(^|/)(\.[^/]*|__MACOSX/.*|)$", name)]
        tables = list(filter(TABLE_SUFFIX_REGEX.search, files)) or files
        if len(tables) != 1:
            raise InputError(
                f"{self.display_name} holds {len(tables)} tables ({', '.join(tables[:5]) or 'no files'}). "
                "Unpack it, and give the path of one."
            )
        return tables[0]

    def _copy_to_temporary_file(self, content: IO[bytes], name: str) -> "InputFile":
        directory = TemporaryDirectory(prefix="holo-")
        path = Path(directory.name, name or "table")
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        if not path.stat().st_size:
            raise InputError(f"{self.display_name} is empty. Give a file that holds a table.")
        return replace(self, path=path, temporary_directory=directory)

    @contextmanager
    def _open_archive(self) -> Iterator[ZipFile]:
        with self._translate_archive_errors(), ZipFile(self.path) as archive:
            yield archive

    @contextmanager
    def _translate_archive_errors(self) -> Iterator[None]:
        try:
            yield
        except (BadZipFile, EOFError, OSError, RuntimeError, lzma.LZMAError, zlib.error) as error:
            raise InputError(
                f"{self.display_name} is damaged or protected by a password, or cannot be unpacked "
                f"({str(error).partition(' <')[0]}). Copy or export it again."
            ) from None


def resolve_input_file(path: Path) -> InputFile:
    """Return the file or directory `path`. Standard input and pipes are copied to a temporary file."""
    if str(path) == STANDARD_INPUT:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError("The path - reads standard input. Pipe a table into the command.")
        return _spool_standard_input(sys.stdin.buffer)
    if path.is_file() or path.is_dir():
        return InputFile(path, str(path))
    with path.open("rb") as pipe:
        return InputFile(path, str(path))._copy_to_temporary_file(pipe, path.name)


@cache  # a stream can be read only once
def _spool_standard_input(stream: IO[bytes]) -> InputFile:
    return InputFile(Path(STANDARD_INPUT), "standard input")._copy_to_temporary_file(stream, "stdin")


def check_input_file(path: Path) -> None:
    """Raise if `path` does not exist or is an empty file."""
    if str(path) == STANDARD_INPUT:
        return
    with translate_read_errors(path):
        if not path.exists():
            sibling_names = [
                sibling.name for sibling in path.parent.glob("*") if sibling.suffix == path.suffix
            ]
            remedy = suggest_name(path.name, sibling_names) if sibling_names else "Check the path."
            raise InputError(f"The file {path} does not exist. {remedy}")
    if path.is_file() and not path.stat().st_size:
        raise InputError(f"{path} is empty. Give a file that holds a table.")


@contextmanager
def translate_read_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
