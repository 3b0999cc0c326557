import numpy as np
import pandas as pd
import pytest

from holo.io.dataframes import read_frame
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.normalizer import Normalizer
from holo.table.vocabulary import build_vocabulary


@pytest.fixture(scope="session")
def normalize():
    """Return a function that fits the first column, and returns its repairs and flags by text."""

    def fit_column(values, **other_columns):
        frame = pd.DataFrame({"value": values, **other_columns})
        vocabulary, codes = build_vocabulary(read_frame(frame).table)
        normalizer = Normalizer.fit(
            vocabulary,
            np.bincount(codes.ravel()),
            codes,
            range(frame.shape[1]),
            NormalizationHyperparameters(),
        )
        findings = pd.concat([normalizer.changes.frame, normalizer.suspicions.frame])
        findings = findings[(vocabulary.column_indices[findings.index] == 0) & (findings["p_error"] >= 0.5)]
        findings.index = vocabulary.texts[findings.index]
        is_repair = findings["p_suggestion"] >= 0.8
        return findings["suggestion"][is_repair].to_dict(), findings["kind"][~is_repair].to_dict()

    return fit_column
