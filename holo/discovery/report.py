"""Render the report.html of the `discover` command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from holo.report.charts import GraphEdge, compute_graph_layouts
from holo.report.page import Report, render_report


@dataclass(frozen=True)
class DiscoveryReportData:
    """The page title, and the attributes of `Discovered` that discovery.html displays."""

    title: str
    counts: Mapping[str, int]
    findings: pd.DataFrame  # columns: rule, kind, support, exceptions
    dependencies: Sequence[Mapping[str, Any]]
    structure: Sequence[Sequence[str]]
    predictable: pd.DataFrame
    histories: pd.DataFrame
    equivalent: Sequence[Sequence[str]]
    notes: Sequence[str]


def render_discovery_report(result: DiscoveryReportData) -> Report:
    edges = [
        GraphEdge(name, dependency["dependent"], "whole" if len(dependency["determinant"]) == 1 else "part")
        for dependency in sorted(result.dependencies, key=lambda dependency: len(dependency["determinant"]))
        for name in dependency["determinant"]
    ]
    edges += [GraphEdge(parent, child, "weak") for parent, child in result.structure]
    content = {"result": result, "drawings": compute_graph_layouts(edges)}
    return render_report("discovery.html", lambda _: content)
