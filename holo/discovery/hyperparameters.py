"""Hyperparameters of discovery during cleaning, and of rule mining in `holo discover`."""

from dataclasses import dataclass, field

from holo.discovery.constraint_hyperparameters import (
    ForeignKeyHyperparameters,
    HistoryHyperparameters,
    MatchingDependencyHyperparameters,
)
from holo.settings import fraction_field, non_negative_field


@dataclass
class AutoFDHyperparameters:
    """Fitting of the AutoFD column graph."""

    max_agreement_cells: int = 20_000_000
    """Budget of sampled row pairs times columns, summed over all sort orders."""
    min_pairs_per_column: int = 50
    """Minimum number of row pairs sampled in each column's sort order."""
    max_admm_iterations: int = 60
    """Maximum number of ADMM iterations of the graphical lasso."""
    admm_step_size: float = 0.3
    """Penalty parameter rho of the graphical lasso's augmented Lagrangian."""
    admm_tolerance: float = 5e-3
    """Largest ADMM residual at which the graphical lasso has converged."""


@dataclass
class ContextHyperparameters:
    """Selection of context columns and learned dependencies."""

    max_single_contexts: int = 6
    """Maximum number of one-column contexts per column."""
    max_pair_contexts: int = non_negative_field(2)
    """Maximum number of two-column contexts per column."""
    pair_seed_count: int = non_negative_field(2)
    """Number of best one-column contexts that are extended to pairs."""
    pair_sample_rows: int = 10_000
    """Number of rows on which two-column contexts are scored."""
    min_target_rows: int = 4
    """Minimum number of non-null cells for a column to get contexts."""
    min_repeated_fraction: float = fraction_field(0.02)
    """Fraction of a context column's cells whose value must repeat."""
    max_unbinned_values: int = 40
    """Number of distinct values above which a context column is also tried in binned form."""
    min_information_gain: float = non_negative_field(0.02)
    """Minimum gain of a context in nats per row, scaled down for an entropy below 1 nat."""
    min_total_gain: int = non_negative_field(3)
    """Minimum gain of a context in nats over all rows, beyond the log of the candidate count."""
    sufficient_strength: float = fraction_field(0.85)
    """Lower bound of a one-column dependency's strength from which no pair is tried."""
    min_support_fraction: float = fraction_field(0.1)
    """Minimum fraction of the sampled rows that test a learned dependency."""
    min_effective_groups: float = non_negative_field(1.5)
    """Minimum effective number of groups in which a learned dependency holds."""
    strength_margin: float = non_negative_field(0.05)
    """Maximum difference in strength between a kept dependency and its column's strongest."""
    confidence_z_score: int = non_negative_field(2)
    """Standard errors between a dependency's strength and its lower bound."""
    min_edge_weight: float = non_negative_field(0.1)
    """Minimum absolute weight of a reported AutoFD edge."""


@dataclass
class ClaimHyperparameters:
    """Detection of tables whose rows are claims by several sources."""

    detection_rows: int = 200_000
    """Number of leading rows searched for claims. A sample would separate an entity's adjacent rows."""
    min_inferred_attribute_agreement: float = fraction_field(0.1)
    """Minimum agreement beyond chance of an attribute within entities, if `source` is given."""
    min_detected_attribute_agreement: float = fraction_field(0.25)
    """Minimum agreement beyond chance of an attribute within entities, without `source`."""
    min_inferred_unique_fraction: float = fraction_field(0.8)
    """Minimum fraction of rows with a unique (entity, source) pair, if `source` is given."""
    min_detected_unique_fraction: float = fraction_field(0.95)
    """Minimum fraction of rows with a unique (entity, source) pair, without `source`."""
    min_varying_cardinality: float = 1.05
    """Effective number of values up to which a column counts as constant."""
    max_distinct_fraction: float = fraction_field(0.9)
    """Effective number of values per row from which a column counts as a row identifier."""
    min_claims_per_entity: int = 5
    """Minimum mean number of rows per entity."""
    min_attribute_cardinality: int = 10
    """Minimum effective number of values of an attribute column."""
    min_source_effect: float = fraction_field(0.15)
    """Minimum mean fraction of the variance of disagreement that the source explains."""


@dataclass
class MinorityHyperparameters:
    """Test of whether a dependency's exceptions are valid values."""

    bloc_size_divisor: int = 4
    """A repeated minority value forms a bloc if it fills at least 1/n of its group."""
    systematic_divisor: int = 3
    """A dependency's exceptions count as valid if more than 1/n of them are in blocs."""


