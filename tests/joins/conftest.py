import json
from math import inf, nan, sqrt

import numpy as np
import pyarrow as pa
import pytest
from rapidfuzz.distance import Levenshtein
from typer.testing import CliRunner

from holo.cli.main import app
from holo.joins.conditions import COMPARISON_OPERATORS
from holo.table.table import Table


def compute_score(measure, left_record, right_record, blanks_match):
    left_text, right_text = (
        " ".join(row[name] for name in operand.columns) if operand.columns else operand.literal
        for operand, row in ((measure.left, left_record), (measure.right, right_record))
    )
    if not blanks_match and not (left_text.strip() and right_text.strip()):
        return nan
    if measure.function.startswith("edit"):
        distance, max_length = (
            Levenshtein.distance(left_text, right_text),
            max(len(left_text), len(right_text), 1),
        )
        return distance if measure.is_distance else (max_length - distance) / max_length
    size = measure.ngram_size
    left_tokens, right_tokens = (
        {text[start : start + size] for start in range(max(len(text) - size + 1, 1))}
        if size
        else set(text.split() or [""])
        for text in (left_text, right_text)
    )
    return len(left_tokens & right_tokens) / (
        len(left_tokens | right_tokens)
        if measure.function == "jaccard"
        else sqrt(len(left_tokens) * len(right_tokens))
    )


@pytest.fixture(scope="session")
def brute_force_join():
    """A reference join of lists of records, by nested loops."""

    def join_records(left, right, condition, top=None, blanks_match=False):
        upper_triangle_only, pairs = right is None and top is None and condition.is_symmetric, []
        for left_row, left_record in enumerate(left):
            ranked = []
            for right_row, right_record in enumerate(left if right is None else right):
                if right is None and (
                    right_row == left_row or (upper_triangle_only and right_row < left_row)
                ):
                    continue
                scores = {
                    measure: compute_score(measure, left_record, right_record, blanks_match)
                    for measure in condition.measures
                }
                if any(
                    all(
                        COMPARISON_OPERATORS[predicate.comparator](
                            scores[predicate.measure], predicate.threshold
                        )
                        for predicate in clause
                    )
                    for clause in condition.clauses
                ):
                    rank = [
                        inf if score != score else score if measure.is_distance else -score
                        for measure, score in scores.items()
                    ]
                    ranked.append((rank if top else [], right_row))
            pairs += [(left_row, right_row) for _, right_row in sorted(ranked)[:top]]
        return pairs

    return join_records


@pytest.fixture(scope="session")
def make_records():
    """Generate records whose cells a and b are corrupted copies of a few texts, in several scripts."""
    alphabets = ["ab ", "abcdefghijklmnop  ", "жёлтый 東京😀é\u00a0", "a#'%\\_ "]

    def generate_records(count, seed, max_length=24):
        rng, stem_rng = np.random.default_rng([seed, count]), np.random.default_rng(seed)
        alphabet = list(alphabets[seed % len(alphabets)])
        sizes = [0, 1, 2, 3, *stem_rng.integers(4, max_length, 6)]
        stems = [list(stem_rng.choice(alphabet, size)) for size in sizes]

        def generate_text():
            word = stems[rng.integers(len(stems))].copy()
            for _ in range(rng.integers(4)):
                position = rng.integers(len(word) + 1)
                word[position : position + rng.integers(2)] = rng.choice(alphabet, rng.integers(2))
            return "".join(word)

        return [{"a": generate_text(), "b": generate_text()} for _ in range(count)]

    return generate_records


@pytest.fixture(scope="session")
def to_table():
    def convert_records(records):
        if records is None:
            return None
        return Table(
            ("a", "b"),
            tuple(pa.array([record[name] for record in records], pa.large_string()) for name in "ab"),
        )

    return convert_records


@pytest.fixture
def run_holo(tmp_path, monkeypatch):
    """Run the command in an empty directory. Return the summary, or the output if `expect_error`."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, expect_error=False):
        result = CliRunner().invoke(app, list(arguments))
        assert result.exit_code == 2 * expect_error, result.output
        return result.output if expect_error else json.loads((tmp_path / "out/summary.json").read_text())

    return run_command
