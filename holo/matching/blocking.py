"""Blocking: generate candidate pairs without enumerating all pairs of records."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from holo.matching.minhash import MinHashIndex
from holo.matching.records import MISSING_CODE, RecordPairs, Records
from holo.matching.settings import BlockingSettings
from holo.similarity.nearest_neighbors import VectorIndex
from holo.tensor_ops import (
    expand_segments,
    find_sorted,
    gather_rows,
    get_batch_size,
    hash_combine,
    map_parallel,
    pack_keys,
    segment_rank,
)

_QUERY_BATCH_SIZE = 1 << 16
_EXACT_OVERSAMPLING = 5  # neighbours retrieved for reranking, per neighbour kept, in an exact search
_MAX_BLOCK_SIZE = 50  # a value that more target records share generates no candidates
_MAX_TRANSITIVE_NEIGHBORS = 12  # other matches of a record that each of its matches is paired with
_MAX_THIRD_HOP_NEIGHBORS = 3  # matches followed in the last step of a path of length 3


@dataclass(frozen=True)
class Blocker:
    records: Records
    settings: BlockingSettings
    seed: int

    def generate_candidates(self) -> RecordPairs:
        """Pair records that have similar n-grams, share a rare value, or are identical."""
        records, (left, right) = self.records, self.records.side_indices
        if records.right_offset is None:
            copies = records.nonempty_indices[
                ~gather_rows(records.is_representative, records.nonempty_indices)
            ]
            exact_duplicates = torch.stack([records.representative_indices[copies], copies])
            neighbors = self.find_neighbors(left, left, self.settings.neighbours + 1)
            return RecordPairs.from_indices(*torch.cat([neighbors, exact_duplicates], 1))
        neighbor_pairs = [
            self.find_neighbors(*direction, self.settings.neighbours)
            for direction in ((right, left), (left, right))
        ]
        return RecordPairs.from_indices(*torch.cat(neighbor_pairs, 1))

    def find_neighbors(self, queries: Tensor, targets: Tensor, count: int) -> Tensor:
        """Return `[2, pairs]` record indices: queries in row 0 and their neighbours among `targets` in row 1.

        The neighbours of a query do not depend on the other queries.
        """
        # Only the first few of identical targets are searched.
        if not gather_rows(self.records.is_representative, targets).all():
            ranks = segment_rank(gather_rows(self.records.representative_indices, targets), -targets)
            targets = targets[ranks < max(count // 2, 1)]
        pair_blocks = [self.find_ngram_neighbors(queries, targets, count)]
        if self._is_exact:  # otherwise the sort orders of the index include the values
            pair_blocks += [
                self._find_shared_value_pairs(column.codes, queries, targets)
                for column in self.records.encoded_fields
            ]
        return torch.cat(pair_blocks, 1)

    def find_ngram_neighbors(self, queries: Tensor, targets: Tensor, count: int) -> Tensor:
        """As `find_neighbors`, without the pairs that only share a rare value."""
        if self._is_exact:
            return self._search_exactly(queries, targets, count)
        return self._index.find_neighbors(queries, targets, count, self.settings.probes)

    @cached_property
    def _is_exact(self) -> bool:
        """Whether the fitted tables are small. New records have no effect, so neither has their number."""
        fitted_count = self.records.fitted_record_count
        return all(
            int((rows < fitted_count).sum()) <= self.settings.exact_up_to
            for rows in self.records.side_indices
        )

    @cached_property
    def _index(self) -> MinHashIndex:
        return self.records.get_cached(("minhash", self.seed), lambda: MinHashIndex(self.records, self.seed))

    def _search_exactly(self, queries: Tensor, targets: Tensor, count: int) -> Tensor:
        """Search all targets by random projections, and rerank a shortlist by the TF-IDF cosine."""
        ngram_vectors, dimensions = self.records.ngram_vectors, 2 * self.settings.dimensions
        target_projections = ngram_vectors.project_to_dense(dimensions, self.seed, targets)
        index = VectorIndex(target_projections, max_exact_targets=len(targets))

        def search_batch(batch: Tensor) -> Tensor:
            positions = find_sorted(targets, batch)
            projections = (
                target_projections[positions]
                if (positions >= 0).all()
                else ngram_vectors.project_to_dense(dimensions, self.seed, batch)
            )
            shortlist = index.find_neighbors(projections, count * _EXACT_OVERSAMPLING)
            query_indices, target_indices = batch[:, None].expand_as(shortlist), targets[shortlist]
            cosines = (
                ngram_vectors.compute_dot_products(query_indices.flatten(), target_indices.flatten())
                .view(shortlist.shape)
                .masked_fill(shortlist < 0, 0)
            )
            top_cosines, top_indices = cosines.topk(min(count, shortlist.shape[1]))
            pairs = torch.stack([query_indices.gather(1, top_indices), target_indices.gather(1, top_indices)])
            return pairs[:, top_cosines > 0]

        batches = queries.chunk(2 + len(queries) // get_batch_size(_QUERY_BATCH_SIZE, queries.device))
        return torch.cat(list(map_parallel(search_batch, batches, queries.device)), 1)

    def _find_shared_value_pairs(self, codes: Tensor, queries: Tensor, targets: Tensor) -> Tensor:
        """Pair each query whose value is rare with up to `settings.partners` targets with that value."""
        targets = targets[codes[targets].argsort(stable=True)]
        block_sizes = torch.bincount(codes[targets], minlength=len(codes) + 1)
        block_starts = block_sizes.cumsum(0) - block_sizes
        queries = queries[(codes[queries] != MISSING_CODE) & (block_sizes[codes[queries]] <= _MAX_BLOCK_SIZE)]
        segment_ids, positions = expand_segments(
            block_sizes[codes[queries]].clamp(max=self.settings.partners)
        )
        query_indices = queries[segment_ids]
        query_codes = codes[query_indices]
        ngram_counts = self.records.ngram_vectors.feature_counts[query_indices]
        random_offsets = hash_combine(ngram_counts, query_codes, self.seed) >> 40
        target_positions = block_starts[query_codes] + (random_offsets + positions) % block_sizes[query_codes]
        return torch.stack([query_indices, targets[target_positions]])


def find_transitive_pairs(matches: RecordPairs) -> RecordPairs:
    """Return pairs that a path of three `matches` connects, to complete a many-to-many link."""
    sources, targets = torch.cat([matches.left, matches.right]), torch.cat([matches.right, matches.left])
    order = pack_keys(sources, hash_combine(sources, targets) & (2**31 - 1)).argsort()
    sources, targets = sources[order], targets[order]
    _, ranks = expand_segments(sources.unique_consecutive(return_counts=True)[1])
    edge_indices, lags = expand_segments(ranks.clamp(max=_MAX_TRANSITIVE_NEIGHBORS))
    two_hop_pairs = RecordPairs.from_indices(targets[edge_indices], targets[edge_indices - lags - 1])
    path_starts = torch.cat([two_hop_pairs.left, two_hop_pairs.right])
    path_ends = torch.cat([two_hop_pairs.right, two_hop_pairs.left])
    first_edges = torch.searchsorted(sources, path_ends)
    segment_ids, positions = expand_segments(
        (torch.searchsorted(sources, path_ends, right=True) - first_edges).clamp(max=_MAX_THIRD_HOP_NEIGHBORS)
    )
    return RecordPairs.from_indices(path_starts[segment_ids], targets[first_edges[segment_ids] + positions])
