"""`export_web`: a folder of static files from which a browser runs a model."""

from __future__ import annotations

import json
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygrad import Tensor, _internal
from lazygrad.nn.module import Module
from lazygrad.nn.serialization import write_arrays

VERSION = 1  # of the format. lazygrad.js refuses a later one, and must go on reading every earlier one
MANIFEST, WEIGHTS, MODULE, TYPES = "lazygrad.json", "lazygrad.safetensors", "lazygrad.js", "lazygrad.d.ts"
PARTS = ("model.js", "calls.js", "commands.js", "web_mlp.js", "json.js", "checksum.js", "sizes.js")

Function = Callable[..., Any]
Example = Tensor | Sequence[Tensor]


def export_web(
    model_or_function: Function | Mapping[str, Function],
    example_inputs: Example | Mapping[str, Example],
    folder: str | os.PathLike[str],
) -> None:
    """Write a model's kernels and weights to `folder`, with `lazygrad.js`, the ES module that runs them on WebGPU.

    `example_inputs`, a tensor or a tuple of them, fixes the shapes and dtypes. Where rows are independent, the browser
    takes any batch size. Tensors that the function changes in place are state, which stays on the browser's GPU. For
    several functions that share weights and state, pass two dicts with the same keys.

    A module is exported in `eval` mode, and is left as it was. Other files in the folder are kept.
    """
    functions, examples = _by_name(model_or_function, example_inputs)
    target = Path(folder)
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"export_web: {target} is a file, not a folder")
    owners = [getattr(function, "__self__", function) for function in functions.values()]
    other = _internal.frontend.current
    kinds = (Module,) if other is None else (Module, other.module)
    modules: list[Any] = list(dict.fromkeys(owner for owner in owners if isinstance(owner, kinds)))
    names: dict[str, Tensor] = {}
    for number, module in enumerate(modules):
        names |= {f"{number}.{key}" if number else key: value for key, value in module.state_dict().items()}
    bundle = _internal.web_bundle({name: _internal.frontend.unwrapped(x) for name, x in names.items()})
    with _evaluating(modules):
        for name, function in functions.items():
            ours = list(map(_internal.frontend.unwrapped, examples[name]))
            is_foreign = any(not isinstance(x, Tensor) for x in examples[name]) or not ours
            bundle.add(name, other.exportable(function) if other and is_foreign else function, ours)

    # State that starts as zeros, as a cache does, is not worth a download.
    zeros = {name for name in bundle.state if not _bytes(bundle.arrays[name]).any()}
    stored = {name: array for name, array in bundle.arrays.items() if name not in zeros}
    weights_id = 0
    for array in stored.values():
        weights_id = zlib.crc32(_bytes(array).data, weights_id)
    tensors = {
        name: {"bytes": array.nbytes, "stored": name in stored, "state": bundle.state.get(name, 0)}
        for name, array in bundle.arrays.items()
    }
    program = json.loads(json.dumps({"tensors": tensors, "functions": bundle.functions, "kernels": bundle.kernels}))
    header = {"format": "lazygrad-web", "version": VERSION, "checksum": _checksum(program)}
    _write(target, header | {"weights": {"file": WEIGHTS, "id": f"{weights_id:08x}"}} | program, stored)


def _by_name(model: Any, inputs: Any) -> tuple[dict[str, Function], dict[str, list[Tensor]]]:
    if not isinstance(model, Mapping):
        model, inputs = {"forward": model}, {"forward": inputs}
    elif not isinstance(inputs, Mapping) or not model or set(inputs) != set(model):
        raise ValueError("export_web: a dict of functions needs a dict of example inputs with the same keys")
    examples = {}
    for name, function in model.items():
        if not isinstance(name, str):
            raise TypeError(f"export_web: functions are named by strings, not by {name!r}")
        if not callable(function):
            raise TypeError(f"export_web: needs a module or a function, not {type(function).__name__}")
        examples[name] = list(inputs[name]) if isinstance(inputs[name], tuple | list) else [inputs[name]]
        for value in examples[name]:
            if not isinstance(_internal.frontend.unwrapped(value), Tensor):
                raise TypeError(
                    f"export_web: example inputs must be tensors, not {type(value).__name__}: "
                    "make it one with lazygrad.tensor, or fix its value with functools.partial"
                )
    return dict(model), examples


@contextmanager
def _evaluating(modules: Sequence[Module]) -> Iterator[None]:
    before = [(part, part.training) for module in modules for part in module.modules()]
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        for part, training in before:
            part.training = training


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _checksum(value: Any, path: str = "") -> int:
    """Of JSON values with no floats. checksum.js computes the same, and explains it."""
    items: Iterable[tuple[object, Any]] = ()
    if isinstance(value, dict):
        text, items = "{", value.items()
    elif isinstance(value, list):
        text, items = "[", enumerate(value)
    else:
        text = f'"{value}' if isinstance(value, str) else json.dumps(value)
    own = zlib.crc32(f"{path} {text}".encode("utf-16-le", "surrogatepass"))
    return (own + sum(_checksum(item, f"{path}/{key}") for key, item in items)) % 2**32


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _joined_module() -> str:
    """lazygrad.js and its parts as one file, which exports what that does."""
    parts = [re.sub(r"^export ", "", _source(name), flags=re.MULTILINE) for name in PARTS]
    return re.sub(r"(?:^import [^;]*;\n)+\n", "", "\n".join([_source(MODULE), *parts]), flags=re.MULTILINE)


def _write(folder: Path, manifest: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> None:
    """An earlier export is replaced only when every new file is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        partial = Path(name)
        (partial / MANIFEST).write_text(json.dumps(manifest, separators=(",", ":")), encoding="utf-8")
        (partial / MODULE).write_text(_joined_module(), encoding="utf-8")
        (partial / TYPES).write_text(_source(TYPES), encoding="utf-8")
        failure = f"export_web: cannot write {folder / WEIGHTS}"
        write_arrays(arrays, partial / WEIGHTS, {"id": manifest["weights"]["id"]}, failure)
        for file in (WEIGHTS, MODULE, TYPES, MANIFEST):
            (partial / file).replace(folder / file)
