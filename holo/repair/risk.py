"""Decide by risk class which of the posterior's suggestions may be applied.

The posterior cannot tell a rare true value from an error that looks the same. So a repair that would replace
a fact needs evidence that the training table has this error process, and no corroboration from its row.
All evidence is fitted, so the decision for a row does not depend on its batch.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from holo.inference.batch import CellScorer
from holo.realizer.builtin_errors import DEFAULT_ERROR_TYPES
from holo.repair.corroboration import SuspectRows, find_informative_columns, fit_explainer_keys
from holo.repair.edits import Edit, EditClass, LetterCase, trim_spaces
from holo.repair.hyperparameters import RiskHyperparameters
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import gather_or_default, pack_keys

_SUPERVISED_KINDS = ("label", "rewrite", "reference")
_VARIANT_CLASSES = (EditClass.FORMATTING, EditClass.PUNCTUATION)
_FACT_CLASSES = (EditClass.BLANK, EditClass.UNIT, EditClass.AFFIX, EditClass.SUBSTITUTION)
_MAX_PROFILED_VALUES = 2000  # per column


@dataclass(frozen=True)
class Proposals:
    """The suspect cells of some rows, and what their suggestions would change. Arrays are [suspects]."""

    rows: SuspectRows
    kinds: np.ndarray  # the `kind` column of cells.csv

    @cached_property
    def fields(self) -> dict[str, np.ndarray]:
        """The tensors that the decision reads, and each suspect's index into `edits`."""
        scorer, suspects = self.rows.scorer, self.rows.suspects
        model, attributes = scorer.model, scorer.value_attributes
        is_claim_rule = [fitted_rule.is_claim_rule for fitted_rule in model.fitted_rules]
        is_user_rule = ~suspects.rows.new_tensor([*is_claim_rule, True]).bool()
        is_claim = torch.zeros_like(suspects.is_violation_cause)
        if model.source_model:
            is_claim = model.source_model.is_attribute[suspects.columns]
        has_group, column_totals = suspects.group_sizes > 0, model.cooccurrence.column_totals
        tensors = {
            "row": suspects.rows,
            "column": suspects.columns,
            "observed_code": suspects.observed_codes,
            "suggested_code": suspects.suggested_codes,
            "p_suggestion": suspects.p_suggestion,
            "observed_count": gather_or_default(model.observed_counts, suspects.observed_codes),
            "suggested_count": gather_or_default(model.observed_counts, suspects.suggested_codes),
            "other_suggested_count": suspects.suggested_value_counts,
            # Without a context, the group is the whole column.
            "agreeing_count": suspects.agreeing_row_counts.where(has_group, suspects.suggested_value_counts),
            "group_size": suspects.group_sizes.where(has_group, column_totals[suspects.columns]),
            "is_missing": attributes.is_missing[suspects.observed_codes],
            "is_amount": ~attributes.log_amounts[suspects.observed_codes].isnan(),
            "is_new_row": ~model.training_row_index.contains_rows(self.rows.codes),
            "violates_rule": is_user_rule[suspects.violated_rule_indices],
            "is_claim": is_claim,
        }
        tensors["edit"] = pack_keys(suspects.observed_codes, suspects.suggested_codes - NULL_CODE)
        fields = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        return fields | {"edit": pd.factorize(fields["edit"])[0]}

    @cached_property
    def first_indices(self) -> np.ndarray:
        """The first suspect of each distinct edit."""
        return np.unique(self.fields["edit"], return_index=True)[1]

    @cached_property
    def edits(self) -> list[Edit]:
        texts = self.rows.scorer.model.vocabulary.texts
        observed_codes, suggested_codes = (
            self.fields[name][self.first_indices] for name in ("observed_code", "suggested_code")
        )
        suggestions = np.where(suggested_codes == NULL_CODE, "", texts[suggested_codes])
        return list(map(Edit, texts[observed_codes], suggestions))

    @cached_property
    def has_suggestion(self) -> np.ndarray:
        return self.fields["suggested_code"] != NULL_CODE

    @cached_property
    def is_inferred(self) -> np.ndarray:
        """The suggestion comes from the table alone, through a built-in error type or a detector."""
        custom_types = set(self.rows.scorer.model.realizer.error_type_names) - set(DEFAULT_ERROR_TYPES)
        return self.has_suggestion & ~np.isin(self.kinds, [*_SUPERVISED_KINDS, *custom_types])

    @cached_property
    def classes(self) -> np.ndarray:
        """The `EditClass` of each suggestion."""
        fields, min_frequency = self.fields, self.rows.hyperparameters.min_word_frequency
        needs_text = self.has_suggestion & ~fields["is_missing"] & (self.kinds != "unit")
        edit_classes = np.full(len(self.edits), EditClass.BLANK, object)
        for index in np.unique(fields["edit"][needs_text]):
            edit_classes[index] = self.edits[index].classify_change(min_frequency)
        classes = edit_classes[fields["edit"]]
        is_other_value = (self.kinds == "swap") & (fields["observed_count"] > 1)
        classes[
            is_other_value & np.isin(classes, [EditClass.MISSPELLING, EditClass.CORRUPTION, EditClass.AFFIX])
        ] = EditClass.SUBSTITUTION
        classes[(self.kinds == "junk") & (classes == EditClass.MISSPELLING)] = EditClass.CORRUPTION
        classes[self.kinds == "unit"] = EditClass.UNIT
        classes[self.kinds == "exchange"] = EditClass.COLUMN_SWAP
        return classes

    @cached_property
    def processes(self) -> np.ndarray:
        """The error process that would have produced each observed value. Misspellings are corruptions."""
        return np.where(self.classes == EditClass.MISSPELLING, EditClass.CORRUPTION, self.classes).astype(str)

    @cached_property
    def is_invented(self) -> np.ndarray:
        """The suggestion is a text that the training column does not contain."""
        return (self.fields["suggested_count"] == 0) & (self.classes != EditClass.UNIT)

    def expand_to_suspects(self, texts_by_edit: list[str]) -> np.ndarray:
        return np.array(texts_by_edit, object)[self.fields["edit"]]

    def find_corroborating_columns(self, is_informative_column: Tensor, explainer_keys: Tensor) -> np.ndarray:
        """Return the first column whose cell corroborates each observed value, or -1."""
        rows, device = self.rows, self.rows.codes.device
        is_fact, is_substitution, is_variant = (
            torch.as_tensor(np.isin(self.classes, classes) & self.has_suggestion, device=device)
            for classes in (_FACT_CLASSES, [EditClass.SUBSTITUTION], _VARIANT_CLASSES)
        )
        mask = rows.find_rare_values(is_informative_column) | rows.find_explaining_values(explainer_keys)
        mask = (mask | rows.find_fitting_totals()) & is_fact[:, None]
        mask |= rows.find_joint_deviations(is_substitution)
        mask |= rows.find_quotations(self.edits, self.fields["edit"]) & ~is_variant[:, None]
        columns = torch.where(mask.any(1), mask.byte().argmax(1), -1).cpu().numpy()
        return np.where(self.fields["is_claim"], -1, columns)

    def find_rule_violations(self, min_confidence: float) -> np.ndarray:
        """Return whether each suggestion breaks a given single-row rule once its row is repaired."""
        scorer, suspects = self.rows.scorer, self.rows.suspects
        is_violation = torch.zeros_like(suspects.is_violation_cause)
        counters = [counter for counter in scorer.violation_counters if not counter.rule.is_pairwise]
        if counters:
            has_suggestion = suspects.suggested_codes != NULL_CODE
            is_confident = has_suggestion & (suspects.p_suggestion >= min_confidence)
            repaired = self.rows.table_codes.index_put(
                (suspects.rows[is_confident], suspects.columns[is_confident]),
                suspects.suggested_codes[is_confident],
            )
            values = suspects.suggested_codes.where(has_suggestion, suspects.observed_codes)
            rows = repaired[suspects.rows].scatter(1, suspects.columns[:, None], values[:, None])
            for counter in counters:
                is_involved = torch.isin(suspects.columns, rows.new_tensor(counter.column_indices))
                is_violation |= is_involved & (counter.count_table_violations(rows) > 0)
        return is_violation.cpu().numpy()


