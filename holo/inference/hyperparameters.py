"""The hyperparameters of EM training and scoring."""

from dataclasses import dataclass, field

from holo.settings import fraction_field, non_negative_field, signed_field


@dataclass
class AttributionHyperparameters:
    max_attribution_iterations: int = 4
    """Maximum number of rounds of accepting errors and rescoring the other suspect cells."""
    two_cell_new_entity_prob: float = fraction_field(0.0005)
    """Fraction of valid rows that have two unexpected cells."""
    multi_cell_new_entity_prob: float = fraction_field(0.003)
    """Fraction of valid rows that have three or more unexpected cells."""
    max_hypotheses_per_row: int = 5
    """Number of error hypotheses, those with the highest log odds, that are evaluated per row."""
    min_conflicting_rate_ratio: float = 0.15
    """Minimum substitution rate of a conflicting cell's column, relative to the suspect's column."""


@dataclass
class CandidateHyperparameters:
    min_distant_target_fraction: float = fraction_field(5e-5)
    """A value that fills less of its column is proposed only for spellings within one edit of it."""
    min_candidate_fraction: float = fraction_field(0.02)
    """Minimum fraction of a context group or column, for a value to be a candidate."""
    single_row_violation_weight: float = 50.0
    """Weight of one violation of a single-row rule, in violations of a pairwise rule."""
    new_error_pseudocount: int = 2
    """Pseudo-count of errors that repeat no other error in their context group."""
    median_violation_weight: int = 4
    """A violation count is divided by 1 + this * the rule's median count."""
    best_context_pseudocount: int = 3
    """Value added to group sizes when ranking contexts by support."""
    strong_gain_divisor: int = 2
    """A strong context has at least 1 / this of its column's best information gain."""
    min_shape_log_ratio: float = signed_field(-7.0)
    """Lower bound of log(P(observed shape) / P(candidate shape))."""
    max_near_spellings: int = 4
    """Number of near spellings, the most frequent ones, that are candidates for a value."""
    min_proposal_count_ratio: int = 5
    """Minimum ratio of a near spelling's count to the observed value's count minus 1."""


@dataclass
class EMHyperparameters:
    min_values_to_skip_refit: int = 50_000
    """Number of distinct values from which a column may skip refitting its value model."""
    min_values_to_skip_search: int = 5000
    """Number of distinct values from which a column keeps the near spellings that were found before EM."""
    min_retained_fraction: float = fraction_field(0.9)
    """Fraction of a column's training values that must still be counted to skip a refit."""
    large_table_cells: int = 3_000_000
    """Number of cells from which `max_large_table_rounds` applies."""
    value_model_rounds: int = 2
    """Number of initial EM rounds in which the value model is refitted."""
    max_large_table_rounds: int = 2
    """Upper bound of `inference.rounds` for a table with at least `large_table_cells` cells."""
    min_cell_quota: int = 150
    """Lower bound of the per-column quota of sampled training cells."""
    max_cell_quota: int = 4000
    """Upper bound of the per-column quota of sampled training cells."""
    min_typo_source_count: int = 3
    """Occurrences of a true value for its typos to train the typo model."""
    suspect_quota_factor: float = 1.5
    """Expected sampled suspect cells per column, in quotas."""
    unsuspected_quota_factor: float = 0.5
    """Expected sampled cells per column that are not suspect, in quotas."""
    priority_quota_factor: float = 0.3
    """Minimum expected sampled cells per column with a context-independent value, in quotas."""
    min_supporting_lift: int = 3
    """Lift above which a context supports the observed value."""


@dataclass
class InitializationHyperparameters:
    min_dependency_groups: int = 15
    """Effective groups that a discovered dependency needs to mark its column as dependent."""
    min_determinant_agreement: float = fraction_field(0.7)
    """Agreement that a dependency needs to mark its column as a determinant."""
    copy_detection_rows: int = 500
    """Approximate number of rows compared to detect a copied column."""
    max_rule_contexts: int = 4
    """Maximum number of contexts that rules add to a column."""
    max_rule_context_terms: int = 3
    """Maximum number of columns in a context that a rule adds."""
    rule_context_smoothing: float = 0.25
    """Smoothing pseudo-count of a context that a rule adds."""


