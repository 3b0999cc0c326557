"""Device placement of tensors, and agreement between CPU and CUDA results."""

import traceback
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import holo
from holo.datasets.generators import make_orders

RULES = ["zip -> city", "never t1.shipped_on < t1.ordered_on"]
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")


CUDA = torch.device("cuda", 0)
_PROPERTIES = {Tensor.device.__get__: CUDA, Tensor.is_cpu.__get__: False, Tensor.is_cuda.__get__: True}


def is_on_cuda(tensor):
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "is_simulated")


class SimulatedCuda(TorchFunctionMode):
    """Computes on the CPU and tags the tensors that would be on a GPU, without its kernels or rounding.

    `faults` collects the source lines at which a GPU would raise an error, such as for mixed devices.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.faults = set()
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=1 << 33)
        )

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, dict(keywords or {})
        if function in _PROPERTIES and is_on_cuda(arguments[0]):
            return _PROPERTIES[function]
        groups = (
            value if isinstance(value, tuple | list) else (value,)
            for value in (*arguments, *keywords.values())
        )
        inputs = [value for group in groups for value in group if isinstance(value, Tensor)]
        uses_cuda, device = any(map(is_on_cuda, inputs)), keywords.get("device")
        if name == "to" and len(arguments) > 1 and not isinstance(arguments[1], torch.dtype):
            target = arguments[1]
            device = (CUDA if is_on_cuda(target) else "cpu") if isinstance(target, Tensor) else target
            arguments = (arguments[0], target if isinstance(target, Tensor) else "cpu", *arguments[2:])
        elif name == "cpu":
            device = "cpu"
        elif name.startswith("new_") and device is None:
            device = CUDA if is_on_cuda(arguments[0]) else "cpu"
        elif uses_cuda:
            self._check_call(name, inputs)
        if "device" in keywords:
            keywords["device"] = "cpu"
        result = function(*arguments, **keywords)
        if device is not None:
            uses_cuda = torch.device(device).type == "cuda"
            if inputs and result is inputs[0] and uses_cuda != is_on_cuda(result):
                result = result.clone()
        for output in result if isinstance(result, tuple | list) else (result,):
            if uses_cuda and isinstance(output, Tensor) and not (name == "copy_" and not is_on_cuda(output)):
                output.is_simulated = True
        return result

    def _check_call(self, name, inputs):
        if name in ("numpy", "__array__"):
            is_valid = False
        elif name in ("matmul", "mm", "bmm", "mv", "dot") and not inputs[0].is_floating_point():
            is_valid = False  # CUDA has no integer matrix product
        elif name in ("__getitem__", "__setitem__"):
            is_valid = is_on_cuda(inputs[0])  # indices may be on the CPU
        else:
            is_valid = name == "copy_" or all(is_on_cuda(tensor) or not tensor.dim() for tensor in inputs)
        if not is_valid:
            frames = [frame for frame in traceback.extract_stack() if "/holo/" in frame.filename]
            self.faults.add(f"{name}: " + " > ".join(f"{frame.name}:{frame.lineno}" for frame in frames[-3:]))


def make_varied_orders(row_count):
    """Return orders with a composed column and unit errors, to exercise every model component."""
    example = make_orders(row_count, 1)
    weights = [f"{(900 + row * 37 % 700) / (1000 if row % 50 == 0 else 1):g}" for row in range(row_count)]
    return example.dirty.assign(weight=weights, route=example.clean["state"] + "/" + example.clean["sku"])


def test_all_tensors_are_created_on_configured_device():
    """A tensor without an explicit device would be on "meta". Lightning sets its own, so it is skipped."""
    table = make_varied_orders(500)

    def fit_and_score():
        cleaner = holo.Cleaner(RULES, device="cpu", settings={"trainer.steps": 0}).fit(table[:400])
        return pd.concat([cleaner.inspect(table).cells, cleaner.adapt(table[400:]).cells])

    expected = fit_and_score()
    with torch.device("meta"):
        pd.testing.assert_frame_equal(fit_and_score(), expected)
    assert len(expected) > 50


def test_simulated_gpu_detects_device_faults(monkeypatch):
    with SimulatedCuda(monkeypatch) as simulation:
        values = torch.ones(2, device="cuda") * 2
        assert values.is_cuda and values.cpu().numpy().sum() == 4 and not simulation.faults
        (values + torch.ones(2)).numpy()
    assert {fault.partition(":")[0] for fault in simulation.faults} == {"add", "numpy"}


def test_no_device_faults_on_simulated_gpu(monkeypatch, tmp_path):
    table, settings = (
        make_varied_orders(200),
        {"trainer.steps": 1, "inference.rounds": 1, "detection.steps": 1},
    )
    with SimulatedCuda(monkeypatch) as simulation:
        result = holo.clean(table[:190], RULES, settings=settings, device="cuda")
        assert len(result.cells) and len(result.questions)
        result.save(tmp_path / "model.holo")
        cleaner = holo.load(tmp_path / "model.holo", "cuda")
        assert len(cleaner.transform(table[190:])) == 10 and cleaner.checkpoint_.model.device == CUDA
    assert not simulation.faults


@requires_cuda
def test_cuda_repairs_match_cpu_repairs():
    table = make_varied_orders(3000)
    cpu_result, cuda_result = (holo.clean(table, RULES, device=device) for device in ("cpu", "cuda"))
    assert cuda_result.counts["corrected"] > 300
    assert (cpu_result.table != cuda_result.table).to_numpy().sum() <= 0.02 * len(cpu_result.cells)


@requires_cuda
def test_model_fitted_on_cuda_loads_on_cpu_and_cuda(tmp_path):
    table = make_varied_orders(1000)
    holo.clean(table[:800], RULES, device="cuda").save(tmp_path / "model.holo")
    cpu_result, cuda_result = (
        holo.load(tmp_path / "model.holo", device).adapt(table[800:]) for device in ("cpu", "cuda")
    )
    assert len(cuda_result.cells) > 20
    assert cpu_result.table.equals(cuda_result.table)
