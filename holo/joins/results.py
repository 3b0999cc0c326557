"""The job, result schema, batching and summary that in-memory, database and Spark joins share."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.array_ops import RowPairs
from holo.errors import InputError, suggest_name
from holo.io.headers import deduplicate_column_names
from holo.io.sources import TableLocation
from holo.io.writers import ColumnBatch, TableWriter
from holo.joins.conditions import JoinCondition, JoinPredicate, Measure
from holo.joins.executor import SimilarityJoin
from holo.joins.parser import check_condition_columns, format_measure, format_predicate
from holo.joins.scores import JoinTables
from holo.joins.settings import JoinSettings
from holo.progress import StageTracker
from holo.table.table import Table

MAX_BATCH_ROWS = 50_000
MAX_BATCH_BYTES = 1 << 28  # of copied cells. A column of Arrow's plain strings holds less than 2 GiB.
# A selection is a join with this one-row table, for which the operands are literals.
SELECTION_QUERY_TABLE = Table(("query",), (pa.array([""], pa.large_string()),))


@dataclass(frozen=True)
class JoinJob:
    """The arguments of `holo join`."""

    locations: Sequence[TableLocation]  # one table, or the left and the right table
    condition: JoinCondition
    top: int | None
    keep: Sequence[str]  # columns to copy; empty for all
    format: str | None  # of the output; None for the left table's format
    settings: JoinSettings


@dataclass(frozen=True)
class JoinSchema:
    """The result's columns: both row indices, scores, the first satisfied clause, and copied columns."""

    condition: JoinCondition
    left_columns: list[str]
    right_columns: list[str]

    @classmethod
    def from_condition(
        cls, condition: JoinCondition, table_columns: Sequence[Sequence[str]], keep: Sequence[str]
    ) -> Self:
        """Validate `condition` and `keep` against `table_columns`, the column names of one table or two."""
        check_condition_columns(condition, table_columns)
        left, right = (
            table_columns[0],
            () if len(table_columns) == 1 and condition.is_selection else table_columns[-1],
        )
        for name in keep:
            if name not in (all_names := (*left, *right)):
                raise InputError(f"There is no column {name!r} to keep. {suggest_name(name, all_names)}")
        left, right = ([name for name in side if name in keep or not keep] for side in (left, right))
        return cls(condition, left, right)

    @property
    def column_names(self) -> list[str]:
        scores, clause = (
            map(format_measure, self._scored_measures),
            ["clause"] * (len(self.condition.clauses) > 1),
        )
        copies = [f"left_{name}" for name in self.left_columns]
        copies += [f"right_{name}" for name in self.right_columns]
        return list(deduplicate_column_names(["left_row", "right_row", *scores, *clause, *copies]))

    def compute_score_columns(
        self, tables: JoinTables, left: np.ndarray, right: np.ndarray
    ) -> list[pa.Array]:
        """Return the score columns of the pairs, and the clause number if there are several clauses."""
        clauses = self.condition.clauses
        measures = self.condition.measures if len(clauses) > 1 else self._scored_measures
        scores = {measure: tables.get_scorer(measure).score_pairs(left, right) for measure in measures}
        types = {
            measure: pa.int64() if measure.is_distance else pa.float64() for measure in self._scored_measures
        }
        columns = [
            pa.array(scores[measure].round(6), from_pandas=True).cast(types[measure]) for measure in types
        ]
        if len(clauses) > 1:
            is_satisfied = [
                np.all([predicate.evaluate_scores(scores[predicate.measure]) for predicate in clause], 0)
                for clause in clauses
            ]
            columns.append(pa.array(np.argmax(is_satisfied, 0) + 1))
        return columns

    @property
    def _scored_measures(self) -> list[Measure]:
        """The measures that get a score column: all except those used only in `equal`."""
        predicates = (predicate for clause in self.condition.clauses for predicate in clause)
        thresholded = {
            predicate.measure
            for predicate in predicates
            if predicate != JoinPredicate(predicate.measure, "<=", 0)
        }
        return [measure for measure in self.condition.measures if measure in thresholded]


