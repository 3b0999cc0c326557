"""Encode texts that belong to single cells of any columns, such as labels and suggestions."""

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import NULL_CODE, Vocabulary


def encode_cell_texts(
    vocabulary: Vocabulary, columns: np.ndarray, texts: np.ndarray
) -> tuple[Vocabulary, np.ndarray]:
    """Return the extended vocabulary, and the code of each text in its column (`NULL_CODE` for None)."""
    if not len(present_indices := np.flatnonzero(pd.notna(texts))):
        return vocabulary, np.full(len(texts), NULL_CODE)
    groups = {
        column: present_indices[indices]
        for column, indices in pd.Series(present_indices).groupby(columns[present_indices]).indices.items()
    }
    codes = np.full(len(texts), NULL_CODE)
    vocabulary, codes_by_column = vocabulary.encode_columns(
        {column_index: pa.array(texts[indices], TEXT_TYPE) for column_index, indices in groups.items()}
    )
    codes[np.concatenate(list(groups.values()))] = np.concatenate(list(codes_by_column.values()))
    return vocabulary, codes
