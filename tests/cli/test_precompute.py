"""The worker process of `holo clean`, which imports no torch."""

import sys
from pathlib import Path

import pytest

from holo.cli import precompute
from holo.io import precomputation
from holo.normalization.fitting import FitInputs
from holo.report import page


@pytest.fixture
def fit_calls(monkeypatch):
    """Start the worker although torch is imported, and list the fits that this process computes."""
    calls, fit_columns = [], FitInputs.fit_columns
    monkeypatch.setattr(precompute, "_can_overlap", lambda: True)
    monkeypatch.setattr(FitInputs, "fit_columns", lambda inputs: calls.append(inputs) or fit_columns(inputs))
    yield calls
    precomputation.stop_worker()


def read_results(directory):
    return [Path(directory, name).read_bytes() for name in ("cells.csv", "mappings.csv", "report.html")]


def test_worker_results_equal_local_ones(run_holo, fit_calls, monkeypatch):
    Path("numpy.py").write_text("raise SystemExit")  # the working directory is not on the import path
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    page._get_bytecode_cache.cache_clear()
    page._get_environment.cache_clear()
    monkeypatch.setattr(page._MemoryBytecodeCache, "dump_bytecode", lambda *_: pytest.fail("compiled"))
    run_holo("clean dirty.csv --out worker")
    assert not fit_calls
    monkeypatch.setattr(precompute, "_can_overlap", lambda: False)
    run_holo("clean dirty.csv --out local")
    assert len(fit_calls) == 1 and read_results("worker") == read_results("local")


def test_result_for_other_arguments_is_rejected(fit_calls):
    inputs = precompute._build_fit_inputs("dirty.csv", None, None, None, None, {})
    fingerprint = inputs.compute_fingerprint()
    inputs.params.apply_threshold /= 2
    assert inputs.compute_fingerprint() != fingerprint
    precompute.start_cleaning_worker("dirty.csv", None, None, {})
    assert precomputation.receive_result("fitted_columns", inputs.compute_fingerprint) is None
    assert not precomputation._workers


def test_failed_worker_is_silent(capfd):
    precomputation.start_worker("no_such_module", "")
    assert precomputation.receive_result("fitted_columns") is None
    assert capfd.readouterr() == ("", "")


def test_no_worker_starts_after_torch_is_imported():
    import torch  # noqa: F401

    precompute.start_cleaning_worker("dirty.csv", None, None, {})
    assert not precomputation._workers
