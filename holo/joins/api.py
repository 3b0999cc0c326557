"""Entry points for similarity joins: `join` for data frames, and `run_join` for the command line."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.errors import InputError
from holo.io.arrow import ArrowFrame
from holo.io.base import FrameSource
from holo.io.columns import ColumnNames, ColumnOptions
from holo.io.dataframes import PandasFrame, read_frame
from holo.io.output_directory import stage_outputs
from holo.io.read_options import apply_encoding_argument
from holo.io.sources import to_database_url
from holo.io.summary import RunOutput, describe_input, describe_run, write_summary
from holo.io.writers import ColumnBatch, create_writer
from holo.joins.parser import format_condition, load_condition
from holo.joins.results import (
    JoinJob,
    JoinSchema,
    create_join,
    describe_join,
    iterate_result_batches,
    write_join_result,
)
from holo.joins.settings import JoinSettings
from holo.progress import StageTracker


@apply_encoding_argument
def join(
    left: Any,
    right: Any = None,
    *,
    on: str | PathLike[str],
    top: int | None = None,
    approximate: bool | None = None,
    keep: ColumnNames = (),
    chunks: bool = False,
    seed: int | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    encoding: str | None = None,
) -> pd.DataFrame | Iterator[pd.DataFrame]:
    """Return the row pairs that satisfy the condition `on`, as a pandas frame with the columns of joined.csv.

    `on` is a condition's text, or the Path of a file that contains one. Without `right`, this is a self-join.
    `top` keeps the best pairs of each left row, and `keep` selects the copied columns. With `chunks`, the
    result is an iterator of frames and has no size limit. `attrs` of the last frame has the plan and recall.
    """
    argument_overrides = {"approximate.enabled": approximate, "seed": seed, "device": device}
    join_settings = JoinSettings().with_overrides(
        {
            **(settings or {}),
            **{name: value for name, value in argument_overrides.items() if value is not None},
        }
    )
    condition = load_condition(on)
    sources = [read_frame(frame) for frame in ([left] if right is None else [left, right])]
    tables = [source.table for source in sources]
    schema = JoinSchema.from_condition(
        condition, [table.column_names for table in tables], ColumnOptions.from_arguments(keep).key_columns
    )
    similarity_join = create_join(tables, condition, top, join_settings, StageTracker(progress))
    left_frame, right_frame = (
        select_typed_columns(sources[0], schema.left_columns),
        select_typed_columns(sources[-1], schema.right_columns),
    )

    def build_frame(
        left_rows: np.ndarray, right_rows: np.ndarray, score_columns: list[pa.Array]
    ) -> pd.DataFrame:
        scores = (column.to_pandas() for column in score_columns)
        pair_columns = pd.DataFrame(dict(enumerate([left_rows, right_rows, *scores])))
        copied_columns = (
            left_frame.take(left_rows).reset_index(drop=True),
            right_frame.take(right_rows).reset_index(drop=True),
        )
        result = pd.concat([pair_columns, *copied_columns], axis=1, ignore_index=True).set_axis(
            schema.column_names, axis=1
        )
        result.attrs = describe_join(similarity_join)
        return result

    if chunks:
        return (build_frame(*batch) for batch in iterate_result_batches(similarity_join, schema))
    batches, cell_count = [], 0
    for batch in iterate_result_batches(similarity_join, schema):
        batches.append(batch)
        if (cell_count := cell_count + len(batch[0]) * len(schema.column_names)) > join_settings.max_cells:
            raise InputError(
                f"The result has more than {join_settings.max_cells:,} cells. Pass chunks=True to iterate "
                "over it, keep fewer columns, or raise the setting max_cells."
            )
    left_batches, right_batches, score_batches = zip(*batches, strict=True)
    scores = [pa.concat_arrays(parts) for parts in zip(*score_batches, strict=True)]
    return build_frame(np.concatenate(left_batches), np.concatenate(right_batches), scores)


def select_typed_columns(source: FrameSource, names: list[str]) -> pd.DataFrame:
    """Return the columns `names` of `source` with their original dtypes, labelled by position."""
    assert isinstance(source, ArrowFrame | PandasFrame)
    frame = (
        source.arrow_table.to_pandas(ignore_metadata=True) if isinstance(source, ArrowFrame) else source.frame
    )
    selected = frame.iloc[:, list(map(source.table.get_column_index, names))]
    return selected.set_axis(range(len(names)), axis=1)


def run_join(
    job: JoinJob, output_directory: Path, protected_paths: Sequence[Path], stages: StageTracker
) -> RunOutput:
    """Run `job` and write its result and summary, without overwriting its inputs or `protected_paths`."""
    input_paths = [path for location in job.locations for path in location.files]
    with stage_outputs(output_directory, [], [*input_paths, *protected_paths]) as staging:
        database_summary = None
        if url := _get_shared_database_url(job):
            from holo.joins.sql import join_in_database

            with stages.time_stage("join"):
                database_summary = join_in_database(job, url, staging.path)
        summary = {
            "command": "join",
            "on": format_condition(job.condition),
            "top": job.top,
            **(database_summary or _join_in_memory(job, staging.path, stages)),
            **describe_run(job.settings.to_flat_dict(), stages),
        }
        write_summary(staging.path, summary)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def _get_shared_database_url(job: JoinJob) -> str | None:
    """Return the URL of the database that contains both tables, or None if the join must run in memory."""
    address, settings = job.locations[0].address, job.settings
    is_exact_threshold_join = job.top is None and not settings.approximate.enabled
    if not (is_exact_threshold_join and settings.in_database):
        return None
    if any(location.address != address or location.query or location.sheet for location in job.locations):
        return None
    return to_database_url(address)


def _join_in_memory(job: JoinJob, directory: Path, stages: StageTracker) -> dict[str, Any]:
    """Read the tables, stream the result to `directory`, and return the join's entries of the summary."""
    with stages.time_stage("read"):
        sources = [location.read_source() for location in job.locations]
    tables = [source.table for source in sources]
    schema = JoinSchema.from_condition(job.condition, [table.column_names for table in tables], job.keep)
    similarity_join = create_join(tables, job.condition, job.top, job.settings, stages)
    writer = create_writer(sources[0], job.format)
    left_columns, right_columns = (
        [writer.encode_column(source.get_typed_column(source.table.get_column_index(name))) for name in names]
        for source, names in ((sources[0], schema.left_columns), (sources[-1], schema.right_columns))
    )

    def iterate_batches() -> Iterator[ColumnBatch]:
        for left_rows, right_rows, score_columns in iterate_result_batches(similarity_join, schema):
            pair_columns = map(
                writer.encode_column, [pa.array(left_rows), pa.array(right_rows), *score_columns]
            )
            copied_columns = [column.take(left_rows) for column in left_columns]
            copied_columns += [column.take(right_rows) for column in right_columns]
            yield [*pair_columns, *copied_columns]

    with stages.time_stage("join"):
        inputs = list(map(describe_input, job.locations, sources))
        summary = write_join_result(
            writer, directory, schema, iterate_batches(), inputs, list(map(len, tables))
        )
    return summary | describe_join(similarity_join)
