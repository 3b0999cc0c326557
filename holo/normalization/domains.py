"""Columns of a known domain, such as countries: the aliases of its members, and values that do not belong."""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from rapidfuzz import process
from rapidfuzz.distance import OSA

from holo.knowledge.names import DOMAINS
from holo.knowledge.words import STOP_WORDS, is_known_word
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.letter_case import MIXED, UPPER, classify_case, convert_case, find_dominant_case
from holo.normalization.text import build_spelling_key, extract_marks, split_words
from holo.normalization.values import ColumnValues, Finding, judge_values

_MAX_CODE_LENGTH = 3
_MAX_NAME_WORDS = 6
_MAX_JUDGED_LENGTH = 200
_SMALL_DOMAIN_SIZE = 20  # entities; a code of a larger domain matches an arbitrary code by chance
# The spelling keys of answers that any domain admits.
_GENERIC_KEY = re.compile(
    "others?|all|any|both|total|world|various|multiple|refused|unsure|und|(?:dont|not|prefer).+"
)
_NEUTRAL_WORDS = STOP_WORDS | {"island", "islands"}


@dataclass(frozen=True)
class Domain:
    entities: dict[str, str]  # by the spelling key of each name
    names: dict[str, str]  # by spelling key

    @cached_property
    def main_names(self) -> dict[str, str]:
        """The first name of each entity, which is English."""
        return {entity: self.names[key] for key, entity in reversed(self.entities.items())}


@cache
def load_domain(name: str) -> Domain:
    domain = Domain({}, {})
    for entity, text in DOMAINS[name]():
        for spelling in (text, re.sub(r"^St\.? ", "Saint ", text)):
            domain.entities.setdefault(key := build_spelling_key(spelling), entity)
            domain.names.setdefault(key, spelling)
    return domain


