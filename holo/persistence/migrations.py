"""Conversions of a model file's JSON tree from one format version to the next.

Everything here describes released files. It must not change, and must not refer to current classes.
"""

from collections.abc import Callable, Mapping
from typing import Any

type Migration = Callable[[dict[str, Any]], dict[str, Any]]
type Renames = Mapping[str, tuple[str, str]]  # by old record name: the new name, and `old>new` keys

_COLUMN_RENAMES = {
    "Spelling": (
        "ValueFormat",
        "format_stated>is_format_explicit ambiguous>is_order_ambiguous months>month_names zone>time_zone "
        "indian_grouping>has_indian_grouping negative>negative_template",
    ),
    "ColumnOptions": (
        "ColumnOptions",
        "keys>key_columns ignored>ignored_columns read_only>read_only_columns source>source_column",
    ),
}
_CLEANER_2_RENAMES = _COLUMN_RENAMES | {
    "Checkpoint": (
        "CleaningCheckpoint",
        "columns>column_options layout>column_names rules>rules_text rates>baseline_rates "
        "guidance>supervision detection>detection_model",
    ),
    "Model": (
        "CleaningModel",
        "values>value_model counts>cooccurrence blanks>missingness_model trends>additive_models "
        "compositions>substring_dependencies constraints>fitted_rules memory>training_row_index "
        "weights>intension_weights exchanges>column_swaps intruders>character_substitutions "
        "testimony>source_model",
    ),
    "Vocabulary": ("Vocabulary", "names>column_names spellings>formats columns>column_indices"),
    "ValueModel": ("ValueModel", "scales>quantile_transform characters>character_model lexicon>attributes"),
    "Scales": ("QuantileTransform", "knots>quantiles fractional>is_fractional"),
    "CharacterModel": (
        "CharacterModel",
        "shape_levels>shape_ngrams character_levels>character_ngrams overall>unigrams",
    ),
    "Level": ("NgramCounts", "symbols>symbol_counts contexts>context_counts"),
    "Tally": ("SparseSums", ""),
    "Lexicon": (
        "ValueAttributes",
        "log_shape>shape_log_probs log_novel>novel_log_probs log_junk>random_text_log_probs "
        "log_template>typo_template_log_probs oddest>least_likely_code_points missing>is_missing "
        "numeric>is_numeric zero>is_zero",
    ),
    "Contexts": ("PaddedContexts", "terms>token_indices used>is_used gain>information_gain"),
    "Counts": (
        "CooccurrenceCounts",
        "values>value_counts totals>column_totals loners>singleton_counts groups>group_counts "
        "pairs>group_value_counts",
    ),
    "Blanks": ("MissingnessModel", "rates>missing_rates explainers>predictor_indices groups>group_counts"),
    "Trend": (
        "AdditiveModel",
        "positions>token_indices effects>effect_sums spreads>effect_variances noise>residual_variance",
    ),
    "Composition": ("SubstringDependency", "whole>containing_column part>substring_column"),
    "Constraint": (
        "FittedRule",
        "reference>training_rows usual_violations>median_violation_count inferred>is_claim_rule",
    ),
    "Memory": (
        "TrainingRowIndex",
        "rows>row_hashes changed_cells>changed_cell_keys changed_to>counted_codes",
    ),
    "Realizer": (
        "Realizer",
        "rates>error_rates stuck>overwrite_rates echoes>repeated_error_rates "
        "exceptions>known_value_exception_rates novelties>novel_value_exception_rates "
        "wobbles>numeric_jitter_rates typos>typo_model siblings>similar_value_rates",
    ),
    "Typos": (
        "TypoModel",
        "amounts>edit_count_probs sorts>edit_type_probs places>position_weights "
        "shapes>character_class_probs added>added_character_counts added_totals>added_character_totals",
    ),
    "Exchanges": ("ColumnSwapModel", "homes>original_codes partners>partner_columns"),
    "UnitSlip": ("ScaleRewrite", "smallest>min_magnitude largest>max_magnitude power>exponent"),
    "StrayMark": ("UnitSymbolRewrite", "mark>symbol"),
    "Intruder": ("CharacterSubstitution", "alphabet>replacement_characters"),
    "Testimony": (
        "SourceModel",
        "entity>entity_column source>source_column attributes>is_attribute sources>source_codes "
        "weights>vote_weights votes>vote_sums",
    ),
    "Guidance": (
        "Supervision",
        "checked>labels frequency>value_counts context>context_columns clusters>cluster_codes "
        "shifts>calibration_offsets",
    ),
    "Checked": ("EncodedLabels", "lines>entries"),
    "Rewrite": (
        "LearnedRewrite",
        "readings>hypotheses forward>corruption_program examples>example_count rate>error_rate",
    ),
    "Reading": ("RewriteHypothesis", "source>source_column"),
    "Replace": ("ReplaceProgram", "words>description"),
    "Constant": ("ConstantProgram", "before>input_text after>output_text words>description"),
    "Arrange": ("TemplateProgram", "pieces>segments words>description"),
    "Piece": ("TemplateSegment", "part>group_index style>transform_name width>pad_width"),
    "Scale": ("ScaleProgram", "spelling>value_format words>description"),
    "Condition": ("RewriteCondition", "test>operator part>digit_run_index"),
    "Reference": (
        "ReferenceTable",
        "values>column_values rows>combinations context>context_values used>observed_hashes "
        "uses>observed_counts",
    ),
    "Detection": (
        "DetectionModel",
        "profile>profiles dependencies>is_dependency_context custom>custom_detector_names "
        "order>ordered_precisions",
    ),
    "Profile": (
        "ColumnProfiles",
        "totals>cell_counts bins>bin_counts peaked>is_peaked mixture>mixture_parameters "
        "leaders>dominant_spelling_counts",
    ),
    "Trained": ("CalibratedClassifier", "alone>marginal_calibrator missed>residual_calibrator"),
    "Network": ("FittedClassifier", "log_rates>log_error_rates"),
    "Curve": ("Calibrator", "edges>bin_edges"),
}
_MATCHER_1_RENAMES = _COLUMN_RENAMES | {
    "MatchCheckpoint": (
        "MatchCheckpoint",
        "layout>field_mapping columns>column_options lone_prior>new_record_prior",
    ),
    "Records": ("Records", "columns>encoded_fields known>fitted_record_count split>right_offset"),
    "Column": ("EncodedField", "known>fitted_value_count"),
    "Field": ("MatchField", "kind>column_type spellings>formats"),
    "MatchModel": (
        "MatchModel",
        "weights>field_weights entities>entity_fractions shape>cardinality corrections>correction_weights",
    ),
    "FieldWeights": (
        "FieldWeights",
        "ratios>log_bayes_factors equal>exact_match_log_m implied>dependence_discounts prior>prior_log_odds",
    ),
    "Shape": ("Cardinality", "again>extra_match_factors"),
    "Layout": ("FieldMapping", "groups>column_groups"),
}

