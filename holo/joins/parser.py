"""Parse, validate and format join conditions. The syntax is defined in grammar.lark."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from io import StringIO
from itertools import chain, product
from math import prod
from os import PathLike
from pathlib import Path

from lark import Lark, Token, Transformer, v_args
from lark.exceptions import UnexpectedInput, UnexpectedToken

from holo.errors import InputError, suggest_name
from holo.io.sources import check_input_file
from holo.io.text_file import read_text_file
from holo.joins.conditions import (
    MEASURE_FUNCTIONS,
    SET_FUNCTIONS,
    Clause,
    JoinCondition,
    JoinPredicate,
    Measure,
    Operand,
)
from holo.rules.predicates import format_column_name, quote_text, unquote_text

MAX_CLAUSES = 64  # in disjunctive normal form
MAX_CONDITION_LENGTH = 20_000  # characters
MAX_NGRAM_SIZE = 8
_EXAMPLE_CONDITION = "jaccard(name) >= 0.8 and edit(city, town) <= 1"


def load_condition(source: str | PathLike[str]) -> JoinCondition:
    """Parse `source`, which is the condition's text if it is a string, and a file if it is a path."""
    if not isinstance(source, PathLike):
        return parse_condition(str(source))
    check_input_file(path := Path(source))
    text = "\n".join(line.rstrip() for line in StringIO(read_text_file(path), newline=""))
    return parse_condition(text, f"The condition in {path}")


def parse_condition(text: str, origin: str = "The condition") -> JoinCondition:
    """Parse `text` into disjunctive normal form. `origin` is the subject of error messages."""
    if len(text) > MAX_CONDITION_LENGTH:
        raise InputError(f"{origin} has {len(text):,} characters. Use at most {MAX_CONDITION_LENGTH:,}.")
    text = text.removeprefix("\ufeff")
    try:
        return _get_parser().parse(text)  # type: ignore[return-value]
    except UnexpectedInput as error:
        is_truncated = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        excerpt = text[error.pos_in_stream or 0 :].partition("\n")[0][:20]
        problem = "ends early" if is_truncated else f"cannot be read at line {error.line}, from {excerpt!r}"
        raise InputError(
            f"{origin} {problem}. Write it like {_EXAMPLE_CONDITION}. A column name with spaces or "
            "punctuation needs double quotes, and a literal single quotes."
        ) from None
    except UnicodeError:
        raise InputError(f"{origin} has a malformed escape. Write a backslash as \\\\.") from None


def check_condition_columns(condition: JoinCondition, table_columns: Sequence[Sequence[str]]) -> None:
    """Raise if `condition` reads a column that is not in `table_columns`, the names of one table or two."""
    for measure in condition.measures:
        for side, operand, column_names in (
            ("left", measure.left, table_columns[0]),
            ("right", measure.right, table_columns[-1]),
        ):
            if operand.table:
                raise InputError(
                    f"{_format_operand(operand)} names a table, which only holo multijoin accepts. "
                    "Write the column alone, in double quotes if its name contains a dot."
                )
            for name in operand.columns:
                if name not in column_names:
                    table = f"The {side} table" if table_columns[1:] else "The table"
                    raise InputError(f"{table} has no column {name!r}. {suggest_name(name, column_names)}")


def format_condition(condition: JoinCondition) -> str:
    return " or ".join(map(format_clause, condition.clauses))


def format_clause(clause: Clause) -> str:
    return " and ".join(map(format_predicate, clause))


def format_predicate(predicate: JoinPredicate) -> str:
    text = format_measure(predicate.measure)
    if predicate == JoinPredicate.without_threshold(predicate.measure):
        return text
    if predicate == JoinPredicate.from_bound(predicate.measure, 0) and predicate.measure.is_distance:
        return "equal" + text.removeprefix("edit")
    return f"{text} {predicate.comparator} {str(predicate.threshold).removesuffix('.0')}"


def format_measure(measure: Measure) -> str:
    arguments = list(map(_format_operand, dict.fromkeys([measure.left, measure.right])))
    arguments += [f"grams={measure.ngram_size}"] if measure.ngram_size else []
    return f"{measure.function}({', '.join(arguments)})"


