"""Select the columns to compare, and align the columns of two tables by their values and names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn.functional import normalize

from holo.errors import InputError, suggest_name
from holo.io.columns import ColumnOptions
from holo.matching.fields import MatchField, sample_values
from holo.similarity.tfidf import SparseVectors
from holo.table.dtypes import TEXT_TYPE
from holo.table.numbers import parse_plain_numbers
from holo.table.strings import match_pattern
from holo.table.table import Table
from holo.tensor_ops import find_nonzero

ColumnGroup = tuple[str, ...]  # columns that are joined by spaces into one field
ColumnProfiles = dict[str, Tensor]  # by column name, `[2, _PROFILE_BUCKET_COUNT]`
_MIN_ALIGNMENT_SCORE = 0.3  # profile cosine above which two columns are aligned
_SAME_NAME_BONUS = 0.5  # added to the cosine of columns with equal names
_MIN_COSINE_GAIN = 0.06  # required to add another column to a group
_PROFILE_BUCKET_COUNT = 1 << 15  # hash buckets of a column profile

MAX_FIELDS = 40  # only the fields with the most information are compared
_MIN_ROW_NUMBER_ROWS = 20  # rows required to detect a column of row numbers
_COORDINATE_SAMPLE_SIZE = 2000  # leading rows from which coordinates are detected
_TABLE_NAMES = ("left table", "right table")


@dataclass(frozen=True)
class FieldMapping:
    column_groups: tuple[tuple[ColumnGroup, ...], ...]  # indexed by field, then by table

    @classmethod
    def from_tables(
        cls, tables: Sequence[Table], column_options: ColumnOptions, explicit_alignment: Mapping[str, str]
    ) -> tuple[Self, list[str]]:
        """Return the mapping, and notes about the columns that are not compared."""
        all_names = [name for table in tables for name in table.column_names]
        for name in (
            *column_options.key_columns,
            *column_options.ignored_columns,
            *column_options.types,
            *filter(None, [column_options.source_column]),
        ):
            if name not in all_names:
                raise InputError(f"There is no column {name!r}. {suggest_name(name, all_names)}")
        notes: list[str] = []
        alignment_specs = [*explicit_alignment, *explicit_alignment.values()]
        parts = (part.strip() for text in alignment_specs for part in text.split("+"))
        required_names = {*column_options.types, *alignment_specs, *parts}
        subtables = [
            _select_comparable_columns(table, column_options, required_names, notes) for table in tables
        ]
        groups: Sequence[tuple[ColumnGroup, ...]] = [((name,),) for name in subtables[0].column_names]
        if len(tables) > 1:
            groups = align_columns(subtables[0], subtables[1], explicit_alignment)
            if not groups:
                notes.append("No columns look alike, so whole rows were compared. --align pairs columns up.")
                groups = [(subtables[0].column_names, subtables[1].column_names)]
            for side, table in enumerate(subtables):
                aligned_names = {name for group in groups for name in group[side]}
                if unaligned := [name for name in table.column_names if name not in aligned_names]:
                    notes.append(
                        f"Not compared, as only the {_TABLE_NAMES[side]} has them: {', '.join(unaligned)}"
                    )
        groups = _join_coordinates(groups, subtables, column_options.types)
        if len(groups) > MAX_FIELDS:
            ranked_groups = sorted(
                groups, key=lambda group: -_compute_information(tables[0].get_column(group[0][0]))
            )
            notes.append(f"Only the {MAX_FIELDS} most informative of {len(groups):,} columns were compared")
            groups = [group for group in groups if group in ranked_groups[:MAX_FIELDS]]
        return cls(tuple(groups)), list(dict.fromkeys(notes))

    def get_column_names(self, side: int) -> list[str]:
        return [name for groups in self.column_groups for name in groups[side]]

    def extract_field_values(self, table: Table, side: int) -> list[pa.Array]:
        """Return one array per field from `table`, which has the columns of the fitted table `side`."""
        space = pa.scalar(" ", TEXT_TYPE)
        return [
            pc.binary_join_element_wise(*map(table.get_column, groups[side]), space)
            if len(groups[side]) > 1
            else table.get_column(groups[side][0])
            for groups in self.column_groups
        ]

    def infer_fields(
        self, tables: Sequence[Table], types: Mapping[str, str], custom_names: Sequence[str] = ()
    ) -> list[MatchField]:
        """Create the fields. Type detection tries the user's comparisons in `custom_names` first."""
        field_values = zip(
            *(self.extract_field_values(table, side) for side, table in enumerate(tables)), strict=True
        )
        fields = []
        for group, cells in zip(self.column_groups, field_values, strict=True):
            explicit_type = next((types[name] for side in group for name in side if name in types), None)
            fields.append(MatchField.from_columns("+".join(group[0]), cells, explicit_type, custom_names))
        return fields


