"""Wrap a model file as an MLflow pyfunc model for the registry and for serving. Nothing is pickled."""

import json
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.errors import InputError
from holo.io.dataframes import PandasColumn
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import Vocabulary
from holo.tensor_ops import resolve_device

_OUTPUT_NAMES = ("table", "cells")


def build_pyfunc_files(model_path: Path, run_id: str) -> dict[str, str]:
    """Return the contents, by file name, that make the directory of `model_path` an MLflow model."""
    from mlflow.models import Model, ModelSignature
    from mlflow.pyfunc import add_to_model
    from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

    # All inputs are strings, so that the server does not parse the zip code 02134 as a number.
    inputs = Schema(
        [
            ColSpec("string", name, is_required)
            for name, is_required in _read_input_columns(model_path).items()
        ]
    )
    signature = ModelSignature(inputs, params=ParamSchema([ParamSpec("output", "string", _OUTPUT_NAMES[0])]))
    mlflow_model = Model(run_id=run_id, signature=signature)
    add_to_model(mlflow_model, loader_module=__name__, data=model_path.name)
    return {"MLmodel": mlflow_model.to_yaml(), "requirements.txt": f"{_build_requirement()}\n"}


@dataclass(frozen=True)
class PyfuncModel:
    estimator: Any  # a Cleaner or a Matcher

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        output = (params or {}).get("output", _OUTPUT_NAMES[0])
        if output not in _OUTPUT_NAMES:
            raise InputError(f"The parameter output must be {' or '.join(_OUTPUT_NAMES)}, not {output!r}.")
        if isinstance(self.estimator.checkpoint_, CleaningCheckpoint):
            frame = self._clean_frame(model_input, output)
        else:
            frame = self.estimator.inspect(model_input)
        return frame.astype(object).where(frame.notna(), None)  # JSON has no NaN

    def _clean_frame(self, frame: pd.DataFrame, output: str) -> pd.DataFrame:
        """Score numeric columns as the training table wrote them, and return their repairs as numbers."""
        vocabulary, frame = self.estimator.checkpoint_.model.vocabulary, frame.infer_objects()
        numeric_columns = {
            name: index
            for index, name in enumerate(vocabulary.column_names)
            if name in frame and frame[name].dtype.kind in "iuf"
        }
        texts = {
            name: _format_numbers(frame[name], vocabulary, index) for name, index in numeric_columns.items()
        }
        result = self.estimator.inspect(frame.assign(**texts))
        if output == "cells":
            return result.cells
        table = result.table
        for name, index in numeric_columns.items():
            repaired = table[name].fillna("").to_numpy(object)
            numbers = vocabulary.formats[index].parse_values(pa.array(repaired, TEXT_TYPE))
            values = np.where(np.isnan(numbers) & (repaired != ""), repaired, numbers)
            table[name] = frame[name].astype(object).where(repaired == texts[name], values)
        return table


def _format_numbers(values: pd.Series, vocabulary: Vocabulary, column_index: int) -> np.ndarray:
    """Write `values` as the training column did, such as 12.5 as `12.50` and 2134 as `02134`."""
    value_format, numbers = vocabulary.formats[column_index], values.to_numpy(float, na_value=np.nan)
    if value_format.kind == "number":
        texts = value_format.format_values(numbers)
    else:
        codes = vocabulary.codes_by_column[column_index]
        known_texts = pd.Series(vocabulary.texts[codes], vocabulary.numbers[codes])
        longest_texts = known_texts.sort_values(key=lambda column: -column.str.len()).groupby(level=0).first()
        texts = longest_texts.reindex(numbers).fillna("").to_numpy(object)
    is_exact = (value_format.parse_values(pa.array(texts, TEXT_TYPE)) == numbers) & (np.abs(numbers) < 2**53)
    return np.where(is_exact, texts, PandasColumn(values).to_texts().to_numpy(zero_copy_only=False))


def _load_pyfunc(path: str) -> PyfuncModel:
    """Load the model at `path`. MLflow looks this function up by name."""
    from holo.cleaning.estimator import load

    _allow_typed_columns()
    return PyfuncModel(load(path))


@cache
def _allow_typed_columns() -> None:
    """Let holo's models, and no others, receive frames of any dtypes.

    The signature must declare strings, or the server would parse CSV cells as numbers. MLflow has no public
    way to accept a numeric column under such a signature, but it accepts any column of dtype object.
    """
    pyfunc: Any = import_module("mlflow.pyfunc")
    validate_input = pyfunc._validate_prediction_input

    def validate_column_names(data: Any, *arguments: Any, **options: Any) -> tuple[Any, Any]:
        is_holo_model = any(isinstance(argument, str) and argument == __name__ for argument in arguments)
        if not (is_holo_model and isinstance(data, pd.DataFrame)):
            return validate_input(data, *arguments, **options)
        validated, params = validate_input(data[:0].astype(object), *arguments, **options)
        return data[validated.columns], params

    pyfunc._validate_prediction_input = validate_column_names


def _read_input_columns(model_path: Path) -> dict[str, bool]:
    """Map each input column of the model to whether it is required."""
    if CLEANER_FORMAT.matches_file(model_path):
        checkpoint = CLEANER_FORMAT.read_file(model_path, resolve_device("cpu"))
        return {name: name in checkpoint.modelled_names for name in checkpoint.column_names}
    from holo.matching.model_format import MATCHER_FORMAT

    groups = MATCHER_FORMAT.read_file(model_path, resolve_device("cpu")).field_mapping.column_groups
    return {name: len(sides) == 1 for sides in groups for side in sides for name in side}


def _build_requirement() -> str:
    """Return a pip requirement with the URL that holo was installed from, since no package index has it."""
    package = distribution("holo-cleaning")
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if "vcs_info" in origin:
        return "{} @ {vcs}+{}@{commit_id}".format(package.name, origin["url"], **origin["vcs_info"])
    return f"{package.name} @ {origin['url']}" if origin else f"{package.name}=={package.version}"
