from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from holo.io.dataframes import read_frame
from holo.rules.parser import parse_rules
from holo.rules.violations import ViolationCounter
from holo.table.vocabulary import Vocabulary, build_vocabulary


@dataclass
class RepairProblem:
    vocabulary: Vocabulary
    table: torch.Tensor
    counters: list[ViolationCounter]
    blanks: torch.Tensor

    def count_violations(self, table):
        return sum(
            int(counter.count_table_violations(table).sum()) // (1 + counter.rule.is_pairwise)
            for counter in self.counters
        )


@pytest.fixture(scope="session")
def build_problem():
    """Encode a table with its rules. An integer `table` seeds a random one with columns a, b and c."""

    def encode_problem(table, rules, row_count=9):
        if isinstance(table, int):
            cells = np.random.default_rng(table).choice(
                ["1", "2", "3", ""], (row_count, 3), p=[0.35, 0.3, 0.3, 0.05]
            )
            table = dict(zip("abc", cells.T, strict=True))
        vocabulary, codes = build_vocabulary(read_frame(pd.DataFrame(table)).table)
        vocabulary, blanks = vocabulary.encode_columns(
            dict.fromkeys(range(len(table)), pa.array([""], pa.large_string()))
        )
        counters = [
            ViolationCounter(rule, vocabulary, "cpu")
            for rule in parse_rules(rules, vocabulary.column_names).rules
        ]
        return RepairProblem(
            vocabulary,
            torch.tensor(codes),
            counters,
            torch.tensor([column_codes[0] for column_codes in blanks.values()]),
        )

    return encode_problem
