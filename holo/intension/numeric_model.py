"""Models of continuous columns: a quantile transform to normal scores, and additive models of the scores."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from holo.intension.hyperparameters import NumericHyperparameters
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import SparseSums, factorize_keys, find_nonzero, gather_rows, hash_combine, segment_sum

_QUANTILE_SCORE_GRID = (-3.5, 3.5, 57)  # lowest, highest and number of the stored quantiles' normal scores


@dataclass(frozen=True)
class QuantileTransform:
    """Maps each continuous column, one with many distinct numbers or dates, to a standard normal."""

    quantiles: Tensor  # [columns, quantiles]; NaN for other columns
    is_fractional: Tensor  # [columns]: it holds amounts such as prices, rather than identifiers or counts

    @classmethod
    def fit(
        cls,
        numbers: Tensor,
        counts: Tensor,
        columns: Tensor,
        kinds: list[str],
        params: NumericHyperparameters,
    ) -> Self:
        """Fit to [codes] tensors. `numbers` is NaN for other values; `kinds` is each column's format kind."""
        grid_scores = torch.linspace(*_QUANTILE_SCORE_GRID, dtype=numbers.dtype, device=numbers.device)
        levels = torch.special.ndtr(grid_scores)
        levels[0], levels[-1] = 0, 1
        quantiles = numbers.new_full((len(kinds), len(levels)), torch.nan)
        counts = counts.long() * ~numbers.isnan()
        for column in (column for column, kind in enumerate(kinds) if kind != "text"):
            codes = find_nonzero((columns == column) & (counts > 0))
            sorted_numbers, order = numbers[codes].sort()
            if len(sorted_numbers.unique_consecutive()) >= params.min_continuous_values:
                cumulative_counts = counts[codes[order]].cumsum(0)
                ranks = (levels * (cumulative_counts[-1] - 1)).round().long()
                quantiles[column] = sorted_numbers[torch.searchsorted(cumulative_counts, ranks, right=True)]
        fractional_counts = segment_sum(counts * (numbers.frac().abs() > 0), columns, len(kinds))
        cell_counts = segment_sum(counts, columns, len(kinds))
        is_number = cell_counts.new_tensor([kind == "number" for kind in kinds]).bool()
        return cls(quantiles, (fractional_counts > params.min_fractional_rate * cell_counts) & is_number)

    @property
    def is_continuous(self) -> Tensor:
        return ~self.quantiles[:, 0].isnan()

    def compute_normal_scores(self, numbers: Tensor, columns: Tensor) -> Tensor:
        """Return the normal score of each number, interpolated linearly between the quantiles.

        It is NaN outside continuous columns, and outside the fitted range: clipping would treat every later
        date as the last fitted one.
        """
        min_score, max_score, quantile_count = _QUANTILE_SCORE_GRID
        scores = torch.full_like(numbers, torch.nan)
        for column in self.is_continuous.nonzero().flatten().tolist():
            quantiles = self.quantiles[column]
            in_range = (columns == column) & (numbers >= quantiles[0]) & (numbers <= quantiles[-1])
            values = numbers[in_range]
            start, end = (torch.searchsorted(quantiles, values, right=right) for right in (False, True))
            lower, upper = quantiles[(start - 1).clamp(min=0)], quantiles[start.clamp(max=quantile_count - 1)]
            interpolated = start - 1 + ((values - lower) / (upper - lower)).nan_to_num(0.5, 0.5, 0.5)
            positions = torch.where(end > start, (start + end - 1) / 2, interpolated)  # ties take the middle
            scores[in_range] = min_score + positions * (max_score - min_score) / (quantile_count - 1)
        return scores.float()


def compute_quantile_bins(normal_scores: Tensor, params: NumericHyperparameters) -> Tensor:
    """Return the equal-frequency bin of each score, or `NULL_CODE` for NaN."""
    bins = (torch.special.ndtr(normal_scores.nan_to_num()) * params.bin_count).long()
    return bins.masked_fill(normal_scores.isnan(), NULL_CODE)


