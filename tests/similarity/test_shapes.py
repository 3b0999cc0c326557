import numpy as np
import torch

from holo.similarity.shapes import TextShapes, hash_sequences, pack_prefixes, sum_by_text

CPU = torch.device("cpu")


def make_texts(count=3000):
    rng = np.random.default_rng(0)
    return np.array(["".join(rng.choice(list("aB7 é\n"), rng.integers(7))) for _ in range(count)], object)


def test_pack_prefixes_truncates_and_appends_suffix():
    characters = pack_prefixes(np.array(["", "ab", "a😀cdef"], object), 3, CPU, "$")
    assert "".join(map(chr, characters.code_points.tolist())) == "$ab$a😀c$"
    assert sum_by_text(characters, torch.ones_like(characters.code_points)).tolist() == [1, 3, 4]


def test_hash_sequences_is_equal_only_for_equal_texts():
    texts = np.append(make_texts(), ["\0", "\0\0"])
    characters = pack_prefixes(texts, 10, CPU)
    hashes = hash_sequences(characters, characters.code_points).tolist()
    assert len(set(hashes)) == len(set(texts)) == len(set(zip(hashes, texts, strict=True)))


def test_shapes_expand_to_the_classes_of_every_text():
    characters = pack_prefixes(make_texts(), 3, CPU)
    groups = torch.arange(len(characters.lengths)) % 3
    shapes = TextShapes.from_classes(characters, characters.character_classes, groups)
    assert len(shapes.text_indices) < len(groups) / 2
    assert torch.equal(shapes.expand_to_characters(shapes.classes, characters), characters.character_classes)
    assert torch.equal(shapes.expand_to_texts(groups[shapes.text_indices]), groups)
