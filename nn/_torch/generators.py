"""`torch.Generator("wgpu")`. Only C++ can add a kind of generator, so it is a CPU one that seeds each of our draws."""

from __future__ import annotations

from typing import Any

import torch

import lazygrad as lg
from lazygrad import _internal
from lazygrad.nn._torch.memory import DEVICE, NAME


class DeviceGenerator(torch._C.Generator):
    @property
    def device(self) -> torch.device:
        return DEVICE

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.get_state(),)


def _restored(state: torch.Tensor) -> DeviceGenerator:
    return DeviceGenerator().set_state(state)


class _AnyGenerator(type(torch._C.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator) if cls is Generator else super().__instancecheck__(instance)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:  # a subclass of the user's
            return super().__call__(*args, **kwargs)
        device = args[0] if args else kwargs.get("device", "cpu")
        return DeviceGenerator() if torch.device(device or "cpu").type == NAME else torch._C.Generator(*args, **kwargs)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """Takes the place of `torch.Generator`, and makes PyTorch's own for any other device."""

    __module__ = "torch"


def our_generator(generator: torch.Generator) -> lg.Generator:
    """A stream for one op."""
    _internal.guard("a torch.Generator", object)  # a replay could not draw from it
    seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator).item()
    return lg.Generator().manual_seed(seed)
