import json
import subprocess
import sys

import pandas as pd
import pytest
from typer.testing import CliRunner

from holo.cli.main import app
from holo.errors import InputError
from holo.rules.api import check

TABLE = pd.DataFrame(
    {
        "id": ["a", "b", "c", "=1+1", "e", None, "g"],
        "zip": ["1", "1", "1", "1", "2", None, None],
        "city": ["Rome", "Rome", "Rom", "Rome", None, None, "Oslo"],
    }
)


def test_check_lists_violating_rows_with_key_count_and_partner():
    result = check(TABLE, ["zip -> city", "required city", "unique zip, city"], key="id")
    violations = result.violations[["row", "id", "violations", "exception", "partner_id"]].to_numpy().tolist()
    assert violations == [
        [0, "a", 1, False, "c"],
        [1, "b", 1, False, "c"],
        [2, "c", 3, True, "a"],
        [3, "=1+1", 1, False, "c"],
        [4, "e", 1, True, ""],  # the empty row after it is skipped
        [0, "a", 2, False, "b"],
        [1, "b", 2, True, "a"],
        [3, "=1+1", 2, True, "a"],
    ]
    assert result.violations.loc[2, ["values", "partner_values"]].tolist() == [
        "zip=1; city=Rom",
        "zip=1; city=Rome",
    ]
    assert result.rules[["violations", "rows", "exceptions"]].to_numpy().tolist() == [
        [3, 4, 1],
        [1, 1, 1],
        [3, 3, 2],
    ]
    assert not result


@pytest.mark.parametrize(
    ("rule", "tolerance", "passed"),
    [
        ("zip -> city", 0, False),
        ("zip -> city", 1, True),
        ("zip -> city", "17%", True),
        ("zip -> city tolerate 16.5 %", 5, False),
        ("learned zip -> city TOLERATE 1  # known", 0, True),
        ("never t1.zip > 1 tolerate 1", 0, True),
        ("city in ('Rome', 'Rom', 'Oslo')", 0, True),
    ],
)
def test_check_applies_tolerance_to_exceptions_and_ignores_blanks(rule, tolerance, passed):
    assert check(TABLE, rule, tolerance=tolerance).passed == passed


@pytest.mark.parametrize("tolerance", ["0.5", "101%", "1e3"])
def test_check_rejects_invalid_tolerance(tolerance):
    with pytest.raises(InputError, match="Give a number of rows"):
        check(TABLE, "zip -> city", tolerance=tolerance)
    with pytest.raises(InputError, match="line 1, position 22"):
        check(TABLE, f"zip -> city tolerate {tolerance}")


def test_check_accepts_keywords_and_output_names_as_column_names():
    table = TABLE.set_axis(["row", "tolerate", "rule"], axis=1)
    result = check(table, "tolerate -> rule tolerate 1", key="row")
    assert result.passed
    assert result.violations.iloc[2][["row", "key_row", "key_partner_row"]].tolist() == [2, "c", "a"]
    assert check(table[:0], "unique tolerate", key="row").counts["violating_rows"] == 0


@pytest.mark.parametrize("rules", ["", "# zip -> city", "off zip -> city", []])
def test_check_rejects_input_without_rules(rules):
    with pytest.raises(InputError, match="no rule to check"):
        check(TABLE, rules)


@pytest.mark.parametrize("table", [TABLE[:0], TABLE[5:6]])
def test_check_fails_table_without_rows_unless_rule_allows_it(table):
    result = check(table, "zip -> city", tolerance=5)
    assert result.rules[["rule", "passed"]].to_numpy().tolist() == [
        ["zip -> city", True],
        ["at least 1 row", False],
    ]
    assert check(table, ["zip -> city", "at least 0 rows"]).passed


def test_check_rejects_rule_on_column_that_reads_as_blank():
    table = pd.DataFrame({"tags": [[1], [1]], "zip": [1, 2]})
    assert check(table, "unique zip")
    with pytest.raises(InputError, match="'tags', which holo cannot read"):
        check(table, "unique tags")


def test_min_row_count_excludes_empty_rows_and_has_own_tolerance():
    result = check(TABLE, ["at least 6 rows", "at least 7 rows", "at least 8 rows tolerate 25%"], tolerance=9)
    assert result.rules[["exceptions", "passed"]].to_numpy().tolist() == [[0, True], [1, False], [2, True]]


@pytest.mark.parametrize(
    "rule", ["city = 'rome', zip -> id", "never t1.city = 'OSLO '", "city not in ('Paris', 'oslo')"]
)
def test_check_rejects_constant_that_occurs_only_in_another_case(rule):
    with pytest.raises(InputError, match=r"has only '(Rome|Oslo)'"):
        check(TABLE, rule)


def test_check_accepts_absent_constant_and_lists_case_variants_of_allowed_values():
    assert check(TABLE, ["never t1.city = 'Paris'", "never t1.city matches 'oslo'"]).passed
    assert check(TABLE, "city in ('Rome', 'Rom', 'oslo')").violations["row"].tolist() == [6]
    assert check(TABLE, "city not in ('oslo', 'Oslo')").violations["row"].tolist() == [6]


def test_check_command_sets_exit_code_without_importing_training_libraries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.to_csv("table.csv", index=False)
    (tmp_path / "rules.txt").write_text("zip -> city\n")
    arguments = ["check", "table.csv", "--rules", "rules.txt", "--key", "id"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "holo", *arguments], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "FAILED    zip -> city" in process.stdout
    assert not any(
        f" {name}\n" in process.stderr for name in ("pytorch_lightning", "sklearn", "scipy", "duckdb")
    )
    assert "\n3,'=1+1,zip -> city,1,false,2,c," in (tmp_path / "checked/violations.csv").read_text()
    assert CliRunner().invoke(app, [*arguments, "--tolerance", "1"]).exit_code == 0
    assert json.loads((tmp_path / "checked/summary.json").read_text())["rules"][0]["exceptions"] == 1
    assert CliRunner().invoke(app, [*arguments, "--key", "absent"]).exit_code == 2
