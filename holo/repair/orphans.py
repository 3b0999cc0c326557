"""Compare rows with their parent table: repair or flag orphan keys, and cells that copy the parent's."""

from collections.abc import Generator, Iterator, Mapping

import numpy as np
import pandas as pd
import pyarrow as pa
from rapidfuzz.distance import OSA
from rapidfuzz.process import cpdist

from holo.repair.constraint_hyperparameters import KeyRepairHyperparameters
from holo.repair.edits import Edit, EditClass
from holo.repair.related import ForeignKeyModel, ParentEvidence, join_key_columns
from holo.repair.revisions import EXPLICIT_KINDS, DecidedRows, clear_cells
from holo.repair.similar_keys import FORMAT_EDIT, KEY_SEPARATOR, SimilarKeyIndex
from holo.rules.frames import TableReader
from holo.rules.inclusion import ORPHAN, match_keys
from holo.similarity.characters import get_text_lengths
from holo.table.chunked_table import ChunkedTable
from holo.table.dtypes import TEXT_TYPE
from holo.table.numbers import parse_plain_numbers
from holo.table.strings import is_nonblank
from holo.table.table import Table

FOREIGN_KEY_KIND = "foreign_key"
_TYPO_CLASSES = (EditClass.FORMATTING, EditClass.PUNCTUATION, EditClass.MISSPELLING, EditClass.CORRUPTION)


def revise_referencing_cells(
    model: ForeignKeyModel,
    rows: DecidedRows,
    types: Mapping[str, str],
    params: KeyRepairHyperparameters,
    orphan_counts: pd.Series | None,
) -> Iterator[pd.DataFrame]:
    """Yield overrides for the key columns of `rows`, and for the columns that copy the parent's.

    If `rows` are part of a larger table, `orphan_counts` is the result of `model.count_orphans` for it.
    """
    if not model.parent_cells:
        return
    judge = _KeyJudge(model, rows, types, params)
    yield from judge.list_wrong_parents()
    accepted_rows = yield from judge.review_suspects()
    yield from judge.list_orphans(accepted_rows, orphan_counts)
    yield from judge.compare_copies()