@dataclass
class DiscoveryHyperparameters:
    """The hyperparameters that cleaning uses, which are saved with its model."""

    autofd: AutoFDHyperparameters = field(default_factory=AutoFDHyperparameters)
    contexts: ContextHyperparameters = field(default_factory=ContextHyperparameters)
    claims: ClaimHyperparameters = field(default_factory=ClaimHyperparameters)
    minority: MinorityHyperparameters = field(default_factory=MinorityHyperparameters)


@dataclass
class LatticeHyperparameters:
    """Screening of column sets."""

    max_sets_per_width: int = 600
    """Maximum number of screened column sets of each width."""
    max_related_columns: int = 24
    """Maximum number of columns that may extend a column set, per dependent."""
    beam_width: int = 2
    """Number of column sets that are extended per dependent. Twice as many are extended for keys."""
    min_compared_pairs: int = 8
    """Number of compared row pairs below which a screened strength is 0."""
    min_extended_duplicate_fraction: float = fraction_field(0.01)
    """Fraction of duplicates up to which a column set counts as a key and is not extended."""
    max_duplicate_record_fraction: float = fraction_field(0.3)
    """Maximum fraction of duplicates in a column set that identifies duplicate records."""
    min_duplicate_record_agreement: float = fraction_field(0.85)
    """Minimum median fraction of equal columns in duplicate records."""


@dataclass
class TypoHyperparameters:
    """Recognition of typos among exceptions."""

    min_frequency_ratio: int = 3
    """Minimum count of an intended value, relative to that of its typo."""
    max_compared_length: int = 200
    """Number of leading characters compared to recognize a typo."""
    characters_per_edit: int = 3
    """A typo has at most one edit per this many characters."""


@dataclass
class DependencyHyperparameters:
    """Search for functional dependencies."""

    confidence_z_score: int = non_negative_field(2)
    """Standard errors between a dependency's strength and its lower bound."""
    max_single_candidates: int = 12
    """Maximum number of one-column determinants measured per dependent."""
    max_composite_candidates: int = 8
    """Maximum number of composite determinants measured per dependent and width."""
    min_screened_strength: float = fraction_field(0.25)
    """Minimum screened strength of a one-column determinant. Typos in a skewed column lower it."""
    noise_free_strength: float = fraction_field(0.95)
    """Strength required of a dependency in a table without noise."""
    strength_slack: float = non_negative_field(0.1)
    """How far a screened estimate or a one-column lower bound may be below the required strength."""
    strength_margin: float = non_negative_field(0.03)
    """Largest difference in strength that is ignored."""
    max_exception_fraction: float = fraction_field(0.25)
    """Maximum number of exceptions, as a fraction of a dependency's support."""
    min_effective_groups: float = non_negative_field(1.5)
    """Minimum effective number of groups in which a dependency holds."""
    min_conditional_groups: int = non_negative_field(3)
    """Minimum effective number of groups in which a conditional dependency holds."""
    min_reliable_groups: int = non_negative_field(8)
    """Minimum effective number of groups of a dependency used to estimate the table's noise."""
    max_reliable_chance_agreement: float = fraction_field(0.2)
    """Maximum chance agreement of a dependent used to estimate the table's noise."""
    noise_deficit_factor: float = 1.5
    """Allowed deficit (1 - strength) of a dependency, relative to the table's median."""
    max_repeated_exception_floor: float = non_negative_field(0.01)
    """Fraction of rows with a repeated exception that is always allowed."""
    max_repeated_exception_ratio: float = non_negative_field(0.12)
    """Allowed fraction of rows with a repeated exception, relative to the deficit (1 - strength)."""
    max_subset_deficit_ratio: float = fraction_field(0.6)
    """Maximum deficit (1 - strength) of a composite determinant, relative to its best subset."""
    min_deficit_reduction: int = 5
    """Factor by which a wider determinant must reduce the deficit of an accepted one."""


@dataclass
class PredictorHyperparameters:
    """Search for predictable columns."""

    max_column_sets: int = 3
    """Maximum number of predictor sets evaluated for a column without a dependency."""
    min_error_reduction: float = fraction_field(0.2)
    """Minimum fraction of the baseline's errors that a predictor avoids."""
    column_penalty: float = non_negative_field(0.01)
    """Accuracy that each additional predictor column must add."""


