"""Mine positive and negative Horn rules of up to two steps from a reference that is incomplete and noisy.

Rules are rated by cross-validation. A hidden fact is a true example, and the same fact with another subject
or object is a false example. As in RuDiK (Ortona et al., ICDE 2018), some false examples join entities that
are close in the graph, and a rule is selected by the examples that it adds to the rules before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from holo.array_ops import pack_row_pairs, rank_within_runs, split_by_size
from holo.claims.fact_graph import BODY_COLUMNS, NO_FACT, NO_STEP, BodyForm, FactGraph
from holo.settings import fraction_field

RULE_KEY = ["predicate", *BODY_COLUMNS]
_RULE_DTYPES = {
    **dict.fromkeys(RULE_KEY, int),
    "is_positive": bool,
    "confidence": float,
    "support": float,
    "exceptions": float,
}
_FACT_BATCH_SIZE = 20_000  # example facts whose bodies are in memory together
_PAIR_BATCH_SIZE = 1 << 22


@dataclass
class RuleMiningSettings:
    min_confidence: float = fraction_field(0.9)
    """Minimum confidence of a rule: a lower bound on its precision, if half of all claims are true."""
    examples: int = 2000
    """Maximum number of facts of each predicate on which rules are rated."""
    folds: int = 10
    """Number of parts in which the example facts are hidden from the reference."""
    near_fraction: float = fraction_field(0.5)
    """Fraction of the false examples that replace an entity with one at most two steps away."""
    min_exception_weight: float = fraction_field(0.3)
    """Minimum weight of a predicted fact that the reference lacks, for a many-valued predicate."""


def mine_rules(
    graph: FactGraph, facts: np.ndarray, predicates: np.ndarray, settings: RuleMiningSettings, seed: int
) -> pd.DataFrame:
    """Return the rules that conclude or deny one of `predicates`, each in descending order of confidence.

    The columns are `RULE_KEY`, `is_positive`, `confidence`, and `support` and `exceptions`, which are the
    weighted numbers of examples that the rule judges correctly and wrongly.
    """
    rng = np.random.default_rng(seed)
    order = rng.permutation(np.flatnonzero(np.isin(facts[1], predicates)))
    order = order[facts[1, order].argsort(kind="stable")]
    ranks = rank_within_runs(facts[1, order])
    sampled_facts = order[ranks < settings.examples]
    rules = [pd.DataFrame(columns=list(_RULE_DTYPES)).astype(_RULE_DTYPES)]
    for batch in split_by_size(np.bincount(facts[1, sampled_facts])[predicates], _FACT_BATCH_SIZE):
        batch_facts = sampled_facts[np.isin(facts[1, sampled_facts], predicates[batch])]
        examples = _sample_examples(graph, facts, batch_facts, settings.near_fraction, rng)
        coverage = _cross_validate_bodies(graph, batch_facts, examples, settings.folds)
        covered_predicates = examples["predicate"].to_numpy()[coverage["example"]]
        for predicate in predicates[batch]:
            miner = _PredicateMiner(graph, facts[:, facts[1] == predicate], settings, rng)
            predicate_rules = miner.select_rules(coverage[covered_predicates == predicate], examples)
            rules.append(predicate_rules.assign(predicate=predicate))
    return pd.concat(rules, ignore_index=True).sort_values(
        ["predicate", "confidence"], ascending=[True, False], kind="stable", ignore_index=True
    )


def compute_confidence(support: np.ndarray, exceptions: np.ndarray) -> np.ndarray:
    """Return the precision after raising `exceptions` by one standard deviation of a Poisson count."""
    return support / (support + exceptions + np.sqrt(exceptions) + 1)


def _cross_validate_bodies(
    graph: FactGraph, sampled_facts: np.ndarray, examples: pd.DataFrame, fold_count: int
) -> pd.DataFrame:
    """Return each `example` and body that holds for it while its fold of `sampled_facts` is hidden."""
    batches = []
    for fold in range(min(fold_count, len(sampled_facts))):
        indices = np.flatnonzero(examples["source"] % fold_count == fold)
        pairs = examples["subject"].to_numpy()[indices], examples["object"].to_numpy()[indices]
        for bodies in graph.hide_facts(sampled_facts[fold::fold_count]).iterate_bodies(*pairs):
            batches.append(bodies[BODY_COLUMNS].assign(example=indices[bodies["pair"]]).astype(np.int32))
    return pd.concat(batches, ignore_index=True)


def _sample_examples(
    graph: FactGraph,
    facts: np.ndarray,
    sampled_facts: np.ndarray,
    near_fraction: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return triples with the weights `true` and `false`, and `source`, an index into `sampled_facts`.

    The false examples of a fact weigh 1 together, less those that turn out to be facts.
    """
    triples = subjects, predicates, objects = facts[:, sampled_facts]
    by_predicate, fact_counts = facts[1].argsort(kind="stable"), np.bincount(facts[1])

    def sample_entities(position: int) -> np.ndarray:
        starts = (fact_counts.cumsum() - fact_counts)[predicates]
        return facts[position, by_predicate[starts + rng.integers(fact_counts[predicates])]]

    def sample_near_entities(starts: np.ndarray, position: int) -> np.ndarray:
        """Walk one or two steps. If the entity there never has this role, take a random one that does."""
        ends = graph.edges.sample_neighbours(starts, rng)
        ends = np.where(rng.random(len(ends)) < 0.5, ends, graph.edges.sample_neighbours(ends, rng))
        has_role = np.isin(pack_row_pairs(predicates, ends), pack_row_pairs(facts[1], facts[position]))
        return np.where(has_role & (ends != triples[position]), ends, sample_entities(position))

    false_triples = (
        (subjects, predicates, sample_entities(2), 1 - near_fraction),
        (subjects, predicates, sample_near_entities(subjects, 2), near_fraction / 2),
        (sample_near_entities(objects, 0), predicates, objects, near_fraction / 2),
    )
    names = ["subject", "predicate", "object"]
    frames = [pd.DataFrame(triples.T, columns=names).assign(true=1.0, false=0.0)]
    for *triple, weight in false_triples:
        frame = pd.DataFrame(dict(zip(names, triple, strict=True))).assign(true=0.0, false=weight)
        frames.append(frame[graph.find_facts(*triple) == NO_FACT])
    return pd.concat(frames).reset_index(names="source")


