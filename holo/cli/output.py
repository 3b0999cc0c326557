"""The summaries and tables that commands print to standard output."""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from holo.evaluation.cell_metrics import compute_cell_metrics
from holo.io.output_directory import resolve_output_path
from holo.io.results import read_result_csv
from holo.normalization.characters import WHITESPACE_KIND
from holo.report.patterns import get_kind_label

if TYPE_CHECKING:
    from holo.evaluation.cell_metrics import CleaningEvaluation
    from holo.io.summary import RunOutput

_MAX_PRINTED_REWRITES = 12
_MIN_PRINTED_REWRITE_PROBABILITY = 0.5
_MAX_PRINTED_COLUMNS = 12
_MAX_PRINTED_KINDS = 4
_MATCHING_HEADLINES = {
    "dedupe": "{rows:,} rows in {clusters:,} clusters: {duplicates:,} duplicates, "
    "at most {largest_cluster:,} rows in one cluster",
    "link": "{matches:,} matches: {left_matched:,} of {left_rows:,} left rows, "
    "{right_matched:,} of {right_rows:,} right rows",
    "score": "{rows:,} rows: {matched:,} match a known cluster, {new:,} are new",
}
_EXPLANATION_FORMATTERS = {
    "similarity": "{:.2f}".format,
    "weight": "{:+.1f}".format,
    "probability": "{:.3f}".format,
}


def print_cleaning_summary(run: "RunOutput") -> None:
    summary, counts = run.summary, run.summary["counts"]
    trimmed_count = counts["trimmed"]
    print(
        "{rows:,} rows, {columns:,} columns: {corrected:,} corrected, {filled:,} blanks filled, "
        "{flagged:,} flagged and left alone".format(
            **counts | {"corrected": counts["corrected"] - trimmed_count}
        )
        + f", {trimmed_count:,} with whitespace removed" * bool(trimmed_count)
    )
    _print_column_problems(run)
    rewrites = [
        rewrite
        for rewrite in summary.get("rewrites", ())
        if rewrite["probability"] >= _MIN_PRINTED_REWRITE_PROBABILITY
    ]
    for rewrite in rewrites[:_MAX_PRINTED_REWRITES]:
        print(escape_unprintable("Learned for {column}: {rewrite} (p = {probability:.2f})".format(**rewrite)))
    if counts.get("dropped"):
        print(f"{counts['dropped']:,} rows were dropped, and are in {run.get_path('dropped.csv')}")
    print_notes(run)
    if summary["settings"]["decision.flag_only"]:
        print("Nothing was changed, as decision.flag_only is true")
    if table_name := summary.get("to_table"):
        print(f"Created the table {table_name!r}")
    if "tables" in summary:
        print(f"Each table has a subdirectory of {run.output_directory}, with its own cells.csv")
    else:
        cleaned_path, cells_path = run.get_path(summary["cleaned"]), run.get_path("cells.csv")
        print(f"The cleaned table is {cleaned_path}, and {cells_path} explains every suspect cell")
    _print_next_steps(run)


def print_matching_summary(run: "RunOutput") -> None:
    summary = run.summary
    headline = _MATCHING_HEADLINES[summary["command"]].format(**summary["counts"])
    print(re.sub(r"(?<![\d,])(1 (?:match|row|cluster|duplicate))e?s\b", r"\1", headline))
    if summary["command"] == "link":
        fields = (" = ".join(dict.fromkeys(map("+".join, field["columns"]))) for field in summary["fields"])
        print(escape_unprintable(f"Linked {summary['shape']} on {', '.join(fields)}"))
    print_notes(run)
    print(f"Results are in {run.output_directory}")
    _print_next_steps(run)


def print_notes(run: "RunOutput") -> None:
    """Print the notes of `run`, and the outputs that were renamed to avoid overwriting a user's file."""
    for note in run.summary.get("notes", ()):
        print(escape_unprintable(note))
    for default_path, actual_path in run.renamed_paths.items():
        print(f"Kept your {default_path}; the new one is {actual_path}")


def print_match_explanation(terms: pd.DataFrame) -> None:
    escaped = {name: terms[name].map(escape_unprintable) for name in ("field", "left", "right")}
    terms = terms.assign(**escaped)
    print(terms.to_string(index=False, na_rep="", formatters=_EXPLANATION_FORMATTERS, max_colwidth=32))


