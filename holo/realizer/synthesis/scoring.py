"""Score a program, under each candidate condition or pair of conditions, against a column's labels."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from rapidfuzz.distance import Levenshtein
from rapidfuzz.process import cpdist

from holo.realizer.synthesis.enumeration import TRANSFERABLE_PROGRAMS, is_placeholder
from holo.realizer.synthesis.programs import (
    ConstantProgram,
    Program,
    ReplaceProgram,
    ScaleProgram,
    TemplateProgram,
)
from holo.realizer.synthesis.rewrites import EncodedRows, EncodedTexts, RewriteCondition, run_program

_RELIABILITIES = np.array([0.995, 0.9, 0.6])  # grid of P(the program is right, given its conditions)
_RELIABILITY_LOG_PRIORS = np.log([0.88, 0.09, 0.03])  # of that grid


@dataclass(frozen=True)
class CandidateProgram:
    program: Program | None
    source_column: int
    prior_log_odds: float  # given one example
    required_conditions: tuple[RewriteCondition, ...] = ()  # part of each of its hypotheses
    is_transferred: bool = False  # its example is in another column
    is_score_capped: bool = False  # at `max_unverified_log_odds`, regardless of its examples


@dataclass(frozen=True)
class LabelledColumn:
    """One column of a sample of rows. The first `len(label_texts)` rows are labelled in it."""

    rows: EncodedRows
    column: int
    input_texts: EncodedTexts
    label_texts: np.ndarray  # None where the label only says that the cell is wrong
    is_isolated_label: np.ndarray  # the cell was labelled without most of its row
    row_label_codes: np.ndarray  # [labels, columns]: the label codes of each labelled row

    @cached_property
    def observed_texts(self) -> np.ndarray:
        return self.input_texts.row_texts[: len(self.label_texts)]

    @cached_property
    def is_error(self) -> np.ndarray:
        return self.observed_texts != self.label_texts

    @cached_property
    def is_missing(self) -> np.ndarray:
        return np.fromiter(map(is_placeholder, self.observed_texts), bool)

    @cached_property
    def label_value_fractions(self) -> np.ndarray:
        """[labels]: the relative frequency of each label's value in the column."""
        counts = self.rows.get_column_counts(self.column)
        return counts.reindex(self.label_texts, fill_value=0).to_numpy() / counts.sum()


@dataclass(frozen=True)
class ProgramEvaluation:
    labelled_column: LabelledColumn
    candidate: CandidateProgram

    @cached_property
    def program_output(self) -> tuple[EncodedTexts, np.ndarray]:
        labelled_column, candidate = self.labelled_column, self.candidate
        output_texts, is_changed = run_program(
            labelled_column.rows,
            labelled_column.column,
            labelled_column.input_texts,
            candidate.program,
            candidate.source_column,
        )
        for condition in candidate.required_conditions:
            is_changed = is_changed & condition.evaluate_rows(
                labelled_column.rows, labelled_column.input_texts, output_texts
            )
        return output_texts, is_changed

    @cached_property
    def is_supporting_example(self) -> np.ndarray:
        """[labels]: the program's output equals the label, or lies on a shortest edit path to it."""
        (output_texts, is_changed), labelled_column = self.program_output, self.labelled_column
        label_count = len(labelled_column.label_texts)
        if self.candidate.program is None:
            return is_changed[:label_count] & labelled_column.is_error
        results = output_texts.row_texts[:label_count]
        is_support = is_changed[:label_count] & (results == labelled_column.label_texts)
        indices = np.flatnonzero(
            is_changed[:label_count]
            & labelled_column.is_error
            & ~is_support
            & pd.notna(labelled_column.label_texts)
        )
        if isinstance(self.candidate.program, ReplaceProgram) and len(indices):
            observed = labelled_column.observed_texts[indices]
            outputs = results[indices]
            labels = labelled_column.label_texts[indices]
            step_distance, remaining_distance, total_distance = (
                cpdist(left, right, scorer=Levenshtein.distance)
                for left, right in ((observed, outputs), (outputs, labels), (observed, labels))
            )
            is_support[indices] = (step_distance + remaining_distance == total_distance) & (
                2 * total_distance < np.fromiter(map(len, observed), int)
            )
        return is_support

    @cached_property
    def is_counterexample(self) -> np.ndarray:
        has_label = pd.notna(self.labelled_column.label_texts)
        return self.program_output[1][: len(has_label)] & ~self.is_supporting_example & has_label


