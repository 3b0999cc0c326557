from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holo.errors import InputError
from holo.rules.parser import parse_rules, read_rules
from holo.rules.rule import FunctionalDependency, RuleSet, build_dependency_rule

KEYWORDS = ["required", "unique", "learned", "off", "in", "Never", "not", "is", "and", "blank", "matches"]
COLUMN_NAMES = ["a", "b", "c", "e", "zip", "t1", "index", "offer", "x y", "net-pay (usd)", "no#", *KEYWORDS]


def parse_rule(line):
    (rule,) = parse_rules(line, COLUMN_NAMES).rules
    return rule


def assert_round_trip(rules, names=COLUMN_NAMES):
    assert all(len(line.splitlines()) == 1 for line in rules.to_lines())
    assert parse_rules("\n".join(rules.to_lines()), names) == rules


@pytest.mark.parametrize(
    "line",
    [
        "a, b -> c",
        "learned index, offer, t1 -> e",
        "a = 'it''s #1', b in (1, -2.5), zip -> c",
        "a is not blank -> c",
        'unique a, "x y"',
        'required "required"',
        r"zip matches '\d{5}'",
        "a not in ('x', e'tab\\there')",
        "never t1.a = t2.a and t1.b > t2.b and t1.c < t2.c",
        "never t1.a > 10 * (t1.b - (t1.c - -1)) / (2 * t1.e)",
        "never t1.a = 'shipped' and t1.b is blank",
        "off a, b -> c",
    ],
)
def test_canonical_lines_print_as_written(line):
    assert parse_rules(line, COLUMN_NAMES).to_lines() == [line]


@pytest.mark.parametrize(
    ("line", "canonical"),
    [
        ("t1&t2&EQ(t1.zip,t2.zip)&IQ(t1.a,t2.a)", "zip -> a"),
        ("t1&t2&IQ(t2.no#,t1.no#)&EQ(t1.x y, t2.x y)  # why", '"x y" -> "no#"'),
        ("t1&EQ(t1.a,\"x\")&IQ(t1.b,'y')", "never t1.a = 'x' and t1.b != 'y'"),
        ("t1&GTE(t1.net-pay (usd),-3)&LT(t1.a,t1.b)", 'never t1."net-pay (usd)" >= -3 and t1.a < t1.b'),
        ("t1&t2&LTE(t2.a,t1.b)&GT(t1.c,t2.c)", "never t1.b >= t2.a and t1.c > t2.c"),
        ("NEVER t1.a <> t2.a AND t2.in == t1.in", '"in" -> a'),
        ("never t2.a is blank", "required a"),
        ("never t1.b = t2.b and t2.a = 1 and t1.c != t2.c and 1 = t1.a", "a = 1, b -> c"),
        ("a >= 2020-01-31", "never t1.a < '2020-01-31'"),
        ("never -t1.a > ((1))", "never -1 * t1.a > 1"),
    ],
)
def test_equivalent_notations_parse_to_equal_rules(line, canonical):
    assert parse_rule(line) == parse_rule(canonical)
    assert parse_rule(line).text == canonical


@pytest.mark.parametrize(
    ("line", "dependency"),
    [
        ("b, a -> c", FunctionalDependency(("b", "a"), "c", False)),
        ("a = 'US', zip -> c", FunctionalDependency(("a", "zip"), "c", True)),
        ("t1&t2&EQ(t1.a,'US')&EQ(t1.a,t2.a)&IQ(t1.c,t2.c)", FunctionalDependency(("a",), "c", True)),
        ("never t1.a = 'US' and t1.b = t2.b and t1.c != t2.c", None),
        ("never t1.a = t2.b and t1.c != t2.c", None),
        ("never t1.a = t2.a and t1.b != t2.b and t1.c != t2.c", None),
        ("never t1.a != t2.a", None),
        ("unique a", None),
    ],
)
def test_rule_dependency_recognizes_functional_dependencies(line, dependency):
    assert parse_rule(line).dependency == dependency


