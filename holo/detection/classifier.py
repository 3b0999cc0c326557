"""The cell classifier, and the calibration of its logits to probabilities.

The classifier is cross-fitted: each of two small networks scores the rows on which the other was trained.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from holo.detection.hyperparameters import CalibrationHyperparameters
from holo.tensor_ops import fit_isotonic, sample_uniform_like, segment_max, segment_sum

FOLD_COUNT = 2  # cross-fitting folds, with one network each
_BUCKET_COUNT = 512  # hash buckets for character bigrams, per network
_EMBEDDING_SIZE = 6  # of a bigram bucket
_HIDDEN_SIZE = 24  # units in the hidden layer


ALL_DETECTOR_SCORES = "score:*"  # expands to the score of each row-level detector that the model runs


@dataclass(frozen=True)
class ClassifierExamples:
    """Classifier inputs and targets, one per cell."""

    features: Tensor  # [cells, features]
    bigram_hashes: Tensor  # [cells, characters]; 0 is padding
    columns: Tensor  # the column index of each cell
    folds: Tensor  # the index of the network that scores the cell
    targets: Tensor  # 1 for an error, otherwise 0
    sample_weights: Tensor


@dataclass(frozen=True)
class FittedClassifier:
    """The trained parameters of a `CellClassifier`."""

    weights: dict[str, Tensor]
    log_error_rates: Tensor  # [columns]: logit offsets, since training has equally many errors per column
    feature_names: tuple[str, ...]  # the input columns, in order

    def predict_logits(self, examples: ClassifierExamples) -> Tensor:
        return (
            _compute_logits(self.weights, examples, examples.folds) + self.log_error_rates[examples.columns]
        )


def _compute_logits(weights: dict[str, Tensor], examples: ClassifierExamples, folds: Tensor) -> Tensor:
    """Return `[cells]` logits, each from the network that `folds` selects."""
    is_used = (examples.bigram_hashes != 0).float()
    buckets = (examples.bigram_hashes >> 1) % _BUCKET_COUNT + _BUCKET_COUNT * folds[:, None]
    embeddings = nn.functional.embedding_bag(
        buckets,
        weights["letters"],
        mode="sum",
        per_sample_weights=is_used / is_used.sum(1, keepdim=True).sqrt(),
    )
    inputs = torch.cat([examples.features, embeddings], 1)
    projections = (inputs @ weights["first"]).view(len(folds), FOLD_COUNT, _HIDDEN_SIZE)
    hidden = (projections + weights["columns"].index_select(0, examples.columns) + weights["bias"]).relu()
    logits = (hidden * weights["last"]).sum(2) + inputs @ weights["direct"] + weights["offset"]
    return logits.gather(1, folds[:, None]).squeeze(1)


class CellClassifier(nn.Module):
    """One network per fold: a bag of bigram embeddings, one hidden layer and a linear skip connection."""

    def __init__(
        self, feature_count: int, column_count: int, weight_decay: float, seed: int, device: torch.device
    ) -> None:
        super().__init__()
        self.weight_decay = weight_decay
        input_size = feature_count + _EMBEDDING_SIZE
        # The shape and the initialization scale of each parameter. Model files store these keys.
        shapes = {
            "letters": ((FOLD_COUNT * _BUCKET_COUNT, _EMBEDDING_SIZE), 0.02),
            "first": ((input_size, FOLD_COUNT * _HIDDEN_SIZE), 2 / input_size**0.5),
            "columns": ((column_count, FOLD_COUNT, _HIDDEN_SIZE), 0.0),
            "bias": ((FOLD_COUNT, _HIDDEN_SIZE), 0.5),
            "last": ((FOLD_COUNT, _HIDDEN_SIZE), 1 / _HIDDEN_SIZE**0.5),
            "direct": ((input_size, FOLD_COUNT), 0.0),
            "offset": ((FOLD_COUNT,), 0.0),
        }
        self.weights = nn.ParameterDict(
            {
                name: (
                    2 * sample_uniform_like(torch.empty(shape, device=device), seed * len(shapes) + index) - 1
                )
                * scale
                for index, (name, (shape, scale)) in enumerate(shapes.items())
            }
        )

    def compute_loss(self, batch: ClassifierExamples) -> Tensor:
        logits = _compute_logits(dict(self.weights), batch, 1 - batch.folds)
        cross_entropy = nn.functional.binary_cross_entropy_with_logits(
            logits, batch.targets, batch.sample_weights
        )
        penalty = sum(self.weights[name].square().sum() for name in ("letters", "columns"))
        # The penalty keeps the embeddings from memorizing single values.
        return cross_entropy + self.weight_decay * penalty


@dataclass(frozen=True)
class Calibrator:
    """A non-decreasing step function from logits to error probabilities."""

    bin_edges: Tensor  # [bins - 1], ascending
    probabilities: Tensor  # [bins]

    @classmethod
    def from_scores(
        cls,
        table_logits: Tensor,
        error_logits: Tensor,
        error_weights: Tensor,
        label_logits: Tensor,
        label_targets: Tensor,
        params: CalibrationHyperparameters,
        redistribute_excess: bool,
    ) -> Self:
        """Estimate each bin's probability as its expected number of errors over its number of table cells.

        `error_logits` belong to synthetic errors, and `error_weights` is the number of table errors that each
        represents under the learned error rates. A table with zero rates therefore has no suspects, however
        unusual its cells are. `redistribute_excess` moves expected errors beyond a bin's size to lower bins.
        """
        growth = params.bin_growth_factor ** torch.arange(40, device=table_logits.device)
        ranks = (params.first_bin_size * growth).clamp(max=2**62).long()  # the clamp prevents an overflow
        edges = table_logits.sort(descending=True).values[ranks[ranks < len(table_logits)]].unique()
        bin_count = len(edges) + 1
        table_bins, error_bins, label_bins = (
            torch.bucketize(values, edges) for values in (table_logits, error_logits, label_logits)
        )
        # Synthetic errors that score above every table cell cannot be in the table.
        error_weights = error_weights * (error_logits <= table_logits.max() if len(table_logits) else 0)
        cell_counts = torch.bincount(table_bins, minlength=bin_count).clamp(min=1)
        max_weights = segment_max(error_weights, error_bins, bin_count)
        expected_counts = segment_sum(error_weights, error_bins, bin_count) - max_weights
        expected_counts = (
            _redistribute_excess(expected_counts, cell_counts)
            if redistribute_excess
            else expected_counts.clamp(max=cell_counts)
        )
        label_counts, label_error_counts = (
            segment_sum(values, label_bins, bin_count)
            for values in (torch.ones_like(label_targets), label_targets)
        )
        error_fractions = (label_error_counts + params.prior_label_count * expected_counts / cell_counts) / (
            label_counts + params.prior_label_count
        )
        return cls(
            edges,
            fit_isotonic(error_fractions * cell_counts, cell_counts)
            .float()
            .clamp(max=params.max_probability),
        )

    def __call__(self, scores: Tensor) -> Tensor:
        return self.probabilities[torch.bucketize(scores, self.bin_edges)]


def _redistribute_excess(expected_counts: Tensor, cell_counts: Tensor) -> Tensor:
    """Move each bin's excess errors to the next lower bin: real errors score below synthetic ones."""
    cumulative_errors, capacity = expected_counts.flip(0).cumsum(0), cell_counts.flip(0).cumsum(0)
    assigned = capacity + (cumulative_errors - capacity).cummin(0).values.clamp(max=0)
    return assigned.diff(prepend=assigned[:1] * 0).flip(0)


@dataclass(frozen=True)
class CalibratedClassifier:
    network: FittedClassifier
    marginal_calibrator: Calibrator  # logit to error probability
    residual_calibrator: Calibrator  # the same, among cells whose posterior p_error is below 0.5
