"""The syntax tree of a join condition: a disjunction of clauses, each a conjunction of predicates."""

import operator
from dataclasses import dataclass, replace
from math import ceil, floor, inf
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table

SET_FUNCTIONS = ("jaccard", "cosine")
MEASURE_FUNCTIONS = ("edit", "edit_similarity", *SET_FUNCTIONS)
COMPARISON_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}


@dataclass(frozen=True)
class Operand:
    """An argument of a measure: `columns` concatenated with spaces, or `literal` if there are no columns."""

    columns: tuple[str, ...] = ()
    literal: str = ""
    is_folded: bool = False  # normalize case, accents and punctuation
    table: str = ""  # the qualifier in `table.column`, which only a join of several tables accepts

    def extract_texts(self, table: Table) -> pa.Array:
        """Return the operand's value for each row of `table`."""
        columns = list(map(table.get_column, self.columns)) or [
            pa.repeat(pa.scalar(self.literal, TEXT_TYPE), len(table))
        ]
        texts = columns[0]
        if len(columns) > 1:
            texts = pc.utf8_trim(pc.binary_join_element_wise(*columns, pa.scalar(" ", TEXT_TYPE)), " ")
        return _fold_texts(texts) if self.is_folded else texts


@dataclass(frozen=True)
class Measure:
    """A distance or similarity `function` of an operand of the left row and one of the right row."""

    function: str
    left: Operand
    right: Operand
    ngram_size: int = 0  # for set functions, the size of character n-grams, or 0 for words

    @property
    def is_distance(self) -> bool:
        return self.function == "edit"


@dataclass(frozen=True)
class JoinPredicate:
    """The comparison `measure comparator threshold`."""

    measure: Measure
    comparator: str
    threshold: float

    @classmethod
    def from_bound(cls, measure: Measure, bound: float) -> Self:
        """Build the predicate that accepts `bound` and every better score."""
        return cls(measure, "<=" if measure.is_distance else ">=", bound)

    @classmethod
    def without_threshold(cls, measure: Measure) -> Self:
        """Build the predicate that accepts any distance, or any positive similarity."""
        return cls(measure, "<", inf) if measure.is_distance else cls(measure, ">", 0)

    def evaluate_scores(self, scores: np.ndarray) -> np.ndarray:
        return COMPARISON_OPERATORS[self.comparator](scores, self.threshold)

    @property
    def bound(self) -> float | None:
        """The largest distance or smallest similarity that can pass, or None if no index can prune pairs."""
        if not self.measure.is_distance:
            return self.threshold if "<" not in self.comparator and self.threshold > 0 else None
        if ">" in self.comparator or self.threshold == inf:
            return None
        return max(ceil(self.threshold) - 1 if self.comparator == "<" else floor(self.threshold), 0)

    @property
    def mirrored(self) -> Self:
        measure = self.measure
        return replace(self, measure=replace(measure, left=measure.right, right=measure.left))

    @property
    def is_equality(self) -> bool:
        return self.measure.is_distance and self.bound == 0

    @property
    def is_neighbor_search(self) -> bool:
        """Whether the predicate selects similar texts, as opposed to only equal or dissimilar ones."""
        if self.bound is None:
            return self == self.without_threshold(self.measure)
        return self.bound != (0 if self.measure.is_distance else 1)


Clause = tuple[JoinPredicate, ...]


@dataclass(frozen=True)
class JoinCondition:
    """A condition that holds if all predicates of at least one clause hold."""

    clauses: tuple[Clause, ...]

    @property
    def measures(self) -> list[Measure]:
        return list(dict.fromkeys(predicate.measure for clause in self.clauses for predicate in clause))

    @property
    def is_symmetric(self) -> bool:
        """Whether swapping the left and right row leaves the result unchanged."""
        return set(map(frozenset, self.clauses)) == set(map(frozenset, self.mirrored.clauses))

    @property
    def mirrored(self) -> "JoinCondition":
        return JoinCondition(
            tuple(tuple(predicate.mirrored for predicate in clause) for clause in self.clauses)
        )

    @property
    def is_selection(self) -> bool:
        return not any(measure.right.columns for measure in self.measures)


def _fold_texts(texts: pa.Array) -> pa.Array:
    """Remove case, accents, punctuation and extra spaces. Keep combining marks such as vowel signs."""
    lowercase = pc.utf8_lower(pc.utf8_normalize(texts, "NFKD"))
    unaccented = pc.utf8_normalize(pc.replace_substring_regex(lowercase, "[\u0300-\u036f]", ""), "NFC")
    return pc.utf8_trim(pc.replace_substring_regex(unaccented, r"[^\pL\pN\pM]+", " "), " ")
