"""The holistic, subset and joint repair methods, which revise the posterior's decisions to satisfy rules."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from holo.inference.batch import CellIndices, CellScorer
from holo.inference.scoring import ScoringResult, score_rows
from holo.progress import StageTracker
from holo.repair.decision import CellResults, DecisionSettings
from holo.repair.holistic import compute_holistic_repair
from holo.repair.hyperparameters import MethodHyperparameters
from holo.repair.joint import GibbsOptions, build_variables, estimate_joint_marginals
from holo.repair.subset import find_most_probable_subset
from holo.rules.parser import parse_rules
from holo.rules.rule import Rule
from holo.rules.violations import ViolationCounter
from holo.settings import choice_field
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import SparseSums, find_nonzero, index_fields, pack_keys


@dataclass
class MethodSettings:
    name: str = choice_field("posterior", "holistic", "subset", "joint")
    """The repair method: `posterior`, `holistic`, `subset` or `joint`."""
    equal_weights: bool = False
    """For `holistic` and `subset`, give every cell or row the same cost instead of weighting by the
    posterior."""
    keep_repairs: bool = False
    """For `holistic` and `subset`, apply the posterior's repairs first and resolve only the remaining
    violations."""
    rule_weight: float = 6.0
    """For `joint`, the penalty in nats for a two-row violation."""
    chains: int = 16
    """For `joint`, the number of parallel Gibbs chains."""
    sweeps: int = 40
    """For `joint`, the number of Gibbs sweeps, including the burn-in."""
    hyperparameters: MethodHyperparameters = field(default_factory=MethodHyperparameters)
    """The hyperparameters of the `holistic`, `subset` and `joint` methods."""


@dataclass(frozen=True)
class RepairResult:
    """The rows of cells.csv and the dropped rows. Each `row` column indexes the encoded table."""

    cells: pd.DataFrame
    dropped_rows: pd.DataFrame = field(default_factory=lambda: pd.DataFrame({"row": 0, "rule": ""}, index=[]))
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class RepairMethods:
    """The inputs that the repair methods share."""

    settings: MethodSettings
    results: CellResults  # the posterior's decisions
    scores: ScoringResult
    rules: Sequence[Rule]  # the rules to enforce
    is_fixed: Tensor  # [rows, columns]: the cell must not change
    negative_labels: Tensor  # [labels, 3]: the row, column and code of each excluded value

    @cached_property
    def counters(self) -> list[ViolationCounter]:
        return [ViolationCounter(rule, self.results.vocabulary, self.is_fixed.device) for rule in self.rules]

    @cached_property
    def p_error(self) -> Tensor:
        """`[rows, columns]`: the error probability, 0 where `results.codes` already has the suggestion."""
        predictions = self.scores.predictions
        unrepaired = index_fields(
            predictions,
            find_nonzero(predictions.cells.gather_values(self.results.codes) != predictions.suggested_codes),
        )
        return unrepaired.cells.scatter_values(
            torch.zeros_like(self.is_fixed).double(), unrepaired.p_error.double()
        )

    def repair_holistically(self, blank_codes: Tensor) -> RepairResult:
        """Change cells until no rule is violated. `blank_codes` is each column's code of the empty value."""
        results, candidates, codes = self.results, self.scores.candidate_probs, self.results.codes
        params = self.settings.hyperparameters
        costs = (1 - self.p_error * (not self.settings.equal_weights)).clamp(min=params.min_probability)
        is_determinant = self._build_column_mask(
            [name for rule in self.rules for name in rule.get_compared_columns("=")]
        )
        costs = torch.where(is_determinant, params.determinant_cost_factor * costs, costs)
        costs = costs.masked_fill(self.is_fixed, torch.inf)
        table = compute_holistic_repair(
            self.counters,
            results.vocabulary,
            codes,
            costs,
            candidates,
            blank_codes,
            self.negative_labels,
            params,
        )
        cells = CellIndices.from_mask((table != codes) & ~(self._is_blank[table] & self._is_blank[codes]))
        new_codes = cells.gather_values(table)
        candidate_probs = SparseSums.from_weights(
            pack_keys(candidates.rows, candidates.codes), candidates.probs
        )
        p_suggestion = candidate_probs[pack_keys(cells.rows, new_codes)]
        emptied_suffixes = np.where(
            results.decode_values(new_codes) == "", "; emptied, as no known value satisfies the rules", ""
        )
        withheld_frame = results.withhold_repairs(
            ~cells.to_mask(codes), "the holistic method changes only what a rule forces"
        )
        reasons = (
            "it breaks the rule " + self._find_violated_rules(cells.rows, cells.columns) + emptied_suffixes
        )
        p_error = cells.gather_values(self.p_error).maximum(p_suggestion)
        results = replace(results, frame=withheld_frame)
        return RepairResult(
            results.update_cells(cells, new_codes, p_error, p_suggestion, new_codes >= 0, reasons)
        )

    def repair_by_subset(self) -> RepairResult:
        """Drop the least probable rows until no rule is violated."""
        codes, is_rule_column, params = (
            self.results.codes,
            self._is_rule_column,
            self.settings.hyperparameters,
        )
        p_error = self.p_error * (is_rule_column & ~self._is_blank[codes] & (not self.settings.equal_weights))
        p_correct = (1 - p_error).prod(1).clamp(params.min_probability, 1 - params.min_probability)
        # A row with a wrong cell is a true record with probability 0.5, so only a conflict drops it.
        log_odds = ((1 + p_correct) / (1 - p_correct)).log()
        log_odds = log_odds.masked_fill((self.is_fixed | ~is_rule_column).all(1), float(log_odds.sum()))
        is_dropped, is_exact = find_most_probable_subset(self.counters, codes, log_odds, params)
        rows = find_nonzero(is_dropped)
        frame = self.results.withhold_repairs(
            torch.ones_like(self.is_fixed), "the subset method only drops rows"
        )
        frame.loc[frame["row"].isin(rows.tolist()), "action"] = "flagged"
        return RepairResult(
            frame,
            pd.DataFrame({"row": rows.cpu().numpy(), "rule": self._find_violated_rules(rows, None)}),
            [] if is_exact else ["The subset is an approximation: no dropped row could be put back"],
        )

    def repair_jointly(self, scorer: CellScorer, decision: DecisionSettings) -> RepairResult:
        """Decide the uncertain cells of the rules' columns from their joint marginals."""
        results, codes, settings = self.results, self.results.codes, self.settings
        params = settings.hyperparameters
        listed_cells, predictions = results.locate_cells(results.frame), self.scores.predictions
        current_values = results.decode_values(listed_cells.gather_values(codes))
        is_preprocessed = current_values != results.frame["observed"].to_numpy(object)
        # Decisions from labels, rewrites and references are outside the model and stay fixed.
        is_final = self.is_fixed | listed_cells.scatter_values(
            self.is_fixed, self.is_fixed.new_tensor(is_preprocessed)
        )
        is_final |= predictions.cells.scatter_values(is_final, predictions.explanation_indices >= 0)
        is_final |= CellIndices(*self.negative_labels.T[:2]).to_mask(codes)
        is_variable = (self.p_error > 0) & self._is_rule_column & ~is_final
        if not is_variable.any():
            return RepairResult(results.frame)
        variables = build_variables(
            CellIndices.from_mask(is_variable), codes, self.scores, self._score_without_rules(scorer), params
        )
        options = GibbsOptions(settings.rule_weight, settings.chains, settings.sweeps, scorer.settings.seed)
        sampled, marginals = estimate_joint_marginals(
            self.counters, results.apply_repairs()[1], variables, options, params
        )
        # State 0 is the observed value, state 1 any unlisted value, and the rest are the alternatives.
        p_error = 1 - marginals[:, 0]
        p_suggestion, best_states = marginals[:, 2:].max(1)
        suggestions = sampled.candidate_codes.gather(1, best_states[:, None] + 2)[:, 0].masked_fill(
            p_suggestion < decision.hyperparameters.min_suggestion_probability, NULL_CODE
        )
        is_repaired = (p_suggestion >= decision.min_confidence) & (suggestions != NULL_CODE)
        is_listed = sampled.cells.gather_values(listed_cells.to_mask(codes))
        is_retained = is_listed & (p_error >= params.min_retained_p_error)
        indices = find_nonzero((p_error >= 0.5) | is_repaired | is_retained)
        cells = index_fields(sampled.cells, indices)
        is_cleared = (
            listed_cells.gather_values(sampled.cells.to_mask(codes) & ~cells.to_mask(codes)).cpu().numpy()
        )
        violated_rules = self._find_violated_rules(cells.rows, cells.columns)
        reasons = "it breaks the rule " + violated_rules
        reasons[violated_rules == ""] = "the rules and the other repairs speak against it"
        results = replace(results, frame=results.frame[~is_cleared])
        p_suggestion = p_suggestion * (suggestions != NULL_CODE)
        frame = results.update_cells(
            cells,
            suggestions[indices],
            p_error[indices],
            p_suggestion[indices],
            is_repaired[indices],
            reasons,
        )
        unsampled_count = len(variables.rows) - len(sampled.rows)
        note = (
            f"The factor graph was too large, so the {unsampled_count:,} most certain cells were not sampled"
        )
        return RepairResult(frame, notes=[note] if unsampled_count else [])

    def _score_without_rules(self, scorer: CellScorer) -> ScoringResult:
        """Return the scores without the features of `rules`, which would otherwise count twice."""
        rule_indices = [
            index for index, fitted in enumerate(scorer.model.fitted_rules) if fitted.rule not in self.rules
        ]
        if len(rule_indices) == len(scorer.violation_counters):
            return self.scores
        model = replace(
            scorer.model, fitted_rules=[scorer.model.fitted_rules[index] for index in rule_indices]
        )
        prior_scorer = replace(
            scorer,
            model=model,
            violation_counters=[scorer.violation_counters[index] for index in rule_indices],
        )
        return score_rows(prior_scorer, self.results.codes, StageTracker(), self.p_error > 0)

    @cached_property
    def _is_blank(self) -> Tensor:
        return torch.as_tensor(self.results.vocabulary.is_blank, device=self.is_fixed.device)

    @cached_property
    def _is_rule_column(self) -> Tensor:
        return self._build_column_mask([name for rule in self.rules for name in rule.columns])

    def _build_column_mask(self, names: Sequence[str]) -> Tensor:
        return self.is_fixed.new_tensor([name in names for name in self.results.vocabulary.column_names])

    def _find_violated_rules(self, rows: Tensor, columns: Tensor | None) -> np.ndarray:
        """Return the text of the rule that each cell (or row, if `columns` is None) violates most, if any."""
        counts = [torch.zeros_like(rows)]
        for counter in self.counters:
            is_involved = (
                True if columns is None else torch.isin(columns, rows.new_tensor(counter.column_indices))
            )
            counts.append(counter.count_table_violations(self.results.codes)[rows] * is_involved)
        texts = np.array(["", *(rule.text for rule in self.rules)], object)
        return texts[torch.stack(counts).argmax(0).cpu().numpy()]


