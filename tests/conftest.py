import gc
import os
import signal

import pytest

# Idle OpenMP threads would spin, which slows everything tenfold beside the tests' own subprocesses.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Each xdist worker already has a core. Its subprocesses and Spark workers inherit the limit.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

gc.set_threshold(50_000)  # imports create millions of long-lived objects, and scanning them is slow

# A run in the background ignores Ctrl-C, and so would the subprocesses that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Group tests by file for xdist. The Spark tests share one cluster, and run first as the slowest."""
    items.sort(key=lambda item: item.path.parent.name != "spark")
    for item in items:
        directory = item.path.parent.name
        item.add_marker(
            pytest.mark.xdist_group(directory if directory == "spark" else f"{directory}-{item.path.stem}")
        )
