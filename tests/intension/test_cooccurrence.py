import itertools
from collections import Counter

import pytest
import torch

from holo.intension.cooccurrence import (
    Context,
    ContextTerm,
    CooccurrenceCounts,
    PaddedContexts,
    TrainingRowIndex,
)
from holo.intension.counting import count_cooccurrences
from holo.intension.tokens import Tokenizer
from holo.table.vocabulary import NULL_CODE
from holo.tensor_ops import unpack_keys

CPU, VALUE_COUNT = torch.device("cpu"), 4
SLOTS = [[(1,), (1, 2)], [(0,)], []]
CONTEXTS = PaddedContexts.from_lists(
    [[Context(tuple(map(ContextTerm, terms))) for terms in slots] for slots in SLOTS], CPU
)
COLUMNS = torch.arange(3).repeat_interleave(VALUE_COUNT)
TOKENIZER = Tokenizer(COLUMNS, torch.zeros_like(COLUMNS).bool(), torch.full_like(COLUMNS, NULL_CODE))


def make_random_tokens(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(VALUE_COUNT, (rows, 3), generator=generator) + VALUE_COUNT * torch.arange(3)
    codes[torch.rand(codes.shape, generator=generator) < 0.15] = NULL_CODE
    return TOKENIZER.tokenize_rows(codes)


@pytest.mark.parametrize("seed", range(5))
def test_count_support_leaves_own_row_out(seed):
    tokens = make_random_tokens(30, seed)
    counts, table = count_cooccurrences(tokens[:, :3], TOKENIZER, CONTEXTS), tokens.tolist()
    for row, column in itertools.product(range(30), range(2)):
        keys = CONTEXTS.compute_cell_keys(tokens, torch.tensor([row]), torch.tensor([column]))
        own_codes, values = tokens[row, [column]], torch.arange(VALUE_COUNT) + VALUE_COUNT * column
        groups = counts.find_groups(keys, keys == keys, own_codes)
        support = groups.count_support(torch.zeros_like(values), values, own_codes)
        for slot, terms in enumerate(SLOTS[column]):
            group_values = [
                other_row[column]
                for index, other_row in enumerate(table)
                if index != row
                and other_row[column] != NULL_CODE
                and all(other_row[t] == table[row][t] != NULL_CODE for t in terms)
            ]
            assert groups.sizes[0, slot] == len(group_values)
            assert support[:, slot].tolist() == [group_values.count(value) for value in values.tolist()]


@pytest.mark.parametrize("split", [0, 3, 11])
def test_from_parts_equals_counts_of_whole_table(split):
    tokens = make_random_tokens(12, split)
    whole, first, second = (
        count_cooccurrences(part[:, :3], TOKENIZER, CONTEXTS)
        for part in (tokens, tokens[:split], tokens[split:])
    )
    merged = CooccurrenceCounts.from_parts([first, second], COLUMNS)
    for name in ("value_counts", "column_totals", "singleton_counts"):
        assert torch.equal(getattr(merged, name), getattr(whole, name))
    for actual, expected in (
        (merged.group_counts, whole.group_counts),
        (merged.group_value_counts, whole.group_value_counts),
    ):
        assert torch.equal(actual.keys, expected.keys) and torch.equal(actual.sums, expected.sums)


def test_lookup_rows_returns_counted_codes():
    observed = torch.tensor([[0, 5], [1, 6], [2, 7], [3, 8]])
    counted = torch.tensor([[0, NULL_CODE], [1, 6], [4, 7], [NULL_CODE, NULL_CODE]])
    row_index = TrainingRowIndex.from_codes(observed[:2], counted[:2]) + TrainingRowIndex.from_codes(
        observed[1:3], counted[1:3]
    )
    assert torch.equal(row_index.lookup_rows(observed), counted)


@pytest.mark.parametrize("value_count", [3, 60, 5000])
def test_counts_equal_brute_force_with_bins_and_missing_values(value_count):
    """The largest case needs more than 64 bits for the combinations of five terms and a value."""
    generator, columns = torch.Generator().manual_seed(value_count), torch.arange(6).repeat(value_count)
    codes = 6 * torch.randint(value_count, (4000, 6), generator=generator) + torch.arange(6)
    codes = codes[torch.randint(4000, (6000,), generator=generator)]
    codes[torch.rand(codes.shape, generator=generator) < 0.03] = NULL_CODE
    tokenizer = Tokenizer(
        columns,
        torch.rand(len(columns), generator=generator) < 0.05,
        torch.randint(NULL_CODE, 4, columns.shape, generator=generator),
    )
    term_lists = [
        [ContextTerm(1, True)],
        [ContextTerm(2), ContextTerm(3, True)],
        map(ContextTerm, range(1, 6)),
    ]
    contexts = PaddedContexts.from_lists([[Context(tuple(terms)) for terms in term_lists], *[[]] * 5], CPU)
    counts, tokens = count_cooccurrences(codes, tokenizer, contexts), tokenizer.tokenize_rows(codes)

    keys = contexts.compute_cell_keys(tokens, torch.arange(6000), torch.zeros(6000, dtype=torch.long))
    expected = Counter(
        (key, code)
        for row_keys, code in zip(keys.tolist(), tokens[:, 0].tolist(), strict=True)
        for key in row_keys
        if NULL_CODE not in (key, code)
    )
    group_ids, pair_codes = unpack_keys(counts.group_value_counts.keys)
    pairs = zip(counts.group_counts.keys[group_ids].tolist(), pair_codes.tolist(), strict=True)
    assert dict(zip(pairs, counts.group_value_counts.sums.tolist(), strict=True)) == expected
    assert counts.column_totals.tolist() == (tokens[:, :6] != NULL_CODE).sum(0).tolist()
