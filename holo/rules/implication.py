"""Implication among functional dependencies: closures, equivalent columns and minimal covers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from holo.rules.rule import FunctionalDependency

# The ascending column indices of the determinant, and the column index of the dependent.
IndexedDependency = tuple[tuple[int, ...], int]


def to_indexed_dependencies(
    dependencies: Iterable[FunctionalDependency | None], column_names: Sequence[str]
) -> list[IndexedDependency]:
    """Convert the unconditional `dependencies` whose columns are all in `column_names` to indices."""
    return [
        (
            tuple(sorted(map(column_names.index, dependency.determinant))),
            column_names.index(dependency.dependent),
        )
        for dependency in dependencies
        if dependency
        and not dependency.is_conditional
        and {*dependency.determinant, dependency.dependent} <= set(column_names)
    ]


class DependencyGraph:
    """A mutable set of dependencies, indexed by the columns of their determinants."""

    def __init__(self, dependencies: Iterable[IndexedDependency] = ()) -> None:
        self._dependencies_by_column: dict[int, set[IndexedDependency]] = defaultdict(set)
        for dependency in dependencies:
            self.add_dependency(dependency)

    def add_dependency(self, dependency: IndexedDependency) -> None:
        for column in dependency[0]:
            self._dependencies_by_column[column].add(dependency)

    def remove_dependency(self, dependency: IndexedDependency) -> None:
        for column in dependency[0]:
            self._dependencies_by_column[column].discard(dependency)

    def compute_closure(self, columns: Iterable[int]) -> set[int]:
        """Return all columns that `columns` determine, including `columns` themselves."""
        closure = set(columns)
        unvisited = list(closure)
        while unvisited:
            for determinant, dependent in self._dependencies_by_column[unvisited.pop()]:
                if dependent not in closure and closure.issuperset(determinant):
                    closure.add(dependent)
                    unvisited.append(dependent)
        return closure

    def find_equivalence_classes(self) -> list[list[int]]:
        """Return the sets of columns that determine each other, each in ascending order."""
        closures = {column: self.compute_closure([column]) for column in sorted(self._dependencies_by_column)}
        classes = (
            tuple(member for member in sorted(closure) if column in closures.get(member, ()))
            for column, closure in closures.items()
        )
        return [list(members) for members in dict.fromkeys(classes) if len(members) > 1]

    def find_alias_columns(self) -> set[int]:
        """Return the columns that are equivalent to a column with a lower index."""
        return {column for members in self.find_equivalence_classes() for column in members[1:]}


def compute_minimal_cover(
    dependencies: Sequence[IndexedDependency], known_dependencies: Sequence[IndexedDependency] = ()
) -> list[IndexedDependency]:
    """Remove the `dependencies` that the remaining ones and `known_dependencies` imply.

    `dependencies` are sorted best first, and later ones are removed first. Those on alias columns are removed
    before all others, so the first column of each equivalence class becomes its representative.
    """
    cover = dict.fromkeys(dependency for dependency in dependencies if dependency not in known_dependencies)
    graph = DependencyGraph([*known_dependencies, *cover])
    aliases = graph.find_alias_columns()
    for dependency in sorted(cover, key=lambda dependency: len(aliases & {*dependency[0], dependency[1]}))[
        ::-1
    ]:
        graph.remove_dependency(dependency)
        if dependency[1] in graph.compute_closure(dependency[0]):
            del cover[dependency]
        else:
            graph.add_dependency(dependency)
    return list(cover)
