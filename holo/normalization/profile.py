"""`holo profile` and `holo.profile`: what each column holds, without fitting a model."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from holo.io.columns import ColumnNames, ColumnOptions
from holo.io.dataframes import read_frame
from holo.io.output_directory import stage_outputs
from holo.io.results import write_result_csv
from holo.io.sources import TableLocation
from holo.io.summary import RunOutput, describe_input, finish_run
from holo.knowledge.units import find_unit
from holo.normalization.codes import IdentifierConvention
from holo.normalization.columns import ColumnNormalizer
from holo.normalization.domains import DomainConvention
from holo.normalization.fitting import get_column_values, get_sampling_interval
from holo.normalization.hyperparameters import ProfileSettings
from holo.normalization.mappings import MAPPINGS_FILE
from holo.normalization.normalizer import Normalizer
from holo.normalization.quantities import QuantityConvention
from holo.normalization.validity import PLACEHOLDER_KIND
from holo.normalization.values import ColumnValues, combine_findings
from holo.progress import StageTracker
from holo.registry import split_names
from holo.table.records import find_non_record_rows
from holo.table.table import Table
from holo.table.vocabulary import build_vocabulary

_MAX_LISTED = 10  # formats, units or placeholders of a column


@dataclass(frozen=True)
class ValueCluster:
    canonical: str
    cell_count: int  # of the variants
    variants: list[dict[str, Any]]  # each with `observed`, `cell_count`, `probability` and `apply`


@dataclass(frozen=True)
class ColumnProfile:
    """Dictionaries map a text to a number of cells, the largest first."""

    name: str
    type: str  # text, number, quantity, date, a domain such as country, or a kind of identifier
    cell_count: int
    distinct_count: int
    blank_count: int
    placeholders: dict[str, int]
    formats: dict[str, int]  # by an example of each; empty for a column of words
    units: dict[str, int]
    problems: dict[str, int]  # by `kind`
    clusters: list[ValueCluster]


@dataclass(frozen=True, repr=False)
class Profile:
    """The profile of a table. `profile["country"]` is that of one column."""

    columns: list[ColumnProfile]
    mappings: pd.DataFrame  # as in mappings.csv

    def __getitem__(self, name: str) -> ColumnProfile:
        return {column.name: column for column in self.columns}[name]

    def __repr__(self) -> str:
        return "\n".join(line for column in self.columns for line in format_column_profile(column))


def profile(
    frame: Any,
    *,
    ignore: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Profile:
    """Return the type, formats, units, placeholders and value clusters of each column of `frame`."""
    columns = ColumnOptions.from_arguments(ignore=ignore, types=types)
    return profile_table(read_frame(frame).table, columns, ProfileSettings().with_overrides(settings or {}))


def run_profile(
    location: TableLocation,
    output_directory: Path,
    columns: ColumnOptions,
    settings: ProfileSettings,
    stages: StageTracker,
) -> tuple[Profile, RunOutput]:
    """Profile the table at `location`, and write summary.json and mappings.csv."""
    with stages.time_stage("read"):
        source = location.read_source()
    with stages.time_stage("normalize"):
        result = profile_table(source.table, columns, settings)
    with stage_outputs(output_directory, [], location.files) as staging:
        write_result_csv(result.mappings, staging / MAPPINGS_FILE)
        summary = {
            "command": "profile",
            "input": describe_input(location, source),
            "columns": list(map(asdict, result.columns)),
        }
        return result, finish_run(staging, output_directory, summary, settings, stages)


def profile_table(
    table: Table, columns: ColumnOptions | None = None, settings: ProfileSettings | None = None
) -> Profile:
    columns, normalization = (
        columns or ColumnOptions.from_arguments(),
        (settings or ProfileSettings()).normalization,
    )
    params, names = normalization.hyperparameters, columns.get_modelled_names(table)
    vocabulary, codes = build_vocabulary(table.select_columns(names), columns.types)
    codes = np.delete(codes, find_non_record_rows(table).index, 0)
    counts = np.bincount(codes.ravel(), minlength=len(vocabulary))
    skipped_names = table.select_columns(split_names(normalization.skip)).column_names
    indices = [
        index for index, name in enumerate(names) if normalization.enabled and name not in skipped_names
    ]
    normalizer = Normalizer.fit(
        vocabulary, counts, codes[:: get_sampling_interval(len(codes), params)], indices, params
    )

    mappings = normalizer.list_mappings(vocabulary, params.apply_threshold)
    findings = combine_findings(normalizer.suspicions.frame.query("p_error >= 0.5"), normalizer.changes.frame)
    profiles = []
    for index, column_codes in enumerate(vocabulary.codes_by_column):
        column_codes = column_codes[counts[column_codes] > 0]
        values = get_column_values(vocabulary, index, column_codes, counts[column_codes])
        kinds = findings["kind"].reindex(column_codes).to_numpy(object)
        profiles.append(
            _profile_column(
                names[index],
                values,
                kinds,
                normalizer.columns[index],
                mappings[mappings["column"] == names[index]],
            )
        )
    return Profile(profiles, mappings)


def _profile_column(
    name: str, values: ColumnValues, kinds: np.ndarray, normalizer: ColumnNormalizer, mappings: pd.DataFrame
) -> ColumnProfile:
    """Describe one column. `kinds` has the kind of each value's finding, or NaN."""
    trimmed = replace(values, texts=pc.utf8_trim_whitespace(values.texts))
    texts = trimmed.texts.to_numpy(zero_copy_only=False)

    def count_cells(keys: np.ndarray, mask: np.ndarray) -> dict[str, int]:
        key_ids, distinct_keys = pd.factorize(keys[mask])
        sums = np.bincount(key_ids, values.counts[mask]).astype(int)
        order = np.argsort(-sums, kind="stable")[:_MAX_LISTED]
        return dict(zip(distinct_keys[order], sums[order].tolist(), strict=True))

    type_name = values.value_format.kind
    for convention in normalizer.conventions:
        if isinstance(convention, DomainConvention | IdentifierConvention):
            type_name = (
                convention.domain_name if isinstance(convention, DomainConvention) else convention.kind_name
            )
        elif isinstance(convention, QuantityConvention) and convention.unit_text:
            type_name = "quantity"
    is_placeholder = (~trimmed.is_present & ~trimmed.is_blank) | (kinds == PLACEHOLDER_KIND)
    is_formatted = trimmed.is_present & ~is_placeholder
    is_formatted &= (
        trimmed.compute_fraction(trimmed.match_shapes(r"\D{0,12}\d(?:\D{0,12}\d){0,24}\D{0,12}")) > 0.5
    )
    # A format is a sequence of runs of digits, runs of letters and marks. Its first value is its example.
    formats = _replace_patterns(
        trimmed.shapes.dictionary, ("9+", "9"), ("[A-Za-z]+", "a"), ("(a[ -]?)+", "a")
    )
    format_ids = pd.factorize(formats)[0][trimmed.shape_ids]
    examples = pd.Series(texts).where(is_formatted).groupby(format_ids).transform("first").to_numpy(object)
    suffixes = _replace_patterns(
        trimmed.shapes.dictionary, (r"^-?[9.,]*9 ?([^9]*)$|^9 ?(').*|(?s:.+)", r"\1\2")
    )
    units = np.array([unit.name if (unit := find_unit(suffix)) else "" for suffix in suffixes], object)[
        trimmed.shape_ids
    ]
    clusters = [
        ValueCluster(
            canonical,
            int(lines["cell_count"].sum()),
            lines.drop(columns=["column", "expected"]).to_dict("records"),
        )
        for canonical, lines in mappings.groupby("expected", sort=False)
    ]
    return ColumnProfile(
        name,
        type_name,
        int(values.counts.sum()),
        int((~trimmed.is_blank).sum()),
        int(values.counts[trimmed.is_blank].sum()),
        count_cells(texts, is_placeholder),
        count_cells(examples, is_formatted),
        count_cells(units, (units != "") & (type_name in ("number", "quantity"))),
        count_cells(kinds, pd.notna(kinds)),
        sorted(clusters, key=lambda cluster: -cluster.cell_count),
    )