@dataclass(frozen=True)
class CandidateConditions:
    conditions: list[RewriteCondition | None]  # the first is None, for no condition
    log_priors: np.ndarray  # [conditions]
    is_satisfied: np.ndarray  # [rows, conditions]; 0 where the program changes nothing

    @classmethod
    def from_evaluation(cls, evaluation: ProgramEvaluation) -> Self:
        params = evaluation.labelled_column.rows.params.hypotheses
        (output_texts, is_changed) = evaluation.program_output
        labelled_column = evaluation.labelled_column
        is_support = evaluation.is_supporting_example
        log_priors = (
            _enumerate_conditions(evaluation)
            if evaluation.candidate.program and not evaluation.candidate.required_conditions
            else {}
        )
        masks = {
            condition: condition.evaluate_rows(
                labelled_column.rows, labelled_column.input_texts, output_texts
            )
            & is_changed
            for condition in log_priors
        }
        unconditional_prior, known_condition = 0.0, RewriteCondition("known", labelled_column.column)
        if known_condition in masks:
            unlabelled_rows = np.flatnonzero(is_changed[len(is_support) :]) + len(is_support)
            unlabelled_rows = unlabelled_rows[
                np.unique(labelled_column.input_texts.indices[unlabelled_rows], return_index=True)[1]
            ]
            known_output_rows = unlabelled_rows[masks[known_condition][unlabelled_rows]]
            # If only the examples map to known values, penalise the unconditional program.
            if is_support.any() and masks[known_condition][: len(is_support)][is_support].all():
                unconditional_prior = math.log((len(known_output_rows) + 1) / (len(unlabelled_rows) + 1))
                if (blank_condition := RewriteCondition("is", labelled_column.column)) in masks:
                    is_filled = masks[blank_condition][len(is_support) :]
                    is_filled_with_known = masks[known_condition][len(is_support) :] & is_filled
                    log_priors[blank_condition] += math.log(
                        (is_filled_with_known.sum() + 1) / (is_filled.sum() + 1)
                    )
            # Unlike an edit, a transferable program does not map one word to another by chance.
            if evaluation.candidate.program in TRANSFERABLE_PROGRAMS:
                word_count = sum(
                    any(map(str.isalpha, text))
                    for text in output_texts.row_texts[known_output_rows[: params.max_known_outputs]]
                )
                log_priors[known_condition] += params.known_output_log_odds * word_count

        # Of the conditions that select the same rows, keep the likeliest.
        distinct: dict[bytes, RewriteCondition | None] = {is_changed.tobytes(): None}
        for condition in sorted(log_priors, key=lambda condition: -log_priors[condition]):
            if masks[condition][: len(is_support)][is_support].any() or (
                not is_support.any() and masks[condition].any()
            ):
                distinct.setdefault(masks[condition].tobytes(), condition)
        selected = list(distinct.values())[: params.max_conditions]
        if (
            known_condition in masks
            and distinct.get(masks[known_condition].tobytes(), known_condition) is None
        ):
            unconditional_prior = max(unconditional_prior, log_priors[known_condition])
        condition_priors = np.array(
            [log_priors[condition] if condition else unconditional_prior for condition in selected]
        )
        is_satisfied = np.stack([masks[condition] if condition else is_changed for condition in selected], 1)
        return cls(selected, condition_priors, is_satisfied.astype(np.float32))


