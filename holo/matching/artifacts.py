"""Run matching on stored tables and write the output directory, for the CLI and the Hydra scripts."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from holo.io.base import TableSource, compute_file_sha256
from holo.io.columns import ColumnOptions
from holo.io.output_directory import stage_outputs
from holo.io.replay import ReplayCommand
from holo.io.results import write_result_csv
from holo.io.sources import TableLocation
from holo.io.summary import (
    MODEL_FILE,
    RunOutput,
    choose_subdirectory_name,
    describe_input,
    describe_run,
    write_summary,
)
from holo.io.text_file import read_text_file
from holo.matching.checkpoint import MatchCheckpoint
from holo.matching.incremental import AssignmentResult, apply_scoring_overrides, assign_table_rows
from holo.matching.linked_table import write_linked_file
from holo.matching.merging import MergedRecords
from holo.matching.model_format import MATCHER_FORMAT
from holo.matching.pipeline import MatchingResult, match_tables
from holo.matching.report import report_matching_result
from holo.matching.settings import MatchSettings
from holo.progress import StageTracker
from holo.report.page import REPORT_FILE_NAME, build_report_title
from holo.supervision.pair_labels import PAIR_SIDES, select_present_keys
from holo.table.fingerprints import compute_fingerprints
from holo.tensor_ops import map_parallel, resolve_device


def run_matching(
    locations: Sequence[TableLocation],
    output_directory: Path,
    label_paths: Sequence[Path],
    column_options: ColumnOptions,
    align: Mapping[str, str],
    settings: MatchSettings,
    stages: StageTracker,
    rules_path: Path | None = None,
) -> RunOutput:
    """Deduplicate one table, or link two."""
    rules_text = "" if rules_path is None else read_text_file(rules_path)
    with stages.time_stage("read"):
        sources = [location.read_source() for location in locations]
    inputs = list(map(describe_input, locations, sources))
    command = "link" if len(sources) > 1 else "dedupe"
    replay = ReplayCommand.from_run(
        command, locations, column_options, settings, {"--labels": label_paths, "--rules": rules_path}, align
    )
    with stage_outputs(
        output_directory,
        label_paths,
        [*filter(None, [rules_path]), *(path for location in locations for path in location.files)],
    ) as staging:
        tables = [source.table for source in sources]
        result = match_tables(tables, column_options, settings, stages, list(label_paths), align, rules_text)
        with stages.time_stage("write"):
            titles = list(map(build_report_title, locations, sources))
            table_file_name = _write_result_files(result, sources, titles, staging.path)
        summary = {"command": command, "input": inputs[0], "replay": replay.to_summary(output_directory)}
        linkage_summary = {
            "right_input": inputs[-1],
            "shape": result.fit.model.cardinality.name,
            "linked": table_file_name,
        }
        summary |= linkage_summary if result.is_linkage else {"merged": table_file_name}
        summary |= _summarize_result(result) | _summarize_run(result.checkpoint, stages)
        write_summary(staging.path, summary)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def run_cluster_assignment(
    model_path: Path,
    locations: Sequence[TableLocation],
    output_directory: Path,
    overrides: Mapping[str, Any],
    update_checkpoint: bool,
    stages: StageTracker,
) -> RunOutput:
    """Assign the rows of each table to the clusters of the model at `model_path`.

    Several tables get one subdirectory each. With `update_checkpoint`, each table is also matched to the
    preceding ones, and the updated model is written.
    """
    with stages.time_stage("load"):
        device = resolve_device(MatchSettings().with_overrides(overrides).device)
        checkpoint = apply_scoring_overrides(MATCHER_FORMAT.read_file(model_path, device), overrides)
    model_summary = {
        "model": {"path": str(model_path), "sha256": compute_file_sha256(model_path)},
        "adapted": update_checkpoint,
    }
    summaries: dict[str, dict[str, Any]] = {}
    input_paths = [model_path, *(path for location in locations for path in location.files)]
    # This run may write no model, so it must not replace an output directory that contains one.
    with stage_outputs(output_directory, [], [*input_paths, output_directory / MODEL_FILE]) as staging:
        for location in locations:
            with stages.time_stage("read"):
                source = location.read_source()
            assignment = assign_table_rows(checkpoint, source.table, stages, update_checkpoint)
            checkpoint = assignment.checkpoint
            name = choose_subdirectory_name(source, summaries) if len(locations) > 1 else ""
            (staging / name).mkdir(exist_ok=True)
            write_result_csv(assignment.clusters, staging / name / "clusters.csv")
            summaries[name] = (
                _summarize_assignment(assignment)
                | {"input": describe_input(location, source)}
                | model_summary
            )
            summaries[name] |= _summarize_run(checkpoint, stages)
            write_summary(staging / name, summaries[name])
        summary = summaries.get("") or _combine_summaries(summaries)
        write_summary(staging.path, summary)
        if update_checkpoint:
            (staging / MODEL_FILE).write_bytes(MATCHER_FORMAT.to_bytes(checkpoint))
    return RunOutput(output_directory, summary, staging.renamed_paths)


def build_pair_question_table(result: MatchingResult) -> pd.DataFrame:
    """Return the pairs to label, with each field's left and right values in adjacent columns."""
    question_rows = result.questions
    sides = list(zip(PAIR_SIDES, (0, -1), question_rows.T, strict=True))
    tables, keys = result.tables, result.column_options.key_columns
    columns = {
        "left_row": question_rows[:, 0],
        "right_row": question_rows[:, 1],
        "match": np.full(len(question_rows), "", object),
    }
    key_groups = [[select_present_keys(table, [key]) for table in tables] for key in keys]
    for groups in (*key_groups, *result.field_mapping.column_groups):
        for side, table_index, rows in sides:
            for name in groups[table_index]:
                columns[f"{side}: {name}"] = (
                    tables[table_index].get_column(name).take(rows).to_numpy(zero_copy_only=False)
                )
    for side, table_index, rows in sides:
        columns[f"{side}_print"] = compute_fingerprints(
            tables[table_index], select_present_keys(tables[table_index], keys), rows
        )
    return pd.DataFrame(columns)


