"""The model file: a safetensors container with a versioned JSON tree. Loading it runs no code."""

import errno
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from holo.errors import InputError
from holo.persistence.migrations import Migration
from holo.persistence.schema import Schema, UnknownKeyError, bytes_to_tensor

_REMEDY = "Give the model.holo that a run of holo wrote."


@dataclass(frozen=True)
class ModelFormat[Root]:
    """One kind of model file. `migrations[n]` converts the JSON tree of version n to version n + 1."""

    name: str
    version: int
    schema: Schema[Root]
    migrations: Mapping[int, Migration] = field(default_factory=dict)

    def to_bytes(self, root: Root) -> bytes:
        return safetensors.numpy.save(*self.encode_arrays(root))

    def write_file(self, root: Root, path: Path) -> None:
        """Write the content of `to_bytes` to `path`, without holding it in memory."""
        arrays, metadata = self.encode_arrays(root)
        path.touch()
        mode = path.stat().st_mode  # safetensors may replace the file by one with mode 600
        try:
            safetensors.numpy.save_file(arrays, path, metadata)
        except SafetensorError as error:
            number = re.search(r"os error (\d+)", str(error))
            raise OSError(int(number[1]) if number else errno.EIO, str(error), str(path)) from None
        if path.stat().st_mode != mode:
            path.chmod(mode)

    def encode_arrays(self, root: Root) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the arrays and the metadata of the file, for both `to_bytes` and `write_file`."""
        tree, tensors = self.schema.encode_tree(root)
        tensors["tree"] = bytes_to_tensor(json.dumps(tree).encode())
        header = {"format": self.name, "version": self.version, "checksum": _compute_checksum(tensors)}
        # The torch writer rejects tensors that share memory, and copying them would double a large model.
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        return arrays, {"holo": json.dumps(header)}

    def read_file(self, path: Path, device: torch.device) -> Root:
        """Read a file of this or any earlier version, with its tensors on `device`."""
        with _open_model_file(path) as (file, header):
            self._check_header(path, header)
            # Copy, so that nothing stays mapped to a file that may be replaced. NumPy uses huge pages.
            names = file.keys()
            tensors = {name: torch.from_numpy(file.get_tensor(name).numpy().copy()) for name in names}
            if _compute_checksum(tensors) != header["checksum"]:
                raise ValueError("wrong checksum")
            tree = json.loads(tensors["tree"].numpy().tobytes())
            for version in range(header["version"], self.version):
                tree = self.migrations[version](tree)
            return self.schema.decode_tree(tree, tensors, device)

    def matches_file(self, path: Path) -> bool:
        """Return whether the header of `path` names this format."""
        with _open_model_file(path) as (_, header):
            return header.get("format") == self.name

    def _check_header(self, path: Path, header: dict[str, Any]) -> None:
        if header.get("format") != self.name:
            raise InputError(f"{path} is not a holo model. {_REMEDY}")
        if header["version"] > self.version:
            raise InputError(
                f"{path} has format version {header['version']}, and this holo reads up to {self.version}. "
                "Upgrade holo to open it."
            )


@contextmanager
def _open_model_file(path: Path) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the safetensors file and holo's header. Any failure to decode it raises `InputError`."""
    if not path.is_file():
        raise InputError(f"The model file {path} does not exist. {_REMEDY}")
    try:
        with safe_open(path, "pt") as file:
            yield file, json.loads((file.metadata() or {}).get("holo", "{}"))
    except InputError:
        raise
    except UnknownKeyError as error:
        raise InputError(
            f"{path} contains {error.args[0]!r}, which a later release of holo added. Upgrade holo."
        ) from None
    except (SafetensorError, OSError, LookupError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"{path} is not a valid holo model: it is truncated, corrupted or another kind of file. "
            "Copy it again, or fit a new model."
        ) from None


def _compute_checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].contiguous().numpy(), checksum)
    return checksum
