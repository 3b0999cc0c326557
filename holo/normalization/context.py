"""What the rest of their rows says about the values of one column."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from holo.array_ops import compute_segment_ids, compute_segment_starts, concatenate_ranges
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.table.vocabulary import Vocabulary


@dataclass(frozen=True)
class RowContext:
    """A sample of rows, seen from `column`."""

    vocabulary: Vocabulary
    codes: np.ndarray  # [rows, columns]
    column: int
    params: NormalizationHyperparameters

    @cached_property
    def other_columns(self) -> list[int]:
        """The columns nearest to `column`, without it."""
        columns = sorted(range(self.codes.shape[1]), key=lambda other: abs(other - self.column))
        return columns[1 : self.params.max_context_columns + 1]

    def compare_values(
        self, row_ids: np.ndarray, left: np.ndarray, right: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the strongest log likelihood ratios for and against each pair being one value.

        The third array is the probability that one value would have such support; 0 without evidence.

        A row of a value repeats another of its rows in column c with a probability `kappa`, estimated from
        the table, and is otherwise drawn from the whole column:

            log ratio = mean over the rows of left of log(1 - kappa + kappa * P(x | right) / P(x))

        Args:
            row_ids: `[rows]`, the id of each row's value, or -1.
            left, right: `[pairs]` of ids.
        """
        support, objection, expected = np.zeros((3, len(left)))
        id_count = int(max(row_ids.max(initial=0), left.max(initial=0), right.max(initial=0))) + 1
        for other in self.other_columns if len(left) else []:
            context_ids = self.codes[:, other]
            is_used = (row_ids >= 0) & ~self.vocabulary.is_blank[context_ids]
            context_ids, distinct_codes = pd.factorize(context_ids[is_used], sort=True)
            if not 1 < (context_count := len(distinct_codes)) < len(context_ids):
                continue
            # The nonzero entries of the contingency table, in the order of value and context.
            keys, counts = np.unique(row_ids[is_used] * context_count + context_ids, return_counts=True)
            entry_ids, entry_contexts = np.divmod(keys, context_count)
            sizes, marginal = (
                np.bincount(entry_ids, counts, id_count),
                np.bincount(context_ids) / counts.sum(),
            )
            is_repeated, chance = sizes > 1, marginal @ marginal
            agreeing_pairs = np.bincount(entry_ids, counts**2, id_count) - sizes
            agreement = agreeing_pairs[is_repeated] / (sizes * (sizes - 1))[is_repeated]
            weights = np.sqrt(sizes[is_repeated])
            kappa = (agreement - chance) @ weights / (1 - chance) / (weights.sum() + weights.max(initial=1))
            if kappa < self.params.min_context_strength:
                continue
            frequencies, entry_counts = counts / sizes[entry_ids], np.bincount(entry_ids, minlength=id_count)
            pairs = compute_segment_ids(entry_counts[left])
            entries = concatenate_ranges(compute_segment_starts(entry_counts)[left], entry_counts[left])
            right_keys = right[pairs] * context_count + entry_contexts[entries]
            matches = keys.searchsorted(right_keys).clip(max=len(keys) - 1)
            odds = frequencies[matches] * (kappa / (1 - kappa) / marginal)[entry_contexts[entries]]
            terms = frequencies[entries] * np.log1p(odds) * (keys[matches] == right_keys)
            has_rows = sizes[left] * sizes[right] > 0
            log_ratios = (np.log1p(-kappa) + np.bincount(pairs, terms, len(left))) * has_rows
            support, objection = np.maximum(support, log_ratios), np.minimum(objection, log_ratios)
            expected = np.maximum(expected, kappa * has_rows)
        return support, objection, expected

    def is_word_quoted(self, row_indices: np.ndarray, word: str) -> bool:
        """Return whether another cell of the first of the rows `row_indices` contains `word`."""
        rows = self.codes[row_indices[: self.params.max_typo_cells]]
        return word in " ".join(self.vocabulary.texts[rows[:, self.other_columns]].flat).lower()

    def is_explained(self, is_selected: np.ndarray, ignored_columns: tuple[int, ...] = ()) -> bool:
        """Return whether one value of another column marks the rows in `is_selected`, as a status does."""
        for other in set(self.other_columns).difference(ignored_columns) if is_selected.any() else ():
            codes, counts = np.unique(self.codes[is_selected, other], return_counts=True)
            code, count = codes[counts.argmax()], counts.max()
            union_count = (is_selected | (self.codes[:, other] == code)).sum()
            is_category = not self.vocabulary.is_blank[code] and (
                self.vocabulary.formats[other].kind == "text"
                or len(self.vocabulary.codes_by_column[other]) < self.params.min_range_values
            )
            if is_category and count > 1 and count >= self.params.min_explained_fraction * union_count:
                return True
        return False
