"""Parse rule texts and rules files. An error gives the line and position of the first problem."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import cache
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from lark import Lark, Token, Transformer, Tree, v_args
from lark.exceptions import UnexpectedInput, UnexpectedToken, VisitError

from holo.errors import InputError, suggest_name
from holo.io.text_file import read_text_file
from holo.rules.constraints import (
    Constraint,
    Duration,
    InclusionDependency,
    MatchingDependency,
    MinRowCount,
    TemporalDependency,
)
from holo.rules.predicates import (
    BinaryOperation,
    BlankPredicate,
    CellReference,
    ComparisonPredicate,
    Expression,
    LiteralValue,
    MembershipPredicate,
    NumberLiteral,
    Predicate,
    RegexPredicate,
    TextLiteral,
    build_pair_comparison,
    get_referenced_rows,
    negate_predicate,
    unquote_text,
)
from holo.rules.rule import FunctionalDependency, Rule, RuleSet, Tolerance, build_conditional_rule
from holo.table.strings import match_pattern

MAX_LINE_LENGTH = 100_000  # characters
MAX_PREDICATES = 200  # per rule
MAX_OPERATIONS = 100  # arithmetic operations per rule; also bounds the depth of recursion over a rule
_OPERATOR_ALIASES = {
    "<>": "!=",
    "==": "=",
    "EQ": "=",
    "IQ": "!=",
    "LT": "<",
    "GT": ">",
    "LTE": "<=",
    "GTE": ">=",
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
    "−": "-",
    "–": "-",
    "×": "*",
    "÷": "/",
}
# Text in straight quotes or a comment, which stays as it is, or in the quotes that word processors insert.
# Those use one character for the apostrophe and the closing quote, so a closing quote must end a word.
_QUOTED_TEXT_REGEX = re.compile(
    r"""(?<!\w)(?:e?'(?:[^']|'')*'(?!\w)|e?"(?:[^"]|"")*"(?!\w)"""
    r"""|['‘’‚](?P<single>.*?)['‘’](?=\s|[,)#&]|$)|["“”„](?P<double>.*?)["“”](?!\w))|#.*"""
)
# How syntax errors name the terminals of grammar.lark.
_TERMINAL_DESCRIPTIONS = {
    "$END": "the end of the line",
    "COMPARATOR": "a comparison such as =",
    "DATE": "a 'text' in single quotes",
    "FUNCTION": "EQ, IQ, LT, GT, LTE or GTE",
    "NAME": "a column",
    "NUMBER": "a number",
    "QUOTED_NAME": "a column",
    "RAW_NAME": "a column",
    "ROW": "a cell such as t1.column",
    "STRING": "a 'text' in single quotes",
    "_TUPLES": "'t1&'",
    "_ARROW": "'->'",
    "_AT_LEAST": "'at least'",
    "DIVIDE": "'/'",
    "MINUS": "'-'",
    "SIMILARITY": "a similarity such as edit(name) <= 1",
    "TIMES": "'*'",
    "TIME_UNIT": "a unit such as days",
}


RulesInput = str | PathLike[str] | Iterable[str | PathLike[str]] | None
PredicateFactory = Callable[[CellReference], Predicate]


def parse_constraint[Kind: Constraint](text: str, kind: type[Kind]) -> Kind:
    """Invert the property `text` of a constraint of the class `kind`."""
    (constraint,) = parse_rules(text, None).constraints
    if not isinstance(constraint, kind):
        raise InputError(f"Expected a {kind.__name__}, but found `{text}`.")
    return constraint


def load_rules(rules: RulesInput, column_names: Sequence[str] | None) -> RuleSet:
    """Load and merge `rules`. A path, or a string that ends in .txt, is a file; other strings are rules."""
    sources = [rules] if isinstance(rules, str | PathLike) else list(rules or [])
    rule_sets = [
        parse_rules(source, column_names, f"rules[{index}]" if len(sources) > 1 else "rules")
        if isinstance(source, str) and not re.fullmatch(r"[^#\n]+\.txt", source)
        else read_rules(Path(source), column_names)
        for index, source in enumerate(sources)
    ]
    return RuleSet.from_rule_sets(rule_sets)


def read_rules(path: str | Path, column_names: Sequence[str] | None) -> RuleSet:
    return parse_rules(read_rules_text(Path(path)), column_names, str(path))


def read_rules_text(path: Path) -> str:
    return read_text_file(path, f"the rules file {path}")


