import numpy as np
import pytest
import torch
from rapidfuzz.distance import OSA

from holo.similarity.edit_operations import EDIT_TYPES, compute_edit_operations


def build_text_array(*values):
    return np.array(values, object)


@pytest.mark.parametrize(
    ("observed", "edit"),
    [
        ("Chixago", "replaced"),
        ("Chicagxo", "inserted"),
        ("Cicago", "deleted"),
        ("Chciago", "transposed"),
        ("Chiccago", "doubled"),
    ],
)
def test_edit_counts_distinguish_edit_types(observed, edit):
    _, operations = compute_edit_operations(
        build_text_array("Chicago", observed), torch.tensor([0]), torch.tensor([1])
    )
    assert operations.edit_counts[0].tolist() == [float(edit_type == edit) for edit_type in EDIT_TYPES]


def test_relation_flags_are_set_and_unrelated_pairs_are_dropped():
    pairs = [
        ("San Juan", "SAN\u00a0JUAN "),
        ("Bend", "Bend, Oregon, USA"),
        ("60608", "60680"),
        ("attack", "axxack"),
        ("Paris", "Windhoek"),
        ("x" * 600, "x" * 599),
    ]
    related, operations = compute_edit_operations(
        np.array(pairs, object).flatten(), *torch.arange(12).view(-1, 2).T
    )
    assert related.tolist() == [0, 1, 2, 3]
    flags = [
        operations.is_case_change,
        operations.is_prefix_or_suffix,
        operations.is_digit_change,
        operations.is_repeated_substitution,
    ]
    assert torch.equal(torch.stack(flags), torch.eye(4, dtype=torch.bool))


def test_batched_edit_operations_match_pairwise_computation(monkeypatch):
    monkeypatch.setattr("holo.similarity.edit_operations._MAX_HISTOGRAM_CELLS", 3000)
    rng = np.random.default_rng(0)
    words = build_text_array(
        *("".join(rng.choice(list("aAb 1\u00a0"), rng.integers(1, 6))) for _ in range(50))
    )
    sources, targets = torch.cartesian_prod(torch.arange(50), torch.arange(50)).T
    related, operations = compute_edit_operations(words, sources, targets)
    expected = {}
    for index, (source, target) in enumerate(zip(words[sources], words[targets], strict=True)):
        short, long = sorted((source, target), key=len)
        flags = (
            OSA.distance(source, target) <= 0.7 * len(long),
            source.lower().split() == target.lower().split(),
            long.startswith(short) or long.endswith(short),
        )
        if source != target and any(flags):
            expected[index] = (*flags, OSA.distance(source, target))
    fields = (
        operations.is_near,
        operations.is_case_change,
        operations.is_prefix_or_suffix,
        operations.edit_counts.sum(1),
    )
    assert (
        dict(zip(related.tolist(), zip(*(field.tolist() for field in fields), strict=True), strict=True))
        == expected
    )
