from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import holo
from holo.datasets.generators import make_orders
from holo.inference.batch import CellIndices, ScoringBatch
from holo.inference.predictions import predict_cells
from holo.inference.proposals import SpellingIndex
from holo.inference.screening import find_uncertain_cells, screen_cells, select_cells
from holo.intension.features import compute_log_lifts
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import KeyCache, arange_like

FAST_SETTINGS = {"trainer.steps": 5, "inference.rounds": 2, "detection.steps": 0}


def fit_batch(table, **options):
    result = holo.clean(table, device="cpu", **{"settings": FAST_SETTINGS} | options)._outcome
    scorer, codes = result.scorer, result.preprocessed.codes
    return ScoringBatch(scorer, codes, codes, scorer.model.training_row_index.lookup_rows(codes))


@pytest.fixture(scope="module")
def batch():
    """Training rows, then the same rows as new ones, then with a masked context column."""
    settings = FAST_SETTINGS | {"inference.hyperparameters.em.min_values_to_skip_search": 100}
    batch = fit_batch(make_orders(1500, 1).dirty, key="order_id", settings=settings)
    codes, counted_codes = batch.observed_codes, batch.counted_codes
    return ScoringBatch(
        batch.scorer,
        codes.repeat(3, 1),
        torch.cat([codes, codes, codes.index_fill(1, torch.tensor([2]), NULL_CODE)]),
        torch.cat([counted_codes, torch.full_like(codes, NULL_CODE), counted_codes]),
    )


def list_conflicts(screening):
    conflicts = screening.conflicts
    return set(
        zip(conflicts.rows.tolist(), conflicts.columns.tolist(), conflicts.slots.tolist(), strict=True)
    )


def test_conflicts_equal_those_of_the_lifts_of_all_cells(batch):
    model, settings = batch.scorer.model, batch.scorer.settings
    screening = screen_cells(batch, is_dependency_context=model.contexts.is_used)
    is_missing = batch.scorer.value_attributes.is_missing[batch.observed_codes]
    cells = CellIndices.from_mask(~screening.has_direct_evidence & ~is_missing)
    groups, codes = batch.find_context_groups(cells), cells.gather_values(batch.observed_codes)
    own_codes = cells.gather_values(batch.counted_tokens)
    counts = model.cooccurrence.count_leave_one_out(codes, own_codes)
    log_lifts = compute_log_lifts(
        groups.count_support(arange_like(codes), codes, own_codes),
        groups.sizes,
        ((counts + 0.5) / (model.cooccurrence.column_totals[cells.columns] + 1))[:, None],
        model.contexts.smoothing[cells.columns],
        settings.intension.hyperparameters.contexts,
    )
    indices, slots = (
        (log_lifts < settings.inference.hyperparameters.scoring.contradiction_log_lift).nonzero().T
    )
    expected = set(
        zip(cells.rows[indices].tolist(), cells.columns[indices].tolist(), slots.tolist(), strict=True)
    )
    assert list_conflicts(screening) == expected and len(expected) > 500


def test_cache_does_not_change_conflicts(batch):
    cache, expected = KeyCache(torch.device("cpu")), list_conflicts(screen_cells(batch))
    screen_cells(batch.select_rows(torch.arange(1500)), cache=cache)
    for _ in range(2):
        assert list_conflicts(screen_cells(batch, cache=cache)) == expected


def test_dependency_is_tested_in_an_untested_column():
    areas = np.random.default_rng(0).integers(40, size=3000)
    batch = fit_batch(pd.DataFrame({"area": areas + 100, "region": areas // 10}))
    codes = batch.observed_codes[[0]]
    codes[0, 1] = batch.observed_codes[np.argmax(areas // 10 != areas[0] // 10), 1]
    batch = ScoringBatch(batch.scorer, codes, codes, torch.full_like(codes, NULL_CODE))
    is_selected, is_scored = select_cells(
        batch, is_tested_column=False, is_dependency_context=batch.scorer.model.contexts.is_used
    )
    assert is_selected[0, 1] and not is_scored[0, 1]


def test_stored_near_spellings_replace_the_search(batch):
    model, params = batch.scorer.model, batch.scorer.settings.inference.hyperparameters.candidates
    codes = model.near_spellings.is_searched.nonzero().flatten().numpy()
    index = SpellingIndex(model.vocabulary, model.cooccurrence.value_counts, model.near_spellings)
    stored, searched = (
        set(map(tuple, spellings.find_similar_values(model.vocabulary, codes, params).T.tolist()))
        for spellings in (index, replace(index, known=None, _indexes={}))
    )
    assert not index._indexes
    assert len(stored & searched) > max(0.9 * len(searched), 20)


def test_rare_values_get_no_posterior_and_errors_still_do():
    rng = np.random.default_rng(0)
    areas = rng.integers(8, size=4000)
    table = pd.DataFrame({"area": areas, "region": areas // 2, "customer": rng.integers(400, size=4000)})
    table["customer"] += 400 * table["region"]
    table = table.astype(str).add(["a", "r", "c"])
    table.loc[7, "region"] = "0r" if areas[7] > 1 else "3r"
    batch = fit_batch(table)
    screening = screen_cells(batch)
    is_uncertain = find_uncertain_cells(batch, screening)
    skipped = predict_cells(batch, CellIndices.from_mask(screening.is_selected & ~is_uncertain))
    assert is_uncertain[7, 1] and len(skipped.rows) > 100
    assert (
        skipped.p_error.max() < batch.scorer.settings.inference.hyperparameters.scoring.min_error_probability
    )
