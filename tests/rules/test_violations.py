"""Compare violation counts with a brute-force oracle that computes in exact fractions."""

import operator
import re
from datetime import date
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest
import torch

from holo.errors import InputError
from holo.rules import counting, violations
from holo.rules.parser import parse_rules
from holo.rules.predicates import (
    BinaryOperation,
    BlankPredicate,
    CellReference,
    MembershipPredicate,
    NumberLiteral,
    RegexPredicate,
    TextLiteral,
)
from holo.rules.violations import ViolationCounter, find_first_conflicts
from holo.table.table import Table
from holo.table.vocabulary import NULL_CODE, UNSEEN_CODE, build_vocabulary

WORDS = ["a", "b", "B", "é", "1", "1.0", "", " "]
NUMBERS = ["0", "0.1", "0.2", "0.3", "1", "1.0", "3", "-2", "n/a", "NaN", ""]
DATES = ["2020-01-01", "2020-01-02", "2020-02-01", "2021-06-30", "soon", ""]
VALUES_BY_COLUMN = {
    "g": ["x", "y", ""],
    "a": WORDS,
    "b": WORDS,
    "x": NUMBERS,
    "y": NUMBERS,
    "z": NUMBERS,
    "d": DATES,
}
COLUMN_TYPES = {
    "g": "text",
    "a": "text",
    "b": "text",
    "x": "number",
    "y": "number",
    "z": "number",
    "d": "date",
}
OPERATORS = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
OPERATORS |= {"<=": operator.le, ">=": operator.ge, "+": operator.add, "-": operator.sub}
OPERATORS |= {"*": operator.mul, "/": lambda left, right: left / right if right else None}

SYMMETRIC_RULES = [
    "a -> b",
    "g, x -> d",
    "g = 'x', a -> x",
    "x > 0, g is not blank -> a",
    "unique x",
    "unique g, a",
    "never t1.g = 'x' and t1.g = t2.g and t1.a != t2.a",
    "never t1.g = t2.g and t1.a != t2.a and t1.x != t2.x",
    "never " + " and ".join(f"t1.{name} != t2.{name}" for name in VALUES_BY_COLUMN),
    "never t1.x <= t2.y and t2.x <= t1.y",
]
OTHER_RULES = [
    "required a",
    "a is blank",
    "a in ('a', 'é', 1)",
    "a in ('1')",
    "x in ('1', 0.1, 'n/a')",
    "d not in ('2020-01-01', 'soon')",
    "a matches '[a-z]|1'",
    r"x not matches '\d'",
    "x >= 0.2",
    "never t1.a != 'a' and t1.b is blank",
    "never t1.x != 1",
    "never t1.a = 1",
    "never t1.a > 0.5",
    "never t1.x = '1.00'",
    "never t1.a != t1.b",
    "never t1.a = t2.x",
    "never t1.a < t1.b",
    "never t1.a >= 'a'",
    "never t1.d > '2020-01-01'",
    "never t1.d - '2020-01-01' >= 31",
    "never t1.z != t1.x + t1.y",
    "never t1.z = t1.x * t1.y",
    "never t1.x + t1.y - t1.z > 0",
    "never -t1.z <= t1.x / (t1.y + 0.2 - 0.3)",
    "never t1.a = t2.b",
    "never t1.x != t2.y and t2.g = 'x'",
    "never t1.g = 'x' and t2.a is blank",
    "never t1.g = 'x' and t1.a = t2.a and t1.b != t2.b",
    "never t1.a < t2.b",
    "never t1.g = t2.g and t1.x >= t2.y and t1.a != t2.a",
    "never t1.g = t2.g and t1.x > t2.x and t1.y < t2.y",
    "never t1.x <= t2.x and t1.d >= t2.d and t1.a != t2.a",
    "never t1.d - t2.d > 30 and t1.g = t2.g",
    "never t1.x + 0.2 = t2.y",
    "never t1.x + 0.2 != t2.y and t2.z * 3 <= t1.z",
    "never t1.g = t2.g and t1.x > t2.x and t1.y <= t2.y and t1.z >= t2.z",
    "never t1.x * t2.y > t1.z and t1.a != t2.a",
    "t1&t2&EQ(t1.g,t2.g)&LTE(t1.x,t2.x)&GT(t2.y,0)",
]


