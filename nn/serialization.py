"""Saving nested dicts and lists of tensors as one safetensors file. Nothing is pickled, so loading runs no code.

Each tensor is stored under its dotted path, which makes a saved state dict an ordinary safetensors file. The
nesting and the other values go in the file's metadata, as JSON under the key "lazygrad":

    {"version": 1, "tree": TREE}
    TREE = null | bool | number | string | {"tensor": name, "requires_grad": bool} | {"float": "nan" | "inf" | "-inf"}
         | {"list": [TREE]} | {"tuple": [TREE]} | {"dict": [[TREE, TREE]]}
"""

from __future__ import annotations

import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (safetensors reads bfloat16 only once this is imported)
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor, hooks

__all__ = ["load", "save"]

_VERSION = 1


class _Flattener:
    """Splits a nested value into named arrays and a tree that refers to them."""

    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self._names: dict[object, str] = {}

    def flatten(self, value: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": self._store(value, ".".join(path) or "tensor"), "requires_grad": value.requires_grad}
        if isinstance(value, np.bool_ | np.integer | np.floating):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            return {"dict": [[self.flatten(k, path), self.flatten(v, (*path, str(k)))] for k, v in value.items()]}
        if isinstance(value, list | tuple):
            items = [self.flatten(item, (*path, str(index))) for index, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        where = f" at {'.'.join(path)}" if path else ""
        advice = (
            "save its state_dict()" if hasattr(value, "state_dict") else "use tensors, dicts, lists and JSON values"
        )
        raise TypeError(f"save: cannot store the {type(value).__name__}{where}: {advice}")

    def _store(self, tensor: Tensor, name: str) -> str:
        key = hooks.storage_key(tensor)
        if key not in self._names:
            while name in self.arrays or name == "__metadata__":
                name += "_"
            self._names[key] = name
            # safetensors writes an array's memory as it lies, whatever its strides.
            self.arrays[name] = np.asarray(tensor.detach().numpy(), order="C")
        return self._names[key]


def _as_path(action: str, path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{action}: expected a file's path, not {type(path).__name__}")
    return Path(path)


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """Write nested dicts, lists and tuples of tensors and JSON values to one safetensors file.

    Tied tensors are stored once. An existing file is replaced only when the new one is whole.
    """
    target = _as_path("save", path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {target.parent} does not exist")
    flattener = _Flattener()
    description = json.dumps({"version": _VERSION, "tree": flattener.flatten(state, ())})
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        partial.touch()
        mode = (target if target.exists() else partial).stat().st_mode
        try:
            # Other libraries read "format" to learn the layout of the tensors, and ours is PyTorch's.
            safetensors.numpy.save_file(flattener.arrays, partial, {"format": "pt", "lazygrad": description})
        except safetensors.SafetensorError as error:
            raise OSError(f"save: cannot write {path}: {error}") from None
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # safetensors makes its files private to their owner
        partial.replace(target)


def _rebuild(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    match tree:
        case {"tensor": name, "requires_grad": True}:
            return tensors[name].requires_grad_()
        case {"tensor": name}:
            return tensors[name].detach()
        case {"float": text}:
            return float(text)
        case {"list": items}:
            return [_rebuild(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_rebuild(item, tensors) for item in items)
        case {"dict": pairs}:
            return {_rebuild(key, tensors): _rebuild(value, tensors) for key, value in pairs}
    return tree


def load(
    path: str | os.PathLike[str], map_location: str | lg.device | None = None, *, weights_only: bool = True
) -> Any:
    """Read what `save` wrote, or any safetensors file as a dict, onto `map_location` or the default device.

    Tensors that were tied share memory again. `weights_only` changes nothing, since no file can run code.
    """
    with _as_path("load", path).open("rb") as raw:
        head = raw.read(9)
    if head[8:] != b"{" and head.startswith((b"PK\x03\x04", b"\x80")):
        raise ValueError(
            f"load: {path} is a pickle, which lazygrad never opens. Convert it where PyTorch is installed, with "
            "safetensors.torch.save_file(torch.load(path, weights_only=True), new_path)"
        )
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: lg.tensor(file.get_tensor(name), device=map_location) for name in names}
        if "lazygrad" not in metadata:
            return tensors
        description = json.loads(metadata["lazygrad"])
        if description["version"] > _VERSION:
            raise ValueError(f"load: {path} has format version {description['version']}, and needs a newer lazygrad")
        return _rebuild(description["tree"], tensors)
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"load: {path} is damaged or is not a safetensors file: {error}") from None