# Cleaning models of version 2 identify these by position.
_ERROR_TYPES = "typo case unit digits partial exchange swap junk missing"
_CANDIDATE_FEATURES = (
    "pooled_lift max_lift min_lift max_fraction unseen_value singleton trend "
    "user_rule_violations learned_rule_violations context_lift context_fraction unseen_context"
)
_DETECTORS = "missing type pattern histogram gaussian mixture spelling rules reference"
_CLASSIFIER_FEATURES = (
    "is_unseen log_frequency log_novelty min_log_lift max_log_lift mean_log_lift "
    "max_context_support dependency_conflict log_missing_probability log_violation_count "
    "is_copy score:* character_log_likelihood random_text_log_ratio shape_log_likelihood "
    "nearest_spelling_distance nearest_spelling_log_ratio log_fraction:shape "
    "log_fraction:length log_fraction:magnitude log_fraction:decimals log_fraction:weekday "
    "log_fraction:value number_deviation length_deviation punctuation_log_fraction "
    "mixture_log_density fingerprint_log_ratio flag:missing flag:type flag:pattern "
    "flag:histogram flag:gaussian flag:mixture flag:spelling"
)


def migrate_cleaner_1_to_2(tree: dict[str, Any]) -> dict[str, Any]:
    """Version 2 added labels, sources and detectors, all of which are optional."""
    return {"detection": None} | tree


def migrate_cleaner_2_to_3(tree: dict[str, Any]) -> dict[str, Any]:
    """Version 3 renames records and keys, flattens the settings, and stores components by name."""
    tree = _rename_records(tree, _CLEANER_2_RENAMES) | {"settings": _flatten_settings(tree["settings"])}
    tree["model"]["feature_names"] = _CANDIDATE_FEATURES.split()
    tree["model"]["realizer"]["error_type_names"] = _ERROR_TYPES.split()
    if detection_model := tree["detection_model"]:
        detection_model["registered_detector_names"] = _DETECTORS.split()
        if classifier := detection_model["classifier"]:
            classifier["network"]["feature_names"] = _CLASSIFIER_FEATURES.split()
    return tree


def migrate_cleaner_3_to_4(tree: dict[str, Any]) -> dict[str, Any]:
    """Version 4 adds the normalizer, which replaces the trimming of the risk assessment."""
    tree["settings"].pop("decision.hyperparameters.risk.min_trimmed_fraction", None)
    return tree


def migrate_matcher_1_to_2(tree: dict[str, Any]) -> dict[str, Any]:
    """Version 2 renames records and keys, flattens the settings, and stores the scorer's name."""
    tree = _rename_records(tree, _MATCHER_1_RENAMES) | {"settings": _flatten_settings(tree["settings"])}
    tree["model"]["scorer_name"] = "fellegi_sunter"
    tree["settings"].pop("blocking.encoder", None)  # a local path, which version 2 does not store
    return tree


def _rename_records(node: Any, renames: Renames) -> Any:
    """Return a copy of the JSON data `node` with its records and their keys renamed."""
    if isinstance(node, list):
        return [_rename_records(item, renames) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _rename_records(value, renames) for key, value in node.items()}
    # A mapping by column name can also have the key "class", but never with a record name as its value.
    if str(node.get("class")) not in renames:
        return node
    record_name, key_pairs = renames[node["class"]]
    new_keys = dict(pair.split(">") for pair in key_pairs.split())
    return {new_keys.get(key, key): value for key, value in node.items()} | {"class": record_name}


def _flatten_settings(group: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested settings `group` by dotted name."""
    settings: dict[str, Any] = {}
    for name, value in group.items():
        if isinstance(value, dict):
            settings |= _flatten_settings(value, f"{prefix}{name}.")
        elif name != "class":
            settings[prefix + name] = value
    return settings
