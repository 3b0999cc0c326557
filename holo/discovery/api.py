"""`holo.discover` and the `discover` command: mine the rules that a table satisfies, and rank them."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from holo.discovery.autofd import fit_autofd
from holo.discovery.bayesian_network import learn_network_structure
from holo.discovery.column_constraints import find_format_rules, find_key_rules
from holo.discovery.denial_constraints import (
    OrderConstraintSearch,
    find_formula_rules,
    find_implication_rules,
)
from holo.discovery.dependencies import DependencySearch, PredictableColumn, find_predictable_columns
from holo.discovery.foreign_keys import find_new_foreign_keys
from holo.discovery.histories import ChangingColumn, find_changing_columns
from holo.discovery.lattice import ColumnLattice
from holo.discovery.matching_dependencies import find_matching_dependencies
from holo.discovery.profile import MinedRule, MiningSettings, TableProfile
from holo.discovery.report import DiscoveryReportData, render_discovery_report
from holo.io.columns import ColumnNames, ColumnOptions, find_non_empty_rows
from holo.io.dataframes import read_frame
from holo.io.output_directory import stage_outputs, write_atomically
from holo.io.read_options import apply_encoding_argument
from holo.io.sources import TableLocation
from holo.io.summary import MODEL_FILE, RunOutput, describe_input, finish_run
from holo.progress import StageTracker
from holo.report.page import REPORT_FILE_NAME, Report, build_report_title
from holo.rules.constraints import Constraint, TemporalDependency
from holo.rules.implication import DependencyGraph, compute_minimal_cover, to_indexed_dependencies
from holo.rules.parser import RulesInput, load_rules
from holo.rules.related import RelatedInput, RelatedTables
from holo.rules.rule import Rule, RuleSet, build_dependency_rule, format_rules_file
from holo.rules.temporal import build_denial_constraint
from holo.settings import RunSettings
from holo.table.formats import ValueFormat
from holo.table.table import Table
from holo.table.vocabulary import Vocabulary, build_vocabulary
from holo.tensor_ops import resolve_device


@dataclass
class DiscoverSettings(RunSettings):
    rules: MiningSettings = field(default_factory=MiningSettings)
    """Settings of the rule search."""
    declared_keys: bool = True
    """If the table is in a database, write the foreign keys that are declared for it as given rules."""


@dataclass(frozen=True)
class MiningResult:
    mined_rules: list[MinedRule]  # best first; not truncated to `MiningSettings.most`
    equivalent_columns: list[list[str]]  # sets of columns that determine each other
    predictable_columns: list[PredictableColumn]
    edges: list[list[str]]  # [parent, child] names in the Bayesian network
    changing_columns: list[ChangingColumn]


@dataclass(frozen=True, repr=False)
class Discovered:
    """The result of `discover`: the rules, best first, and the dependency structure of the columns."""

    _user_rules: RuleSet
    _mining_result: MiningResult
    _selected_rules: list[MinedRule]  # the best `rules.most` of the mined rules
    _min_row_count: int  # a smaller table is not searched
    counts: dict[str, int]
    _related_notes: list[str]

    @property
    def text(self) -> str:
        """The contents of rules.txt."""
        return format_rules_file(self._user_rules, map(MinedRule.to_line, self._selected_rules))

    @property
    def rules(self) -> list[str]:
        """The given rules, then the discovered ones, as accepted by `check` and `clean`."""
        return self.text.split("\n")[1:-1]

    @property
    def findings(self) -> pd.DataFrame:
        """One row per discovered rule, with its kind, support and exception count."""
        records = [
            (mined.rule.text, mined.kind, mined.support, mined.exception_count)
            for mined in self._selected_rules
        ]
        return pd.DataFrame(records, columns=["rule", "kind", "support", "exceptions"])

    @property
    def dependencies(self) -> list[dict[str, Any]]:
        """The discovered unconditional functional dependencies."""
        rules = (mined.rule for mined in self._selected_rules if mined.kind == "dependency")
        dependencies = (rule.dependency for rule in rules if isinstance(rule, Rule))
        return [
            {"determinant": list(dependency.determinant), "dependent": dependency.dependent}
            for dependency in dependencies
            if dependency
        ]

    @property
    def predictable(self) -> pd.DataFrame:
        """The columns that other columns predict, and that can therefore be repaired or imputed."""
        return pd.DataFrame(
            map(asdict, self._mining_result.predictable_columns),
            columns=[column.name for column in fields(PredictableColumn)],
        )

    @property
    def histories(self) -> pd.DataFrame:
        """The columns that change over time, with their entity and the counts of changes and blips."""
        records = [
            {**asdict(column), "by": list(column.by), "duration": column.duration and str(column.duration)}
            for column in self._mining_result.changing_columns
        ]
        names = ["column", "by", "time", "changes", "blips", "shortest_run", "duration"]
        return pd.DataFrame(records, columns=names, dtype=object).astype({"changes": int, "blips": int})

    @property
    def equivalent(self) -> list[list[str]]:
        """Sets of columns that determine each other. The rules use the first column of each set."""
        return self._mining_result.equivalent_columns

    @property
    def structure(self) -> list[list[str]]:
        """The `[parent, child]` edges of the Bayesian network over the columns, including weak ones."""
        return self._mining_result.edges

    @property
    def notes(self) -> list[str]:
        if self.counts["rows"] < self._min_row_count:
            return [*self._related_notes, f"Rule discovery needs at least {self._min_row_count} rows"]
        omitted_count = len(self._mining_result.mined_rules) - len(self._selected_rules)
        return self._related_notes + (
            [f"{omitted_count:,} weaker rules were left out; raise rules.most to see them"]
            if omitted_count
            else []
        )

    def report(self) -> Report:
        """Return the page of report.html. A notebook displays it inline, and `.save(path)` writes it."""
        return report_discovered_rules(self)

    def _repr_html_(self) -> str:
        return self.report()._repr_html_()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the rules file to `path`."""
        write_atomically(Path(path), self.text.encode())

    def __repr__(self) -> str:
        return "\n".join(self.rules) or "Discovered(rules=0)"


