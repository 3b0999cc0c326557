"""Find another cell of the row that explains a suspect value, so that the value may be true."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from holo.array_ops import compute_binomial_tail
from holo.inference.batch import CellIndices, CellScorer, ScoringBatch
from holo.inference.predictions import CellPredictions
from holo.repair.edits import Edit, normalize_text
from holo.repair.hyperparameters import RiskHyperparameters
from holo.tensor_ops import (
    arange_like,
    find_sorted,
    gather_or_default,
    pack_keys,
    segment_sum,
    unpack_keys,
)

_MAX_AMOUNT_COLUMNS = 12  # the arithmetic test is cubic in the number of numeric columns
_MIN_QUOTED_LENGTH = 3  # a shorter token occurs in other cells by chance


@dataclass(frozen=True)
class SuspectRows:
    """Suspect cells with the rest of their rows.

    Each `find_` method returns a [suspects, columns] mask of the cells that corroborate the observed value.
    """

    scorer: CellScorer
    table_codes: Tensor  # [rows, columns]
    suspects: CellPredictions
    hyperparameters: RiskHyperparameters

    @cached_property
    def codes(self) -> Tensor:
        """[suspects, columns]: each suspect's row."""
        return self.table_codes[self.suspects.rows]

    @cached_property
    def is_trusted(self) -> Tensor:
        """[suspects, columns]: the cell has a value and is not suspect itself."""
        is_suspect = self._spread_over_rows(torch.ones_like(self.suspects.rows, dtype=torch.bool))
        return ~is_suspect & ~self.scorer.value_attributes.is_missing[self.codes]

    def compute_group_keys(self) -> np.ndarray:
        """Return [suspects]: the key of the group that supports each suggestion, or else the row index."""
        suspects, tokens = self.suspects, self.scorer.value_attributes.tokenize_rows(self.codes)
        keys = self.scorer.model.contexts.compute_cell_keys(tokens, arange_like(tokens), suspects.columns)
        keys = keys.gather(1, suspects.best_context_slots[:, None])[:, 0]
        return keys.where(suspects.group_sizes > 0, suspects.rows).cpu().numpy()

    def find_rare_values(self, is_informative_column: Tensor) -> Tensor:
        """A rare value in a column that has few, such as a note among blanks or a status `cancelled`."""
        model = self.scorer.model
        counts = gather_or_default(model.observed_counts, self.codes)
        is_rare = counts <= _get_max_rare_count(self.scorer, self.hyperparameters)
        return is_rare & is_informative_column & self.is_trusted

    def find_explaining_values(self, explainer_keys: Tensor) -> Tensor:
        """A value whose rows usually deviate in the suspect's column. See `fit_explainer_keys`."""
        keys = pack_keys(self.suspects.columns[:, None], self.codes)
        return (find_sorted(explainer_keys, keys.flatten()).view_as(keys) >= 0) & self.is_trusted

    def find_joint_deviations(self, is_substitution: Tensor) -> Tensor:
        """Another substituted cell that occurs with the observed value elsewhere, as a city with its state.

        `is_substitution` is [suspects].
        """
        model, column_count = self.scorer.model, self.codes.shape[1]
        is_deviating = self._spread_over_rows(is_substitution)
        indices = torch.nonzero(is_substitution & (is_deviating.sum(1) > 1))[:, 0]
        mask = torch.zeros_like(is_deviating)
        if not len(indices):
            return mask
        codes, cells = self.codes[indices], CellIndices(arange_like(indices), self.suspects.columns[indices])
        batch = ScoringBatch(self.scorer, codes, codes, model.training_row_index.lookup_rows(codes))
        support = batch.find_context_groups(cells).count_support(
            cells.rows, cells.gather_values(codes), cells.gather_values(batch.counted_tokens)
        )
        # [cells, slots, terms]. Only exact values count: later token indices are bins and padding.
        token_indices = model.contexts.token_indices[cells.columns].clamp(max=column_count)
        is_supported = (support >= self.hyperparameters.min_supporting_rows)[:, :, None].expand_as(
            token_indices
        )
        term_support = codes.new_zeros((len(codes), column_count + 1)).scatter_add_(
            1, token_indices.flatten(1), is_supported.flatten(1).long()
        )
        mask[indices] = (term_support[:, :column_count] > 0) & is_deviating[indices]
        return mask

    def find_quotations(self, edits: list[Edit], edit_indices: np.ndarray) -> Tensor:
        """A longer value that spells what the repair would remove, as an email address spells a name.

        `edit_indices` is [suspects] and indexes `edits`.
        """
        changed_tokens = [edit.find_changed_tokens() for edit in edits]
        removed, added = (
            np.array(
                [max(tokens[side], key=len, default="") for tokens in changed_tokens], np.dtypes.StringDType()
            )[edit_indices]
            for side in (0, 1)
        )
        distinct_codes, inverse = self.codes.unique(return_inverse=True)
        texts = self.scorer.model.vocabulary.texts[distinct_codes.cpu().numpy()]
        texts = np.array(list(map(normalize_text, texts)), np.dtypes.StringDType())[inverse.cpu().numpy()]
        observed = np.take_along_axis(texts, self.suspects.columns.cpu().numpy()[:, None], 1)
        is_word = (np.strings.str_len(removed) >= _MIN_QUOTED_LENGTH) & np.strings.isalpha(removed)
        is_quoted = is_word[:, None] & (np.strings.find(texts, removed[:, None]) >= 0) & (texts != observed)
        quotes_suggestion = (added != "")[:, None] & (np.strings.find(texts, added[:, None]) >= 0)
        return torch.as_tensor(is_quoted & ~quotes_suggestion, device=self.codes.device) & self.is_trusted

    def find_fitting_totals(self) -> Tensor:
        """A number that is the product or sum of the observed number and a third, or one of its factors."""
        vocabulary, mask = self.scorer.model.vocabulary, torch.zeros_like(self.is_trusted)
        is_number = mask.new_tensor([value_format.kind == "number" for value_format in vocabulary.formats])
        columns = torch.nonzero(is_number)[:_MAX_AMOUNT_COLUMNS, 0]
        indices = torch.nonzero(is_number[self.suspects.columns])[:, 0]
        if len(columns) < 3 or not len(indices):
            return mask

        def get_numbers(codes: Tensor) -> Tensor:
            return torch.as_tensor(vocabulary.numbers[codes.cpu().numpy()], device=codes.device)

        numbers = get_numbers(self.codes[indices][:, columns])
        numbers = numbers.masked_fill(~self.is_trusted[indices][:, columns] | (numbers == 0), torch.nan)
        left, right = numbers[:, :, None], numbers[:, None, :]
        observed = get_numbers(self.suspects.observed_codes[indices])[:, None, None]
        fits = torch.isclose(observed * left, right) | torch.isclose(left * right, observed)
        fits |= torch.isclose(observed + left, right) | torch.isclose(left + right, observed)
        fits &= (columns[:, None] != columns) & (observed != 0) & (observed != 1)
        mask[indices[:, None], columns] = fits.any(1)
        return mask

    def _spread_over_rows(self, is_selected: Tensor) -> Tensor:
        """Return, for each suspect, the [columns] mask of the selected suspects in its row."""
        rows, local_rows = self.suspects.rows.unique(return_inverse=True)
        mask = is_selected.new_zeros((len(rows), self.table_codes.shape[1]))
        mask[local_rows[is_selected], self.suspects.columns[is_selected]] = True
        return mask[local_rows]


