import numpy as np
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from holo.similarity.tfidf import SparseVectors

CPU = torch.device("cpu")


def extract_trigrams(text):
    return {f" {text} "[start : start + 3] for start in range(len(text))}


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.text("ab é東", max_size=9), min_size=1, max_size=8))
def test_dot_products_count_shared_ngrams_and_words(texts):
    # Anagrams can collide; see test_word_vectors_distinguish_anagrams.
    words = set(" ".join(texts).split())
    assume(len({tuple(sorted(word)) for word in words}) == len(words))
    left, right = torch.cartesian_prod(*[torch.arange(len(texts))] * 2).flip(1).T
    for build_vectors, tokenize in (
        (SparseVectors.from_ngrams, extract_trigrams),
        (SparseVectors.from_words, lambda text: set(text.split())),
    ):
        expected = [len(tokenize(texts[i]) & tokenize(texts[j])) for i, j in zip(left, right, strict=True)]
        assert (
            build_vectors(np.array(texts, object), CPU).compute_dot_products(left, right).tolist() == expected
        )


def test_word_vectors_distinguish_anagrams():
    vectors = SparseVectors.from_words(np.array(["bé", "éb"], object), CPU)
    assert vectors.compute_dot_products(torch.tensor([0]), torch.tensor([1])).tolist() == [0]


def test_dense_projection_approximates_cosines():
    numbers = np.random.default_rng(0).integers(10**11, size=30_000)
    vectors = SparseVectors.from_ngrams(numbers.astype(str).astype(object), CPU).apply_idf()
    left = torch.arange(len(vectors))
    dense = vectors.project_to_dense(256)
    assert torch.allclose(vectors.compute_dot_products(left, left), torch.ones(len(left)), atol=1e-5)
    assert (
        vectors.compute_dot_products(left, left.roll(1)) - (dense * dense.roll(1, 0)).sum(1)
    ).abs().mean() < 0.05
