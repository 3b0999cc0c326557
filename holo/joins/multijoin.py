"""`holo.multijoin` and `holo multijoin`: a join of several tables whose pairs are confirmed by questions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.array_ops import FILTER_TOLERANCE
from holo.errors import InputError, suggest_name
from holo.io.columns import ColumnNames, ColumnOptions
from holo.io.dataframes import read_frame
from holo.io.headers import deduplicate_column_names
from holo.io.output_directory import stage_outputs
from holo.io.sources import TableLocation
from holo.io.summary import RunOutput, describe_input, describe_run, write_summary
from holo.io.writers import ColumnBatch, create_writer
from holo.joins.api import select_typed_columns
from holo.joins.conditions import JoinCondition
from holo.joins.links import split_into_links
from holo.joins.multijoin_questions import build_question_table, read_answers
from holo.joins.parser import format_condition, load_condition
from holo.joins.resolution import MATCH, MISMATCH, OPEN, JoinGraph, JoinResolution
from holo.joins.settings import MultijoinSettings
from holo.joins.tuple_graph import score_best_candidates
from holo.progress import StageTracker
from holo.report.charts import GraphEdge, compute_graph_layouts
from holo.report.page import REPORT_FILE_NAME, Report, render_report
from holo.table.table import Table

QUESTIONS_FILE_NAME = "questions.xlsx"
type ConditionSource = str | PathLike[str]


@dataclass(frozen=True)
class MultijoinState:
    """A join with the answers so far, and what follows from them."""

    resolution: JoinResolution
    copied_columns: dict[str, list[str]]  # by table
    settings: MultijoinSettings
    label_notes: list[str]

    @classmethod
    def from_labels(
        cls,
        join: JoinGraph,
        labels: Sequence[Any],
        copied_columns: dict[str, list[str]],
        settings: MultijoinSettings,
    ) -> Self:
        answers, notes = read_answers(join, labels)
        return cls(JoinResolution.from_answers(join, answers), copied_columns, settings, notes)

    @cached_property
    def questions(self) -> pd.DataFrame:
        return build_question_table(
            self.resolution.join, self.resolution.select_questions(self.settings.multijoin)
        )

    @property
    def column_names(self) -> list[str]:
        copies = (f"{table}_{name}" for table, names in self.copied_columns.items() for name in names)
        return list(
            deduplicate_column_names(
                [*(f"{name}_row" for name in self.copied_columns), "probability", *copies]
            )
        )

    @cached_property
    def links(self) -> pd.DataFrame:
        """The number of pairs in each state, by link."""
        resolution, join = self.resolution, self.resolution.join
        is_answered, is_open = resolution.answers != OPEN, resolution.states == OPEN
        masks = {
            "pairs": np.ones(len(is_open), bool),
            "matched": resolution.answers == MATCH,
            "rejected": resolution.answers == MISMATCH,
            "implied": ~is_answered & ~is_open,
            "pruned": is_open & ~resolution.is_live,
            "open": resolution.is_pending,
        }
        return pd.DataFrame(
            {
                "left_table": link.left_name,
                "right_table": link.right_name,
                "on": format_condition(link.condition),
            }
            | {name: int(mask[edges].sum()) for name, mask in masks.items()}
            for link, edges in zip(join.links, join.graph.link_slices, strict=True)
        )

    @cached_property
    def counts(self) -> dict[str, int]:
        resolution, graph = self.resolution, self.resolution.join.graph
        result_count = round(graph.sum_all_candidates(resolution.states == MATCH))
        return {
            "results": result_count,
            "open_candidates": round(graph.sum_all_candidates(resolution.is_live)) - result_count,
            "expected_open_results": round(resolution.expected_open_results),
            "pairs": len(graph),
            "answers": int(np.count_nonzero(resolution.answers)),
            "pruned_pairs": int(self.links["pruned"].sum()),
            "open_pairs": int(self.links["open"].sum()),
            "questions": len(self.questions),
        }

    @property
    def notes(self) -> list[str]:
        counts, budget = self.counts, self.settings.multijoin.budget
        notes = [f"No pair satisfies {condition}" for condition in self.links.query("pairs == 0")["on"]]
        if counts["open_pairs"] and not counts["questions"]:
            cause = (
                f"The budget of {budget:,} is spent"
                if 0 < budget <= counts["answers"]
                else "The tolerance is met"
            )
            notes.append(
                f"{cause}. The result may be incomplete, as {counts['open_pairs']:,} pairs are unanswered."
            )
        return self.label_notes + notes

    def iterate_results(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield at least one batch of result rows, `[tables, results]`, and their probabilities."""
        options, graph = self.settings.multijoin, self.resolution.join.graph
        probabilities, min_probability = (
            self.resolution.probabilities,
            options.min_probability - FILTER_TOLERANCE,
        )
        is_selected = (
            np.exp(score_best_candidates(graph, probabilities)) >= min_probability
        ) & self.resolution.is_live
        if (row_count := graph.sum_all_candidates(is_selected)) * len(self.column_names) > options.max_cells:
            raise InputError(
                f"The result has up to {row_count:,.0f} rows, and over {options.max_cells:,} cells. "
                "Tighten the condition, keep fewer columns, or raise the setting multijoin.max_cells."
            )
        selected_probabilities = probabilities[is_selected]
        for rows, edges in graph.select_edges(is_selected).iterate_candidates():
            products = selected_probabilities[edges].prod(0)
            is_probable = products >= min_probability
            yield rows[: len(self.copied_columns), is_probable], products[is_probable].round(4)

    def render_report(self) -> Report:
        edges = [GraphEdge(link.left_name, link.right_name, "link") for link in self.resolution.join.links]
        content = {"title": " · ".join(self.copied_columns), "notes": self.notes}
        context = {"result": content, "state": self, "drawings": compute_graph_layouts(edges)}
        return render_report("multijoin.html", lambda _: context)


