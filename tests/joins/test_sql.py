import os
from uuid import uuid4

import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa

from holo.joins.parser import parse_condition

SPECIAL_NAME = 'the: %"odd"'


@pytest.fixture(params=["sqlite", "postgres"])
def engine(request, tmp_path):
    if request.param == "sqlite":
        yield sa.create_engine(f"sqlite:///{tmp_path}/shop.db", poolclass=sa.NullPool)
        return
    url, schema = (
        os.environ.get("HOLO_TEST_POSTGRES") or pytest.skip("run under .ci/with-postgres"),
        uuid4().hex,
    )
    engine = sa.create_engine(f"{url}?options=-csearch_path%3Ds{schema}", poolclass=sa.NullPool)
    execute_statement(engine, sa.text(f"CREATE SCHEMA s{schema}"))
    yield engine
    execute_statement(engine, sa.text(f"DROP SCHEMA s{schema} CASCADE"))


def execute_statement(engine, statement):
    with engine.begin() as connection:
        connection.execute(statement)


def create_table(engine, name, records):
    """Insert `records` in reverse, so that only the key gives their order. Blanks in `a` become NULL."""
    columns = (
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("a", sa.Text),
        sa.Column("b", sa.String(60)),
    )
    table = sa.Table(name, sa.MetaData(), *columns)
    table.create(engine)
    rows = [{"id": index, "a": record["a"] or None, "b": record["b"]} for index, record in enumerate(records)]
    execute_statement(engine, table.insert().values(rows[::-1]))
    return engine.url.render_as_string(hide_password=False)


def read_joined_pairs():
    joined = pq.read_table("out/joined.parquet").to_pydict()
    assert joined["left_id"] == joined["left_row"]
    return list(zip(joined["left_row"], joined["right_row"], strict=True))


@pytest.mark.parametrize(
    ("seed", "on"),
    list(
        enumerate(
            [
                "edit(a) <= 2",
                "edit(a, b) <= 3",
                "edit(a) <= 1 and jaccard(b, grams=1) > 0.2 or equal(b)",
                "edit(a) <= 2 and equal(b) or edit(a, b) < 2",
            ]
        )
    ),
)
def test_database_join_equals_brute_force(seed, on, engine, run_holo, make_records, brute_force_join):
    left, right, condition = make_records(70, seed), make_records(60, seed), parse_condition(on)
    url, blanks_match = create_table(engine, "left", left), bool(seed % 2)
    create_table(engine, SPECIAL_NAME, right)
    arguments = "join", url, "--table", "left", "--on", on, "--set", f"blanks_match={blanks_match}"
    assert run_holo(*arguments)["plan"] == [{"by": "database"}]
    assert read_joined_pairs() == brute_force_join(left, None, condition, None, blanks_match) != []
    assert run_holo(*arguments, "--right-table", SPECIAL_NAME)["plan"] == [{"by": "database"}]
    assert read_joined_pairs() == brute_force_join(left, right, condition, None, blanks_match) != []
    assert set(sa.inspect(engine).get_table_names()) == {"left", SPECIAL_NAME}


def test_database_join_equals_in_memory_join(engine, run_holo):
    quoted_name = SPECIAL_NAME.replace('"', '""')
    name = quoted_name.replace(":", r"\:")
    execute_statement(
        engine, sa.text(f'CREATE TABLE t ("{name}" TEXT, n INT, price NUMERIC(6, 2), day DATE, code CHAR(4))')
    )
    values = (
        "('Chicago', 12, 1.5, '2021-03-04', 'a'), ('Cicago', 13, NULL, NULL, 'b'), (NULL, 99, 2, NULL, 'c')"
    )
    execute_statement(engine, sa.text(f"INSERT INTO t VALUES {values}"))
    url, results = engine.url.render_as_string(hide_password=False), []
    for in_database in True, False:
        summary = run_holo(
            "join", url, "--on", f'edit("{quoted_name}") <= 1', "--set", f"in_database={in_database}"
        )
        assert (summary["plan"] == [{"by": "database"}]) == in_database
        results.append(pq.read_table("out/joined.parquet").to_pylist())
    assert results[0] == results[1] != []
    assert not engine.url.password or engine.url.password not in str(summary)

    summary = run_holo(
        "join", url, "--on", "edit(n) <= 1"
    )  # holo formats numbers differently from the database
    assert summary["plan"] != [{"by": "database"}]
    assert summary["counts"]["pairs"] == 1
    assert "Did you mean 'day'" in run_holo("join", url, "--on", "edit(dai) <= 1", expect_error=True)