def write_pair_questions(result: MatchingResult, path: Path) -> None:
    """Write the pairs to label as a workbook in which differing values are highlighted."""
    from holo.io.labeling_workbook import write_labeling_workbook

    table = build_pair_question_table(result)
    is_highlighted = pd.DataFrame(False, table.index, table.columns)
    for groups in result.field_mapping.column_groups:
        left_names, right_names = (
            [f"{side}: {name}" for name in groups[table_index]]
            for side, table_index in zip(PAIR_SIDES, (0, -1), strict=True)
        )
        left_texts, right_texts = (
            table[names].sum(axis=1).astype(str).str.casefold().str.replace(" ", "")
            for names in (left_names, right_names)
        )
        is_different = (left_texts != right_texts) & (left_texts != "") & (right_texts != "")
        is_highlighted.loc[is_different, left_names + right_names] = True
    write_labeling_workbook(path, table, is_highlighted.to_numpy(), {"match": ("yes", "no")})


def _write_result_files(
    result: MatchingResult, sources: Sequence[TableSource], titles: list[str], directory: Path
) -> str:
    """Write all files but the summary. Return the file name of the merged or linked table."""
    # Everything that two jobs share is computed before they start.
    frames = {"pairs.csv": result.pairs, "near_twins.csv": result.near_twin_frame}
    if result.is_linkage:
        frames["matches.csv"] = result.matches
        write_table = partial(write_linked_file, result.matches, sources, directory)
    else:
        merged = MergedRecords.from_result(result)
        frames |= {"clusters.csv": result.clusters, "conflicts.csv": merged.conflicts}
        write_table = partial(merged.write_file, sources[0], directory)
    jobs: list[Callable[[], Any]] = [
        write_table,
        partial(write_pair_questions, result, directory / "questions.xlsx"),
        *(partial(write_result_csv, frame, directory / name) for name, frame in frames.items()),
        lambda: (directory / REPORT_FILE_NAME).write_bytes(report_matching_result(result, titles).to_bytes()),
        lambda: (directory / MODEL_FILE).write_bytes(MATCHER_FORMAT.to_bytes(result.checkpoint)),
        lambda: result.build_pair_frame(slice(None), include_keys=result.is_linkage).to_parquet(
            directory / "candidates.parquet", index=False
        ),
    ]
    table_file_name, *_ = map_parallel(operator.call, jobs, result.fit.records.device)
    return table_file_name


def _summarize_result(result: MatchingResult) -> dict[str, Any]:
    fields = zip(
        result.fit.records.encoded_fields, result.field_mapping.column_groups, result.roles, strict=True
    )
    return {
        "counts": result.counts,
        "fields": [
            {"kind": column.field.column_type, "columns": groups, "role": role}
            for column, groups, role in fields
        ],
        "questions": result.questions.tolist(),
        "labelled_pairs": np.stack(result.to_row_indices(result.labels.pairs), 1).tolist(),
        "notes": result.notes,
    } | _summarize_budgeted_labeling(result)


def _summarize_budgeted_labeling(result: MatchingResult) -> dict[str, Any]:
    if not result.budgeted_labeling:
        return {}
    labeling = result.budgeted_labeling
    return {
        "overruled": np.stack(result.to_row_indices(labeling.overruled_labels.pairs), 1).tolist(),
        "answer_error_rate": round(labeling.label_inference.noise_model.error_rate, 4),
    }


def _summarize_assignment(assignment: AssignmentResult) -> dict[str, Any]:
    bridge_count = assignment.counts["bridges"]
    note = f"Rows that match two known clusters, which were not merged: {bridge_count:,}."
    note += " See the column bridges."
    return {"command": "score", "counts": assignment.counts, "notes": [note] if bridge_count else []}


def _summarize_run(checkpoint: MatchCheckpoint, stages: StageTracker) -> dict[str, Any]:
    settings = checkpoint.settings.to_flat_dict() | {"device": checkpoint.records.device.type}
    return {
        "task": "matching",
        "keys": list(checkpoint.column_options.key_columns),
        **describe_run(settings, stages),
    }


def _combine_summaries(summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Combine the summaries of several tables, summing their counts."""
    *_, last_summary = summaries.values()
    return {name: value for name, value in last_summary.items() if name != "input"} | {
        "tables": {name: summary["input"] for name, summary in summaries.items()},
        "counts": {
            name: sum(summary["counts"][name] for summary in summaries.values())
            for name in last_summary["counts"]
        },
        "notes": [f"{name}: {note}" for name, summary in summaries.items() for note in summary["notes"]],
    }