@apply_encoding_argument
def discover(
    frame: Any,
    rules: RulesInput = None,
    *,
    related: RelatedInput = None,
    key: ColumnNames = (),
    ignore: ColumnNames = (),
    types: Mapping[Any, str] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    encoding: str | None = None,
) -> Discovered:
    """Find the rules that a pandas or Polars frame, an Arrow table or a NumPy array satisfies up to noise.

    `rules` are known rules. They are kept, and rules that they imply or turn off are not proposed. `related`
    maps names to other tables, as frames, paths or database URLs, to which foreign keys are searched.
    """
    run_settings = DiscoverSettings().with_overrides({"seed": seed, "device": device, **(settings or {})})
    columns = ColumnOptions.from_arguments(key, ignore, types=types)
    return _discover_in_table(
        read_frame(frame).table, rules, RelatedTables(related), columns, run_settings, StageTracker(progress)
    )


def run_discover(
    location: TableLocation,
    output_directory: Path,
    rules: Sequence[Path],
    related: RelatedTables,
    columns: ColumnOptions,
    settings: DiscoverSettings,
    stages: StageTracker,
) -> RunOutput:
    """Mine the table at `location`, and write rules.txt, report.html and summary.json."""
    with stages.time_stage("read"):
        source = location.read_source()
        related.attach_database(location, source, settings.declared_keys)
    # This run writes no model, so it must not overwrite a result directory that has one.
    with stage_outputs(
        output_directory, rules, [*location.files, *related.files, output_directory / MODEL_FILE]
    ) as staging_directory:
        result = _discover_in_table(source.table, rules, related, columns, settings, stages)
        (staging_directory / "rules.txt").write_text(result.text, encoding="utf-8")
        (staging_directory / REPORT_FILE_NAME).write_bytes(
            report_discovered_rules(result, build_report_title(location, source)).to_bytes()
        )
        summary = {
            "command": "discover",
            "input": describe_input(location, source),
            "counts": result.counts,
            "rules": result.findings.to_dict("records"),
            "predictable": result.predictable.to_dict("records"),
            "histories": result.histories.to_dict("records"),
            **{name: getattr(result, name) for name in ("dependencies", "equivalent", "structure", "notes")},
        }
        return finish_run(staging_directory, output_directory, summary, settings, stages)


