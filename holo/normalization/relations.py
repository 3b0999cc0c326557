"""Find the pairs of a column's values whose spellings suggest one entity, with the log odds of that."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

import numpy as np
import pandas as pd
from rapidfuzz import process
from rapidfuzz.distance import OSA, LCSseq

from holo.array_ops import (
    compute_segment_ids,
    compute_segment_starts,
    concatenate_ranges,
    deduplicate_pairs,
    pack_row_pairs,
)
from holo.knowledge.names import list_city_names, list_other_city_names
from holo.knowledge.words import (
    CONTRAST_WORDS,
    GENERIC_NAME_WORDS,
    LEGAL_FORMS,
    STOP_WORDS,
    americanize_word,
    get_word_frequency,
    iterate_word_edits,
    load_frequent_words,
)
from holo.normalization.hyperparameters import ClusterHyperparameters, NormalizationHyperparameters
from holo.normalization.text import build_spelling_key, extract_marks, split_words

# In each pair, `left` is the misspelled or the shorter value.
PAIR_COLUMNS = ["left", "right", "relation", "log_odds"]
_MIN_WORD_LENGTH = 4  # a shorter word is a code, in which another letter is another meaning
_MAX_BLOCK_SIZE = 30
_UMLAUTS = str.maketrans(
    {"ä": "ae", "ö": "oe", "ü": "ue", "Ä": "Ae", "Ö": "Oe", "Ü": "Ue", "å": "aa", "Å": "Aa"}
)
_INTERCHANGEABLE_WORDS = frozenset(("the", "of", "for", "and"))
_DOTTED_INITIALS = re.compile(r"\b[A-Za-z]\.[A-Za-z]\b")


@dataclass(frozen=True)
class Spellings:
    """Values with distinct spelling keys, the most frequent first."""

    texts: list[str]
    keys: list[str]
    counts: np.ndarray
    params: NormalizationHyperparameters

    @cached_property
    def words(self) -> list[tuple[str, ...]]:
        """The words of each value, without articles and prepositions unless they may be initials."""
        all_words = (split_words(text.replace(".", "") if _is_dotted(text) else text) for text in self.texts)
        return [
            tuple(word for word in words if word not in STOP_WORDS or (len(word) == 1 and word == words[-1]))
            or tuple(words)
            for words in all_words
        ]

    @cached_property
    def city_names(self) -> dict[int, str]:
        """The city of each value that is a city's main name. Empty unless most cells are."""
        is_name = np.array(
            [0 < len(words) <= 4 and key.isalpha() for words, key in zip(self.words, self.keys, strict=True)]
        )
        min_count = self.params.clusters.min_city_fraction * self.counts.sum()
        if len(self.keys) < self.params.clusters.min_city_count or self.counts[is_name].sum() < min_count:
            return {}
        cities = _load_city_keys()
        names = {index: cities[key] for index, key in enumerate(self.keys) if key in cities}
        is_shown = len(names) >= self.params.clusters.min_city_count
        return names if is_shown and self.counts[list(names)].sum() >= min_count else {}

    def find_pairs(self) -> pd.DataFrame:
        """Return `PAIR_COLUMNS`. Both values of a pair have the same numbers, signs and qualifiers."""
        finders = (
            self._find_same_words,
            self._find_extensions,
            self._find_acronyms,
            self._find_abbreviations,
            self._find_aliases,
            self._find_typos,
        )
        pairs = np.array([pair for finder in finders for pair in finder(self.params.clusters)], object)
        left, right, relations, log_odds = map(
            np.ndarray.astype, pairs.reshape(-1, len(PAIR_COLUMNS)).T, (int, int, object, float)
        )
        is_weighed = np.isin(relations, ("misspelling", "extension", "initial"))
        shares_name = np.fromiter(map(self._share_rare_name, left[is_weighed], right[is_weighed]), bool)
        log_odds[is_weighed] += self.params.clusters.shared_name_log_odds * shares_name
        is_city = np.isin(np.arange(len(self.keys)), list(self.city_names))
        is_kept = (
            (left != right)
            & (self._mark_ids[left] == self._mark_ids[right])
            & ~(is_city[left] & is_city[right] & (relations != "abbreviation"))
        )
        columns = (column[is_kept] for column in (left, right, relations, log_odds))
        return pd.DataFrame(dict(zip(PAIR_COLUMNS, columns, strict=True)))

    def find_misspelled_cities(self) -> dict[int, str]:
        """In a column of mostly known cities, return the only city at one edit from each unknown word."""
        params = self.params
        if self.counts[list(self.city_names)].sum() < params.min_convention_fraction * self.counts.sum():
            return {}
        cities = _load_city_keys()
        indices = [
            index
            for index, key in enumerate(self.keys[: params.sample_size])
            if len(key) >= params.min_typo_word_length
            and key not in cities
            and min(map(get_word_frequency, self.words[index]), default=1) < params.min_word_frequency
        ]
        names = np.array(list(cities.values()), object)
        is_near = (
            process.cdist(
                [self.keys[index] for index in indices],
                list(cities),
                scorer=OSA.distance,
                score_cutoff=1,
                dtype=np.uint8,
            )
            <= 1
        )
        return {
            index: names[row.argmax()] for index, row in zip(indices, is_near, strict=True) if row.sum() == 1
        }

    def _share_rare_name(self, left: int, right: int) -> bool:
        """Return whether two values share an uncommon word that few others have, as a surname is."""
        priors = self.params.clusters
        return any(
            len(word) >= _MIN_WORD_LENGTH
            and self._word_counts[word] <= priors.max_name_values
            and get_word_frequency(word) < priors.max_name_frequency
            for word in set(self.words[left]).intersection(self.words[right])
        )

    @cached_property
    def _word_counts(self) -> Counter[str]:
        return Counter(chain.from_iterable(self.words))

    @cached_property
    def _mark_ids(self) -> np.ndarray:
        return pd.factorize(np.array(list(map(extract_marks, self.keys)), object))[0]

    @cached_property
    def _index_by_words(self) -> dict[tuple[str, ...], int]:
        return {words: index for index, words in reversed(list(enumerate(self.words)))}

    @cached_property
    def _index_by_key(self) -> dict[str, int]:
        return {key: index for index, key in enumerate(self.keys)}

    def _find_same_words(self, params: ClusterHyperparameters) -> Iterator[tuple[int, int, str, float]]:
        first_by_set: dict[tuple[str, ...], int] = {}
        for index, words in enumerate(self.words):
            if len(words) > 1 and (first := self._index_by_words[words]) != index:
                is_interchangeable = _INTERCHANGEABLE_WORDS.issuperset(
                    chain(*self.find_changed_words(index, first))
                )
                yield (
                    index,
                    first,
                    "minor_word",
                    params.minor_word_log_odds if is_interchangeable else params.suffix_log_odds,
                )
            elif len(words) > 1 and (first := first_by_set.setdefault(tuple(sorted(words)), index)) != index:
                # `Doe, Jane` is an inversion, but `Rome, Oslo` beside `Oslo, Rome` is another sequence.
                is_inversion = ("," in self.texts[index]) != ("," in self.texts[first])
                if is_inversion:
                    yield index, first, "inversion", params.inversion_log_odds
                else:
                    yield index, first, "word_order", params.word_order_log_odds

    def _find_extensions(self, params: ClusterHyperparameters) -> Iterator[tuple[int, int, str, float]]:
        """Yield the values that are another value with a few more words at either end."""
        for index, words in enumerate(self.words):
            for length in range(1, len(words) if len(words) <= params.max_name_words else 0):
                for base, extra in ((words[:length], words[length:]), (words[-length:], words[:-length])):
                    other = self._index_by_words.get(base)
                    if (
                        other is not None
                        and len("".join(base)) >= _MIN_WORD_LENGTH - 1
                        and CONTRAST_WORDS.isdisjoint(extra)
                    ):
                        yield (
                            other,
                            index,
                            *self._score_extension(base, extra, base == words[:length], params),
                        )

    def _score_extension(
        self, base: tuple[str, ...], extra: tuple[str, ...], is_suffix: bool, params: ClusterHyperparameters
    ) -> tuple[str, float]:
        is_legal_form = LEGAL_FORMS.issuperset(extra) or "".join(extra) in LEGAL_FORMS
        if is_suffix and is_legal_form and not self.city_names:
            return "legal_form", params.legal_form_log_odds
        if _is_acronym(extra, base) or _is_acronym(base, extra):
            return "own_acronym", params.legal_form_log_odds
        if is_suffix and (GENERIC_NAME_WORDS | LEGAL_FORMS).issuperset(extra):
            return "extension", params.generic_suffix_log_odds
        # Words that follow a proper name describe it. After a common word, or as a code, they narrow it.
        is_proper_name = min(map(get_word_frequency, base)) < self.params.common_word_frequency
        is_list = (
            extra in self._index_by_words or tuple(sorted(extra)) in self._index_by_words
        )  # of two values
        is_code = max(map(len, extra)) < _MIN_WORD_LENGTH - 1
        log_odds = params.suffix_log_odds if is_suffix else params.prefix_log_odds
        return "extension", log_odds + params.narrowing_log_odds * (
            (not is_proper_name) + 2 * is_list + is_code + (len(extra) > 2)
        )

    def _find_acronyms(self, params: ClusterHyperparameters) -> Iterator[tuple[int, int, str, float]]:
        for index, (text, words) in enumerate(zip(self.texts, self.words, strict=True)):
            if len(words) < 2 or len(words[-1]) < 2:
                continue
            named_words = [word for word in words if word not in LEGAL_FORMS]
            for initials in dict.fromkeys(map(_join_initials, (words, named_words, split_words(text)))):
                other = self._index_by_key.get(initials)
                if other is not None and len(initials) > 1 and sum(map(str.isupper, self.texts[other])) > 1:
                    # The chance that some value has given initials falls by about 1/15 with each letter.
                    chance = min(len(self.keys) / 15.0 ** len(initials), 1)
                    yield (
                        other,
                        index,
                        "acronym",
                        min(params.acronym_log_odds - math.log(chance), params.legal_form_log_odds),
                    )

    def _find_abbreviations(self, params: ClusterHyperparameters) -> Iterator[tuple[int, int, str, float]]:
        """Yield the values whose every word is a word of another value, or a shortening of it."""
        prefix_length = 1 if len(self.words) <= params.typical_value_count else 3
        blocks = [
            (_join_initials(words) if len(words) > 1 else "".join(words)[:prefix_length] + " ")
            for words in self.words
        ]
        if len(set(blocks)) == len(blocks):
            return
        block_ids = pd.factorize(pack_row_pairs(pd.factorize(np.array(blocks, object))[0], self._mark_ids))[0]
        joined = np.array(["".join(words) for words in self.words], object)
        lengths, block_sizes = np.fromiter(map(len, joined), int), np.bincount(block_ids)
        # Each value is paired with the most frequent values of its block.
        partner_counts = block_sizes.clip(max=_MAX_BLOCK_SIZE)[block_ids]
        ranks = concatenate_ranges(compute_segment_starts(block_sizes)[block_ids], partner_counts)
        pairs = np.stack([compute_segment_ids(partner_counts), block_ids.argsort(kind="stable")[ranks]])
        pairs = pairs[:, lengths[pairs[0]] != lengths[pairs[1]]]
        short, long = deduplicate_pairs(*np.where(lengths[pairs[0]] < lengths[pairs[1]], pairs, pairs[::-1]))
        common_lengths = process.cpdist(joined[short], joined[long], scorer=LCSseq.similarity)
        is_subsequence = common_lengths == lengths[short]
        for left, right in zip(short[is_subsequence].tolist(), long[is_subsequence].tolist(), strict=True):
            changes = [
                pair for pair in zip(self.words[left], self.words[right], strict=False) if pair[0] != pair[1]
            ]
            if len(self.words[left]) == len(self.words[right]) and all(
                _is_shortening(*pair) for pair in changes
            ):
                yield left, right, *self._score_abbreviation(left, changes, params)

    def _score_abbreviation(
        self, index: int, changes: list[tuple[str, str]], params: ClusterHyperparameters
    ) -> tuple[str, float]:
        """A whole word such as `Paul` is no abbreviation of `Paulina`, but `St`, `Natl` and `Calif.` are."""
        is_marked = any(
            short in LEGAL_FORMS
            or f"{short}." in self.texts[index].lower()
            or (len(short) > 1 and not set(short[1:]) & set("aeiouy"))
            or get_word_frequency(short) < self.params.common_word_frequency
            for short, _ in changes
        )
        if len(self.words[index]) == 1:
            if self.texts[index].isupper() and len(self.texts[index]) > 1 and self.texts[index].isalpha():
                return "initial", params.valid_word_log_odds  # `HR` is an acronym, not a contraction
            is_evident = is_marked and (
                self.texts[index].endswith(".") or not set(changes[0][0]) & set("aeiouy")
            )
            return (
                ("abbreviation", params.marked_word_log_odds)
                if is_evident
                else ("initial", params.prefix_log_odds)
            )
        has_initial = len(changes) == 1 and len(changes[0][0]) == 1
        is_evident = (is_marked or len(changes) > 1) and not (has_initial and len(self.words[index]) == 2)
        return (
            ("abbreviation", params.abbreviation_log_odds)
            if is_evident
            else ("initial", params.suffix_log_odds)
        )

    def _find_aliases(self, params: ClusterHyperparameters) -> Iterator[tuple[int, int, str, float]]:
        for index, text in enumerate(self.texts):
            other = (
                None
                if text.isascii()
                else self._index_by_key.get(build_spelling_key(text.translate(_UMLAUTS)))
            )
            if other is not None:
                yield other, index, "accent", params.punctuation_log_odds
        for index, city_name in self.city_names.items():
            names = list_other_city_names(city_name)
            for key in dict.fromkeys(build_spelling_key(name) for name in names if name[:1] < "ɐ"):
                other = self._index_by_key.get(key)
                if (
                    other is not None
                    and len(key) >= _MIN_WORD_LENGTH
                    and CONTRAST_WORDS.isdisjoint(self.words[other])
                ):
                    similarity = OSA.normalized_similarity(key, self.keys[index])
                    yield (
                        other,
                        index,
                        "alias",
                        params.city_alias_log_odds + params.alias_similarity_weight * similarity,
                    )

    def _find_typos(self, params: ClusterHyperparameters) -> Iterator[tuple[int, int, str, float]]:
        keys, lengths = np.array(self.keys, object), np.array(list(map(len, self.keys)))
        queries = np.flatnonzero(lengths > _MIN_WORD_LENGTH)
        targets = queries[: params.max_compared_pairs // max(len(queries), 1)]
        distances = process.cdist(
            keys[queries], keys[targets], scorer=OSA.distance, score_cutoff=2, dtype=np.uint8
        )
        query_indices, target_indices = np.nonzero(distances <= 2)
        rare, frequent, distances = (
            queries[query_indices],
            targets[target_indices],
            distances[query_indices, target_indices],
        )
        is_near = (rare > frequent) & (self._mark_ids[rare] == self._mark_ids[frequent])
        is_dominant = self.counts[frequent] >= self.params.min_dominant_count * self.counts[rare]
        min_lengths = np.where(
            is_dominant, self.params.min_typo_word_length, self.params.min_double_typo_length
        )
        is_near &= (distances == 1) | (lengths[frequent] >= min_lengths)
        for left, right, distance in zip(
            *(array[is_near].tolist() for array in (rare, frequent, distances)), strict=True
        ):
            if typo := self._score_typo(left, right, distance, params):
                length_term = params.typo_length_weight * math.log(
                    min(lengths[right] / params.typical_typo_length, 3)
                )
                yield (
                    *typo[:2],
                    "misspelling",
                    typo[2] + length_term + params.second_edit_log_odds * (distance - 1),
                )

    def find_changed_words(self, left: int, right: int) -> tuple[list[str], list[str]]:
        """Return the words that only `left` has, and those that only `right` has."""
        left_list, right_list = split_words(self.texts[left]), split_words(self.texts[right])
        if len(left_list) == len(right_list) == 1 and left_list != right_list:
            return left_list, right_list
        left_words, right_words = Counter(left_list), Counter(right_list)
        return list(left_words - right_words), list(right_words - left_words)

    def _score_typo(
        self, rare: int, frequent: int, distance: int, params: ClusterHyperparameters
    ) -> tuple[int, int, float] | None:
        """Return the misspelled value, the right one and the log odds, from the validity of their words."""
        changes = self.find_changed_words(rare, frequent)
        if not all(changes) or not all(map(str.isalpha, changes[0] + changes[1])):
            return None
        if max(map(len, changes[0] + changes[1])) < _MIN_WORD_LENGTH and not STOP_WORDS.issuperset(
            changes[1]
        ):
            return None
        if changes[0][0][0] != changes[1][0][0] and len(changes[1][0]) <= _MIN_WORD_LENGTH:
            return None  # as in `umol` and `mmol`
        if distance > 1 and (
            changes[0][0][0] != changes[1][0][0]
            or len(changes[0]) != len(changes[1])
            or _has_nearer_word(*changes, self.params)
        ):
            return None
        rare_frequency, frequent_frequency = (
            1.0
            if index in self.city_names
            else max(min(map(get_word_frequency, words)), self.params.min_word_frequency / 10)
            for index, words in zip((rare, frequent), changes, strict=True)
        )
        if (
            rare_frequency >= self.params.min_word_frequency > frequent_frequency
            and self.counts[frequent] <= self.params.max_typo_cells
        ):
            return frequent, rare, params.unknown_word_log_odds
        if rare_frequency < self.params.min_word_frequency and rare_frequency <= frequent_frequency:
            is_known = frequent_frequency >= self.params.min_word_frequency
            return rare, frequent, params.unknown_word_log_odds if is_known else params.both_unknown_log_odds
        if list(map(americanize_word, changes[0])) == list(map(americanize_word, changes[1])):
            return rare, frequent, params.unknown_word_log_odds
        if changes[0][0].removesuffix("s") == changes[1][0].removesuffix("s"):
            return rare, frequent, params.both_unknown_log_odds
        # Word lists hold frequent misspellings too, but far below their right spelling.
        is_much_rarer = (
            rare_frequency < self.params.common_word_frequency
            and rare_frequency * self.params.min_misspelling_ratio < frequent_frequency
        )
        return rare, frequent, params.both_unknown_log_odds if is_much_rarer else params.valid_word_log_odds


def are_variants(left: str, right: str, params: NormalizationHyperparameters) -> bool:
    """Return whether one text could be another name for the other, such as its acronym or abbreviation."""
    keys = [build_spelling_key(left), build_spelling_key(right)]
    if keys[0] == keys[1]:
        return False  # a rewrite of its characters may apply to other values too
    relations = Spellings([left, right], keys, np.ones(2), params).find_pairs()["relation"]
    return bool((~relations.isin(["misspelling", "extension", "initial"])).any())


@cache
def _load_city_keys() -> dict[str, str]:
    return {build_spelling_key(name): name for name in list_city_names()}


def _has_nearer_word(words: list[str], targets: list[str], params: NormalizationHyperparameters) -> bool:
    """Return whether a word that is two edits from its target is one edit from a common word."""
    common_words = load_frequent_words("en", params.common_word_frequency)
    return len(words) == len(targets) == 1 and not common_words.isdisjoint(iterate_word_edits(words[0]))


def _is_dotted(text: str) -> bool:
    return bool(_DOTTED_INITIALS.search(text))


def _join_initials(words: Sequence[str]) -> str:
    return "".join(word[0] for word in words)


def _is_acronym(short: tuple[str, ...], long: tuple[str, ...]) -> bool:
    """Return whether `short` is one word with the initials of `long`, and at most one other letter."""
    initials = _join_initials(long)
    return (
        len(short) == 1 < len(long)
        and short[0][0] == initials[0]
        and LCSseq.similarity(short[0], initials) == len(initials) >= len(short[0]) - 1
    )


def _is_shortening(short: str, long: str) -> bool:
    """Return whether `short` starts `long`, or keeps its first letter and some of its consonants."""
    is_contraction = not set(short[1:]) & set("aeiou") or (short[:3] == long[:3] and len(short) <= 4)
    return (
        short.isalpha()
        and len(short) + 2 <= len(long)
        and (long.startswith(short) or (is_contraction and LCSseq.similarity(short, long) == len(short)))
    )
