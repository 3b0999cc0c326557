"""Read match labels for pairs of rows from files and frames."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from holo.errors import InputError
from holo.evaluation.pair_metrics import MATCH_ANSWERS
from holo.io.dataframes import read_frame
from holo.io.sources import read_source
from holo.table.fingerprints import ROW_NOT_FOUND, locate_rows
from holo.table.table import Table

PAIR_SIDES = ("left", "right")
_MIN_CONSENSUS_PROBABILITY = 0.6  # of the inferred answer for a pair that workers have labelled


@dataclass(frozen=True)
class PairLabels:
    """One label per pair. Each row index refers to its own side's table."""

    left_rows: np.ndarray
    right_rows: np.ndarray
    is_match: np.ndarray
    notes: list[str]


def read_pair_labels(inputs: Any, tables: Sequence[Table], keys: Sequence[str]) -> PairLabels:
    """Read a path, a frame or a list of them. If two inputs label one pair, the later one applies."""
    sources = [] if inputs is None else inputs if isinstance(inputs, list | tuple) else [inputs]
    if not sources:
        return PairLabels(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, bool), [])
    answers = pd.concat([_read_answers(source, tables, keys) for source in sources], ignore_index=True)
    is_unmatched = (answers[list(PAIR_SIDES)] == ROW_NOT_FOUND).any(axis=1)
    if len(answers) and is_unmatched.all():
        raise InputError("None of the labelled rows is in the table any more. Give this table's own labels.")
    notes = (
        [f"Answers left out, as a row has changed or gone: {is_unmatched.sum():,}"]
        if is_unmatched.any()
        else []
    )
    answers = answers[~is_unmatched]
    if len(votes := answers[answers["worker"] != ""]):
        agreed, undecided_count = _aggregate_votes(votes)
        answers = pd.concat([agreed, answers[answers["worker"] == ""]])
        notes += (
            [f"Pairs left open, as their workers disagree: {undecided_count:,}"] if undecided_count else []
        )
    answers = answers.drop_duplicates(list(PAIR_SIDES), keep="last")
    left, right = (answers[side].to_numpy(np.int64) for side in PAIR_SIDES)
    return PairLabels(left, right, (answers["match"] == "yes").to_numpy(bool), notes)


def select_present_keys(table: Table, keys: Sequence[str]) -> list[str]:
    """Return the `keys` that `table` has. A key may belong to only one of two linked tables."""
    return [key for key in keys if key in table.column_names]


def _read_answers(source: Any, tables: Sequence[Table], keys: Sequence[str]) -> pd.DataFrame:
    """Return the validated answers of `source`, with the columns match, worker, left and right."""
    is_path = isinstance(source, str | PathLike)
    source_name = str(source) if is_path else "labels"
    table = (read_source(Path(source)) if is_path else read_frame(source)).table
    names = {name.strip().casefold().replace(" ", "_"): name for name in reversed(table.column_names)}
    if missing_names := [name for name in ("left_row", "right_row", "match") if name not in names]:
        raise InputError(
            f"{source_name} has no column {missing_names[0]!r}. "
            "Pair labels need left_row, right_row and match."
        )

    def get_texts(name: str) -> pd.Series:
        cells = table.get_column(names[name]).to_pylist() if name in names else [""] * len(table)
        return pd.Series(cells, dtype=str).str.strip()

    def raise_if_any(is_invalid: pd.Series, problem: str) -> None:
        if is_invalid.any():
            pair = ", ".join(
                repr(get_texts(name)[is_invalid.idxmax()]) for name in ("left_row", "right_row", "match")
            )
            raise InputError(f"{source_name}, answer {is_invalid.idxmax() + 1} ({pair}): {problem}.")

    answers = pd.DataFrame(
        {"match": get_texts("match").str.casefold().map(MATCH_ANSWERS), "worker": get_texts("worker")}
    )
    raise_if_any(
        answers["match"].isna(), "the match is neither yes nor no. Write one of them, or leave it empty"
    )
    answers = answers[answers["match"] != ""]
    for side, table_index in zip(PAIR_SIDES, (0, -1), strict=True):
        row_texts, fingerprints = (
            get_texts(name)[answers.index] for name in (f"{side}_row", f"{side}_print")
        )
        raise_if_any(
            ~row_texts.str.fullmatch(r"[0-9]{1,12}(\.0*)?"), f"{side}_row has no row number. Count from 0"
        )
        rows, has_fingerprint = row_texts.astype(float).astype(np.int64), fingerprints != ""
        range_problem = (
            f"the table has {len(tables[table_index]):,} rows. Count them from 0, without the header"
        )
        raise_if_any(~has_fingerprint & (rows >= len(tables[table_index])), range_problem)
        if has_fingerprint.any():
            table_keys = select_present_keys(tables[table_index], keys)
            row_numbers = rows[has_fingerprint].to_numpy()
            rows[has_fingerprint] = locate_rows(
                tables[table_index], table_keys, row_numbers, fingerprints[has_fingerprint].to_numpy(object)
            )
        answers[side] = rows
    is_resolved = (answers[list(PAIR_SIDES)] != ROW_NOT_FOUND).all(axis=1)
    if len(tables) == 1:
        raise_if_any(
            is_resolved & (answers["left"] == answers["right"]), "a row is paired with itself. Remove it"
        )
        answers[list(PAIR_SIDES)] = np.sort(answers[list(PAIR_SIDES)].to_numpy(), axis=1)
    is_contradictory = answers[is_resolved].groupby([*PAIR_SIDES, "worker"])["match"].transform("nunique") > 1
    raise_if_any(is_contradictory, "the pair is answered both yes and no. Keep one answer")
    return answers


def _aggregate_votes(votes: pd.DataFrame) -> tuple[pd.DataFrame, int]:
    """Return the pairs with a consensus answer, and the number of pairs without one."""
    from holo.crowd.dawid_skene import infer_truth

    consensus = infer_truth(
        list(zip(votes["left"], votes["right"], strict=True)),
        votes["worker"].to_numpy(object),
        votes["match"].to_numpy(object),
    )
    agreed = pd.DataFrame(list(consensus.tasks), columns=list(PAIR_SIDES)).assign(match=consensus.answers)
    return agreed[consensus.probabilities >= _MIN_CONSENSUS_PROBABILITY], int(
        (consensus.probabilities < _MIN_CONSENSUS_PROBABILITY).sum()
    )
