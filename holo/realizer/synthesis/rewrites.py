"""Learned rewrites: programs with conditions and probabilities, and their application to rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.realizer.hyperparameters import RealizerHyperparameters, RewriteHyperparameters
from holo.realizer.synthesis.enumeration import quote_text
from holo.realizer.synthesis.programs import Program, compute_text_shapes
from holo.table.dtypes import TEXT_TYPE
from holo.table.vocabulary import Vocabulary


@dataclass(frozen=True)
class EncodedTexts:
    """A dictionary-encoded column: row i has the text `dictionary[indices[i]]`."""

    dictionary: pa.Array
    indices: np.ndarray

    def apply_program(self, program: Program) -> "EncodedTexts":
        return EncodedTexts(program.transform_texts(self.dictionary), self.indices)

    def broadcast_to_rows(self, dictionary_values: np.ndarray | pa.Array) -> np.ndarray:
        return np.asarray(dictionary_values)[self.indices]

    @cached_property
    def row_texts(self) -> np.ndarray:
        return self.broadcast_to_rows(self.dictionary.to_numpy(zero_copy_only=False))

    @cached_property
    def shapes(self) -> "EncodedTexts":
        return EncodedTexts(compute_text_shapes(self.dictionary), self.indices)

    @cached_property
    def _index(self) -> pd.Index:
        return pd.Index(self.dictionary.to_numpy(zero_copy_only=False), object)

    def lookup_counts(self, counts: pd.Series) -> np.ndarray:
        indices = counts.index.get_indexer(self._index)
        return self.broadcast_to_rows(np.where(indices < 0, 0, counts.to_numpy()[indices]))


@dataclass(frozen=True)
class EncodedRows:
    """Observed rows, with the value counts of the training table."""

    vocabulary: Vocabulary
    codes: np.ndarray
    value_counts: np.ndarray  # by code
    params: RealizerHyperparameters
    _cache: dict[tuple[str, int], EncodedTexts | pd.Series] = field(default_factory=dict)

    def get_column_texts(self, column: int) -> EncodedTexts:
        if ("texts", column) not in self._cache:
            inverse, distinct_values = pd.factorize(self.codes[:, column])
            self._cache["texts", column] = EncodedTexts(
                pa.array(self.vocabulary.texts[distinct_values], TEXT_TYPE), inverse
            )
        return self._cache["texts", column]

    def get_column_counts(self, column: int, level: str = "values") -> pd.Series:
        """Return the training counts of the column's "values" or "shapes", indexed by text."""
        if (level, column) not in self._cache:
            codes = self.vocabulary.codes_by_column[column]
            codes = codes[codes < len(self.value_counts)]
            texts = self.vocabulary.texts[codes]
            names = (
                texts
                if level == "values"
                else compute_text_shapes(pa.array(texts, TEXT_TYPE)).to_numpy(zero_copy_only=False)
            )
            counts = pd.Series(self.value_counts[codes], pd.Index(names, object))
            counts = counts if level == "values" else counts.groupby(level=0).sum()
            self._cache[level, column] = counts.set_axis(counts.index.astype(object))
        return self._cache[level, column]


