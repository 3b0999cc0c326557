import json
import pickle

import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.utils import get_tags

import holo

NEW_CUSTOMER = {
    "customer_id": "C7777",
    "customer": "Zephyr Quarry",
    "city": "Tulsa",
    "state": "OK",
    "zip": "74103",
}


def test_loaded_and_pickled_models_reproduce_clean(orders, result, cleaner):
    pd.testing.assert_frame_equal(cleaner.inspect(orders.dirty).cells, result.cells)
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(cleaner)).transform(orders.dirty), result.table)


def test_clone_is_unfitted(orders, cleaner, tmp_path):
    unfitted = clone(cleaner)
    assert unfitted.get_params() == cleaner.get_params()
    for call in (lambda: unfitted.transform(orders.dirty), lambda: unfitted.save(tmp_path / "model.holo")):
        with pytest.raises(NotFittedError):
            call()


def test_cleaner_works_in_sklearn_pipeline(orders, result, fast_settings):
    encoder = OneHotEncoder(sparse_output=False, handle_unknown="ignore")
    pipeline = make_pipeline(holo.Cleaner(key="order_id", settings=fast_settings), encoder)
    encoded = pipeline.set_output(transform="pandas").fit_transform(orders.dirty)
    assert encoded.filter(regex="^status_").shape == (400, result.table["status"].nunique())
    assert list(encoded) == list(pipeline.get_feature_names_out())
    pd.testing.assert_frame_equal(pipeline.transform(orders.dirty), encoded)


def test_transform_repairs_single_row(cleaner, typo_rows):
    dirty, expected = typo_rows
    assert cleaner.transform(dirty).equals(expected)
    assert cleaner.set_params(flag_only=True).transform(dirty).equals(dirty)


def test_row_result_is_independent_of_batch(orders, result, cleaner):
    for rows in (slice(0, 0), slice(7, 8), slice(100, 130)):
        assert cleaner.transform(orders.dirty[rows]).equals(result.table[rows])


def test_transform_keeps_unseen_values(orders, cleaner):
    new_rows = orders.clean[:3].assign(**NEW_CUSTOMER)
    assert cleaner.transform(new_rows).equals(new_rows)


def test_transform_accepts_reordered_and_extra_columns(cleaner, typo_rows):
    dirty, expected = (frame.iloc[:, ::-1].assign(extra="x") for frame in typo_rows)
    assert cleaner.transform(dirty).equals(expected)
    assert cleaner.transform(dirty.drop(columns="order_id")).equals(expected.drop(columns="order_id"))
    assert "extra" in cleaner.inspect(dirty).notes[0]
    assert cleaner.set_output(transform="pandas").transform(dirty).equals(typo_rows[1])
    assert cleaner.transform(pa.table(dirty)).to_dict() == typo_rows[1].to_dict()


@pytest.mark.parametrize("output_format", ["default", "pandas"])
def test_feature_names_agree_with_transform_of_reordered_columns(cleaner, typo_rows, output_format):
    dirty = typo_rows[0].iloc[:, ::-1].assign(extra="x")
    transformed = cleaner.set_output(transform=output_format).transform(dirty)
    assert list(cleaner.get_feature_names_out(dirty.columns)) == list(transformed)


def test_missing_column_raises_input_error(orders, cleaner):
    with pytest.raises(holo.InputError, match=r"needs: 'city'.*Did you mean 'City'"):
        cleaner.transform(orders.dirty.rename(columns={"city": "City"}))


def test_adapt_adds_new_rows_to_counts_once(orders, cleaner, tmp_path):
    def get_reasons():
        cells = cleaner.inspect(probe).cells
        return cells[cells["suggestion"] == "Zephyr Quarry"]["reason"].tolist()

    batch = orders.clean[:12].assign(**NEW_CUSTOMER)
    probe = orders.clean[20:21].assign(**NEW_CUSTOMER | {"customer": "Zephyr Quary"})
    assert not get_reasons()
    for rows in (batch, batch, orders.dirty):
        assert not cleaner.adapt(rows).drift
        assert get_reasons()[0].startswith("12 other rows")
    cleaner.save(tmp_path / "adapted.holo")
    assert holo.load(tmp_path / "adapted.holo").transform(probe)["customer"].item() == "Zephyr Quarry"


def serialize_with_header(header):
    return safetensors.torch.save({"weight": torch.ones(2)}, header and {"holo": json.dumps(header)})


@pytest.mark.parametrize(
    ("corrupt_bytes", "message"),
    [
        (lambda content: b"", "truncated"),
        (lambda content: content[:-100], "truncated"),
        (lambda content: content[:-100] + bytes([content[-100] ^ 1]) + content[-99:], "corrupted"),
        (lambda content: pickle.dumps({"a": 1}), "another kind of file"),
        (lambda content: serialize_with_header(None), "not a holo model"),
        (lambda content: serialize_with_header({"format": "holo-cleaner", "version": 99}), "Upgrade holo"),
    ],
)
def test_invalid_model_file_raises_input_error(model_file, tmp_path, corrupt_bytes, message):
    (tmp_path / "bad.holo").write_bytes(corrupt_bytes(model_file.read_bytes()))
    with pytest.raises(holo.InputError, match=message):
        holo.load(tmp_path / "bad.holo")


def test_fitted_cleaner_exposes_sklearn_attributes(orders, result, cleaner):
    pipeline = make_pipeline(cleaner)
    assert list(pipeline.feature_names_in_) == list(orders.dirty)
    assert pipeline.n_features_in_ == orders.dirty.shape[1]
    assert cleaner.rules_ == result.rules
    assert get_tags(cleaner).input_tags.allow_nan
    assert not hasattr(clone(cleaner), "feature_names_in_")


def test_load_accepts_output_directory(model_file, cleaner):
    assert holo.load(model_file.parent).rules_ == cleaner.rules_


def test_load_rejects_settings_other_than_import_paths(model_file):
    with pytest.raises(holo.InputError, match=r"does not accept the setting 'seed'.*realizer\.custom"):
        holo.load(model_file, settings={"seed": 1})
