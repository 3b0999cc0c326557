import json
import sqlite3
from contextlib import closing
from itertools import product

import numpy as np
import pandas as pd
import pytest
from openpyxl import load_workbook
from rapidfuzz.distance import Levenshtein
from typer.testing import CliRunner

import holo
from holo.cli.main import app
from holo.datasets.graphs import make_linked_tables
from holo.joins.tuple_graph import TupleGraph, score_best_candidates, select_questions

TREES = [
    ((0, 1), (1, 2)),
    ((1, 0), (2, 1), (2, 3)),
    ((0, 1), (2, 0), (0, 3)),
    ((1, 0), (1, 2), (3, 1), (3, 4)),
]
STAR = make_linked_tables({"a": 150, "b": 60, "c": 60, "d": 60}, {("a", name): 0.6 for name in "bcd"}, seed=3)
TABLES = {
    "orders": pd.DataFrame(
        {"firm": ["Acme Inc", "Acme Inc", "Bolt", "Acne Ltd", None], "total": [1, 2, 3, 4, 5]}
    ),
    "firms": pd.DataFrame({"name": ["Acme Inc.", "Bolt"], "city": ["=Rome", "Oslo"]}),
    "cities": pd.DataFrame({"name": ["Roma", "Oslo"], "country": ["Italy", "Norway"]}),
}
CONDITION = "edit(orders.firm, firms.name) <= 5 and edit(firms.city, cities.name) <= 2"


def run_join(tables=TABLES, on=CONDITION, **options):
    return holo.multijoin(tables, on=on, progress=False, **options)


def run_star_join(**options):
    return run_join(STAR.tables, STAR.build_condition(0.3), ask=STAR.answer_questions, **options)


def list_candidates(graph):
    """Return the edges of each candidate, by brute force."""
    edges = {
        (link, *rows): index
        for index, (link, *rows) in enumerate(zip(graph.link_indices, *graph.rows, strict=True))
    }
    candidates = (
        tuple(
            edges.get((link, rows[left], rows[right])) for link, (left, right) in enumerate(graph.link_tables)
        )
        for rows in product(*map(range, graph.row_counts))
    )
    return [candidate for candidate in candidates if None not in candidate]


@pytest.mark.parametrize(("seed", "tree"), list(enumerate(TREES * 2)))
def test_message_passing_equals_brute_force(seed, tree):
    rng = np.random.default_rng(seed)
    link_indices, *rows = np.nonzero(rng.random((len(tree), 4, 4)) < 0.45)
    graph = TupleGraph((4,) * (len(tree) + 1), tree, link_indices, np.array(rows))
    candidates, weights = list_candidates(graph), rng.random(len(graph))
    assert candidates
    assert sorted(map(tuple, np.hstack([edges for _, edges in graph.iterate_candidates()]).T)) == sorted(
        candidates
    )
    products = [
        [weights[list(edges)].prod() for edges in candidates if edge in edges] for edge in range(len(graph))
    ]
    assert graph.sum_candidates(weights) == pytest.approx(list(map(sum, products)))
    assert np.exp(score_best_candidates(graph, weights)) == pytest.approx(
        [max(values, default=0) for values in products]
    )

    graph = graph.select_edges(np.unique(candidates))
    is_open = rng.random(len(graph)) < 0.8
    questions = select_questions(graph, np.where(is_open, weights[: len(graph)], 1), is_open, 100)
    assert len(questions) and is_open[questions].all()
    assert max(len(set(questions) & set(edges)) for edges in list_candidates(graph)) == 1


@pytest.mark.parametrize(("seed", "tree"), list(enumerate(TREES)))
def test_result_equals_asking_about_every_pair(seed, tree):
    rng = np.random.default_rng(seed)
    texts = [["".join(rng.choice(list("ab"), 3)) for _ in range(5)] for _ in range(len(tree) + 1)]
    is_match = {(f"t{left}", f"t{right}"): rng.random((5, 5)) < 0.6 for left, right in tree}
    result = run_join(
        {f"t{index}": pd.DataFrame({"x": column}) for index, column in enumerate(texts)},
        [f"edit(t{left}.x, t{right}.x) <= 1" for left, right in tree],
        ask=lambda questions: [
            is_match[pair.left_table, pair.right_table][pair.left_row, pair.right_row]
            for pair in questions.itertuples()
        ],
        settings={"multijoin.ask_identical": True},
    )
    expected = [
        rows
        for rows in product(range(5), repeat=len(texts))
        if all(
            Levenshtein.distance(texts[left][rows[left]], texts[right][rows[right]]) <= 1
            and is_match[f"t{left}", f"t{right}"][rows[left], rows[right]]
            for left, right in tree
        )
    ]
    assert expected and sorted(map(tuple, result.table.filter(like="_row").to_numpy())) == expected
    assert (
        result.questions.empty
        and not result.labels.duplicated(["left_table", "right_table", "left_row", "right_row"]).any()
    )


def test_pruning_budget_and_tolerance_save_questions():
    exact = run_star_join()
    assert exact.counts["answers"] < 0.5 * exact.counts["pairs"] and len(exact.table) > 20
    budgeted = run_star_join(budget=30)
    assert (
        budgeted.counts["answers"] <= 30 and len(budgeted.table) >= 5 and "budget of 30" in budgeted.notes[0]
    )
    tolerant = run_star_join(tolerance=1)
    assert (
        tolerant.counts["answers"] < exact.counts["answers"] and len(tolerant.table) >= len(exact.table) - 2
    )


