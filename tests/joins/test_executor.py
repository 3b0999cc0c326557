import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from holo.array_ops import concatenate_pairs
from holo.errors import InputError
from holo.joins import executor, indexes, planner, sketch_scan
from holo.joins.executor import SimilarityJoin
from holo.joins.parser import format_predicate, parse_condition
from holo.joins.settings import JoinSettings
from holo.joins.sketch_scan import SketchScan

SINGLE_PREDICATES = [
    *(f"edit(a) <= {edits}" for edits in (0, 1, 2, 3, 7, 500)),
    *(f"edit_similarity(a) >= {threshold}" for threshold in (0.1, 0.5, 0.6, 0.75, 0.8, 1)),
    *(
        f"{function}(a{grams}) >= {threshold}"
        for function in ("jaccard", "cosine")
        for grams, threshold in (
            ("", 0.5),
            ("", 1),
            (", grams=1", 0.8),
            (", grams=2", 0.2),
            (", grams=4", 0.6),
        )
    ),
    "edit(a, b) < 2",
    "edit(a) = 2",
    "edit(a) > 20",
    "jaccard(a, b) > 0.5",
    "cosine(a) < 0.1",
]
COMPOUND_CONDITIONS = [
    "jaccard(a, b, grams=2) >= 0.5 and edit(b, a) <= 3",
    "edit(a) <= 1 or cosine(b) >= 0.7",
    "equal(a, b) or equal(b, a)",
    "edit(b) <= 9 and equal(a)",
    "jaccard(a, grams=2) >= 0.3 and equal(a, b)",
    "(equal(a) or edit(a, 'ab') <= 1) and edit(b) >= 1 and edit_similarity(b) > 0.3",
]
TOP_K_CONDITIONS = [
    "edit(a)",
    "jaccard(a, grams=2)",
    "edit_similarity(a, b)",
    "edit(a) and edit(b)",
    "edit(a) <= 3",
]


@pytest.fixture(params=["planned", "indexed", "sketched"])
def find_pairs(request, monkeypatch, to_table):
    """Run a join. Small tables are scanned in one batch, so the other modes force a generator."""
    if request.param == "sketched":
        monkeypatch.setattr(planner, "SegmentIndex", lambda scorer, bound, _: SketchScan(scorer, bound))
        monkeypatch.setattr(planner, "PrefixIndex", planner.SegmentIndex)
        monkeypatch.setattr(sketch_scan, "_BLOCK_PAIRS", 300)
        monkeypatch.setattr(sketch_scan, "_BATCH_TOKENS", 1000)
    if request.param != "planned":
        monkeypatch.setattr(planner.JoinPlanner, "_estimate_index_cost", lambda *_: -1)
        monkeypatch.setattr(indexes, "_SEGMENT_LOOKUP_COST", 0)
        monkeypatch.setattr(indexes, "_CHARACTER_BATCH_SIZE", 200)
        for module, name in [
            (planner, "RANGE_BATCH_SIZE"),
            (planner, "ENTRY_BATCH_SIZE"),
            (executor, "ENTRY_BATCH_SIZE"),
        ]:
            monkeypatch.setattr(module, name, 600)

    def run_join(left, right, condition, top=None, blanks_match=False):
        join = SimilarityJoin(
            to_table(left),
            to_table(right),
            condition,
            top,
            JoinSettings(blanks_match=blanks_match, threads=2),
        )
        return list(zip(*(rows.tolist() for rows in concatenate_pairs(join)), strict=True))

    return run_join


@pytest.mark.parametrize("on", SINGLE_PREDICATES + COMPOUND_CONDITIONS)
def test_join_equals_brute_force(on, find_pairs, make_records, brute_force_join):
    condition, pair_count = parse_condition(on), 0
    for seed in range(4):
        left, right = make_records(45, seed, 30), make_records(40, seed, 30) if (seed + len(on)) % 2 else None
        expected = brute_force_join(left, right, condition, None, seed > 1)
        assert find_pairs(left, right, condition, None, seed > 1) == expected
        pair_count += len(expected)
    assert pair_count


@pytest.mark.parametrize("on", TOP_K_CONDITIONS + COMPOUND_CONDITIONS[:2])
def test_top_k_equals_brute_force(on, find_pairs, make_records, brute_force_join):
    condition = parse_condition(on)
    for seed, count in enumerate((1, 3, 2, 100)):
        left, right = make_records(35, seed), make_records(30, seed) if seed % 2 else None
        assert find_pairs(left, right, condition, count) == brute_force_join(left, right, condition, count)


def test_generated_tables_join_like_brute_force(find_pairs, brute_force_join):
    texts = st.text("ab я東😀\0", max_size=6)
    tables = st.lists(st.fixed_dictionaries({"a": texts, "b": texts}), max_size=6)
    conditions = st.sampled_from(SINGLE_PREDICATES + COMPOUND_CONDITIONS + TOP_K_CONDITIONS).map(
        parse_condition
    )

    @settings(max_examples=120, derandomize=True, deadline=None, database=None)
    @given(st.tuples(tables, st.none() | tables, conditions, st.sampled_from([None, None, 2]), st.booleans()))
    def check_example(arguments):
        assert find_pairs(*arguments) == brute_force_join(*arguments)

    check_example()