def test_parse_rules_expands_column_lists_and_drops_duplicates():
    parsed = parse_rules(
        "# note\n\nlearned zip -> a, b\nrequired a, b\nrequired a\noff a -> b, c", COLUMN_NAMES
    )
    assert parsed.rules[:2] == (
        build_dependency_rule(["zip"], "a", True),
        build_dependency_rule(["zip"], "b", True),
    )
    assert [
        (rule.required_column, rule.is_pairwise, rule.is_learned, rule.columns) for rule in parsed.rules[1:]
    ] == [
        (None, True, True, ("zip", "b")),
        ("a", False, False, ("a",)),
        ("b", False, False, ("b",)),
    ]
    assert parsed.disabled_dependencies == (
        FunctionalDependency(("a",), "b", False),
        FunctionalDependency(("a",), "c", False),
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a -> zipp", "position 6: The table has no column 'zipp'. Did you mean 'zip'?"),
        ("t1&EQ(t1.ZIP,1)", "position 10: The table has no column 'ZIP'. Did you mean 'zip'?"),
        ("a ->", "position 5: The rule ends early. Expected a column."),
        ("x y -> a", "needs double quotes"),
        ("required -> a", "needs double quotes"),
        ("never a > 1", "t1.column"),
        ('a in ("x")', "single quotes"),
        ("a = 'x", "position 5: The quote is never closed"),
        ("a matches 'x)(y'", "position 11: The pattern is not valid"),
        (r"a matches '(x)\1'", "no back-references"),
        (r"a = e'\ud800'", "not valid"),
        (r"a = e'\xzz'", "not valid"),
        ("a > 1e999", "too large"),
        ("never 1 < 2", "Both sides are constants"),
        ("a, b -> a", "both sides of the arrow"),
        pytest.param("a" * 100_001, "at most 100,000", id="long"),
        pytest.param("never " + " and ".join(["t1.a > 1"] * 201), "at most 200", id="wide"),
        pytest.param("never t1.a > " + "-" * 5000 + "1", "at most 100.", id="deep"),
        pytest.param("never t1.a > " + "1 + " * 2000, "ends early", id="deep and unfinished"),
    ],
)
def test_syntax_error_reports_cause_line_and_position(line, message):
    with pytest.raises(InputError, match=r"^mine\.txt, line 2, position \d+: ") as error_info:
        parse_rules(f"a -> b\n{line}", COLUMN_NAMES, "mine.txt")
    assert message in str(error_info.value)


def test_parse_rules_accepts_rules_at_size_limits():
    assert_round_trip(parse_rules("never t1.a > " + " + ".join(["t2.b"] * 101), COLUMN_NAMES))
    assert parse_rule("never t1.a > " + "(" * 2000 + "1" + ")" * 2000).text == "never t1.a > 1"


def test_read_rules_accepts_bom_and_rejects_missing_or_binary_files(tmp_path):
    path = tmp_path / "rules.txt"
    with pytest.raises(InputError, match="Cannot read"):
        read_rules(path, COLUMN_NAMES)
    path.write_bytes(b"\xef\xbb\xbfa -> b\r\nunique c\r\n")
    assert read_rules(path, COLUMN_NAMES).to_lines() == ["a -> b", "unique c"]
    path.write_bytes(bytes(range(32)) * 9)
    with pytest.raises(InputError, match="binary"):
        read_rules(path, COLUMN_NAMES)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.text() | st.text("'\"#\\\n e.") | st.sampled_from(COLUMN_NAMES), min_size=2, unique=True))
def test_any_column_name_round_trips(names):
    rule = build_dependency_rule(names[1:], names[0], is_learned=True)
    assert_round_trip(RuleSet((rule,), (rule.dependency,)), names)


CELLS = st.sampled_from(["t1.a", "t2.a", "t1.b", "t2.b"])
EXPRESSIONS = st.recursive(
    CELLS | st.sampled_from(["1", "-2.5", "'x'"]),
    lambda operands: st.builds("({} {} -{})".format, operands, st.sampled_from("+-*/"), operands),
    max_leaves=4,
)
PREDICATES = st.builds(
    "{} {} {}".format, EXPRESSIONS, st.sampled_from(["=", "!=", "<", ">="]), CELLS
) | st.builds(
    "{} {}".format, CELLS, st.sampled_from(["is blank", "is not blank", "in (1)", "not matches 'x'"])
)
TOKENS = [*KEYWORDS, *"ae&,()=<-*1'\"\\#\n\0\ud800", "t1.", "t2.", "t1&", "EQ(", "->", "'x'"]


