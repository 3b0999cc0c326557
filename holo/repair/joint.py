"""Joint inference: Gibbs sampling with the rules as factors, so that repairs are mutually consistent.

Each uncertain cell is a variable whose states are its candidate values. Each rule has one factor per row with
a variable in the rule's columns, and a configuration is one joint state of a factor's variables. A
configuration has a count of violations with the certain rows, and conflict edges to configurations of other
factors. All chains, and all variables that share no factor or edge, are sampled in parallel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from holo.inference.batch import CellIndices
from holo.inference.scoring import ScoringResult
from holo.repair.hyperparameters import MethodHyperparameters
from holo.rules.violations import ViolationCounter
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import (
    SparseSums,
    arange_like,
    concatenate_fields,
    expand_segments,
    find_nonzero,
    gather_or_default,
    index_fields,
    pack_keys,
    sample_permutation,
    sample_uniform_like,
    segment_max,
    segment_rank,
    segment_sum,
    unpack_keys,
)


@dataclass(frozen=True)
class GibbsOptions:
    weight: float  # penalty per violation, in nats
    chains: int
    sweeps: int
    seed: int


@dataclass(frozen=True)
class CellVariables:
    """The uncertain cells. A variable's states are followed by padding with zero probability."""

    rows: Tensor
    columns: Tensor
    candidate_codes: Tensor  # [variables, states]: state 0 is observed; NULL_CODE is any unlisted value
    log_prior: Tensor  # [variables, states]
    initial_states: Tensor  # [variables]: the most probable state under the relaxed rules

    @property
    def cells(self) -> CellIndices:
        return CellIndices(self.rows, self.columns)


@dataclass(frozen=True)
class FactorMembers:
    """One entry per variable and factor. A factor's configuration is the sum of state times stride."""

    variable_indices: Tensor
    factor_indices: Tensor
    strides: Tensor


@dataclass(frozen=True)
class FactorGraph:
    members: FactorMembers
    factor_rows: Tensor  # [factors]: the table row
    configuration_factors: Tensor  # [configurations]: the factor index, ascending
    violation_counts: Tensor  # [configurations]: weighted violations with the certain rows
    conflict_edges: Tensor  # [2, edges]: pairs of configurations that violate a rule together


def build_variables(
    cells: CellIndices,
    codes: Tensor,
    relaxed_scores: ScoringResult,
    prior_scores: ScoringResult,
    params: MethodHyperparameters,
) -> CellVariables:
    """Return a variable for each of `cells`, with the states observed, unlisted, and the alternatives.

    The prior comes from `prior_scores`, which ignore the rules. `relaxed_scores`, which use them as features,
    add alternatives and give the initial states.
    """
    variable_indices = cells.scatter_values(torch.full_like(codes, -1), arange_like(cells.rows))
    relaxed_probs, relaxed_p_error = _gather_alternatives(relaxed_scores, variable_indices, len(cells))
    prior_probs, prior_p_error = _gather_alternatives(prior_scores, variable_indices, len(cells))
    fractions = relaxed_probs.sums / relaxed_p_error[unpack_keys(relaxed_probs.keys)[0]].clamp(min=1e-9)
    prior = prior_probs + SparseSums(relaxed_probs.keys, params.rule_only_error_probability * fractions)
    variable_ids, value_codes = unpack_keys(prior.keys)
    states = segment_rank(variable_ids, prior.sums + relaxed_probs[prior.keys])
    top_indices = find_nonzero(states < params.max_alternatives)
    variable_ids = variable_ids[top_indices]
    value_codes = value_codes[top_indices]
    states = states[top_indices] + 2

    state_codes = codes.new_full((len(cells), params.max_alternatives + 2), NULL_CODE)
    prior_table, relaxed_table = torch.zeros(
        (2, *state_codes.shape), dtype=torch.float64, device=codes.device
    )
    state_codes[:, 0], state_codes[variable_ids, states] = cells.gather_values(codes), value_codes
    for table, p_error, listed_probs in (
        (prior_table, prior_p_error + params.rule_only_error_probability, prior.sums[top_indices]),
        (relaxed_table, relaxed_p_error, relaxed_probs[prior.keys[top_indices]]),
    ):
        table[variable_ids, states] = listed_probs
        table[:, 0], table[:, 1] = 1 - p_error, p_error - segment_sum(listed_probs, variable_ids, len(cells))
    prior_table[:, :2].clamp_(min=1e-6)
    return CellVariables(cells.rows, cells.columns, state_codes, prior_table.log(), relaxed_table.argmax(1))


