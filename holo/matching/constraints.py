"""Must-match and never-match rules on columns, and the limit of one row per source."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from holo.errors import InputError, suggest_name
from holo.matching.column_types import normalize_text
from holo.matching.field_mapping import FieldMapping
from holo.matching.fields import MatchField
from holo.matching.records import RecordPairs
from holo.table.table import Table
from holo.tensor_ops import arange_like, expand_segments, find_nonzero, hash_combine, segment_rank

_BLANK = 0  # the hash of a missing value
_MAX_REQUIRED_PAIRS = 20_000_000
_COLUMN_PATTERN = r'"(?:[^"]|"")+"|[^\s"#]+'
_CONDITION_PATTERN = rf"(same|different)\s+({_COLUMN_PATTERN})"
_RULE_REGEX = re.compile(
    rf"(?i)(must|never)\s+match\s*:\s*({_CONDITION_PATTERN}(?:\s+and\s+{_CONDITION_PATTERN})*)\s*(?:#.*)?"
)


@dataclass(frozen=True)
class MatchRule:
    """Pairs that are equal in all `same_columns` and differ in all `different_columns` match or do not."""

    is_match: bool
    same_columns: tuple[str, ...]
    different_columns: tuple[str, ...] = ()

    def __str__(self) -> str:
        conditions = (
            '{} "{}"'.format(operator, name.replace('"', '""'))
            for operator, names in (("same", self.same_columns), ("different", self.different_columns))
            for name in names
        )
        return f"{'must' if self.is_match else 'never'} match: {' and '.join(conditions)}"


@dataclass(frozen=True)
class MatchConstraints:
    """Rules, and the values that they read. A missing value is neither equal to nor different from any."""

    rules: tuple[MatchRule, ...]
    value_hashes: dict[str, Tensor]  # by the column names in `rules`, `[records]`

    def append_table(
        self,
        table: Table,
        side: int,
        mapping: FieldMapping,
        fields: Sequence[MatchField],
        device: torch.device,
    ) -> Self:
        """Return a copy with the rows of `table`, which has the columns of the fitted table `side`."""
        value_hashes = {}
        for name in dict.fromkeys(
            name for rule in self.rules for name in rule.same_columns + rule.different_columns
        ):
            values = _read_rule_column(table, name, side, mapping, fields).to_numpy(zero_copy_only=False)
            hashes = np.where(values == "", _BLANK, pd.util.hash_array(values).view(np.int64))
            previous = [self.value_hashes[name]] if name in self.value_hashes else []
            value_hashes[name] = torch.cat([*previous, torch.tensor(hashes, device=device)])
        return replace(self, value_hashes=value_hashes)

    def is_forbidden(self, pairs: RecordPairs) -> Tensor:
        """Return whether a never-match rule applies to each pair."""
        return self._apply_rules([rule for rule in self.rules if not rule.is_match], pairs)

    def is_required(self, pairs: RecordPairs) -> Tensor:
        """Return whether a must-match rule, and no never-match rule, applies to each pair."""
        rules = [rule for rule in self.rules if rule.is_match]
        return self._apply_rules(rules, pairs) & ~self.is_forbidden(pairs)

    def is_cluster_forbidden(self, rows: Tensor, clusters: Tensor, known_clusters: Tensor) -> Tensor:
        """Return whether a rule keeps each of `rows` from any member of its entry in `clusters`.

        `known_clusters` is the cluster of each of the leading records.
        """
        is_forbidden = torch.zeros_like(rows, dtype=torch.bool)
        if all(rule.is_match for rule in self.rules):
            return is_forbidden
        signatures = hash_combine(
            known_clusters, *(hashes[: len(known_clusters)] for hashes in self.value_hashes.values())
        )
        members = find_nonzero(segment_rank(signatures, known_clusters) == 0)
        member_clusters, order = known_clusters[members].sort()
        starts, stops = (torch.searchsorted(member_clusters, clusters, right=flag) for flag in (False, True))
        indices, positions = expand_segments(stops - starts)
        pairs = RecordPairs(members[order][starts[indices] + positions], rows[indices])
        return is_forbidden.index_fill(0, indices[self.is_forbidden(pairs)], True)

    def add_required_pairs(self, pairs: RecordPairs, right_offset: int | None) -> RecordPairs:
        """Add the pairs of the must-match rules: all between two tables, or enough to connect one."""
        for rule in (rule for rule in self.rules if rule.is_match):
            hashes = [self.value_hashes[name] for name in rule.same_columns]
            rows = find_nonzero((torch.stack(hashes) != _BLANK).all(0))
            keys, order = hash_combine(*(column[rows] for column in hashes), 0).sort(stable=True)
            rows = rows[order]
            if right_offset is None:
                is_continued = keys[1:] == keys[:-1]
                pairs |= RecordPairs.from_indices(rows[:-1][is_continued], rows[1:][is_continued])
                pairs |= RecordPairs.from_indices(rows[torch.searchsorted(keys, keys)], rows)
                continue
            is_left = rows < right_offset
            starts, stops = (
                torch.searchsorted(keys[~is_left], keys[is_left], right=flag) for flag in (False, True)
            )
            if (pair_count := int((stops - starts).sum())) > _MAX_REQUIRED_PAIRS:
                raise InputError(
                    f"The must-match rule on {', '.join(rule.same_columns)} requires {pair_count:,} pairs. "
                    "Add a column that identifies the entity."
                )
            indices, positions = expand_segments(stops - starts)
            pairs |= RecordPairs.from_indices(
                rows[is_left][indices], rows[~is_left][starts[indices] + positions]
            )
        return pairs

    def find_violations(self, clusters: Tensor) -> RecordPairs:
        """Return forbidden pairs within `clusters`, `[records]`: at least one if any exists."""
        violations = RecordPairs(clusters[:0], clusters[:0])
        for rule in (rule for rule in self.rules if not rule.is_match):
            same, different = (
                [self.value_hashes[name] for name in names]
                for names in (rule.same_columns, rule.different_columns)
            )
            rows = find_nonzero((torch.stack(same + different) != _BLANK).all(0))
            groups = hash_combine(clusters, *same, 0)
            if different:  # one row stands for those with the same values
                rows = rows[segment_rank(hash_combine(groups, *different)[rows], -rows) == 0]
            rows = rows[groups[rows].argsort(stable=True)]
            positions, lag = arange_like(rows), 1
            while len(positions) and len(violations) < len(clusters):
                positions = positions[positions >= lag]
                positions = positions[groups[rows[positions]] == groups[rows[positions - lag]]]
                pairs = RecordPairs.from_indices(rows[positions], rows[positions - lag])
                violations, lag = violations | pairs[self._apply_rules([rule], pairs)], lag + 1
        return violations

    def _apply_rules(self, rules: Sequence[MatchRule], pairs: RecordPairs) -> Tensor:
        def compare_column(name: str, is_same: bool) -> Tensor:
            left, right = self.value_hashes[name][pairs.left], self.value_hashes[name][pairs.right]
            return (left != _BLANK) & (right != _BLANK) & ((left == right) == is_same)

        applies = torch.zeros_like(pairs.left, dtype=torch.bool)
        for rule in rules:
            masks = [compare_column(name, True) for name in rule.same_columns]
            masks += [compare_column(name, False) for name in rule.different_columns]
            applies |= reduce(torch.logical_and, masks)
        return applies


NO_CONSTRAINTS = MatchConstraints((), {})


def parse_match_rules(text: str) -> list[MatchRule]:
    """Parse lines such as `must match: same tax_id` and `never match: same name and different size`."""
    rules = []
    for line_number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if not (match := _RULE_REGEX.fullmatch(line)):
            raise InputError(
                f"Line {line_number} of the rules is not a match rule: {line!r}. "
                "Write 'must match: same COLUMN' or 'never match: different COLUMN', join conditions with "
                "'and', and put a column name with spaces in double quotes."
            )
        conditions = re.findall(_CONDITION_PATTERN, match[2], re.IGNORECASE)
        same, different = (
            tuple(_unquote_name(name) for operator, name in conditions if operator.lower() == expected)
            for expected in ("same", "different")
        )
        is_match = match[1].lower() == "must"
        if is_match and different:
            raise InputError(
                f"Line {line_number} of the rules: a must-match rule takes only 'same' conditions."
            )
        rules.append(MatchRule(is_match, same, different))
    return rules


def _unquote_name(name: str) -> str:
    return name[1:-1].replace('""', '"') if name.startswith('"') else name


def _read_rule_column(
    table: Table, name: str, side: int, mapping: FieldMapping, fields: Sequence[MatchField]
) -> pa.Array:
    """Return the normalized values of the column `name`, or of the one in `table` aligned with it."""
    for index, groups in enumerate(mapping.column_groups):
        if (name,) in groups:
            return fields[index].normalize_values(mapping.extract_field_values(table, side)[index], side)
    if name not in table.column_names:
        raise InputError(
            f"A match rule needs the column {name!r} in every table, or a column aligned with it. "
            f"{suggest_name(name, table.column_names)}"
        )
    return normalize_text(table.get_column(name))
