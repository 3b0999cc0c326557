"""The value clusters of a column: the variants of each value, and the spelling that it keeps."""

from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from holo.array_ops import compute_sigmoid
from holo.normalization.context import RowContext
from holo.normalization.domains import DomainConvention
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.linking import ValueLinker, describe_links, relate_spellings
from holo.normalization.text import build_spelling_key
from holo.normalization.values import ColumnValues, build_findings, combine_findings

# Letter case and punctuation are significant in addresses and paths.
_UNCLUSTERED = r"(?s:.*(?:@|://|\\).*|\S*/\S*/\S*|\s.*|[^A-Za-z\x{80}-\x{10ffff}]*)"
_MAX_LENGTH = 200
_UNLINKED, _UNSEEN = -1, -2  # in place of the index of a link


@dataclass(frozen=True)
class ClusterConvention:
    """The links of a column's values. The first five arrays are `[links]`."""

    variants: np.ndarray
    suggestions: np.ndarray
    probabilities: np.ndarray
    kinds: np.ndarray
    reasons: np.ndarray
    known_texts: np.ndarray  # the column's other values, the most frequent first
    unseen_log_odds: float  # the column's term of the log odds, for the links of unseen values

    @classmethod
    def fit(
        cls,
        values: ColumnValues,
        row_values: np.ndarray,
        context: RowContext,
        domain: DomainConvention | None,
        trimmed_count: int,
    ) -> Self | None:
        """Link the values of a column.

        Args:
            values: The column's values after their representation is normalized.
            row_values: The index into `values` for each row of `context`.
            context: The sampled rows.
            domain: The column's domain, whose members link to nothing.
            trimmed_count: The number of values that differed from another in whitespace alone.
        """
        params = context.params
        is_clustered = _find_clustered_values(values)
        if values.value_format.kind != "text" or values.compute_fraction(is_clustered) < 0.5:
            return None
        encoded = values.texts.dictionary_encode()
        text_ids = encoded.indices.to_numpy()
        counts = np.bincount(text_ids, values.counts * is_clustered)
        order = np.argsort(-counts, kind="stable")[: min((counts > 0).sum(), params.max_clustered_values)]
        ids = np.full(len(counts), -1)
        ids[order] = np.arange(len(order))
        singleton_fraction = values.compute_fraction(values.counts == 1, is_clustered)
        linker = ValueLinker(
            encoded.dictionary.take(order),
            counts[order],
            ids[text_ids[row_values]],
            context,
            domain,
            trimmed_count,
            singleton_fraction,
        )
        links, texts = linker.link_values(), linker.texts
        cities = linker.find_misspelled_cities().drop(links.index[links["p_error"] >= 0.5], errors="ignore")
        links = combine_findings(cities, links)
        return cls(
            texts[links.index],
            links["suggestion"].to_numpy(object),
            links["p_error"].to_numpy(float, copy=True),
            links["kind"].to_numpy(object),
            links["reason"].to_numpy(object),
            np.delete(texts, links.index)
            if linker.singleton_fraction < params.clusters.max_singleton_fraction
            else texts[:0],
            linker.column_log_odds,
        )

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        texts = values.texts.to_numpy(zero_copy_only=False)
        links = np.fromiter(map(self._links_by_text.get, texts, repeat(_UNSEEN)), int, len(texts))
        is_unseen = links == _UNSEEN
        indices, links = np.flatnonzero(links >= 0), links[links >= 0]
        linked = build_findings(
            indices,
            self.kinds[links],
            self.reasons[links],
            self.probabilities[links],
            self.suggestions[links],
        )
        if not (is_unseen.any() and len(self.known_texts)):
            return linked

        indices = np.flatnonzero(is_unseen & _find_clustered_values(values))
        matches = np.array(
            [self._texts_by_key.get(build_spelling_key(text)) for text in texts[indices]], object
        )
        indices, matches = indices[pd.notna(matches)], matches[pd.notna(matches)]
        if not len(indices):
            return linked
        relations, log_odds = relate_spellings(texts[indices], matches, np.zeros(len(indices)), params)
        kinds, reasons = describe_links(relations, matches)
        return combine_findings(
            linked,
            build_findings(
                indices, kinds, reasons, compute_sigmoid(log_odds + self.unseen_log_odds), matches
            ),
        )

    @cached_property
    def _links_by_text(self) -> dict[str, int]:
        links = {text: index for index, text in enumerate(self.variants)}
        return dict.fromkeys(self.known_texts, _UNLINKED) | links

    @cached_property
    def _texts_by_key(self) -> dict[str, str]:
        is_confident = self.probabilities > 0.5
        pairs = [
            *zip(self.variants[is_confident], self.suggestions[is_confident], strict=True),
            *((text, text) for text in self.known_texts[::-1]),
        ]
        return {build_spelling_key(text): suggestion for text, suggestion in pairs}


def _find_clustered_values(values: ColumnValues) -> np.ndarray:
    return (
        values.is_present
        & ~values.match_shapes(_UNCLUSTERED)
        & (pc.utf8_length(values.texts).to_numpy() <= _MAX_LENGTH)
    )
