"""Run holo on Spark DataFrames. Spark shuffles and aggregates, and each task runs holo on Arrow data."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from holo.errors import InputError

if TYPE_CHECKING:
    from holo.spark.checking import check as check
    from holo.spark.cleaning import clean as clean
    from holo.spark.joining import join as join
    from holo.spark.scoring import score as score

# Imported on first use, so that the tasks of a join need not load torch.
_MODULES = {
    "check": "holo.spark.checking",
    "clean": "holo.spark.cleaning",
    "join": "holo.spark.joining",
    "score": "holo.spark.scoring",
}

__all__ = [*_MODULES]

if not find_spec("pyspark"):
    raise InputError("holo.spark needs PySpark. In holo's source directory, run: pip install '.[spark]'")


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'holo.spark' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
