"""The other tables that rules may name: those of `--related`, and those in the input's own database."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from holo.errors import InputError, suggest_name
from holo.io.base import TableSource
from holo.io.sources import EXCEL_SUFFIXES, URL_REGEX, TableLocation, to_database_url
from holo.rules.constraints import InclusionDependency
from holo.rules.frames import TableReader
from holo.rules.rule import RuleSet
from holo.table.table import Table

if TYPE_CHECKING:
    import sqlalchemy as sa

RelatedInput = Mapping[str, Any] | None  # by name: a frame, a path or a database URL


class RelatedTables:
    """Tables by name. Each is read on first use.

    Attributes:
        names: The tables that the user passed.
        declared_keys: The foreign keys that the input's database declares for it.
        notes: Messages about declared keys that are skipped.
    """

    def __init__(self, inputs: RelatedInput = None) -> None:
        if inputs is not None and not isinstance(inputs, Mapping):
            raise InputError("related must map names to tables, as in related={'customers': frame}.")
        self._inputs = {str(name): table for name, table in (inputs or {}).items()}
        self._readers: dict[str, TableReader] = {}
        self._database_url: str | None = None
        self.names = tuple(self._inputs)
        self.declared_keys: tuple[InclusionDependency, ...] = ()
        self.notes: list[str] = []
        for path in self.files:
            TableLocation(str(path)).check_files()

    @classmethod
    def from_assignments(cls, assignments: Iterable[str] | None) -> Self:
        """Parse the NAME=TABLE arguments of `--related`. A file without a name is named by its stem."""
        inputs: dict[str, str] = {}
        for assignment in assignments or ():
            name, separator, address = assignment.partition("=")
            if URL_REGEX.match(assignment) or (separator and not (name and address)):
                raise InputError("--related takes NAME=TABLE, as in --related customers=customers.csv.")
            if not separator:
                name, address = Path(assignment).name.partition(".")[0], assignment
            if inputs.setdefault(name, address) != address:
                raise InputError(f"--related gives the name {name!r} to two tables. Rename one.")
        return cls(inputs)

    @classmethod
    def from_input(cls, related: "RelatedInput | RelatedTables") -> "RelatedTables":
        return related if isinstance(related, RelatedTables) else cls(related)

    @property
    def assignments(self) -> list[str]:
        """The arguments of `--related` that give these tables."""
        return [f"{name}={address}" for name, address in self.addresses.items()]

    @property
    def addresses(self) -> dict[str, str]:
        """The path or URL of each table that is not a frame."""
        return {
            name: fspath(table) for name, table in self._inputs.items() if isinstance(table, str | PathLike)
        }

    @property
    def files(self) -> list[Path]:
        """The files that a run must not overwrite."""
        addresses = (_split_selector(address)[0] for address in self.addresses.values())
        return [path for address in addresses for path in TableLocation(address).files]

    def attach_database(self, location: TableLocation, source: TableSource, read_keys: bool = True) -> None:
        """If `location` is a database, let rules name its tables, and read the foreign keys of `source`."""
        self._database_url = to_database_url(location.address)
        if not (self._database_url and read_keys and (table_name := getattr(source, "table_name", None))):
            return
        readable_keys = []
        for dependency in _read_declared_keys(self._database_url, table_name):
            try:
                self.load_parent(dependency)
                readable_keys.append(dependency)
            except InputError as error:
                self.notes.append(f"Skipped the declared foreign key `{dependency.text}`. {error}")
        self.declared_keys = tuple(readable_keys)

    def add_declared_keys(self, rule_set: RuleSet) -> RuleSet:
        """Return `rule_set` with the declared keys that it does not state, as learned or as given."""
        stated = {replace(constraint, is_learned=False) for constraint in rule_set.constraints}
        added = (dependency for dependency in self.declared_keys if dependency not in stated)
        return replace(rule_set, constraints=(*rule_set.constraints, *added))

    def has_table(self, name: str) -> bool:
        """Return whether the user passed the table `name`, or the input's database has it."""
        if name not in self._inputs and self._database_url:
            with suppress(InputError):
                self.load_table(name)
        return name in self._inputs or name in self._readers

    def load_table(self, name: str) -> Table:
        reader = self._open_table(name)
        return reader.read_columns(reader.column_names)

    def load_parent(self, dependency: InclusionDependency) -> Table:
        """Return the whole table that `dependency` references."""
        return self.open_parent(dependency).read_columns(self._readers[dependency.parent].column_names)

    def open_parent(self, dependency: InclusionDependency) -> TableReader:
        """Return the table that `dependency` references. Raise if it lacks a column that the rule names."""
        reader = self._open_table(dependency.parent)
        for name in dependency.all_parent_columns:
            if name not in reader.column_names:
                raise InputError(
                    f"The related table {dependency.parent!r} has no column {name!r}, which "
                    f"`{dependency.text}` names. {suggest_name(name, reader.column_names)}"
                )
        reader.check_readable_columns(dependency.all_parent_columns)
        return reader

    def _open_table(self, name: str) -> TableReader:
        if name not in self._readers:
            try:
                self._readers[name] = TableReader(self._read_input(name))
            except InputError as error:
                raise InputError(f"Cannot read the related table {name!r}. {error}") from None
        return self._readers[name]

    def _read_input(self, name: str) -> Any:
        if name in self.addresses:
            return _read_address(name, self.addresses[name])
        if name in self._inputs:
            return self._inputs[name]
        if self._database_url:
            return TableLocation(self._database_url, table=name).read_source().table
        remedy = f"Pass it as --related {name}=TABLE, or in Python as related={{{name!r}: frame}}."
        raise InputError(f"{remedy} {suggest_name(name, self.names)}" if self.names else remedy)


