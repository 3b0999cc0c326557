"""Screen column sets as determinants and keys.

One sort yields row pairs that agree on a set, and those pairs test the set against every column at once.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, islice, zip_longest

import torch
from torch import Tensor

from holo.discovery.autofd import ColumnGraph
from holo.discovery.profile import ColumnSet, TableProfile
from holo.rules.implication import DependencyGraph


@dataclass(frozen=True)
class ColumnSetStatistics:
    strength: Tensor  # [columns]: agreement beyond chance given the set; 0 for the set's own columns
    duplicate_fraction: float  # rows that repeat an earlier row's values in the set
    nonblank_fraction: float  # rows without a blank in the set
    is_duplicate_record_key: bool  # the few rows that agree on the set are mostly duplicate records


class ColumnLattice:
    """The statistics of the screened sets. Wider sets are found by beam search along AutoFD's graph."""

    def __init__(self, profile: TableProfile, column_graph: ColumnGraph) -> None:
        self.profile, self.statistics = profile, dict[ColumnSet, ColumnSetStatistics]()
        self._params = profile.hyperparameters.lattice
        self._related_columns = {
            column: column_graph.rank_related_columns(column, len(profile.value_counts))
            for column in profile.groupable_columns
        }
        self._chance_agreement = torch.tensor(profile.chance_agreement, device=profile.codes.device)
        self._groupable_columns = profile.codes.new_tensor(profile.groupable_columns)
        for column in profile.groupable_columns:
            self._screen_column_set((column,))

    def get_column_sets(self, width: int) -> list[ColumnSet]:
        return [columns for columns in self.statistics if len(columns) == width]

    def rank_determinants(self, width: int, max_count: int) -> dict[int, list[tuple[ColumnSet, float]]]:
        """Return, per column, the `max_count` strongest sets of `width` with their estimated strengths."""
        column_sets = [
            columns
            for columns in self.get_column_sets(width)
            if not self.statistics[columns].is_duplicate_record_key
        ]
        if not column_sets:
            return {}
        strengths = torch.stack([self.statistics[columns].strength for columns in column_sets], 1)
        values, indices = (
            tensor[:, :max_count].tolist() for tensor in strengths.sort(descending=True, stable=True)
        )
        ranked = {
            column: zip(indices[column], values[column], strict=True)
            for column in self.profile.groupable_columns
        }
        return {
            column: [(column_sets[index], value) for index, value in ranking if value]
            for column, ranking in ranked.items()
        }

    def expand_level(self, width: int, dependents: list[int], dependency_graph: DependencyGraph) -> None:
        """Screen sets of `width` for `dependents` and for keys, skipping sets with a redundant column."""
        aliases = dependency_graph.find_alias_columns()
        usable_columns = [column for column in self.profile.groupable_columns if column not in aliases]
        if (
            width == 2
            and len(usable_columns) * (len(usable_columns) - 1) <= 2 * self._params.max_sets_per_width
        ):
            candidates: Iterable[ColumnSet] = combinations(usable_columns, 2)
        else:
            candidates = self._iterate_extensions(width, dependents, usable_columns)
        irreducible_sets = (columns for columns in candidates if _is_irreducible(columns, dependency_graph))
        for columns in islice(irreducible_sets, self._params.max_sets_per_width):
            self._screen_column_set(columns)

    def _iterate_extensions(
        self, width: int, dependents: list[int], usable_columns: list[int]
    ) -> Iterator[ColumnSet]:
        params = self._params
        strongest, usable_set = self.rank_determinants(width - 1, params.beam_width), set(usable_columns)
        near_keys = sorted(
            (
                columns
                for columns in self.get_column_sets(width - 1)
                if self.statistics[columns].duplicate_fraction > params.min_extended_duplicate_fraction
            ),
            key=lambda columns: (
                self.statistics[columns].duplicate_fraction - self.statistics[columns].nonblank_fraction
            ),
        )
        by_cardinality = sorted(usable_columns, key=self.profile.chance_agreement.__getitem__)
        queues = [
            (columns, by_cardinality[: params.max_related_columns])
            for columns in near_keys[: 2 * params.beam_width]
        ]
        for dependent in dependents:
            related = [column for column in self._related_columns[dependent] if column in usable_set]
            queues += [
                (columns, related[: params.max_related_columns])
                for columns, _ in strongest.get(dependent, [])
            ]
        # Round-robin, so that each dependent's best extensions are screened before the budget runs out.
        rounds = zip_longest(
            *([tuple(sorted({*base, column})) for column in extra_columns] for base, extra_columns in queues)
        )
        yield from dict.fromkeys(
            columns for candidates in rounds for columns in candidates if columns and len(columns) == width
        )

    def _screen_column_set(self, columns: ColumnSet) -> None:
        params = self._params
        profile = self.profile
        # Sampling would split small groups, and a single column is cheap to sort in full.
        groups = profile.compute_group_keys(columns, profile.sample_size if len(columns) > 1 else None)
        *rows, duplicate_count = profile.sample_group_pairs(groups)
        left_ids, right_ids = (profile.value_ids_by_row.index_select(0, row_indices) for row_indices in rows)
        is_compared = (left_ids | right_ids) >= 0
        is_equal, pair_counts = (left_ids == right_ids) & is_compared, is_compared.sum(0)
        agreement = is_equal.sum(0) / pair_counts.clamp(min=1)
        chance = self._chance_agreement
        strength = (agreement - 1 / pair_counts.clamp(min=1) - chance) / (1 - chance).clamp(min=1e-9)
        strength = strength.clamp(min=0) * (pair_counts >= params.min_compared_pairs)
        strength[groups.new_tensor(columns)] = 0
        duplicate_fraction = duplicate_count / len(groups)
        is_record_key = (
            1 < len(columns) < len(self._groupable_columns) - 2
            and 0 < duplicate_fraction < params.max_duplicate_record_fraction
        )
        is_record_key = is_record_key and bool(
            (left_ids == right_ids)[:, self._groupable_columns].float().mean(1).median()
            > params.min_duplicate_record_agreement
        )
        nonblank_fraction = float((groups >= 0).float().mean())
        self.statistics[columns] = ColumnSetStatistics(
            strength, duplicate_fraction, nonblank_fraction, is_record_key
        )


def _is_irreducible(columns: ColumnSet, dependency_graph: DependencyGraph) -> bool:
    """Return whether no column of `columns` is determined by the others."""
    return not any(column in dependency_graph.compute_closure(set(columns) - {column}) for column in columns)
