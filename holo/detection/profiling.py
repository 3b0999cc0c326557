"""Column profiles, and the outlier scores of values under them.

Values are described by derived fields, as in dBoost, and by spelling fingerprints, as in OpenRefine.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pandas.util import hash_array
from torch import Tensor

from holo.detection.hyperparameters import OutlierHyperparameters
from holo.similarity.characters import (
    DIGIT_CLASS,
    LOWERCASE_CLASS,
    OTHER_LETTER_CLASS,
    UPPERCASE_CLASS,
    PackedStrings,
)
from holo.similarity.shapes import TextShapes, hash_sequences, pack_prefixes, sum_by_text
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import Vocabulary
from holo.tensor_ops import (
    LINEAR_HASH_FACTORS,
    SparseSums,
    arange_like,
    concatenate_fields,
    count_indices,
    deduplicate_keys,
    expand_segments,
    factorize_keys,
    find_nonzero,
    find_sorted,
    gather_rows,
    get_batch_size,
    hash_combine,
    map_parallel,
    segment_max,
    segment_sum,
)

HISTOGRAM_FIELDS = ("shape", "length", "magnitude", "decimals", "weekday", "value")
_VALUE_BATCH_SIZE = 10_000  # values described per call
_SCORED_VALUE_BATCH_SIZE = 50_000
_MAX_TEXT_LENGTH = 300  # characters of each value that are described


@dataclass(frozen=True)
class ValueDescriptors:
    """Derived fields of distinct values, and of their runs of punctuation."""

    columns: Tensor  # [values]
    histogram_keys: Tensor  # [values, HISTOGRAM_FIELDS]
    measurements: Tensor  # [values, 2]: the number or date (NaN if neither), and the length
    # [values, 2]: fingerprints that ignore case, accents and punctuation; the first also ignores spacing, and
    # the second word order.
    cluster_keys: Tensor
    text_hashes: Tensor  # [values]: equal for the same text in different columns
    punctuation_keys: Tensor  # [runs]: a hash of the run and of whether it starts or ends the text
    punctuation_value_indices: Tensor  # [runs]: the value that contains the run
    is_irregular_punctuation: Tensor  # [runs]: doubled, leading, trailing or non-ASCII

    @classmethod
    def from_codes(cls, vocabulary: Vocabulary, codes: Tensor) -> Self:
        batch_size = get_batch_size(_VALUE_BATCH_SIZE, codes.device)
        parts = map_parallel(
            lambda batch: cls._describe_batch(vocabulary, batch), codes.split(batch_size), codes.device
        )
        return concatenate_fields(
            [
                replace(
                    part, punctuation_value_indices=part.punctuation_value_indices + batch_size * batch_index
                )
                for batch_index, part in enumerate(parts)
            ]
        )

    def slice_values(self, values: slice) -> "ValueDescriptors":
        """Return the descriptors of a range of values."""
        run_values = self.punctuation_value_indices
        runs = slice(
            *torch.searchsorted(run_values, run_values.new_tensor([values.start, values.stop])).tolist()
        )
        return ValueDescriptors(
            self.columns[values],
            self.histogram_keys[values],
            self.measurements[values],
            self.cluster_keys[values],
            self.text_hashes[values],
            self.punctuation_keys[runs],
            run_values[runs] - values.start,
            self.is_irregular_punctuation[runs],
        )

    def select_codes(self, codes: Tensor) -> "ValueDescriptors | None":
        """Return the descriptors of `codes`, or None if any is absent. Both sets of codes must be sorted."""
        own_codes = self.histogram_keys[:, -1].contiguous()
        if own_codes.equal(codes):
            return self
        indices = find_sorted(own_codes, codes)
        if (indices < 0).any():
            return None
        new_indices = torch.full_like(self.columns, -1).scatter(0, indices, arange_like(indices))
        run_values = new_indices[self.punctuation_value_indices]
        value_fields = (
            gather_rows(tensor, indices)
            for tensor in (
                self.columns,
                self.histogram_keys,
                self.measurements,
                self.cluster_keys,
                self.text_hashes,
            )
        )
        return ValueDescriptors(
            *value_fields,
            *(
                tensor[run_values >= 0]
                for tensor in (self.punctuation_keys, run_values, self.is_irregular_punctuation)
            ),
        )

    @classmethod
    def _describe_batch(cls, vocabulary: Vocabulary, codes: Tensor) -> Self:
        host_codes, device, value_count = codes.cpu().numpy(), codes.device, len(codes)
        texts = vocabulary.texts[host_codes]
        characters = pack_prefixes(texts, _MAX_TEXT_LENGTH, device)
        shapes = TextShapes.from_classes(characters, characters.character_classes)
        shape_hashes, decimals, letter_surpluses = map(shapes.expand_to_texts, _describe_shapes(shapes))
        run_keys, run_shapes, is_irregular = _describe_punctuation(shapes.representatives)
        run_counts = count_indices(run_shapes, len(shapes.text_indices))
        run_values, offsets = expand_segments(shapes.expand_to_texts(run_counts))
        runs = gather_rows(shapes.expand_to_texts(run_counts.cumsum(0) - run_counts), run_values) + offsets

        columns = torch.as_tensor(vocabulary.column_indices[host_codes], device=device)
        column_kinds = np.array([value_format.kind for value_format in vocabulary.formats])
        parsed = torch.as_tensor(vocabulary.numbers[host_codes], device=device)
        numbers, days = (
            parsed * gather_rows(parsed.new_tensor(np.where(column_kinds == kind, 1, np.nan)), columns)
            for kind in ("number", "date")
        )
        decimals = decimals * ~numbers.isnan()
        magnitude = (numbers.asinh() / np.log(10)).trunc().nan_to_num(0).long() * 2 + (numbers < 0)
        weekday = (days.nan_to_num(0).floor() % 7).long()
        fields = torch.stack([shape_hashes, characters.lengths, magnitude, decimals, weekday, codes], 1)
        measurements = torch.stack([numbers.where(days.isnan(), days), characters.lengths.double()], 1)
        cluster_keys = codes.new_zeros((value_count, 2))
        # An ASCII text with at least as many digits as letters has the cluster key 0.
        if len(clustered := find_nonzero(letter_surpluses > 0)):
            cluster_keys[clustered] = _compute_cluster_keys(texts[clustered.cpu().numpy()], device)
        text_hashes = hash_sequences(characters, characters.code_points)
        if len(long_indices := find_nonzero(characters.lengths == _MAX_TEXT_LENGTH)):
            full_hashes = hash_array(texts[long_indices.cpu().numpy()], categorize=False)
            text_hashes[long_indices] = codes.new_tensor(full_hashes.view(np.int64))
        return cls(
            columns,
            fields,
            measurements,
            cluster_keys,
            text_hashes,
            gather_rows(run_keys, runs),
            run_values,
            gather_rows(is_irregular, runs),
        )


@dataclass(frozen=True)
class OutlierScores:
    """Leave-one-out outlier scores of distinct values."""

    log_bin_fractions: Tensor  # [values, HISTOGRAM_FIELDS]: the column's fraction in the value's bin
    is_rare_bin: Tensor  # [values, HISTOGRAM_FIELDS]: the bin is rare and the histogram peaked
    log_punctuation_fraction: Tensor  # [values]: of the value's rarest run of punctuation
    z_scores: Tensor  # [values, 2]: absolute, of the number and the length
    log_density: Tensor  # [values]: of the number under the Gaussian mixture
    # [values]: count of the cluster's commonest spelling over the value's.
    log_dominant_spelling_ratio: Tensor

    @property
    def features(self) -> dict[str, Tensor]:
        """The `[values]` classifier features, by name."""
        number_deviation, length_deviation = self.z_scores.log1p().T
        return {
            **{
                f"log_fraction:{name}": self.log_bin_fractions[:, index] / 4
                for index, name in enumerate(HISTOGRAM_FIELDS)
            },
            "number_deviation": number_deviation,
            "length_deviation": length_deviation,
            "punctuation_log_fraction": self.log_punctuation_fraction / 4,
            "mixture_log_density": self.log_density / 4,
            "fingerprint_log_ratio": self.log_dominant_spelling_ratio / 2,
        }

    def compute_flags(self, params: OutlierHyperparameters) -> dict[str, Tensor]:
        """Return the `[values]` flags of the profile-based detectors, by name."""
        has_rare_punctuation = self.log_punctuation_fraction < math.log(params.max_rare_fraction / 2)
        return {
            "pattern": self.is_rare_bin[:, 0] | has_rare_punctuation,
            "histogram": self.is_rare_bin[:, 1:].any(1),
            "gaussian": (self.z_scores > params.max_z_score).any(1),
            "mixture": self.log_density < math.log(params.min_mixture_density),
            "spelling": self.log_dominant_spelling_ratio >= math.log(params.min_dominant_spelling_ratio),
        }


@dataclass(frozen=True)
class ColumnProfiles:
    """Histograms, moments and a Gaussian mixture for each column of the training table."""

    cell_counts: Tensor  # [columns]: non-missing cells
    bin_counts: SparseSums  # by column, field and key; runs of punctuation are an additional field
    is_peaked: Tensor  # [columns, HISTOGRAM_FIELDS]
    moments: Tensor  # [2, columns, measurements]: mean and standard deviation
    mixture_parameters: Tensor  # [3, columns, components]: log weight, mean and deviation, standardized
    dominant_spelling_counts: SparseSums  # by cluster, the count of its commonest spelling if above 1

    @classmethod
    def from_descriptors(
        cls, descriptors: ValueDescriptors, counts: Tensor, column_count: int, params: OutlierHyperparameters
    ) -> Self:
        """Fit the profiles. `counts` is `[values]`, and 0 for a missing value."""
        columns = descriptors.columns
        totals = segment_sum(counts, columns, column_count).clamp(min=1)
        derived_keys, key_indices = _hash_histogram_bins(descriptors)
        key_counts = segment_sum(counts, key_indices, len(derived_keys))
        punctuation_counts = SparseSums.from_repeated_keys(
            _hash_punctuation_bins(descriptors), counts[descriptors.punctuation_value_indices]
        )
        bin_counts, field_counts = punctuation_counts, []
        for keys in derived_keys.T:
            indices, inverse = deduplicate_keys(keys.contiguous())
            sums = segment_sum(key_counts, inverse, len(indices))
            bin_counts += SparseSums(gather_rows(keys, indices), sums)  # the addition sorts the keys
            field_counts.append(gather_rows(sums, inverse))

        def sum_common_counts(bin_sizes: Tensor, weights: Tensor, bin_columns: Tensor) -> Tensor:
            is_common = params.min_common_fraction * gather_rows(totals, bin_columns) <= bin_sizes
            return segment_sum(is_common * weights, bin_columns, column_count)

        key_columns = columns.new_zeros(len(derived_keys)).scatter_(0, key_indices, columns)
        common_counts = [sum_common_counts(sizes, key_counts, key_columns) for sizes in field_counts]
        is_peaked = (
            torch.stack([*common_counts, sum_common_counts(counts, counts, columns)], 1)
            >= params.min_peaked_fraction * totals[:, None]
        )

        weights = counts[:, None] * ~descriptors.measurements.isnan()
        measurements = descriptors.measurements.nan_to_num().clamp(-1e100, 1e100)
        sizes = segment_sum(weights, columns, column_count).clamp(min=1)
        mean = segment_sum(weights * measurements, columns, column_count) / sizes
        deviation = (
            segment_sum(weights * (measurements - gather_rows(mean, columns)) ** 2, columns, column_count)
            / sizes
        ).sqrt()
        moments = torch.stack([mean, deviation.clamp(min=1e-9)])
        numeric_indices = find_nonzero(weights[:, 0] > 0)
        standardized = _standardize_measurements(descriptors, moments)[numeric_indices, 0]

        repeated = find_nonzero(counts > 1)
        clusters, cluster_ids = (
            _hash_spelling_clusters(descriptors, repeated).flatten().unique(return_inverse=True)
        )
        dominant_counts = segment_max(counts[repeated].repeat_interleave(2), cluster_ids, len(clusters))
        return cls(
            totals,
            bin_counts,
            is_peaked,
            moments,
            _fit_mixture(
                standardized, counts[numeric_indices], columns[numeric_indices], column_count, params
            ),
            SparseSums(clusters, dominant_counts),
        )

    def compute_punctuation_fractions(self, descriptors: ValueDescriptors) -> Tensor:
        """Return, for each run of punctuation, its count in its column divided by the column's cell count."""
        return (
            self.bin_counts[_hash_punctuation_bins(descriptors)]
            / self.cell_counts[descriptors.columns[descriptors.punctuation_value_indices]]
        )

    def compute_outlier_scores(
        self, descriptors: ValueDescriptors, counts: Tensor, params: OutlierHyperparameters
    ) -> OutlierScores:
        """Score the values of `descriptors`. `counts` is their frequency in the training table."""
        columns, own_counts = descriptors.columns, (counts > 0).float()
        totals, (keys, key_indices) = (
            gather_rows(self.cell_counts, columns),
            _hash_histogram_bins(descriptors),
        )
        bin_counts = torch.cat([gather_rows(self.bin_counts[keys], key_indices), counts[:, None]], 1)
        bin_fractions = ((bin_counts - own_counts[:, None]).clamp(min=0) + 0.5) / (totals[:, None] + 1)
        run_values = descriptors.punctuation_value_indices
        other_fractions = (
            self.compute_punctuation_fractions(descriptors) - own_counts[run_values] / totals[run_values]
        )
        run_fractions = other_fractions.clamp(min=0) + 0.5 / totals[run_values]
        standardized = _standardize_measurements(descriptors, self.moments)
        log_density, dominant_counts = torch.zeros_like(counts), torch.zeros_like(counts)
        if len(numeric := find_nonzero(~standardized[:, 0].isnan())):
            log_density[numeric] = _compute_log_densities(
                self.mixture_parameters, standardized[numeric, 0], columns[numeric]
            ).logsumexp(1)
        if len(clustered := find_nonzero((descriptors.cluster_keys != 0).any(1))):
            dominant_counts[clustered] = (
                self.dominant_spelling_counts[_hash_spelling_clusters(descriptors, clustered)]
                * (gather_rows(descriptors.cluster_keys, clustered) != 0)
            ).amax(1)
        return OutlierScores(
            log_bin_fractions=bin_fractions.log(),
            is_rare_bin=(bin_fractions < params.max_rare_fraction) & gather_rows(self.is_peaked, columns),
            log_punctuation_fraction=-segment_max(-run_fractions.log(), run_values, len(columns)),
            z_scores=standardized.abs().nan_to_num(),
            log_density=log_density.clamp(-30, 0),
            log_dominant_spelling_ratio=(dominant_counts / counts.clamp(min=1)).clamp(min=1).log(),
        )


