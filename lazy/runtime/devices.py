"""Device names, the default device, and loading each backend on first use.

A backend is a module with `list_devices() -> list[DeviceInfo]`, best first, and `open_device(index) -> Backend`.
Other packages add theirs under the entry point group `lazygrad.backends`.
"""

from __future__ import annotations

import importlib
import operator
import os
import re
import sys
import warnings
from collections.abc import Callable
from functools import cache, cached_property
from importlib.metadata import entry_points
from importlib.util import find_spec
from types import ModuleType

from lazygrad.graph.lock import lock
from lazygrad.runtime.backend import MATRIX_FEATURE, Backend, DeviceInfo, Stats
from lazygrad.runtime.interrupts import Uninterrupted

_BUILT_IN = ("wgpu", "dawn", "cuda", "numpy")
_ALIASES = {"cpu": "numpy"}
_ENTRY_POINTS = "lazygrad.backends"
AFTER_FORK = "a GPU cannot be used after fork: start processes with the 'spawn' method"
_WGPU_BESIDE_DAWN = (
    'the default device is "dawn", and "wgpu" is another one, with its own tensors, counters and queue. '
    "Use lg.get_default_device() in place of the name, or set BACKEND=wgpu"
)

_known: dict[tuple[str, int], Device] = {}
_default: Device | None = None
_chose_dawn = False  # whether it became the default unasked


class Device:
    """Where a tensor lives: "wgpu", "wgpu:1", "dawn", "cuda" or "numpy" (also "cpu"). Each exists once."""

    type: str
    index: int
    _opened: Backend | None

    def __new__(cls, name: str | Device, index: int | None = None) -> Device:
        if isinstance(name, Device):
            return name if index is None else Device(name.type, index)
        if not isinstance(name, str):
            raise TypeError(f"a device is named by a string such as 'wgpu' or 'numpy', not {type(name).__name__}")
        match = re.fullmatch(r"(\w+)(?::(\d+))?", name)
        kind = _ALIASES.get(match[1], match[1]) if match else ""
        if not match or (kind not in _BUILT_IN and kind not in backend_names()):
            raise RuntimeError(f"unknown device {name!r}: use one of {', '.join(backend_names())}, or wgpu:N")
        if index is not None and operator.index(index) < 0:
            raise RuntimeError(f"a device's index cannot be negative, and is {index}")
        if match[1] == "cpu":
            _mention_gpu()
        key = kind, int(match[2] or 0) if index is None else index
        if key not in _known:
            device = super().__new__(cls)
            device.type, device.index, device._opened = *key, None
            _known.setdefault(key, device)
        return _known[key]

    @property
    def _backend(self) -> Backend:
        if self._opened is None:
            if self.type == "wgpu" and _chose_dawn:
                warnings.warn(_WGPU_BESIDE_DAWN, stacklevel=2)
            with lock, Uninterrupted():
                self._opened = self._opened or backend_module(self.type).open_device(self.index)
        return self._opened

    def __str__(self) -> str:
        return f"{self.type}:{self.index}" if self.index else self.type

    def __repr__(self) -> str:
        return f"device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            kind, _, index = other.partition(":")
            return (_ALIASES.get(kind, kind), index or "0") == (self.type, str(self.index))
        return self is other

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """That of the name, which it equals. A step looks up the device of each of its tensors."""
        return hash(str(self))

    def __reduce__(self) -> tuple[object, ...]:
        return Device, (str(self),)


def _adapters(name: str = "wgpu") -> tuple[list[DeviceInfo], str]:
    """Its devices, and why if there are none. numpy must still work where its library does not load."""
    try:
        return backend_module(name).list_devices(), f"{name} found no graphics adapter"
    except (ImportError, OSError, RuntimeError) as error:
        return [], f"{name} could not be loaded: {error}"


@cache
def _mention_gpu() -> None:
    """Scripts written for PyTorch choose "cpu" when they find no CUDA, and would leave the GPU idle unawares."""
    adapters, _ = _adapters()
    if adapters and adapters[0].type != "cpu":
        name = "dawn" if _dawn_is_best() else "wgpu"
        print(
            f'lazygrad: "cpu" is the numpy backend, but {adapters[0].name} is here too: use "{name}" for it, '
            'or "numpy" to stay on the CPU without this notice',
            file=sys.stderr,
        )


