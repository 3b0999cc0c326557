"""Seeded generators of linked data: tables that refer to each other by name, labelled graphs, and facts."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from holo.datasets.generators import generate_words, inject_typos, sample_zipf_indices


@dataclass(frozen=True)
class LinkedTables:
    tables: dict[str, pd.DataFrame]
    parent_rows: dict[tuple[str, str], np.ndarray]  # by child and parent table; -1 if the parent is absent

    def build_condition(self, min_similarity: float) -> str:
        """Return the join condition that compares each reference with the names of its parent table."""
        return " and ".join(
            f"jaccard({child}.{parent.removesuffix('s')}, {parent}.name, grams=2) >= {min_similarity}"
            for child, parent in self.parent_rows
        )

    def answer_questions(self, questions: pd.DataFrame) -> np.ndarray:
        """Return the true answer to each row of a `holo.multijoin` question table."""
        is_match = np.zeros(len(questions), bool)
        for link, indices in questions.groupby(["left_table", "right_table"]).indices.items():
            pairs = questions.iloc[indices]
            is_match[indices] = self.parent_rows[link][pairs["left_row"]] == pairs["right_row"]
        return is_match


def make_linked_tables(
    row_counts: Mapping[str, int],
    links: Mapping[tuple[str, str], float],
    seed: int = 0,
    words_per_row: float = 0.5,
) -> LinkedTables:
    """Generate tables with a `name`, in which a child refers to each parent by a misspelt name.

    The referring column is the parent table's name without a final `s`.

    `links` maps a child and a parent table to the fraction of references whose entity is in the parent table.
    A name has two words from a vocabulary of `words_per_row` words per row, so that a lower value gives more
    similar names.
    """
    rng = np.random.default_rng(seed)
    tables, absent_names = {}, {}
    for name, row_count in row_counts.items():
        words = generate_words(round(words_per_row * row_count) + 20, 2, rng).astype(object)
        first, second = (words[sample_zipf_indices(8 * row_count, len(words), rng)] for _ in range(2))
        names = rng.permutation(pd.unique(first + " " + second))
        tables[name], absent_names[name] = pd.DataFrame({"name": names[:row_count]}), names[row_count:]
    parent_rows = {}
    for (child, parent), present_fraction in links.items():
        rows = rng.integers(row_counts[parent], size=row_counts[child])
        is_present = rng.random(len(rows)) < present_fraction
        names = np.where(
            is_present,
            tables[parent]["name"].to_numpy(object)[rows],
            rng.choice(absent_names[parent], len(rows)),
        )
        typo_counts = rng.integers(1, 4, len(rows))
        for typo_index in range(typo_counts.max()):
            names = np.where(typo_counts > typo_index, inject_typos(names, rng), names)
        tables[child][parent.removesuffix("s")] = names
        parent_rows[child, parent] = np.where(is_present, rows, -1)
    return LinkedTables(tables, parent_rows)


def make_noisy_labels(
    classes: np.ndarray, pairs: np.ndarray, label_noise: float, pair_noise: float, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return one label per task of `classes`, and one answer per pair of `pairs`, `[2, pairs]`.

    A label is another class with probability `label_noise`, and an answer is flipped with `pair_noise`.
    """
    rng, class_count = np.random.default_rng(seed), classes.max() + 1
    shifts = (rng.random(len(classes)) < label_noise) * rng.integers(1, class_count, len(classes))
    is_same = (classes[pairs[0]] == classes[pairs[1]]) ^ (rng.random(pairs.shape[1]) < pair_noise)
    return (
        pd.DataFrame({"task": np.arange(len(classes)), "answer": (classes + shifts) % class_count}),
        pd.DataFrame(
            {"left_task": pairs[0], "right_task": pairs[1], "answer": np.where(is_same, "same", "different")}
        ),
    )


