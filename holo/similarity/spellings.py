"""Nearest-neighbour search over texts, by edit distance."""

import sys
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from rapidfuzz.distance import OSA
from rapidfuzz.process import cdist
from torch import Tensor

from holo.similarity.characters import fold_case_and_spacing
from holo.similarity.shapes import get_position_factors, pack_prefixes, sum_by_text
from holo.tensor_ops import (
    HashIndex,
    expand_segments,
    find_nonzero,
    gather_rows,
    index_fields,
    pack_keys,
    sort_keys,
    unpack_keys,
)

_MAX_TARGETS_PER_SIGNATURE = 3  # bounds the work for dense values such as serial numbers
MAX_BRUTE_FORCE_TARGETS = 128  # leading targets that `find_nearest_by_edit_distance` compares
_MAX_NORMALIZED_DISTANCE = 0.5  # edits per character between a query and its neighbour
_RANK_PENALTY = 0.1  # per log rank of a target, so that a typo matches its source and not another typo


@dataclass(frozen=True)
class DeletionSignatures:
    """The hashes of folded texts, whole and with each one character deleted. Tensors are [signatures]."""

    text_indices: Tensor  # ascending
    keys: Tensor

    @classmethod
    def from_texts(cls, texts: np.ndarray, device: torch.device) -> Self:
        # Each text gets an end marker that adds nothing to a hash, so deleting it leaves the whole text.
        characters = pack_prefixes(fold_case_and_spacing(texts), sys.maxsize, device, "\n")
        text_indices, end_indices = characters.text_indices, characters.lengths.cumsum(0) - 1
        symbols = (characters.code_points + 1).index_fill_(0, end_indices, 0)
        shifted_hashes = get_position_factors(characters, -1).mul_(symbols)
        # The characters before the deleted one keep their position, and those after it move one to the left.
        changes = get_position_factors(characters).mul_(symbols).sub_(shifted_hashes)
        keys = characters.compute_prefix_sums(changes).sub_(shifted_hashes)
        keys += gather_rows(sum_by_text(characters, shifted_hashes), text_indices)
        is_kept = gather_rows(characters.lengths > 2, text_indices).index_fill_(0, end_indices, True)
        return index_fields(cls(text_indices, keys), is_kept)

    def split_texts(self, starts: list[int]) -> list["DeletionSignatures"]:
        """Return the signatures of each range of texts. `starts` has the first text of each but the first."""
        ends = torch.searchsorted(self.text_indices, self.text_indices.new_tensor(starts)).tolist()
        return list(
            map(DeletionSignatures, self.text_indices.tensor_split(ends), self.keys.tensor_split(ends))
        )


class SingleEditIndex:
    """Finds targets within one edit of a query, ignoring case and spacing. Earlier targets take priority.

    Texts match if they share a deletion signature, which also admits some pairs that are two edits apart.
    """

    def __init__(self, targets: np.ndarray, device: torch.device) -> None:
        signatures = DeletionSignatures.from_texts(targets, device)
        text_indices, (keys, buckets) = signatures.text_indices, signatures.keys.unique(return_inverse=True)
        self.signature_index = HashIndex(keys)
        buckets, text_indices = unpack_keys(sort_keys(pack_keys(buckets, text_indices)))
        ranks = expand_segments(torch.bincount(buckets))[1]
        indices = find_nonzero(ranks < _MAX_TARGETS_PER_SIGNATURE)
        self.targets_by_signature = keys.new_full((len(keys), _MAX_TARGETS_PER_SIGNATURE), -1)
        self.targets_by_signature.view(-1).scatter_(
            0,
            gather_rows(ranks.add_(buckets, alpha=_MAX_TARGETS_PER_SIGNATURE), indices),
            gather_rows(text_indices, indices),
        )

    def find_neighbors(self, queries: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the query indices and the target indices of all matches."""
        return self.match_signatures(DeletionSignatures.from_texts(queries, self.targets_by_signature.device))

    def match_signatures(self, signatures: DeletionSignatures) -> tuple[Tensor, Tensor]:
        text_indices, keys = signatures.text_indices, signatures.keys
        hits = find_nonzero((buckets := self.signature_index.find_keys(keys)) >= 0)
        target_indices = gather_rows(self.targets_by_signature, gather_rows(buckets, hits)).flatten()
        matches = find_nonzero(target_indices >= 0)
        query_indices = gather_rows(text_indices, gather_rows(hits, matches // _MAX_TARGETS_PER_SIGNATURE))
        return query_indices, gather_rows(target_indices, matches)


def find_nearest_by_edit_distance(queries: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return query and target indices: each query's nearest different text among the first targets.

    Queries with no target within `_MAX_NORMALIZED_DISTANCE` are omitted.
    """
    distances = cdist(
        queries,
        targets[:MAX_BRUTE_FORCE_TARGETS],
        scorer=OSA.normalized_distance,
        score_cutoff=_MAX_NORMALIZED_DISTANCE,
    )
    distances[distances == 0] = 1
    distances += np.log1p(np.arange(distances.shape[1], dtype=np.float32)) * _RANK_PENALTY
    query_indices = np.flatnonzero(distances.min(1) < 1)
    return query_indices, distances[query_indices].argmin(1)
