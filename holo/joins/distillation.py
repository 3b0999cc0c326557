"""Entry points that learn match rules for one table or two, from the matcher's result or from labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from holo.errors import InputError
from holo.io.columns import ColumnNames, ColumnOptions
from holo.io.dataframes import label_to_column_name, read_frame
from holo.io.output_directory import stage_outputs
from holo.io.read_options import apply_encoding_argument
from holo.io.sources import TableLocation
from holo.io.summary import RunOutput, describe_input, describe_run, write_summary
from holo.joins.parser import format_clause, format_condition
from holo.joins.rule_learning import MatchRuleLearner, MatchRules, RuleSearchSettings
from holo.joins.scores import JoinTables
from holo.matching.field_mapping import FieldMapping
from holo.matching.pipeline import match_tables
from holo.matching.settings import MatchSettings
from holo.progress import StageTracker
from holo.supervision.pair_labels import read_pair_labels
from holo.table.table import Table

MATCH_RULES_FILENAME = "match_rules.txt"


@dataclass
class DistilSettings(MatchSettings):
    labels_only: bool = False
    """Learn from the labels without the matcher. Metrics are then computed on them and are optimistic."""
    rules: RuleSearchSettings = field(default_factory=RuleSearchSettings)
    """Settings of the rule search."""


@dataclass(frozen=True)
class Distilled:
    """Learned match rules."""

    on: str  # the condition, for `holo.join`
    clauses: pd.DataFrame  # clause, and the cumulative precision, recall and f1
    against: str  # the ground truth of the metrics
    notes: list[str]

    def to_text(self) -> str:
        lines = [f"# Match rules. Each line's figures count it with those above it, against {self.against}."]
        for index, row in enumerate(self.clauses.itertuples()):
            metrics = f"precision {row.precision:.3f}, recall {row.recall:.3f}, F1 {row.f1:.3f}"
            lines.append(f"{'or' if index else '  '} {row.clause}  # {metrics}")
        return "\n".join(lines) + "\n"


@apply_encoding_argument
def distil(
    left: Any,
    right: Any = None,
    labels: Any = None,
    *,
    clauses: int | None = None,
    labels_only: bool | None = None,
    key: ColumnNames = (),
    ignore: ColumnNames = (),
    align: Mapping[Any, Any] | None = None,
    seed: int | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    encoding: str | None = None,
) -> Distilled:
    """Learn a short condition that approximates `holo.dedupe` on one table, or `holo.link` on two."""
    argument_overrides = {
        "rules.clauses": clauses,
        "labels_only": labels_only,
        "seed": seed,
        "device": device,
    }
    overrides = {name: value for name, value in argument_overrides.items() if value is not None}
    distil_settings = DistilSettings().with_overrides({**(settings or {}), **overrides})
    tables = [read_frame(frame).table for frame in (left, right) if frame is not None]
    alignment = {
        label_to_column_name(left_name): label_to_column_name(right_name)
        for left_name, right_name in (align or {}).items()
    }
    return _distil_tables(
        tables,
        labels,
        ColumnOptions.from_arguments(key, ignore),
        alignment,
        distil_settings,
        StageTracker(progress),
    )


def run_distil(
    locations: Sequence[TableLocation],
    output_directory: Path,
    labels: Sequence[Path],
    columns: ColumnOptions,
    align: Mapping[str, str],
    settings: DistilSettings,
    stages: StageTracker,
) -> RunOutput:
    """Learn match rules for the tables at `locations`, and write them and a summary."""
    with stages.time_stage("read"):
        sources = [location.read_source() for location in locations]
    # The labels may be the questions file of an earlier result in this directory, so protect them.
    with stage_outputs(
        output_directory, [], [*labels, *(path for location in locations for path in location.files)]
    ) as staging:
        distilled = _distil_tables(
            [source.table for source in sources], list(labels), columns, align, settings, stages
        )
        (staging / MATCH_RULES_FILENAME).write_text(distilled.to_text(), encoding="utf-8")
        summary = {
            "command": "distil",
            **dict(zip(("input", "right_input"), map(describe_input, locations, sources), strict=False)),
            "on": distilled.on,
            "against": distilled.against,
            "clauses": distilled.clauses.to_dict("records"),
            "counts": {"clauses": len(distilled.clauses)},
            "notes": distilled.notes,
            **describe_run(settings.to_flat_dict(), stages),
        }
        write_summary(staging.path, summary)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def _distil_tables(
    tables: Sequence[Table],
    labels: Any,
    columns: ColumnOptions,
    align: Mapping[str, str],
    settings: DistilSettings,
    stages: StageTracker,
) -> Distilled:
    join_tables = JoinTables(tables[0], tables[1] if tables[1:] else None)

    def create_learner(field_mapping: FieldMapping) -> MatchRuleLearner:
        fields = [(groups[0], groups[-1]) for groups in field_mapping.column_groups]
        return MatchRuleLearner(join_tables, fields, settings.rules, settings.seed)

    if settings.labels_only:
        field_mapping, notes = FieldMapping.from_tables(tables, columns, align)
        pair_labels = read_pair_labels(labels, tables, columns.key_columns)
        if not pair_labels.is_match.any():
            raise InputError("No pair is labelled yes. Pass --labels with at least one match.")
        with stages.time_stage("distil"):
            rules = create_learner(field_mapping).learn_from_labels(
                (pair_labels.left_rows, pair_labels.right_rows), pair_labels.is_match
            )
        return _build_result(rules, "the labelled pairs", notes + pair_labels.notes)

    result = match_tables(tables, columns, settings, stages, labels, align)
    with stages.time_stage("distil"):
        rule_learner, candidates = (
            create_learner(result.field_mapping),
            result.to_row_indices(result.fit.pairs),
        )
        if result.is_linkage:
            rules = rule_learner.learn_from_matches(
                result.to_row_indices(result.fit.pairs[result.decision.is_match]), candidates
            )
        else:
            rules = rule_learner.learn_from_clusters(result.cluster_ids.cpu().numpy(), candidates)
    return _build_result(rules, "the matcher's result", result.notes)


def _build_result(rules: MatchRules, against: str, notes: list[str]) -> Distilled:
    clauses = pd.DataFrame(rules.metrics)
    clauses.insert(0, "clause", list(map(format_clause, rules.condition.clauses)))
    return Distilled(format_condition(rules.condition), clauses, against, notes)
