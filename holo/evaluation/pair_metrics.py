"""Pair- and cluster-level metrics of a matching result against the true clusters or pairs."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from holo.errors import InputError
from holo.evaluation.cell_metrics import compute_precision_recall_f1
from holo.io.results import ResultDirectory
from holo.io.sources import read_source

MATCH_ANSWERS = {
    **dict.fromkeys(("yes", "y", "true", "1", "match", "same"), "yes"),
    **dict.fromkeys(("no", "n", "false", "0", "different"), "no"),
    **dict.fromkeys(("", "?", "unsure", "skip"), ""),
}


Metrics = dict[str, float]
_PAIR_COLUMNS = ["left_row", "right_row"]


def is_matching_run(path: Path) -> bool:
    return ResultDirectory(path).summary.get("task") == "matching"


def evaluate_matching_run(path: Path, truth: str, sheet: str | None = None) -> Metrics:
    """Evaluate the result in `path` against the table at `truth` (worksheet `sheet`)."""
    directory = ResultDirectory(path)
    directory.check_command(is_matching_run(path), "dedupe or link")
    table = read_source(truth, sheet=sheet).table
    truth_frame = pd.DataFrame(
        {name: table.get_column(name).to_pandas().str.strip() for name in table.column_names}, dtype=str
    )
    return (_evaluate_links if directory.summary["command"] == "link" else _evaluate_clusters)(
        directory, truth_frame
    )


def compute_cluster_metrics(predicted: np.ndarray, expected: np.ndarray) -> Metrics:
    """Return pairwise metrics, and exact-match metrics over the clusters with several rows.

    `predicted` and `expected` hold the cluster id of each row.
    """
    assignments = pd.DataFrame({"found": predicted, "true": expected})
    sizes = [
        assignments.groupby(names)["found"].transform("size")
        for names in (["found", "true"], "found", "true")
    ]
    is_exact_match = (sizes[0] == sizes[1]) & (sizes[0] == sizes[2])
    cluster_counts = [
        (1 / size[(size > 1) & mask]).sum()
        for size, mask in zip(sizes, (is_exact_match, True, True), strict=True)
    ]
    return compute_precision_recall_f1(
        "pair", *((size - 1).sum() / 2 for size in sizes)
    ) | compute_precision_recall_f1("cluster", *cluster_counts)


def _evaluate_clusters(directory: ResultDirectory, truth: pd.DataFrame) -> Metrics:
    summary, result = directory.summary, directory.read_csv("clusters.csv")
    predicted, expected = result["cluster"].to_numpy(), _get_true_clusters(result, truth, summary["keys"])
    metrics = compute_cluster_metrics(predicted, expected)
    if summary["command"] == "dedupe":
        left, right = directory.read_parquet("candidates.parquet", _PAIR_COLUMNS).to_numpy().T
        is_true_pair = expected[left] == expected[right]
        reachable_clusters = _find_components(len(expected), left[is_true_pair], right[is_true_pair])
        metrics["blocking_recall"] = compute_cluster_metrics(reachable_clusters, expected)["pair_recall"]
    if labelled_pairs := summary.get("labelled_pairs"):
        is_unlabelled = ~np.isin(np.arange(len(expected)), labelled_pairs)
        metrics["unlabelled_pair_f1"] = compute_cluster_metrics(
            predicted[is_unlabelled], expected[is_unlabelled]
        )["pair_f1"]
    return metrics


def _get_true_clusters(result: pd.DataFrame, truth: pd.DataFrame, keys: list[str]) -> np.ndarray:
    """Return the true cluster id of each result row. `truth` lists clusters by row, or matching pairs."""
    id_columns = [name for name in ("row", *keys) if name in result]
    for name in id_columns:
        if {f"left_{name}", f"right_{name}"} <= set(truth):
            pair_rows = (
                _find_indices(result[name], _select_matches(truth)[f"{side}_{name}"], "result")
                for side in ("left", "right")
            )
            return _find_components(len(result), *pair_rows)
    other_columns = [name for name in truth if name not in id_columns]
    if "cluster" not in other_columns and len(other_columns) != 1:
        raise InputError(
            "The truth needs a column cluster, beside row or the key; or the columns left_row and right_row."
        )
    clusters = truth["cluster" if "cluster" in other_columns else other_columns[0]]
    if common_ids := [name for name in id_columns if name in truth]:
        clusters = clusters.iloc[_find_indices(truth[common_ids[-1]], result[common_ids[-1]], "truth")]
    elif len(truth) != len(result):
        raise InputError(
            f"The truth has {len(truth):,} rows and the result {len(result):,}. "
            "Give it a column row, or the key."
        )
    return np.where(clusters == "", -1 - np.arange(len(clusters)), pd.factorize(clusters)[0])


def _evaluate_links(directory: ResultDirectory, truth: pd.DataFrame) -> Metrics:
    matches, candidates = directory.read_csv("matches.csv"), directory.read_parquet("candidates.parquet")
    key_columns = [
        next((name for name in matches.columns[3:] if name.startswith(side)), "")
        for side in ("left", "right")
    ]
    if set(_PAIR_COLUMNS) <= set(truth):
        result_columns = truth_columns = _PAIR_COLUMNS
    elif all(key_columns) and truth.shape[1] > 1:
        result_columns, truth_columns = (
            key_columns,
            key_columns if set(key_columns) <= set(truth) else list(truth.columns[:2]),
        )
    else:
        raise InputError(
            "The truth needs the columns left_row and right_row, or link with --key and list the keys."
        )

    def build_pair_index(frame: pd.DataFrame, names: list[str]) -> pd.MultiIndex:
        return pd.MultiIndex.from_frame(frame[names].astype(str)).unique()

    def compute_pair_metrics(predicted: pd.MultiIndex, expected: pd.MultiIndex) -> Metrics:
        return compute_precision_recall_f1(
            "pair", predicted.isin(expected).sum(), len(predicted), len(expected)
        )

    expected, predicted = (
        build_pair_index(_select_matches(truth), truth_columns),
        build_pair_index(matches, result_columns),
    )
    metrics = compute_pair_metrics(predicted, expected)
    metrics["blocking_recall"] = (
        float(expected.isin(build_pair_index(candidates, result_columns)).mean()) if len(expected) else 1.0
    )
    if labelled_pairs := directory.summary.get("labelled_pairs"):
        labelled_index = build_pair_index(
            candidates.merge(pd.DataFrame(labelled_pairs, columns=_PAIR_COLUMNS)), result_columns
        )
        expected, predicted = (
            pairs[
                ~pairs.isin(labelled_index.levels[0], level=0)
                & ~pairs.isin(labelled_index.levels[1], level=1)
            ]
            for pairs in (expected, predicted)
        )
        metrics["unlabelled_pair_f1"] = compute_pair_metrics(predicted, expected)["pair_f1"]
    return metrics


def _select_matches(truth: pd.DataFrame) -> pd.DataFrame:
    """Drop the non-matching pairs, which `truth` contains if it is a labels file."""
    return truth[truth["match"].str.casefold().map(MATCH_ANSWERS) == "yes"] if "match" in truth else truth


def _find_indices(ids: pd.Series, query_ids: pd.Series, table_name: str) -> np.ndarray:
    """Return the index in `ids` of each of `query_ids`. `table_name` names `ids` in error messages."""
    if not ids.is_unique:
        raise InputError(f"The {table_name} has a {ids.name} twice. Give the truth by row, each row once.")
    indices = pd.Index(ids).get_indexer(query_ids)
    if (indices < 0).any():
        missing = query_ids[indices < 0].iloc[0]
        raise InputError(f"The {table_name} has no {ids.name} {missing!r}. Give the truth of the same table.")
    return indices


def _find_components(node_count: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    edges = coo_array((np.ones(len(left)), (left, right)), (node_count, node_count))
    return connected_components(edges, directed=False)[1]
