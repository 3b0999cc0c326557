"""Normalization as a stage of `clean` and `score`."""

import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import holo
from holo.cli.main import app

FAST_SETTINGS = {"trainer.steps": 0, "inference.rounds": 1}


def make_tables():
    rng = np.random.default_rng(0)
    clean = pd.DataFrame(
        {
            "country": rng.choice(["USA", "Canada", "Mexico", "France"], 240),
            "sent": (np.datetime64("2024-01-01") + rng.integers(300, size=240).astype("m8[D]")).astype(str),
            "depot": rng.choice(["Harbour", "Airport", "Station"], 240),
            "item": rng.choice(["Cement", "Gravel", "Timber", "Plaster"], 240),
        }
    )
    dirty, american_rows = clean.copy(), np.flatnonzero(clean["country"] == "USA")
    dirty.loc[american_rows[:20], "country"] = (
        ["United States"] * 15 + ["usa ", "U.S.", "united states"] + ["Untied States"] * 2
    )
    dirty.loc[:4, "sent"] = pd.to_datetime(clean["sent"][:5]).dt.strftime("%d %b %Y")
    dirty.loc[220:, ["depot", "item"]] = clean.loc[220:, ["item", "depot"]].to_numpy()
    return dirty, clean


DIRTY, CLEAN = make_tables()


def clean_table(table=DIRTY, settings=None, **options):
    return holo.clean(table, settings=FAST_SETTINGS | (settings or {}), progress=False, **options)


def find_row(country):
    return int(np.flatnonzero(DIRTY["country"] == country)[0])


@pytest.fixture(scope="module")
def result():
    return clean_table()


def test_clean_repairs_and_explains_real_errors(result):
    assert result.table.equals(CLEAN)
    assert set(result.cells["kind"]) >= {"alias", "date", "exchange", "case"}
    assert (
        result.cells["observed"]
        == [DIRTY.loc[cell] for cell in zip(result.cells["row"], result.cells["column"], strict=True)]
    ).all()
    posterior = result.posterior
    assert posterior.groupby(["row", "column"])["probability"].sum().between(0.999, 1.001).all()
    assert posterior.drop_duplicates(["row", "column"]).merge(result.cells).eval("value == suggestion").all()


def test_saved_model_normalizes_unseen_values_in_any_batch(result, tmp_path):
    result.save(tmp_path / "model.holo")
    cleaner = holo.load(tmp_path / "model.holo")
    assert cleaner.transform(DIRTY).equals(CLEAN)
    batch = pd.DataFrame(
        [["Estados Unidos", "March 3, 2024", " Harbour", "CEMENT"], ["CANADA", "45400", "Timber", "Airport"]],
        columns=DIRTY.columns,
    )
    expected = [["USA", "2024-03-03", "Harbour", "Cement"], ["Canada", "2024-04-18", "Airport", "Timber"]]
    assert cleaner.transform(batch).to_numpy().tolist() == expected
    assert cleaner.transform(batch[1:]).to_numpy().tolist() == expected[1:]


def test_written_mappings_load_back_with_the_same_result(result):
    assert result.mappings.iloc[0].tolist() == ["country", "United States", "USA", 15, 0.95, "yes"]
    assert clean_table(mappings=result.mappings).table.equals(result.table)


def test_mappings_are_obeyed_saved_and_can_protect_or_decline(tmp_path):
    lines = [
        ["country", "Mexico", "México", ""],
        ["country", "U.S.", "U.S.", "Yes"],
        ["country", "United States", "USA", "no"],
        ["item", "Sand", "Gravel", ""],
    ]
    result = clean_table(mappings=pd.DataFrame(lines, columns=["Column", "Observed", "Expected", "Apply"]))
    expected = (
        CLEAN["country"]
        .replace("Mexico", "México")
        .mask(DIRTY["country"].isin(["U.S.", "United States", "Untied States"]), DIRTY["country"])
    )
    assert result.table["country"].equals(expected)
    assert set(result.cells.query("observed == 'Mexico'")["kind"]) == {"mapping"}
    result.save(tmp_path / "model.holo")
    assert (
        holo.load(tmp_path / "model.holo").transform(CLEAN[:1].assign(item="Sand"))["item"].item() == "Gravel"
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([["county", "a", "b", ""]], "Did you mean 'country'"),
        ([["country", "a", "b", ""], ["country", "a", "c", ""]], "more than one expected value"),
        ([["country", "a", "b", "perhaps"]], "Write yes or no"),
        ([["item", "a", "b", ""]], "read-only"),
    ],
)
def test_invalid_mappings_name_the_cause(lines, message):
    with pytest.raises(holo.InputError, match=message):
        clean_table(
            mappings=pd.DataFrame(lines, columns=["column", "observed", "expected", "apply"]),
            read_only="item",
        )


