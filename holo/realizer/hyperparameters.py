"""The hyperparameters of the model of errors."""

from dataclasses import dataclass, field

from holo.settings import fraction_field, non_negative_field, signed_field


@dataclass
class ErrorHyperparameters:
    min_rate: float = fraction_field(1e-7)
    """Rate of unrelated values that is added so that every rule violation has an explanation."""
    max_restored_count: int = 2
    """Character substitutions are undone only in values that are this rare."""
    case_variant_count: int = 3
    """Number of equally likely changes of letter case or spacing."""
    attached_character_probability: float = fraction_field(1 / 25)
    """Probability of each character of attached text."""
    extension_variant_count: int = 8
    """Number of equally likely lengths and sides of attached text."""
    truncation_probability: float = fraction_field(0.5)
    """Probability that a partial value is truncated rather than extended."""
    default_scale_exponent: int = 3
    """Power of ten of a sampled unit error in a column without a scale rewrite."""
    digit_typo_fraction: float = fraction_field(0.3)
    """Fraction of the digits that a sampled digit typo replaces."""
    random_text_fraction: float = fraction_field(0.7)
    """Fraction of the letters and digits that sampled random text replaces."""
    max_unanchored_missing_ratio: float = 1.5
    """Maximum ratio of an unanchored column's missing rate to the anchored columns' median."""
    missing_rate_margin: float = non_negative_field(1.15)
    """A sampled rate within this factor of the expected one counts as equal."""
    initial_error_rate: float = fraction_field(0.003)
    """Initial error rate of each error type in each column, before EM."""
    case_variant_prob: float = fraction_field(1 / 3)
    """Probability of one particular change of letter case or spacing in a valid value."""


@dataclass
class ColumnSwapHyperparameters:
    min_count_ratio: int = 3
    """A text belongs to another column if it is this many times as frequent there."""
    min_swapped_rows: int = 4
    """Minimum number of rows in which a pair of columns is swapped."""
    max_misplaced_fraction: float = fraction_field(0.25)
    """Maximum fraction of a column's cells; above it, the columns merely share a domain."""
    min_mutual_fraction: float = fraction_field(0.3)
    """Minimum fraction of a column's misplaced cells that the partner column reciprocates."""
    min_distinct_values: int = 20
    """Minimum number of distinct values of a column that can be swapped."""


@dataclass
class RateHyperparameters:
    prior_error_count: float = 0.3
    """Pseudo-count of errors of each type in each column."""
    pooling_cell_count: int = 100
    """Pseudo-count of cells that shrinks a column's rate toward the table's."""
    min_confidence: float = fraction_field(0.8)
    """Minimum probability of a confident prediction."""
    min_context_odds: int = 2
    """Minimum odds of a confident prediction in its best context alone."""
    min_confident_cells: int = 30
    """Confidently predicted cells that a column needs for its rates to be measurable."""
    max_chance_agreement: float = fraction_field(0.25)
    """Maximum mean column frequency of the predictions in a predictable column."""
    min_confident_fraction: float = fraction_field(0.6)
    """Minimum fraction of confidently predicted cells in a predictable column."""
    max_uncorroborated_rate: float = fraction_field(0.02)
    """Maximum rate of a measured error type, if the table shows no other errors."""
    determinant_rate_bonus: int = non_negative_field(4)
    """Further multiples of `max_uncorroborated_rate` for a column that determines another."""
    corroboration_factor: int = 3
    """Multiple of the rate of corroborating errors that is added to the bound of a rate."""
    min_substitution_anchors: int = 3
    """Anchored columns that are needed for their median substitution rate to corroborate."""
    max_unanchored_rate_ratio: int = 3
    """Maximum ratio of an unanchored column's rate to the mean of the anchored columns."""
    known_exception_factor: int = 2
    """Ratio of the rate of valid exceptions with known values to the excess substitution rate."""
    errors_per_near_error: int = 3
    """One in this many errors yields a number near the true one."""
    overwrite_standard_errors: int = 2
    """Standard errors by which an overwriting value's error count must exceed its expectation."""
    overwrite_count_margin: int = non_negative_field(2)
    """Errors that an overwriting value needs in addition to `overwrite_standard_errors`."""
    min_overwritten_values: int = 4
    """Number of distinct predictions that an overwriting value must contradict."""
    min_overwritten_fraction: float = fraction_field(0.9)
    """Column fraction covered by contradicted predictions that replaces `min_overwritten_values`."""
    min_mismatch_fraction: float = fraction_field(0.8)
    """Fraction of a value's cells that must be mismatches to accept it as overwriting on its own."""


