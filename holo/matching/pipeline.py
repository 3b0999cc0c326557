"""Run the matching stages on one table (deduplication) or two (linkage)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from holo.errors import InputError
from holo.io.columns import ColumnOptions
from holo.matching.active_learning import BudgetedLabeling, select_pairs_by_committee
from holo.matching.checkpoint import MatchCheckpoint
from holo.matching.clustering import LABEL_LOGIT, MatchDecision, decide_matches
from holo.matching.constraints import MatchConstraints, MatchRule, parse_match_rules
from holo.matching.diagnostics import (
    NearTwins,
    build_event_notes,
    build_twin_notes,
    describe_roles,
    find_near_twins,
)
from holo.matching.field_mapping import FieldMapping
from holo.matching.fitting import MatcherFit
from holo.matching.records import (
    CPU,
    NO_CLUSTER,
    MatchLabels,
    RecordPairs,
    Records,
    pack_unordered_pairs,
    select_rows,
)
from holo.matching.scorers import fit_matcher, register_components
from holo.matching.settings import MatchSettings
from holo.matching.survivorship import parse_keep_rules
from holo.progress import StageTracker
from holo.supervision.pair_labels import PAIR_SIDES, PairLabels, read_pair_labels, select_present_keys
from holo.table.table import Table
from holo.tensor_ops import arange_like, factorize_keys, find_nonzero, map_parallel, resolve_device

_MIN_LISTED_PROBABILITY = 0.1  # of a non-matching pair in pairs.csv
_MIN_UNMATCHED_FRACTION = 0.1  # lower bound on the left rows available to a new row, in its prior


@dataclass(frozen=True)
class MatchingResult:
    tables: tuple[Table, ...]
    field_mapping: FieldMapping
    column_options: ColumnOptions
    settings: MatchSettings
    fit: MatcherFit
    labels: MatchLabels
    decision: MatchDecision
    input_notes: list[str]
    constraints: MatchConstraints
    encoded_columns: Mapping[
        str, pa.DictionaryArray
    ]  # those of the first table that are a field on their own
    budgeted_labeling: BudgetedLabeling | None = None  # None unless `asking.budget` is set

    @property
    def is_linkage(self) -> bool:
        return len(self.tables) > 1

    @cached_property
    def cluster_ids(self) -> torch.Tensor:
        """The cluster of each record, numbered from 0 in order of first appearance."""
        return factorize_keys(self.decision.clusters)[1]

    @cached_property
    def clusters(self) -> pd.DataFrame:
        rows = np.arange(len(self.tables[0]))
        frame = pd.DataFrame({"row": rows, "cluster": self.cluster_ids.cpu().numpy()[rows]})
        return add_key_columns(frame, self.tables[0], self.column_options.key_columns, rows)

    @cached_property
    def matches(self) -> pd.DataFrame:
        return self.build_pair_frame(find_nonzero(self.decision.is_match))

    @cached_property
    def pairs(self) -> pd.DataFrame:
        """The candidate pairs that match or have at least `_MIN_LISTED_PROBABILITY`."""
        pair_indices = find_nonzero(
            self.decision.is_match | (self.decision.probabilities >= _MIN_LISTED_PROBABILITY)
        )
        frame = self.build_pair_frame(pair_indices)
        frame.insert(3, "matched", self.decision.is_match[pair_indices].cpu().numpy())
        return frame

    @cached_property
    def near_twins(self) -> NearTwins:
        return find_near_twins(self.fit, self.decision)

    @cached_property
    def near_twin_frame(self) -> pd.DataFrame:
        """The pairs that would match but for a different value in `column`, most similar first."""
        order = self.near_twins.logits.argsort(descending=True, stable=True)
        frame = self.build_pair_frame(self.near_twins.pair_indices[order])
        names = np.array([column.field.name for column in self.fit.records.encoded_fields], object)
        frame.insert(3, "column", pd.array(names[self.near_twins.field_indices[order].cpu().numpy()], "str"))
        return frame

    @cached_property
    def roles(self) -> list[str]:
        return describe_roles(self.fit, self.near_twins)

    @cached_property
    def notes(self) -> list[str]:
        """Messages about the input, and about decisions that the user may want to reverse."""
        fit, decision = self.fit, self.decision
        notes = (
            self.input_notes
            + build_twin_notes(fit, self.near_twins)
            + build_event_notes(fit, decision.clusters)
        )
        if (
            suppressed_count := _count_suppressed_matches(fit, decision)
        ) and self.settings.deciding.shape == "auto":
            notes.append(
                f"Strong candidates left out, as a row has a better partner: {suppressed_count:,}. "
                "--shape many-to-many keeps them."
            )
        if overruled_count := int((self.constraints.is_required(fit.pairs) & ~decision.is_match).sum()):
            notes.append(
                f"Must-match pairs that a never-match rule or a label keeps apart: {overruled_count:,}"
            )
        if len(fit.pairs) and not decision.is_match.any() and not len(self.near_twins.pair_indices):
            notes.append(
                "No pair agrees more than unrelated rows do by chance. If you expect matches, answer the "
                "questions, which are the closest pairs, or --ignore the columns that describe only a row."
            )
        return notes

    @cached_property
    def questions(self) -> np.ndarray:
        """The row indices of the pairs to label, `[questions, 2]`, in descending order of utility."""
        selection_settings = self.settings.asking
        if self.budgeted_labeling:
            selected_pairs = self.budgeted_labeling.select_questions(
                selection_settings.questions, selection_settings.budget
            )
        else:
            selected_pairs = select_pairs_by_committee(
                self.fit, self.decision, self.near_twins, self.labels, selection_settings, self.settings.seed
            )
        return np.stack(self.to_row_indices(selected_pairs), 1)

    @cached_property
    def counts(self) -> dict[str, int]:
        pair_counts = {"candidates": len(self.fit.pairs), "labels": len(self.labels.pairs)}
        if self.is_linkage:
            counts = {f"{side}_rows": len(table) for side, table in zip(PAIR_SIDES, self.tables, strict=True)}
            matched_counts = {f"{side}_matched": self.matches[f"{side}_row"].nunique() for side in PAIR_SIDES}
            return counts | {"matches": len(self.matches)} | matched_counts | pair_counts
        cluster_sizes = torch.bincount(self.cluster_ids)
        row_count = len(self.cluster_ids)
        max_cluster_size = int(cluster_sizes.max()) if len(cluster_sizes) else 0
        counts = {
            "rows": row_count,
            "clusters": len(cluster_sizes),
            "duplicates": row_count - len(cluster_sizes),
        }
        return counts | {"largest_cluster": max_cluster_size} | pair_counts

    @cached_property
    def checkpoint(self) -> MatchCheckpoint:
        records, model, clusters = self.fit.records, self.fit.model, self.cluster_ids
        new_record_prior = model.field_weights.prior_log_odds
        if records.right_offset is not None:
            clusters = arange_like(clusters).masked_fill(
                arange_like(clusters) >= records.right_offset, NO_CLUSTER
            )
            unavailable_fraction = (
                self.counts["left_matched"]
                / max(records.right_offset, 1)
                * (1 - model.cardinality.extra_match_factors[0])
            )
            new_record_prior += math.log(max(1 - unavailable_fraction, _MIN_UNMATCHED_FRACTION))
        return MatchCheckpoint(
            records,
            model,
            clusters,
            self.field_mapping,
            self.column_options,
            self.settings,
            new_record_prior,
            self.constraints,
        )

    def to_row_indices(self, pairs: RecordPairs) -> tuple[np.ndarray, np.ndarray]:
        """Convert record indices to row indices of the left and right tables."""
        return pairs.left.cpu().numpy(), pairs.right.cpu().numpy() - (self.fit.records.right_offset or 0)

    def build_pair_frame(self, pair_indices: torch.Tensor | slice, include_keys: bool = True) -> pd.DataFrame:
        """Return the rows and probabilities of the candidate pairs at `pair_indices`."""
        left, right = self.to_row_indices(self.fit.pairs[pair_indices])
        probabilities = (
            select_rows(pair_indices, self.decision.logits)[0].sigmoid().double().cpu().numpy().round(4)
        )
        frame = pd.DataFrame({"left_row": left, "right_row": right, "probability": probabilities})
        for side, table, rows in (("left_", self.tables[0], left), ("right_", self.tables[-1], right)):
            frame = add_key_columns(
                frame, table, self.column_options.key_columns if include_keys else (), rows, side
            )
        return frame


def add_key_columns(
    frame: pd.DataFrame, table: Table, keys: Sequence[str], rows: np.ndarray, prefix: str = ""
) -> pd.DataFrame:
    """Add the `keys` of `table` at `rows` to `frame` in place, and return it."""
    for key in select_present_keys(table, keys):
        name = f"{prefix}key_{key}" if prefix + key in frame else prefix + key
        frame[name] = pd.array(table.get_column(key).take(rows), "string[pyarrow]")
    return frame


def match_tables(
    tables: Sequence[Table],
    column_options: ColumnOptions,
    settings: MatchSettings,
    stages: StageTracker,
    labels: Any = None,
    align: Mapping[str, str] | None = None,
    rules_text: str = "",
) -> MatchingResult:
    """Deduplicate one table, or link two."""
    device = resolve_device(settings.device)
    if len(tables) == 1 and settings.deciding.shape != "auto":
        raise InputError("Only a link of two tables has a shape. Leave deciding.shape at auto.")
    if len(tables) > 1 and settings.deciding.keep:
        raise InputError("Only dedupe merges records. Leave deciding.keep empty for a link.")
    parse_keep_rules(settings.deciding.keep, tables[0], column_options.source_column)  # fail before the fit
    rules = parse_match_rules(rules_text)
    if column_options.source_column is not None:
        rules.append(MatchRule(False, (column_options.source_column,)))
    comparison_names = register_components(settings.weighing.custom)
    with stages.time_stage("encode"):
        field_mapping, notes = FieldMapping.from_tables(tables, column_options, align or {})
        pair_labels = read_pair_labels(labels, tables, column_options.key_columns)
        field_values = [
            list(
                map_parallel(pa.Array.dictionary_encode, field_mapping.extract_field_values(table, side), CPU)
            )
            for side, table in enumerate(tables)
        ]
        fields = field_mapping.infer_fields(tables, column_options.types, comparison_names)
        records, constraints = (
            Records.from_tables(fields, field_values, device),
            MatchConstraints(tuple(rules), {}),
        )
        for side, table in enumerate(tables):
            constraints = constraints.append_table(table, side, field_mapping, fields, device)
    match_labels = _to_match_labels(pair_labels, records)
    fit = fit_matcher(records, match_labels, constraints, settings, stages)
    notes, budgeted_labeling = notes + pair_labels.notes, None
    with stages.time_stage("decide"):
        if settings.asking.budget:
            fit, budgeted_labeling = BudgetedLabeling.from_labels(fit, match_labels, constraints, settings)
            decision = budgeted_labeling.decision
            notes = notes + budgeted_labeling.build_notes(settings.asking.budget)
        else:
            fit, decision = decide_matches(fit, match_labels, constraints, settings)
    return MatchingResult(
        tuple(tables),
        field_mapping,
        column_options,
        settings,
        fit,
        match_labels,
        decision,
        notes,
        constraints,
        {
            groups[0][0]: cells
            for groups, cells in zip(field_mapping.column_groups, field_values[0], strict=True)
            if len(groups[0]) == 1
        },
        budgeted_labeling,
    )


def cluster_rows(table: Table, seed: int, device: str, stages: StageTracker) -> np.ndarray:
    """Return the cluster of each row of a table without keys, using the default settings."""
    settings = MatchSettings(seed, device)
    return match_tables([table], ColumnOptions(), settings, stages).cluster_ids.cpu().numpy()


def _count_suppressed_matches(fit: MatcherFit, decision: MatchDecision) -> int:
    """Count the pairs that the cardinality constraint rejects although they reach the median match logit."""
    if fit.records.right_offset is None or not decision.is_match.any():
        return 0
    is_strong = fit.logits >= fit.logits[decision.is_match].median()
    return int((is_strong & ~decision.is_match & (decision.logits > -LABEL_LOGIT)).sum())


def _to_match_labels(pair_labels: PairLabels, records: Records) -> MatchLabels:
    """Convert labels on table rows to labels on sorted record pairs."""
    left, right, is_match = (
        torch.tensor(array, device=records.device)
        for array in (pair_labels.left_rows, pair_labels.right_rows, pair_labels.is_match)
    )
    right = right + (records.right_offset or 0)
    return MatchLabels(
        RecordPairs.from_indices(left, right), is_match[pack_unordered_pairs(left, right).argsort()]
    )