def _enumerate_conditions(evaluation: ProgramEvaluation) -> dict[RewriteCondition, float]:
    """Return the candidate conditions of a program, with their log priors."""
    params = evaluation.labelled_column.rows.params
    labelled_column = evaluation.labelled_column
    is_support = evaluation.is_supporting_example
    is_counterexample = evaluation.is_counterexample
    column, vocabulary = labelled_column.column, labelled_column.rows.vocabulary
    log_priors = {
        RewriteCondition("known", column): params.hypotheses.frequent_output_log_prior,
        RewriteCondition("neater", column): params.hypotheses.frequent_shape_log_prior,
    }
    if vocabulary.formats[column].kind != "text":
        log_priors[RewriteCondition("valid", column)] = params.hypotheses.valid_output_log_prior
    if evaluation.candidate.source_column != column:
        log_priors[RewriteCondition("is", column)] = 0.0  # filling a blank is likelier than overwriting
    # A cell's shape does not predict whether another cell holds its true value.
    if evaluation.candidate.source_column != column or not is_support.any():
        return log_priors
    # Without a counterexample, do not restrict a systematic program to traits of its examples.
    if not is_counterexample.any() and (
        is_support.sum() < 2 or evaluation.candidate.prior_log_odds >= params.enumeration.systematic_log_odds
    ):
        return log_priors
    shapes = pd.unique(labelled_column.input_texts.shapes.row_texts[: len(is_support)][is_support])[
        : params.hypotheses.max_shape_conditions
    ]
    log_priors |= {
        RewriteCondition("shaped", column, shape): params.hypotheses.input_shape_log_prior for shape in shapes
    }
    codes = labelled_column.rows.codes[: len(is_support)]
    is_discriminative = (codes[is_support] == codes[is_support][0]).all(0) & (
        codes[is_counterexample] != codes[is_support][0]
    ).any(0)
    for other_column in np.flatnonzero(is_discriminative).tolist():
        text = vocabulary.texts[codes[is_support][0, other_column]]
        if other_column != column and (not text or is_support.sum() > 1):
            log_priors[RewriteCondition("is", other_column, text)] = (
                params.hypotheses.equal_cell_log_prior if text else params.hypotheses.blank_cell_log_prior
            ) + (is_support.sum() > 1)
    run_indices = (
        range(1, shapes[0].count("9") + 1) if shapes[0].count("9") <= params.hypotheses.max_digit_runs else []
    )
    for run_index in [0] if vocabulary.formats[column].kind == "number" else [0, *run_indices]:
        log_priors |= _enumerate_bounds(
            evaluation, RewriteCondition("below", column, digit_run_index=run_index)
        )
    return log_priors


def _enumerate_bounds(
    evaluation: ProgramEvaluation, template: RewriteCondition
) -> dict[RewriteCondition, float]:
    """Return thresholds between the supporting examples and the counterexamples, with their log priors."""
    params = evaluation.labelled_column.rows.params.hypotheses
    numbers = template.parse_numbers(evaluation.labelled_column.rows, evaluation.labelled_column.input_texts)
    labelled, log_priors = numbers[: len(evaluation.is_supporting_example)], {}
    positives, negatives = labelled[evaluation.is_supporting_example], labelled[evaluation.is_counterexample]
    for operator, sign in (("below", 1), ("above", -1)):
        last_positive = (sign * positives).max()
        first_negative = (sign * negatives[sign * negatives > last_positive]).min(initial=np.inf)
        values = np.unique(
            sign * numbers[(sign * numbers >= last_positive) & (sign * numbers <= first_negative)]
        )
        # A threshold is likeliest in a wide gap between values.
        gaps = np.diff(np.arcsinh(values) if not template.digit_run_index else values) ** 2 + 1e-30
        for index in np.argsort(-gaps, kind="stable")[: params.max_bounds]:
            bound = float(sign * (values[index] + values[index + 1]) / 2)
            gap_fraction = gaps[index] / np.sort(gaps)[-params.max_bounds :].sum()
            log_priors[replace(template, operator=operator, bound=bound)] = params.bound_log_prior + math.log(
                gap_fraction
            )
    return log_priors


