"""Registries of the components that settings select by name. Importing this needs no heavy library."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

from holo.errors import InputError, suggest_name


class Registry[Component]:
    """The classes that implement one protocol, by their `name` attribute, in order of registration.

    A model file stores only these names. `custom_setting` is the setting through which users add classes.
    """

    def __init__(self, kind: str, custom_setting: str) -> None:
        self.kind, self.custom_setting = kind, custom_setting
        self._classes: dict[str, type[Component]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._classes

    def __iter__(self) -> Iterator[str]:
        return iter(self._classes)

    def register_class[Class: type[Any]](self, component_class: Class) -> Class:
        """Class decorator. A class that is defined again, as in a notebook, replaces its old definition."""
        name = getattr(component_class, "name", None)
        if not isinstance(component_class, type) or not isinstance(name, str):
            raise InputError(f"The {self.kind} {component_class!r} must be a class with a `name` string.")
        existing = self._classes.get(name, component_class)
        if _get_import_path(existing) != _get_import_path(component_class):
            raise InputError(
                f"The {self.kind} name {name!r} is already registered by {_get_import_path(existing)}. "
                f"Give {_get_import_path(component_class)} another name."
            )
        self._classes[name] = component_class
        return component_class

    def register_paths(self, import_paths: str) -> list[str]:
        """Register the classes at comma-separated `module:name` paths, and return their names.

        This imports modules, so `import_paths` must come from the user and never from a model file.
        """
        classes = [import_object(path, self.kind) for path in split_names(import_paths)]
        return [self.register_class(component_class).name for component_class in classes]

    def get_class(self, name: str) -> type[Component]:
        if name not in self._classes:
            raise InputError(
                f"There is no {self.kind} {name!r}. {suggest_name(name, self._classes)} "
                f"If it is a class of your own, set {self.custom_setting}=module:Class."
            )
        return self._classes[name]


def split_names(names: str) -> list[str]:
    """Split the value of a setting that holds a comma-separated list."""
    return [name.strip() for name in names.split(",") if name.strip()]


def import_object(import_path: str, kind: str) -> Any:
    """Import the object at `module:name`. `kind` describes it in the error message."""
    module, _, name = import_path.partition(":")
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot load the {kind} {import_path!r}: {error}. Name it as module:name, "
            "with the module installed or on PYTHONPATH."
        ) from None


def _get_import_path(component_class: type[Any]) -> str:
    return f"{component_class.__module__}:{component_class.__qualname__}"