def _replace_patterns(texts: pa.Array, *replacements: tuple[str, str]) -> np.ndarray:
    for pattern, replacement in replacements:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts.to_numpy(zero_copy_only=False)


def format_column_profile(column: ColumnProfile, max_entries: int = 5) -> list[str]:
    """Return the printed lines of `column`, with at most `max_entries` entries in each list."""

    def join_entries(entries: list[str]) -> str:
        return ", ".join(entries[:max_entries]) + f", and {len(entries) - max_entries:,} more" * (
            len(entries) > max_entries
        )

    lines = [
        f"{column.name}: {column.type}, {column.distinct_count:,} distinct, {column.blank_count:,} blank"
    ]
    for title, counts, format_key in (
        ("formats", column.formats, lambda text: repr(text[:40])),
        ("units", column.units, str),
        ("placeholders", column.placeholders, repr),
        ("problems", column.problems, str),
    ):
        if counts:
            lines.append(
                f"  {title}: "
                f"{join_entries([f'{format_key(key)} ({count:,})' for key, count in counts.items()])}"
            )
    for cluster in column.clusters[:max_entries]:
        variants = [
            f"{line['observed']!r}{'?' * (line['apply'] == 'no')} ({line['cell_count']:,})"
            for line in cluster.variants
        ]
        lines.append(f"  {cluster.canonical!r} <- {join_entries(variants)}")
    if (omitted_count := len(column.clusters) - max_entries) > 0:
        lines.append(f"  and {omitted_count:,} more clusters")
    return lines
