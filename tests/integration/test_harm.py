"""True values that look like errors stay unchanged, in clean tables and in tables with such errors."""

import numpy as np
import pandas as pd
import pytest

import holo

ROW_COUNT = 480
VESSELS = pd.DataFrame(
    [
        ("Albatross", "Bergen", "Norway", "Trawler", "41.50"),
        ("Bluefin", "Vigo", "Spain", "Seiner", "27.25"),
        ("Cormorant", "Hull", "England", "Dredger", "63.00"),
        ("Dolphin", "Brest", "France", "Trawler", "35.75"),
        ("Eider", "Cork", "Ireland", "Longliner", "52.10"),
        ("Fulmar", "Porto", "Portugal", "Seiner", "18.40"),
        ("Gannet", "Kiel", "Germany", "Dredger", "74.90"),
        ("Harrier", "Turku", "Finland", "Longliner", "88.60"),
    ],
    columns=["vessel", "port", "country", "gear", "fee"],
)
SKIPPERS = ["Stephen", "Philip", "Marianne", "Deborah", "Jeffrey", "Teresa"]
# The rows from here on get no injected errors, so that tests can put true exceptions there.
RESERVED = ROW_COUNT - 10


def make_landings():
    rng = np.random.default_rng(0)
    table = VESSELS.iloc[rng.integers(len(VESSELS), size=ROW_COUNT)].reset_index(drop=True)
    table["skipper"] = rng.choice(SKIPPERS, ROW_COUNT)
    table["email"] = table["skipper"].str.lower() + table.index.astype(str) + "@example.org"
    return table.assign(status=rng.choice(["landed", "sold"], ROW_COUNT), remark="")


def inject_errors(clean):
    """Give five columns 2% each of typos, blanks and other rows' values."""
    rng, dirty = np.random.default_rng(1), clean.copy()
    rows = iter(rng.permutation(RESERVED))
    for column in ("port", "country", "gear", "fee", "skipper"):
        for _ in range(9):
            row = next(rows)
            index = rng.integers(1, len(value := clean.at[row, column]))
            dirty.at[row, column] = value[:index] + rng.choice(list("qxzjk")) + value[index:]
            dirty.at[next(rows), column] = ""
            dirty.at[next(rows), column] = clean.at[rng.integers(ROW_COUNT), column]
    return dirty


def add_true_exceptions(table):
    """Return the table with one true exception in each reserved row."""
    table = table.copy()
    exceptions = [
        {"fee": "-41.50", "status": "credited"},
        {"fee": "<41.50"},
        {"country": "Norway?"},
        {"skipper": "Phillip", "email": "phillip.r@example.org"},
        {"gear": "", "status": "scrapped"},
        {"fee": "47.50", "remark": "includes a night surcharge"},
        {"port": "Vigo", "country": "Spain"},
        {"skipper": "Theresa", "email": "office@example.org"},
    ]
    for row, values in enumerate(exceptions, RESERVED):
        table.loc[row, list(VESSELS)] = VESSELS.iloc[0]
        table.loc[row, list(values)] = list(values.values())
    return table


@pytest.fixture(scope="module")
def dirty_cleaner():
    return holo.Cleaner().fit(add_true_exceptions(inject_errors(make_landings())))


def test_clean_table_with_true_exceptions_is_unchanged():
    table = add_true_exceptions(make_landings())
    result = holo.clean(table, progress=False)
    assert result.table.equals(table)
    flagged = result.cells.set_index("row").loc[RESERVED + 1]
    assert (flagged["suggestion"], flagged["action"]) == ("41.50", "flagged")


def test_dirty_table_is_repaired_except_for_its_true_exceptions(dirty_cleaner):
    clean = add_true_exceptions(make_landings())
    dirty = add_true_exceptions(inject_errors(make_landings()))
    repaired = dirty_cleaner.transform(dirty)
    pd.testing.assert_frame_equal(repaired[RESERVED:], clean[RESERVED:])
    is_wrong = (dirty != clean)[list(VESSELS)].to_numpy()
    assert (repaired == clean)[list(VESSELS)].to_numpy()[is_wrong].mean() > 0.9


@pytest.mark.parametrize("batch_size", [1, 2, 4])
@pytest.mark.parametrize(
    "change", [{"fee": "43.50"}, {"fee": "52.10"}, {"port": "Cork", "country": "Ireland"}]
)
def test_score_keeps_a_changed_fact(dirty_cleaner, change, batch_size):
    batch = make_landings().query("vessel == 'Albatross'")[:batch_size].assign(**change)
    batch["email"] = "new." + batch["email"]
    assert dirty_cleaner.transform(batch).equals(batch)


