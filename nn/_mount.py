"""`mount`: a copy of a model on a device, behind an interface of numpy arrays."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.module import Module


class Session:
    """A mounted model. Get one from `mount`, and close it, or use it in a `with` block."""

    def __init__(self, model: Module, device: str | lg.device | None) -> None:
        if not isinstance(model, Module):
            raise TypeError(f"mount: needs a Module, not {_internal.kind_of(model)}")
        self._device = _internal.resolve(device)
        self._info = _internal.device_info(self._device)
        mounted = copy.deepcopy(model).requires_grad_(False).eval()
        mounted.zero_grad()
        self._tensors = [*mounted.to(self._device).parameters(), *mounted.buffers()]
        lg.realize(*self._tensors)
        self._run: Callable[..., Any] | None = lg.jit(mounted)

    def _open(self) -> Callable[..., Any]:
        if self._run is None:
            raise RuntimeError("this session is closed: mount the model again")
        return self._run

    @property
    def version(self) -> str:
        """The backend, with the versions of what it runs on."""
        self._open()
        return f"{self._device.type} ({self._info.version})" if self._info.version else self._device.type

    @property
    def identity(self) -> str:
        """The device, by its name here and by its maker's."""
        self._open()
        return f"{self._info.device} ({self._info.name})"

    def _upload(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            raise TypeError("forward: a session takes numpy arrays, not tensors: use numpy()")
        if not isinstance(value, (np.ndarray, np.generic)):
            return value
        return lg.tensor(value, dtype=lg.float32 if value.dtype == np.float64 else None, device=self._device)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The model's result for numpy arrays, as numpy arrays, in whatever tuples, lists or dicts it returns.

        It is compiled once for each shape. A float64 array counts as float32, and other arguments are passed on.
        """
        run = self._open()
        args, kwargs = _internal.map_leaves((args, kwargs), self._upload)
        with lg.no_grad():
            return _internal.map_leaves(run(*args, **kwargs), lambda x: x.numpy() if isinstance(x, Tensor) else x)

    __call__ = forward

    def close(self) -> None:
        """Give the model's memory back to the device now. Closing again does nothing, and any other use raises."""
        if self._run is None:
            return
        self._run = None
        # Emptied rather than dropped, since a traceback or a cycle may still refer to the model.
        for tensor in self._tensors:
            tensor.data = lg.empty(0, dtype=tensor.dtype, device=self._device)
        self._tensors = []
        _internal.release_memory(self._device)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def mount(model: Module, device: str | lg.device | None = None) -> Session:
    """Copy `model` to `device` for inference, in eval mode, and leave the original as it was.

    The session has `forward`, which takes and returns numpy arrays, `version`, `identity` and `close`.
    """
    return Session(model, device)