def split_value_range(values: Tensor) -> list[slice]:
    """Return at least one slice, so that the temporary tensors for the `values` of each are small."""
    batch_size = get_batch_size(_SCORED_VALUE_BATCH_SIZE, values.device)
    return [slice(start, start + batch_size) for start in range(0, max(len(values), 1), batch_size)]


def describe_distinct_values(
    vocabulary: Vocabulary, codes: Tensor, cached: ValueDescriptors | None
) -> tuple[Tensor, Tensor, ValueDescriptors]:
    """Return the distinct codes, each cell's index among them, and their descriptors."""
    distinct_codes, value_indices = factorize_keys(codes.flatten(), torch.int32)
    return (
        distinct_codes,
        value_indices.view(codes.shape),
        (cached and cached.select_codes(distinct_codes))
        or ValueDescriptors.from_codes(vocabulary, distinct_codes),
    )


def _describe_shapes(shapes: TextShapes) -> tuple[Tensor, Tensor, Tensor]:
    """Return three [shapes] tensors: a hash without run lengths, the decimals, and letters minus digits."""
    characters, classes = shapes.representatives, shapes.classes
    is_run_start = classes != characters.shift_right(classes, 1)
    run_indices = characters.compute_prefix_sums(is_run_start.long())
    is_after_point = characters.compute_prefix_sums((classes == ord(".")).long()) > 0
    is_digit, is_letter = classes == DIGIT_CLASS, (classes == LOWERCASE_CLASS) | (classes == UPPERCASE_CLASS)
    surpluses = is_letter.long() - is_digit.long() + _MAX_TEXT_LENGTH * (classes >= OTHER_LETTER_CLASS)
    return (
        sum_by_text(characters, hash_combine(classes, run_indices, 0) * is_run_start),
        sum_by_text(characters, is_after_point & is_digit),
        sum_by_text(characters, surpluses),
    )