def test_one_label_chooses_the_spelling_of_a_whole_cluster():
    labels = pd.DataFrame({"_row": [find_row("usa ")], "country": ["United States"]})
    assert (
        clean_table(labels=labels).table["country"].equals(CLEAN["country"].replace("USA", "United States"))
    )


def test_label_that_confirms_a_variant_protects_its_value():
    table = clean_table(labels=DIRTY.iloc[[row := find_row("United States")]].assign(_row=row)).table
    assert (table["country"] == "United States").equals(DIRTY["country"] == "United States")


def test_label_for_a_synonym_is_not_conditioned_on_another_column():
    rng = np.random.default_rng(1)
    months = np.repeat(np.arange(12), 40)
    grades = np.where(
        rng.random(480) < np.where(months < 3, 0.45, 0), "First class", np.where(months == 11, "B", "A")
    )
    table = pd.DataFrame({"grade": grades, "month": months + 1, "amount": rng.integers(999, size=480)})
    labels = pd.DataFrame({"_row": np.flatnonzero(grades == "First class")[:1], "grade": "A"})
    assert not clean_table(table, labels=labels).realizer.rewrites["rewrite"].str.contains("month").any()


def test_given_rule_overrules_a_canonical_value():
    table = clean_table(rules="country in ('United States', 'Canada', 'Mexico', 'France')").table
    assert (table["country"] == "United States")[DIRTY["country"] == "United States"].all()


def test_skipped_and_read_only_columns_stay_as_they_are():
    result = clean_table(settings={"normalization.skip": "sent"}, read_only="country")
    assert result.table[["country", "sent"]].equals(DIRTY[["country", "sent"]])
    assert set(result.cells.query("column == 'country'")["action"]) == {"flagged"}
    assert set(result.mappings["apply"]) == {"no"}


def test_chunked_file_is_normalized_as_a_table_in_memory(tmp_path):
    DIRTY.to_csv(tmp_path / "table.csv", index=False)
    settings = FAST_SETTINGS | {"inference.memory_cells": 100, "inference.chunk_cells": 40}
    options = [f"--set={name}={value}" for name, value in settings.items()]
    run = CliRunner().invoke(
        app, ["clean", str(tmp_path / "table.csv"), "--out", str(tmp_path / "out"), *options]
    )
    assert "Cleaned in chunks" in run.stdout and "country: another name (" in run.stdout
    assert pd.read_csv(tmp_path / "out/cleaned.csv").equals(CLEAN)


def test_profile_lists_formats_and_clusters(tmp_path):
    profile = holo.profile(DIRTY)
    assert profile["country"].type == "country" and profile["sent"].type == "date"
    assert list(profile["sent"].formats.values()) == [235, 5]
    assert [(cluster.canonical, cluster.cell_count) for cluster in profile["country"].clusters] == [
        ("USA", 20)
    ]
    DIRTY.to_csv(tmp_path / "table.csv", index=False)
    run = CliRunner().invoke(app, ["profile", str(tmp_path / "table.csv"), "--out", str(tmp_path / "out")])
    assert repr(profile) in run.stdout and "'USA' <- 'United States' (15)" in run.stdout
    assert json.loads((tmp_path / "out/summary.json").read_text())["columns"][1]["problems"] == {"date": 5}


@pytest.mark.parametrize("table", [DIRTY[:0], DIRTY[:1], DIRTY.assign(country="", sent=" ", item="?")])
def test_profile_accepts_degenerate_tables(table):
    assert [column.cell_count for column in holo.profile(table).columns] == [len(table)] * 4
