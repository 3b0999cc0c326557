"""Link each value of a column to at most one better spelling.

The log odds of a link add up the evidence of the two spellings, of their counts, of the rest of their rows,
and of how many certain variants the column has.
"""

from functools import cached_property

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.array_ops import compute_sigmoid
from holo.knowledge.words import is_known_word
from holo.normalization.context import RowContext
from holo.normalization.domains import DomainConvention
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.letter_case import MAX_ACRONYM_LENGTH, MIXED, UPPER, classify_case, find_dominant_case
from holo.normalization.relations import Spellings
from holo.normalization.text import build_spelling_key, fold_value, split_words
from holo.normalization.values import NO_FINDINGS, build_findings

MISSPELLING_KIND = "misspelling"
# By relation: the kind, and the reason up to the other spelling.
_DESCRIPTIONS = {
    "case": ("case", "it differs only in letter case from"),
    "accent": ("variant", "it differs only in accents from"),
    "punctuation": ("variant", "it differs only in punctuation or spacing from"),
    "minor_word": ("variant", "it differs only in an article or preposition from"),
    "word_order": ("variant", "it has the same words as"),
    "inversion": ("variant", "it has the same words as"),
    "legal_form": ("variant", "it differs only in a legal form from"),
    "own_acronym": ("variant", "it differs only in an acronym from"),
    "extension": ("variant", "it may be a longer or shorter name for"),
    "acronym": ("abbreviation", "it is the acronym or the full form of"),
    "abbreviation": ("abbreviation", "it is the abbreviation or the full form of"),
    "initial": ("abbreviation", "it may be a shorter or longer form of"),
    "alias": ("alias", "it is another name of the city"),
    "misspelling": (MISSPELLING_KIND, "it seems to be a misspelling of"),
}
_AMBIGUOUS_RELATIONS = (
    "acronym",
    "abbreviation",
    "initial",
    "alias",
    "misspelling",
)  # `left` may fit several values
_ORDERED_RELATIONS = ("misspelling", "minor_word", "inversion")  # only counts or words tell which is right
_COUNTED_RELATIONS = (
    "misspelling",
    "extension",
    "initial",
    "word_order",
)  # likelier if one value is much rarer


def relate_spellings(
    variants: np.ndarray, targets: np.ndarray, count_ratios: np.ndarray, params: NormalizationHyperparameters
) -> tuple[np.ndarray, np.ndarray]:
    """Return the relation and the log odds of pairs of texts with equal spelling keys."""
    is_case, is_accent = (
        np.array(
            [fold(variant) == fold(target) for variant, target in zip(variants, targets, strict=True)], bool
        )
        for fold in (str.casefold, fold_value)
    )
    # `Aa` and `aa` are two genotypes, and `mW` and `MW` two units.
    is_code = np.array(
        [len(text) <= 2 or (any(map(str.isdigit, text)) and " " not in text) for text in variants], bool
    )
    priors = params.clusters
    log_odds = np.where(is_case, priors.case_log_odds, priors.punctuation_log_odds)
    log_odds = log_odds + priors.code_log_odds * (is_code & (count_ratios > priors.max_code_ratio))
    return np.select([is_case, is_accent], ["case", "accent"], "punctuation"), log_odds


def describe_links(relations: np.ndarray, targets: np.ndarray) -> tuple[list[str], list[str]]:
    kinds = [_DESCRIPTIONS[relation][0] for relation in relations]
    return kinds, [
        f"{_DESCRIPTIONS[relation][1]} {target!r}"
        for relation, target in zip(relations, targets, strict=True)
    ]


