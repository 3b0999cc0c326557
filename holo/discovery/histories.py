"""Columns that change over time: find them, estimate their rates, and tell a change from a blip.

A history is the sequence of one entity's values in time order. A run is a maximal stretch of equal values, a
change is the boundary between two runs, and a blip is a one-row error. The duration of a temporal dependency
follows Abedjan et al. (VLDB 2015): remove the blips, then read it from the time gaps across changes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import combinations
from typing import Self

import numpy as np
import pandas as pd

from holo.discovery.constraint_hyperparameters import HistoryHyperparameters
from holo.discovery.history_samples import TimeOrder
from holo.rules.constraints import SECONDS_BY_UNIT, SECONDS_PER_DAY, Duration, TemporalDependency
from holo.table.code_table import CodeTable
from holo.table.vocabulary import NULL_CODE, Vocabulary

GAP_TOLERANCE = 1e-8  # days; the rounding error of a difference of two timestamps is far smaller
_EXACT_INTEGER_LIMIT = 2.0**53
_MIN_DURATION_AMOUNT = 10  # a duration takes the largest unit in which it reaches this amount
_MAX_EXCURSION_RATIO = 3  # bounds the extrapolation from longer excursions to those of one row


def compute_value_ids(vocabulary: Vocabulary, codes: np.ndarray) -> np.ndarray:
    """Return dense IDs for the `[rows]` codes of one column. Equal numbers share one; a blank has none."""
    indices, distinct_codes = pd.factorize(codes)
    if not len(codes):
        return indices
    numbers = vocabulary.numbers[distinct_codes]
    is_parsed = (np.abs(numbers) < _EXACT_INTEGER_LIMIT) & (
        vocabulary.formats[vocabulary.column_indices[codes[0]]].kind != "text"
    )
    ids = np.arange(len(distinct_codes)) + len(distinct_codes)
    ids[is_parsed] = pd.factorize(numbers[is_parsed])[0]
    return np.where(vocabulary.is_blank[distinct_codes], NULL_CODE, pd.factorize(ids)[0])[indices]


def combine_value_ids(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return one ID per distinct combination of the `[rows]` IDs in `columns`, or none if any is missing."""
    ids = columns[0]
    for column in columns[1:]:
        ids = np.where(
            (ids | column) < 0, NULL_CODE, pd.factorize(ids * (column.max(initial=0) + 1) + column)[0]
        )
    return ids


