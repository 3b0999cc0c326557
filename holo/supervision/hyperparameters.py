"""The hyperparameters of the use of labels and reference tables."""

from dataclasses import dataclass

from holo.settings import fraction_field


@dataclass
class SupervisionHyperparameters:
    min_consensus_probability: float = fraction_field(0.6)
    """Minimum probability of the inferred value of a cell on which workers disagree."""
    min_prediction_probability: float = fraction_field(0.05)
    """Less probable rewrites and external predictions are dropped."""
    min_cited_probability: float = fraction_field(0.1)
    """Minimum probability of a reference value, for the reason to quote it."""
    alignment_sample_size: int = 20_000
    """Approximate number of table rows used for alignment."""
    min_matched_fraction: float = fraction_field(0.3)
    """Minimum fraction of a column's non-empty cells that a reference column must contain."""
    min_joint_fraction: float = fraction_field(0.6)
    """Minimum fraction of a group's matched rows that must still match with one more column."""
    max_context_columns: int = 6
    """Maximum number of context columns that are taken from one reference table."""
    misspelling_weight: float = 40.0
    """Evidence against a cell that is a misspelling of a fitting value."""
    unlisted_value_weight: float = 1.0
    """Evidence against a cell whose value the reference lacks."""
    unique_fit_weight: float = 3.0
    """Evidence against a cell if the other cells match one combination."""
    ambiguous_fit_weight: float = 0.7
    """Evidence against a cell if the other cells match several combinations."""
    blank_weight_factor: int = 3
    """Factor on the evidence against an empty cell if the other cells match one combination."""
    ambiguous_confidence: float = fraction_field(0.5)
    """Confidence of a suggestion that is neither a misspelling nor a unique fit."""
    min_misspelling_letters: int = 4
    """A text with fewer letters is not treated as a misspelling of a reference value."""
    max_misspelling_distance: float = 0.3
    """Maximum normalised edit distance of a misspelling from a reference value."""
    min_frequency_factor: float = 0.02
    """Lower bound of the factor by which the training counts scale a reference's evidence."""
    max_frequency_factor: int = 3
    """Upper bound of the factor by which the training counts scale a reference's evidence."""
    base_incomplete_weight: float = 0.1
    """Evidence for an incomplete reference, at full coverage."""
    uncovered_weight: int = 4
    """Evidence for an incomplete reference per unit of the fraction of unlisted rows."""
    shared_value_weight: int = 150
    """Evidence for an incomplete reference per unit of unlisted times shared fraction."""
    max_shared_fraction: float = fraction_field(0.1)
    """Upper bound of the fraction of a reference's combinations that share a value."""
    uniqueness_exponent: int = 4
    """Exponent of the fraction of unique fits, which scales `unique_fit_weight`."""
