"""Judge the cells of a column that changes over time: keep its change points, and list its blips."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.discovery.constraint_hyperparameters import HistoryHyperparameters
from holo.discovery.histories import (
    GAP_TOLERANCE,
    ChangeModel,
    Histories,
    combine_value_ids,
    compute_value_ids,
)
from holo.repair.constraint_hyperparameters import TemporalHyperparameters
from holo.repair.revisions import DecidedRows, clear_cells
from holo.rules.constraints import TemporalDependency
from holo.rules.parser import parse_constraint
from holo.rules.predicates import collect_columns
from holo.rules.temporal import get_max_gap
from holo.rules.violations import evaluate_conditions
from holo.table.code_table import CodeTable
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary

TEMPORAL_KIND = "temporal"
# The error types that claim another value is right, and that a change over time can therefore explain.
_FACT_KINDS = ("swap", "digits", "junk", "classifier")
_SPELLING_KINDS = ("typo", "partial")  # these are facts only in a number or a date
_MAX_GUARD_COLUMNS = 20


@dataclass(frozen=True)
class HistoryModel:
    """One changing column, with its training rows, which are the history that new rows continue."""

    rule_text: str  # a temporal dependency
    has_duration: bool  # if false, no duration was found, and the rule only names the columns
    # The rule's columns, then others that rarely change within a history.
    column_names: tuple[str, ...]
    training_codes: np.ndarray  # [rows, len(column_names)]
    time_format: ValueFormat
    change_model: ChangeModel | None = None  # None until fitted

    @classmethod
    def fit(
        cls,
        dependency: TemporalDependency,
        has_duration: bool,
        time_format: ValueFormat,
        vocabulary: Vocabulary,
        table: CodeTable,
        types: Mapping[str, str],
        params: HistoryHyperparameters,
    ) -> Self:
        """Fit to `table`, which has the leading columns of `vocabulary`."""
        names = vocabulary.column_names[: table.column_count]
        codes = table.read_columns(list(map(names.index, dependency.columns)))
        model = cls(dependency.text, has_duration, dependency.columns, codes, time_format)
        histories = model.sort_rows(vocabulary, codes, types)
        histories = histories.select_positions(histories.values >= 0)
        pairs = np.flatnonzero(histories.get_neighbors(-1) >= 0)[: params.sample_rows]
        previous, current = np.split(table.read_rows(histories.rows[np.append(pairs - 1, pairs)]), 2)
        is_stable = (previous == current).sum(0) >= params.min_stable_agreement * len(pairs)
        guard_names = [name for name in np.array(names, object)[is_stable] if name not in dependency.columns]
        selected_names = (*dependency.columns, *guard_names[:_MAX_GUARD_COLUMNS])
        return replace(
            model,
            column_names=selected_names,
            training_codes=table.read_columns(list(map(names.index, selected_names))),
            change_model=ChangeModel.fit(histories, model.max_gap, params),
        )

    @cached_property
    def dependency(self) -> TemporalDependency:
        return parse_constraint(self.rule_text, TemporalDependency)

    @property
    def max_gap(self) -> float | None:
        return get_max_gap(self.dependency, self.time_format) if self.has_duration else None

    def add_rows(self, vocabulary: Vocabulary, codes: np.ndarray) -> Self:
        """Return a copy whose history also has the rows of `codes`, which has all columns of `vocabulary`."""
        codes = self._select_columns(vocabulary, codes)
        is_new = ~_isin_rows(codes, self.training_codes)
        return replace(
            self, training_codes=np.concatenate([self.training_codes, codes[is_new].astype(np.int32)])
        )

    def analyze_training_rows(
        self, vocabulary: Vocabulary, types: Mapping[str, str], params: TemporalHyperparameters
    ) -> "HistoryAnalysis":
        return HistoryAnalysis.from_codes(self, vocabulary, self.training_codes, 0, types, params)

    def analyze_new_rows(
        self,
        vocabulary: Vocabulary,
        codes: np.ndarray,
        types: Mapping[str, str],
        params: TemporalHyperparameters,
    ) -> "HistoryAnalysis":
        """Analyze `codes`, which has the columns `column_names`, together with the training rows."""
        entity_indices = list(map(self.column_names.index, self.dependency.determinant))
        earlier = self.training_codes[np.isin(self.training_codes[:, entity_indices[:1]], codes).all(1)]
        # A training row that is scored again must not confirm itself.
        width = len(self.dependency.columns)
        earlier = earlier[~_isin_rows(earlier[:, :width], codes[:, :width])]
        return HistoryAnalysis.from_codes(
            self, vocabulary, np.concatenate([earlier, codes]), len(earlier), types, params
        )

    def revise_cells(
        self, rows: DecidedRows, types: Mapping[str, str], params: TemporalHyperparameters
    ) -> Iterator[pd.DataFrame]:
        """Yield overrides for the dependent column of `rows`, judged together with the training rows."""
        codes = self._select_columns(rows.vocabulary, rows.codes)
        return self.analyze_new_rows(rows.vocabulary, codes, types, params).revise_cells(rows, 0)

    def _select_columns(self, vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
        return codes[:, list(map(vocabulary.column_names.index, self.column_names))]

    def sort_rows(self, vocabulary: Vocabulary, codes: np.ndarray, types: Mapping[str, str]) -> Histories:
        """Sort the rows of `codes`, which has the columns `column_names`, that the rule applies to."""
        dependency, columns = self.dependency, dict(zip(self.column_names, codes.T, strict=True))
        entities = combine_value_ids(
            [
                np.zeros(len(codes), int),
                *(compute_value_ids(vocabulary, columns[name]) for name in dependency.determinant),
            ]
        )
        if names := collect_columns(dependency.conditions):
            table = Table(
                names, tuple(pa.array(vocabulary.texts[columns[name]], TEXT_TYPE) for name in names)
            )
            entities = np.where(evaluate_conditions(dependency.conditions, table, types), entities, -1)
        time_indices, time_codes = pd.factorize(columns[dependency.time_column])
        times = self.time_format.parse_values(pa.array(vocabulary.texts[time_codes], TEXT_TYPE))[time_indices]
        return Histories.from_columns(
            entities, times, compute_value_ids(vocabulary, columns[dependency.dependent])
        )


@dataclass(frozen=True)
class HistoryAnalysis:
    """What the histories show about each row of `codes`. The masks and neighbors are `[rows]`."""

    model: HistoryModel
    codes: np.ndarray  # [rows, len(model.column_names)]
    earlier_count: int  # the first rows, which precede the judged table
    texts: np.ndarray  # by code
    # The nearest earlier and later rows of the entity that have a value, or -1.
    previous: np.ndarray
    following: np.ndarray
    is_blank: np.ndarray  # the row is in a history, without a value
    is_excursion: np.ndarray  # the earlier value returns after the row's run
    is_single: np.ndarray  # the row's run has no other row
    blips: pd.DataFrame  # by row: the cells that are probably wrong, or break a given rule and may be wrong

    @classmethod
    def from_codes(
        cls,
        model: HistoryModel,
        vocabulary: Vocabulary,
        codes: np.ndarray,
        earlier_count: int,
        types: Mapping[str, str],
        params: TemporalHyperparameters,
    ) -> Self:
        all_histories = model.sort_rows(vocabulary, codes, types)
        has_value = all_histories.values >= 0
        histories, value_counts = all_histories.select_positions(has_value), np.cumsum(has_value)
        neighbors = np.full((2, len(codes)), -1, np.int32)
        for rows, positions in zip(neighbors, (value_counts - has_value - 1, value_counts), strict=True):
            is_same_entity = np.append(histories.entities, -1)[positions] == all_histories.entities
            rows[all_histories.rows[is_same_entity]] = histories.rows[positions[is_same_entity]]
        is_blank, is_excursion, is_single = np.zeros((3, len(codes)), bool)
        is_blank[all_histories.rows] = ~has_value
        is_excursion[histories.rows] = histories.excursion_lengths > 0
        is_single[histories.rows[histories.runs.query("length == 1")["start"]]] = True
        blips = _find_blips(model, histories, params) if len(histories) else pd.DataFrame()
        return cls(
            model,
            codes,
            earlier_count,
            vocabulary.texts,
            neighbors[0],
            neighbors[1],
            is_blank,
            is_excursion,
            is_single,
            blips,
        )

    def revise_cells(self, rows: DecidedRows, first_index: int) -> Iterator[pd.DataFrame]:
        """Yield overrides for `rows`, which are those of the judged table from `first_index`."""
        judge = _HistoryJudge(self, rows, self.earlier_count + first_index)
        if len(self.blips):
            yield judge.list_blips()
        yield from judge.revise_suspects()
        yield judge.protect_entities()


def _find_blips(model: HistoryModel, histories: Histories, params: TemporalHyperparameters) -> pd.DataFrame:
    assert model.change_model
    is_violation = _find_violations(histories, model.max_gap) & (not model.dependency.is_learned)
    p_error, suggestions, p_suggestion = model.change_model.predict_errors(
        histories, params.window_radius, is_violation
    )
    is_recurring = _find_recurring_excursions(histories, params)
    positions = np.flatnonzero(
        ((p_error >= 0.5) & ~is_recurring) | (is_violation & (p_error >= params.min_violation_probability))
    )
    suggestions = suggestions[positions]
    is_return = histories.values[suggestions] == histories.get_neighbor_values(-1)[positions]
    columns = {
        "suggested_row": histories.rows[suggestions],
        "p_error": p_error[positions],
        "p_suggestion": p_suggestion[positions],
        "is_violation": is_violation[positions],
        "is_recurring": is_recurring[positions],
        "is_enclosed": (histories.excursion_lengths[positions] == 1) & is_return,
    }
    return pd.DataFrame(columns, histories.rows[positions]).sort_index()


def _find_violations(histories: Histories, max_gap: float | None) -> np.ndarray:
    """Return whether each position differs from an adjacent one that is within `max_gap`."""
    if max_gap is None:
        return np.zeros(len(histories), bool)
    previous_values = histories.get_neighbor_values(-1)
    is_change = (previous_values >= 0) & (histories.values != previous_values)
    is_early_change = is_change & (histories.gaps <= max_gap + GAP_TOLERANCE)
    return is_early_change | np.roll(is_early_change, -1)


def _find_recurring_excursions(histories: Histories, params: TemporalHyperparameters) -> np.ndarray:
    """Return the excursions to a value that their entity visits too often for independent errors."""
    from scipy.special import gammainc  # slow to import, and few tables have histories

    is_excursion = histories.excursion_lengths == 1
    groups = combine_value_ids([histories.entities, histories.values])
    counts = np.bincount(groups, is_excursion)[groups]
    frequencies = np.bincount(histories.values)[histories.values] / len(histories)
    rates = max(is_excursion.mean(), 1e-9) * np.bincount(histories.entities)[histories.entities] * frequencies
    p_values = gammainc(counts.clip(min=1), rates) / gammainc(1, rates)  # Poisson, given one occurrence
    return (
        is_excursion & (counts >= params.min_recurrence_count) & (p_values < params.recurrence_significance)
    )


@dataclass
class _HistoryJudge:
    """Judges `rows`. An *index* is a row of `analysis`, in which they start at `first_index`."""

    analysis: HistoryAnalysis
    rows: DecidedRows
    first_index: int

    def __post_init__(self) -> None:
        self.model, self.codes = self.analysis.model, self.analysis.codes
        self.previous, self.following = self.analysis.previous, self.analysis.following
        self.dependency, self.name = self.model.dependency, self.model.dependency.dependent
        self.column = self.rows.get_column_index(self.name)
        self.suspects = self.rows.select_suspects(self.name)
        is_text = self.rows.vocabulary.formats[self.column].kind == "text"
        observed_codes = self.rows.codes[self.suspects["row"], self.column]
        is_fact = self.suspects["kind"].isin(_FACT_KINDS + _SPELLING_KINDS * (not is_text))
        # A change does not explain a number that cannot be parsed, or the violation of another given rule.
        is_fact &= is_text | np.isfinite(self.rows.vocabulary.numbers[observed_codes])
        is_fact &= ~self.rows.find_violating(self.suspects)
        self.is_fact = is_fact & ~self.rows.is_supervised[self.suspects["row"], self.column]

    def list_blips(self) -> pd.DataFrame:
        """Return the cells of `analysis.blips` that nothing else has decided."""
        is_decided = self.rows.is_supervised[:, self.column].copy()
        is_decided[self.suspects["row"][~self.is_fact]] = True
        blips = self.analysis.blips.loc[self.first_index : self.first_index + len(is_decided) - 1]
        blips = blips[~is_decided[blips.index - self.first_index]]
        indices, is_violation = blips.index.to_numpy(), blips["is_violation"].to_numpy()
        batch_rows = indices - self.first_index
        cells = self.rows.build_cells(
            self.name,
            batch_rows,
            suggestion=self._get_texts(self.name, blips["suggested_row"].to_numpy()),
            p_error=blips["p_error"].to_numpy(),
            p_suggestion=blips["p_suggestion"].to_numpy(),
            reason=self._describe_neighbors(indices)
            + np.where(is_violation, f"; it breaks the rule {self.dependency.text}", "").astype(object),
            kind=TEMPORAL_KIND,
        )
        # The posterior's own repair stands if the history agrees with it.
        is_confirmed = self.rows.get_repairs(self.name, batch_rows) == cells["suggestion"].to_numpy(object)
        joint_columns = self._find_joint_deviations(indices)
        is_entity_suspect = np.isin(batch_rows, self._select_entity_suspects()["row"]) & ~is_confirmed
        conditions, texts = zip(
            (~blips["is_enclosed"].to_numpy(), "the value may have changed"),
            (joint_columns != "", "the row's " + joint_columns + " deviates too"),
            (blips["is_recurring"].to_numpy(), "the value recurs in this history"),
            (is_entity_suspect, f"the row's {' or '.join(self.dependency.determinant)} may be wrong instead"),
            (~is_violation & ~is_confirmed, "no given rule excludes a brief change"),
            strict=True,
        )
        objections = np.select(conditions, texts, "").astype(object)
        return self.rows.withhold_repairs(cells, objections)

    def revise_suspects(self) -> Iterator[pd.DataFrame]:
        """Yield overrides for the suspects that are not blips."""
        analysis, suspects = self.analysis, self.suspects
        indices = suspects["row"].to_numpy(int) + self.first_index
        is_fact = self.is_fact.to_numpy() & self._find_accompanied_values(indices)
        # A value that the entity leaves again, or that only one odd row has, may still be an error.
        is_doubtful = analysis.is_excursion[indices] | (
            analysis.is_single[indices] & (suspects["kind"] == "junk").to_numpy()
        )
        yield clear_cells(suspects[is_fact & ~is_doubtful])
        yield self.rows.withhold_repairs(suspects[is_fact & is_doubtful], "the value may have changed")

        # A blank may be filled only with the value that the entity has both before and after it.
        is_blank = analysis.is_blank[indices] & ~self.rows.is_supervised[suspects["row"], self.column]
        blanks, is_contradicted = suspects[is_blank], np.zeros(is_blank.sum(), bool)
        for neighbors in self.previous[indices[is_blank]], self.following[indices[is_blank]]:
            is_contradicted |= (neighbors >= 0) & (
                self._get_texts(self.name, neighbors) != blanks["suggestion"].to_numpy()
            )
        yield self.rows.withhold_repairs(blanks[is_contradicted], "the value changes over time")

    def protect_entities(self) -> pd.DataFrame:
        """Withhold the substitution of an entity whose row fits its history in all stable columns."""
        cells = self._select_entity_suspects()
        indices = cells["row"].to_numpy(int) + self.first_index
        is_explained = self._find_accompanied_values(indices) & (self._find_joint_deviations(indices) == "")
        return self.rows.withhold_repairs(
            cells[is_explained & (cells["kind"] == "swap")],
            f"the row's {self.name} may be wrong or new instead",
        )

    def _find_accompanied_values(self, indices: np.ndarray) -> np.ndarray:
        """Return whether each row has a value, in a history in which another row has one too."""
        return ~self.analysis.is_blank[indices] & (
            np.maximum(self.previous[indices], self.following[indices]) >= 0
        )

    def _find_joint_deviations(self, indices: np.ndarray) -> np.ndarray:
        """Return a stable column in which each row differs from all its neighbors, or the empty text."""
        width = len(self.dependency.columns)
        current = self.codes[indices, width:]
        is_deviation = np.ones((len(indices), current.shape[1] + 1), bool)
        for neighbors in (self.previous[indices], self.following[indices]):
            is_deviation[:, :-1] &= (neighbors < 0)[:, None] | (self.codes[neighbors, width:] != current)
        return np.array([*self.model.column_names[width:], ""], object)[is_deviation.argmax(1)]

    def _select_entity_suspects(self) -> pd.DataFrame:
        cells = self.rows.cells
        cells = cells[
            cells["column"].isin(self.dependency.determinant)
            & cells["kind"].isin(_FACT_KINDS + _SPELLING_KINDS)
        ]
        return cells[~self.rows.find_violating(cells)]

    def _describe_neighbors(self, indices: np.ndarray) -> np.ndarray:
        entity = _join_texts(
            [f"{name} " + self._get_texts(name, indices) for name in self.dependency.determinant]
            or [np.full(len(indices), "the table", object)],
            " and ",
        )
        clauses = [
            np.where(
                neighbors >= 0,
                self._get_texts(self.name, neighbors)
                + f" {word} it, at "
                + self._get_texts(self.dependency.time_column, neighbors),
                f"no row {word} it",
            )
            for word, neighbors in (
                ("before", self.previous[indices]),
                ("after", self.following[indices]),
            )
        ]
        return entity + " has " + _join_texts(clauses, ", and ")

    def _get_texts(self, name: str, indices: np.ndarray) -> np.ndarray:
        codes = self.codes[indices, self.model.column_names.index(name)]
        return self.analysis.texts[codes]


def _join_texts(parts: Sequence[np.ndarray], separator: str) -> np.ndarray:
    return parts[0] if len(parts) == 1 else parts[0] + separator + _join_texts(parts[1:], separator)


def _isin_rows(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return whether each row of the code matrix `rows` occurs in `other_rows`."""
    ids = combine_value_ids(list(np.concatenate([rows, other_rows]).astype(np.int64).T))
    return np.isin(ids[: len(rows)], ids[len(rows) :])