@settings(deadline=None, derandomize=True, database=None, max_examples=200)
@given(st.lists(PREDICATES, min_size=1, max_size=4))
def test_any_denial_constraint_round_trips(predicates):
    assert_round_trip(parse_rules(f"never {' and '.join(predicates)}", COLUMN_NAMES))


@settings(deadline=None, derandomize=True, database=None, max_examples=400)
@given(
    st.sampled_from(["", "never t1.a ", "t1&EQ(t1.a,", "a matches ", "a in (", "a -> "]),
    st.text() | st.lists(st.sampled_from(TOKENS)).map(" ".join),
)
def test_parse_rules_raises_only_input_error(prefix, suffix):
    with suppress(InputError):
        parse_rules(prefix + suffix, COLUMN_NAMES)


@pytest.mark.parametrize(
    ("typographic", "plain"),
    [
        ("a = ‘US’, b → c", "a = 'US', b -> c"),
        ("“x y” –> a  # “x y” isn’t a key", '"x y" -> a'),
        ("a in (‘O’Hare’, ’it's’, ‚b‘, 'c’)", "a in ('O’Hare', 'it''s', 'b', 'c')"),
        ("a = 'say “no” → ‘yes’'", "a == 'say “no” → ‘yes’'"),
        (
            "never t1.a ≥ −1 and t1.b ≠ t1.a × 2 ÷ 3 and t1.c ≤ 0",
            "never t1.a >= -1 and t1.b != t1.a * 2 / 3 and t1.c <= 0",
        ),
        ("\u200bjaccard(„x y“)\u00a0≥ 0.8 ⇒ a", 'jaccard("x y") >= 0.8 -> a'),
    ],
)
def test_parser_reads_typographic_quotes_and_operators(typographic, plain):
    assert parse_rules(typographic, COLUMN_NAMES) == parse_rules(plain, COLUMN_NAMES)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_read_rules_decodes_windows_encodings(encoding, tmp_path):
    (path := tmp_path / "rules.txt").write_bytes("a = ‘Zürich’, café -> b\r\n".encode(encoding))
    assert read_rules(path, ["a", "b", "café"]).to_lines() == ["a = 'Zürich', café -> b"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a REFERENCES p.id tolerate 1%", "a references p.id tolerate 1%"),
        ("(a, b) references p(x, y)", "a, b references p.x, p.y"),
        ("a, b references p.x, y", "a, b references p.x, p.y"),
        (
            """a, c = 1 references "p q".id where s = 'x' and t is blank""",
            """c = 1, a references "p q".id where s = 'x' and t is blank""",
        ),
        ("learned a, b > 0 -> c within 1 Days of e", "learned b > 0, a -> c within 1 day of e"),
        ("a -> c within 1.5 hours of e", None),
        ("EDIT(fold(a + b))<=1 and zip -> c", "edit(fold(a + b)) <= 1, zip -> c"),
        ('jaccard("net-pay (usd)", grams=3) >= 0.8, equal(fold(b)) -> c', None),
        ("At least 1 rows", "at least 1 row"),
    ],
)
def test_constraint_text_is_canonical_and_parses_back(text, expected):
    rule_set = parse_rules(text, COLUMN_NAMES)
    assert rule_set.to_lines() == [expected or text]
    assert parse_rules(expected or text, COLUMN_NAMES) == rule_set


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a, b references p.x", "2 columns on its left and 1"),
        ("a, b references p.x, q.y", "several tables"),
        ("a -> b within 3 of e", "a unit such as days"),
        ("a -> b within 3 days of a", "time column"),
        ("edit(a) -> b", "needs a bound"),
        ("jaccard(a) <= 0.5 -> b", "needs a bound"),
        ("edit(a, c) <= 1 -> b", "with itself"),
        ("edit(zap) <= 1 -> b", "no column 'zap'"),
        ("at least 1.5 rows", "whole number"),
    ],
)
def test_invalid_constraint_names_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_rules(text, COLUMN_NAMES)


def test_words_of_constraints_remain_valid_column_names():
    names = ["at", "least", "references", "within", "of", "where", "edit", "days"]
    lines = ["at, edit -> least within 2 days of of", "references references where.where", "within -> days"]
    assert sorted(parse_rules("\n".join(lines), names).to_lines()) == lines