def test_segment_index_handles_mixed_text_lengths(find_pairs):
    long_text = "".join(np.random.default_rng(0).choice(list("abcdefgh"), 400))
    left = [{"a": text, "b": ""} for text in (long_text, "abc", long_text[:-9] + "x", "abd")]
    assert find_pairs(left, None, parse_condition("edit_similarity(a) >= 0.6")) == [(0, 2), (1, 3)]


@pytest.mark.parametrize("on", ["edit_similarity(a) >= 0.95", "jaccard(a, grams=3) >= 0.9"])
def test_long_texts_of_common_words_are_compared_by_sketches(on, to_table):
    rng = np.random.default_rng(0)
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghijkl"), (300, 8))])
    texts = list(map(" ".join, words[rng.zipf(1.3, (600, 50)) % len(words)]))
    rows = [{"a": text, "b": ""} for text in (*texts, texts[0] + "x", texts[9][2:])]
    join = SimilarityJoin(to_table(rows), None, parse_condition(on))
    assert [indices.tolist() for indices in concatenate_pairs(join)] == [[0, 9], [600, 601]]
    assert join.clause_plans[0].generator.name == "sketches"


def test_most_selective_predicate_drives_the_plan(to_table):
    rng = np.random.default_rng(0)
    rows = [{"a": str(rng.integers(2)), "b": rng.bytes(6).hex()} for _ in range(2000)]
    join = SimilarityJoin(to_table(rows), None, parse_condition("equal(a) and edit(b) <= 1"))
    list(join)
    assert [
        (format_predicate(plan.driving_predicate), plan.generator.name) for plan in join.clause_plans
    ] == [("edit(b) <= 1", "segments")]


@pytest.mark.parametrize("predicate", ["edit(b) <= 1", "jaccard(b, grams=2) >= 0.8", "equal(b)"])
def test_index_candidates_satisfy_equality_predicates(predicate, to_table):
    rows = [{"a": f"{number % 50:02}" * 3, "b": f"{number // 50:02}" * 3} for number in range(2500)]
    join = SimilarityJoin(to_table(rows), None, parse_condition(f"equal(a) and {predicate}"))
    generator = join.planner.plan_clause(join.condition.clauses[0]).generator
    left, right = generator.generate_candidates(
        generator.find_ranges(np.arange(2500), upper_triangle_only=False)
    )
    assert len(left) >= 2500 and (left % 50 == right % 50).all()
    assert len(left) < 10 * 2500


def test_top_k_skips_surplus_duplicate_rows(to_table):
    rows = to_table([{"a": text, "b": ""} for text in ["same"] * 30_000 + ["some"]])
    join = SimilarityJoin(rows, None, parse_condition("edit(a)"), top=2)
    assert join.tables.eligible_right_rows.tolist() == [0, 1, 2, 30_000]
    matches = concatenate_pairs(join)[1].reshape(-1, 2).tolist()
    assert matches == [[1, 2], [0, 2]] + [[0, 1]] * 29_999


def test_large_result_streams_and_max_pairs_fails_early(to_table):
    duplicates, loose_condition = to_table([{"a": "x", "b": ""}] * 15_000), parse_condition("edit(a) <= 1")
    left, _ = next(iter(SimilarityJoin(duplicates, None, loose_condition)))
    assert 0 < len(left) <= planner.ENTRY_BATCH_SIZE + len(duplicates)
    with pytest.raises(InputError, match="more than 50,000,000 pairs"):
        next(
            iter(SimilarityJoin(duplicates, None, loose_condition, None, JoinSettings(max_pairs=50_000_000)))
        )


@pytest.mark.parametrize("embedding", ["grams", "stringmap"])
@pytest.mark.parametrize(("on", "top"), [("edit(a) <= 2", None), ("jaccard(a, grams=2)", 2)])
def test_approximate_join_estimates_its_recall(embedding, on, top, to_table, make_records):
    rows, condition = to_table(make_records(300, 1)), parse_condition(on)
    overrides = {"approximate.enabled": True, "approximate.embedding": embedding, "approximate.neighbours": 4}
    approximate_join = SimilarityJoin(rows, None, condition, top, JoinSettings().with_overrides(overrides))
    approximate_pairs, exact_pairs = (
        set(zip(*concatenate_pairs(join), strict=True))
        for join in (approximate_join, SimilarityJoin(rows, None, condition, top))
    )
    assert top or approximate_pairs <= exact_pairs
    assert approximate_join.recall["estimate"] == pytest.approx(
        len(approximate_pairs & exact_pairs) / len(exact_pairs), abs=1e-4
    )
    assert approximate_join.recall["estimate"] > 0.5