class _KeyJudge:
    """Compares the observed keys of `rows` with the parent of `model`."""

    def __init__(
        self,
        model: ForeignKeyModel,
        rows: DecidedRows,
        types: Mapping[str, str],
        params: KeyRepairHyperparameters,
    ) -> None:
        self.model, self.rows, self.types, self.params = model, rows, types, params
        self.dependency = model.dependency
        self.table = TableReader(rows.table).read_columns(self.dependency.columns, rows.row_indices)
        self.parent_rows = model.find_parent_rows(self.table, types)

    def list_wrong_parents(self) -> Iterator[pd.DataFrame]:
        """Yield the keys that a typo has turned into another parent's, and update `parent_rows`.

        A unique value of the row belongs to a parent whose key is one edit away. Either the key was mistyped,
        in one of its possible edits, or that value was replaced, by one of all parents' values.
        """
        rows, model, (name, *other_names) = self.rows, self.model, self.dependency.key_columns
        indices = np.flatnonzero(
            (self.parent_rows >= 0) & ~rows.is_supervised[:, rows.get_column_index(name)]
        )
        for entry, positions, parents in () if other_names else self._propose_parents(indices):
            is_other = parents != self.parent_rows[indices[positions]]
            selected, parents = indices[positions[is_other]], parents[is_other]
            observed, suggested = rows.read_observed(name, selected), model.keys.take(parents).to_numpy(False)
            edit_counts = self.params.edits_per_character * get_text_lengths(suggested)
            odds = len(model.keys) / edit_counts * (cpdist(observed, suggested, scorer=OSA.distance) == 1)
            ratios = [
                self._compute_evidence_ratios(selected, side)
                for side in (parents, self.parent_rows[selected])
            ]
            is_listed = (odds >= 1) & (ratios[0] > ratios[1]) & entry.is_copy
            selected, probabilities = selected[is_listed], (odds / (1 + odds))[is_listed]
            self.parent_rows[selected] = parents[is_listed]
            yield rows.build_cells(
                name,
                selected,
                suggestion=suggested[is_listed],
                p_error=probabilities,
                p_suggestion=probabilities,
                reason=f"{self.dependency.parent} has this row's {entry.column} under "
                + suggested[is_listed],
                kind=FOREIGN_KEY_KIND,
            )
            suspects = rows.select_suspects(entry.column)
            yield clear_cells(suspects[suspects["row"].isin(selected)])

    def review_suspects(self) -> Generator[pd.DataFrame, None, np.ndarray]:
        """Yield overrides for the suspect keys that have a parent. Return the rows of acceptable repairs."""
        rows, target, accepted_rows = self.rows, self.dependency.target, []
        for name in self.dependency.key_columns:
            cells = rows.select_suspects(name)
            indices, suggestions = cells["row"].to_numpy(), cells["suggestion"].to_numpy(object)
            columns = [
                pa.array(suggestions, TEXT_TYPE) if other_name == name else column.take(indices)
                for other_name, column in zip(self.table.column_names, self.table.columns, strict=True)
            ]
            observed = self.parent_rows[indices]
            suggested = self.model.find_parent_rows(
                Table(self.table.column_names, tuple(columns)), self.types
            )
            observed_ratios = self._compute_evidence_ratios(indices, observed)
            is_favored = self._compute_evidence_ratios(indices, suggested) > observed_ratios
            is_explicit = cells["kind"].isin(EXPLICIT_KINDS).to_numpy()
            is_supervised = rows.is_supervised[indices, rows.get_column_index(name)]
            is_repaired = (cells["action"] == "repaired").to_numpy() & (suggested >= 0)
            accepted_rows.append(indices[is_explicit | (is_repaired & (is_favored | is_supervised))])

            # A key that has a parent is valid, however rare it is, unless its row says otherwise.
            is_doubted = (observed < 0) | (observed_ratios < 1) | rows.find_violating(cells)
            is_reviewed = ~is_explicit & (observed != ORPHAN) & (suggested != observed)
            yield clear_cells(cells[is_reviewed & ~is_doubted & ~(is_supervised & is_repaired)])
            withdrawn = cells[is_reviewed & is_doubted & (suggested == ORPHAN)]
            yield withdrawn.assign(
                p_suggestion=0.0, reason=withdrawn["reason"] + f", but {target} does not have that value"
            )
        return np.concatenate(accepted_rows)

    def list_orphans(
        self, accepted_rows: np.ndarray, orphan_counts: pd.Series | None
    ) -> Iterator[pd.DataFrame]:
        """Yield a cell for each orphan, except those in `accepted_rows`, which are already repaired."""
        rows, dependency, params = self.rows, self.dependency, self.params
        indices = np.setdiff1d(np.flatnonzero(self.parent_rows == ORPHAN), accepted_rows)
        if not len(indices):
            return
        if orphan_counts is None:
            orphan_counts = self.model.count_orphans(ChunkedTable.from_table(self.table), self.types)
        candidates = self._weigh_candidates(indices, orphan_counts)
        totals = np.bincount(candidates["index"], candidates["weight"], len(indices))
        best = candidates.sort_values("weight", ascending=False, kind="stable").drop_duplicates("index")
        best_parents, p_suggestion = np.full(len(indices), -1), np.zeros(len(indices))
        best_parents[best["index"]] = best["key"]
        p_suggestion[best["index"]] = best["weight"] / (1 + totals[best["index"]])
        min_p_error = (
            params.learned_orphan_probability if dependency.is_learned else params.given_orphan_probability
        )
        p_error = np.maximum(totals / (1 + totals), min_p_error)

        # List the column in which the best candidate differs, or else the first with an absent value.
        observed = [self.table.get_column(name).take(indices) for name in dependency.key_columns]
        suggested = np.stack(
            [np.append(self.model.parent_cells[name], "")[best_parents] for name in dependency.parent_columns]
        )
        is_different = np.stack([cells.to_numpy(zero_copy_only=False) for cells in observed]) != suggested
        p_suggestion *= is_different.sum(0) == 1
        is_absent = [
            match_keys([cells], [parent_cells], [self.types.get(name)]) == ORPHAN
            for name, cells, parent_cells in zip(
                dependency.key_columns, observed, self.model.key_table.columns, strict=True
            )
        ]
        is_absent[-1][:] = True
        listed_positions = np.where(p_suggestion >= 0.5, is_different.argmax(0), np.argmax(is_absent, 0))
        for position, name in enumerate(dependency.key_columns):
            is_selected = (listed_positions == position) & ~rows.is_labelled_correct[
                indices, rows.get_column_index(name)
            ]
            others = " and ".join(other for other in dependency.key_columns if other != name)
            reason = f"{dependency.target} does not have this value" + f" with this row's {others}" * bool(
                others
            )
            probabilities = (p_suggestion * is_different[position])[is_selected]
            texts = suggested[position, is_selected]
            yield rows.build_cells(
                name,
                indices[is_selected],
                suggestion=texts,
                p_error=p_error[is_selected],
                p_suggestion=probabilities,
                reason=np.where(probabilities >= 0.5, f"{reason}, but has " + texts, reason),
                kind=FOREIGN_KEY_KIND,
            )

    def compare_copies(self) -> Iterator[pd.DataFrame]:
        """Yield the cells that differ from the parent's cell, in the columns that nearly always equal it."""
        rows, params, indices = self.rows, self.params, np.flatnonzero(self.parent_rows >= 0)
        copies = [
            (entry, self.rows.read_observed(entry.column, indices), values[self.parent_rows[indices]])
            for entry, values in zip(self.model.evidence, self.model.predicted_values, strict=True)
            if entry.is_copy and entry.accuracy >= params.min_copy_accuracy
        ]
        for entry, observed, expected in copies:
            positions = np.flatnonzero(observed != expected)
            sides = [pa.array(texts[positions], TEXT_TYPE) for texts in (observed, expected)]
            is_listed = (
                is_nonblank(sides[0])
                & is_nonblank(sides[1])
                & (parse_plain_numbers(sides[0]) != parse_plain_numbers(sides[1]))
            )
            is_listed &= ~rows.is_supervised[indices[positions], rows.get_column_index(entry.column)]
            positions = positions[is_listed]
            positions = positions[rows.get_repairs(entry.column, indices[positions]) != expected[positions]]
            key_label = " and ".join(self.dependency.key_columns)
            cells = rows.build_cells(
                entry.column,
                indices[positions],
                suggestion=expected[positions],
                p_error=entry.accuracy,
                p_suggestion=entry.accuracy,
                reason=f"{self.dependency.parent}.{entry.parent_column} is "
                + expected[positions]
                + f" for this row's {key_label}",
                kind=FOREIGN_KEY_KIND,
            )
            edit_indices, pairs = pd.factorize(cells["observed"] + KEY_SEPARATOR + cells["suggestion"])
            first_indices = np.unique(edit_indices, return_index=True)[1]
            edits = map(Edit, observed[positions[first_indices]], expected[positions[first_indices]])
            is_typo = np.fromiter(map(self._is_typo, edits), bool, len(pairs))[edit_indices]
            objection = "the key may be wrong, or the parent's value may have changed"
            yield rows.withhold_repairs(cells, np.where(is_typo, "", objection).astype(object))

    def _is_typo(self, edit: Edit) -> bool:
        """Return whether the observed text misspells the parent's. Other digits may be another fact."""
        risk = self.rows.settings.hyperparameters.risk
        edit_class = edit.classify_change(risk.min_word_frequency)
        has_same_digits = [*filter(str.isdigit, edit.observed)] == [*filter(str.isdigit, edit.suggestion)]
        is_near = edit_class == EditClass.FORMATTING or edit.similarity >= self.params.min_copy_similarity
        return edit_class in _TYPO_CLASSES and has_same_digits and is_near

    def _weigh_candidates(self, indices: np.ndarray, orphan_counts: pd.Series) -> pd.DataFrame:
        """Return `index` into the orphan rows `indices`, the parent row `key`, and its odds `weight`."""
        model, params = self.model, self.params
        orphans = join_key_columns(self.table, self.dependency.key_columns).take(indices).dictionary_encode()
        orphan_ids = orphans.indices.to_numpy()
        key_index = SimilarKeyIndex(
            model.keys, params, self.rows.settings.hyperparameters.risk.min_word_frequency
        )
        ranks = orphan_counts.index.get_indexer(orphans.dictionary.to_numpy(False))
        searched_ids = np.flatnonzero(ranks < params.max_searched_orphans)
        candidates = key_index.weigh_candidates(orphans.dictionary.take(searched_ids))
        candidates["orphan"] = searched_ids[candidates["orphan"]]
        # A typo seldom repeats, whereas all rows of a deleted parent have the same key.
        row_counts = np.append(orphan_counts, 1)[ranks]
        candidates["weight"] /= np.where(
            candidates["edit"] == FORMAT_EDIT, 1, row_counts[candidates["orphan"]] ** 2
        )
        parts = [pd.DataFrame({"index": np.arange(len(indices)), "orphan": orphan_ids}).merge(candidates)]
        for _, positions, parents in self._propose_parents(indices):
            weights = (
                params.unrelated_key_prior / max(len(model.keys), 1) / row_counts[orphan_ids[positions]] ** 2
            )
            parts.append(pd.DataFrame({"index": positions, "key": parents, "weight": weights}))
        candidates = pd.concat(parts).drop_duplicates(["index", "key"], ignore_index=True)
        ratios = self._compute_evidence_ratios(indices[candidates["index"]], candidates["key"].to_numpy())
        return candidates.assign(weight=candidates["weight"] * ratios)

    def _propose_parents(
        self, indices: np.ndarray
    ) -> Iterator[tuple[ParentEvidence, np.ndarray, np.ndarray]]:
        """Yield the positions in `indices` whose value only one parent has, and those parents."""
        for entry, values in zip(self.model.evidence, self.model.predicted_values, strict=True):
            parents = np.flatnonzero(~pd.Index(values, object).duplicated(keep=False) & (values != ""))
            matches = pd.Index(values[parents], object).get_indexer(
                self.rows.read_observed(entry.column, indices)
            )
            yield entry, np.flatnonzero(matches >= 0), parents[matches[matches >= 0]]

    def _compute_evidence_ratios(self, indices: np.ndarray, parent_rows: np.ndarray) -> np.ndarray:
        """Return the likelihood of each row's other cells under a parent, relative to an unknown parent.

        Columns are often correlated, so only the strongest agreement and the strongest disagreement count.
        """
        ratios = np.ones((len(self.model.evidence) + 1, len(indices)))
        has_parent = parent_rows >= 0
        for position, (entry, values) in enumerate(
            zip(self.model.evidence, self.model.predicted_values, strict=True)
        ):
            if not has_parent.any():
                break
            value_ids = pd.factorize(values)[0]
            counts = np.bincount(value_ids)[value_ids]
            # The probability that another parent has the same value, which is tiny in a unique column.
            pseudo_count = max((counts > 1).mean(), self.params.min_shared_value_rate)
            chance = ((counts - 1 + pseudo_count) / (len(values) + 1))[parent_rows[has_parent]]
            observed, expected = (
                self.rows.read_observed(entry.column, indices[has_parent]),
                values[parent_rows[has_parent]],
            )
            ratio = np.where(
                observed == expected, entry.accuracy / chance, (1 - entry.accuracy) / (1 - chance)
            )
            # A misspelling of the expected value is no evidence against the parent.
            is_near = (
                cpdist(observed, expected, scorer=OSA.normalized_similarity)
                >= self.params.min_typo_similarity
            )
            is_neutral = (observed == "") | (expected == "") | (is_near & (observed != expected))
            ratios[position, has_parent] = np.where(is_neutral, 1, ratio)
        return ratios.max(0) * ratios.min(0)
