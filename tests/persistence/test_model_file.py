from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
import torch
from torch import Tensor

import holo
from holo.cleaning.options import CleaningSettings
from holo.persistence.migrations import migrate_matcher_1_to_2
from holo.persistence.model_file import ModelFormat
from holo.persistence.schema import DataclassRecord, Schema, SettingsRecord

CPU = torch.device("cpu")


@dataclass
class Original:
    weights: Tensor
    texts: np.ndarray


@dataclass
class Renamed:
    coefficients: Tensor
    texts: np.ndarray


@dataclass
class Extended:
    weights: Tensor
    texts: np.ndarray
    offsets: dict[str, float] = field(default_factory=dict)


def build_format(python_class, keys="weights texts", version=1, migrations=None, **attributes):
    record = DataclassRecord("Example", python_class, keys, **attributes)
    return ModelFormat("example", version, Schema(python_class, [record]), migrations or {})


@pytest.fixture
def model_path(tmp_path):
    model = Original(torch.tensor([1.5, -2.0]), np.array(["", "Zürich", "a\0b"], object))
    (tmp_path / "model.holo").write_bytes(build_format(Original).to_bytes(model))
    return tmp_path / "model.holo"


def test_file_opens_after_class_and_field_are_renamed(model_path):
    model = build_format(Renamed, weights="coefficients").read_file(model_path, CPU)
    assert model.coefficients.tolist() == [1.5, -2.0]
    assert model.texts.tolist() == ["", "Zürich", "a\0b"]


def test_renamed_field_without_mapping_is_refused_when_schema_is_built():
    with pytest.raises(TypeError, match=r"\['coefficients', 'weights'\]"):
        build_format(Renamed)


def test_new_field_takes_its_default(model_path):
    assert build_format(Extended, "weights texts offsets").read_file(model_path, CPU).offsets == {}


def test_unknown_key_asks_for_upgrade(model_path):
    model = Extended(torch.zeros(1), np.array([], object))
    model_path.write_bytes(build_format(Extended, "weights texts offsets").to_bytes(model))
    with pytest.raises(holo.InputError, match=r"'offsets', which a later release"):
        build_format(Original).read_file(model_path, CPU)


def test_migrations_run_in_order(model_path):
    migrations = {
        1: lambda tree: tree | {"offsets": {"first": 1}},
        2: lambda tree: tree | {"offsets": {"second": tree["offsets"]["first"] + 1}},
    }
    model = build_format(Extended, "weights texts offsets", 3, migrations).read_file(model_path, CPU)
    assert model.offsets == {"second": 2}


def test_later_version_is_refused(model_path):
    model_path.write_bytes(build_format(Original, version=2).to_bytes(Original(torch.zeros(1), np.zeros(1))))
    with pytest.raises(holo.InputError, match="format version 2"):
        build_format(Original).read_file(model_path, CPU)


def test_import_paths_in_stored_settings_are_ignored():
    schema = Schema(CleaningSettings, [SettingsRecord("Settings", CleaningSettings)])
    tree = {"realizer.custom": "os:system", "detection.custom": "os:system", "device": "cuda", "seed": 4}
    assert schema.decode_tree(tree, {}, CPU) == CleaningSettings(seed=4)


def test_migration_keeps_column_names_that_equal_stored_keys():
    types = {"class": "text", "keys": "number"}
    columns = {"class": "ColumnOptions", "keys": ["id"], "types": types}
    tree = migrate_matcher_1_to_2(
        {"class": "MatchCheckpoint", "model": {}, "settings": {}, "columns": columns}
    )
    assert tree["column_options"] == {"class": "ColumnOptions", "key_columns": ["id"], "types": types}


def test_numpy_arguments_are_saved(tmp_path):
    table = pd.DataFrame({"class": ["a", "b"] * 20, "size": ["1", "2"] * 20})
    cleaner = holo.Cleaner(seed=np.int64(3), types={"class": "text"}, settings={"trainer.steps": 0})
    cleaner.fit(table).save(tmp_path / "model.holo")
    assert holo.load(tmp_path / "model.holo").transform(table).equals(table)
