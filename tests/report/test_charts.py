import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from holo.report.charts import GraphEdge, compute_graph_layouts, compute_probability_histogram


@given(st.lists(st.tuples(*[st.sampled_from("abcdefg")] * 2), max_size=20))
def test_graph_layout_draws_or_lists_each_edge_once(edges):
    layouts = compute_graph_layouts(GraphEdge(*edge, "whole") for edge in edges)
    edges = {edge for edge in edges if edge[0] != edge[1]}
    assert sorted(
        (source, target)
        for layout in layouts
        for source, _, targets in layout.adjacency_list
        for target in targets
    ) == sorted(edges)
    for layout in (layout for layout in layouts if layout.boxes):
        names = {name for edge in layout.edges for name in (edge.source, edge.target)}
        assert sorted(box["name"] for box in layout.boxes) == sorted(names)
        assert sum(line["forward"] + line["backward"] for line in layout.lines) == len(layout.edges)
        assert len({(box["x"], box["y"]) for box in layout.boxes}) == len(layout.boxes)


def test_illegible_graph_draws_rules_and_lists_weak_edges():
    weak_edges = [GraphEdge(f"a{left}", f"b{right}", "weak") for left in range(5) for right in range(5)]
    drawing, listing = compute_graph_layouts([GraphEdge("a0", "city", "whole"), *weak_edges])
    assert [box["name"] for box in drawing.boxes] == ["a0", "city"]
    assert (listing.boxes, listing.edges) == ([], weak_edges)


def test_chain_wider_than_page_is_listed():
    [listing] = compute_graph_layouts(GraphEdge(f"c{index}", f"c{index + 1}", "whole") for index in range(30))
    assert (listing.boxes, len(listing.adjacency_list)) == ([], 30)


def test_box_width_counts_cjk_characters_twice():
    [layout] = compute_graph_layouts([GraphEdge("郵便番号", "postcode", "whole")])
    assert layout.boxes[0]["width"] == layout.boxes[1]["width"]


def test_histogram_bins_include_their_lower_bound():
    bins = compute_probability_histogram(np.array([0, 0.35, 0.7999, 0.8, 1]), np.array([0, 0, 0, 1, 1], bool))
    accepted_counts = {entry["start"]: entry["acted"] for entry in bins if entry["count"]}
    assert accepted_counts == {0: 0, 0.35: 0, 0.75: 0, 0.8: 1, 0.95: 1}
