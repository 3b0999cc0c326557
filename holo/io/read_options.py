"""The options that apply to every file that a command reads, and the warning about how one was read.

They are held in a context variable, because tables, labels, references and rules are opened in many
packages, none of which has another use for them.
"""

import codecs
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from holo.errors import InputError

# A codec that writes its own byte order mark cannot continue a file. The file's mark sets the byte order.
_CODECS_WITHOUT_BOM = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}


class InputWarning(UserWarning):
    """An input was read under an assumption. The message names it, and the option that overrides it."""


@dataclass(frozen=True)
class ReadOptions:
    encoding: str | None = None  # of text files that are not Unicode; None to detect it
    header: bool | None = None  # whether a table starts with column names; None to detect it


_current_options = ContextVar("read_options", default=ReadOptions())  # noqa: B039 (it is frozen)


def get_read_options() -> ReadOptions:
    return _current_options.get()


@contextmanager
def use_read_options(encoding: str | None = None, header: bool | None = None) -> Iterator[None]:
    """Set the options for the block. None keeps the current value."""
    current = get_read_options()
    token = _current_options.set(
        ReadOptions(
            current.encoding if encoding is None else normalize_encoding_name(encoding),
            current.header if header is None else header,
        )
    )
    try:
        yield
    finally:
        _current_options.reset(token)


def apply_encoding_argument[**Parameters, Result](
    function: Callable[Parameters, Result],
) -> Callable[Parameters, Result]:
    """Make the keyword argument `encoding` of a public function apply to every file that it reads."""

    @wraps(function)
    def call_with_encoding(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        encoding: Any = kwargs.get("encoding")
        with use_read_options(encoding):
            return function(*args, **kwargs)

    return call_with_encoding


def normalize_encoding_name(encoding: str) -> str:
    """Return Python's canonical name of the text codec `encoding`."""
    try:
        "a".encode(encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"encoding={encoding!r} is not a text encoding. "
            "Use a name such as utf-8, cp1252, cp1251, shift_jis or gbk."
        ) from None
    name = codecs.lookup(encoding).name
    return _CODECS_WITHOUT_BOM.get(name, name)


def warn_about_input(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)
