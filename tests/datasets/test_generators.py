from pathlib import Path

import numpy as np
from rapidfuzz.distance import OSA

from holo.datasets.generators import inject_typos, make_orders, write_orders


def test_bundled_example_equals_generator_output(tmp_path):
    write_orders(tmp_path)
    for name in ("dirty.csv", "clean.csv", "clusters.csv"):
        assert (tmp_path / name).read_bytes() == (
            Path(__file__).parents[2] / "data/example" / name
        ).read_bytes()


def test_ground_truth_satisfies_dependencies_and_contains_duplicates():
    dataset = make_orders(60_000, seed=1)
    clean = dataset.clean
    assert clean["order_id"].is_unique
    for determinant, dependent in [("customer_id", "customer"), ("customer", "zip"), ("zip", "city")]:
        assert clean.groupby(determinant)[dependent].nunique().max() == 1
    orders = clean.drop(columns="order_id")
    assert orders.equals(orders.iloc[dataset.clusters["cluster"]].reset_index(drop=True))
    assert 0.01 < 1 - dataset.clusters["cluster"].nunique() / len(clean) < 0.03
    assert 0.01 < (dataset.dirty != clean).to_numpy().mean() < 0.02


def test_inject_typos_applies_at_most_one_edit():
    words = np.array(["a", "ab", "Köln", "Copy paper"] * 50, object)
    distances = list(map(OSA.distance, words, inject_typos(words, np.random.default_rng(0))))
    assert max(distances) == 1 and np.mean(distances) > 0.9
