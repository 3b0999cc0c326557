"""Detect and repair erroneous table cells and merge duplicates, with probabilities and explanations."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from holo.errors import DriftWarning as DriftWarning
from holo.errors import InputError as InputError
from holo.io.read_options import InputWarning as InputWarning

if TYPE_CHECKING:
    from holo.claims.api import Verification as Verification
    from holo.claims.api import verify as verify
    from holo.cleaning.api import Result as Result
    from holo.cleaning.api import clean as clean
    from holo.cleaning.corruption import Realizer as Realizer
    from holo.cleaning.corruption import corrupt as corrupt
    from holo.cleaning.estimator import Cleaner as Cleaner
    from holo.cleaning.estimator import load as load
    from holo.crowd.api import Agreement as Agreement
    from holo.crowd.api import consensus as consensus
    from holo.discovery.api import Discovered as Discovered
    from holo.discovery.api import discover as discover
    from holo.joins.api import join as join
    from holo.joins.distillation import Distilled as Distilled
    from holo.joins.distillation import distil as distil
    from holo.joins.multijoin import MultijoinResult as MultijoinResult
    from holo.joins.multijoin import multijoin as multijoin
    from holo.matching.api import DedupeResult as DedupeResult
    from holo.matching.api import LinkResult as LinkResult
    from holo.matching.api import dedupe as dedupe
    from holo.matching.api import link as link
    from holo.matching.estimator import Matcher as Matcher
    from holo.normalization.profile import Profile as Profile
    from holo.normalization.profile import profile as profile
    from holo.rules.api import Check as Check
    from holo.rules.api import check as check

# Busy-waiting OpenMP threads slow a fit many times on a loaded machine. torch reads this on import.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Imported on first access, because importing torch and scikit-learn takes seconds.
_EXPORTS_BY_MODULE = {
    "holo.claims.api": ("Verification", "verify"),
    "holo.cleaning.api": ("Result", "clean"),
    "holo.cleaning.corruption": ("Realizer", "corrupt"),
    "holo.cleaning.estimator": ("Cleaner", "load"),
    "holo.crowd.api": ("Agreement", "consensus"),
    "holo.discovery.api": ("Discovered", "discover"),
    "holo.joins.api": ("join",),
    "holo.joins.distillation": ("Distilled", "distil"),
    "holo.joins.multijoin": ("MultijoinResult", "multijoin"),
    "holo.matching.api": ("DedupeResult", "LinkResult", "dedupe", "link"),
    "holo.matching.estimator": ("Matcher",),
    "holo.normalization.profile": ("Profile", "profile"),
    "holo.rules.api": ("Check", "check"),
}
_MODULE_BY_EXPORT = {name: module for module, names in _EXPORTS_BY_MODULE.items() for name in names}

__all__ = ["DriftWarning", "InputError", "InputWarning", *_MODULE_BY_EXPORT]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("holo-cleaning")
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'holo' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)


def __dir__() -> list[str]:
    return __all__
