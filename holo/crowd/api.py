"""`holo.consensus` and `holo consensus`: one answer per task, and the accuracy of each worker."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from holo.crowd.dawid_skene import EncodedAnswers, InferredTruth, TruthInferenceSettings, infer_truth
from holo.crowd.label_recovery import recover_labels
from holo.errors import InputError, suggest_name
from holo.evaluation.pair_metrics import MATCH_ANSWERS
from holo.io.dataframes import read_frame
from holo.io.output_directory import stage_outputs
from holo.io.results import write_result_csv
from holo.io.sources import TableLocation
from holo.io.summary import RunOutput, describe_input, describe_run, write_summary
from holo.progress import StageTracker
from holo.report.charts import compute_probability_histogram
from holo.report.page import REPORT_FILE_NAME, Report, build_report_title, render_report
from holo.settings import RunSettings, fraction_field
from holo.similarity.characters import fold_case_and_spacing
from holo.table.roles import read_trimmed_column
from holo.table.table import Table

COLUMN_ROLES = ("task", "worker", "answer")
_MAX_SUMMARY_QUESTIONS = 100  # low-confidence tasks listed in summary.json
# The accepted headers of each column of the pair answers.
_PAIR_HEADERS = {
    "left_task": ("left_task", "left", "left_row"),
    "right_task": ("right_task", "right", "right_row"),
    "answer": ("answer", "match", "same"),
}


@dataclass
class ConsensusRunSettings(RunSettings):
    min_confidence: float = fraction_field(0.9)
    """Tasks whose consensus probability is below this value are written to questions.csv."""
    consensus: TruthInferenceSettings = field(default_factory=TruthInferenceSettings)
    """The model of the workers' answers."""


@dataclass(frozen=True)
class Agreement:
    """The tables of `holo consensus`. Tasks, workers and answers are text."""

    tasks: pd.DataFrame
    workers: pd.DataFrame
    confusions: pd.DataFrame
    questions: pd.DataFrame  # the tasks below `min_confidence`, in ascending order of probability
    counts: dict[str, int]
    notes: list[str]
    pairs: pd.DataFrame | None = None  # None without answers on pairs
    min_confidence: float = ConsensusRunSettings.min_confidence
    title: str = "Consensus"

    def report(self) -> Report:
        """Return the page of report.html. A notebook displays it inline, and `.save(path)` writes it."""
        probabilities = self.tasks["probability"].to_numpy()
        bins = compute_probability_histogram(probabilities, probabilities >= self.min_confidence)
        return render_report("consensus.html", lambda _: {"result": self, "bins": bins})


def consensus(
    answers: Any,
    *,
    pairs: Any = None,
    task: str = "task",
    worker: str = "worker",
    answer: str = "answer",
    settings: Mapping[str, Any] | None = None,
) -> Agreement:
    """Infer each task's answer from one row per answer. `task`, `worker` and `answer` are column names.

    `pairs` is a frame of same/different answers, with the columns `left_task`, `right_task` and `answer`.
    """
    run_settings = ConsensusRunSettings().with_overrides(settings or {})
    pair_table = None if pairs is None else read_frame(pairs).table
    return _compute_agreement(read_frame(answers).table, (task, worker, answer), pair_table, run_settings)