def create_join(
    tables: Sequence[Table],
    condition: JoinCondition,
    top: int | None,
    settings: JoinSettings,
    stages: StageTracker,
) -> SimilarityJoin:
    """Validate `top` and build the join. A selection swaps sides, so that `top` counts the table's rows."""
    if top is not None and (isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1):
        raise InputError(f"--top must be a whole number from 1, not {top!r}.")
    left, right = tables[0], tables[1] if tables[1:] else None
    if right is None and condition.is_selection:
        return SimilarityJoin(SELECTION_QUERY_TABLE, left, condition.mirrored, top, settings, stages)
    return SimilarityJoin(left, right, condition, top, settings, stages)


def iterate_result_batches(
    join: SimilarityJoin, schema: JoinSchema
) -> Iterator[tuple[np.ndarray, np.ndarray, list[pa.Array]]]:
    """Yield at least one batch of left rows, right rows and score columns."""
    tables, is_selection = join.tables, join.tables.left is SELECTION_QUERY_TABLE
    copied_columns = [
        (tables.right if is_selection else tables.left).get_column(name) for name in schema.left_columns
    ]
    copied_columns += map(tables.right.get_column, schema.right_columns)
    max_row_bytes = sum(pc.max(pc.binary_length(cells)).as_py() or 0 for cells in copied_columns)
    score_schema = JoinSchema(join.condition, [], [])
    for left, right in _rebatch_pairs(join, min(MAX_BATCH_ROWS, MAX_BATCH_BYTES // (max_row_bytes + 1) + 1)):
        score_columns = score_schema.compute_score_columns(tables, left, right)
        yield (right, left, score_columns) if is_selection else (left, right, score_columns)


def describe_join(join: SimilarityJoin) -> dict[str, Any]:
    """Return the plan, recall and notes for summary.json and `frame.attrs`."""
    is_selection = join.tables.left is SELECTION_QUERY_TABLE
    plan = []
    for clause_plan in join.clause_plans:
        predicate = clause_plan.driving_predicate.mirrored if is_selection else clause_plan.driving_predicate
        plan.append({"lead": format_predicate(predicate), "by": clause_plan.generator.name})
    return {"plan": plan, "recall": join.recall, "notes": list(_describe_blank_cells(join))}


def _describe_blank_cells(join: SimilarityJoin) -> Iterator[str]:
    counts = {}
    for measure in join.condition.measures:
        scorer = join.tables.get_scorer(measure)
        is_left_blank, is_right_blank = (
            ~scorer.is_comparable[: len(join.tables.left)],
            ~scorer.is_comparable[scorer.right_offset :],
        )
        counts[measure.left.columns, False] = int(is_left_blank.sum())
        counts[measure.right.columns, not join.tables.is_self_join] = int(is_right_blank.sum())
    blanks = [(" + ".join(columns), count) for (columns, _), count in counts.items() if columns and count]
    if blanks:
        total, names = sum(count for _, count in blanks), ", ".join(dict(blanks))
        yield f"Blank cells match nothing ({total:,} in {names}); the setting blanks_match compares them too"


def _rebatch_pairs(blocks: Iterable[RowPairs], batch_size: int) -> Iterator[RowPairs]:
    """Regroup `blocks` into batches of `batch_size` pairs. Yield one empty batch if there are no pairs."""
    buffer, has_yielded = np.zeros((2, 0), int), False
    for block in blocks:
        buffer = np.concatenate([buffer, block], 1)
        while buffer.shape[1] >= batch_size:
            yield buffer[0, :batch_size], buffer[1, :batch_size]
            buffer, has_yielded = buffer[:, batch_size:], True
    if buffer.size or not has_yielded:
        yield buffer[0], buffer[1]


def write_join_result(
    writer: TableWriter,
    directory: Path,
    schema: JoinSchema,
    batches: Iterator[ColumnBatch],
    inputs: Sequence[dict[str, Any]],
    row_counts: Sequence[int],
) -> dict[str, Any]:
    """Write `batches` to `directory`, and return the summary entries for the inputs and counts."""
    counts = dict(zip(("left_rows", "right_rows"), row_counts, strict=False)) | {"pairs": 0}

    def count_pairs(batch: ColumnBatch) -> ColumnBatch:
        counts["pairs"] += len(batch[0])
        return batch

    filename = f"joined{writer.suffix}"
    writer.write_batches(directory / filename, schema.column_names, map(count_pairs, batches))
    tables = {"tables": dict(zip(("left", "right"), inputs, strict=True))} if inputs[1:] else {}
    return {"input": inputs[0], **tables, "joined": filename, "counts": counts}
