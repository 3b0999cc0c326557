"""Sample possible worlds (clean tables) from the per-cell posterior.

Each cell keeps its marginal distribution, but cells that a rule links share random numbers. Cells that must
agree get the same value, and competing error hypotheses within one row exclude each other.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.rules.rule import Rule
from holo.table.dtypes import TEXT_TYPE
from holo.table.strings import is_nonblank
from holo.table.table import CellEdits, Table

_CELL_KEY = ["column", "row"]
_DONOR_ATTEMPTS = 20  # draws per cell to find a donor value that is not among the cell's candidates


class PossibleWorldSampler:
    def __init__(
        self, table: Table, posterior: pd.DataFrame, rules: Sequence[Rule], donor_columns: Sequence[str]
    ) -> None:
        """`posterior` has the columns `row, column, value, probability, observed`.

        A null `value` represents all unlisted values. It is sampled as another row's value in
        `donor_columns`, and as a blank elsewhere.
        """
        self.table = table
        candidates = posterior.assign(column=pd.Index(table.column_names).get_indexer(posterior["column"]))
        candidates = candidates[candidates["probability"] > 0].sort_values(
            _CELL_KEY, kind="stable", ignore_index=True
        )
        self._cell_indices = candidates.groupby(_CELL_KEY).ngroup().to_numpy()
        self._cell_starts = np.flatnonzero(np.diff(self._cell_indices, prepend=-1))
        cells = candidates.iloc[self._cell_starts]
        self.row_indices, self.column_indices = (cells[name].to_numpy(int) for name in ("row", "column"))
        self._is_unlisted = candidates["value"].isna().to_numpy()
        texts = candidates["value"].fillna("").to_numpy(object)

        # Dictionary-encode each column's cells together with its candidates.
        self.vocabularies, self.codes = dict[int, pa.Array](), dict[int, np.ndarray]()
        self._donors, self._candidate_codes = dict[int, np.ndarray](), np.zeros(len(candidates), int)
        for column, indices in candidates.groupby("column").indices.items():
            encoded = pa.concat_arrays(
                [table.columns[column], pa.array(texts[indices], TEXT_TYPE)]
            ).dictionary_encode()
            self.vocabularies[column], codes = encoded.dictionary, encoded.indices.to_numpy()
            self.codes[column], self._candidate_codes[indices] = codes[: len(table)], codes[len(table) :]
            certain_codes = np.delete(self.codes[column], self.row_indices[self.column_indices == column])
            if table.column_names[column] in donor_columns:
                self._donors[column] = certain_codes[is_nonblank(encoded.dictionary)[certain_codes]]
        self._candidate_keys = pd.Index(np.unique((self._cell_indices << 32) + self._candidate_codes))

        probabilities = candidates["probability"].to_numpy(float)
        probabilities = probabilities / np.bincount(self._cell_indices, probabilities)[self._cell_indices]
        self._log_probabilities = np.log(probabilities)
        self._is_observed = (texts == candidates["observed"].to_numpy(object)) & ~self._is_unlisted
        self._p_error = 1 - np.bincount(self._cell_indices, probabilities * self._is_observed)
        is_blank = ~is_nonblank(pa.array(cells["observed"].to_numpy(object), TEXT_TYPE))
        self._competition_groups = self._group_competing_cells(rules, is_blank)
        self._interval_starts = (
            pd.Series(self._p_error).groupby(self._competition_groups).cumsum().to_numpy() - self._p_error
        )
        self._is_error_sampled_first = is_blank | (
            np.bincount(self._competition_groups)[self._competition_groups] > 1
        )
        blank_cell_ids = np.where(is_nonblank(pa.array(texts, TEXT_TYPE)), -1, self._cell_indices)
        noise_keys = [
            candidates["column"],
            self._group_equal_cells(rules)[self._cell_indices],
            blank_cell_ids,
            self._candidate_codes,
        ]
        self._noise_indices = candidates.groupby(noise_keys).ngroup().to_numpy()

    def sample_codes(self, rng: np.random.Generator) -> np.ndarray:
        """Sample an index into its column's vocabulary for each uncertain cell, `[cells]`."""
        if not len(self.row_indices):
            return self.row_indices
        # Competing cells take consecutive intervals of one uniform variable modulo 1, so two of them are
        # errors together only if their error probabilities sum to more than 1.
        uniforms = rng.random(len(self.row_indices))[self._competition_groups]
        is_error = (uniforms - self._interval_starts) % 1 < self._p_error
        contradicts_error = self._is_observed == is_error[self._cell_indices]
        is_excluded = self._is_error_sampled_first[self._cell_indices] & contradicts_error
        scores = (
            self._log_probabilities
            + rng.gumbel(size=len(self._noise_indices))[self._noise_indices]
            - 1e6 * is_excluded
        )
        max_indices = np.flatnonzero(
            scores == np.maximum.reduceat(scores, self._cell_starts)[self._cell_indices]
        )
        selected_indices = max_indices[np.diff(self._cell_indices[max_indices], prepend=-1) > 0]
        codes = self._candidate_codes[selected_indices]
        for column, donors in self._donors.items():
            cell_indices = np.flatnonzero(
                self._is_unlisted[selected_indices] & (self.column_indices == column)
            )
            if len(donors) and len(cell_indices):
                donor_codes = rng.choice(donors, (len(cell_indices), _DONOR_ATTEMPTS))
                keys = (cell_indices[:, None] << 32) + donor_codes
                is_new = self._candidate_keys.get_indexer(keys.ravel()).reshape(keys.shape) < 0
                first_new_codes = donor_codes[np.arange(len(cell_indices)), is_new.argmax(1)]
                codes[cell_indices] = np.where(is_new.any(1), first_new_codes, codes[cell_indices])
        return codes

    def to_edits(self, sampled_codes: np.ndarray) -> CellEdits:
        """Return the edits that turn the table into the world with `sampled_codes`."""
        texts, is_changed = np.empty(len(sampled_codes), object), np.zeros(len(sampled_codes), bool)
        for column, codes in self.codes.items():
            in_column = self.column_indices == column
            texts[in_column] = (
                self.vocabularies[column].take(sampled_codes[in_column]).to_numpy(zero_copy_only=False)
            )
            is_changed[in_column] = sampled_codes[in_column] != codes[self.row_indices[in_column]]
        return CellEdits(self.row_indices[is_changed], self.column_indices[is_changed], texts[is_changed])

    def _group_competing_cells(self, rules: Sequence[Rule], is_blank: np.ndarray) -> np.ndarray:
        """Return group ids, `[cells]`, shared by the non-blank cells of a row whose columns rules connect."""
        column_count = len(self.table.column_names)
        column_components = np.arange(column_count)
        for rule in rules:
            members = column_components[list(map(self.table.get_column_index, rule.columns))]
            column_components[np.isin(column_components, members)] = members[0]
        cell_components = np.where(
            is_blank, column_count + self.column_indices, column_components[self.column_indices]
        )
        return np.unique(self.row_indices * 2 * column_count + cell_components, return_inverse=True)[1]

    def _group_equal_cells(self, rules: Sequence[Rule]) -> np.ndarray:
        """Return `[cells]` group ids, shared if the column's first unconditional FD equates the cells."""
        groups = -1 - np.arange(len(self.row_indices))
        dependencies = [
            rule_dependency
            for rule in rules
            if (rule_dependency := rule.dependency) and not rule_dependency.is_conditional
        ]
        for dependent, dependency in {
            rule_dependency.dependent: rule_dependency for rule_dependency in reversed(dependencies)
        }.items():
            cell_indices = np.flatnonzero(self.column_indices == self.table.get_column_index(dependent))
            keys = [
                self.table.get_column(name).take(self.row_indices[cell_indices])
                for name in dependency.determinant
            ]
            determinant_codes = np.stack([key.dictionary_encode().indices.to_numpy() for key in keys], 1)
            is_present = np.all([is_nonblank(key) for key in keys], 0)
            _, group_ids = np.unique(determinant_codes[is_present], axis=0, return_inverse=True)
            groups[cell_indices[is_present]] = group_ids.ravel()
        return groups
