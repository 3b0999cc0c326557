"""Find the keys of a parent table of which an orphan key may be a typo, and weigh them.

A new key can also lie one edit from an existing one. How often it does is estimated from how often the
existing keys lie one edit from each other: always for serial numbers, and hardly ever for random ones.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.array_ops import RowPairs, union_pairs
from holo.repair.constraint_hyperparameters import KeyRepairHyperparameters
from holo.repair.edits import Edit, EditClass
from holo.table.dtypes import TEXT_TYPE
from holo.table.strings import get_string_lengths
from holo.table.table import Table

KEY_SEPARATOR = "\x1f"  # between the columns of a composite key
FORMAT_EDIT, DIGIT_EDIT, LETTER_EDIT = range(3)
_MAX_TRANSPOSED_LENGTH = 64  # characters at the start of a key in which transpositions are tried
_VALID_VARIANT_CLASSES = (EditClass.SUBSTITUTION, EditClass.AFFIX, EditClass.QUALIFIER)


@dataclass(frozen=True)
class SimilarKeyIndex:
    keys: pa.Array  # distinct
    params: KeyRepairHyperparameters
    min_word_frequency: float

    def weigh_candidates(self, orphans: pa.Array) -> pd.DataFrame:
        """Return `orphan` and `key` indices, the `edit` type, and the odds `weight` against a new key."""
        orphan_indices, key_indices, edit_types = self._find_neighbors(orphans)
        if not len(edit_types):
            return pd.DataFrame({"orphan": 0, "key": 0, "edit": 0, "weight": 0.0}, index=[])
        params = self.params
        priors = np.array([params.format_edit_prior, params.digit_edit_prior, params.letter_edit_prior])
        weights = (priors / self._chance_rates)[edit_types]
        # One word can be another, as Iran and Iraq, whatever the other keys are.
        indices = np.flatnonzero((edit_types == LETTER_EDIT) & (weights > params.max_valid_word_weight))
        edits = map(
            Edit,
            orphans.take(orphan_indices[indices]).to_pylist(),
            self.keys.take(key_indices[indices]).to_pylist(),
        )
        is_valid = [edit.classify_change(self.min_word_frequency) in _VALID_VARIANT_CLASSES for edit in edits]
        weights[indices[is_valid]] = params.max_valid_word_weight
        return pd.DataFrame(
            {"orphan": orphan_indices, "key": key_indices, "edit": edit_types, "weight": weights}
        )

    @cached_property
    def _chance_rates(self) -> np.ndarray:
        """`[edit types]`: the mean number of other keys that a key has at one edit of that type."""
        sample = np.random.default_rng(0).permutation(len(self.keys))[: self.params.sample_keys]
        probe_indices, key_indices, edit_types = self._find_neighbors(self.keys.take(sample))
        counts = np.bincount(edit_types[sample[probe_indices] != key_indices], minlength=3)
        # A few long names are evidence enough that names differ by more than one letter.
        length = max(float(get_string_lengths(self.keys).mean()), 1)
        return (counts + np.array([1 / length**2 / 10, 1, 1 / length])) / (len(sample) + 1)

    def _find_neighbors(self, probes: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the probe index, the key index and the edit type of all pairs that are one edit apart."""
        from holo.rules.similarity import find_similar_pairs

        tables = [Table(("key",), (pc.utf8_upper(texts),)) for texts in (probes, self.keys)]
        pairs = [
            find_similar_pairs(["edit(key) <= 1"], *tables),
            _find_equal_pairs(probe_forms := _remove_formatting(probes), self._unformatted_keys),
            _find_transpositions(tables[0].columns[0], tables[1].columns[0]),
        ]
        probe_indices, key_indices = union_pairs(pairs)
        sides = (probes, probe_indices), (self.keys, key_indices)
        letters = (
            pc.replace_substring_regex(pc.utf8_upper(texts), r"\d", "").take(indices)
            for texts, indices in sides
        )
        is_format = pc.equal(probe_forms.take(probe_indices), self._unformatted_keys.take(key_indices))
        edit_types = np.select(
            [is_format.to_numpy(zero_copy_only=False), pc.equal(*letters).to_numpy(zero_copy_only=False)],
            [FORMAT_EDIT, DIGIT_EDIT],
            LETTER_EDIT,
        )
        return probe_indices, key_indices, edit_types

    @cached_property
    def _unformatted_keys(self) -> pa.Array:
        return _remove_formatting(self.keys)


def _remove_formatting(texts: pa.Array) -> pa.Array:
    """Remove letter case, spaces, the punctuation that separates parts, and leading zeros."""
    joined = pc.replace_substring_regex(pc.utf8_upper(texts), r"([\pL\pN])[-_/]+", r"\1")
    joined = pc.replace_substring_regex(joined, r"[\s\pZ]+", "")
    return pc.replace_substring_regex(joined, r"(^|[^\d.,])0+(\d)", r"\1\2")


def _find_equal_pairs(probes: pa.Array, keys: pa.Array) -> RowPairs:
    key_indices = np.flatnonzero(pc.is_in(keys, probes).to_numpy(zero_copy_only=False))
    pairs = pa.table({"text": probes, "probe": np.arange(len(probes))}).join(
        pa.table({"text": keys.take(key_indices), "key": key_indices}), "text", join_type="inner"
    )
    return pairs["probe"].to_numpy(), pairs["key"].to_numpy()


def _find_transpositions(probes: pa.Array, keys: pa.Array) -> RowPairs:
    """Return the pairs that are equal once two adjacent characters of the probe are exchanged."""
    max_length = min(int(get_string_lengths(probes).max(initial=0)), _MAX_TRANSPOSED_LENGTH)
    variants = [
        pc.binary_join_element_wise(
            *(
                pc.utf8_slice_codeunits(probes, *bounds)
                for bounds in ((0, index), (index + 1, index + 2), (index, index + 1), (index + 2,))
            ),
            pa.scalar("", TEXT_TYPE),
        )
        for index in range(max(max_length - 1, 1))
    ]
    variant_indices, key_indices = _find_equal_pairs(pa.concat_arrays(variants), keys)
    return variant_indices % max(len(probes), 1), key_indices
