import os
import traceback
from pathlib import Path
from uuid import uuid4

import pyarrow.parquet as pq
import pytest
import sqlalchemy as sa
from typer.testing import CliRunner

from holo.cli.main import app
from holo.errors import InputError
from holo.io.sources import read_source


def execute_statements(url, *statements):
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        for statement in statements:
            result = connection.execute(sa.text(statement))
        return result.all() if result.returns_rows else None


def get_column_types(url, table):
    inspector = sa.inspect(sa.create_engine(url, poolclass=sa.NullPool))
    return [(column["name"], repr(column["type"])) for column in inspector.get_columns(table)]


@pytest.fixture
def postgres():
    url = os.environ.get("HOLO_TEST_POSTGRES") or pytest.skip("run under .ci/with-postgres")
    schema = f"test_{uuid4().hex}"
    execute_statements(url, f"CREATE SCHEMA {schema}")
    yield f"{url}?options=-csearch_path%3D{schema}"
    execute_statements(url, f"DROP SCHEMA {schema} CASCADE")


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, tmp_path):
    url = (
        f"sqlite:///{tmp_path}/shop.db" if request.param == "sqlite" else request.getfixturevalue("postgres")
    )
    execute_statements(
        url,
        'CREATE TABLE orders (id INT PRIMARY KEY, "the: %city" VARCHAR(8), price NUMERIC(6, 2), day DATE)',
        "INSERT INTO orders VALUES (2, NULL, 5, NULL), (1, 'Cicago', 1.5, '2021-03-04')",
    )
    return url


def test_write_table_applies_edits_and_keeps_column_types(url, read_cells, make_edits, tmp_path, monkeypatch):
    monkeypatch.setattr("holo.io.database._BATCH_ROWS", 1)
    source = read_source(url, table="orders")
    before = {
        "id": ["1", "2"],
        "the: %city": ["Cicago", ""],
        "price": ["1.5", "5"],
        "day": ["2021-03-04", ""],
    }
    assert read_cells(source) == before
    assert not source.get_storable_mask(make_edits((0, 2, "cheap"))).any()
    edits = make_edits((0, 1, "Chicago"), (0, 2, ""), (1, 2, "2.25"), (1, 3, "2022-01-02"))
    assert source.get_storable_mask(edits).all()
    source.check_new_table("new: 100%")
    source.write_table("new: 100%", edits)
    source.write_copy(tmp_path / "copy.parquet", edits)
    after = before | {
        "the: %city": ["Chicago", ""],
        "price": ["", "2.25"],
        "day": ["2021-03-04", "2022-01-02"],
    }
    assert (
        read_cells(read_source(url, table="new: 100%"))
        == read_cells(read_source(tmp_path / "copy.parquet"))
        == after
    )
    assert get_column_types(url, "new: 100%") == get_column_types(url, "orders")
    assert read_source(url, table="orders").sha256 == source.sha256
    for operation in (source.check_new_table, lambda name: source.write_table(name, edits)):
        with pytest.raises(InputError, match="exists"):
            operation("orders")


def test_query_result_is_written_to_new_table(url, read_cells, make_edits):
    source = read_source(url, query="""SELECT id, ':x' AS t FROM orders WHERE "the: %city" LIKE 'C%';""")
    source.write_table("part", make_edits((0, 0, "9")))
    assert read_cells(read_source(url, table="part")) == {"id": ["9"], "t": [":x"]}


def test_failed_write_is_rolled_back(url, make_edits):
    source = read_source(url, table="orders")
    with pytest.raises(InputError):
        source.write_table("broken", make_edits((0, 2, "cheap")))
    source.check_new_table("broken")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "order"}, "Did you mean 'orders'"),
        ({"query": "SELECT nothing FROM orders"}, "nothing"),
        ({"query": "DELETE FROM orders RETURNING id"}, "Check the URL and the table or query"),
        ({"table": "orders", "query": "SELECT 1"}, "Choose"),
    ],
)
def test_invalid_table_or_query_raises_and_keeps_data(url, options, message):
    with pytest.raises(InputError, match=message):
        read_source(url, **options)
    assert len(read_source(url).table) == 2


