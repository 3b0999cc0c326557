"""Convert the lines of a rules file to the entries and graph edges that reports display."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from holo.report.charts import GraphEdge
from holo.rules.parser import parse_rules
from holo.rules.rule import FunctionalDependency, Rule, build_dependency_rule


@dataclass(frozen=True)
class RuleEntry:
    text: str  # the rule without the prefix `learned` or `off`
    standing: str  # "given", "learned" or "off"
    evidence: str  # the trailing comment of the line
    dependency: FunctionalDependency | None


def parse_rule_entries(text: str, column_names: Sequence[str]) -> list[RuleEntry]:
    entries = []
    for line in text.split("\n"):
        rule_set = parse_rules(line, column_names)
        for rule, canonical_line in zip(rule_set.all_rules, rule_set.to_lines(), strict=False):
            comment = line.removeprefix(canonical_line).strip() if line.startswith(canonical_line) else ""
            rule_text = canonical_line.removeprefix("learned ")
            status = "learned" if rule.is_learned else "given"
            dependency = rule.dependency if isinstance(rule, Rule) else None
            entries.append(RuleEntry(rule_text, status, comment.removeprefix("# "), dependency))
        entries += [
            RuleEntry(
                build_dependency_rule(dependency.determinant, dependency.dependent).text,
                "off",
                "",
                dependency,
            )
            for dependency in rule_set.disabled_dependencies
        ]
    return entries


def iterate_dependency_edges(entries: Iterable[RuleEntry]) -> Iterator[GraphEdge]:
    """Yield an edge per determinant column of each enabled dependency, simplest dependencies first."""
    dependencies = [entry.dependency for entry in entries if entry.dependency and entry.standing != "off"]
    for dependency in sorted(
        dependencies, key=lambda dependency: (dependency.is_conditional, len(dependency.determinant))
    ):
        style = "part" if len(dependency.determinant) > 1 or dependency.is_conditional else "whole"
        yield from (GraphEdge(name, dependency.dependent, style) for name in dependency.determinant)
