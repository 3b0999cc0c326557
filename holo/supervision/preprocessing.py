"""The supervision stored in a model, and its application to a table before scoring.

Labels, learned rewrites and reference tables produce external predictions. The confident ones replace their
cells, so that the model reads the corrected values.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from holo.intension.cooccurrence import hash_code_rows
from holo.realizer.hyperparameters import RealizerHyperparameters
from holo.realizer.synthesis.rewrites import EncodedRows, LearnedRewrite, apply_rewrites
from holo.supervision.hyperparameters import SupervisionHyperparameters
from holo.supervision.reference import ReferenceTable
from holo.table.cell_texts import encode_cell_texts
from holo.table.dtypes import TEXT_TYPE
from holo.table.table import Table
from holo.table.vocabulary import NULL_CODE, UNSEEN_CODE, Vocabulary
from holo.tensor_ops import SparseSums, find_sorted, segment_max

_CELL_KEY = ["row", "column"]


@dataclass(frozen=True)
class EncodedLabels:
    """Cell labels as codes."""

    # [labels, 4]: row (or row hash), column, code, and 1 for `is` or 0 for `is_not`.
    entries: np.ndarray = field(default_factory=lambda: np.empty((0, 4), np.int64))

    def to_code_matrix(self, codes: np.ndarray) -> np.ndarray:
        """Return `[rows, columns]` label codes.

        A cell whose observed value is labelled wrong has `UNSEEN_CODE`, and an unlabelled one `NULL_CODE`.
        """
        rows, columns, values, holds = self.entries.T
        label_codes = np.full_like(codes, NULL_CODE)
        is_rejected = (holds == 0) & (codes[rows, columns] == values)
        label_codes[rows[is_rejected], columns[is_rejected]] = UNSEEN_CODE
        label_codes[rows[holds > 0], columns[holds > 0]] = values[holds > 0]
        return label_codes

    def select_rows(self, rows: np.ndarray) -> "EncodedLabels":
        """Return the labels of the ascending `rows`, keyed by their index in `rows`."""
        entries = self.entries[np.isin(self.entries[:, 0], rows)]
        entries[:, 0] = rows.searchsorted(entries[:, 0])
        return EncodedLabels(entries)

    def index_by_row_hash(
        self, codes: np.ndarray, row_hashes: np.ndarray, duplicate_counts: np.ndarray
    ) -> "EncodedLabels":
        """Return the labels keyed by row hash, for storage in a model.

        If identical rows have different labels for a cell, its observed value is stored as correct.
        `row_hashes` and `duplicate_counts` are `[rows of codes]`; the counts are over the whole table.
        """
        rows, columns = self.entries.T[:2]
        entries, observed, duplicate_counts = (
            pd.DataFrame(self.entries),
            codes[rows, columns],
            duplicate_counts[rows],
        )
        entries[0] = row_hashes[rows]
        is_ambiguous = entries.groupby([0, 1, 2, 3])[0].transform("size") < duplicate_counts
        is_ambiguous = is_ambiguous.groupby([entries[0], entries[1]]).transform("any")
        entries.loc[is_ambiguous, 2], entries.loc[is_ambiguous, 3] = observed[is_ambiguous], 1
        return EncodedLabels(entries.drop_duplicates().to_numpy(np.int64))

    def match_rows(self, codes: Tensor) -> "EncodedLabels":
        """Return the hash-keyed labels that match rows of `codes`, keyed by row index."""
        if not len(self.entries):
            return self
        rows = pd.DataFrame({0: hash_code_rows(codes).cpu().numpy()}).reset_index()
        return EncodedLabels(rows.merge(pd.DataFrame(self.entries))[["index", 1, 2, 3]].to_numpy(np.int64))


@dataclass(frozen=True)
class Supervision:
    """What a model stores of the labels, reference tables and duplicate clusters of its fit."""

    labels: EncodedLabels = field(default_factory=EncodedLabels)  # keyed by row hash
    rewrites: list[LearnedRewrite] = field(default_factory=list)
    value_counts: np.ndarray = field(default_factory=lambda: np.empty(0))  # by code, before preprocessing
    references: list[ReferenceTable] = field(default_factory=list)
    context_columns: tuple[str, ...] = ()  # the model's last columns, which are not in the user's table
    cluster_codes: SparseSums | None = None  # by training row hash, its code in the first context column
    calibration_offsets: Tensor | None = None  # [columns, error types]: added to the model's log odds

    def drop_context_columns(self, codes: Tensor) -> Tensor:
        return codes[:, : codes.shape[1] - len(self.context_columns)]

    def with_cluster_codes(self, codes: Tensor) -> "Supervision":
        """Return a copy that stores the duplicate cluster of each row of `codes`."""
        table_codes = self.drop_context_columns(codes)
        row_hashes, inverse = hash_code_rows(table_codes).unique(return_inverse=True)
        return replace(
            self,
            cluster_codes=SparseSums(
                row_hashes, segment_max(codes[:, table_codes.shape[1]], inverse, len(row_hashes))
            ),
        )

    def restore_cluster_codes(self, codes: Tensor) -> Tensor:
        """Return `codes` with each training row's stored cluster, so that the model recognizes the row."""
        if self.cluster_codes is None or not len(self.cluster_codes.keys):
            return codes
        table_codes = self.drop_context_columns(codes)
        indices = find_sorted(self.cluster_codes.keys, hash_code_rows(table_codes))
        codes = codes.clone()
        codes[indices >= 0, table_codes.shape[1]] = self.cluster_codes.sums[indices[indices >= 0]]
        return codes


