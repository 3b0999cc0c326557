"""The settings and hyperparameters of normalization."""

from dataclasses import dataclass, field

from holo.settings import RunSettings, fraction_field, signed_field


@dataclass
class ClusterHyperparameters:
    case_log_odds: float = signed_field(5.0)
    """Prior log odds that two values are one if they differ only in letter case."""
    punctuation_log_odds: float = signed_field(3.0)
    """The same, if they differ only in accents, punctuation or spacing."""
    code_log_odds: float = signed_field(-9.0)
    """Added for two short codes that are both frequent."""
    max_code_ratio: float = fraction_field(0.2)
    """A code with more than this ratio of the other's cells is frequent."""
    minor_word_log_odds: float = signed_field(1.0)
    """Prior log odds for values that differ only in articles and prepositions."""
    inversion_log_odds: float = signed_field(2.0)
    """Prior log odds for the same words in another order, with a comma in one value."""
    word_order_log_odds: float = signed_field(-1.0)
    """Prior log odds for the same words in any other order."""
    legal_form_log_odds: float = signed_field(2.0)
    """Prior log odds for a name with and without a legal form or its own acronym."""
    suffix_log_odds: float = signed_field(-1.5)
    """Prior log odds for a name with and without other words at its end."""
    generic_suffix_log_odds: float = signed_field(0.0)
    """Prior log odds for a name with and without a final word such as `Group` or `City`."""
    narrowing_log_odds: float = signed_field(-1.5)
    """Added for each sign that more words name something narrower: a common base, a code, or many words."""
    prefix_log_odds: float = signed_field(-2.5)
    """Prior log odds for a name with and without other words at its start, and for a word and its start."""
    acronym_log_odds: float = signed_field(-1.5)
    """Prior log odds for an acronym, before the improbability of matching initials is added."""
    abbreviation_log_odds: float = signed_field(2.0)
    """Prior log odds for a name of several words, of which some are evidently shortened."""
    marked_word_log_odds: float = signed_field(1.5)
    """Prior log odds for one word and its shortening with a final dot or without vowels."""
    city_alias_log_odds: float = signed_field(-1.5)
    """Prior log odds for a city's main name and another of its listed names."""
    alias_similarity_weight: float = 3.0
    """Log odds added for a city's two names, per unit of their edit similarity."""
    unknown_word_log_odds: float = signed_field(1.0)
    """Prior log odds that an unknown word is a typo of a known word in another value."""
    both_unknown_log_odds: float = signed_field(-0.5)
    """The same, if word frequencies do not decide which spelling is right."""
    valid_word_log_odds: float = signed_field(-4.0)
    """The same, if both words are valid."""
    second_edit_log_odds: float = signed_field(-1.5)
    """Added for a typo of two edits."""
    typical_typo_length: int = 8
    """Length of a value at which its length is no evidence for or against a typo."""
    typo_length_weight: float = 1.5
    """Weight of the log length of a value in the log odds of a typo."""
    shared_name_log_odds: float = 2.0
    """Added to a doubtful relation if both values have an uncommon word that few other values have."""
    max_name_values: int = 6
    """Number of values in which such a word may occur."""
    max_name_frequency: float = fraction_field(1e-5)
    """Frequency in a language below which a word may be such a name."""
    quoted_log_odds: float = signed_field(-8.0)
    """Added if another cell of the row has the supposed typo too."""
    typical_count_ratio: float = 3.0
    """Ratio of two values' counts that is no evidence for or against a typo."""
    min_count_ratio: float = 1.5
    """Ratio of counts from which the more frequent word order or preposition is taken as right."""
    count_ratio_weight: float = 0.6
    """Weight of the log ratio of the counts."""
    max_count_term: float = 2.0
    """Bound of the log odds that the counts add."""
    max_context_support: float = 1.5
    """Bound of the log odds that agreeing rows add."""
    context_rate_weight: float = 2.0
    """Weight of the log ratio of a column's similar pairs that share a context to the expected number."""
    context_prior_pairs: int = 5
    """Pairs that are added to both numbers."""
    typical_variant_rate: float = fraction_field(0.02)
    """Fraction of a column's values with a certain variant, at which the prior log odds hold."""
    variant_rate_weight: int = 25
    """Number of values that the typical variant rate counts as."""
    max_clean_column_penalty: float = 2.5
    """Bound of the log odds that a column without certain variants subtracts."""
    max_dirty_column_bonus: float = 1.0
    """Bound of the log odds that a column with many certain variants adds."""
    typical_value_count: int = 60
    """In a column with fewer values, similar ones are less often chance, which adds log odds."""
    closed_vocabulary_cells: int = 20
    """Mean cells per value from which a column gets all of those log odds."""
    max_small_column_bonus: float = 1.5
    """Bound of those log odds."""
    singleton_log_odds: float = signed_field(-4.5)
    """Added in a column of unique values, and scaled by the squared fraction of unique cells."""
    max_singleton_fraction: float = fraction_field(0.8)
    """In a column with more unique cells, only values with equal spelling keys are compared."""
    min_name_singleton_fraction: float = fraction_field(0.1)
    """With more unique cells, a column may hold personal names, whose odd spellings are true."""
    min_city_fraction: float = fraction_field(0.5)
    """Fraction of the cells that must be known cities, for a column of cities."""
    min_city_count: int = 4
    """Minimum number of known cities in a column of cities."""
    max_name_words: int = 12
    """Maximum number of words in a name that another value extends."""
    max_compared_pairs: int = 4_000_000
    """Edit distances per column. Beyond it, values are compared with only the most frequent ones."""