def parse_number(text, kind):
    try:
        return Fraction((date.fromisoformat(text) - date(1970, 1, 1)).days if kind == "date" else text)
    except ValueError:
        return None


def get_text(expression, pair):
    return (
        pair[expression.row][expression.column] if isinstance(expression, CellReference) else expression.text
    )


def is_non_blank(text):
    return isinstance(text, str) and text.strip() != ""


def evaluate_expression(expression, pair):
    if isinstance(expression, BinaryOperation):
        left, right = evaluate_expression(expression.left, pair), evaluate_expression(expression.right, pair)
        return None if None in (left, right) else OPERATORS[expression.operator](left, right)
    text = get_text(expression, pair)
    if not is_non_blank(text):
        return None
    return parse_number(
        text,
        "date"
        if isinstance(expression, TextLiteral)
        else COLUMN_TYPES.get(getattr(expression, "column", None)),
    )


def evaluate_comparison(left, relation, right, pair):
    sides = (left, right)
    if any(isinstance(side, BinaryOperation) for side in sides):
        values = [evaluate_expression(side, pair) for side in sides]
        return None not in values and OPERATORS[relation](*values)
    texts = [get_text(side, pair) for side in sides]
    if not all(is_non_blank(text) or text == UNSEEN_CODE for text in texts):
        return False
    if UNSEEN_CODE in texts:
        return relation == "!=" and all(isinstance(side, CellReference) for side in sides)
    column_types = {COLUMN_TYPES[side.column] for side in sides if isinstance(side, CellReference)}
    if column_types == {"text"} and not isinstance(right, NumberLiteral):
        return OPERATORS[relation](*texts)
    values = [parse_number(text, "date" if "date" in column_types else "number") for text in texts]
    if None in values:
        return relation in ("=", "!=") and OPERATORS[relation](*texts)
    return OPERATORS[relation](*values)


def evaluate_predicate(predicate, pair):
    if not isinstance(predicate, BlankPredicate | MembershipPredicate | RegexPredicate):
        return evaluate_comparison(predicate.left, predicate.operator, predicate.right, pair)
    text = get_text(predicate.cell, pair)
    if isinstance(predicate, BlankPredicate):
        return text != NULL_CODE and (is_non_blank(text) or text == UNSEEN_CODE) == predicate.is_negated
    if not is_non_blank(text):
        return False
    if isinstance(predicate, RegexPredicate):
        return bool(re.fullmatch(predicate.pattern, text)) != predicate.is_negated
    return (
        any(evaluate_comparison(predicate.cell, "=", literal, pair) for literal in predicate.values)
        != predicate.is_negated
    )


def count_by_brute_force(rule, probe, partners, is_symmetric):
    pairs = [(probe, partner) for partner in partners]
    if not is_symmetric:
        pairs += [(partner, probe) for partner in partners]
    return sum(
        all(evaluate_predicate(predicate, pair) for predicate in rule.predicates)
        for pair in pairs
        if rule.is_pairwise
    ) + (
        not rule.is_pairwise and all(evaluate_predicate(predicate, (probe,)) for predicate in rule.predicates)
    )


def encode_columns(columns, column_types=None):
    arrays = tuple(pa.array(cells, pa.large_string()) for cells in columns.values())
    return build_vocabulary(Table(tuple(columns), arrays), column_types)


