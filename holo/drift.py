"""Detect a batch that differs from the training table, such as one with swapped columns or a new unit.

`InputDrift` counts blank and anomalous unseen cells, and `PredictionDrift` counts suspect cells. Both are
additive, so the sum over a table's chunks equals the result for the whole table.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pandas.util import hash_array
from torch import Tensor

from holo.inference.model import CleaningModel
from holo.inference.predictions import CellPredictions
from holo.settings import fraction_field, non_negative_field
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    arange_like,
    concatenate_fields,
    count_indices,
    count_occurrences,
    factorize_keys,
    find_nonzero,
    find_nonzero_cells,
    gather_cells,
    gather_or_default,
    gather_rows,
    hash_combine,
    index_fields,
    segment_sum,
)

OUTDATED_MEASURE = "outdated"


@dataclass
class DriftHyperparameters:
    min_drifted_cells: int = 8
    """Minimum number of affected cells in a drifted column."""
    standard_error_margin: int = non_negative_field(2)
    """Number of standard errors by which a rate must exceed its limit."""
    max_closed_novelty: float = fraction_field(0.02)
    """Rate of new values below which a column can have a closed domain."""
    max_closed_values: int = non_negative_field(12)
    """Maximum number of distinct values in a closed domain. A larger domain may grow without drift."""
    rare_shape_factor: float = 1.5
    """Factor on a column's mean shape log probability that gives the threshold of a rare shape."""
    rare_shape_margin: int = non_negative_field(5)
    """Margin, in nats, that is subtracted from the threshold of a rare shape."""
    lower_quantile: float = fraction_field(0.02)
    """Quantile at the lower end of a column's normal range of magnitudes."""
    upper_quantile: float = fraction_field(0.98)
    """Quantile at the upper end of a column's normal range of magnitudes."""
    magnitude_margin: int = 3
    """Factor beyond the normal range of magnitudes from which an unseen number is anomalous."""
    unit_change_factor: int = 20
    """Factor by which a column's median must move for every unseen number to be anomalous."""
    max_serial_step: int = 10
    """Median gap below which a column's integers are serial numbers, which may grow without drift."""
    min_outdated_repeats: int = 5
    """Minimum number of a group's cells that must agree on a new value for the model to be outdated."""
    min_outdated_group_fraction: float = fraction_field(0.3)
    """Minimum fraction of a group's expected rows that must agree on a new value, for an outdated model."""
    max_outdated_fraction: float = fraction_field(0.2)
    """Fraction of a column's suspect cells that agree on new values above which the model is outdated."""


@dataclass
class DriftSettings:
    limit: float = fraction_field(0.3)
    """How far a column's fraction of unseen, blank or suspect cells may rise above its training value before
    the column counts as drifted. 1 disables drift detection."""
    hyperparameters: DriftHyperparameters = field(default_factory=DriftHyperparameters)
    """The hyperparameters of the drift measures."""


@dataclass(frozen=True)
class ColumnDrift:
    """A drifted column, with the rate of `measure` in the training table (`fitted`) and in the `batch`."""

    column: str
    measure: str
    fitted: float
    batch: float

    def __str__(self) -> str:
        if self.measure == OUTDATED_MEASURE:
            return f"{self.column!r}: {self.batch:.0%} of its suspect cells agree on a new value"
        observation = f"{self.batch:.0%} of its cells are {self.measure}"
        return f"{self.column!r}: {observation}, against {self.fitted:.0%} in training"


@dataclass(frozen=True)
class _MagnitudeCounts:
    """Cell counts of a numeric column. Only their magnitude can make the unseen numbers anomalous."""

    counts: Tensor  # [7], in the order unpacked in `anomaly_count`
    serial_values: tuple[Tensor, ...]  # for a serial column, each chunk's distinct numbers above the range
    max_serial_step: int

    def __add__(self, other: Self) -> "_MagnitudeCounts":
        return replace(
            self, counts=self.counts + other.counts, serial_values=self.serial_values + other.serial_values
        )

    @property
    def anomaly_count(self) -> int:
        total, huge, tiny, unseen, above, far_above, far_below = self.counts.tolist()
        is_serial = bool(self.serial_values) and _is_serial_sequence(
            torch.cat(self.serial_values).unique(), self.max_serial_step
        )
        if total and (2 * huge > total or 2 * tiny >= total):  # the median has moved
            return unseen - above * is_serial
        return far_below + far_above * (not is_serial)


