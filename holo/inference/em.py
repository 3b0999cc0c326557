"""Fit a cleaning model to a dirty table by expectation maximization (EM).

Each round counts the table without its predicted errors, trains the intension and the realizer on a sample of
cells, and predicts the errors again. A checkpoint between rounds lets an interrupted fit resume.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol, Self

import torch
from torch import Tensor

from holo.discovery.contexts import ContextSelection
from holo.inference.batch import CellScorer, ScoringBatch
from holo.inference.hyperparameters import SourceHyperparameters
from holo.inference.incremental import SufficientStatistics
from holo.inference.initialization import InitialEstimates, compute_initial_estimates
from holo.inference.m_step import (
    sample_training_cells,
    train_intension,
    update_residual_error_rates,
    update_spelling_errors,
)
from holo.inference.model import CleaningModel, FittedRule, ModelSettings
from holo.inference.posterior import Posterior
from holo.inference.scoring import score_rows
from holo.inference.screening import screen_cells
from holo.inference.shards import Shard, ShardedTable, TableSample, collect_rows
from holo.inference.value_validity import compute_validity_log_odds
from holo.intension.cooccurrence import TrainingRowIndex, count_codes
from holo.intension.counting import count_cooccurrences
from holo.intension.features import build_initial_weights, build_max_weights
from holo.intension.hyperparameters import IntensionHyperparameters
from holo.intension.missingness import MissingnessModel
from holo.intension.model import IntensionModel
from holo.intension.numeric_model import fit_additive_models
from holo.intension.value_model import ValueModel, sample_training_values
from holo.progress import StageTracker
from holo.realizer.channel import Realizer
from holo.realizer.hyperparameters import RealizerHyperparameters
from holo.realizer.typos import CharacterSubstitution
from holo.rules.rule import Rule, RuleSet
from holo.rules.violations import ViolationCounter
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    KeyCache,
    arange_like,
    find_nonzero,
    gather_or_default,
    gather_rows,
    index_fields,
    pad_to_length,
    segment_sum,
)


@dataclass(frozen=True)
class EMState:
    """The state that one EM round passes to the next."""

    vocabulary: Vocabulary
    realizer: Realizer
    additive_model_columns: list[int]  # the numeric columns that may get an additive model
    is_invalid: Tensor  # [codes]: every occurrence is considered a corruption of another value
    is_revalidated: Tensor  # [codes]: invalid before the last round, and valid after it
    is_training_value: Tensor  # [codes]: used to train the value model
    losses: list[float] = field(default_factory=list)  # one for each finished round
    value_model: ValueModel | None = None
    character_substitutions: list[CharacterSubstitution] = field(default_factory=list)
    # [sampled rows, columns]: screened once at the initial rates, so that every rate can be estimated
    is_suspect: Tensor | None = None

    @classmethod
    def from_initial_estimates(
        cls, table_sample: TableSample, estimates: InitialEstimates, realizer_params: RealizerHyperparameters
    ) -> Self:
        roles = estimates.column_roles
        return cls(
            table_sample.vocabulary,
            Realizer.from_prior(
                estimates.similar_value_rates, estimates.components.error_types, realizer_params
            ),
            find_nonzero(
                estimates.quantile_transform.is_continuous
                & ~(roles.is_dependent | roles.is_claim_attribute | roles.is_serial_number)
            ).tolist(),
            estimates.is_invalid & ~estimates.is_known_valid,
            is_revalidated=torch.zeros_like(estimates.is_invalid),
            is_training_value=torch.zeros_like(estimates.is_invalid),
        )

    def refit_value_model(
        self, table_sample: TableSample, estimates: InitialEstimates, settings: ModelSettings
    ) -> "EMState":
        """Return the state with its value model and character substitutions fitted to the counted values."""
        intension_params = settings.intension.hyperparameters
        params = settings.inference.hyperparameters.em
        vocabulary, typo_model, code_count = self.vocabulary, self.realizer.typo_model, len(self.vocabulary)
        is_counted = table_sample.shards.map_sum(
            lambda shard: count_codes(shard.counted_codes, code_count) > 0
        )
        is_missing = pad_to_length(estimates.is_missing, code_count)
        column_count = len(vocabulary.column_names)
        columns = torch.as_tensor(vocabulary.column_indices, device=is_missing.device)
        is_training_value = sample_training_values(
            is_counted & ~is_missing, columns, settings.seed, intension_params.characters
        )
        was_training_value = pad_to_length(self.is_training_value, code_count)
        # Refitting a high-cardinality column is slow, and dropping a few typos would not change it.
        skips_refit = (
            segment_sum(was_training_value & is_counted, columns, column_count)
            >= params.min_retained_fraction * intension_params.characters.max_training_values_per_column
        )
        skips_refit &= torch.bincount(columns, minlength=column_count) >= params.min_values_to_skip_refit
        is_training_value = torch.where(skips_refit[columns], was_training_value, is_training_value)
        value_model = ValueModel.fit(
            vocabulary,
            estimates.quantile_transform,
            is_missing,
            is_training_value,
            self.value_model,
            skips_refit,
            intension_params,
        )
        training_mask = is_training_value.cpu().numpy()
        detects_substitutions = settings.realizer.rewrites and typo_model.added_character_counts.sums.any()
        substitutions = [
            substitution
            for column, column_codes in enumerate(vocabulary.codes_by_column if detects_substitutions else [])
            for substitution in CharacterSubstitution.detect_in_column(
                column,
                vocabulary.texts[column_codes[training_mask[column_codes]]],
                typo_model,
                settings.realizer.hyperparameters.typos,
            )
        ]
        return replace(
            self,
            is_training_value=is_training_value,
            value_model=value_model,
            character_substitutions=substitutions,
        )


@dataclass(frozen=True)
class TrainingCheckpoint:
    """The state after a round has masked its errors. It omits the counts, which the next round rebuilds."""

    state: EMState
    counted_codes: Tensor
    network_state: dict[str, Tensor]


class CheckpointStore(Protocol):
    """Storage for the latest checkpoint of a fit."""

    def load_checkpoint(self) -> TrainingCheckpoint | None: ...

    def save_checkpoint(self, checkpoint: TrainingCheckpoint) -> None: ...


def mask_initial_errors(estimates: InitialEstimates, is_invalid: Tensor, shard: Shard) -> Shard:
    """Set `counted_codes` for the first round: merge rare spellings, undo column swaps, mask known errors."""
    codes = shard.codes
    counted_codes = gather_rows(
        torch.where(is_invalid, estimates.merged_codes, arange_like(is_invalid)), codes
    )
    if estimates.column_swaps.has_swaps:
        unswapped_codes = estimates.column_swaps.propose_corrections(codes, estimates.value_columns)
        counted_codes = unswapped_codes.where(
            (unswapped_codes != NULL_CODE) & ~shard.is_known_correct, counted_codes
        )
    return replace(shard, counted_codes=counted_codes.masked_fill_(shard.is_known_error, NULL_CODE))


@dataclass(frozen=True)
class PredictedErrorMasker:
    """A picklable shard function that imputes or masks the predicted errors in `counted_codes`."""

    scorer: CellScorer
    initial_estimates: InitialEstimates
    state: EMState
    stages: StageTracker
    is_tested_column: Tensor  # [columns]: see `screen_cells`

    def __call__(self, shard: Shard) -> Shard:
        params = self.scorer.settings.inference.hyperparameters.scoring
        estimates, codes, is_invalid = self.initial_estimates, shard.codes, self.state.is_invalid
        is_suspect = gather_rows(estimates.is_context_independent | is_invalid, codes)
        predictions = score_rows(
            self.scorer,
            codes,
            self.stages,
            is_suspect,
            label_masks=shard.label_masks,
            counted_codes=shard.counted_codes,
            is_tested_column=self.is_tested_column,
        ).predictions
        # Minority claims stay in the counts, because they measure how reliable the majority is.
        p_error = torch.where(
            estimates.column_roles.is_claim_attribute[predictions.columns],
            predictions.p_error_unadjusted,
            predictions.p_error,
        )
        # A revalidated value was just scored with its occurrences masked, so count it for one round.
        is_exempt = (self.state.is_revalidated | estimates.is_missing)[predictions.observed_codes]
        errors = index_fields(
            predictions,
            find_nonzero(
                is_invalid[predictions.observed_codes]
                | ((p_error >= params.exclusion_threshold) & ~is_exempt)
            ),
        )
        counted_codes = codes.masked_fill(gather_rows(is_invalid, codes), NULL_CODE)
        counted_codes[errors.rows, errors.columns] = errors.get_imputed_codes(params)
        return replace(shard, counted_codes=counted_codes.masked_fill_(shard.is_known_error, NULL_CODE))


def build_model_from_counts(
    table_sample: TableSample,
    estimates: InitialEstimates,
    rules: list[Rule],
    state: EMState,
    weights: Tensor,
    params: SourceHyperparameters,
    intension_params: IntensionHyperparameters,
) -> CleaningModel:
    """Build the model of one round: select its structure on the sampled rows, then count all rows."""
    assert state.value_model
    vocabulary = state.vocabulary
    attributes = state.value_model.attributes
    sampled_rows = table_sample.sampled_rows
    contexts, tokenizer, column_count = estimates.contexts, attributes.tokenizer, len(vocabulary.column_names)
    tokens = attributes.tokenize_rows(sampled_rows.counted_codes)
    normal_scores = gather_or_default(attributes.normal_scores, sampled_rows.counted_codes, torch.nan)
    predictor_indices = {
        column: [term.get_token_index(column_count) for term in estimates.discovery.candidate_terms[column]]
        for column in state.additive_model_columns
    }
    model = CleaningModel(
        vocabulary=vocabulary,
        value_model=state.value_model,
        observed_counts=table_sample.value_counts,
        contexts=contexts,
        cooccurrence=table_sample.shards.map_sum_counts(
            lambda shard: count_cooccurrences(shard.counted_codes, tokenizer, contexts),
            attributes.columns,
        ),
        missingness_model=MissingnessModel.fit(
            estimates.is_missing[sampled_rows.codes],
            tokens,
            estimates.column_roles.is_claim_attribute,
            intension_params.missingness,
        ),
        additive_models=fit_additive_models(
            normal_scores, tokens, predictor_indices, intension_params.numeric
        ),
        substring_dependencies=estimates.substring_dependencies,
        fitted_rules=[
            FittedRule.from_codes(
                rule, vocabulary.column_names, sampled_rows.counted_codes, rule in estimates.claim_rules
            )
            for rule in dict.fromkeys([*rules, *estimates.claim_rules])
        ],
        training_row_index=TrainingRowIndex.from_codes(sampled_rows.codes, sampled_rows.counted_codes),
        intension_weights=weights,
        realizer=state.realizer,
        column_swaps=estimates.column_swaps,
        unit_rewrites=estimates.unit_rewrites,
        character_substitutions=state.character_substitutions,
        source_model=estimates.source_model,
        feature_names=estimates.components.features,
        disabled_adjustments=estimates.components.disabled_adjustments,
        near_spellings=estimates.near_spellings,
    )
    if table_sample.is_subsampled:
        model = table_sample.shards.map_sum(
            partial(SufficientStatistics.from_shard, model, params=params)
        ).apply_to_model(model)
    return replace(
        model,
        fitted_rules=[
            _fit_median_violation_count(fitted_rule, model, sampled_rows.counted_codes)
            for fitted_rule in model.fitted_rules
        ],
    )


def _fit_median_violation_count(
    fitted_rule: FittedRule, model: CleaningModel, counted_codes: Tensor
) -> FittedRule:
    if not len(fitted_rule.training_rows):
        return fitted_rule
    counter = ViolationCounter(fitted_rule.rule, model.vocabulary, model.device)
    rows = counter.select_rule_columns(counted_codes)
    return replace(
        fitted_rule,
        median_violation_count=float(
            counter.count_violations(rows, fitted_rule.training_rows, rows).median()
        ),
    )


@dataclass(frozen=True)
class EMResult:
    scorer: CellScorer  # prepared for the fitted table; its `training_row_index` covers only the sampled rows
    shards: ShardedTable  # with the `counted_codes` of the last round
    discovery: ContextSelection
    losses: list[float]  # one for each round


def run_em(
    table_sample: TableSample,
    rules: RuleSet,
    settings: ModelSettings,
    stages: StageTracker,
    checkpoint_store: CheckpointStore | None = None,
) -> EMResult:
    """Fit a model to the table, resuming from `checkpoint_store` if it holds a checkpoint."""
    params = settings.inference.hyperparameters
    with stages.time_stage("discover"):
        estimates = compute_initial_estimates(table_sample, rules, settings)
    # A learned dependency acts only through its context, as it did in the run that discovered it.
    enforced_rules = [rule for rule in rules.rules if not (rule.is_learned and rule.dependency)]
    initial_weights = build_initial_weights(estimates.contexts, estimates.components.features)
    max_weights = build_max_weights(estimates.contexts, estimates.components.features)
    network = IntensionModel(initial_weights, max_weights, settings.intension.regularisation)
    if checkpoint_store and (checkpoint := checkpoint_store.load_checkpoint()):
        state, counted_codes = checkpoint.state, checkpoint.counted_codes
        network.load_state_dict(checkpoint.network_state)
        shards = table_sample.shards.map_shards(
            lambda shard: replace(shard, counted_codes=counted_codes[shard.row_indices])
        )
    else:
        state = EMState.from_initial_estimates(table_sample, estimates, settings.realizer.hyperparameters)
        shards = table_sample.shards.map_shards(partial(mask_initial_errors, estimates, state.is_invalid))

    is_large = (
        table_sample.row_count * len(table_sample.vocabulary.column_names) >= params.em.large_table_cells
    )
    round_count = (
        min(settings.inference.rounds, params.em.max_large_table_rounds)
        if is_large
        else settings.inference.rounds
    )
    for round_index in stages.track_progress("rounds", range(len(state.losses), round_count)):
        with stages.time_stage("count"):
            table_sample = table_sample.with_shards(shards)
            if round_index < params.em.value_model_rounds:
                state = state.refit_value_model(table_sample, estimates, settings)
            model = build_model_from_counts(
                table_sample,
                estimates,
                enforced_rules,
                state,
                network.weights.detach(),
                params.sources,
                settings.intension.hyperparameters,
            )
            scorer = CellScorer.from_model(
                model, settings, model.vocabulary, find_nonzero(table_sample.value_counts > 0)
            )
        with stages.time_stage("train"):
            scorer, state, has_errors = _update_parameters(scorer, table_sample, estimates, network, state)
        if round_index < round_count - 1:
            with stages.time_stage("clean"):
                # Errors that are too rare to occur in the sample do not distort the counts.
                is_tested_column = has_errors | (not table_sample.is_subsampled)
                shards = shards.map_shards(
                    PredictedErrorMasker(scorer, estimates, state, stages, is_tested_column)
                )
            del model, scorer  # frees their counts before the next round builds its own
            if checkpoint_store:
                all_rows = collect_rows(shards, lambda shard: shard.row_indices >= 0)
                checkpoint_store.save_checkpoint(
                    TrainingCheckpoint(state, all_rows.counted_codes, network.state_dict())
                )
    return EMResult(scorer, shards, estimates.discovery, state.losses)


def _update_parameters(
    scorer: CellScorer,
    table_sample: TableSample,
    estimates: InitialEstimates,
    network: IntensionModel,
    state: EMState,
) -> tuple[CellScorer, EMState, Tensor]:
    """Run one round's E and M steps on a sample of cells, then re-estimate which values are valid.

    The last result is a [columns] mask of the columns in which a sampled cell is a probable error.
    """
    settings, sampled_rows, is_suspect = scorer.settings, table_sample.sampled_rows, state.is_suspect
    batch = ScoringBatch(scorer, sampled_rows.codes, sampled_rows.counted_codes, sampled_rows.counted_codes)
    is_context_independent = estimates.is_context_independent[sampled_rows.codes]
    if is_suspect is None:
        is_suspect = (
            torch.cat(batch.map_chunks(partial(_find_informative_cells, batch.create_screening_cache())))
            | is_context_independent
        )
    seed = settings.seed * 1000 + len(state.losses)
    cell_sample = sample_training_cells(
        is_suspect,
        is_context_independent,
        settings.inference.fit_cells,
        seed,
        scorer.settings.inference.hyperparameters.em,
    )
    sample_weights = cell_sample.sample_weights * (
        table_sample.row_count / max(len(sampled_rows.row_indices), 1)
    )

    posterior = update_spelling_errors(Posterior.from_cells(batch, cell_sample.cells), sample_weights)
    posterior = update_spelling_errors(
        update_residual_error_rates(posterior, network.start, sample_weights, estimates.column_roles),
        sample_weights,
    )
    loss = train_intension(network, posterior, sample_weights, settings.trainer, seed)
    trained_model = replace(posterior.model, intension_weights=network.weights.detach())
    posterior = update_spelling_errors(
        Posterior.from_candidates(posterior.candidates, trained_model), sample_weights
    )

    model, is_invalid = posterior.model, state.is_invalid
    validity_log_odds = compute_validity_log_odds(
        posterior, table_sample.value_counts, estimates.context_fit, model.cooccurrence.singleton_counts
    )
    is_repeated = (table_sample.value_counts > 1) & ~estimates.is_missing
    candidates, threshold = posterior.candidates, settings.inference.hyperparameters.scoring.suspect_threshold
    is_error = (1 - posterior.probs[candidates.observed_indices] >= threshold) & ~candidates.is_missing
    has_errors = segment_sum(is_error, candidates.cells.columns, len(model.vocabulary.column_names)) > 0
    state = replace(
        state,
        losses=[*state.losses, loss],
        vocabulary=model.vocabulary,
        value_model=model.value_model,
        realizer=model.realizer,
        additive_model_columns=[additive_model.column for additive_model in model.additive_models],
        is_suspect=is_suspect,
        is_revalidated=is_invalid & is_repeated & (validity_log_odds >= 0),
        is_invalid=torch.where(validity_log_odds.isnan(), is_invalid, validity_log_odds < 0)
        & is_repeated
        & ~estimates.is_known_valid,
    )
    return replace(scorer, model=model, base_model=model), state, has_errors


def _find_informative_cells(cache: KeyCache | None, batch: ScoringBatch, rows: slice) -> Tensor:
    """Return a [rows, columns] mask of the cells that are suspect, missing or have spelling proposals."""
    scorer, observed_codes = batch.scorer, batch.observed_codes
    return (
        screen_cells(batch, cache=cache).is_selected
        | scorer.value_attributes.is_missing[observed_codes]
        | (scorer.proposals.get_segments(observed_codes)[1] > 0)
    )
