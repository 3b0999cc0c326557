"""Context tokens: how the cells of a row are read when they serve as the context of another cell."""

from dataclasses import dataclass

import torch
from torch import Tensor

from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import gather_or_default


@dataclass(frozen=True)
class Tokenizer:
    """Every tensor is [codes]."""

    columns: Tensor
    is_missing: Tensor
    bins: Tensor  # the quantile bin, or `NULL_CODE`

    def tokenize_rows(self, codes: Tensor) -> Tensor:
        """Return [rows, 2 * columns + 1]: the [rows, columns] `codes`, then their bins, then a constant 0.

        A missing value becomes `NULL_CODE`.
        """
        masked_codes = codes - (codes - NULL_CODE) * gather_or_default(self.is_missing, codes)
        bins = gather_or_default(self.bins, masked_codes, NULL_CODE)
        return torch.cat([masked_codes, bins, codes.new_zeros((len(codes), 1))], 1)
