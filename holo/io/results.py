"""Write result tables as CSV that is safe to open in a spreadsheet, and read result directories."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.io.csv_scanner import CsvRecords
from holo.io.dataframes import PandasColumn
from holo.io.output_directory import resolve_output_path
from holo.io.read_options import get_read_options
from holo.io.sources import EXCEL_SUFFIXES, TableLocation
from holo.table.dtypes import TEXT_TYPE
from holo.table.strings import get_string_bytes, quote_csv_fields

# Text that already starts with apostrophes gets one more, so that reading can always drop one.
FORMULA_START_PATTERN = r"'*(?:\s*[-=+@]|[\t\r])"
NEGATIVE_NUMBER_PATTERN = r"^-\d+(\.\d+)?([eE][-+]?\d+)?$"
_BATCH_ROWS = 1 << 16


def write_result_csv(frame: pd.DataFrame, path: Path) -> None:
    with path.open("wb") as file:
        for start in range(0, max(len(frame), 1), _BATCH_ROWS):
            file.write(serialize_result_csv(frame.iloc[start : start + _BATCH_ROWS], header=not start))


def serialize_result_csv(frame: pd.DataFrame, header: bool = True) -> bytes:
    columns = [
        pa.concat_arrays([_escape_fields(pa.array([str(name)] * header, TEXT_TYPE)), _format_fields(series)])
        for name, series in frame.items()
    ]
    lines = pc.binary_join_element_wise(*columns, pa.scalar(",", TEXT_TYPE))
    lines = pc.if_else(pc.equal(lines, ""), '""', lines)
    return bytes(
        get_string_bytes(
            pc.binary_join_element_wise(lines, pa.scalar("", TEXT_TYPE), pa.scalar("\n", TEXT_TYPE))
        )
    )


def read_result_csv(path: Path) -> pd.DataFrame:
    """Read the texts that `write_result_csv` was given."""
    try:
        columns = _parse_columns(path.read_bytes().decode("utf-8-sig").encode())
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it is not a valid result table")
        raise InputError(f"Cannot read {path}: {cause}. Run the command that writes it again.") from None
    frame = pd.DataFrame(dict(enumerate(column[1:].to_pandas() for column in columns)), dtype=str)
    return frame.set_axis([column[0].as_py() for column in columns], axis=1)


def _parse_columns(content: bytes) -> list[pa.Array]:
    """Return the columns of `content`, each with its name as the first element."""
    records = CsvRecords.from_bytes(content, ",", False)
    rows = records.nonblank_records
    [column_count] = np.unique(records.field_counts[rows])  # raises ValueError if the field counts differ
    if len(records.malformed_records):
        raise ValueError("a quote is stray")
    return list(map(unescape_formulas, records.read_columns(rows, column_count)))


def unescape_formulas(texts: pa.Array) -> pa.Array:
    """Remove the apostrophe that was added to keep a text from running as a formula."""
    return pc.replace_substring_regex(texts, f"^'({FORMULA_START_PATTERN})", r"\1", max_replacements=1)


def _format_fields(series: pd.Series) -> pa.Array:
    texts = PandasColumn(series).to_texts()
    return texts if series.dtype.kind in "iub" else _escape_fields(texts)


def _escape_fields(cells: pa.Array) -> pa.Array:
    """Prefix texts that a spreadsheet would run as formulas with an apostrophe, and quote where needed."""
    encoded = cells.dictionary_encode()
    texts = encoded.dictionary
    is_formula = pc.match_substring_regex(texts, f"^{FORMULA_START_PATTERN}")
    if pc.any(is_formula).as_py():
        needs_apostrophe = pc.and_not(is_formula, pc.match_substring_regex(texts, NEGATIVE_NUMBER_PATTERN))
        texts = pc.if_else(needs_apostrophe, pc.binary_replace_slice(texts, 0, 0, "'"), texts)
    # Some spreadsheets also split at semicolons and tabs.
    return quote_csv_fields(texts, pc.match_substring_regex(texts, '[,;\t"\r\n\ufeff]')).take(encoded.indices)


class ResultDirectory:
    """The latest result in a directory, including renamed files. `summary` is empty if there is none."""

    def __init__(self, path: Path) -> None:
        self.path, self.summary = path, dict[str, Any]()
        with suppress(OSError, ValueError, TypeError):
            self.summary = dict(json.loads(self.get_path("summary.json").read_bytes()))

    def check_command(self, is_expected_command: bool, commands: str) -> None:
        """Raise unless `is_expected_command` and the result is of one table. The error names `commands`."""
        if not is_expected_command:
            raise InputError(f"{self.path} holds no result of holo {commands}. Give its --out directory.")
        if "tables" in self.summary:
            first_table_path = self.path / next(iter(self.summary["tables"]))
            raise InputError(
                f"{self.path} holds the results of several tables. Name one, such as {first_table_path}."
            )

    def get_path(self, name: str) -> Path:
        return resolve_output_path(self.path, name)

    def get_cleaned_location(self) -> TableLocation:
        """Return the cleaned table, with the options that its input was read with."""
        path, entry = self.get_path(self.summary["cleaned"]), self.summary.get("input", {})
        sheet = entry["sheet"] if path.suffix in EXCEL_SUFFIXES else None
        encoding = get_read_options().encoding or entry.get("encoding")
        return TableLocation(str(path), sheet, encoding=encoding, header=entry.get("header", True))

    def read_csv(self, name: str) -> pd.DataFrame:
        return read_result_csv(self.get_path(name))

    def read_parquet(self, name: str, columns: list[str] | None = None) -> pd.DataFrame:
        try:
            return pd.read_parquet(self.get_path(name), columns=columns)
        except (OSError, ValueError):
            raise InputError(f"{self.path} lacks a readable {name}. Run its command again.") from None
