"""The discovery of foreign keys, temporal dependencies and matching dependencies."""

import numpy as np
import pandas as pd
import pytest

import holo
from holo.datasets.generators import make_orders, make_people
from holo.datasets.related import make_histories
from holo.discovery.constraint_hyperparameters import ForeignKeyHyperparameters, HistoryHyperparameters
from holo.discovery.foreign_keys import find_foreign_keys
from holo.discovery.histories import ChangeModel, Histories, find_changing_columns
from holo.io.dataframes import read_frame
from holo.rules.related import RelatedTables
from holo.table.vocabulary import build_vocabulary


def find_key_texts(table, **related):
    keys = find_foreign_keys(read_frame(table).table, RelatedTables(related), {}, ForeignKeyHyperparameters())
    return {dependency.text.removeprefix("learned ") for dependency, _, _ in keys}


def find_histories(table):
    columns = find_changing_columns(*build_vocabulary(read_frame(table).table), HistoryHyperparameters())
    return {column.column: column for column in columns}


def test_serial_keys_need_name_or_spread_evidence():
    rng = np.random.default_rng(0)
    customers = pd.DataFrame({"id": range(1, 301), "email": [f"user{n}@example.org" for n in range(1, 301)]})
    buyers = rng.integers(1, 311, 400)
    orders = pd.DataFrame(
        {
            "id": range(1, 401),
            "buyer": buyers,
            "email": [f"user{n}@example.org" for n in buyers],
            "CategoryID": rng.integers(1, 6, 400),
            "quantity": rng.integers(1, 6, 400),
            "age": rng.integers(18, 90, 400),
            "customer_rank": rng.integers(1, 40, 400),
        }
    )
    assert find_key_texts(orders, customers=customers, categories=pd.DataFrame({"id": range(1, 6)})) == {
        "buyer references customers.id",
        "CategoryID references categories.id",
    }


def test_composite_and_conditional_keys_are_found_despite_orphans():
    rng = np.random.default_rng(0)
    lines = pd.DataFrame({"invoice": np.repeat([f"I{n}" for n in range(40)], 3), "line": [1, 2, 3] * 40})
    people, firms = (pd.DataFrame({"code": [f"{prefix}{n}" for n in range(30)]}) for prefix in "PF")
    is_person = rng.random(200) < 0.8
    refunds = lines.sample(200, replace=True, random_state=0).assign(
        kind=np.where(is_person, "person", "firm"),
        payee=np.where(is_person, rng.choice(people["code"], 200), rng.choice(firms["code"], 200)),
    )
    refunds.iloc[:5, [0, 3]] = "unknown"
    assert find_key_texts(refunds, lines=lines, people=people, firms=firms) == {
        "invoice, line references lines.invoice, lines.line",
        "kind = 'person', payee references people.code",
        "kind = 'firm', payee references firms.code",
    }


@pytest.mark.parametrize(("seed", "duration", "blip_rate"), [(1, 7, 0.01), (2, 30, 0.05), (3, 200, 0.02)])
def test_duration_is_recovered_from_noisy_histories(seed, duration, blip_rate):
    histories = find_histories(make_histories(1500, seed, duration, blip_rate).dirty)
    assert {name: column.by for name, column in histories.items()} == {
        "city": ("customer",),
        "price": ("product",),
    }
    assert float(histories["city"].duration.amount) == pytest.approx(duration, rel=0.2)


def test_no_history_is_found_without_order_in_time():
    table = make_histories(1500).dirty
    assert not find_histories(table.assign(date=np.random.default_rng(0).permutation(table["date"])))
    assert not find_histories(make_orders(600).dirty)


def test_error_probabilities_equal_enumeration_of_hidden_sequences():
    values, times = np.array([0, 1, 0, 2]), np.array([0.0, 1, 2, 50])
    model = ChangeModel(np.array([10.0]), np.array([0.01, 0.4]), 0.05, 1.0)
    frequencies = np.array([2, 1, 1, 1]) / 5  # the last stands for all other values
    sequences = np.stack(np.meshgrid(*[range(4)] * 4, indexing="ij"), -1).reshape(-1, 4)
    rates = np.array([0.01, 0.01, 0.4])
    transitions = (1 - rates) * (sequences[:, 1:] == sequences[:, :-1]) + rates * frequencies[
        sequences[:, 1:]
    ]
    emissions = 0.95 * (sequences == values) + 0.05 * frequencies[values]
    weights = frequencies[sequences[:, 0]] * transitions.prod(1) * emissions.prod(1)
    p_error = model.predict_errors(
        Histories.from_columns(np.zeros(4, int), times, values), 3, np.zeros(4, bool)
    )[0]
    assert p_error == pytest.approx(weights @ (sequences != values) / weights.sum())


def test_discovered_constraints_have_the_exceptions_that_check_counts():
    table = make_histories(600, 4).dirty
    related = {
        "products": pd.DataFrame({"code": sorted(set(table["product"]))[1:]}),
        "other": table[["date"]][:0],
    }
    discovered = holo.discover(table, related=related, progress=False)
    findings = discovered.findings.query("kind in ('inclusion', 'temporal')")
    assert findings["rule"][0] == "learned product references products.code"
    assert findings["rule"].str.match(r"learned customer -> city within 3\d days of date").any()
    checked = holo.check(table, findings["rule"].tolist(), related=related)
    assert checked.rules["exceptions"].tolist() == findings["exceptions"].tolist()
    assert discovered.notes[0].startswith("No foreign key to other")
    assert b"Changes over time" in discovered.report().to_bytes()
    repeated = holo.discover(table, findings["rule"].tolist(), related=related, progress=False)
    assert not repeated.findings["kind"].isin(["inclusion", "temporal"]).any()


def test_matching_dependency_is_found_only_where_variants_agree():
    rng = np.random.default_rng(0)
    people = make_people(80, 0, duplicate_fraction=0)[0]
    names = (people.iloc[:, 0] + " " + people.iloc[:, 1]).to_numpy(str)
    entities, positions = rng.integers(80, size=300), rng.integers(12, size=300)
    variants = [
        name[:index] + name[index + 1 :] for name, index in zip(names[entities], positions, strict=True)
    ]
    table = pd.DataFrame({"name": variants, "account": entities + 5000, "shop": rng.integers(9, size=300)})
    findings = holo.discover(table, progress=False).findings.query("kind == 'matching'")
    assert findings["rule"].tolist() == ["learned edit_similarity(fold(name)) >= 0.8 -> account"]
    assert (
        holo.check(table, findings["rule"].tolist()).rules["exceptions"].tolist()
        == findings["exceptions"].tolist()
    )