@dataclass
class ScoringHyperparameters:
    max_total_error_rate: float = fraction_field(0.9)
    """Upper bound of a column's total error rate in the likelihood of an uncorrupted cell."""
    suspect_threshold: float = fraction_field(0.48)
    """`p_error` from which a cell is suspect; below 0.5 to include ties."""
    exclusion_threshold: float = fraction_field(0.8)
    """`p_error` from which a cell is left out of the counts."""
    min_unadjusted_ratio: float = 0.5
    """Minimum ratio of the unadjusted to the adjusted `p_error` for inferring the error type."""
    min_error_probability: float = fraction_field(0.01)
    """Cells with a lower `p_error` are not reported."""
    min_candidate_probability: float = fraction_field(0.005)
    """Candidates with a lower probability are not reported."""
    min_imputation_ratio: float = 0.7
    """Minimum ratio of `p_suggestion` to `p_error`, for the suggestion to replace an error."""
    contradiction_log_lift: float = signed_field(-1.2)
    """A context with a lower log lift contradicts the observed value."""
    random_text_log_odds_margin: float = non_negative_field(2.0)
    """A unique value is suspect if its random text log odds exceed minus this."""
    min_corruption_odds: float = 0.002
    """Corruption odds above which a cell is scored even if no context contradicts its value."""
    min_error_count_ratio: float = 0.02
    """Without replacement errors, a value is tested if its count times this is below the expected errors."""
    candidate_odds_factor: float = 100.0
    """Factor on a cell's screening odds if a context that contradicts its value offers a candidate."""
    min_replacement_odds: float = 0.1
    """Odds above which a missing or overwriting value is suspect."""
    max_conflicting_cell_probability: float = fraction_field(0.75)
    """Upper bound of `p_error` for a cell that only row attribution identifies as wrong."""


@dataclass
class CalibrationHyperparameters:
    type_offset_std: float = 0.7
    """Prior standard deviation of the offset of each error type."""
    column_offset_std: float = 1.0
    """Prior standard deviation of the offset of each column and error type."""
    max_calibration_log_odds: float = 5.0
    """Upper bound of the absolute log odds of a labelled cell, which limits its influence."""
    max_calibration_offset: float = 2.0
    """Upper bound of an offset, in log odds."""
    max_calibration_rows: int = 2000
    """Labelled rows that are scored for calibration."""
    calibration_iterations: int = 30
    """Number of Newton iterations that fit the offsets."""


@dataclass
class SmoothingHyperparameters:
    guess_uncertainty_weight: float = 0.5
    """Prior mass added for any value, times (1 - prior of the most probable value)^2."""
    min_support_error_rate: float = fraction_field(0.02)
    """Minimum probability that a single supporting row is wrong or unrelated."""
    new_entity_rate: float = fraction_field(0.002)
    """Probability of a new entity, given one unseen strong context."""
    new_row_exception_rate: float = fraction_field(0.005)
    """Probability that a new entity in a later batch contradicts weaker contexts."""
    unseen_value_rate: float = fraction_field(0.3)
    """Probability of a new value where no context determines the cell."""
    zero_amount_rate: float = fraction_field(0.3)
    """Mass added for an amount of zero, in any context."""
    max_nearby_score_distance: float = 0.3
    """Maximum distance between the normal scores of nearby numbers."""
    nearby_fraction: float = fraction_field(1 / 6)
    """Assumed fraction of a column that is nearby a given number."""
    max_nearby_log_ratio: float = 0.4
    """Maximum log ratio of nearby amounts, such as a price and its discounted price."""
    confident_group_odds: int = 8
    """Agreeing rows / (other rows + 1) from which a group is decisive."""
    support_decay_exponent: int = 3
    """The probability that all n supporting rows are wrong falls as n^-this."""
    unseen_context_exponent: int = 4
    """The probability of a new entity grows as (unseen contexts)^this."""
    max_new_entity_probability: float = fraction_field(0.5)
    """Upper bound of the probability that a row is a new entity."""
    min_determining_odds: int = 2
    """Group odds from which a context determines a cell without unseen contexts."""
    max_determined_marginal: float = 0.5
    """Column frequency from which a predicted value counts as not determined by context."""
    alternative_discount: int = non_negative_field(5)
    """Where all contexts agree, the prior of another value is divided by up to 1 + this."""
    sporadic_count: int = 2
    """Base count up to which an alternative value is sporadic in a context group."""
    sporadic_factor: int = 3
    """Multiple of the expected substitution count that is added to `sporadic_count`."""
    full_discount_rate: float = fraction_field(0.01)
    """Substitution rate from which `alternative_discount` applies in full."""


@dataclass
class RuleHyperparameters:
    violation_exponent: int = 2
    """Exponent from violation ratios to odds: with 2, a majority of 3 to 1 gives odds of 9 to 1."""
    determinant_odds_factor: float = 10.0
    """Scales and caps the substitution odds of a violating determinant."""
    max_conflict_odds: float = 3.0
    """Caps the observed value's conflict odds, and weights those of alternatives."""
    unlisted_truth_probability: float = fraction_field(0.3)
    """Probability that no candidate is the true value of a plausible but forbidden value."""
    missing_vote_pseudocount: float = 0.1
    """Value added to the agreeing rows of each candidate for a missing dependent."""
    vote_fraction_factor: int = 4
    """A candidate with less than 1 / this of the votes is discounted."""
    plausibility_factor: int = 3
    """A candidate with less than 1 / this of the observed value's prior is discounted."""
    min_observed_intension: float = 0.05
    """Lower bound of the observed value's prior in the plausibility of a candidate."""
    max_plausibility: float = fraction_field(0.95)
    """Upper bound of a candidate's plausibility; below 1, the observed value wins a tied vote."""


