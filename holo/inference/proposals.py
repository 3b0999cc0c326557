"""Candidates derived from a value's spelling alone, computed once per distinct value."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from holo.inference.hyperparameters import CandidateHyperparameters
from holo.realizer.builtin_errors import UnitMismatch
from holo.realizer.error_inputs import ProposalRequest
from holo.realizer.error_types import ErrorTypeList
from holo.similarity.characters import get_text_lengths
from holo.similarity.edit_operations import MAX_COMPARED_LENGTH, EditOperations, compute_edit_operations
from holo.similarity.spellings import (
    MAX_BRUTE_FORCE_TARGETS,
    DeletionSignatures,
    SingleEditIndex,
    find_nearest_by_edit_distance,
)
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    arange_like,
    find_nonzero,
    gather_or_default,
    gather_rows,
    get_batch_size,
    map_parallel,
    pack_keys,
    pad_to_length,
    segment_rank,
    unpack_keys,
)

_SEARCH_BATCH_SIZE = 8000  # values per search task


@dataclass(frozen=True)
class SpellingProposals:
    """Pairs of an observed value and a proposed true value, sorted by the observed code."""

    observed_codes: Tensor  # [proposals]
    proposed_codes: Tensor  # [proposals]
    unit_rewrite_codes: Tensor  # [codes]: the result of a unit rewrite, or `NULL_CODE`
    similar_pair_indices: Tensor  # the proposals whose texts are similar, in the order of `differences`
    differences: EditOperations
    forced_pairs: Tensor  # packed (proposed, observed) codes that are compared at any edit distance

    def merge_proposals(self, additional: "SpellingProposals") -> "SpellingProposals":
        """Return the union with `additional`, which covers other values and may have a larger vocabulary."""
        observed_codes, order = torch.cat([self.observed_codes, additional.observed_codes]).sort(stable=True)
        inverse_order = torch.empty_like(order).scatter_(0, order, arange_like(order))
        return SpellingProposals(
            observed_codes,
            torch.cat([self.proposed_codes, additional.proposed_codes])[order],
            torch.maximum(
                gather_or_default(
                    self.unit_rewrite_codes, arange_like(additional.unit_rewrite_codes), NULL_CODE
                ),
                additional.unit_rewrite_codes,
            ),
            inverse_order[
                torch.cat(
                    [self.similar_pair_indices, additional.similar_pair_indices + len(self.observed_codes)]
                )
            ],
            EditOperations.from_batches([self.differences, additional.differences]),
            torch.cat([self.forced_pairs, additional.forced_pairs]),
        )

    def get_segments(self, observed_codes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the start index and the number of the proposals for each of `observed_codes`."""
        starts, lengths = self._segments
        return gather_rows(starts, observed_codes), gather_rows(lengths, observed_codes)

    @cached_property
    def _segments(self) -> tuple[Tensor, Tensor]:
        lengths = torch.bincount(self.observed_codes, minlength=len(self.unit_rewrite_codes))
        return lengths.cumsum(0) - lengths, lengths


@dataclass(frozen=True)
class NearSpellings:
    """A search result that a model keeps for its columns of many values, which are slow to search again."""

    is_searched: Tensor  # [codes]
    pairs: Tensor  # [2, pairs]: as `SpellingIndex.find_similar_values` returns them