@dataclass(frozen=True)
class _MagnitudeRange:
    """The normal range of a column's absolute values."""

    lower: float
    median: float
    upper: float
    is_serial: bool

    def count_magnitudes(
        self, magnitudes: Tensor, is_unseen: Tensor, params: DriftHyperparameters
    ) -> _MagnitudeCounts:
        is_above = magnitudes > self.upper
        masks = [
            ~magnitudes.isnan(),
            magnitudes > self.median * params.unit_change_factor,
            magnitudes < self.median / params.unit_change_factor,
            is_unseen,
        ]
        far_masks = (
            magnitudes > self.upper * params.magnitude_margin,
            magnitudes < self.lower / params.magnitude_margin,
        )
        counts = torch.stack([*masks, *(is_unseen & mask for mask in (is_above, *far_masks))]).sum(1)
        serial_values = (magnitudes[is_above].unique(),) if self.is_serial else ()
        return _MagnitudeCounts(counts, serial_values, params.max_serial_step)


@dataclass(frozen=True)
class InputDrift:
    """Additive counts of blank and anomalous unseen cells."""

    row_count: int
    blank_counts: Tensor  # [columns]
    unseen_counts: Tensor  # [columns]: unseen values that are anomalous regardless of magnitude
    magnitude_counts: dict[int, _MagnitudeCounts]  # by numeric column index

    def __add__(self, other: Self) -> "InputDrift":
        magnitude_counts = {
            column: counts + other.magnitude_counts[column]
            for column, counts in self.magnitude_counts.items()
        }
        return InputDrift(
            self.row_count + other.row_count,
            self.blank_counts + other.blank_counts,
            self.unseen_counts + other.unseen_counts,
            magnitude_counts,
        )

    @property
    def rates(self) -> dict[str, Tensor]:
        """The `[columns]` fractions of blank and anomalous unseen cells, by measure."""
        unseen_counts, row_count = self.unseen_counts.clone(), max(self.row_count, 1)
        for column, counts in self.magnitude_counts.items():
            unseen_counts[column] += counts.anomaly_count
        return {"blank": self.blank_counts / row_count, "unseen": unseen_counts / row_count}