def test_posterior_agrees_with_withheld_cells(dirty_cleaner):
    result = dirty_cleaner.inspect(add_true_exceptions(inject_errors(make_landings())))
    assert result.posterior.groupby(["row", "column"])["probability"].sum().to_numpy() == pytest.approx(
        1, abs=1e-3
    )
    suggested = result.cells.query("suggestion != ''").merge(
        result.posterior, left_on=["row", "column", "suggestion"], right_on=["row", "column", "value"]
    )
    assert suggested["reason"].str.contains("confidence is lowered").any()
    assert suggested["probability"].to_numpy() == pytest.approx(
        suggested["p_suggestion"].to_numpy(), abs=1e-3
    )


def test_lone_misspelling_is_repaired_without_an_error_process():
    clean = make_landings()
    dirty = clean.copy()
    dirty.loc[(clean["country"] == "Germany").idxmax(), "country"] = "Germnay"
    assert holo.clean(dirty, progress=False).table.equals(clean)


def test_stray_whitespace_is_trimmed_for_every_seed_and_indentation_is_kept():
    clean = make_landings()
    clean.loc[:19, "gear"] = "  " + clean["gear"]
    dirty = clean.copy()
    dirty.loc[20:59, "skipper"] += " "
    for seed in (0, 1):
        assert holo.clean(dirty, seed=seed, progress=False).table["skipper"].equals(clean["skipper"])
    cells = holo.clean(dirty, progress=False).cells
    assert not cells.query("column == 'gear'")["reason"].str.contains("stray whitespace").any()


def test_rule_allows_a_lone_substitution():
    clean = make_landings()
    dirty = clean.copy()
    dirty.loc[(clean["country"] == "Germany").idxmax(), "country"] = "France"
    assert holo.clean(dirty, progress=False).table.equals(dirty)
    assert holo.clean(dirty, rules="port -> country", progress=False).table.equals(clean)


def test_suggestion_never_breaks_a_given_rule():
    table = make_landings()
    table.loc[table.index[table["gear"] == "Seiner"][:3], "gear"] = ["Seinre", "Sienerr", "seiner"]
    rule = "gear in ('Trawler', 'Dredger', 'Longliner')"
    cells = holo.clean(table, rules=rule, progress=False).cells.query("column == 'gear'")
    assert len(cells) >= 3
    assert set(cells["suggestion"]) <= {"", "Trawler", "Dredger", "Longliner"}


def test_lone_misplaced_decimal_mark_is_repaired_but_a_discount_is_not():
    prices = {"Lamp": "34.00", "Desk": "1245.00", "Chair": "89.50", "Shelf": "212.75"}
    table = pd.DataFrame({"product": list(prices) * 40, "price": list(prices.values()) * 40})
    table.loc[[1, 3], "price"] = "124.50", "191.48"
    assert holo.clean(table, progress=False).table["price"][[1, 3]].tolist() == ["1245.00", "191.48"]


def test_free_text_is_not_edited():
    rng = np.random.default_rng(2)
    words = ["Senior", "Program", "Manager", "Data", "Regional", "Sales", "Analyst", "Area", "Lead", "Media"]
    titles = [" ".join(rng.choice(words, 4, replace=False)) for _ in range(300)]
    titles[::12] = [
        title.replace("Senior", "Sr.").replace("Manager", "Mgr.") + " Asst." for title in titles[::12]
    ]
    table = pd.DataFrame({"title": titles, "grade": rng.choice(["junior", "middle"], 300)})
    assert set(holo.clean(table, progress=False).cells["suggestion"]) <= {"", *titles}


@pytest.mark.parametrize("method", ["posterior", "holistic"])
def test_rows_that_are_not_records_are_listed_and_unchanged(method):
    table = inject_errors(make_landings())
    table.loc[ROW_COUNT] = list(table)
    table.loc[ROW_COUNT + 1] = ["Total", "", "", "", "24104.25", "", "", "", ""]
    result = holo.clean(table, key="vessel", method=method, progress=False)
    assert result.table[ROW_COUNT:].equals(table[ROW_COUNT:])
    listed = result.cells[result.cells["row"] >= ROW_COUNT]
    assert set(zip(listed["row"], listed["kind"], listed["action"], strict=True)) == {
        (ROW_COUNT, "non_record", "flagged"),
        (ROW_COUNT + 1, "non_record", "flagged"),
    }
