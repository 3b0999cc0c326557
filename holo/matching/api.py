"""`holo.dedupe`, `holo.link` and their results."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from holo.io.columns import ColumnNames, ColumnOptions
from holo.io.dataframes import label_to_column_name, read_frame
from holo.io.output_directory import write_atomically
from holo.io.read_options import apply_encoding_argument
from holo.io.text_file import read_text_file
from holo.matching.artifacts import build_pair_question_table
from holo.matching.linked_table import build_linked_frame
from holo.matching.merging import MergedRecords
from holo.matching.model_format import MATCHER_FORMAT
from holo.matching.pipeline import MatchingResult, match_tables
from holo.matching.report import report_matching_result
from holo.matching.settings import MatchSettings, build_match_overrides
from holo.progress import StageTracker
from holo.report.page import Report
from holo.tensor_ops import use_float32_default

type MatchRules = str | PathLike[str] | Sequence[str] | None


@dataclass(frozen=True, repr=False)
class _BaseResult:
    """The attributes that `DedupeResult` and `LinkResult` share."""

    _result: MatchingResult

    @property
    def pairs(self) -> pd.DataFrame:
        """The candidate pairs that match or nearly match, as in pairs.csv."""
        return self._result.pairs

    @cached_property
    def questions(self) -> pd.DataFrame:
        """The most informative pairs to label. Fill in `match`, and pass the frame back as `labels`."""
        return build_pair_question_table(self._result)

    @property
    def kinds(self) -> dict[str, str]:
        """The comparison type of each field."""
        return {
            column.field.name: column.field.column_type for column in self._result.fit.records.encoded_fields
        }

    @property
    def roles(self) -> dict[str, str]:
        """The role of each field: identifying, descriptive or distinguishing."""
        return dict(zip(self.kinds, self._result.roles, strict=True))

    @property
    def near_twins(self) -> pd.DataFrame:
        """The pairs that would match but for a distinguishing field, as in near_twins.csv."""
        return self._result.near_twin_frame

    @property
    def counts(self) -> dict[str, int]:
        return self._result.counts

    @property
    def notes(self) -> list[str]:
        """Messages about skipped columns, labels and candidates."""
        return self._result.notes

    @use_float32_default
    def explain(self, left_row: int, right_row: int) -> pd.DataFrame:
        """Return each field's contribution to the match log odds of any two rows."""
        return self._result.checkpoint.explain_pair(left_row, right_row)

    def report(self) -> Report:
        """Return the page of report.html. A notebook shows it inline, and `.save(path)` writes it."""
        return report_matching_result(self._result)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model, for `holo.load` and `holo score`."""
        write_atomically(Path(path), MATCHER_FORMAT.to_bytes(self._result.checkpoint))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={count}' for name, count in self.counts.items())})"


@dataclass(frozen=True, repr=False)
class DedupeResult(_BaseResult):
    """The clusters of rows that refer to the same entity."""

    _frame: Any

    @property
    def clusters(self) -> pd.DataFrame:
        """The cluster of every row, as in clusters.csv, with the index of a pandas frame."""
        clusters = self._result.clusters
        return clusters.set_axis(self._frame.index) if isinstance(self._frame, pd.DataFrame) else clusters

    @cached_property
    def merged(self) -> Any:
        """One canonical record per cluster, in a frame of the input's type."""
        return self._merged_records.to_frame(self._frame)

    @property
    def conflicts(self) -> pd.DataFrame:
        """The values that differ from the one selected for `merged`."""
        return self._merged_records.conflicts

    @cached_property
    def _merged_records(self) -> MergedRecords:
        return MergedRecords.from_result(self._result)


@dataclass(frozen=True, repr=False)
class LinkResult(_BaseResult):
    """The pairs of rows from two tables that refer to the same entity."""

    _frames: tuple[Any, ...]

    @property
    def matches(self) -> pd.DataFrame:
        return self._result.matches

    @cached_property
    def linked(self) -> pd.DataFrame:
        """The matched rows of both tables side by side, as in the file `linked`."""
        return build_linked_frame(self.matches, self._frames, self._result.tables)

    @property
    def shape(self) -> str:
        """The explicit or detected cardinality. In one-to-many, a left row may match several right rows."""
        return self._result.fit.model.cardinality.name

    @property
    def alignment(self) -> dict[str, str]:
        """The right columns that each left one was compared with. It can be passed back as `align`."""
        return {"+".join(left): "+".join(right) for left, right in self._result.field_mapping.column_groups}


@use_float32_default
@apply_encoding_argument
def dedupe(
    frame: Any,
    labels: Any = None,
    *,
    key: ColumnNames = (),
    ignore: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    rules: MatchRules = None,
    source: Any = None,
    keep: str | Mapping[Any, str] | None = None,
    min_probability: float | None = None,
    budget: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    encoding: str | None = None,
) -> DedupeResult:
    """Cluster the rows that refer to the same entity.

    `frame` is a pandas or Polars frame, an Arrow table or a NumPy array. `labels` is a frame or a file with
    the columns left_row, right_row and match, or a list of them. `rules` is the text or the lines of match
    rules, or the path of their file. `source` names a column of which a cluster has each value at most once.
    `keep` selects the surviving value of all columns, or by column. `settings` takes any setting by its
    dotted name. An argument that is None leaves its setting unchanged.
    """
    if isinstance(keep, Mapping):
        keep = ";".join(f"{label_to_column_name(label)}={rule}" for label, rule in keep.items())
    overrides = build_match_overrides(min_probability, None, seed, device, budget, keep)
    match_settings = MatchSettings().with_overrides({**(settings or {}), **overrides})
    column_options = ColumnOptions.from_arguments(key, ignore, (), types, source)
    result = match_tables(
        [read_frame(frame).table],
        column_options,
        match_settings,
        StageTracker(progress),
        labels,
        None,
        _read_rules(rules),
    )
    return DedupeResult(result, _copy_frame(frame))


@use_float32_default
@apply_encoding_argument
def link(
    left: Any,
    right: Any,
    labels: Any = None,
    *,
    key: ColumnNames = (),
    ignore: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    rules: MatchRules = None,
    align: Mapping[Any, Any] | None = None,
    shape: str | None = None,
    min_probability: float | None = None,
    budget: int | None = None,
    seed: int | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    encoding: str | None = None,
) -> LinkResult:
    """Match the rows of two tables. `align` maps left columns to right ones; the rest is as for `dedupe`."""
    overrides = build_match_overrides(min_probability, shape, seed, device, budget)
    match_settings = MatchSettings().with_overrides({**(settings or {}), **overrides})
    tables = [read_frame(frame).table for frame in (left, right)]
    column_options = ColumnOptions.from_arguments(key, ignore, (), types)
    alignment = {
        label_to_column_name(left_name): label_to_column_name(right_name)
        for left_name, right_name in (align or {}).items()
    }
    result = match_tables(
        tables, column_options, match_settings, StageTracker(progress), labels, alignment, _read_rules(rules)
    )
    return LinkResult(result, (_copy_frame(left), _copy_frame(right)))


def _copy_frame(frame: Any) -> Any:
    """Results are built lazily from `frame`, which the caller may mutate first."""
    return frame.copy() if hasattr(type(frame), "copy") else frame


def _read_rules(rules: MatchRules) -> str:
    """A string is the text of the rules if it contains a colon after `match`, and otherwise a path."""
    if isinstance(rules, PathLike) or (isinstance(rules, str) and not re.search(r"(?i)match\s*:|^$", rules)):
        return read_text_file(Path(rules))
    return rules if isinstance(rules, str) else "\n".join(rules or ())