@dataclass(unsafe_hash=True)  # part of the cache key of `synthesize_programs`
class EnumerationHyperparameters:
    combinations_per_template: int = 50
    """Segment combinations that are searched for each template."""
    max_templates: int = 40
    """Maximum number of templates for one example."""
    max_example_length: int = 2000
    """Maximum length of a text from which programs are synthesised."""
    digit_template_log_odds: float = signed_field(3.0)
    """Prior log odds of regrouping digits."""
    reformatting_log_odds: float = signed_field(1.5)
    """Prior log odds shared by the templates that change punctuation."""
    systematic_log_odds: float = signed_field(2.0)
    """Prior log odds from which a text that a program changes is evidently wrong."""
    redundant_constant_penalty: int = non_negative_field(3)
    """Log odds that a constant mapping loses if a systematic program fits the example."""
    null_normalization_log_odds: float = signed_field(3.5)
    """Prior log odds of mapping one placeholder to another."""
    zero_fill_log_odds: float = signed_field(0.5)
    """Prior log odds of mapping a placeholder to 0."""
    value_fill_log_odds: float = signed_field(-3.5)
    """Prior log odds of mapping a placeholder to any other value."""
    spelling_variant_log_odds: float = signed_field(1.0)
    """Prior log odds of mapping a text to a spelling variant."""
    unrelated_constant_log_odds: float = signed_field(-4.5)
    """Prior log odds of mapping a text to an unrelated one."""
    min_variant_similarity: float = fraction_field(0.75)
    """Minimum normalised Levenshtein similarity of spelling variants."""
    max_edit_spans: int = 6
    """Maximum number of edited spans of an example for them to be replaced separately."""
    max_edit_length: int = 30
    """Maximum length of a replaced or inserted substring."""
    alphanumeric_edit_log_odds: float = signed_field(-3.0)
    """Base prior log odds of replacing letters or digits."""
    repeated_symbol_log_odds: float = signed_field(4.0)
    """Prior log odds of collapsing a repeated symbol."""
    word_affix_log_odds: float = signed_field(0.5)
    """Minimum prior log odds of changing letters that adjoin a word at either end."""
    affix_log_odds: float = signed_field(2.0)
    """Minimum prior log odds of changing any other prefix or suffix."""
    arbitrary_scale_log_odds: float = signed_field(-4.0)
    """Prior log odds of a factor that is not a power of ten."""


