"""Fit the normalization of a training table, within the limits of its options and the user's rules."""

import numpy as np
import pandas as pd
import torch

from holo.cleaning.encoded_chunks import EncodedChunks, collect_codes, count_codes
from holo.cleaning.fit import FitConfig
from holo.discovery.claims import ClaimColumns
from holo.normalization.fitting import get_sampling_interval
from holo.normalization.normalizer import CodeMapping, Normalizer
from holo.repair.constraints import ConstraintModel
from holo.rules.rule import Rule
from holo.rules.violations import ViolationCounter
from holo.supervision.preprocessing import Supervision
from holo.table.cell_texts import encode_cell_texts
from holo.table.vocabulary import Vocabulary


def fit_normalizer(
    chunks: EncodedChunks,
    vocabulary: Vocabulary,
    claims: ClaimColumns | None,
    config: FitConfig,
    labels: pd.DataFrame,
) -> tuple[Normalizer, CodeMapping]:
    """Return the normalizer of the table in `chunks`, and the mapping of its codes."""
    settings, value_counts = config.settings.normalization, count_codes(chunks, len(vocabulary))
    params, row_count = settings.hyperparameters, int(value_counts[vocabulary.codes_by_column[0]].sum())
    sample_codes = collect_codes(chunks, np.arange(0, row_count, get_sampling_interval(row_count, params)))
    # The source model must see each claimed value as its source wrote it.
    columns = [
        column
        for column, name in enumerate(config.modelled_names)
        if settings.enabled
        and name not in config.unnormalized_names
        and not (claims and column in claims.attributes)
    ]
    normalizer = Normalizer.fit(
        vocabulary, value_counts, sample_codes, columns, params, config.mappings, labels
    )
    if rules := [
        rule for rule in config.build_rules(Supervision(), ConstraintModel()).rules if not rule.is_pairwise
    ]:
        normalizer = normalizer.protect_codes(
            _find_rule_breaking_codes(normalizer, vocabulary, sample_codes, rules)
        )
    return normalizer, normalizer.map_codes(vocabulary, np.flatnonzero(value_counts), params)


def _find_rule_breaking_codes(
    normalizer: Normalizer, vocabulary: Vocabulary, sample_codes: np.ndarray, rules: list[Rule]
) -> np.ndarray:
    """Return the codes whose suggestion breaks a single-row rule, unless other cells of the row do.

    A value is tested in its first sampled row, or else in the first row.
    """
    findings = pd.concat([normalizer.changes.frame, normalizer.suspicions.frame]).query("p_suggestion > 0")
    if not len(codes := findings.index.to_numpy()):
        return codes
    columns = vocabulary.column_indices[codes]
    vocabulary, suggested_codes = encode_cell_texts(
        vocabulary, columns, findings["suggestion"].to_numpy(object)
    )
    first_rows = np.zeros(len(vocabulary), int)
    sampled_codes, positions = np.unique(sample_codes, return_index=True)
    first_rows[sampled_codes] = positions // sample_codes.shape[1]
    rows = np.tile(sample_codes[first_rows[codes]], (2, 1, 1))
    rows[:, np.arange(len(codes)), columns] = codes, suggested_codes
    is_breaking = np.zeros(len(codes), bool)
    for rule in rules:
        before, after = map(
            ViolationCounter(rule, vocabulary, "cpu").count_table_violations, torch.from_numpy(rows)
        )
        is_judged = np.isin(columns, list(map(vocabulary.column_names.index, rule.columns)))
        is_breaking |= (after > before * (len(rule.columns) > 1)).numpy() & is_judged
    return codes[is_breaking]
