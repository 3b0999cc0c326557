"""The typo model: the likelihood of edits, recurrent character substitutions, and sampling of typos."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from holo.intension.character_model import CharacterModel
from holo.intension.hyperparameters import CharacterHyperparameters
from holo.realizer.hyperparameters import TypoHyperparameters
from holo.similarity.characters import (
    DIGIT_CLASS,
    LOWERCASE_CLASS,
    OTHER_SYMBOL_CLASS,
    UPPERCASE_CLASS,
    PackedStrings,
    classify_characters,
    get_class_sizes,
    get_text_lengths,
)
from holo.similarity.edit_operations import MAX_COMPARED_LENGTH, EditOperations
from holo.tensor_ops import SparseSums, factorize_keys, gather_rows, hash_combine, segment_rank, segment_sum

# Edit count buckets: 1, 2, 3 to 4, 5 or more, and one substitution that is repeated throughout the text.
_BUCKET_BOUNDARIES = (2, 3, 5)
_BUCKET_WIDTHS = (1.0, 1.0, 2.0, 8.0, 1.0)  # edit counts that share each bucket's probability
_PRIOR_EDIT_COUNT_PROBS = (0.87, 0.09, 0.025, 0.005, 0.01)  # by bucket
_VALID_VARIANT_FACTORS = (1.0, 3.0, 20.0, 100.0, 1.0)  # P(bucket | valid variant) / P(bucket | typo)
_SAMPLED_EDIT_COUNTS = np.array([1, 2, 3, 5, 2])  # edits of a sampled typo, by bucket
_SUBSTITUTION, _INSERTION, _DELETION, _TRANSPOSITION, _DUPLICATION = range(5)
_PRIOR_EDIT_TYPE_PROBS = (0.33, 0.2, 0.3, 0.1, 0.07)  # in that order
_PRIOR_CLASS_PROBS = (0.25, 0.5, 0.25, 0.05)  # of an added digit, lowercase letter, uppercase letter, space
_POSITION_BUCKET_COUNT = 4  # first, second, interior, last
_ALL_COLUMNS = -1  # the column index of the counts of the whole table
_PRINTABLE_CODE_POINTS = np.arange(ord(" "), ord("~") + 1)
_SEPARATOR = "\udfff"  # a lone surrogate, which no table contains


@dataclass(frozen=True)
class TypoModel:
    edit_count_probs: Tensor  # [columns, edit count buckets]
    edit_type_probs: Tensor  # [columns, edit types]
    position_weights: Tensor  # [columns, position buckets]: single edits, relative to a uniform position
    character_class_probs: Tensor  # [character classes]: of added characters
    added_character_counts: SparseSums  # by code point and column
    added_character_totals: Tensor  # [columns + 1]; the last is that of the table

    @classmethod
    def from_prior(cls, column_count: int, device: torch.device, params: TypoHyperparameters) -> Self:
        class_probs = torch.full((OTHER_SYMBOL_CLASS + 1,), params.prior_symbol_prob, device=device)
        common_classes = [DIGIT_CLASS, LOWERCASE_CLASS, UPPERCASE_CLASS, ord(" ")]
        class_probs[common_classes] = class_probs.new_tensor(_PRIOR_CLASS_PROBS)
        return cls(
            edit_count_probs=class_probs.new_tensor(_PRIOR_EDIT_COUNT_PROBS).repeat(column_count, 1),
            edit_type_probs=class_probs.new_tensor(_PRIOR_EDIT_TYPE_PROBS).repeat(column_count, 1),
            position_weights=class_probs.new_ones((column_count, _POSITION_BUCKET_COUNT)),
            character_class_probs=class_probs,
            added_character_counts=SparseSums(
                class_probs.new_zeros(0, dtype=torch.long), class_probs.new_zeros(0)
            ),
            added_character_totals=class_probs.new_zeros(column_count + 1),
        )

    def fit_weighted_pairs(
        self, differences: EditOperations, columns: Tensor, weights: Tensor, params: TypoHyperparameters
    ) -> "TypoModel":
        """Return the model of the M step. `weights` is [pairs]: the expected number of typos."""
        column_count, edit_counts = len(self.edit_count_probs), differences.edit_counts
        prior = self.from_prior(column_count, weights.device, params)

        def sum_by_column(values: Tensor) -> Tensor:
            return segment_sum(values, columns, column_count)

        buckets = one_hot(_get_edit_count_buckets(differences), len(_PRIOR_EDIT_COUNT_PROBS))
        type_fractions = edit_counts / edit_counts.sum(1, keepdim=True).clamp(min=1)

        # Each added character counts for its column and for the table.
        pair_indices, code_points = differences.added_pair_indices, differences.added_code_points
        character_weights = gather_rows(weights, pair_indices)
        scopes = torch.cat([gather_rows(columns, pair_indices), torch.full_like(pair_indices, _ALL_COLUMNS)])
        character_counts = SparseSums.from_weights(
            hash_combine(code_points.repeat(2), scopes, 0), character_weights.repeat(2)
        )
        class_counts = segment_sum(
            character_weights, classify_characters(code_points), len(self.character_class_probs)
        )

        single_edit_weights = (weights * (edit_counts.sum(1) == 1))[:, None]
        position_buckets = one_hot(_get_position_buckets(differences), _POSITION_BUCKET_COUNT)
        position_counts = sum_by_column(position_buckets * single_edit_weights)
        lengths = differences.source_lengths.float()
        bucket_sizes = torch.stack([lengths**0, lengths > 2, (lengths - 3).clamp(min=0), lengths > 1], 1)
        expected_counts = sum_by_column(bucket_sizes / lengths[:, None] * single_edit_weights)
        table_weights = (position_counts.sum(0) + params.prior_typo_count) / (
            expected_counts.sum(0) + params.prior_typo_count
        )
        return TypoModel(
            position_weights=(position_counts + params.prior_typo_count * table_weights)
            / (expected_counts + params.prior_typo_count),
            edit_count_probs=_smooth_counts(
                sum_by_column(buckets * weights[:, None]), prior.edit_count_probs, params
            ),
            edit_type_probs=_smooth_counts(
                sum_by_column(type_fractions * weights[:, None]), prior.edit_type_probs, params
            ),
            character_class_probs=(class_counts + params.prior_typo_count * prior.character_class_probs)
            / (class_counts.sum() + params.prior_typo_count),
            # Subtract one occurrence, so that a typo does not raise its own likelihood.
            added_character_counts=SparseSums(
                character_counts.keys, (character_counts.sums - 1).clamp(min=0)
            ),
            added_character_totals=segment_sum(
                character_weights.repeat(2), scopes % (column_count + 1), column_count + 1
            ),
        )

    def compute_likelihood(
        self,
        differences: EditOperations,
        columns: Tensor,
        character_probs: Tensor,
        params: TypoHyperparameters,
    ) -> Tensor:
        """Return [pairs]: P(target | source) = P(edit count) P(positions) P(edit types) P(added characters).

        k edits among n positions have P(positions) = 1 / C(n, k). `character_probs` is [added characters].
        """
        type_counts, is_repeated = differences.edit_counts, differences.is_repeated_substitution
        buckets = _get_edit_count_buckets(differences)
        edit_counts = type_counts.sum(1).masked_fill(is_repeated, 1)
        count_probs = (
            self.edit_count_probs[columns, buckets] / type_counts.new_tensor(_BUCKET_WIDTHS)[buckets]
        )

        lengths = torch.maximum(differences.source_lengths + 0.5, edit_counts)
        position_log_probs = (
            (lengths - edit_counts + 1).lgamma() + (edit_counts + 1).lgamma() - (lengths + 1).lgamma()
        )
        position_weights = self.position_weights[columns, _get_position_buckets(differences)]
        position_log_probs += position_weights.log() * (type_counts.sum(1) == 1)
        position_log_probs += type_counts.sum(1).log() * is_repeated

        # The edits of one typo tend to have one type, so each type's probability is applied only once.
        type_log_probs = (type_counts.sign() * gather_rows(self.edit_type_probs, columns).log()).sum(1)
        type_log_probs = type_log_probs - params.extra_edit_penalty * (edit_counts - 1)

        pair_indices, added_counts = differences.added_pair_indices, differences.added_counts
        repeat_probs = params.repeat_prob + (1 - params.repeat_prob) * character_probs
        repeat_probs = repeat_probs.masked_fill(gather_rows(is_repeated, pair_indices), 1)
        character_log_probs = segment_sum(
            character_probs.log() + (added_counts - 1) * repeat_probs.log(), pair_indices, len(edit_counts)
        )
        listed_counts = segment_sum(added_counts, pair_indices, len(edit_counts))
        unlisted_counts = (type_counts[:, : _INSERTION + 1].sum(1) - listed_counts).clamp(min=0)
        log_probs = count_probs.log() + position_log_probs + type_log_probs + character_log_probs
        return (
            log_probs - params.unlisted_character_penalty * unlisted_counts
        ).double().exp() * differences.is_near

    def compute_character_probs(
        self, code_points: Tensor, columns: Tensor, params: TypoHyperparameters
    ) -> Tensor:
        """Return P(added character | column), smoothed toward the table and then the character's class."""
        column_count = len(self.edit_count_probs)
        distinct_keys, inverse = factorize_keys(code_points * column_count + columns)
        code_points, columns = distinct_keys // column_count, distinct_keys % column_count
        classes = classify_characters(code_points)
        probs = self.character_class_probs[classes] / get_class_sizes(classes)
        for scopes in (torch.full_like(columns, _ALL_COLUMNS), columns):
            counts = self.added_character_counts[hash_combine(code_points, scopes, 0)]
            totals = self.added_character_totals[scopes]
            probs = (counts + params.prior_character_count * probs) / (totals + params.prior_character_count)
        return gather_rows(probs, inverse)


