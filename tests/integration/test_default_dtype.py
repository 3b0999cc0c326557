"""The caller's default dtype does not change any result."""

import pandas as pd
import torch

import holo
from holo.datasets.generators import make_orders


def run_tasks(table):
    settings = {"trainer.steps": 3, "inference.rounds": 1, "detection.steps": 3}
    cleaner = holo.Cleaner("zip -> city", settings=settings).fit(table[:150])
    result, matcher = cleaner.inspect(table), holo.Matcher().fit(pd.concat([table[:60], table[:10]]))
    return result.cells, result.questions, cleaner.adapt(table[150:]).cells, matcher.inspect(table[50:70])


def test_results_do_not_depend_on_default_dtype():
    table = make_orders(200, 1).dirty
    expected_frames = run_tasks(table)
    torch.set_default_dtype(torch.float64)
    try:
        frames = run_tasks(table)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    for frame, expected in zip(frames, expected_frames, strict=True):
        assert len(frame)
        pd.testing.assert_frame_equal(frame, expected)