@dataclass
class RewriteHyperparameters:
    max_examples: int = 40
    """Distinct examples per column from which programs are synthesised."""
    example_rank_bonus: int = non_negative_field(3)
    """Log odds per example when candidate programs are ranked."""
    max_programs: int = 120
    """Maximum number of candidate programs per column."""
    min_frequent_count: int = 5
    """Count from which a value is frequent."""
    max_rare_shape_fraction: float = fraction_field(0.1)
    """A value's shape is rare if less than this fraction of the other cells have it."""
    rare_shape_log_odds: float = signed_field(2.2)
    """Prior log odds that a frequent value with a rare shape is invalid."""
    common_shape_log_odds: float = signed_field(-2.0)
    """Prior log odds that a frequent value with a common shape is invalid."""
    max_chance_agreement: float = fraction_field(0.02)
    """Maximum chance agreement of two columns for equal cells to suggest a copy."""
    copied_cell_log_odds: float = signed_field(2.0)
    """Prior log odds that a cell which equals another cell of its row is wrong."""
    rarer_output_ratio: int = 3
    """Input count over output count, above which the output is rarer."""
    rarer_output_log_odds: float = signed_field(1.5)
    """Log odds added to a constant mapping to a rarer value."""
    distinctness_penalty: float = non_negative_field(6.0)
    """Log odds that a constant mapping loses if all values are distinct."""
    widespread_ratio: int = 3
    """Ratio of a value's count to its labelled cells above which it is widespread."""
    min_group_matches: int = 3
    """Rows of a group that must have the wrong value for a correction within that group."""
    min_determinant_purity: float = fraction_field(0.5)
    """Minimum purity of a column whose groups may restrict a correction."""
    min_valid_group_fraction: float = fraction_field(0.67)
    """A labelled value with this fraction of its and its label's rows in another group is valid there."""
    min_group_coverage: float = fraction_field(0.8)
    """Fraction of a group's rows that must hold the labelled value or its label, for it to be a condition."""
    min_group_output_ratio: float = 0.1
    """Minimum ratio of a group's rows with the label to those with the wrong value."""
    min_random_error_prob: float = fraction_field(0.004)
    """Minimum probability that random errors explain a conflicting group."""
    group_error_odds: float = 0.12
    """Prior odds that all rows with one value in a conflicting group are wrong."""
    purity_exponent: int = 3
    """Exponent of the group purity in the prior odds of a correction within a group."""
    max_extracted_frequency: float = fraction_field(0.3)
    """Maximum column frequency of a label that is extracted from another cell."""
    word_extraction_log_odds: float = signed_field(1.5)
    """Prior log odds of extracting one word of another cell."""
    short_label_penalty: int = non_negative_field(2)
    """Log odds that the extraction of one character loses."""
    determinant_sample_size: int = 50_000
    """Rows on which group purity is measured."""
    min_labels_per_row: int = 3
    """A row with fewer labels has isolated labels, which are not a random sample."""
    max_labelled_cells: int = 1000
    """Maximum number of labelled cells per column, at most half wrong and half correct."""
    unlabelled_sample_size: int = 3000
    """Number of unlabelled rows on which programs are evaluated."""
    max_rewrites: int = 12
    """Maximum number of correction rewrites per column, and of detection rewrites."""
    max_hypotheses: int = 16
    """Maximum number of hypotheses per rewrite."""
    transfer_log_odds: float = signed_field(-1.7)
    """Log odds added to a program's prior when it is tried in another column."""
    min_transfer_probability: float = fraction_field(0.5)
    """Minimum probability of a rewrite whose program is tried in other columns."""
    min_frequency_ratio: int = 3
    """Ratio of counts from which a program's output or its shape is more frequent than the input."""
    apply_threshold: float = fraction_field(0.8)
    """Probability from which a correction is applied before the model reads the table."""


@dataclass
class HypothesisHyperparameters:
    max_unverified_log_odds: float = signed_field(-2.0)
    """Maximum log odds of hypotheses that only further labels could confirm."""
    max_known_outputs: int = 3
    """Maximum number of unlabelled values that each add `known_output_log_odds`."""
    known_output_log_odds: float = signed_field(1.5)
    """Log odds added for each unlabelled value that a program maps to a known value."""
    max_conditions: int = 40
    """Maximum number of conditions for one program."""
    max_shape_conditions: int = 3
    """Maximum number of shape conditions for one program."""
    max_digit_runs: int = 4
    """Maximum number of digit runs in a shape for each run to get threshold conditions."""
    max_bounds: int = 6
    """Maximum number of threshold conditions in each direction."""
    max_log_odds_gap: int = 5
    """Maximum difference in log odds between a retained hypothesis and the best one."""
    min_log_odds: float = signed_field(-6.0)
    """Minimum log odds of a retained hypothesis."""
    conjunction_log_prior: float = signed_field(-1.0)
    """Log prior added for combining two conditions."""
    max_specificity_examples: int = 4
    """Maximum number of examples after the first that support a narrow condition."""
    specificity_weight: float = 0.7
    """Weight of the evidence that all examples satisfy a narrow condition."""
    coverage_penalty: float = non_negative_field(3.0)
    """Log odds lost by a hypothesis that changes the whole column."""
    repeat_discount_exponent: float = signed_field(-0.25)
    """Each of n equal typos has the weight n^this."""
    partial_example_weight: float = 0.6
    """Weight of an example that the program corrects only in part."""
    chance_error_prob: float = fraction_field(0.15)
    """Probability that a labelled cell is wrong; users tend to label suspect rows."""
    chance_match_prob: float = fraction_field(0.03)
    """Probability that a label equals a program's output by chance."""
    frequent_output_log_prior: float = signed_field(-2.5)
    """Log prior of the condition that the output is a more frequent value."""
    frequent_shape_log_prior: float = signed_field(-3.0)
    """Log prior of the condition that the output has a more frequent shape."""
    valid_output_log_prior: float = signed_field(-2.5)
    """Log prior of the condition that the output is a valid number or date."""
    input_shape_log_prior: float = signed_field(-3.5)
    """Log prior of the condition that the input has a given shape."""
    blank_cell_log_prior: float = signed_field(-4.5)
    """Log prior of the condition that another cell of the row is blank."""
    equal_cell_log_prior: float = signed_field(-7.0)
    """Log prior of the condition that another cell of the row has a given value."""
    bound_log_prior: float = signed_field(-3.5)
    """Log prior of the condition that a number is below or above a bound."""