@dataclass
class KeyHyperparameters:
    """Search for keys."""

    min_fill_fraction: float = fraction_field(0.5)
    """Minimum fraction of rows without a blank in a key."""
    min_chance_ratio: int = 10
    """Minimum number of duplicates expected by chance, per observed duplicate of a key."""
    collision_sample_texts: int = 2000
    """Number of texts from which a column's collision probability is estimated."""
    collision_suffix_length: int = 24
    """Number of trailing characters from which the collision probability is estimated."""
    min_identifier_fraction: float = fraction_field(0.9)
    """Minimum fraction of an identifier column's values that have a digit or @ and no space."""


@dataclass
class FormatHyperparameters:
    """Search for `in` and `matches` rules."""

    max_chance_agreement: float = fraction_field(0.9)
    """Maximum chance agreement of a column with a format rule."""
    exception_factor: int = 3
    """Exception rate allowed for a format rule, relative to that of other rules."""
    min_exception_rate: float = non_negative_field(0.05)
    """Exception rate that is always allowed for a format rule."""
    max_length: int = 40
    """Maximum number of characters of a listed value or a shape."""
    min_shape_fraction: float = fraction_field(0.04)
    """Fraction of cells from which a shape is valid. A value is valid from half of it."""
    max_listed_values: int = 8
    """Maximum number of values in an `in` rule."""
    min_list_coverage: float = fraction_field(0.8)
    """Minimum fraction of cells that the `max_listed_values` most frequent values cover."""
    min_listed_count: int = 5
    """Minimum number of occurrences of a listed value."""
    min_listed_fraction: float = fraction_field(0.002)
    """Minimum fraction of cells that hold each listed value."""
    max_unlisted_count: int = non_negative_field(2)
    """Maximum number of occurrences of a valid value that an `in` rule omits."""
    max_unlisted_fraction: float = non_negative_field(0.005)
    """Maximum fraction of cells with a valid value that an `in` rule omits."""
    max_shapes: int = 3
    """Maximum number of shapes in a `matches` rule."""
    max_pattern_chance_agreement: float = fraction_field(0.5)
    """Maximum chance agreement of a text column with a `matches` rule."""


@dataclass
class OrderHyperparameters:
    """Search for bounds, trends and non-overlapping intervals."""

    bound_sample_rows: int = 2000
    """Number of rows on which bounds within a row are screened."""
    max_columns: int = 60
    """Maximum number of number and date columns searched for orders."""
    max_contexts: int = non_negative_field(150)
    """Maximum number of column sets within whose groups orders are searched."""
    max_verified_trends: int = 60
    """Maximum number of candidate trends verified on the whole table."""
    max_serial_fraction: float = fraction_field(0.9)
    """Fraction of consecutive numbers above which a column counts as a row counter."""
    min_chance_ratio: int = 10
    """Minimum number of violations expected by chance, per observed violation."""
    min_context_ratio: int = 5
    """Minimum number of violations expected in a more general context, per observed violation."""
    min_strict_ratio: int = 4
    """Minimum number of rows that satisfy a bound strictly, per exception."""
    discordance_factor: int = 2
    """Fraction of discordant pairs allowed for a trend, relative to the exception rate."""
    inversion_factor: int = 3
    """Inversion rate allowed for a trend, relative to the exception rate."""
    trend_support_divisor: int = 20
    """At least 1/n of the rows or pairs must be informative for a trend."""
    min_trend_values: int = 12
    """Minimum number of values in a trend, beyond the two most frequent of each group."""


@dataclass
class FormulaHyperparameters:
    """Search for sums and products."""

    sample_rows: int = 200
    """Number of rows on which formulas are screened."""
    max_columns: int = 30
    """Maximum number of number columns searched for formulas."""
    min_match_fraction: float = fraction_field(0.7)
    """Minimum fraction of the informative sampled rows that satisfy a formula."""
    support_divisor: int = 10
    """At least 1/n of all sampled rows must satisfy a formula."""
    exception_factor: float = 1.5
    """Exception rate allowed for a formula on three cells, relative to a rule on two."""


@dataclass
class ImplicationHyperparameters:
    """Search for implications between the cells of a row."""

    min_evidence: float = 20.0
    """Minimum evidence in nats against an implication holding by chance."""
    min_chance_ratio: int = 10
    """Minimum overall failure rate of a consequence, relative to that under its condition."""
    sample_cells: int = 4_000_000
    """Budget of sampled rows times cell tests for screening implications."""
    min_sample_rows: int = 1000
    """Minimum number of rows on which implications are screened."""
    min_chance_agreement: float = fraction_field(0.1)
    """Minimum chance agreement of a column whose values appear in implications."""


