"""Fit a cleaning model to shards of encoded rows, which may be in memory, in files or on Spark."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.options import CleaningOptions
from holo.cleaning.score import compute_suspect_rates
from holo.detection.custom import get_detector_name, is_feature_only, load_detectors
from holo.detection.ensemble import order_by_precision, select_detector_names
from holo.detection.pipeline import DetectionRun
from holo.detection.predictions import DetectorPredictions, build_detection_run, score_with_supervision
from holo.detection.profiling import ValueDescriptors
from holo.detection.training import find_dependency_contexts, fit_detectors, train_classifier
from holo.discovery.claims import ClaimColumns
from holo.discovery.contexts import format_learned_rules
from holo.drift import compute_baseline_rates
from holo.inference.batch import CellScorer
from holo.inference.em import CheckpointStore, run_em
from holo.inference.postprocessing import fit_calibration_offsets, predict_labelled_cells
from holo.inference.predictions import CellPredictions
from holo.inference.shards import ShardedTable, TableSample
from holo.intension.cooccurrence import TrainingRowIndex
from holo.normalization.mappings import read_mappings
from holo.normalization.normalizer import Normalizer
from holo.progress import StageTracker
from holo.registry import split_names
from holo.repair.constraints import ConstraintModel
from holo.repair.decision import collect_proposals
from holo.repair.risk import RiskModel
from holo.rules.parser import load_rules
from holo.rules.rule import FunctionalDependency, RuleSet
from holo.supervision.inputs import read_named_tables
from holo.supervision.preprocessing import PreprocessedTable, Supervision
from holo.table.source_table import check_readable_columns
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary
from holo.tensor_ops import find_nonzero, run_in_background

CLUSTER_COLUMN = "cluster of duplicates"  # the context column that `dedupe` adds


class FitConfig:
    """`CleaningOptions` resolved against the header of a table, so invalid input fails before the fit."""

    def __init__(self, header: Table, options: CleaningOptions) -> None:
        self.columns, self.settings = options.columns, options.resolved_settings
        self.user_rules = options.related_tables.add_declared_keys(
            load_rules(options.rules, header.column_names)
        )
        rule_columns = [name for rule in self.user_rules.all_rules for name in rule.columns]
        check_readable_columns(header, rule_columns)
        # A key that a rule names is modelled as a read-only column.
        rule_keys = [name for name in self.columns.key_columns if name in rule_columns]
        read_only_names = dict.fromkeys([*self.columns.read_only_columns, *rule_keys])
        self.columns = replace(self.columns, read_only_columns=tuple(read_only_names))
        self.column_names = header.column_names
        self.modelled_names = self.columns.get_modelled_names(header, rule_keys)
        self.detectors = load_detectors([*options.detectors, *split_names(self.settings.detection.custom)])
        voting_names = [
            get_detector_name(detector) for detector in self.detectors if not is_feature_only(detector)
        ]
        self.ensemble_names = select_detector_names(self.settings.detection, voting_names)
        self.unnormalized_names = [*split_names(self.settings.normalization.skip), *rule_keys]
        header.select_columns(self.unnormalized_names)  # raises for an unknown name
        writable_names = [name for name in self.modelled_names if name not in self.columns.read_only_columns]
        self.mappings = read_mappings(
            read_named_tables(options.mappings, "mappings"), header.column_names, writable_names
        )
        self.notes = [
            f"Not applied, as it names an ignored column: {rule.text}"
            for rule in self.user_rules.all_rules
            if not self._is_modelled(rule.columns)
        ]

    def build_rules(self, supervision: Supervision, constraints: ConstraintModel) -> RuleSet:
        """Return the user's rules on modelled columns, and the dependencies that the fit must not learn.

        A context column that was looked up in a reference table by a cell is no evidence for that cell.
        """
        rules = tuple(rule for rule in self.user_rules.rules if self._is_modelled(rule.columns))
        disabled = [
            dependency
            for dependency in self.user_rules.disabled_dependencies
            if self._is_modelled([*dependency.determinant, dependency.dependent])
        ]
        circular = [
            FunctionalDependency((context_name,), name)
            for context_name in supervision.context_columns
            if context_name != CLUSTER_COLUMN
            for reference in supervision.references
            for name in reference.columns
        ]
        context_rules = constraints.build_context_rules(self.user_rules, self.modelled_names, supervision)
        return RuleSet.from_rule_sets([RuleSet(rules, (*disabled, *circular)), context_rules])

    def _is_modelled(self, names: Sequence[str]) -> bool:
        return set(names) <= set(self.modelled_names)


@dataclass(frozen=True)
class TrainingData:
    """The non-empty rows of a table as codes of `vocabulary`. `holo.cleaning.training` builds it."""

    shards: ShardedTable
    vocabulary: Vocabulary
    claims: ClaimColumns | None  # set if each row is one source's claim about an entity
    supervision: Supervision
    normalizer: Normalizer  # `shards` hold its normalized values
    constraints: ConstraintModel
    labelled_rows: np.ndarray  # indices of the rows that the training sample must include
    preprocess_rows: Callable[[np.ndarray], PreprocessedTable]  # given their ascending indices


@dataclass(frozen=True)
class FitResult:
    """A fitted model, and its predictions for the training sample."""

    checkpoint: CleaningCheckpoint  # its training row index covers only the sample: see `index_training_rows`
    scorer: CellScorer
    shards: ShardedTable  # with the codes that the last iteration counted
    losses: list[float]  # one per iteration
    sample_rows: Tensor  # [sample size] row indices in the training data
    is_sampled: bool  # False if the sample is the whole table
    sample_predictions: DetectorPredictions
    # For the sample's labelled cells, computed without their labels.
    unlabelled_predictions: CellPredictions | None


@torch.inference_mode(False)  # training needs gradients, whatever mode the caller has set
def fit_model(
    data: TrainingData,
    config: FitConfig,
    stages: StageTracker,
    checkpoint_store: CheckpointStore | None = None,
) -> FitResult:
    """Fit the probabilistic model and the detectors. Counts cover all shards; parameters fit a row sample.

    Args:
        data: The encoded table. Its shards are consumed: continue with `FitResult.shards`.
        config: The resolved options.
        stages: Records the duration of each stage and shows progress.
        checkpoint_store: Saves each EM iteration, and provides the one to resume from.
    """
    settings, supervision = config.settings, data.supervision

    # 1. Count every value, and draw the training sample.
    with stages.time_stage("sample"):
        table_sample = TableSample.from_shards(
            data.vocabulary, data.shards, settings, data.claims, data.labelled_rows
        )
    sample = data.preprocess_rows(table_sample.sampled_rows.row_indices.cpu().numpy())

    # 2. Discover dependencies, then fit the intension and the realizer by EM.
    rules = config.build_rules(supervision, data.constraints)
    distinct_codes = find_nonzero(table_sample.value_counts > 0)
    describe_values = partial(ValueDescriptors.from_codes, data.vocabulary, distinct_codes)
    with run_in_background(describe_values, len(distinct_codes)) as wait_for_descriptors:
        em_result = run_em(table_sample, rules, settings, stages, checkpoint_store)
        with stages.time_stage("detect"):
            descriptors = wait_for_descriptors()
    scorer, model, dependencies = em_result.scorer, em_result.scorer.model, em_result.discovery.dependencies

    # 3. Calibrate on the labels, score the sample, and record the rates that drift is measured against.
    with stages.time_stage("score"):
        unlabelled_predictions = None
        if len(sample.labels.entries):
            unlabelled_predictions = predict_labelled_cells(scorer, sample)
            supervision = replace(
                supervision,
                calibration_offsets=fit_calibration_offsets(
                    model, sample, unlabelled_predictions, settings.inference.hyperparameters.calibration
                ),
            )
        is_dependency_context = find_dependency_contexts(model, dependencies)
        batch, scores = score_with_supervision(scorer, sample, supervision, stages, is_dependency_context)
        baseline_rates = compute_baseline_rates(model, sample.codes, settings.drift.hyperparameters)
        baseline_rates |= compute_suspect_rates(scores, sample)

    # 4. Fit the detectors, and the classifier that combines them.
    with stages.time_stage("detect"):
        params = settings.detection.hyperparameters
        detection = fit_detectors(
            model,
            descriptors,
            is_dependency_context,
            list(map(get_detector_name, config.detectors)),
            params.outliers,
        )
        run = build_detection_run(
            batch, scores, sample, supervision, detection, params, config.detectors, unlabelled_predictions
        )
        predictions = _fit_ensemble(replace(run, cached_descriptors=descriptors), config)

    # 5. Measure which error processes the sample has, since only those justify replacing a valid value.
    with stages.time_stage("score"):
        risk_model = RiskModel.fit(collect_proposals(scorer, sample.codes, scores, settings.decision))

    # 6. Bundle what scoring needs. Dependencies on context columns are not written as rules.
    names = config.modelled_names
    dependencies = [
        dependency
        for dependency in dependencies
        if max(dependency.dependent, *dependency.determinant) < len(names)
    ]
    checkpoint = CleaningCheckpoint(
        model,
        settings,
        config.columns,
        config.column_names,
        format_learned_rules(config.user_rules, dependencies, names)
        + "".join(f"{line}\n" for line in data.constraints.learned_lines),
        baseline_rates,
        supervision,
        predictions.detection_run.detection_model,
        risk_model,
        data.normalizer,
        data.constraints,
    )
    return FitResult(
        checkpoint,
        scorer,
        em_result.shards,
        em_result.losses,
        table_sample.sampled_rows.row_indices,
        table_sample.is_subsampled,
        predictions,
        unlabelled_predictions,
    )


def index_training_rows(checkpoint: CleaningCheckpoint, shards: ShardedTable) -> CleaningCheckpoint:
    """Return a copy that recognizes every row of `shards`, so that no row counts as evidence for itself."""
    row_index = shards.map_sum(lambda shard: TrainingRowIndex.from_codes(shard.codes, shard.counted_codes))
    return replace(checkpoint, model=replace(checkpoint.model, training_row_index=row_index))


def _fit_ensemble(run: DetectionRun, config: FitConfig) -> DetectorPredictions:
    """Train the classifier and, if `detection.combine` is "ordered", rank the detectors by precision."""
    settings = config.settings.detection
    step_count = settings.steps if config.settings.trainer.steps else 0
    classifier, output = train_classifier(run, replace(settings, steps=step_count), config.settings.seed)
    predictions = DetectorPredictions(
        run.with_detection_model(replace(run.detection_model, classifier=classifier)), output
    )
    if settings.combine != "ordered":
        return predictions
    flags = {name: predictions.flags[name] for name in config.ensemble_names if name in predictions.flags}
    is_changed = run.preprocessed.observed_codes != run.preprocessed.codes
    order = order_by_precision(flags, run.is_labelled, is_changed, run.p_error, settings)
    return DetectorPredictions(
        run.with_detection_model(
            replace(predictions.detection_run.detection_model, ordered_precisions=order)
        ),
        output,
    )
