"""Match fields: the comparison type and value format of a column, inferred from its values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.errors import InputError
from holo.matching.builtin_types import detect_column_type
from holo.matching.column_types import (
    COMPARISONS,
    MAX_VALUE_LENGTH,
    ColumnSample,
    Comparison,
)
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat, infer_value_format
from holo.table.strings import MISSING_VALUE_PATTERN, match_pattern

_TYPE_SAMPLE_SIZE = 2000  # values per column for type detection and column alignment
_MAX_SORTED_VALUES = 20_000  # of a longer column, only a random sample of this size is sorted


@dataclass(frozen=True)
class MatchField:
    name: str
    column_type: str
    formats: tuple[ValueFormat, ...]  # one per table, as tables may format dates and numbers differently

    @classmethod
    def from_columns(
        cls,
        name: str,
        columns: Sequence[pa.Array],
        explicit_type: str | None = None,
        custom_names: Sequence[str] = (),
    ) -> Self:
        """Create a field from one column per table.

        `explicit_type` is a name in `COMPARISONS`, optionally with a format, such as `date:%d/%m/%Y`. If it
        is None, the type is detected, and the comparisons in `custom_names` are tried first.
        """
        column_type, colon, format_spec = (explicit_type or "").partition(":")
        value_type = COMPARISONS.get_class(column_type).value_type if column_type in COMPARISONS else None
        if explicit_type is not None and (value_type is None or (colon and value_type == "text")):
            raise InputError(
                f"{explicit_type!r} is not a column type. Choose from {', '.join(COMPARISONS)}, "
                "or add a format, as in 'price:,' for decimal commas or 'date:%d/%m/%Y'. "
                f"To load a comparison of your own, set {COMPARISONS.custom_setting}=module:Class."
            )
        samples = [sample_values(column) for column in columns]
        format_hint = value_type + colon + format_spec if value_type else None
        formats = tuple(infer_value_format(sample, format_hint) for sample in samples)
        if not column_type:
            column_sample = ColumnSample(samples, formats)
            column_type = detect_column_type(column_sample, custom_names)
            value_type = COMPARISONS.get_class(column_type).value_type
            if value_type == "date" or (value_type == "number" and column_sample.value_types != {"number"}):
                # Infer the formats again for the detected type: 19991231 parses as a number.
                return cls.from_columns(name, samples, column_type)
        return cls(name, column_type, formats)

    @property
    def comparison(self) -> Comparison:
        return COMPARISONS.get_class(self.column_type)()

    @property
    def is_free_text(self) -> bool:
        return self.comparison.is_free_text

    def normalize_values(self, texts: pa.Array, side: int) -> pa.Array:
        """Normalize the case, accents, punctuation and notation of `texts` from the fitted table `side`."""
        normalized = self.comparison.normalize_values(texts, self.formats[side])
        if not isinstance(normalized, pa.Array) or len(normalized) != len(texts):
            raise InputError(
                f"normalize_values of the comparison {self.column_type!r} must return a pyarrow Array "
                f"of {len(texts):,} strings."
            )
        return normalized.cast(TEXT_TYPE).fill_null("")


def sample_values(column: pa.Array) -> pa.Array:
    """Sample non-missing values at even steps in sorted order, so that row order has little effect."""
    indices = np.flatnonzero(pc.binary_length(column).to_numpy())
    if len(indices) > _MAX_SORTED_VALUES:
        indices = np.random.default_rng(0).choice(indices, _MAX_SORTED_VALUES, replace=False)
    values = pc.utf8_trim_whitespace(column.take(indices))
    values = values.filter(pc.not_equal(values, ""))
    values = values.take(pc.sort_indices(values).to_numpy()[:: len(values) // _TYPE_SAMPLE_SIZE + 1])
    values = pc.utf8_slice_codeunits(values, 0, MAX_VALUE_LENGTH)
    return values.filter(pa.array(~match_pattern(values, f"(?i:{MISSING_VALUE_PATTERN})")))
