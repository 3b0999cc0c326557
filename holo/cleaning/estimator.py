"""`holo.Cleaner`, a scikit-learn transformer that repairs tables, and `holo.load`."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from sklearn import get_config
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from holo.cleaning.api import Result, clean
from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.corruption import Realizer
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.cleaning.options import IMPORT_PATH_SETTINGS, CleaningSettings, merge_overrides
from holo.cleaning.pipeline import score_table
from holo.cleaning.score import BatchScorer
from holo.detection.custom import Detector
from holo.errors import DriftWarning, InputError
from holo.io.columns import ColumnNames
from holo.io.dataframes import read_frame
from holo.io.output_directory import resolve_output_path, write_atomically
from holo.io.summary import MODEL_FILE
from holo.progress import StageTracker
from holo.registry import split_names
from holo.rules.parser import RulesInput
from holo.rules.related import RelatedInput, RelatedTables
from holo.settings import apply_overrides
from holo.supervision.inputs import TableInputs
from holo.tensor_ops import resolve_device

_MATCHER_IMPORT_PATH_SETTING = "weighing.custom"


class Cleaner(TransformerMixin, BaseEstimator):
    """Fit on one table and repair others.

    The parameters are those of `holo.clean`. `min_confidence` and `flag_only` can be changed after fitting.
    """

    def __init__(
        self,
        rules: RulesInput = None,
        *,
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
        min_confidence: float | None = None,
        flag_only: bool | None = None,
        seed: int | None = None,
        device: str | None = None,
        settings: Mapping[str, Any] | None = None,
        progress: bool = False,
        encoding: str | None = None,
    ) -> None:
        self.rules, self.key, self.ignore, self.read_only, self.types = rules, key, ignore, read_only, types
        self.reference, self.source, self.detectors, self.dedupe = reference, source, detectors, dedupe
        self.min_confidence, self.flag_only, self.seed, self.related = (
            min_confidence,
            flag_only,
            seed,
            related,
        )
        self.device, self.settings, self.progress, self.encoding = device, settings, progress, encoding
        self.mappings = mappings

    def fit(self, X: Any, y: Any = None, labels: TableInputs = None) -> Self:
        self._fit_table(X, labels)
        return self

    def fit_transform(self, X: Any, y: Any = None, labels: TableInputs = None) -> Any:
        return self._fit_table(X, labels).table

    def transform(self, X: Any) -> Any:
        """Return a repaired copy of `X`."""
        result = self._score_table(X, should_adapt=False)
        input_table, fitted_names = result._source.table, self.checkpoint_.column_names
        if not self._has_output_format():
            return result.table
        # After set_output, scikit-learn assigns the fitted names by position, and it does not support Arrow.
        table = result.table.to_pandas() if isinstance(result.table, pa.Table) else result.table
        return getattr(table, "iloc", table)[:, list(map(input_table.get_column_index, fitted_names))]

    def inspect(self, frame: Any, related: RelatedInput = None) -> Result:
        """Score `frame`, and return the repaired table with its suspect cells and drifted columns.

        `related` has the current rows of parent tables. The others are used as they were at the fit.
        """
        return self._score_table(frame, should_adapt=False, related=related)

    def adapt(self, frame: Any, related: RelatedInput = None) -> Result:
        """Score `frame` as `inspect` does, and add its rows to the model unless a column drifted."""
        result = self._score_table(frame, should_adapt=True, related=related)
        self.checkpoint_ = result._outcome.checkpoint
        return result

    def save(self, path: str | PathLike[str]) -> None:
        write_atomically(Path(path), CLEANER_FORMAT.to_bytes(self._get_checkpoint()))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the columns that `transform` returns for `input_features`, by default the fitted ones."""
        check_is_fitted(self)
        fitted_names = self.checkpoint_.column_names
        if input_features is None or (self._has_output_format() and set(fitted_names) <= set(input_features)):
            return np.asarray(fitted_names, object)
        return np.asarray(input_features, object)

    @property
    def feature_names_in_(self) -> np.ndarray:
        return self.get_feature_names_out()

    @property
    def n_features_in_(self) -> int:
        return len(self.feature_names_in_)

    @property
    def rules_(self) -> list[str]:
        """The user's rules and the learned rules."""
        return self._get_checkpoint().rule_lines

    @property
    def realizer_(self) -> Realizer:
        """The fitted error model, for `holo.corrupt`."""
        return Realizer(self._get_checkpoint())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags

    def _has_output_format(self) -> bool:
        """Return whether `set_output` or scikit-learn's global config selects a frame type."""
        config = getattr(self, "_sklearn_output_config", {})
        return config.get("transform", get_config()["transform_output"]) != "default"

    def _fit_table(self, frame: Any, labels: TableInputs) -> Result:
        result = clean(frame, labels=labels, **self.get_params(deep=False))
        self.checkpoint_ = result._outcome.checkpoint
        return result

    def _get_checkpoint(self) -> CleaningCheckpoint:
        """Return `checkpoint_` with the current `min_confidence` and `flag_only`."""
        check_is_fitted(self)
        overrides = merge_overrides(min_confidence=self.min_confidence, flag_only=self.flag_only)
        settings = self.checkpoint_.settings
        decision_overrides = {name.removeprefix("decision."): value for name, value in overrides.items()}
        decision = apply_overrides(settings.decision, decision_overrides, "decision.")
        return replace(self.checkpoint_, settings=replace(settings, decision=decision))

    def _score_table(self, frame: Any, should_adapt: bool, related: RelatedInput = None) -> Result:
        source, checkpoint = read_frame(frame), self._get_checkpoint().with_related(RelatedTables(related))
        detectors = [*self.detectors, *split_names((self.settings or {}).get("detection.custom", ""))]
        result = score_table(
            source, BatchScorer(checkpoint, StageTracker(self.progress), detectors), should_adapt
        )
        for drift in result.drift:
            warnings.warn(f"Nothing was repaired in {drift}.", DriftWarning, stacklevel=3)
        return Result(source, result)