@dataclass(frozen=True)
class SpellingIndex:
    """Finds more frequent near spellings, and caches each column's search index across batches."""

    vocabulary: Vocabulary
    value_counts: Tensor
    known: NearSpellings | None = None
    _target_codes: dict[int, np.ndarray] = field(default_factory=dict)
    _indexes: dict[int, SingleEditIndex] = field(default_factory=dict)

    def find_similar_values(
        self, vocabulary: Vocabulary, query_codes: np.ndarray, params: CandidateHyperparameters
    ) -> Tensor:
        """Return [2, pairs]: codes from `query_codes`, and near spellings that are at least twice as
        frequent.

        `vocabulary` may extend the index's own.
        """
        query_codes, known_pairs = self._lookup_known_pairs(query_codes)
        # A query needs a target that is twice as frequent, and similar numbers are no evidence of a typo.
        columns = vocabulary.column_indices[query_codes]
        query_counts = self._padded_counts.take(query_codes, mode="clip") * (
            query_codes < len(self.vocabulary)
        )
        is_text = np.array([value_format.kind == "text" for value_format in vocabulary.formats])
        query_codes = query_codes[
            (2 * np.maximum(query_counts, 1) <= self._max_counts[columns])
            & (is_text[columns] | np.isnan(vocabulary.numbers[query_codes]))
        ]
        query_codes = _select_comparable_codes(vocabulary, query_codes)
        columns, device = vocabulary.column_indices[query_codes], self.value_counts.device
        batch_size = get_batch_size(_SEARCH_BATCH_SIZE, device)
        for column in np.unique(columns).tolist():
            if column not in self._indexes:
                self._indexes[column] = SingleEditIndex(
                    vocabulary.texts[self._get_target_codes(column)], device
                )
        query_codes = query_codes[np.argsort(columns, kind="stable")]
        blocks = [query_codes[start : start + batch_size] for start in range(0, len(query_codes), batch_size)]
        search_block = partial(self._search_block, vocabulary, params)
        return torch.cat([known_pairs, *map_parallel(search_block, blocks, device)], 1)

    def _search_block(
        self, vocabulary: Vocabulary, params: CandidateHyperparameters, codes: np.ndarray
    ) -> Tensor:
        """Return [2, pairs] for the query `codes`, which are sorted by column."""
        counts, texts = self.value_counts, vocabulary.texts[codes]
        columns, starts = np.unique(vocabulary.column_indices[codes], return_index=True)
        signatures = DeletionSignatures.from_texts(texts, counts.device).split_texts(starts[1:].tolist())
        matches = []
        for column, (start, end), column_signatures in zip(
            columns.tolist(), pairwise([*starts.tolist(), len(codes)]), signatures, strict=True
        ):
            targets = self._get_target_codes(column)
            query_indices, target_indices = self._indexes[column].match_signatures(column_signatures)
            matches.append((query_indices.cpu().numpy(), targets[target_indices.cpu().numpy()]))
            leading_targets = targets[:MAX_BRUTE_FORCE_TARGETS]
            min_count = params.min_distant_target_fraction * self._column_totals[column]
            if len(frequent_targets := leading_targets[self._padded_counts[leading_targets] >= min_count]):
                queries, nearest = find_nearest_by_edit_distance(
                    texts[start:end], vocabulary.texts[frequent_targets]
                )
                matches.append((queries + start, targets[nearest]))
        queries, targets = map(np.concatenate, zip(*matches, strict=True))
        pairs = torch.as_tensor(np.stack([codes[queries], targets]), device=counts.device)
        pairs = pairs[:, gather_rows(counts, pairs[1]) >= 2 * gather_or_default(counts, pairs[0])]
        pairs = torch.stack(unpack_keys(pack_keys(*pairs).unique()))
        return pairs[:, segment_rank(pairs[0], counts[pairs[1]]) < params.max_near_spellings]

    def _lookup_known_pairs(self, query_codes: np.ndarray) -> tuple[np.ndarray, Tensor]:
        """Return the codes that `known` does not cover, and the others' pairs that still fit the counts."""
        counts = self.value_counts
        if not self.known:
            return query_codes, counts.new_zeros((2, 0), dtype=torch.long)
        codes, pairs = self.known.pairs.new_tensor(query_codes), self.known.pairs
        is_known = gather_or_default(self.known.is_searched, codes)
        is_requested = torch.zeros_like(self.known.is_searched).index_fill_(0, codes[is_known], True)
        pairs = pairs.index_select(1, find_nonzero(gather_rows(is_requested, pairs[0])))
        pairs = pairs[:, counts[pairs[1]] >= 2 * counts[pairs[0]].clamp(min=1)]
        return query_codes[~is_known.cpu().numpy()], pairs

    @cached_property
    def _padded_counts(self) -> np.ndarray:
        return pad_to_length(self.value_counts, len(self.vocabulary)).cpu().numpy()

    @cached_property
    def _column_totals(self) -> np.ndarray:
        return np.bincount(self.vocabulary.column_indices, self._padded_counts)

    @cached_property
    def _max_counts(self) -> np.ndarray:
        """[columns]: the count of the most frequent target."""
        codes = _select_comparable_codes(self.vocabulary, np.flatnonzero(self._padded_counts >= 2))
        max_counts = np.zeros(len(self.vocabulary.column_names))
        np.maximum.at(
            max_counts, self.vocabulary.column_indices[codes], self._padded_counts[codes].astype(float)
        )
        return max_counts

    def _get_target_codes(self, column: int) -> np.ndarray:
        """Return the repeated, comparable values of `column`, most frequent first."""
        if column not in self._target_codes:
            codes = self.vocabulary.codes_by_column[column]
            codes = _select_comparable_codes(self.vocabulary, codes[self._padded_counts[codes] >= 2])
            self._target_codes[column] = codes[np.argsort(-self._padded_counts[codes], kind="stable")]
        return self._target_codes[column]


