"""The log-linear model over each cell's candidates, and the settings of the model and its trainer."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor, nn

from holo.intension.candidate_features import DEFAULT_FEATURES
from holo.intension.hyperparameters import IntensionHyperparameters
from holo.settings import non_negative_field
from holo.tensor_ops import arange_like, gather_rows, segment_logsumexp

_BLOCK_SIZE = 64  # candidates per block of a training batch


@dataclass
class TrainerSettings:
    steps: int = non_negative_field(40)
    """The number of optimiser steps in each EM iteration."""
    learning_rate: float = 0.15
    """Adam's learning rate at the start of each EM iteration. It decays linearly over `steps`."""
    batch_cells: int = 6000
    """The number of cells in a training batch."""


@dataclass
class IntensionSettings:
    per_context: int = 3
    """The number of candidates that each context of a cell supplies: its most frequent values."""
    per_column: int = 6
    """The number of a column's most frequent values that are candidates for every cell of the column."""
    regularisation: float = non_negative_field(0.3)
    """The strength of the L2 penalty on the distance of each feature weight from its initial value."""
    features: str = ",".join(DEFAULT_FEATURES)
    """The names of the candidate features, separated by commas."""
    custom: str = ""
    """Additional candidate features as `module:Class`, separated by commas."""
    hyperparameters: IntensionHyperparameters = field(default_factory=IntensionHyperparameters)
    """Hyperparameters of the model of clean values."""


@dataclass(frozen=True)
class TrainingBatch:
    """Cells and their candidates. The features are in blocks of one column each, for one matrix product."""

    feature_blocks: Tensor  # [blocks, weights, _BLOCK_SIZE], padded with zeros
    block_columns: Tensor  # [blocks]
    block_positions: Tensor  # [candidates]: the index into the flattened [blocks, _BLOCK_SIZE]
    log_priors: Tensor  # [candidates]: log P(candidate) in its column
    cell_indices: Tensor  # [candidates]
    log_likelihoods: Tensor  # [candidates]: log P(observed | candidate)
    sample_weights: Tensor  # [cells]

    @classmethod
    def from_candidates(
        cls,
        features: Tensor,
        log_priors: Tensor,
        cell_indices: Tensor,
        log_likelihoods: Tensor,
        columns: Tensor,
        sample_weights: Tensor,
    ) -> Self:
        """Build a batch from `features` [candidates, weights] and `columns` [cells]."""
        candidate_columns, order = gather_rows(columns, cell_indices).sort(stable=True)
        column_sizes = torch.bincount(candidate_columns)
        block_counts = -(-column_sizes // _BLOCK_SIZE)
        padding_sizes = block_counts * _BLOCK_SIZE - column_sizes
        offsets = gather_rows(padding_sizes.cumsum(0) - padding_sizes, candidate_columns)
        positions = torch.empty_like(order).scatter_(0, order, arange_like(order) + offsets)
        block_columns = torch.repeat_interleave(block_counts)
        blocks = features.new_zeros((features.shape[1], len(block_columns) * _BLOCK_SIZE))
        blocks.scatter_(1, positions.expand(len(blocks), -1), features.T)
        blocks = blocks.view(len(blocks), -1, _BLOCK_SIZE).transpose(0, 1).contiguous()
        return cls(
            blocks, block_columns, positions, log_priors, cell_indices, log_likelihoods, sample_weights
        )

    def compute_logits(self, weights: Tensor) -> Tensor:
        """Return [candidates]: the result of `compute_candidate_logits`."""
        products = gather_rows(weights, self.block_columns)[:, None].bmm(self.feature_blocks)
        return self.log_priors + gather_rows(products.flatten(), self.block_positions)


class IntensionModel(nn.Module):
    """P(candidate | row) is the softmax of `compute_candidate_logits` over the candidates of a cell."""

    # These names and `shift` are the keys of the state dict in a resume file.
    start: Tensor  # [columns, weights]: the initial weights
    ceiling: Tensor  # [weights]: the upper bounds

    def __init__(self, initial_weights: Tensor, max_weights: Tensor, regularisation: float) -> None:
        super().__init__()
        self.register_buffer("start", initial_weights)
        self.register_buffer("ceiling", max_weights)
        self.shift = nn.Parameter(torch.zeros_like(initial_weights))
        self.regularisation = regularisation

    @property
    def weights(self) -> Tensor:
        return torch.minimum(self.start + self.shift, self.ceiling)

    def compute_loss(self, batch: TrainingBatch) -> Tensor:
        """Return the weighted mean of -log sum_v P(v | row) P(observed | v), with an L2 penalty on `shift`.

        Its gradient equals that of the cross-entropy against the posterior, which is EM's M step.
        """
        logits = batch.compute_logits(self.weights)
        cell_count = len(batch.sample_weights)
        log_marginals = segment_logsumexp(logits + batch.log_likelihoods, batch.cell_indices, cell_count)
        cell_losses = segment_logsumexp(logits, batch.cell_indices, cell_count) - log_marginals
        penalty = self.regularisation * self.shift.square().sum() / 2
        return ((cell_losses * batch.sample_weights).sum() + penalty) / batch.sample_weights.sum()


def compute_candidate_logits(
    weights: Tensor, features: Tensor, log_priors: Tensor, columns: Tensor
) -> Tensor:
    """Return [candidates]: log_prior + dot(weights[column], features). `columns` is [candidates]."""
    logits = log_priors.clone()
    for column_weights, values in zip(weights.T.contiguous(), features.T, strict=True):
        logits.addcmul_(gather_rows(column_weights, columns), values)  # one feature at a time fits the cache
    return logits
