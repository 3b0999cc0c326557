"""Keep the values of key columns out of a model file. A key is modelled only if a given rule names it.

The file has a hash in place of each value, which is enough to recognize it in a table that is scored.
"""

from dataclasses import replace
from hashlib import blake2b

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary

HASH_PREFIX = "\ue000key "  # starts with a private-use character, so that no real value is taken for a hash


def hash_key_values(checkpoint: CleaningCheckpoint) -> CleaningCheckpoint:
    """Return a copy without the texts, numbers and quantiles of its key columns."""
    if not (columns := _get_key_column_indices(checkpoint)):
        return checkpoint
    model, vocabulary = checkpoint.model, checkpoint.model.vocabulary
    texts, is_key = vocabulary.texts.copy(), np.isin(vocabulary.column_indices, columns)
    is_hashed = is_key & ~vocabulary.is_blank
    texts[is_hashed] = list(map(_hash_text, texts[is_hashed]))
    transform = model.value_model.quantile_transform
    quantiles = transform.quantiles.clone()
    quantiles[columns] = torch.nan
    model = replace(
        model,
        vocabulary=replace(vocabulary, texts=texts, numbers=np.where(is_key, np.nan, vocabulary.numbers)),
        value_model=replace(model.value_model, quantile_transform=replace(transform, quantiles=quantiles)),
    )
    constraints = checkpoint.constraints.remove_values(checkpoint.column_options.key_columns)
    return replace(checkpoint, model=model, constraints=constraints)


def restore_key_values(vocabulary: Vocabulary, checkpoint: CleaningCheckpoint, table: Table) -> Vocabulary:
    """Return `vocabulary` with the key values of `table` in place of their hashes."""
    for column in _get_key_column_indices(checkpoint):
        values = table.get_column(vocabulary.column_names[column]).unique().to_numpy(zero_copy_only=False)
        codes = vocabulary.codes_by_column[column]
        indices = pd.Index(vocabulary.texts[codes], object).get_indexer(list(map(_hash_text, values)))
        if (indices >= 0).any():
            codes, values = codes[indices[indices >= 0]], values[indices >= 0]
            texts, numbers = vocabulary.texts.copy(), vocabulary.numbers.copy()
            texts[codes] = values
            numbers[codes] = vocabulary.formats[column].parse_values(pa.array(values, TEXT_TYPE))
            vocabulary = replace(vocabulary, texts=texts, numbers=numbers)
    return vocabulary


def _get_key_column_indices(checkpoint: CleaningCheckpoint) -> list[int]:
    key_names = checkpoint.column_options.key_columns
    return [index for index, name in enumerate(checkpoint.modelled_names) if name in key_names]


def _hash_text(text: str) -> str:
    if text.startswith(HASH_PREFIX):  # a loaded model is saved again
        return text
    return HASH_PREFIX + blake2b(text.encode(), digest_size=10).hexdigest()