def _discover_in_table(
    table: Table,
    rules: RulesInput,
    related: RelatedTables,
    columns: ColumnOptions,
    settings: DiscoverSettings,
    stages: StageTracker,
) -> Discovered:
    column_names, params = columns.get_modelled_names(table), settings.rules.hyperparameters
    user_rules = related.add_declared_keys(load_rules(rules, table.column_names))
    with stages.time_stage("encode"):
        vocabulary, codes = build_vocabulary(
            modelled_table := table.select_columns(column_names), columns.types
        )
        non_empty_codes = torch.as_tensor(
            codes[find_non_empty_rows(modelled_table)], device=resolve_device(settings.device)
        )
    mining_result = mine_rules(vocabulary, non_empty_codes, user_rules, settings.rules, settings.seed, stages)
    notes = list(related.notes)
    if related.names:
        with stages.time_stage("foreign keys"):
            keys, key_notes = find_new_foreign_keys(
                modelled_table, related, user_rules, columns.types, params.foreign_keys
            )
        notes += key_notes
        ranked_rules = sorted(
            [*keys, *mining_result.mined_rules],
            key=lambda mined: -mined.compute_score(len(non_empty_codes), params.ranking),
        )
        mining_result = replace(mining_result, mined_rules=ranked_rules)
    selected_rules = mining_result.mined_rules[: settings.rules.most]
    counts = {"rows": len(non_empty_codes), "columns": len(column_names), "rules": len(selected_rules)}
    return Discovered(user_rules, mining_result, selected_rules, params.min_support_rows, counts, notes)


def mine_rules(
    vocabulary: Vocabulary,
    codes: Tensor,
    user_rules: RuleSet,
    settings: MiningSettings,
    seed: int,
    stages: StageTracker,
) -> MiningResult:
    """Mine rules from `[rows, columns]` codes, except those that `user_rules` state, imply or disable."""
    params = settings.hyperparameters
    if len(codes) < params.min_support_rows:
        return MiningResult([], [], [], [], [])
    known_dependencies = to_indexed_dependencies(
        (rule.dependency for rule in user_rules.rules), vocabulary.column_names
    )
    with stages.time_stage("dependencies"):
        profile = TableProfile.from_codes(vocabulary, codes, settings, seed)
        column_graph = fit_autofd(
            profile.value_ids_by_row[: settings.sample_rows], settings.sparsity, params.autofd
        )
        lattice = ColumnLattice(profile, column_graph)
        search = DependencySearch(
            lattice,
            to_indexed_dependencies(user_rules.disabled_dependencies, vocabulary.column_names),
            settings,
        )
        max_exception_rate = max(settings.max_exceptions, min(search.noise_rate, params.max_noise_rate))
        formulas = dict(find_formula_rules(profile, max_exception_rate))
        known_dependencies += [dependency for implied in formulas.values() for dependency in implied]
        minimal_cover = compute_minimal_cover(list(search.dependencies), known_dependencies)
        dependency_graph = DependencyGraph([*known_dependencies, *minimal_cover])
        mined_rules = [
            *formulas,
            *map(search.build_mined_rule, minimal_cover),
            *search.find_conditional_dependencies(),
        ]
    identifier_columns = {
        column for determinant, _ in search.dependencies if len(determinant) == 1 for column in determinant
    }
    with stages.time_stage("constraints"):
        mined_rules += find_key_rules(lattice, dependency_graph, settings.max_exceptions)
        mined_rules += OrderConstraintSearch(lattice, dependency_graph, max_exception_rate).find_rules()
        mined_rules += find_implication_rules(profile, dependency_graph, max_exception_rate)
        mined_rules += find_format_rules(profile, identifier_columns, max_exception_rate)
        mined_rules += find_matching_dependencies(profile, dependency_graph)
        changing_columns = find_changing_columns(vocabulary, codes.cpu().numpy(), params.histories)
        mined_rules = _add_temporal_rules(
            mined_rules, changing_columns, profile, dependency_graph, user_rules
        )
    with stages.time_stage("structure"):
        dependents = {dependent for determinant, dependent in search.dependencies if len(determinant) == 1}
        edges = learn_network_structure(profile, column_graph, identifier_columns | dependents, seed)
        predictable_columns = sorted(
            find_predictable_columns(lattice, search.dependencies), key=lambda column: -column.accuracy
        )
    user_identities = set(map(_identify_rule, user_rules.all_rules))
    mined_rules = [mined for mined in mined_rules if _identify_rule(mined.rule) not in user_identities]
    return MiningResult(
        sorted(mined_rules, key=lambda mined: -mined.compute_score(profile.row_count, params.ranking)),
        [profile.get_column_names(members) for members in dependency_graph.find_equivalence_classes()],
        predictable_columns,
        [profile.get_column_names(edge) for edge in edges],
        changing_columns,
    )


