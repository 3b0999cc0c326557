"""Classify the edits that turn a source text into a target text, for many pairs at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from rapidfuzz.distance import OSA, Indel, Levenshtein, Postfix, Prefix
from rapidfuzz.process import cpdist
from torch import Tensor

from holo.similarity.characters import (
    DIGIT_CLASS,
    LOWERCASE_CLASS,
    UPPERCASE_CLASS,
    PackedStrings,
    classify_characters,
    fold_case_and_spacing,
    get_text_lengths,
)
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    factorize_keys,
    find_nonzero,
    find_nonzero_cells,
    gather_cells,
    gather_rows,
    get_batch_size,
    map_parallel,
    segment_sum,
)

MAX_COMPARED_LENGTH = 500  # characters; longer texts are compared only for equality
EDIT_TYPES = ("replaced", "inserted", "deleted", "transposed", "doubled")
_MAX_EDITS = 24  # between near texts
_MAX_EDITED_FRACTION = 0.7  # edits between near texts, relative to the longer length
_PAIR_BATCH_SIZE = 50_000
_MAX_HISTOGRAM_CELLS = 4_000_000  # pairs times distinct characters per batch


@dataclass(frozen=True)
class EditOperations:
    """The difference between source and target for each related pair; `[pairs]` unless noted."""

    source_lengths: Tensor
    length_changes: Tensor  # target length minus source length
    edit_positions: Tensor  # meaningful only for a single edit
    edit_counts: Tensor  # [pairs, EDIT_TYPES]
    is_near: Tensor  # few enough edits for a typo
    is_case_change: Tensor  # only letter case and spacing differ
    is_prefix_or_suffix: Tensor  # one text starts or ends with the other
    is_digit_change: Tensor  # only digits changed, or the capitals of a code
    is_repeated_substitution: Tensor  # one character replaces another several times; nothing else differs
    added_pair_indices: Tensor  # [additions]: one per pair and character that the target has more of
    added_code_points: Tensor  # [additions]
    added_counts: Tensor  # [additions]: how many more

    @classmethod
    def create_empty(cls, like: Tensor) -> "EditOperations":
        integers, floats = like.new_zeros(0, dtype=torch.long), like.new_zeros(0, dtype=torch.float32)
        flags = integers.bool()
        return cls(
            source_lengths=integers,
            length_changes=integers,
            edit_positions=integers,
            edit_counts=floats.view(0, len(EDIT_TYPES)),
            is_near=flags,
            is_case_change=flags,
            is_prefix_or_suffix=flags,
            is_digit_change=flags,
            is_repeated_substitution=flags,
            added_pair_indices=integers,
            added_code_points=integers,
            added_counts=floats,
        )

    @classmethod
    def from_batches(cls, batches: Sequence["EditOperations"]) -> "EditOperations":
        if len(batches) == 1:
            return batches[0]
        starts = accumulate((len(batch.length_changes) for batch in batches), initial=0)
        return concatenate_fields(
            [
                replace(batch, added_pair_indices=batch.added_pair_indices + start)
                for batch, start in zip(batches, starts, strict=False)
            ]
        )


def compute_edit_operations(
    texts: np.ndarray, sources: Tensor, targets: Tensor, is_required: Tensor | None = None
) -> tuple[Tensor, EditOperations]:
    """Return the indices of the related pairs, and their edit operations.

    `sources` and `targets` are `[pairs]` indices into `texts`. Two different texts are related if they are
    near, differ only in case and spacing, one is a prefix or suffix of the other, or `is_required` is set.
    """
    if not len(sources):
        return arange_like(sources), EditOperations.create_empty(sources)
    is_required = torch.zeros_like(sources, dtype=torch.bool) if is_required is None else is_required

    def compare_batches(indices: Tensor, batch_size: int) -> tuple[Tensor, EditOperations]:
        related_indices, batches = zip(
            *map_parallel(compare_batch, indices.split(batch_size), indices.device), strict=True
        )
        return torch.cat(related_indices), EditOperations.from_batches(batches)

    def compare_batch(pair_indices: Tensor) -> tuple[Tensor, EditOperations]:
        text_indices, local_indices = torch.stack(
            [gather_rows(sources, pair_indices), gather_rows(targets, pair_indices)]
        ).unique(return_inverse=True)
        batch_texts = texts[text_indices.cpu().numpy()]
        batch_texts[get_text_lengths(batch_texts) > MAX_COMPARED_LENGTH] = ""
        characters = PackedStrings.from_texts(batch_texts, sources.device)
        alphabet, symbols = factorize_keys(characters.code_points)
        max_cells = get_batch_size(_MAX_HISTOGRAM_CELLS, pair_indices.device)
        if len(pair_indices) * len(alphabet) > max_cells:
            return compare_batches(pair_indices, max_cells // len(alphabet))
        histograms = torch.zeros((len(batch_texts), len(alphabet)), device=pair_indices.device)
        histograms.view(-1).index_add_(
            0, characters.text_indices * len(alphabet) + symbols, histograms.new_ones(len(symbols))
        )
        pairs = _TextPairs(batch_texts, characters.lengths, alphabet, histograms, *local_indices)
        related, operations = pairs.find_related(gather_rows(is_required, pair_indices))
        return gather_rows(pair_indices, related), operations

    return compare_batches(arange_like(sources), get_batch_size(_PAIR_BATCH_SIZE, sources.device))


@dataclass(frozen=True)
class _TextPairs:
    """A batch of pairs. Character histograms rule out most before the far slower string distances run."""

    texts: np.ndarray
    lengths: Tensor  # [texts]
    alphabet: Tensor  # the distinct code points
    histograms: Tensor  # [texts, alphabet]
    sources: Tensor  # [pairs] indices into `texts`
    targets: Tensor  # [pairs] indices into `texts`

    def find_related(self, is_required: Tensor) -> tuple[Tensor, EditOperations]:
        source_lengths = gather_rows(self.lengths, self.sources)
        target_lengths = gather_rows(self.lengths, self.targets)
        min_lengths = torch.minimum(source_lengths, target_lengths)
        length_changes = target_lengths - source_lengths
        max_lengths = min_lengths + length_changes.abs()
        max_distance = (_MAX_EDITED_FRACTION * max_lengths.double()).clamp(max=_MAX_EDITS)
        count_changes = gather_rows(self.histograms, self.targets).sub_(
            gather_rows(self.histograms, self.sources)
        )
        min_distance = (count_changes.abs().sum(1) + length_changes.abs()) / 2
        is_case_change = self._detect_case_changes(count_changes)

        is_candidate = (
            (min_distance <= max_distance)
            | (min_distance == length_changes.abs())
            | is_case_change
            | is_required
        )
        distances = self._apply_scorer(OSA.distance, is_candidate & (min_lengths > 0))
        is_near = distances <= max_distance
        is_pure_indel = (distances == length_changes.abs()) & (distances > 0)
        prefix_lengths = self._apply_scorer(Prefix.similarity, is_pure_indel | (distances == 1))
        suffix_lengths = self._apply_scorer(Postfix.similarity, is_pure_indel)
        is_affix = is_pure_indel & (torch.maximum(prefix_lengths, suffix_lengths) == min_lengths)
        is_related = (is_near | is_affix | is_case_change | is_required) & (distances > 0)
        if not len(related_indices := find_nonzero(is_related)):
            return related_indices, EditOperations.create_empty(related_indices)
        is_doubled = (
            (distances == 1) & (length_changes == 1) & (prefix_lengths + suffix_lengths > source_lengths)
        )
        edit_counts = self._count_edit_types(distances * is_related, length_changes, min_distance, is_doubled)

        count_changes = gather_rows(count_changes, related_indices)
        edit_counts = gather_rows(edit_counts, related_indices)
        distances = gather_rows(distances, related_indices)
        change_pairs, symbols = find_nonzero_cells(count_changes != 0)
        code_points = gather_rows(self.alphabet, symbols)
        count_changes = gather_cells(count_changes, change_pairs, symbols)
        additions = find_nonzero(
            (count_changes > 0) & ~gather_rows(gather_rows(is_doubled, related_indices), change_pairs)
        )
        changed_symbol_counts = torch.bincount(change_pairs, minlength=len(related_indices))
        return related_indices, EditOperations(
            source_lengths=gather_rows(source_lengths, related_indices),
            length_changes=gather_rows(length_changes, related_indices),
            edit_positions=gather_rows(prefix_lengths - is_doubled.long(), related_indices),
            edit_counts=edit_counts.float(),
            is_near=gather_rows(is_near, related_indices),
            is_case_change=gather_rows(is_case_change, related_indices),
            is_prefix_or_suffix=gather_rows(is_affix, related_indices),
            is_digit_change=self._detect_digit_changes(
                gather_rows(self.sources, related_indices),
                change_pairs,
                code_points,
                changed_symbol_counts > 0,
            ),
            is_repeated_substitution=(changed_symbol_counts == 2)
            & (edit_counts[:, 0] == distances)
            & (distances > 1),
            added_pair_indices=gather_rows(change_pairs, additions),
            added_code_points=gather_rows(code_points, additions),
            added_counts=gather_rows(count_changes, additions),
        )

    def _apply_scorer(self, scorer: Callable[..., int], mask: Tensor) -> Tensor:
        """Return `scorer(source, target)` for the pairs in `mask`, and 0 for the others."""
        if not len(pair_indices := find_nonzero(mask)):
            return torch.zeros_like(self.sources)
        sides = (
            self.texts[gather_rows(side, pair_indices).cpu().numpy()].tolist()
            for side in (self.sources, self.targets)
        )
        scores = torch.as_tensor(cpdist(*sides, scorer=scorer, dtype=np.int64), device=pair_indices.device)
        return torch.zeros_like(self.sources).index_copy_(0, pair_indices, scores)

    def _count_edit_types(
        self, distances: Tensor, length_changes: Tensor, min_distance: Tensor, is_doubled: Tensor
    ) -> Tensor:
        """Split the OSA `distances` into `[pairs, EDIT_TYPES]`, using Levenshtein and Indel distances."""
        is_mixed = distances > length_changes.abs().clamp(min=1)
        transposed = (self._apply_scorer(Levenshtein.distance, is_mixed) - distances).clamp(min=0)
        transposed += (distances == 1) & (min_distance == 0)
        other_edits = distances - transposed
        replaced = torch.where(
            is_mixed, self._apply_scorer(Indel.distance, is_mixed) - 2 * transposed - other_edits, 1
        )
        replaced = torch.minimum(replaced.clamp(min=0), other_edits - length_changes.abs())
        inserted = (other_edits - replaced + length_changes) // 2
        deleted = other_edits - replaced - inserted
        edits = [replaced, inserted - is_doubled.long(), deleted, transposed, is_doubled]
        return torch.stack(edits, 1).clamp(min=0)

    def _detect_case_changes(self, count_changes: Tensor) -> Tensor:
        """Compare folded texts, but only where the ASCII checksums agree or other characters differ."""
        code_points = self.alphabet
        lowercase = code_points + 32 * (classify_characters(code_points) == UPPERCASE_CLASS)
        is_visible_ascii = (code_points > ord(" ")) & (code_points < 127)
        # A case-insensitive checksum of the histogram, with weights small enough to be exact in float32.
        checksums = count_changes @ (lowercase**2 % 251 * is_visible_ascii).float()
        non_ascii_changes = count_changes.abs() @ (code_points > 126).float()
        if not len(pair_indices := find_nonzero((checksums == 0) | (non_ascii_changes > 0))):
            return torch.zeros_like(checksums, dtype=torch.bool)
        sources, targets = (
            fold_case_and_spacing(self.texts[gather_rows(side, pair_indices).cpu().numpy()])
            for side in (self.sources, self.targets)
        )
        is_equal = torch.as_tensor(sources == targets, device=pair_indices.device)
        return torch.zeros_like(checksums, dtype=torch.bool).index_copy_(0, pair_indices, is_equal)

    def _detect_digit_changes(
        self, sources: Tensor, change_pairs: Tensor, changed_points: Tensor, has_changes: Tensor
    ) -> Tensor:
        """Return `is_digit_change`. Pair `change_pairs[i]` differs in its count of `changed_points[i]`."""
        classes, changed_classes = classify_characters(self.alphabet), classify_characters(changed_points)
        digit_counts = self.histograms @ (classes == DIGIT_CLASS).float()
        is_code = (digit_counts > 0) & (
            self.histograms @ ((classes == LOWERCASE_CLASS) | (classes == ord(" "))).float() == 0
        )
        is_other_change = (changed_classes != DIGIT_CLASS) & ~(
            (changed_classes == UPPERCASE_CLASS) & gather_rows(is_code, gather_rows(sources, change_pairs))
        )
        # A transposition leaves the histogram unchanged, so it is judged by the source's characters.
        is_mostly_digits = gather_rows(is_code | (2 * digit_counts >= self.lengths), sources)
        other_change_counts = segment_sum(is_other_change, change_pairs, len(sources))
        return (other_change_counts == 0) & (has_changes | is_mostly_digits)
