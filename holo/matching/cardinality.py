"""Link cardinality: the constraint on how many matches a row may have in the other table."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from holo.matching.records import RecordPairs
from holo.tensor_ops import find_nonzero, segment_sum

_PROPAGATION_ITERATIONS = 10  # of belief propagation
_MIN_ACTIVE_LOGIT = -12.0  # pairs below it are excluded from belief propagation
_MIN_EXTRA_MATCH_FACTOR = 1e-100  # replaces a factor of 0, to avoid division by zero


@dataclass(frozen=True)
class Cardinality:
    extra_match_factors: tuple[float, ...]  # multiply the odds of each extra match: (left row, right row)

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Parse a name such as "one-to-many", in which a left row may match several right rows."""
        left, _, right = name.split("-")
        return cls((float(right == "many"), float(left == "many")))

    @property
    def name(self) -> str:
        right, left = ("many" if factor else "one" for factor in self.extra_match_factors)
        return f"{left}-to-{right}"

    @property
    def is_many_to_many(self) -> bool:
        return min(self.extra_match_factors) > 0

    def compute_assignment_offsets(self, pairs: RecordPairs, logits: Tensor) -> Tensor:
        """Return the log odds offsets, `[pairs]`, caused by pairs that share a row, by belief propagation."""
        active_indices = find_nonzero(logits > _MIN_ACTIVE_LOGIT)
        if not len(active_indices) or min(self.extra_match_factors) == 1:
            return torch.zeros_like(logits)
        endpoints = (pairs.left[active_indices], pairs.right[active_indices])
        record_count = int(pairs.right.max()) + 1
        odds = _compress_logits(logits[active_indices].double()).exp()
        messages = [torch.ones_like(odds), torch.ones_like(odds)]
        for _ in range(_PROPAGATION_ITERATIONS):
            for side, rows in enumerate(endpoints):
                factor = max(self.extra_match_factors[side], _MIN_EXTRA_MATCH_FACTOR)
                terms = (odds * messages[1 - side] * factor).log1p()
                competitor_sums = (segment_sum(terms, rows, record_count)[rows] - terms).clamp(0, 300)
                messages[side] = competitor_sums.exp() / (1 + competitor_sums.expm1() / factor)
        offsets = (odds * messages[0] * messages[1]).log().float() - logits[active_indices]
        return torch.zeros_like(logits).index_put((active_indices,), offsets)


def _compress_logits(logits: Tensor) -> Tensor:
    """Compress logits above 20 monotonically, so that float64 sums of odds do not lose the smaller terms."""
    return logits.clamp(max=20) + 3 * ((logits - 20).clamp(min=0) / 3).log1p()
