"""Measure the Hamming error of `holo consensus` with and without answers on pairs, on generated graphs.

python benchmarks/label_recovery.py

The peer is iterated conditional modes, which is given the true noise rates.
"""

import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
import typer

import holo
from holo.datasets.graphs import make_noisy_labels, sample_task_pairs

PEER_ITERATIONS = 20


def iterate_graphs(
    side: int, class_count: int, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield the name, the true classes and the `[2, pairs]` pairs of graphs of `side` squared tasks."""
    task_count = side**2
    tasks, uniform = np.arange(task_count), rng.integers(class_count, size=task_count)
    cells = tasks.reshape(side, side)
    grid = np.hstack([[cells[:, :-1].ravel(), cells[:, 1:].ravel()], [cells[:-1].ravel(), cells[1:].ravel()]])
    centres = rng.random((task_count // 50, 2)) * side
    distances = ((np.stack(np.divmod(tasks, side), 1)[:, None] - centres) ** 2).sum(2)
    regions = rng.integers(class_count, size=len(centres))[distances.argmin(1)]
    weights = 0.5 ** np.arange(class_count)
    yield "grid, regions", regions, grid
    yield "grid, independent classes", uniform, grid
    yield "chain, runs of 10", np.repeat(uniform, 10)[:task_count], np.stack([tasks[:-1], tasks[1:]])
    for degree in (2, 4, 8, 20):
        yield (
            f"random, degree {degree}",
            uniform,
            sample_task_pairs(task_count, degree * task_count // 2, rng),
        )
    skewed = rng.choice(class_count, task_count, p=weights / weights.sum())
    yield "random, degree 8, skewed classes", skewed, sample_task_pairs(task_count, 4 * task_count, rng)
    pool = sample_task_pairs(task_count, 10 * task_count, rng)
    is_selected = (uniform[pool[0]] == uniform[pool[1]]) | (rng.random(pool.shape[1]) < 0.1)
    yield "look-alike pairs, degree 6", uniform, pool[:, is_selected]
    yield (
        "cliques of 10",
        uniform,
        (np.array(np.triu_indices(10, 1))[..., None] + tasks[:-9:10]).reshape(2, -1),
    )


def run_conditional_modes(
    labels: pd.DataFrame, pairs: pd.DataFrame, label_noise: float, pair_noise: float
) -> np.ndarray:
    classes, class_count = labels["answer"].to_numpy(), labels["answer"].max() + 1
    label_scores = np.eye(class_count)[classes] * np.log((1 - label_noise) * (class_count - 1) / label_noise)
    weights = np.where(pairs["answer"] == "same", 1, -1) * np.log((1 - pair_noise) / pair_noise)
    ends, rng = pairs[["left_task", "right_task"]].to_numpy().T, np.random.default_rng([0, 1])
    for _ in range(PEER_ITERATIONS):
        scores = label_scores.copy()
        np.add.at(scores, (ends.ravel(), classes[ends[::-1].ravel()]), np.tile(weights, 2))
        classes = np.where(rng.random(len(classes)) < 0.3, scores.argmax(1), classes)
    return classes


def main(
    side: int = 50,
    classes: int = 5,
    label_noise: float = 0.2,
    pair_noise: float = 0.05,
    seed: int = 1,
    large_tasks: int = 100_000,
) -> None:
    rng, rows = np.random.default_rng([seed, 2]), []
    graphs = list(iterate_graphs(side, classes, rng))
    large_graph = (
        rng.integers(classes, size=large_tasks),
        sample_task_pairs(large_tasks, 4 * large_tasks, rng),
    )
    for name, truth, task_pairs in (*graphs, ("random, degree 8, large", *large_graph)):
        labels, pairs = make_noisy_labels(truth, task_pairs, label_noise, pair_noise, seed)
        start = time.process_time()
        tasks = holo.consensus(labels, pairs=pairs).tasks
        seconds, errors = time.process_time() - start, tasks["answer"].astype(int) != truth
        label_error = (labels["answer"] != truth).mean()
        rows.append(
            {
                "graph": name,
                "labels": label_error,
                "peer": (run_conditional_modes(labels, pairs, label_noise, pair_noise) != truth).mean(),
                "holo": errors.mean(),
                "ratio": errors.mean() / label_error,
                "expected": 1 - tasks["probability"].mean(),
                "seconds": seconds,
            }
        )
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3f}".format))


if __name__ == "__main__":
    typer.run(main)