@dataclass(frozen=True)
class DomainConvention:
    """A column of members of `DOMAINS[domain_name]`, with one spelling for each."""

    domain_name: str
    name_case: str
    code_case: str
    register: str  # "code" or "name" if nearly all cells are codes or main names; else ""
    is_closed: bool  # nearly all cells are members, so a rare other value is suspect
    frequent_keys: tuple[str, ...]  # of the repeated values that the domain lacks
    ambiguous_keys: tuple[str, ...]  # codes that a second domain of the column has too, as `CA`
    cell_counts: dict[str, int]  # by entity
    canonical_texts: dict[str, str] = field(default_factory=dict)  # by entity

    @classmethod
    def fit(cls, values: ColumnValues, params: NormalizationHyperparameters) -> Self | None:
        indices = np.flatnonzero(values.is_present)
        if not 2 <= len(indices) <= params.sample_size:
            return None
        if values.compute_fraction(values.match_shapes(r"\D{1,40}")) < params.min_domain_fraction:
            return None
        text_counts, key_counts = Counter[str](), Counter[str]()
        for text, count in zip(values.get_texts(indices), values.counts[indices].tolist(), strict=True):
            text_counts[text] += count
            key_counts[build_spelling_key(text)] += count
        fractions = {name: _measure_membership(load_domain(name), key_counts, params) for name in DOMAINS}
        if fractions[name := max(fractions, key=fractions.__getitem__)] < params.min_domain_fraction:
            return None

        domain = load_domain(name)
        members = _describe_members(domain, text_counts, key_counts)
        # Spellings vote with dampened counts, so that one frequent entity does not decide for all.
        cases, votes, is_short = (
            members["case"].to_numpy(),
            np.sqrt(members["cells"].to_numpy()),
            members["is_short"].to_numpy(),
        )
        registers = [
            register
            for register, lines in members.groupby("register")
            if lines["cells"].sum() >= params.min_convention_fraction * key_counts.total()
            and lines["entity"].nunique() >= params.min_convention_values
        ]
        convention = cls(
            name,
            find_dominant_case(cases[~is_short], votes[~is_short]),
            find_dominant_case(cases[is_short], votes[is_short]) if is_short.any() else UPPER,
            registers[0] if registers else "",
            fractions[name] >= params.min_valid_fraction,
            tuple(
                key
                for key, count in key_counts.items()
                if count > params.max_typo_cells and key not in domain.entities
            ),
            _find_ambiguous_keys(domain, key_counts, params),
            {entity: int(count) for entity, count in members.groupby("entity")["cells"].sum().items()},
        )
        return replace(convention, canonical_texts=convention._choose_spellings(members, votes, params))

    def _choose_spellings(
        self, members: pd.DataFrame, votes: np.ndarray, params: NormalizationHyperparameters
    ) -> dict[str, str]:
        """Return the best observed spelling of each entity, unless the column's register demands another."""
        is_code = members["register"] == "code"
        prefers_codes = self.register == "code" or votes[is_code].sum() > votes[~is_code].sum()
        is_conforming = members["case"] == np.where(members["is_short"], self.code_case, self.name_case)
        ranked = members.assign(
            is_preferred=is_code == prefers_codes,
            is_well_formed=is_conforming | (members["is_listed"] & (self.name_case == MIXED) & ~is_code),
            weight=members["cells"]
            * params.form_weight ** (is_conforming.astype(int) + members["is_listed"]),
        ).sort_values(["is_preferred", "key_cells", "weight"], ascending=False, kind="stable")
        return {
            best.entity: best.text if best.is_well_formed else self._write_name(best.text)
            for best in ranked.drop_duplicates("entity").itertuples()
            if not self._departs_from_register(best.entity, best.key)
        }

    def _departs_from_register(self, entity: str, key: str) -> bool:
        """Return whether `key` is a name among codes, or a code or a near foreign spelling among names."""
        domain = load_domain(self.domain_name)
        if 2 * self.cell_counts.get(entity, 0) > self._typical_count:
            return False  # as frequent as the others, so it is the column's own spelling
        if self.register != "name":
            return self.register == "code" and len(key) > len(entity) and entity.lower() in domain.entities
        return key == entity.lower() or OSA.distance(key, build_spelling_key(domain.main_names[entity])) == 1

    @cached_property
    def _typical_count(self) -> float:
        return float(np.median(list(self.cell_counts.values())))

    def find_members(self, keys: list[str]) -> np.ndarray:
        return np.fromiter(map(load_domain(self.domain_name).entities.__contains__, keys), bool, len(keys))

    def find_errors(self, values: ColumnValues, params: NormalizationHyperparameters) -> pd.DataFrame:
        return judge_values(values, values.is_present, lambda text: self._judge_text(text, params))

    def _write_name(self, text: str) -> str:
        """Return a member's name in the case of the column."""
        key = build_spelling_key(text)
        case = self.code_case if len(key) <= _MAX_CODE_LENGTH else self.name_case
        listed_name = load_domain(self.domain_name).names.get(key, text)
        if case == MIXED and listed_name.lower() == text.lower() and not listed_name.islower():
            return listed_name
        return convert_case(text, case)

    def _get_canonical_text(self, entity: str, name: str = "") -> str:
        """Return the column's text for `entity`, or else `name` as the column would write it."""
        if entity in self.canonical_texts:
            return self.canonical_texts[entity]
        if not name or self._departs_from_register(entity, build_spelling_key(name)):
            domain = load_domain(self.domain_name)
            is_coded = self.register == "code" and entity.lower() in domain.entities
            name = entity if is_coded else domain.main_names[entity]
        return self._write_name(name)

    def _judge_text(self, text: str, params: NormalizationHyperparameters) -> Finding | None:
        domain, key, subject = load_domain(self.domain_name), build_spelling_key(text), self.domain_name
        if entity := domain.entities.get(key):
            if (canonical := self._get_canonical_text(entity, text)) == text:
                return None
            if canonical.lower() == text.lower():
                return Finding(
                    "case", f"the column writes it as {canonical!r}", params.lossless_probability, canonical
                )
            reason = f"it is another name of the {subject} that the column writes as {canonical!r}"
            probability = (
                params.doubtful_probability if key in self.ambiguous_keys else params.converted_probability
            )
            return Finding("alias", reason, probability, canonical)
        if (
            _GENERIC_KEY.fullmatch(key)
            or key.rstrip("?*") in domain.entities
            or len(text) > _MAX_JUDGED_LENGTH
        ):
            return None
        words = split_words(text)
        entities, is_complete = _find_mentioned_entities(domain, words)
        suggestion = self.canonical_texts.get(entities[0]) if len(entities) == 1 else None
        if suggestion and is_complete and not extract_marks(key).strip("()"):
            return Finding(
                "alias",
                f"it names only the {subject} {suggestion!r}",
                params.converted_probability,
                suggestion,
            )
        if not self.is_closed or len(entities) > 1:  # a list of members is no error
            return None
        if not entities and (misspelling := self._find_misspelled_name(key, words, params)):
            return misspelling
        reason = f"it is no known {subject}, unlike the column's other values"
        return (
            None
            if key in self.frequent_keys
            else Finding("domain", reason, params.doubtful_probability, suggestion)
        )

    def _find_misspelled_name(
        self, key: str, words: list[str], params: NormalizationHyperparameters
    ) -> Finding | None:
        """Suggest the nearest name, confidently if no other reading of `key` is plausible."""
        domain = load_domain(self.domain_name)
        max_distance = 2 if len(key) >= params.min_double_typo_length else 1
        neighbors = process.extract(
            key, domain.entities.keys(), scorer=OSA.distance, score_cutoff=max_distance, limit=None
        )
        nearest_keys = [name for name, distance, _ in neighbors if distance == neighbors[0][1]]
        counts = {name: self.cell_counts.get(domain.entities[name], 0) for name in nearest_keys}
        counts = {name: count for name, count in counts.items() if count or len(name) > _MAX_CODE_LENGTH}
        if not counts or len(key) <= _MAX_CODE_LENGTH:
            return None
        entity = domain.entities[best := max(counts, key=counts.__getitem__)]
        alternative_count = sum(
            count + 1 for name, count in counts.items() if domain.entities[name] != entity
        )
        is_dominant = counts[best] >= params.min_dominant_count
        if all(is_known_word(word, params.common_word_frequency) for word in words):
            if not counts[best] and key in self.frequent_keys and len(words) > 1:
                return None
            # One other letter makes another valid name of a word more often than of a phrase.
            is_typo = (
                is_dominant and len(words) > 1 and key not in self.frequent_keys and neighbors[0][1] == 1
            )
        else:
            is_typo = is_dominant or len(best) > _MAX_CODE_LENGTH + 1
        is_certain = is_typo and counts[best] + 1 >= params.min_dominant_count * alternative_count
        return Finding(
            "misspelling",
            f"it is no known {self.domain_name}, and is spelled almost like {domain.names[best]!r}",
            params.converted_probability if is_certain else params.doubtful_probability,
            self._get_canonical_text(entity, domain.names[best]),
        )


