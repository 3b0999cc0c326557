"""Review of a deduplication result by cluster."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from holo.array_ops import unpack_row_pairs
from holo.errors import InputError
from holo.report.patterns import to_records
from holo.review.match_state import ANSWER_NO, ClusterState, MatchResult, pack_unordered_pairs
from holo.review.matching import MatchingSession, QueueName, RowPair
from holo.review.revisions import ConflictError, check_unchanged
from holo.review.session import ActionHandler, ActionResponse, NonNegativeIndex, check_row_index, select_page

_MEMBER_PAGE_SIZE = 60
_MAX_NEIGHBOR_COUNT = 5  # similar clusters listed below a cluster
_MAX_MEMBER_FIELD_LENGTH = 200  # characters


class DeduplicationSession(MatchingSession[ClusterState]):
    """The review state of a `holo dedupe` result. Requests identify a cluster by any of its rows."""

    state_class = ClusterState

    def list_actions(self) -> list[ActionHandler]:
        cluster_actions: list[ActionHandler] = [
            self.list_clusters,
            self.get_cluster,
            self.split_cluster,
            self.merge_clusters,
        ]
        return super().list_actions() + cluster_actions

    def list_downloads(self) -> list[Path]:
        names = [self.run_directory.summary["merged"], "clusters.csv", "conflicts.csv"]
        return [*map(self.run_directory.get_file_path, names), *super().list_downloads()]

    def list_notes(self) -> list[str]:
        contradiction = [] if self._allows_contradictions else self.state.find_contradiction()
        if not len(contradiction):
            return super().list_notes()
        left, right = unpack_row_pairs(contradiction[0])
        note = (
            f"Retraining will fail: rows {left} and {right} are answered as different, but other answers "
            f"connect them. Under Clusters, go to row {left}, and confirm or split its cluster."
        )
        return [note, *super().list_notes()]

    def compare_results(self, previous: MatchResult, current: MatchResult) -> pd.DataFrame:
        """Return the clusters of `current` that `previous` lacks, largest first."""
        old_state, new_state = self.build_state(previous), self.build_state(current)
        overlaps = pd.DataFrame({"row": new_state.clusters, "old_row": old_state.clusters}).drop_duplicates()
        overlaps["old_size"] = old_state.cluster_sizes[overlaps["old_row"]]
        changes = overlaps.groupby("row", as_index=False).agg(
            old_count=("old_size", "size"), old_size=("old_size", "max")
        )
        changes["size"] = new_state.cluster_sizes[changes["row"]]
        changes = changes[(changes["old_count"] > 1) | (changes["size"] != changes["old_size"])]
        return changes.sort_values("size", ascending=False, kind="stable")

    def describe_changes(self, changes: pd.DataFrame) -> list[dict[str, Any]]:
        return to_records(changes.assign(preview=self.preview_rows(0, changes["row"].to_numpy())))

    def get_pair(
        self, queue: QueueName, current: RowPair | None = None, previous: RowPair | None = None
    ) -> ActionResponse:
        """Also return the size of the cluster that contains both rows, or 0."""
        pair = super().get_pair(queue, current, previous)
        if pair["rows"]:
            left, right = self.state.clusters[list(pair["rows"])]
            pair["cluster_size"] = int(self.state.cluster_sizes[left] * (left == right))
        return pair

    def check_labels(self, labels: pd.Series) -> None:
        if labels.empty or self._allows_contradictions:
            return
        state = replace(self.state, labels=labels.combine_first(self.state.labels).astype(bool))
        pair_ids = state.find_contradiction(unpack_row_pairs(labels.index[0])[0])
        if labels.index[0] in pair_ids:
            conflicts = [
                {"rows": unpack_row_pairs(pair_id), "match": "yes" if state.labels[pair_id] else "no"}
                for pair_id in pair_ids[pair_ids != labels.index[0]].tolist()
            ]
            raise ConflictError("Nothing was saved: this contradicts earlier answers.", conflicts=conflicts)

    def list_clusters(
        self,
        offset: NonNegativeIndex = 0,
        search: str = "",
        show: Literal["all", "open", "confirmed", "disputed"] = "all",
        order: Literal["size", "confidence"] = "confidence",
    ) -> ActionResponse:
        """Return a page of the clusters with duplicates or labels, or of all that contain `search`."""
        state = self.state
        is_listed = (state.cluster_sizes > 1) | (state.cluster_statuses != "open")
        if search:
            is_listed = np.bincount(state.clusters[self.search_rows(0, search)], minlength=len(is_listed)) > 0
        rows = np.flatnonzero(is_listed & (show == "all" or state.cluster_statuses == show))
        confidences = np.ones(len(is_listed))
        np.minimum.at(confidences, state.clusters, state.mean_probabilities)
        sort_keys = -state.cluster_sizes if order == "size" else confidences
        page_slice, page = select_page(offset, len(rows))
        rows = rows[sort_keys[rows].argsort(kind="stable")[page_slice]]
        return page | {
            "items": to_records(self._describe_clusters(rows).assign(confidence=confidences[rows]))
        }

    def get_cluster(self, row: NonNegativeIndex, offset: NonNegativeIndex | None = 0) -> ActionResponse:
        """Return a page of the cluster of `row`, its least probable members first, and similar clusters.

        `offset=None` selects the page that contains `row`. Differences from the most probable member are
        highlighted.
        """
        check_row_index(row, len(self.tables[0]))
        state, members = self.state, self.state.get_members(row)
        ranked_members = members[state.mean_probabilities[members].argsort(kind="stable")]
        offset = int((ranked_members == row).argmax()) if offset is None else offset
        page_slice, page = select_page(offset, len(members), _MEMBER_PAGE_SIZE)
        rows = ranked_members[page_slice]
        lines = self.compare_rows(0, [ranked_members[-1], *rows], _MAX_MEMBER_FIELD_LENGTH)
        return page | {
            "row": int(members[0]),
            "status": state.cluster_statuses[members[0]],
            "members": to_records(pd.DataFrame({"row": rows, "probability": state.mean_probabilities[rows]})),
            "lines": [line | {"texts": line["texts"][1:]} for line in lines],
            "neighbors": to_records(self._find_neighbors(members)),
        }

    def split_cluster(
        self, row: NonNegativeIndex, selected_rows: list[NonNegativeIndex], size: int
    ) -> ActionResponse:
        """Move `selected_rows` from the cluster of `row` to a new one, and confirm both clusters.

        `size` is the displayed size of the cluster. The response has a `row` of the remaining cluster.
        """
        members = self._get_displayed_members(row, size)
        is_selected = np.isin(members, selected_rows)
        check_unchanged(is_selected.sum() != len(set(selected_rows)), "this cluster")
        if is_selected.all():
            raise InputError("Every row is selected. Select only the rows that are a different entity.")
        groups = [group for group in (members[~is_selected], members[is_selected]) if len(group)]
        return self._save_partition(groups) | {"row": int(groups[0][0])}

    def merge_clusters(self, rows: RowPair, sizes: tuple[int, int], is_match: bool = True) -> ActionResponse:
        """Merge the clusters of the two `rows` or, unless `is_match`, confirm that they are separate."""
        groups = list(map(self._get_displayed_members, rows, sizes))
        if groups[0][0] == groups[1][0]:
            raise InputError(f"Rows {rows[0]} and {rows[1]} are in the same cluster already.")
        return self._save_partition([np.union1d(*groups)] if is_match else groups)

    @property
    def _allows_contradictions(self) -> bool:
        """Whether the run treats labels as noisy, so that some may outvote others."""
        return bool(self.run_directory.summary["settings"]["asking.budget"])

    def _get_displayed_members(self, row: int, size: int) -> np.ndarray:
        check_row_index(row, len(self.tables[0]))
        members = self.state.get_members(row)
        changed_rows = np.concatenate(unpack_row_pairs(self.label_file.find_unseen_ids()))
        check_unchanged(len(members) != size or np.isin(changed_rows, members).any(), "this cluster")
        return members

    def _save_partition(self, groups: list[np.ndarray]) -> ActionResponse:
        """Label `groups` as clusters, and remove or override the labels that contradict them."""
        group_ids = np.full(len(self.tables[0]), -1)
        for group_id, group in enumerate(groups):
            group_ids[group] = group_id
        old_labels = self.state.labels
        left, right = (group_ids[rows] for rows in unpack_row_pairs(old_labels.index.to_numpy()))
        wrong_labels = old_labels[(left >= 0) & (right >= 0) & (old_labels != (left == right))]
        overrides = ~wrong_labels[wrong_labels.index.isin(self.external_labels.index)]
        labels = pd.concat([self.state.build_partition_labels(groups), overrides])
        labels = labels[~labels.index.duplicated() & (labels != old_labels.reindex(labels.index)).to_numpy()]
        return self.replace_labels(labels.index.union(wrong_labels.index).to_numpy(), labels)

    def _describe_clusters(self, rows: np.ndarray) -> pd.DataFrame:
        """Describe the clusters whose lowest rows are `rows`."""
        sizes, statuses = self.state.cluster_sizes[rows], self.state.cluster_statuses[rows]
        return pd.DataFrame(
            {"row": rows, "size": sizes, "status": statuses, "preview": self.preview_rows(0, rows)}
        )

    def _find_neighbors(self, members: np.ndarray) -> pd.DataFrame:
        """Describe the other clusters that have the most probable pairs with `members`."""
        candidates = self.result.candidates
        left, right = unpack_row_pairs(candidates.index.to_numpy())
        is_member = self.state.clusters == members[0]
        indices = np.flatnonzero(is_member[left] != is_member[right])
        other_rows = np.where(is_member[left[indices]], right[indices], left[indices])
        probabilities = (
            pd.Series(candidates.to_numpy()[indices]).groupby(self.state.clusters[other_rows]).max()
        )
        probabilities = probabilities.nlargest(_MAX_NEIGHBOR_COUNT)
        rows = probabilities.index.to_numpy()
        is_separate = self.state.infer_answers(pack_unordered_pairs(members[0], rows)) == ANSWER_NO
        return self._describe_clusters(rows).assign(
            probability=probabilities.to_numpy(), is_separate=is_separate
        )
