"""Estimate the rate of each error type in each column.

Maximum likelihood would count everything that the intension cannot predict as an error. So EM fits only the
error types that are visible in the spelling. The others are measured on confidently predicted cells of
anchored columns, whose true values other columns determine. The anchored rates bound those of other columns.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from holo.realizer.builtin_errors import MissingValue, RandomText, Substitution, Typo
from holo.realizer.channel import Realizer
from holo.realizer.error_inputs import RateEstimates
from holo.realizer.error_types import ErrorTypeList
from holo.realizer.hyperparameters import RateHyperparameters, RealizerHyperparameters
from holo.tensor_ops import (
    SparseSums,
    find_nonzero,
    index_fields,
    pack_keys,
    segment_argsort,
    segment_max,
    segment_sum,
    unpack_keys,
)

_CONFIDENCE_TIERS = ((0.25, 1.0), (0.5, 0.5), (1.0, 0.0))  # (most confident fraction, standard errors added)


@dataclass(frozen=True)
class ColumnRoles:
    """[columns] masks that decide how a column's errors can be measured."""

    is_dependent: Tensor  # by a verified dependency with many groups, or by a user's rule
    has_valid_exceptions: Tensor  # to its dependencies, as a person's town has over the years
    is_determinant: Tensor  # it determines another column, which a valid exception would also change
    is_copy: Tensor  # it mostly equals another column, as a billing city does the shipping city
    is_claim_attribute: Tensor  # it holds the claims of sources about an entity
    is_serial_number: Tensor  # it numbers the rows


@dataclass(frozen=True)
class PredictionResiduals:
    """The intension's top predictions, and how the observed values differ. Tensors are [cells]."""

    columns: Tensor
    observed_codes: Tensor
    sample_weights: Tensor  # the number of table cells that each one represents
    predicted_codes: Tensor
    confidence: Tensor  # the probability of the prediction
    best_context_odds: Tensor  # its odds in its best context alone, which other errors do not lower
    predicted_value_fractions: Tensor  # its relative frequency in the column
    is_near_prediction: Tensor  # the observed number is close to the prediction, but not equal
    observed_value_fractions: Tensor
    error_type_probs: Tensor  # [cells, error types]; zeros where the prediction was observed
    is_expected_present: Tensor  # nothing in the row predicts that the cell is missing


def estimate_rates_from_posterior(
    expected_errors: Tensor,
    observed_codes: Tensor,
    value_columns: Tensor,
    cell_counts: Tensor,
    params: RateHyperparameters,
) -> Tensor:
    """Return [columns, error types]: smoothed rates from `expected_errors` [cells, error types].

    Each column's largest contribution by one value is dropped, so that no value supports its own rate.
    `value_columns` is [codes] and `cell_counts` is [columns].
    """
    value_errors = SparseSums.from_weights(observed_codes, expected_errors)
    columns, column_count = value_columns[value_errors.keys], len(cell_counts)
    max_errors = torch.stack([segment_max(sums, columns, column_count) for sums in value_errors.sums.T], 1)
    error_counts = segment_sum(value_errors.sums, columns, column_count) - max_errors
    table_rates = error_counts.sum(0) / cell_counts.sum().clamp(min=1)
    smoothed_counts = error_counts + params.pooling_cell_count * table_rates + params.prior_error_count
    return smoothed_counts / (cell_counts[:, None] + params.pooling_cell_count)