def test_missing_sqlite_file_is_not_created(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_source(f"sqlite:///{tmp_path}/missing.db", table="t")
    assert not list(tmp_path.iterdir())


def test_postgres_types_round_trip_exactly(postgres, make_edits, tmp_path):
    execute_statements(
        postgres,
        "CREATE TYPE mood AS ENUM ('sad', 'glad')",
        "CREATE TABLE t (c varchar(3), n numeric(4, 1), s smallint, m mood, z timestamptz, "
        "j jsonb, i interval, a int[], b bytea, u uuid, r int4range)",
        "INSERT INTO t VALUES ('x', 1, 1, 'sad', now(), 'null', '1 month', '{1}', 'x', "
        "gen_random_uuid(), '[1,2)'), ('y', 2, 2, NULL, NULL, '{\"k\": {}}', NULL, NULL, NULL, NULL, NULL)",
    )
    source = read_source(postgres, table="t")
    assert not source.get_storable_mask(
        make_edits((0, 0, "long"), (0, 1, "1.25"), (0, 2, "99999"), (0, 3, "mad"))
    ).any()
    assert (
        not read_source(postgres, query="TABLE t")
        .get_storable_mask(make_edits((0, 0, "long"), (0, 1, "1.25")))
        .any()
    )
    source.write_table("copy", make_edits((0, 3, "glad")))
    select_unedited = "SELECT CAST(ROW(c, n, s, z, j, i, a, b, u, r) AS text) FROM "
    assert execute_statements(postgres, select_unedited + "copy") == execute_statements(
        postgres, select_unedited + "t"
    )
    assert execute_statements(postgres, "SELECT m FROM copy") == [("glad",), (None,)]
    source.write_copy(tmp_path / "copy.parquet", make_edits())
    assert pq.read_table(tmp_path / "copy.parquet").num_rows == 2


def assert_error_omits_secret(secret, location):
    with pytest.raises(InputError) as error_info:
        read_source(location, table="t")
    assert secret not in "".join(traceback.format_exception(error_info.value))
    assert error_info.value.__context__ is None


def test_postgres_password_is_redacted(postgres):
    url, secret = sa.make_url(postgres), uuid4().hex
    in_query = url._replace(password=None).update_query_dict({"password": url.password})
    for location in (postgres, in_query.render_as_string(hide_password=False)):
        assert url.password not in read_source(location, query="SELECT 1").display_name
    assert_error_omits_secret(secret, url.set(password=secret).render_as_string(hide_password=False))


@pytest.mark.parametrize(
    "location",
    [
        "nosuchdb://me:hunter2@/shop",
        "nosuchdb://me@/shop?password=hunter2",
        "nosuchdb://me:x@hunter2@/shop",
        "nosuchdb://me:hunter2/shop",
        Path("nosuchdb://me:hunter2@/shop"),
    ],
)
def test_invalid_url_error_omits_password(location):
    assert_error_omits_secret("hunter2", location)


def test_sqlite_path_may_contain_url_special_characters(tmp_path, read_cells):
    execute_statements(f"sqlite:///{tmp_path}/plain.db", "CREATE TABLE t (n)", "INSERT INTO t VALUES (1)")
    path = (tmp_path / "plain.db").rename(tmp_path / "why? 100%25.db")
    assert read_cells(read_source(path)) == {"n": ["1"]}


@pytest.mark.parametrize("options", [{"table": "t"}, {"table": "v"}, {"query": "SELECT * FROM t"}])
def test_sqlite_copy_keeps_the_storage_class_of_any_column(tmp_path, make_edits, options):
    url = f"sqlite:///{tmp_path}/shop.db"
    execute_statements(
        url,
        "CREATE TABLE t (code ANY, city TEXT) STRICT",
        "INSERT INTO t VALUES ('007', 'Cicago'), (7, 'Ulm'), (1.0, 'Ulm')",
        "CREATE VIEW v AS SELECT * FROM t",
    )
    read_source(url, **options).write_table("copy", make_edits((0, 1, "Chicago")))
    assert execute_statements(url, "SELECT quote(code), city FROM copy") == [
        ("'007'", "Chicago"),
        ("7", "Ulm"),
        ("1.0", "Ulm"),
    ]


def test_postgres_values_that_python_lacks_are_read_and_copied(postgres, read_cells, make_edits, tmp_path):
    execute_statements(
        postgres,
        "CREATE TABLE t (d date, s timestamp, ip inet, z timetz, i interval, span interval, n numeric, "
        "j json, r daterange)",
        "INSERT INTO t VALUES "
        "('infinity', '20201-01-01', '10.0.0.1', '01:02+02', '1 mon', '-1 day 2 h', 'NaN', "
        "'{\"a\": 1.10}', '[2020-01-01,infinity)'), "
        "('2021-03-04', '2021-03-04 05:06', '10.0.0.0/8', NULL, '1 h', '-90 min', 1.5, NULL, NULL)",
    )
    source = read_source(postgres, table="t")
    expected = {
        "d": ["infinity", "2021-03-04"],
        "s": ["20201-01-01 00:00:00", "2021-03-04T05:06:00"],
        "ip": ["10.0.0.1", "10.0.0.0/8"],
        "z": ["01:02:00+02:00", ""],
        "i": ["1 mon", "3600"],
        "span": ["-79200", "-5400"],
        "n": ["", "1.5"],
        "j": ["", ""],
        "r": ["[2020-01-01,infinity)", ""],
    }
    assert read_cells(source) == expected
    edits = make_edits((0, 1, "2020-01-01"))
    assert source.get_storable_mask(edits).all()
    source.write_table("copy", edits)
    assert read_cells(read_source(postgres, table="copy")) == expected | {
        "s": ["2020-01-01", expected["s"][1]]
    }
    source.write_copy(tmp_path / "copy.parquet", edits)
    assert pq.read_table(tmp_path / "copy.parquet", columns=["d", "z", "i", "n", "j"]).to_pylist()[0] == {
        "d": "infinity",
        "z": "01:02:00+02",
        "i": "1 mon",
        "n": "NaN",
        "j": '{"a": 1.10}',
    }


@pytest.mark.parametrize("options", [{"table": "t"}, {"query": "TABLE t"}])
def test_postgres_decides_what_domains_enums_and_money_store(postgres, read_cells, make_edits, options):
    execute_statements(
        postgres,
        "CREATE TYPE mood AS ENUM ('sad', 'glad')",
        "CREATE DOMAIN zip AS varchar(5) NOT NULL CHECK (VALUE ~ '^[0-9]+$')",
        "CREATE DOMAIN quantity AS int CHECK (VALUE > 0)",
        "CREATE TABLE t (m mood, z zip, q quantity, price money, ip inet, c char(2))",
        "INSERT INTO t VALUES ('sad', '02108', 1, 1234.5, '10.0.0.1', 'MA')",
    )
    source = read_source(postgres, **options)
    invalid = [
        (0, "mad"),
        (1, "abc"),
        (1, "123456"),
        (1, ""),
        (2, "0"),
        (3, "cheap"),
        (3, "$1.005"),
        (4, "10.0.0.300"),
    ]
    assert not source.get_storable_mask(make_edits(*((0, *edit) for edit in invalid))).any()
    texts = ["glad", "02109", "2", "$2,000.00", "10.0.0.2", "IL"]
    edits = make_edits(*((0, column, text) for column, text in enumerate(texts)))
    assert source.get_storable_mask(edits).all()
    source.check_new_table("date")
    source.write_table("date", edits)
    assert [text for [text] in read_cells(read_source(postgres, table="date")).values()] == texts
    for name, message in [("mood", 'type "mood" already exists'), ("é" * 32, "63 bytes")]:
        with pytest.raises(InputError, match=message):
            source.check_new_table(name)


@pytest.mark.parametrize(
    ("type_name", "text"), [("date", "infinity"), ("interval", "1 mon"), ("timetz", "01:02:00+02")]
)
def test_join_copies_postgres_values_that_python_lacks(postgres, tmp_path, type_name, text):
    execute_statements(
        postgres,
        f"CREATE TABLE t (name text, x {type_name})",
        f"INSERT INTO t VALUES ('Ann', '{text}'), ('Ann', NULL)",
    )
    result = CliRunner().invoke(
        app, ["join", postgres, "--table", "t", "--on", "edit(name) <= 1", "--out", str(tmp_path)]
    )
    assert result.exit_code == 0, result.output
    [row] = pq.read_table(next(tmp_path.glob("*.parquet"))).to_pylist()
    assert any(str(value).startswith(text) for value in row.values())
