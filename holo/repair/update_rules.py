"""Generalize one cell correction to update rules, after Falcon (He et al., SIGMOD 2016).

An update rule assigns the corrected value to every row that matches the corrected row in some columns.
"""

import math
import re
from dataclasses import dataclass
from functools import reduce
from itertools import combinations

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz.distance import OSA

from holo.table.table import Table

_SAMPLE_ROW_COUNT = 20_000  # rows used to measure dependencies
_MAX_PAIRED_COLUMNS = 6  # the best single columns, which are also tried in pairs
_PRIOR_ROW_COUNT = 3  # disagreeing pseudo-rows added when measuring a dependency
_DEFAULT_PLAUSIBILITY = 0.25  # of replacing a text in all rows, without supporting evidence
_MIN_PLAUSIBILITY = 0.4  # of any other update rule
_MIN_PLAUSIBILITY_GAIN = 0.1  # required of each additional condition
_MAX_COMPARED_LENGTH = 200  # characters of the old and new text that are compared


@dataclass(frozen=True)
class CellCorrection:
    table: Table  # with the correction applied
    observed_values: pa.Array  # the corrected column before any repair
    row: int
    column: str
    is_labelled: np.ndarray  # [rows]: the user has labelled the row's cell in `column`


@dataclass(frozen=True)
class UpdateRule:
    conditions: dict[str, str]  # required text by column; the corrected column is matched as observed
    affected_rows: np.ndarray  # the rows that the rule would change
    support_count: int  # other matching rows that already have the value
    plausibility: float  # a ranking score from 0 to 1, not a calibrated probability

    @property
    def utility(self) -> float:
        return self.plausibility**2 * math.log2(1 + len(self.affected_rows))


def propose_update_rules(correction: CellCorrection, max_count: int = 5) -> list[UpdateRule]:
    """Return up to `max_count` rules by descending utility.

    No rule changes a labelled cell, and no two rules change the same set of cells.
    """
    lattice = _ConditionLattice(correction)
    rules_by_rows: dict[bytes, UpdateRule] = {}
    for names, plausibility in sorted(
        lattice.find_plausible_conditions().items(), key=lambda item: (len(item[0]), -item[1])
    ):
        is_match = lattice.match_other_rows(names)
        rows = np.flatnonzero(is_match & ~lattice.has_value)
        if len(rows) and not correction.is_labelled[rows].any():
            conditions = {name: lattice.texts[name] for name in names}
            update_rule = UpdateRule(conditions, rows, int(is_match.sum()) - len(rows), plausibility)
            rules_by_rows.setdefault(rows.tobytes(), update_rule)
    return sorted(rules_by_rows.values(), key=lambda rule: -rule.utility)[:max_count]


class _ConditionLattice:
    """The conjunctions of the corrected row's values, each identified by a tuple of column names."""

    def __init__(self, correction: CellCorrection) -> None:
        table, row, self.column = correction.table, correction.row, correction.column
        observed_columns = dict(zip(table.column_names, table.columns, strict=True))
        observed_columns[self.column] = correction.observed_values
        self.texts = {name: cells[row].as_py() for name, cells in observed_columns.items()}
        self.match_masks = {
            name: pc.equal(cells, cells[row]).to_numpy(False) for name, cells in observed_columns.items()
        }
        corrected = table.get_column(self.column)
        self.value = corrected[row].as_py()
        self.has_value = pc.equal(corrected, corrected[row]).to_numpy(False)
        self.is_other_row = np.arange(len(table)) != row
        self.context_columns = [
            name
            for name in table.column_names
            if name != self.column and self.texts[name].strip() and self.match_masks[name].sum() > 1
        ]
        sample = np.random.default_rng(0).permutation(len(table))[:_SAMPLE_ROW_COUNT]
        self.codes = {
            name: table.get_column(name).take(sample).dictionary_encode().indices.to_numpy().astype(np.int64)
            for name in (*self.context_columns, self.column)
        }

    def match_other_rows(self, names: tuple[str, ...]) -> np.ndarray:
        return reduce(np.logical_and, (self.match_masks[name] for name in names), self.is_other_row)

    def find_plausible_conditions(self) -> dict[tuple[str, ...], float]:
        """Return the plausibility of each conjunction that is plausible and improves on all its subsets."""
        scores: dict[tuple[str, ...], float] = {
            (name,): self._score_context((name,)) for name in self.context_columns
        }
        best_columns = sorted(self.context_columns, key=lambda name: -scores[name,])[:_MAX_PAIRED_COLUMNS]
        scores |= {pair: self._score_context(pair) for pair in combinations(best_columns, 2)}
        replacement_score = self._score_replacement()
        scores |= {
            (*names, self.column): 1 - (1 - score) * (1 - replacement_score)
            for names, score in scores.items()
        }
        scores[self.column,] = replacement_score

        def improves_subsets(names: tuple[str, ...]) -> bool:
            subsets = (subset for size in range(1, len(names)) for subset in combinations(names, size))
            return all(scores[names] >= scores[subset] + _MIN_PLAUSIBILITY_GAIN for subset in subsets)

        plausible_scores = {
            names: score
            for names, score in scores.items()
            if score >= _MIN_PLAUSIBILITY and improves_subsets(names)
        }
        return plausible_scores | ({(self.column,): replacement_score} if replacement_score else {})

    def _score_context(self, names: tuple[str, ...]) -> float:
        """Score how well `names` determine the column, and how many matching rows already have the value."""
        is_match = self.match_other_rows(names)
        agreement = (is_match & self.has_value).sum() / (is_match.sum() + 1)
        local_score = _correct_for_chance(agreement, self.has_value.mean())
        return float(max(self._measure_dependency(names) * (1 + agreement) / 2, local_score**2 / 2))

    def _score_replacement(self) -> float:
        """Score whether the old text is a misspelling of the new one, or is mostly replaced by it."""
        old_text, new_text = (
            text[:_MAX_COMPARED_LENGTH].casefold() for text in (self.texts[self.column], self.value)
        )
        if not old_text.strip():
            return 0  # blank cells need not share a true value
        is_match = self.match_other_rows((self.column,))
        agreement = (is_match & self.has_value).sum() / (is_match.sum() + 1)
        is_equal_without_digits = re.sub(r"\d", "", old_text) == re.sub(r"\d", "", new_text)
        differs_in_digits = old_text != new_text and is_equal_without_digits
        similarity = OSA.normalized_similarity(old_text, new_text) ** 2 * (not differs_in_digits)
        return float(max(similarity, agreement, _DEFAULT_PLAUSIBILITY))

    def _measure_dependency(self, names: tuple[str, ...]) -> float:
        """Return the chance-corrected agreement in the column between consecutive rows equal in `names`."""
        keys = reduce(lambda keys, name: keys * _SAMPLE_ROW_COUNT + self.codes[name], names, np.int64(0))
        values = self.codes[self.column]
        previous_values = pd.Series(values).groupby(keys, sort=False).shift().to_numpy()
        pair_count = np.isfinite(previous_values).sum()
        expected_agreement = np.square(np.bincount(values) / len(values)).sum()
        return _correct_for_chance(
            (previous_values == values).sum() / (pair_count + _PRIOR_ROW_COUNT), expected_agreement
        )


def _correct_for_chance(agreement: float, expected_agreement: float) -> float:
    return max(agreement - expected_agreement, 0) / max(1 - expected_agreement, 1e-9)
