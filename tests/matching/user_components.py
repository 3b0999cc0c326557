"""A comparison and a pair scorer as a user would write them."""

import pyarrow.compute as pc
import torch

from holo.matching.column_types import Comparison
from holo.matching.comparisons import ComparisonVectors
from holo.matching.scorers import FittedScorer, ScorerTrainingData


class TagComparison(Comparison):
    name = "tag"

    def detect_type(self, sample):
        return sample.matches_majority("#.*")

    def normalize_values(self, texts, value_format):
        return pc.utf8_upper(texts)

    def compute_similarity(self, column, left_codes, right_codes):
        return torch.full(left_codes.shape, 0.25)


class MeanScorer:
    name = "mean"

    def fit(self, data: ScorerTrainingData):
        assert len(data.labelled_pairs) == len(data.labels.pairs)
        return data.build_fit({"threshold": torch.tensor(0.7)})

    def predict_log_odds(self, fitted: FittedScorer, pairs: ComparisonVectors):
        return 30 * (pairs.similarities.float().nanmean(1) - fitted.parameters["threshold"])
