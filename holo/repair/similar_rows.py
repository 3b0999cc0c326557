"""Turn the left side of a matching dependency into a context column, so that similar rows vote."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.rules.constraints import MatchingDependency
from holo.rules.parser import parse_constraint
from holo.rules.predicates import collect_columns
from holo.table.chunked_table import ChunkedTable
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table


@dataclass(frozen=True)
class SimilarRowModel:
    """Represents each row by the most frequent left side of the training table that is similar to its own."""

    rule_text: str  # a matching dependency
    left_sides: dict[str, np.ndarray]  # by column: the distinct left sides, most frequent first

    @classmethod
    def fit(cls, dependency: MatchingDependency, table: ChunkedTable, types: Mapping[str, str]) -> Self:
        from holo.rules.similarity import group_left_sides

        names = [
            *collect_columns(dependency.conditions),
            *dependency.similar_columns,
            *dependency.determinant,
        ]
        rows, counts = table.count_combinations(names)
        left_sides, group_ids = group_left_sides(dependency, rows, types)
        order = np.argsort(-np.bincount(group_ids[group_ids >= 0], counts[group_ids >= 0]), kind="stable")
        cells = {
            name: left_sides.get_column(name).take(order).to_numpy(False) for name in left_sides.column_names
        }
        return cls(dependency.text, cells)

    @cached_property
    def dependency(self) -> MatchingDependency:
        return parse_constraint(self.rule_text, MatchingDependency)

    def lookup_context_columns(self, table: Table, types: Mapping[str, str]) -> dict[str, pa.Array]:
        """Return each row's representative, or else its own left side, as a column named after the rule."""
        from holo.rules.similarity import find_similar_pairs, get_join_predicates, group_left_sides

        left_sides, group_ids = group_left_sides(self.dependency, table, types)
        known = Table(
            tuple(self.left_sides), tuple(pa.array(cells, TEXT_TYPE) for cells in self.left_sides.values())
        )
        groups, matches = find_similar_pairs(get_join_predicates(self.dependency), left_sides, known)
        representatives = np.arange(len(left_sides)) + len(known)
        np.minimum.at(representatives, groups, matches)
        labels = pa.concat_arrays(
            [
                pc.binary_join_element_wise(*side.columns, pa.scalar(", ", TEXT_TYPE))
                for side in (known, left_sides)
            ]
        )
        indices = pa.array(np.append(representatives, 0)[group_ids], mask=group_ids < 0)
        return {self.dependency.left_side: labels.take(indices).fill_null("")}
