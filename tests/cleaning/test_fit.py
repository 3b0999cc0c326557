"""A large table is fitted on a row sample with the counts of all rows."""

import pandas as pd
import pytest
import torch

import holo
from holo.cleaning.options import CleaningSettings
from holo.datasets.generators import make_orders
from holo.inference.shards import FileShards, InMemoryShards, Shard, TableSample
from holo.io.dataframes import read_frame
from holo.table.vocabulary import build_vocabulary

ORDERS = make_orders(3000, 4)
SAMPLING_SETTINGS = {"inference.fit_rows": 800, "trainer.steps": 10, "detection.steps": 10}


def test_sampled_fit_applies_labels_and_repairs_all_rows():
    labels = pd.DataFrame({"row": [2900, 17], "column": "city", "value": ["Oz", "Ys"], "verdict": "is"})
    result = holo.clean(
        ORDERS.dirty, labels=labels, key="order_id", settings=SAMPLING_SETTINGS, progress=False
    )
    assert result.table["city"][[2900, 17]].tolist() == ["Oz", "Ys"]
    errors_before, errors_after = (
        (table != ORDERS.clean).to_numpy().sum() for table in (ORDERS.dirty, result.table)
    )
    assert errors_after < 0.1 * errors_before


def test_sample_contains_small_groups_completely():
    customers = torch.randint(5000, (20_000,), generator=torch.Generator().manual_seed(0))
    vocabulary, codes = build_vocabulary(read_frame(pd.DataFrame({"customer": customers.numpy()})).table)
    settings = CleaningSettings().with_overrides({"inference.fit_rows": 2000})
    sample = TableSample.from_shards(
        vocabulary, InMemoryShards(Shard.from_codes(torch.as_tensor(codes))), settings, None
    )
    sampled_codes, sample_counts = sample.sampled_rows.codes.unique(return_counts=True)
    assert 1700 < len(sample.sampled_rows.row_indices) < 2300
    assert torch.equal(sample_counts, sample.value_counts[sampled_codes].long())


@pytest.mark.parametrize("shard_count", [1, 4, 5, 16, 23])
def test_file_shards_are_summed_in_order(tmp_path, shard_count):
    shards = (
        Shard.from_codes(torch.tensor([[index]]), first_row_index=index) for index in range(shard_count)
    )
    file_shards = FileShards.from_shards(shards, tmp_path, torch.device("cpu"))
    assert file_shards.map_sum(lambda shard: shard.codes.flatten().tolist()) == list(range(shard_count))
