"""Measure encoding detection on generated tables, and the time to read each format beside its fastest reader.

python benchmarks/input_formats.py [--seed N] [--rows N...]
"""

import argparse
import random
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import duckdb
import pandas as pd
import pyarrow.csv
import pyarrow.parquet as pq
from python_calamine import CalamineWorkbook
from wordfreq import top_n_list

from holo.datasets.generators import make_orders
from holo.io.encodings import detect_encoding
from holo.io.sources import read_source

LANGUAGES_BY_ENCODING = {
    "cp1252": "de fr es pt it sv da nl fi",
    "cp1250": "pl cs hu sl ro",
    "cp1251": "ru uk bg",
    "cp1253": "el",
    "cp1254": "tr",
    "cp1255": "he",
    "cp1256": "ar",
    "cp1257": "lt lv",
    "cp932": "ja",
    "euc_jp": "ja",
    "gbk": "zh",
    "cp949": "ko",
    "koi8_r": "ru",
    "mac_roman": "de fr",
    "cp850": "de fr",
}
WORD_COUNTS = (1, 3, 10, 100)  # distinct non-ASCII words in a table
TABLES_PER_CASE = 10
MAX_WORKBOOK_ROWS = 50_000


def measure_detection(seed: int) -> pd.DataFrame:
    """Return the number of tables by word count and outcome."""
    rng, outcomes = random.Random(seed), Counter[tuple[int, str]]()
    for encoding, languages in LANGUAGES_BY_ENCODING.items():
        for language in languages.split():
            words = [
                word
                for entry in top_n_list(language, 20_000)
                for word in (entry, entry.title())
                if len(word) > 1
                and not word.isascii()
                and word.encode(encoding, "ignore").decode(encoding) == word
            ]
            for word_count in WORD_COUNTS * TABLES_PER_CASE:
                text = "".join(
                    f"{row},{word},paid\n" for row, word in enumerate(rng.sample(words, word_count))
                )
                detected = detect_encoding(content := text.encode(encoding), None)
                accuracy = "right" if content.decode(detected.name) == text else "wrong"
                outcomes[word_count, f"{accuracy}, {'warned' if detected.alternative else 'certain'}"] += 1
    return pd.Series(outcomes).unstack(fill_value=0)


def measure_cpu_seconds(read: Callable[[Path], Any], path: Path) -> float:
    seconds = []
    for _ in range(2):
        start = time.process_time()
        read(path)
        seconds.append(time.process_time() - start)
    return min(seconds)


def measure_reading(row_count: int, directory: Path) -> list[dict[str, Any]]:
    frame = make_orders(row_count, 11).dirty
    frame.assign(note="Доставка по городу").to_csv(directory / "cp1251.csv", index=False, encoding="cp1251")
    frame.to_json(directory / "array.json", orient="records")
    frame.to_parquet(directory / "parts", partition_cols=["category"])
    frame[:MAX_WORKBOOK_ROWS].to_excel(directory / "book.xlsx", index=False, engine="openpyxl")
    with ZipFile(directory / "table.zip", "w", ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", frame.to_csv(index=False))
    peers: dict[str, tuple[str, Callable[[Path], Any]]] = {
        "cp1251.csv": (
            "PyArrow",
            lambda path: pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(encoding="cp1251")),
        ),
        "table.zip": ("pandas", lambda path: pd.read_csv(path, engine="pyarrow")),
        "array.json": ("DuckDB", lambda path: duckdb.read_json(str(path)).to_arrow_table()),
        "parts": ("PyArrow", pq.read_table),
        "book.xlsx": (
            "calamine",
            lambda path: (
                CalamineWorkbook.from_path(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
            ),
        ),
    }
    return [
        {
            "input": name,
            "rows": len(read_source(directory / name).table),
            "holo": measure_cpu_seconds(read_source, directory / name),
            "peer": peer,
            "peer seconds": measure_cpu_seconds(read, directory / name),
        }
        for name, (peer, read) in peers.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="*", default=[1_000, 200_000])
    arguments = parser.parse_args()
    print(measure_detection(arguments.seed).to_string())
    for row_count in arguments.rows:
        with TemporaryDirectory() as directory:
            print(pd.DataFrame(measure_reading(row_count, Path(directory))).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
