"""`holo.check` and the `check` command: list the rows of a table that violate rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from holo.errors import InputError
from holo.io.columns import ColumnNames, ColumnOptions
from holo.io.output_directory import stage_outputs
from holo.io.read_options import apply_encoding_argument
from holo.io.results import write_result_csv
from holo.io.sources import TableLocation
from holo.io.summary import MODEL_FILE, RunOutput, describe_input, finish_run
from holo.progress import StageTracker
from holo.rules.constants import check_constant_spellings
from holo.rules.constraints import (
    Constraint,
    InclusionDependency,
    MatchingDependency,
    MinRowCount,
    TemporalDependency,
)
from holo.rules.frames import TableReader
from holo.rules.inclusion import find_orphan_rows
from holo.rules.parser import RulesInput, load_rules
from holo.rules.related import RelatedInput, RelatedTables
from holo.rules.rule import Rule, RuleSet, Tolerance
from holo.rules.temporal import build_temporal_counter
from holo.rules.vertex_cover import find_exception_rows
from holo.rules.violations import ViolationCounter, find_first_conflicts
from holo.settings import RunSettings
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table
from holo.table.vocabulary import build_vocabulary
from holo.tensor_ops import resolve_device

_MAX_VALUE_LENGTH = 60  # characters of each value in violations.csv
_NO_TOLERANCE = Tolerance.from_text("0")

VIOLATION_DTYPES = {"row": int, "rule": str, "violations": int, "exception": bool, "partner_row": int}
VIOLATION_DTYPES |= {"values": str, "partner_values": str}
RULE_SUMMARY_DTYPES = {
    "rule": str,
    "violations": int,
    "rows": int,
    "exceptions": int,
    "allowed": int,
    "passed": bool,
}


@dataclass
class CheckSettings(RunSettings):
    tolerance: str = "0"
    """Exceptions allowed for rules without a `tolerate` clause: a row count such as 5, or a percentage of the
    rows such as 0.5%."""
    declared_keys: bool = True
    """If the table is in a database, also check the foreign keys that are declared for it."""


@dataclass(frozen=True, repr=False)
class Check:
    """The result of `check`. It is truthy if every rule passed."""

    violations: pd.DataFrame  # one line per row and violated rule, as in violations.csv
    rules: pd.DataFrame  # one line per rule
    row_count: int  # non-empty rows

    @property
    def passed(self) -> bool:
        return bool(self.rules["passed"].all())

    @property
    def counts(self) -> dict[str, int]:
        return {
            "rows": self.row_count,
            "rules": len(self.rules),
            "failed_rules": int((~self.rules["passed"]).sum()),
            "violating_rows": self.violations["row"].nunique(),
        }

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        counts = ", ".join(f"{name}={count}" for name, count in self.counts.items())
        return f"Check(passed={self.passed}, {counts})"


@apply_encoding_argument
def check(
    frame: Any,
    rules: RulesInput,
    *,
    related: RelatedInput = None,
    key: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    tolerance: int | str = 0,
    device: str = "auto",
    encoding: str | None = None,
) -> Check:
    """List the rule violations in a pandas or Polars frame, an Arrow table or a NumPy array.

    `related` maps the names that `references` rules use to frames, paths or database URLs. `tolerance` is the
    number of exceptions allowed for a rule without a `tolerate` clause: a row count, or a percentage such as
    "0.5%".
    """
    settings = CheckSettings().with_overrides({"tolerance": tolerance, "device": device})
    return check_table(
        TableReader(frame),
        rules,
        RelatedTables(related),
        ColumnOptions.from_arguments(key, types=types),
        settings,
        StageTracker(),
    )


def run_check(
    location: TableLocation,
    output_directory: Path,
    rules: Sequence[Path],
    related: RelatedTables,
    columns: ColumnOptions,
    settings: CheckSettings,
    stages: StageTracker,
) -> RunOutput:
    """Check the table at `location`, and write violations.csv and summary.json."""
    with stages.time_stage("read"):
        source = location.read_source()
        related.attach_database(location, source, settings.declared_keys)
    # A check must not overwrite a model, or the result directory that holds its table or rules.
    with stage_outputs(
        output_directory, [], [*rules, *location.files, *related.files, output_directory / MODEL_FILE]
    ) as staging_directory:
        result = check_table(TableReader(source.table), rules, related, columns, settings, stages)
        with stages.time_stage("write"):
            write_result_csv(result.violations, staging_directory / "violations.csv")
        summary = {
            "command": "check",
            "input": describe_input(location, source),
            "passed": result.passed,
            "counts": result.counts,
            "rules": result.rules.to_dict("records"),
            "notes": related.notes,
        }
        return finish_run(staging_directory, output_directory, summary, settings, stages)


def check_table(
    table: TableReader,
    rules: RulesInput,
    related: RelatedTables,
    columns: ColumnOptions,
    settings: CheckSettings,
    stages: StageTracker,
) -> Check:
    default_tolerance = Tolerance.from_text(settings.tolerance)
    rule_set = related.add_declared_keys(load_rules(rules, table.column_names))
    if not rule_set.all_rules:
        raise InputError(
            "There is no rule to check: comments and `off` lines are not rules. Pass at least one with "
            "--rules, such as `zip -> city`. `holo discover` proposes some."
        )
    for name in (*columns.key_columns, *columns.types):
        table.header.get_column_index(name)
    with stages.time_stage("encode"):
        checker = _TableChecker(table, rule_set, related, columns.types, resolve_device(settings.device))
    all_rules, row_count = rule_set.all_rules, len(checker.row_indices)
    if not row_count and not any(isinstance(rule, MinRowCount) for rule in all_rules):
        all_rules = (*all_rules, MinRowCount(1))  # every other rule holds vacuously
    violation_frames, summaries = [], []
    with stages.time_stage("check"):
        for rule in stages.track_progress("rules", all_rules):
            if isinstance(rule, MinRowCount):
                missing_count = max(rule.row_count - row_count, 0)
                allowed_count = rule_set.tolerances.get(rule, _NO_TOLERANCE).get_max_exceptions(
                    rule.row_count
                )
                counts = missing_count, 0, missing_count, allowed_count
            else:
                violating_rows = checker.list_violating_rows(rule)
                is_pairwise = (
                    rule.is_pairwise if isinstance(rule, Rule) else not isinstance(rule, InclusionDependency)
                )
                counts = (
                    int(violating_rows["violations"].sum()) // (1 + is_pairwise),
                    len(violating_rows),
                    int(violating_rows["exception"].sum()),
                    rule_set.tolerances.get(rule, default_tolerance).get_max_exceptions(row_count),
                )
                violation_frames.append(violating_rows)
            summaries.append((rule.text, *counts, counts[2] <= counts[3]))
    violations = pd.concat(
        violation_frames or [pd.DataFrame(columns=list(VIOLATION_DTYPES)).astype(VIOLATION_DTYPES)],
        ignore_index=True,
    )
    rule_summary = pd.DataFrame(summaries, columns=list(RULE_SUMMARY_DTYPES)).astype(RULE_SUMMARY_DTYPES)
    return Check(
        add_key_columns(violations, table.read_columns(columns.key_columns), columns.key_columns),
        rule_summary,
        row_count,
    )


class _TableChecker:
    """Lists the violations of each rule of `rule_set`. Invalid rules fail in the constructor."""

    def __init__(
        self,
        table: TableReader,
        rule_set: RuleSet,
        related: RelatedTables,
        types: Mapping[str, str],
        device: torch.device,
    ) -> None:
        self.table, self.related, self.types, self.device = table, related, types, device
        self.row_indices = table.find_non_empty_rows()
        for rule in rule_set.all_rules:
            table.check_readable_columns(rule.columns)
            if not isinstance(rule, MinRowCount):
                check_constant_spellings(
                    rule.text, rule.predicates if isinstance(rule, Rule) else rule.conditions, table
                )
            if isinstance(rule, InclusionDependency):
                check_constant_spellings(rule.text, rule.parent_conditions, related.open_parent(rule))
        rule_columns = [
            name for name in table.column_names if any(name in rule.columns for rule in rule_set.rules)
        ]
        self._counters = {}
        if rule_columns:
            vocabulary, all_codes = build_vocabulary(table.read_columns(rule_columns), types)
            self._codes = torch.as_tensor(all_codes[self.row_indices], device=device)
            self._counters = {rule: ViolationCounter(rule, vocabulary, device) for rule in rule_set.rules}

    def list_violating_rows(
        self, rule: Rule | InclusionDependency | TemporalDependency | MatchingDependency
    ) -> pd.DataFrame:
        if isinstance(rule, InclusionDependency):
            rows = find_orphan_rows(rule, self.table, self.related.open_parent(rule), self.types)
            ones = np.ones_like(rows)
            return _build_violation_frame(
                rule, self.table.read_columns(rule.columns, rows), rows, ones, ones, -ones
            )
        table = self.table.read_columns(rule.columns)
        if isinstance(rule, Rule):
            return list_violating_rows(self._counters[rule], table, self.row_indices, self._codes)
        if isinstance(rule, TemporalDependency):
            counter, codes = build_temporal_counter(rule, table, self.types, self.device)
        else:
            from holo.rules.similarity import build_matching_counter  # loads SciPy

            counter, codes = build_matching_counter(rule, table, self.types, self.device)
        return list_violating_rows(counter, table, np.arange(len(table)), codes, rule)


def list_violating_rows(
    counter: ViolationCounter,
    table: Table,
    row_indices: np.ndarray,
    codes: Tensor,
    constraint: Constraint | None = None,
) -> pd.DataFrame:
    """Return one line per row that violates `counter.rule`, with the columns of `VIOLATION_DTYPES`.

    `codes` is `[rows, columns]`, and `row_indices` gives the index of each of its rows in `table`.
    `partner_row` is the first conflicting row, or -1. `constraint` is what the rule implements, if anything.
    """
    counts = counter.count_table_violations(codes)
    is_violating = counts > 0
    codes, counts = codes[is_violating], counts[is_violating]
    rule, row_indices = constraint or counter.rule, row_indices[is_violating.cpu().numpy()]
    return _build_violation_frame(
        rule,
        TableReader(table).read_columns(rule.columns, row_indices),
        row_indices,
        counts.cpu().numpy(),
        find_exception_rows(counter, codes).cpu().numpy(),
        find_first_conflicts(counter, codes, counts).cpu().numpy(),
    )


def _build_violation_frame(
    rule: Rule | Constraint,
    table: Table,
    row_indices: np.ndarray,
    counts: np.ndarray,
    is_exception: np.ndarray,
    partners: np.ndarray,
) -> pd.DataFrame:
    """`table` and the arrays have one entry per violating row. `partners` indexes them, or is -1."""
    values = _format_row_values(table)
    columns = {
        "row": row_indices,
        "rule": rule.text,
        "violations": counts,
        "exception": is_exception,
        "partner_row": np.where(partners < 0, -1, row_indices[partners]),
        "values": values.to_pandas(),
        "partner_values": values.take(pa.array(partners, mask=partners < 0)).fill_null("").to_pandas(),
    }
    return pd.DataFrame(columns).astype(VIOLATION_DTYPES)


def _format_row_values(table: Table) -> pa.Array:
    """Format each row as in `zip=60608; city=Chicago`."""
    parts: list[Any] = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        label = f"; {name}=" if parts else f"{name}="
        parts += [
            pa.scalar(label, TEXT_TYPE),
            pc.utf8_slice_codeunits(column, 0, _MAX_VALUE_LENGTH),
        ]
    return pc.binary_join_element_wise(*parts, pa.scalar("", TEXT_TYPE))


def add_key_columns(violations: pd.DataFrame, table: Table, key_columns: Sequence[str]) -> pd.DataFrame:
    """Insert the key values after `row` and `partner_row`, in place. A `partner_row` of -1 becomes null."""
    violations["partner_row"] = violations["partner_row"].astype("Int64").mask(violations["partner_row"] < 0)
    for prefix in ("", "partner_"):
        row_indices = pa.array(violations[f"{prefix}row"])
        for key in reversed(key_columns):
            name, values = prefix + key, table.get_column(key).take(row_indices).fill_null("").to_pandas()
            while name in violations:
                name = f"key_{name}"
            violations.insert(violations.columns.get_loc(f"{prefix}row") + 1, name, values)
    return violations
