"""What the user says about a column's values: mapping files, and labels read as statements about values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from holo.errors import InputError, suggest_name
from holo.io.results import unescape_formulas
from holo.normalization.hyperparameters import NormalizationHyperparameters
from holo.normalization.values import build_findings, combine_findings
from holo.table.table import Table

MAPPINGS_FILE = "mappings.csv"
MAPPING_KIND = "mapping"
MAPPING_COLUMNS = ["column", "observed", "expected", "cell_count", "probability", "apply"]
_APPLY_ANSWERS = {
    "yes": True,
    "y": True,
    "true": True,
    "1": True,
    "": True,
    "no": False,
    "n": False,
    "false": False,
    "0": False,
}


def read_mappings(
    tables: Sequence[tuple[str, Table]], column_names: Sequence[str], writable_names: Sequence[str]
) -> pd.DataFrame:
    """Return the distinct lines of the named `tables` as `column`, `observed`, `expected` and `apply`."""
    parts = [pd.DataFrame(columns=["column", "observed", "expected", "apply"], dtype=object)]
    for name, table in tables:
        columns = {
            header.strip().lower(): cells
            for header, cells in zip(table.column_names, table.columns, strict=True)
        }
        if missing := [header for header in MAPPING_COLUMNS[:3] if header not in columns]:
            raise InputError(
                f"{name} has no column {missing[0]!r}. Mappings need the columns column, observed and "
                "expected."
            )
        frame = pd.DataFrame(
            {header: unescape_formulas(columns[header]).to_pylist() for header in MAPPING_COLUMNS[:3]},
            dtype=object,
        )
        answers = pd.Series(columns["apply"].to_pylist() if "apply" in columns else "", frame.index, object)
        frame["apply"] = answers.map(lambda answer: _APPLY_ANSWERS.get(answer.strip().lower()))
        if frame["apply"].isna().any():
            raise InputError(
                f"{name} has {answers[frame['apply'].isna()].iloc[0]!r} in its column 'apply'. Write "
                "yes or no."
            )
        frame = frame[(frame[MAPPING_COLUMNS[:3]] != "").any(axis=1)]
        for column, lines in frame.groupby("column"):
            if column not in column_names:
                raise InputError(
                    f"{name} names the column {column!r}, which the table lacks. "
                    f"{suggest_name(column, column_names)}"
                )
            if (
                column not in writable_names
                and (lines["apply"].astype(bool) & (lines["observed"] != lines["expected"])).any()
            ):
                raise InputError(
                    f"{name} changes {column!r}, which is a key, ignored or read-only column. Remove "
                    "those lines, or that option."
                )
        parts.append(frame)
    mappings = pd.concat(parts).astype({"apply": bool}).drop_duplicates(ignore_index=True)
    applied = mappings[mappings["apply"]]
    if len(conflicts := applied[applied.duplicated(["column", "observed"])]):
        column, observed = conflicts.iloc[0, :2]
        raise InputError(
            f"The mappings give {observed!r} in {column!r} more than one expected value. Keep one line."
        )
    return mappings


@dataclass(frozen=True)
class ValueOverrides:
    """The user's decisions about one column, which overrule what its conventions find."""

    mappings: dict[str, str] = field(default_factory=dict)  # expected text by observed text
    declined: dict[str, list[str]] = field(default_factory=dict)  # by observed text: lines with `apply` no
    confirmed: tuple[str, ...] = ()  # texts that labels show to be right
    synonyms: dict[str, str] = field(default_factory=dict)  # by normalized text, the text that labels prefer
    disabled_kinds: tuple[str, ...] = ()  # that labels contradict

    def revise_findings(
        self,
        texts: np.ndarray,
        changes: pd.DataFrame,
        suspicions: pd.DataFrame,
        params: NormalizationHyperparameters,
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return `changes` and `suspicions`, which are findings about `texts`, with the decisions applied."""
        observed = pd.Series(texts, dtype=object)
        changes, suspicions = (
            findings[~findings["kind"].isin(self.disabled_kinds)] for findings in (changes, suspicions)
        )
        normalized = changes["suggestion"].reindex(observed.index).fillna(observed)
        labelled = normalized.map(self.synonyms).dropna()
        reasons = [f"a label shows that the column writes it as {text!r}" for text in labelled]
        changes = combine_findings(
            build_findings(
                labelled.index.to_numpy(),
                "variant",
                reasons,
                params.converted_probability,
                labelled.to_numpy(),
            ),
            changes,
        )

        def revise_suggestions(findings: pd.DataFrame, replacements: list[dict[str, str]]) -> pd.DataFrame:
            suggestions, has_suggestion = findings["suggestion"], findings["p_suggestion"] > 0
            for replacement in replacements:
                suggestions = suggestions.mask(
                    has_suggestion & suggestions.isin(replacement), suggestions.map(replacement)
                )
            values = observed[findings.index]
            is_void = has_suggestion & ((suggestions == values) | self.find_declined(values, suggestions))
            return findings.assign(suggestion=suggestions)[
                ~is_void & ~values.isin([*self.confirmed, *self.mappings])
            ]

        changes = revise_suggestions(
            changes[~observed[changes.index].isin(self.mappings.values())], [self.mappings]
        )
        suspicions = revise_suggestions(
            suspicions.drop(labelled.index, errors="ignore"), [self.synonyms, self.mappings]
        )
        mapped = observed.map(self.mappings).dropna()
        return combine_findings(
            build_findings(
                mapped.index.to_numpy(), MAPPING_KIND, "a mapping says so", 1.0, mapped.to_numpy()
            ),
            changes,
        ), suspicions

    def find_declined(self, observed: pd.Series, suggestions: pd.Series) -> np.ndarray:
        pairs = [(text, expected) for text, listed in self.declined.items() for expected in listed]
        return (
            pd.MultiIndex.from_arrays([observed, suggestions]).isin(pairs)
            if pairs
            else np.zeros(len(observed), bool)
        )
