"""The hyperparameters of the match model."""

from dataclasses import dataclass

from holo.settings import fraction_field, non_negative_field


@dataclass
class MatchHyperparameters:
    close_agreement: float = fraction_field(0.7)
    """Fraction of their information on which two records agree if they are a close pair."""
    close_pair_rate: float = 0.08
    """Close pairs per entity at which looser matches are taken to be as frequent as close ones."""
    null_weight: float = non_negative_field(2.0)
    """Weight of the initial posterior in EM, before division by the squared effective number of fields."""
    m_prior_count: float = 10.0
    """Pseudo-count of the prior m probabilities."""
    m_prior_count_per_entity: float = non_negative_field(0.03)
    """Additional pseudo-count per entity, so that a small class of matches must resemble the prior."""
    max_disagreement_weight: float = 4.5
    """Maximum log odds that one field subtracts, as any value can be entirely wrong."""
    conflict_tolerance: float = non_negative_field(4.0)
    """Conflict rate of a field, relative to the other fields, above which it separates twins."""
    rewording_conflict_rate: float = non_negative_field(0.3)
    """Fraction of reworded matches whose texts seem to name two variants."""
    min_noise_fraction: float = fraction_field(0.15)
    """Fraction of pairs with a typo or an omission, above which they are separate entries and not copies."""
    min_identifying_entropy: float = non_negative_field(4.0)
    """Entropy in nats, below which a field may differ between separate entries of one entity."""
    max_tie_rate: float = non_negative_field(0.01)
    """Fraction of linked rows with an equally good second candidate, up to which a row has one match."""
    label_error_rate: float = fraction_field(0.02)
    """Prior probability that a label is wrong."""
    tolerance: float = 0.005
    """Change of the posterior, per match, below which EM has converged."""
