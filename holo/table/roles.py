"""Find the column that plays a fixed role, such as the task of an answer or the subject of a fact."""

import numpy as np
import pyarrow.compute as pc

from holo.table.table import Table


def read_trimmed_column(table: Table, *names: str) -> np.ndarray | None:
    """Return the trimmed cells of the first of `names` that `table` has, in any letter case, or None."""
    names_by_casefold = {name.strip().casefold(): name for name in table.column_names}
    for name in names:
        if resolved_name := name if name in table.column_names else names_by_casefold.get(name.casefold()):
            return pc.utf8_trim_whitespace(table.get_column(resolved_name)).to_numpy(zero_copy_only=False)
    return None