def _gather_alternatives(
    scores: ScoringResult, variable_indices: Tensor, variable_count: int
) -> tuple[SparseSums, Tensor]:
    """Return the alternatives' probabilities by (variable, code), and each variable's error probability."""
    candidates, predictions = scores.candidate_probs, scores.predictions
    candidate_ids = variable_indices[candidates.rows, candidates.columns]
    prediction_ids = predictions.cells.gather_values(variable_indices)
    probs = SparseSums.from_weights(
        pack_keys(candidate_ids, candidates.codes)[candidate_ids >= 0],
        candidates.probs[candidate_ids >= 0].double(),
    )
    p_error = segment_sum(
        predictions.p_error[prediction_ids >= 0].double(), prediction_ids[prediction_ids >= 0], variable_count
    )
    return probs, p_error.maximum(segment_sum(probs.sums, unpack_keys(probs.keys)[0], variable_count))


def estimate_joint_marginals(
    counters: Sequence[ViolationCounter],
    table: Tensor,
    variables: CellVariables,
    options: GibbsOptions,
    params: MethodHyperparameters,
) -> tuple[CellVariables, Tensor]:
    """Return the sampled variables and their `[variables, states]` marginals.

    While the graph is too large, the most confident third of the variables is fixed at `initial_states`.
    """
    table = variables.cells.scatter_values(
        table, variables.candidate_codes[arange_like(variables.initial_states), variables.initial_states]
    )
    initial_log_probs = variables.log_prior.gather(1, variables.initial_states[:, None])[:, 0]
    selected_indices = initial_log_probs.argsort(stable=True)
    while len(selected_indices):
        sampled_variables = index_fields(variables, selected_indices.sort().values)
        if graph := build_factor_graph(counters, table, sampled_variables, params):
            return sampled_variables, run_gibbs_sampler(
                sampled_variables, graph, params.burn_in_fraction, **vars(options)
            )
        selected_indices = selected_indices[: len(selected_indices) * 2 // 3]
    return index_fields(variables, selected_indices), variables.log_prior[:0]


def build_factor_graph(
    counters: Sequence[ViolationCounter],
    table: Tensor,
    variables: CellVariables,
    params: MethodHyperparameters,
) -> FactorGraph | None:
    """Return the graph, or None if it exceeds `max_configurations` or `max_conflict_edges`."""
    variable_indices = variables.cells.scatter_values(torch.full_like(table, -1), arange_like(variables.rows))
    state_counts = variables.log_prior.isfinite().sum(1)
    members, factor_rows, configuration_factors, violations, edges = [], [], [], [], []
    factor_count = configuration_count = edge_count = 0
    for counter in counters:
        rule_codes = counter.select_rule_columns(table)
        rule_variables = counter.select_rule_columns(variable_indices)
        has_variable = (rule_variables >= 0).any(1)
        rows = find_nonzero(has_variable)
        rule_variables = rule_variables[rows]
        sizes = gather_or_default(state_counts, rule_variables, 1)
        if configuration_count + sizes.double().prod(1).sum() > params.max_configurations:
            return None
        strides = sizes.cumprod(1) // sizes
        factor_ids, offsets = expand_segments(sizes.prod(1))
        state_codes = variables.candidate_codes[
            rule_variables[factor_ids], offsets[:, None] // strides[factor_ids] % sizes[factor_ids]
        ]
        configurations = torch.where(
            rule_variables[factor_ids] >= 0, state_codes, rule_codes[rows[factor_ids]]
        )
        weight = 1 if counter.rule.is_pairwise else params.single_row_violation_weight
        violations.append(weight * counter.count_violations(configurations, rule_codes[~has_variable]))
        if counter.rule.is_pairwise:
            edge_count += int(counter.count_violations(configurations, configurations).sum()) // 2
            if edge_count > params.max_conflict_edges:
                return None
            pairs = counter.find_violating_pairs(configurations)
            edges.append(pairs[:, factor_ids[pairs[0]] != factor_ids[pairs[1]]] + configuration_count)
        member_indices = (rule_variables >= 0).nonzero(as_tuple=True)
        members.append(
            FactorMembers(
                rule_variables[member_indices], member_indices[0] + factor_count, strides[member_indices]
            )
        )
        factor_rows.append(rows)
        configuration_factors.append(factor_ids + factor_count)
        factor_count, configuration_count = factor_count + len(rows), configuration_count + len(factor_ids)
    conflict_edges = torch.cat([table.new_zeros((2, 0)), *edges], 1)
    return FactorGraph(
        concatenate_fields(members),
        torch.cat(factor_rows),
        torch.cat(configuration_factors),
        torch.cat(violations),
        conflict_edges,
    )


@dataclass(frozen=True)
class _GibbsBlock:
    """Conditionally independent variables that are sampled together, with their part of the graph."""

    cells: Tensor  # variable indices, ascending
    members: FactorMembers  # its `variable_indices` index `cells`
    starts: Tensor  # [members]: the index of the factor's first configuration in `violations`
    violations: Tensor  # [configurations]
    neighbors: Tensor  # the conflicting configurations of each configuration, concatenated
    offsets: Tensor  # [configurations]: start indices in `neighbors`


def run_gibbs_sampler(
    variables: CellVariables,
    graph: FactorGraph,
    burn_in_fraction: float,
    weight: float,
    chains: int,
    sweeps: int,
    seed: int,
) -> Tensor:
    """Return the `[variables, states]` marginals of `prior * exp(-weight * violations)`."""
    members, log_prior = graph.members, variables.log_prior.float()
    sizes = torch.bincount(graph.configuration_factors, minlength=len(graph.factor_rows))
    states = variables.initial_states[:, None].repeat(1, chains)
    factor_starts = sizes.cumsum(0) - sizes
    state_range = arange_like(log_prior.T)
    chain_range = arange_like(states.T)
    configurations = segment_sum(
        states[members.variable_indices] * members.strides[:, None], members.factor_indices, len(sizes)
    )
    is_active = log_prior.new_zeros((len(graph.configuration_factors), chains))
    is_active[factor_starts[:, None] + configurations, chain_range] = 1
    blocks, marginals = _build_gibbs_blocks(variables, graph, sizes), torch.zeros_like(log_prior)
    last_states = log_prior.isfinite().sum(1, keepdim=True) - 1
    for sweep in range(sweeps):
        uniforms = sample_uniform_like(states, seed * sweeps + sweep)
        for block in blocks:
            member_variables = block.members.variable_indices
            member_factors = block.members.factor_indices
            strides = block.members.strides[:, None]
            conflict_counts = (
                embedding_bag(block.neighbors, is_active, block.offsets, mode="sum")
                + block.violations[:, None]
            )
            base_configurations = (
                configurations[member_factors] - states[block.cells][member_variables] * strides
            )
            state_offsets = strides[:, :, None] * state_range
            trials = (block.starts[:, None] + base_configurations)[:, :, None] + state_offsets
            member_violations = conflict_counts[
                trials.clamp(max=len(conflict_counts) - 1), chain_range[:, None]
            ]
            violations = segment_sum(member_violations, member_variables, len(block.cells))
            probs = (log_prior[block.cells, None] - weight * violations).softmax(2)
            new_states = (
                (probs.cumsum(2) <= uniforms[block.cells, :, None]).sum(2).minimum(last_states[block.cells])
            )
            is_active[factor_starts[member_factors, None] + configurations[member_factors], chain_range] = 0
            states[block.cells] = new_states
            configurations[member_factors] = base_configurations + new_states[member_variables] * strides
            is_active[factor_starts[member_factors, None] + configurations[member_factors], chain_range] = 1
            if sweep >= min(int(burn_in_fraction * sweeps), sweeps - 1):
                marginals[block.cells] += probs.sum(1)
    return marginals / marginals.sum(1, keepdim=True)


def _build_gibbs_blocks(variables: CellVariables, graph: FactorGraph, sizes: Tensor) -> list[_GibbsBlock]:
    """Partition the variables into blocks with one variable from each row of one color.

    Rows of one color share no conflict edge. `sizes` is the number of configurations of each factor.
    """
    colors = _color_graph(
        graph.factor_rows[graph.configuration_factors[graph.conflict_edges]], int(variables.rows.max()) + 1
    )
    block_keys = pack_keys(colors[variables.rows], segment_rank(variables.rows, variables.columns))
    sources, order = graph.conflict_edges.flatten().sort(stable=True)
    targets = graph.conflict_edges.flip(0).flatten()[order]
    degrees = torch.bincount(sources, minlength=len(graph.configuration_factors))
    edge_starts, factor_starts, blocks = degrees.cumsum(0) - degrees, sizes.cumsum(0) - sizes, []
    for block_key in block_keys.unique().tolist():
        cells = find_nonzero(block_keys == block_key)
        members = index_fields(
            graph.members, find_nonzero(block_keys[graph.members.variable_indices] == block_key)
        )
        member_ids, offsets = expand_segments(sizes[members.factor_indices])
        configurations = factor_starts[members.factor_indices][member_ids] + offsets
        configuration_ids, edge_offsets = expand_segments(degrees[configurations])
        blocks.append(
            _GibbsBlock(
                cells,
                FactorMembers(
                    torch.searchsorted(cells, members.variable_indices),
                    members.factor_indices,
                    members.strides,
                ),
                find_nonzero(offsets == 0),
                graph.violation_counts[configurations].float(),
                targets[edge_starts[configurations][configuration_ids] + edge_offsets],
                degrees[configurations].cumsum(0) - degrees[configurations],
            )
        )
    return blocks


def _color_graph(edges: Tensor, vertex_count: int) -> Tensor:
    """Return a proper vertex coloring. Each iteration colors the vertices that outrank all open neighbors."""
    colors = edges.new_zeros(vertex_count)
    ranks = sample_permutation(colors, 0)
    endpoint_ranks = ranks[edges]
    lower, higher = unpack_keys(pack_keys(endpoint_ranks.amin(0), endpoint_ranks.amax(0)).unique())
    while len(lower):
        is_outranked = segment_max(torch.ones_like(lower), lower, vertex_count)
        colors += is_outranked
        is_open = is_outranked[higher] > 0
        lower, higher = lower[is_open], higher[is_open]
    return colors[ranks]
