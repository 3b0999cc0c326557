"""Count the questions of `holo multijoin` and of the best table-by-table order, on generated tables.

python benchmarks/multijoin.py

A table-by-table plan resolves one condition at a time, for the rows that the earlier ones left. Its best
order is chosen with hindsight. The `pruned` variant also drops rows without a candidate in the later
conditions.
"""

import time
from itertools import permutations

import numpy as np
import pandas as pd
import typer

import holo
from holo.datasets.graphs import LinkedTables, make_linked_tables
from holo.joins.resolution import JoinGraph
from holo.joins.tuple_graph import TupleGraph

# By shape: the row counts, and for each child and parent table the fraction of references that have a match.
SHAPES = {
    "chain of 3": ({"a": 900, "b": 400, "c": 300}, dict.fromkeys([("a", "b"), ("b", "c")], 0.4)),
    "chain of 5": (dict.fromkeys("abcde", 500), dict.fromkeys(zip("abcd", "bcde", strict=True), 0.6)),
    "star of 4": ({"a": 800} | dict.fromkeys("bcd", 200), {("a", name): 0.4 for name in "bcd"}),
    "star of 5": ({"a": 800} | dict.fromkeys("bcde", 250), {("a", name): 0.6 for name in "bcde"}),
    "star, most match": ({"a": 500} | dict.fromkeys("bcd", 200), {("a", name): 0.9 for name in "bcd"}),
    "two children": ({"a": 300, "b": 700, "c": 700}, {("b", "a"): 0.2, ("c", "a"): 0.2}),
    "snowflake": (
        {"a": 800} | dict.fromkeys("bcde", 250),
        dict.fromkeys([("a", "b"), ("a", "c"), ("b", "d"), ("c", "e")], 0.6),
    ),
}


def count_table_order_questions(join: JoinGraph, is_match: np.ndarray, should_prune: bool) -> int:
    graph, counts = join.graph, []
    for order in permutations(range(len(graph.link_tables))):
        is_usable, question_count = np.ones(len(graph), bool), 0
        for step, link in enumerate(order):
            links = sorted(order if should_prune else order[: step + 1])
            indices = np.flatnonzero(np.isin(graph.link_indices, links))
            subgraph = TupleGraph(
                graph.row_counts,
                tuple(graph.link_tables[index] for index in links),
                np.searchsorted(links, graph.link_indices[indices]),
                graph.rows[:, indices],
            )
            is_live = np.isin(np.arange(len(graph)), indices[subgraph.sum_candidates(is_usable[indices]) > 0])
            question_count += int((is_live & (graph.link_indices == link) & ~join.is_certain).sum())
            is_usable &= (graph.link_indices != link) | is_match
        counts.append(question_count)
    return min(counts)


def measure_shape(linked: LinkedTables, min_similarity: float) -> dict[str, float | str]:
    def run_join(**options: float) -> tuple[holo.MultijoinResult, int]:
        round_sizes = []

        def answer_round(questions: pd.DataFrame) -> np.ndarray:
            round_sizes.append(len(questions))
            return linked.answer_questions(questions)

        settings = {f"multijoin.{name}": value for name, value in options.items()}
        condition = linked.build_condition(min_similarity)
        result = holo.multijoin(
            linked.tables, on=condition, ask=answer_round, settings=settings, progress=False
        )
        return result, len(round_sizes)

    exact, round_count = run_join()
    join = exact._state.resolution.join
    is_match = join.is_certain | np.concatenate(
        [
            linked.parent_rows[link.left_name, link.right_name][edges.rows[0]] == edges.rows[1]
            for link, edges in zip(join.links, join.link_edges, strict=True)
        ]
    )
    assert len(exact.table) == join.graph.sum_all_candidates(is_match)
    baseline, pruned_baseline = (
        count_table_order_questions(join, is_match, prune) for prune in (False, True)
    )
    budgeted, tolerant = run_join(budget=baseline // 2)[0], run_join(tolerance=1)[0]
    return {
        "results": len(exact.table),
        "pairs": exact.counts["pairs"],
        "by_table": baseline,
        "pruned": pruned_baseline,
        "holo": exact.counts["answers"],
        "ratio": exact.counts["answers"] / baseline,
        "rounds": round_count,
        "missed_at_half": len(exact.table) - len(budgeted.table),
        "tolerant_ratio": tolerant.counts["answers"] / baseline,
        "tolerant_missed": len(exact.table) - len(tolerant.table),
    }


def measure_first_round(row_count: int, seed: int) -> None:
    """Time the first round on a chain of three tables, beside its two similarity joins alone."""
    linked = make_linked_tables(
        dict.fromkeys("abc", row_count), dict.fromkeys([("a", "b"), ("b", "c")], 0.5), seed
    )
    start = time.process_time()
    result = holo.multijoin(linked.tables, on=linked.build_condition(0.5), progress=False)
    middle = time.process_time()
    for child, parent in linked.parent_rows:
        condition = f"jaccard({parent}, name, grams=2) >= 0.5"
        holo.join(linked.tables[child], linked.tables[parent], on=condition, progress=False)
    print(
        f"3 x {row_count:,} rows, {result.counts['pairs']:,} pairs: {middle - start:.2f} CPU seconds, "
        f"the joins alone {time.process_time() - middle:.2f}"
    )


def main(seed: int = 1, timed_rows: int = 30_000) -> None:
    rows = [
        {"shape": name, "threshold": threshold} | measure_shape(make_linked_tables(*shape, seed), threshold)
        for name, shape in SHAPES.items()
        for threshold in (0.3, 0.4)
    ]
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format))
    for row_count in (1000, timed_rows):
        measure_first_round(row_count, seed)


if __name__ == "__main__":
    typer.run(main)
