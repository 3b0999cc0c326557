"""The hyperparameters of the model of clean values."""

from dataclasses import dataclass, field

from holo.settings import fraction_field, non_negative_field, signed_field


@dataclass
class CharacterHyperparameters:
    max_scored_length: int = 120
    """Number of leading characters of a text that are scored."""
    random_text_weight: float = 0.01
    """Fraction of valid new values that look like random text."""
    typical_character_prob: float = fraction_field(0.08)
    """Probability of a character whose context has no typo."""
    base_class_prob: float = fraction_field(1 / 40)
    """Probability of a character class without context."""
    uniform_character_prob: float = fraction_field(1 / 60)
    """Probability of each character of uniformly random text."""
    unigram_base_class_prob: float = fraction_field(0.2)
    """Probability of a character class in the base distribution of the unigrams."""
    max_training_values_per_column: int = 2500
    """Maximum number of distinct values per column that train the character model."""


@dataclass
class PurityHyperparameters:
    min_group_size: int = 5
    """Minimum number of rows of a group whose purity is measured."""
    purity_threshold: float = fraction_field(0.95)
    """Fraction of a pure group's rows that have its most frequent value."""
    min_purity_groups: int = 4
    """Groups of `min_group_size` rows that are needed to measure purity."""


@dataclass
class ContextHyperparameters:
    max_abs_log_lift: float = 12.0
    """Upper bound of the absolute log lift of one context."""
    information_gain_exponent: int = 3
    """Exponent of a context's information gain in its weight."""


@dataclass
class MissingnessHyperparameters:
    selection_sample_size: int = 20_000
    """Rows on which predictors are scored."""
    selection_penalty: int = non_negative_field(3)
    """Nats that a predictor must gain, in addition to log(token count)."""
    dominant_fraction: float = fraction_field(0.9)
    """Fraction of a column's cells, above which a trait is typical of the column."""
    symbol_column_fraction: float = fraction_field(0.5)
    """Fraction of cells without letters or digits, above which such values are valid."""
    min_placeholder_count: int = 5
    """Minimum count of a placeholder that is not a known word for a missing value."""
    min_placeholder_fraction: float = fraction_field(0.002)
    """Minimum column frequency of a placeholder that is not a known word for a missing value."""
    min_sentinel_count: int = 2
    """Minimum count of a numeric sentinel, such as 9999."""
    min_other_numbers: int = 5
    """Distinct other numbers that a column needs for a sentinel to count as out of range."""


@dataclass
class NumericHyperparameters:
    min_continuous_values: int = 20
    """A column with fewer distinct numbers is only categorical."""
    bin_count: int = 12
    """Quantile bins of a continuous column."""
    min_fractional_rate: float = fraction_field(0.1)
    """Fraction of non-integer cells above which a column holds amounts."""
    max_additive_models: int = 24
    """Maximum number of additive models per table."""
    max_terms: int = 3
    """Maximum number of terms per additive model."""
    min_training_rows: int = 100
    """Minimum number of training rows of an additive model."""
    min_term_gain: float = 0.04
    """Fraction of the residual variance that a new term must explain."""
    selection_sample_size: int = 20_000
    """Rows on which terms are selected."""
    selection_shrinkage: float = 1.0
    """Pseudo-count of the group means during term selection."""
    backfitting_iterations: int = 10
    """Number of backfitting passes over the terms of an additive model."""
    initial_residual_variance: float = 0.5
    """Residual variance at the start of backfitting."""
    min_residual_variance: float = 0.02
    """Lower bound of the residual variance of normal scores, whose total variance is 1."""
    min_effect_variance: float = 1e-3
    """Lower bound of a term's effect variance, which limits its shrinkage."""
    max_squared_residual: int = 9
    """Upper bound of a squared residual, in residual variances."""
    min_log_lift: float = signed_field(-6.0)
    """Lower bound of an additive model's log lift, as some valid rows do not follow the model."""
    degrees_of_freedom: float = 8.0
    """Degrees of freedom of the Student's t distribution of the residuals."""


@dataclass
class OptimizerHyperparameters:
    first_moment_decay: float = fraction_field(0.8)
    """Decay rate of Adam's first moment estimate (beta 1); must be below 1."""
    second_moment_decay: float = fraction_field(0.95)
    """Decay rate of Adam's second moment estimate (beta 2); must be below 1."""
    final_learning_rate_factor: float = 0.05
    """Ratio of the last learning rate to the first."""


@dataclass
class SubstringHyperparameters:
    substring_sample_size: int = 200
    """Rows that are searched for substring dependencies."""
    min_substring_rows: int = 20
    """Minimum number of sampled rows in which both columns are present."""
    max_substring_dependencies: int = 24
    """Maximum number of substring dependencies per table."""
    min_containment_rate: float = fraction_field(0.85)
    """Minimum fraction of rows in which one value properly contains the other."""
    max_chance_containment_rate: float = fraction_field(0.3)
    """Maximum containment rate between values of different rows."""
    violation_log_lift: float = signed_field(-60.0)
    """Log lift of a candidate that violates a substring dependency."""


@dataclass
class IntensionHyperparameters:
    characters: CharacterHyperparameters = field(default_factory=CharacterHyperparameters)
    """The character n-gram model of the values of a column."""
    purity: PurityHyperparameters = field(default_factory=PurityHyperparameters)
    """The purity of the groups that one column forms in another."""
    contexts: ContextHyperparameters = field(default_factory=ContextHyperparameters)
    """The evidence of a cell's contexts."""
    missingness: MissingnessHyperparameters = field(default_factory=MissingnessHyperparameters)
    """Detection of placeholders and prediction of missing cells."""
    numeric: NumericHyperparameters = field(default_factory=NumericHyperparameters)
    """Quantile bins and additive models of numeric columns."""
    optimizer: OptimizerHyperparameters = field(default_factory=OptimizerHyperparameters)
    """The Adam optimizer."""
    substrings: SubstringHyperparameters = field(default_factory=SubstringHyperparameters)
    """Dependencies in which the value of one column contains that of another."""
