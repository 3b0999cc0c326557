"""The actions of a cleaning review on the distinct values of a column."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from holo.array_ops import pack_row_pairs
from holo.errors import InputError
from holo.io.columns import ColumnOptions
from holo.normalization.columns import VARIANT_KINDS
from holo.normalization.mappings import MAPPING_KIND
from holo.normalization.profile import Profile, profile_table
from holo.report.patterns import get_kind_label, to_records
from holo.report.text_diff import diff_texts
from holo.review.cleaning import CleaningSession
from holo.review.labels import UndoCallback, build_label_frame
from holo.review.revisions import check_unchanged
from holo.review.session import ActionHandler, ActionResponse, NonNegativeIndex, search_columns, select_page
from holo.review.table_state import STATUS_OPEN

# A suggestion of these kinds depends on its row, so it says nothing about the value in other rows.
_ROW_SPECIFIC_KINDS = (
    "swap", "exchange", "missing", "digits", "junk", "rule", "reference", "classifier", "detector",
    "non_record", "label", MAPPING_KIND,
)  # fmt: skip
_CLUSTER_KINDS = (*VARIANT_KINDS, "typo", "partial", MAPPING_KIND)
_KEPT_KIND = "kept"
_MIN_PROPOSAL_PROBABILITY = 0.5  # of a suggestion that is not applied
_MAX_PREVIEW_MEMBERS = 12  # per group
_NO_GROUP = -1


@dataclass(frozen=True)
class ValueSelection:
    """Some distinct values of `column`: those of `codes`, or all in the same group or facet as one of them.

    A group is a value cluster or a format change. A facet is the values that have the same current text.
    """

    column: str
    scope: Literal["value", "group", "facet"]
    codes: list[NonNegativeIndex]


@dataclass(frozen=True)
class ColumnActions:
    """Actions that list the values of a column and map them."""

    session: CleaningSession
    _executor: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1))
    _cached_values: dict[tuple[str, str, int], pd.DataFrame] = field(default_factory=dict)
    _profiles: dict[str, Future[Profile]] = field(default_factory=dict)

    def list_actions(self) -> list[ActionHandler]:
        return [
            self.list_columns,
            self.get_profile,
            self.list_groups,
            self.list_members,
            self.list_facets,
            self.map_values,
        ]

    def list_columns(self, offset: NonNegativeIndex = 0, search: str = "") -> ActionResponse:
        """Return a page of the columns whose name contains `search`, those with most suspect cells first."""
        session, cells = self.session, self.session.state.cells
        names = [name for name in session.modelled_columns if search.lower() in name.lower()]
        columns = (
            pd.DataFrame(
                {
                    "suspect_count": 1,
                    "open_count": cells["status"] == STATUS_OPEN,
                    "changed_count": cells["changed"],
                }
            )
            .groupby(cells["column"])
            .sum()
            .reindex(names, fill_value=0)
            .sort_values("suspect_count", ascending=False, kind="stable")
        )
        page_slice, page = select_page(offset, len(columns))
        items = to_records(columns.iloc[page_slice].reset_index(names="name"))
        for item in items:
            values = session.mappings.get_values(item["name"])
            top_codes = (-values.counts).argsort(kind="stable")[:_MAX_PREVIEW_MEMBERS]
            item |= {
                "type": session.run_directory.summary["columns"][item["name"]]["type"],
                "value_count": int((values.texts != "").sum()),
                "top_values": values.texts.iloc[top_codes].tolist(),
            }
        return page | {"items": items}

    def get_profile(self, column: str) -> ActionResponse:
        """Return the profile of `column`, or None while a background thread computes it."""
        if column not in self._profiles:
            self._check_modelled(column)
            types = self.session.run_directory.summary["types"]
            options = ColumnOptions(types={column: types[column]} if column in types else {})
            table = self.session.table.select_columns([column])
            self._profiles[column] = self._executor.submit(profile_table, table, options)
        if not self._profiles[column].done():
            return {"profile": None}
        profile = vars(self._profiles[column].result()[column])
        # JavaScript would reorder the keys of an object that look like integers.
        counts = {name: list(profile[name].items()) for name in ("formats", "units", "placeholders")}
        totals = {name: profile[name] for name in ("type", "cell_count", "distinct_count", "blank_count")}
        return {"profile": totals | counts}

    def list_groups(
        self,
        column: str,
        show: Literal["open", "decided", "all"] = "open",
        search: str = "",
        offset: NonNegativeIndex = 0,
    ) -> ActionResponse:
        """Return a page of the value clusters and format changes of `column`, most cells first."""
        values = self._get_values(column)
        members = _rank_members(values[values["group"] != _NO_GROUP])
        groups = members.assign(
            is_match=_search_texts(members, ["observed", "target"], search),
            is_unapplied=members["is_open"] & ~members["is_applied"],
            open_probability=members["probability"].where(members["is_open"]),
        )
        groups = groups.groupby("group").agg(
            code=("code", "min"),
            target=("target", "first"),
            kind=("kind", "first"),
            is_cluster=("is_cluster", "first"),
            is_match=("is_match", "any"),
            value_count=("code", "size"),
            cell_count=("cell_count", "sum"),
            open_count=("is_open", "sum"),
            unapplied_count=("is_unapplied", "sum"),
            decided_count=("is_decided", "sum"),
            is_reopenable=("is_reopenable", "any"),
            probability=("open_probability", "min"),
        )
        is_shown = {"open": groups["open_count"] > 0, "decided": groups["decided_count"] > 0, "all": True}[
            show
        ]
        groups = groups[groups["is_match"] & is_shown].sort_values(
            "cell_count", ascending=False, kind="stable"
        )
        page_slice, page = select_page(offset, len(groups))
        items = to_records(groups.iloc[page_slice].reset_index())
        previews = members[members["group"].isin([item["group"] for item in items])]
        previews = _describe_values(previews.groupby("group").head(_MAX_PREVIEW_MEMBERS))
        for item in items:
            item["kind"] = get_kind_label(item["kind"])
            item["members"] = [member for member in previews if member["group"] == item["group"]]
        return page | {"items": items, "is_editable": column in self.session.editable_columns}

    def list_members(self, selection: ValueSelection, offset: NonNegativeIndex = 0) -> ActionResponse:
        """Return a page of the selected values."""
        members = _rank_members(_select_values(self._get_values(selection.column), selection))
        page_slice, page = select_page(offset, len(members))
        return page | {"items": _describe_values(members.iloc[page_slice])}

    def list_facets(
        self,
        column: str,
        order: Literal["count", "rarity", "text"] = "count",
        search: str = "",
        offset: NonNegativeIndex = 0,
    ) -> ActionResponse:
        """Return a page of the current values of `column`, with their counts of cells and variants."""
        values = self._get_values(column)
        facets = (
            values.assign(is_match=_search_texts(values, ["observed", "current"], search))
            .groupby("current", as_index=False)
            .agg(
                code=("code", "min"),
                is_match=("is_match", "any"),
                value_count=("code", "size"),
                cell_count=("cell_count", "sum"),
                decided_count=("is_decided", "sum"),
                is_reopenable=("is_reopenable", "any"),
            )
            .rename(columns={"current": "target"})
        )
        facets = facets[facets["is_match"]]
        sort_keys = facets["target"].str.lower() if order == "text" else facets["cell_count"]
        page_slice, page = select_page(offset, len(facets))
        indices = sort_keys.sort_values(ascending=order != "count", kind="stable").index[page_slice]
        return page | {
            "items": to_records(facets.loc[indices]),
            "is_editable": column in self.session.editable_columns,
        }

    def map_values(
        self,
        selection: ValueSelection,
        verdict: Literal["accept", "reject", "rename", "reopen"],
        count: int,
        text: str = "",
    ) -> ActionResponse:
        """Map the selected values according to `verdict`. `text` is the new text for "rename".

        `count` is the number of values that the client displayed.
        """
        if selection.column not in self.session.editable_columns:
            raise InputError(
                f"{selection.column!r} is a key, ignored or read-only column, and is never changed."
            )
        values = self._get_values(selection.column)
        selected = _select_values(values, selection)
        check_unchanged(count != len(selected), "these values")
        renamed_texts = selected["target"] if selection.scope == "group" else selected["current"]
        if verdict == "rename":  # the new text may be an observed value with another proposal or mapping
            selected = values[values.index.isin(selected.index) | (values["observed"] == text)]
        if verdict == "reopen":
            selected = selected[selected["is_reopenable"]]
        else:
            expected = {"accept": selected["target"], "reject": selected["observed"], "rename": text}[verdict]
            selected = selected.assign(expected=expected)
            # An identity mapping also prevents repairs from the row, so it only serves to cancel a change.
            selected = selected[
                (selected["expected"] != selected["observed"]) | (selected["target"] != selected["observed"])
            ]
        if selected.empty:
            raise InputError("There is nothing to change in these values.")
        expected = selected["expected"][: 0 if verdict == "reopen" else None]
        undo_callbacks = [
            self.session.mappings.replace_mappings(selection.column, selected.index.to_numpy(), expected)
        ]

        def undo_changes() -> None:
            while undo_callbacks:
                undo_callbacks[-1]()
                undo_callbacks.pop()

        if verdict == "rename" and selection.scope != "value":
            try:
                undo_callbacks += self._rename_labels(selection.column, renamed_texts, text)
            except InputError:
                undo_changes()
                raise
        return self.session.register_undo(undo_changes) | {"cells": int(selected["cell_count"].sum())}

    def _rename_labels(self, column: str, old_texts: pd.Series, text: str) -> list[UndoCallback]:
        """Give `text` to the cells that are labelled with `old_texts`, since a label overrides a mapping."""
        labels = self.session.label_file.frame
        labels = labels[
            (labels["column"] == column) & (labels["verdict"] == "is") & labels["value"].isin(old_texts)
        ]
        return (
            [self.session.replace_labels(build_label_frame(pd.Series(text, labels.index)))]
            if len(labels)
            else []
        )

    def _check_modelled(self, column: str) -> None:
        if column not in self.session.modelled_columns:
            raise InputError(f"{column!r} is not a modelled column of this result.")

    def _get_values(self, column: str) -> pd.DataFrame:
        """Return `_build_values(column)`, cached for the latest column, result and revision."""
        key = column, self.session.result.digest, self.session.log.revision
        if key not in self._cached_values:
            self._cached_values.clear()
            self._cached_values[key] = self._build_values(column)
        return self._cached_values[key]

    def _build_values(self, column: str) -> pd.DataFrame:
        """Return the distinct values of `column` by code.

        `target` is a value's text if its proposal is accepted, and `current` its text as things stand.
        """
        self._check_modelled(column)
        distinct = self.session.mappings.get_values(column)
        values = pd.DataFrame(
            {"code": distinct.texts.index, "observed": distinct.texts, "cell_count": distinct.counts}
        )
        values = values.join([self._find_proposals(column), self.session.mappings.get_mappings(column)])
        observed, is_mapped = values["observed"], values["expected"].notna()
        expected = self._find_labelled_values(column).reindex(values.index).fillna(values["expected"])
        is_decided = expected.notna()
        is_applied = values["is_applied"].eq(True)
        target = expected.fillna(values["suggestion"]).fillna(observed)
        is_changed = target != observed
        kind = values["kind"].mask(is_decided & (expected != values["suggestion"]), MAPPING_KIND)
        kind = kind.where(is_changed, _KEPT_KIND)

        # Variants that have the same target form a cluster. Other changes are grouped by kind and status.
        target_ids = pd.factorize(target)[0]
        has_variant = np.bincount(target_ids, kind.isin(_CLUSTER_KINDS)) > 0
        is_cluster = (has_variant & (np.bincount(target_ids) > 1))[target_ids]
        status_ids = 3 * pd.factorize(kind)[0] + np.where(is_decided, 2, is_applied)
        group = np.select(
            [is_cluster, is_changed | is_decided], [target_ids, len(values) + status_ids], _NO_GROUP
        )
        return values.assign(
            target=target,
            current=target.where(is_decided | is_applied, observed),
            kind=kind,
            group=group,
            is_cluster=is_cluster,
            is_open=is_changed & ~is_decided,
            is_applied=is_applied,
            is_decided=is_decided,
            is_reopenable=is_mapped & values["is_external"].eq(False),
            is_external=values["is_external"].eq(True),
        )

    def _find_labelled_values(self, column: str) -> pd.Series:
        """Return by code the text of each value whose cells all have the same positive label."""
        state = self.session.state
        cells = state.cells[state.cells.index.isin(state.labelled_cell_ids)]
        return self._select_uniform_values(column, cells, "value")["value"]

    def _find_proposals(self, column: str) -> pd.DataFrame:
        """Return by code the suggestions that apply to every cell of a value, then those of mappings.csv."""
        session, cells = self.session, self.session.state.cells
        is_proposed = cells["repaired"] | (cells["p_suggestion"] >= _MIN_PROPOSAL_PROBABILITY)
        cells = cells[is_proposed & ~cells["kind"].isin(_ROW_SPECIFIC_KINDS) & (cells["observed"] != "")]
        proposals = self._select_uniform_values(column, cells.sort_values("p_suggestion"), "suggestion")
        proposals = proposals.rename(columns={"p_suggestion": "probability", "repaired": "is_applied"})
        proposals = proposals[["suggestion", "probability", "is_applied", "kind", "reason"]]
        lines = session.result.proposals[session.result.proposals["column"] == column]
        if lines.empty:
            return proposals
        lines = lines.assign(
            suggestion=session.mappings.map_texts(column, lines["expected"]),
            is_applied=(lines["apply"] == "yes") & (lines["probability"] >= (session.threshold or np.inf)),
            kind="variant",
            reason="",
        ).set_axis(session.mappings.get_values(column).find_codes(lines["observed"]))
        proposals = pd.concat([proposals, lines[proposals.columns]])
        return proposals[~proposals.index.duplicated()]

    def _select_uniform_values(self, column: str, cells: pd.DataFrame, name: str) -> pd.DataFrame:
        """Return by code the first of `cells` of each value whose cells are all there and agree on `name`."""
        distinct, cells = self.session.mappings.get_values(column), cells[cells["column"] == column]
        codes = distinct.codes[cells["row"].to_numpy()]
        keys = pack_row_pairs(codes, pd.factorize(cells[name])[0])
        _, indices, counts = np.unique(keys, return_index=True, return_counts=True)
        indices = indices[counts == distinct.counts[codes[indices]]]
        return cells.iloc[indices].set_axis(codes[indices])


def _select_values(values: pd.DataFrame, selection: ValueSelection) -> pd.DataFrame:
    keys = values[{"value": "code", "group": "group", "facet": "current"}[selection.scope]]
    return values[keys.isin(keys[values["code"].isin(selection.codes)]) & (keys != _NO_GROUP)]


def _rank_members(values: pd.DataFrame) -> pd.DataFrame:
    """Sort by descending cell count, after the unapplied proposals, which most need a check."""
    is_settled = ~values["is_open"] | values["is_applied"]
    return values.iloc[np.lexsort((-values["cell_count"], is_settled))]


def _search_texts(values: pd.DataFrame, names: list[str], query: str) -> np.ndarray | bool:
    return not query or search_columns((pa.array(values[name]) for name in names), query)


def _describe_values(values: pd.DataFrame) -> list[dict[str, Any]]:
    return [
        value | {"segments": diff_texts(value["observed"], value["target"])} for value in to_records(values)
    ]