@dataclass(frozen=True)
class ScoredHypothesis:
    candidate: CandidateProgram
    conditions: tuple[RewriteCondition, ...]
    log_odds: float
    reliability: float
    is_explained: np.ndarray  # [labels]


class HypothesisScorer(ProgramEvaluation):
    def score_hypotheses(self, is_unexplained: np.ndarray) -> list[ScoredHypothesis]:
        """Return the best hypotheses for the labelled errors marked by `is_unexplained`.

        log odds = program prior + condition prior + sum of example surprisals + log sum over reliabilities r
        of P(r) r^support (1 - r)^counterexamples.
        """
        params = self.labelled_column.rows.params.hypotheses
        candidate = self.candidate
        is_changed = self.program_output[1]
        is_support = self.is_supporting_example & is_unexplained
        if not is_support.any() and not (candidate.is_transferred and is_changed.any()):
            return []
        conditions = self._conditions
        (first, second) = self._condition_pairs
        weights = is_support * self._example_weights
        support = self._sum_by_condition_pair(weights)
        evidence = self._sum_by_condition_pair(weights * self._example_surprisals)
        counterexample_counts = self._sum_by_condition_pair(self.is_counterexample)
        log_likelihoods = np.outer(support, np.log(_RELIABILITIES)) + np.outer(
            counterexample_counts, np.log1p(-_RELIABILITIES)
        )
        log_likelihoods += _RELIABILITY_LOG_PRIORS
        log_odds = (
            candidate.prior_log_odds
            + evidence
            + np.logaddexp.reduce(log_likelihoods, 1)
            + self._compute_log_priors(is_support)
        )
        if not candidate.is_transferred:  # the prior already includes one example
            log_odds = np.where(support > 0, log_odds - evidence / np.maximum(support, 1e-9), -np.inf)
        if (is_capped := self._is_unverifiable | candidate.is_score_capped).any():
            log_odds[is_capped] -= max(
                np.logaddexp.reduce(log_odds[is_capped]) - params.max_unverified_log_odds, 0
            )
        reliability = (
            np.exp(log_likelihoods - np.logaddexp.reduce(log_likelihoods, 1, keepdims=True)) @ _RELIABILITIES
        )
        selected = np.flatnonzero(
            log_odds > max(log_odds.max() - params.max_log_odds_gap, params.min_log_odds)
        )
        return [
            ScoredHypothesis(
                candidate,
                (
                    *candidate.required_conditions,
                    *filter(
                        None,
                        dict.fromkeys(conditions.conditions[condition_index] for condition_index in pair),
                    ),
                ),
                float(log_odds[index]),
                float(reliability[index]),
                is_support & conditions.is_satisfied[: len(is_support), pair].all(1),
            )
            for index, *pair in zip(selected, first[selected], second[selected], strict=True)
        ]

    def _compute_log_priors(self, is_support: np.ndarray) -> np.ndarray:
        """Return the log prior of each condition pair, penalised by the fraction of rows that it covers.

        Users label the cells that they know are wrong, so a harmful program may have no counterexample.
        """
        params = self.labelled_column.rows.params.hypotheses
        condition_priors = self._conditions.log_priors
        (first, second) = self._condition_pairs
        is_changed = self.program_output[1]
        priors = np.where(
            first == second,
            condition_priors[first],
            condition_priors[first] + condition_priors[second] + params.conjunction_log_prior,
        )
        covered_counts = self._sum_by_condition_pair(is_changed)
        is_distinct_support = (
            is_support & ~pd.Series(self.labelled_column.observed_texts).duplicated().to_numpy()
        )
        extra_example_counts = (self._sum_by_condition_pair(is_distinct_support) - 1).clip(
            0, params.max_specificity_examples
        )
        adjusted_priors = priors + params.specificity_weight * extra_example_counts * np.log(
            (is_changed.sum() + 1) / (covered_counts + 1)
        )
        return (
            adjusted_priors
            - max(adjusted_priors.max() - priors.max(), 0)
            - params.coverage_penalty * covered_counts / len(is_changed)
        )

    @cached_property
    def _is_unverifiable(self) -> np.ndarray:
        """[condition pairs]: it changes plausible cells, and no label could have been a counterexample."""
        candidate = self.candidate
        labelled_column = self.labelled_column
        (first, second) = self._condition_pairs
        has_correct_sample = (~labelled_column.is_error & ~labelled_column.is_isolated_label).any()
        if (
            has_correct_sample
            or candidate.required_conditions
            or isinstance(candidate.program, ConstantProgram)
            or self._is_self_evident
        ):
            return np.zeros(len(first), bool)
        informative_operators = (
            "known",
            "neater",
            *("below", "above") * isinstance(candidate.program, ScaleProgram),
        )
        operators = [
            (condition.operator, condition.text) if condition else ("", "")
            for condition in self._conditions.conditions
        ]
        is_informative = np.array(
            [
                operator in informative_operators or (operator, text) == ("is", "")
                for operator, text in operators
            ]
        )
        return (
            ~(is_informative[first] | is_informative[second])
            & (self.program_output[1] & (labelled_column.input_texts.row_texts != "")).any()
        )

    @cached_property
    def _is_self_evident(self) -> bool:
        """Whether a text that the program changes looks wrong without context, as with other separators."""
        params = self.labelled_column.rows.params.enumeration
        sides = (
            self.labelled_column.observed_texts[self.is_supporting_example],
            self.labelled_column.label_texts[self.is_supporting_example],
        )
        symbol_sets = ({re.sub(r"[\w\s]", "", text) for text in side} for side in sides)
        changes_layout = isinstance(self.candidate.program, TemplateProgram) and set.isdisjoint(*symbol_sets)
        return self.candidate.prior_log_odds >= params.systematic_log_odds or changes_layout

    def _sum_by_condition_pair(self, weights: np.ndarray) -> np.ndarray:
        """Return [condition pairs]: the sum of `weights` over the rows that satisfy both conditions."""
        is_satisfied = self._conditions.is_satisfied[: len(weights)][weights != 0]
        return ((is_satisfied.T * weights[weights != 0].astype(np.float32)) @ is_satisfied)[
            self._condition_pairs
        ].astype(float)

    @cached_property
    def _conditions(self) -> CandidateConditions:
        return CandidateConditions.from_evaluation(self)

    @cached_property
    def _condition_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Index pairs into the conditions. Conjunctions are included only if there are counterexamples."""
        condition_count = len(self._conditions.log_priors)
        first, second = (
            np.triu_indices(condition_count)
            if self.is_counterexample.any()
            else np.diag_indices(condition_count)
        )
        is_valid = (first > 0) | (second == 0)
        return first[is_valid], second[is_valid]

    @cached_property
    def _example_weights(self) -> np.ndarray:
        """[labels]: weights that discount repeated typos and partial corrections."""
        params = self.labelled_column.rows.params
        labelled_column, candidate = self.labelled_column, self.candidate
        repeat_counts = (
            pd.Series(labelled_column.observed_texts)
            .groupby(labelled_column.observed_texts)
            .transform("size")
            .to_numpy()
        )
        is_typo = (
            isinstance(candidate.program, ReplaceProgram)
            and candidate.prior_log_odds < params.enumeration.systematic_log_odds
        )
        is_complete = (
            self.program_output[0].row_texts[: len(repeat_counts)] == labelled_column.label_texts
        ) | (candidate.program is None)
        return repeat_counts ** (params.hypotheses.repeat_discount_exponent * is_typo) * np.where(
            is_complete, 1, params.hypotheses.partial_example_weight
        )

    @cached_property
    def _example_surprisals(self) -> np.ndarray:
        """[labels]: -log of the probability that the example supports the program by chance."""
        params = self.labelled_column.rows.params.hypotheses
        labelled_column = self.labelled_column
        if self.candidate.program is None:
            return np.where(labelled_column.is_isolated_label, 0.0, -math.log(params.chance_error_prob))
        return -np.log(
            np.maximum(
                labelled_column.label_value_fractions * labelled_column.is_missing, params.chance_match_prob
            )
        )
