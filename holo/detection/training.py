"""Fit the detectors, and train and calibrate the cell classifier.

The classifier learns from labels and from synthetic errors, sampled from the learned realizer.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from holo.detection.classifier import (
    CalibratedClassifier,
    Calibrator,
    CellClassifier,
    ClassifierExamples,
    FittedClassifier,
)
from holo.detection.detectors import DETECTORS
from holo.detection.ensemble import DetectionSettings
from holo.detection.hyperparameters import (
    AugmentationHyperparameters,
    ClassifierHyperparameters,
    OutlierHyperparameters,
)
from holo.detection.pipeline import ClassifierOutput, DetectionModel, DetectionRun, build_examples
from holo.detection.profiling import ColumnProfiles, ValueDescriptors
from holo.discovery.contexts import ScoredDependency
from holo.inference.batch import CellIndices, CellScorer, ScoringBatch
from holo.inference.model import CleaningModel
from holo.inference.predictions import predict_cells
from holo.inference.screening import select_cells
from holo.intension.cooccurrence import ContextTerm
from holo.intension.hyperparameters import OptimizerHyperparameters
from holo.intension.model import TrainerSettings
from holo.intension.trainer import train_network
from holo.realizer.builtin_errors import ColumnSwap, MissingValue
from holo.realizer.sampling import REWRITE_TYPE_INDEX, ErrorSampler
from holo.supervision.preprocessing import Supervision
from holo.table.cell_texts import encode_cell_texts
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    find_nonzero,
    gather_or_default,
    index_fields,
    pad_to_length,
    sample_permutation,
)


def find_dependency_contexts(model: CleaningModel, dependencies: list[ScoredDependency]) -> Tensor:
    """Return a `[columns, slots]` mask of the contexts that are among `dependencies`."""
    dependency_keys = {
        (dependency.dependent, frozenset(map(ContextTerm, dependency.determinant)))
        for dependency in dependencies
    }
    slots = [
        [(column, frozenset(terms)) in dependency_keys for terms in contexts]
        for column, contexts in enumerate(model.contexts.to_term_lists())
    ]
    return model.contexts.is_used.new_tensor(slots)


def fit_detectors(
    model: CleaningModel,
    descriptors: ValueDescriptors,
    is_dependency_context: Tensor,
    custom_names: list[str],
    params: OutlierHyperparameters,
) -> DetectionModel:
    """Return a detection model without a classifier. `descriptors` covers the training values."""
    distinct_codes = find_nonzero(model.observed_counts > 0)
    counts = (
        gather_or_default(model.observed_counts, distinct_codes)
        * ~model.value_model.attributes.is_missing[distinct_codes]
    )
    profiles = ColumnProfiles.from_descriptors(descriptors, counts, len(is_dependency_context), params)
    return DetectionModel(
        profiles, is_dependency_context, tuple(custom_names), registered_detector_names=tuple(DETECTORS)
    )


def train_classifier(
    run: DetectionRun, settings: DetectionSettings, seed: int
) -> tuple[CalibratedClassifier | None, ClassifierOutput]:
    """Return the classifier and its output on the table.

    The classifier is None if it is disabled, the table is too small, or no example is an error.
    """
    preprocessed, model_settings = run.preprocessed, run.batch.scorer.settings
    features, params = run.features, settings.hyperparameters
    labelled_cells = CellIndices.from_mask(run.is_labelled)
    if not settings.steps or len(preprocessed.codes) < params.classifier.min_training_rows:
        return None, run.run_classifier(None)
    is_error = labelled_cells.gather_values(preprocessed.observed_codes != preprocessed.codes)
    label_features = features.compute_cell_features(labelled_cells)
    labels = build_examples(
        label_features, labelled_cells.columns, run.row_folds[labelled_cells.rows], is_error
    )
    sampler = build_error_sampler(features.batch.scorer.model, run.supervision, params.augmentation)
    if settings.augmentation == "random":
        sampler = sampler.with_uniform_error_types(model_settings.realizer.hyperparameters.typos)
    synthetic = (
        _SyntheticExamples.from_run(run, sampler, settings.examples, params.augmentation, seed)
        if settings.augmentation != "none"
        else None
    )
    examples = concatenate_fields(
        [
            replace(labels, sample_weights=labels.sample_weights * params.classifier.label_weight),
            *(synthetic.examples if synthetic else ()),
        ]
    )
    if not examples.targets.any():
        return None, run.run_classifier(None)
    error_rates = examples.targets.new_tensor(sampler.total_error_rates).clamp(min=1e-6)
    log_rates = error_rates.log() * (synthetic is not None)
    optimizer_params = model_settings.intension.hyperparameters.optimizer
    weights = _train_weights(
        examples, len(log_rates), settings.steps, params.classifier, optimizer_params, seed
    )
    network = FittedClassifier(weights, log_rates, label_features.feature_names)

    output, label_logits = run.run_classifier(network), network.predict_logits(labels)
    # Without synthetic errors, the network's own probabilities give the expected error counts.
    error_logits, error_weights = (
        (network.predict_logits(synthetic.errors), synthetic.marginal_weights)
        if synthetic
        else (output.logits, output.logits.sigmoid())
    )
    marginal_calibrator = Calibrator.from_scores(
        output.logits,
        error_logits,
        error_weights,
        label_logits,
        labels.targets,
        params.calibration,
        redistribute_excess=True,
    )
    is_accepted = run.suspect_cells.gather_values((run.p_error < 0.5) & ~run.is_labelled)
    is_label_accepted = labelled_cells.gather_values(run.p_error_without_labels) < 0.5
    residual_calibrator = Calibrator.from_scores(
        output.logits[is_accepted],
        error_logits,
        synthetic.residual_weights if synthetic else error_weights * 0,
        label_logits[is_label_accepted],
        labels.targets[is_label_accepted],
        params.calibration,
        redistribute_excess=False,
    )
    return CalibratedClassifier(network, marginal_calibrator, residual_calibrator), output


def _train_weights(
    examples: ClassifierExamples,
    column_count: int,
    step_count: int,
    params: ClassifierHyperparameters,
    optimizer_params: OptimizerHyperparameters,
    seed: int,
) -> dict[str, Tensor]:
    classifier = CellClassifier(
        examples.features.shape[1], column_count, params.weight_decay, seed, examples.targets.device
    )
    batch_count = -(-len(examples.targets) // params.batch_size)
    batches = sample_permutation(examples.targets, seed).tensor_split(batch_count)
    train_network(
        classifier,
        [index_fields(examples, indices) for indices in batches],
        TrainerSettings(step_count, params.learning_rate),
        optimizer_params,
    )
    return {name: parameter.detach() for name, parameter in classifier.weights.items()}


def build_error_sampler(
    model: CleaningModel, supervision: Supervision, params: AugmentationHyperparameters
) -> ErrorSampler:
    """Return a sampler with the error rates of `model`. Context columns get no errors."""
    attributes, column_count = model.value_model.attributes, len(model.vocabulary.column_names)
    rates, error_types = model.realizer.error_rates.clone(), model.realizer.error_types
    for index in error_types.get_indices(MissingValue.name):
        rates[:, index] = torch.minimum(rates[:, index], model.missingness_model.missing_rates)
    for index in error_types.get_indices(ColumnSwap.name):
        rates[:, index] = model.column_swaps.rates
    rates[column_count - len(supervision.context_columns) :] = 0
    missing_counts = (
        (pad_to_length(model.observed_counts, len(model.vocabulary)) * attributes.is_missing).cpu().numpy()
    )
    placeholders = []
    for codes in model.vocabulary.codes_by_column:
        repeats = np.ceil(
            params.placeholder_pool_size * missing_counts[codes] / max(missing_counts[codes].sum(), 1)
        ).astype(int)
        placeholders.append(
            np.repeat(model.vocabulary.texts[codes], repeats) if repeats.any() else np.array([""], object)
        )
    return ErrorSampler(
        rates.double().cpu().numpy(),
        model.realizer.typo_model,
        placeholders,
        model.column_swaps.partner_columns.cpu().numpy(),
        model.unit_rewrites,
        supervision.rewrites,
        error_types,
    )


@dataclass(frozen=True)
class CorruptedBatch:
    """Copies of rows with one synthetic error each. Leave-one-out counts exclude the copy's source row."""

    batch: ScoringBatch
    cells: CellIndices  # the corrupted cells of `batch`
    source_cells: CellIndices  # the same cells in the original table
    importance_weights: Tensor  # [cells]: the number of table errors that each represents
    is_rewritten: Tensor  # [cells]: a learned rewrite produced the error

    @classmethod
    def from_batch(
        cls,
        batch: ScoringBatch,
        is_eligible: Tensor,
        sampler: ErrorSampler,
        example_count: int,
        params: AugmentationHyperparameters,
        seed: int,
    ) -> Self:
        """Corrupt about `example_count` cells of the preprocessed `batch`, among those in `is_eligible`."""
        scorer, rng = batch.scorer, np.random.default_rng(seed)
        row_count, column_count = is_eligible.shape
        rows = batch.context_codes.new_tensor(rng.integers(row_count, size=params.sampled_row_count))
        target_rate = min(
            example_count / column_count / params.sampled_row_count, params.max_corrupted_fraction
        )
        # Scale the rates so that every column gets about the same number of examples.
        rate_factors = target_rate / sampler.total_error_rates.clip(min=1e-9)
        errors = sampler.sample_errors(
            scorer.model.vocabulary,
            batch.observed_codes[rows].cpu().numpy(),
            rate_factors,
            rng,
            scorer.settings.realizer.hyperparameters,
        )
        source_cells = CellIndices(
            rows[rows.new_tensor(errors["row"].to_numpy())], rows.new_tensor(errors["column"].to_numpy())
        )
        eligible_indices = find_nonzero(source_cells.gather_values(is_eligible))
        errors = errors.iloc[eligible_indices.cpu().numpy()]
        source_cells = index_fields(source_cells, eligible_indices)
        columns = errors["column"].to_numpy()
        vocabulary, corrupted_codes = encode_cell_texts(
            scorer.model.vocabulary, columns, errors["text"].to_numpy(object)
        )
        cells = CellIndices(arange_like(source_cells.rows), source_cells.columns)
        codes = rows.new_tensor(corrupted_codes)
        observed_codes, context_codes = (
            cells.scatter_values(table[source_cells.rows], codes)
            for table in (batch.observed_codes, batch.context_codes)
        )
        scorer = CellScorer.from_model(scorer.model, scorer.settings, vocabulary, codes)
        weights = scorer.model.intension_weights.new_tensor(
            row_count / params.sampled_row_count / rate_factors[columns]
        )
        is_rewritten = is_eligible.new_tensor(errors["kind"].to_numpy() == REWRITE_TYPE_INDEX)
        return cls(
            ScoringBatch(scorer, observed_codes, context_codes, batch.counted_codes[source_cells.rows]),
            cells,
            source_cells,
            weights,
            is_rewritten,
        )


