import numpy as np
import pytest

from holo.table.table import CellEdits


@pytest.fixture(scope="session")
def make_edits():
    """A function that builds `CellEdits` from (row, column, text) triples."""

    def build_edits(*triples):
        rows, columns, texts = zip(*triples, strict=True) if triples else ((), (), ())
        return CellEdits(np.array(rows, int), np.array(columns, int), np.array(texts, object))

    return build_edits


@pytest.fixture(scope="session")
def read_cells():
    """A function that returns a source's table as lists by column name."""

    def to_lists(source):
        table = source.table
        return {name: table.get_column(name).to_pylist() for name in table.column_names}

    return to_lists
