"""`holo.verify` and `holo verify`: judge claims as supported, refuted or unknown by a reference of facts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from holo.claims.judgments import JUDGMENTS, TRIPLE_COLUMNS, EncodedTriples, format_rules, judge_claims
from holo.claims.mining import RuleMiningSettings, mine_rules
from holo.errors import InputError, suggest_name
from holo.io.dataframes import read_frame
from holo.io.output_directory import stage_outputs
from holo.io.results import write_result_csv
from holo.io.sources import TableLocation
from holo.io.summary import RunOutput, describe_input, describe_run, write_summary
from holo.progress import StageTracker
from holo.report.page import REPORT_FILE_NAME, Report, build_report_title, render_report
from holo.settings import RunSettings
from holo.table.roles import read_trimmed_column
from holo.table.table import Table

JUDGMENTS_FILE_NAME = "judgments.csv"
_RULE_COLUMNS = ["predicate", "kind", "rule", "confidence", "support", "exceptions", "claims"]


@dataclass
class VerifySettings(RunSettings):
    verify: RuleMiningSettings = field(default_factory=RuleMiningSettings)
    """The mining of Horn rules from the reference."""


@dataclass(frozen=True)
class Verification:
    """The tables of `holo verify`. Subjects, predicates and objects are text."""

    judgments: pd.DataFrame  # one row per claim, in order
    rules: pd.DataFrame
    counts: dict[str, int]
    notes: list[str]
    title: str = "Claims"

    def report(self) -> Report:
        """Return the page of report.html. A notebook displays it inline, and `.save(path)` writes it."""
        by_predicate = pd.crosstab(self.judgments["predicate"], self.judgments["verdict"])
        by_predicate = by_predicate.reindex(columns=list(JUDGMENTS), fill_value=0).sort_values(
            "refuted", ascending=False
        )
        return render_report("claims.html", lambda _: {"result": self, "by_predicate": by_predicate})


def verify(
    claims: Any,
    reference: Any,
    *,
    subject: str = "subject",
    predicate: str = "predicate",
    object: str = "object",
    min_confidence: float | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Verification:
    """Judge each row of `claims` by the facts in `reference`, and by the rules that hold among those facts.

    `subject`, `predicate` and `object` are column names. A table that lacks one may use the default name.
    """
    overrides = {"verify.min_confidence": min_confidence, "seed": seed}
    run_settings = VerifySettings().with_overrides(
        {**(settings or {}), **{name: value for name, value in overrides.items() if value is not None}}
    )
    tables = read_frame(claims).table, read_frame(reference).table
    return _verify_claims(*tables, (subject, predicate, object), run_settings, StageTracker(progress))


def run_verify(
    claim_location: TableLocation,
    reference_location: TableLocation,
    columns: Sequence[str],
    output_directory: Path,
    settings: VerifySettings,
    stages: StageTracker,
) -> RunOutput:
    with stages.time_stage("read"):
        claims, reference = claim_location.read_source(), reference_location.read_source()
    with stage_outputs(output_directory, [], [*claim_location.files, *reference_location.files]) as staging:
        result = _verify_claims(claims.table, reference.table, columns, settings, stages)
        with stages.time_stage("write"):
            write_result_csv(result.judgments, staging / JUDGMENTS_FILE_NAME)
            write_result_csv(result.rules, staging / "horn_rules.csv")
            report = replace(result, title=build_report_title(claim_location, claims)).report()
            (staging / REPORT_FILE_NAME).write_bytes(report.to_bytes())
        summary = {
            "command": "verify",
            "input": describe_input(claim_location, claims),
            "right_input": describe_input(reference_location, reference),
            "counts": result.counts,
            "notes": result.notes,
            **describe_run(settings.to_flat_dict(), stages),
        }
        write_summary(staging.path, summary)
    return RunOutput(output_directory, summary, staging.renamed_paths)


def _verify_claims(
    claim_table: Table,
    reference_table: Table,
    columns: Sequence[str],
    settings: VerifySettings,
    stages: StageTracker,
) -> Verification:
    if len(set(columns)) < len(TRIPLE_COLUMNS):
        raise InputError(
            "The subject, the predicate and the object need a column each. Name three different ones."
        )
    if settings.verify.folds < 2:
        raise InputError(f"The setting verify.folds must be at least 2, not {settings.verify.folds}.")
    claims, reference = (
        _read_triples(claim_table, columns, "claims have"),
        _read_triples(reference_table, columns, "reference has"),
    )
    reference = reference[(reference != "").all(axis=1)]
    if reference.empty:
        raise InputError(
            "The reference has no row with a subject, a predicate and an object. Give a table of facts."
        )
    with stages.time_stage("mine"):
        triples = EncodedTriples.from_frames(reference, claims)
        predicates = np.unique(triples.claims[1, triples.is_listed[1]])
        rules = mine_rules(triples.graph, triples.facts, predicates, settings.verify, settings.seed)
        rules["rule"] = pd.array(format_rules(rules, triples.predicate_names), str)
    with stages.time_stage("judge"):
        judgments = pd.concat([claims, judge_claims(triples, rules)], axis=1).reset_index(names="row")
    rule_table = rules.assign(
        predicate=triples.predicate_names[rules["predicate"]],
        kind=np.where(rules["is_positive"], "positive", "negative"),
        claims=judgments["rule"].value_counts().reindex(rules["rule"], fill_value=0).to_numpy(),
    )
    counts = {
        "claims": len(claims),
        **{name: int((judgments["verdict"] == name).sum()) for name in JUDGMENTS},
    }
    counts |= {"facts": triples.facts.shape[1], "rules": len(rules)}
    notes = []
    if blank_count := len(reference_table) - len(reference):
        notes.append(f"Left out {blank_count:,} rows of the reference that have a blank cell")
    if unlisted_names := [name for name in claims["predicate"][~triples.is_listed[1]].unique() if name]:
        hint = suggest_name(unlisted_names[0], reference["predicate"].unique())
        notes.append(
            f"Predicates not in the reference: {len(unlisted_names):,}, such as {unlisted_names[0]!r}. {hint}"
        )
    if len(predicates) and rules.empty:
        notes.append(
            "No rule reaches the minimum confidence. A rule needs about ten facts without an exception."
        )
    return Verification(judgments.round(4), rule_table[_RULE_COLUMNS].round(4), counts, notes)


def _read_triples(table: Table, columns: Sequence[str], description: str) -> pd.DataFrame:
    triples = {}
    for role, name in zip(TRIPLE_COLUMNS, columns, strict=True):
        if (cells := read_trimmed_column(table, name, role)) is None:
            hint = suggest_name(name, table.column_names)
            raise InputError(f"The {description} no column {name!r}. Name the {role}'s with --{role}. {hint}")
        triples[role] = cells
    return pd.DataFrame(triples, dtype=str)