def _split_selector(address: str) -> tuple[str, str | None]:
    """Split `shop.xlsx#Customers` into the workbook or database, and the name of its sheet or table."""
    match = re.fullmatch(r"(.+)#([^#/@\\]+)", address)
    has_parts = match and (to_database_url(match[1]) or match[1].lower().endswith(EXCEL_SUFFIXES))
    return (match[1], match[2]) if match and has_parts else (address, None)


def _read_address(name: str, address: str) -> Table:
    """Read a table. Without a selector, a database or workbook supplies its table or sheet called `name`."""
    address, selector = _split_selector(address)
    if to_database_url(address):
        return TableLocation(address, table=selector or name).read_source().table
    if selector is None and address.lower().endswith(EXCEL_SUFFIXES):
        for sheet in dict.fromkeys([name, name.capitalize()]):
            with suppress(InputError):  # any cause but a missing sheet is raised again below
                return TableLocation(address, sheet, header=None).read_source().table
    return TableLocation(address, selector, header=None).read_source().table


def _read_declared_keys(url: str, table_name: str) -> list[InclusionDependency]:
    import sqlalchemy as sa

    from holo.io.database import Database, split_qualified_name

    def read_keys(connection: "sa.Connection") -> list[InclusionDependency]:
        schema, name = split_qualified_name(connection, table_name)
        inspector, dependencies = sa.inspect(connection), []

        def resolve_columns(names: list[str], table: str, schema: str | None) -> tuple[str, ...]:
            """SQLite reports names as the declaration spells them, in any letter case."""
            columns = inspector.get_columns(table, schema) if inspector.has_table(table, schema) else []
            spellings = {column["name"].lower(): column["name"] for column in columns}
            is_exact = set(names) <= {column["name"] for column in columns}
            return tuple(name if is_exact else spellings.get(name.lower(), name) for name in names)

        for key in inspector.get_foreign_keys(name, schema):
            parent, parent_schema = key["referred_table"], key["referred_schema"]
            dependencies.append(
                InclusionDependency(
                    resolve_columns(key["constrained_columns"], name, schema),
                    f"{parent_schema}.{parent}" if parent_schema else parent,
                    resolve_columns(key["referred_columns"], parent, parent_schema),
                )
            )
        return sorted(set(dependencies), key=lambda dependency: dependency.text)

    return Database(url).run_transaction(read_keys, "Check that you may read the database's catalog.")
