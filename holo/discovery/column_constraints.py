"""Mine keys, and the formats of single columns: closed value lists and regular expressions.

The shape of a text replaces each digit by `9`, each capital by `A` and each lowercase letter by `a`.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import groupby

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch

from holo.discovery.dependencies import is_typo_or_placeholder
from holo.discovery.lattice import ColumnLattice
from holo.discovery.profile import ColumnSet, MinedRule, TableProfile
from holo.rules.counting import renumber_keys
from holo.rules.implication import DependencyGraph
from holo.rules.predicates import CellReference, MembershipPredicate, RegexPredicate, build_pair_comparison
from holo.rules.rule import Rule
from holo.table.strings import MISSING_VALUE_PATTERN, match_pattern
from holo.table.vocabulary import NULL_CODE

_SHAPE_PATTERNS = {"9": r"\d", "A": "[A-Z]", "a": "[a-z]"}


def find_key_rules(
    lattice: ColumnLattice, dependency_graph: DependencyGraph, max_exception_rate: float
) -> Iterator[MinedRule]:
    """Yield `unique` rules for column sets that have far fewer duplicates than chance would produce."""
    params = lattice.profile.hyperparameters.keys
    profile, keys = lattice.profile, list[ColumnSet]()
    min_support = max(params.min_fill_fraction * profile.row_count, profile.min_support)
    single_columns = [
        (column,)
        for column, counts in enumerate(profile.value_counts)
        if len(counts) >= (1 - max_exception_rate) * counts.sum() > 0
    ]
    composites = [
        columns
        for columns, statistics in lattice.statistics.items()
        if len(columns) > 1 and statistics.duplicate_fraction <= max_exception_rate
    ]
    composites.sort(key=lambda columns: (len(columns), lattice.statistics[columns].duplicate_fraction))
    for columns in single_columns + composites:
        if any(dependency_graph.compute_closure(columns).issuperset(key) for key in keys):
            continue
        if (
            len(columns) > 1
            and _estimate_duplicate_count(profile, columns, profile.row_count) < 2 * params.min_chance_ratio
        ):
            continue
        groups = profile.compute_group_keys(columns)
        support = int((groups != NULL_CODE).sum())
        duplicate_count = support - int(renumber_keys(groups).max() + 1)
        if support < min_support or duplicate_count > max_exception_rate * support:
            continue
        expected_count = _estimate_duplicate_count(profile, columns, support)
        is_significant = expected_count >= params.min_chance_ratio * (duplicate_count + 0.5)
        if is_significant or (
            len(columns) == 1 and not duplicate_count and _is_identifier(profile, columns[0])
        ):
            keys.append(columns)
            equalities = tuple(build_pair_comparison(name, "=") for name in profile.get_column_names(columns))
            yield MinedRule(Rule(equalities, is_learned=True), "key", support, duplicate_count)
            if len(columns) > 1:  # further composite keys mostly replace a column by a near-equivalent
                return


def _estimate_duplicate_count(profile: TableProfile, columns: ColumnSet, row_count: int) -> float:
    """Return the expected number of duplicates among `row_count` independently drawn rows."""
    if len(columns) > 1:  # exclude the agreement of each row with itself
        collision_probability = math.prod(
            max(profile.chance_agreement[column] - 1 / int(profile.value_counts[column].sum()), 0)
            for column in columns
        )
    else:
        params = profile.hyperparameters.keys
        collision_probability = _estimate_collision_probability(
            profile.get_distinct_texts(columns[0])[: params.collision_sample_texts],
            params.collision_suffix_length,
        )
    mean_rows = max(row_count * collision_probability, 1e-12)  # per possible value
    return row_count * (1 + math.expm1(-mean_rows) / mean_rows)


def _estimate_collision_probability(texts: np.ndarray, suffix_length: int) -> float:
    """Return the probability that two texts are equal if each character position is independent."""
    code_points = np.array([text[::-1][:suffix_length] for text in texts], f"U{suffix_length}").view(
        np.uint32
    )
    counts = (
        np.unique(position_codes, return_counts=True)[1]
        for position_codes in code_points.reshape(len(texts), -1).T
    )
    return math.prod(float(((count / len(texts)) ** 2).sum()) for count in counts)


def _is_identifier(profile: TableProfile, column: int) -> bool:
    """Recognize codes, email addresses and hashes, whose value space is too large to expect duplicates."""
    texts = pa.array(profile.get_distinct_texts(column), pa.large_string())
    return (
        profile.get_column_kind(column) == "text"
        and match_pattern(texts, r"\S*[\d@]\S*").mean()
        >= profile.hyperparameters.keys.min_identifier_fraction
    )


def find_format_rules(
    profile: TableProfile, identifier_columns: Collection[int], max_exception_rate: float
) -> Iterator[MinedRule]:
    """Yield at most one `in` or `matches` rule per column.

    `identifier_columns` determine another column, so their numbers are labels and not quantities.
    """
    params = profile.hyperparameters.formats
    for column, name in enumerate(profile.vocabulary.column_names):
        support = int(profile.value_counts[column].sum())
        if (
            support < profile.min_support
            or profile.get_column_kind(column) == "date"
            or profile.chance_agreement[column] > params.max_chance_agreement
        ):
            continue
        predicate: MembershipPredicate | RegexPredicate
        if values := _find_listed_values(profile, column):
            literals = tuple(profile.build_literal(column, value) for value in values)
            predicate = MembershipPredicate(CellReference(name), literals, is_negated=True)
        elif pattern := _infer_pattern(profile, column, column in identifier_columns):
            predicate = RegexPredicate(CellReference(name), pattern, is_negated=True)
        else:
            continue
        rule = Rule((predicate,), is_learned=True)
        allowed_rate = max(params.exception_factor * max_exception_rate, params.min_exception_rate)
        if (exception_count := profile.count_exceptions(rule)) <= allowed_rate * support:
            yield MinedRule(rule, "format", support, exception_count)


def _find_listed_values(profile: TableProfile, column: int) -> list[int]:
    """Return the frequent value IDs if all other values are typos or very rare, else an empty list."""
    params = profile.hyperparameters.formats
    counts, order = profile.value_counts[column].sort(descending=True, stable=True)
    total = int(counts.sum())
    if (
        profile.get_column_kind(column) != "text"
        or counts[: params.max_listed_values].sum() < params.min_list_coverage * total
    ):
        return []
    frequent_values = order[: params.max_listed_values]
    is_typo = is_typo_or_placeholder(
        profile, column, order.repeat_interleave(len(frequent_values)), frequent_values.repeat(len(order))
    )
    is_valid = ~is_typo.view(len(order), -1).any(1) | (counts >= params.min_shape_fraction / 2 * total)
    is_listed = is_valid & (counts >= max(params.min_listed_count, params.min_listed_fraction * total))
    values = order[is_listed].tolist()
    is_closed = (
        counts[is_valid & ~is_listed].sum() <= params.max_unlisted_fraction * total
        and not (is_valid & ~is_listed & (counts > params.max_unlisted_count)).any()
    )
    is_short = all(len(text) <= params.max_length for text in profile.get_distinct_texts(column)[values])
    return values if is_closed and is_short and 2 <= len(values) <= params.max_listed_values else []


def _infer_pattern(profile: TableProfile, column: int, is_identifier: bool) -> str | None:
    """Return a regular expression for a column of codes, if a few shapes cover all that recur."""
    params = profile.hyperparameters.formats
    column_codes, vocabulary = profile.vocabulary.codes_by_column[column], profile.vocabulary
    if len(column_codes) <= params.max_listed_values:
        return None
    counts = torch.bincount(profile.codes[:, column], minlength=len(vocabulary)).cpu().numpy()[column_codes]
    shapes = pc.utf8_slice_codeunits(
        pa.array(vocabulary.texts[column_codes], pa.large_string()), 0, params.max_length + 1
    )
    shapes = pc.replace_substring_regex(shapes, rf"^\s*(?i:{MISSING_VALUE_PATTERN})?\s*$", "")
    for symbol, pattern in _SHAPE_PATTERNS.items():
        shapes = pc.replace_substring_regex(shapes, pattern, symbol)
    fractions = (
        pd.Series(counts).groupby(shapes.to_numpy(zero_copy_only=False)).sum().drop("", errors="ignore")
    )
    fractions = fractions.sort_values(ascending=False, kind="stable") / max(fractions.sum(), 1)
    frequent_shapes = fractions.index[fractions >= params.min_shape_fraction].tolist()
    if (
        not 0 < len(frequent_shapes) <= params.max_shapes
        or np.count_nonzero(counts > 0) <= params.max_listed_values
    ):
        return None
    if profile.get_column_kind(column) == "number":
        is_code = (
            len(frequent_shapes) == 1
            and re.fullmatch("9{3,}" if is_identifier else "9{7,}", frequent_shapes[0]) is not None
        )
    else:
        is_code = all(len(shape) <= params.max_length and "9" in shape for shape in frequent_shapes)
        is_code |= len(frequent_shapes) == 1 and re.fullmatch("A{1,4}|a{1,3}", frequent_shapes[0]) is not None
        is_code &= profile.chance_agreement[column] < params.max_pattern_chance_agreement
    # Typos have varied shapes. A recurring shape is a valid variant, which the pattern would reject.
    has_other_shape = (fractions.iloc[len(frequent_shapes) :] > 0.5 * params.min_shape_fraction).any()
    return _build_pattern(frequent_shapes) if is_code and not has_other_shape else None


def _build_pattern(shapes: list[str]) -> str:
    """Convert `shapes` to a regular expression, merging shapes that differ only in run lengths."""
    lengths: dict[tuple[str, ...], list[tuple[int, ...]]] = defaultdict(list)
    for shape in shapes:
        symbols, run_lengths = zip(*((symbol, len(list(run))) for symbol, run in groupby(shape)), strict=True)
        lengths[symbols].append(run_lengths)
    alternatives = (
        map(_format_run, symbols, np.min(run_lengths, 0), np.max(run_lengths, 0))
        for symbols, run_lengths in lengths.items()
    )
    return "|".join(map("".join, alternatives))


def _format_run(symbol: str, min_length: int, max_length: int) -> str:
    pattern = _SHAPE_PATTERNS.get(symbol) or "\\" * (symbol in "\\.^$|?*+()[]{}") + symbol
    if min_length < max_length:
        return f"{pattern}{{{min_length},{max_length}}}"
    return f"{pattern}{{{max_length}}}" if max_length > 1 else pattern