def run_consensus(
    location: TableLocation,
    columns: tuple[str, ...],
    pair_location: TableLocation | None,
    output_directory: Path,
    settings: ConsensusRunSettings,
    stages: StageTracker,
) -> RunOutput:
    with stages.time_stage("read"):
        source = location.read_source()
        pair_source = pair_location.read_source() if pair_location else None
    inputs, input_paths = {"input": describe_input(location, source)}, location.files
    if pair_location and pair_source:
        inputs["right_input"] = describe_input(pair_location, pair_source)
        input_paths += pair_location.files
    with stage_outputs(output_directory, [], input_paths) as staging:
        with stages.time_stage("infer"):
            result = _compute_agreement(
                source.table, columns, pair_source.table if pair_source else None, settings
            )
        write_result_csv(result.tasks, staging / "consensus.csv")
        write_result_csv(result.workers, staging / "workers.csv")
        write_result_csv(result.confusions, staging / "confusions.csv")
        write_result_csv(result.questions, staging / "questions.csv")
        if result.pairs is not None:
            write_result_csv(result.pairs, staging / "task_pairs.csv")
        report = replace(result, title=build_report_title(location, source)).report()
        (staging / REPORT_FILE_NAME).write_bytes(report.to_bytes())
        summary = {
            "command": "consensus",
            **inputs,
            "counts": result.counts,
            "notes": result.notes,
            "questions": result.questions["task"][:_MAX_SUMMARY_QUESTIONS].tolist(),
            **describe_run(settings.to_flat_dict(), stages),
        }
        write_summary(staging.path, summary)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def _compute_agreement(
    table: Table, columns: tuple[str, ...], pair_table: Table | None, settings: ConsensusRunSettings
) -> Agreement:
    tasks, workers, answers = _read_answers(table, columns, is_worker_optional=pair_table is not None)
    is_answered = answers != ""
    answer_columns = tasks[is_answered], workers[is_answered], answers[is_answered]
    pair_answers = None if pair_table is None else _read_pair_answers(pair_table, columns[1], tasks)
    inferred, task_names = infer_truth(*answer_columns, settings.consensus), pd.unique(tasks[tasks != ""])
    task_table, worker_table, pairs = _build_task_table(inferred, task_names), inferred.workers, None
    if pair_answers is not None:
        if settings.consensus.answers == "typed" or not is_answered.any():
            raise InputError(
                "Answers on pairs need class labels. Label some tasks, and leave consensus.answers at auto."
            )
        encoded = EncodedAnswers.from_columns(*answer_columns, settings.consensus.fold)
        recovered = recover_labels(encoded, pair_answers, settings.consensus)
        inferred, pairs, answers_without_pairs = recovered.truth, recovered.pairs, task_table["answer"]
        task_names = pd.unique(np.concatenate([task_names, inferred.tasks]))
        task_table = _build_task_table(inferred, task_names)
        task_table["pairs"] = (
            pd.Series(recovered.pair_counts, inferred.tasks).reindex(task_names, fill_value=0).to_numpy()
        )
        task_table["answer_without_pairs"] = answers_without_pairs.reindex(task_table.index, fill_value="")
        worker_table = inferred.workers.merge(recovered.pair_workers, how="outer", on="worker")
        worker_table = worker_table.fillna({"answers": 0, "pair_answers": 0}).astype(
            {"answers": int, "pair_answers": int}
        )
        worker_table = worker_table.sort_values(["accuracy", "pair_accuracy"], ignore_index=True)

    uncertain_tasks = task_table[task_table["probability"] < settings.min_confidence]
    questions = uncertain_tasks.sort_values(["probability", "answers"], kind="stable", ignore_index=True)
    counts = {
        "tasks": len(task_table),
        "workers": len(worker_table),
        "answers": int(inferred.answer_counts.sum()),
        "doubtful": len(questions),
    }
    skipped_counts = {
        "blank answers": int((~is_answered).sum()),
        "answers that the same worker gave again later": int(is_answered.sum()) - counts["answers"],
    }
    if pairs is not None and pair_table is not None:
        skipped_counts["blank or repeated answers on pairs"] = len(pair_table) - int(pairs["answers"].sum())
        task_table["changed"] = _find_changed_tasks(task_table)
        counts |= {"pairs": len(pairs), "changed": int(task_table["changed"].sum())}
        counts["overruled_pairs"] = int(pairs["overruled"].sum())
    notes = [f"Left out {count:,} {description}" for description, count in skipped_counts.items() if count]
    return Agreement(
        task_table,
        worker_table,
        inferred.confusions,
        questions,
        counts,
        notes,
        pairs,
        settings.min_confidence,
    )


