"""`holo.corrupt`: data augmentation with errors sampled from a fitted realizer."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.model_format import CLEANER_FORMAT
from holo.detection.training import build_error_sampler
from holo.errors import InputError
from holo.io.columns import check_required_columns
from holo.io.dataframes import read_frame
from holo.realizer.sampling import ErrorSampler
from holo.realizer.synthesis.rewrites import summarize_rewrites
from holo.settings import RunSettings
from holo.table.table import CellEdits
from holo.tensor_ops import resolve_device


@dataclass(frozen=True, repr=False)
class Realizer:
    """The error model fitted to a table."""

    _checkpoint: CleaningCheckpoint

    @property
    def rates(self) -> pd.DataFrame:
        """The [columns, error types] fraction of cells with each error type."""
        checkpoint = self._checkpoint
        sampler = _build_sampler(checkpoint)
        error_type_names = list(sampler.error_types.names)
        rates = pd.DataFrame(
            sampler.error_rates, list(checkpoint.model.vocabulary.column_names), error_type_names
        )
        rates["rewrite"] = (sampler.total_error_rates - sampler.error_rates.sum(1)).clip(min=0)
        return rates.loc[list(checkpoint.modelled_names)]

    @property
    def rewrites(self) -> pd.DataFrame:
        """The rewrites learned from labels, as in rewrites.csv."""
        return summarize_rewrites(self._checkpoint.supervision.rewrites, self._checkpoint.model.vocabulary)

    def __repr__(self) -> str:
        return f"Realizer(error_rate={self.rates.sum(axis=1).mean():.4f}, rewrites={len(self.rewrites)})"


def corrupt(
    frame: Any, realizer: Realizer | str | PathLike[str], *, rate: float | None = None, seed: int = 0
) -> Any:
    """Return a copy of `frame` with errors sampled from `realizer`, or from the model file at that path.

    `rate` scales the fitted error rates so that about this fraction of cells is corrupted. Key columns,
    blank cells, and cells whose dtype cannot store the sampled error are unchanged.
    """
    if isinstance(realizer, str | PathLike):
        realizer = Realizer(CLEANER_FORMAT.read_file(Path(realizer), resolve_device("cpu")))
    if not isinstance(realizer, Realizer):
        raise InputError(
            "realizer must be result.realizer, the realizer_ of a fitted Cleaner, or the path of a model, "
            f"not {type(realizer).__name__}."
        )
    if rate is not None and not 0 <= rate <= 1:
        raise InputError(f"rate must be a fraction of the cells from 0 to 1, not {rate!r}.")
    source, checkpoint = read_frame(frame), realizer._checkpoint
    check_required_columns(source.table, checkpoint.modelled_names)
    vocabulary, codes = checkpoint.model.vocabulary.encode_table(checkpoint.build_model_input(source.table))
    sampler = _build_sampler(checkpoint)
    rate_factor = (
        1
        if rate is None
        else rate * len(checkpoint.modelled_names) / max(sampler.total_error_rates.sum(), 1e-12)
    )
    rng = np.random.default_rng(RunSettings().with_overrides({"seed": seed}).seed)
    errors = sampler.sample_errors(
        vocabulary,
        codes,
        np.full(codes.shape[1], rate_factor),
        rng,
        checkpoint.settings.realizer.hyperparameters,
    )
    column_indices = np.array([source.table.get_column_index(name) for name in checkpoint.modelled_names])
    edits = CellEdits(
        errors["row"].to_numpy(), column_indices[errors["column"]], errors["text"].to_numpy(object)
    )
    return source.apply_storable_edits(edits)


def _build_sampler(checkpoint: CleaningCheckpoint) -> ErrorSampler:
    params = checkpoint.settings.detection.hyperparameters.augmentation
    return build_error_sampler(checkpoint.model, checkpoint.supervision, params)