def _describe_punctuation(characters: PackedStrings) -> tuple[Tensor, Tensor, Tensor]:
    """Return the key, the text index and the irregularity flag of each run of punctuation."""
    classes, code_points = characters.character_classes, characters.code_points
    is_punctuation = (classes < DIGIT_CLASS) | (classes >= OTHER_LETTER_CLASS)
    indices = find_nonzero(is_punctuation)
    is_run_start = (characters.shift_right(is_punctuation.long(), 1) <= 0)[indices]
    run_ids, run_starts = is_run_start.cumsum(0) - 1, indices[is_run_start]
    run_count, text_indices = len(run_starts), characters.text_indices[run_starts]
    lengths = torch.bincount(run_ids, minlength=run_count)
    is_first = characters.positions[run_starts] == 0
    is_last = characters.positions[run_starts] + lengths == characters.lengths[text_indices]
    keys = hash_combine(
        segment_sum(hash_combine(classes[indices], indices - run_starts[run_ids], 0), run_ids, run_count),
        is_first.long(),
        is_last.long(),
    )
    repeats_previous = (code_points[indices] == code_points[indices - 1]) & ~is_run_start
    is_doubled = segment_sum(repeats_previous, run_ids, run_count) > 0
    is_non_ascii = segment_sum(classes[indices] >= OTHER_LETTER_CLASS, run_ids, run_count) > 0
    # A single final period is regular.
    is_trailing = is_last & ((lengths > 1) | (code_points[run_starts] != ord(".")))
    return keys, text_indices, is_doubled | is_non_ascii | is_first | is_trailing