def load(
    path: str | PathLike[str],
    device: str = "auto",
    detectors: Sequence[Detector | str] = (),
    settings: Mapping[str, Any] | None = None,
) -> Any:
    """Load a fitted `Cleaner` or `Matcher` from a model file, or from the output directory that has one.

    A model file contains no code, so pass the custom classes that the model was fitted with. `settings`
    accepts `detection.custom`, `realizer.custom` and `intension.custom` for a cleaning model, and
    `weighing.custom` for a matching model. Those for the other kind of model are ignored.
    """
    settings, allowed_names = settings or {}, (*IMPORT_PATH_SETTINGS, _MATCHER_IMPORT_PATH_SETTING)
    if invalid_names := [name for name in settings if name not in allowed_names]:
        raise InputError(
            f"holo.load does not accept the setting {invalid_names[0]!r}. "
            f"It accepts {', '.join(allowed_names)}."
        )
    path = resolve_output_path(Path(path), MODEL_FILE) if Path(path).is_dir() else Path(path)
    if not CLEANER_FORMAT.matches_file(path):
        from holo.matching.estimator import Matcher

        return Matcher.load(path, device, str(settings.get(_MATCHER_IMPORT_PATH_SETTING, "")))
    # Import paths come only from the caller: a model file must not be able to cause an import.
    import_paths = {name: str(settings.get(name, "")) for name in IMPORT_PATH_SETTINGS}
    load_settings = CleaningSettings().with_scoring_overrides({"device": device, **import_paths})
    checkpoint = CLEANER_FORMAT.read_file(path, resolve_device(load_settings.device))
    columns, defaults = checkpoint.column_options, CleaningSettings().to_flat_dict()
    model_settings = checkpoint.settings.to_flat_dict() | import_paths
    cleaner = Cleaner(
        checkpoint.rule_lines,
        source=columns.source_column,
        detectors=detectors,
        key=columns.key_columns,
        ignore=columns.ignored_columns,
        read_only=columns.read_only_columns,
        types=columns.types,
        device=device,
        settings={name: value for name, value in model_settings.items() if value != defaults[name]},
    )
    cleaner.checkpoint_ = checkpoint
    return cleaner
