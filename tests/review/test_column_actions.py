from pathlib import Path

import pandas as pd
import pytest


@pytest.fixture
def page(variants_directory, enter_copy, start_review):
    enter_copy(variants_directory)
    return start_review()


def map_item(page, item, verdict, text="", column="country", scope="group", status=200):
    selection = {"column": column, "scope": scope, "codes": [item["code"]]}
    return page(
        "map_values",
        status,
        selection=selection,
        verdict=verdict,
        count=item.get("value_count", 1),
        text=text,
    )


def count_facets(page):
    return {facet["target"]: facet["cell_count"] for facet in page("list_facets", column="country")["items"]}


def test_decisions_on_values_are_exported_and_replayed(page, run_holo):
    canada, germany = page("list_groups", column="country")["items"]
    assert [member["observed"] for member in canada["members"]] == ["Canada", "canada", "CANADA"]
    [dates] = page("list_groups", column="joined")["items"]
    assert (canada["cell_count"], dates["is_cluster"], dates["cell_count"]) == (97, False, 10)
    row = int((pd.read_csv("dirty.csv")["country"] == "Canada").idxmax())
    page("correct_row", row=row, values={"country": "Canada"})
    map_item(page, canada["members"][2], "reject", scope="value")
    map_item(page, canada | {"value_count": 2}, "rename", "=CA")
    step = map_item(page, germany, "reject")["step"]
    map_item(page, dates, "accept", column="joined")
    exported = page.export_frame()
    expected = {"=CA": 92, "Germany": 60, "France": 30, "Brazil": 7, "germany": 6, "CANADA": 5}
    assert exported["country"].value_counts().to_dict() == count_facets(page) == expected
    assert page("list_groups", column="country")["count"] == 0

    page("correct_row", row=row, values={"country": "France"})  # a label overrides a mapping
    exported = page.export_frame()
    run_holo(page("get_state")["replay"])
    assert pd.read_csv("out/cleaned.csv", dtype=str).equals(exported)
    assert (page.export_frame().equals(exported), page("get_state")["unlearned"]) == (True, False)
    page("undo_step", step=step)
    assert count_facets(page)["Germany"] == (page.export_frame()["country"] == "Germany").sum() == 66


def test_renaming_to_variant_reverses_its_proposal_and_is_undone(page):
    before = count_facets(page)
    canada = page("list_groups", column="country")["items"][0]
    step = map_item(page, canada, "rename", "canada")["step"]
    assert (page.export_frame()["country"] == "canada").sum() == count_facets(page)["canada"] == 97
    map_item(page, canada | {"value_count": 2}, "accept", status=409)
    page("undo_step", step=step)
    assert (count_facets(page), "--mappings" in page("get_state")["replay"]) == (before, False)


def test_external_mappings_are_shown_and_never_contradicted(page, run_holo):
    Path("mine.csv").write_text("column,observed,expected\ncountry,Brazil,Brasil\n")
    run_holo(f"{page('get_state')['replay']} --mappings mine.csv --read-only joined")
    [brazil] = page("list_facets", column="country", search="brazil")["items"]
    assert (brazil["target"], brazil["is_reopenable"]) == ("Brasil", False)
    assert (
        "mine.csv maps 'Brazil'" in map_item(page, brazil, "rename", "BR", scope="facet", status=409)["error"]
    )
    assert "read-only" in map_item(page, brazil, "rename", column="joined", status=409)["error"]
