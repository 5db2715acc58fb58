"""Messages between processes: JSON, followed by the raw bytes of each image or tensor file.

Only kgen's own data classes can be deserialized, and nothing is unpickled. Both ends run the same
version, so class and field names are not a stored format.
"""

import importlib
import json
from collections.abc import Callable
from dataclasses import is_dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from kgen.models.catalog import BUILT_IN_DIRECTORY
from kgen.recipes.fields import FrozenModel
from kgen.recipes.runtime import RuntimeConfig
from kgen.recipes.schedule import Schedule
from kgen.runtime.downloads import DownloadedModels
from kgen.tasks.base import ExecutionPlan


class JobRequest(NamedTuple):
    plan: ExecutionPlan
    downloads: DownloadedModels
    runtime_config: RuntimeConfig
    keep_warm: float | None  # None leaves the worker's idle timeout unchanged.
    profile: bool = False


class JobResult(NamedTuple):
    """The last message of a job."""

    exit_code: int = 0
    error: str = ""


class FrameRequest(NamedTuple):
    """Requests the next input frame. The reply is the frame, or None at the end."""


def _resolve_data_class(name: str) -> Any:
    module, _, attribute = name.partition(":")
    if not module.startswith("kgen.") or module.endswith("__main__"):
        raise KeyError(name)
    data_class = vars(importlib.import_module(module))[attribute]
    is_data_class = is_dataclass(data_class) or issubclass(data_class, tuple | FrozenModel)
    if not is_data_class or data_class.__module__ != module:
        raise KeyError(name)
    return data_class


def _encode_value(value: Any, blobs: list[bytes]) -> Any:
    """Encode any value but a JSON scalar as a list of its type name and its elements."""
    elements: list[Any]
    match value:
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            blobs.append(value)
            return ["bytes", len(blobs) - 1]
        # The package's location differs between machines.
        case Path() if value.is_relative_to(BUILT_IN_DIRECTORY):
            return ["built-in", str(value.relative_to(BUILT_IN_DIRECTORY))]
        case Path():
            return ["path", str(value.absolute())]
        case Image.Image():
            type_name, elements = "image", [value.mode, value.size, value.tobytes()]
        case Schedule():
            type_name, elements = "schedule", [value.source]
        case dict():
            type_name, elements = "dict", list(value.items())
        case _ if type(value) in (list, tuple, frozenset):
            type_name, elements = type(value).__name__, list(value)
        case _:
            fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
            type_name, elements = (
                f"{type(value).__module__}:{type(value).__name__}",
                list(fields.items()),
            )
    return [type_name, *(_encode_value(element, blobs) for element in elements)]


def _decode_value(value: Any, blobs: list[bytes]) -> Any:
    if not isinstance(value, list):
        return value
    type_name, elements = value[0], [_decode_value(element, blobs) for element in value[1:]]
    if ":" in type_name:
        # Skip validation: the sender did it, against styles and files that the worker may not see.
        data_class = _resolve_data_class(type_name)
        return (data_class.model_construct if issubclass(data_class, FrozenModel) else data_class)(
            **dict(elements)
        )
    builders: dict[str, Any] = {
        "bytes": blobs.__getitem__,
        "path": Path,
        "built-in": BUILT_IN_DIRECTORY.joinpath,
        "image": Image.frombytes,
        "schedule": Schedule,
    }
    containers: dict[str, Any] = {
        type_name.__name__: type_name for type_name in (dict, list, tuple, frozenset)
    }
    return (
        containers[type_name](elements)
        if type_name in containers
        else builders[type_name](*elements)
    )


def serialize_message(message: object) -> list[bytes]:
    blobs: list[bytes] = []
    encoded_message = _encode_value(message, blobs)
    return [json.dumps([len(blobs), encoded_message]).encode(), *blobs]


def deserialize_message(read: Callable[[], bytes]) -> Any:
    blob_count, encoded_message = json.loads(read())
    return _decode_value(encoded_message, [read() for _ in range(blob_count)])


def send_message(connection: Connection, message: object) -> None:
    for blob in serialize_message(message):
        connection.send_bytes(blob)


def receive_message(connection: Connection) -> Any:
    return deserialize_message(connection.recv_bytes)
