"""Chart geometry: the layered layout of the column dependency graph, and probability histograms."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, starmap
from statistics import fmean
from typing import Any

import numpy as np
from rich.cells import cell_len

from holo.report.text_diff import truncate_text

_MAX_EDGES = 80
_MAX_WIDTH = 1300  # pixels; the page scales this down to 85%
_MAX_CROSSINGS_PER_EDGE = 0.5
_MAX_LABEL_LENGTH = 24  # characters
_CHARACTER_WIDTH, _NODE_PADDING = 7.9, 20  # pixels; a CJK character or an emoji takes two widths
_NODE_HEIGHT, _NODE_SPACING, _LAYER_GAP = 28, 40, 52  # pixels
_ORDERING_SWEEPS = 4  # passes of the barycenter heuristic
_BIN_COUNT = 20  # bins of a probability histogram


@dataclass(frozen=True)
class GraphEdge:
    source: str
    target: str
    style: str  # "whole", "part" of a determinant, or "weak"


@dataclass(frozen=True)
class GraphLayout:
    """The SVG geometry of one connected component, in pixels. Without `boxes`, its edges are only listed."""

    edges: list[GraphEdge]
    width: float = 0
    height: float = 0
    boxes: list[dict[str, Any]] = field(default_factory=list)
    lines: list[dict[str, Any]] = field(default_factory=list)

    @property
    def adjacency_list(self) -> list[tuple[str, str, list[str]]]:
        """The edges as `(source, style, targets)`."""
        targets = defaultdict(list)
        for edge in self.edges:
            targets[edge.source, edge.style].append(edge.target)
        return [(source, style, names) for (source, style), names in targets.items()]


def compute_graph_layouts(edges: Iterable[GraphEdge]) -> list[GraphLayout]:
    """Return a left-to-right layout for each connected component, largest first.

    A component that would be illegible is drawn without its weak edges or, failing that, not at all. The last
    layout then lists the edges that are not drawn.
    """
    edges = [edge for edge in dict.fromkeys(edges) if edge.source != edge.target]
    rule_pairs = {frozenset((edge.source, edge.target)) for edge in edges if edge.style != "weak"}
    edges = [edge for edge in edges if edge.style != "weak" or {edge.source, edge.target} not in rule_pairs]
    layouts, listed_edges = [], []
    for component in sorted(_find_components(edges), key=len, reverse=True):
        component_edges = [edge for edge in edges if edge.source in component]
        if layout := _layout_component(component_edges):
            layouts.append(layout)
            continue
        rule_edges = [edge for edge in component_edges if edge.style != "weak"]
        for rule_component in sorted(_find_components(rule_edges), key=len, reverse=True):
            if layout := _layout_component([edge for edge in rule_edges if edge.source in rule_component]):
                layouts.append(layout)
        drawn_edges = {edge for layout in layouts for edge in layout.edges}
        listed_edges += [edge for edge in component_edges if edge not in drawn_edges]
    return [*layouts, GraphLayout(listed_edges)] if listed_edges else layouts


def _select_drawn_edges(edges: list[GraphEdge]) -> list[GraphEdge]:
    """Return the first edge between each two columns.

    Weak edges are limited to one between two components of rule edges, and omitted within such a component.
    """
    rule_components = _find_components(edge for edge in edges if edge.style != "weak")
    component_ids = {name: min(component) for component in rule_components for name in component}
    selected_edges: dict[Hashable, GraphEdge] = {}
    for edge in edges:
        is_weak, endpoints = edge.style == "weak", (edge.source, edge.target)
        edge_key = frozenset(component_ids.get(name, name) if is_weak else name for name in endpoints)
        if len(edge_key) == 2:
            selected_edges.setdefault((edge_key, is_weak), edge)
    return list(selected_edges.values())


def _find_components(edges: Iterable[GraphEdge]) -> list[set[str]]:
    components: list[set[str]] = []
    for endpoints in ({edge.source, edge.target} for edge in edges):
        overlapping = [component for component in components if component & endpoints]
        components = [component for component in components if not component & endpoints] + [
            endpoints.union(*overlapping)
        ]
    return components


def _layout_component(component_edges: list[GraphEdge]) -> GraphLayout | None:
    """Return the layout of a connected component, or None if it is too large or has too many crossings."""
    edges = _select_drawn_edges(component_edges)
    if len(edges) > _MAX_EDGES:
        return None
    reversed_edges = {GraphEdge(edge.target, edge.source, edge.style) for edge in component_edges}
    depths = _assign_layers(edges)
    # An edge gets a dummy node in each layer that it skips, so that it crosses no box.
    routes: list[list[Hashable]] = []
    for edge in edges:
        first, last = sorted((edge.source, edge.target), key=depths.__getitem__)
        dummy_nodes = {(edge, depth): depth for depth in range(depths[first] + 1, depths[last])}
        routes.append([first, *dummy_nodes, last])
        depths.update(dummy_nodes.items())
    layers = _order_layers(depths, routes)
    height, left = max(map(len, layers)) * _NODE_SPACING, 1.0
    positions, boxes = {}, []
    for layer in layers:
        labels = {node: truncate_text(node, _MAX_LABEL_LENGTH) for node in layer if isinstance(node, str)}
        width = round(max(map(cell_len, labels.values())) * _CHARACTER_WIDTH + _NODE_PADDING)
        for index, node in enumerate(layer):
            center_y = height / 2 + (index - (len(layer) - 1) / 2) * _NODE_SPACING
            positions[node] = left, left + width, center_y
            if node in labels:
                box = {"x": left, "y": center_y - _NODE_HEIGHT / 2, "width": width, "height": _NODE_HEIGHT}
                boxes.append(box | {"label": labels[node], "name": node})
        left += width + _LAYER_GAP
    total_width = left - _LAYER_GAP + 1
    if total_width > _MAX_WIDTH or _count_crossings(routes, positions) > _MAX_CROSSINGS_PER_EDGE * len(edges):
        return None
    lines = [
        {
            "path": path,
            "style": edge.style,
            "forward": route[0] == edge.source or edge in reversed_edges,
            "backward": route[0] != edge.source or edge in reversed_edges,
        }
        for edge, route, path in zip(edges, routes, _build_svg_paths(routes, positions), strict=True)
    ]
    return GraphLayout(component_edges, total_width, height, boxes, lines)


def _count_crossings(
    routes: list[list[Hashable]], positions: dict[Hashable, tuple[float, float, float]]
) -> int:
    """Count the pairs of segments between the same two layers whose endpoints are in opposite order."""
    layer_x, start_y, end_y = np.array(
        [
            (positions[source][0], positions[source][2], positions[target][2])
            for route in routes
            for source, target in pairwise(route)
        ]
    ).T[:, :, None]
    return int(((layer_x == layer_x.T) & (start_y < start_y.T) & (end_y > end_y.T)).sum())


def _assign_layers(edges: list[GraphEdge]) -> dict[Hashable, int]:
    """Return the longest-path depth of each column, after reversing the edges that would close a cycle."""
    parents: dict[str, list[str]] = defaultdict(list)
    for edge in edges:
        parents[edge.target].append(edge.source)
        try:
            TopologicalSorter(parents).prepare()
        except CycleError:
            parents[edge.target].pop()
            parents[edge.source].append(edge.target)
    depths: dict[Hashable, int] = {}
    for name in list(TopologicalSorter(parents).static_order()):
        depths[name] = max((depths[parent] + 1 for parent in parents[name]), default=0)
    for name in (name for name, node_parents in parents.items() if not node_parents):
        # Move each root next to its nearest child.
        depths[name] = (
            min(depths[child] for child, node_parents in parents.items() if name in node_parents) - 1
        )
    return depths


def _order_layers(depths: dict[Hashable, int], routes: list[list[Hashable]]) -> list[list[Hashable]]:
    """Order the nodes of each layer with the barycenter heuristic, to reduce edge crossings."""
    layers = [[node for node in depths if depths[node] == depth] for depth in range(max(depths.values()) + 1)]
    neighbours = defaultdict(list)
    for source, target in (segment for route in routes for segment in pairwise(route)):
        neighbours[source].append(target)
        neighbours[target].append(source)
    for layer in layers * _ORDERING_SWEEPS:
        offsets = {node: index - len(nodes) / 2 for nodes in layers for index, node in enumerate(nodes)}
        barycenters = {node: fmean(offsets[target] for target in neighbours[node]) for node in layer}
        layer.sort(key=barycenters.__getitem__)
    return layers


def _build_svg_paths(
    routes: list[list[Hashable]], positions: dict[Hashable, tuple[float, float, float]]
) -> list[str]:
    """Return an SVG path per route. Edges attach at distinct ports, so that arrowheads do not overlap.

    `positions` maps each node to its left x, right x and center y.
    """
    successors, predecessors = defaultdict(list), defaultdict(list)
    for source, target in (segment for route in routes for segment in pairwise(route)):
        successors[source].append(target)
        predecessors[target].append(source)

    def compute_port_y(node: Hashable, target: Hashable, neighbours: list[Hashable]) -> float:
        rank = sorted(neighbours, key=lambda neighbour: positions[neighbour][2]).index(target)
        return positions[node][2] + _NODE_HEIGHT * ((rank + 0.5) / len(neighbours) - 0.5)

    def format_curve(source: Hashable, target: Hashable) -> str:
        start, end = positions[source][1], positions[target][0]
        start_y, end_y = (
            compute_port_y(source, target, successors[source]),
            compute_port_y(target, source, predecessors[target]),
        )
        control_x = (start + end) / 2
        bezier = f"C{control_x:g} {start_y:g} {control_x:g} {end_y:g} {end - 8:g} {end_y:g}"
        return f"{start:g} {start_y:g} h8 {bezier} h8"

    return ["M" + " L".join(starmap(format_curve, pairwise(route))) for route in routes]


def compute_probability_histogram(probabilities: np.ndarray, is_accepted: np.ndarray) -> list[dict[str, Any]]:
    """Return the histogram bins, each with its total count and its count of `is_accepted` ("acted").

    Heights are proportional to the square root of the count, so that small counts remain visible.
    """
    bin_indices = np.minimum(
        (np.asarray(probabilities, float) * _BIN_COUNT + 1e-9).astype(int), _BIN_COUNT - 1
    )
    total_counts, accepted_counts = (
        np.bincount(bin_indices, minlength=_BIN_COUNT),
        np.bincount(bin_indices[is_accepted], minlength=_BIN_COUNT),
    )
    heights = np.sqrt(total_counts / max(total_counts.max(), 1))
    return [
        {
            "start": index / _BIN_COUNT,
            "end": (index + 1) / _BIN_COUNT,
            "count": count,
            "acted": accepted_count,
            "height": height,
        }
        for index, (count, accepted_count, height) in enumerate(
            zip(total_counts.tolist(), accepted_counts.tolist(), heights.round(3).tolist(), strict=True)
        )
    ]
