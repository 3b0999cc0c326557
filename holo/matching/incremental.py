"""Assign new rows to the clusters of a fitted matcher. Existing clusters are never merged or split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from holo.errors import InputError, suggest_name
from holo.matching.agglomeration import MAX_LINKAGE_MEMBERS, is_mergeable
from holo.matching.blocking import Blocker
from holo.matching.checkpoint import MatchCheckpoint
from holo.matching.clustering import LABEL_LOGIT, ScoredPairs, cluster_scored_pairs
from holo.matching.comparisons import ComparisonVectors
from holo.matching.constraints import MatchConstraints
from holo.matching.fellegi_sunter import FellegiSunterScorer
from holo.matching.pipeline import add_key_columns
from holo.matching.records import NO_CLUSTER, RecordPairs
from holo.matching.scorers import FittedScorer
from holo.matching.settings import MatchSettings
from holo.progress import StageTracker
from holo.table.table import Table
from holo.tensor_ops import (
    arange_like,
    count_occurrences,
    expand_segments,
    gather_or_default,
    pack_keys,
    segment_argmax,
    segment_logsumexp,
    segment_max,
    segment_sum,
    unpack_keys,
)

_SCORING_SETTING_PREFIXES = ("device", "seed", "blocking.", "deciding.min_probability", "weighing.custom")
_MEAN_PROBABILITY_WEIGHT = 100  # of a cluster's mean probability, against its maximum logit, in the ranking


@dataclass(frozen=True)
class ClusterAssignment:
    """The result of `assign_records`. Every tensor is `[new records]`."""

    clusters: Tensor
    probabilities: Tensor  # of the assigned cluster; for a new cluster, that no fitted record matches
    is_new: Tensor
    second_clusters: Tensor  # a second existing cluster that matches, or NO_CLUSTER


@dataclass(frozen=True)
class AssignmentResult:
    clusters: pd.DataFrame
    checkpoint: MatchCheckpoint  # includes the new rows if `update_checkpoint` was set

    @property
    def counts(self) -> dict[str, int]:
        row_count, new_count = len(self.clusters), int(self.clusters["is_new"].sum())
        return {
            "rows": row_count,
            "matched": row_count - new_count,
            "new": new_count,
            "bridges": int(self.clusters["bridges"].count()),
        }


def apply_scoring_overrides(checkpoint: MatchCheckpoint, overrides: Mapping[str, Any]) -> MatchCheckpoint:
    """Return `checkpoint` with `overrides` applied. Settings that only affect fitting raise `InputError`."""
    settings = checkpoint.settings.with_overrides(overrides)
    if fit_time_names := [name for name in overrides if not name.startswith(_SCORING_SETTING_PREFIXES)]:
        raise InputError(
            f"The setting {fit_time_names[0]!r} is fixed when a model is fitted. Fit again to change it."
        )
    checkpoint.load_components(overrides.get("weighing.custom", ""))
    return replace(checkpoint, settings=settings)


def assign_table_rows(
    checkpoint: MatchCheckpoint, table: Table, stages: StageTracker, update_checkpoint: bool = False
) -> AssignmentResult:
    """Assign the rows of `table` to clusters. With `update_checkpoint`, add them to the checkpoint."""
    side, model = _detect_table_side(checkpoint, table), checkpoint.model
    with stages.time_stage("encode"):
        records = checkpoint.records.append_table(
            checkpoint.field_mapping.extract_field_values(table, side), side
        )
        fields = [column.field for column in records.encoded_fields]
        constraints = checkpoint.constraints.append_table(
            table, side, checkpoint.field_mapping, fields, records.device
        )
    with stages.time_stage("score"):
        scorer = FittedScorer(
            model, records, checkpoint.new_record_prior - model.field_weights.prior_log_odds
        )
        cluster_unmatched = update_checkpoint and model.cardinality.extra_match_factors[0] > 0
        assignment = assign_records(
            scorer, checkpoint.clusters, constraints, checkpoint.settings, cluster_unmatched
        )
    rows, second_clusters = np.arange(len(table)), assignment.second_clusters.cpu().numpy()
    frame = pd.DataFrame(
        {
            "row": rows,
            "cluster": assignment.clusters.cpu().numpy(),
            "probability": assignment.probabilities.double().cpu().numpy().round(4),
            "is_new": assignment.is_new.cpu().numpy(),
            "bridges": pd.arrays.IntegerArray(second_clusters, second_clusters == NO_CLUSTER),
        }
    )
    if update_checkpoint:
        new_fractions = assignment.is_new / count_occurrences(assignment.clusters)
        model = replace(model, entity_fractions=torch.cat([model.entity_fractions, new_fractions]))
        clusters = torch.cat([checkpoint.clusters, assignment.clusters])
        checkpoint = replace(
            checkpoint,
            records=records.mark_all_fitted(),
            model=model,
            clusters=clusters,
            constraints=constraints,
        )
    return AssignmentResult(
        add_key_columns(frame, table, checkpoint.column_options.key_columns, rows), checkpoint
    )


def _detect_table_side(checkpoint: MatchCheckpoint, table: Table) -> int:
    """Return the index of the fitted table whose columns `table` has, preferring the right table."""
    sides = range(len(checkpoint.field_mapping.column_groups[0]) - 1, -1, -1)
    missing_names = {
        side: [
            name for name in checkpoint.field_mapping.get_column_names(side) if name not in table.column_names
        ]
        for side in sides
    }
    side = min(sides, key=lambda index: len(missing_names[index]))
    if missing_names[side]:
        suggestion = suggest_name(
            missing_names[side][0],
            set(table.column_names) - set(checkpoint.field_mapping.get_column_names(side)),
        )
        hint = suggestion if suggestion.endswith("?") else "Add or rename them, or fit a model without them."
        names = ", ".join(map(repr, missing_names[side]))
        raise InputError(f"The table lacks columns that the model needs: {names}. {hint}")
    return side


def assign_records(
    scorer: FellegiSunterScorer,
    known_clusters: Tensor,
    constraints: MatchConstraints,
    settings: MatchSettings,
    cluster_unmatched: bool,
) -> ClusterAssignment:
    """Assign each record after the first `len(known_clusters)` to a cluster.

    New records are scored independently. With `cluster_unmatched`, those that match no existing cluster are
    then clustered with each other.
    """
    records, threshold = scorer.records, settings.deciding.min_probability
    known_count = len(known_clusters)
    blocker = Blocker(records, settings.blocking, settings.seed)
    new_count = len(records) - known_count
    new_indices = records.nonempty_indices[records.nonempty_indices >= known_count]
    targets = records.nonempty_indices[records.nonempty_indices < known_count]
    targets = targets[known_clusters[targets] != NO_CLUSTER]
    pairs = RecordPairs.from_indices(
        *blocker.find_neighbors(new_indices, targets, settings.blocking.neighbours)
    )
    pairs = constraints.add_required_pairs(pairs, known_count)
    vectors = ComparisonVectors.from_pairs(records, pairs[known_clusters[pairs.left] != NO_CLUSTER])
    likely_pairs = vectors.pairs[scorer.predict_log_odds(vectors).sigmoid() >= threshold]
    vectors = vectors.reindex_pairs(
        records, vectors.pairs | _pair_with_cluster_members(likely_pairs, known_clusters, targets)
    )
    logits = scorer.predict_log_odds(vectors).masked_fill(constraints.is_required(vectors.pairs), LABEL_LOGIT)

    pair_keys = pack_keys(vectors.pairs.right - known_count, known_clusters[vectors.pairs.left])
    keys, edge_indices = pair_keys.unique(return_inverse=True)
    rows, clusters = unpack_keys(keys)
    max_logits = segment_max(logits, edge_indices, len(keys))
    mean_probabilities = segment_sum(logits.sigmoid(), edge_indices, len(keys)) / torch.bincount(edge_indices)
    is_allowed = ~constraints.is_cluster_forbidden(rows + known_count, clusters, known_clusters)
    max_logits, mean_probabilities = (
        max_logits.masked_fill(~is_allowed, -LABEL_LOGIT),
        mean_probabilities * is_allowed,
    )
    is_eligible = is_mergeable(max_logits.sigmoid(), mean_probabilities, threshold) | (
        max_logits == LABEL_LOGIT
    )
    scores = torch.where(is_eligible, max_logits + _MEAN_PROBABILITY_WEIGHT * mean_probabilities, -torch.inf)
    best_edges = segment_argmax(scores, rows, new_count)
    is_matched = gather_or_default(is_eligible, best_edges, False)
    second_edges = segment_argmax(scores.index_fill(0, best_edges[is_matched], -torch.inf), rows, new_count)
    has_second_match = (
        is_matched & (second_edges != best_edges) & gather_or_default(is_eligible, second_edges, False)
    )
    # Normalize over the candidate clusters and the option of no match.
    log_normalizers = torch.logaddexp(segment_logsumexp(max_logits, rows, new_count), max_logits.new_zeros(1))
    probabilities = torch.where(
        is_matched,
        (gather_or_default(max_logits, best_edges) - log_normalizers).exp(),
        1 - segment_max(mean_probabilities, rows, new_count),
    )

    new_clusters = arange_like(is_matched)
    if cluster_unmatched:
        unmatched_indices = new_indices[~is_matched[new_indices - known_count]]
        new_clusters = _cluster_unmatched_records(scorer, blocker, unmatched_indices, constraints, settings)[
            known_count:
        ]
    assigned_clusters = gather_or_default(clusters, best_edges)
    next_cluster_id = int(known_clusters.max()) + 1 if known_count else 0
    assigned_clusters[~is_matched] = (
        next_cluster_id + new_clusters[~is_matched].unique(return_inverse=True)[1]
    )
    second_clusters = torch.where(has_second_match, gather_or_default(clusters, second_edges), NO_CLUSTER)
    return ClusterAssignment(assigned_clusters, probabilities, ~is_matched, second_clusters)


def _pair_with_cluster_members(
    likely_pairs: RecordPairs, known_clusters: Tensor, targets: Tensor
) -> RecordPairs:
    """Pair each new record with up to `MAX_LINKAGE_MEMBERS` members of each cluster that it matches."""
    members = targets[known_clusters[targets].argsort(stable=True)]
    cluster_sizes = torch.bincount(known_clusters[members])
    rows, clusters = unpack_keys(pack_keys(likely_pairs.right, known_clusters[likely_pairs.left]).unique())
    segment_ids, positions = expand_segments(cluster_sizes[clusters].clamp(max=MAX_LINKAGE_MEMBERS))
    return RecordPairs.from_indices(
        rows[segment_ids],
        members[(cluster_sizes.cumsum(0) - cluster_sizes)[clusters[segment_ids]] + positions],
    )


def _cluster_unmatched_records(
    scorer: FellegiSunterScorer,
    blocker: Blocker,
    rows: Tensor,
    constraints: MatchConstraints,
    settings: MatchSettings,
) -> Tensor:
    """Cluster the records in `rows` with each other, and return the cluster of every record."""
    records = scorer.records
    pairs = RecordPairs.from_indices(*blocker.find_neighbors(rows, rows, blocker.settings.neighbours + 1))
    pairs = constraints.add_required_pairs(pairs, None)
    vectors = ComparisonVectors.from_pairs(
        records, pairs[torch.isin(pairs.left, rows) & torch.isin(pairs.right, rows)]
    )
    return cluster_scored_pairs(
        ScoredPairs(scorer, vectors, scorer.predict_log_odds(vectors)), constraints, settings
    )[1]