def estimate_rates_from_residuals(
    realizer: Realizer,
    residuals: PredictionResiduals,
    cell_counts: Tensor,
    roles: ColumnRoles,
    code_count: int,
    params: RealizerHyperparameters,
) -> Realizer:
    """Return `realizer` with the rates that EM does not fit. `cell_counts` is [columns].

    Mismatches with confident predictions are errors up to the corroborated rate, and valid exceptions above.
    """
    column_count, error_types = len(cell_counts), realizer.error_types
    select_values, mimic_indices = error_types.select_values, error_types.mimic_indices
    is_confident = (residuals.confidence >= params.rates.min_confidence) & (
        residuals.best_context_odds >= params.rates.min_context_odds
    )
    confident_cells = index_fields(residuals, find_nonzero(is_confident))
    is_present = select_values(confident_cells.error_type_probs, MissingValue.name) == 0
    present_cells = index_fields(confident_cells, find_nonzero(is_present))
    exposure = segment_sum(present_cells.sample_weights, present_cells.columns, column_count)

    def compute_column_means(values: Tensor) -> Tensor:
        sums = segment_sum(present_cells.sample_weights * values, present_cells.columns, column_count)
        return sums / exposure.clamp(min=1)

    is_measurable = exposure >= params.rates.min_confident_cells
    is_predictable = (
        compute_column_means(present_cells.predicted_value_fractions) <= params.rates.max_chance_agreement
    )
    is_predictable &= exposure >= params.rates.min_confident_fraction * cell_counts
    is_anchored = (
        is_measurable & ~roles.is_copy & ~roles.has_valid_exceptions & (roles.is_dependent | is_predictable)
    )
    measured_rates = _measure_lowest_rates(present_cells, column_count, error_types) * is_measurable[:, None]
    measured_rates[:, error_types.em_indices] = realizer.error_rates[:, error_types.em_indices]
    for index in error_types.get_indices(MissingValue.name):
        measured_rates[:, index] = torch.where(
            is_anchored,
            _measure_missing_rates(confident_cells, column_count, index),
            _measure_missing_rates(residuals, column_count, index),
        )
    rates = _limit_to_corroborated_rates(
        measured_rates, is_measurable, is_anchored, roles.is_determinant, cell_counts, error_types, params
    )

    mimic_rates = torch.minimum(rates, measured_rates)[:, mimic_indices].sum(1)
    # In an unanchored column all confident cells count toward the valid exceptions, not only the top tier.
    mean_rates = _measure_mean_rates(present_cells, column_count, error_types)
    mismatch_rates = torch.where(
        is_anchored[:, None], measured_rates, torch.maximum(measured_rates, mean_rates)
    )
    excess_rates = (mismatch_rates - rates).clamp(min=0)
    exception_rates = excess_rates[:, mimic_indices].sum(1)
    excess_substitution_rates = select_values(excess_rates, Substitution.name)
    is_mostly_errors = exception_rates < mimic_rates
    near_rates = compute_column_means(present_cells.is_near_prediction)
    return replace(
        realizer,
        error_rates=rates,
        overwrite_rates=_estimate_overwrite_rates(
            present_cells,
            select_values(rates, Substitution.name),
            exposure,
            mimic_rates * is_mostly_errors,
            code_count,
            mimic_indices,
            params.rates,
        ),
        repeated_error_rates=(mimic_rates + select_values(rates, Typo.name)) * is_anchored * is_mostly_errors,
        known_value_exception_rates=params.rates.known_exception_factor * excess_substitution_rates,
        novel_value_exception_rates=exception_rates - excess_substitution_rates,
        numeric_jitter_rates=(near_rates - mimic_rates / params.rates.errors_per_near_error).clamp(min=0),
    )


def _limit_to_corroborated_rates(
    measured_rates: Tensor,
    is_measurable: Tensor,
    is_anchored: Tensor,
    is_determinant: Tensor,
    cell_counts: Tensor,
    error_types: ErrorTypeList,
    params: RealizerHyperparameters,
) -> Tensor:
    """Return `measured_rates` [columns, error types], bounded by what the anchored columns corroborate."""
    anchor_rates = measured_rates[is_anchored] if is_anchored.any() else torch.zeros_like(measured_rates[:1])
    anchor_medians = anchor_rates.quantile(0.5, dim=0, interpolation="higher")
    corroborating_rate = torch.maximum(
        anchor_rates[:, error_types.get_indices(Typo.name, RandomText.name)].sum(1).mean(),
        error_types.select_values(anchor_medians, Substitution.name)
        * (len(anchor_rates) >= params.rates.min_substitution_anchors),
    )
    # An approximate dependency is indistinguishable from many substitutions, unless there are other errors.
    max_rates = (
        params.rates.max_uncorroborated_rate * (1 + params.rates.determinant_rate_bonus * is_determinant)
        + params.rates.corroboration_factor * corroborating_rate
    )
    bounded_rates = torch.minimum(measured_rates, max_rates[:, None])
    unanchored_rates = torch.minimum(
        measured_rates,
        params.rates.max_unanchored_rate_ratio * bounded_rates[is_anchored].mean(0).nan_to_num(),
    )
    prior_rates = params.rates.prior_error_count / cell_counts[:, None].clamp(min=1)
    rates = torch.where(is_anchored[:, None], bounded_rates + prior_rates, unanchored_rates)
    for index, error_type in enumerate(error_types):
        estimates = RateEstimates(
            rates[:, index],
            measured_rates[:, index],
            anchor_medians[index],
            is_measurable,
            is_anchored,
            params.errors,
        )
        rates[:, index] = (
            estimates.measured if error_type.is_fitted_by_em else error_type.estimate_rate(estimates)
        )
    return rates


