"""Detect multi-source tables, in which each row is one source's claim about an entity."""

from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from holo.discovery.hyperparameters import ClaimHyperparameters
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import count_occurrences, hash_combine, segment_max, segment_sum


@dataclass(frozen=True)
class ClaimColumns:
    """The column indices of a multi-source table."""

    entity: int  # identifies what a row describes
    source: int  # identifies who made the claim
    attributes: list[int]  # hold the claimed values


def infer_claim_columns(source: int, codes: Tensor, params: ClaimHyperparameters) -> ClaimColumns | None:
    """Given the `source` column, find the entity and attribute columns of `[rows, columns]` codes.

    The entity is a column whose values occur about once per source, and whose rows agree on the most other
    columns.
    """
    columns = [column for column in range(codes.shape[1]) if column != source]
    candidates = []
    for entity in columns:
        rows = codes[codes[:, entity] != NULL_CODE]
        if (
            len(rows)
            and _compute_unique_fraction(rows, entity, source) > params.min_inferred_unique_fraction
            and (count_occurrences(rows[:, entity]) > 1).any()
        ):
            other_columns = (column for column in columns if column != entity)
            attributes = [
                column
                for column in other_columns
                if _compute_agreement(rows[:, [entity, column]]) >= params.min_inferred_attribute_agreement
            ]
            # Ties go to the coarser column: a near-unique attribute also groups the rows of an entity,
            # but splits off those that disagree.
            score = len(attributes), -_compute_effective_cardinality(rows[:, entity])
            candidates.append((score, ClaimColumns(entity, source, attributes)))
    best = max(candidates, key=lambda candidate: candidate[0], default=None)
    return best[1] if best and best[1].attributes else None


def detect_claim_columns(
    codes: Tensor, is_text: list[bool], params: ClaimHyperparameters
) -> ClaimColumns | None:
    """Detect the entity, source and attribute columns of `[rows, columns]` codes, or return None.

    Each source must list an entity once, the entity must mostly determine all other varying columns, and
    disagreement must depend on the source. Panel data can meet the first two conditions, but its "source" is
    a time, not a text, and some measurement varies freely.
    """
    cardinalities = [_compute_effective_cardinality(column) for column in codes.T]
    varying_columns = {
        column
        for column, cardinality in enumerate(cardinalities)
        if params.min_varying_cardinality < cardinality < params.max_distinct_fraction * len(codes)
    }
    for entity in (
        column
        for column in sorted(varying_columns, key=cardinalities.__getitem__)
        if len(codes) >= params.min_claims_per_entity * cardinalities[column]
    ):
        has_entity = codes[:, entity] != NULL_CODE
        non_attributes = (
            column
            for column in sorted(varying_columns - {entity}, key=cardinalities.__getitem__)
            if cardinalities[column] < params.min_attribute_cardinality
            or _compute_agreement(codes[:, [entity, column]][has_entity])
            < params.min_detected_attribute_agreement
        )
        source_candidates = list(islice(non_attributes, 2))
        attributes = sorted(varying_columns - {entity, *source_candidates})
        if len(source_candidates) != 1 or len(attributes) < 2:
            continue
        source = source_candidates.pop()
        is_unique = _compute_unique_fraction(codes, entity, source) > params.min_detected_unique_fraction
        effects = [_compute_source_effect(codes[:, [entity, source, attribute]]) for attribute in attributes]
        if is_text[source] and is_unique and sum(effects) / len(effects) >= params.min_source_effect:
            return ClaimColumns(entity, source, attributes)
    return None


def _compute_unique_fraction(codes: Tensor, entity: int, source: int) -> float:
    return float((count_occurrences(hash_combine(codes[:, entity], codes[:, source])) == 1).float().mean())


def _compute_agreement(rows: Tensor) -> float:
    """Return the chance-corrected agreement within entities, for `[rows, 2]` (entity, value) codes."""
    entities, values = rows[rows[:, 1] != NULL_CODE].T
    pair_count = float((count_occurrences(entities) - 1).sum())
    chance = 1 / _compute_effective_cardinality(values) if pair_count else 1
    agreeing_count = float((count_occurrences(hash_combine(entities, values)) - 1).sum())
    return (agreeing_count / pair_count - chance) / (1 - chance) if chance < 1 else 0


def _compute_effective_cardinality(codes: Tensor) -> float:
    """Return the inverse of the probability that two random non-null codes are equal."""
    present_codes = codes[codes != NULL_CODE]
    return (
        len(present_codes) / float(count_occurrences(present_codes).float().mean())
        if len(present_codes)
        else 0
    )


def _compute_source_effect(rows: Tensor) -> float:
    """Return the leave-one-out R² of predicting from the source that a claim is in the minority.

    `rows` is `[rows, 3]`: the codes of the entity, the source and one attribute.
    """
    entities, sources, values = rows[(rows != NULL_CODE).all(1)].T
    votes = count_occurrences(hash_combine(entities, values))
    entities = entities.unique(return_inverse=True)[1]
    is_minority = (votes < segment_max(votes, entities, len(entities))[entities]).float()
    _, sources, sizes = sources.unique(return_inverse=True, return_counts=True)
    minority_counts = segment_sum(is_minority, sources, len(sizes))[sources]
    source_rates = (minority_counts - is_minority) / (sizes[sources] - 1).clamp(min=1)
    return float(
        torch.nan_to_num(1 - ((is_minority - source_rates) ** 2).mean() / is_minority.var(), neginf=0)
    )