def _format_operand(operand: Operand) -> str:
    prefix = operand.table and f"{format_column_name(operand.table)}."
    text = " + ".join(prefix + format_column_name(name) for name in operand.columns)
    text = text or quote_text(operand.literal, "'")
    return f"fold({text})" if operand.is_folded else text


@cache
def _get_parser() -> Lark:
    return Lark.open("grammar.lark", rel_to=__file__, parser="lalr", transformer=_ConditionBuilder())


@v_args(inline=True)
class _ConditionBuilder(Transformer):
    """Lark callbacks. Each subexpression becomes a list of clauses in disjunctive normal form."""

    def build_condition(self, clauses: list[Clause]) -> JoinCondition:
        return JoinCondition(tuple(dict.fromkeys(clauses)))

    def build_disjunction(self, *subexpressions: list[Clause]) -> list[Clause]:
        _check_clause_count(sum(map(len, subexpressions)))
        return list(chain(*subexpressions))

    def build_conjunction(self, *subexpressions: list[Clause]) -> list[Clause]:
        _check_clause_count(prod(map(len, subexpressions)))
        return [tuple(dict.fromkeys(chain(*combination))) for combination in product(*subexpressions)]

    def build_predicate(
        self,
        name: Token,
        left: Operand,
        right: Operand | None,
        grams: Token | None,
        comparator: Token | None,
        threshold: Token | None,
    ) -> list[Clause]:
        function = name.lower()
        measure = _build_measure(function, left, right or left, grams)
        if function == "equal":
            if comparator:
                raise InputError("equal(...) takes no threshold. Leave it out, or use edit(...) <= N.")
            return [(JoinPredicate.from_bound(measure, 0),)]
        if comparator is None or threshold is None:
            return [(JoinPredicate.without_threshold(measure),)]
        if not measure.is_distance and float(threshold) > 1:
            raise InputError(
                f"{function}(...) lies between 0 and 1. Write a threshold like 0.8, not {threshold}."
            )
        return [(JoinPredicate(measure, comparator.replace("==", "="), min(float(threshold), 1e9)),)]

    def build_column_operand(self, *columns: tuple[str, str]) -> Operand:
        tables, names = zip(*columns, strict=True)
        if len(set(tables)) > 1:
            raise InputError(
                f"{' + '.join(names)} must concatenate columns of one table. Qualify each alike."
            )
        return Operand(names, table=tables[0])

    def build_column(self, first_name: str, second_name: str | None) -> tuple[str, str]:
        return ("", first_name) if second_name is None else (first_name, second_name)

    def parse_name(self, name: Token) -> str:
        return unquote_text(name) if name.type == "QUOTED_NAME" else str(name)

    def build_literal_operand(self, quoted: Token) -> Operand:
        return Operand(literal=unquote_text(quoted).encode(errors="replace").decode())

    def build_folded_operand(self, operand: Operand) -> Operand:
        return replace(operand, is_folded=True)


def _build_measure(function: str, left: Operand, right: Operand, grams: str | None) -> Measure:
    if function not in (function_names := (*MEASURE_FUNCTIONS, "equal")):
        raise InputError(f"There is no measure {function!r}. {suggest_name(function, function_names)}")
    if not left.columns and not right.columns:
        raise InputError(
            f"{function}(...) names no column. Single quotes denote a literal; use double quotes."
        )
    if grams is not None and function not in SET_FUNCTIONS:
        raise InputError(f"Only jaccard and cosine take grams. Leave it out of {function}(...).")
    if grams is not None and grams not in map(str, range(1, MAX_NGRAM_SIZE + 1)):
        raise InputError(f"grams must be a whole number from 1 to {MAX_NGRAM_SIZE}, not {grams}.")
    return Measure("edit" if function == "equal" else function, left, right, int(grams or 0))


def _check_clause_count(clause_count: int) -> None:
    if clause_count > MAX_CLAUSES:
        raise InputError(
            f"The condition has more than {MAX_CLAUSES} clauses in disjunctive normal form. "
            "Split it into several joins."
        )
