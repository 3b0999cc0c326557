"""Hyperparameters of cleaning with related tables and with time."""

from dataclasses import dataclass, field

from holo.discovery.constraint_hyperparameters import ForeignKeyHyperparameters, HistoryHyperparameters
from holo.settings import fraction_field, non_negative_field


@dataclass
class KeyRepairHyperparameters:
    """The repair of orphan keys, and the evidence that a parent table supplies."""

    format_edit_prior: float = fraction_field(0.2)
    """Prior probability that a mistyped key differs in case, separators or leading zeros."""
    digit_edit_prior: float = fraction_field(0.35)
    """Prior probability that it differs by one edit of its digits."""
    letter_edit_prior: float = fraction_field(0.35)
    """Prior probability that it differs by one other edit."""
    unrelated_key_prior: float = fraction_field(0.1)
    """Prior probability that it differs by more."""
    edits_per_character: int = 10
    """Number of equally likely typos per character of a key."""
    max_valid_word_weight: float = non_negative_field(1.0)
    """Maximum odds of a typo, before other cells are considered, if the orphan is a known word."""
    sample_keys: int = 500
    """Number of parent keys from which the chance of a neighboring key is estimated."""
    max_searched_orphans: int = 50_000
    """Maximum number of distinct orphan keys for which similar keys are searched. The rest are flagged."""
    given_orphan_probability: float = fraction_field(0.9)
    """Minimum `p_error` of an orphan under a given or declared foreign key."""
    learned_orphan_probability: float = fraction_field(0.5)
    """Minimum `p_error` of an orphan under a learned foreign key."""
    sample_rows: int = 5_000
    """Approximate number of rows on which the parent's columns are compared with the table's."""
    max_compared_columns: int = 30
    """Maximum number of columns of each table that are compared."""
    min_evidence_rows: int = 10
    """Minimum number of rows that test whether a parent column predicts a column."""
    max_chance_agreement: float = fraction_field(0.9)
    """Agreement of random rows from which a column is too constant to be evidence."""
    min_evidence_strength: float = fraction_field(0.7)
    """Minimum accuracy beyond chance for a column to be evidence about a row's parent."""
    min_shared_value_rate: float = fraction_field(0.05)
    """Lower bound of the rate at which a new parent repeats the value of an existing one."""
    min_typo_similarity: float = fraction_field(0.9)
    """Edit similarity to the value that a parent predicts from which a cell is no evidence against it."""
    min_context_strength: float = fraction_field(0.2)
    """Minimum accuracy beyond chance for a parent column to become a context column."""
    max_context_columns: int = non_negative_field(3)
    """Maximum number of context columns per foreign key."""
    min_copy_accuracy: float = fraction_field(0.9)
    """Fraction of the cells that equal the parent's from which the others are listed."""
    min_copy_similarity: float = fraction_field(0.7)
    """Minimum edit similarity of such a cell to the parent's for a repair."""


@dataclass
class TemporalHyperparameters:
    """The judgement of a row by its history."""

    window_radius: int = 3
    """Number of earlier rows, and of later rows, from which a row is judged."""
    min_violation_probability: float = fraction_field(0.05)
    """The `p_error` from which a cell that breaks a given temporal dependency is listed."""
    min_recurrence_count: int = 3
    """Number of one-row excursions of an entity to one value from which they may be a habit."""
    recurrence_significance: float = fraction_field(0.01)
    """Probability of that number under independent errors, below which the excursions are true."""


@dataclass
class ConstraintHyperparameters:
    foreign_keys: ForeignKeyHyperparameters = field(default_factory=ForeignKeyHyperparameters)
    key_repair: KeyRepairHyperparameters = field(default_factory=KeyRepairHyperparameters)
    histories: HistoryHyperparameters = field(default_factory=HistoryHyperparameters)
    temporal: TemporalHyperparameters = field(default_factory=TemporalHyperparameters)
