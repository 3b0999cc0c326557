"""Select the context columns that predict each column, and the dependencies that the model learns.

Contexts are scored by leave-one-out agreement among the rows that share the context's values. `tokens` is
`[rows, 2 * columns]`: the codes of all columns, then their binned versions.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from holo.discovery.autofd import fit_autofd
from holo.discovery.hyperparameters import ContextHyperparameters, DiscoveryHyperparameters
from holo.intension.cooccurrence import Context, ContextTerm, hash_group_keys
from holo.rules.implication import compute_minimal_cover, to_indexed_dependencies
from holo.rules.rule import RuleSet, build_dependency_rule, format_rules_file
from holo.settings import fraction_field
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    count_occurrences,
    find_nonzero,
    gather_rows,
    hash_combine,
    map_parallel,
    sample_permutation,
)

_SMOOTHING_GRID = (0.01, 0.05, 0.25, 1.0, 4.0, 16.0, 64.0, 256.0)  # pseudo-counts tried for each context


@dataclass
class DiscoverySettings:
    enabled: bool = True
    """Learn contexts and dependencies from the data. If false, the nearest columns serve as contexts and no
    dependency is learned."""
    sparsity: float = fraction_field(0.05)
    """L1 penalty of AutoFD. Higher values give fewer edges between columns."""
    shortlist: int = 20
    """Number of related columns that are tried as context for each column."""
    sample_rows: int = 30_000
    """Maximum number of rows sampled to learn contexts and dependencies."""
    min_strength: float = fraction_field(0.8)
    """Minimum agreement beyond chance for a learned dependency, from 0 (independent) to 1 (exact)."""
    hyperparameters: DiscoveryHyperparameters = field(default_factory=DiscoveryHyperparameters)


@dataclass(frozen=True)
class ContextAgreement:
    """Leave-one-out counts, `[contexts, rows]`. A row's partners are the other rows in its group."""

    partner_counts: Tensor
    agreement_counts: Tensor  # partners with the same target value

    @classmethod
    def from_tokens(
        cls, tokens: Tensor, contexts: Sequence[Sequence[ContextTerm]], rows: Tensor, target: Tensor
    ) -> Self:
        """Count among the row indices `rows`, whose non-null codes are `target`.

        All `contexts` must have the same number of terms.
        """
        column_count = tokens.shape[1] // 2
        token_indices = tokens.new_tensor(
            [[term.get_token_index(column_count) for term in context] for context in contexts]
        )
        salt = torch.arange(len(contexts), device=tokens.device)[:, None]
        keys = hash_group_keys(
            gather_rows(tokens.T, token_indices).index_select(2, rows).transpose(1, 2), salt
        )
        is_present = keys != NULL_CODE
        return cls(
            (count_occurrences(keys) - 1.0) * is_present,
            (count_occurrences(hash_combine(keys, target)) - 1.0) * is_present,
        )

    def fit_smoothing(self, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Return each context's best smoothing, and the resulting `[contexts, rows]` probabilities.

        `prior` is the `[rows]` probability of each row's value without the context.
        """
        grid = prior.new_tensor(_SMOOTHING_GRID)
        log_likelihoods = torch.stack(
            [self._predict_probabilities(prior, value).log().sum(1) for value in grid]
        )
        smoothing = grid[log_likelihoods.argmax(0)]
        return smoothing, self._predict_probabilities(prior, smoothing[:, None])

    def compute_strength(self, chance: float, z_score: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return, per context, the agreement beyond `chance` (μ⁺), its lower bound, and the support."""
        support = (self.partner_counts > 0).sum(1)
        agreement = (self.agreement_counts / self.partner_counts.clamp(min=1)).sum(1) / support.clamp(min=1)
        variance = (agreement * (1 - agreement) + 1 / support.clamp(min=1)) / support.clamp(min=1)
        margin = z_score * variance.sqrt()
        scale = max(1 - chance, 1e-9)
        return (agreement - chance) / scale, (agreement - margin - chance) / scale, support

    def count_effective_groups(self) -> Tensor:
        """Return, per context, the effective number of groups among the rows that have a partner."""
        has_partner = self.partner_counts > 0
        return has_partner.sum(1) ** 2 / (self.partner_counts + has_partner).sum(1).clamp(min=1)

    def _predict_probabilities(self, prior: Tensor, smoothing: Tensor) -> Tensor:
        return (self.agreement_counts + smoothing * prior) / (self.partner_counts + smoothing)


@dataclass(frozen=True)
class ScoredDependency:
    """How well the `determinant` columns determine the `dependent` column."""

    determinant: tuple[int, ...]
    dependent: int
    strength: float  # agreement beyond chance (μ⁺)
    lower_bound: float  # lower confidence bound of `strength`
    support: int  # rows that share their determinant with another row
    effective_group_count: float  # support divided by the mean group size of a row


@dataclass(frozen=True)
class ContextSelection:
    contexts: list[list[Context]]  # per column: the selected contexts
    candidate_terms: list[list[ContextTerm]]  # per column: the terms that were tried
    candidate_dependencies: list[ScoredDependency]  # all that were scored
    dependencies: list[ScoredDependency]  # those that passed verification
    edges: list[tuple[int, int]]  # (parent, child) in the AutoFD graph


def select_contexts(
    tokens: Tensor,
    disabled_dependencies: Sequence[tuple[list[int], int]],
    settings: DiscoverySettings,
    seed: int,
) -> ContextSelection:
    """Select the contexts of every column, and verify the dependencies among them.

    `disabled_dependencies` holds the (sorted determinant, dependent) pairs that must not be learned.
    """
    column_count, params = tokens.shape[1] // 2, settings.hyperparameters.contexts
    if not settings.enabled:
        adjacent_contexts = [
            _build_adjacent_contexts(column, column_count, params) for column in range(column_count)
        ]
        return ContextSelection(adjacent_contexts, [[]] * column_count, [], [], [])
    sample = tokens[sample_permutation(tokens, seed)[: settings.sample_rows]]
    column_graph = fit_autofd(sample[:, :column_count], settings.sparsity, settings.hyperparameters.autofd)
    usable_terms = _find_usable_terms(sample, params)
    sample = sample.T.contiguous().T  # column-major, because it is read by column

    def search_column(column: int) -> tuple[list[ContextTerm], list[Context], list[ScoredDependency]]:
        related_columns = [
            candidate
            for candidate in column_graph.rank_related_columns(column, column_count)
            if usable_terms[candidate]
        ]
        terms = [
            term for candidate in related_columns[: settings.shortlist] for term in usable_terms[candidate]
        ]
        disabled_determinants = [
            determinant for determinant, dependent in disabled_dependencies if dependent == column
        ]
        terms = [term for term in terms if [term.column] not in disabled_determinants]
        return terms, *_search_contexts(
            sample, find_nonzero(sample[:, column] != NULL_CODE), column, terms, disabled_determinants, params
        )

    candidate_terms, contexts, candidates_by_column = map(
        list, zip(*map_parallel(search_column, range(column_count), tokens.device), strict=True)
    )
    candidates = [
        dependency for column_candidates in candidates_by_column for dependency in column_candidates
    ]
    dependencies = [
        dependency
        for column_candidates in candidates_by_column
        for dependency in _select_dependencies(column_candidates, settings.min_strength, len(sample), params)
    ]
    edges = [
        (parent, child)
        for parent, child in (column_graph.edge_weights.abs() > params.min_edge_weight).nonzero().tolist()
    ]
    return ContextSelection(contexts, candidate_terms, candidates, dependencies, edges)


def _build_adjacent_contexts(column: int, column_count: int, params: ContextHyperparameters) -> list[Context]:
    other_columns = sorted(set(range(column_count)) - {column}, key=lambda index: abs(index - column))
    return [
        Context((ContextTerm(index),))
        for index in other_columns[: params.max_single_contexts + 2 * params.max_pair_contexts]
    ]


def _find_usable_terms(tokens: Tensor, params: ContextHyperparameters) -> list[list[ContextTerm]]:
    """Return, per column, the terms that can group rows: their values both vary and repeat."""
    column_count = tokens.shape[1] // 2
    usable_terms: list[list[ContextTerm]] = [[] for _ in range(column_count)]
    distinct_counts = [0] * column_count
    for token_index in range(2 * column_count):
        sizes = tokens[:, token_index][tokens[:, token_index] != NULL_CODE].unique(return_counts=True)[1]
        if token_index < column_count:
            distinct_counts[token_index] = len(sizes)
        is_candidate = (
            token_index < column_count
            or distinct_counts[token_index - column_count] > params.max_unbinned_values
        )
        if (
            is_candidate
            and len(sizes) > 1
            and sizes[sizes > 1].sum() > params.min_repeated_fraction * sizes.sum()
        ):
            usable_terms[token_index % column_count].append(
                ContextTerm(token_index % column_count, token_index >= column_count)
            )
    return usable_terms


def _search_contexts(
    tokens: Tensor,
    rows: Tensor,
    column: int,
    terms: Sequence[ContextTerm],
    disabled_determinants: list[list[int]],
    params: ContextHyperparameters,
) -> tuple[list[Context], list[ScoredDependency]]:
    """Select the most informative one-term contexts, then the pairs that improve on the best one."""
    if len(rows) < params.min_target_rows or not terms:
        return [], []
    singles, dependencies, _ = _score_contexts(
        tokens, rows, column, [(term,) for term in terms], None, params
    )
    selected = singles[: params.max_single_contexts]
    if not selected:
        return [], dependencies
    seed_terms = [context.terms[0] for context in selected[: params.pair_seed_count]]
    term_pairs = {
        tuple(sorted((seed_term, term)))
        for seed_term in seed_terms
        for term in terms
        if seed_term.column != term.column
    }
    term_pairs = {pair for pair in term_pairs if [term.column for term in pair] not in disabled_determinants}
    if not term_pairs or any(
        dependency.lower_bound >= params.sufficient_strength and dependency.support >= len(rows) / 2
        for dependency in dependencies
    ):
        return selected, dependencies
    sample_rows = rows[: params.pair_sample_rows]
    *_, single_probabilities = _score_contexts(tokens, sample_rows, column, [selected[0].terms], None, params)
    pairs, pair_dependencies, _ = _score_contexts(
        tokens, sample_rows, column, sorted(term_pairs), single_probabilities[0], params
    )
    pairs = pairs[: params.max_pair_contexts]
    for pair in pairs:
        selected += [
            single for single in singles if single.terms[0] in pair.terms and single not in selected
        ][:1]
        selected.append(
            Context(pair.terms, pair.smoothing, pair.information_gain + selected[0].information_gain)
        )
    selected_determinants = {tuple(term.column for term in pair.terms) for pair in pairs}
    return selected, dependencies + [
        dependency for dependency in pair_dependencies if dependency.determinant in selected_determinants
    ]


def _score_contexts(
    tokens: Tensor,
    row_indices: Tensor,
    column: int,
    candidates: Sequence[tuple[ContextTerm, ...]],
    baseline: Tensor | None,
    params: ContextHyperparameters,
) -> tuple[list[Context], list[ScoredDependency], Tensor]:
    """Score `candidates` for `column` against `baseline` probabilities, or else against the marginal.

    Return the contexts with a significant gain, best first; the dependencies of all unbinned candidates; and
    the `[candidates, rows]` probabilities of the observed values.
    """
    target, row_count = tokens[row_indices, column], len(row_indices)
    frequency = count_occurrences(target)
    marginal = (frequency - 0.5) / row_count
    prior = marginal if baseline is None else baseline
    agreement = ContextAgreement.from_tokens(tokens, candidates, row_indices, target)
    smoothing, probabilities = agreement.fit_smoothing(prior)
    gains = (probabilities / prior).log().mean(1).tolist()
    min_gain = max(
        params.min_information_gain * min(float(-marginal.log().mean()), 1),
        (params.min_total_gain + math.log(len(candidates))) / row_count,
    )
    contexts = [Context(*values) for values in zip(candidates, smoothing.tolist(), gains, strict=True)]
    metrics = (
        *agreement.compute_strength(float(frequency.double().mean()) / row_count, params.confidence_z_score),
        agreement.count_effective_groups(),
    )
    dependencies = [
        ScoredDependency(tuple(term.column for term in terms), column, *metric_values)
        for terms, *metric_values in zip(candidates, *(metric.tolist() for metric in metrics), strict=True)
        if not any(term.is_binned for term in terms)
    ]
    contexts = [context for context in contexts if context.information_gain > min_gain]
    return sorted(contexts, key=lambda context: -context.information_gain), dependencies, probabilities


def _select_dependencies(
    candidates: list[ScoredDependency], min_strength: float, row_count: int, params: ContextHyperparameters
) -> list[ScoredDependency]:
    """Keep the strong `candidates` near the best one. Pairs are kept only if no single column is."""
    strong = [
        dependency
        for dependency in candidates
        if dependency.lower_bound >= min_strength
        and dependency.effective_group_count >= params.min_effective_groups
        and dependency.support >= params.min_support_fraction * min(row_count, params.pair_sample_rows)
    ]
    best_strength = max((dependency.strength for dependency in strong), default=0)
    near_best = [
        dependency for dependency in strong if dependency.strength >= best_strength - params.strength_margin
    ]
    return [dependency for dependency in near_best if len(dependency.determinant) == 1] or near_best


def format_learned_rules(
    user_rules: RuleSet, dependencies: Sequence[ScoredDependency], column_names: Sequence[str]
) -> str:
    """Format a rules file: `user_rules`, then a minimal cover of the learned `dependencies`."""
    by_indices = {
        (tuple(sorted(dependency.determinant)), dependency.dependent): dependency
        for dependency in dependencies
    }
    known_dependencies = to_indexed_dependencies((rule.dependency for rule in user_rules.rules), column_names)
    minimal_cover = set(
        compute_minimal_cover(
            sorted(by_indices, key=lambda indices: -by_indices[indices].strength), known_dependencies
        )
    )
    lines = []
    for dependency in (dependency for indices, dependency in by_indices.items() if indices in minimal_cover):
        determinant = [column_names[column] for column in dependency.determinant]
        rule = build_dependency_rule(determinant, column_names[dependency.dependent], is_learned=True)
        lines.append(
            f"{rule.text}  # {dependency.strength:.1%} agreement beyond chance on {dependency.support:,} rows"
        )
    return format_rules_file(user_rules, lines)