def select_enforced_rules(
    rules_text: str, table_columns: Sequence[str], model_columns: Sequence[str]
) -> list[Rule]:
    """Return the user's rules over `model_columns`, or the learned rules if the user gave none."""
    rules = [
        rule
        for rule in parse_rules(rules_text, table_columns).rules
        if set(rule.columns) <= set(model_columns)
    ]
    return [rule for rule in rules if not rule.is_learned] or rules


def apply_repair_method(
    settings: MethodSettings,
    scorer: CellScorer,
    codes: Tensor,
    scores: ScoringResult,
    rules: Sequence[Rule],
    cells: pd.DataFrame,
    is_fixed: Tensor,
    negative_labels: Tensor,
    decision: DecisionSettings,
) -> RepairResult:
    """Revise the posterior's decisions `cells` with the method `settings.name`.

    `is_fixed` and `negative_labels` are as in `RepairMethods`.
    """
    if settings.name == "posterior":
        return RepairResult(cells)
    empty_texts = dict.fromkeys(range(codes.shape[1]), pa.array([""], TEXT_TYPE))
    vocabulary, blank_codes = scorer.model.vocabulary.encode_columns(empty_texts)
    results = CellResults(cells, vocabulary, codes)
    results = replace(results, frame=results.withhold_repairs(is_fixed, "the column is read-only"))
    if settings.keep_repairs and settings.name != "joint":
        results = replace(results, codes=results.apply_repairs()[1])
    methods = RepairMethods(settings, results, scores, rules, is_fixed, negative_labels)
    if settings.name == "holistic":
        repair = methods.repair_holistically(codes.new_tensor(np.concatenate(list(blank_codes.values()))))
    elif settings.name == "subset":
        repair = methods.repair_by_subset()
    else:
        repair = methods.repair_jointly(scorer, decision)
    if decision.flag_only:
        repair.cells["action"] = "flagged"
    if all(rule.is_learned for rule in rules):
        basis = f"took the {len(rules)} learned rules as true" if rules else "had none to enforce"
        repair.notes.append(f"No rule was given as believed, so the {settings.name} method {basis}")
    return repair


def count_remaining_violations(
    rules: Sequence[Rule],
    vocabulary: Vocabulary,
    codes: Tensor,
    cells: pd.DataFrame,
    dropped_rows: np.ndarray,
) -> int:
    """Count the violations after the repair: one per rule and violating row or pair of rows."""
    vocabulary, table = CellResults(cells, vocabulary, codes).apply_repairs()
    table[codes.new_tensor(dropped_rows)] = NULL_CODE
    counts = (
        ViolationCounter(rule, vocabulary, codes.device).count_table_violations(table).sum() for rule in rules
    )
    return sum(int(count) // (1 + rule.is_pairwise) for rule, count in zip(rules, counts, strict=True))