@dataclass(frozen=True)
class LabelMasks:
    """`[rows, columns]` masks of the cells whose status is known from supervision."""

    is_known_correct: Tensor  # the preprocessed value is correct
    is_known_error: Tensor  # the value is wrong, and the true value is unknown

    @classmethod
    def empty_like(cls, codes: Tensor) -> Self:
        empty_mask = torch.zeros_like(codes, dtype=torch.bool)
        return cls(empty_mask, empty_mask)


# The columns of a frame of external predictions, which has one row per cell.
EXTERNAL_PREDICTION_DTYPES = {
    "row": int,
    "column": int,
    "observed": int,
    "suggestion": int,  # a code, or NULL_CODE
    "p_error": float,
    "p_suggestion": float,
    "p_guess": float,  # the part of `p_error` for which the intension predicts the true value
    "made": bool,  # the suggestion replaces the observed value before scoring
    "kind": object,
    "reason": object,
}


NO_EXTERNAL_PREDICTIONS = pd.DataFrame(columns=list(EXTERNAL_PREDICTION_DTYPES)).astype(
    EXTERNAL_PREDICTION_DTYPES
)


def build_external_predictions(**columns: object) -> pd.DataFrame:
    """Return a frame of `EXTERNAL_PREDICTION_DTYPES` from arrays or scalars; by default, no suggestion."""
    values = {"suggestion": NULL_CODE, "p_suggestion": 0.0, "p_guess": 0.0, "made": False, **columns}
    row_count = len(np.asarray(values["row"]))
    return pd.DataFrame(
        {
            name: pd.Series(np.full(row_count, values[name], dtype), dtype=dtype)
            for name, dtype in EXTERNAL_PREDICTION_DTYPES.items()
        }
    )


