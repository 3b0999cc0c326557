"""The hyperparameters of the repair decisions, and of the rule-based repair methods."""

from dataclasses import dataclass, field

from holo.settings import fraction_field, non_negative_field


@dataclass
class RiskHyperparameters:
    min_word_frequency: float = fraction_field(1e-7)
    """Frequency in a language from which a word is valid."""
    min_supporting_rows: int = 2
    """Other rows that must hold a suggestion for it to be applied."""
    min_group_agreement: float = fraction_field(0.7)
    """Fraction of a context group that must hold the suggestion to replace a valid value as a typo."""
    min_evidence_probability: float = fraction_field(0.8)
    """`p_suggestion` from which a cell is a case of an error process."""
    min_error_count: int = 3
    """Independent cases that establish an error process in a table."""
    min_substitution_count: int = 8
    """Distinct pairs of values that establish a process that leaves a valid value."""
    min_column_error_count: int = 2
    """Independent cases of an established process that a column needs."""
    min_error_rate: float = fraction_field(0.0045)
    """Lower confidence bound on the cases per row that establishes an error process."""
    rate_confidence: float = fraction_field(0.9)
    """Confidence level of that bound."""
    substitution_rate_confidence: float = fraction_field(0.999)
    """Confidence level of that bound for a process that leaves a valid value."""
    min_typo_similarity: float = fraction_field(0.5)
    """Edit similarity from which a valid value can be a typo of another."""
    max_rare_fraction: float = fraction_field(0.02)
    """Fraction of the rows up to which a value is rare enough to explain a deviation in its row."""
    min_rare_count: int = 2
    """Count up to which a value is rare in any table."""
    max_exceptional_row_fraction: float = fraction_field(0.15)
    """Expected fraction of rows that rare values may mark as exceptional."""
    explainer_significance: float = fraction_field(0.05)
    """Significance level at which a value explains the deviations of its rows."""
    free_text_singleton_fraction: float = fraction_field(0.1)
    """Fraction of cells with a unique value from which a column can be free text."""
    free_text_word_count: float = 3.0
    """Mean number of words per distinct value from which a column can be free text."""
    withheld_probability: float = fraction_field(0.5)
    """Upper bound on `p_suggestion` for a suggestion that is not applied because of its risk."""


@dataclass
class DecisionHyperparameters:
    min_suggestion_probability: float = fraction_field(0.1)
    """The `p_suggestion` below which a suggestion is not shown."""
    min_cited_fraction: float = fraction_field(0.3)
    """Fraction of a context group that must agree with a suggestion for the reason to cite the group."""
    risk: RiskHyperparameters = field(default_factory=RiskHyperparameters)


@dataclass
class MethodHyperparameters:
    min_probability: float = fraction_field(0.01)
    """For `holistic` and `subset`, the lower bound of a cell's or a row's probability of being correct."""
    determinant_cost_factor: float = 1.5
    """For `holistic`, the factor on the cost of a determinant cell, so that its dependents change first."""
    max_passes: int = 3
    """For `holistic`, the maximum number of cover-and-fill passes."""
    max_suspect_cost: float = fraction_field(0.5)
    """For `holistic`, the cost below which a cell is probably wrong. A certainly correct cell costs 1."""
    max_fill_iterations: int = 100
    """For `holistic`, the maximum number of iterations that assign one kind of candidate value."""
    max_candidate_trials: int = 1_000_000
    """For `holistic`, the maximum number of (cell, value) pairs tried among a column's frequent values."""
    max_exact_rows: int = non_negative_field(200)
    """For `subset`, the number of conflicting rows up to which an integer program is solved."""
    max_solver_nodes: int = 200
    """For `subset`, the node limit of branch and bound. Unlike a timeout, it is machine-independent."""
    max_configurations: int = 500_000
    """For `joint`, the maximum number of factor configurations. Above it, fewer cells are sampled."""
    max_conflict_edges: int = 3_000_000
    """For `joint`, the maximum number of conflict edges. Above it, fewer cells are sampled."""
    single_row_violation_weight: int = 5
    """For `joint`, the penalty of a one-row violation, relative to a two-row violation."""
    burn_in_fraction: float = fraction_field(0.25)
    """For `joint`, the fraction of the sweeps that is discarded as burn-in. The last sweep is always used."""
    max_alternatives: int = 3
    """For `joint`, the maximum number of candidate values per cell, besides the observed one."""
    rule_only_error_probability: float = fraction_field(0.005)
    """For `joint`, the prior probability of an error that only a rule reveals."""
    min_retained_p_error: float = fraction_field(0.3)
    """For `joint`, the `p_error` from which a suspect cell stays listed after sampling."""
