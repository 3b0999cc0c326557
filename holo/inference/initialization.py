"""Initial estimates for EM: contexts, column roles, placeholders, unit rewrites and probable typos."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from holo.discovery.claims import ClaimColumns, detect_claim_columns, infer_claim_columns
from holo.discovery.contexts import ContextSelection, select_contexts
from holo.discovery.dependencies import GroupValueCounts
from holo.discovery.hyperparameters import ClaimHyperparameters, MinorityHyperparameters
from holo.errors import InputError
from holo.inference.hyperparameters import InitializationHyperparameters
from holo.inference.model import ComponentNames, ModelSettings
from holo.inference.proposals import NearSpellings, SpellingIndex, collect_proposals
from holo.inference.shards import TableSample
from holo.inference.source_model import SourceModel
from holo.inference.value_validity import ContextFit, merge_rare_spellings
from holo.intension.cooccurrence import Context, ContextTerm, PaddedContexts
from holo.intension.missingness import PlaceholderPatterns, find_placeholders
from holo.intension.numeric_model import QuantileTransform, compute_quantile_bins
from holo.intension.tokens import Tokenizer
from holo.intension.value_model import SubstringDependency, find_substring_dependencies
from holo.realizer.builtin_errors import ColumnSwap, UnitMismatch
from holo.realizer.column_swaps import ColumnSwapModel, identify_texts
from holo.realizer.error_inputs import ProposalRequest
from holo.realizer.error_types import ErrorTypeList
from holo.realizer.rates import ColumnRoles
from holo.realizer.units import ScaleRewrite, UnitRewrite, UnitSymbolRewrite
from holo.rules.rule import Rule, RuleSet, build_dependency_rule
from holo.table.vocabulary import NULL_CODE, Vocabulary
from holo.tensor_ops import (
    count_indices,
    find_nonzero,
    gather_rows,
    hash_combine,
    run_in_background,
    segment_argsort,
    segment_sum,
)


def assign_column_roles(
    vocabulary: Vocabulary,
    present_codes: Tensor,
    is_serial_number: Tensor,
    discovery: ContextSelection,
    rules: Sequence[Rule],
    claim_rules: Sequence[Rule],
    params: InitializationHyperparameters,
    minority_params: MinorityHyperparameters,
) -> ColumnRoles:
    """Classify the columns. `present_codes` is [rows, columns], with `NULL_CODE` for missing cells."""

    def build_column_mask(columns: Iterable[int]) -> Tensor:
        mask = torch.zeros(len(vocabulary.column_names), dtype=torch.bool, device=present_codes.device)
        return mask.index_fill(0, present_codes.new_tensor(list(columns)), True)

    def mask_dependents(selected_rules: Iterable[Rule]) -> Tensor:
        return build_column_mask(
            vocabulary.column_names.index(rule.dependency.dependent)
            for rule in selected_rules
            if rule.dependency
        )

    is_discovered_dependent = build_column_mask(
        dependency.dependent
        for dependency in discovery.dependencies
        if dependency.effective_group_count >= params.min_dependency_groups
    )
    is_user_dependent = mask_dependents(rule for rule in rules if not rule.is_learned)
    return ColumnRoles(
        is_dependent=is_discovered_dependent | mask_dependents(rules),
        has_valid_exceptions=build_column_mask(
            _find_columns_with_exceptions(present_codes, discovery, minority_params)
        )
        & ~is_user_dependent
        & ~mask_dependents(claim_rules),
        is_determinant=is_user_dependent
        | build_column_mask(
            dependency.determinant[0]
            for dependency in discovery.candidate_dependencies
            if len(dependency.determinant) == 1 and dependency.lower_bound >= params.min_determinant_agreement
        ),
        is_copy=build_column_mask(_find_copied_columns(vocabulary, present_codes, discovery, params))
        & ~is_user_dependent,
        is_claim_attribute=mask_dependents(claim_rules),
        is_serial_number=is_serial_number,
    )


def find_serial_columns(numbers: Tensor, columns: Tensor, column_count: int, row_count: int) -> Tensor:
    """Return a [columns] mask of the columns with more than `row_count / 2` consecutive numbers.

    `numbers` and `columns` are [codes].
    """
    numeric_codes = find_nonzero(~numbers.isnan())
    numeric_codes = numeric_codes[segment_argsort(columns[numeric_codes], -numbers[numeric_codes])]
    is_consecutive = (numbers[numeric_codes].diff() == 1) & (columns[numeric_codes].diff() == 0)
    return 2 * segment_sum(is_consecutive, columns[numeric_codes[1:]], column_count) > row_count


def detect_claim_structure(
    vocabulary: Vocabulary, codes: Tensor, source: str | None, params: ClaimHyperparameters
) -> ClaimColumns | None:
    """Detect whether rows are claims by sources about entities. `source` optionally names their column."""
    codes = codes[: params.detection_rows]
    present_codes = codes.masked_fill(
        torch.as_tensor(vocabulary.is_blank, device=codes.device)[codes], NULL_CODE
    )
    if source is None:
        return detect_claim_columns(
            present_codes, [value_format.kind == "text" for value_format in vocabulary.formats], params
        )
    if claims := infer_claim_columns(vocabulary.column_names.index(source), present_codes, params):
        return claims
    raise InputError(
        f"No column names a thing that several of the sources in {source!r} each describe once. "
        "Include an entity column that is not listed in key or ignore, or omit source."
    )


def build_claim_rules(column_names: Sequence[str], claims: ClaimColumns | None) -> list[Rule]:
    """Return the dependency `entity -> attribute` for each attribute that the sources claim."""
    return (
        [
            build_dependency_rule([column_names[claims.entity]], column_names[column])
            for column in claims.attributes
        ]
        if claims
        else []
    )


def _find_columns_with_exceptions(
    present_codes: Tensor, discovery: ContextSelection, params: MinorityHyperparameters
) -> set[int]:
    """Return the columns in which every dependency has groups that are split between valid values."""
    strict_columns = set()
    for dependency in discovery.dependencies:
        if dependency.dependent not in strict_columns:
            keys = present_codes[:, dependency.determinant]
            group_ids = hash_combine(keys[:, 0], keys[:, -1]).unique(return_inverse=True)[1]
            group_counts = GroupValueCounts.from_groups(
                group_ids.masked_fill((keys == NULL_CODE).any(1), NULL_CODE),
                present_codes[:, dependency.dependent],
            )
            if not group_counts.is_minority_systematic(params):
                strict_columns.add(dependency.dependent)
    return {dependency.dependent for dependency in discovery.dependencies} - strict_columns


def _find_copied_columns(
    vocabulary: Vocabulary,
    present_codes: Tensor,
    discovery: ContextSelection,
    params: InitializationHyperparameters,
) -> Iterable[int]:
    """Yield the columns that equal one of their context columns in most rows."""
    sampled_codes = present_codes[:: max(len(present_codes) // params.copy_detection_rows, 1)].cpu().numpy()
    texts, is_present = vocabulary.texts[sampled_codes], sampled_codes != NULL_CODE
    for column, contexts in enumerate(discovery.contexts):
        for context_column in (term.column for context in contexts for term in context.terms):
            is_comparable = is_present[:, column] & is_present[:, context_column]
            if (
                2 * (texts[is_comparable, column] == texts[is_comparable, context_column]).sum()
                > is_comparable.sum()
            ):
                yield column


@dataclass(frozen=True)
class InitialEstimates:
    """The estimates that are computed once, before the first EM round."""

    components: ComponentNames
    quantile_transform: QuantileTransform
    discovery: ContextSelection
    contexts: PaddedContexts
    claim_rules: list[Rule]  # dependencies that hold because the rows are claims by sources
    source_model: SourceModel | None
    column_roles: ColumnRoles
    substring_dependencies: list[SubstringDependency]
    unit_rewrites: list[UnitRewrite]
    column_swaps: ColumnSwapModel
    context_fit: ContextFit
    similar_value_rates: Tensor  # [columns]: how often valid values are near spellings of each other
    near_spellings: NearSpellings | None
    value_columns: Tensor  # [codes], like all the following fields
    is_missing: Tensor  # blank or a placeholder
    is_known_valid: Tensor  # occurs in a cell that is known to be correct
    is_context_independent: Tensor  # frequent, but predicted by no context
    is_invalid: Tensor  # a rare spelling, or affected by a unit rewrite
    merged_codes: Tensor  # the frequent value that a rare spelling is merged into, or `NULL_CODE`


def compute_initial_estimates(
    table_sample: TableSample, rules: RuleSet, settings: ModelSettings
) -> InitialEstimates:
    realizer_params = settings.realizer.hyperparameters
    intension_params = settings.intension.hyperparameters
    params = settings.inference.hyperparameters
    claim_columns, components = table_sample.claims, ComponentNames.from_settings(settings)
    error_types = ErrorTypeList(components.error_types)
    vocabulary = table_sample.vocabulary
    value_counts = table_sample.value_counts
    codes = table_sample.sampled_rows.codes
    device, column_names, realizer_settings = codes.device, vocabulary.column_names, settings.realizer
    is_blank, numbers, columns = (
        torch.as_tensor(array, device=device)
        for array in (vocabulary.is_blank, vocabulary.numbers, vocabulary.column_indices)
    )
    kinds = [value_format.kind for value_format in vocabulary.formats]
    quantile_transform = QuantileTransform.fit(
        numbers, value_counts, columns, kinds, intension_params.numeric
    )
    tokenizer = Tokenizer(
        columns,
        is_blank,
        compute_quantile_bins(
            quantile_transform.compute_normal_scores(numbers, columns), intension_params.numeric
        ),
    )
    tokens = tokenizer.tokenize_rows(codes)

    disabled_dependencies = [
        (sorted(map(column_names.index, dependency.determinant)), column_names.index(dependency.dependent))
        for dependency in rules.disabled_dependencies
    ]
    search_texts = partial(_search_texts, table_sample, error_types, settings)
    with run_in_background(search_texts, len(vocabulary)) as wait_for_search:
        discovery = select_contexts(tokens, disabled_dependencies, settings.discovery, settings.seed)
        claim_rules = build_claim_rules(column_names, claim_columns)
        contexts = PaddedContexts.from_lists(
            _add_rule_contexts(
                discovery.contexts, [*rules.rules, *claim_rules], column_names, params.initialization
            ),
            device,
        )
        context_fit = ContextFit.from_shards(
            table_sample.shards,
            tokenizer,
            contexts,
            settings.seed,
            params.validity,
            intension_params.contexts,
        )
        similar_pairs, placeholder_patterns, text_ids = wait_for_search()

    is_large_column = count_indices(columns, len(column_names)) >= params.em.min_values_to_skip_search
    is_searched = gather_rows(is_large_column, columns)
    near_spellings = NearSpellings(is_searched, similar_pairs[:, is_searched[similar_pairs[0]]])
    request = ProposalRequest(
        vocabulary=vocabulary,
        is_requested=np.full(len(vocabulary), realizer_settings.enabled),
        counts=value_counts.cpu().numpy(),
        allows_unseen_values=False,
        device=device,
        params=realizer_params,
        intension_params=intension_params.characters,
    )
    proposed_pairs = torch.cat(list(collect_proposals(request, error_types)[1].values()), 1)
    proposed_pairs = proposed_pairs[:, proposed_pairs[1] < len(vocabulary)]
    merged_codes, similar_value_rates = merge_rare_spellings(
        vocabulary,
        similar_pairs,
        value_counts,
        context_fit.is_group_majority,
        proposed_pairs,
        params.validity,
    )
    is_explained = (context_fit.is_group_majority | (merged_codes != NULL_CODE)).cpu().numpy()
    is_placeholder = find_placeholders(
        vocabulary,
        placeholder_patterns,
        value_counts.cpu().numpy(),
        is_explained,
        intension_params.missingness,
    )
    is_missing = is_blank | torch.as_tensor(is_placeholder, device=device)
    present_codes = codes.masked_fill(is_missing[codes], NULL_CODE)
    numbers = numbers.masked_fill(is_missing, torch.nan)

    has_units = (
        realizer_settings.enabled and realizer_settings.rewrites and UnitMismatch.name in error_types.names
    )
    has_column_swaps = realizer_settings.enabled and ColumnSwap.name in error_types.names
    continuous_columns = find_nonzero(quantile_transform.is_continuous).tolist() if has_units else []
    rewrites: list[UnitRewrite] = []
    for column in (column for column in continuous_columns if kinds[column] == "number"):
        rewrites += ScaleRewrite.detect_in_column(
            column, numbers[codes[:, column]], tokens, intension_params.missingness, realizer_params.units
        )
        rewrites += UnitSymbolRewrite.detect_in_column(
            column, vocabulary, codes[:, column], tokens, intension_params.missingness, realizer_params.units
        )
    is_invalid = merged_codes != NULL_CODE
    for rewrite in rewrites:
        is_invalid[rewrite.find_affected_codes(vocabulary)] = True

    substring_columns = [
        [term.column for term in terms if not term.is_binned and kinds[containing_column] == "text"]
        for containing_column, terms in enumerate(discovery.candidate_terms)
    ]
    is_serial_number = find_serial_columns(
        numbers.masked_fill(value_counts == 0, torch.nan), columns, len(column_names), table_sample.row_count
    )
    return InitialEstimates(
        components=components,
        quantile_transform=QuantileTransform.fit(
            numbers.masked_fill(is_invalid, torch.nan), value_counts, columns, kinds, intension_params.numeric
        ),
        discovery=discovery,
        contexts=contexts,
        claim_rules=claim_rules,
        source_model=SourceModel.fit(
            present_codes,
            table_sample.sampled_rows.is_known_correct,
            **vars(claim_columns),
            params=params.sources,
        )
        if claim_columns
        else None,
        column_roles=assign_column_roles(
            vocabulary,
            present_codes,
            is_serial_number,
            discovery,
            rules.rules,
            claim_rules,
            params.initialization,
            settings.discovery.hyperparameters.minority,
        ),
        substring_dependencies=find_substring_dependencies(
            vocabulary.texts, present_codes, substring_columns, intension_params.substrings
        ),
        unit_rewrites=rewrites,
        column_swaps=ColumnSwapModel.fit(
            vocabulary,
            text_ids,
            codes,
            value_counts * ~is_missing * has_column_swaps,
            table_sample.row_count,
            realizer_params.column_swaps,
        ),
        context_fit=context_fit,
        similar_value_rates=similar_value_rates,
        near_spellings=near_spellings if is_large_column.any() else None,
        value_columns=columns,
        is_missing=is_missing,
        is_known_valid=table_sample.shards.map_sum(
            lambda shard: torch.bincount(shard.codes[shard.is_known_correct], minlength=len(columns)) > 0
        ),
        is_context_independent=context_fit.find_context_independent_values(
            value_counts, columns, len(column_names), table_sample.row_count, params.validity
        ),
        is_invalid=is_invalid & ~is_missing,
        merged_codes=merged_codes,
    )


def _search_texts(
    table_sample: TableSample, error_types: ErrorTypeList, settings: ModelSettings
) -> tuple[Tensor, PlaceholderPatterns, Tensor]:
    """Return what needs no contexts: the near spellings, the placeholder patterns and the equal texts."""
    vocabulary, counts = table_sample.vocabulary, table_sample.value_counts
    index = SpellingIndex(vocabulary, counts * counts.new_tensor(~vocabulary.is_blank))
    similar_pairs = index.find_similar_values(
        vocabulary,
        np.arange(len(vocabulary) * (settings.realizer.enabled and error_types.uses_near_spellings)),
        settings.inference.hyperparameters.candidates,
    )
    return (
        similar_pairs,
        PlaceholderPatterns.from_vocabulary(vocabulary),
        identify_texts(vocabulary, counts.device),
    )


def _add_rule_contexts(
    discovered_contexts: list[list[Context]],
    rules: list[Rule],
    column_names: tuple[str, ...],
    params: InitializationHyperparameters,
) -> list[list[Context]]:
    """Add each dependency's determinant as a context, so that the value that it implies is a candidate."""
    contexts = [list(column_contexts) for column_contexts in discovered_contexts]
    for dependency in (rule.dependency for rule in rules if rule.dependency):
        column = column_names.index(dependency.dependent)
        terms = tuple(
            sorted(
                ContextTerm(column_names.index(name))
                for name in dependency.determinant[-params.max_rule_context_terms :]
            )
        )
        is_below_limit = len(contexts[column]) < len(discovered_contexts[column]) + params.max_rule_contexts
        if is_below_limit and all(context.terms != terms for context in contexts[column]):
            contexts[column].append(Context(terms, smoothing=params.rule_context_smoothing))
    return contexts
