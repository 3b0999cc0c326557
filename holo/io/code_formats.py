"""Spreadsheet number formats that show an integer as a code, such as `00000` or `000-00-0000`."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

_TOKEN_REGEX = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[[^\]$]*\]|(.)')
_CONDITIONAL_REGEX = re.compile(r"\[<=(\d+)\]([^;]*);([^;]*)")  # as in [<=99999]00000;00000-0000
_UNQUOTED_LITERALS = " -()+"


class FormattedCode(str):
    """The text that a cell shows for the integer `number`."""

    number: int

    @classmethod
    def from_number(cls, text: str, number: int) -> Self:
        code = cls(text)
        code.number = number
        return code


@dataclass(frozen=True)
class _Template:
    literals: tuple[str, ...]  # before, between and after the digit placeholders
    min_digits: int

    def format_number(self, number: int) -> str:
        placeholder_count = len(self.literals) - 1
        digits = str(number).zfill(self.min_digits).rjust(placeholder_count)
        first_stop = len(digits) - placeholder_count + 1  # the first placeholder takes any excess digits
        parts = [digits[:first_stop], *digits[first_stop:], ""]
        return "".join(literal + part.strip() for literal, part in zip(self.literals, parts, strict=True))


def is_code_format(number_format: str) -> bool:
    return isinstance(apply_code_format(0, number_format), FormattedCode)


def apply_code_format(value: Any, number_format: str) -> Any:
    """Return the `FormattedCode` of `value` if `number_format` pads it with zeros, and else `value`."""
    if type(value) not in (int, float) or value < 0 or not float(value).is_integer():
        return value
    if conditional := _CONDITIONAL_REGEX.match(number_format):
        number_format = conditional[2 if value <= int(conditional[1]) else 3]
    template = _parse_template(number_format)
    return FormattedCode.from_number(template.format_number(int(value)), int(value)) if template else value


def parse_code(text: str, number_format: str) -> int | None:
    """Return the integer that `number_format` shows as `text`, or None."""
    digits = re.sub(r"[^0-9]", "", text)
    return (
        int(digits)
        if 0 < len(digits) <= 15 and apply_code_format(int(digits), number_format) == text
        else None
    )


@cache
def _parse_template(number_format: str) -> _Template | None:
    literals, min_digits = [""], 0
    for quoted, escaped, symbol in _TOKEN_REGEX.findall(number_format):
        if symbol == ";":
            break
        if symbol in ("0", "#"):
            literals.append("")
            min_digits += symbol == "0"
        elif symbol and symbol not in _UNQUOTED_LITERALS:
            return None  # a decimal mark, a thousands mark, a percentage or a date
        else:
            literals[-1] += quoted + escaped + symbol
    is_padded = min_digits > 1 or (len(literals) > 1 and literals[0] == "0")
    return _Template(tuple(literals), min_digits) if is_padded else None