@dataclass(frozen=True)
class PreprocessedTable:
    """A table with its external predictions. The code tensors are `[rows, columns]`."""

    vocabulary: Vocabulary
    observed_codes: Tensor
    codes_without_labels: Tensor  # with the confident rewrites and reference values applied
    codes: Tensor  # with the labels applied too
    label_masks: LabelMasks
    external_predictions: pd.DataFrame
    labels: EncodedLabels

    @classmethod
    def from_supervision(
        cls,
        supervision: Supervision,
        vocabulary: Vocabulary,
        observed_codes: Tensor,
        labels: EncodedLabels,
        realizer_params: RealizerHyperparameters,
        params: SupervisionHyperparameters,
    ) -> Self:
        """Apply the rewrites and references of `supervision`, and then `labels`, which take precedence."""
        proposals = None
        if supervision.rewrites or supervision.references:
            codes = observed_codes.cpu().numpy()
            proposals = predict_errors(supervision, vocabulary, codes, realizer_params, params)
        return cls.from_proposals(supervision, vocabulary, observed_codes, proposals, labels, realizer_params)

    @classmethod
    def from_proposals(
        cls,
        supervision: Supervision,
        vocabulary: Vocabulary,
        observed_codes: Tensor,
        proposals: pd.DataFrame | None,
        labels: EncodedLabels,
        realizer_params: RealizerHyperparameters,
    ) -> Self:
        """Apply `proposals`, the result of `predict_errors`, and then `labels`."""
        if proposals is None and not (supervision.context_columns or len(labels.entries)):
            return cls(
                vocabulary,
                observed_codes,
                observed_codes,
                observed_codes,
                LabelMasks.empty_like(observed_codes),
                NO_EXTERNAL_PREDICTIONS,
                labels,
            )
        codes = observed_codes.cpu().numpy()
        vocabulary, proposals = _encode_proposals(proposals, vocabulary, codes, realizer_params)
        codes_without_labels = _apply_predictions(observed_codes, proposals)
        label_codes = labels.to_code_matrix(codes)
        negative_labels = pd.DataFrame(
            labels.entries[labels.entries[:, 3] == 0, :3], columns=[*_CELL_KEY, "suggestion"]
        )
        is_rejected = (
            proposals.merge(negative_labels, how="left", indicator=True)["_merge"].to_numpy() == "both"
        )
        cell_labels = label_codes[proposals["row"], proposals["column"]]
        proposals = proposals[
            ~is_rejected & (cell_labels < 0) & ((cell_labels != UNSEEN_CODE) | proposals["made"])
        ].copy()
        # A cell that is labelled wrong has p_error = 1, so condition its suggestion on that.
        is_labelled_wrong = label_codes[proposals["row"], proposals["column"]] == UNSEEN_CODE
        proposals.loc[is_labelled_wrong, "p_suggestion"] /= proposals["p_error"][is_labelled_wrong]
        proposals.loc[is_labelled_wrong, "p_error"] = 1.0
        predictions = pd.concat([proposals, _build_label_predictions(codes, label_codes)]).drop_duplicates(
            _CELL_KEY, ignore_index=True
        )

        is_known_correct, is_known_error = label_codes >= 0, np.zeros(codes.shape, bool)
        is_known_correct[:, codes.shape[1] - len(supervision.context_columns) :] = True
        is_known_error[predictions["row"], predictions["column"]] = (
            predictions["p_guess"] >= realizer_params.rewrites.apply_threshold
        ) & ~predictions["made"]
        masks = LabelMasks(
            *(
                torch.as_tensor(mask, device=observed_codes.device)
                for mask in (is_known_correct, is_known_error)
            )
        )
        return cls(
            vocabulary,
            observed_codes,
            codes_without_labels,
            _apply_predictions(observed_codes, predictions),
            masks,
            predictions,
            labels,
        )


def predict_reference_errors(
    references: list[ReferenceTable],
    vocabulary: Vocabulary,
    codes: np.ndarray,
    params: SupervisionHyperparameters,
) -> pd.DataFrame:
    """Return `ReferenceTable.predict_errors` of all `references`, with column indices and reasons."""
    parts = []
    for reference in references:
        column_indices = list(map(vocabulary.column_names.index, reference.columns))
        table = Table(
            reference.columns,
            tuple(pa.array(vocabulary.texts[codes[:, index]], TEXT_TYPE) for index in column_indices),
        )
        predictions = reference.predict_errors(table, params)
        other_columns = {
            name: " and ".join(filter(name.__ne__, reference.columns)) for name in reference.columns
        }
        suffixes = predictions["column"].map(
            lambda name, other_columns=other_columns: (
                f" with this row's {other_columns[name]}" * bool(other_columns[name])
            )
        )
        clauses = ("has " + predictions["text"].astype("string")).where(
            predictions["p_text"] >= params.min_cited_probability, "does not have this value"
        )
        reasons = f"{reference.name} " + clauses + suffixes.astype("string")
        parts.append(
            predictions.assign(
                column=predictions["column"].map(vocabulary.column_names.index), reason=reasons
            )
        )
    return pd.concat(parts, ignore_index=True).astype({"column": int})


