"""Read and patch the XML of a worksheet.

Saving through openpyxl would drop cached formula values and the parts that it does not support.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from xml.sax.saxutils import escape

from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries

FORMULA_TAG_REGEX = re.compile(r"<(?:\w+:)?f[\s>/]")
CELL_RANGE_REGEX = re.compile(r"<(?:\w+:)?(f|mergeCell)\s[^>]*?\bref=[\"']([A-Z]+\d+:[A-Z]+\d+)[^>]*>")
CACHED_VALUE_REGEX = re.compile(r"<(?:\w+:)?v(?:\s[^>]*)?>([^<]+)<")


class WorksheetXml:
    """Reads and replaces single cells in the XML of a worksheet. Rows and columns are one-based."""

    def __init__(self, xml: str) -> None:
        self.xml = xml
        self.row_elements = dict(_iterate_elements(xml, "row"))
        self.ranges = [
            (match[1] == "mergeCell", *range_boundaries(match[2]))
            for match in CELL_RANGE_REGEX.finditer(xml)
            if "shared" not in match[0]  # each cell of a shared formula has its own formula tag
        ]

    def get_style(self, row: int, column: int) -> str:
        return _get_attribute(self._get_cell_xml(row, column), "s")

    def is_writable(self, row: int, column: int) -> bool:
        """Return False for a formula, the range that a formula fills, and the hidden part of merged cells."""
        is_covered = any(
            left <= column <= right
            and top <= row <= bottom
            and not (is_merged and (row, column) == (top, left))
            for is_merged, left, top, right, bottom in self.ranges
        )
        return (
            row in self.row_elements
            and not is_covered
            and not FORMULA_TAG_REGEX.search(self._get_cell_xml(row, column))
        )

    def find_uncached_formulas(self, is_recalculated_on_load: bool) -> list[tuple[int, int]]:
        """Return the row and column of each formula that no spreadsheet has computed.

        Libraries that write formulas store no value, or store 0 for all and request a recalculation.
        """
        cached_values = {
            (row, column): CACHED_VALUE_REGEX.search(cell[0])
            or _get_attribute(cell[0], "t") in ("str", "inlineStr")  # the empty text
            for row, element in self.row_elements.items()
            if FORMULA_TAG_REGEX.search(element[0])
            for column, cell in self._get_row_cells(row).items()
            if FORMULA_TAG_REGEX.search(cell[0])
        }
        if is_recalculated_on_load and all(
            isinstance(value, re.Match) and value[1] == "0" for value in cached_values.values()
        ):
            return list(cached_values)
        return [cell for cell, value in cached_values.items() if not value]

    def replace_cells(self, changes: Mapping[int, Mapping[int, tuple[Any, str]]]) -> str:
        """Return the XML with `changes`, which is `{row: {column: (value, style)}}`."""
        pieces, end = [], 0
        for row in sorted(changes):
            element = self.row_elements[row]
            prefix, attributes = element["prefix"], re.sub(r'\sspans="[^"]*"', "", element["attributes"])
            cells = {
                column: _ensure_cell_reference(cell, row, column)
                for column, cell in self._get_row_cells(row).items()
            }
            for column, (value, style) in changes[row].items():
                cells[column] = _build_cell_xml(prefix, f"{get_column_letter(column)}{row}", value, style)
            content = "".join(cells[column] for column in sorted(cells))
            pieces += [self.xml[end : element.start()], f"<{prefix}row{attributes}>{content}</{prefix}row>"]
            end = element.end()
        return "".join(pieces) + self.xml[end:]

    def _get_row_cells(self, row: int) -> dict[int, re.Match[str]]:
        if row not in self.row_elements:
            return {}
        return dict(_iterate_elements(self.row_elements[row]["content"] or "", "c"))

    def _get_cell_xml(self, row: int, column: int) -> str:
        cell = self._get_row_cells(row).get(column)
        return cell[0] if cell else ""


def _iterate_elements(xml: str, tag: str) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the number and match of each row or cell element. One with no reference follows the previous."""
    pattern = (
        rf"<(?P<prefix>(?:\w+:)?){tag}(?P<attributes>(?:\s[^>]*?)?)"
        rf"(?:/>|(?<!/)>(?P<content>.*?)</(?P=prefix){tag}>)"
    )
    number = 0
    for element in re.finditer(pattern, xml, re.DOTALL):
        reference = _get_attribute(element["attributes"], "r") or str(number + 1)
        letters = reference.rstrip("0123456789")
        number = column_index_from_string(letters) if letters else int(reference)
        yield number, element


def _get_attribute(element: str, name: str) -> str:
    match = re.match(rf"[^>]*?\s{name}=[\"'](\w*)", element)
    return match[1] if match else ""


def _ensure_cell_reference(cell: re.Match[str], row: int, column: int) -> str:
    if _get_attribute(cell[0], "r"):
        return cell[0]
    opening = f"<{cell['prefix']}c"
    return f'{opening} r="{get_column_letter(column)}{row}"{cell[0].removeprefix(opening)}'


def _build_cell_xml(prefix: str, reference: str, value: str | float | None, style: str) -> str:
    if value is None:
        remainder = "/>"
    elif isinstance(value, str):
        text = escape(value, {"\r": "&#13;"})
        remainder = f' t="inlineStr"><is><t xml:space="preserve">{text}</t></is></c>'
    elif isinstance(value, bool):
        remainder = f' t="b"><v>{value:d}</v></c>'
    else:
        remainder = f"><v>{value!r}</v></c>"
    style_attribute = f' s="{style}"' if style else ""
    return re.sub(r"</?", rf"\g<0>{prefix}", f'<c r="{reference}"{style_attribute}{remainder}')
