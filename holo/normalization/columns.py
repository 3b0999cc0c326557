"""The conventions of one column, applied in order to its distinct values."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.normalization.characters import WHITESPACE_KIND, CharacterConvention
from holo.normalization.clusters import ClusterConvention
from holo.normalization.codes import (
    ConversionConvention,
    IdentifierConvention,
    PaddingConvention,
    SeparatorConvention,
    ShapeConvention,
)
from holo.normalization.context import RowContext
from holo.normalization.dates import DateConvention, TimeConvention
from holo.normalization.domains import DomainConvention
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.letter_case import CaseConvention
from holo.normalization.linking import MISSPELLING_KIND
from holo.normalization.mappings import ValueOverrides
from holo.normalization.quantities import QuantityConvention
from holo.normalization.relations import are_variants
from holo.normalization.spelling import SpellingConvention
from holo.normalization.text import build_spelling_key
from holo.normalization.validity import PlaceholderConvention, RangeConvention, TypeConvention
from holo.normalization.values import NO_FINDINGS, ColumnValues, Convention, combine_findings
from holo.table.dtypes import TEXT_TYPE
from holo.table.formats import ValueFormat

StoredConvention = (
    CharacterConvention
    | DateConvention
    | TimeConvention
    | QuantityConvention
    | PaddingConvention
    | SeparatorConvention
    | ShapeConvention
    | IdentifierConvention
    | ConversionConvention
    | TypeConvention
    | PlaceholderConvention
    | DomainConvention
    | ClusterConvention
    | CaseConvention
    | SpellingConvention
    | RangeConvention
)
VARIANT_KINDS = ("case", "variant", "abbreviation", "alias", MISSPELLING_KIND)
_REPRESENTATION_CLASSES: tuple[type[Convention], ...] = (
    DateConvention,
    TimeConvention,
    QuantityConvention,
    PaddingConvention,
    SeparatorConvention,
    ShapeConvention,
    IdentifierConvention,
    ConversionConvention,
    TypeConvention,
    PlaceholderConvention,
)


class ColumnPass:
    """The values of a column on their way through its conventions.

    A change is a confident finding that later conventions, and the model, read in place of the value. Any
    other finding is a suspicion. A misspelling is always one, since the row may know a better correction.
    """

    def __init__(self, values: ColumnValues, params: NormalizationHyperparameters) -> None:
        self.observed, self.values, self.params = values, values, params
        self.conventions: list[StoredConvention] = []
        self.changes = self.suspicions = NO_FINDINGS

    def apply_convention(self, convention: Any) -> None:
        """Record `convention` and its findings. None has no effect."""
        if convention is None:
            return
        self.conventions.append(convention)
        if not len(findings := convention.find_errors(self.values, self.params)):
            return
        is_change = (findings["p_suggestion"] >= self.params.apply_threshold) & (
            findings["kind"] != MISSPELLING_KIND
        )
        # Each value keeps its first confident suspicion, or else its first listed one, or else its first.
        suspicions = pd.concat([self.suspicions, findings[~is_change]])
        strengths = (suspicions["p_suggestion"] >= self.params.apply_threshold).to_numpy().astype(int)
        strengths += (suspicions["p_error"] >= 0.5).to_numpy()
        suspicions = suspicions.iloc[np.argsort(-strengths, kind="stable")]
        self.suspicions = suspicions[~suspicions.index.duplicated()]
        if is_change.any():
            changes = findings[is_change].copy()
            earlier = self.changes[
                self.changes.index.isin(changes.index) & (self.changes["kind"] != WHITESPACE_KIND)
            ]
            changes.loc[earlier.index, "reason"] = earlier["reason"] + "; " + changes["reason"][earlier.index]
            self.changes = combine_findings(changes, self.changes)
            self.values = self.values.with_texts(changes.index.to_numpy(), changes["suggestion"].to_numpy())

    def fit_conventions(self, row_values: np.ndarray, context: RowContext) -> None:
        """Fit and apply the conventions that need no other column's. `row_values` is as for clusters."""
        params = self.params
        self.apply_convention(CharacterConvention.fit(self.values, params))
        trimmed_count = len(self.values) - len(pc.unique(self.values.texts)) if len(self.changes) else 0
        for convention_class in _REPRESENTATION_CLASSES:
            self.apply_convention(convention_class.fit(self.values, params))
        if self.values.value_format.kind != "text" or any(
            isinstance(convention, IdentifierConvention) for convention in self.conventions
        ):
            return
        self.apply_convention(domain := DomainConvention.fit(self.values, params))
        letter_case = CaseConvention.fit(self.values, params)  # before the clusters remove its evidence
        self.apply_convention(ClusterConvention.fit(self.values, row_values, context, domain, trimmed_count))
        self.apply_convention(letter_case)
        self.apply_convention(SpellingConvention.fit(self.values, params))

    def collect_findings(self) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the changes, and the suspicions about the changed values, by index of the observed value."""
        indices = self.changes.index.to_numpy()
        if not len(indices):
            return self.changes, self.suspicions
        texts = self.values.texts.take(indices)
        second_pass = ColumnPass(
            replace(
                self.values,
                texts=texts,
                counts=self.values.counts[indices],
                numbers=self.values.numbers[indices],
            ),
            self.params,
        )
        for convention in self.conventions:
            second_pass.apply_convention(convention)
        suspicions = second_pass.suspicions.set_axis(indices[second_pass.suspicions.index])
        is_changed = pc.not_equal(texts, self.observed.texts.take(indices)).to_numpy(zero_copy_only=False)
        suspicions = combine_findings(self.suspicions.drop(indices, errors="ignore"), suspicions)
        normalized = dict(zip(self.observed.get_texts(indices), texts.to_pylist(), strict=True))
        suggestions = pd.Series(
            [normalized.get(text, text) for text in suspicions["suggestion"]], suspicions.index, object
        )
        return self.changes[is_changed], suspicions.assign(suggestion=suggestions)


@dataclass(frozen=True)
class ColumnNormalizer:
    conventions: tuple[StoredConvention, ...] = ()
    overrides: ValueOverrides = field(default_factory=ValueOverrides)

    def find_errors(
        self, values: ColumnValues, params: NormalizationHyperparameters
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the changes and the suspicions of `values`."""
        column_pass = ColumnPass(values, params)
        for convention in self.conventions:
            column_pass.apply_convention(convention)
        findings = column_pass.collect_findings()
        if not self.has_overrides:
            return findings
        return self.overrides.revise_findings(values.texts.to_numpy(False), *findings, params)

    @cached_property
    def has_overrides(self) -> bool:
        return self.overrides != ValueOverrides()

    def learn_labels(
        self, labels: pd.DataFrame, value_format: ValueFormat, params: NormalizationHyperparameters
    ) -> "ColumnNormalizer":
        """Return a copy that generalizes `labels`, which have `observed`, `value` and `holds`."""
        texts = pd.unique(
            np.concatenate([labels["observed"].to_numpy(object), labels["value"].to_numpy(object)])
        )
        array = pa.array(texts, TEXT_TYPE)
        values = ColumnValues(array, np.ones(len(texts), int), value_format, value_format.parse_values(array))
        changes, suspicions = (
            findings.set_axis(texts[findings.index]) for findings in self.find_errors(values, params)
        )
        normalized = dict(zip(texts, texts, strict=True)) | changes["suggestion"].to_dict()
        offered = suspicions["suggestion"][suspicions["kind"].isin(VARIANT_KINDS)].to_dict()
        statements = labels[labels["holds"]][["observed", "value"]].drop_duplicates()
        unchanged = set(statements["observed"][statements["observed"] == statements["value"]])

        synonyms, declined = {}, dict(self.overrides.declined)
        for observed, expected in statements[statements["observed"] != statements["value"]].itertuples(
            index=False
        ):
            source, target = normalized[observed], normalized[expected]
            # A change of case or punctuation is left to the rewrites, which extend it to other values.
            is_other_name = build_spelling_key(expected) != build_spelling_key(target)
            if changes["kind"].get(expected) in VARIANT_KINDS and target not in unchanged and is_other_name:
                synonyms[target] = expected  # the user typed this member of the cluster
            if (
                source not in (target, *unchanged)
                and expected
                and (offered.get(observed) == target or are_variants(source, expected, params))
            ):
                synonyms[source] = expected
        for observed, rejected in labels[~labels["holds"]][["observed", "value"]].itertuples(index=False):
            declined[observed] = [*declined.get(observed, []), rejected]

        # One label speaks for its value. Several that agree speak for a kind of finding.
        findings = pd.concat([changes, suspicions[suspicions["p_error"] >= 0.5]])
        findings = findings[
            findings.index.isin(statements["observed"]) & (findings["kind"] != WHITESPACE_KIND)
        ]
        votes = (
            pd.Series(np.where(findings.index.isin(unchanged), 1, -1))
            .groupby(findings["kind"].to_numpy())
            .sum()
        )
        confirmed = sorted(
            text for text in set(statements["value"]) if text in unchanged or text not in synonyms
        )
        overrides = replace(
            self.overrides,
            declined=declined,
            confirmed=tuple(confirmed),
            synonyms={source: synonyms.get(target, target) for source, target in synonyms.items()},
            disabled_kinds=tuple(votes.index[votes >= params.min_contradicting_labels]),
        )
        return replace(self, overrides=overrides)