def _compute_cluster_keys(texts: np.ndarray, device: torch.device) -> Tensor:
    """Return the `[values, 2]` fingerprints of `ValueDescriptors.cluster_keys`."""
    prefixes = pc.utf8_slice_codeunits(pa.array(texts, TEXT_TYPE), 0, _MAX_TEXT_LENGTH)
    normalized = pc.utf8_lower(pc.utf8_normalize(prefixes, "NFKD")).to_numpy(False)
    characters = PackedStrings.from_texts(normalized, device)
    code_points = characters.code_points
    text_indices = characters.text_indices
    classes = characters.character_classes
    is_alphanumeric = (
        (classes == DIGIT_CLASS) | (classes == LOWERCASE_CLASS) | (classes == OTHER_LETTER_CLASS)
    )
    positions = characters.compute_prefix_sums(is_alphanumeric.long())
    unspaced_keys = sum_by_text(characters, hash_combine(code_points, positions, 0) * is_alphanumeric)
    is_word_start = (characters.positions == 0) | (code_points == ord(" "))
    word_ids, word_starts = is_word_start.cumsum(0) - 1, find_nonzero(is_word_start)
    word_positions = positions - gather_rows(gather_rows(positions, word_starts), word_ids)
    word_hashes = segment_sum(
        hash_combine(code_points, word_positions, 0) * is_alphanumeric,
        word_ids,
        len(word_starts),
    )
    unordered_keys = segment_sum(
        hash_combine(word_hashes, 0, 0) * (word_hashes != 0),
        gather_rows(text_indices, word_starts),
        len(normalized),
    )
    digit_counts = sum_by_text(characters, classes == DIGIT_CLASS)
    # Mostly numeric texts get the key 0, since punctuation distinguishes 1.5 from 15.
    is_numeric = digit_counts * 2 >= sum_by_text(characters, is_alphanumeric)
    return torch.stack([unspaced_keys, unordered_keys], 1) * ~is_numeric[:, None]


