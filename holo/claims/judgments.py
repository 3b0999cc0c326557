"""Encode a reference and claims, judge each claim by the mined rules, and cite the rule and the facts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from rapidfuzz import fuzz
from rapidfuzz.process import cpdist
from rapidfuzz.utils import default_process

from holo.claims.fact_graph import BODY_COLUMNS, NO_FACT, NO_STEP, BodyForm, FactGraph
from holo.claims.mining import RULE_KEY
from holo.normalization.text import normalize_text
from holo.rules.predicates import format_column_name
from holo.table.dtypes import TEXT_TYPE

TRIPLE_COLUMNS = ["subject", "predicate", "object"]
JUDGMENTS = SUPPORTED, REFUTED, UNKNOWN = "supported", "refuted", "unknown"
_MIN_ALIAS_SIMILARITY = (
    80  # of 100; an unlisted entity this similar to a listed one may be its other spelling
)
_MIN_SINGLETON_FRACTION = 0.5  # of a predicate's facts; below it, a new entity is more likely an alias
_DECIMAL_PATTERN = r"^(-?\d+)(?:(\.\d*[1-9])0*|\.0*)$"


@dataclass(frozen=True)
class EncodedTriples:
    """A reference and claims as codes. Entities and predicates that only claims have get the last codes."""

    facts: np.ndarray  # [3, facts], distinct
    fact_texts: pd.DataFrame  # the first reference row of each fact, indexed by its row number
    claims: np.ndarray  # [3, claims]
    entity_texts: np.ndarray  # normalized
    predicate_names: np.ndarray  # as first written

    @classmethod
    def from_frames(cls, reference: pd.DataFrame, claims: pd.DataFrame) -> Self:
        """Encode frames of `TRIPLE_COLUMNS`. `reference` has no blanks."""
        triples = pd.concat([reference, claims])
        entities, entity_texts = _encode_texts(triples[["subject", "object"]].to_numpy(object).ravel())
        predicates, _ = _encode_texts(triples["predicate"].to_numpy(object))
        codes = np.stack([entities[::2], predicates, entities[1::2]])
        is_first = ~pd.DataFrame(codes[:, : len(reference)].T).duplicated().to_numpy()
        predicate_names = triples["predicate"].to_numpy(object)[np.unique(predicates, return_index=True)[1]]
        facts, claim_codes = np.split(codes, [len(reference)], 1)
        return cls(facts[:, is_first], reference[is_first], claim_codes, entity_texts, predicate_names)

    @cached_property
    def graph(self) -> FactGraph:
        return FactGraph.from_facts(self.facts, len(self.entity_texts))

    @cached_property
    def is_listed(self) -> np.ndarray:
        """Whether the reference has each claim's subject, predicate and object, `[3, claims]`."""
        last_entity = self.facts[::2].max()
        return self.claims <= np.array([[last_entity], [self.facts[1].max()], [last_entity]])


def format_rules(rules: pd.DataFrame, predicate_names: np.ndarray) -> list[str]:
    """Write each rule like `works_in(x, z) and located_in(z, y) => taxed_in(x, y)`."""

    def format_atom(step: int, source: str, target: str) -> str:
        arguments = (target, source) if step % 2 else (source, target)
        return f"{format_column_name(predicate_names[step // 2])}({', '.join(arguments)})"

    def format_rule(predicate: int, form: int, first_step: int, second_step: int, is_positive: bool) -> str:
        start, other = ("y", "x") if form == BodyForm.OTHER_SUBJECT else ("x", "y")
        end = other if form == BodyForm.PATH else "w"
        atoms = [format_atom(first_step, start, end)]
        if second_step != NO_STEP:
            atoms = [format_atom(first_step, start, "z"), format_atom(second_step, "z", end)]
        atoms += [f"w != {other}"] * (form != BodyForm.PATH)
        return (
            f"{' and '.join(atoms)} => {'' if is_positive else 'not '}{format_atom(2 * predicate, 'x', 'y')}"
        )

    return list(map(format_rule, *(rules[name] for name in (*RULE_KEY, "is_positive"))))


def judge_claims(triples: EncodedTriples, rules: pd.DataFrame) -> pd.DataFrame:
    """Return `verdict, confidence, rule, facts, reference_rows, reason` for each claim.

    `rules` are those of `mine_rules`, with their text in the column `rule`.
    """
    claim_count = triples.claims.shape[1]
    stated_facts = triples.graph.find_facts(*triples.claims)
    evidence = _find_evidence(
        triples, rules, np.flatnonzero((stated_facts == NO_FACT) & triples.is_listed[1])
    )
    is_alias = _find_possible_aliases(triples, evidence)
    support, refutation = (
        _cite_evidence(triples, evidence[mask].drop_duplicates("claim").set_index("claim"))
        for mask in (evidence["is_positive"], ~evidence["is_positive"] & ~is_alias)
    )
    stated_claims = np.flatnonzero(stated_facts != NO_FACT)
    stated = pd.DataFrame(
        {"rule": "", "confidence": 1.0, "first_fact": stated_facts[stated_claims], "second_fact": NO_FACT},
        stated_claims,
    )
    disputed_claims = support.index.intersection(refutation.index)
    disputes = pd.DataFrame(
        {
            name: support[name][disputed_claims] + " | " + refutation[name][disputed_claims]
            for name in ("rule", "facts", "reference_rows")
        }
    )
    judgments = pd.concat(
        [
            _cite_evidence(triples, stated).assign(verdict=SUPPORTED, reason="stated in the reference"),
            support.drop(disputed_claims).assign(verdict=SUPPORTED, reason="implied by a rule"),
            refutation.drop(disputed_claims).assign(verdict=REFUTED, reason="contradicted by a rule"),
            disputes.assign(verdict=UNKNOWN, reason="rules disagree"),
        ]
    ).reindex(range(claim_count))
    is_blank = (triples.entity_texts[triples.claims[::2]] == "").any(0) | (
        triples.predicate_names[triples.claims[1]] == ""
    )
    reasons = np.select(
        [is_blank, *~triples.is_listed[[1, 0, 2]]],
        [
            "a cell is blank",
            *(f"the {role} is not in the reference" for role in ("predicate", "subject", "object")),
        ],
        "no rule applies",
    )
    defaults = {
        "verdict": UNKNOWN,
        "reason": pd.Series(reasons),
        "rule": "",
        "facts": "",
        "reference_rows": "",
    }
    return judgments.fillna(defaults)[["verdict", "confidence", "rule", "facts", "reference_rows", "reason"]]


