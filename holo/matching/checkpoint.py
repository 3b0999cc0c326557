"""A fitted matcher: the model, and the records and clusters that new rows are matched to."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from holo.errors import InputError
from holo.io.columns import ColumnOptions
from holo.matching.column_types import COMPARISONS
from holo.matching.comparisons import ComparisonVectors
from holo.matching.constraints import NO_CONSTRAINTS, MatchConstraints
from holo.matching.fellegi_sunter import MatchModel
from holo.matching.field_mapping import FieldMapping
from holo.matching.records import RecordPairs, Records
from holo.matching.scorers import PAIR_SCORERS, FittedScorer, register_components
from holo.matching.settings import MatchSettings


@dataclass(frozen=True)
class MatchCheckpoint:
    records: Records
    model: MatchModel
    clusters: Tensor  # [records]; after linkage, each left row is a cluster and right rows have NO_CLUSTER
    field_mapping: FieldMapping
    column_options: ColumnOptions
    settings: MatchSettings
    new_record_prior: float  # prior log odds for a new row, which no row of its own table competes with
    constraints: MatchConstraints = NO_CONSTRAINTS

    def load_components(self, import_paths: str = "") -> None:
        """Register the user's classes at `import_paths`, and check that every stored name is registered.

        The stored `weighing.custom` is never read, so a model file cannot cause an import.
        """
        register_components(import_paths)
        column_types = [column.field.column_type for column in self.records.encoded_fields]
        for registry, names in ((COMPARISONS, column_types), (PAIR_SCORERS, [self.model.scorer_name])):
            if unknown_names := [name for name in names if name not in registry]:
                raise InputError(
                    f"The model uses the {registry.kind} {unknown_names[0]!r}, which is not registered, and "
                    f"a model file holds no code. Set {registry.custom_setting}=module:Class, or in Python "
                    "call holo.Matcher.load(path, custom='module:Class')."
                )

    def explain_pair(self, left_row: int, right_row: int) -> pd.DataFrame:
        """Return the terms of a pair's log odds and the cumulative probability after each term.

        The cardinality constraint and the pair's own label are not applied.
        """
        self.load_components()
        records, right_offset = self.records, self.records.right_offset
        for row, row_count in (
            (left_row, len(records) if right_offset is None else right_offset),
            (right_row, len(records) - (right_offset or 0)),
        ):
            if not 0 <= row < row_count:
                raise InputError(f"There is no row {row}. The table has {row_count:,}, counted from 0.")
        record_indices = [left_row, right_row + (right_offset or 0)]
        vectors = ComparisonVectors.from_pairs(
            records, RecordPairs(*torch.tensor(record_indices, device=records.device)[:, None])
        )
        *field_weights, record_weight, prior = (
            FittedScorer(self.model, records).compute_contributions(vectors)[0].tolist()
        )
        terms: list[tuple[Any, ...]] = [("(any pair)", "", "", "", None, prior)]
        for column, similarity, weight in zip(
            records.encoded_fields, vectors.similarities[0].tolist(), field_weights, strict=True
        ):
            values = column.values[column.codes[record_indices].tolist()]
            terms.append((column.field.name, column.field.column_type, *values, similarity, weight))
        terms += [("(whole record)", "", "", "", None, record_weight)] if record_weight else []
        frame = pd.DataFrame(terms, columns=["field", "kind", "left", "right", "similarity", "weight"])
        return frame.assign(probability=torch.tensor(frame["weight"].to_numpy()).cumsum(0).sigmoid().numpy())
