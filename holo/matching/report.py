"""The report of a deduplicated table, or of two linked ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from holo.report.charts import compute_probability_histogram
from holo.report.page import Report, render_report
from holo.report.text_diff import MAX_DISPLAY_LENGTH, TextSegments, diff_texts, to_plain_segments
from holo.table.table import Table

if TYPE_CHECKING:
    from holo.matching.pipeline import MatchingResult

FieldColumns = Sequence[Sequence[Sequence[str]]]  # column names, indexed by field, then by table
_MAX_DISPLAYED_MEMBERS = 5  # rows per cluster
_WEIGHT_SAMPLE_SIZE = 2000  # matches over which each field's mean weight is computed
_CONFIDENT_PROBABILITY = 0.9  # matches below it are counted as uncertain


@dataclass(frozen=True)
class MatchingReportData:
    title: str
    tables: Sequence[Table]
    key_columns: Sequence[str]
    fields: FieldColumns
    comparison_types: Sequence[str]  # how each field was compared
    roles: Sequence[str]  # of each field
    pairs: pd.DataFrame  # as in pairs.csv
    near_twins: pd.DataFrame  # as in near_twins.csv
    clusters: np.ndarray | None  # [rows], or None for linkage
    # maps left and right rows to [pairs, fields + 2]: each field, the whole record, the prior
    compute_match_weights: Callable[[np.ndarray, np.ndarray], np.ndarray]
    counts: Mapping[str, int]
    min_probability: float
    notes: Sequence[str]


def report_matching_result(result: "MatchingResult", titles: Sequence[str] = ()) -> Report:
    """Render the report of `result`. `titles` has one entry per table."""
    from holo.matching.records import RecordPairs

    fit, records = result.fit, result.fit.records

    def compute_match_weights(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        record_indices = (
            fit.pairs.left.new_tensor(rows) for rows in (left, right + (records.right_offset or 0))
        )
        vectors = fit.comparison_vectors.reindex_pairs(records, RecordPairs(*record_indices))
        return fit.scorer.compute_contributions(vectors).cpu().numpy()

    return render_matching_report(
        MatchingReportData(
            title=" and ".join(titles) or ("Linked tables" if result.is_linkage else "Deduplicated table"),
            tables=result.tables,
            key_columns=result.column_options.key_columns,
            fields=result.field_mapping.column_groups,
            comparison_types=[column.field.column_type for column in records.encoded_fields],
            roles=result.roles,
            pairs=result.pairs,
            near_twins=result.near_twin_frame,
            clusters=None if result.is_linkage else result.cluster_ids.cpu().numpy(),
            compute_match_weights=compute_match_weights,
            counts=result.counts,
            min_probability=result.settings.deciding.min_probability,
            notes=result.notes,
        )
    )


def build_comparison_rows(
    tables: Sequence[Table],
    keys: Sequence[str],
    fields: FieldColumns,
    rows: Sequence[int],
    length: int = MAX_DISPLAY_LENGTH,
) -> list[dict[str, Any]]:
    """Return one display line per key and field, with differences from the first row marked.

    `rows[0]` indexes the first table, and the remaining `rows` index the last.
    """
    lines, sides = [], [0, *[-1] * (len(rows) - 1)]
    key_fields = [[[key] * (key in table.column_names) for table in tables] for key in keys]
    for index, field in enumerate([*key_fields, *fields]):
        first_text, *other_texts = (
            " ".join(filter(None, (tables[side].get_column(name)[row].as_py() for name in field[side])))
            for side, row in zip(sides, rows, strict=True)
        )
        texts: list[TextSegments] = [to_plain_segments(text, length) for text in (first_text, *other_texts)]
        if index >= len(keys):
            diffs = [diff_texts(first_text, other_text, length) for other_text in other_texts]
            texts = [diffs[0][0], *(other_segments for _, other_segments in diffs)]
        lines.append({"name": _format_field_name(field), "key": index < len(keys), "texts": texts})
    return lines


def _format_field_name(field: Sequence[Sequence[str]]) -> str:
    return " / ".join(dict.fromkeys(" + ".join(side) for side in field if side))


def render_matching_report(report_data: MatchingReportData) -> Report:
    pairs = report_data.pairs
    is_match = pairs["matched"].to_numpy(bool)
    pairs = pairs.assign(is_indirect=is_match & (pairs["probability"] < report_data.min_probability))
    matches = pairs[is_match].sort_values("probability", kind="stable")
    non_matches = pairs[~is_match].sort_values("probability", ascending=False, kind="stable")
    sample = matches.iloc[:: len(matches) // _WEIGHT_SAMPLE_SIZE + 1]
    mean_weights = _compute_pair_weights(report_data, sample).sum(0) / max(len(sample), 1)
    field_names = map(_format_field_name, report_data.fields)
    base_context = {
        "result": report_data,
        "fields": list(
            zip(
                field_names,
                report_data.comparison_types,
                mean_weights.tolist(),
                report_data.roles,
                strict=False,
            )
        ),
        "spread": compute_probability_histogram(pairs["probability"].to_numpy(), is_match),
        "matches": len(matches),
        "misses": len(non_matches),
        "doubtful": int((matches["probability"] < _CONFIDENT_PROBABILITY).sum()),
        "sizes": _count_cluster_sizes(report_data.clusters),
    }

    def build_context(max_rows: int) -> dict[str, Any]:
        card_count = max_rows // 6 + 1
        if report_data.clusters is None:
            leading = _build_cards(
                report_data, matches.iloc[card_count:].iloc[:: -(len(matches) // card_count + 1)]
            )
        else:
            leading = _build_cards(
                report_data,
                _find_weakest_links(report_data.clusters, matches, card_count),
                whole_clusters=True,
            )
        weakest = _build_cards(report_data, matches.head(card_count))
        nearest = _build_cards(report_data, non_matches.head(card_count))
        twins = _build_cards(report_data, report_data.near_twins.head(card_count))
        return base_context | {"leading": leading, "weakest": weakest, "nearest": nearest, "twins": twins}

    return render_report("matching.html", build_context)


def _compute_pair_weights(report_data: MatchingReportData, pairs: pd.DataFrame) -> np.ndarray:
    if pairs.empty:
        return np.zeros((0, len(report_data.fields) + 2))
    return report_data.compute_match_weights(
        *(pairs[side].to_numpy(copy=True) for side in ("left_row", "right_row"))
    )


def _find_weakest_links(clusters: np.ndarray, matches: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return the least probable match of each of the `count` largest clusters."""
    match_clusters = clusters[matches["left_row"].to_numpy()]
    links = matches.assign(
        cluster=match_clusters, size=np.bincount(clusters)[match_clusters]
    ).drop_duplicates("cluster")
    return links.sort_values(["size", "probability"], ascending=False, kind="stable").head(count)


