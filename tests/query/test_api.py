import json
import sqlite3
from collections import Counter
from contextlib import closing
from itertools import product

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from holo.cli.main import app
from holo.errors import InputError
from holo.io.dataframes import read_frame
from holo.progress import StageTracker
from holo.query.api import ProbabilisticTable, QuerySettings
from holo.query.sql import SelectQuery

POSTERIOR_COLUMNS = ["row", "column", "value", "probability"]
TOWNS = pd.DataFrame({"zip": list("1122"), "city": ["Rome", "Roma", "Oslo", "Oslo"]})


def make_probabilistic_table(frame, posterior_rows=(), rules=""):
    posterior, cells = (
        pd.DataFrame(posterior_rows, columns=POSTERIOR_COLUMNS),
        pd.DataFrame(columns=["row", "column", "observed"]),
    )
    return ProbabilisticTable(read_frame(frame).table, posterior, cells, rules, {}, np.zeros(0, int))


def make_settings(**overrides):
    return QuerySettings().with_overrides({f"query.{name}": value for name, value in overrides.items()})


def execute_query(uncertain_table, sql, **overrides):
    return uncertain_table.answer_query(sql, make_settings(**overrides), StageTracker())


@pytest.mark.parametrize(
    ("seed", "sql"),
    list(enumerate(["SELECT g, x FROM t WHERE x > 1", "SELECT g FROM t GROUP BY g HAVING sum(x) > 4"])),
)
def test_probabilities_equal_brute_force(seed, sql):
    rng, values = np.random.default_rng(seed), {"g": ["a", "b", "c"], "x": [1, 2, 3]}
    table = pd.DataFrame({name: rng.choice(pool, 5) for name, pool in values.items()})
    cells = [
        [
            (row, name, value, probability)
            for value, probability in zip(values[name], rng.dirichlet([2] * 3), strict=True)
        ]
        for row, name in ((0, "g"), (0, "x"), (2, "g"), (4, "x"))
    ]
    expected = Counter()
    for choice in product(*cells):
        world = table.to_dict("records")
        for row, name, value, _ in choice:
            world[row][name] = value
        with closing(sqlite3.connect(":memory:")) as database:
            database.execute("CREATE TABLE t (g, x)").executemany("INSERT INTO t VALUES (:g, :x)", world)
            expected.update(
                dict.fromkeys(database.execute(sql), np.prod([candidate[3] for candidate in choice]))
            )
    posterior_rows = [
        (row, name, str(value), probability) for cell in cells for row, name, value, probability in cell
    ]
    actual = {
        tuple(line[:-1]): line[-1]
        for line in execute_query(
            make_probabilistic_table(table, posterior_rows), sql, samples=600
        ).to_numpy()
    }
    assert actual.keys() <= expected.keys() and any(
        0.1 < probability < 0.9 for probability in expected.values()
    )
    assert {answer: actual.get(answer, 0) for answer in expected} == pytest.approx(expected, abs=0.06)


