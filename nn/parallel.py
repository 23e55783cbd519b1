"""Data parallelism as a wrapper around a model, where `torch.nn.parallel` has it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn._process_group import joined
from lazygrad.nn.module import Module

__all__ = ["DistributedDataParallel"]


class DistributedDataParallel(Module):
    """Holds `module`, and averages its gradients over the ranks at the end of each `backward` through a call.

    Every rank starts from rank 0's weights, and with `broadcast_buffers` takes its buffers whenever gradients are
    averaged. With `device_ids`, tensor arguments move to the module's device. The other settings are speed hints, and
    are ignored: unused parameters are always allowed.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[object] | None = None,
        output_device: object = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        *,
        process_group: None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"DistributedDataParallel: expected a module, not {_internal.kind_of(module)}")
        world = joined("DistributedDataParallel", process_group)
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise RuntimeError("DistributedDataParallel: the module has no parameter that requires a gradient")
        self.module, self.device_ids, self.broadcast_buffers = module, device_ids, broadcast_buffers
        self.require_backward_grad_sync = True
        if world.size > 1:
            shared = [*module.parameters(), *(module.buffers() if broadcast_buffers else ())]
            layouts = world._communicator().allgather([(tuple(each.shape), each.dtype.name) for each in shared])
            if any(layout != layouts[0] for layout in layouts):
                raise RuntimeError("DistributedDataParallel: the ranks' modules differ in their shapes or dtypes")
            world._broadcast(shared)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A `with` block whose calls leave their gradients on this rank, to be averaged with a later call's."""
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            device = next(self.module.parameters()).device
            args, kwargs = _internal.map_leaves((args, kwargs), lambda x: x.to(device) if isinstance(x, Tensor) else x)
        result = self.module(*args, **kwargs)
        if self.require_backward_grad_sync and lg.is_grad_enabled() and joined(type(self).__name__).size > 1:
            if _internal.is_recording():
                raise RuntimeError(
                    "DistributedDataParallel: gradients travel through the host, which jit cannot record: "
                    "jit the forward method of the module inside"
                )
            outputs = _tensors_in(result)
            if not outputs:
                raise TypeError(
                    "DistributedDataParallel: return tensors, or tuples, lists, dicts or dataclasses of them"
                )
            for output in outputs:
                _internal.after_backward_through(output, self._average)
        return result

    def _average(self) -> None:
        world = joined(type(self).__name__)
        world.average_gradients(self.module.parameters())
        if self.broadcast_buffers:
            world._broadcast(list(self.module.buffers()))


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    return [tensor for item in value for tensor in _tensors_in(item)] if isinstance(value, tuple | list) else []


__getattr__ = _internal.lookup(__name__)


def __dir__() -> list[str]:
    return __all__