def _hash_histogram_bins(descriptors: ValueDescriptors) -> tuple[Tensor, Tensor]:
    """Return the `[combinations, fields]` keys of the distinct combinations of bins, and that of each value.

    The last field is left out. It is the value itself, whose count the model already stores.
    """
    fields, combinations = descriptors.histogram_keys[:, :-1], descriptors.columns.clone()
    for values, factor in zip(fields.T, LINEAR_HASH_FACTORS, strict=True):
        combinations.add_(values, alpha=factor)
    indices, inverse = deduplicate_keys(combinations)
    keys, columns = gather_rows(fields, indices), gather_rows(descriptors.columns, indices)
    return hash_combine(keys, columns[:, None], arange_like(keys.T), 0), inverse


def _hash_punctuation_bins(descriptors: ValueDescriptors) -> Tensor:
    return hash_combine(
        descriptors.punctuation_keys,
        descriptors.columns[descriptors.punctuation_value_indices],
        len(HISTOGRAM_FIELDS),
        0,
    )


def _hash_spelling_clusters(descriptors: ValueDescriptors, indices: Tensor) -> Tensor:
    keys, columns = (
        gather_rows(values, indices) for values in (descriptors.cluster_keys, descriptors.columns)
    )
    return hash_combine(keys, columns[:, None], arange_like(keys.T), 0)


