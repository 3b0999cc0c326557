import csv
import io
import random

import numpy as np
import pytest

from holo.io.csv_scanner import CsvRecords

PIECES = ["a", "é", "§", " ", ",", ",", '"', '""', ',"', '",', "\n", "\r\n", "\r"]


def parse_with_csv_module(text, separator, has_space_after_separator):
    """Return the records before the first error, their line offsets, and whether there is an error."""
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=has_space_after_separator, strict=True)
    records, line_offsets = [], [0]
    try:
        for record in reader:
            records.append(record or [""])
            line_offsets.append(reader.line_num)
    except csv.Error:
        return records, line_offsets, True
    return records, line_offsets, False


@pytest.mark.parametrize(
    ("separator", "has_space_after_separator"), [(",", False), (",", True), ("§", False)]
)
def test_records_match_csv_module(separator, has_space_after_separator):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(PIECES, k=rng.randrange(14)))
        expected, line_offsets, is_malformed = parse_with_csv_module(
            text, separator, has_space_after_separator
        )
        records = CsvRecords.from_bytes(text.encode(), separator, has_space_after_separator)
        texts = records.read_fields(np.arange(len(records.field_starts))).to_pylist()
        field_offsets = records.field_offsets
        assert [
            texts[field_offsets[record] : field_offsets[record + 1]] for record in range(len(expected))
        ] == expected, text
        assert records.line_offsets[: len(line_offsets)].tolist() == line_offsets, text
        assert records.malformed_records[:1].tolist() == [len(expected)] * is_malformed, text
