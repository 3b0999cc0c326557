"""Resolve a join of several tables from answers: edge states, match probabilities and the next questions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from holo.joins.links import Link, LinkEdges, get_link_tables
from holo.joins.settings import MultijoinQuestionSettings, MultijoinSettings
from holo.joins.tuple_graph import TupleGraph, select_probable_edges, select_questions
from holo.progress import StageTracker
from holo.table.table import Table

MISMATCH, OPEN, MATCH = -1, 0, 1  # the states of an edge
# The Gaussian prior of the match model's weights, in the order of `compute_edge_features`.
_PRIOR_WEIGHTS = np.array([-1.0, 4.0, -3.0, -3.0, -0.5, -0.5, 0.0, 0.0])
_PRIOR_STANDARD_DEVIATION = 3.0
_MAX_OPEN_PROBABILITY = 0.999  # only an answer confirms a pair


@dataclass(frozen=True)
class JoinGraph:
    """The tables, links and edges of a join. They do not depend on answers."""

    tables: Mapping[str, Table]
    links: Sequence[Link]
    link_edges: Sequence[LinkEdges]
    graph: TupleGraph  # its tables are `tables`, and then a one-row table for each selection

    @classmethod
    def from_links(
        cls,
        tables: Mapping[str, Table],
        links: Sequence[Link],
        settings: MultijoinSettings,
        stages: StageTracker,
    ) -> Self:
        link_edges = [
            LinkEdges.from_link(link, *get_link_tables(link, tables), settings)
            for link in stages.track_progress("compare", links)
        ]
        names, row_counts, link_tables = list(tables), list(map(len, tables.values())), []
        for link in links:
            row_counts += [1] * link.condition.is_selection
            right_index = len(row_counts) - 1 if link.condition.is_selection else names.index(link.right_name)
            link_tables.append((names.index(link.left_name), right_index))
        link_indices = np.repeat(np.arange(len(links)), [edges.rows.shape[1] for edges in link_edges])
        rows = np.concatenate([edges.rows for edges in link_edges], 1)
        return cls(
            tables, links, link_edges, TupleGraph(tuple(row_counts), tuple(link_tables), link_indices, rows)
        )

    @cached_property
    def question_ids(self) -> np.ndarray:
        """`[edges]` ids below the edge count, shared by the edges that one answer decides."""
        parts = zip(self.link_edges, self.graph.link_slices, strict=True)
        return np.concatenate([edges.question_ids + edge_slice.start for edges, edge_slice in parts])

    @cached_property
    def similarities(self) -> np.ndarray:
        return np.concatenate([edges.similarities for edges in self.link_edges])

    @cached_property
    def is_certain(self) -> np.ndarray:
        return np.concatenate([edges.is_certain for edges in self.link_edges])


@dataclass(frozen=True)
class JoinResolution:
    """What the answers imply. Each array is `[edges]`."""

    join: JoinGraph
    answers: np.ndarray  # the state that an answer gave the edge, or OPEN
    states: np.ndarray
    is_live: np.ndarray  # whether the edge is in a candidate without a mismatch
    probabilities: np.ndarray

    @classmethod
    def from_answers(cls, join: JoinGraph, answers: np.ndarray) -> Self:
        """An edge takes its own answer, else the majority of its question id, else its certainty."""
        shared_answers = np.sign(np.bincount(join.question_ids, answers, len(answers)))[join.question_ids]
        states = np.where(answers, answers, np.where(shared_answers, shared_answers, join.is_certain)).astype(
            int
        )
        features = compute_edge_features(join.graph, join.similarities, states == MATCH)
        probabilities = (states == MATCH).astype(float)
        for edges in join.graph.link_slices:
            is_answered, is_open = answers[edges] != OPEN, states[edges] == OPEN
            weights = fit_match_model(features[edges][is_answered], answers[edges][is_answered])
            probabilities[edges][is_open] = expit(features[edges][is_open] @ weights) * _MAX_OPEN_PROBABILITY
        return cls(join, answers, states, join.graph.sum_candidates(states != MISMATCH) > 0, probabilities)

    @property
    def is_pending(self) -> np.ndarray:
        """Whether an answer about the edge can still change the result."""
        return self.is_live & (self.states == OPEN)

    @cached_property
    def expected_open_results(self) -> float:
        graph = self.join.graph
        return max(
            graph.sum_all_candidates(self.probabilities) - graph.sum_all_candidates(self.states == MATCH), 0
        )

    def select_questions(self, settings: MultijoinQuestionSettings) -> np.ndarray:
        """Return the edges to ask about in the next round, most useful first."""
        graph, indices, is_open = self.join.graph, np.flatnonzero(self.is_live), self.states == OPEN
        pending_count = len(np.unique(self.join.question_ids[self.is_pending]))
        remaining_budget = (
            settings.budget - np.count_nonzero(self.answers) if settings.budget else pending_count
        )
        max_count, link_count = settings.questions, len(graph.link_tables)
        if remaining_budget <= 0 or not pending_count:
            return indices[:0]
        if remaining_budget < pending_count or settings.tolerance:
            max_open_count = min(remaining_budget, max_count * link_count)
            indices = indices[
                select_probable_edges(
                    graph.select_edges(indices),
                    self.probabilities[indices],
                    is_open[indices],
                    max_open_count,
                    settings.tolerance,
                )
            ]
            if is_open[indices].sum() > remaining_budget:  # reserve questions to complete tied candidates
                max_count = min(max_count, max(remaining_budget // link_count, 1))
        indices = indices[
            select_questions(
                graph.select_edges(indices), self.probabilities[indices], is_open[indices], len(indices)
            )
        ]
        first_occurrences = np.unique(self.join.question_ids[indices], return_index=True)[1]
        return indices[np.sort(first_occurrences)][:max_count]


def compute_edge_features(graph: TupleGraph, similarities: np.ndarray, is_match: np.ndarray) -> np.ndarray:
    """Return the `[edges, 8]` features of the match model.

    They are a constant, the similarity, and for each end: the gap to the best similarity in its bundle, the
    log size of the bundle, and whether another edge of the bundle is a known match.
    """
    gaps = graph.reduce_bundles(similarities, np.maximum) - similarities
    log_degrees = np.log(graph.reduce_bundles(np.ones(len(graph))))
    has_other_match = graph.reduce_bundles(is_match.astype(float)) > is_match
    return np.vstack([np.ones(len(graph)), similarities, gaps, log_degrees, has_other_match]).T


def fit_match_model(features: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Return the maximum a posteriori weights of a logistic regression on `answers`, which are 1 or -1."""

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins, deviations = (
            answers * (features @ weights),
            (weights - _PRIOR_WEIGHTS) / _PRIOR_STANDARD_DEVIATION,
        )
        gradient = deviations / _PRIOR_STANDARD_DEVIATION - (answers * expit(-margins)) @ features
        return np.logaddexp(0, -margins).sum() + deviations @ deviations / 2, gradient

    return minimize(compute_loss, _PRIOR_WEIGHTS, jac=True, method="L-BFGS-B").x
