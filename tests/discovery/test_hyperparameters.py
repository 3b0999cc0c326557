import numpy as np
import pandas as pd
import pytest

import holo


@pytest.fixture(scope="module")
def offices():
    office = np.random.default_rng(0).integers(20, size=200)
    return pd.DataFrame({"office": [f"O-{number:03}" for number in office], "floor": office % 5})


def test_discovery_override_changes_learned_rules_and_survives_save_and_load(offices, tmp_path):
    overrides = {"discovery.hyperparameters.contexts.min_effective_groups": 50.0}
    default_cleaner = holo.Cleaner(device="cpu", progress=False).fit(offices)
    cleaner = holo.Cleaner(settings=overrides, device="cpu", progress=False).fit(offices)
    assert "office -> floor" in str(default_cleaner.rules_)
    assert "office -> floor" not in str(cleaner.rules_)
    cleaner.save(tmp_path / "model.holo")
    assert holo.load(tmp_path / "model.holo", device="cpu").settings == overrides


def test_mining_overrides_change_rules_ranking_and_notes(offices):
    def discover_rules(overrides):
        settings = {f"rules.hyperparameters.{name}": value for name, value in overrides.items()}
        return holo.discover(offices, settings=settings, device="cpu", progress=False)

    assert discover_rules({}).findings["kind"].tolist() == ["dependency", "format"]
    assert discover_rules({"ranking.format": 2}).findings["kind"].tolist() == ["format", "dependency"]
    assert not discover_rules({"dependencies.min_effective_groups": 50}).dependencies
    assert discover_rules({"min_support_rows": 500}).notes == ["Rule discovery needs at least 500 rows"]