@dataclass(frozen=True)
class RewriteCondition:
    """A predicate on a cell and its row. Model files store `operator`, so each must keep its meaning."""

    operator: str
    column: int  # the cell's own, or another
    text: str = ""
    bound: float = 0
    digit_run_index: int = 0  # which run of digits is bounded, from 1; 0 for the number or date as a whole

    def evaluate_rows(
        self, encoded_rows: EncodedRows, input_texts: EncodedTexts, output_texts: EncodedTexts
    ) -> np.ndarray:
        """Return a [rows] mask, given each cell's text and the program's output for it."""
        params = encoded_rows.params.rewrites
        column, value_format = self.column, encoded_rows.vocabulary.formats[self.column]
        match self.operator:
            case "is":
                column_texts = encoded_rows.get_column_texts(column)
                return column_texts.broadcast_to_rows(pc.equal(column_texts.dictionary, self.text))
            case "repeats":
                return encoded_rows.get_column_texts(column).row_texts == input_texts.row_texts
            case "shaped":
                return input_texts.broadcast_to_rows(pc.equal(input_texts.shapes.dictionary, self.text))
            case "known":
                counts = encoded_rows.get_column_counts(column)
                return output_texts.lookup_counts(counts) >= params.min_frequency_ratio * np.maximum(
                    input_texts.lookup_counts(counts), 1
                )
            case "neater":
                counts = encoded_rows.get_column_counts(column, "shapes")
                min_counts = params.min_frequency_ratio * np.maximum(
                    input_texts.shapes.lookup_counts(counts), 1
                )
                return output_texts.shapes.lookup_counts(counts) >= min_counts
            case "valid":
                return output_texts.broadcast_to_rows(
                    np.isfinite(value_format.parse_values(output_texts.dictionary.fill_null("")))
                )
            case "below" | "above":
                numbers = self.parse_numbers(encoded_rows, input_texts)
                return numbers < self.bound if self.operator == "below" else numbers > self.bound
        raise ValueError(f"Unknown rewrite condition operator {self.operator!r}.")

    def parse_numbers(self, encoded_rows: EncodedRows, input_texts: EncodedTexts) -> np.ndarray:
        if not self.digit_run_index:
            return input_texts.broadcast_to_rows(
                encoded_rows.vocabulary.formats[self.column].parse_values(input_texts.dictionary)
            )
        pattern = f"^[^0-9]*(?:[0-9]+[^0-9]+){{{self.digit_run_index - 1}}}(?P<run>[0-9]{{1,15}})"
        runs = pc.extract_regex(input_texts.dictionary, pattern).flatten()[0]
        return input_texts.broadcast_to_rows(runs.cast(pa.float64()).to_numpy(zero_copy_only=False))

    def format_description(self, vocabulary: Vocabulary, own_column: int) -> str:
        name, value_format = vocabulary.column_names[self.column], vocabulary.formats[self.column]
        bound = (
            value_format.format_values(np.array([self.bound]))[0]
            if value_format.kind == "date"
            else f"{self.bound:g}"
        )
        subject = "it" if self.column == own_column else name
        digit_run_clause = f"its group of digits no. {self.digit_run_index} is {self.operator} {self.bound:g}"
        return {
            "is": f"{subject} is {quote_text(self.text) if self.text else 'blank'}",
            "repeats": f"it repeats {name}",
            "shaped": f"it looks like {quote_text(self.text)}, with A, a and 9 for any capitals, "
            "small letters and digits",
            "known": "the result is a more frequent value",
            "neater": "the result looks more like the column's other values",
            "valid": f"the result is a valid {value_format.kind}",
        }.get(self.operator, digit_run_clause if self.digit_run_index else f"it is {self.operator} {bound}")


@dataclass(frozen=True)
class RewriteHypothesis:
    """A program and conditions that explain some labelled errors."""

    program: Program | None  # None: the cell is wrong and its true value is unknown
    source_column: int  # the column whose text the program takes
    conditions: tuple[RewriteCondition, ...]
    probability: float


@dataclass(frozen=True)
class LearnedRewrite:
    """Mutually exclusive hypotheses for the same errors, in descending order of probability."""

    column: int
    hypotheses: tuple[RewriteHypothesis, ...]
    corruption_program: Program | None  # maps a correct text to a wrong one
    example_count: int  # labelled cells of this column that support it
    example: tuple[str, ...]  # an observed text and its label, possibly from another column
    error_rate: float = 0  # the expected fraction of the column's cells that it affects

    @property
    def probability(self) -> float:
        """The probability of an error in a cell to which all hypotheses apply."""
        return sum(hypothesis.probability for hypothesis in self.hypotheses)

    def format_description(self, vocabulary: Vocabulary) -> str:
        best_hypothesis = self.hypotheses[0]
        action = best_hypothesis.program.description if best_hypothesis.program else "flag it"
        source = f" of {vocabulary.column_names[best_hypothesis.source_column]}" * (
            best_hypothesis.source_column != self.column
        )
        condition_clause = " and ".join(
            condition.format_description(vocabulary, self.column) for condition in best_hypothesis.conditions
        )
        return action + source + f", where {condition_clause}" * bool(condition_clause)

    def format_evidence(self) -> str:
        cells = {0: "a checked cell of another column", 1: "1 checked cell"}
        example = f", such as {' → '.join(map(quote_text, self.example))}" * (len(self.example) == 2)
        return cells.get(self.example_count, f"{self.example_count} checked cells") + example

    def predict_corrections(self, encoded_rows: EncodedRows, input_texts: EncodedTexts) -> pd.DataFrame:
        """Return `row`, the likeliest true `text` or None, `p_text` and `p_error` for each affected row."""
        hypotheses_by_program = defaultdict(list)
        for hypothesis in self.hypotheses:
            hypotheses_by_program[hypothesis.program, hypothesis.source_column].append(hypothesis)
        program_probs, results = np.zeros((len(hypotheses_by_program), len(input_texts.indices))), []
        for probs, ((program, source), hypotheses) in zip(
            program_probs, hypotheses_by_program.items(), strict=True
        ):
            output_texts, is_changed = run_program(encoded_rows, self.column, input_texts, program, source)
            for hypothesis in hypotheses if is_changed.any() else ():
                is_satisfied = np.all(
                    [
                        condition.evaluate_rows(encoded_rows, input_texts, output_texts)
                        for condition in hypothesis.conditions
                    ],
                    0,
                )
                probs += hypothesis.probability * (is_changed & is_satisfied)
            results.append(output_texts.row_texts if program else np.full(len(is_changed), None))
        rows = np.flatnonzero(program_probs.any(0))
        program_probs, texts = program_probs[:, rows], np.stack([result[rows] for result in results])
        codes = pd.factorize(texts.flatten())[0].reshape(texts.shape)
        text_probs = np.stack([(program_probs * (codes == text_codes)).sum(0) for text_codes in codes]) * (
            codes >= 0
        )
        best_indices = text_probs.argmax(0), np.arange(len(rows))
        text = pd.Series(
            np.where(text_probs[best_indices] > 0, texts[best_indices], np.array(None)), dtype=object
        )
        p_error = program_probs.sum(0)
        return pd.DataFrame(
            {"row": rows, "text": text, "p_text": text_probs[best_indices], "p_error": p_error}
        )


