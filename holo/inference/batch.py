"""A model prepared for scoring (`CellScorer`), and the rows that it scores (`ScoringBatch`)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from holo.inference.model import CleaningModel, ModelSettings
from holo.inference.proposals import SpellingProposals, build_spelling_proposals
from holo.intension.cooccurrence import ContextGroups
from holo.intension.features import build_initial_weights
from holo.intension.value_model import ValueAttributes
from holo.realizer.error_inputs import ProposalRequest, ValuePairs
from holo.rules.violations import ViolationCounter
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    KeyCache,
    factorize_keys,
    find_nonzero,
    find_nonzero_cells,
    gather_cells,
    gather_or_default,
    gather_rows,
    get_batch_size,
    map_parallel,
    pad_to_length,
    segment_rank,
    segment_sum,
)

_MAX_TRAINING_ROWS_PER_BATCH_ROW = 10  # bounds how often a rule's training rows are sorted
_POSTERIOR_COST = 6  # cost of computing a cell's posterior, relative to screening it


@dataclass(frozen=True)
class CellScorer:
    """A model whose vocabulary covers a batch and all the candidates proposed for it."""

    model: CleaningModel
    settings: ModelSettings
    proposals: SpellingProposals
    violation_counters: list[ViolationCounter]  # one for each of `model.fitted_rules`
    is_searched: np.ndarray  # [codes]: `proposals` covers the value
    base_model: CleaningModel  # has the same counts as `model`, and caches the indexes on them across batches

    @classmethod
    def from_model(
        cls,
        model: CleaningModel,
        settings: ModelSettings,
        vocabulary: Vocabulary,
        codes: Tensor,
        previous_scorer: Self | None = None,
    ) -> Self:
        """Prepare `model` to score `codes`, reusing the proposals of `previous_scorer`.

        `vocabulary` must equal or extend the vocabulary of `previous_scorer`.
        """
        intension_params = settings.intension.hyperparameters
        is_requested, was_searched = np.zeros((2, len(vocabulary)), bool)
        is_requested[codes.flatten().cpu().numpy()] = settings.realizer.enabled
        base_model = previous_scorer.base_model if previous_scorer else model
        if previous_scorer:
            model, was_searched[: len(previous_scorer.is_searched)] = (
                previous_scorer.model,
                previous_scorer.is_searched,
            )
        request = ProposalRequest(
            vocabulary=vocabulary,
            is_requested=is_requested & ~was_searched,
            counts=pad_to_length(model.cooccurrence.value_counts, len(vocabulary)).cpu().numpy(),
            allows_unseen_values=settings.realizer.rewrites,
            device=model.device,
            unit_rewrites=model.unit_rewrites,
            character_substitutions=model.character_substitutions,
            character_model=model.value_model.character_model,
            params=settings.realizer.hyperparameters,
            intension_params=intension_params.characters,
        )
        vocabulary, proposals = build_spelling_proposals(
            request,
            base_model.spelling_index,
            model.realizer.error_types,
            settings.inference.hyperparameters.candidates,
        )
        model = model.extend_vocabulary(vocabulary, intension_params)
        counters = [
            ViolationCounter(fitted_rule.rule, vocabulary, model.device) for fitted_rule in model.fitted_rules
        ]
        return cls(
            model,
            settings,
            previous_scorer.proposals.merge_proposals(proposals) if previous_scorer else proposals,
            counters,
            is_requested | was_searched,
            base_model,
        )

    @property
    def value_attributes(self) -> ValueAttributes:
        return self.model.value_model.attributes

    def get_batch_size(self, cost: int) -> int:
        """Return the number of items per batch, where one item costs as much as screening `cost` cells."""
        # Each batch sorts a rule's training rows again, so the batch count must not grow with the table.
        min_sizes = [
            len(fitted_rule.training_rows) // _MAX_TRAINING_ROWS_PER_BATCH_ROW
            for fitted_rule in self.model.fitted_rules
        ]
        return max(
            get_batch_size(self.settings.inference.chunk_cells, self.model.device) // cost, 1, *min_sizes
        )

    @property
    def posterior_batch_size(self) -> int:
        return self.get_batch_size(_POSTERIOR_COST)

    @cached_property
    def frequent_codes(self) -> Tensor:
        """[columns, ranks]: the values that are candidates for every cell, padded with `NULL_CODE`."""
        params = self.settings.inference.hyperparameters.candidates
        counts = self.base_model.cooccurrence
        columns = self.base_model.value_model.attributes.columns[: len(counts.value_counts)]
        codes = find_nonzero(
            counts.value_counts
            >= (params.min_candidate_fraction * counts.column_totals[columns]).clamp(min=2)
        )
        ranks = segment_rank(columns[codes], counts.value_counts[codes])
        return codes.new_full(
            (len(counts.column_totals), round(1 / params.min_candidate_fraction)), NULL_CODE
        ).index_put_((columns[codes], ranks), codes)

    @cached_property
    def untrained_scorer(self) -> "CellScorer":
        """A copy with the initial intension weights."""
        weights = build_initial_weights(self.model.contexts, self.model.feature_names)
        return replace(self, model=replace(self.model, intension_weights=weights))

    @cached_property
    def expected_corruption_counts(self) -> Tensor:
        """[codes]: the expected number of cells in which an error produced the value.

        sum over proposals v and error types t of count(v) * rate(t) * P(value | v, t)
        """
        model, proposals = self.model, self.proposals
        pair_indices, differences = proposals.similar_pair_indices, proposals.differences
        if not len(pair_indices):
            return model.intension_weights.new_zeros(len(model.vocabulary))
        observed_codes = proposals.observed_codes[pair_indices]
        proposed_codes = proposals.proposed_codes[pair_indices]
        columns = self.value_attributes.columns[observed_codes]
        is_unit_rewrite = proposals.unit_rewrite_codes[observed_codes] == proposed_codes
        pairs = ValuePairs(
            model.vocabulary.texts,
            proposed_codes,
            observed_codes,
            columns,
            is_unit_rewrite,
            differences,
            model.realizer.typo_model,
            self.settings.realizer.hyperparameters,
        )
        error_probs = model.realizer.compute_emission_probs(pairs) * model.realizer.get_trace_rates(columns)
        # A proposal that no row holds comes from a rewrite. Counts cannot rule it out, so it is infinite.
        proposed_counts = gather_or_default(model.cooccurrence.value_counts, proposed_codes)
        expected_counts = torch.where(
            (proposed_counts > 0) & ~is_unit_rewrite, error_probs.sum(1) * proposed_counts, torch.inf
        )
        return segment_sum(expected_counts.float(), observed_codes, len(model.vocabulary))


@dataclass(frozen=True)
class CellIndices:
    """The row and column indices of some cells, each of shape [cells]."""

    rows: Tensor
    columns: Tensor

    @classmethod
    def from_mask(cls, mask: Tensor) -> Self:
        return cls(*find_nonzero_cells(mask))

    def __len__(self) -> int:
        return len(self.rows)

    def gather_values(self, table: Tensor) -> Tensor:
        return gather_cells(table, self.rows, self.columns)

    def to_mask(self, table: Tensor) -> Tensor:
        """Return a mask with the shape of `table` that is true at these cells."""
        return self.scatter_values(
            torch.zeros_like(table, dtype=torch.bool), torch.ones_like(self.rows, dtype=torch.bool)
        )

    def scatter_values(self, table: Tensor, values: Tensor) -> Tensor:
        """Return a copy of `table` with `values` at these cells."""
        return table.index_put((self.rows, self.columns), values)


@dataclass(frozen=True)
class ScoringBatch:
    """The rows being scored. The code tensors are [rows, columns]."""

    scorer: CellScorer
    observed_codes: Tensor
    context_codes: Tensor  # as context for other cells: errors are imputed or `NULL_CODE`
    counted_codes: Tensor  # as included in the model's counts; all `NULL_CODE` for a new row

    @cached_property
    def context_tokens(self) -> Tensor:
        return self.scorer.value_attributes.tokenize_rows(self.context_codes)

    @cached_property
    def counted_tokens(self) -> Tensor:
        return self.scorer.value_attributes.tokenize_rows(self.counted_codes)

    @cached_property
    def is_counted_token(self) -> Tensor:
        return self.context_tokens == self.counted_tokens

    @cached_property
    def observed_value_counts(self) -> Tensor:
        """[rows, columns]: the number of other rows that have each cell's observed value."""
        own_codes = self.counted_tokens[:, : self.observed_codes.shape[1]]
        return self.scorer.model.cooccurrence.count_leave_one_out(self.observed_codes, own_codes)

    @cached_property
    def is_swapped(self) -> Tensor:
        """[rows, columns]: the cell is part of a proposed column swap."""
        if not self.scorer.model.column_swaps.has_swaps:
            return torch.zeros_like(self.observed_codes, dtype=torch.bool)
        return self.unswapped_codes != NULL_CODE

    @cached_property
    def is_training_row(self) -> Tensor:
        return (self.counted_codes != NULL_CODE).any(1)

    @cached_property
    def unswapped_codes(self) -> Tensor:
        """[rows, columns]: each cell's code after undoing a proposed column swap, or `NULL_CODE`."""
        return self.scorer.model.column_swaps.propose_corrections(
            self.observed_codes, self.scorer.value_attributes.columns
        )

    def map_chunks[Result](self, function: Callable[["ScoringBatch", slice], Result]) -> list[Result]:
        """Return `function(chunk, row_slice)` for each chunk of rows, computed in parallel."""
        chunk_size = self.scorer.get_batch_size(self.context_codes.shape[1])
        row_slices = [
            slice(start, start + chunk_size)
            for start in range(0, max(len(self.context_codes), 1), chunk_size)
        ]

        def process_chunk(rows: slice) -> Result:
            return function(
                ScoringBatch(
                    self.scorer, self.observed_codes[rows], self.context_codes[rows], self.counted_codes[rows]
                ),
                rows,
            )

        if len(row_slices) > 1:
            self.scorer.model.cooccurrence.build_indexes()
        return list(map_parallel(process_chunk, row_slices, self.context_codes.device))

    def create_screening_cache(self) -> KeyCache | None:
        """Return a cache for `screen_cells` in `map_chunks`, or None if there is only one chunk."""
        if len(self.context_codes) <= self.scorer.get_batch_size(self.context_codes.shape[1]):
            return None
        return KeyCache(self.context_codes.device)

    def restrict_to_cells(self, cells: CellIndices) -> tuple["ScoringBatch", CellIndices]:
        """Return the batch of the rows that contain `cells`, and `cells` reindexed for that batch."""
        rows, local_rows = factorize_keys(cells.rows)
        return self.select_rows(rows), CellIndices(local_rows, cells.columns)

    def select_rows(self, rows: Tensor) -> "ScoringBatch":
        return ScoringBatch(
            self.scorer,
            *(
                gather_rows(codes, rows)
                for codes in (self.observed_codes, self.context_codes, self.counted_codes)
            ),
        )

    def find_context_groups(self, cells: CellIndices) -> ContextGroups:
        """Return the groups of counted rows that share each context of `cells`."""
        model = self.scorer.model
        keys = model.contexts.compute_cell_keys(self.context_tokens, cells.rows, cells.columns)
        includes_own_row = model.contexts.compare_cell_tokens(
            self.is_counted_token, cells.rows, cells.columns
        )
        return model.cooccurrence.find_groups(
            keys, includes_own_row, cells.gather_values(self.counted_tokens)
        )

    def predict_missing_probs(self, cells: CellIndices) -> Tensor:
        """Return [cells]: the probability that each cell is missing, given the rest of its row."""
        is_counted = self.is_training_row[cells.rows]
        is_missing = gather_or_default(
            self.scorer.value_attributes.is_missing, cells.gather_values(self.observed_codes)
        )
        own_counts = torch.stack([is_counted, is_counted & is_missing], 1).float()
        return self.scorer.model.missingness_model.predict_missing_probs(
            self.context_tokens, self.counted_tokens, cells.rows, cells.columns, own_counts
        )