@dataclass(frozen=True)
class AdditiveModel:
    """A random effects model: normal score = sum over terms of effect[term, token] + noise.

    For example, a rent is the effect of its county plus the effect of its size. An effect is
    sum of partial residuals / (row count + residual_variance / effect_variance).
    """

    column: int
    token_indices: list[int]  # of its terms
    effect_sums: SparseSums  # by term and token: (row count, sum of partial residuals)
    effect_variances: Tensor  # [terms]
    residual_variance: float

    @classmethod
    def fit(
        cls,
        column: int,
        token_indices: list[int],
        scores: Tensor,
        term_tokens: Tensor,
        params: NumericHyperparameters,
    ) -> Self:
        """Fit to `scores` [rows] and `term_tokens` [rows, terms] by backfitting."""
        term_groups = [factorize_keys(tokens)[1] for tokens in term_tokens.T]
        effects = scores.new_zeros((len(term_groups), len(scores)))
        shrinkage = scores.new_ones(len(term_groups))
        group_sizes = torch.stack([torch.bincount(group_ids)[group_ids] for group_ids in term_groups])
        variance = params.initial_residual_variance
        for _ in range(params.backfitting_iterations):
            for term, group_ids in enumerate(term_groups):
                partial_residuals = scores - effects.sum(0) + effects[term]
                effects[term] = _compute_group_means(partial_residuals, group_ids, shrinkage[term])
            residuals = scores - effects.sum(0)
            # Both variances include the posterior variance of the effects, which overfit their own rows.
            leverage = 1 / (group_sizes + shrinkage[:, None])
            effect_variances = (
                (effects**2 + variance * leverage).mean(1).clamp(min=params.min_effect_variance)
            )
            squared_error = residuals.square().clamp(max=params.max_squared_residual * variance).mean()
            variance = max(
                float(squared_error + variance * leverage.sum(0).clamp(max=1).mean()),
                params.min_residual_variance,
            )
            shrinkage = variance / effect_variances
        effect_sums = _sum_by_token(term_tokens, (residuals + effects).T)
        return cls(column, token_indices, effect_sums, effect_variances, variance)

    def compute_effect_sums(self, scores: Tensor, tokens: Tensor) -> SparseSums:
        """Return the contribution to `effect_sums` of rows with these `scores` and whole rows of `tokens`."""
        term_tokens = tokens[:, self.token_indices].long()
        is_complete = ~scores.isnan() & (term_tokens != NULL_CODE).all(1)
        partial_residuals = self._compute_partial_residuals(scores, term_tokens)
        return _sum_by_token(term_tokens[is_complete], partial_residuals[is_complete].double())

    def compute_log_lifts(
        self,
        scores: Tensor,
        term_tokens: Tensor,
        own_scores: Tensor,
        own_tokens: Tensor,
        rows: Tensor,
        params: NumericHyperparameters,
    ) -> Tensor:
        """Return [candidates]: log t(score; leave-one-out mean and variance) - log t(score; 0, 1).

        `own_scores` [rows] and `own_tokens` [rows, terms] are the rows as counted; `rows` is [candidates].
        """
        own_residuals = gather_rows(self._compute_partial_residuals(own_scores, own_tokens), rows)
        is_counted = gather_rows(~own_scores.isnan() & (own_tokens != NULL_CODE).all(1), rows)
        own_counts = ((term_tokens == gather_rows(own_tokens, rows)) & is_counted[:, None]).float()
        counts, sums = self.effect_sums[_hash_term_tokens(term_tokens)].unbind(-1)
        precisions = (counts - own_counts).clamp(min=0) + self.residual_variance / self.effect_variances
        means = ((sums - own_counts * own_residuals) / precisions).sum(1)
        variances = self.residual_variance * (1 + (1 / precisions).sum(1))
        marginal_log_densities = _compute_t_log_density(scores, torch.ones_like(scores), params)
        log_lifts = _compute_t_log_density(scores - means, variances, params) - marginal_log_densities
        return log_lifts.nan_to_num().clamp(min=params.min_log_lift)

    def _compute_partial_residuals(self, scores: Tensor, term_tokens: Tensor) -> Tensor:
        """Return [rows, terms]: the score minus the effects of the other terms."""
        counts, sums = self.effect_sums[_hash_term_tokens(term_tokens)].unbind(-1)
        effects = sums / (counts + self.residual_variance / self.effect_variances)
        return (scores[:, None] - effects.sum(1, keepdim=True) + effects).nan_to_num()


