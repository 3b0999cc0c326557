"""What the model decided about the columns, and the other reading of each decision, for the user."""

import shlex
from dataclasses import dataclass

import torch
from torch import Tensor

from holo.matching.clustering import LABEL_LOGIT, MatchDecision, ScoredPairs
from holo.matching.fellegi_sunter import BINS_PER_FIELD, EXACT_MATCH_LEVEL
from holo.matching.records import MISSING_CODE
from holo.similarity.sorting import find_distinct_keys
from holo.tensor_ops import count_occurrences, find_nonzero, pack_keys, unpack_keys

IDENTIFYING, DESCRIPTIVE, DISTINGUISHING = "identifying", "descriptive", "distinguishing"
_MIN_TWIN_LOGIT = -15.0  # of a pair after its retentions, for it to be examined
_MIN_IDENTIFYING_WEIGHT = 0.7  # log odds that a wholly different value must subtract
_MIN_DETERMINED_DISCOUNT = 0.8  # fraction of a field's weight that another implies if it determines the field
_MAX_REPORTED_FIELDS = 3


@dataclass(frozen=True)
class NearTwins:
    """The candidates that would match but for a field that separates twins. Tensors are `[twins]`."""

    pair_indices: Tensor
    field_indices: Tensor  # the field with the lowest retention
    logits: Tensor  # without retentions


def find_near_twins(fit: ScoredPairs, decision: MatchDecision) -> NearTwins:
    """Pairs that a label, a rule or a better match decides are not included."""
    is_open = ~decision.is_match & (decision.logits > -LABEL_LOGIT) & (fit.logits < 0)
    if fit.records.right_offset is not None:
        is_matched = fit.pairs.sum_by_record(decision.is_match, len(fit.records)) > 0
        for rows, factor in zip(
            (fit.pairs.left, fit.pairs.right), fit.model.cardinality.extra_match_factors, strict=True
        ):
            is_open &= ~is_matched[rows] | (factor == 1)
    indices = find_nonzero(is_open & (fit.logits > _MIN_TWIN_LOGIT) & (fit.model.retentions is not None))
    logits = fit.scorer.without_twins().predict_log_odds(fit.comparison_vectors[indices])
    is_twin = (logits > 0) & (logits > fit.logits[indices])
    indices = indices[is_twin]
    return NearTwins(
        indices, fit.scorer.compute_log_retentions(fit.comparison_vectors[indices]).argmin(1), logits[is_twin]
    )


def describe_roles(fit: ScoredPairs, twins: NearTwins) -> list[str]:
    """Return the role of each field."""
    disagreement_weights = fit.model.field_weights.log_bayes_factors[:, 0].tolist()
    twin_fields = set(twins.field_indices.unique().tolist())
    return [
        DISTINGUISHING
        if index in twin_fields
        else DESCRIPTIVE
        if 0 != weight > -_MIN_IDENTIFYING_WEIGHT
        else IDENTIFYING
        for index, weight in enumerate(disagreement_weights)
    ]


def build_twin_notes(fit: ScoredPairs, twins: NearTwins) -> list[str]:
    if not len(twins.pair_indices):
        return []
    counts, fields = torch.bincount(twins.field_indices).sort(descending=True, stable=True)
    parts = [
        f"{fit.records.encoded_fields[index].field.name} ({count:,})"
        for count, index in zip(
            counts[counts > 0].tolist()[:_MAX_REPORTED_FIELDS], fields.tolist(), strict=False
        )
    ]
    return [
        f"Similar pairs kept apart by a different value in {', '.join(parts)}: see near_twins.csv. "
        "If they are duplicates, answer the first questions."
    ]


def build_event_notes(fit: ScoredPairs, clusters: Tensor) -> list[str]:
    """Note if the rows may be events of fewer entities, as orders are of customers.

    They may if most clusters share their most varied name with another, and it determines other fields.
    """
    columns = fit.records.encoded_fields
    name_indices = [index for index, column in enumerate(columns) if column.field.column_type == "name"]
    if fit.records.right_offset is not None or not name_indices:
        return []
    name_index = max(name_indices, key=lambda index: len(columns[index].values))
    exact_bins = slice(EXACT_MATCH_LEVEL, None, BINS_PER_FIELD)
    discounts = fit.model.field_weights.dependence_discounts[exact_bins, exact_bins][name_index]
    other_names = [
        column.field.name
        for index, (column, discount) in enumerate(zip(columns, discounts.tolist(), strict=True))
        if index != name_index and discount < _MIN_DETERMINED_DISCOUNT
    ]
    codes, _ = unpack_keys(find_distinct_keys(pack_keys(columns[name_index].codes, clusters)))
    shared_count = int((count_occurrences(codes[codes != MISSING_CODE]) > 1).sum())
    if not 0 < len(other_names) < len(columns) - 1 or shared_count <= len(codes) / 2:
        return []
    name, options = (
        columns[name_index].field.name,
        " ".join(f"--ignore {shlex.quote(name)}" for name in other_names),
    )
    return [
        f"Rows were read as separate events or items, though they have only "
        f"{len(columns[name_index].values) - 1:,} values of {name}. For one cluster per {name}, add {options}"
    ]
