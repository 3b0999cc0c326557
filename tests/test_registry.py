import pytest

from holo.errors import InputError
from holo.registry import Registry, split_names


class Typo:
    name = "typo"


class Swap:
    name = "swap"


@pytest.fixture
def registry():
    registry = Registry("error type", "realizer.custom")
    registry.register_class(Typo)
    return registry


def test_classes_are_listed_in_registration_order(registry):
    assert "swap" not in registry
    assert registry.register_class(Swap) is Swap
    assert list(registry) == ["typo", "swap"]
    assert registry.get_class("swap") is Swap


def test_redefined_class_replaces_its_old_definition(registry):
    redefined = type("Typo", (), {"name": "typo", "__module__": Typo.__module__})
    registry.register_class(redefined)
    assert registry.get_class("typo") is redefined


@pytest.mark.parametrize(
    ("component", "message"),
    [
        (type("OtherTypo", (), {"name": "typo"}), "'typo' is already registered"),
        (type("Unnamed", (), {}), "must be a class with a `name`"),
        (Swap(), "must be a class with a `name`"),
    ],
)
def test_invalid_registration_raises(registry, component, message):
    with pytest.raises(InputError, match=message):
        registry.register_class(component)
    assert registry.get_class("typo") is Typo


def test_unknown_name_suggests_nearest_name_and_custom_setting(registry):
    with pytest.raises(InputError, match=r"Did you mean 'typo'.*realizer\.custom=module:Class"):
        registry.get_class("typos")


def test_register_paths_imports_user_class(registry, tmp_path, monkeypatch):
    (tmp_path / "registry_plugin.py").write_text("class Truncation:\n    name = 'truncation'\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.register_paths("registry_plugin:Truncation") == ["truncation"]
    assert registry.get_class("truncation").__name__ == "Truncation"


@pytest.mark.parametrize(
    "import_path", ["absent_module:Class", "holo.errors:Absent", "holo.errors", ":Class"]
)
def test_invalid_import_path_raises(registry, import_path):
    with pytest.raises(InputError, match="Cannot load the error type"):
        registry.register_paths(import_path)


def test_split_names_drops_whitespace_and_empty_names():
    assert split_names(" typo, swap ,,") == ["typo", "swap"]
    assert split_names("") == []