def _select_comparable_codes(vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
    return codes[
        ~vocabulary.is_blank[codes] & (get_text_lengths(vocabulary.texts[codes]) <= MAX_COMPARED_LENGTH)
    ]


def build_spelling_proposals(
    request: ProposalRequest,
    spelling_index: SpellingIndex,
    error_types: ErrorTypeList,
    params: CandidateHyperparameters,
) -> tuple[Vocabulary, SpellingProposals]:
    """Return the vocabulary extended by rewritten values, and the proposals for the requested values."""
    counts = spelling_index.value_counts
    near_pairs = spelling_index.find_similar_values(
        request.vocabulary, np.flatnonzero(request.is_requested & error_types.uses_near_spellings), params
    )
    near_pairs = near_pairs[
        :,
        counts[near_pairs[1]]
        >= params.min_proposal_count_ratio * (gather_or_default(counts, near_pairs[0]) - 1),
    ]
    vocabulary, pairs_by_type = collect_proposals(request, error_types)

    no_pairs = near_pairs[:, :0]
    unit_pairs = pairs_by_type.get(UnitMismatch.name, no_pairs)
    unit_rewrite_codes = torch.full((len(vocabulary),), NULL_CODE, device=counts.device)
    unit_rewrite_codes[unit_pairs[0]] = unit_pairs[1]
    # Unit rewrites are forced through `unit_rewrite_codes`, which is cheaper to look up.
    forcing_names = [
        error_type.name
        for error_type in error_types
        if error_type.forces_comparison and error_type.name != UnitMismatch.name
    ]
    forced_codes = torch.cat([no_pairs, *(pairs_by_type[name] for name in forcing_names)], 1)
    forced_pairs = pack_keys(forced_codes[1], forced_codes[0])

    observed_codes, proposed_codes = torch.cat([near_pairs, *pairs_by_type.values()], 1)
    order = observed_codes.argsort(stable=True)
    observed_codes, proposed_codes = observed_codes[order], proposed_codes[order]
    is_forced = (unit_rewrite_codes[observed_codes] == proposed_codes) | torch.isin(
        pack_keys(proposed_codes, observed_codes), forced_pairs
    )
    comparisons = compute_edit_operations(vocabulary.texts, proposed_codes, observed_codes, is_forced)
    return vocabulary, SpellingProposals(
        observed_codes, proposed_codes, unit_rewrite_codes, *comparisons, forced_pairs
    )


def collect_proposals(
    request: ProposalRequest, error_types: ErrorTypeList
) -> tuple[Vocabulary, dict[str, Tensor]]:
    """Return the vocabulary extended by all candidates, and each error type's proposals by its name.

    Proposals are [2, proposals]: observed codes and candidate codes. The types with `forces_comparison` run
    first, so their unseen candidates get the lower codes, which win ties.
    """
    vocabulary, pairs_by_type = request.vocabulary, {}
    for error_type in sorted(error_types, key=lambda error_type: not error_type.forces_comparison):
        blocks = [np.zeros((2, 0), np.int64)]
        for proposal in error_type.propose_candidates(request):
            values = pa.array(proposal.candidate_values, pa.large_string())
            vocabulary, codes = vocabulary.encode_columns({proposal.column: values})
            blocks.append(np.stack([proposal.observed_codes, codes[proposal.column]]))
        pairs_by_type[error_type.name] = torch.as_tensor(np.concatenate(blocks, 1), device=request.device)
    return vocabulary, pairs_by_type
