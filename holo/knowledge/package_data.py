"""Locate the data files of installed packages without importing them.

The packages' own loaders import unrelated libraries and build an object for every record, which takes longer
than cleaning a small table. `tests/knowledge` holds the results to those of the loaders.
"""

from importlib.util import find_spec
from pathlib import Path


def get_data_path(package: str, relative_path: str) -> Path:
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent / relative_path