def _describe_members(domain: Domain, text_counts: Counter[str], key_counts: Counter[str]) -> pd.DataFrame:
    """Return one line for each text that names a member."""
    frame = pd.DataFrame(text_counts.items(), columns=["text", "cells"])
    frame["key"] = frame["text"].map(build_spelling_key)
    members = frame.assign(entity=frame["key"].map(domain.entities)).dropna()
    is_main_name = members["key"] == members["entity"].map(domain.main_names).map(build_spelling_key)
    return members.assign(
        key_cells=members["key"].map(key_counts),
        case=classify_case(pa.array(members["text"], pa.string())),
        register=np.select(
            [members["key"] == members["entity"].str.lower(), is_main_name], ["code", "name"], ""
        ),
        is_short=members["key"].str.len() <= _MAX_CODE_LENGTH,
        is_listed=members["text"] == members["key"].map(domain.names),
    )


def _find_ambiguous_keys(
    domain: Domain, key_counts: Counter[str], params: NormalizationHyperparameters
) -> tuple[str, ...]:
    """Return the keys of `domain` that are also in another domain, whose own names fill many cells."""
    ambiguous_keys: set[str] = set()
    for other in map(load_domain, DOMAINS):
        own_names = [
            key
            for key in other.entities.keys() & key_counts.keys()
            if key not in domain.entities and len(key) > _MAX_CODE_LENGTH
        ]
        if sum(map(key_counts.__getitem__, own_names)) > params.max_foreign_fraction * key_counts.total():
            ambiguous_keys |= other.entities.keys() & domain.entities.keys()
    return tuple(sorted(ambiguous_keys))


def _measure_membership(
    domain: Domain, key_counts: dict[str, int], params: NormalizationHyperparameters
) -> float:
    """Return the fraction of cells that are members, or 0 if the matches could be chance."""
    keys = domain.entities.keys() & key_counts.keys()
    entity_count = len({domain.entities[key] for key in keys})
    has_name = any(len(key) > _MAX_CODE_LENGTH for key in keys)
    has_many_codes = entity_count >= params.min_domain_codes and 2 * len(keys) > len(key_counts)
    is_shown = has_name or has_many_codes or len(domain.main_names) <= _SMALL_DOMAIN_SIZE
    return (
        sum(key_counts[key] for key in keys) / sum(key_counts.values())
        if is_shown and len(keys) >= 2
        else 0.0
    )


def _find_mentioned_entities(domain: Domain, words: list[str]) -> tuple[list[str], bool]:
    """Return the entities that phrases of `words` name, and whether all other words are neutral."""
    entities, is_complete, start = Counter[str](), True, 0
    while start < len(words):
        for length in range(min(_MAX_NAME_WORDS, len(words) - start), 0, -1):
            phrase = "".join(words[start : start + length])
            # A code of two letters is also a short word.
            if phrase in domain.entities and len(phrase) >= _MAX_CODE_LENGTH and phrase not in _NEUTRAL_WORDS:
                entities[domain.entities[phrase]] += 1
                break
        else:
            is_complete &= words[start] in _NEUTRAL_WORDS
        start += length
    return list(entities), is_complete
