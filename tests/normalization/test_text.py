import pyarrow as pa
import pytest

from holo.normalization.text import build_spelling_key, fold_text, normalize_text


@pytest.mark.parametrize(
    ("observed", "normalized", "folded"),
    [
        (" MÃ¼ller  AG\n", "Müller AG", "muller ag"),
        ("Wrocl\u0301aw\u00a0Główny", "Wrocĺaw Główny", "wroclaw glowny"),
        ("zero\u200bwidth", "zerowidth", "zerowidth"),
        ("NÃO", "NÃO", "nao"),
        ("東京", "東京", "東京"),
    ],
)
def test_normal_forms(observed, normalized, folded):
    texts = pa.array([observed], pa.large_string())
    assert normalize_text(texts).to_pylist() == [normalized]
    assert fold_text(texts).to_pylist() == [folded]


@pytest.mark.parametrize(
    ("left", "right"),
    [("U.S.A.", "usa"), ("The Hague", "hague"), ("R & D", "r and d"), ("Port-au-Prince", "Port au Prince")],
)
def test_spelling_key_ignores_separators(left, right):
    assert build_spelling_key(left) == build_spelling_key(right)


@pytest.mark.parametrize(
    ("left", "right"),
    [("A-", "A"), ("C++", "C"), ("1.5 m", "15 m"), ("-5 C", "5 C"), ("Peru?", "Peru"), ("5' oak", '5" oak')],
)
def test_spelling_key_keeps_signs_and_qualifiers(left, right):
    assert build_spelling_key(left) != build_spelling_key(right)