@dataclass(frozen=True)
class RiskModel:
    """What the training table shows about its columns and its error processes."""

    letter_cases: tuple[str, ...]  # by column: the most frequent `LetterCase`
    is_free_text: np.ndarray  # [columns]
    is_informative_column: Tensor  # [columns]: a rare value in it marks an exceptional row
    explainer_keys: Tensor  # see `fit_explainer_keys`
    error_processes: dict[str, np.ndarray]  # by `EditClass`: the [columns] in which it is established

    @classmethod
    def fit(cls, proposals: Proposals) -> Self:
        rows, fields = proposals.rows, proposals.fields
        is_probable = proposals.has_suggestion & (
            fields["p_suggestion"] >= rows.hyperparameters.min_evidence_probability
        )
        is_deviation = is_probable & proposals.is_inferred & np.isin(proposals.classes, _FACT_CLASSES)
        is_deviation = torch.as_tensor(is_deviation, device=rows.codes.device)
        is_informative_column = find_informative_columns(rows, is_deviation)
        explainer_keys = fit_explainer_keys(rows, is_deviation)
        is_unexplained = proposals.find_corroborating_columns(is_informative_column, explainer_keys) < 0
        # A value that only the character statistics propose is no evidence for them.
        is_evidence = is_probable & ((is_unexplained & ~proposals.is_invented) | ~proposals.is_inferred)
        return cls(
            *_profile_columns(rows.scorer, rows.hyperparameters),
            is_informative_column,
            explainer_keys,
            _find_error_processes(proposals, is_evidence),
        )

    def assess_proposals(self, proposals: Proposals, min_confidence: float) -> dict[str, np.ndarray]:
        """Return these fields for each suspect:

        - `suggestion`: the value to show, or "" if none is admissible;
        - `is_cleared`: the observed value is not suspect after all;
        - `objection`: why the suggestion must not be applied, or "".
        """
        fields, classes, is_inferred = proposals.fields, proposals.classes, proposals.is_inferred
        observed = proposals.expand_to_suspects([edit.observed for edit in proposals.edits])
        trimmed = proposals.expand_to_suspects([trim_spaces(edit.observed) for edit in proposals.edits])
        original = proposals.expand_to_suspects([edit.suggestion for edit in proposals.edits])
        suggestions = proposals.expand_to_suspects(self._revise_suggestions(proposals))
        is_trimming = suggestions == trimmed
        # Character statistics may invent a value only to undo a corruption, and never in free text.
        is_invented = proposals.is_invented & ~is_trimming
        is_inadmissible = is_invented & (
            self.is_free_text[fields["column"]] | (proposals.processes != EditClass.CORRUPTION)
        )
        is_cleared = (suggestions == observed) | (is_inadmissible & (classes != EditClass.MISSPELLING))
        is_void = is_inadmissible | is_cleared | proposals.find_rule_violations(min_confidence)
        return {
            "suggestion": np.where(is_inferred, np.where(is_void, "", suggestions), original),
            "is_cleared": is_inferred & is_cleared & ~fields["violates_rule"],
            "objection": np.where(
                is_inferred & ~is_void & ~is_trimming, self._find_objections(proposals), ""
            ),
        }

    def _find_objections(self, proposals: Proposals) -> np.ndarray:
        """Return the first reason against applying each suggestion, or ""."""
        fields, classes, params = proposals.fields, proposals.classes, proposals.rows.hyperparameters
        violates_rule, is_claim = fields["violates_rule"], fields["is_claim"]
        is_substitution = classes == EditClass.SUBSTITUTION
        is_near = np.array([edit.similarity for edit in proposals.edits]) >= params.min_typo_similarity
        is_typo = np.isin(proposals.kinds, ["typo", "digits"]) & is_near[fields["edit"]]
        is_determined = fields["agreeing_count"] >= params.min_group_agreement * fields["group_size"]

        # A typo can give a valid value by accident, so a process of typos also covers such substitutions.
        has_process = np.zeros(len(classes), bool)
        for process, is_established in self.error_processes.items():
            is_case = (proposals.processes == process) | (
                is_typo & is_substitution & (process == EditClass.CORRUPTION)
            )
            has_process |= is_case & is_established[fields["column"]]
        is_self_evident = (
            np.isin(classes, [*_VARIANT_CLASSES, EditClass.MISSPELLING]) & ~proposals.is_invented
        )

        is_shifted = np.array([edit.moves_decimal_mark for edit in proposals.edits])[fields["edit"]]
        is_self_evident |= is_shifted & is_determined

        is_supported_by_group = np.isin(classes, _FACT_CLASSES)
        support = np.where(is_supported_by_group, fields["agreeing_count"], fields["other_suggested_count"])
        needs_support = (classes != EditClass.UNIT) & ~proposals.is_invented & ~is_claim
        needs_support &= ~(violates_rule & has_process)  # the observed value is wrong on other evidence

        names = np.array(proposals.rows.scorer.model.vocabulary.column_names, object)
        columns = proposals.find_corroborating_columns(self.is_informative_column, self.explainer_keys)
        conditions, objections = zip(
            ((classes == EditClass.QUALIFIER) & ~violates_rule, "the sign or qualifier may be intended"),
            (columns >= 0, "the row's " + names[columns] + " may explain the value"),
            (
                is_substitution & fields["is_amount"] & fields["is_new_row"] & ~is_claim,
                "the amount may have changed since the model was fitted",
            ),
            (needs_support & (support < params.min_supporting_rows), "too few rows support the suggestion"),
            (
                is_substitution & is_typo & ~is_determined & ~violates_rule,
                "the value is valid, and its row does not determine another",
            ),
            (~is_self_evident & ~has_process & ~violates_rule, "the table has too few errors of this kind"),
            strict=True,
        )
        selected = np.select(conditions, objections, "").astype(object)
        # Undoing half of a column swap would lose one of the two values.
        if (is_swap := classes == EditClass.COLUMN_SWAP).any():
            selected[is_swap] = pd.Series(selected[is_swap]).groupby(fields["row"][is_swap]).transform("max")
        return selected

    def _revise_suggestions(self, proposals: Proposals) -> list[str]:
        """Return, for each distinct edit, a well-formed suggestion, or else the observed value."""

        def revise_edit(edit: Edit, edit_class: str, column: int, *counts: float) -> str:
            is_variant = edit_class in _VARIANT_CLASSES
            if is_variant and not edit.is_toward_canonical_form(self.letter_cases[column], *counts):
                is_suggestion_trimmed = edit.suggestion == trim_spaces(edit.suggestion)
                return trim_spaces(edit.observed) if is_suggestion_trimmed else edit.observed
            return edit.observed if edit.unbalances_brackets() else edit.remove_added_whitespace().suggestion

        indices, names = proposals.first_indices, ("column", "observed_count", "suggested_count")
        fields = (proposals.fields[name][indices].tolist() for name in names)
        return list(map(revise_edit, proposals.edits, proposals.classes[indices], *fields))


