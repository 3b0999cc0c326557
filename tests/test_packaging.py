import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import holo

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def parse_package_names(requirements):
    return {re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-") for requirement in requirements}


def test_declared_dependencies_match_imports():
    source = "\n".join(path.read_text() for path in (ROOT / "holo").rglob("*.py"))
    imports = re.findall(
        r"(?m)^ *(?:from (\w+)[\w.]* import |import (\w+)[\w.]*(?: as \w+)?(?:  #.*)?$)", source
    )
    imports += re.findall(r'get_data_path\("(\w+)"', source)
    modules = set(map("".join, imports)) - sys.stdlib_module_names - {"holo"}
    installed = packages_distributions()
    providers = {module: parse_package_names(installed.get(module, [module])) for module in modules}
    required = parse_package_names(PROJECT["dependencies"])
    extras = parse_package_names(
        requirement for extra in ("spark",) for requirement in PROJECT["optional-dependencies"][extra]
    )
    assert not [module for module, names in providers.items() if not names & (required | extras)]
    assert not required.difference(*providers.values())


def test_every_export_resolves():
    assert all(getattr(holo, name).__name__ == name for name in holo.__all__)
