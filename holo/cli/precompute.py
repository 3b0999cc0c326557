"""The worker of `holo clean`, which fits the normalization and compiles the report. It imports no torch."""

import gc
import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from holo.io.precomputation import Computation, send_results, start_worker
from holo.io.read_options import get_read_options

if TYPE_CHECKING:
    from holo.normalization.fitting import FitInputs

# A larger table would be held in memory twice, to save a small fraction of its run time.
_MAX_FILE_BYTES = 100_000_000
_MAX_CELLS = 16_000_000
_REPORT_TEMPLATES = ("cleaning.html", "base.html", "parts.html", "patterns.html")


def start_cleaning_worker(
    table: str, key: Sequence[str] | None, ignore: Sequence[str] | None, types: Mapping[str, str]
) -> None:
    """Start the worker if `table` is a small file. The other arguments are those of `holo clean`."""
    try:
        is_small_file = Path(table).is_file() and Path(table).stat().st_size <= _MAX_FILE_BYTES
    except (OSError, ValueError):  # the command reports the cause
        return
    if is_small_file and _can_overlap():
        options = get_read_options()
        arguments = [table, options.encoding, options.header, key, ignore, types]
        start_worker(__name__, json.dumps(arguments))


def _can_overlap() -> bool:
    """Return whether a second core is idle while this process has yet to import torch."""
    cpu_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return cpu_count > 1 and "torch" not in sys.modules


def _build_fit_inputs(
    path: str,
    encoding: str | None,
    header: bool | None,
    key: list[str] | None,
    ignore: list[str] | None,
    types: dict[str, str],
) -> "FitInputs":
    import numpy as np

    from holo.io.base import ChunkedSource
    from holo.io.columns import ColumnOptions
    from holo.io.input_file import InputFile
    from holo.io.sources import open_file
    from holo.normalization.fitting import FitInputs, get_sampling_interval
    from holo.normalization.hyperparameters import NormalizationHyperparameters
    from holo.table.records import find_record_rows
    from holo.table.vocabulary import build_vocabulary

    # An archive raises here. Unpacking it would leave a temporary file if the worker is killed.
    source = open_file(InputFile(Path(path), path, encoding, header))
    if isinstance(source, ChunkedSource):
        [chunk] = source.iterate_chunks(_MAX_CELLS)
        table = chunk.table
    else:
        table = source.table
    columns, params = ColumnOptions.from_arguments(key, ignore, types=types), NormalizationHyperparameters()
    vocabulary, codes = build_vocabulary(table.select_columns(columns.get_modelled_names(table)), types)
    codes = codes[find_record_rows(table, vocabulary, codes)]
    return FitInputs(
        vocabulary,
        np.bincount(codes.ravel(), minlength=len(vocabulary)),
        codes[:: get_sampling_interval(len(codes), params)].copy(),
        list(range(codes.shape[1])),
        params,
    )


def _iterate_computations(arguments: list[Any]) -> Iterator[Computation]:
    from holo.normalization.fitting import FITTED_COLUMNS_RESULT

    inputs = _build_fit_inputs(*arguments)
    yield FITTED_COLUMNS_RESULT, inputs.compute_fingerprint(), inputs.fit_columns

    from holo.report.page import COMPILED_TEMPLATES_RESULT, compile_templates

    yield COMPILED_TEMPLATES_RESULT, "", partial(compile_templates, _REPORT_TEMPLATES)


if __name__ == "__main__":
    gc.set_threshold(2_000_000)
    send_results(_iterate_computations(json.loads(sys.argv[1])))
    os._exit(0)  # the interpreter's shutdown would compete with the main process for a core
