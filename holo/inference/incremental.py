"""Add rows to the counts of a fitted model, without training its weights."""

from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Self

import torch
from torch import Tensor

from holo.inference.batch import CellScorer
from holo.inference.hyperparameters import SourceHyperparameters
from holo.inference.model import CleaningModel, FittedRule
from holo.inference.scoring import score_rows
from holo.inference.shards import Shard
from holo.intension.cooccurrence import CooccurrenceCounts, TrainingRowIndex
from holo.intension.counting import count_cooccurrences
from holo.progress import StageTracker
from holo.supervision.preprocessing import LabelMasks
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    SparseSums,
    find_nonzero,
    gather_or_default,
    gather_rows,
    get_batch_size,
    index_fields,
    map_parallel,
    pad_to_length,
)

_MIN_BLOCK_ROWS, _MAX_BLOCKS = 30_000, 16


@dataclass(frozen=True)
class SufficientStatistics:
    """A model's additive statistics other than co-occurrence counts.

    Sums are in double precision, so that the order of addition does not change the model.
    """

    missingness_counts: SparseSums
    effect_sums: list[SparseSums]  # one for each additive model
    vote_sums: list[SparseSums]  # one if the model has a source model, otherwise empty
    rule_rows: list[Tensor]  # the training rows of each fitted rule

    @classmethod
    def from_shard(
        cls, model: CleaningModel, shard: Shard, params: SourceHyperparameters
    ) -> "SufficientStatistics":
        # Adding two blocks sorts their keys, so there are only enough blocks to occupy the cores.
        row_count, device = len(shard.codes), model.device
        block_count = min(-(-row_count // get_batch_size(_MIN_BLOCK_ROWS, device)), _MAX_BLOCKS) or 1
        blocks = list(
            zip(*(values.tensor_split(block_count) for values in vars(shard).values()), strict=True)
        )
        return reduce(
            add, map_parallel(lambda block: cls._from_block(model, Shard(*block), params), blocks, device)
        )

    @classmethod
    def _from_block(cls, model: CleaningModel, shard: Shard, params: SourceHyperparameters) -> Self:
        attributes = model.value_model.attributes
        counted_codes = shard.counted_codes
        column_names = model.vocabulary.column_names
        tokens, source_model = attributes.tokenize_rows(counted_codes), model.source_model
        return cls(
            model.missingness_model.count_groups(gather_rows(attributes.is_missing, shard.codes), tokens),
            [
                additive_model.compute_effect_sums(
                    gather_or_default(
                        attributes.normal_scores, counted_codes[:, additive_model.column], torch.nan
                    ),
                    tokens,
                )
                for additive_model in model.additive_models
            ],
            [
                source_model.compute_vote_sums(
                    attributes.tokenize_rows(shard.codes)[:, : len(column_names)],
                    shard.is_known_correct,
                    params,
                )
            ]
            if source_model
            else [],
            [
                FittedRule.from_codes(fitted_rule.rule, column_names, counted_codes).training_rows
                for fitted_rule in model.fitted_rules
            ],
        )

    @classmethod
    def from_model(cls, model: CleaningModel) -> Self:
        return cls(
            model.missingness_model.group_counts,
            [additive_model.effect_sums for additive_model in model.additive_models],
            [model.source_model.vote_sums] if model.source_model else [],
            [fitted_rule.training_rows for fitted_rule in model.fitted_rules],
        )

    def __add__(self, other: Self) -> "SufficientStatistics":
        return SufficientStatistics(
            self.missingness_counts + other.missingness_counts,
            list(map(add, self.effect_sums, other.effect_sums)),
            list(map(add, self.vote_sums, other.vote_sums)),
            [torch.cat(row_blocks) for row_blocks in zip(self.rule_rows, other.rule_rows, strict=True)],
        )

    def apply_to_model(self, model: CleaningModel) -> CleaningModel:
        """Return `model` with its statistics replaced by these."""

        def to_float32(sparse_sums: SparseSums) -> SparseSums:
            return SparseSums(sparse_sums.keys, sparse_sums.sums.float())

        return replace(
            model,
            missingness_model=replace(model.missingness_model, group_counts=self.missingness_counts),
            additive_models=[
                replace(additive_model, effect_sums=to_float32(effects))
                for additive_model, effects in zip(model.additive_models, self.effect_sums, strict=True)
            ],
            source_model=model.source_model
            and replace(model.source_model, vote_sums=to_float32(self.vote_sums[0])),
            fitted_rules=[
                replace(fitted_rule, training_rows=rows)
                for fitted_rule, rows in zip(model.fitted_rules, self.rule_rows, strict=True)
            ],
        )


def add_rows_to_model(
    scorer: CellScorer, codes: Tensor, stages: StageTracker, label_masks: LabelMasks
) -> CellScorer:
    """Return a scorer that also counts the [rows, columns] `codes`, without their predicted errors.

    Rows that the model has already counted are skipped.
    """
    params = scorer.settings.inference.hyperparameters
    model, settings = scorer.model, scorer.settings
    new_rows = find_nonzero(~model.training_row_index.contains_rows(codes))
    new_codes, label_masks = codes[new_rows], index_fields(label_masks, new_rows)
    # Count the new rows as observed first, so that a repeated new value is not classified as a typo.
    provisional_scorer = CellScorer.from_model(
        _add_shard_counts(model, Shard.from_codes(new_codes, label_masks), params.sources),
        settings,
        model.vocabulary,
        codes,
    )
    predictions = score_rows(provisional_scorer, new_codes, stages, label_masks=label_masks).predictions
    errors = index_fields(
        predictions, find_nonzero(predictions.p_error_unadjusted >= params.scoring.exclusion_threshold)
    )
    is_missing = provisional_scorer.value_attributes.is_missing[errors.observed_codes]
    counted_codes = errors.cells.scatter_values(
        new_codes, torch.where(is_missing, errors.observed_codes, errors.get_imputed_codes(params.scoring))
    ).masked_fill(label_masks.is_known_error, NULL_CODE)
    extended_model = replace(
        model,
        vocabulary=provisional_scorer.model.vocabulary,
        value_model=provisional_scorer.model.value_model,
    )
    return CellScorer.from_model(
        _add_shard_counts(
            extended_model,
            replace(Shard.from_codes(new_codes, label_masks), counted_codes=counted_codes),
            params.sources,
        ),
        settings,
        extended_model.vocabulary,
        codes,
    )


def _add_shard_counts(model: CleaningModel, shard: Shard, params: SourceHyperparameters) -> CleaningModel:
    attributes, code_count = model.value_model.attributes, len(model.vocabulary)
    shard_counts = count_cooccurrences(shard.counted_codes, attributes.tokenizer, model.contexts)
    return replace(
        (
            SufficientStatistics.from_model(model) + SufficientStatistics.from_shard(model, shard, params)
        ).apply_to_model(model),
        observed_counts=pad_to_length(model.observed_counts, code_count)
        + torch.bincount(shard.codes.flatten(), minlength=code_count),
        cooccurrence=CooccurrenceCounts.from_parts([model.cooccurrence, shard_counts], attributes.columns),
        near_spellings=None,  # the new rows may add targets
        training_row_index=model.training_row_index
        + TrainingRowIndex.from_codes(shard.codes, shard.counted_codes),
    )