def _build_cards(
    report_data: MatchingReportData, pairs: pd.DataFrame, whole_clusters: bool = False
) -> list[dict[str, Any]]:
    cards = []
    for pair, weights in zip(
        pairs.to_dict("records"), _compute_pair_weights(report_data, pairs).tolist(), strict=True
    ):
        rows = [pair["left_row"], pair["right_row"]]
        if whole_clusters:
            members = np.flatnonzero(report_data.clusters == pair["cluster"])
            rows = list(dict.fromkeys(rows + members[:_MAX_DISPLAYED_MEMBERS].tolist()))[
                :_MAX_DISPLAYED_MEMBERS
            ]
        lines = build_comparison_rows(report_data.tables, report_data.key_columns, report_data.fields, rows)
        *field_weights, record_weight, prior = weights
        for line, weight in zip(lines[len(report_data.key_columns) :], field_weights, strict=True):
            line["weight"] = weight
        scale = max(*map(abs, weights), 1)
        cards.append(
            {**pair, "rows": rows, "lines": lines, "whole": record_weight, "prior": prior, "scale": scale}
        )
    return cards


def _count_cluster_sizes(clusters: np.ndarray | None) -> list[tuple[str, int]]:
    """Return the histogram of cluster sizes of at least 2, without empty bins."""
    if clusters is None:
        return []
    lower_bounds = {"2": 2, "3": 3, "4": 4, "5": 5, "6 to 10": 6, "11 to 50": 11, "over 50": 51}
    counts, _ = np.histogram(np.bincount(clusters), [*lower_bounds.values(), np.inf])
    return [(name, count) for name, count in zip(lower_bounds, counts.tolist(), strict=True) if count]
