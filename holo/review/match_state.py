"""The current state of a reviewed matching result: the model's matches, overridden by pair labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import breadth_first_order, connected_components, minimum_spanning_tree

from holo.array_ops import pack_row_pairs, unpack_row_pairs
from holo.io.results import read_result_csv
from holo.review.run_directory import RunDirectory
from holo.review.session import RunResult
from holo.supervision.pair_labels import PAIR_SIDES

ANSWER_YES, ANSWER_NONE, ANSWER_NO = 1, 0, -1


def pack_unordered_pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return pack_row_pairs(np.minimum(left, right), np.maximum(left, right))


@dataclass(frozen=True)
class MatchResult(RunResult):
    """A dedupe or link result. A pair id is from `pack_row_pairs`, in dedupe with the lower row first."""

    pairs: pd.DataFrame  # pairs.csv by pair id: `probability`, ascending, and `matched`
    candidates: pd.Series  # the probability of every compared pair, by pair id
    question_ids: np.ndarray
    clusters: np.ndarray | None  # [rows] the lowest row of each row's cluster; None for a link

    @classmethod
    def from_run_directory(cls, run_directory: RunDirectory) -> Self:
        is_linkage = run_directory.replay.command == "link"
        pack_pairs = pack_row_pairs if is_linkage else pack_unordered_pairs

        def index_by_pair(frame: pd.DataFrame) -> pd.DataFrame:
            rows = (frame[f"{side}_row"].astype(np.int64).to_numpy() for side in PAIR_SIDES)
            return frame.set_axis(pack_pairs(*rows))

        pairs = index_by_pair(read_result_csv(run_directory.get_file_path("pairs.csv")))
        pairs = pd.DataFrame(
            {
                "probability": pairs["probability"].astype(float),
                "matched": pairs["matched"].str.lower() == "true",
            }
        ).sort_values("probability", kind="stable")
        candidates = index_by_pair(run_directory.read_parquet("candidates.parquet"))[
            "probability"
        ].sort_index()
        questions = np.array(run_directory.summary["questions"], np.int64).reshape(-1, 2)
        clusters = None
        if not is_linkage:
            cluster_ids = read_result_csv(run_directory.get_file_path("clusters.csv"))["cluster"]
            clusters = _label_by_first_index(cluster_ids.astype(np.int64).to_numpy())
        return cls(run_directory, pairs, candidates, pack_pairs(*questions.T), clusters)

    def get_probabilities(self, pair_ids: np.ndarray) -> np.ndarray:
        """Return the probability of each pair, or NaN if it was not compared."""
        compared_ids = np.append(self.candidates.index.to_numpy(), np.iinfo(np.int64).max)
        indices = compared_ids.searchsorted(pair_ids)
        probabilities = np.append(self.candidates.to_numpy(), np.nan)[indices]
        return np.where(compared_ids[indices] == pair_ids, probabilities, np.nan)


@dataclass(frozen=True)
class LinkState:
    """An immutable view of a link under review. A label applies to its own pair only."""

    result: MatchResult
    labels: pd.Series  # whether each labelled pair matches, by unique pair id

    def infer_answers(self, pair_ids: np.ndarray) -> np.ndarray:
        """Return the `ANSWER_*` that the labels imply for each pair."""
        answers = np.append(np.where(self.labels, ANSWER_YES, ANSWER_NO), ANSWER_NONE)
        return answers[self.labels.index.get_indexer(pair_ids)]

    @cached_property
    def queues(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The pair ids of each queue, the most uncertain first, and whether each one is pending."""
        scored_ids, is_matched = self.result.pairs.index.to_numpy(), self.result.pairs["matched"].to_numpy()
        queues = {
            "questions": self.result.question_ids,
            "matches": scored_ids[is_matched],
            "misses": scored_ids[~is_matched][::-1],
        }
        return {name: (ids, self.infer_answers(ids) == ANSWER_NONE) for name, ids in queues.items()} | {
            "answered": (self.labels.index.to_numpy(), np.ones(len(self.labels), bool))
        }

    @cached_property
    def match_ids(self) -> np.ndarray:
        """The pairs that are labelled as matches, or matched by the model and not labelled."""
        pair_ids, is_pending = self.queues["matches"]
        return np.concatenate([pair_ids[is_pending], self.get_labelled_ids(True)])

    def get_labelled_ids(self, is_match: bool) -> np.ndarray:
        return self.labels.index.to_numpy()[self.labels.to_numpy() == is_match]


