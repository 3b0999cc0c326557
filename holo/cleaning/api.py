"""`holo.clean` and its result, for tables in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from holo.cleaning.corruption import Realizer
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cleaning.options import CleaningOptions
from holo.cleaning.pipeline import clean_table
from holo.cleaning.report import report_cleaning_result
from holo.cleaning.result import CleaningResult
from holo.detection.custom import Detector
from holo.drift import ColumnDrift
from holo.io.base import FrameSource
from holo.io.columns import ColumnNames
from holo.io.dataframes import read_frame
from holo.io.output_directory import write_atomically
from holo.io.read_options import apply_encoding_argument
from holo.progress import StageTracker
from holo.query.api import ProbabilisticTable, QuerySettings, build_query_overrides
from holo.report.page import Report
from holo.rules.parser import RulesInput
from holo.rules.related import RelatedInput
from holo.supervision.inputs import TableInputs


@dataclass(frozen=True, repr=False)
class Result:
    """The repaired table, with the suspect cells and the fitted model."""

    _source: FrameSource
    _outcome: CleaningResult

    @cached_property
    def table(self) -> Any:
        """The repaired table, with the same type as the input."""
        return self._source.apply_edits(self._outcome.edits)

    @property
    def cells(self) -> pd.DataFrame:
        """One row per suspect cell, as in cells.csv."""
        return self._outcome.cells

    @property
    def posterior(self) -> pd.DataFrame:
        """The candidate values of each uncertain cell, with their probabilities."""
        return self._outcome.posterior

    @property
    def rules(self) -> list[str]:
        """The user's rules and the learned rules, in a form that `rules=` accepts."""
        return self._outcome.checkpoint.rule_lines

    @property
    def questions(self) -> pd.DataFrame:
        """The most informative rows to label. Correct them, set `_checked` to yes, and pass as `labels`."""
        return self._outcome.questions[0].copy()

    @property
    def mappings(self) -> pd.DataFrame:
        """The variants of each value, as in mappings.csv. Edit them, and pass them as `mappings`."""
        return self._outcome.mappings.copy()

    @property
    def detections(self) -> pd.DataFrame:
        """The cells that at least one detector flags, with one column per detector."""
        return self._outcome.detections

    @property
    def realizer(self) -> Realizer:
        """The fitted error model, with its `rates` and `rewrites`, for `holo.corrupt`."""
        return Realizer(self._outcome.checkpoint)

    @property
    def trust(self) -> pd.DataFrame:
        """The accuracy of each source in each column. Empty unless the rows are claims by sources."""
        return self._outcome.checkpoint.source_accuracy

    @property
    def counts(self) -> dict[str, int]:
        """The numbers of rows and columns, and of corrected, filled and flagged cells."""
        return self._outcome.counts

    @property
    def drift(self) -> list[ColumnDrift]:
        """The columns that were not repaired because they drifted from the training table."""
        return self._outcome.drift

    @property
    def notes(self) -> list[str]:
        """Messages about skipped rules, labels and columns."""
        return self._outcome.notes

    def report(self) -> Report:
        """Render report.html. A notebook displays the report inline, and `.save(path)` writes it."""
        return report_cleaning_result(self._outcome)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    @property
    def dropped(self) -> pd.DataFrame:
        """The rows that the subset method removed from `table`."""
        return self._outcome.dropped_rows

    def query(
        self,
        sql: str,
        *,
        samples: int | None = None,
        level: float | None = None,
        certain: bool = False,
        seed: int | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> pd.DataFrame:
        """Run a SELECT on the probabilistic table `t`, and return answers with probabilities and intervals.

        `samples` is the number of sampled tables, and `level` the coverage of the intervals. With `certain`,
        only the answers that occur in every sample are returned.
        """
        query_settings = QuerySettings().with_overrides(
            {**(settings or {}), **build_query_overrides(samples, level, certain, seed)}
        )
        return self._probabilistic_table.answer_query(sql, query_settings, StageTracker())

    def sample(self, n: int, *, seed: int = 0, settings: Mapping[str, Any] | None = None) -> list[Any]:
        """Sample `n` clean tables from the posterior, for multiple imputation."""
        query_settings = QuerySettings().with_overrides(
            {**(settings or {}), "query.samples": n, "seed": seed}
        )
        return self._probabilistic_table.sample_frames(self.table, query_settings)

    @cached_property
    def _probabilistic_table(self) -> ProbabilisticTable:
        result, table = self._outcome, read_frame(self.table).table
        rules, types = result.checkpoint.rules_text, result.checkpoint.column_options.types
        return ProbabilisticTable(table, self.posterior, self.cells, rules, types, result.edits.dropped_rows)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fitted model, for `holo.load` and `holo score`."""
        write_atomically(Path(path), CLEANER_FORMAT.to_bytes(self._outcome.checkpoint))

    def __repr__(self) -> str:
        return f"Result({', '.join(f'{name}={count}' for name, count in self.counts.items())})"


@apply_encoding_argument
def clean(
    frame: Any,
    rules: RulesInput = None,
    *,
    labels: TableInputs = None,
    reference: TableInputs = None,
    related: RelatedInput = None,
    mappings: TableInputs = None,
    source: Any = None,
    detectors: Sequence[Detector | str] = (),
    dedupe: bool | None = None,
    key: ColumnNames = (),
    ignore: ColumnNames = (),
    read_only: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    method: str | None = None,
    min_confidence: float | None = None,
    flag_only: bool | None = None,
    seed: int | None = None,
    device: str | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    encoding: str | None = None,
) -> Result:
    """Detect and repair erroneous cells in a pandas or Polars frame, an Arrow table or a NumPy array.

    `frame` is not modified. An argument that is None leaves its setting unchanged.

    Args:
        rules: Rule texts or paths of rule files.
        labels: Labelled rows or cells, as a frame, a path, or a list of them.
        reference: Tables of correct values, in the same forms as `labels`.
        related: Parent tables by name, as frames, paths or database URLs. Keys to them are discovered.
        source: The column that identifies the source of each row, if rows are claims about entities.
        detectors: Custom detectors, as objects or `module:name` paths.
        dedupe: Cluster duplicate rows first, and use them as evidence for each other.
        key: Identifier columns. Results show them; they are never changed or stored, and are evidence
            only if one of `rules` names them.
        ignore: Columns that are never changed, stored, used as evidence or shown in results.
        read_only: Columns that are used as evidence and flagged, but never changed.
        types: Column types by name: text, number, date, or a format such as date:%d/%m/%Y.
        method: The repair method: posterior, holistic, subset or joint.
        min_confidence: The minimum `p_suggestion` of a repair.
        flag_only: Report suspect cells without repairing them.
        settings: Any settings, by dotted name. The other arguments take precedence.
        encoding: The encoding of the rule, label and reference files that are not Unicode.
    """
    options = CleaningOptions.from_arguments(locals())
    frame_source = read_frame(frame)
    return Result(frame_source, clean_table(frame_source, options, StageTracker(progress)))
