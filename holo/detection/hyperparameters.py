"""The hyperparameters of error detection, and of the selection of rows to label."""

from dataclasses import dataclass, field

from holo.settings import fraction_field, non_negative_field


@dataclass
class OutlierHyperparameters:
    max_rare_fraction: float = fraction_field(0.01)
    """Fraction of a column below which a histogram bin or a mixture component is rare."""
    min_common_fraction: float = fraction_field(0.05)
    """Fraction of a column from which a histogram bin is common."""
    min_peaked_fraction: float = fraction_field(0.9)
    """Fraction of a column in common bins from which its histogram is peaked."""
    max_z_score: float = 4.0
    """Absolute z-score above which the `gaussian` detector flags a value."""
    mixture_component_count: int = 3
    """Number of Gaussians in each column's mixture."""
    mixture_iteration_count: int = 12
    """Number of EM iterations that fit the mixtures."""
    min_component_deviation: float = 0.1
    """Minimum standard deviation of a mixture component, in standardized units."""
    min_mixture_density: float = 2e-3
    """Density, in standardized units, below which the `mixture` detector flags a value."""
    min_dominant_spelling_ratio: float = 2.0
    """Count ratio from which a value is a variant of a spelling with the same fingerprint."""
    max_spelling_distance: float = fraction_field(0.25)
    """Maximum normalized edit distance from a value to a spelling variant of it."""
    min_spelling_log_ratio: int = non_negative_field(2)
    """Log frequency ratio of a similar value above which the `spelling` detector flags a value."""


@dataclass
class AugmentationHyperparameters:
    sampled_row_count: int = 3000
    """Number of rows sampled, with replacement, to receive synthetic errors."""
    max_corrupted_fraction: float = fraction_field(0.5)
    """Maximum fraction of a column's sampled cells that receive a synthetic error."""
    placeholder_pool_size: int = 20
    """Approximate number of missing-value texts per column from which synthetic errors are sampled."""
    max_correct_p_error: float = fraction_field(0.1)
    """The `p_error` below which a cell can serve as a correct training example."""
    min_confident_p_error: float = fraction_field(0.9)
    """The `p_error` from which a cell counts as a confirmed error."""
    false_positive_count: int = 5
    """Number of confirmed errors per column that are assumed to be false positives."""
    undetected_rate_factor: float = non_negative_field(0.4)
    """Error rate of the cells that no context verifies, relative to that of the other cells."""


@dataclass
class ClassifierHyperparameters:
    max_feature_magnitude: int = 8
    """Absolute value to which the classifier's features are clamped."""
    weight_decay: float = non_negative_field(2e-4)
    """L2 penalty on the classifier's bigram and column embeddings."""
    label_weight: float = 5.0
    """Sample weight of a label, relative to a synthetic example."""
    min_training_rows: int = 30
    """Minimum number of rows for which a classifier is trained."""
    learning_rate: float = 0.04
    """Learning rate of the classifier's optimizer."""
    batch_size: int = 1500
    """Maximum number of examples per optimizer step."""


@dataclass
class CalibrationHyperparameters:
    first_bin_size: int = 6
    """Number of table cells in the calibration bin with the highest logits."""
    bin_growth_factor: float = 1.6
    """Ratio between the ranks of consecutive calibration bin edges."""
    max_probability: float = fraction_field(0.95)
    """Upper bound of a calibrated error probability."""
    prior_label_count: float = 4.0
    """Weight, in labels, of a calibration bin's estimate from synthetic errors."""


@dataclass
class DetectionHyperparameters:
    conflict_threshold: float = fraction_field(0.5)
    """Disagreeing fraction of a group above which a cell violates a discovered dependency."""
    max_duplicate_fraction: float = fraction_field(0.02)
    """Fraction of a column from which a value is too frequent to be a copy of another cell in its row."""
    min_reported_probability: float = fraction_field(0.2)
    """Minimum error probability at which the classifier or a custom detector affects `p_error`."""
    precision_prior_label_count: float = 2.0
    """For `ordered`, the weight in labels of the posterior's estimate of a detector's precision."""
    outliers: OutlierHyperparameters = field(default_factory=OutlierHyperparameters)
    """The column profiles and the built-in outlier detectors."""
    augmentation: AugmentationHyperparameters = field(default_factory=AugmentationHyperparameters)
    """The synthetic errors on which the classifier is trained and calibrated."""
    classifier: ClassifierHyperparameters = field(default_factory=ClassifierHyperparameters)
    """The classifier's inputs and training."""
    calibration: CalibrationHyperparameters = field(default_factory=CalibrationHyperparameters)
    """The mapping from the classifier's logits to probabilities."""