class ValueLinker:
    """The distinct texts of one column, the most frequent first. `row_ids` indexes them by sampled row."""

    def __init__(
        self,
        texts: pa.Array,
        counts: np.ndarray,
        row_ids: np.ndarray,
        context: RowContext,
        domain: DomainConvention | None,
        trimmed_count: int,
        singleton_fraction: float,
    ) -> None:
        self.texts, self.counts = texts.to_numpy(zero_copy_only=False), counts
        self.row_ids, self.context, self.params = row_ids, context, context.params
        self.keys = np.array(list(map(build_spelling_key, self.texts)), object)
        self.is_member = domain.find_members(list(self.keys)) if domain else np.zeros(len(counts), bool)
        key_ids = pd.factorize(self.keys)[0]
        self.key_counts = np.bincount(key_ids, counts)[key_ids]
        # The value of each spelling key that the others link to.
        weights = counts * self.params.form_weight ** self._rate_forms(texts)
        order = np.lexsort((-pc.count_substring_regex(texts, r"\b[A-Z]| ").to_numpy(), -weights, key_ids))
        self.key_heads = order[np.flatnonzero(np.diff(key_ids[order], prepend=-1))][key_ids]

        self.singleton_fraction = singleton_fraction
        self.column_log_odds = self._compute_column_log_odds(key_ids.max() + 1, trimmed_count)

    def _compute_column_log_odds(self, key_count: int, trimmed_count: int) -> float:
        """Return the term that all links share. It rises with certain variants, and in a short vocabulary."""
        priors, uniqueness = self.params.clusters, self.singleton_fraction**2
        variant_count = len(self.texts) - key_count + trimmed_count
        rate_ratio = (variant_count / priors.typical_variant_rate + priors.variant_rate_weight) / (
            key_count + priors.variant_rate_weight
        )
        max_bonus = priors.max_dirty_column_bonus * (1 - uniqueness)
        rate_term = np.clip(np.log(rate_ratio), -priors.max_clean_column_penalty, max_bonus)
        size_term = np.clip(np.log(priors.typical_value_count / key_count), 0, priors.max_small_column_bonus)
        repetition = min((self.counts.sum() / key_count - 1) / priors.closed_vocabulary_cells, 1)
        return float(rate_term + size_term * repetition + priors.singleton_log_odds * uniqueness)

    def _rate_forms(self, texts: pa.Array) -> np.ndarray:
        """Count for each text the signs of a well-formed spelling: the column's case, and accents."""
        cases = classify_case(texts)
        column_case = find_dominant_case(cases, np.sqrt(self.counts))
        is_acronym = (cases == UPPER) & (pc.utf8_length(texts).to_numpy() <= MAX_ACRONYM_LENGTH)
        is_conforming = (cases == column_case) | (is_acronym & (column_case == MIXED))
        return is_conforming.astype(int) + pc.match_substring_regex(texts, "[À-ž]").to_numpy(
            zero_copy_only=False
        )

    def link_values(self) -> pd.DataFrame:
        """Return a finding for each value that links, which suggests the canonical value."""
        pairs = pd.concat([self._pair_equal_keys(), self._pair_similar_keys()], ignore_index=True)
        if pairs.empty:
            return NO_FINDINGS
        links = self._compute_probabilities(pairs[~self.is_member[pairs["source"]]])
        links = links[links["probability"] >= self.params.min_offered_probability]
        links = (
            links.sort_values("probability", ascending=False, kind="stable")
            .drop_duplicates("source")
            .set_index("source")
        )
        relations, sources = links["relation"].to_numpy(object), links.index.to_numpy()
        kinds, reasons = describe_links(relations, self.texts[links["target"]])

        # Follow the confident links to the canonical value. A path through a misspelling is one too.
        is_confident = links["probability"].to_numpy() >= self.params.apply_threshold
        parents, is_typo = np.arange(len(self.texts)), np.zeros(len(self.texts), bool)
        parents[sources[is_confident]] = links["target"][is_confident]
        is_typo[sources[is_confident]] = relations[is_confident] == MISSPELLING_KIND
        is_root = parents == np.arange(len(parents))
        for _ in range(len(parents).bit_length()):
            parents, is_typo = parents[parents], is_typo | is_typo[parents]
        targets = parents[links["target"]]
        is_indirect = targets != links["target"].to_numpy()
        kinds = np.select(
            [is_typo[sources], is_indirect & (relations == "case")],
            [MISSPELLING_KIND, "variant"],
            np.array(kinds, object),
        )
        reasons = [
            f"{reason}, which {count:,.0f} {'cell has' if count == 1 else 'cells have'}"
            + f", a variant of {root!r}" * has_root
            for reason, count, root, has_root in zip(
                reasons, self.counts[links["target"]], self.texts[targets], is_indirect.tolist(), strict=True
            )
        ]
        findings = build_findings(
            sources, kinds, reasons, links["probability"].to_numpy(), self.texts[targets]
        )
        return findings[(targets != sources) & is_root[targets]]  # a cycle of links has no canonical value

    @cached_property
    def _heads(self) -> tuple[np.ndarray, Spellings]:
        """The value of each spelling key that the others link to."""
        heads = np.unique(self.key_heads)
        heads = heads[np.argsort(-self.key_counts[heads], kind="stable")]
        spellings = Spellings(
            list(self.texts[heads]), list(self.keys[heads]), self.key_counts[heads], self.params
        )
        return heads, spellings

    def find_misspelled_cities(self) -> pd.DataFrame:
        """Return findings about the values that nearly spell a city, which the column need not have."""
        if self.singleton_fraction >= self.params.clusters.max_singleton_fraction:
            return NO_FINDINGS
        heads, spellings = self._heads
        names = spellings.find_misspelled_cities()
        indices = heads[list(names)]
        suggestions = [
            name.upper() if text.isupper() else name
            for text, name in zip(self.texts[indices], names.values(), strict=True)
        ]
        reasons = [f"it is no known city, and is spelled almost like {name!r}" for name in names.values()]
        return build_findings(
            indices, MISSPELLING_KIND, reasons, self.params.doubtful_probability, suggestions
        )

    def _pair_equal_keys(self) -> pd.DataFrame:
        sources = np.flatnonzero(self.key_heads != np.arange(len(self.texts)))
        targets = self.key_heads[sources]
        relations, log_odds = relate_spellings(
            self.texts[sources], self.texts[targets], self.counts[sources] / self.counts[targets], self.params
        )
        return pd.DataFrame(
            {
                "source": sources,
                "target": targets,
                "left": sources,
                "relation": relations.astype(object),
                "log_odds": log_odds,
            }
        )

    def _pair_similar_keys(self) -> pd.DataFrame | None:
        priors = self.params.clusters
        if self.singleton_fraction >= priors.max_singleton_fraction:
            return None
        heads, spellings = self._heads
        pairs = spellings.find_pairs()
        left, right, relations = (
            heads[pairs["left"]],
            heads[pairs["right"]],
            pairs["relation"].to_numpy(object),
        )

        weights = self.key_counts + np.where(self.is_member, self.counts.sum(), 0)
        weights[heads[list(spellings.city_names)]] *= self.params.form_weight
        weights[left[np.isin(relations, ("acronym", "abbreviation")) & (pairs["log_odds"] > 0)]] /= (
            self.params.form_weight
        )
        # On a tie, the longer name is kept, since it has the information of both.
        is_forward = (relations == MISSPELLING_KIND) | (weights[left] <= weights[right])
        sources, targets = np.where(is_forward, [left, right], [right, left])
        count_terms = priors.count_ratio_weight * np.log(
            self.key_counts[targets] / self.key_counts[sources] / priors.typical_count_ratio
        )
        log_odds = pairs["log_odds"].to_numpy() + np.isin(relations, _COUNTED_RELATIONS) * count_terms.clip(
            -priors.max_count_term, priors.max_count_term
        )
        row_order, head_pairs = self.row_ids.argsort(kind="stable"), pairs[["left", "right"]].to_numpy()
        row_starts = self.row_ids[row_order].searchsorted(np.arange(len(self.texts) + 1))
        for index in np.flatnonzero(
            (relations == MISSPELLING_KIND) & (log_odds + self.column_log_odds > -priors.max_context_support)
        ):
            word = max(spellings.find_changed_words(*head_pairs[index])[0], key=len)
            rows = row_order[row_starts[sources[index]] : row_starts[sources[index] + 1]]
            log_odds[index] += priors.quoted_log_odds * self.context.is_word_quoted(rows, word)
        return pd.DataFrame(
            {"source": sources, "target": targets, "left": left, "relation": relations, "log_odds": log_odds}
        )

    def _find_undecided_pairs(
        self, relations: np.ndarray, sources: np.ndarray, targets: np.ndarray, has_support: np.ndarray
    ) -> np.ndarray:
        """Return the mask of the pairs that may be flagged, but must not be merged."""
        priors, is_typo = self.params.clusters, relations == MISSPELLING_KIND
        min_ratios = np.where(is_typo, priors.typical_count_ratio, priors.min_count_ratio)
        is_balanced = np.isin(relations, _ORDERED_RELATIONS) & (
            self.key_counts[targets] < min_ratios * self.key_counts[sources]
        )
        is_balanced[is_balanced] = [
            not self._has_better_words(*pair)
            for pair in zip(sources[is_balanced], targets[is_balanced], strict=True)
        ]
        is_name = (
            is_typo
            & ~has_support
            & ~self.is_member[targets]
            & (self.singleton_fraction > priors.min_name_singleton_fraction)
        )
        if is_name.any():
            is_name &= np.array([" " not in text for text in self.texts[targets]]) & (
                not self._heads[1].city_names
            )
        return np.isin(relations, ("extension", "initial", "word_order")) | is_balanced | is_name

    def _has_better_words(self, source: int, target: int) -> bool:
        """Return whether, of the words in which they differ, only those of `target` are all known."""
        source_words, target_words = (set(split_words(text)) for text in self.texts[[source, target]])
        is_source_known, is_target_known = (
            all(is_known_word(word, self.params.min_word_frequency) for word in words)
            for words in (source_words - target_words, target_words - source_words)
        )
        return is_target_known and not is_source_known

    def _compute_probabilities(self, pairs: pd.DataFrame) -> pd.DataFrame:
        priors, relations = self.params.clusters, pairs["relation"].to_numpy(object)
        sources, targets = pairs["source"].to_numpy(), pairs["target"].to_numpy()
        support, objection, expected = self.context.compare_values(self.row_ids, sources, targets)
        # Related entities share a context too, so support is bounded. A name in another case is that name.
        context_terms = (
            np.where(objection < -priors.max_context_support, 0, support.clip(max=priors.max_context_support))
            + objection
        )
        # In a long list of names, similar ones occur by chance, and then share a context less often than
        # variants.
        is_tested = (expected > 0) & (relations != "case") & (pairs["log_odds"].to_numpy() > 0)
        support_ratio = ((support[is_tested] > 0).sum() + priors.context_prior_pairs) / (
            expected[is_tested].sum() + priors.context_prior_pairs
        )
        context_terms += priors.context_rate_weight * min(np.log(support_ratio), 0) * (support == 0)
        column_terms = np.where(
            relations == "case",
            max(self.column_log_odds, -priors.max_clean_column_penalty),
            self.column_log_odds,
        )
        probabilities = compute_sigmoid(
            pairs["log_odds"].to_numpy() + column_terms + context_terms * (relations != "case")
        )
        is_undecided = self._find_undecided_pairs(relations, sources, targets, support > 0)
        is_undecided |= (objection < -priors.max_context_support) & (relations != "case")
        probabilities = np.where(
            is_undecided,
            probabilities.clip(max=self.params.doubtful_probability),
            probabilities,
        )

        # A value that fits several others is shared among them by their counts.
        others = np.where(pairs["left"] == sources, targets, sources)
        alternatives = pairs.assign(other=others, weight=probabilities * self.key_counts[others])
        alternatives = alternatives[np.isin(relations, _AMBIGUOUS_RELATIONS)]
        best_weights = alternatives.groupby(["left", "other"])["weight"].transform("max")
        totals = alternatives.groupby(["left", "other"])["weight"].max().groupby("left").sum()
        shares = (best_weights / alternatives["left"].map(totals)).reindex(pairs.index, fill_value=1.0)
        return pairs.assign(probability=(probabilities * shares).clip(upper=self.params.lossless_probability))