def _find_error_processes(proposals: Proposals, is_evidence: np.ndarray) -> dict[str, np.ndarray]:
    """Return, by process, the [columns] in which the suspects of `is_evidence` establish it.

    The table needs enough independent cases, and a high enough lower confidence bound on their rate. A column
    needs more than one case of its own. Cases are independent if they differ in their values or contexts.
    """
    params, (row_count, column_count) = proposals.rows.hyperparameters, proposals.rows.table_codes.shape
    cases = pd.DataFrame(proposals.fields).assign(
        process=proposals.processes, group=proposals.rows.compute_group_keys()
    )
    cases = cases[is_evidence].drop_duplicates(["edit", "group"])
    processes = {}
    for process, group in cases.groupby("process"):
        # True exceptions look exactly like substitutions, and repeat the same few pairs of values.
        if process in (EditClass.SUBSTITUTION, EditClass.AFFIX):
            is_repeated = group["edit"].nunique() >= params.min_substitution_count
            confidence = params.substitution_rate_confidence
        else:
            is_repeated, confidence = len(group) >= params.min_error_count, params.rate_confidence
        counts = torch.tensor(
            [len(group), params.min_error_rate * row_count], dtype=torch.float64, device="cpu"
        )
        is_frequent = torch.special.gammainc(*counts) <= 1 - confidence  # the Poisson tail at the lowest rate
        if is_frequent and is_repeated:
            column_counts = np.bincount(group["column"], minlength=column_count)
            processes[str(process)] = column_counts >= params.min_column_error_count
    return processes