@dataclass
class NormalizationHyperparameters:
    apply_threshold: float = fraction_field(0.8)
    """Probability from which the model reads the normalized value in place of the observed one."""
    lossless_probability: float = fraction_field(0.99)
    """Probability of a change that keeps all information, such as trimming."""
    converted_probability: float = fraction_field(0.95)
    """Probability of an unambiguous conversion, such as that of a unit or an alias."""
    invalid_probability: float = fraction_field(0.9)
    """Probability that a value is wrong if it fails the test of its column's type."""
    doubtful_probability: float = fraction_field(0.6)
    """Probability of a finding that has another plausible reading. It is flagged."""
    min_offered_probability: float = fraction_field(0.2)
    """Minimum probability of a line in `mappings.csv`."""
    min_convention_fraction: float = fraction_field(0.8)
    """Fraction of a column's cells that must follow a convention."""
    min_convention_values: int = 3
    """Number of values that must show a convention."""
    min_valid_fraction: float = fraction_field(0.9)
    """Fraction of a column's cells that must be of a type or domain, for the others to be flagged."""
    min_word_fraction: float = fraction_field(0.98)
    """Fraction of a column's cells that must have no digit, for a number to be flagged."""
    max_rare_fraction: float = fraction_field(0.01)
    """A value in a larger fraction of a text column is a category of its own."""
    min_indented_fraction: float = fraction_field(0.05)
    """Fraction of indented cells from which a column's leading whitespace is kept."""
    min_twin_ratio: float = fraction_field(0.6)
    """Minimum ratio of the observed to the expected number of values that recur in the column's case."""
    form_weight: float = 4.0
    """Factor on a spelling's count for each sign of good form, in the choice of a canonical value."""
    date_range_margin: float = 0.5
    """Fraction of a column's range of dates by which a bare day number may lie outside it."""
    unit_range_margin: float = 1.1
    """Factor by which converted values may exceed the range of the column's unit."""
    mark_range_margin: float = 10.0
    """Factor by which a number with other marks may exceed the column's range."""
    magnitude_range_margin: float = 100.0
    """Factor by which a number such as `1.6K` may exceed the column's range."""
    max_rounding_error: float = fraction_field(0.02)
    """Maximum relative error from rounding a converted value to the column's decimals."""
    min_range_values: int = 15
    """Distinct numbers that a column needs for its range to be known."""
    tail_fraction: float = fraction_field(0.03)
    """Fraction of the cells at each end of a column that is left out of its range."""
    min_zero_gap: float = 0.5
    """Distance of a placeholder 0 from the nearest value, in units of the column's lower half-range."""
    min_zero_spacings: float = 3.0
    """Distance of 0 from the nearest value in typical steps, if other placeholders share its rows."""
    max_chance_probability: float = fraction_field(1e-4)
    """Significance level at which the zeros of two columns share their rows."""
    min_sentinel_gap: float = 1.0
    """Distance of a placeholder such as 999 from the nearest value, in units of the half-range."""
    magnitude_exponent: float = 3.5
    """A number is flagged this many upper half-ranges above the median, on a logarithmic scale."""
    min_magnitude_ratio: float = 4.0
    """Minimum ratio of a flagged number to the top of the column's range."""
    min_domain_fraction: float = fraction_field(0.7)
    """Fraction of a column's cells that must be members of a domain."""
    min_domain_codes: int = 8
    """Distinct codes that show a domain in a column without any full name."""
    min_dominant_count: int = 10
    """Cells of a domain's member from which a near spelling is taken for it."""
    max_foreign_fraction: float = fraction_field(0.05)
    """A marker of missing values, or another form of identifier, in more of a column's cells is intended."""
    min_identifier_count: int = 8
    """Distinct values that a column of identifiers needs."""
    identifier_sample_size: int = 40
    """Values that are tested to recognize a column of identifiers."""
    min_word_frequency: float = fraction_field(1e-7)
    """Frequency in a language from which a word is valid."""
    common_word_frequency: float = fraction_field(2e-6)
    """Frequency in a language from which a word is common."""
    min_misspelling_ratio: float = 50.0
    """An uncommon word may be a misspelling of a word that is this many times as frequent."""
    min_language_coverage: float = fraction_field(0.7)
    """Fraction of a column's distinct words that its language must know, for spelling to be checked."""
    min_typo_word_length: int = 7
    """Length from which a word is rarely near a common word by chance."""
    typo_odds: float = 0.2
    """Odds that an unknown word of that length near a common one is a typo, among only names."""
    typo_odds_per_letter: float = 2.0
    """Factor on those odds for each further letter."""
    transposition_odds: float = 6.0
    """Factor on those odds for a transposition, and divisor for a substitution or a listed word."""
    max_typo_word_length: int = 25
    """A longer unknown word is not checked."""
    min_double_typo_length: int = 11
    """Length of a value from which it may have two edits."""
    max_typo_cells: int = 3
    """An unknown word in more cells is taken for a name."""
    min_contradicting_labels: int = 2
    """Excess of labelled values against a kind of finding in a column, from which that kind is dropped."""
    min_swapped_rows: int = 5
    """Minimum number of rows in a block with swapped columns."""
    max_swapped_fraction: float = fraction_field(0.35)
    """Maximum fraction of rows with swapped columns."""
    max_swap_distance: int = 10
    """Maximum distance between two swapped columns."""
    min_context_strength: float = fraction_field(0.3)
    """Chance-corrected agreement from which another column is evidence about a column's values."""
    min_explained_fraction: float = fraction_field(0.7)
    """Jaccard similarity of some rows and those of a category, from which the category explains them."""
    max_context_columns: int = 20
    """Number of nearest columns that are such evidence."""
    context_rows: int = 20_000
    """Rows that are sampled for evidence from other columns."""
    sample_size: int = 3000
    """Values from which a column's format, language or domain is estimated."""
    max_clustered_values: int = 20_000
    """Number of a column's most frequent values that are clustered."""
    clusters: ClusterHyperparameters = field(default_factory=ClusterHyperparameters)
    """The terms of the log odds that two values are variants."""


@dataclass
class NormalizationSettings:
    enabled: bool = True
    """Find errors of representation, variants and invalid values. If false, only `--mappings` applies."""
    skip: str = ""
    """Comma-separated names of the columns that are not normalized."""
    hyperparameters: NormalizationHyperparameters = field(default_factory=NormalizationHyperparameters)
    """The hyperparameters of the conventions and the value clusters."""


@dataclass
class ProfileSettings(RunSettings):
    normalization: NormalizationSettings = field(default_factory=NormalizationSettings)
    """The conventions and value clusters that the profile reports."""
