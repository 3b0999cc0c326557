"""Read and copy a text file in its own encoding and compression."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from holo.errors import InputError
from holo.io.encodings import detect_encoding, find_byte_variants
from holo.io.input_file import InputFile, resolve_input_file, translate_read_errors
from holo.io.read_options import get_read_options, warn_about_input

CONTROL_CHARACTER_REGEX = re.compile("[\x00-\x08\x0e-\x19]")
MAX_CONTROL_FRACTION = 0.05  # with more control characters, a file is treated as binary
HEAD_CHARACTERS = 1 << 22  # approximate size of `head_lines`
ENCODING_SAMPLE_BYTES = 1 << 23  # size of the sample for encoding detection
_SAMPLE_BLOCK_BYTES = 1 << 16
_BINARY_CHECK_CHARACTERS = 4096


class TextFile:
    def __init__(self, file: InputFile, *, allow_empty: bool = False) -> None:
        self.path, self.display_name = file.path, file.display_name
        with translate_read_errors(self.display_name), self.path.open("rb") as raw_file:
            self.is_gzipped = raw_file.read(2) == b"\x1f\x8b"
        detected = detect_encoding(self._read_encoding_sample(), file.encoding or get_read_options().encoding)
        self.encoding, self.byte_order_mark = detected.name, detected.byte_order_mark
        self.is_encoding_certain = detected.alternative is None
        if _looks_binary(
            next(self.iterate_blocks(_BINARY_CHECK_CHARACTERS), b"").decode()[:_BINARY_CHECK_CHARACTERS]
        ):
            raise self._build_unreadable_error()
        if not allow_empty and not any(line.strip() for line in self.head_lines):
            raise InputError(f"{self.display_name} is empty. Give a file that holds a table.")
        if detected.alternative:
            warn_about_input(
                f"The encoding of {self.display_name} is uncertain: it is read as {self.encoding}, "
                f"but may be {detected.alternative}. Only ASCII text is repaired. Name it with --encoding."
            )

    @cached_property
    def head_lines(self) -> list[str]:
        """The lines in about the first `HEAD_CHARACTERS` characters."""
        return _split_lines(next(self.iterate_blocks(HEAD_CHARACTERS), b""))

    @cached_property
    def lines(self) -> list[str]:
        return [line for block in self.iterate_blocks(HEAD_CHARACTERS) for line in _split_lines(block)]

    def iterate_blocks(self, size: int, line: int = 0) -> Iterator[bytes]:
        """Yield complete lines from the zero-based `line` on, as UTF-8 blocks of about `size` characters."""
        with (
            self._open_binary() as file,
            io.TextIOWrapper(file, self.encoding, "surrogateescape", "") as text,
        ):
            text.read(len(self.byte_order_mark))
            for _ in range(line):
                text.readline()
            while block := text.read(size) + text.readline():
                try:
                    yield block.encode()
                except UnicodeEncodeError as error:
                    raise self._build_mixed_encoding_error(
                        line + _count_line_ends(block[: error.start])
                    ) from None
                line += _count_line_ends(block)

    def can_encode(self, text: str) -> bool:
        return text.encode(self.encoding, "ignore").decode(self.encoding) == text

    def can_replace(self, old_text: str, new_text: str) -> bool:
        """Return False if either text depends on an uncertain encoding."""
        return self.is_encoding_certain or (old_text.isascii() and new_text.isascii())

    @contextmanager
    def open_copy(self, path: Path) -> Iterator[Callable[[Iterable[str]], None]]:
        """Yield a function that writes to `path` in this file's encoding and compression."""
        is_unicode = self.encoding.startswith("utf")
        variants = {} if is_unicode else find_byte_variants(self._read_encoding_sample(), self.encoding)
        with path.open("wb") as raw_file:
            file: Any = gzip.GzipFile("", "wb", 6, raw_file, mtime=0) if self.is_gzipped else raw_file
            with io.TextIOWrapper(file, self.encoding, "surrogateescape", "") as writer:
                writer.write(self.byte_order_mark)
                yield lambda texts: writer.writelines(
                    text.translate(variants) if variants else text for text in texts
                )

    @contextmanager
    def _open_binary(self) -> Iterator[Any]:
        with translate_read_errors(self.display_name):
            try:
                with gzip.open(self.path) if self.is_gzipped else self.path.open("rb") as file:
                    yield file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                cause = f"{self.display_name} is a damaged gzip file ({error})"
                raise InputError(f"{cause}. Copy or export it again.") from None
            except UnicodeDecodeError:
                raise self._build_unreadable_error() from None

    def _read_encoding_sample(self) -> bytes:
        """Sample the file. ASCII blocks are shortened: they fit every encoding and may span gigabytes."""
        with self._open_binary() as file:
            sample = bytearray(file.read(_SAMPLE_BLOCK_BYTES))
            while len(sample) < ENCODING_SAMPLE_BYTES and (block := file.read(_SAMPLE_BLOCK_BYTES)):
                sample += block[:4] if block.isascii() else block
            # End at a byte that is no part of a multibyte character.
            while sample[-1:] >= b"0" and (extra_bytes := file.read(4)):
                sample += extra_bytes
        return bytes(sample)

    def _build_mixed_encoding_error(self, line: int) -> InputError:
        return InputError(
            f"{self.display_name}, line {line + 1}: the text is not in {self.encoding}. "
            "Name the file's encoding with --encoding, or save the whole file as UTF-8."
        )

    def _build_unreadable_error(self) -> InputError:
        return InputError(
            f"{self.display_name} is binary, truncated or not in {self.encoding}. "
            "Name its encoding with --encoding, or save it as CSV in UTF-8."
        )


def read_text_file(path: Path, description: str | None = None) -> str:
    """Return the decoded text of `path`, without a byte order mark and with its own line ends.

    `description` names the file in an error about opening it.
    """
    with translate_read_errors(description or path):
        file = resolve_input_file(path)
    return "".join(TextFile(file, allow_empty=True).lines)


def _split_lines(block: bytes) -> list[str]:
    return io.StringIO(block.decode(), newline="").readlines()


def _count_line_ends(text: str) -> int:
    return text.count("\n") or text.count("\r")


def _looks_binary(text: str) -> bool:
    return len(CONTROL_CHARACTER_REGEX.findall(text)) > 2 + MAX_CONTROL_FRACTION * len(text)