def _profile_columns(
    scorer: CellScorer, hyperparameters: RiskHyperparameters
) -> tuple[tuple[str, ...], np.ndarray]:
    """Return each column's most frequent letter case, and the [columns] mask of free text."""
    vocabulary, all_counts = scorer.model.vocabulary, scorer.model.observed_counts.cpu().numpy()
    letter_cases, is_free_text = [], []
    for codes in vocabulary.codes_by_column:
        codes = codes[codes < len(all_counts)]
        codes = codes[(all_counts[codes] > 0) & ~vocabulary.is_blank[codes]]
        singleton_fraction = (all_counts[codes] == 1).sum() / max(all_counts[codes].sum(), 1)
        codes = codes[:_MAX_PROFILED_VALUES]
        texts, counts = pa.array(vocabulary.texts[codes], TEXT_TYPE), all_counts[codes]
        is_upper, is_lower = (test(texts).to_numpy(False) for test in (pc.utf8_is_upper, pc.utf8_is_lower))
        case_counts = [counts[mask].sum() for mask in (is_upper, is_lower, ~is_upper & ~is_lower)]
        letter_cases.append(list(LetterCase)[int(np.argmax(case_counts))].value)
        word_counts = pc.count_substring_regex(texts, r"\S+").to_numpy()
        is_free_text.append(
            singleton_fraction >= hyperparameters.free_text_singleton_fraction
            and word_counts.mean() >= hyperparameters.free_text_word_count
        )
    return tuple(letter_cases), np.array(is_free_text, bool)