class DriftBaseline:
    """Statistics of a model's training columns, computed once for any number of chunks."""

    def __init__(self, model: CleaningModel, params: DriftHyperparameters) -> None:
        self.model, self.params = model, params

    def measure_input_drift(self, model: CleaningModel, codes: Tensor, counted_codes: Tensor) -> InputDrift:
        """Measure `codes`. `model` is the baseline's model, with a vocabulary that covers them.

        `counted_codes` is their lookup among the training rows.
        """
        is_missing = gather_rows(model.value_model.attributes.is_missing, codes)
        is_counted = counted_codes != NULL_CODE
        is_unseen = (gather_or_default(model.observed_counts, codes) <= is_counted) & ~is_missing
        is_anomalous = self._find_anomalous_cells(model, codes, is_unseen)
        magnitude_counts = {
            column: normal_range.count_magnitudes(
                _compute_magnitudes(model, codes[:, column]),
                is_unseen[:, column] & ~is_anomalous[:, column],
                self.params,
            )
            for column, normal_range in self._magnitude_ranges.items()
        }
        return InputDrift(
            len(codes), _count_by_column(is_missing), _count_by_column(is_anomalous), magnitude_counts
        )

    def _find_anomalous_cells(self, model: CleaningModel, codes: Tensor, is_unseen: Tensor) -> Tensor:
        """Return the mask of anomalous cells in `is_unseen`. New names, dates and IDs are normal."""
        vocabulary, counts, params = model.vocabulary, model.cooccurrence, self.params
        rows, columns = find_nonzero_cells(is_unseen)
        values = gather_cells(codes, rows, columns)

        def match_texts(predicate: Callable[[pa.Array], pa.Array], mask: Tensor) -> Tensor:
            """Return the cells of `mask` whose text satisfies `predicate`."""
            if not len(indices := find_nonzero(mask)):
                return mask
            distinct_values, inverse = factorize_keys(gather_rows(values, indices))
            flags = predicate(pa.array(vocabulary.texts[distinct_values.cpu().numpy()], TEXT_TYPE))
            return mask.index_copy(0, indices, gather_rows(mask.new_tensor(np.asarray(flags)), inverse))

        is_typed = is_unseen.new_tensor([value_format.kind != "text" for value_format in vocabulary.formats])
        is_typed_cell = gather_rows(is_typed, columns)
        # The inner lookup ensures that only the chunk's texts are put in a hash table.
        is_from_other_column = match_texts(
            lambda texts: pc.is_in(texts, self._known_texts.filter(pc.is_in(self._known_texts, texts))),
            (gather_or_default(counts.value_counts, values) <= 0) & ~is_typed_cell,
        )
        distinct_counts, mean_shape_log_probs = self._known_shapes
        is_rare_shape = gather_rows(model.value_model.attributes.shape_log_probs, values) < gather_rows(
            params.rare_shape_factor * mean_shape_log_probs - params.rare_shape_margin, columns
        )
        novelty_rates = (counts.singleton_counts + 1) / (counts.column_totals + 1)
        is_closed = (novelty_rates < params.max_closed_novelty) & (
            distinct_counts <= params.max_closed_values
        )
        is_new_category = match_texts(
            lambda texts: pc.invert(pc.match_substring_regex(texts, r"\d{3}")),
            gather_rows(is_closed, columns),
        )
        # Several unseen values in one row indicate a new entity, such as a customer, and not drift.
        is_repeating = ~is_typed & (counts.singleton_counts < counts.column_totals / 2)
        is_new_entity = segment_sum(~is_from_other_column & is_repeating[columns], rows, len(codes))[rows] > 1
        is_unparsed = is_unseen.new_tensor(np.isnan(vocabulary.numbers[values.cpu().numpy()]))
        is_anomalous = torch.where(
            is_typed_cell,
            is_unparsed,
            is_from_other_column | ((is_rare_shape | is_new_category) & ~is_new_entity),
        )
        return is_unseen.index_put((rows, columns), is_anomalous)

    @cached_property
    def _known_codes(self) -> Tensor:
        return find_nonzero(self.model.cooccurrence.value_counts > 0)

    @cached_property
    def _known_texts(self) -> pa.Array:
        return pa.array(self.model.vocabulary.texts[self._known_codes.cpu().numpy()], TEXT_TYPE)

    @cached_property
    def _known_shapes(self) -> tuple[Tensor, Tensor]:
        """`[columns]` each: the number of distinct values, and the mean log probability of their shapes."""
        attributes = self.model.value_model.attributes
        column_count = len(self.model.cooccurrence.column_totals)
        columns = attributes.columns[self._known_codes]
        distinct_counts = torch.bincount(columns, minlength=column_count)
        log_prob_sums = segment_sum(attributes.shape_log_probs[self._known_codes], columns, column_count)
        return distinct_counts, log_prob_sums / distinct_counts.clamp(min=1)

    @cached_property
    def _magnitude_ranges(self) -> dict[int, _MagnitudeRange]:
        model, params, ranges = self.model, self.params, {}
        magnitudes = _compute_magnitudes(model, arange_like(model.value_model.attributes.columns))
        numeric_codes = self._known_codes[magnitudes[self._known_codes] > 0]
        columns = model.value_model.attributes.columns[numeric_codes]
        for column, value_format in enumerate(model.vocabulary.formats):
            if value_format.kind == "number" and len(column_codes := numeric_codes[columns == column]):
                sorted_magnitudes, order = magnitudes[column_codes].sort()
                cumulative_counts = model.cooccurrence.value_counts[column_codes[order]].double().cumsum(0)
                quantile_indices = torch.searchsorted(
                    cumulative_counts / cumulative_counts[-1],
                    cumulative_counts.new_tensor([params.lower_quantile, 0.5, params.upper_quantile]),
                )
                lower, median, upper = sorted_magnitudes[quantile_indices].tolist()
                is_serial = _is_serial_sequence(sorted_magnitudes, params.max_serial_step)
                ranges[column] = _MagnitudeRange(lower, median, upper, is_serial)
        return ranges


@dataclass(frozen=True)
class _ContradictedCells:
    """Cells of new rows for which their context group in the training table suggests another value."""

    keys: Tensor  # equal for the same observed value in the same group
    columns: Tensor
    group_fractions: Tensor  # the group's fraction of the training rows


