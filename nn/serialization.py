"""Saving nested dicts and lists of tensors as one safetensors file. Nothing is pickled, so loading runs no code.

Each tensor is stored under its dotted path, which makes a saved state dict an ordinary safetensors file. The
nesting and the other values go in the file's metadata, as JSON under the key "lazygrad":

    {"version": 1, "tree": TREE}
    TREE = null | bool | number | string | {"tensor": name, "requires_grad": bool} | {"float": "nan" | "inf" | "-inf"}
         | {"list": [TREE]} | {"tuple": [TREE]} | {"dict": [[TREE, TREE]]}
"""

from __future__ import annotations

import io
import json
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor, _internal

__all__ = ["load", "save"]

Location = str | lg.device | Callable[[Tensor, str], Tensor | None] | None

_VERSION = 1
_HEADER_BYTES = 100_000_000  # the most that safetensors reads
_DTYPES = ("BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64", "F16", "BF16", "F32", "F64")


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
        raise TypeError(f"save: cannot store the {_internal.kind_of(value)}{where}: {advice}")

    def _store(self, tensor: Tensor, name: str) -> str:
        key = _internal.storage_key(tensor)
        if key not in self._names:
            name = name.encode(errors="backslashreplace").decode()  # a name must be UTF-8
            while name in self.arrays or name == "__metadata__":
                name += "_"
            self._names[key] = name
            # safetensors writes an array's memory as it lies, whatever its strides.
            self.arrays[name] = np.asarray(tensor.detach().numpy(), order="C")
        return self._names[key]


def _need_binary_file(action: str, file: object, method: str) -> None:
    if not hasattr(file, method):
        raise TypeError(f"{action}: expected a file's path or an open file, not {type(file).__name__}")
    if isinstance(file, io.TextIOBase):
        raise TypeError(f"{action}: the file is open for text: open it with mode '{method[0]}b'")


def save(state: Any, path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write nested dicts, lists and tuples of tensors and JSON values to one safetensors file.

    `path` may also be an open file. Tied tensors are stored once. A file at an existing path is replaced only when the
    new one is whole.
    """
    if not isinstance(path, str | os.PathLike):
        _need_binary_file("save", path, "write")
        with tempfile.TemporaryDirectory() as folder:
            save(state, Path(folder, "state"))
            with Path(folder, "state").open("rb") as whole:
                shutil.copyfileobj(whole, path)
        path.flush()
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"save: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise (IsADirectoryError if target.is_dir() else OSError)(f"save: {path} is not a regular file")
    flattener = _Flattener()
    try:
        description = json.dumps({"version": _VERSION, "tree": flattener.flatten(state, ())})
    except RecursionError:
        raise ValueError("save: the state holds itself, or is nested deeper than Python's recursion limit") from None
    if len(json.dumps(description)) > _HEADER_BYTES:
        raise ValueError("save: the values that are not tensors take over 100 MB: keep long lists in tensors")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
        partial = Path(folder, target.name)
        # Other libraries read "format" to learn the layout of the tensors, and ours is PyTorch's.
        write_arrays(flattener.arrays, partial, {"format": "pt", "lazygrad": description}, f"save: cannot write {path}")
        if target.exists():
            partial.chmod(target.stat().st_mode)
        partial.replace(target)


def write_arrays(arrays: dict[str, NDArray[Any]], path: Path, metadata: dict[str, str], failure: str) -> None:
    """Write a new safetensors file that is on the disk and opens, or raise an OSError that starts with `failure`."""
    path.touch()
    mode = path.stat().st_mode
    try:
        safetensors.numpy.save_file(arrays, path, metadata)
        with safetensors.safe_open(path, "numpy"):
            pass  # older versions write a header that is too large for them to read
    except safetensors.SafetensorError as error:
        raise OSError(f"{failure}: {error}") from None
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    path.chmod(mode)  # safetensors makes its files private to their owner


class _Damaged(Exception):
    """Says what is wrong with a file's structure."""


@contextmanager
def _reading(path: object) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, _Damaged) as error:
        raise ValueError(f"load: {path} is damaged or is not a safetensors file: {error}") from None
    except RecursionError:
        raise ValueError(f"load: {path} is nested deeper than Python's recursion limit") from None