@dataclass(frozen=True)
class Histories:
    """Rows sorted by entity and then by time. All arrays are `[positions]`."""

    rows: np.ndarray  # the input row at each position
    entities: np.ndarray
    times: np.ndarray
    values: np.ndarray

    @classmethod
    def from_columns(cls, entities: np.ndarray, times: np.ndarray, values: np.ndarray) -> Self:
        """Sort the rows that have an entity and a time. Rows with equal times keep their order."""
        rows = np.flatnonzero((entities >= 0) & np.isfinite(times))
        rows = rows[np.lexsort((times[rows], entities[rows]))]
        return cls(rows, entities[rows], times[rows], values[rows])

    def __len__(self) -> int:
        return len(self.rows)

    def select_positions(self, selection: np.ndarray) -> Self:
        return type(self)(
            *(array[selection] for array in (self.rows, self.entities, self.times, self.values))
        )

    def get_neighbors(self, offset: int) -> np.ndarray:
        """Return the position `offset` steps away in the same history, or -1."""
        positions = np.arange(len(self)) + offset
        is_inside = (positions >= 0) & (positions < len(self))
        return np.where(is_inside & (self.entities[positions * is_inside] == self.entities), positions, -1)

    def get_neighbor_values(self, offset: int) -> np.ndarray:
        return np.append(self.values, NULL_CODE)[self.get_neighbors(offset)]

    @cached_property
    def gaps(self) -> np.ndarray:
        """The time since the previous position. It is meaningless at the start of a history."""
        return np.diff(self.times, prepend=self.times[:1])

    @cached_property
    def runs(self) -> pd.DataFrame:
        """Per run: its `start`, `length` and `value`, and the `previous` and `next` run's value, if any."""
        previous_values = self.get_neighbor_values(-1)
        starts = np.flatnonzero(previous_values != self.values)
        lengths = np.diff(starts, append=len(self))
        next_values = self.get_neighbor_values(1)[starts + lengths - 1]
        columns = starts, lengths, self.values[starts], previous_values[starts], next_values
        return pd.DataFrame(dict(zip(("start", "length", "value", "previous", "next"), columns, strict=True)))

    @cached_property
    def excursion_lengths(self) -> np.ndarray:
        """The length of each position's run if the earlier value returns after it, and otherwise 0."""
        runs = self.runs
        is_excursion = (runs["previous"] >= 0) & (runs["previous"] == runs["next"])
        return np.repeat((runs["length"] * is_excursion).to_numpy(), runs["length"])

    def remove_blips(self) -> Self:
        return self.select_positions(self.excursion_lengths != 1)

    def list_transitions(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for each two consecutive rows: the gap, whether the value changes, and a count from 0 to 2.

        It counts the rows whose value the next row outward does not confirm. An error there would look like a
        change.
        """
        previous, before_previous, following = map(self.get_neighbor_values, (-1, -2, 1))
        has_previous = previous >= 0
        unconfirmed_counts = (before_previous != previous).astype(int) + (following != self.values)
        return (
            self.gaps[has_previous],
            (previous != self.values)[has_previous],
            unconfirmed_counts[has_previous],
        )


@dataclass(frozen=True)
class ChangeModel:
    """A hidden Markov model: the true value persists until it changes, and each row may misreport it."""

    gap_edges: np.ndarray  # [bins - 1]: the inclusive upper bound of each bin of time gaps
    change_rates: np.ndarray  # [bins]: the probability of a change between consecutive rows
    error_rate: float
    max_error_probability: float  # the estimated fraction of one-row excursions that are not true

    @classmethod
    def fit(cls, histories: Histories, max_gap: float | None, params: HistoryHyperparameters) -> Self:
        """Fit to histories without blanks. Changes are expected to be rare within `max_gap`."""
        error_rate, max_error_probability = estimate_error_rate(histories, params)
        gaps, is_change, unconfirmed_counts = histories.remove_blips().list_transitions()
        bin_count = min(len(gaps) // params.min_bin_size, params.max_bin_count)
        edges = np.quantile(gaps, np.arange(1, bin_count) / bin_count) if bin_count > 1 else np.zeros(0)
        edges = np.unique([*edges, *([] if max_gap is None else [max_gap])]) + GAP_TOLERANCE
        bins = edges.searchsorted(gaps)
        pair_counts, change_counts, noise_counts = (
            np.bincount(bins, weights, len(edges) + 1)
            for weights in (None, is_change, error_rate * unconfirmed_counts)
        )
        prior_rates = np.full(len(edges) + 1, (is_change.sum() + 1) / (len(gaps) + 2))
        if max_gap is not None:
            is_short = np.append(edges, np.inf) <= max_gap + GAP_TOLERANCE
            prior_rates = np.where(is_short, 0, prior_rates.clip(min=params.prior_change_rate))
        rates = ((change_counts - noise_counts).clip(min=0) + prior_rates) / (pair_counts + 1)
        return cls(
            edges,
            rates.clip(params.min_change_rate, 1 - params.min_change_rate),
            error_rate,
            max_error_probability,
        )

    def predict_errors(
        self, histories: Histories, radius: int, is_violation: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return `[positions]` arrays: P(error), a position of the best other value, and its probability.

        Forward-backward runs on the `radius` rows at either side of each row that differs from a neighbor.
        Where `is_violation` is true, a given rule excludes a true excursion.
        """
        values = histories.values
        p_error, p_suggestion, suggestions = (
            np.zeros(len(values)),
            np.zeros(len(values)),
            np.full(len(values), -1),
        )
        neighbor_values = np.stack([histories.get_neighbor_values(offset) for offset in (-1, 1)])
        centers = np.flatnonzero(((neighbor_values >= 0) & (neighbor_values != values)).any(0))
        windows = np.stack(
            [histories.get_neighbors(offset)[centers] for offset in range(-radius, radius + 1)], 1
        )
        is_present = windows >= 0
        observed = np.where(is_present, values[windows], NULL_CODE)
        frequencies = (np.bincount(values) / (len(values) + 1))[observed] * is_present
        # The states are the distinct values of the window, and a last one for all other values.
        is_equal = observed[:, :, None] == observed[:, None]
        state_priors = frequencies * ~np.tril(is_equal, -1).any(2)
        state_priors = np.column_stack([state_priors, 1 - state_priors.sum(1)])
        change_rates = self.change_rates[self.gap_edges.searchsorted(histories.gaps[windows])]

        def emit(step: int) -> np.ndarray:
            is_reported = np.pad(is_equal[:, step], ((0, 0), (0, 1)))
            likelihoods = (1 - self.error_rate) * is_reported + self.error_rate * frequencies[:, [step]]
            return np.where(is_present[:, [step]], likelihoods, 1)

        forward, backward = state_priors * emit(0), np.ones_like(state_priors)
        for step in range(1, radius + 1):
            rate = change_rates[:, [step]]
            forward = ((1 - rate) * forward + rate * state_priors * forward.sum(1, keepdims=True)) * emit(
                step
            )
        for step in range(2 * radius, radius, -1):
            rate, backward = change_rates[:, [step]], backward * emit(step)
            backward = (1 - rate) * backward + rate * (backward * state_priors).sum(1, keepdims=True)
        posterior = forward * backward
        posterior /= posterior.sum(1, keepdims=True)
        alternatives = posterior[:, :-1] * ~is_equal[:, radius]
        uncapped = alternatives.sum(1) + posterior[:, -1]
        p_error[centers] = uncapped.clip(max=np.where(is_violation[centers], 1, self.max_error_probability))
        p_suggestion[centers] = alternatives.max(1) * p_error[centers] / uncapped.clip(min=1e-300)
        suggestions[centers] = windows[np.arange(len(centers)), alternatives.argmax(1)]
        return p_error, suggestions, p_suggestion


def estimate_error_rate(histories: Histories, params: HistoryHyperparameters) -> tuple[float, float]:
    """Return the rate of blips, and the fraction of the one-row excursions that are blips.

    Errors rarely repeat in consecutive rows. So the excursions of two and three rows are true, and
    extrapolating their counts gives the number of true ones that last one row.
    """
    lengths = np.arange(1, 4)
    one, two, three = np.bincount(histories.excursion_lengths, minlength=4)[lengths] / lengths
    ratio = np.clip(
        (two + params.excursion_prior_count) / (three + params.excursion_prior_count), 1, _MAX_EXCURSION_RATIO
    )
    error_count = max(one - two * ratio, 0)
    previous, following = histories.get_neighbor_values(-1), histories.get_neighbor_values(1)
    trial_count = ((previous >= 0) & (previous == following)).sum()
    prior_count = 1 / params.prior_error_rate
    return float((error_count + 1) / (trial_count + prior_count)), float((error_count + 1) / (one + 1))


def estimate_max_gap(histories: Histories, params: HistoryHyperparameters) -> float | None:
    """Return the shortest gap across a true change, or None if changes occur across ordinary gaps too.

    It maximizes the likelihood ratio of "only errors look like changes at shorter gaps" to "the change rate
    is the same at all gaps".
    """
    error_rate = estimate_error_rate(histories, params)[0]
    gaps, is_change, unconfirmed_counts = histories.remove_blips().list_transitions()
    if is_change.all() or not is_change.any():
        return None
    change_rate = is_change.mean()
    noise_rates = np.minimum(params.min_change_rate + error_rate * unconfirmed_counts, change_rate / 2)
    log_ratios = np.log(np.where(is_change, noise_rates / change_rate, (1 - noise_rates) / (1 - change_rate)))
    gap_indices = np.unique(gaps.round(8), return_inverse=True)[1]
    scores = np.bincount(gap_indices, log_ratios).cumsum()
    best_index = int(scores.argmax())
    change_gaps = np.sort(gaps[is_change & (gap_indices > best_index)])[: params.spacing_sample_size]
    if scores[best_index] < params.min_duration_evidence or not len(change_gaps):
        return None
    # The minimum of a sample exceeds the true bound by about the spacing of its smallest values.
    spacing = np.ptp(change_gaps) / max(len(change_gaps) - 1, 1)
    return float(max(change_gaps[0] - spacing, gaps[gap_indices == best_index].max() + 2 * GAP_TOLERANCE))


def _round_down_to_duration(gap: float, has_time_of_day: bool) -> Duration:
    """Return the longest duration of up to two significant digits that is shorter than `gap` days."""
    for unit in ("day", "hour", "minute", "second") if has_time_of_day else ("day",):
        amount = max(
            int(np.ceil((gap - GAP_TOLERANCE) * SECONDS_PER_DAY / (SECONDS_BY_UNIT[unit] or 1))) - 1, 0
        )
        if amount >= _MIN_DURATION_AMOUNT:
            break
    return Duration(Decimal(amount - amount % 10 ** max(len(str(amount)) - 2, 0)), unit)


@dataclass(frozen=True)
class ChangingColumn:
    """A column whose value persists for each entity, and changes from time to time."""

    column: str
    by: tuple[str, ...]  # the columns that identify the entity
    time: str
    changes: int  # with two equal rows at either side
    blips: int  # one-row excursions
    shortest_run: float | None  # days from one change to the next, apart from outliers
    duration: Duration | None  # of the temporal dependency, if one holds
    support: int  # rows with another of their entity within `duration`

    @property
    def dependency(self) -> TemporalDependency | None:
        if self.duration is None:
            return None
        return TemporalDependency(self.by, self.column, self.time, self.duration, is_learned=True)


def find_changing_columns(
    vocabulary: Vocabulary, codes: np.ndarray | CodeTable, params: HistoryHyperparameters
) -> list[ChangingColumn]:
    """Search the `[rows, columns]` codes. Each column gets the entity and time that predict it best.

    The search holds samples of rows, and then the columns of one history at a time.
    """
    table = CodeTable.from_codes(codes)
    names, formats = vocabulary.column_names[: table.column_count], vocabulary.formats[: table.column_count]
    time_columns = [
        column
        for column, value_format in enumerate(formats)
        if value_format.kind == "date"
        and not value_format.is_order_ambiguous
        # A time of day without a date does not order the rows.
        and (np.abs(vocabulary.numbers[vocabulary.codes_by_column[column]]) > 1).mean() > 0.5
    ]
    if not time_columns:
        return []
    code_counts, value_ids = table.count_codes(len(vocabulary)), np.full(len(vocabulary), NULL_CODE)
    present_codes = [codes[code_counts[codes] > 0] for codes in vocabulary.codes_by_column[: len(names)]]
    for column_codes in present_codes:
        value_ids[column_codes] = compute_value_ids(vocabulary, column_codes)
    value_counts = np.array([value_ids[codes].max(initial=NULL_CODE) + 1 for codes in present_codes])
    filled_counts = np.array([code_counts[codes][value_ids[codes] >= 0].sum() for codes in present_codes])
    repeating_columns = np.flatnonzero((value_counts > 1) & (value_counts <= filled_counts / 2)).tolist()
    # Birth dates and the like have fewer distinct values than the time of the row.
    time_columns = sorted(time_columns, key=lambda column: -value_counts[column])[: params.max_time_columns]
    is_identifier = [
        value_format.kind == "text"
        or (value_format.kind == "number" and not (vocabulary.numbers[column_codes] % 1 > 0).mean() > 0.5)
        for value_format, column_codes in zip(formats, vocabulary.codes_by_column, strict=False)
    ]
    best: dict[int, tuple[int, tuple[int, ...], int]] = {}
    for time_column in time_columns:
        columns = [column for column in repeating_columns if column != time_column][: params.max_columns]
        identifiers = [column for column in columns if is_identifier[column]]
        pair_columns = sorted(
            sorted(identifiers, key=lambda column: -value_counts[column])[: params.max_composite_columns]
        )
        determinants = [*combinations(identifiers, 1), *combinations(pair_columns, 2)]
        time_order = TimeOrder.from_times(
            table, time_column, present_codes[time_column], vocabulary.numbers, code_counts
        )
        for dependent, score, determinant in _screen_columns(
            time_order, vocabulary.numbers, value_ids, columns, determinants, params
        ):
            if score > best.get(dependent, (0,))[0]:
                best[dependent] = score, determinant, time_column
    changing_columns = []
    for dependent, (score, determinant, time_column) in sorted(best.items()):
        # Where cities have one customer at a time, they also predict the customer, but less well.
        if any(
            dependent in best[column][1] and best[column][0] > score
            for column in determinant
            if column in best
        ):
            continue
        *entity_codes, time_codes, value_codes = table.read_columns([*determinant, time_column, dependent]).T
        entities = combine_value_ids([value_ids[column_codes] for column_codes in entity_codes])
        histories = Histories.from_columns(entities, vocabulary.numbers[time_codes], value_ids[value_codes])
        entity_names = tuple(names[column] for column in determinant)
        changing_columns.append(
            _describe_column(
                histories.select_positions(histories.values >= 0),
                names[dependent],
                entity_names,
                names[time_column],
                params,
            )
        )
    return changing_columns


def _screen_columns(
    time_order: TimeOrder,
    times: np.ndarray,
    value_ids: np.ndarray,
    columns: list[int],
    determinants: list[tuple[int, ...]],
    params: HistoryHyperparameters,
) -> Iterator[tuple[int, int, tuple[int, ...]]]:
    """Yield each dependent, its count of unchanged consecutive rows, and its determinant, on a sample.

    `times` and `value_ids` are `[codes]`.
    """
    row_count = len(time_order)
    if len(columns) < 2 or not determinants or row_count < params.min_row_count:
        return
    starts = np.arange(0, row_count - 1, row_count // params.sample_rows + 1)
    samples = time_order.sample_entities(determinants, value_ids, params.sample_rows)
    row_sets = [
        *np.split(time_order.find_rows(np.append(starts, starts + 1)), 2),
        *(sample.rows for sample in samples),
    ]
    earlier_codes, later_codes, *sampled_codes = np.split(
        time_order.table.read_rows(np.concatenate(row_sets)), np.cumsum(list(map(len, row_sets)))[:-1]
    )
    baseline_rates = _compare_rows(value_ids[earlier_codes[:, columns]], value_ids[later_codes[:, columns]])[
        1
    ]
    for determinant, sample, codes in zip(determinants, samples, sampled_codes, strict=True):
        entities, values = sample.entities, value_ids[codes[:, columns]]
        is_consecutive = entities[1:] == entities[:-1]
        min_fraction = (
            params.min_composite_support_fraction if determinant[1:] else params.min_support_fraction
        )
        if is_consecutive.sum() < min_fraction * len(codes) or not len(codes):
            continue
        equal_counts, change_rates = _compare_rows(values[:-1][is_consecutive], values[1:][is_consecutive])
        # The entity must explain the value better than the time alone does.
        is_candidate = (change_rates > 0) & (change_rates <= params.max_change_ratio * baseline_rates)
        for index in np.flatnonzero(is_candidate):
            histories = Histories(sample.rows, entities, times[codes[:, time_order.column]], values[:, index])
            if _has_lasting_changes(histories.select_positions(histories.values >= 0), params):
                yield columns[index], int(equal_counts[index] * row_count / len(codes)), determinant


def _compare_rows(left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, per column, the number of row pairs with equal values, and the fraction with different ones."""
    is_compared = (left | right) >= 0
    equal_counts, pair_counts = (is_compared & (left == right)).sum(0), is_compared.sum(0)
    return equal_counts, (pair_counts - equal_counts) / pair_counts.clip(min=1)


def _has_lasting_changes(histories: Histories, params: HistoryHyperparameters) -> bool:
    """Run a Wald-Wolfowitz test: there must be far fewer changes than if each history were shuffled.

    Values that occur once in a history are left out, since most are errors and their order says nothing.
    So are repetitions at the same time, which do not show that a value lasts.
    """
    if (histories.excursion_lengths == 1).sum() >= params.max_blip_rate * len(histories):
        return False
    is_repetition = (histories.get_neighbor_values(-1) == histories.values) & (histories.gaps == 0)
    histories = histories.select_positions(~is_repetition)
    value_groups = combine_value_ids([histories.entities, histories.values])
    value_counts = np.bincount(value_groups)[value_groups]
    repeated, value_counts = histories.select_positions(value_counts > 1), value_counts[value_counts > 1]
    lengths = np.bincount(repeated.entities)[repeated.entities]
    expected_count = (1 - value_counts / lengths).sum()
    changed_entities = repeated.entities[repeated.runs["start"][repeated.runs["previous"] >= 0]]
    change_count = len(changed_entities)
    is_widespread = len(set(changed_entities)) >= params.min_changed_entities
    min_z_score = params.min_z_score if is_widespread else params.min_isolated_z_score
    return bool(
        change_count <= params.max_shuffled_ratio * expected_count
        and expected_count - change_count > min_z_score * np.sqrt(expected_count / 2)
    )


def _describe_column(
    histories: Histories, column: str, by: tuple[str, ...], time: str, params: HistoryHyperparameters
) -> ChangingColumn:
    smoothed = histories.remove_blips()
    _, is_change, unconfirmed_counts = smoothed.list_transitions()
    runs = smoothed.runs.query("previous >= 0 and next >= 0 and length > 1")
    run_times = smoothed.times[runs["start"] + runs["length"]] - smoothed.times[runs["start"]]
    shortest_run = float(np.quantile(run_times, params.shortest_run_quantile).round(3)) if len(runs) else None
    duration, support = None, 0
    if change_gap := estimate_max_gap(histories, params):
        duration = _round_down_to_duration(change_gap, bool((histories.times % 1).any()))
        max_gap = float(duration.amount) * (SECONDS_BY_UNIT[duration.unit] or 1) / SECONDS_PER_DAY
        is_near = (histories.get_neighbors(-1) >= 0) & (histories.gaps <= max_gap + GAP_TOLERANCE)
        support = int((is_near | np.roll(is_near, -1)).sum())
    change_count, blip_count = (
        int((is_change & (unconfirmed_counts == 0)).sum()),
        len(histories) - len(smoothed),
    )
    return ChangingColumn(
        column, by, time, change_count, blip_count, shortest_run, duration if support else None, support
    )