@dataclass(frozen=True)
class _SyntheticExamples:
    """Synthetic errors and correct cells, with the weights that calibrate the classifier."""

    errors: ClassifierExamples
    correct_cells: ClassifierExamples  # the sources of half of the errors, and suspect cells that are correct
    marginal_weights: Tensor  # [errors]: table errors represented; 0 if the cell would not be classified
    residual_weights: Tensor  # [errors]: the same, and 0 if the posterior detects the error

    @property
    def examples(self) -> tuple[ClassifierExamples, ClassifierExamples]:
        return self.errors, self.correct_cells

    @classmethod
    def from_run(
        cls,
        run: DetectionRun,
        sampler: ErrorSampler,
        example_count: int,
        params: AugmentationHyperparameters,
        seed: int,
    ) -> Self:
        preprocessed, batch, folds = run.preprocessed, run.batch, run.row_folds
        is_correct = (run.p_error < params.max_correct_p_error) | (
            preprocessed.observed_codes != preprocessed.codes
        )
        is_present = ~batch.scorer.value_attributes.is_missing[preprocessed.codes] & ~run.is_skipped_column
        corrupted = CorruptedBatch.from_batch(
            batch, is_correct & is_present, sampler, example_count, params, seed
        )
        source_cells = corrupted.source_cells
        error_detectors = run.build_features(corrupted.batch)
        error_features = error_detectors.compute_cell_features(corrupted.cells)
        is_undetected = (
            predict_cells(corrupted.batch, corrupted.cells).p_error < 0.5
        ) & ~corrupted.is_rewritten

        correct_suspects = index_fields(
            run.suspect_cells, find_nonzero(run.suspect_cells.gather_values(is_correct))
        )
        samples = ((source_cells, len(source_cells) // 2), (correct_suspects, len(source_cells)))
        correct_cells = concatenate_fields(
            [
                index_fields(cells, sample_permutation(cells.rows, seed)[:sample_size])
                for cells, sample_size in samples
            ]
        )
        correct_batch, local_cells = batch.restrict_to_cells(correct_cells)
        is_selected = (
            error_detectors.is_outlier
            | select_cells(corrupted.batch, is_dependency_context=run.detection_model.is_dependency_context)[
                0
            ]
        )
        marginal_weights = corrupted.importance_weights * (
            (error_features.is_suspect & corrupted.cells.gather_values(is_selected)) | corrupted.is_rewritten
        )
        return cls(
            build_examples(error_features, source_cells.columns, folds[source_cells.rows], 1),
            build_examples(
                run.build_features(correct_batch).compute_cell_features(local_cells),
                correct_cells.columns,
                folds[correct_cells.rows],
            ),
            marginal_weights,
            marginal_weights * is_undetected * _compute_rate_discounts(run, params)[source_cells.columns],
        )


def _compute_rate_discounts(run: DetectionRun, params: AugmentationHyperparameters) -> Tensor:
    """Return `[columns]` factors on the error rates, 0 where all confirmed errors may be false positives."""
    preprocessed = run.preprocessed
    error_counts = (
        (run.p_error >= params.min_confident_p_error)
        & (preprocessed.observed_codes == preprocessed.codes_without_labels)
    ).sum(0)
    return params.undetected_rate_factor * (1 - params.false_positive_count / error_counts).clamp(min=0)