@dataclass(frozen=True)
class PredictionDrift:
    """Additive counts of suspect cells, with the cells that may indicate an outdated model."""

    suspect_counts: Tensor  # [columns]
    contradicted_cells: tuple[_ContradictedCells, ...]  # one entry per chunk

    @classmethod
    def from_predictions(cls, model: CleaningModel, suspects: CellPredictions, is_new_row: Tensor) -> Self:
        column_count, columns = len(model.cooccurrence.column_totals), suspects.columns
        # Sources copy each other's errors, so their agreement on a new value is not drift.
        is_attribute = model.source_model.is_attribute[columns] if model.source_model else False
        indicates_drift = model.realizer.error_types.evaluate_trait(
            lambda error_type: error_type.indicates_drift, suspects.error_types
        )
        is_excluded = ~indicates_drift | is_attribute
        is_contradicted = (
            is_new_row[suspects.rows]
            & (suspects.agreeing_row_counts > 0)
            & (suspects.explanation_indices < 0)
        )
        cells = index_fields(suspects, find_nonzero(is_contradicted & ~is_excluded))
        # Hash the text, because the code of an unseen value depends on its chunk.
        text_hashes = hash_array(model.vocabulary.texts[cells.observed_codes.cpu().numpy()], categorize=False)
        keys = hash_combine(
            columns.new_tensor(text_hashes.view(np.int64)),
            cells.suggested_codes,
            cells.best_context_slots,
            cells.group_sizes.long(),
        )
        contradicted = _ContradictedCells(
            keys, cells.columns, cells.group_sizes / model.cooccurrence.column_totals[cells.columns]
        )
        return cls(torch.bincount(columns, minlength=column_count), (contradicted,))

    def __add__(self, other: Self) -> "PredictionDrift":
        return PredictionDrift(
            self.suspect_counts + other.suspect_counts, self.contradicted_cells + other.contradicted_cells
        )

    def compute_outdated_fractions(self, row_count: int, params: DriftHyperparameters) -> Tensor:
        """Return each column's fraction of suspect cells that share a new value with much of their group.

        Random errors do not agree in this way, but a changed price or address does.
        """
        cells = concatenate_fields(list(self.contradicted_cells))
        min_counts = params.min_outdated_group_fraction * row_count * cells.group_fractions
        is_outdated = count_occurrences(cells.keys) >= min_counts.clamp(min=params.min_outdated_repeats)
        outdated_counts = segment_sum(is_outdated, cells.columns, len(self.suspect_counts))
        return outdated_counts / self.suspect_counts.clamp(min=1)


def compute_baseline_rates(
    model: CleaningModel, codes: Tensor, params: DriftHyperparameters
) -> dict[str, Tensor]:
    """Return `InputDrift.rates` of `codes`, which the vocabulary of `model` must cover."""
    return (
        DriftBaseline(model, params)
        .measure_input_drift(model, codes, model.training_row_index.lookup_rows(codes))
        .rates
    )


def find_outdated_columns(
    column_names: tuple[str, ...], fractions: Tensor, settings: DriftSettings
) -> list[ColumnDrift]:
    """Return the columns whose `PredictionDrift.compute_outdated_fractions` exceed the maximum."""
    is_outdated = fractions > settings.hyperparameters.max_outdated_fraction
    columns = is_outdated.nonzero().flatten().tolist() if settings.limit < 1 else []
    return [
        ColumnDrift(column_names[column], OUTDATED_MEASURE, 0, float(fractions[column])) for column in columns
    ]


def find_drifted_columns(
    column_names: tuple[str, ...],
    baseline_rates: dict[str, Tensor],
    batch_rates: dict[str, Tensor],
    row_count: int,
    settings: DriftSettings,
) -> list[ColumnDrift]:
    """Return the columns whose rate significantly exceeds its baseline plus `settings.limit`."""
    drifts, params = [], settings.hyperparameters
    for measure, rates in batch_rates.items():
        bound = (baseline_rates[measure] + settings.limit).clamp(max=1)
        margin = params.standard_error_margin * (bound * (1 - bound) / max(row_count, 1)).sqrt()
        is_drifted = (rates > bound + margin) & (rates * row_count >= params.min_drifted_cells)
        drifts += [
            ColumnDrift(
                column_names[column], measure, float(baseline_rates[measure][column]), float(rates[column])
            )
            for column in is_drifted.nonzero().flatten().tolist()
        ]
    return drifts


def _count_by_column(mask: Tensor) -> Tensor:
    return count_indices(find_nonzero_cells(mask)[1], mask.shape[1])


def _compute_magnitudes(model: CleaningModel, codes: Tensor) -> Tensor:
    """Return the absolute value of each of `codes`, and NaN for zero, missing and non-numeric values."""
    magnitudes = torch.as_tensor(model.vocabulary.numbers[codes.cpu().numpy()], device=model.device).abs()
    return magnitudes.masked_fill(
        (magnitudes == 0) | gather_rows(model.value_model.attributes.is_missing, codes), torch.nan
    )


def _is_serial_sequence(sorted_numbers: Tensor, max_step: int) -> bool:
    """Return whether the numbers are closely spaced integers, unlike numbers converted to a new unit."""
    are_integers = len(sorted_numbers) > 1 and bool((sorted_numbers % 1 == 0).all())
    return are_integers and bool(sorted_numbers.diff().median() < max_step)