def _standardize_measurements(descriptors: ValueDescriptors, moments: Tensor) -> Tensor:
    mean, deviation = (gather_rows(moment, descriptors.columns) for moment in moments)
    return ((descriptors.measurements - mean) / deviation).clamp(-1e4, 1e4).float()


def _compute_log_densities(mixture: Tensor, numbers: Tensor, columns: Tensor) -> Tensor:
    log_weight, mean, deviation = mixture[:, columns]
    return (
        log_weight
        - deviation.log()
        - ((numbers[:, None] - mean) / deviation) ** 2 / 2
        - math.log(2 * math.pi) / 2
    )


def _fit_mixture(
    numbers: Tensor, counts: Tensor, columns: Tensor, column_count: int, params: OutlierHyperparameters
) -> Tensor:
    """Fit all columns' mixtures by EM, on the standardized `numbers` rounded to multiples of 0.05."""
    grid = SparseSums.from_weights(
        columns * 4000 + (numbers * 20).round().clamp(-1999, 1999).long() + 2000, counts
    )
    columns, numbers, counts = grid.keys // 4000, (grid.keys % 4000 - 2000) / 20, grid.sums
    means = torch.linspace(-1, 1, params.mixture_component_count, device=numbers.device).repeat(
        column_count, 1
    )
    mixture = torch.stack([torch.zeros_like(means), means, torch.ones_like(means)])
    for _ in range(params.mixture_iteration_count):
        responsibilities = _compute_log_densities(mixture, numbers, columns).softmax(1) * counts[:, None]
        sizes = segment_sum(responsibilities, columns, column_count) + 1e-6
        means = segment_sum(responsibilities * numbers[:, None], columns, column_count) / sizes
        variance = (
            segment_sum(responsibilities * (numbers[:, None] - means[columns]) ** 2, columns, column_count)
            / sizes
        )
        mixture = torch.stack(
            [
                (sizes / sizes.sum(1, keepdim=True)).log(),
                means,
                variance.sqrt().clamp(min=params.min_component_deviation),
            ]
        )
    # Disable rare components, or an outlier would get a component of its own.
    mixture[0].masked_fill_(mixture[0] < math.log(params.max_rare_fraction), -1e4)
    return mixture
