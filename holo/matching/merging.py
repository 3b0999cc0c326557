"""Merge each cluster into one canonical record, and list the conflicting values.

A clear majority decides a column's value. Otherwise a noisy channel model selects the value of which the
others are most likely corruptions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from holo.intension.character_model import CharacterModel
from holo.intension.hyperparameters import CharacterHyperparameters
from holo.io.base import TableSource
from holo.io.columns import ColumnOptions
from holo.io.writers import create_writer, to_contiguous_array
from holo.matching.pipeline import MatchingResult, add_key_columns
from holo.matching.survivorship import parse_keep_rules
from holo.realizer.hyperparameters import TypoHyperparameters
from holo.realizer.typos import TypoModel
from holo.similarity.edit_operations import compute_edit_operations
from holo.similarity.sorting import factorize_pairs, sort_with_order
from holo.table.dtypes import TEXT_TYPE
from holo.table.strings import MISSING_VALUE_PATTERN, is_nonblank, match_pattern
from holo.table.table import Table
from holo.tensor_ops import (
    arange_like,
    count_indices,
    expand_segments,
    factorize_keys,
    find_nonzero,
    gather_rows,
    hash_combine,
    map_parallel,
    segment_argmax,
    segment_max,
    segment_rank,
    segment_sum,
)

_CHARACTER_HYPERPARAMETERS = CharacterHyperparameters()  # matching has no settings for its character model
_TYPO_HYPERPARAMETERS = TypoHyperparameters()  # nor for its typo model
_MAX_CANDIDATES = 3  # values per cluster that the noisy channel model scores
_MAX_VOTE_MARGIN = 1  # a candidate has at most this many votes fewer than the most frequent value
_CHARACTER_MODEL_SAMPLE_SIZE = 2000  # distinct values per column that train the character model
_MAX_TYPO_EDITS = 4  # maximum edit distance of a typo
_ERROR_RATE = 0.1  # prior probability that a cell is corrupted
_P_TYPO, _P_CASE_CHANGE, _P_TRUNCATION, _P_SUBSTITUTION = 0.4, 0.1, 0.2, 0.3  # distribution of error types

_MAX_LISTED_ROWS = 2000  # per cluster in the `_rows` column; more would not fit in a spreadsheet cell


@dataclass(frozen=True)
class ValueSelection:
    selected_rows: Tensor  # [clusters], a row with the canonical value
    conflicting_rows: Tensor  # the rows with a different, non-blank value


@dataclass(frozen=True)
class MergedRecords:
    source_rows: list[np.ndarray]  # per column, `[clusters]`: the row of the canonical value
    provenance: dict[str, pa.Array]  # the added columns: each record's cluster and rows
    conflicts: pd.DataFrame

    @classmethod
    def from_result(cls, result: MatchingResult) -> Self:
        keep = result.settings.deciding.keep
        return cls.from_clusters(
            result.tables[0], result.column_options, result.cluster_ids, keep, result.encoded_columns
        )

    @classmethod
    def from_clusters(
        cls,
        table: Table,
        options: ColumnOptions,
        clusters: Tensor,
        keep: str,
        encoded_columns: Mapping[str, pa.DictionaryArray],
    ) -> Self:
        """Merge the rows of `table` by the rules in `keep`. Keys come from the cluster's first row.

        `encoded_columns` holds the columns that are dictionary-encoded already.
        """
        keys, keep_rules = options.key_columns, parse_keep_rules(keep, table, options.source_column)
        cluster_ids = clusters.cpu().numpy()
        members = sort_with_order(clusters, len(clusters))[1].cpu().numpy()
        offsets = np.concatenate([[0], np.bincount(cluster_ids).cumsum()])

        def select_values(name: str) -> ValueSelection:
            cells, rule = table.get_column(name), keep_rules.get(name, keep_rules.get(None))
            priorities = (
                None if rule is None else torch.as_tensor(rule(cells, cluster_ids), device=clusters.device)
            )
            return select_canonical_values(encoded_columns.get(name, cells), clusters, priorities)

        names = [name for name in table.column_names if name not in keys]
        selections = dict(zip(names, map_parallel(select_values, names, clusters.device), strict=True))
        source_rows, conflicts = [], []
        for name, cells in zip(table.column_names, table.columns, strict=True):
            if name in keys:
                source_rows.append(members[offsets[:-1]])
                continue
            selection = selections[name]
            source_rows.append(selection.selected_rows.cpu().numpy())
            conflicting_rows = selection.conflicting_rows.cpu().numpy()
            locations = {
                "cluster": cluster_ids[conflicting_rows],
                "column": pa.repeat(pa.scalar(name, TEXT_TYPE), len(conflicting_rows)),
                "row": conflicting_rows,
            }
            values = {
                "value": cells.take(conflicting_rows),
                "kept": cells.take(source_rows[-1][cluster_ids[conflicting_rows]]),
            }
            conflicts.append(pa.table(locations | values))
        conflict_frame = pa.concat_tables(conflicts).sort_by("cluster").to_pandas()
        member_lists = pa.LargeListArray.from_arrays(offsets, pa.array(members).cast(TEXT_TYPE))
        rows = pc.list_slice(member_lists, 0, _MAX_LISTED_ROWS)
        provenance = {
            make_unique_name("_cluster", table.column_names): pa.array(np.arange(len(rows))),
            make_unique_name("_rows", table.column_names): pc.binary_join(rows, pa.scalar(" ", TEXT_TYPE)),
        }
        return cls(
            source_rows,
            provenance,
            add_key_columns(conflict_frame, table, keys, conflict_frame["row"].to_numpy()),
        )

    def write_file(self, source: TableSource, directory: Path) -> str:
        """Write the records in the format and column types of `source`, and return the file name."""
        writer = create_writer(source, None)
        columns = [
            writer.encode_column(source.get_typed_column(column_index)).take(rows)
            for column_index, rows in enumerate(self.source_rows)
        ]
        columns += map(writer.encode_column, self.provenance.values())
        path = directory / f"merged{writer.suffix}"
        writer.write_batches(path, [*source.table.column_names, *self.provenance], iter([columns]))
        return path.name

    def to_frame(self, template: Any) -> Any:
        """Return a frame with the class and dtypes of `template`, or a pandas frame for a NumPy array."""
        if isinstance(template, pd.DataFrame | np.ndarray):
            frame = pd.DataFrame(template)
            cells = [
                frame.iloc[rows, column_index].reset_index(drop=True)
                for column_index, rows in enumerate(self.source_rows)
            ]
            merged = pd.concat(cells, axis=1).set_axis(frame.columns, axis=1)
            for name, values in self.provenance.items():
                empty_levels = ("",) * (frame.columns.nlevels - 1)
                merged[(name, *empty_levels) if empty_levels else name] = values.to_pandas()
            return merged
        table = template if isinstance(template, pa.Table) else template.to_arrow()
        cells = [
            to_contiguous_array(table.column(column_index)).take(rows)
            for column_index, rows in enumerate(self.source_rows)
        ]
        merged = pa.table([*cells, *self.provenance.values()], [*table.column_names, *self.provenance])
        return merged if table is template else type(template)(merged)


def select_canonical_values(
    cells: pa.Array, clusters: Tensor, priorities: Tensor | None = None
) -> ValueSelection:
    """Select one of `cells` per cluster. Any value is preferred to a null placeholder, and that to a blank.

    `clusters` is `[rows]`, with consecutive ids from 0. If `priorities`, `[rows]`, is given, only the
    values of the rows with the highest priority compete.
    """
    encoded, cluster_count = cells.dictionary_encode(), int(clusters.max()) + 1 if len(clusters) else 0
    codes = clusters.new_tensor(encoded.indices.to_numpy())
    selected_rows = -segment_max(-arange_like(clusters), clusters, cluster_count)
    first_codes = gather_rows(codes, selected_rows)
    # Most clusters have one value, so their first row is selected.
    is_mixed = segment_sum(codes != gather_rows(first_codes, clusters), clusters, cluster_count) > 0
    mixed_clusters, rows = find_nonzero(is_mixed), find_nonzero(gather_rows(is_mixed, clusters))
    if not len(rows):
        return ValueSelection(selected_rows, rows)
    selection = _select_among_values(
        encoded.dictionary,
        gather_rows(codes, rows),
        gather_rows(is_mixed.cumsum(0) - 1, gather_rows(clusters, rows)),
        None if priorities is None else gather_rows(priorities, rows),
        segment_sum((~is_mixed).long(), first_codes, len(encoded.dictionary)),
    )
    selected_rows.scatter_(0, mixed_clusters, gather_rows(rows, selection.selected_rows))
    return ValueSelection(selected_rows, gather_rows(rows, selection.conflicting_rows))


def _select_among_values(
    texts: pa.Array, codes: Tensor, clusters: Tensor, priorities: Tensor | None, other_counts: Tensor
) -> ValueSelection:
    """As `select_canonical_values`, for the `codes` of `texts`.

    `other_counts`, `[texts]`, is the number of clusters outside `clusters` that contain each text.
    """
    cluster_count = int(clusters.max()) + 1
    is_blank, is_missing = (
        torch.as_tensor(mask, device=clusters.device)
        for mask in (~is_nonblank(texts), match_pattern(texts, rf"(?i)\s*(?:{MISSING_VALUE_PATTERN})?\s*"))
    )
    is_blank &= is_missing
    candidate_clusters, values, candidate_indices = factorize_pairs(
        clusters, codes, max(cluster_count, len(texts))
    )
    counts = count_indices(candidate_indices, len(values))
    votes = torch.where(is_missing[values], -1 - is_blank[values].long(), counts)
    if priorities is not None:
        priorities = segment_max(priorities, candidate_indices, len(values)).masked_fill(
            votes < 0, -torch.inf
        )
        is_preferred = (
            priorities >= segment_max(priorities, candidate_clusters, cluster_count)[candidate_clusters]
        )
        votes = torch.where(is_preferred, votes, votes.clamp(max=0))
    # A clear majority needs no model.
    is_contender = (votes > 0) & (
        votes >= segment_max(votes, candidate_clusters, cluster_count)[candidate_clusters] - _MAX_VOTE_MARGIN
    )
    contender_counts = segment_sum(is_contender, candidate_clusters, cluster_count)[candidate_clusters]
    oversized_indices = find_nonzero(is_contender & (contender_counts > _MAX_CANDIDATES))
    is_contender[oversized_indices] = (
        segment_rank(candidate_clusters[oversized_indices], votes[oversized_indices]) < _MAX_CANDIDATES
    )
    contested_indices = find_nonzero(is_contender & (contender_counts > 1))
    scores = votes.double() - 1e9
    if len(contested_indices):
        cluster_counts = (other_counts + count_indices(values, len(texts))) * ~is_missing
        contenders = (
            candidate_clusters[contested_indices],
            values[contested_indices],
            counts[contested_indices],
        )
        scores[contested_indices] = _compute_log_posteriors(texts, cluster_counts, *contenders)
    is_selected = candidate_indices == segment_argmax(scores, candidate_clusters, cluster_count)[clusters]
    return ValueSelection(
        segment_argmax(is_selected.long(), clusters, cluster_count),
        find_nonzero(~is_selected & ~is_blank[codes]),
    )


def _compute_log_posteriors(
    texts: pa.Array, cluster_counts: Tensor, candidate_clusters: Tensor, values: Tensor, counts: Tensor
) -> Tensor:
    """Return each candidate's log prior plus the log likelihood of its cluster's other candidates as errors.

    `candidate_clusters` (sorted), `values` and `counts` are `[candidates]`. `cluster_counts` is `[texts]`:
    the number of clusters that contain each text.
    """
    distinct_codes, values = factorize_keys(values)
    distinct_texts = _take_texts(texts, distinct_codes)
    log_priors = _compute_log_priors(texts, cluster_counts, distinct_codes, distinct_texts)[values]
    candidate_counts = candidate_clusters.unique_consecutive(return_counts=True)[1]
    true_indices, positions = expand_segments(candidate_counts.repeat_interleave(candidate_counts))
    observed_indices = true_indices - expand_segments(candidate_counts)[1][true_indices] + positions
    true_indices, observed_indices = (
        true_indices[true_indices != observed_indices],
        observed_indices[true_indices != observed_indices],
    )
    likelihoods = _P_SUBSTITUTION * log_priors[observed_indices].exp()
    similar_indices, edits = compute_edit_operations(
        distinct_texts, values[true_indices], values[observed_indices]
    )
    typo_model = TypoModel.from_prior(1, values.device, _TYPO_HYPERPARAMETERS)
    column_indices = torch.zeros_like(similar_indices)
    character_probs = typo_model.compute_character_probs(
        edits.added_code_points, column_indices[edits.added_pair_indices], _TYPO_HYPERPARAMETERS
    )
    is_typo = edits.edit_counts.sum(1) <= _MAX_TYPO_EDITS
    typo_likelihoods = (
        typo_model.compute_likelihood(edits, column_indices, character_probs, _TYPO_HYPERPARAMETERS) * is_typo
    )
    truncation_likelihoods = (edits.is_prefix_or_suffix & (edits.length_changes < 0)) / edits.source_lengths
    likelihoods[similar_indices] += (
        _P_TYPO * typo_likelihoods
        + _P_CASE_CHANGE * edits.is_case_change
        + _P_TRUNCATION * truncation_likelihoods
    )
    return log_priors + segment_sum(
        counts[observed_indices] * (_ERROR_RATE * likelihoods).log(), true_indices, len(values)
    )


def _compute_log_priors(
    texts: pa.Array, cluster_counts: Tensor, distinct_codes: Tensor, distinct_texts: np.ndarray
) -> Tensor:
    """Return log priors from each value's frequency in other clusters, smoothed by a character model."""
    training_codes = find_nonzero(cluster_counts > 0)
    sample_size = min(_CHARACTER_MODEL_SAMPLE_SIZE, len(training_codes))
    training_codes = training_codes[
        hash_combine(arange_like(training_codes), 0, 1).topk(sample_size, largest=False).indices
    ]
    character_model = CharacterModel.fit(
        _take_texts(texts, training_codes), torch.zeros_like(training_codes), _CHARACTER_HYPERPARAMETERS
    )
    is_in_training = torch.isin(distinct_codes, training_codes)
    scores = character_model.score_texts(
        distinct_texts,
        torch.zeros_like(distinct_codes),
        is_in_training,
        _CHARACTER_HYPERPARAMETERS,
    )
    novel_counts = scores.novel_log_probs.double().clamp(min=-600).exp() * ((cluster_counts == 1).sum() + 1)
    return ((cluster_counts[distinct_codes] - 1 + novel_counts) / cluster_counts.sum()).log()


def _take_texts(texts: pa.Array, codes: Tensor) -> np.ndarray:
    return texts.take(codes.cpu().numpy()).to_numpy(zero_copy_only=False)


def make_unique_name(name: str, existing_names: Sequence[str]) -> str:
    return make_unique_name(f"_{name}", existing_names) if name in existing_names else name