def count_table_violations(line, columns, column_types=None):
    vocabulary, codes = encode_columns(columns, column_types)
    (rule,) = parse_rules(line, vocabulary.column_names).rules
    return (
        ViolationCounter(rule, vocabulary, torch.device("cpu"))
        .count_table_violations(torch.from_numpy(codes))
        .tolist()
    )


@pytest.fixture(scope="module")
def sample():
    """A vocabulary, 60 probes and 40 reference rows. Reference row i is excluded for probe i."""
    rng = np.random.default_rng(0)
    vocabulary, codes = encode_columns(
        {name: rng.choice(values, 100) for name, values in VALUES_BY_COLUMN.items()}, COLUMN_TYPES
    )
    codes[:20] = np.where(rng.random((20, len(VALUES_BY_COLUMN))) < 0.8, codes[60:80], codes[:20])
    for sentinel in (NULL_CODE, UNSEEN_CODE):
        codes[rng.random(codes.shape) < 0.06] = sentinel
    return vocabulary, codes[:60], codes[60:]


def count_sample_violations(line, sample, device="cpu"):
    vocabulary, probes, reference = sample
    excluded_rows = np.concatenate([reference, np.full((20, len(VALUES_BY_COLUMN)), NULL_CODE)])
    counter = ViolationCounter(parse_rules(line, vocabulary.column_names).rules[0], vocabulary, device)
    tensors = [
        torch.tensor(rows[:, counter.column_indices], device=device)
        for rows in (probes, reference, excluded_rows)
    ]
    counts = counter.count_violations(*tensors)
    assert counts.dtype == torch.int64
    return counts.tolist()


def compute_expected_counts(line, sample):
    vocabulary, *tables = sample
    (rule,) = parse_rules(line, vocabulary.column_names).rules
    probes, reference = (
        [
            {
                name: vocabulary.texts[code] if code >= 0 else code
                for name, code in zip(VALUES_BY_COLUMN, row, strict=True)
            }
            for row in rows
        ]
        for rows in tables
    )
    return [
        count_by_brute_force(rule, probe, reference[:index] + reference[index + 1 :], line in SYMMETRIC_RULES)
        for index, probe in enumerate(probes)
    ]


@pytest.mark.parametrize("line", SYMMETRIC_RULES + OTHER_RULES)
def test_dense_sorted_and_pairwise_counts_match_oracle(line, sample, monkeypatch):
    expected = compute_expected_counts(line, sample)
    assert any(expected)
    with torch.device("meta"):  # exposes any tensor that is made without a device
        assert count_sample_violations(line, sample) == expected
        monkeypatch.setattr(counting, "_MAX_DENSE_KEYS", 0)
        assert count_sample_violations(line, sample) == expected
        monkeypatch.setattr(violations, "MAX_ORDER_PREDICATES", -1)
        monkeypatch.setattr(counting, "_PAIR_BATCH_CELLS", 500)
        assert count_sample_violations(line, sample) == expected


@pytest.mark.parametrize(
    "line", [line for line in SYMMETRIC_RULES + OTHER_RULES if line in SYMMETRIC_RULES or "t2" in line]
)
def test_violating_pairs_and_first_conflicts_match_oracle(line, sample):
    vocabulary, _, codes = sample
    codes = codes[(codes != UNSEEN_CODE).all(1)]
    (rule,) = parse_rules(line, vocabulary.column_names).rules
    rows = [
        {
            name: vocabulary.texts[code] if code >= 0 else code
            for name, code in zip(VALUES_BY_COLUMN, row, strict=True)
        }
        for row in codes
    ]
    is_violation = np.array(
        [
            [left is not right and count_by_brute_force(rule, left, [right], True) for right in rows]
            for left in rows
        ],
        bool,
    )
    is_conflict, table = is_violation | is_violation.T, torch.tensor(codes)
    with torch.device("meta"):
        counter = ViolationCounter(rule, vocabulary, "cpu")
        pairs = counter.find_violating_pairs(counter.select_rule_columns(table))
        partners = find_first_conflicts(counter, table)
    assert (
        sorted(pairs.T.tolist())
        == np.argwhere(np.triu(is_conflict) if rule.is_symmetric else is_violation).tolist()
    )
    assert partners.tolist() == np.where(is_conflict.any(1), is_conflict.argmax(1), -1).tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_counts_match_cpu(sample):
    for line in SYMMETRIC_RULES + OTHER_RULES:
        assert count_sample_violations(line, sample, "cuda") == count_sample_violations(line, sample), line