@dataclass
class SamplingHyperparameters:
    min_sampled_group_size: int = 3
    """A group with fewer expected rows in a uniform sample is sampled as a unit."""
    min_sampled_claim_group_size: int = 100
    """An entity with fewer expected claims in a uniform sample is sampled as a unit."""
    min_small_group_fraction: float = fraction_field(0.1)
    """Fraction of a column's cells that must be in small groups to sample by its groups."""
    max_grouping_columns: int = 4
    """Maximum number of columns whose small groups are sampled as units."""


@dataclass
class SourceHyperparameters:
    iteration_count: int = 8
    """Number of alternating updates of the value probabilities and the source accuracies."""
    prior_accuracy: float = fraction_field(0.7)
    """Initial accuracy of a source, and prior mean of a column's."""
    min_accuracy: float = fraction_field(0.02)
    """Lower bound of a source's accuracy, which keeps its vote weight finite."""
    max_accuracy: float = fraction_field(0.99)
    """Upper bound of a source's accuracy; below 1, it keeps the vote weight finite."""
    max_wrong_value_count: float = 6.0
    """Assumed number of distinct wrong values per item."""
    unlabelled_claim_weight: float = 0.03
    """Weight in the accuracy estimate of a claim whose item has no label."""
    label_vote_weight: float = 12.0
    """Vote weight of a labelled claim, in log odds."""
    max_compared_items: int = 400
    """Maximum number of items that are compared to detect copying."""
    max_compared_sources: int = 200
    """Maximum number of sources that are compared to detect copying."""
    true_agreement_discount: float = fraction_field(0.96)
    """Fraction by which agreement on a true value is discounted as evidence of copying."""
    consensus_fraction: float = fraction_field(0.7)
    """Fraction of sources, above which their agreement suggests truth rather than copying."""
    max_candidates_per_item: int = 4
    """Number of claimed values, those with the most votes, that are candidates for an item."""
    consensus_boost: int = non_negative_field(8)
    """Gain in independence per unit of agreement above `consensus_fraction`."""
    copy_detection_interval: int = 3
    """Iterations between updates of the estimated independence of the sources."""


@dataclass
class ValidityHyperparameters:
    min_merge_count_ratio: int = 5
    """Minimum ratio of a frequent value to the rare spelling that is merged into it."""
    min_established_count: int = 3
    """Occurrences from which a value is established."""
    sampled_cells_per_value: int = 12
    """Expected number of cells on which a value's context fit is measured."""
    max_evidence_count: int = 200
    """Maximum number of cells to which a value's sampled context fit is extrapolated."""
    min_majority_fraction: float = fraction_field(0.3)
    """Fraction of a value's cells that must be in a group majority to prevent merging it."""
    min_column_log_lift: float = 1.5
    """Mean log lift above which a column can have context-independent values."""
    independent_lift_divisor: int = 4
    """A context-independent value's mean log lift is below its column's divided by this."""
    max_independent_fraction: float = fraction_field(0.05)
    """Maximum fraction of the rows that hold a context-independent value."""
    characters_per_edit: int = 6
    """A spelling variant may have one edit, and another per this many characters."""
    base_similar_value_rate: float = fraction_field(0.02)
    """Minimum rate at which valid values are near spellings."""
    similar_value_factor: int = 3
    """Ratio of all near spellings among valid values to those that the search finds."""


@dataclass
class InferenceHyperparameters:
    attribution: AttributionHyperparameters = field(default_factory=AttributionHyperparameters)
    """Selection of the wrong cells among the conflicting cells of a row."""
    candidates: CandidateHyperparameters = field(default_factory=CandidateHyperparameters)
    """Generation of candidates and of their evidence."""
    em: EMHyperparameters = field(default_factory=EMHyperparameters)
    """The EM rounds and the cells that they train on."""
    initialization: InitializationHyperparameters = field(default_factory=InitializationHyperparameters)
    """Column roles and rule contexts, which are determined before EM."""
    scoring: ScoringHyperparameters = field(default_factory=ScoringHyperparameters)
    """Screening of cells, and thresholds on their probabilities."""
    calibration: CalibrationHyperparameters = field(default_factory=CalibrationHyperparameters)
    """Calibration of the error probabilities on labelled cells."""
    smoothing: SmoothingHyperparameters = field(default_factory=SmoothingHyperparameters)
    """Smoothing of the prior over the candidates of a cell."""
    rules: RuleHyperparameters = field(default_factory=RuleHyperparameters)
    """Reweighting of the posterior by the user's rules."""
    sampling: SamplingHyperparameters = field(default_factory=SamplingHyperparameters)
    """Sampling of the training rows of a large table."""
    sources: SourceHyperparameters = field(default_factory=SourceHyperparameters)
    """The vote among sources that make claims about the same entities."""
    validity: ValidityHyperparameters = field(default_factory=ValidityHyperparameters)
    """Classification of repeated values as valid or corrupted."""
