"""Route the rows of a join to tasks, so that every pair that could match meets in at least one task.

Two texts that satisfy a predicate share a signature: a token from the prefix of their token sets, sorted
rarest first. Edit measures use 3-grams, of which one edit destroys at most three.

A heavy signature, which has too many rows for one task, is spread over a grid of tasks, as in Dima (Sun et
al., VLDB 2017). Each left row is copied along one grid row, and each right row along one grid column.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from math import ceil, sqrt
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sql

from holo.array_ops import FILTER_TOLERANCE, rank_within_runs
from holo.joins.conditions import SET_FUNCTIONS, JoinCondition, JoinPredicate
from holo.joins.scores import is_nonblank, tokenize_ngrams, tokenize_words
from holo.spark.frames import (
    GROUP_COLUMN,
    ROW_COLUMN,
    Chunk,
    IndexedFrame,
    cache_frame,
    collect_arrow,
    make_text_schema,
    repartition_by_group,
    to_text_table,
)
from holo.table.strings import get_string_lengths
from holo.table.table import Table

RowSignatures = tuple[np.ndarray, np.ndarray]  # row indices, and one signature for each

SIGNATURE_COLUMN = "signature"
_SIDES = ("left", "right")
_EDIT_NGRAM_SIZE = 3
_SHORT_TEXT_SIGNATURE = np.uint64(0)  # of a text so short that it can match without a shared token
_SAMPLE_SIZE = 20_000  # rows per side from which token frequencies are estimated
_MIN_BLOCK_ROWS = 1_000  # per side; a smaller block does not justify a task


@dataclass(frozen=True)
class SignatureScheme:
    """Computes one predicate's signatures, identically in every task. `side` is 0 (left) or 1 (right)."""

    predicate: JoinPredicate  # must have a bound
    blanks_match: bool
    token_counts: pd.Series  # in a sample; the token order affects only speed

    @classmethod
    def from_samples(cls, predicate: JoinPredicate, samples: tuple[Table, Table], blanks_match: bool) -> Self:
        texts = pa.concat_arrays(
            [_extract_texts(predicate, table, side) for side, table in enumerate(samples)]
        )
        return cls(predicate, blanks_match, pd.Series(_hash_tokens(predicate, texts)[1]).value_counts())

    def compute_signatures(self, table: Table, side: int) -> RowSignatures:
        texts = _extract_texts(self.predicate, table, side)
        is_comparable = is_nonblank(texts) | self.blanks_match
        rows, signatures = self._compute_prefix_tokens(texts)
        return rows[is_comparable[rows]], signatures[is_comparable[rows]]

    def count_collisions(self, samples: tuple[Table, Table]) -> float:
        """Count the signature matches between the left and the right sample."""
        left, right = (
            pd.Series(self.compute_signatures(samples[side], side)[1]).value_counts() for side in (0, 1)
        )
        return float((left * right).sum())

    def _compute_prefix_tokens(self, texts: pa.Array) -> RowSignatures:
        measure, bound = self.predicate.measure, self.predicate.bound or 0
        if measure.function not in SET_FUNCTIONS and not self.predicate.is_neighbor_search:
            return np.arange(len(texts)), hash_texts(texts)
        rows, tokens = _hash_tokens(self.predicate, texts)
        order = np.lexsort([tokens, self.token_counts.reindex(tokens, fill_value=0), rows])
        rows, tokens = rows[order], tokens[order]
        sizes = np.bincount(rows, minlength=len(texts))
        if measure.function in SET_FUNCTIONS:
            min_overlap = sizes * (bound * (1 - FILTER_TOLERANCE)) ** (
                1 if measure.function == "jaccard" else 2
            )
            max_unshared = sizes - np.ceil(min_overlap)
        elif measure.is_distance:
            max_unshared = np.full(len(texts), _EDIT_NGRAM_SIZE * float(bound))
        else:
            max_unshared = _EDIT_NGRAM_SIZE * np.floor(
                get_string_lengths(texts) * (1 / bound - 1 + FILTER_TOLERANCE)
            )
        is_prefix, short_rows = (
            rank_within_runs(rows) <= max_unshared[rows],
            np.flatnonzero(sizes <= max_unshared),
        )
        return np.append(rows[is_prefix], short_rows), np.append(
            tokens[is_prefix], np.full(len(short_rows), _SHORT_TEXT_SIGNATURE)
        )