def parse_rules(text: str, column_names: Sequence[str] | None, origin: str = "rules") -> RuleSet:
    """Parse `text`, one rule per line, and drop repeated rules. `origin` names the text in errors.

    If `column_names` is None, any name is a column.
    """
    builder, rule_sets = RuleBuilder(column_names), []
    for line_number, line in enumerate(re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff")), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                rule_sets.append(_parse_line(line, builder))
            except RuleSyntaxError as error:
                raise InputError(
                    f"{origin}, line {line_number}, position {error.position}: {error}"
                ) from None
    return RuleSet.from_rule_sets(rule_sets)


class RuleSyntaxError(Exception):
    """An error in one line, at the 1-based character `position`."""

    def __init__(self, message: str, position: int | None = None) -> None:
        super().__init__(message)
        self.position = position or 1


class _Similarity(NamedTuple):
    text: str
    columns: tuple[str, ...]


class _Window(NamedTuple):
    time_column: str
    duration: Duration


_LeftSide = Sequence[str | Predicate | _Similarity]


@v_args(inline=True)
class RuleBuilder(Transformer):
    """Converts the parse tree of one line to a `RuleSet`. Each method is an alias in grammar.lark."""

    def __init__(self, column_names: Sequence[str] | None) -> None:
        super().__init__(visit_tokens=False)
        self._column_names = None if column_names is None else dict.fromkeys(column_names)

    def build_rule_set(
        self, learned: Token | None, rules: Sequence[Rule | Constraint], tolerance: Tolerance | None
    ) -> RuleSet:
        marked_rules = tuple(replace(rule, is_learned=learned is not None) for rule in rules)
        return RuleSet(
            tuple(rule for rule in marked_rules if isinstance(rule, Rule)),
            tolerances=dict.fromkeys(marked_rules, tolerance) if tolerance else {},
            constraints=tuple(rule for rule in marked_rules if not isinstance(rule, Rule)),
        )

    def build_tolerance(self, amount: Token, percent: Token | None) -> Tolerance:
        try:
            return Tolerance.from_text(amount + (percent or ""))
        except InputError as error:
            raise RuleSyntaxError(str(error), amount.column) from None

    def build_disabled_dependencies(self, determinant: Sequence[str], dependents: Sequence[str]) -> RuleSet:
        return RuleSet(
            disabled_dependencies=tuple(
                FunctionalDependency(tuple(determinant), dependent) for dependent in dependents
            )
        )

    def build_dependencies(
        self, left_side: _LeftSide, dependents: Sequence[str], window: _Window | None
    ) -> Sequence[Rule | Constraint]:
        determinant, conditions, similarities = _split_left_side(left_side)
        _check_predicate_count(len(left_side) + len(conditions) + 1)
        if repeated_columns := [name for name in dependents if name in determinant]:
            raise RuleSyntaxError(
                f"{repeated_columns[0]!r} is on both sides of the arrow. Remove it from one."
            )
        if window and similarities:
            raise RuleSyntaxError("A rule cannot have both a similarity and `within`. Remove one of them.")
        if window and window.time_column in (*determinant, *dependents):
            raise RuleSyntaxError(f"{window.time_column!r} is the time column. Remove it from around `->`.")
        if window:
            return [TemporalDependency(determinant, name, *window, conditions) for name in dependents]
        if similarities:
            texts = tuple(similarity.text for similarity in similarities)
            columns = tuple(dict.fromkeys(name for similarity in similarities for name in similarity.columns))
            return [MatchingDependency(texts, columns, determinant, name, conditions) for name in dependents]
        return [build_conditional_rule(conditions, determinant, dependent) for dependent in dependents]

    def build_window(self, amount: Token, unit: Token, time_column: str) -> _Window:
        if not re.fullmatch(r"[0-9]{0,15}(\.[0-9]{0,15})?", amount):
            raise RuleSyntaxError("Write the duration with up to 15 digits and no exponent.", amount.column)
        return _Window(time_column, Duration(Decimal(amount), unit.lower().removesuffix("s")))

    def build_similarity(
        self, measure: Token, comparator: Token | None, threshold: Token | None
    ) -> _Similarity:
        from holo.rules.similarity import parse_similarity  # loads SciPy

        bound = f" {_OPERATOR_ALIASES.get(comparator, comparator)} {threshold}" if comparator else ""
        try:
            text, columns = parse_similarity(measure + bound)
        except InputError as error:
            raise RuleSyntaxError(str(error), measure.column) from None
        return _Similarity(text, tuple(self._check_column(name, measure.column) for name in columns))

    def build_inclusion(
        self,
        left_side: _LeftSide,
        target: tuple[str, tuple[str, ...]],
        parent_conditions: Sequence[Predicate] | None,
    ) -> list[Constraint]:
        (key_columns, conditions, similarities), (parent, parent_columns) = (
            _split_left_side(left_side),
            target,
        )
        _check_predicate_count(len(left_side) + len(parent_conditions or ()))
        if similarities:
            raise RuleSyntaxError("`references` compares exact values. Remove the similarity.")
        if len(key_columns) != len(parent_columns):
            raise RuleSyntaxError(
                f"`references` has {len(key_columns)} columns on its left and {len(parent_columns)} on its "
                "right. Name equally many, as in: order_id, line references lines.order_id, lines.number"
            )
        return [
            InclusionDependency(
                key_columns, parent, parent_columns, conditions, tuple(parent_conditions or ())
            )
        ]

    def build_parent_columns(self, parent: str, *columns: str | Sequence[str]) -> tuple[str, tuple[str, ...]]:
        """Each of `columns` is a name, or a table and a name."""
        if any(not isinstance(column, str) and column[0] != parent for column in columns):
            raise RuleSyntaxError("`references` names several tables. Write one rule for each.")
        return parent, tuple(column if isinstance(column, str) else column[1] for column in columns)

    def build_min_row_count(self, count: Token) -> list[Constraint]:
        if not re.fullmatch(r"[0-9]{1,15}", count):
            raise RuleSyntaxError("The row count must be a whole number, such as 1000.", count.column)
        return [MinRowCount(int(count))]

    def build_assertion(self, condition: Predicate) -> list[Rule]:
        return self.build_denial(negate_predicate(condition))

    def build_unique(self, columns: Sequence[str]) -> list[Rule]:
        return self.build_denial(*(build_pair_comparison(column, "=") for column in columns))

    def build_required(self, columns: Sequence[str]) -> list[Rule]:
        return [Rule((BlankPredicate(CellReference(column)),)) for column in columns]

    def build_denial(self, *predicates: Predicate) -> list[Rule]:
        _check_predicate_count(len(predicates))
        return [Rule(predicates)]

    def collect_parts[Part](self, *parts: Part) -> Sequence[Part]:
        return parts

    def collect_columns(self, *column_names: str) -> Sequence[str]:
        return list(dict.fromkeys(column_names))

    def parse_name(self, token: Token) -> str:
        return _unquote_token(token) if token.type == "QUOTED_NAME" else str(token)

    def resolve_column(self, token: Token) -> str:
        return self._check_column(self.parse_name(token), token.column)

    def _check_column(self, name: str, position: int | None) -> str:
        if self._column_names is not None and name not in self._column_names:
            hint = suggest_name(name[:200], self._column_names)
            raise RuleSyntaxError(f"The table has no column {name[:200]!r}. {hint}", position)
        return name

    def build_column_comparison(self, column: str, operator: Token, literal: LiteralValue) -> Predicate:
        return self.build_comparison(CellReference(column), operator, literal)

    def build_column_test(self, column: str, factory: PredicateFactory) -> Predicate:
        return factory(CellReference(column))

    def build_cell_test(self, cell: CellReference, factory: PredicateFactory) -> Predicate:
        return factory(cell)

    def build_call(self, function: Token, left: Expression, right: Expression) -> Predicate:
        return self.build_comparison(left, function, right)

    def build_comparison(self, left: Expression, operator: Token, right: Expression) -> Predicate:
        comparison = ComparisonPredicate(left, _OPERATOR_ALIASES.get(operator, str(operator)), right)
        if not get_referenced_rows(comparison):
            raise RuleSyntaxError("Both sides are constants. Name a column, as in t1.price.", operator.column)
        return comparison

    def build_blank_test(self, negation: Token | None) -> PredicateFactory:
        return lambda cell: BlankPredicate(cell, negation is not None)

    def build_membership_test(self, negation: Token | None, *values: LiteralValue) -> PredicateFactory:
        return lambda cell: MembershipPredicate(cell, values, negation is not None)

    def build_regex_test(self, negation: Token | None, token: Token) -> PredicateFactory:
        pattern = _parse_pattern(token)
        return lambda cell: RegexPredicate(cell, pattern, negation is not None)

    def build_operation(self, left: Expression, operator: Token, right: Expression) -> Expression:
        return BinaryOperation(left, _OPERATOR_ALIASES.get(operator, str(operator)), right)

    def build_negation(self, _minus: Token, operand: Expression) -> Expression:
        if isinstance(operand, NumberLiteral):
            return NumberLiteral(f"-{operand}".removeprefix("--"))
        return BinaryOperation(NumberLiteral("-1"), "*", operand)

    def build_cell(self, row: Token, column: str) -> CellReference:
        return CellReference(column, int(row[1]) - 1)

    def build_number(self, token: Token) -> NumberLiteral:
        if math.isinf(float(token)):
            raise RuleSyntaxError(
                "The number is too large. Put it in single quotes if it is text.", token.column
            )
        return NumberLiteral(str(token))

    def build_text(self, token: Token) -> TextLiteral:
        return TextLiteral(str(token) if token.type == "DATE" else _unquote_token(token))


def _split_left_side(
    left_side: _LeftSide,
) -> tuple[tuple[str, ...], tuple[Predicate, ...], tuple[_Similarity, ...]]:
    """Return the columns, the conditions and the similarities."""
    return (
        tuple(part for part in left_side if isinstance(part, str)),
        tuple(part for part in left_side if not isinstance(part, str | _Similarity)),
        tuple(part for part in left_side if isinstance(part, _Similarity)),
    )


def _straighten_quotes(line: str) -> str:
    """Replace the typographic quotes around names and texts. Those inside them belong to the value."""

    def requote_text(match: re.Match[str]) -> str:
        if match.lastgroup is None:
            return match[0]
        quote = "'" if match.lastgroup == "single" else '"'
        return quote + re.sub(f"{quote}{{1,2}}", quote * 2, match[match.lastgroup]) + quote

    return line if line.isascii() else _QUOTED_TEXT_REGEX.sub(requote_text, line)


def _check_predicate_count(predicate_count: int) -> None:
    if predicate_count > MAX_PREDICATES:
        raise RuleSyntaxError(f"The rule has {predicate_count} predicates. Use at most {MAX_PREDICATES}.")


def _parse_pattern(token: Token) -> str:
    pattern, sample = _unquote_token(token), pa.array([""])
    try:
        pc.match_substring_regex(sample, pattern)  # `a)(b` compiles once match_pattern wraps it
        match_pattern(sample, pattern)
    except pa.ArrowInvalid as error:
        reason = str(error).removeprefix("Invalid regular expression: ")[:200]
        advice = "Use RE2 syntax, which has no look-around and no back-references."
        raise RuleSyntaxError(f"The pattern is not valid ({reason}). {advice}", token.column) from None
    return pattern


def _unquote_token(token: Token) -> str:
    try:
        return unquote_text(token).encode().decode()  # rejects lone surrogates, which Arrow cannot store
    except UnicodeError:
        message = r"The quoted text has a character that is not valid. Write escapes like \n or \u00e9."
        raise RuleSyntaxError(message, token.column) from None


@cache
def _get_parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr")


def _parse_line(line: str, builder: RuleBuilder) -> RuleSet:
    if len(line) > MAX_LINE_LENGTH:
        raise RuleSyntaxError(f"The line has {len(line):,} characters. Use at most {MAX_LINE_LENGTH:,}.")
    try:
        tree = _get_parser().parse(line := _straighten_quotes(line))
        if _count_operations(tree) > MAX_OPERATIONS:
            raise RuleSyntaxError(
                f"The rule has too many arithmetic operations. Use at most {MAX_OPERATIONS}."
            )
        return builder.transform(tree)
    except UnexpectedInput as error:
        raise _build_syntax_error(line, error) from None
    except VisitError as error:
        raise error.orig_exc from None


def _count_operations(tree: Tree) -> int:
    """Count arithmetic operations. A number's sign is excluded, so printing a rule never adds any."""
    return sum(
        node.data == "build_operation"
        or (node.data == "build_negation" and node.children[1].data != "build_number")
        for node in tree.iter_subtrees()
    )


def _build_syntax_error(line: str, error: UnexpectedInput) -> RuleSyntaxError:
    is_at_end = isinstance(error, UnexpectedToken) and error.token.type == "$END"
    position = len(line.rstrip()) + 1 if is_at_end else error.column
    remainder = line[position - 1 :]
    if remainder.startswith(("'", '"')) and remainder.count(remainder[0]) == 1:
        return RuleSyntaxError(f"The quote is never closed. Add {remainder[0]} at its end.", position)
    descriptions = sorted(set(map(_describe_terminal, error.interactive_parser.accepts())))
    expected = f"{', '.join(descriptions[:-1])} or {descriptions[-1]}".removeprefix(" or ")
    if is_at_end:
        return RuleSyntaxError(f"The rule ends early. Expected {expected}.", position)
    advice = "A column name with spaces or punctuation, or one that is a keyword, needs double quotes."
    return RuleSyntaxError(f"Expected {expected}, but found {remainder[:20]!r}. {advice}", position)


def _describe_terminal(name: str) -> str:
    return _TERMINAL_DESCRIPTIONS.get(name) or repr(_get_parser().get_terminal(name).pattern.value)
