"""Trace each result column of a query to aggregates, on DuckDB's unoptimized logical plan.

The plan has macros, stars, pivots and aliases resolved. An expression refers to its operator's input columns
by index, so the lineage of an operator is one flag per output column.
"""

from collections.abc import Iterator
from typing import Any

SqlNode = dict[str, Any]

_LEFT_ONLY_JOIN_TYPES = ("SEMI", "ANTI", "MARK")
_RIGHT_ONLY_JOIN_TYPES = ("RIGHT_SEMI", "RIGHT_ANTI")


def iterate_nodes(tree: Any) -> Iterator[SqlNode]:
    """Yield every object of the JSON `tree`."""
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from iterate_nodes(child)


def trace_aggregates(operator: SqlNode, flags_by_cte: dict[int, list[bool]]) -> list[bool]:
    """Return whether each output column of `operator` derives from an aggregate or a window function.

    A grouping key is never an aggregate, even if a subquery computed it with one.
    """
    kind, children = operator["type"].removeprefix("LOGICAL_"), operator.get("children", [])
    if kind.endswith("_CTE"):  # the children are the definition and the query that reads it
        definition = flags_by_cte[operator["table_index"]] = trace_aggregates(children[0], flags_by_cte)
        body = trace_aggregates(children[1], flags_by_cte)
        return definition if kind == "RECURSIVE_CTE" else body
    inputs = [trace_aggregates(child, flags_by_cte) for child in children]
    flags, expressions = inputs[0] if inputs else [], operator.get("expressions", [])
    match kind:
        case "PROJECTION":
            return [_reads_aggregate(expression, flags) for expression in expressions]
        case "UNNEST":
            return flags + [_reads_aggregate(expression, flags) for expression in expressions]
        case "WINDOW":
            return flags + [True] * len(expressions)
        case "AGGREGATE_AND_GROUP_BY":
            key_flags, grouping_flags = (
                [False] * len(operator.get(name, ())) for name in ("groups", "grouping_functions")
            )
            return key_flags + [True] * len(expressions) + grouping_flags
        case "PIVOT":
            pivot = operator["bound_pivot"]
            return [index >= pivot["group_count"] for index in range(len(pivot["types"]))]
        case "UNION" | "EXCEPT" | "INTERSECT":
            return list(map(any, zip(*inputs, strict=False)))
        case "CTE_REF":
            return flags_by_cte[operator["cte_index"]]
        case "GET":
            return [False] * max(len(operator.get("column_indexes", ())), 1) + _project_columns(
                flags, operator.get("projected_input"), keep_all=False
            )
        case "EXPRESSION_GET":
            return [False] * len(expressions[0])
        case "CHUNK_GET" | "DELIM_GET" | "DUMMY_SCAN":
            return [False] * len(operator.get("chunk_types", [None]))
    if len(inputs) == 1:  # a filter, sort, limit or sample
        return _project_columns(flags, operator.get("projection_map") or operator.get("projections"))
    left, right = (
        _project_columns(side_flags, operator.get(f"{side}_projection_map"))
        for side, side_flags in zip(("left", "right"), inputs, strict=True)
    )
    join_type = operator.get("join_type")
    if join_type in _LEFT_ONLY_JOIN_TYPES:
        return left + [False] * (join_type == "MARK")
    return right if join_type in _RIGHT_ONLY_JOIN_TYPES else left + right


def _reads_aggregate(expression: SqlNode, input_flags: list[bool]) -> bool:
    """Return whether `expression` reads a flagged input. A lambda's body indexes its own parameters."""
    if expression.get("type") == "BOUND_REF":
        return input_flags[expression["index"]]
    operands = (
        operand
        for name, value in expression.items()
        if name not in ("function_data", "lambda_expr")
        for operand in (value if isinstance(value, list) else [value])
    )
    return any(isinstance(operand, dict) and _reads_aggregate(operand, input_flags) for operand in operands)


def _project_columns(flags: list[bool], indices: list[int] | None, keep_all: bool = True) -> list[bool]:
    """Select `indices` from `flags`. Without indices, return all flags if `keep_all`, and otherwise none."""
    return [flags[index] for index in indices] if indices else flags * keep_all