def _select_comparable_columns(
    table: Table, column_options: ColumnOptions, required_names: set[str], notes: list[str]
) -> Table:
    """Drop keys, ignored columns, and row numbers that are not in `required_names`. Append to `notes`."""
    excluded_names = (
        *column_options.key_columns,
        *column_options.ignored_columns,
        column_options.source_column,
    )
    names = [name for name in table.column_names if name not in excluded_names]
    if not names:
        raise InputError("Every column is a key or ignored. Leave at least one to compare.")
    row_number_names = [
        name for name in names if name not in required_names and _is_row_number_column(table.get_column(name))
    ]
    if row_number_names and len(row_number_names) < len(names):
        notes.append(
            f"Not compared, as they only number the rows: {', '.join(row_number_names)}. "
            "--key shows them in results."
        )
        names = [name for name in names if name not in row_number_names]
    return table.select_columns(names)


def _join_coordinates(
    groups: Sequence[tuple[ColumnGroup, ...]], tables: Sequence[Table], types: Mapping[str, str]
) -> list[tuple[ColumnGroup, ...]]:
    """Join two adjacent fields into one if they hold degrees with several decimals in every table."""

    def has_degrees(group: tuple[ColumnGroup, ...]) -> bool:
        if any(len(names) > 1 or types.get(names[0], "coordinates") != "coordinates" for names in group):
            return False
        for table, (name,) in zip(tables, group, strict=True):
            values = sample_values(table.get_column(name)[:_COORDINATE_SAMPLE_SIZE])
            is_valid = np.abs(parse_plain_numbers(values)) <= 180
            is_precise = match_pattern(values, r"-?\d+\.\d{3,}")
            if not len(values) or not is_valid.all() or not (name in types or is_precise.mean() > 0.1):
                return False
        return True

    joined: list[tuple[ColumnGroup, ...]] = []
    follows_degrees = False
    for group in groups:
        is_degrees = has_degrees(group)
        if is_degrees and follows_degrees:
            joined[-1] = tuple(first + second for first, second in zip(joined[-1], group, strict=True))
        else:
            joined.append(group)
        follows_degrees = is_degrees and not follows_degrees
    return joined


def _is_row_number_column(cells: pa.Array) -> bool:
    """Return whether `cells` are unique, mostly consecutive integers with an optional prefix."""
    pattern = r"\D{0,12}\d{1,15}"
    if len(cells) < _MIN_ROW_NUMBER_ROWS or not all(
        match_pattern(part, pattern).all() for part in (cells[:20], cells)
    ):
        return False
    numbers = np.sort(pc.replace_substring_regex(cells, r"\D", "").cast(pa.int64()).to_numpy())
    return bool(np.diff(numbers).min() > 0 and np.median(np.diff(numbers)) == 1)


def _compute_information(cells: pa.Array) -> float:
    """Return the entropy of the non-empty `cells` times their count, in nats."""
    counts = cells.filter(pc.not_equal(cells, "")).value_counts().field("counts").to_numpy()
    return float((counts * np.log(counts.sum() / counts)).sum())


def align_columns(
    left: Table, right: Table, explicit_alignment: Mapping[str, str]
) -> list[tuple[ColumnGroup, ColumnGroup]]:
    """Return the pairs of column groups to compare, in the left table's column order.

    `explicit_alignment` maps left columns to right ones, each possibly several joined by +. The remaining
    columns are aligned by their profiles.
    """
    explicit_groups = [
        (_parse_column_group(left, left_spec), _parse_column_group(right, right_spec))
        for left_spec, right_spec in explicit_alignment.items()
    ]
    profiles = []
    for side, table in enumerate((left, right)):
        names = [
            name for name in table.column_names if all(name not in groups[side] for groups in explicit_groups)
        ]
        profiles.append({name: _compute_profile(name, table.get_column(name)) for name in names})
    inferred_groups = _assign_columns(*profiles) if all(profiles) else []
    for side in (0, 1) if inferred_groups else ():
        _extend_groups(inferred_groups, profiles, side)
    aligned = [*explicit_groups, *((left_group, right_group) for left_group, right_group in inferred_groups)]
    return sorted(aligned, key=lambda groups: left.get_column_index(groups[0][0]))


