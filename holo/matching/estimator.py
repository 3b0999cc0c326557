"""`holo.Matcher`: a scikit-learn estimator that clusters one table and assigns new rows to its clusters."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted

from holo.io.columns import ColumnNames
from holo.io.dataframes import read_frame
from holo.io.output_directory import write_atomically
from holo.matching.api import MatchRules, dedupe
from holo.matching.checkpoint import MatchCheckpoint
from holo.matching.incremental import apply_scoring_overrides, assign_table_rows
from holo.matching.model_format import MATCHER_FORMAT
from holo.matching.settings import MatchSettings, build_match_overrides
from holo.progress import StageTracker
from holo.tensor_ops import resolve_device, use_float32_default


class Matcher(ClusterMixin, BaseEstimator):
    """Takes the arguments of `holo.dedupe` but `budget` and `keep`. `labels_` is each row's cluster."""

    def __init__(
        self,
        *,
        key: ColumnNames = (),
        ignore: ColumnNames = (),
        types: Mapping[Any, str] | None = None,
        rules: MatchRules = None,
        source: Any = None,
        min_probability: float | None = None,
        seed: int | None = None,
        device: str | None = None,
        settings: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> None:
        self.key, self.ignore, self.types, self.min_probability = key, ignore, types, min_probability
        self.rules, self.source = rules, source
        self.seed, self.device, self.settings, self.progress = seed, device, settings, progress

    def fit(self, X: Any, y: Any = None, labels: Any = None) -> Self:
        self.checkpoint_ = dedupe(X, labels, **self.get_params())._result.checkpoint
        return self

    @property
    def labels_(self) -> np.ndarray:
        return self.checkpoint_.clusters.cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Return the cluster of each new row. A row without a match gets a new cluster id."""
        return self.inspect(X)["cluster"].to_numpy()

    def inspect(self, frame: Any) -> pd.DataFrame:
        """Return each new row's cluster and probability, whether the cluster is new, and any second match."""
        return self._assign_rows(frame, update_checkpoint=False)

    def adapt(self, frame: Any) -> pd.DataFrame:
        """Like `inspect`, but add the rows to the model and cluster the unmatched ones with each other."""
        return self._assign_rows(frame, update_checkpoint=True)

    def explain(self, left_row: int, right_row: int) -> pd.DataFrame:
        """Return each field's contribution to the match log odds of two fitted rows."""
        return self._configure_checkpoint().explain_pair(left_row, right_row)

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), MATCHER_FORMAT.to_bytes(self._configure_checkpoint()))

    @classmethod
    def load(cls, path: str | PathLike[str], device: str = "auto", custom: str = "") -> Self:
        """Load a fitted Matcher from the model file of `dedupe` or `link`.

        `custom` lists your own comparisons and pair scorer that the model uses, as module:Class.
        """
        device_settings = MatchSettings().with_overrides({"device": device})
        checkpoint = MATCHER_FORMAT.read_file(Path(path), resolve_device(device_settings.device))
        checkpoint.load_components(custom)
        column_options, defaults = checkpoint.column_options, MatchSettings().to_flat_dict()
        # Discard the stored import paths: a model file must not select code to run.
        settings = checkpoint.settings.to_flat_dict() | {"weighing.custom": custom}
        overrides = {name: value for name, value in settings.items() if value != defaults[name]}
        matcher = cls(
            key=column_options.key_columns,
            ignore=column_options.ignored_columns,
            types=column_options.types,
            source=column_options.source_column,
            rules=[str(rule) for rule in checkpoint.constraints.rules] or None,
            device=device,
            settings=overrides,
        )
        matcher.checkpoint_ = checkpoint
        return matcher

    def _configure_checkpoint(self) -> MatchCheckpoint:
        """Return the fitted checkpoint with this estimator's scoring parameters applied."""
        check_is_fitted(self)
        overrides = build_match_overrides(self.min_probability, None, None, None)
        overrides["weighing.custom"] = (self.settings or {}).get("weighing.custom", "")
        return apply_scoring_overrides(self.checkpoint_, overrides)

    @use_float32_default
    def _assign_rows(self, frame: Any, update_checkpoint: bool) -> pd.DataFrame:
        assignment = assign_table_rows(
            self._configure_checkpoint(),
            read_frame(frame).table,
            StageTracker(self.progress),
            update_checkpoint,
        )
        if update_checkpoint:
            self.checkpoint_ = assignment.checkpoint
        return (
            assignment.clusters.set_axis(frame.index)
            if isinstance(frame, pd.DataFrame)
            else assignment.clusters
        )