def sample_task_pairs(task_count: int, pair_count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `[2, pair_count]` pairs of different tasks uniformly, with replacement."""
    left = rng.integers(task_count, size=pair_count)
    return np.stack([left, (left + rng.integers(1, task_count, pair_count)) % task_count])


def make_company_facts(
    employee_count: int, seed: int = 0, noise_rate: float = 0.01
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the true facts about a company, and a copy in which `noise_rate` of the objects are wrong."""
    rng = np.random.default_rng(seed)
    team_count = employee_count // 6 + 1
    city_count = team_count // 4 + 2
    first_names, surnames = (
        generate_words(2 * employee_count, count, rng).astype(object) for count in (1, 2)
    )
    people = pd.unique(first_names + " " + surnames)[:employee_count]
    cities, countries, skills = np.split(
        pd.unique(generate_words(2 * city_count + 60, 3, rng))[: city_count + 26],
        [city_count, city_count + 6],
    )
    teams = ("Team " + pd.Series(np.arange(1, team_count + 1)).astype(str)).to_numpy(object)
    team_indices = np.concatenate(
        [np.arange(team_count), rng.integers(team_count, size=employee_count - team_count)]
    )
    team_cities, city_countries = rng.integers(city_count, size=team_count), rng.choice(countries, city_count)
    is_remote = rng.random(employee_count) < 0.3
    work_cities = team_cities[team_indices]
    home_cities = np.where(is_remote, rng.integers(city_count, size=employee_count), work_cities)
    members, partners = people[team_count:], rng.permutation(people)[: employee_count // 6 * 2].reshape(2, -1)
    relations = {
        "member_of": (people, teams[team_indices]),
        "led_by": (teams, people[:team_count]),
        "reports_to": (members, people[team_indices[team_count:]]),
        "based_in": (teams, cities[team_cities]),
        "located_in": (cities, city_countries),
        "works_in": (people, cities[work_cities]),
        "lives_in": (people, cities[home_cities]),
        "taxed_in": (people, city_countries[home_cities]),
        "shares_desk_with": (partners.ravel(), partners[::-1].ravel()),
        "has_skill": (np.repeat(people, 2), rng.choice(skills, 2 * employee_count)),
    }
    return build_fact_tables(relations, noise_rate, rng)


def build_fact_tables(
    relations: Mapping[str, tuple[np.ndarray, np.ndarray]], noise_rate: float, rng: np.random.Generator
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the facts of `relations`, which maps predicates to subjects and objects, and a noisy copy."""
    frames = (
        pd.DataFrame({"subject": subjects, "predicate": predicate, "object": objects})
        for predicate, (subjects, objects) in relations.items()
    )
    facts = pd.concat(frames).astype(str).drop_duplicates(ignore_index=True)
    wrong_objects = facts.groupby("predicate")["object"].transform(
        lambda objects: rng.permutation(objects.to_numpy(object))
    )
    return facts, facts.assign(
        object=facts["object"].mask(rng.random(len(facts)) < noise_rate, wrong_objects)
    )


def hold_out_claims(
    facts: pd.DataFrame, noisy_facts: pd.DataFrame, fraction: float, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a reference without `fraction` of the facts, and claims with a column `is_true`.

    The true claims are the held-out facts. A false claim is one of them with another object of its predicate.
    """
    rng = np.random.default_rng([seed, 1])
    is_held_out = rng.random(len(facts)) < fraction
    other_objects = facts.groupby("predicate")["object"].transform(
        lambda objects: rng.permutation(objects.to_numpy(object))
    )
    corrupted = facts.assign(object=other_objects)[is_held_out]
    is_false = ~pd.MultiIndex.from_frame(corrupted).isin(pd.MultiIndex.from_frame(facts))
    claims = pd.concat([facts[is_held_out].assign(is_true=True), corrupted[is_false].assign(is_true=False)])
    return noisy_facts[~is_held_out].reset_index(drop=True), claims.sample(
        frac=1, random_state=rng, ignore_index=True
    )


def write_graph_examples(output_directory: Path) -> None:
    """Write the example inputs of `holo multijoin`, `holo consensus --pairs` and `holo verify`."""
    links = {("papers", "authors"): 0.6, ("authors", "institutes"): 0.6}
    linked = make_linked_tables({"papers": 120, "authors": 80, "institutes": 30}, links)
    paper_authors, author_institutes = linked.parent_rows.values()
    paper_institutes = np.where(paper_authors >= 0, author_institutes[paper_authors], -1)
    results = pd.DataFrame({"authors_row": paper_authors, "institutes_row": paper_institutes})
    answers = pd.concat(
        pd.DataFrame({"left_table": child, "right_table": parent, "right_row": rows, "match": "yes"})[
            rows >= 0
        ]
        for (child, parent), rows in linked.parent_rows.items()
    )
    rng, colours = np.random.default_rng(1), np.array(["red", "green", "blue", "black", "white"])
    classes = rng.integers(len(colours), size=150)
    labels, pairs = make_noisy_labels(
        classes, sample_task_pairs(len(classes), 4 * len(classes), rng), 0.2, 0.05
    )
    reference, claims = hold_out_claims(*make_company_facts(150), 0.1)
    frames = {
        **{f"papers/{name}": table for name, table in linked.tables.items()},
        "papers/answers": answers.reset_index(names="left_row"),
        "papers/truth": results[paper_institutes >= 0].reset_index(names="papers_row"),
        "labels/labels": labels.assign(answer=colours[labels["answer"]]),
        "labels/pairs": pairs,
        "labels/truth": labels.assign(answer=colours[classes]),
        "company/facts": reference,
        "company/claims": claims,
    }
    for name, frame in frames.items():
        (path := output_directory / f"{name}.csv").parent.mkdir(parents=True, exist_ok=True)
        frame.to_csv(path, index=False, lineterminator="\n")