@dataclass
class QuestionHyperparameters:
    confirmation_uncertainty: float = non_negative_field(0.03)
    """Uncertainty assigned to a cell that is confidently predicted to be wrong."""
    random_error_weight: float = non_negative_field(0.3)
    """Weight of a predicted random error, whose label rarely generalizes."""
    rewrite_weight: int = non_negative_field(2)
    """Weight of a prediction that comes from a learned rewrite."""
    entity_weight: int = non_negative_field(4)
    """Weight of a prediction that comes from the source model."""
    entity_exponent: int = 3
    """Exponent on the uncertainty of a prediction that comes from the source model."""
    max_correction_uncertainty: float = non_negative_field(0.1)
    """Upper bound of the uncertainty about the true value of a certain error."""
    suggestion_bin_count: int = 8
    """Number of `p_suggestion` bins that separate the error patterns of one rewrite."""
    irregular_punctuation_uncertainty: float = non_negative_field(0.5)
    """Uncertainty of a doubled, leading, trailing or non-ASCII run of punctuation."""
    regular_punctuation_uncertainty: float = non_negative_field(0.01)
    """Uncertainty of a regular run of punctuation that occurs in a minority of its column."""
    rare_shape_uncertainty: float = non_negative_field(0.03)
    """Uncertainty of a value with a rare character pattern."""
    type_error_factor: int = non_negative_field(5)
    """Uncertainty of an unparsed value, relative to a value with a rare character pattern."""
    blank_uncertainty: float = non_negative_field(0.05)
    """Uncertainty of an empty value."""
    placeholder_factor: int = non_negative_field(3)
    """Uncertainty of a placeholder such as `N/A`, relative to an empty value."""
    duplicate_uncertainty: float = non_negative_field(0.3)
    """Uncertainty of a value that another cell of its row repeats."""
    spelling_variant_uncertainty: float = non_negative_field(0.15)
    """Uncertainty of a repeated variant of a more frequent spelling."""
    split_group_uncertainty: float = non_negative_field(0.4)
    """Upper bound of the uncertainty of a minority value in a context group."""
    purity_exponent: int = non_negative_field(3)
    """Exponent on a context's purity, in the uncertainty of a minority value."""
    group_size_exponent: int = non_negative_field(8)
    """Exponent on the fraction of rows outside the group, in the uncertainty of a minority value."""
    min_split_context_purity: float = fraction_field(0.6)
    """Group purity above which a context is searched for minority values."""
    max_split_contexts: int = non_negative_field(3)
    """Number of single-column contexts per column that are searched for minority values."""
    explained_discount: float = fraction_field(0.9)
    """Fraction of an anomaly's uncertainty that is removed if its `p_error` is 1."""
    max_minority_fraction: float = fraction_field(0.3)
    """Fraction of a column from which a run of punctuation or a repeated cell is normal."""
    max_candidate_rows: int = 60_000
    """Expected size of the row sample from which the rows to label are selected."""
    normalization_weight: float = 1.0
    """Weight of the probability that normalization decides a value wrongly."""
    pattern_size_exponent: float = 0.6
    """Exponent that converts an error pattern's total uncertainty to its utility."""
    labelled_decay: float = fraction_field(0.15)
    """Factor on an error pattern's utility for each label of it."""
    cross_column_decay: float = fraction_field(0.7)
    """Factor on an error pattern's utility for each label of the same pattern in any column."""
    max_cross_column_labels: int = non_negative_field(3)
    """Maximum number of existing labels to which `cross_column_decay` applies."""
    min_highlight_ratio: float = fraction_field(0.2)
    """Fraction of its row's largest gain above which a cell is highlighted."""
