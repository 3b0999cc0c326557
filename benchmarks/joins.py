"""Compare the edit-distance join with rapidfuzz's cdist, and the two embeddings of the approximate join.

python benchmarks/joins.py exact 30000 300000
python benchmarks/joins.py approximate 30000 'edit(name) <= 2' --names people.csv --column full_name
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import typer
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cdist

from holo.array_ops import concatenate_pairs
from holo.io.sources import read_source
from holo.joins.executor import SimilarityJoin
from holo.joins.parser import parse_condition
from holo.joins.settings import JoinSettings
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table

ONSETS = (*"bcdfghjklmnprstvwz", "br", "ch", "sh", "st", "th")
RHYMES = (*"aeiou", "an", "ar", "el", "en", "er", "ey", "ie", "in", "on", "or", "us")
CDIST_BLOCK_BYTES = 1 << 28  # one block of the distance matrix, at one byte per pair
MAX_EDIT_DISTANCE = 2  # of the exact join

app = typer.Typer()


def make_names(count: int, path: Path | None, column: str, seed: int = 0) -> np.ndarray:
    """Sample `count` names from `column` of `path`, or generate them if `path` is None.

    If the file has fewer than `count` names, its given names and surnames are combined at random.
    """
    rng = np.random.default_rng(seed)
    if path:
        names = read_source(path).table.get_column(column).to_numpy(zero_copy_only=False)
        names = names[names != ""]
        if len(names) >= count:
            return rng.choice(names, count, replace=False)
        given_names, surnames = (
            rng.choice([name.split()[index] for name in names], count) for index in (0, -1)
        )
    else:
        given_names, surnames = _sample_words(rng, count, 2_000, 2), _sample_words(rng, count, 50_000, 3)
    return given_names.astype(object) + " " + surnames.astype(object)


def _sample_words(
    rng: np.random.Generator, count: int, vocabulary_size: int, syllable_count: int
) -> np.ndarray:
    """Sample synthetic words with Zipf-like frequencies, as real names have."""
    onsets, rhymes = (
        rng.choice(parts, (vocabulary_size, syllable_count)).astype(object) for parts in (ONSETS, RHYMES)
    )
    weights = 1 / (np.arange(vocabulary_size) + 10)
    return rng.choice((onsets + rhymes).sum(1), count, p=weights / weights.sum())


def time_self_join(names: np.ndarray, condition: str, overrides: dict[str, Any]) -> tuple[float, np.ndarray]:
    """Return the seconds to compute the pairs, without a result frame, and the left row of each pair."""
    start = time.perf_counter()
    table, settings = (
        Table(("name",), (pa.array(names, TEXT_TYPE),)),
        JoinSettings().with_overrides(overrides),
    )
    left_rows, _ = concatenate_pairs(SimilarityJoin(table, None, parse_condition(condition), None, settings))
    return time.perf_counter() - start, left_rows


def time_cdist(names: np.ndarray, query_count: int, thread_count: int) -> tuple[float, int]:
    """Return the seconds to compare the first `query_count` names with all, and the number of pairs."""
    seconds, pair_count, block_size = 0.0, 0, CDIST_BLOCK_BYTES // len(names)
    for offset in range(0, query_count, block_size):
        block, start = names[offset : min(offset + block_size, query_count)], time.perf_counter()
        distances = cdist(
            block,
            names,
            scorer=Levenshtein.distance,
            score_cutoff=MAX_EDIT_DISTANCE,
            dtype=np.uint8,
            workers=thread_count,
        )
        seconds += time.perf_counter() - start
        left_rows, right_rows = np.divmod(np.flatnonzero(distances <= MAX_EDIT_DISTANCE), len(names))
        pair_count += int((left_rows + offset < right_rows).sum())
    return seconds, pair_count


@app.command("exact")
def benchmark_exact_join(
    sizes: list[int], names: Path | None = None, column: str = "name", threads: int = 1, queries: int = 30_000
) -> None:
    """Time holo and cdist. cdist compares at most --queries rows with all, and its time is extrapolated."""
    print("| Names | Pairs | holo, s | cdist, s | Ratio |\n|---|---|---|---|---|")
    for size in sizes:
        texts, query_count = make_names(size, names, column), min(queries, size)
        holo_seconds, left_rows = time_self_join(
            texts, f"edit(name) <= {MAX_EDIT_DISTANCE}", {"threads": threads}
        )
        cdist_seconds, cdist_count = time_cdist(texts, query_count, threads)
        cdist_seconds *= size / query_count
        if cdist_count != (holo_count := (left_rows < query_count).sum()):
            raise SystemExit(f"The pair counts differ: holo {holo_count}, cdist {cdist_count}.")
        timings = f"{holo_seconds:.2f} | {cdist_seconds:.1f} | {cdist_seconds / holo_seconds:.0f}"
        print(f"| {size:,} | {len(left_rows):,} | {timings} |", flush=True)


@app.command("approximate")
def benchmark_approximate_join(
    size: int, conditions: list[str], names: Path | None = None, column: str = "name"
) -> None:
    """Measure recall against the full exact join. The times exclude imports and holo's recall estimate."""
    texts = make_names(size, names, column)
    time_self_join(texts[:100], "edit(name) <= 1", {"approximate.enabled": True})  # triggers the lazy imports
    print("| Condition | Pairs | Exact | grams | stringmap |\n|---|---|---|---|---|")
    for condition in conditions:
        seconds, exact_rows = time_self_join(texts, condition, {})
        entries = [f"`{condition}`", f"{len(exact_rows):,}", f"{seconds:.1f} s"]
        for embedding in ("grams", "stringmap"):
            overrides = {
                "approximate.enabled": True,
                "approximate.embedding": embedding,
                "approximate.sample": 1,
            }
            seconds, approximate_rows = time_self_join(texts, condition, overrides)
            entries.append(f"{len(approximate_rows) / max(len(exact_rows), 1):.3f} in {seconds:.1f} s")
        print(f"| {' | '.join(entries)} |", flush=True)


if __name__ == "__main__":
    app()
