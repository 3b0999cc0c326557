import numpy as np
import pandas as pd
import torch

from holo.discovery.dependencies import GroupValueCounts


def test_minority_counts_match_brute_force():
    groups, values = np.random.default_rng(4).integers(-1, 6, (2, 80))
    entries = GroupValueCounts.from_groups(torch.tensor(groups), torch.tensor(values))
    is_present = (groups >= 0) & (values >= 0)
    counts = pd.crosstab(groups[is_present], values[is_present])
    assert entries.minority_counts.sum() == (counts.sum(axis=1) - counts.max(axis=1)).sum()