def get_valid_variant_factors(differences: EditOperations) -> Tensor:
    """Return [pairs]: how much more often valid values differ by this many edits than typos do."""
    return differences.edit_counts.new_tensor(_VALID_VARIANT_FACTORS)[_get_edit_count_buckets(differences)]


def _get_edit_count_buckets(differences: EditOperations) -> Tensor:
    edit_counts = differences.edit_counts.sum(1)
    buckets = torch.bucketize(edit_counts, edit_counts.new_tensor(_BUCKET_BOUNDARIES), right=True)
    return buckets.masked_fill(differences.is_repeated_substitution, len(_BUCKET_BOUNDARIES) + 1)


def _get_position_buckets(differences: EditOperations) -> Tensor:
    positions = differences.edit_positions
    is_last = (positions >= differences.source_lengths - 1) & (positions > 0)
    return positions.clamp(max=_POSITION_BUCKET_COUNT - 2).masked_fill(is_last, _POSITION_BUCKET_COUNT - 1)


def _smooth_counts(counts: Tensor, prior_probs: Tensor, params: TypoHyperparameters) -> Tensor:
    """Normalise `counts` [columns, categories], shrinking columns to the table and that to `prior_probs`."""
    table_probs = (counts.sum(0) + params.prior_typo_count * prior_probs) / (
        counts.sum() + params.prior_typo_count
    )
    return (counts + params.prior_typo_count * table_probs) / (
        counts.sum(1, keepdim=True) + params.prior_typo_count
    )