def fit_additive_models(
    scores: Tensor, tokens: Tensor, candidate_terms: dict[int, list[int]], params: NumericHyperparameters
) -> list[AdditiveModel]:
    """Fit a model to each predictable column of `scores` [rows, columns], and return the most accurate.

    `candidate_terms` maps each continuous column to the token indices from which its terms are selected.
    """
    models = []
    for column, token_indices in candidate_terms.items():
        is_complete = ~scores[:, column].isnan()
        stride = max(len(scores) // params.selection_sample_size, 1)
        selected_indices = _select_terms(
            scores[is_complete, column][::stride],
            gather_rows(tokens[:, token_indices], find_nonzero(is_complete)[::stride]),
            params,
        )
        terms = [token_indices[index] for index in selected_indices]
        is_complete &= (tokens[:, terms] != NULL_CODE).all(1)
        if terms and is_complete.sum() >= params.min_training_rows:
            term_tokens = tokens[:, terms][is_complete]
            models.append(AdditiveModel.fit(column, terms, scores[is_complete, column], term_tokens, params))
    return sorted(models, key=lambda model: model.residual_variance)[: params.max_additive_models]


def _select_terms(scores: Tensor, tokens: Tensor, params: NumericHyperparameters) -> list[int]:
    """Return column indices of `tokens`, by forward selection on leave-one-out residual variance."""
    if len(scores) < params.min_training_rows:
        return []
    term_groups = {term: factorize_keys(column - NULL_CODE)[1] for term, column in enumerate(tokens.T)}
    selected_terms: list[int] = []
    while term_groups and len(selected_terms) < params.max_terms:
        residuals = {
            term: scores - _compute_group_means(scores, group_ids, params.selection_shrinkage, own_count=1)
            for term, group_ids in term_groups.items()
        }
        best_term = min(residuals, key=lambda term: float(residuals[term].var()))
        if not residuals[best_term].var() < (1 - params.min_term_gain) * scores.var():
            break
        selected_terms.append(best_term)
        scores = residuals[best_term]
        del term_groups[best_term]
    return selected_terms


def _compute_group_means(
    values: Tensor, group_ids: Tensor, shrinkage: Tensor | float, own_count: int = 0
) -> Tensor:
    """Return [rows]: group sum / (group size + shrinkage). With `own_count=1` each row is left out."""
    sizes = torch.bincount(group_ids)
    sums = gather_rows(segment_sum(values, group_ids, len(sizes)), group_ids)
    return (sums - own_count * values) / (gather_rows(sizes, group_ids) - own_count + shrinkage)


def _hash_term_tokens(term_tokens: Tensor) -> Tensor:
    return hash_combine(term_tokens, torch.arange(term_tokens.shape[1], device=term_tokens.device), 0)


def _sum_by_token(term_tokens: Tensor, residuals: Tensor) -> SparseSums:
    weights = torch.stack([torch.ones_like(residuals), residuals], -1).flatten(0, 1)
    return SparseSums.from_repeated_keys(_hash_term_tokens(term_tokens).flatten(), weights)


def _compute_t_log_density(deviations: Tensor, variances: Tensor, params: NumericHyperparameters) -> Tensor:
    """Return the log density of Student's t with squared scale `variances`, up to a constant."""
    log_kernels = (deviations**2 / variances / params.degrees_of_freedom).log1p()
    return -variances.log() / 2 - (params.degrees_of_freedom + 1) / 2 * log_kernels
