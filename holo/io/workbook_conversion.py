"""Convert the workbooks that openpyxl cannot open: .xls, .xlsb, .ods and strict Office Open XML."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from zipfile import ZipFile

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

CONVERTED_SUFFIXES = (".xls", ".xlsb", ".ods")
_STRICT_NAMESPACE_REGEX = re.compile(
    rb"(?<=[\"'])http://purl\.oclc\.org/ooxml/(spreadsheetml|officeDocument)/"
)
# A number that is shown with leading zeros. OpenDocument stores the shown text beside the value.
_ODS_PADDED_NUMBER_REGEX = re.compile(
    rb'<table:table-cell\s[^>]*office:value-type="float"[^>]*>(?=\s*<text:p>0\d[\d -]*</text:p>)'
)


def convert_to_xlsx(content: bytes, suffix: str) -> bytes:
    """Return a workbook with the values of every sheet. Formulas become their cached values."""
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    if suffix == ".ods":
        content = rewrite_members(content, _convert_padded_ods_numbers)
    workbook = Workbook(write_only=True)
    try:
        source = CalamineWorkbook.from_filelike(io.BytesIO(content))
        rows_by_sheet = [
            (
                sheet,
                source.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                    False, preserve_errors=True, empty_as_none=True
                ),
            )
            for sheet in source.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
        ]
    except CalamineError as error:
        raise ValueError(str(error)) from None
    with _open_number_formats(content, suffix) as get_number_format:
        for metadata, rows in rows_by_sheet:
            sheet = workbook.create_sheet(metadata.name)
            sheet.sheet_state = "visible" if metadata.visible == SheetVisibleEnum.Visible else "hidden"
            for row, values in enumerate(rows):
                sheet.append(
                    _build_cell(
                        sheet,
                        value,
                        get_number_format(metadata.name, row, column)
                        if type(value) in (int, float)
                        else None,
                    )
                    for column, value in enumerate(values)
                )
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


def convert_strict_namespaces(content: bytes) -> bytes:
    """Return the workbook with the namespaces of transitional Office Open XML, if it has the strict ones."""
    with ZipFile(io.BytesIO(content)) as archive:
        if not _STRICT_NAMESPACE_REGEX.search(archive.read("_rels/.rels")):
            return content
    return rewrite_members(
        content,
        lambda _, xml: _STRICT_NAMESPACE_REGEX.sub(rb"http://schemas.openxmlformats.org/\1/2006/", xml),
    )


def rewrite_members(content: bytes, rewrite: Callable[[str, bytes], bytes]) -> bytes:
    """Return the zip archive `content` with `rewrite(name, bytes)` in place of each member."""
    buffer = io.BytesIO()
    with ZipFile(io.BytesIO(content)) as source_archive, ZipFile(buffer, "w") as target_archive:
        for member in source_archive.infolist():
            target_archive.writestr(member, rewrite(member.filename, source_archive.read(member)))
    return buffer.getvalue()


def _convert_padded_ods_numbers(name: str, xml: bytes) -> bytes:
    def convert_tag(tag: re.Match[bytes]) -> bytes:
        return re.sub(rb'\soffice:value="[^"]*"', b"", tag[0]).replace(b'"float"', b'"string"')

    return _ODS_PADDED_NUMBER_REGEX.sub(convert_tag, xml) if name == "content.xml" else xml


@contextmanager
def _open_number_formats(content: bytes, suffix: str) -> Iterator[Callable[[str, int, int], str | None]]:
    """Yield a function from a sheet name, row and column to the number format, which calamine omits."""
    if suffix != ".xls":
        yield lambda *_: None
        return
    import xlrd

    try:
        book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise ValueError(str(error)) from None
    with book:
        formats = [
            getattr(book.format_map.get(style.format_key), "format_str", None) for style in book.xf_list
        ]
        yield lambda name, row, column: formats[book.sheet_by_name(name).cell_xf_index(row, column)]


def _build_cell(sheet: Any, value: Any, number_format: str | None) -> Any:
    value = getattr(value, "value", value)  # of an error such as #N/A
    if isinstance(value, str):
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"  # never a formula
        return cell
    if number_format in (None, "General"):
        return value
    cell = WriteOnlyCell(sheet, value)
    cell.number_format = number_format
    return cell