def _measure_lowest_rates(
    cells: PredictionResiduals, column_count: int, error_types: ErrorTypeList
) -> Tensor:
    """Return [columns, error types]: the minimum over tiers of (errors + z * sqrt(errors + 1)) / exposure.

    Errors are independent of the confidence of a prediction, whereas valid exceptions become rarer with it.
    """
    cells = index_fields(cells, segment_argsort(cells.columns, cells.best_context_odds))
    totals = segment_sum(cells.sample_weights, cells.columns, column_count)
    preceding_weights = (
        cells.sample_weights.double().cumsum(0)
        - cells.sample_weights
        - (totals.double().cumsum(0) - totals)[cells.columns]
    )
    relative_ranks = preceding_weights / totals[cells.columns]
    detection_probs = _compute_detection_probs(cells, error_types)
    upper_bounds, sampled_error_counts = [], []
    for fraction, z_score in _CONFIDENCE_TIERS:
        weights = (cells.sample_weights * (relative_ranks < fraction))[:, None]
        error_counts = segment_sum(cells.error_type_probs * weights, cells.columns, column_count)
        exposure = segment_sum(detection_probs * weights, cells.columns, column_count).clamp(min=1)
        upper_bounds.append((error_counts + z_score * (error_counts + 1).sqrt()) / exposure)
        sampled_error_counts.append(
            segment_sum(cells.error_type_probs * (weights > 0), cells.columns, column_count)
        )
    significance = ((sampled_error_counts[1] - 1) / 2).clamp(0, 1)  # 0 at one sampled error, 1 at three
    return torch.stack(upper_bounds).amin(0) * significance


def _compute_detection_probs(cells: PredictionResiduals, error_types: ErrorTypeList) -> Tensor:
    """Return [cells, error types]: the probability that an error changes the value."""
    probs = torch.ones_like(cells.error_type_probs)
    for index in error_types.get_indices(Substitution.name):
        probs[:, index] = 1 - cells.predicted_value_fractions
    return probs


def _measure_mean_rates(cells: PredictionResiduals, column_count: int, error_types: ErrorTypeList) -> Tensor:
    """Return [columns, error types]: errors / exposure over all `cells`."""
    error_counts, exposure = (
        segment_sum(probs * cells.sample_weights[:, None], cells.columns, column_count)
        for probs in (cells.error_type_probs, _compute_detection_probs(cells, error_types))
    )
    return error_counts / exposure.clamp(min=1)


def _measure_missing_rates(cells: PredictionResiduals, column_count: int, missing_index: int) -> Tensor:
    """Return [columns]: the missing fraction of the cells that are expected to be present."""
    weights = cells.sample_weights * cells.is_expected_present
    counts = segment_sum(weights * cells.error_type_probs[:, missing_index], cells.columns, column_count)
    return counts / segment_sum(weights, cells.columns, column_count).clamp(min=1)


def _estimate_overwrite_rates(
    cells: PredictionResiduals,
    substitution_rates: Tensor,
    exposure: Tensor,
    max_rates: Tensor,
    code_count: int,
    mimic_indices: list[int],
    params: RateHyperparameters,
) -> Tensor:
    """Return [codes]: the rate at which a value contradicts predictions, beyond random substitutions.

    `substitution_rates`, `exposure` and `max_rates` are [columns].
    """
    errors = index_fields(cells, find_nonzero(cells.error_type_probs[:, mimic_indices].sum(1) > 0.5))
    codes, columns = errors.observed_codes, errors.columns
    error_counts = segment_sum(errors.sample_weights, codes, code_count)[codes]
    expected_counts = substitution_rates[columns] * errors.observed_value_fractions * exposure[columns]
    noise_margins = params.overwrite_standard_errors * expected_counts.sqrt()
    excess_counts = (error_counts - expected_counts - noise_margins - params.overwrite_count_margin).clamp(
        min=0
    )
    # A value that contradicts few distinct predictions is a valid minority, as Maine is for Portland.
    distinct_pairs = pack_keys(codes, errors.predicted_codes).unique()
    overwritten_counts = torch.bincount(unpack_keys(distinct_pairs)[0], minlength=code_count)[codes]
    required_counts = params.min_overwritten_fraction / errors.predicted_value_fractions
    is_widespread = overwritten_counts >= required_counts.clamp(max=params.min_overwritten_values).floor()
    # A value that is rarely predicted and contradicts many predictions needs no corroboration.
    total_counts = segment_sum(cells.sample_weights, cells.observed_codes, code_count)[codes]
    is_evident = overwritten_counts >= 2 * params.min_overwritten_values
    is_evident &= error_counts >= params.min_mismatch_fraction * total_counts
    rates = torch.minimum(
        excess_counts * is_widespread / exposure[columns],
        max_rates[columns] + is_evident * params.max_uncorroborated_rate / 2,
    )
    return segment_max(rates, codes, code_count)