@dataclass(frozen=True)
class MultijoinResult:
    table: pd.DataFrame  # the columns of joined.csv
    questions: pd.DataFrame  # the next round; empty if none is needed or allowed
    labels: pd.DataFrame  # the questions that `ask` answered
    links: pd.DataFrame
    counts: dict[str, int]
    notes: list[str]
    _state: MultijoinState = field(repr=False)

    def report(self) -> Report:
        """Return the page of report.html. A notebook displays it inline, and `.save(path)` writes it."""
        return self._state.render_report()


def multijoin(
    tables: Mapping[str, Any],
    *,
    on: ConditionSource | Sequence[ConditionSource],
    labels: Any = None,
    ask: Callable[[pd.DataFrame], Any] | None = None,
    budget: int | None = None,
    tolerance: float | None = None,
    keep: ColumnNames = (),
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> MultijoinResult:
    """Join the frames in `tables`, by name, on fuzzy conditions whose pairs are confirmed by answers.

    `on` is a condition on `table.column` operands, the Path of a file with one, or a list of them that must
    all hold. `labels` are answered question tables, as frames or paths. `ask` is called with each round's
    questions, and returns one answer for each; it is called until no question remains or it answers none.
    """
    if not isinstance(tables, Mapping) or not all(isinstance(name, str) for name in tables):
        raise InputError("tables must map names to frames, as in {'orders': orders, 'suppliers': suppliers}.")
    overrides = {"multijoin.budget": budget, "multijoin.tolerance": tolerance}
    run_settings = MultijoinSettings().with_overrides(
        {**(settings or {}), **{name: value for name, value in overrides.items() if value is not None}}
    )
    sources = {name: read_frame(frame) for name, frame in tables.items()}
    state = _resolve_join(
        {name: source.table for name, source in sources.items()},
        list(map(load_condition, _to_list(on))),
        label_sources := _to_list(labels),
        ColumnOptions.from_arguments(keep).key_columns,
        run_settings,
        StageTracker(progress),
    )
    rounds = [state.questions[:0]]
    while ask and len(questions := state.questions):
        answers = np.asarray(ask(questions.copy()), object)
        if answers.shape != (len(questions),):
            raise InputError(
                f"ask must return {len(questions):,} answers, but returned the shape {answers.shape}."
            )
        rounds.append(questions.assign(match=answers))
        previous_state, join = state, state.resolution.join
        state = MultijoinState.from_labels(
            join, [*label_sources, pd.concat(rounds)], state.copied_columns, run_settings
        )
        if np.array_equal(state.resolution.answers, previous_state.resolution.answers):
            break
    row_batches, probability_batches = zip(*state.iterate_results(), strict=True)
    rows = np.concatenate(row_batches, 1)
    parts = [pd.DataFrame(rows.T), pd.Series(np.concatenate(probability_batches))]
    parts += [
        select_typed_columns(sources[name], names).take(table_rows).reset_index(drop=True)
        for (name, names), table_rows in zip(state.copied_columns.items(), rows, strict=True)
    ]
    table = pd.concat(parts, axis=1, ignore_index=True).set_axis(state.column_names, axis=1)
    answered = pd.concat(rounds, ignore_index=True)
    return MultijoinResult(table, state.questions, answered, state.links, state.counts, state.notes, state)


@dataclass(frozen=True)
class MultijoinJob:
    """The arguments of `holo multijoin`."""

    locations: Mapping[str, TableLocation]  # by table name
    conditions: Sequence[ConditionSource]
    label_paths: Sequence[Path]
    keep: Sequence[str]  # `column` or `table.column`; empty for all
    format: str | None  # of the output; None for the first table's format
    settings: MultijoinSettings


def infer_table_name(location: TableLocation) -> str:
    """Return the name that a condition uses for an unnamed table: its database table, or its file's stem."""
    if not (location.table or location.files):
        raise InputError("A table in a database needs a name. Write NAME=URL, or set data.table.")
    return location.table or location.files[0].name.partition(".")[0]


def run_multijoin(job: MultijoinJob, output_directory: Path, stages: StageTracker) -> RunOutput:
    from holo.io.labeling_workbook import write_labeling_workbook

    conditions = list(map(load_condition, job.conditions))
    with stages.time_stage("read"):
        sources = {name: location.read_source() for name, location in job.locations.items()}
    input_paths = [path for location in job.locations.values() for path in location.files]
    input_paths += [path for path in job.conditions if isinstance(path, Path)]
    with stage_outputs(output_directory, job.label_paths, input_paths) as staging:
        tables = {name: source.table for name, source in sources.items()}
        state = _resolve_join(tables, conditions, job.label_paths, job.keep, job.settings, stages)
        writer = create_writer(next(iter(sources.values())), job.format)
        copied_columns = [
            (table_index, writer.encode_column(source.get_typed_column(source.table.get_column_index(name))))
            for table_index, (table_name, source) in enumerate(sources.items())
            for name in state.copied_columns[table_name]
        ]

        def encode_batch(rows: np.ndarray, probabilities: np.ndarray) -> ColumnBatch:
            leading_columns = [writer.encode_column(pa.array(values)) for values in (*rows, probabilities)]
            return leading_columns + [
                column.take(rows[table_index]) for table_index, column in copied_columns
            ]

        with stages.time_stage("write"):
            file_name = f"joined{writer.suffix}"
            batches = (encode_batch(*batch) for batch in state.iterate_results())
            writer.write_batches(staging / file_name, state.column_names, batches)
            write_labeling_workbook(
                staging / QUESTIONS_FILE_NAME, state.questions, None, {"match": ("yes", "no")}
            )
            (staging / REPORT_FILE_NAME).write_bytes(state.render_report().to_bytes())
        summary = {
            "command": "multijoin",
            "tables": {name: describe_input(job.locations[name], source) for name, source in sources.items()},
            "joined": file_name,
            "counts": state.counts,
            "links": state.links.to_dict("records"),
            "notes": state.notes,
            **describe_run(job.settings.to_flat_dict(), stages),
        }
        write_summary(staging.path, summary)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def _resolve_join(
    tables: Mapping[str, Table],
    conditions: Sequence[JoinCondition],
    labels: Sequence[Any],
    keep: Sequence[str],
    settings: MultijoinSettings,
    stages: StageTracker,
) -> MultijoinState:
    if len(tables) < 2:
        raise InputError(f"multijoin needs at least two tables, not {len(tables)}. For one, use holo join.")
    links = split_into_links(conditions, tables)
    valid_names = [f"{name}.{column}" for name, table in tables.items() for column in table.column_names]
    for name in keep:
        if name not in valid_names and not any(name in table.column_names for table in tables.values()):
            raise InputError(f"There is no column {name!r} to keep. {suggest_name(name, valid_names)}")
    copied_columns = {
        name: [
            column
            for column in table.column_names
            if not keep or column in keep or f"{name}.{column}" in keep
        ]
        for name, table in tables.items()
    }
    with stages.time_stage("join"):
        join = JoinGraph.from_links(tables, links, settings, stages)
    with stages.time_stage("resolve"):
        return MultijoinState.from_labels(join, labels, copied_columns, settings)


def _to_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
