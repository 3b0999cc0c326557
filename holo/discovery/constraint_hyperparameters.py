"""Hyperparameters of the search for foreign keys, temporal dependencies and matching dependencies."""

from dataclasses import dataclass

from holo.settings import fraction_field, non_negative_field


@dataclass
class HistoryHyperparameters:
    """Columns that change over time, and the durations of temporal dependencies."""

    min_row_count: int = 20
    """Minimum number of rows with a time."""
    sample_rows: int = 10_000
    """Approximate number of rows, in whole histories, on which candidates are screened."""
    max_time_columns: int = 3
    """Maximum number of date columns that are tried as the time."""
    max_columns: int = 60
    """Maximum number of columns that are tried as entity and as dependent."""
    max_composite_columns: int = non_negative_field(5)
    """Number of columns with the most distinct values whose pairs are tried as entity."""
    min_support_fraction: float = fraction_field(0.3)
    """Minimum fraction of the rows that follow an earlier row of their entity."""
    min_composite_support_fraction: float = fraction_field(0.75)
    """The same for an entity of two columns, of which many more are tried."""
    max_blip_rate: float = fraction_field(0.12)
    """Maximum fraction of the rows that are one-row excursions."""
    min_changed_entities: int = 3
    """Number of entities whose value changes from which `min_z_score` applies."""
    max_change_ratio: float = fraction_field(0.5)
    """Maximum rate of changes within histories, relative to that between all consecutive rows."""
    max_shuffled_ratio: float = fraction_field(0.6)
    """Maximum number of changes, relative to the number expected in shuffled histories."""
    min_z_score: float = non_negative_field(4.0)
    """Minimum number of standard deviations by which there are fewer changes than in shuffled histories."""
    min_isolated_z_score: float = non_negative_field(6.0)
    """The same if fewer than `min_changed_entities` entities change."""
    spacing_sample_size: int = 5
    """Number of shortest gaps across changes from which their lower bound is extrapolated."""
    min_duration_evidence: float = non_negative_field(5.0)
    """Minimum log-likelihood ratio for a duration within which values do not change."""
    max_exception_rate: float = fraction_field(0.15)
    """Maximum fraction of exceptions among the rows that test a temporal dependency."""
    shortest_run_quantile: float = fraction_field(0.02)
    """Quantile of the time between consecutive changes that is reported as the shortest run."""
    min_change_rate: float = fraction_field(0.001)
    """Lower bound of the probability of a change between consecutive rows."""
    prior_change_rate: float = fraction_field(0.25)
    """Lower bound of the prior probability of a change across a gap that exceeds the duration."""
    prior_error_rate: float = fraction_field(0.02)
    """Prior rate of blips. It has the weight of one blip."""
    excursion_prior_count: int = 10
    """Number of excursions of two rows, and of three, that are added before their ratio is extrapolated."""
    min_bin_size: int = 100
    """Minimum number of time gaps from which one change rate is estimated."""
    max_bin_count: int = 8
    """Maximum number of quantile bins of time gaps."""
    min_stable_agreement: float = fraction_field(0.8)
    """Agreement of consecutive rows from which another column's deviation prevents the repair of a blip."""


@dataclass
class ForeignKeyHyperparameters:
    """The search for inclusion dependencies on related tables."""

    sample_rows: int = 20_000
    """Number of rows on which candidates are screened."""
    min_unique_fraction: float = fraction_field(0.95)
    """Minimum number of distinct values of a referenced key, relative to its non-blank rows."""
    min_inclusion: float = fraction_field(0.7)
    """Minimum fraction of the referencing rows that have a parent, with and without the commonest key."""
    min_value_count: int = 3
    """Minimum number of referenced values, unless the column names suggest the reference."""
    min_code_magnitude: int = 1000
    """Median from which numeric keys are codes. Smaller numbers may be included by chance."""
    max_code_density: float = fraction_field(0.01)
    """Fraction of their range above which numeric keys include other numbers by chance."""
    min_spread_values: int = 15
    """Minimum number of referenced values of such a key, unless the column names suggest the reference."""
    max_spread_distance: float = fraction_field(0.1)
    """Maximum Kolmogorov-Smirnov distance of those values from the whole key, beyond sampling noise."""
    max_key_width: int = 3
    """Maximum number of columns in a composite key."""
    max_composite_columns: int = 8
    """Maximum number of column pairs per related table from which composite keys are formed."""
    max_condition_values: int = 20
    """Maximum number of distinct values in the column of a condition."""
    max_condition_noise: float = fraction_field(0.1)
    """Maximum fraction of orphans among the rows that meet a condition, and of matches among the others."""
    min_condition_rows: int = 10
    """Minimum number of sampled rows that meet a condition, and that do not."""
    min_copy_agreement: float = fraction_field(0.9)
    """Agreement at which two keys select the same parent rows, so that only the better one is kept."""


@dataclass
class MatchingDependencyHyperparameters:
    """The search for matching dependencies."""

    max_columns: int = non_negative_field(6)
    """Maximum number of text columns that are compared by similarity."""
    min_text_length: int = 6
    """Minimum mean number of characters in the distinct values of such a column."""
    max_text_length: int = 120
    """Maximum of that mean."""
    max_probe_values: int = 500
    """Number of values of a column whose similar values are searched."""
    max_indexed_values: int = 20_000
    """Number of values among which they are searched."""
    max_pairs: int = 20_000
    """Number of similar row pairs on which candidates are screened."""
    min_pairs: int = 20
    """Minimum number of similar row pairs that test a rule."""
    min_variant_fraction: float = fraction_field(0.1)
    """Minimum fraction of the rows whose value has a similar, more frequent one."""
    min_strength: float = fraction_field(0.9)
    """Minimum agreement of similar rows beyond chance."""
    max_baseline_agreement: float = fraction_field(0.7)
    """Maximum agreement of rows that are not known to be similar."""
    max_exception_rate: float = fraction_field(0.05)
    """Maximum fraction of exceptions among the rows that test a rule."""