def _tree(description: str, path: object) -> Any:
    try:
        content = json.loads(description)
    except ValueError as error:
        raise _Damaged(f"its structure is not JSON ({error})") from None
    match content:
        case {"version": int(version)} if version > _VERSION:
            raise ValueError(f"load: {path} has format version {version}, and needs a newer lazygrad")
        case {"version": 1, "tree": tree}:
            return tree
    raise _Damaged("its structure lacks a version or a tree")


def _read_tensor(file: Any, name: str, path: object, device: lg.device) -> Tensor:
    dtype = file.get_slice(name).get_dtype()
    if dtype not in _DTYPES:
        raise ValueError(f"load: {name} in {path} is stored as {dtype}, and lazygrad has no such dtype")
    if dtype == "BF16":
        import ml_dtypes  # noqa: F401  (safetensors reads bfloat16 only once this is imported)
    try:
        return lg.tensor(file.get_tensor(name), device=device)
    except (OverflowError, ValueError) as error:  # a value or a shape that does not fit
        raise type(error)(f"load: {name} in {path}: {error}") from None


def _rebuild(tree: Any, tensors: Mapping[str, Tensor], unused: set[str]) -> Any:
    match tree:
        case None | bool() | int() | float() | str():
            return tree
        case {"tensor": str(name), "requires_grad": bool(requires_grad)} if name in tensors:
            unused.discard(name)
            if not requires_grad:
                return tensors[name].detach()
            if tensors[name].is_floating_point():
                return tensors[name].requires_grad_()
        case {"float": "nan" | "inf" | "-inf" as text}:
            return float(text)
        case {"list": list(items)}:
            return [_rebuild(item, tensors, unused) for item in items]
        case {"tuple": list(items)}:
            return tuple(_rebuild(item, tensors, unused) for item in items)
        case {"dict": list(pairs)} if all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            try:
                return {_rebuild(key, tensors, unused): _rebuild(value, tensors, unused) for key, value in pairs}
            except TypeError:
                raise _Damaged("a dict in its structure has a list or a dict as a key") from None
    raise _Damaged(f"its structure holds {tree!r:.80}, which stands for no value or tensor in it")


def load(path: str | os.PathLike[str] | IO[bytes], map_location: Location = None, *, weights_only: bool = True) -> Any:
    """Read what `save` wrote, or any safetensors file as a dict, onto `map_location` or the default device.

    `path` may also be an open file, which is read to its end. Tensors that were tied share memory again. A function as
    `map_location` gets each tensor on the host and "cpu", and may move it. `weights_only` changes nothing, since no
    file can run code.
    """
    if isinstance(path, str | os.PathLike):
        return _load(Path(path), path, map_location)
    _need_binary_file("load", path, "read")
    with tempfile.TemporaryDirectory() as folder:  # safetensors gives the metadata only of a file that has a path
        with Path(folder, "state").open("wb") as copy:
            shutil.copyfileobj(path, copy)
        return _load(Path(folder, "state"), getattr(path, "name", "the open file"), map_location)


def _load(source: Path, path: object, map_location: Location) -> Any:
    """Messages call the file `path`."""
    with source.open("rb") as raw:
        head = raw.read(9)
    if head[8:] != b"{" and head.startswith((b"PK\x03\x04", b"\x80")):
        raise ValueError(
            f"load: {path} is a pickle, which lazygrad never opens. Convert it where PyTorch is installed, with "
            "safetensors.torch.save_file(torch.load(path, weights_only=True), new_path)"
        )
    device = _internal.resolve("numpy" if callable(map_location) else map_location)
    with _reading(path), safetensors.safe_open(source, "numpy") as file:
        description, names = (file.metadata() or {}).get("lazygrad"), file.keys()
        tree = None if description is None else _tree(description, path)
        tensors = {name: _read_tensor(file, name, path, device) for name in names}
        if callable(map_location):
            placed = {name: map_location(tensor, "cpu") for name, tensor in tensors.items()}
            tensors |= {name: tensor for name, tensor in placed.items() if tensor is not None}
        if description is None:
            return tensors
        unused = set(names)
        state = _rebuild(tree, tensors, unused)
        if unused:
            raise _Damaged(f"its structure has no place for the tensor {min(unused)}")
        return state
