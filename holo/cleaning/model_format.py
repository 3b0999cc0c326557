"""The file formats of a cleaning model and of an interrupted fit.

Record names and keys are the format: keep them when a class or field is renamed.
"""

from pathlib import Path
from typing import Any

import torch

from holo.cleaning.checkpoint import CleaningCheckpoint
from holo.cleaning.hashed_keys import hash_key_values
from holo.cleaning.options import CleaningSettings
from holo.detection.classifier import CalibratedClassifier, Calibrator, FittedClassifier
from holo.detection.pipeline import DetectionModel
from holo.detection.profiling import ColumnProfiles
from holo.inference.em import EMState, TrainingCheckpoint
from holo.inference.model import CleaningModel, FittedRule
from holo.inference.proposals import NearSpellings
from holo.inference.source_model import SourceModel
from holo.intension.character_model import CharacterModel, NgramCounts
from holo.intension.cooccurrence import CooccurrenceCounts, PaddedContexts, TrainingRowIndex
from holo.intension.missingness import MissingnessModel
from holo.intension.numeric_model import AdditiveModel, QuantileTransform
from holo.intension.value_model import SubstringDependency, ValueAttributes, ValueModel
from holo.normalization.model_format import NORMALIZER_RECORDS
from holo.persistence.migrations import migrate_cleaner_1_to_2, migrate_cleaner_2_to_3, migrate_cleaner_3_to_4
from holo.persistence.model_file import ModelFormat
from holo.persistence.schema import (
    COLUMN_RECORDS,
    DataclassRecord,
    Decoder,
    Encoder,
    Record,
    Schema,
    SettingsRecord,
)
from holo.realizer.channel import Realizer
from holo.realizer.column_swaps import ColumnSwapModel
from holo.realizer.synthesis.programs import (
    ConstantProgram,
    ReplaceProgram,
    ScaleProgram,
    TemplateProgram,
    TemplateSegment,
)
from holo.realizer.synthesis.rewrites import LearnedRewrite, RewriteCondition, RewriteHypothesis
from holo.realizer.typos import CharacterSubstitution, TypoModel
from holo.realizer.units import ScaleRewrite, UnitSymbolRewrite
from holo.repair.constraint_records import CONSTRAINT_RECORDS
from holo.repair.risk import RiskModel
from holo.rules.parser import parse_rules
from holo.rules.rule import Rule
from holo.supervision.preprocessing import EncodedLabels, Supervision
from holo.supervision.reference import ReferenceTable
from holo.table.vocabulary import Vocabulary
from holo.tensor_ops import SparseSums


class _RuleRecord:
    """A rule, stored as its text and parsed on loading."""

    name = "Rule"
    python_class: type[Any] = Rule

    def encode_fields(self, instance: Rule, encoder: Encoder) -> dict[str, Any]:
        return {"text": instance.text, "columns": instance.columns}

    def decode_fields(self, stored_fields: dict[str, Any], decoder: Decoder) -> Rule:
        return parse_rules(stored_fields["text"], stored_fields["columns"]).rules[0]


class _CleanerFormat(ModelFormat[CleaningCheckpoint]):
    def encode_arrays(self, root: CleaningCheckpoint) -> tuple[dict[str, Any], dict[str, str]]:
        return super().encode_arrays(hash_key_values(root.remove_import_paths()))

    def read_file(self, path: Path, device: torch.device) -> CleaningCheckpoint:
        """Read a model without importing anything. Its error types and features must be registered."""
        checkpoint = super().read_file(path, device)
        checkpoint.model.get_component_classes()
        return checkpoint.remove_import_paths()


