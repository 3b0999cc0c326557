"""The syntax tree of a rule: expressions, predicates, and the quoting of names and texts.

`str(node)` gives the notation that follows `never` in a rules file.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

_UNQUOTED_NAME_PATTERN = re.compile(r"[^\W\d]\w*")
_KEYWORD_PATTERN = re.compile("and|blank|in|is|learned|matches|never|not|off|required|unique", re.IGNORECASE)
_ESCAPE_PATTERN = re.compile(r"\\(?:x..|u.{4}|U.{8}|[\\nrt])")
FLIPPED_OPERATORS = {"=": "=", "!=": "!=", "<": ">", ">": "<", "<=": ">=", ">=": "<="}
_NEGATED_OPERATORS = {"=": "!=", "!=": "=", "<": ">=", ">": "<=", "<=": ">", ">=": "<"}
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2}


@dataclass(frozen=True)
class CellReference:
    column: str
    row: int = 0  # 0 for t1, 1 for t2

    def __str__(self) -> str:
        return f"t{self.row + 1}.{format_column_name(self.column)}"


@dataclass(frozen=True)
class NumberLiteral:
    text: str  # a float would lose the last digits of a long identifier

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class TextLiteral:
    text: str

    def __str__(self) -> str:
        return quote_text(self.text, "'")


@dataclass(frozen=True)
class BinaryOperation:
    left: "Expression"
    operator: str
    right: "Expression"

    def __str__(self) -> str:
        precedence = _PRECEDENCE[self.operator]
        left, right = _format_operand(self.left, precedence), _format_operand(self.right, precedence + 1)
        return f"{left} {self.operator} {right}"


LiteralValue = NumberLiteral | TextLiteral
Expression = CellReference | LiteralValue | BinaryOperation


@dataclass(frozen=True)
class ComparisonPredicate:
    left: Expression
    operator: str
    right: Expression

    def __str__(self) -> str:
        return f"{self.left} {self.operator} {self.right}"

    @property
    def is_ordering(self) -> bool:
        return self.operator not in ("=", "!=")


@dataclass(frozen=True)
class BlankPredicate:
    cell: CellReference
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.cell} is {'not ' * self.is_negated}blank"


@dataclass(frozen=True)
class MembershipPredicate:
    cell: CellReference
    values: tuple[LiteralValue, ...]
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.cell} {'not ' * self.is_negated}in ({', '.join(map(str, self.values))})"


@dataclass(frozen=True)
class RegexPredicate:
    cell: CellReference
    pattern: str
    is_negated: bool = False

    def __str__(self) -> str:
        return f"{self.cell} {'not ' * self.is_negated}matches {TextLiteral(self.pattern)}"


Predicate = ComparisonPredicate | BlankPredicate | MembershipPredicate | RegexPredicate


def iterate_cell_references(node: Predicate | Expression) -> Iterator[CellReference]:
    match node:
        case CellReference():
            yield node
        case ComparisonPredicate() | BinaryOperation():
            yield from iterate_cell_references(node.left)
            yield from iterate_cell_references(node.right)
        case BlankPredicate() | MembershipPredicate() | RegexPredicate():
            yield node.cell


def collect_columns(predicates: Iterable[Predicate]) -> tuple[str, ...]:
    return tuple(
        dict.fromkeys(cell.column for predicate in predicates for cell in iterate_cell_references(predicate))
    )


def get_referenced_rows(node: Predicate | Expression) -> set[int]:
    """Return the rows that `node` reads: 0 for t1, 1 for t2."""
    return {cell.row for cell in iterate_cell_references(node)}


def negate_predicate(predicate: Predicate) -> Predicate:
    if isinstance(predicate, ComparisonPredicate):
        return replace(predicate, operator=_NEGATED_OPERATORS[predicate.operator])
    return replace(predicate, is_negated=not predicate.is_negated)


def normalize_operand_order(predicate: Predicate) -> Predicate:
    """Flip a comparison if necessary, so that t1 precedes t2 and both precede a constant."""
    if isinstance(predicate, ComparisonPredicate):
        left_rank, right_rank = (
            min(get_referenced_rows(side), default=2) for side in (predicate.left, predicate.right)
        )
        if left_rank > right_rank:
            return ComparisonPredicate(predicate.right, FLIPPED_OPERATORS[predicate.operator], predicate.left)
    return predicate


def swap_rows(predicate: Predicate) -> Predicate:
    """Return `predicate` with t1 and t2 exchanged."""
    if isinstance(predicate, ComparisonPredicate):
        return normalize_operand_order(
            ComparisonPredicate(
                _swap_expression_rows(predicate.left),
                predicate.operator,
                _swap_expression_rows(predicate.right),
            )
        )
    return replace(predicate, cell=CellReference(predicate.cell.column, 1 - predicate.cell.row))


def build_pair_comparison(column: str, operator: str) -> ComparisonPredicate:
    """Build `t1.column <operator> t2.column`."""
    return ComparisonPredicate(CellReference(column, 0), operator, CellReference(column, 1))


def _swap_expression_rows(expression: Expression) -> Expression:
    if isinstance(expression, BinaryOperation):
        return BinaryOperation(
            _swap_expression_rows(expression.left),
            expression.operator,
            _swap_expression_rows(expression.right),
        )
    return (
        CellReference(expression.column, 1 - expression.row)
        if isinstance(expression, CellReference)
        else expression
    )


def _format_operand(expression: Expression, precedence: int) -> str:
    needs_parentheses = (
        isinstance(expression, BinaryOperation) and _PRECEDENCE[expression.operator] < precedence
    )
    return f"({expression})" if needs_parentheses else str(expression)


def format_condition(condition: Predicate) -> str:
    """Return a test of one cell of t1 as it is written before `->`."""
    return str(condition).removeprefix("t1.")


def format_column_name(name: str) -> str:
    """Return `name` as written in a rule: in double quotes if it is a keyword or not an identifier."""
    return (
        name
        if _UNQUOTED_NAME_PATTERN.fullmatch(name) and not _KEYWORD_PATTERN.fullmatch(name)
        else quote_text(name, '"')
    )


def quote_text(text: str, quote: str) -> str:
    """Enclose `text` in `quote`, doubling that character inside.

    Backslashes are literal, which keeps regular expressions readable. A text with unprintable characters gets
    the prefix `e`, which enables backslash escapes.
    """
    doubled = text.replace(quote, quote * 2)
    if text.isprintable():
        return f"{quote}{doubled}{quote}"
    return f"e{quote}{''.join(map(_escape_character, doubled))}{quote}"


def unquote_text(quoted: str) -> str:
    """Invert `quote_text`. A malformed escape raises UnicodeError."""
    quote = quoted[-1]
    text = quoted.removeprefix("e")[1:-1].replace(quote * 2, quote)
    if quoted.startswith("e"):
        return _ESCAPE_PATTERN.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text)
    return text


def _escape_character(character: str) -> str:
    is_literal = character.isprintable() and character != "\\"
    return character if is_literal else character.encode("unicode_escape").decode()