def backend_names() -> list[str]:
    return [*_BUILT_IN, *sorted(entry_points(group=_ENTRY_POINTS).names)]


def backend_module(name: str) -> ModuleType:
    if name in _BUILT_IN:
        with Uninterrupted():  # a library that was half imported may never import again
            return importlib.import_module(f"lazygrad.backends.{name}")
    module: ModuleType = entry_points(group=_ENTRY_POINTS)[name].load()
    return module


def devices() -> list[DeviceInfo]:
    """Every device, with its graphics API, type, features and limits."""
    return [info for name in backend_names() for info in backend_module(name).list_devices()]


def _dawn_is_best() -> bool:
    """Whether its first adapter is a GPU with matrices, and wgpu, which accepts more drivers, has no better kind."""
    found = _adapters("dawn")[0] if find_spec("wgpudawn") else []
    if not found or found[0].type == "cpu" or not any(each.startswith(MATRIX_FEATURE) for each in found[0].features):
        return False
    return found[0].type == "discrete gpu" or all(info.type != "discrete gpu" for info in _adapters()[0])


def _choose_default() -> Device:
    global _chose_dawn
    name = os.environ.get("BACKEND", "").strip()
    if name:
        try:
            return _opened(name)
        except RuntimeError as error:
            raise RuntimeError(f"BACKEND={name}: {error}") from None
    if _dawn_is_best():
        try:
            device, _chose_dawn = _opened("dawn"), True
            return device
        except RuntimeError as error:
            print(f"lazygrad: going without tensor cores, since {error}", file=sys.stderr)
    adapters, why = _adapters()
    if adapters and adapters[0].type == "cpu":
        why = f"the only wgpu adapter, {adapters[0].name}, is software and slower (BACKEND=wgpu uses it anyway)"
    elif adapters:
        try:
            return _opened("wgpu")
        except RuntimeError as error:
            why = str(error)
    print(f"lazygrad: using numpy, since {why}", file=sys.stderr)
    return Device("numpy")


def _opened(name: str | Device) -> Device:
    device = Device(name)
    _ = device._backend
    return device


def adopt(kind: str, open_backend: Callable[[str], Backend]) -> Device:
    """A device for a backend that is opened in a special way. Its index is past those of real devices."""
    with lock, Uninterrupted():
        device = Device(kind, max([99, *(index for _, index in _known if index >= 100)]) + 1)
        device._opened = open_backend(str(device))
        return device


def get_default_device() -> Device:
    """The device that new tensors go to."""
    global _default
    if _default is None:
        with lock:
            _default = _default or _choose_default()
    return _default


def chosen_default() -> Device | None:
    """The default device, or None if it has not been needed yet."""
    return _default


def set_default_device(device: str | Device | None) -> None:
    """Send new tensors to `device`. It raises if the device cannot be opened. None restores the automatic choice."""
    global _default
    _default = None if device is None else _opened(device)


def current_card() -> Device:
    """The default device if that is a "cuda" one, and else the first card."""
    return _default if _default is not None and _default.type == "cuda" else Device("cuda")


def resolve(device: str | Device | None) -> Device:
    """The open device that a `device=` argument means."""
    return get_default_device() if device is None else _opened(device)


def synchronize(device: str | Device | None = None) -> None:
    """Wait for all work that has been started on `device`, or on every open device."""
    with lock:
        for each in list(_known.values()) if device is None else [resolve(device)]:
            if each._opened is not None:
                each._opened.synchronize()


def stats(device: str | Device | None = None) -> Stats:
    """A snapshot of a device's `launches`, `submits`, `compiles`, `bytes_live`, `bytes_peak` and `index_errors`."""
    backend = resolve(device)._backend
    with lock:
        backend.flush()
        return Stats(**vars(backend.stats))


def reset_peak_memory_stats(device: str | Device | None = None) -> None:
    """Start `stats().bytes_peak` again from the bytes now in use."""
    counters = resolve(device)._backend.stats
    counters.bytes_peak = counters.bytes_live
