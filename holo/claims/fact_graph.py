"""An index of subject-predicate-object facts, and the search for the rule bodies that hold for a pair.

A step follows a fact forwards, as `2 * predicate`, or backwards, as `2 * predicate + 1`. A body is one step
or two, in one of three forms.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
import pandas as pd

from holo.array_ops import compute_segment_ids, concatenate_ranges, pack_row_pairs, split_by_size

NO_STEP = NO_FACT = -1  # the second step, and its fact, in a body of one step
BODY_COLUMNS = ["form", "first_step", "second_step"]
_EDGE_BATCH_SIZE = 1 << 20


class BodyForm(IntEnum):
    PATH = 0  # the steps lead from the subject to the object
    OTHER_OBJECT = 1  # they lead from the subject to one entity, which is not the object
    OTHER_SUBJECT = 2  # they lead from the object to one entity, which is not the subject


@dataclass(frozen=True)
class EdgeList:
    """Directed edges, sorted by source and then by target."""

    sources: np.ndarray
    targets: np.ndarray
    steps: np.ndarray
    fact_indices: np.ndarray
    offsets: np.ndarray  # [entities + 1]: the first edge of each source

    def select_edges(self, mask: np.ndarray) -> Self:
        offsets = np.concatenate([[0], mask.cumsum()])[self.offsets]
        return type(self)(
            self.sources[mask], self.targets[mask], self.steps[mask], self.fact_indices[mask], offsets
        )

    def get_degrees(self, entities: np.ndarray) -> np.ndarray:
        return self.offsets[entities + 1] - self.offsets[entities]

    def expand_entities(self, entities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index into `entities`, and the edge index, of each outgoing edge."""
        degrees = self.get_degrees(entities)
        return compute_segment_ids(degrees), concatenate_ranges(self.offsets[entities], degrees)

    def sample_neighbours(self, entities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Follow a random edge from each of `entities`. An entity without edges stays."""
        degrees = self.get_degrees(entities)
        edges = self.offsets[entities] + rng.integers(degrees.clip(1))
        return np.where(degrees > 0, np.append(self.targets, 0)[edges], entities)


class FactGraph:
    def __init__(self, edges: EdgeList) -> None:
        self.edges, self._pair_keys = edges, pack_row_pairs(edges.sources, edges.targets)
        step_keys = pd.Series(pack_row_pairs(edges.sources, edges.steps))
        self.unique_edges = edges.select_edges(
            ~step_keys.duplicated(keep=False).to_numpy()
        )  # one per source and step
        self._unique_path_counts = np.bincount(
            self.unique_edges.sources,
            1 + self.unique_edges.get_degrees(self.unique_edges.targets),
            len(edges.offsets),
        ).astype(np.int64)

    @classmethod
    def from_facts(cls, facts: np.ndarray, entity_count: int) -> Self:
        """Index `facts`, the distinct `[3, facts]` codes of subject, predicate and object."""
        subjects, predicates, objects = facts
        sources, targets = np.concatenate([subjects, objects]), np.concatenate([objects, subjects])
        steps, order = (
            np.concatenate([2 * predicates, 2 * predicates + 1]),
            pack_row_pairs(sources, targets).argsort(kind="stable"),
        )
        offsets = np.searchsorted(sources[order], np.arange(entity_count + 1))
        return cls(EdgeList(sources[order], targets[order], steps[order], order % len(subjects), offsets))

    def hide_facts(self, fact_indices: np.ndarray) -> Self:
        return type(self)(self.edges.select_edges(~np.isin(self.edges.fact_indices, fact_indices)))

    def find_facts(self, subjects: np.ndarray, predicates: np.ndarray, objects: np.ndarray) -> np.ndarray:
        """Return the index of each triple among the facts, or `NO_FACT`."""
        indices, edges = self._find_edges(subjects, objects)
        is_match, fact_indices = (
            self.edges.steps[edges] == 2 * predicates[indices],
            np.full(len(subjects), NO_FACT),
        )
        fact_indices[indices[is_match]] = self.edges.fact_indices[edges[is_match]]
        return fact_indices

    def iterate_bodies(self, subjects: np.ndarray, objects: np.ndarray) -> Iterator[pd.DataFrame]:
        """Yield at least one batch of the bodies that hold for each pair, with one witness for each.

        The columns are `pair`, `BODY_COLUMNS`, `first_fact`, `second_fact`, and `end`, the last entity
        reached.
        """
        costs = np.minimum(self.edges.get_degrees(subjects), self.edges.get_degrees(objects)) + 1
        costs += self._unique_path_counts[subjects] + self._unique_path_counts[objects]
        for batch in list(split_by_size(costs, _EDGE_BATCH_SIZE)) or [slice(0, 0)]:
            parts = [
                *self._find_paths(subjects[batch], objects[batch]),
                *self._find_other_ends(subjects[batch], objects[batch], BodyForm.OTHER_OBJECT),
                *self._find_other_ends(objects[batch], subjects[batch], BodyForm.OTHER_SUBJECT),
            ]
            bodies = pd.concat(parts, ignore_index=True)
            yield bodies.assign(pair=bodies["pair"] + batch.start)

    def _find_edges(self, sources: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the pair, and the edge index, of each edge from a source to its target."""
        keys = pack_row_pairs(sources, targets)
        starts = np.searchsorted(self._pair_keys, keys)
        indices = (
            np.flatnonzero(self._pair_keys.take(starts, mode="clip") == keys)
            if len(self._pair_keys)
            else starts[:0]
        )
        counts = np.searchsorted(self._pair_keys, keys[indices], "right") - starts[indices]
        return np.repeat(indices, counts), concatenate_ranges(starts[indices], counts)

    def _find_paths(self, subjects: np.ndarray, objects: np.ndarray) -> Iterator[pd.DataFrame]:
        edges = self.edges
        pairs, direct = self._find_edges(subjects, objects)
        yield _build_bodies(
            pairs,
            BodyForm.PATH,
            edges.steps[direct],
            NO_STEP,
            edges.fact_indices[direct],
            NO_FACT,
            objects[pairs],
        )
        # Expand the end with fewer edges, and look up the edge from there to the other end.
        is_reversed = edges.get_degrees(subjects) > edges.get_degrees(objects)
        starts, ends = np.where(is_reversed, [objects, subjects], [subjects, objects])
        pairs, first = edges.expand_entities(starts)
        indices, second = self._find_edges(edges.targets[first], ends[pairs])
        pairs, path_edges = pairs[indices], np.stack([first[indices], second])
        path_edges = np.where(is_reversed[pairs], path_edges[::-1], path_edges)
        steps = edges.steps[path_edges] ^ is_reversed[pairs]
        paths = _build_bodies(pairs, BodyForm.PATH, *steps, *edges.fact_indices[path_edges], objects[pairs])
        yield paths.drop_duplicates(["pair", *BODY_COLUMNS])

    def _find_other_ends(
        self, starts: np.ndarray, ends: np.ndarray, form: BodyForm
    ) -> Iterator[pd.DataFrame]:
        """Follow steps that have one value from `starts`, and keep those that end elsewhere than `ends`."""
        edges = self.unique_edges
        pairs, first = edges.expand_entities(starts)
        bodies = _build_bodies(
            pairs, form, edges.steps[first], NO_STEP, edges.fact_indices[first], NO_FACT, edges.targets[first]
        )
        yield bodies[edges.targets[first] != ends[pairs]]
        indices, second = edges.expand_entities(edges.targets[first])
        is_other = (edges.targets[second] != ends[pairs[indices]]) & (
            edges.targets[second] != starts[pairs[indices]]
        )
        path_edges = np.stack([first[indices], second])[:, is_other]
        yield _build_bodies(
            pairs[indices][is_other],
            form,
            *edges.steps[path_edges],
            *edges.fact_indices[path_edges],
            edges.targets[path_edges[1]],
        )


def _build_bodies(*columns: np.ndarray | int) -> pd.DataFrame:
    names = ["pair", *BODY_COLUMNS, "first_fact", "second_fact", "end"]
    return pd.DataFrame(np.array(np.broadcast_arrays(*columns), np.int64).T, columns=names)
