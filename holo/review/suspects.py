"""The suspect cells of a cleaning result, including those that a run omits because they are labelled."""

from contextlib import suppress

import numpy as np
import pandas as pd

from holo.io.base import TableSource
from holo.io.output_directory import write_atomically
from holo.io.results import read_result_csv
from holo.report.patterns import CELL_RESULT_COLUMNS, assign_pattern_ids, has_suggestion
from holo.review.run_directory import RunDirectory
from holo.review.table_state import DECISION_KINDS, build_edits, compute_cell_ids

_STORED_SUSPECTS_PATH = ".holo/review_cells.parquet"


def load_suspects(run_directory: RunDirectory, source: TableSource, labelled_ids: pd.Index) -> pd.DataFrame:
    """Return the `suspects` of a `TableState`.

    A run reports no prediction for a labelled cell. The last one before the label is therefore carried over
    from the earlier result, so that it applies again when the label is removed.
    """
    cells = read_result_csv(run_directory.get_file_path("cells.csv"))[CELL_RESULT_COLUMNS]
    cells = cells.astype({"row": np.int64, "p_error": float, "p_suggestion": float}).assign(is_carried=False)
    cells.index = compute_cell_ids(source.table, cells["row"].to_numpy(), cells["column"].to_numpy())
    stored = _read_stored_suspects(run_directory, cells[:0])
    if stored.attrs.get("result") == run_directory.summary_digest:
        cells = pd.concat([stored[stored["is_carried"]], cells])
    else:
        carried = stored[stored.index.isin(labelled_ids) & ~stored["kind"].isin(DECISION_KINDS)]
        cells = pd.concat([carried[~carried.index.duplicated()].assign(is_carried=True), cells])
        stored = cells.copy(deep=False)
        stored.attrs = {"result": run_directory.summary_digest, "inputs": run_directory.input_digests}
        write_atomically(run_directory.path / _STORED_SUSPECTS_PATH, stored.to_parquet())
    is_writable = source.get_storable_mask(build_edits(source.table, cells["suggestion"]))
    is_writable = is_writable & ~cells["column"].isin(run_directory.read_only_columns) & has_suggestion(cells)
    return cells.assign(pattern=assign_pattern_ids(cells.reset_index()), writable=is_writable)


def _read_stored_suspects(run_directory: RunDirectory, default: pd.DataFrame) -> pd.DataFrame:
    """Return the suspects that a review of the same table last loaded, or else `default`."""
    with suppress(OSError, ValueError):
        stored = pd.read_parquet(run_directory.path / _STORED_SUSPECTS_PATH)
        if stored.attrs.get("inputs") == run_directory.input_digests:
            return stored
    return default