@pytest.mark.parametrize("rows", [0, 1])
def test_pairwise_rules_have_no_violations_below_two_rows(rows):
    columns = {name: values[:rows] for name, values in VALUES_BY_COLUMN.items()}
    for line in SYMMETRIC_RULES + OTHER_RULES:
        counts = count_table_violations(line, columns, COLUMN_TYPES)
        assert len(counts) == rows
        assert "t2" not in line or not any(counts)


def test_count_violations_includes_identical_row_without_excluded_rows():
    vocabulary, codes = encode_columns({"id": ["a", "a", "b"]})
    counter = ViolationCounter(parse_rules("unique id", ["id"]).rules[0], vocabulary, "cpu")
    rows = torch.from_numpy(codes)
    assert counter.count_violations(rows, rows, None).tolist() == [2, 2, 1]
    assert counter.count_violations(rows, rows[:0], None).tolist() == [0, 0, 0]


def test_long_identifiers_stay_distinct():
    columns = {"id": ["9007199254740993001", "9007199254740993002", "9007199254740993002"]}
    assert count_table_violations("unique id", columns, {"id": "number"}) == [0, 1, 1]
    assert count_table_violations("id != 9007199254740993001", columns, {"id": "number"}) == [1, 0, 0]


def test_arithmetic_ignores_rounding_error_but_flags_one_cent():
    columns = {
        "price": ["19.99", "0.1", "33333333.33"],
        "qty": ["3"] * 3,
        "total": ["59.97", "0.3", "100000000"],
    }
    assert count_table_violations("never t1.total != t1.price * t1.qty", columns) == [0, 0, 1]


def test_pattern_matches_whole_cell_without_backtracking():
    assert count_table_violations("a matches '(a+)+'", {"a": ["a" * 5000 + "!", "aa", "aa\n"]}) == [1, 0, 1]


def test_ordering_on_ambiguous_dates_requires_format():
    columns = {"d": ["01/02/2020", "03/04/2020", "01/02/2020"]}
    assert count_table_violations("unique d", columns) == [1, 0, 1]
    for line in ("d < '2020-03-01'", "never t1.d - t2.d = 1"):
        with pytest.raises(InputError, match="--type d=date:%d/%m/%Y"):
            count_table_violations(line, columns)
    assert count_table_violations("d < '2020-03-01'", columns, {"d": "date:%d/%m/%Y"}) == [0, 1, 0]


def test_ordering_rejects_non_numeric_literal():
    with pytest.raises(InputError, match="'ten' is not a number"):
        count_table_violations("x < 'ten'", {"x": ["1", "2"]}, {"x": "number"})


def test_counter_rejects_unknown_column():
    with pytest.raises(InputError, match="Did you mean 'zips'"):
        ViolationCounter(
            parse_rules("unique zip", ["zip"]).rules[0], encode_columns({"zips": ["1"]})[0], "cpu"
        )


def test_large_table_is_counted_by_sorting_or_exceeds_comparison_limit():
    row_count = 30_000
    columns = {"x": np.arange(row_count).astype(str), "y": np.arange(row_count)[::-1].astype(str)}
    assert set(count_table_violations("never t1.x > t2.x and t1.y < t2.y", columns)) == {row_count - 1}
    with pytest.raises(InputError, match="comparisons of rows"):
        count_table_violations("never t1.x * t2.y > 5", columns)
