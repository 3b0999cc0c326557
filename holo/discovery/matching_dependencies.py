"""Discover matching dependencies: rows with similar, but different, texts in one column agree on another."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.discovery.profile import MinedRule, TableProfile
from holo.errors import InputError
from holo.rules.constraints import MatchingDependency
from holo.rules.implication import DependencyGraph
from holo.rules.predicates import format_column_name
from holo.rules.vertex_cover import find_exception_rows
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table

# Per measure, the thresholds that are tried, loosest first.
_THRESHOLDS_BY_MEASURE = {"edit_similarity": (0.8, 0.85, 0.9, 1), "jaccard": (0.6, 0.75, 1)}


def find_matching_dependencies(
    profile: TableProfile, dependency_graph: DependencyGraph
) -> Iterator[MinedRule]:
    """Yield, per text column and dependent, the rule that the most rows test, unless another implies it."""
    params = profile.hyperparameters.matching
    columns = [column for column in range(len(profile.value_counts)) if _is_name_column(profile, column)]
    columns = sorted(columns, key=lambda column: -len(profile.value_counts[column]))[: params.max_columns]
    value_ids = profile.value_ids.cpu().numpy()
    for column in columns:
        best_rules: dict[int, tuple[int, str, tuple[int, ...]]] = {}
        for similarity, left_rows, right_rows in _sample_similar_rows(profile, value_ids[column], column):
            for dependent, determinant, pair_count in _find_dependents(
                profile, value_ids, column, left_rows, right_rows
            ):
                # An equality must add a fair share of pairs to justify the longer rule.
                score = pair_count // (1 + len(determinant))
                if score > best_rules.get(dependent, (0,))[0]:
                    best_rules[dependent] = score, similarity, determinant
        implied_columns: set[int] = set()
        for dependent in sorted(best_rules, key=lambda index: -len(profile.value_counts[index])):
            if dependent not in implied_columns and (
                mined := _verify_rule(profile, column, dependent, *best_rules[dependent][1:])
            ):
                implied_columns |= dependency_graph.compute_closure([dependent])
                yield mined


def _is_name_column(profile: TableProfile, column: int) -> bool:
    """Return whether the column holds many short texts. Similar codes are usually different things."""
    params = profile.hyperparameters.matching
    if profile.get_column_kind(column) != "text" or len(profile.value_counts[column]) < params.min_pairs:
        return False
    texts = pa.array(profile.get_distinct_texts(column)[: params.max_probe_values], TEXT_TYPE)
    lengths, digit_counts = (
        pc.utf8_length(texts).to_numpy(),
        pc.count_substring_regex(texts, r"\d").to_numpy(),
    )
    return (
        params.min_text_length <= lengths.mean() <= params.max_text_length
        and 3 * digit_counts.sum() < lengths.sum()
    )


def _sample_similar_rows(
    profile: TableProfile, value_ids: np.ndarray, column: int
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield each similarity, and one pair of rows for each pair of different values that satisfies it."""
    from holo.rules.similarity import score_similar_pairs  # loads SciPy

    params, name = profile.hyperparameters.matching, profile.vocabulary.column_names[column]
    counts, texts = profile.value_counts[column].cpu().numpy(), profile.get_distinct_texts(column)
    # The rows are shuffled, so a prefix samples values by frequency.
    filled_rows = np.flatnonzero(value_ids >= 0)
    probe_rows = filled_rows[: params.max_probe_values]
    indexed_rows = filled_rows[np.sort(np.unique(value_ids[filled_rows], return_index=True)[1])]
    indexed_rows = indexed_rows[: params.max_indexed_values]
    tables = [
        Table((name,), (pa.array(texts[value_ids[rows]], TEXT_TYPE),)) for rows in (probe_rows, indexed_rows)
    ]
    for function, thresholds in _THRESHOLDS_BY_MEASURE.items():
        measure = f"{function}(fold({format_column_name(name)}))"
        probes, targets, scores = score_similar_pairs(f"{measure} >= {thresholds[0]}", *tables)
        left_values, right_values = value_ids[probe_rows[probes]], value_ids[indexed_rows[targets]]
        for threshold in thresholds:
            is_similar = (scores >= threshold) & (left_values != right_values)
            is_variant = is_similar & (counts[left_values] <= counts[right_values])
            sampled_fraction = len(indexed_rows) / len(counts)
            if (
                len(set(probes[is_variant]))
                < params.min_variant_fraction * len(probe_rows) * sampled_fraction
            ):
                break
            value_pairs = np.sort(np.stack([left_values, right_values], 1)[is_similar], 1)
            pairs = np.flatnonzero(is_similar)[np.unique(value_pairs, axis=0, return_index=True)[1]]
            pairs = pairs[:: len(pairs) // params.max_pairs + 1]
            yield f"{measure} >= {threshold}", probe_rows[probes[pairs]], indexed_rows[targets[pairs]]


def _find_dependents(
    profile: TableProfile, value_ids: np.ndarray, column: int, left_rows: np.ndarray, right_rows: np.ndarray
) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """Yield each column on which the row pairs agree, any column that must be equal, and the pair count."""
    params = profile.hyperparameters.matching
    left, right = value_ids[:, left_rows], value_ids[:, right_rows]
    is_compared = (left | right) >= 0
    is_equal = is_compared & (left == right)
    # Row 0 selects all pairs, and row c + 1 those that agree on column c.
    selections = np.vstack([np.ones(len(left_rows)), is_equal]).astype(np.float32)
    pair_counts, equal_counts = (selections @ mask.T.astype(np.float32) for mask in (is_compared, is_equal))
    chance = np.array(profile.chance_agreement)
    is_candidate = (
        (pair_counts >= params.min_pairs)
        & (chance <= params.max_baseline_agreement)
        & (equal_counts >= pair_counts * (chance + params.min_strength * (1 - chance)))
    )
    for selection, dependent in np.argwhere(is_candidate).tolist():
        determinant = (selection - 1,) if selection else ()
        if dependent in (column, *determinant) or (determinant and is_candidate[0, dependent]):
            continue
        if determinant:
            rows = [
                side.cpu().numpy()
                for side in profile.sample_group_pairs(profile.value_ids[determinant[0]])[:2]
            ]
            first, second = value_ids[dependent][np.stack(rows)]
            if (first == second).sum() >= params.max_baseline_agreement * ((first | second) >= 0).sum():
                continue  # the equality suffices
        yield dependent, determinant, int(pair_counts[selection, dependent])


def _verify_rule(
    profile: TableProfile, column: int, dependent: int, similarity: str, determinant: tuple[int, ...]
) -> MinedRule | None:
    """Count the support and the exceptions on all rows, where equal texts are similar too."""
    from holo.rules.similarity import build_matching_counter

    name, dependent_name, *determinant_names = names = profile.get_column_names(
        [column, dependent, *determinant]
    )
    dependency = MatchingDependency(
        (similarity,), (name,), tuple(determinant_names), dependent_name, is_learned=True
    )
    texts = profile.vocabulary.texts[profile.codes[:, [column, dependent, *determinant]].cpu().numpy()]
    table = Table(tuple(names), tuple(pa.array(cells, TEXT_TYPE) for cells in texts.T))
    types = {dependent_name: "text"} if profile.get_column_kind(dependent) == "text" else {}
    try:
        counter, codes = build_matching_counter(dependency, table, types, profile.codes.device)
        exception_count = int(find_exception_rows(counter, codes).sum())
    except InputError:  # too many similar pairs to check
        return None
    components = codes[:, 1].cpu().numpy()
    is_tested = (table.get_column(name).to_numpy(False) != "") & (
        profile.value_ids[dependent] >= 0
    ).cpu().numpy()
    support = int((np.bincount(components[is_tested])[components[is_tested]] > 1).sum())
    if (
        support < profile.min_support
        or exception_count > profile.hyperparameters.matching.max_exception_rate * support
    ):
        return None
    return MinedRule(dependency, "matching", support, exception_count)