def find_informative_columns(rows: SuspectRows, is_deviation: Tensor) -> Tensor:
    """Return the [columns] in which a rare value marks an exceptional row. `is_deviation` is [suspects].

    These are the columns with the fewest rare values, as long as an arbitrary row seldom has one in any. A
    column is excluded if its rare values meet many deviations, but no more than chance predicts.
    """
    scorer, hyperparameters, column_count = rows.scorer, rows.hyperparameters, rows.table_codes.shape[1]
    counts, attributes = scorer.model.observed_counts, scorer.value_attributes
    is_rare = (counts <= _get_max_rare_count(scorer, hyperparameters)) & ~attributes.is_missing[: len(counts)]
    # Errors are rare values too, but the cleaned counts leave them out.
    cleaned_counts = gather_or_default(scorer.model.cooccurrence.value_counts, arange_like(counts))
    rare_counts = segment_sum(cleaned_counts * is_rare, attributes.columns[: len(counts)], column_count)
    fractions = rare_counts / _count_rows(scorer)
    sorted_fractions, order = fractions.sort(stable=True)
    is_sparse = (sorted_fractions.cumsum(0) <= hyperparameters.max_exceptional_row_fraction)[order.argsort()]
    expected_counts = fractions * is_deviation.sum()
    coincidence_counts = rows.find_rare_values(is_sparse)[is_deviation].sum(0)
    is_coincidental = (expected_counts >= hyperparameters.min_error_count) & (
        coincidence_counts <= expected_counts + 3 * expected_counts.sqrt()
    )
    return is_sparse & ~is_coincidental


def fit_explainer_keys(rows: SuspectRows, is_deviation: Tensor) -> Tensor:
    """Return the sorted (column, code) keys such that most rows with the code deviate in the column.

    `is_deviation` is [suspects]. A binomial test against the column's rate of deviations, with a Bonferroni
    correction for all values of the code's column, rejects coincidences.
    """
    hyperparameters, attributes = rows.hyperparameters, rows.scorer.value_attributes
    columns, (row_count, column_count) = rows.suspects.columns[is_deviation], rows.table_codes.shape
    all_keys = pack_keys(columns[:, None], rows.codes[is_deviation])
    keys, deviation_counts = all_keys[rows.is_trusted[is_deviation]].unique(return_counts=True)
    value_counts = torch.bincount(rows.table_codes.flatten(), minlength=len(attributes.columns))
    is_majority = 2 * deviation_counts >= value_counts[unpack_keys(keys)[1]]
    keys, deviation_counts = keys[is_majority], deviation_counts[is_majority]
    key_columns, codes = unpack_keys(keys)
    distinct_counts = segment_sum(value_counts > 0, attributes.columns, column_count)
    rates = torch.bincount(columns, minlength=column_count).double() / max(row_count, 1)
    p_values = compute_binomial_tail(
        *(tensor.cpu().numpy() for tensor in (deviation_counts, value_counts[codes], rates[key_columns]))
    )
    corrected = torch.as_tensor(p_values, device=keys.device) * distinct_counts[attributes.columns[codes]]
    is_significant = corrected * column_count <= hyperparameters.explainer_significance
    return keys[is_significant]


def _count_rows(scorer: CellScorer) -> Tensor:
    return scorer.model.observed_counts.sum() / len(scorer.model.vocabulary.column_names)


def _get_max_rare_count(scorer: CellScorer, hyperparameters: RiskHyperparameters) -> Tensor:
    return (hyperparameters.max_rare_fraction * _count_rows(scorer)).clamp(min=hyperparameters.min_rare_count)