def hash_texts(texts: pa.Array) -> np.ndarray:
    """Hash `texts` identically in every process, unlike the built-in `hash`."""
    encoded = texts.dictionary_encode()
    return pd.util.hash_array(encoded.dictionary.to_numpy(False), categorize=False)[
        encoded.indices.to_numpy()
    ]


def _extract_texts(predicate: JoinPredicate, table: Table, side: int) -> pa.Array:
    return (predicate.measure.left, predicate.measure.right)[side].extract_texts(table)


def _hash_tokens(predicate: JoinPredicate, texts: pa.Array) -> RowSignatures:
    """Return the distinct tokens of each text as hashes, because tasks share no vocabulary."""
    measure = predicate.measure
    if ngram_size := measure.ngram_size if measure.function in SET_FUNCTIONS else _EDIT_NGRAM_SIZE:
        rows, ngram_columns = tokenize_ngrams(texts, ngram_size)
        tokens = np.zeros(len(rows), np.uint64)
        for code_points in ngram_columns:
            tokens = pd.util.hash_array(tokens + code_points.astype(np.uint64))
    else:
        rows, words = tokenize_words(texts)
        tokens = hash_texts(words)
    is_duplicate = pd.DataFrame({"row": rows, "token": tokens}).duplicated().to_numpy()
    return rows[~is_duplicate], tokens[~is_duplicate]


@dataclass(frozen=True)
class RoutedRows:
    frames: list[DataFrame]  # per side, the rows with GROUP_COLUMN, repeated for each task that needs them
    copy_count: int  # total rows in `frames`
    heavy_signature_count: int | None  # None if one grid covers both tables


