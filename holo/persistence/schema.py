"""The schema of a model file, and the conversion between objects and a JSON tree with named tensors.

A file holds only the record names and keys that its `Schema` lists, so Python names can change freely.
Decoding builds only the classes in the schema, whatever the file contains.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from types import NoneType, UnionType
from typing import Any, Protocol, get_args, get_origin, get_type_hints

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from holo.io.columns import ColumnOptions
from holo.settings import RunSettings
from holo.table.formats import ValueFormat

RECORD_KEY = "class"  # the key of a JSON object that holds its record name


class UnknownKeyError(LookupError):
    """The file has a field or setting that a later release added."""


class Record(Protocol):
    """The stored form of one class."""

    name: str
    python_class: type[Any]

    def encode_fields(self, instance: Any, encoder: "Encoder") -> dict[str, Any]: ...

    def decode_fields(self, stored_fields: dict[str, Any], decoder: "Decoder") -> Any: ...


class DataclassRecord:
    """A dataclass, stored under `name` with the space-separated `keys`.

    Each key is also the name of its attribute, unless `attributes` maps it to another. So after renaming a
    field in Python, keep its key and add `key="new_name"`. A key that a file lacks takes the field's
    default, so a new field with a default needs no format version.
    """

    def __init__(self, name: str, python_class: type[Any], keys: str, /, **attributes: str) -> None:
        self.name, self.python_class = name, python_class
        self.attributes = {key: attributes.get(key, key) for key in keys.split()}
        if unmatched := set(self.attributes.values()) ^ {field.name for field in fields(python_class)}:
            raise TypeError(
                f"The record {name!r} and the fields of {python_class.__name__} differ in "
                f"{sorted(unmatched)}. Add a key for a new field, or map the stored key to a renamed field."
            )

    def encode_fields(self, instance: Any, encoder: "Encoder") -> dict[str, Any]:
        return {key: encoder.encode_value(getattr(instance, name)) for key, name in self.attributes.items()}

    def decode_fields(self, stored_fields: dict[str, Any], decoder: "Decoder") -> Any:
        _check_keys(stored_fields, self.attributes)
        annotations = get_type_hints(self.python_class)
        values = {self.attributes[key]: value for key, value in stored_fields.items()}
        return self.python_class(
            **{name: decoder.decode_value(value, annotations[name]) for name, value in values.items()}
        )


@dataclass
class SettingsRecord:
    """A tree of settings, stored by the dotted names that users type. A missing one takes its default.

    Settings that select a device, a local path or code to import are neither written nor read.
    """

    name: str
    python_class: type[RunSettings]

    def encode_fields(self, instance: RunSettings, encoder: "Encoder") -> dict[str, Any]:
        return _drop_local_settings(instance.to_flat_dict())

    def decode_fields(self, stored_fields: dict[str, Any], decoder: "Decoder") -> RunSettings:
        defaults = self.python_class()
        _check_keys(stored_fields, defaults.to_flat_dict())
        return defaults.with_overrides(_drop_local_settings(stored_fields))


class Schema[Root]:
    """All the records that a file with a `root_class` object can contain."""

    def __init__(self, root_class: type[Root], records: Sequence[Record]) -> None:
        self.root_class = root_class
        self.records_by_class = {record.python_class: record for record in records}

    def encode_tree(self, root: Root) -> tuple[Any, dict[str, Tensor]]:
        """Return a JSON tree, in which each array is a name, and the CPU tensors by those names."""
        encoder = Encoder(self.records_by_class, {})
        return encoder.encode_value(root), encoder.tensors

    def decode_tree(self, tree: Any, tensors: dict[str, Tensor], device: torch.device) -> Root:
        return Decoder(self.records_by_class, tensors, device).decode_value(tree, self.root_class)


@dataclass(frozen=True)
class Encoder:
    records_by_class: Mapping[type[Any], Record]
    tensors: dict[str, Tensor]

    def encode_value(self, value: Any) -> Any:
        """Return `value` as JSON data, and add its arrays to `tensors`."""
        if isinstance(value, np.ndarray) and value.dtype == object:
            lengths = torch.tensor(np.fromiter(map(len, map(str.encode, value)), np.int64, len(value)))
            return {"texts": self.encode_value([bytes_to_tensor("".join(value).encode()), lengths])}
        if isinstance(value, Tensor | np.ndarray):
            name = str(len(self.tensors))
            tensor = torch.as_tensor(value).detach().cpu()
            self.tensors[name] = tensor.contiguous()
            return name
        if isinstance(value, dict):
            return {key: self.encode_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.encode_value(item) for item in value]
        if value is None or isinstance(value, str | int | float):
            return value
        record = next(self.records_by_class[base] for base in type(value).__mro__ if self._has_record(base))
        return {RECORD_KEY: record.name, **record.encode_fields(value, self)}

    def _has_record(self, python_class: type[Any]) -> bool:
        if python_class is object:
            raise TypeError("The model contains a class that has no record in its schema.")
        return python_class in self.records_by_class


@dataclass(frozen=True)
class Decoder:
    records_by_class: Mapping[type[Any], Record]
    tensors: dict[str, Tensor]
    device: torch.device

    def decode_value(self, stored: Any, annotation: Any) -> Any:
        """Build a value of the type `annotation` from the JSON data `stored`."""
        origin, arguments = get_origin(annotation), get_args(annotation)
        if origin is UnionType:
            return self._decode_union(stored, arguments)
        if origin in (list, tuple):
            return origin(self.decode_value(item, arguments[0]) for item in stored)
        if origin is dict:
            return {key: self.decode_value(item, arguments[1]) for key, item in stored.items()}
        if annotation is Tensor:
            return self.tensors[stored].to(self.device)
        if annotation is np.ndarray:
            is_text = isinstance(stored, dict)
            return self._decode_texts(*stored["texts"]) if is_text else self.tensors[stored].numpy()
        if annotation in (str, int, float, bool):
            return annotation(stored)
        stored_fields = {key: value for key, value in stored.items() if key != RECORD_KEY}
        return self.records_by_class[annotation].decode_fields(stored_fields, self)

    def _decode_union(self, stored: Any, members: tuple[Any, ...]) -> Any:
        if stored is None and NoneType in members:
            return None
        classes = [member for member in members if member is not NoneType]
        if len(classes) == 1:
            return self.decode_value(stored, classes[0])
        classes_by_name = {self.records_by_class[member].name: member for member in classes}
        _check_keys([stored[RECORD_KEY]], classes_by_name)
        return self.decode_value(stored, classes_by_name[stored[RECORD_KEY]])

    def _decode_texts(self, content_name: str, lengths_name: str) -> np.ndarray:
        """Rebuild an array of strings from their concatenated UTF-8 bytes and their lengths in bytes."""
        offsets = np.concatenate([[0], self.tensors[lengths_name].numpy().cumsum()])
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(self.tensors[content_name].numpy())]
        texts = pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)
        texts.validate(full=True)
        return texts.to_numpy(zero_copy_only=False)


# The records that cleaning and matching models share.
COLUMN_RECORDS = (
    DataclassRecord(
        "ValueFormat",
        ValueFormat,
        "date_format date_order is_format_explicit is_order_ambiguous month_names meridiem time_zone "
        "decimal_mark thousands_mark has_indian_grouping min_decimals max_decimals prefix suffix "
        "negative_template kind first_year",
    ),
    DataclassRecord(
        "ColumnOptions", ColumnOptions, "key_columns ignored_columns read_only_columns types source_column"
    ),
)


def bytes_to_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


def _check_keys(stored_keys: Iterable[str], known_keys: Iterable[str]) -> None:
    if unknown_keys := set(stored_keys).difference(known_keys):
        raise UnknownKeyError(min(unknown_keys))


def _drop_local_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    local_names = ("device", "custom")
    return {name: value for name, value in settings.items() if name.split(".")[-1] not in local_names}
