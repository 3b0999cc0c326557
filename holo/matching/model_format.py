"""The file format of a matching model.

Record names and keys are the format: keep them when a class or field is renamed.
"""

from holo.matching.cardinality import Cardinality
from holo.matching.checkpoint import MatchCheckpoint
from holo.matching.constraints import MatchConstraints, MatchRule
from holo.matching.fellegi_sunter import FieldWeights, MatchModel
from holo.matching.field_mapping import FieldMapping
from holo.matching.fields import MatchField
from holo.matching.records import EncodedField, Records
from holo.matching.settings import MatchSettings
from holo.persistence.migrations import migrate_matcher_1_to_2
from holo.persistence.model_file import ModelFormat
from holo.persistence.schema import COLUMN_RECORDS, DataclassRecord, Record, Schema, SettingsRecord

_RECORDS: list[Record] = [
    *COLUMN_RECORDS,
    DataclassRecord(
        "MatchCheckpoint",
        MatchCheckpoint,
        "records model clusters field_mapping column_options settings new_record_prior constraints",
    ),
    DataclassRecord("Records", Records, "encoded_fields fitted_record_count right_offset"),
    DataclassRecord("EncodedField", EncodedField, "field values codes fitted_value_count"),
    DataclassRecord("MatchField", MatchField, "name column_type formats"),
    DataclassRecord(
        "MatchModel",
        MatchModel,
        "field_weights entity_fractions cardinality correction_weights scorer_name parameters retentions",
    ),
    DataclassRecord(
        "FieldWeights",
        FieldWeights,
        "log_bayes_factors exact_match_log_m dependence_discounts prior_log_odds level_log_m",
    ),
    DataclassRecord("MatchConstraints", MatchConstraints, "rules value_hashes"),
    DataclassRecord("MatchRule", MatchRule, "is_match same_columns different_columns"),
    DataclassRecord("Cardinality", Cardinality, "extra_match_factors"),
    DataclassRecord("FieldMapping", FieldMapping, "column_groups"),
    SettingsRecord("MatchSettings", MatchSettings),
]

MATCHER_FORMAT = ModelFormat(
    "holo-matcher", 2, Schema(MatchCheckpoint, _RECORDS), {1: migrate_matcher_1_to_2}
)
