"""The records under which a model file stores a `ConstraintModel`."""

from holo.discovery.histories import ChangeModel
from holo.persistence.schema import DataclassRecord
from holo.repair.constraints import ConstraintModel
from holo.repair.related import ForeignKeyModel, ParentEvidence
from holo.repair.similar_rows import SimilarRowModel
from holo.repair.temporal import HistoryModel

CONSTRAINT_RECORDS = (
    DataclassRecord(
        "ConstraintModel",
        ConstraintModel,
        "foreign_keys similar_rows histories types learned_lines notes current_parents",
    ),
    DataclassRecord("ForeignKeyModel", ForeignKeyModel, "rule_text parent_cells evidence context_columns"),
    DataclassRecord(
        "ParentEvidence", ParentEvidence, "column parent_column accuracy parent_values predicted_values"
    ),
    DataclassRecord("SimilarRowModel", SimilarRowModel, "rule_text left_sides"),
    DataclassRecord(
        "HistoryModel",
        HistoryModel,
        "rule_text has_duration column_names training_codes time_format change_model",
    ),
    DataclassRecord("ChangeModel", ChangeModel, "gap_edges change_rates error_rate max_error_probability"),
)