@dataclass
class TypoHyperparameters:
    prior_symbol_prob: float = fraction_field(0.004)
    """Prior probability of each class of added characters besides digits, letters and spaces."""
    prior_typo_count: float = 6.0
    """Pseudo-count of the parent distribution at each level of smoothing."""
    prior_character_count: float = 12.0
    """Pseudo-count of the parent distribution when smoothing the added characters."""
    repeat_prob: float = fraction_field(0.1)
    """Probability that a further added character repeats the previous one."""
    extra_edit_penalty: float = non_negative_field(0.3)
    """Penalty in nats for the type of each edit after the first."""
    unlisted_character_penalty: int = non_negative_field(3)
    """Penalty in nats for each added character that the comparison does not list."""
    min_substitution_prob: float = fraction_field(0.15)
    """Minimum probability of an added character, for it to be a recurrent substitution."""
    max_substitution_frequency: float = fraction_field(0.03)
    """Maximum frequency of a recurrently substituted character in the column's valid values."""
    replacement_alphabet_size: int = 30
    """Number of frequent characters that are tried as the original of a substituted character."""
    max_corrections: int = 3
    """Number of corrections of a character substitution that are proposed for each text."""


@dataclass
class UnitHyperparameters:
    min_affected_values: int = 5
    """Distinct values that a rewrite must affect."""
    max_scaled_fraction: float = fraction_field(0.2)
    """Maximum fraction of a column's numbers in one cluster with a wrong scale."""
    max_symbol_fraction: float = fraction_field(0.4)
    """Maximum fraction of a column's numbers with a wrong unit symbol."""
    min_log10_gap: float = 0.45
    """Minimum log10 gap between a cluster with a wrong scale and the column's main range."""
    log10_margin: float = non_negative_field(0.1)
    """Widens the range of a scale rewrite at both ends."""
    min_cluster_coverage: float = fraction_field(0.8)
    """Fraction of a cluster that must be in the main range after rescaling."""
    min_abs_exponent: int = 2
    """Minimum absolute power of ten of a scale rewrite."""
    median_rank_tolerance: float = 0.1
    """Allowed distance of the affected numbers' median from the quantile 0.5."""
    median_rank_noise: float = 0.75
    """Coefficient of 1 / sqrt(sample size) that is added to `median_rank_tolerance`."""
    max_evidence_per_cell: float = 0.1
    """Maximum nats per affected cell with which another column may predict a unit error."""


@dataclass
class RealizerHyperparameters:
    errors: ErrorHyperparameters = field(default_factory=ErrorHyperparameters)
    """Likelihoods and sampling of the built-in error types."""
    column_swaps: ColumnSwapHyperparameters = field(default_factory=ColumnSwapHyperparameters)
    """Detection of pairs of columns whose values are swapped."""
    rates: RateHyperparameters = field(default_factory=RateHyperparameters)
    """Estimation of the error rates."""
    enumeration: EnumerationHyperparameters = field(default_factory=EnumerationHyperparameters)
    """Enumeration of the programs that fit one labelled example, and their priors."""
    rewrites: RewriteHyperparameters = field(default_factory=RewriteHyperparameters)
    """Learning of rewrites from labels, and their application."""
    hypotheses: HypothesisHyperparameters = field(default_factory=HypothesisHyperparameters)
    """Scoring of a program and its conditions on the labelled cells."""
    typos: TypoHyperparameters = field(default_factory=TypoHyperparameters)
    """The typo model."""
    units: UnitHyperparameters = field(default_factory=UnitHyperparameters)
    """Detection of numbers with a wrong scale or unit symbol."""