def test_identical_texts_match_unless_an_answer_overrules_them():
    result = run_join()
    assert result.table[["orders_row", "probability", "orders_total", "cities_country"]].values.tolist() == [
        [2, 1, 3, "Norway"]
    ]
    reversed_label = {
        "left_table": "firms",
        "right_table": "orders",
        "left_row": [1],
        "right_row": [2],
        "match": "no",
    }
    assert run_join(labels=pd.DataFrame(reversed_label)).table.empty
    assert run_join(settings={"multijoin.ask_identical": True}).table.empty


def test_per_value_shares_answers_and_min_probability_adds_unconfirmed_rows():
    def confirm_acme(questions):
        return ~questions["left"].str.startswith("Acne")

    by_row, by_value = (
        run_join(ask=confirm_acme, settings={"multijoin.per_value": flag}) for flag in (False, True)
    )
    assert by_row.table.equals(by_value.table) and by_row.table["orders_row"].tolist() == [0, 1, 2]
    assert len(by_value.labels) == len(by_row.labels) - 1
    probabilities = run_join(settings={"multijoin.min_probability": 0.001}).table["probability"]
    assert (probabilities == 1).sum() == 1 < len(probabilities)


def test_selection_disjunction_and_self_join():
    result = run_join(
        on=[CONDITION, "edit('Italia', cities.country) <= 2"], ask=lambda questions: [True] * len(questions)
    )
    assert set(result.table["cities_name"]) == {"Roma"} and "Italia" in result.labels["right"].tolist()
    on = "(equal(x.firm, y.firm) or equal(y.total, x.total)) and equal(y.firm, firms.name)"
    result = run_join(
        {"x": TABLES["orders"], "y": TABLES["orders"], "firms": TABLES["firms"]}, on, keep=["x.total", "city"]
    )
    assert result.table.iloc[:, 3:].to_dict("list") == {
        "probability": [1],
        "x_total": [3],
        "firms_city": ["Oslo"],
    }


@pytest.mark.parametrize("options", [{}, {"budget": 1}, {"tolerance": 1}])
def test_empty_table_gives_empty_result(options):
    result = run_join(TABLES | {"firms": TABLES["firms"][:0]}, **options)
    assert result.table.empty and result.questions.empty and "No pair satisfies" in result.report().html


def test_ask_that_skips_every_question_ends_the_loop():
    assert run_join(ask=lambda questions: [None] * len(questions)).counts["answers"] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "edit(firm, name) <= 1"}, "must name each column's table"),
        ({"on": "edit(order.firm, firms.name) <= 1"}, "Did you mean 'orders'"),
        ({"on": "edit(orders.frim, firms.name) <= 1"}, "Did you mean 'firm'"),
        ({"on": "edit(orders.firm) <= 1"}, "with itself"),
        ({"on": "edit(orders.firm + firms.city, cities.name) <= 1"}, "columns of one table"),
        ({"on": "equal(orders.firm, firms.name)"}, "No condition connects the table 'cities'"),
        ({"on": CONDITION.replace("and", "or")}, "'or' between different pairs"),
        ({"on": [CONDITION, "equal(cities.name, orders.firm)"]}, "closes a cycle"),
        ({"keep": "firms.total"}, "no column 'firms.total'"),
        ({"ask": lambda questions: True}, "ask must return"),
        (
            {"labels": pd.DataFrame({"left_row": [0], "right_row": [0], "match": "yes"})},
            "no column 'left_table'",
        ),
        ({"settings": {"multijoin.max_edges": 1}}, "multijoin.max_edges"),
        ({"settings": {"multijoin.max_cells": 1}}, "multijoin.max_cells"),
    ],
)
def test_invalid_input_names_the_cause(options, message):
    with pytest.raises(holo.InputError, match=message):
        run_join(**options)


def test_two_table_join_rejects_qualified_columns():
    with pytest.raises(holo.InputError, match="only holo multijoin"):
        holo.join(TABLES["orders"], on="equal(orders.firm)")


def test_command_resolves_rounds_of_workbooks_after_tables_are_sorted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLES["orders"].to_csv("orders.csv", index=False)
    TABLES["cities"].to_parquet("towns.parquet")
    with closing(sqlite3.connect("shop.db")) as database:
        TABLES["firms"].to_sql("firms", database, index=False)
    arguments = ["multijoin", "orders.csv", "firms=shop.db", "cities=towns.parquet", "--on", CONDITION]
    while "Answer the" in (output := CliRunner().invoke(app, arguments, catch_exceptions=False).stdout):
        path = output.split(" questions in ")[1].partition(",")[0]
        workbook = load_workbook(path)
        for left, _, match, *_ in workbook.active.iter_rows(min_row=2):
            assert left.data_type == "s"
            match.value = "no" if left.value.startswith("Acne") else "yes"
        workbook.save(path)
        arguments += ["--labels", path]
        TABLES["orders"][::-1].to_csv("orders.csv", index=False)
    assert pd.read_csv("joined/joined.csv")["orders_total"].tolist() == [3, 2, 1]
    assert json.loads((tmp_path / "joined/summary.json").read_text())["counts"]["open_pairs"] == 0
    assert "It is complete" in (tmp_path / "joined/report.html").read_text()
