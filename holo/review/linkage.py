"""Review of a link result by row, with the candidates that compete for each row."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from rapidfuzz import fuzz, process

from holo.array_ops import unpack_row_pairs
from holo.report.patterns import to_records
from holo.report.text_diff import to_plain_segments
from holo.review.match_state import LinkState, MatchResult
from holo.review.matching import ANSWER_NAMES, MatchingSession
from holo.review.revisions import check_unchanged
from holo.review.session import ActionHandler, ActionResponse, NonNegativeIndex, check_row_index, select_page

_MAX_UNDECIDED_CANDIDATES = 6  # per row, in addition to its matched and labelled candidates
_MAX_CANDIDATES = 60
_MAX_CANDIDATE_FIELD_LENGTH = 200  # characters
Side = Literal[0, 1]


class LinkageSession(MatchingSession[LinkState]):
    """The review state of a `holo link` result."""

    state_class = LinkState

    def list_actions(self) -> list[ActionHandler]:
        return [*super().list_actions(), self.list_linked_rows, self.get_candidates, self.choose_candidate]

    def list_downloads(self) -> list[Path]:
        names = filter(None, [self.run_directory.summary.get("linked"), "matches.csv"])
        return [*map(self.run_directory.get_file_path, names), *super().list_downloads()]

    def compare_results(self, previous: MatchResult, current: MatchResult) -> pd.DataFrame:
        """Return the pairs that only one of the results matches."""
        old_ids, new_ids = (self.build_state(result).match_ids for result in (previous, current))
        pair_ids = np.setxor1d(old_ids, new_ids)
        left, right = unpack_row_pairs(pair_ids)
        return pd.DataFrame({"row": left, "right_row": right, "matched": np.isin(pair_ids, new_ids)})

    def describe_changes(self, changes: pd.DataFrame) -> list[dict[str, Any]]:
        left, right = changes["row"].to_numpy(), changes["right_row"].to_numpy()
        return to_records(
            changes.assign(preview=self.preview_rows(0, left), right_preview=self.preview_rows(1, right))
        )

    def list_linked_rows(
        self,
        side: Side = 0,
        offset: NonNegativeIndex = 0,
        search: str = "",
        show: Literal["all", "matched", "unmatched"] = "all",
    ) -> ActionResponse:
        """Return a page of the rows of `side`, those with the most probable unmatched candidate first."""
        row_count, candidates = len(self.tables[side]), self.result.candidates
        match_counts = np.bincount(unpack_row_pairs(self.state.match_ids)[side], minlength=row_count)
        is_listed = {"all": match_counts >= 0, "matched": match_counts > 0, "unmatched": match_counts == 0}[
            show
        ]
        rows = np.flatnonzero(is_listed & (not search or self.search_rows(side, search)))
        competitors = candidates[
            ~candidates.index.isin(np.append(self.state.match_ids, self.state.labels.index))
        ]
        rival_probabilities = np.zeros(row_count)
        np.maximum.at(
            rival_probabilities, unpack_row_pairs(competitors.index.to_numpy())[side], competitors.to_numpy()
        )
        page_slice, page = select_page(offset, len(rows))
        rows = rows[(-rival_probabilities[rows]).argsort(kind="stable")[page_slice]]
        columns = {
            "row": rows,
            "match_count": match_counts[rows],
            "probability": rival_probabilities[rows],
            "preview": self.preview_rows(side, rows),
        }
        return page | {"items": to_records(pd.DataFrame(columns))}

    def get_candidates(self, side: Side, row: NonNegativeIndex) -> ActionResponse:
        """Return `row` of `side` and its candidates, each with the other rows that it is matched to."""
        check_row_index(row, len(self.tables[side]))
        state = self.state
        decided_ids = self._select_pairs(np.append(state.match_ids, state.labels.index), side, row)
        compared_ids = self._select_pairs(self.result.candidates.index.to_numpy(), side, row)
        best_ids = self._rank_pairs(compared_ids)[:_MAX_UNDECIDED_CANDIDATES]
        pair_ids = self._rank_pairs(np.union1d(decided_ids, best_ids))[:_MAX_CANDIDATES]
        rows, matched_rows = unpack_row_pairs(pair_ids)[1 - side], unpack_row_pairs(state.match_ids)
        is_other_match = matched_rows[side] != row
        candidates = pd.DataFrame(
            {
                "row": rows,
                "probability": self.result.get_probabilities(pair_ids),
                "matched": np.isin(pair_ids, state.match_ids),
                "answer": list(map(ANSWER_NAMES.get, state.infer_answers(pair_ids))),
                "other_matches": [
                    matched_rows[side][is_other_match & (matched_rows[1 - side] == candidate)].tolist()
                    for candidate in rows
                ],
            }
        )
        if len(rows):
            lines = self.compare_rows(side, [row, *rows], _MAX_CANDIDATE_FIELD_LENGTH)
        else:
            [preview] = self.preview_rows(side, np.array([row]))
            lines = [{"name": "values", "texts": [to_plain_segments(preview, _MAX_CANDIDATE_FIELD_LENGTH)]}]
        return {"row": row, "candidates": to_records(candidates), "lines": lines}

    def choose_candidate(
        self, side: Side, row: NonNegativeIndex, candidate: NonNegativeIndex
    ) -> ActionResponse:
        """Label `candidate` as a match of `row`, and the other current matches of `row` as non-matches."""
        chosen_id = self.get_pair_id((candidate, row) if side else (row, candidate))
        check_unchanged(len(self._select_pairs(self.label_file.find_unseen_ids(), side, row)) > 0, "this row")
        pair_ids = np.union1d(self._select_pairs(self.state.match_ids, side, row), [chosen_id])
        return self.replace_labels(pair_ids, pd.Series(pair_ids == chosen_id, pair_ids))

    def _rank_pairs(self, pair_ids: np.ndarray) -> np.ndarray:
        """Sort by descending probability, and then by similarity: a candidate that lost has probability 0."""
        previews = (self.preview_rows(side, rows) for side, rows in enumerate(unpack_row_pairs(pair_ids)))
        similarities = process.cpdist(*previews, scorer=fuzz.token_set_ratio)
        return pair_ids[np.lexsort((-similarities, -self.result.get_probabilities(pair_ids)))]

    @staticmethod
    def _select_pairs(pair_ids: np.ndarray, side: int, row: int) -> np.ndarray:
        return pair_ids[unpack_row_pairs(pair_ids)[side] == row]