def _assign_columns(left: ColumnProfiles, right: ColumnProfiles) -> list[list[ColumnGroup]]:
    """Align columns one-to-one by maximizing the total profile cosine."""
    left_vectors, right_vectors = (
        _normalize_profiles(torch.stack(list(profiles.values()))).flatten(1) for profiles in (left, right)
    )
    is_same_name = np.equal.outer(
        *(np.array(list(map(_normalize_column_name, profiles)), object) for profiles in (left, right))
    )
    scores = (
        (left_vectors @ right_vectors.T).numpy() + _SAME_NAME_BONUS * is_same_name - _MIN_ALIGNMENT_SCORE
    ).clip(0)
    left_indices = np.flatnonzero(scores.any(1))
    right_indices = scores[left_indices].argmax(1)
    if len(set(right_indices)) < len(right_indices):  # otherwise every column gets its best partner
        from scipy.optimize import linear_sum_assignment

        left_indices, right_indices = linear_sum_assignment(scores, maximize=True)
    names = (list(left), list(right))
    return [
        [(names[0][left_index],), (names[1][right_index],)]
        for left_index, right_index in zip(left_indices, right_indices, strict=True)
        if scores[left_index, right_index] > 0
    ]


def _extend_groups(
    aligned_groups: list[list[ColumnGroup]], profiles: list[ColumnProfiles], side: int
) -> None:
    """Add unaligned columns of table `side` to the groups whose cosine they raise, in place.

    For example, first name and surname together align with the other table's full name.
    """

    def sum_profiles(table_index: int) -> Tensor:
        by_group = ([profiles[table_index][name] for name in group[table_index]] for group in aligned_groups)
        return torch.stack([torch.stack(members).sum(0) for members in by_group])

    def compute_cosines(dot_products: Tensor, totals: Tensor) -> Tensor:
        return (dot_products / (2 * totals).sqrt().clamp(min=1e-12)).sum(1)

    group_profiles, target_vectors = sum_profiles(side), _normalize_profiles(sum_profiles(1 - side))
    dot_products, totals = (group_profiles.sqrt() * target_vectors).sum(2), group_profiles.sum(2)
    for name, profile in profiles[side].items():
        if any(name in groups[side] for groups in aligned_groups):
            continue
        bucket_indices = find_nonzero(profile.any(0))  # a column changes only its nonzero buckets
        current_counts = group_profiles[..., bucket_indices]
        increments = (
            ((current_counts + profile[:, bucket_indices]).sqrt() - current_counts.sqrt())
            * target_vectors[..., bucket_indices]
        ).sum(2)
        new_cosines = compute_cosines(dot_products + increments, totals + profile.sum(1))
        gains = new_cosines - compute_cosines(dot_products, totals)
        if gains[best_index := int(gains.argmax())] > _MIN_COSINE_GAIN:
            aligned_groups[best_index][side] = tuple(
                column for column in profiles[side] if column in (*aligned_groups[best_index][side], name)
            )
            group_profiles[best_index] += profile
            dot_products[best_index] += increments[best_index]
            totals[best_index] += profile.sum(1)


def _parse_column_group(table: Table, text: str) -> ColumnGroup:
    names = (text,) if text in table.column_names else tuple(part.strip() for part in text.split("+"))
    if not all(names):
        raise InputError(
            f"--align takes a column on either side of =, not {text!r}. Use --ignore to drop one."
        )
    return tuple(table.column_names[table.get_column_index(name)] for name in names)


def _compute_profile(name: str, cells: pa.Array) -> Tensor:
    """Return the mean count per cell of hashed n-grams and words, `[2, _PROFILE_BUCKET_COUNT]`."""
    values = (
        MatchField.from_columns(name, [cells])
        .normalize_values(sample_values(cells), 0)
        .to_numpy(zero_copy_only=False)
    )
    feature_ids = (
        vectorize(values, torch.device("cpu")).feature_ids
        for vectorize in (SparseVectors.from_ngrams, SparseVectors.from_words)
    )
    counts = [
        torch.bincount(ids[ids > 0] % _PROFILE_BUCKET_COUNT, minlength=_PROFILE_BUCKET_COUNT)
        for ids in feature_ids
    ]
    return torch.stack(counts) / max(len(values), 1)


def _normalize_profiles(profiles: Tensor) -> Tensor:
    """Return unit vectors in which n-grams and words have equal weight."""
    return normalize(profiles.sqrt(), dim=2) / 2**0.5


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name