_RECORDS: list[Record] = [
    *COLUMN_RECORDS,
    *NORMALIZER_RECORDS,
    *CONSTRAINT_RECORDS,
    _RuleRecord(),
    DataclassRecord(
        "CleaningCheckpoint",
        CleaningCheckpoint,
        "model settings column_options column_names rules_text baseline_rates supervision detection_model "
        "risk_model constraints normalizer",
    ),
    DataclassRecord(
        "CleaningModel",
        CleaningModel,
        "vocabulary value_model observed_counts contexts cooccurrence missingness_model "
        "additive_models substring_dependencies fitted_rules training_row_index intension_weights "
        "realizer column_swaps unit_rewrites character_substitutions source_model feature_names "
        "disabled_adjustments near_spellings",
    ),
    DataclassRecord("NearSpellings", NearSpellings, "is_searched pairs"),
    DataclassRecord("Vocabulary", Vocabulary, "column_names formats texts column_indices numbers"),
    DataclassRecord("ValueModel", ValueModel, "quantile_transform character_model attributes"),
    DataclassRecord("QuantileTransform", QuantileTransform, "quantiles is_fractional"),
    DataclassRecord("CharacterModel", CharacterModel, "shape_ngrams character_ngrams unigrams"),
    DataclassRecord("NgramCounts", NgramCounts, "symbol_counts context_counts"),
    DataclassRecord("SparseSums", SparseSums, "keys sums"),
    DataclassRecord(
        "ValueAttributes",
        ValueAttributes,
        "shape_log_probs novel_log_probs random_text_log_probs typo_template_log_probs "
        "least_likely_code_points columns is_missing is_numeric is_zero log_amounts normal_scores "
        "bins",
    ),
    DataclassRecord("PaddedContexts", PaddedContexts, "token_indices is_used smoothing information_gain"),
    DataclassRecord(
        "CooccurrenceCounts",
        CooccurrenceCounts,
        "value_counts column_totals singleton_counts group_counts group_value_counts",
    ),
    DataclassRecord(
        "MissingnessModel", MissingnessModel, "missing_rates predictor_indices smoothing group_counts"
    ),
    DataclassRecord(
        "AdditiveModel", AdditiveModel, "column token_indices effect_sums effect_variances residual_variance"
    ),
    DataclassRecord("SubstringDependency", SubstringDependency, "containing_column substring_column"),
    DataclassRecord("FittedRule", FittedRule, "rule training_rows median_violation_count is_claim_rule"),
    DataclassRecord("TrainingRowIndex", TrainingRowIndex, "row_hashes changed_cell_keys counted_codes"),
    DataclassRecord(
        "Realizer",
        Realizer,
        "error_rates overwrite_rates repeated_error_rates known_value_exception_rates "
        "novel_value_exception_rates numeric_jitter_rates typo_model similar_value_rates "
        "error_type_names",
    ),
    DataclassRecord(
        "TypoModel",
        TypoModel,
        "edit_count_probs edit_type_probs position_weights character_class_probs "
        "added_character_counts added_character_totals",
    ),
    DataclassRecord("ColumnSwapModel", ColumnSwapModel, "original_codes partner_columns rates"),
    DataclassRecord("ScaleRewrite", ScaleRewrite, "column min_magnitude max_magnitude exponent"),
    DataclassRecord("UnitSymbolRewrite", UnitSymbolRewrite, "column symbol"),
    DataclassRecord(
        "CharacterSubstitution", CharacterSubstitution, "column character replacement_characters"
    ),
    DataclassRecord(
        "SourceModel",
        SourceModel,
        "entity_column source_column is_attribute source_codes accuracy vote_weights vote_sums",
    ),
    SettingsRecord("CleaningSettings", CleaningSettings),
    DataclassRecord(
        "Supervision",
        Supervision,
        "labels rewrites value_counts references context_columns cluster_codes calibration_offsets",
    ),
    DataclassRecord("EncodedLabels", EncodedLabels, "entries"),
    DataclassRecord(
        "LearnedRewrite",
        LearnedRewrite,
        "column hypotheses corruption_program example_count example error_rate",
    ),
    DataclassRecord("RewriteHypothesis", RewriteHypothesis, "program source_column conditions probability"),
    DataclassRecord("ReplaceProgram", ReplaceProgram, "pattern replacement description"),
    DataclassRecord("ConstantProgram", ConstantProgram, "input_text output_text description"),
    DataclassRecord("TemplateProgram", TemplateProgram, "pattern segments description"),
    DataclassRecord("TemplateSegment", TemplateSegment, "text group_index transform_name pad_width"),
    DataclassRecord("ScaleProgram", ScaleProgram, "factor value_format description"),
    DataclassRecord("RewriteCondition", RewriteCondition, "operator column text bound digit_run_index"),
    DataclassRecord(
        "ReferenceTable",
        ReferenceTable,
        "name columns column_values combinations context_values observed_hashes observed_counts coverage",
    ),
    DataclassRecord(
        "DetectionModel",
        DetectionModel,
        "profiles is_dependency_context custom_detector_names classifier ordered_precisions "
        "registered_detector_names",
    ),
    DataclassRecord(
        "ColumnProfiles",
        ColumnProfiles,
        "cell_counts bin_counts is_peaked moments mixture_parameters dominant_spelling_counts",
    ),
    DataclassRecord(
        "CalibratedClassifier", CalibratedClassifier, "network marginal_calibrator residual_calibrator"
    ),
    DataclassRecord("FittedClassifier", FittedClassifier, "weights log_error_rates feature_names"),
    DataclassRecord(
        "RiskModel",
        RiskModel,
        "letter_cases is_free_text is_informative_column explainer_keys error_processes",
    ),
    DataclassRecord("Calibrator", Calibrator, "bin_edges probabilities"),
]
_RESUME_RECORDS = [
    DataclassRecord("TrainingCheckpoint", TrainingCheckpoint, "state counted_codes network_state"),
    DataclassRecord(
        "EMState",
        EMState,
        "vocabulary realizer additive_model_columns is_invalid is_revalidated is_training_value "
        "losses value_model character_substitutions is_suspect",
    ),
]

CLEANER_FORMAT = _CleanerFormat(
    "holo-cleaner",
    4,
    Schema(CleaningCheckpoint, _RECORDS),
    {1: migrate_cleaner_1_to_2, 2: migrate_cleaner_2_to_3, 3: migrate_cleaner_3_to_4},
)
# It has no migrations: a fit that another version interrupted starts again.
RESUME_FORMAT = ModelFormat("holo-unfinished", 4, Schema(TrainingCheckpoint, [*_RECORDS, *_RESUME_RECORDS]))
