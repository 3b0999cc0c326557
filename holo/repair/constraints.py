"""The part of a cleaning model that applies foreign keys, temporal dependencies and matching dependencies.

It acts twice. Before the fit, it adds context columns from parent tables and from similar rows.
After the decision, it overrides the cells that a parent table or a history judges better.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.discovery.foreign_keys import find_new_foreign_keys
from holo.discovery.histories import find_changing_columns
from holo.errors import InputError, suggest_name
from holo.inference.model import CleaningModel
from holo.inference.predictions import CellPredictions
from holo.io.columns import ColumnOptions
from holo.repair.constraint_hyperparameters import ConstraintHyperparameters
from holo.repair.decision import DecisionSettings
from holo.repair.orphans import revise_referencing_cells
from holo.repair.related import ForeignKeyModel
from holo.repair.revisions import CELL_KEY, EXPLICIT_KINDS, DecidedRows, RevisedCells, exclude_cells
from holo.repair.similar_rows import SimilarRowModel
from holo.repair.temporal import HistoryAnalysis, HistoryModel
from holo.rules.constraints import (
    Duration,
    InclusionDependency,
    MatchingDependency,
    MinRowCount,
    TemporalDependency,
)
from holo.rules.related import RelatedTables
from holo.rules.rule import FunctionalDependency, RuleSet, build_dependency_rule
from holo.rules.temporal import infer_time_format
from holo.supervision.preprocessing import PreprocessedTable, Supervision
from holo.table.chunked_table import ChunkedTable
from holo.table.code_table import CodeTable
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary


@dataclass
class ConstraintSettings:
    declared_keys: bool = True
    """If the table is in a database, use the foreign keys that are declared for it."""
    discover_histories: bool = True
    """Search a table with a date column for columns that change over time, such as addresses and prices."""
    hyperparameters: ConstraintHyperparameters = field(default_factory=ConstraintHyperparameters)
    """The hyperparameters of foreign keys and of histories."""


@dataclass(frozen=True)
class TableEvidence:
    """What judging a chunk of a table needs to know about its other rows. It is not stored."""

    orphan_counts: list[pd.Series]  # by foreign key
    analyses: list[HistoryAnalysis]  # by history; empty if each chunk is analyzed by itself
    first_index: int = 0  # of the chunk, among the encoded rows of the table


@dataclass(frozen=True)
class ConstraintModel:
    foreign_keys: list[ForeignKeyModel] = field(default_factory=list)
    similar_rows: list[SimilarRowModel] = field(default_factory=list)
    histories: list[HistoryModel] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)  # the explicit column types
    learned_lines: list[str] = field(default_factory=list)  # for rules.txt
    notes: list[str] = field(default_factory=list)  # about the fit
    current_parents: tuple[str, ...] = ()  # those that `with_related` last replaced

    @classmethod
    def from_table(
        cls,
        table: ChunkedTable,
        rules: RuleSet,
        related: RelatedTables,
        columns: ColumnOptions,
        settings: ConstraintSettings,
    ) -> Self:
        """Fit the foreign keys and the matching dependencies. `table` has the modelled columns."""
        params, notes, lines = settings.hyperparameters, list(related.notes), []
        types = columns.types
        constraints = [rule for rule in rules.constraints if set(rule.columns) <= set(table.column_names)]
        if related.names:
            mined_rules, key_notes = find_new_foreign_keys(table, related, rules, types, params.foreign_keys)
            constraints += [
                mined.rule for mined in mined_rules if isinstance(mined.rule, InclusionDependency)
            ]
            lines, notes = [mined.to_line() for mined in mined_rules], notes + key_notes
        foreign_keys, similar_rows = [], {}
        for rule in constraints:
            if (
                isinstance(rule, InclusionDependency)
                and rule.is_learned
                and not related.has_table(rule.parent)
            ):
                notes.append(f"Not applied, as --related does not give {rule.parent}: {rule.text}")
            elif isinstance(rule, InclusionDependency):
                foreign_keys.append(
                    ForeignKeyModel.fit(rule, table, related.load_parent(rule), types, params.key_repair)
                )
            elif isinstance(rule, MatchingDependency) and {*rule.similar_columns, *rule.determinant} & {
                *columns.key_columns
            }:
                notes.append(f"Not applied, as it would store the values of a key column: {rule.text}")
            elif isinstance(rule, MatchingDependency) and rule.left_side not in similar_rows:
                similar_rows[rule.left_side] = SimilarRowModel.fit(rule, table, types)
        return cls(foreign_keys, list(similar_rows.values()), [], dict(types), lines, notes)

    def fit_histories(
        self,
        vocabulary: Vocabulary,
        codes: CodeTable,
        format_samples: Mapping[str, pa.Array],
        rules: RuleSet,
        settings: ConstraintSettings,
    ) -> Self:
        """Add the given temporal dependencies, and the changing columns.

        `codes` is the preprocessed table without its context columns. `format_samples` has, by column name,
        the observed cells from which its format is inferred.
        """
        params, names = settings.hyperparameters.histories, vocabulary.column_names[: codes.column_count]
        histories, lines, notes = [], list(self.learned_lines), list(self.notes)
        for rule in rules.constraints:
            if isinstance(rule, TemporalDependency) and set(rule.columns) <= set(names):
                time_format = infer_time_format(
                    rule, format_samples[rule.time_column], self.types.get(rule.time_column)
                )
                histories.append(
                    HistoryModel.fit(rule, True, time_format, vocabulary, codes, self.types, params)
                )
            elif isinstance(rule, MinRowCount) and len(codes) < rule.row_count:
                notes.append(f"The table has {len(codes):,} rows, which breaks the rule {rule.text}")
        # The user has said how these columns behave.
        given_dependents = {history.dependency.dependent for history in histories}
        given_dependencies = {
            (frozenset(dependency.determinant), dependency.dependent)
            for dependency in (
                *rules.disabled_dependencies,
                *(rule.dependency for rule in rules.rules if not rule.is_learned),
            )
            if dependency and not dependency.is_conditional
        }
        for column in find_changing_columns(vocabulary, codes, params) if settings.discover_histories else ():
            if (
                column.column in given_dependents
                or (frozenset(column.by), column.column) in given_dependencies
            ):
                continue
            duration = column.duration or Duration(Decimal(0), "day")
            rule = TemporalDependency(column.by, column.column, column.time, duration, is_learned=True)
            time_format = vocabulary.formats[names.index(column.time)]
            histories.append(
                HistoryModel.fit(
                    rule, bool(column.duration), time_format, vocabulary, codes, self.types, params
                )
            )
            evidence = f"{column.changes:,} lasting changes and {column.blips:,} one-row excursions"
            lines += [f"{rule.text}  # {evidence}"] * bool(column.duration)
            notes.append(
                f"{column.column} changes over {column.time} for each {' and '.join(column.by)}: {evidence}"
            )
        return replace(self, histories=histories, learned_lines=lines, notes=notes)

    def lookup_context_columns(self, table: Table) -> dict[str, pa.Array]:
        parts: list[ForeignKeyModel | SimilarRowModel] = [*self.foreign_keys, *self.similar_rows]
        return {
            name: cells
            for part in parts
            for name, cells in part.lookup_context_columns(table, self.types).items()
        }

    def build_context_rules(
        self, rules: RuleSet, modelled_names: Sequence[str], supervision: Supervision
    ) -> RuleSet:
        """Return the matching dependencies as dependencies on their context columns.

        A context column is no evidence for the cells from which it is computed, so those are disabled.
        """
        column_names = {*modelled_names, *supervision.context_columns}
        sources = {
            name: key.dependency.key_columns for key in self.foreign_keys for name in key.context_columns
        }
        sources |= {model.dependency.left_side: tuple(model.left_sides) for model in self.similar_rows}
        matching_rules = [
            rule
            for rule in rules.constraints
            if isinstance(rule, MatchingDependency) and {rule.left_side, rule.dependent} <= column_names
        ]
        enabled = {(rule.left_side, rule.dependent) for rule in matching_rules}
        return RuleSet(
            tuple(
                build_dependency_rule([rule.left_side], rule.dependent, rule.is_learned)
                for rule in matching_rules
            ),
            tuple(
                FunctionalDependency((context_name,), name)
                for context_name, names in sources.items()
                for name in names
                if context_name in column_names and (context_name, name) not in enabled
            ),
        )

    def with_related(self, related: RelatedTables) -> Self:
        """Return a copy in which the tables of `related` replace the stored parents of the same names."""
        parent_names = {key.dependency.parent for key in self.foreign_keys}
        if unknown_names := [name for name in related.names if name not in parent_names]:
            remedy = (
                suggest_name(unknown_names[0], parent_names) if parent_names else "Fit it with --related."
            )
            raise InputError(f"The model has no foreign key to a table called {unknown_names[0]!r}. {remedy}")
        foreign_keys = [
            key.with_parent(related.load_parent(key.dependency))
            if related.has_table(key.dependency.parent)
            else key
            for key in self.foreign_keys
        ]
        return replace(
            self, foreign_keys=foreign_keys, current_parents=tuple(filter(related.has_table, parent_names))
        )

    def describe_stored_parents(self) -> list[str]:
        """Return a note for each parent that `with_related` has not replaced."""
        notes = (
            (
                f"Keys were compared with {name} as it was at the fit."
                if key.parent_cells
                else f"Keys to {name} were not checked."
            )
            + f" Pass --related {name}=TABLE for its current rows."
            for key in self.foreign_keys
            if (name := key.dependency.parent) not in self.current_parents
        )
        return list(dict.fromkeys(notes))

    def remove_values(self, names: Collection[str]) -> Self:
        """Return a copy that stores no text of the columns `names`. The histories hold only codes."""
        return replace(self, foreign_keys=[key.remove_values(names) for key in self.foreign_keys])

    def add_rows(self, rows: PreprocessedTable) -> Self:
        """Return a copy whose histories continue with `rows`."""
        histories = [
            history.add_rows(rows.vocabulary, rows.codes.cpu().numpy()) for history in self.histories
        ]
        return replace(self, histories=histories)

    def revise_cells(
        self,
        cells: pd.DataFrame,
        table: Table,
        row_indices: np.ndarray,
        model: CleaningModel,
        preprocessed: PreprocessedTable,
        predictions: CellPredictions,
        drifted_names: Sequence[str],
        settings: DecisionSettings,
        params: ConstraintHyperparameters,
        evidence: TableEvidence | None = None,
    ) -> RevisedCells:
        """Override the suspect `cells` of the encoded rows, which are the `row_indices` of `table`."""
        if not (self.foreign_keys or self.histories):
            return RevisedCells(cells)
        names = np.array(model.vocabulary.column_names, object)
        is_given = [not (fitted.rule.is_learned or fitted.is_claim_rule) for fitted in model.fitted_rules]
        is_violating = np.array([*is_given, False])[predictions.violated_rule_indices.cpu().numpy()]
        cell_rows, cell_columns = (
            indices.cpu().numpy() for indices in (predictions.rows, predictions.columns)
        )
        is_correct = preprocessed.label_masks.is_known_correct
        is_supervised = is_correct | (preprocessed.codes != preprocessed.observed_codes)
        rows = DecidedRows(
            table,
            row_indices,
            model.vocabulary,
            preprocessed.codes.cpu().numpy(),
            is_correct.cpu().numpy(),
            is_supervised.cpu().numpy(),
            cells,
            pd.MultiIndex.from_arrays([cell_rows[is_violating], names[cell_columns[is_violating]]]),
            settings,
        )
        # The first override of a cell applies. A history knows past values, which a parent has not kept.
        parts: list[pd.DataFrame] = []
        for index, history in enumerate(self.histories):
            parts += (
                evidence.analyses[index].revise_cells(rows, evidence.first_index)
                if evidence and evidence.analyses
                else history.revise_cells(rows, self.types, params.temporal)
            )
        for index, key in enumerate(self.foreign_keys):
            orphan_counts = evidence.orphan_counts[index] if evidence else None
            parts += revise_referencing_cells(key, rows, self.types, params.key_repair, orphan_counts)
        if not (parts := list(filter(len, parts))):
            return RevisedCells(cells)
        overrides = _apply_user_decisions(
            pd.concat(parts).drop_duplicates(CELL_KEY, ignore_index=True), rows, preprocessed
        )
        objections = np.where(overrides["column"].isin(drifted_names), "the column has drifted", "")
        return RevisedCells.from_overrides(rows, rows.withhold_repairs(overrides, objections.astype(object)))


def _apply_user_decisions(
    overrides: pd.DataFrame, rows: DecidedRows, preprocessed: PreprocessedTable
) -> pd.DataFrame:
    """Drop the overrides of cells that the user has decided, and the suggestions that a label rejects."""
    label_rows, label_columns, label_codes, holds = preprocessed.labels.entries.T
    names, texts = np.array(rows.vocabulary.column_names, object), rows.vocabulary.texts
    rejected = pd.MultiIndex.from_arrays([label_rows, names[label_columns], texts[label_codes]])[holds == 0]
    is_rejected = pd.MultiIndex.from_frame(overrides[[*CELL_KEY, "suggestion"]]).isin(rejected)
    overrides = overrides.assign(p_suggestion=overrides["p_suggestion"].mask(is_rejected, 0.0))
    return exclude_cells(overrides, rows.cells[rows.cells["kind"].isin(EXPLICIT_KINDS)])
