"""The records of a normalizer in a model file. Keep their names and keys when a class or field is renamed."""

from holo.normalization.characters import CharacterConvention
from holo.normalization.clusters import ClusterConvention
from holo.normalization.codes import (
    ConversionConvention,
    IdentifierConvention,
    PaddingConvention,
    SeparatorConvention,
    ShapeConvention,
)
from holo.normalization.columns import ColumnNormalizer
from holo.normalization.dates import DateConvention, TimeConvention
from holo.normalization.domains import DomainConvention
from holo.normalization.letter_case import CaseConvention
from holo.normalization.mappings import ValueOverrides
from holo.normalization.normalizer import Normalizer, StoredFindings
from holo.normalization.quantities import QuantityConvention
from holo.normalization.spelling import SpellingConvention
from holo.normalization.swaps import SwappedColumns
from holo.normalization.validity import PlaceholderConvention, RangeConvention, TypeConvention
from holo.persistence.schema import DataclassRecord

NORMALIZER_RECORDS = (
    DataclassRecord(
        "CharacterConvention",
        CharacterConvention,
        "has_indentation has_padding has_aligned_words has_special_spaces has_decomposed_accents "
        "has_entities has_invisible_characters",
    ),
    DataclassRecord("DateConvention", DateConvention, "value_format min_day max_day orders_by_separator"),
    DataclassRecord(
        "QuantityConvention",
        QuantityConvention,
        "number_format unit_text is_grouping_consistent has_letter_suffixes low high is_integer "
        "is_currency_consistent currencies converted_units",
    ),
    DataclassRecord("PaddingConvention", PaddingConvention, "width prefixes"),
    DataclassRecord("SeparatorConvention", SeparatorConvention, "template"),
    DataclassRecord("TimeConvention", TimeConvention, "value_format"),
    DataclassRecord("ShapeConvention", ShapeConvention, "shape"),
    DataclassRecord("ConversionConvention", ConversionConvention, "rejects_dates rejects_rounded_numbers"),
    DataclassRecord("IdentifierConvention", IdentifierConvention, "kind_name has_other_scheme"),
    DataclassRecord("TypeConvention", TypeConvention, "type_name categories"),
    DataclassRecord(
        "PlaceholderConvention",
        PlaceholderConvention,
        "rejects_punctuation rejects_filler_digits own_markers",
    ),
    DataclassRecord("RangeConvention", RangeConvention, "sentinels max_number is_zero_isolated"),
    DataclassRecord(
        "DomainConvention",
        DomainConvention,
        "domain_name name_case code_case register is_closed frequent_keys ambiguous_keys cell_counts "
        "canonical_texts",
    ),
    DataclassRecord(
        "ClusterConvention",
        ClusterConvention,
        "variants suggestions probabilities kinds reasons known_texts unseen_log_odds",
    ),
    DataclassRecord("CaseConvention", CaseConvention, "case wrong_cases word_forms"),
    DataclassRecord("SpellingConvention", SpellingConvention, "language name_fraction own_words"),
    DataclassRecord("ValueOverrides", ValueOverrides, "mappings declined confirmed synonyms disabled_kinds"),
    DataclassRecord("SwappedColumns", SwappedColumns, "columns foreign_signatures is_by_type"),
    DataclassRecord("ColumnNormalizer", ColumnNormalizer, "conventions overrides"),
    DataclassRecord("StoredFindings", StoredFindings, "codes suggestion p_error p_suggestion kind reason"),
    DataclassRecord("Normalizer", Normalizer, "columns swaps value_counts changes suspicions"),
)
