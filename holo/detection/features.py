"""The detector protocol, and the features of a batch that the detectors and the classifier read."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, reduce
from operator import or_
from typing import Protocol, Self, runtime_checkable

import pandas as pd
import torch
from rapidfuzz.distance import OSA
from rapidfuzz.process import cpdist
from torch import Tensor

from holo.detection.classifier import ALL_DETECTOR_SCORES
from holo.detection.hyperparameters import DetectionHyperparameters
from holo.detection.profiling import ColumnProfiles, OutlierScores, ValueDescriptors, split_value_range
from holo.errors import InputError
from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.screening import find_unexpected_missing_cells
from holo.intension.features import compute_log_lifts
from holo.similarity.characters import PackedStrings, get_text_lengths
from holo.supervision.reference import ReferenceTable
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    count_indices,
    count_occurrences,
    factorize_keys,
    find_nonzero,
    find_representatives,
    gather_or_default,
    gather_rows,
    hash_combine,
    index_fields,
    map_parallel,
    segment_argmax,
)

MAX_EMBEDDED_CHARACTERS = 24  # per value, half from each end
_FLAG_THRESHOLD = 0.5  # score from which a ROW detector flags a cell


class DetectorLevel(Enum):
    """What a detector reads. This determines when it runs and the shape of its output."""

    VALUE = auto()  # one distinct value; the output is [values] and a classifier feature
    ROW = auto()  # one row; the output is [rows, columns] and a classifier feature
    TABLE = auto()  # also dependency violations; the output is [rows, columns] and follows the classifier


@dataclass(frozen=True)
class DetectorInputs:
    """The rows to check. `violates_dependency` is `[rows, columns]`, and set only at TABLE level."""

    features: "DetectorFeatures"
    violates_dependency: Tensor | None = None


@dataclass(frozen=True)
class DetectorOutput:
    """Boolean `flags`, in the shape that the detector's level specifies.

    A ROW detector may add `scores` of the same shape: error probabilities, or the values of a feature.
    """

    flags: Tensor
    scores: Tensor | None = None

    @classmethod
    def from_scores(cls, scores: Tensor) -> Self:
        """Flag the cells whose score is at least 0.5."""
        scores = scores.float()
        return cls(scores >= _FLAG_THRESHOLD, scores)


@runtime_checkable
class CellDetector(Protocol):
    """An error detector. It is also run on corrupted copies of rows, to train the classifier."""

    @property
    def name(self) -> str:
        """Identifies the detector in settings, output columns and model files."""

    @property
    def level(self) -> DetectorLevel:
        """What the detector reads."""

    def detect_errors(self, inputs: DetectorInputs) -> DetectorOutput | None:
        """Return the flags for `inputs`, or None if the detector does not apply to this model."""


@dataclass(frozen=True)
class CellFeatures:
    """The classifier inputs of some cells."""

    features: Tensor  # [cells, features]
    feature_names: tuple[str, ...]  # one for each column of `features`
    bigram_hashes: Tensor  # [cells, MAX_EMBEDDED_CHARACTERS]; 0 is padding
    violates_dependency: Tensor  # [cells]: the majority of a dependency's group has another value
    is_suspect: Tensor  # [cells]: the cell would be passed to the classifier


@dataclass(frozen=True)
class DetectorFeatures:
    """Lazily computed features of `batch`. The dimension `values` indexes its distinct values."""

    batch: ScoringBatch
    distinct_codes: Tensor  # [values]: the sorted observed codes
    value_indices: Tensor  # [rows, columns]: each cell's index in `distinct_codes`
    descriptors: ValueDescriptors
    profiles: ColumnProfiles
    is_dependency_context: Tensor  # [columns, slots]: the context is a verified dependency
    references: list[ReferenceTable]
    detectors: Sequence[CellDetector]
    hyperparameters: DetectionHyperparameters

    @cached_property
    def outlier_scores(self) -> OutlierScores:
        def score_values(values: slice) -> OutlierScores:
            return self.profiles.compute_outlier_scores(
                self.descriptors.slice_values(values), counts[values], self.hyperparameters.outliers
            )

        counts = self._training_counts
        return concatenate_fields(list(map_parallel(score_values, split_value_range(counts), counts.device)))

    @cached_property
    def outlier_flags(self) -> dict[str, Tensor]:
        """The `[values]` flags of each test of the column profiles."""
        return self.outlier_scores.compute_flags(self.hyperparameters.outliers)

    @cached_property
    def is_missing(self) -> Tensor:
        """`[values]`: whether the value is empty or a placeholder."""
        return self.batch.scorer.value_attributes.is_missing[self.distinct_codes]

    @property
    def text_frame(self) -> pd.DataFrame:
        """The observed rows as text."""
        vocabulary, codes = self.batch.scorer.model.vocabulary, self.batch.observed_codes.cpu().numpy()
        return pd.DataFrame(vocabulary.texts[codes], columns=list(vocabulary.column_names), dtype=str)

    @cached_property
    def value_flags(self) -> dict[str, Tensor]:
        """The `[values]` flags of each VALUE detector."""
        return {name: output.flags for name, output in self._run_detectors(DetectorLevel.VALUE).items()}

    @cached_property
    def external_scores(self) -> dict[str, Tensor]:
        """The `[rows, columns]` scores of each ROW detector, such as the reference detector."""
        return {
            name: output.flags.float() if output.scores is None else output.scores
            for name, output in self._row_outputs.items()
        }

    def compute_cell_flags(self, violates_dependency: Tensor) -> dict[str, Tensor]:
        """Return the flags of each detector that has an output, in the order of `detectors`.

        `violates_dependency` and each result are boolean `[rows, columns]`.
        """
        outputs = self._row_outputs | self._run_detectors(DetectorLevel.TABLE, violates_dependency)
        flags = {name: output.flags for name, output in outputs.items()}
        flags |= {
            name: gather_rows(value_flags, self.value_indices)
            for name, value_flags in self.value_flags.items()
        }
        return {detector.name: flags[detector.name] for detector in self.detectors if detector.name in flags}

    @cached_property
    def violation_counts(self) -> Tensor:
        """`[rows, columns]`: the row's violations of the user's rules that involve the column."""
        batch, counts = self.batch, self._training_counts.new_zeros(()).expand(self.value_indices.shape)
        if batch.scorer.model.fitted_rules:  # without rules, the zeros take no memory
            counts = counts.clone(memory_format=torch.contiguous_format)
        for fitted_rule, counter in zip(
            batch.scorer.model.fitted_rules, batch.scorer.violation_counters, strict=True
        ):
            columns = counter.column_indices
            counts[:, columns] += counter.count_violations(
                batch.observed_codes[:, columns], fitted_rule.training_rows, batch.counted_codes[:, columns]
            )[:, None]
        return counts

    def compute_cell_features(
        self, cells: CellIndices, feature_names: Sequence[str] | None = None
    ) -> CellFeatures:
        """Return the features of `cells`. `feature_names` selects and orders them; None returns all."""
        batch, local_cells = self.batch.restrict_to_cells(cells)
        model, settings = self.batch.scorer.model, self.batch.scorer.settings
        observed_codes = local_cells.gather_values(batch.observed_codes)
        counted_tokens = local_cells.gather_values(batch.counted_tokens)
        groups = batch.find_context_groups(local_cells)
        support = groups.count_support(arange_like(observed_codes), observed_codes, counted_tokens)
        frequency = model.cooccurrence.count_leave_one_out(observed_codes, counted_tokens)
        column_totals = gather_rows(model.cooccurrence.column_totals, cells.columns) + 1
        smoothing = gather_rows(model.contexts.smoothing, cells.columns)
        is_missing = batch.scorer.value_attributes.is_missing[observed_codes]
        log_lifts = compute_log_lifts(
            support,
            groups.sizes,
            ((frequency + 0.5) / column_totals)[:, None],
            smoothing,
            settings.intension.hyperparameters.contexts,
        )
        context_weights = (
            gather_rows(model.contexts.information_gain, cells.columns) ** 2
            * groups.sizes
            / (groups.sizes + smoothing)
        )
        conflicts = (
            (groups.sizes - support)
            / (groups.sizes + smoothing)
            * gather_rows(self.is_dependency_context, cells.columns)
        )
        mean_log_lifts = (log_lifts * context_weights).sum(1) / context_weights.sum(1).clamp(min=1e-6)
        missing_log_probs = batch.predict_missing_probs(local_cells).clamp(min=1e-4).log()
        contradiction_log_lift = settings.inference.hyperparameters.scoring.contradiction_log_lift
        violation_counts = self.violation_counts[cells.rows, cells.columns]
        # The divisors bring the features to about unit scale.
        cell_features = {
            "is_unseen": (frequency <= 0).float(),
            "log_frequency": frequency.clamp(min=0).log1p() / 4,
            "log_novelty": gather_rows(model.cooccurrence.singleton_rates, cells.columns).log() / 4,
            "min_log_lift": log_lifts.amin(1) / 4,
            "max_log_lift": log_lifts.amax(1) / 4,
            "mean_log_lift": mean_log_lifts / 4,
            "max_context_support": (support / (groups.sizes + 1)).amax(1),
            "dependency_conflict": conflicts.amax(1),
            "log_missing_probability": (is_missing * missing_log_probs) / 4,
            "log_violation_count": violation_counts.log1p() / 2,
            "is_copy": cells.gather_values(self.is_duplicated_in_row).float(),
            **{
                f"score:{name}": cells.gather_values(scores).asinh()
                for name, scores in self.external_scores.items()
            },
        }
        value_indices, inverse = factorize_keys(cells.gather_values(self.value_indices).long())
        value_features = self._compute_value_features(value_indices)
        value_matrix = torch.stack([feature.float() for feature in value_features.values()])
        features = torch.cat(
            [torch.stack(list(cell_features.values())), value_matrix.index_select(1, inverse)]
        ).T.contiguous()
        available_names = (*cell_features, *value_features)
        names = available_names if feature_names is None else self._expand_names(feature_names)
        if names != available_names:
            features = _select_features(features, available_names, names)
        is_suspect = torch.where(
            is_missing,
            find_unexpected_missing_cells(batch, local_cells),
            cells.gather_values(self.is_outlier) | (log_lifts.amin(1) < contradiction_log_lift),
        )
        max_magnitude = self.hyperparameters.classifier.max_feature_magnitude
        return CellFeatures(
            features=features.nan_to_num().clamp(-max_magnitude, max_magnitude),
            feature_names=names,
            bigram_hashes=gather_rows(self._hash_bigrams(value_indices), inverse),
            violates_dependency=(conflicts > self.hyperparameters.conflict_threshold).any(1) & ~is_missing,
            is_suspect=is_suspect | (violation_counts > 0),
        )

    @cached_property
    def is_outlier(self) -> Tensor:
        """`[rows, columns]`: whether the cell is suspect regardless of its contexts."""
        flags = [detector_flags for name, detector_flags in self.value_flags.items() if name != "missing"]
        is_outlier = gather_rows(reduce(or_, flags), self.value_indices) | self.is_duplicated_in_row
        for scores in self.external_scores.values():
            is_outlier |= scores != 0
        return is_outlier

    @cached_property
    def is_duplicated_in_row(self) -> Tensor:
        """`[rows, columns]`: whether the text is rare in its column and repeated in its row."""
        text_hashes = self.descriptors.text_hashes
        max_counts = (
            self.hyperparameters.max_duplicate_fraction * self.profiles.cell_counts[self.descriptors.columns]
        )
        is_rare = (self._training_counts < max_counts) & ~self.is_missing
        text_ids = find_representatives(text_hashes)
        text_counts, rare_counts = (
            gather_rows(count_indices(ids, len(text_ids)), text_ids) for ids in (text_ids, text_ids[is_rare])
        )
        is_shared = (text_counts > 1) & (rare_counts > 0)
        if not is_shared.any():
            return torch.zeros_like(self.value_indices, dtype=torch.bool)
        # Only rows with a rare text that occurs in several columns are compared.
        cells = CellIndices.from_mask(
            gather_rows(is_shared, self.value_indices)
            & gather_rows(is_shared & is_rare, self.value_indices).any(1, keepdim=True)
        )
        value_indices = cells.gather_values(self.value_indices)
        is_repeated = count_occurrences(hash_combine(text_hashes[value_indices], cells.rows, 0)) > 1
        return cells.scatter_values(
            torch.zeros_like(self.value_indices, dtype=torch.bool), is_repeated & is_rare[value_indices]
        )

    def _run_detectors(
        self, level: DetectorLevel, violates_dependency: Tensor | None = None
    ) -> dict[str, DetectorOutput]:
        inputs, outputs = DetectorInputs(self, violates_dependency), {}
        shape = tuple((self.distinct_codes if level is DetectorLevel.VALUE else self.value_indices).shape)
        for detector in self.detectors:
            if detector.level is not level or (output := detector.detect_errors(inputs)) is None:
                continue
            is_valid = isinstance(output, DetectorOutput) and output.flags.dtype == torch.bool
            if not is_valid or output.flags.shape != shape:
                raise InputError(
                    f"detect_errors of the detector {detector.name!r} must return a DetectorOutput "
                    f"with boolean flags of shape {shape}."
                )
            outputs[detector.name] = output
        return outputs

    @cached_property
    def _row_outputs(self) -> dict[str, DetectorOutput]:
        return self._run_detectors(DetectorLevel.ROW)

    def _expand_names(self, feature_names: Sequence[str]) -> tuple[str, ...]:
        """Replace `ALL_DETECTOR_SCORES` with the feature name of each ROW detector."""
        expansions = {ALL_DETECTOR_SCORES: [f"score:{name}" for name in self.external_scores]}
        return tuple(expanded for name in feature_names for expanded in expansions.get(name, [name]))

    def _hash_bigrams(self, value_indices: Tensor) -> Tensor:
        """Return `[values, MAX_EMBEDDED_CHARACTERS]` bigram hashes, padded with 0.

        A bigram is a character and the class of the preceding character.
        """
        texts = self.batch.scorer.model.vocabulary.texts[self.distinct_codes[value_indices].cpu().numpy()]
        # Only the ends are embedded, and one more character gives the class that precedes the last of them.
        is_long, half = get_text_lengths(texts) > MAX_EMBEDDED_CHARACTERS, MAX_EMBEDDED_CHARACTERS // 2
        texts[is_long] = [text[:half] + text[-half:] for text in texts[is_long]]
        characters = PackedStrings.from_texts(texts + "\n", value_indices.device)
        remaining_lengths = characters.lengths[characters.text_indices] - characters.positions
        embedded_indices = find_nonzero(
            (characters.positions < MAX_EMBEDDED_CHARACTERS // 2)
            | (remaining_lengths <= MAX_EMBEDDED_CHARACTERS // 2)
        )
        slots = torch.where(
            characters.positions < MAX_EMBEDDED_CHARACTERS // 2,
            characters.positions,
            MAX_EMBEDDED_CHARACTERS - remaining_lengths,
        )[embedded_indices]
        previous_classes = characters.shift_right(characters.character_classes, 1)
        hashes = hash_combine(characters.code_points, previous_classes, 0)[embedded_indices] | 1
        return value_indices.new_zeros((len(value_indices), MAX_EMBEDDED_CHARACTERS)).index_put(
            (characters.text_indices[embedded_indices], slots), hashes
        )

    @cached_property
    def _training_counts(self) -> Tensor:
        return gather_or_default(self.batch.scorer.model.observed_counts, self.distinct_codes)

    @cached_property
    def nearest_spellings(self) -> Tensor:
        """`[values, 2]`: the edit distance and log frequency ratio of the most frequent similar value."""
        scorer = self.batch.scorer
        features = self._training_counts.new_tensor([1, 0]).repeat(len(self.distinct_codes), 1)
        counts = gather_or_default(scorer.model.cooccurrence.value_counts, scorer.proposals.proposed_codes)
        texts = scorer.model.vocabulary.texts
        proposal_indices = segment_argmax(counts, scorer.proposals.observed_codes, len(texts))
        best_proposals = proposal_indices[self.distinct_codes]
        indices = find_nonzero(best_proposals >= 0)
        observed_texts, proposed_texts = (
            texts[codes.cpu().numpy()]
            for codes in (
                self.distinct_codes[indices],
                scorer.proposals.proposed_codes[best_proposals[indices]],
            )
        )
        features[indices, 0] = features.new_tensor(
            cpdist(observed_texts, proposed_texts, scorer=OSA.normalized_distance)
        )
        features[indices, 1] = (
            counts[best_proposals[indices]].clamp(min=1) / self._training_counts[indices].clamp(min=1)
        ).log()
        return features

    def _compute_value_features(self, value_indices: Tensor) -> dict[str, Tensor]:
        """Return the features that depend only on the value, for each of `value_indices`."""
        attributes, codes = (
            self.batch.scorer.value_attributes,
            gather_rows(self.distinct_codes, value_indices),
        )
        lengths = gather_rows(self.descriptors.measurements, value_indices)[:, 1].float() + 1
        novel_log_probs = gather_rows(attributes.novel_log_probs, codes)
        random_text_log_probs = gather_rows(attributes.random_text_log_probs, codes)
        spelling_distances, spelling_log_ratios = gather_rows(self.nearest_spellings, value_indices).T
        return {
            "character_log_likelihood": novel_log_probs / lengths / 2,
            "random_text_log_ratio": (random_text_log_probs - novel_log_probs).asinh() / 2,
            "shape_log_likelihood": gather_rows(attributes.shape_log_probs, codes).asinh() / 2,
            "nearest_spelling_distance": spelling_distances,
            "nearest_spelling_log_ratio": spelling_log_ratios,
            **index_fields(self.outlier_scores, value_indices).features,
            **{f"flag:{name}": gather_rows(flags, value_indices) for name, flags in self.value_flags.items()},
        }


def _select_features(features: Tensor, available_names: Sequence[str], names: Sequence[str]) -> Tensor:
    """Return the columns called `names` of `features`, whose columns are called `available_names`."""
    if unknown_names := [name for name in names if name not in available_names]:
        raise InputError(
            f"The model's classifier reads the feature {unknown_names[0]!r}, which is not available. "
            "Upgrade holo, or fit the model again."
        )
    column_indices = torch.tensor(list(map(available_names.index, names)), device=features.device)
    return features.index_select(1, column_indices)