def _build_task_table(inferred: InferredTruth, task_names: np.ndarray) -> pd.DataFrame:
    """Return the consensus of each of `task_names`, which is blank if `inferred` lacks the task."""
    columns = {
        "answer": inferred.answers,
        "probability": inferred.probabilities.round(4),
        "answers": inferred.answer_counts,
    }
    table = pd.DataFrame(columns, inferred.tasks).reindex(task_names).rename_axis("task").reset_index()
    return table.fillna({"answer": "", "probability": 0, "answers": 0}).astype({"answers": int})


def _find_changed_tasks(task_table: pd.DataFrame) -> np.ndarray:
    before, after = (
        fold_case_and_spacing(task_table[name].to_numpy(object))
        for name in ("answer_without_pairs", "answer")
    )
    return (before != "") & (before != after)


def _read_answers(table: Table, columns: tuple[str, ...], is_worker_optional: bool) -> list[np.ndarray]:
    """Return the task, the worker and the answer of each row."""
    values = []
    for role, name in zip(COLUMN_ROLES, columns, strict=True):
        if (cells := read_trimmed_column(table, name)) is None and not (
            is_worker_optional and role == name == "worker"
        ):
            hint = suggest_name(name, table.column_names)
            raise InputError(f"The answers have no column {name!r}. Name the {role}'s with --{role}. {hint}")
        values.append(cells)
    if len(set(columns)) < len(COLUMN_ROLES):
        raise InputError("The task, the worker and the answer need a column each. Name three different ones.")
    for role, cells in zip(COLUMN_ROLES[:2], values, strict=False):
        if cells is not None and len(incomplete_rows := np.flatnonzero((values[2] != "") & (cells == ""))):
            raise InputError(
                f"The answer in row {incomplete_rows[0]} has no {role}. Fill it in, or remove the row."
            )
    if values[1] is None:
        return [values[0], _number_repeated_rows(values[0]), values[2]]
    return values


def _number_repeated_rows(*keys: np.ndarray) -> np.ndarray:
    """Name the workers of a table that has none: `1` for a key's first row, `2` for its second, etc."""
    return (pd.Series(keys[0]).groupby(list(keys)).cumcount() + 1).astype(str).to_numpy(object)


def _read_pair_answers(table: Table, worker_column: str, tasks: np.ndarray) -> pd.DataFrame:
    """Return the non-blank answers of `table` as `left_task, right_task, worker, is_same`."""
    frame = pd.DataFrame()
    for role, names in _PAIR_HEADERS.items():
        if (cells := read_trimmed_column(table, *names)) is None:
            raise InputError(
                f"The pairs have no column {role!r}. They need left_task, right_task and answer, "
                f"but have {', '.join(table.column_names)}."
            )
        frame[role] = pd.Series(cells, dtype=str)
    ends, replies = frame[["left_task", "right_task"]], frame["answer"].str.casefold().map(MATCH_ANSWERS)
    for is_invalid, problem in (
        (replies.isna(), "the answer is neither same nor different. Write one of them, or leave it empty"),
        ((ends == "").any(axis=1), "a task is blank. Fill it in, or remove the row"),
        (ends["left_task"] == ends["right_task"], "a task is paired with itself. Remove the row"),
    ):
        if len(rows := np.flatnonzero(is_invalid & (replies != ""))):
            raise InputError(f"In row {rows[0]} of the pairs, {tuple(frame.iloc[rows[0]])}, {problem}.")
    if (workers := read_trimmed_column(table, worker_column)) is None:
        workers = _number_repeated_rows(*np.sort(ends.to_numpy(object)).T)
    answers = ends.assign(worker=workers, is_same=replies == "yes")[replies != ""]
    if not answers[list(ends)].isin(tasks).any(axis=None):
        raise InputError(
            "No answered pair names a task of the answers. "
            "Fill in the pairs' answer column, and put task ids in left_task and right_task."
        )
    return answers