@dataclass(frozen=True)
class CharacterSubstitution:
    """A character that is frequent in a column's typos and rare in its valid values, such as 0 for O."""

    column: int
    character: str
    replacement_characters: str  # the characters that it may have replaced

    @classmethod
    def detect_in_column(
        cls, column: int, valid_texts: np.ndarray, typo_model: TypoModel, params: TypoHyperparameters
    ) -> list[Self]:
        characters = PackedStrings.from_texts(valid_texts, typo_model.character_class_probs.device)
        code_points, counts = characters.code_points.unique(return_counts=True)
        probs = typo_model.compute_character_probs(code_points, torch.full_like(code_points, column), params)
        frequent_indices = counts.argsort(descending=True, stable=True)[: params.replacement_alphabet_size]
        alphabet = "".join(map(chr, code_points[frequent_indices].tolist()))
        is_rare = counts <= params.max_substitution_frequency * counts.sum()
        return [
            cls(column, character, alphabet.replace(character, ""))
            for character in map(chr, code_points[(probs >= params.min_substitution_prob) & is_rare].tolist())
        ]

    def propose_corrections(
        self,
        texts: np.ndarray,
        character_model: CharacterModel,
        device: torch.device,
        intension_params: CharacterHyperparameters,
        params: TypoHyperparameters,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return indices into `texts`, and the likeliest results of deleting or replacing the character."""
        strings = pd.Series(texts, dtype="string[pyarrow]")
        strings = strings[
            strings.str.contains(self.character, regex=False) & (strings.str.len() <= MAX_COMPARED_LENGTH)
        ]
        if strings.empty:
            return np.empty(0, np.int64), texts[:0]
        replacements = ["", *self.replacement_characters]
        variants = pd.concat(
            [strings.str.replace(self.character, replacement) for replacement in replacements]
        )
        variants = variants[variants != ""]
        source_indices, corrections = variants.index.to_numpy(np.int64), variants.to_numpy(object)
        columns = torch.full((len(variants),), self.column, device=device)
        scores = character_model.score_texts(
            corrections, columns, torch.zeros_like(columns, dtype=torch.bool), intension_params
        )
        ranks = segment_rank(torch.tensor(source_indices, device=device), scores.novel_log_probs)
        is_selected = (ranks < params.max_corrections).cpu().numpy()
        return source_indices[is_selected], corrections[is_selected]


def sample_typos(
    texts: np.ndarray,
    columns: np.ndarray,
    typo_model: TypoModel,
    rng: np.random.Generator,
    params: TypoHyperparameters,
) -> np.ndarray:
    """Return `texts` with typos whose edit count, edit type and characters follow each text's column."""
    column_count, device = len(typo_model.edit_type_probs), typo_model.edit_type_probs.device
    grid = np.stack(np.meshgrid(_PRINTABLE_CODE_POINTS, np.arange(column_count)))
    grid_code_points, grid_columns = torch.as_tensor(grid, device=device)
    grid_probs = typo_model.compute_character_probs(
        grid_code_points.flatten(), grid_columns.flatten(), params
    )
    count_probs, type_probs, character_probs = (
        probs.cpu().numpy()
        for probs in (
            typo_model.edit_count_probs,
            typo_model.edit_type_probs,
            grid_probs.view(column_count, -1),
        )
    )
    edit_counts, texts = _SAMPLED_EDIT_COUNTS[_sample_categorical(count_probs[columns], rng)], texts.copy()
    edit_types = _sample_categorical(type_probs[columns], rng)
    for iteration in range(edit_counts.max(initial=0)):
        indices = np.flatnonzero(edit_counts > iteration)
        code_points = _PRINTABLE_CODE_POINTS[_sample_categorical(character_probs[columns[indices]], rng)]
        texts[indices] = _apply_random_edit(texts[indices], edit_types[indices], code_points, rng)
    return texts


def randomize_characters(
    texts: np.ndarray, fraction: float, rng: np.random.Generator, include_letters: bool = True
) -> np.ndarray:
    """Replace `fraction` of the ASCII digits, and optionally letters, by random ones of the same class."""
    code_points = _encode_code_points(texts)
    is_selected = rng.random(len(code_points)) < fraction
    for first, class_size in (("0", 10), ("a", 26), ("A", 26))[: 3 if include_letters else 1]:
        is_replaced = is_selected & (code_points >= ord(first)) & (code_points < ord(first) + class_size)
        code_points[is_replaced] = ord(first) + rng.integers(class_size, size=is_replaced.sum())
    return _decode_code_points(code_points)


def truncate_randomly(texts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random proper prefix of each text, of at least one character."""
    lengths, code_points = get_text_lengths(texts), _encode_code_points(texts)
    positions = np.arange((lengths + 1).sum()) - np.repeat((lengths + 1).cumsum() - lengths - 1, lengths + 1)
    prefix_lengths = np.repeat(1 + rng.integers(np.maximum(lengths - 1, 1)), lengths + 1)
    return _decode_code_points(code_points[(positions < prefix_lengths) | (code_points == ord(_SEPARATOR))])


def _apply_random_edit(
    texts: np.ndarray, edit_types: np.ndarray, new_code_points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Apply one edit to each text, at a uniformly random position. All arrays are [texts]."""
    code_points, lengths = _encode_code_points(texts), get_text_lengths(texts)
    edit_types = np.where(lengths < 2, np.where(lengths, _SUBSTITUTION, _INSERTION), edit_types)
    starts = (lengths + 1).cumsum() - lengths - 1
    indices = starts + rng.integers(np.maximum(lengths - (edit_types == _TRANSPOSITION), 1))
    left = indices[edit_types == _TRANSPOSITION]
    code_points[left], code_points[left + 1] = code_points[left + 1], code_points[left]
    repeats = np.ones(len(code_points), int)
    is_lengthened = np.isin(edit_types, (_INSERTION, _DUPLICATION))
    repeats[indices] = np.select([edit_types == _DELETION, is_lengthened], [0, 2], 1)
    code_points, adds_character = (
        np.repeat(code_points, repeats),
        np.isin(edit_types, (_SUBSTITUTION, _INSERTION)),
    )
    code_points[(repeats.cumsum() - repeats)[indices[adds_character]]] = new_code_points[adds_character]
    return _decode_code_points(code_points)


def _sample_categorical(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one category for each row of the unnormalised `weights` [samples, categories]."""
    cumulative_weights = weights.cumsum(1)
    return (cumulative_weights[:, :-1] < rng.random((len(weights), 1)) * cumulative_weights[:, -1:]).sum(1)


def _encode_code_points(texts: np.ndarray) -> np.ndarray:
    """Return the concatenated code points of `texts`, with `_SEPARATOR` after each text."""
    return np.frombuffer(_SEPARATOR.join([*texts, ""]).encode("utf-32-le", "surrogatepass"), np.uint32).copy()


def _decode_code_points(code_points: np.ndarray) -> np.ndarray:
    return np.array(code_points.tobytes().decode("utf-32-le", "surrogatepass").split(_SEPARATOR)[:-1], object)
