"""Holistic repair (Chu, Ilyas and Papotti, 2013): remove all violations with few cell changes.

Cells are the vertices of the conflict hypergraph, and violations are its edges. The cells of a vertex cover
are set to null, which leaves a consistent table. Each then gets a value that causes no violation.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from holo.inference.batch import CellIndices
from holo.inference.predictions import CandidateProbabilities
from holo.repair.hyperparameters import MethodHyperparameters
from holo.rules.counting import factorize_rows
from holo.rules.vertex_cover import argsort_by_priority, find_independent_rows, run_primal_dual
from holo.rules.violations import ViolationCounter
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    find_nonzero,
    find_sorted,
    gather_or_default,
    index_fields,
    pack_keys,
    segment_argmax,
)

RepairCandidates = tuple[Tensor, Tensor, Tensor]  # [candidates] each: cell index, code and preference score


def compute_holistic_repair(
    counters: Sequence[ViolationCounter],
    vocabulary: Vocabulary,
    table: Tensor,
    costs: Tensor,
    candidates: CandidateProbabilities,
    blank_codes: Tensor,
    negative_labels: Tensor,
    params: MethodHyperparameters,
) -> Tensor:
    """Return the repaired `[rows, columns]` table. A cell with infinite `costs` is not changed.

    `blank_codes` is each column's code of the empty value. `negative_labels` is `[labels, 3]`: the row,
    column and code of values that must not be assigned.
    """
    for _ in range(params.max_passes):
        priorities = run_primal_dual(counters, table, costs)
        cover = CellIndices.from_mask(priorities.isfinite())
        if not len(cover):
            break
        cover = index_fields(cover, argsort_by_priority(cover.gather_values(priorities)))
        filler = _CoverFiller(counters, vocabulary, table, cover, candidates, negative_labels, params)
        cover = filler.fill_cells(filler.fill_cells(cover, filler.propose_observed), filler.propose_posterior)
        # A second error in the row can block the correct value, so null the row's other suspect cells.
        is_blocked_row = cover.to_mask(table).any(1, keepdim=True)
        blocking_cells = CellIndices.from_mask(
            is_blocked_row & (costs < params.max_suspect_cost) & (filler.table == table)
        )
        filler.table[blocking_cells.rows, blocking_cells.columns] = NULL_CODE
        cover = concatenate_fields([filler.fill_cells(cover, filler.propose_posterior), blocking_cells])
        for propose in (
            filler.propose_observed,
            filler.propose_posterior,
            filler.propose_rule_neighbors,
            filler.propose_column_values,
        ):
            cover = filler.fill_cells(cover, propose)
        table = cover.scatter_values(filler.table, blank_codes[cover.columns])
        costs = costs.masked_fill(cover.to_mask(table), torch.inf)
    return table


class _CoverFiller:
    """Assigns values to the cover cells of `table`, which start as null, without causing violations."""

    def __init__(
        self,
        counters: Sequence[ViolationCounter],
        vocabulary: Vocabulary,
        table: Tensor,
        cover: CellIndices,
        candidates: CandidateProbabilities,
        negative_labels: Tensor,
        params: MethodHyperparameters,
    ) -> None:
        self._params = params
        self._excluded_keys = pack_keys(negative_labels[:, 0], negative_labels[:, 2])
        self._counters, self._observed_codes, self._candidates = counters, table, candidates
        self.table = table.masked_fill(cover.to_mask(table), NULL_CODE)
        self._numbers = torch.as_tensor(vocabulary.numbers, device=table.device)
        self._ranks = self._numbers.argsort(stable=True).argsort()
        self._is_blank = torch.as_tensor(vocabulary.is_blank, device=table.device)
        self._columns = torch.as_tensor(vocabulary.column_indices, device=table.device)

    def fill_cells(
        self, cells: CellIndices, propose: Callable[[CellIndices], RepairCandidates]
    ) -> CellIndices:
        """Assign each cell its best consistent candidate from `propose`. Return the cells that stay null.

        If two assignments conflict, the earlier cell is assigned and the later one is retried.
        """
        pending, present_codes = arange_like(cells.rows), self.table[self.table != NULL_CODE]
        value_counts = torch.bincount(present_codes, minlength=len(self._is_blank))
        self._value_counts = value_counts.masked_fill(self._is_blank, 0)
        for _ in range(self._params.max_fill_iterations):
            if not len(pending):
                break
            # A value is tested with the rest of its row fixed, so fill one cell per row.
            rows = cells.rows[pending]
            current = pending[segment_argmax(-pending, rows, len(self.table))[rows] == arange_like(rows)]
            codes = self._select_consistent_codes(index_fields(cells, current), propose)
            assigned, codes = index_fields(cells, current[codes != NULL_CODE]), codes[codes != NULL_CODE]
            updated_rows = self._build_updated_rows(assigned, codes)
            is_independent = torch.ones_like(codes, dtype=torch.bool)
            for counter in self._counters:
                indices = find_nonzero(torch.isin(assigned.columns, codes.new_tensor(counter.column_indices)))
                is_independent[indices] &= find_independent_rows(counter, updated_rows[indices])
            rows, columns = assigned.rows[is_independent], assigned.columns[is_independent]
            self.table[rows, columns] = codes[is_independent]
            is_postponed = index_fields(assigned, find_nonzero(~is_independent)).to_mask(self.table)
            pending = pending[
                ~torch.isin(pending, current) | index_fields(cells, pending).gather_values(is_postponed)
            ]
        return index_fields(cells, find_nonzero(cells.gather_values(self.table) == NULL_CODE))

    def propose_observed(self, cells: CellIndices) -> RepairCandidates:
        """Propose the observed value, since the cover may not be minimal."""
        return (
            arange_like(cells.rows),
            cells.gather_values(self._observed_codes),
            torch.zeros_like(cells.rows),
        )

    def propose_posterior(self, cells: CellIndices) -> RepairCandidates:
        """Propose the posterior's candidates, scored by their probability."""
        candidates, (keys, order) = self._candidates, pack_keys(cells.rows, cells.columns).sort()
        key_indices = find_sorted(keys, pack_keys(candidates.rows, candidates.columns))
        is_requested = key_indices >= 0
        return (
            order[key_indices[is_requested]],
            candidates.codes[is_requested],
            candidates.probs[is_requested],
        )

    def propose_rule_neighbors(self, cells: CellIndices) -> RepairCandidates:
        """Propose the values of the two rows that are nearest in each rule's other columns.

        These solve the cell's repair expressions: the value that an equality requires, or the bounds that an
        inequality sets.
        """
        cell_indices, codes = [cells.rows[:0]], [cells.rows[:0]]
        for counter in self._counters:
            for column in counter.column_indices:
                indices = find_nonzero(cells.columns == column)
                donor_rows = find_nonzero(gather_or_default(self._value_counts, self.table[:, column]) > 0)
                if len(indices) and len(donor_rows):
                    other_columns = [index for index in counter.column_indices if index != column]
                    keys = factorize_rows(gather_or_default(self._ranks, self.table[:, other_columns]))
                    sorted_keys, order = keys[donor_rows].sort(stable=True)
                    upper = torch.searchsorted(sorted_keys, keys[cells.rows[indices]])
                    cell_indices += [indices, indices]
                    for nearest in (upper - 1, upper):
                        codes.append(self.table[donor_rows[order[nearest.clamp(0, len(order) - 1)]], column])
        return self._score_by_distance(cells, torch.cat(cell_indices), torch.cat(codes))

    def propose_column_values(self, cells: CellIndices) -> RepairCandidates:
        """Propose the column's most frequent values, up to `max_candidate_trials` pairs in total."""
        pairs = []
        for column in cells.columns.unique().tolist():
            values = find_nonzero((self._columns == column) & (self._value_counts > 0))
            order = self._value_counts[values].argsort(descending=True, stable=True)
            trial_codes = values[order[: self._params.max_candidate_trials // len(cells)]]
            pairs.append(torch.cartesian_prod(find_nonzero(cells.columns == column), trial_codes))
        return self._score_by_distance(cells, *torch.cat(pairs).T)

    def _score_by_distance(self, cells: CellIndices, cell_indices: Tensor, codes: Tensor) -> RepairCandidates:
        """Score numbers by their distance from the observed value, and other values by frequency."""
        observed_codes = cells.gather_values(self._observed_codes)[cell_indices]
        distances = (self._numbers[codes] - self._numbers[observed_codes]).abs()
        return cell_indices, codes, torch.where(distances.isnan(), -1 / self._value_counts[codes], -distances)

    def _select_consistent_codes(
        self, cells: CellIndices, propose: Callable[[CellIndices], RepairCandidates]
    ) -> Tensor:
        """Return each cell's highest-scoring candidate that causes no violation, or `NULL_CODE`."""
        cell_indices, codes, scores = propose(cells)
        is_allowed = ~torch.isin(pack_keys(cells.rows[cell_indices], codes), self._excluded_keys)
        cell_indices, codes, scores = cell_indices[is_allowed], codes[is_allowed], scores[is_allowed]
        for counter in self._counters:
            rule_columns = codes.new_tensor(counter.column_indices)
            proposed_cells = index_fields(cells, cell_indices)
            indices = find_nonzero(torch.isin(proposed_cells.columns, rule_columns))
            reference = counter.select_rule_columns(self.table)
            current_rows = reference[proposed_cells.rows[indices]]
            trial_rows = torch.where(
                proposed_cells.columns[indices, None] == rule_columns, codes[indices, None], current_rows
            )
            is_consistent = torch.ones_like(codes, dtype=torch.bool)
            is_consistent[indices] = counter.count_violations(trial_rows, reference, current_rows) == 0
            cell_indices = cell_indices[is_consistent]
            codes = codes[is_consistent]
            scores = scores[is_consistent]
        return gather_or_default(codes, segment_argmax(scores, cell_indices, len(cells)), NULL_CODE)

    def _build_updated_rows(self, cells: CellIndices, codes: Tensor) -> Tensor:
        """Return the row of each of `cells`, with that cell set to its element of `codes`."""
        return self.table[cells.rows].index_put((arange_like(codes), cells.columns), codes)