def predict_errors(
    supervision: Supervision,
    vocabulary: Vocabulary,
    codes: np.ndarray,
    realizer_params: RealizerHyperparameters,
    params: SupervisionHyperparameters,
) -> pd.DataFrame | None:
    """Return each cell's best prediction from the rewrites and references, or None if there are neither.

    The frame has `row`, `column`, `text` (or None), `p_error`, `p_text`, `kind` and `reason`, in table order.
    """
    parts = []
    if rewrites := [
        rewrite
        for rewrite in supervision.rewrites
        if rewrite.probability >= params.min_prediction_probability
    ]:
        predictions = apply_rewrites(
            rewrites, EncodedRows(vocabulary, codes, supervision.value_counts, realizer_params)
        )
        reasons = [
            f"learned from {rewrite.format_evidence()}: {rewrite.format_description(vocabulary)}"
            for rewrite in rewrites
        ]
        parts.append(
            predictions.assign(kind="rewrite", reason=np.array(reasons, object)[predictions["rewrite"]])
        )
    if supervision.references:
        parts.append(
            predict_reference_errors(supervision.references, vocabulary, codes, params).assign(
                kind="reference"
            )
        )
    if not parts:
        return None
    predictions = pd.concat(parts, ignore_index=True).query(f"p_error >= {params.min_prediction_probability}")
    predictions = predictions.sort_values(
        ["p_text", "p_error"], ascending=False, kind="stable"
    ).drop_duplicates(_CELL_KEY)
    return predictions.sort_values(_CELL_KEY, ignore_index=True)


def _encode_proposals(
    predictions: pd.DataFrame | None,
    vocabulary: Vocabulary,
    codes: np.ndarray,
    realizer_params: RealizerHyperparameters,
) -> tuple[Vocabulary, pd.DataFrame]:
    """Return the extended vocabulary, and the result of `predict_errors` as external predictions."""
    if predictions is None:
        return vocabulary, NO_EXTERNAL_PREDICTIONS
    rows, columns = predictions["row"].to_numpy(), predictions["column"].to_numpy()
    vocabulary, suggestions = encode_cell_texts(vocabulary, columns, predictions["text"].to_numpy(object))
    p_error = predictions["p_error"].to_numpy().clip(max=1)
    return vocabulary, build_external_predictions(
        row=rows,
        column=columns,
        observed=codes[rows, columns],
        suggestion=suggestions,
        p_error=p_error,
        p_suggestion=predictions["p_text"].to_numpy(),
        p_guess=p_error * (suggestions == NULL_CODE),
        made=predictions["p_text"].to_numpy() >= realizer_params.rewrites.apply_threshold,
        kind=predictions["kind"].to_numpy(object),
        reason=predictions["reason"].to_numpy(object),
    )


def _build_label_predictions(codes: np.ndarray, label_codes: np.ndarray) -> pd.DataFrame:
    """Return a prediction for each cell whose label contradicts its observed code."""
    rows, columns = np.nonzero((label_codes != NULL_CODE) & (label_codes != codes))
    has_value = label_codes[rows, columns] >= 0
    return build_external_predictions(
        row=rows,
        column=columns,
        observed=codes[rows, columns],
        suggestion=np.maximum(label_codes[rows, columns], NULL_CODE),
        p_error=1.0,
        p_suggestion=has_value,
        p_guess=~has_value,
        made=has_value,
        kind="label",
        reason=np.where(has_value, "a label says so", "a label says that it is wrong"),
    )


def _apply_predictions(observed_codes: Tensor, predictions: pd.DataFrame) -> Tensor:
    replacements = observed_codes.new_tensor(
        predictions[predictions["made"]][[*_CELL_KEY, "suggestion"]].to_numpy(np.int64)
    )
    return (
        observed_codes.index_put((replacements[:, 0], replacements[:, 1]), replacements[:, 2])
        if len(replacements)
        else observed_codes
    )