def _identify_rule(rule: Rule | Constraint) -> Hashable:
    """Return a key that ignores the prefix `learned`, the order of predicates, and any duration."""
    if isinstance(rule, TemporalDependency):
        return frozenset(rule.determinant), rule.dependent, rule.time_column, rule.conditions
    return frozenset(rule.predicates) if isinstance(rule, Rule) else replace(rule, is_learned=False)


def _add_temporal_rules(
    mined_rules: Sequence[MinedRule],
    changing_columns: Sequence[ChangingColumn],
    profile: TableProfile,
    dependency_graph: DependencyGraph,
    user_rules: RuleSet,
) -> list[MinedRule]:
    """Return `mined_rules` with the temporal dependencies, which replace the plain ones that they refine."""
    names, temporal_rules = profile.vocabulary.column_names, []
    implied: set[tuple[frozenset[str], str]] = {
        (frozenset(dependency.determinant), dependency.dependent)
        for dependency in user_rules.disabled_dependencies
    }
    replaced = set()
    for column in sorted(changing_columns, key=lambda column: -column.changes):
        dependency, entity = column.dependency, frozenset(column.by)
        if not dependency or column.support < profile.min_support or (entity, column.column) in implied:
            continue
        exception_count = profile.count_exceptions(
            build_denial_constraint(dependency, ValueFormat(kind="date"))
        )
        if exception_count <= profile.hyperparameters.histories.max_exception_rate * column.support:
            temporal_rules.append(MinedRule(dependency, "temporal", column.support, exception_count))
            replaced.add(_identify_rule(build_dependency_rule(column.by, column.column)))
            closure = dependency_graph.compute_closure([names.index(column.column)])
            implied |= {(entity, names[index]) for index in closure}
    return [mined for mined in mined_rules if _identify_rule(mined.rule) not in replaced] + temporal_rules


def report_discovered_rules(result: Discovered, title: str = "Discovered rules") -> Report:
    return render_discovery_report(
        DiscoveryReportData(
            title=title,
            counts=result.counts,
            findings=result.findings,
            dependencies=result.dependencies,
            structure=result.structure,
            predictable=result.predictable,
            histories=result.histories,
            equivalent=result.equivalent,
            notes=result.notes,
        )
    )
