"""Write the XLSX form in which users label rows or pairs."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

MAX_EXCEL_TEXT_LENGTH = 32_767
UNWRITABLE_TEXT_REGEX = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]|_x[0-9A-Fa-f]{4}_")
_COLUMN_WIDTH_RANGE = (10, 45)
_HIGHLIGHT_COLOR = "FFE699"


def sanitize_excel_text(text: str) -> str:
    """Return `text` as a labeling workbook stores it. An answer that equals this result is unedited."""
    return (
        UNWRITABLE_TEXT_REGEX.sub("\ufffd", text)
        .replace("\r\n", "\n")
        .replace("\r", "\n")[:MAX_EXCEL_TEXT_LENGTH]
    )


def write_labeling_workbook(
    path: Path,
    frame: pd.DataFrame,
    highlight_mask: np.ndarray | None = None,
    choices: Mapping[str, Sequence[str]] | None = None,
) -> None:
    """Write `frame` with every cell as text, so that none runs as a formula or becomes a date.

    `highlight_mask` has shape `[rows, columns]`. `choices` maps column names to drop-down options.
    """
    # Imported here, since scoring uses this module's other names and openpyxl is slow to import.
    from openpyxl import Workbook
    from openpyxl.styles import Font, PatternFill
    from openpyxl.utils import get_column_letter
    from openpyxl.worksheet.datavalidation import DataValidation

    workbook = Workbook()
    sheet = workbook.active
    sheet.title, sheet.freeze_panes = "questions", "A2"
    for column, (name, values) in enumerate(frame.items()):
        texts = [sanitize_excel_text(str(value)) for value in (name, *values)]
        letter = get_column_letter(column + 1)
        for row, text in enumerate(texts):
            cell = sheet.cell(row + 1, column + 1, text or None)
            cell.data_type, cell.number_format = "s", "@"
            if not row:
                cell.font = Font(bold=True)
            elif highlight_mask is not None and highlight_mask[row - 1, column]:
                cell.fill = PatternFill("solid", start_color=_HIGHLIGHT_COLOR)
        sheet.column_dimensions[letter].width = np.clip(max(map(len, texts)) + 2, *_COLUMN_WIDTH_RANGE)
        if len(values) and (options := (choices or {}).get(name)):
            validation = DataValidation("list", f'"{",".join(options)}"', allow_blank=True)
            validation.add(f"{letter}2:{letter}{len(texts)}")
            sheet.add_data_validation(validation)
    workbook.save(path)