def route_rows(
    sides: list[IndexedFrame],
    condition: JoinCondition,
    blanks_match: bool,
    task_rows: int,
    cache_scope: ExitStack,
) -> RoutedRows:
    """Route by signature, unless one grid over both tables copies fewer rows, as it does with few tasks."""
    session, row_counts = sides[0].frame.sparkSession, [side.frame.count() for side in sides]
    core_count = session.sparkContext.defaultParallelism
    block_rows = min(task_rows // 2, max(ceil(max(row_counts) / sqrt(core_count)), _MIN_BLOCK_ROWS))
    block_counts = [ceil(size / block_rows) for size in row_counts]
    copy_count = row_counts[0] * block_counts[1] + row_counts[1] * block_counts[0]
    if copy_count > sum(row_counts) and (
        schemes := _choose_schemes(sides, row_counts, condition, blanks_match)
    ):
        signature_frames = [_explode_signatures(table, side, schemes) for side, table in enumerate(sides)]
        routed = _route_by_signature(signature_frames, block_rows, core_count, cache_scope)
        if routed.copy_count < copy_count:
            return routed
    grid = {SIGNATURE_COLUMN: sql.lit(0), **dict(zip(_SIDES, map(sql.lit, block_counts), strict=True))}
    return RoutedRows(
        [_assign_tasks(table.frame.withColumns(grid), side, 1) for side, table in enumerate(sides)],
        copy_count,
        None,
    )


def _choose_schemes(
    sides: list[IndexedFrame], row_counts: list[int], condition: JoinCondition, blanks_match: bool
) -> list[SignatureScheme]:
    """Return the most selective scheme of each clause, or an empty list if a clause has no threshold."""
    bounded_clauses = [
        [predicate for predicate in clause if predicate.bound is not None] for clause in condition.clauses
    ]
    if not all(bounded_clauses):
        return []
    samples = _collect_sample(sides[0], row_counts[0]), _collect_sample(sides[1], row_counts[1])
    candidate_schemes = (
        [SignatureScheme.from_samples(predicate, samples, blanks_match) for predicate in clause]
        for clause in bounded_clauses
    )
    return [min(clause, key=lambda scheme: scheme.count_collisions(samples)) for clause in candidate_schemes]


def _collect_sample(table: IndexedFrame, row_count: int) -> Table:
    sample = table.frame.sample(fraction=min(_SAMPLE_SIZE / row_count, 1.0), seed=0)
    return Chunk.from_arrow(collect_arrow(sample), table.column_names).table


def _explode_signatures(table: IndexedFrame, side: int, schemes: list[SignatureScheme]) -> DataFrame:
    def add_signatures(chunk: Chunk) -> pa.Table:
        by_clause = [scheme.compute_signatures(chunk.table, side) for scheme in schemes]
        rows = np.concatenate([rows for rows, _ in by_clause])
        signatures = np.concatenate(
            [values + np.uint64(clause) for clause, (_, values) in enumerate(by_clause)]
        )
        return (
            to_text_table(chunk)
            .take(rows)
            .append_column(SIGNATURE_COLUMN, pa.array(signatures.view(np.int64)))
        )

    return table.map_chunks(
        add_signatures,
        make_text_schema(len(table.column_names)).append(pa.field(SIGNATURE_COLUMN, pa.int64())),
    )


def _route_by_signature(
    signature_frames: list[DataFrame], block_rows: int, core_count: int, cache_scope: ExitStack
) -> RoutedRows:
    """Route by signature. Counts stay in Spark, and only the few heavy signatures are broadcast."""
    side_frames = [
        rows.select(SIGNATURE_COLUMN, sql.lit(side).alias("side"))
        for side, rows in enumerate(signature_frames)
    ]
    by_side = (sql.count_if(sql.col("side") == side).alias(name) for side, name in enumerate(_SIDES))
    counts = cache_frame(
        side_frames[0].union(side_frames[1]).groupBy(SIGNATURE_COLUMN).agg(*by_side), cache_scope
    )
    left, right = map(sql.col, _SIDES)
    left_blocks, right_blocks = sql.ceil(left / block_rows), sql.ceil(right / block_rows)
    is_heavy = sql.greatest(left, right) > block_rows
    light_copies, heavy_copies, heavy_count = counts.agg(
        sql.sum(sql.when(is_heavy, 0).otherwise(left + right)),
        sql.sum(sql.when(is_heavy, left * right_blocks + right * left_blocks).otherwise(0)),
        sql.count_if(is_heavy),
    ).collect()[0]
    grids = sql.broadcast(
        counts.where(is_heavy)
        .select(SIGNATURE_COLUMN, left_blocks, right_blocks)
        .toDF(SIGNATURE_COLUMN, *_SIDES)
    )
    light_task_count = max(ceil((light_copies or 0) / block_rows), core_count)
    joined = (
        rows.join(grids, SIGNATURE_COLUMN, "left").select(*rows.columns, *_SIDES) for rows in signature_frames
    )
    frames = [_assign_tasks(rows, side, light_task_count) for side, rows in enumerate(joined)]
    return RoutedRows(frames, (light_copies or 0) + (heavy_copies or 0), heavy_count)


def _assign_tasks(rows: DataFrame, side: int, light_task_count: int) -> DataFrame:
    """Add `GROUP_COLUMN` and repartition by it.

    The columns `_SIDES` of `rows` hold the dimensions of the row's grid. They are null for a light signature,
    which is hashed to one of `light_task_count` tasks.
    """
    own_block_count, opposite_block_count = sql.col(_SIDES[side]), sql.col(_SIDES[1 - side])
    own_block = sql.pmod(sql.xxhash64(ROW_COLUMN), own_block_count)

    def get_task_id(opposite_block: Column) -> Column:
        return sql.xxhash64(
            SIGNATURE_COLUMN, *((opposite_block, own_block) if side else (own_block, opposite_block))
        )

    grid_tasks = sql.transform(sql.sequence(sql.lit(0).cast("long"), opposite_block_count - 1), get_task_id)
    tasks = sql.when(
        own_block_count.isNull(), sql.array(sql.pmod(SIGNATURE_COLUMN, sql.lit(light_task_count)))
    ).when(opposite_block_count > 0, grid_tasks)
    return repartition_by_group(
        rows.withColumn(GROUP_COLUMN, sql.explode(tasks)).drop(SIGNATURE_COLUMN, *_SIDES)
    )