@dataclass
class NetworkHyperparameters:
    """Structure learning of the Bayesian network."""

    sample_rows: int = 10_000
    """Number of rows on which the network's families (a column and its parents) are scored."""
    max_unbinned_values: int = 40
    """Number of distinct values above which a number or date column is binned."""
    bin_count: int = 8
    """Number of quantile bins per binned column."""
    max_distinct_fraction: float = fraction_field(0.9)
    """Number of states per row from which a column is excluded from the network."""
    max_candidate_parents: int = 16
    """Maximum number of candidate parents that AutoFD proposes per column."""
    min_candidate_parents: int = 3
    """Minimum number of candidate parents per column, even beyond the budget."""
    candidate_parent_budget: int = 600
    """Budget of candidate parents, summed over all columns."""
    max_parents: int = 4
    """Maximum number of parents per column."""
    max_scored_families: int = 12_000
    """Number of scored families after which the search stops with the best network."""
    restart_count: int = non_negative_field(40)
    """Number of restarts from a perturbation of the best column order."""
    perturbation_radius: int = 2
    """A restart shuffles the columns within this many families of one column."""
    min_move_gain: float = 0.01
    """Gain in nats above which moving a column requeues its candidate parents."""
    min_ordering_edge_weight: float = non_negative_field(1e-3)
    """Minimum absolute weight of an AutoFD edge that constrains the initial column order."""


@dataclass
class RankingHyperparameters:
    """Ranking score of each kind of rule. The field names are the values of `MinedRule.kind`."""

    formula: float = non_negative_field(1.0)
    """Ranking score of a formula with full support and no exceptions."""
    dependency: float = non_negative_field(1.0)
    """Ranking score of a dependency with full support and no exceptions."""
    inclusion: float = non_negative_field(1.5)
    """Ranking score of a foreign key with full support and no exceptions."""
    temporal: float = non_negative_field(1.0)
    """Ranking score of a temporal dependency with full support and no exceptions."""
    matching: float = non_negative_field(0.6)
    """Ranking score of a matching dependency with full support and no exceptions."""
    order: float = non_negative_field(0.95)
    """Ranking score of an order rule with full support and no exceptions."""
    key: float = non_negative_field(0.9)
    """Ranking score of a key with full support and no exceptions."""
    conditional: float = non_negative_field(0.9)
    """Ranking score of a conditional dependency with full support and no exceptions."""
    implication: float = non_negative_field(0.5)
    """Ranking score of an implication with full support and no exceptions."""
    format: float = non_negative_field(0.45)
    """Ranking score of a format rule with full support and no exceptions."""


@dataclass
class MiningHyperparameters:
    """The hyperparameters that only `holo discover` uses."""

    min_support_fraction: float = fraction_field(0.1)
    """Minimum fraction of rows that test a rule."""
    min_support_rows: int = 20
    """Minimum number of rows that test a rule."""
    max_sampled_pairs: int = 4000
    """Maximum number of row pairs sampled per column set."""
    min_non_integer_fraction: float = fraction_field(0.5)
    """Minimum fraction of a continuous column's distinct values that are not integers."""
    max_noise_rate: float = fraction_field(0.05)
    """Maximum exception rate that noise justifies. Above it, an order resembles a correlation."""
    autofd: AutoFDHyperparameters = field(default_factory=AutoFDHyperparameters)
    lattice: LatticeHyperparameters = field(default_factory=LatticeHyperparameters)
    typos: TypoHyperparameters = field(default_factory=TypoHyperparameters)
    dependencies: DependencyHyperparameters = field(default_factory=DependencyHyperparameters)
    predictors: PredictorHyperparameters = field(default_factory=PredictorHyperparameters)
    keys: KeyHyperparameters = field(default_factory=KeyHyperparameters)
    formats: FormatHyperparameters = field(default_factory=FormatHyperparameters)
    orders: OrderHyperparameters = field(default_factory=OrderHyperparameters)
    formulas: FormulaHyperparameters = field(default_factory=FormulaHyperparameters)
    implications: ImplicationHyperparameters = field(default_factory=ImplicationHyperparameters)
    foreign_keys: ForeignKeyHyperparameters = field(default_factory=ForeignKeyHyperparameters)
    histories: HistoryHyperparameters = field(default_factory=HistoryHyperparameters)
    matching: MatchingDependencyHyperparameters = field(default_factory=MatchingDependencyHyperparameters)
    network: NetworkHyperparameters = field(default_factory=NetworkHyperparameters)
    ranking: RankingHyperparameters = field(default_factory=RankingHyperparameters)
