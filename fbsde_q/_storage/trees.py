"""Trees of records and arrays as bytes, and back. Reading builds none but the types it is given."""

import dataclasses
import io
import json
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from .._arrays import floats


def dumped(tree: Any) -> bytes:
    outline, arrays = _flattened(tree)
    np.savez(body := io.BytesIO(), *arrays, outline=np.frombuffer(outline.encode(), np.uint8))
    return body.getvalue()


def contents(tree: Any) -> Iterable[bytes]:
    """Bytes that are the same only for the same tree."""
    outline, arrays = _flattened(tree)
    yield outline.encode()
    for x in arrays:
        yield f"{x.dtype}{x.shape}".encode() + x.tobytes()


def loaded(body: bytes, types: Iterable[type] = ()) -> Any:
    arrays, known = np.load(io.BytesIO(body), allow_pickle=False), {x.__name__: x for x in types}

    def built(node: Any) -> Any:
        match node:
            case list():
                return tuple(map(built, node))
            case {"list": items}:
                return list(map(built, items))
            case {"dict": items}:
                return {key: built(x) for key, x in items.items()}
            case {"bytes": name}:
                return arrays[name].tobytes()
            case {"array": name}:
                array = arrays[name]
                return floats(array) if array.dtype == np.float32 else array
            case {"record": name, "fields": fields}:
                return _record(known[name], {key: built(x) for key, x in fields.items()})
        return node

    return built(json.loads(arrays["outline"].tobytes()))


def _flattened(tree: Any) -> tuple[str, list[np.ndarray]]:
    arrays: list[np.ndarray] = []

    def aside(array: Any) -> str:
        arrays.append(np.asarray(array))
        return f"arr_{len(arrays) - 1}"

    def outline(node: Any) -> Any:
        if dataclasses.is_dataclass(node) or hasattr(node, "_fields"):
            fields = {name: outline(x) for name, x in _fields(node).items()}
            return {"record": type(node).__name__, "fields": fields}
        match node:
            case tuple():
                return list(map(outline, node))
            case list():
                return {"list": list(map(outline, node))}
            case dict():
                return {"dict": {key: outline(x) for key, x in node.items()}}
            case bytes():
                return {"bytes": aside(np.frombuffer(node, np.uint8))}
        if isinstance(node, np.ndarray | np.float32 | jax.Array):
            return {"array": aside(node)}
        return node.item() if isinstance(node, np.generic) else node

    return json.dumps(outline(tree)), arrays


def _fields(record: Any) -> dict[str, Any]:
    """Without code, and without what belongs to this machine. Those come back as their defaults."""
    if isinstance(record, tuple):
        return record._asdict()  # type: ignore[attr-defined]
    return {
        field.name.lstrip("_"): getattr(record, field.name)
        for field in dataclasses.fields(record)
        if field.metadata.get("stored", True)
    }


def _record(kind: Any, given: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return kind(**given)
    record = object.__new__(kind)  # Its own `__init__` may take other arguments than its fields.
    for field in dataclasses.fields(kind):
        name = field.name.lstrip("_")
        if name not in given and field.default is not dataclasses.MISSING:
            given[name] = field.default
        elif name not in given and field.default_factory is not dataclasses.MISSING:
            given[name] = field.default_factory()
        object.__setattr__(record, field.name, given[name])
    return record