def test_intervals_have_nominal_coverage():
    rng, group_count, group_size = np.random.default_rng(0), 500, 8
    candidates = rng.integers(1000, size=(group_count * group_size, 2)) + np.array([0, 1000])
    probabilities = rng.uniform(0.2, 0.8, group_count * group_size)
    truth = (
        np.where(rng.random(len(probabilities)) < probabilities, *candidates.T)
        .reshape(group_count, group_size)
        .sum(1)
    )
    table = pd.DataFrame({"g": np.arange(len(probabilities)) // group_size, "x": candidates[:, 0]})
    sides = enumerate((probabilities, 1 - probabilities))
    posterior_rows = [
        (row, "x", str(candidates[row, index]), p) for index, side in sides for row, p in enumerate(side)
    ]
    result = execute_query(
        make_probabilistic_table(table, posterior_rows),
        "SELECT g, sum(x) AS total FROM t GROUP BY g ORDER BY g",
    )
    assert 0.86 <= ((result["total_low"] <= truth) & (truth <= result["total_high"])).mean() <= 0.94


def test_rules_correlate_cells_and_preserve_marginals():
    def sample_world_frequencies(posterior_rows, rules):
        tables = make_probabilistic_table(TOWNS, posterior_rows, rules).sample_frames(
            TOWNS, make_settings(samples=200)
        )
        return pd.Series([" ".join(table[:2].to_numpy().ravel()) for table in tables]).value_counts(
            normalize=True
        )

    tied_posterior = [(row, "city", value, 0.5) for row in (0, 1) for value in ("Rome", "Roma")]
    assert len(sample_world_frequencies(tied_posterior, "")) == 4
    expected_equal = {"1 Rome 1 Rome": 0.5, "1 Roma 1 Roma": 0.5}
    assert sample_world_frequencies(tied_posterior, "zip -> city").to_dict() == pytest.approx(
        expected_equal, abs=0.1
    )
    competing_posterior = [
        (0, "zip", "1", 0.7),
        (0, "zip", "2", 0.3),
        (0, "city", "Rome", 0.3),
        (0, "city", "Oslo", 0.7),
    ]
    expected_exclusive = {"2 Rome 1 Roma": 0.3, "1 Oslo 1 Roma": 0.7}
    assert sample_world_frequencies(competing_posterior, "zip -> city").to_dict() == pytest.approx(
        expected_exclusive, abs=0.1
    )


def test_unlisted_value_is_borrowed_or_null():
    uncertain_table = make_probabilistic_table(
        pd.DataFrame({"x": [900, 900, 7, 7]}), [(0, "x", "900", 0.01), (0, "x", None, 0.99)]
    )
    assert execute_query(uncertain_table, "SELECT sum(x) AS s FROM t", samples=20)["s"].tolist() == [921]
    assert execute_query(uncertain_table, "SELECT sum(x) AS s FROM t", samples=20, unlisted="blank")[
        "s"
    ].tolist() == [914]


def test_query_parses_types_and_preserves_order_and_names():
    table = pd.DataFrame(
        {
            "due on": ["2024-01-31", "2024-03-01", "", "2024-02-01"],
            'a"b': ["1.234,50 €", "2,00 €", "", "n/a"],
            "probability": ["007", "x", " ", "008"],
        }
    )
    sql = 'SELECT probability, month("due on") AS m, "a""b" FROM t ORDER BY m DESC'
    result = execute_query(make_probabilistic_table(table), sql)
    assert result.columns.tolist() == ["probability_2", "m", 'a"b', "probability"]
    assert result.fillna(-1).to_numpy().tolist() == [["x", 3, 2, 1], ["008", 2, -1, 1], ["007", 1, 1234.5, 1]]


def test_aggregate_columns_get_intervals():
    uncertain_table = make_probabilistic_table(TOWNS, [(1, "city", "Roma", 0.5), (1, "city", "Rome", 0.5)])
    nested = "WITH c AS (SELECT city, count(*) AS n FROM t GROUP BY city) SELECT * FROM c"
    result = execute_query(uncertain_table, nested, samples=30, certain=True)
    assert result[["city", "n_low", "n_high"]].to_numpy().tolist() == [["Oslo", 2, 2], ["Rome", 1, 2]]
    assert execute_query(uncertain_table, "SELECT count(*) FROM t GROUP BY city", samples=30)[
        "count(*)"
    ].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("sql", "expected_flags"),
    [
        ("SELECT g, geomean(x), wavg(x, x), list_sum([min(x)]) FROM t GROUP BY g", "0111"),
        ("SELECT g, list_sum([x]), [x + item FOR item IN [1, 2]][1] FROM t", "000"),
        ("SELECT * FROM (SELECT g, count(*) FROM t GROUP BY g)", "01"),
        ("SELECT n + 1, b FROM (SELECT g, sum(x) FROM t GROUP BY g) AS s(b, n) ORDER BY b LIMIT 3", "10"),
        ("WITH c(k, n) AS (SELECT g, avg(x) FROM t GROUP BY g) SELECT * FROM c JOIN t ON k = g", "0100"),
        ("WITH c AS (SELECT sum(x) AS g FROM t) SELECT t.g, c.g FROM t, c", "01"),
        ("SELECT g, (SELECT max(x) FROM t AS u WHERE u.g = t.g), x FROM t", "010"),
        ("SELECT g, x - (SELECT avg(x) FROM t) FROM t WHERE x IN (SELECT max(x) FROM t)", "01"),
        ("SELECT x FROM t WHERE EXISTS (SELECT 1 FROM t AS u WHERE u.x > t.x)", "0"),
        ("SELECT n, count(*) FROM (SELECT count(*) AS n FROM t GROUP BY g) GROUP BY n", "01"),
        ("SELECT g, x FROM t UNION ALL SELECT 'total', sum(x) FROM t", "01"),
        ("SELECT g, sum(x) AS s, s * 2, grouping(g) FROM t GROUP BY ROLLUP (g) HAVING s > 1", "0110"),
        ("SELECT rank() OVER (ORDER BY x) AS r, * FROM t QUALIFY r < 3", "100"),
        ("SELECT min(COLUMNS(*)) FROM t", "11"),
        ("FROM t PIVOT (sum(x) FOR g IN ('a', 'b'))", "11"),
        ("SELECT unnest(quantile_cont(x, [0.1, 0.9])), unnest([0.1, 0.9]) FROM t", "10"),
        ("SELECT * FROM (VALUES (1, 2)), range(2), (SELECT CASE WHEN true THEN max(x) END FROM t)", "0001"),
        ("SELECT DISTINCT g, s FROM (SELECT g, sum(x) AS s FROM t GROUP BY g) SEMI JOIN t USING (g)", "01"),
    ],
)
def test_aggregates_are_traced_through_subqueries_and_macros(sql, expected_flags):
    schema = pa.schema({"g": pa.string(), "x": pa.int64()})
    flags = SelectQuery(sql).find_aggregate_columns(schema, len(expected_flags))
    assert "".join(str(int(flag)) for flag in flags) == expected_flags


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT cty FROM t", '"city"'),
        ("SELEC 1", "syntax error"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("COPY t TO 'copy.csv'", "one SELECT"),
        ("SELECT * FROM 'towns.csv'", "disabled"),
        ("SELECT 'infinity'::DATE", "Cast it"),
        ("SELECT * FROM range(300)", "too many for 1 samples"),
    ],
)
def test_invalid_or_forbidden_query_raises_and_writes_nothing(sql, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("holo.query.sql.MAX_RESULT_CELLS", 500)
    TOWNS.to_csv("towns.csv")
    with pytest.raises(InputError, match=message):
        execute_query(make_probabilistic_table(TOWNS), sql)
    assert [path.name for path in tmp_path.iterdir()] == ["towns.csv"]


def test_query_command_reads_result_directory(tmp_path, monkeypatch):
    def run_query_command(*arguments, sql="SELECT city FROM t"):
        return CliRunner().invoke(app, ["query", ".", sql, "--samples", "50", *arguments])

    monkeypatch.chdir(tmp_path)
    assert "no result of holo clean" in run_query_command().stderr
    TOWNS.to_csv("cleaned.csv", index=False)
    pd.DataFrame([(1, "city", "Roma", 0.5), (1, "city", "=Rom", 0.5)], columns=POSTERIOR_COLUMNS).to_parquet(
        "posterior.parquet"
    )
    summary = {"command": "clean", "cleaned": "cleaned.csv", "counts": {"rows": 4}}
    for name, text in {
        "cells.csv": "row,column,observed",
        "rules.txt": "",
        "model.holo": "",
        "summary.json": json.dumps(summary),
    }.items():
        (tmp_path / name).write_text(text)
    assert run_query_command("--certain").stdout.split() == ["city", "probability", "Oslo", "1", "Rome", "1"]
    assert (
        run_query_command("--out", ".").exit_code == 0
        and "\n'=Rom,0." in (tmp_path / "answers.csv").read_text()
    )
    assert run_query_command("--out", ".", sql="SELECT list(zip ORDER BY zip) FROM t").exit_code == 0
    assert '"[1, 1, 2, 2]"' in (tmp_path / "answers.csv").read_text()
    assert run_query_command().stdout == run_query_command().stdout != run_query_command("--seed", "1").stdout
    TOWNS[1:].to_csv("cleaned.csv", index=False)
    assert "lost rows" in run_query_command().stderr


@pytest.mark.parametrize(
    ("sql", "expected_columns"),
    [
        ("SELECT count(*) FROM t", ""),
        ("SELECT t.CITY, count(*) AS n FROM t GROUP BY 1 ORDER BY n", "city"),
        ("WITH c AS (SELECT city FROM t WHERE zip > 1) SELECT city FROM c", "zip city"),
        ("SELECT city.upper() FROM t", "city"),
        ("SELECT count(*) FROM (SELECT DISTINCT * FROM t)", "zip city"),
        ("SELECT count(DISTINCT r) FROM t AS r", "zip city"),
        ("SELECT #2 FROM t", "zip city"),
        ("SELECT b FROM t AS r(a, b)", "zip city"),
        ("SELECT count(*) FROM t AS a NATURAL JOIN t AS b", "zip city"),
    ],
)
def test_find_referenced_columns_is_conservative(sql, expected_columns):
    assert list(SelectQuery(sql).find_referenced_columns(["zip", "city"])) == expected_columns.split()