def summarize_rewrites(rewrites: Sequence[LearnedRewrite], vocabulary: Vocabulary) -> pd.DataFrame:
    """Return a table that describes `rewrites`, in descending order of probability."""
    records = [
        (
            vocabulary.column_names[rewrite.column],
            rewrite.format_description(vocabulary),
            round(rewrite.probability, 3),
            rewrite.example_count,
            *(*rewrite.example, "")[:2],
            round(rewrite.error_rate, 5),
        )
        for rewrite in rewrites
    ]
    names = ["column", "rewrite", "probability", "examples", "observed", "label", "share"]
    table = pd.DataFrame(records, columns=names)
    return table.sort_values("probability", ascending=False, kind="stable", ignore_index=True)


def run_program(
    encoded_rows: EncodedRows, column: int, input_texts: EncodedTexts, program: Program | None, source: int
) -> tuple[EncodedTexts, np.ndarray]:
    """Return the program's output for each row, and a [rows] mask of the texts that it changes."""
    if program is None:
        return input_texts, input_texts.row_texts != ""
    output_texts = (input_texts if source == column else encoded_rows.get_column_texts(source)).apply_program(
        program
    )
    return output_texts, output_texts.broadcast_to_rows(output_texts.dictionary.is_valid()) & (
        output_texts.row_texts != input_texts.row_texts
    )


def apply_confident_corrections(
    input_texts: EncodedTexts, predictions: pd.DataFrame, params: RewriteHyperparameters
) -> EncodedTexts:
    """Return `input_texts` with the corrections whose `p_text` reaches `apply_threshold`."""
    confident, texts = (
        predictions[predictions["p_text"] >= params.apply_threshold],
        input_texts.row_texts.copy(),
    )
    texts[confident["row"]] = confident["text"].to_numpy(object)
    inverse, distinct_values = pd.factorize(texts)
    return EncodedTexts(pa.array(distinct_values, TEXT_TYPE), inverse)


def apply_rewrites(rewrites: Sequence[LearnedRewrite], encoded_rows: EncodedRows) -> pd.DataFrame:
    """Return one result of `predict_corrections` per cell, with its `column` and `rewrite` index.

    The rewrites of a column run in order, each on the confident corrections of the preceding ones.
    """
    params = encoded_rows.params.rewrites
    current_texts: dict[int, EncodedTexts] = {}
    parts = []
    for rewrite_index, rewrite in enumerate(rewrites):
        input_texts = current_texts.get(rewrite.column) or encoded_rows.get_column_texts(rewrite.column)
        predictions = rewrite.predict_corrections(encoded_rows, input_texts)
        if (predictions["p_text"] >= params.apply_threshold).any():
            current_texts[rewrite.column] = apply_confident_corrections(input_texts, predictions, params)
        parts.append(predictions.assign(column=rewrite.column, rewrite=rewrite_index))
    predictions = pd.concat(parts, ignore_index=True)
    # For each cell, keep the last confident rewrite, or else the one with the highest `p_error`.
    rank = np.where(
        predictions["p_text"] >= params.apply_threshold, 2 + predictions["rewrite"], predictions["p_error"]
    )
    return predictions.iloc[np.argsort(-rank, kind="stable")].drop_duplicates(["row", "column"])
