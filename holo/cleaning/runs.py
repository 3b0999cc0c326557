"""The clean and score commands and Hydra jobs: from stored tables to an output directory."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from holo.cleaning.artifacts import ResultWriter
from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.corruption import Realizer
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cleaning.options import CleaningOptions, CleaningSettings
from holo.cleaning.pipeline import clean_file, clean_table, score_file, score_table
from holo.cleaning.report import report_cleaning_result
from holo.cleaning.result import CleaningResult
from holo.cleaning.score import BatchScorer
from holo.errors import InputError
from holo.io.base import ChunkedSource, TableSource, compute_file_sha256
from holo.io.labeling_workbook import write_labeling_workbook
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
from holo.normalization.mappings import MAPPINGS_FILE
from holo.progress import StageTracker
from holo.registry import split_names
from holo.report.page import REPORT_FILE_NAME, build_report_title
from holo.rules.related import RelatedTables
from holo.supervision.cell_labels import CHECKED_COLUMN, ROW_COLUMN
from holo.tensor_ops import resolve_device

QUESTIONS_FILE = "questions.xlsx"


def run_clean(
    location: TableLocation, output_directory: Path, options: CleaningOptions, stages: StageTracker
) -> RunOutput:
    """Clean the table at `location`, and write all outputs to `output_directory` atomically."""
    settings = options.resolved_settings
    with stages.time_stage("read"):
        source = location.open_source() if options.is_shardable else location.read_source()
        options.related_tables.attach_database(location, source, settings.constraints.declared_keys)
        large_file = (
            source if isinstance(source, ChunkedSource) and not _load_if_small(source, settings) else None
        )
    input_options = {
        "--rules": options.rules,
        "--labels": options.labels,
        "--reference": options.reference,
        "--related": options.related_tables.assignments,
        "--mappings": options.mappings,
    }
    replay = ReplayCommand.from_run("clean", [location], options.columns, settings, input_options)
    with stage_outputs(
        output_directory, options.input_paths, [*location.files, *options.related_tables.files]
    ) as staging:
        cleaned_path = staging / _get_cleaned_name(source)
        if large_file:
            cleaned = clean_file(large_file, cleaned_path, options, stages)
            result, totals, mappings = cleaned.first_result, cleaned.totals, cleaned.mappings
        else:
            result = clean_table(source, options, stages)
            with ResultWriter(source, cleaned_path, stages, include_posterior=True) as writer:
                writer.write_result(result)
            totals, mappings = writer.totals, result.mappings
        checkpoint = result.checkpoint
        with stages.time_stage("ask"):
            form, is_highlighted = result.questions
        with stages.time_stage("write"):
            write_labeling_workbook(
                staging / QUESTIONS_FILE, form, is_highlighted, {CHECKED_COLUMN: ("yes", "no")}
            )
            if len(rewrites := Realizer(checkpoint).rewrites):
                write_result_csv(rewrites, staging / "rewrites.csv")
            write_result_csv(mappings, staging / MAPPINGS_FILE)
            if settings.method.name == "subset":
                write_result_csv(result.dropped_rows, staging / "dropped.csv")
            (staging / "rules.txt").write_text(checkpoint.rules_text, encoding="utf-8")
            CLEANER_FORMAT.write_file(checkpoint, staging / MODEL_FILE)
        with stages.time_stage("report"):
            (staging / REPORT_FILE_NAME).write_bytes(
                report_cleaning_result(result, build_report_title(location, source)).to_bytes()
            )
        entries = totals.to_summary(checkpoint, result.drift, result.notes) | {"losses": result.losses}
        summary = _build_summary("clean", location, source, checkpoint, entries, stages) | {
            "questions": form[ROW_COLUMN].tolist(),
            "offered_mappings": int((mappings["apply"] == "no").sum()),
            "rewrites": rewrites.to_dict("records"),
            "trust": checkpoint.source_accuracy.round(3).to_dict(),
            "detector_order": checkpoint.detection_model and checkpoint.detection_model.ordered_precisions,
            "replay": replay.to_summary(output_directory),
        }
        write_summary(staging.path, summary)
        _write_database_table(location, source, result)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def run_score(
    model_path: Path,
    locations: Sequence[TableLocation],
    output_directory: Path,
    overrides: Mapping[str, Any],
    should_adapt: bool,
    stages: StageTracker,
    related: RelatedTables | None = None,
) -> RunOutput:
    """Score the tables at `locations`. If there are several, each gets a subdirectory.

    With `should_adapt`, each table is added to the model before the next is scored, and the model is saved.
    """
    if len(locations) > 1 and locations[0].to_table is not None:
        raise InputError("--to-table takes the result of one table. Score the tables one at a time.")
    with stages.time_stage("load"):
        checkpoint = CLEANER_FORMAT.read_file(
            model_path, resolve_device(CleaningSettings().with_scoring_overrides(overrides).device)
        )
        checkpoint = replace(checkpoint, settings=checkpoint.settings.with_scoring_overrides(overrides))
    model_entry = {"path": str(model_path), "sha256": compute_file_sha256(model_path)}
    detectors = split_names(overrides.get("detection.custom", ""))
    summaries: dict[str, dict[str, Any]] = {}
    related = related or RelatedTables()
    input_paths = [model_path, *related.files, *(path for location in locations for path in location.files)]
    # This run may write no model, so it must not replace a result that has one.
    with stage_outputs(output_directory, [], [*input_paths, output_directory / MODEL_FILE]) as staging:
        for location in locations:
            with stages.time_stage("read"):
                source = location.read_source() if should_adapt else location.open_source()
                related.attach_database(location, source, read_keys=False)
                checkpoint = checkpoint.with_related(related)
            name = choose_subdirectory_name(source, summaries) if len(locations) > 1 else ""
            (staging / name).mkdir(exist_ok=True)
            cleaned_path = staging / name / _get_cleaned_name(source)
            batch_scorer = BatchScorer(checkpoint, stages, detectors)
            if isinstance(source, ChunkedSource) and not should_adapt:
                totals, drift, notes = score_file(source, cleaned_path, batch_scorer)
            else:
                result = score_table(source, batch_scorer, should_adapt)
                with ResultWriter(source, cleaned_path, stages) as writer:
                    writer.write_result(result)
                checkpoint = result.checkpoint
                totals, drift, notes = writer.totals, result.drift, result.notes
                _write_database_table(location, source, result)
            entries = totals.to_summary(checkpoint, drift, notes)
            entries |= {"losses": [], "adapted": should_adapt and not drift, "model": model_entry}
            replay = ReplayCommand.from_run(
                "score",
                [location],
                checkpoint.column_options,
                checkpoint.settings,
                {"--related": related.assignments},
            )
            entries["replay"] = replay.to_summary(output_directory / name)
            summaries[name] = _build_summary("score", location, source, checkpoint, entries, stages)
            write_summary(staging / name, summaries[name])
        summary = summaries.get("") or _merge_summaries(summaries)
        write_summary(staging.path, summary)
        if summary["adapted"]:
            CLEANER_FORMAT.write_file(checkpoint, staging / MODEL_FILE)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def _load_if_small(source: ChunkedSource, settings: CleaningSettings) -> bool:
    """If the table is within `inference.memory_cells`, load it into `source` and return True."""
    chunks = source.iterate_chunks(settings.inference.memory_cells)
    first_chunk = next(chunks)
    if next(chunks, None) is not None:
        return False
    source.single_chunk = first_chunk
    return True


def _get_cleaned_name(source: TableSource) -> str:
    return f"cleaned{source.suffix}"


def _write_database_table(location: TableLocation, source: TableSource, result: CleaningResult) -> None:
    if location.to_table is not None:
        source.write_table(location.to_table, result.edits)


def _build_summary(
    command: str,
    location: TableLocation,
    source: TableSource,
    checkpoint: CleaningCheckpoint,
    entries: dict[str, Any],
    stages: StageTracker,
) -> dict[str, Any]:
    return {
        "command": command,
        "input": describe_input(location, source),
        "cleaned": _get_cleaned_name(source),
        "to_table": location.to_table,
        **entries,
        **describe_run(checkpoint.settings.to_flat_dict() | {"device": checkpoint.model.device.type}, stages),
    }


def _merge_summaries(summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Return the summary of a run over several tables, given each table's summary by subdirectory name."""
    *_, last = summaries.values()
    counts = {name: sum(summary["counts"][name] for summary in summaries.values()) for name in last["counts"]}
    return {
        **{name: last[name] for name in ("command", "model", "settings", "losses", "versions")},
        **{name: last[name] for name in ("seconds", "cpu_seconds", "peak_mb")},
        "adapted": any(summary["adapted"] for summary in summaries.values()),
        "tables": {name: summary["input"] for name, summary in summaries.items()},
        "counts": counts | {"columns": last["counts"]["columns"]},
        "drift": [
            {"table": name, **drift} for name, summary in summaries.items() for drift in summary["drift"]
        ],
        "notes": [f"{name}: {note}" for name, summary in summaries.items() for note in summary["notes"]],
    }