class _PredicateMiner:
    """Selects the rules of one predicate, whose `[3, facts]` codes are `facts`."""

    def __init__(
        self, graph: FactGraph, facts: np.ndarray, settings: RuleMiningSettings, rng: np.random.Generator
    ) -> None:
        self.graph, self.facts, self.settings, self.rng = graph, facts, settings, rng
        self.step = 2 * int(facts[1, 0])

    def select_rules(self, coverage: pd.DataFrame, examples: pd.DataFrame) -> pd.DataFrame:
        """`coverage` pairs each `example`, an index into `examples`, with each body that holds for it."""
        example_indices = coverage["example"].to_numpy()
        groups = coverage.groupby(BODY_COLUMNS)
        body_indices, bodies = (
            groups.ngroup().to_numpy(),
            groups.size().index.to_frame(index=False).astype(int),
        )
        incidence = csr_array(
            (np.ones(len(coverage)), (body_indices, example_indices)), (len(bodies), len(examples))
        )
        weights = examples[["true", "false"]].to_numpy()
        bodies[["true", "false"]] = incidence @ weights
        rules = [self._select_positive_rules(bodies), self._select_negative_rules(bodies, incidence, weights)]
        return pd.concat([*rules, *self._rate_functional_rules()])[list(_RULE_DTYPES)[1:]]

    def _select_positive_rules(self, bodies: pd.DataFrame) -> pd.DataFrame:
        rules = _rate_rules(bodies[bodies["form"] == BodyForm.PATH], is_positive=True)
        rules = rules[rules["confidence"] >= self.settings.min_confidence]
        precisions = list(map(self._estimate_body_precision, rules["first_step"], rules["second_step"]))
        rules = rules.assign(confidence=np.minimum(rules["confidence"], precisions))
        return rules[rules["confidence"] >= self.settings.min_confidence]

    def _estimate_body_precision(self, first_step: int, second_step: int) -> float:
        """Return the fraction of a path's predictions that are facts, for entities that have the predicate.

        This is the partial completeness confidence of AMIE (Galárraga et al., WWW 2013), taken from the side
        with fewer values per entity. The more values an entity has, the more likely a prediction is true but
        missing.
        """
        steps, (starts, ends) = (
            [step for step in (first_step, second_step) if step != NO_STEP],
            self.facts[::2],
        )
        if len(np.unique(ends)) > len(np.unique(starts)):
            steps, starts, ends = [step ^ 1 for step in reversed(steps)], ends, starts
        anchors, edges, shape = np.unique(starts), self.graph.edges, (len(self.graph.edges.offsets) - 1,) * 2
        weight = max(len(anchors) / len(starts), self.settings.min_exception_weight)
        anchors = self.rng.permutation(anchors)[: self.settings.examples]
        known, first, *rest = (
            csr_array((np.ones(len(sources)), (sources, targets)), shape)
            for sources, targets in (
                (starts, ends),
                *((edges.sources[edges.steps == step], edges.targets[edges.steps == step]) for step in steps),
            )
        )
        if rest:  # a path through a hub predicts many pairs, so limit the sample by their number
            sizes = (first[anchors] @ rest[0].sum(1)).astype(np.int64)
            anchors = anchors[next(split_by_size(sizes, _PAIR_BATCH_SIZE))]
        predictions = (first[anchors] @ rest[0] if rest else first[anchors]) > 0
        rows, columns = predictions.nonzero()
        hit_count = predictions.multiply(known[anchors]).sum()
        reflexive_count = 0 if (starts == ends).any() else (anchors[rows] == columns).sum()
        return hit_count / max(hit_count + weight * (len(rows) - reflexive_count - hit_count), 1)

    def _select_negative_rules(
        self, bodies: pd.DataFrame, incidence: csr_array, weights: np.ndarray
    ) -> pd.DataFrame:
        """Select greedily, so that the exceptions of many rules cannot add up to a low precision."""
        rules, min_confidence = _rate_rules(bodies, is_positive=False), self.settings.min_confidence
        # A path that ends elsewhere refutes a claim only if it normally ends at the true entity.
        is_reversed, has_two_steps = rules["form"] == BodyForm.OTHER_SUBJECT, rules["second_step"] != NO_STEP
        first, second = rules["first_step"], rules["second_step"]
        path_keys = [
            first.mask(is_reversed, second.where(has_two_steps, first) ^ 1),
            second.mask(is_reversed & has_two_steps, first ^ 1),
        ]
        paths = bodies[bodies["form"] == BodyForm.PATH].set_index(BODY_COLUMNS[1:])["true"]
        hit_counts = paths.reindex(pd.MultiIndex.from_arrays(path_keys), fill_value=0).to_numpy()
        accuracies = np.where(
            rules["form"] == BodyForm.PATH, 1, compute_confidence(hit_counts, rules["exceptions"])
        )
        rules["confidence"] = np.minimum(rules["confidence"], accuracies)
        rules = rules[rules["confidence"] >= min_confidence].sort_values(
            "confidence", ascending=False, kind="stable"
        )
        is_covered, selected_indices = np.zeros(len(weights), bool), []
        for index in rules.index:
            covered_examples = incidence.indices[incidence.indptr[index] : incidence.indptr[index + 1]]
            true_weight, false_weight = weights[covered_examples[~is_covered[covered_examples]]].sum(0)
            if false_weight > min_confidence * (true_weight + false_weight):
                is_covered[covered_examples] = True
                selected_indices.append(index)
        return rules.loc[selected_indices]

    def _rate_functional_rules(self) -> Iterator[pd.DataFrame]:
        """Rate the rules that a subject has one object, and that an object has one subject.

        A false example cannot test them, as the fact that refutes it is hidden. They would refute one false
        claim for each entity that has one value, and their exceptions are the facts of entities that have
        several.
        """
        for form, step, entities in (
            (BodyForm.OTHER_OBJECT, self.step, self.facts[0]),
            (BodyForm.OTHER_SUBJECT, self.step + 1, self.facts[2]),
        ):
            value_counts = np.bincount(entities)
            body = dict(zip(BODY_COLUMNS, (int(form), step, NO_STEP), strict=True))
            weights = {"true": (value_counts > 1) @ value_counts, "false": (value_counts == 1).sum()}
            rule = _rate_rules(pd.DataFrame([body | weights]), is_positive=False)
            yield rule[rule["confidence"] >= self.settings.min_confidence]


def _rate_rules(bodies: pd.DataFrame, is_positive: bool) -> pd.DataFrame:
    support, exceptions = (bodies[name] for name in (("true", "false") if is_positive else ("false", "true")))
    return bodies.assign(
        is_positive=is_positive,
        support=support,
        exceptions=exceptions,
        confidence=compute_confidence(support, exceptions),
    )
