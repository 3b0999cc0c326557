"""Bounds on the tensor operations of a batch, and on those among them that make a GPU wait for the host."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

import holo
from holo.datasets.generators import make_orders
from holo.inference.scoring import score_rows
from holo.progress import StageTracker

FAST_SETTINGS = {"trainer.steps": 5, "inference.rounds": 1, "detection.steps": 0}
# These read a value, or return a tensor whose size depends on the data. So does indexing by a mask.
SYNCHRONIZING_NAMES = {
    *("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "cpu", "equal", "nonzero"),
    *("unique", "unique_consecutive", "bincount", "repeat_interleave", "masked_select", "isin"),
}


class OperationCounter(TorchFunctionMode):
    """Counts calls. Every tensor denies being on the CPU, so that the code for a GPU runs."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function == torch.Tensor.is_cpu.__get__:
            return False
        result, name = function(*arguments, **keywords or {}), function.__name__
        indices = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        uses_mask = any(
            isinstance(index, torch.Tensor) and index.dtype == torch.bool
            for index in (indices if isinstance(indices, tuple) else (indices,))
        )
        self.counts["operations"] += isinstance(result, torch.Tensor)
        self.counts["synchronizations"] += name in SYNCHRONIZING_NAMES or uses_mask
        return result


@pytest.fixture(scope="module")
def fitted():
    table = make_orders(1500, 1).dirty
    result = holo.clean(table, key="order_id", device="cpu", settings=FAST_SETTINGS)._outcome
    return result.scorer, result.preprocessed.codes


def count_operations(scorer, codes):
    score_rows(scorer, codes, StageTracker())  # fills the caches of the model
    with OperationCounter() as counter:
        predictions = score_rows(scorer, codes, StageTracker()).predictions
    return counter.counts, predictions


def test_operation_count_of_batch_does_not_grow_with_rows(fitted):
    scorer, codes = fitted
    counts, predictions = count_operations(scorer, codes[:500])
    repeated_counts, repeated_predictions = count_operations(scorer, codes[:500].repeat(4, 1))
    assert len(repeated_predictions.rows) == 4 * len(predictions.rows) > 200
    for name, limit in (("operations", 20_000), ("synchronizations", 900)):
        assert repeated_counts[name] <= 1.05 * counts[name] <= limit


def test_row_that_passes_screening_takes_few_operations(fitted):
    scorer, codes = fitted
    is_scored = score_rows(scorer, codes, StageTracker()).is_selected
    counts, _ = count_operations(scorer, codes[~is_scored.any(1)][:1])
    assert counts["operations"] <= 600 and counts["synchronizations"] <= 20


def test_gpu_code_gives_the_predictions_of_cpu_code(fitted):
    expected = score_rows(*fitted, StageTracker()).predictions
    torch.testing.assert_close(vars(count_operations(*fitted)[1]), vars(expected))