@dataclass(frozen=True)
class ClusterState(LinkState):
    """An immutable view of a deduplication under review, in which labels are transitive.

    A component is a set of rows that positive labels connect. It is identified by its lowest row.
    """

    @property
    def model_clusters(self) -> np.ndarray:
        assert self.result.clusters is not None
        return self.result.clusters

    @cached_property
    def components(self) -> np.ndarray:
        return _find_components(self.get_labelled_ids(True), len(self.model_clusters))

    @cached_property
    def clusters(self) -> np.ndarray:
        """The lowest row of each row's current cluster.

        Positive labels merge the model's clusters. A cluster is split once negative labels separate all of
        its components. With fewer labels, only retraining can assign its other rows.
        """
        rows = np.arange(len(self.model_clusters))
        has_label = np.zeros(len(rows), bool)
        has_label[np.concatenate(unpack_row_pairs(self.labels.index.to_numpy()))] = True
        is_counted = (self.components == rows) | has_label
        members = pd.DataFrame({"cluster": self.model_clusters, "component": self.components})[is_counted]
        members = members.drop_duplicates()
        separated = pd.DataFrame(dict(zip(PAIR_SIDES, unpack_row_pairs(self._separated_ids), strict=True)))
        separated = separated[separated["left"] != separated["right"]]
        for side in PAIR_SIDES:
            separated = separated.merge(members.rename(columns={"component": side}))
        component_counts, separated_counts = (
            np.bincount(frame["cluster"], minlength=len(rows)) for frame in (members, separated)
        )
        is_intact = (2 * separated_counts < component_counts * (component_counts - 1))[self.model_clusters]
        model_edges = pack_row_pairs(self.model_clusters, rows)[is_intact]
        return _find_components(np.concatenate([model_edges, self.get_labelled_ids(True)]), len(rows))

    @cached_property
    def cluster_sizes(self) -> np.ndarray:
        """The size of each cluster at its lowest row, and 0 at other rows."""
        return np.bincount(self.clusters, minlength=len(self.clusters))

    @cached_property
    def mean_probabilities(self) -> np.ndarray:
        """Each row's mean probability with the compared rows of its cluster, or 1 if there are none."""
        left, right = unpack_row_pairs(self.result.pairs.index.to_numpy())
        weights = (self.clusters[left] == self.clusters[right]).astype(float)
        sums, counts = (
            np.bincount(left, values, len(self.clusters)) + np.bincount(right, values, len(self.clusters))
            for values in (weights * self.result.pairs["probability"].to_numpy(), weights)
        )
        return np.where(counts > 0, sums / np.maximum(counts, 1), 1)

    @cached_property
    def cluster_statuses(self) -> np.ndarray:
        """At each cluster's lowest row: "disputed" with an internal negative label, "confirmed" or "open"."""
        row_count = len(self.clusters)
        is_labelled, is_disputed = np.zeros((2, row_count), bool)
        is_labelled[np.concatenate(unpack_row_pairs(self.labels.index.to_numpy()))] = True
        left, right = (self.clusters[rows] for rows in unpack_row_pairs(self.get_labelled_ids(False)))
        is_disputed[left[left == right]] = True
        component_sizes = np.bincount(self.components, minlength=row_count)
        is_confirmed = is_labelled & (component_sizes == self.cluster_sizes) & (component_sizes > 0)
        return np.array(["open", "confirmed", "disputed"], object)[np.where(is_disputed, 2, is_confirmed)]

    def infer_answers(self, pair_ids: np.ndarray) -> np.ndarray:
        component_pair_ids = self._to_component_pairs(pair_ids)
        is_separated = pd.Index(component_pair_ids).isin(self._separated_ids)
        is_connected = np.equal(*unpack_row_pairs(component_pair_ids))
        return np.select([is_connected, is_separated], [ANSWER_YES, ANSWER_NO], ANSWER_NONE)

    def get_members(self, row: int) -> np.ndarray:
        return np.flatnonzero(self.clusters == self.clusters[row])

    def find_contradiction(self, row: int | None = None) -> np.ndarray:
        """Return a negative label and the positive ones that connect its rows, or no ids if there is none.

        With `row`, only its component is searched.
        """
        negative_ids = self.get_labelled_ids(False)
        left, right = (self.components[rows] for rows in unpack_row_pairs(negative_ids))
        violated_ids = negative_ids[(left == right) & (row is None or left == self.components[row])][:1]
        if not len(violated_ids):
            return violated_ids
        start, end = unpack_row_pairs(violated_ids[0])
        graph = _build_graph(self.get_labelled_ids(True), len(self.components))
        predecessors, path = breadth_first_order(graph, start, directed=False)[1], [end]
        while path[-1] != start:
            path.append(predecessors[path[-1]])
        path_rows = np.array(path, np.int64)
        return np.append(violated_ids, pack_unordered_pairs(path_rows[:-1], path_rows[1:]))

    def build_partition_labels(self, groups: Sequence[np.ndarray]) -> pd.Series:
        """Return the labels that make each of `groups` a component, separate from the other groups.

        The positive labels are a spanning tree of each group, so their number is linear in its size.
        """
        positive_ids = np.concatenate([self._build_spanning_tree(group) for group in groups])
        negative_ids = [
            self._select_cross_pair(group, other_group)
            for index, group in enumerate(groups)
            for other_group in groups[:index]
        ]
        # A part of a split component stays separate from the outside rows that the whole was separate from.
        left, right = unpack_row_pairs(self.get_labelled_ids(False))
        inner_rows, outer_rows = np.concatenate([left, right]), np.concatenate([right, left])
        is_outside = ~np.isin(outer_rows, np.concatenate(groups))
        for group in groups:
            is_inherited = is_outside & np.isin(self.components[inner_rows], self.components[group])
            separate_components = self.components[outer_rows[is_outside & np.isin(inner_rows, group)]]
            new_components = np.setdiff1d(self.components[outer_rows[is_inherited]], separate_components)
            negative_ids += pack_unordered_pairs(group[0], new_components).tolist()
        return pd.concat([pd.Series(True, positive_ids), pd.Series(False, np.array(negative_ids, np.int64))])

    @cached_property
    def _separated_ids(self) -> np.ndarray:
        """The distinct pairs of components that a negative label separates."""
        return np.unique(self._to_component_pairs(self.get_labelled_ids(False)))

    def _to_component_pairs(self, pair_ids: np.ndarray) -> np.ndarray:
        return pack_unordered_pairs(*(self.components[rows] for rows in unpack_row_pairs(pair_ids)))

    def _select_pairs(self, pair_ids: np.ndarray, rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
        """Return whether each pair has one of `rows` and one of `other_rows`."""
        in_rows, in_other_rows = np.zeros((2, len(self.model_clusters)), bool)
        in_rows[rows], in_other_rows[other_rows] = True, True
        left, right = unpack_row_pairs(pair_ids)
        return (in_rows[left] & in_other_rows[right]) | (in_rows[right] & in_other_rows[left])

    def _build_spanning_tree(self, rows: np.ndarray) -> np.ndarray:
        """Connect the sorted `rows`, preferring existing positive labels and then probable pairs."""
        probabilities = self.result.pairs["probability"]
        costs = pd.concat(
            [
                pd.Series(1.0, self.get_labelled_ids(True)),
                3 - probabilities[self._select_pairs(probabilities.index.to_numpy(), rows, rows)],
                pd.Series(4.0, pack_row_pairs(rows[0], rows[1:])),
            ]
        )
        costs = costs[self._select_pairs(costs.index.to_numpy(), rows, rows) & ~costs.index.duplicated()]
        edges = tuple(map(rows.searchsorted, unpack_row_pairs(costs.index.to_numpy())))
        tree = minimum_spanning_tree(coo_array((costs.to_numpy(), edges), (len(rows), len(rows))))
        return pack_unordered_pairs(*(rows[indices] for indices in tree.nonzero()))

    def _select_cross_pair(self, rows: np.ndarray, other_rows: np.ndarray) -> int:
        """Return the most probable pair between two groups of rows."""
        pair_ids = self.result.pairs.index.to_numpy()
        cross_ids = pair_ids[self._select_pairs(pair_ids, rows, other_rows)]
        return int(cross_ids[-1] if len(cross_ids) else pack_unordered_pairs(rows[0], other_rows[0]))


def _build_graph(pair_ids: np.ndarray, row_count: int) -> coo_array:
    return coo_array((np.ones(len(pair_ids), bool), unpack_row_pairs(pair_ids)), (row_count, row_count))


def _find_components(pair_ids: np.ndarray, row_count: int) -> np.ndarray:
    """Return the lowest row of each row's connected component."""
    return _label_by_first_index(connected_components(_build_graph(pair_ids, row_count), directed=False)[1])


def _label_by_first_index(labels: np.ndarray) -> np.ndarray:
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first_indices[inverse].astype(np.int64)
