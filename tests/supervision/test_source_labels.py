import numpy as np
import pandas as pd
import pytest

import holo

COPIERS = ["copy1", "copy2", "copy3", "copy4"]


@pytest.fixture(scope="module")
def claims():
    """Dirty and clean claims of two accurate sources, one inaccurate, and four copies of a stale feed."""
    rng, stock_count = np.random.default_rng(0), 80
    truth = pd.DataFrame({name: rng.integers(1000, 9999, stock_count) for name in ("close", "volume")})
    stale = truth.where(rng.random(truth.shape) < 0.3, truth + 17)

    def sample_claims(accuracy):
        return truth.where(rng.random(truth.shape) < accuracy, rng.integers(1000, 9999, truth.shape))

    claims_by_source = {
        "north": sample_claims(0.97),
        "south": sample_claims(0.95),
        "rumour": sample_claims(0.5),
        **dict.fromkeys(COPIERS, stale),
    }
    stocks = [f"{a}{b}X" for a in "ABCDEFGHIJ" for b in "KLMNOPQR"]
    return [
        pd.concat(
            [
                (truth if is_clean else source_claims).assign(stock=stocks, site=name)
                for name, source_claims in claims_by_source.items()
            ],
            ignore_index=True,
        ).astype(str)
        for is_clean in (False, True)
    ]


def test_copying_sources_do_not_override_correct_values(claims, clean_quickly):
    dirty, clean = claims
    result = clean_quickly(dirty, source="site")
    assert (result.table != clean)[dirty == clean].sum().sum() <= 4


def test_labels_estimate_source_accuracy(claims, clean_quickly, tmp_path):
    dirty, clean = claims
    rows = list(range(170, 180))
    result = clean_quickly(dirty[:-10], labels=clean.iloc[rows].assign(_row=rows))
    assert (
        result.trust.loc[["north", "south"]].min().min() > 0.8 > 0.6 > result.trust.loc[COPIERS].max().max()
    )
    assert (result.table != clean[:-10]).sum().sum() < 0.15 * (dirty != clean).sum().sum()
    assert "weighed by the trust in its site" in result.cells["reason"].iloc[-1]
    result.save(tmp_path / "model.holo")
    cleaner = holo.load(tmp_path / "model.holo")
    for scored in (cleaner.inspect(dirty[-10:]), cleaner.adapt(dirty[-10:])):
        assert (scored.table != clean[-10:]).sum().sum() <= 2 < (dirty != clean)[-10:].sum().sum()


def test_invalid_source_column_raises(claims, clean_quickly):
    with pytest.raises(holo.InputError, match="No column names a thing"):
        clean_quickly(claims[0][:80], source="site")
    with pytest.raises(holo.InputError, match="key or ignored"):
        clean_quickly(claims[0], source="site", key="site")
