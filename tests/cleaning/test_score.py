"""Drift detection when new rows are scored."""

import numpy as np
import pandas as pd
import pytest

import holo
from holo.datasets.generators import make_orders


def scale_column(name, factor):
    return lambda frame: frame.assign(**{name: pd.to_numeric(frame[name]) * factor})


@pytest.mark.parametrize(
    ("transform", "columns"),
    [
        (lambda frame: frame.rename(columns={"city": "customer", "customer": "city"}), {"city", "customer"}),
        (
            lambda frame: frame.rename(columns={"zip": "ordered_on", "ordered_on": "zip"}),
            {"zip", "ordered_on"},
        ),
        (scale_column("unit_price", 100), {"unit_price"}),
        (scale_column("unit_price", 0.001), {"unit_price"}),
        (scale_column("quantity", 100), {"quantity"}),
        (lambda frame: frame.assign(city=""), {"city"}),
        (lambda frame: frame.assign(status=frame["status"].str[:3]), {"status"}),
    ],
)
def test_drifted_column_is_skipped_and_other_columns_are_repaired(orders, cleaner, transform, columns):
    batch = transform(orders.dirty[:100])
    with pytest.warns(holo.DriftWarning, match="Nothing was repaired in"):
        result = cleaner.inspect(batch)
    assert {drift.column for drift in result.drift} == columns
    assert result.table[list(columns)].equals(batch[list(columns)])
    assert result.counts["corrected"]


def test_adapt_ignores_drifted_batch(orders, cleaner, tmp_path):
    cleaner.save(tmp_path / "before.holo")
    with pytest.warns(holo.DriftWarning):
        assert "not added" in cleaner.adapt(orders.clean.assign(city="")).notes[-1]
    cleaner.save(tmp_path / "after.holo")
    assert (tmp_path / "after.holo").read_bytes() == (tmp_path / "before.holo").read_bytes()


@pytest.mark.parametrize("row_count", [1, 30, 300])
def test_new_dates_and_customers_are_not_drift(cleaner, row_count):
    later_orders = make_orders(300, 2).dirty.replace("^2025-", "2027-", regex=True)
    assert cleaner.inspect(later_orders[:row_count]).drift == []


def test_new_unit_is_drift_but_new_serial_numbers_are_not(fast_settings):
    def make_invoices(first_number, seed):
        numbers = np.arange(first_number, first_number + 300)
        amounts = np.random.default_rng(seed).lognormal(4, 2.5, 300).round(2)
        return pd.DataFrame(
            {"n": numbers, "code": [f"INV-{number:06}" for number in numbers], "amount": amounts}
        )

    cleaner = holo.Cleaner(settings=fast_settings).fit(make_invoices(1, 0))
    assert cleaner.inspect(make_invoices(50_000, 1)).drift == []
    with pytest.warns(holo.DriftWarning, match="'amount'"):
        cleaner.transform(scale_column("amount", 100)(make_invoices(301, 1)))


def test_changed_price_is_reported_as_outdated_and_not_repaired(cleaner, orders):
    is_repriced = orders.clean["sku"][:400] == orders.clean["sku"][0]
    batch = orders.dirty[:400].assign(quantity=orders.dirty["quantity"][:400].to_numpy()[::-1])
    assert not cleaner.inspect(batch).drift and is_repriced.sum() > 10

    batch.loc[is_repriced, "unit_price"] = "88.80"
    with pytest.warns(holo.DriftWarning, match="agree on a new value"):
        result = cleaner.inspect(batch)
    assert (result.table["unit_price"][is_repriced] == "88.80").all()
    assert [(drift.column, drift.measure) for drift in result.drift] == [("unit_price", "outdated")]
    assert result.counts["corrected"] > 20
