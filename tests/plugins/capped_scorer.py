"""An example pair scorer.

With this directory on PYTHONPATH, set weighing.custom=capped_scorer:CappedScorer and
weighing.scorer=capped_scorer.
"""

from holo.matching.scorers import DefaultPairScorer


class CappedScorer(DefaultPairScorer):
    """The built-in scorer, with log odds of at most 10."""

    name = "capped_scorer"

    def predict_log_odds(self, fitted, pairs):
        return super().predict_log_odds(fitted, pairs).clamp(max=10)
