"""End-to-end cleaning of small tables that each contain one type of error or of valid irregularity."""

import numpy as np
import pandas as pd
import pytest

import holo
from holo.datasets.generators import make_orders

CITIES = ["Chicago", "Boston", "Denver", "Austin", "Seattle", "München", "Москва", "San Juan"]


def make_addresses(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    zips = rng.integers(24, size=row_count)
    return pd.DataFrame(
        {
            "zip": [f"{600 + 37 * zip_index:05}" for zip_index in zips],
            "city": np.take(CITIES, zips % 8),
            "depot": np.take(list("ABCDEFGH"), zips % 8),
            "amount": (rng.lognormal(7, 0.3, row_count)).round().astype(int).astype(str),
        }
    )


def replace_cells(frame, *cells):
    frame = frame.copy()
    for row, column, text in cells:
        frame.loc[row, column] = text
    return frame


def get_reported_cells(result):
    return set(zip(result.cells["row"], result.cells["column"], strict=True))


@pytest.mark.parametrize("seed", [1, 2])
def test_clean_repairs_orders_with_calibrated_probabilities(seed):
    example = make_orders(1500, seed)
    result = holo.clean(example.dirty, key="order_id", seed=seed)
    is_error, is_remaining_error = (
        (table != example.clean).to_numpy() for table in (example.dirty, result.table)
    )
    repairs = result.cells[result.cells["action"] == "repaired"]
    fixed_count = (is_error & ~is_remaining_error).sum()
    assert fixed_count >= 0.9 * is_error.sum() and (is_remaining_error & ~is_error).sum() <= 2
    assert abs(repairs["p_suggestion"].sum() - fixed_count) <= 0.03 * len(repairs)
    assert (result.cells["p_suggestion"] <= result.cells["p_error"]).all()
    np.testing.assert_allclose(result.posterior.groupby(["row", "column"])["probability"].sum(), 1, atol=1e-4)
    assert any(rule.startswith("learned zip -> ") for rule in result.rules)


def test_clean_finds_and_explains_each_error_type():
    clean = make_addresses()
    city = clean["city"]
    other_city = "Boston" if city[3] != "Boston" else "Denver"
    corrupted_values = [city[0][0] + city[0][2:], city[1].upper(), "", other_city, "N/A", city[5] + "\u00a0"]
    result = holo.clean(
        replace_cells(clean, *((row, "city", text) for row, text in enumerate(corrupted_values)))
    )
    assert result.cells["suggestion"].tolist() == city[:6].tolist()
    # Two blanks and one substitution do not establish an error process.
    assert result.cells["action"].tolist() == ["repaired"] * 2 + ["flagged"] * 3 + ["repaired"]
    assert result.cells["kind"].tolist() == ["typo", "case", "missing", "swap", "missing", "whitespace"]
    assert "other rows with" in result.cells["reason"][0]
    assert result.cells["reason"][0].endswith(f"say {city[0]}; one letter is missing")


def test_clean_repairs_repeated_typos():
    clean = make_addresses(1000)
    dirty, rng = clean.copy(), np.random.default_rng(0)
    for row in rng.choice(1000, 80, replace=False):
        index = rng.integers(1, 3)
        dirty.loc[row, "city"] = clean["city"][row][:index] + "x" + clean["city"][row][index + 1 :]
    assert holo.clean(dirty).table.equals(clean)


def test_clean_rescales_numbers_in_another_unit():
    clean = make_addresses(1200)
    scaled_cells = [(row, "amount", f"{int(clean['amount'][row]) / 1000:g}") for row in range(0, 1200, 60)]
    assert holo.clean(replace_cells(clean, *scaled_cells)).table.equals(clean)


def test_clean_keeps_small_numbers_explained_by_another_column():
    table = make_addresses(1200)
    table.loc[table["zip"] == "00600", "amount"] = table["amount"].map(lambda text: f"{int(text) / 1000:g}")
    assert holo.clean(table).cells.empty


def test_clean_reverts_column_swaps():
    rng = np.random.default_rng(0)
    people = rng.integers(40, size=600)
    first, last = (["".join(rng.choice(list("abcdefghik"), 6)) for _ in range(40)] for _ in range(2))
    clean = pd.DataFrame({"first": np.take(first, people), "last": np.take(last, people)})
    dirty = clean.copy()
    dirty.iloc[::40] = clean.iloc[::40, ::-1].to_numpy()
    assert holo.clean(dirty).table.equals(clean)


def test_clean_flags_wrong_determinant_and_keeps_dependent_columns():
    clean = make_addresses(800)
    wrong_zips = [
        (row, "zip", clean["zip"][clean["city"] != clean["city"][row]].iloc[row]) for row in range(12)
    ]
    result = holo.clean(replace_cells(clean, *wrong_zips), "zip -> city, depot")
    assert result.table[["city", "depot"]].equals(clean[["city", "depot"]])
    assert get_reported_cells(result) == {(row, "zip") for row in range(12)}
    assert set(result.cells["action"]) == {"flagged"}  # each city has three zips


def test_clean_repairs_claims_by_source_vote():
    rng = np.random.default_rng(0)
    sources = [f"feed {letter}" for letter in "abcdefghijkl"]
    clean = pd.DataFrame({"ship": np.repeat(np.arange(40), 12).astype(str), "source": sources * 40})
    for name in ("left", "due"):
        clean[name] = np.repeat(rng.integers(1000, 9999, 40), 12).astype(str)
    dirty = clean.copy()
    dirty.loc[dirty["source"].isin(sources[:2]), ["left", "due"]] += "5"
    dirty.loc[dirty["source"] == sources[2], "due"] = ""
    assert holo.clean(dirty).table.equals(clean)


def generate_valid_tables():
    rng, table = np.random.default_rng(0), make_addresses(800)
    was_asked = rng.random(800) < 0.7
    state = np.where(np.arange(800) < 12, "ak", "al")
    yield pytest.param(make_orders(1200, 5).clean, id="orders")
    yield pytest.param(
        replace_cells(table, (0, "zip", "33101"), (0, "city", "Miami"), (0, "depot", "Z")), id="new entity"
    )
    yield pytest.param(
        table.assign(city=table["city"].where(was_asked, ""), asked=was_asked), id="skipped question"
    )
    yield pytest.param(
        table.assign(
            billing=table["city"].where(
                rng.random(800) < 0.95, table["city"].sample(frac=1, random_state=0).to_numpy()
            )
        ),
        id="usually a copy",
    )
    yield pytest.param(table.assign(state=state, code=state + "_" + table["zip"]), id="composed code")
    yield pytest.param(
        pd.DataFrame({"type": ["Type I"] * 500 + ["Type II"] * 9, "sex": ["male"] * 505 + ["female"] * 4}),
        id="rare categories",
    )
    yield pytest.param(
        pd.DataFrame({"phone": rng.integers(5550000, 5552000, 800), "weight": rng.normal(size=800)}),
        id="dense numbers",
    )
    yield pytest.param(
        pd.DataFrame({"note": [" ".join(rng.choice(CITIES, 5)) for _ in range(400)]}), id="free text"
    )
    prices = np.take([1.75, 3.9, 6.49, 24.9, 79.95, 189, 449.5, 13.2], table["depot"].map(ord) % 8)
    prices *= rng.choice([1, 0.8, 0], 800, p=[0.97, 0.015, 0.015])
    yield pytest.param(table.assign(price=prices.round(2)), id="discounts and free samples")
    yield pytest.param(table[:0], id="no rows")
    yield pytest.param(table[:1], id="one row")
    yield pytest.param(pd.DataFrame({"same": ["x"] * 50, "blank": [""] * 50}), id="constant and blank")
    yield pytest.param(
        pd.DataFrame({"huge": [1e308, -1e308, np.inf, 0] * 10 + list(range(60))}), id="extreme numbers"
    )
    yield pytest.param(
        table[:60].assign(text=["y" * 10**6 + str(row % 3) if row < 6 else "" for row in range(60)]),
        id="1 MB cells",
    )


@pytest.mark.parametrize("table", list(generate_valid_tables()))
def test_clean_reports_no_cells_in_valid_table(table):
    assert holo.clean(table).cells.empty


def test_clean_enforces_user_rule_but_not_learned_rule():
    clean = make_addresses()[["zip", "city"]]
    group = clean.index[clean["zip"] == "00600"]
    dirty = replace_cells(clean, *((row, "city", "Cicero") for row in group[: len(group) // 4]))
    assert holo.clean(dirty, "learned zip -> city").cells.empty
    result = holo.clean(dirty, "zip -> city")
    assert result.table.equals(clean)
    assert result.cells["reason"].str.endswith("it breaks the rule zip -> city").all()


def test_clean_flags_tied_violation_without_repair():
    dirty = replace_cells(
        make_addresses()[["zip", "city"]],
        *((row, "zip", "77777") for row in range(2)),
        (0, "city", "Boston"),
        (1, "city", "Denver"),
    )
    result = holo.clean(dirty, "zip -> city")
    assert result.table.equals(dirty)
    assert {row for row, _ in get_reported_cells(result)} == {0, 1}


def test_clean_detects_violation_of_each_rule_type():
    rng = np.random.default_rng(0)
    start, salary = rng.integers(100, 500, 300), rng.integers(10, 90, 300)
    table = pd.DataFrame(
        {
            "ticket": np.arange(300),
            "start": start,
            "end": start + rng.integers(400, size=300),
            "salary": salary,
            "rate": salary // 10,
            "status": rng.choice(["open", "paid"], 300),
            "email": [f"user{row}@example.org" for row in range(300)],
        }
    ).astype(str)
    violations = [
        (0, "end", "5"),
        (1, "status", "void"),
        (2, "email", ""),
        (3, "email", "nobody"),
        (4, "ticket", "5"),
    ]
    rules = """never t1.end < t1.start
        status in ('open', 'paid')
        required email
        email matches '.+@.+'
        unique ticket
        never t1.salary > t2.salary and t1.rate < t2.rate"""
    result = holo.clean(replace_cells(table, *violations, (6, "salary", "15"), (6, "rate", "8")), rules)
    assert set(result.cells["row"]) == set(range(7))
    assert {(1, "status"), (2, "email"), (3, "email"), (4, "ticket"), (5, "ticket")} <= get_reported_cells(
        result
    )
    assert set(result.cells.query("row < 6")["action"]) == {"flagged"}  # a rule implies no repair value


def test_fitted_cleaner_accepts_unseen_values():
    cleaner = holo.Cleaner(key="order_id").fit(make_orders(400, 1).dirty)
    new_batch = make_orders(300, 2).clean  # other customers
    new_batch.loc[::9, "status"] = "returned"
    assert cleaner.inspect(new_batch).cells.empty