def _encode_texts(texts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Factorize `texts`, ignoring letter case, spacing and the trailing zeros of a decimal."""
    raw_codes, raw_texts = pd.factorize(texts)
    folded = pc.utf8_lower(normalize_text(pa.array(raw_texts, TEXT_TYPE)))
    codes, distinct_texts = pd.factorize(
        pc.replace_substring_regex(folded, _DECIMAL_PATTERN, r"\1\2").to_numpy(False)
    )
    return codes[raw_codes], distinct_texts


def _find_evidence(triples: EncodedTriples, rules: pd.DataFrame, claim_indices: np.ndarray) -> pd.DataFrame:
    """Return one row for each `claim` and rule that applies, with its facts, most confident first."""
    subjects, predicates, objects = triples.claims[:, claim_indices]
    batches = []
    for bodies in triples.graph.iterate_bodies(subjects, objects):
        pairs = bodies["pair"].to_numpy()
        bodies = bodies.assign(claim=claim_indices[pairs], predicate=predicates[pairs])
        batches.append(bodies.merge(rules, on=["predicate", *BODY_COLUMNS]))
    evidence = pd.concat(batches)
    # Positive rules are rated on pairs of different entities, so a path back to its start shows nothing.
    is_reflexive = (triples.claims[0] == triples.claims[2])[evidence["claim"]]
    evidence = evidence[~(is_reflexive & evidence["is_positive"])]
    return evidence.sort_values("confidence", ascending=False, kind="stable", ignore_index=True)


def _find_possible_aliases(triples: EncodedTriples, evidence: pd.DataFrame) -> np.ndarray:
    """Return whether the claim's entity may be another name of the different entity that the rule found.

    That can only be if the reference lacks the claim's entity. Such an entity counts as different if the
    predicate mostly has new values, and if it is a dissimilar text, or other digits in the same format.
    """
    positions, claims = (
        np.where(evidence["form"] == BodyForm.OTHER_SUBJECT, 0, 2),
        evidence["claim"].to_numpy(),
    )
    is_alias = ~triples.is_listed[positions, claims]
    positions, claims = positions[is_alias], claims[is_alias]
    facts = pd.DataFrame(triples.facts.T)
    singleton_fractions = np.stack(
        [(~facts.duplicated([1, position], keep=False)).groupby(facts[1]).mean() for position in range(3)]
    )
    is_open_vocabulary = singleton_fractions[positions, triples.claims[1, claims]] >= _MIN_SINGLETON_FRACTION
    texts = [
        pd.Series(triples.entity_texts[codes], dtype=str)
        for codes in (triples.claims[positions, claims], evidence["end"].to_numpy()[is_alias])
    ]
    has_digits = texts[0].str.contains(r"\d") & texts[1].str.contains(r"\d")
    claimed_shapes, listed_shapes = (side.str.replace(r"-?\d+(\.\d+)?", "0", regex=True) for side in texts)
    claimed_digits, listed_digits = (side.str.findall(r"[1-9]\d*").map(sorted) for side in texts)
    is_other_number = has_digits & (claimed_shapes == listed_shapes) & (claimed_digits != listed_digits)
    similarities = cpdist(*texts, scorer=fuzz.WRatio, processor=default_process)
    is_other_text = (
        is_open_vocabulary & ~has_digits & (similarities < _MIN_ALIAS_SIMILARITY) & (texts[0] != "")
    )
    is_alias[is_alias] = ~(is_other_number | is_other_text)
    return is_alias


def _cite_evidence(triples: EncodedTriples, evidence: pd.DataFrame) -> pd.DataFrame:
    """Return `rule` and `confidence` of `evidence`, with its facts and their rows as text."""
    citations, row_numbers = [], []
    for name in ("first_fact", "second_fact"):
        facts = (
            triples.fact_texts.iloc[evidence[name]]
            .reset_index(names="row")
            .set_axis(evidence.index)
            .astype(str)
        )
        citations.append(facts["predicate"] + "(" + facts["subject"] + ", " + facts["object"] + ")")
        row_numbers.append(facts["row"])
    has_one_fact = evidence["second_fact"] == NO_FACT
    return evidence[["rule", "confidence"]].assign(
        facts=citations[0].where(has_one_fact, citations[0] + " and " + citations[1]),
        reference_rows=row_numbers[0].where(has_one_fact, row_numbers[0] + " " + row_numbers[1]),
    )