def print_metrics(metrics: dict[str, float]) -> None:
    for name, value in metrics.items():
        print(f"{name:20} {value:.3f}")


def print_cell_metrics(evaluation: "CleaningEvaluation") -> None:
    for name, value in compute_cell_metrics(evaluation.counts.sum()).items():
        print(f"{name:20} {value:,.0f}" if name.startswith(("wrong", "right")) else f"{name:20} {value:.3f}")


def print_evaluation(evaluation: "CleaningEvaluation") -> None:
    """Print the overall metrics, then those by column and by detector."""
    counts = evaluation.counts
    print_cell_metrics(evaluation)
    if evaluation.unlabelled_counts is not None:
        metrics = compute_cell_metrics(evaluation.unlabelled_counts.sum())
        print(
            f"Without the labelled rows: detect_f1 {metrics['detect_f1']:.3f}, "
            f"repair_f1 {metrics['repair_f1']:.3f}"
        )
    by_column = counts[counts.any(axis=1)].drop(columns="claimed").astype(int)
    by_column = by_column.assign(
        precision=by_column["found"] / by_column["suspect"], recall=by_column["found"] / by_column["wrong"]
    )
    for title, table in (
        ("By column", by_column),
        ("By detector (only: wrong cells that no other detector finds)", evaluation.detector_metrics),
        ("Wrong cells that both detectors find", evaluation.detector_overlap),
    ):
        if len(table):
            escaped = table.rename(index=escape_unprintable, columns=escape_unprintable)
            print(f"\n{title}\n{escaped.to_string(float_format='{:.3f}'.format, na_rep='-')}")


def print_example_repairs(output_directory: Path) -> None:
    """Print the first repair of each error type."""
    cells = read_result_csv(resolve_output_path(output_directory, "cells.csv"))
    print()
    for cell in cells[cells["action"] == "repaired"].drop_duplicates("kind").itertuples():
        change = f"{cell.observed!r} -> {cell.suggestion!r}"
        print(f"row {cell.row}, {cell.column}: {change} (p = {cell.p_suggestion})")
        print(f"    {cell.reason}")
    print()


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that text from a table cannot send escape sequences to the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _print_column_problems(run: "RunOutput") -> None:
    """Print one line for each column with suspect cells, the most cells first. Whitespace ranks last."""
    lines = []
    for name, column in run.summary.get("columns", {}).items():
        problems = dict(column["problems"])
        whitespace_count = sum(problems.pop(WHITESPACE_KIND, {}).values())
        cell_counts = Counter({kind: sum(actions.values()) for kind, actions in problems.items()})
        entries = [
            f"{get_kind_label(kind).lower()} "
            f"({', '.join(f'{count:,} {action}' for action, count in problems[kind].items() if count)})"
            for kind, _ in cell_counts.most_common(_MAX_PRINTED_KINDS)
        ]
        other_count = sum(count for _, count in cell_counts.most_common()[_MAX_PRINTED_KINDS:])
        entries += [
            f"{label} ({count:,})"
            for label, count in (("other", other_count), ("whitespace", whitespace_count))
            if count
        ]
        if entries:
            lines.append((cell_counts.total(), whitespace_count, f"  {name}: {', '.join(entries)}"))
    for *_, line in sorted(lines, key=lambda line: line[:2], reverse=True)[:_MAX_PRINTED_COLUMNS]:
        print(escape_unprintable(line))
    if len(lines) > _MAX_PRINTED_COLUMNS:
        print(f"  and {len(lines) - _MAX_PRINTED_COLUMNS:,} more columns")


def _print_next_steps(run: "RunOutput") -> None:
    if run.summary["command"] != "score":
        report_path = run.get_path("report.html")
        print(f"See them in {report_path}, or check them with: holo review {run.output_directory}")
    if run.summary.get("offered_mappings"):
        print(f"To merge more variants, say yes in {run.get_path('mappings.csv')} and add it with --mappings")
    if run.summary.get("questions"):
        print(f"To improve the result, answer {run.get_path('questions.xlsx')} and add it with --labels")
