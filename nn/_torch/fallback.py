"""Ops that have no kernel of ours: PyTorch's decomposition if there is one, and otherwise the CPU."""

from __future__ import annotations

import functools
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_map

from lazygrad import _internal
from lazygrad.nn._torch.memory import DEVICE, NAME, is_ours
from lazygrad.nn._torch.transfer import to_cpu

Op = Any  # one overload of an ATen op

warned: set[str] = set()


class _Underway(threading.local):
    """The ops that are being decomposed. Some decompositions end in the very op that they began with."""

    def __init__(self) -> None:
        self.names: set[str] = set()


_underway = _Underway()


def name_of(op: Op) -> str:
    return op._schema.name.removesuffix("_")


def need_scalar(tensor: torch.Tensor) -> None:
    """As on CUDA, a tensor from elsewhere may take part in an op only if it is one number on the CPU."""
    if tensor.ndim or not tensor.is_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {DEVICE} and {tensor.device}")


def inputs_of(op: Op) -> list[str]:
    """The types of its arguments, which are the same for its in-place and `out=` forms."""
    return [str(argument.type) for argument in op._schema.arguments if not argument.is_out]


def outs_of(op: Op) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def resize(out: torch.Tensor, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    """An `out=` of the wrong shape takes that of the result."""
    return out if out.shape == shape else out.resize_(shape).as_strided_(shape, strides)


def _write_result(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"result type {result.dtype} can't be cast to the desired output type {out.dtype}")
    return resize(out, result.shape, torch.empty_like(result, device="meta").stride()).copy_(result)


@functools.cache
def _decomposition(op: Op) -> Callable[..., Any] | None:
    """For an `out=` form, that of the plain one. Some of their own write to a copy when they widen 16-bit floats."""
    if not outs_of(op):
        return decomposition_table.get(op)
    if any(argument.is_out and str(argument.type) != "Tensor" for argument in op._schema.arguments):
        return None
    siblings = [getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads()]
    plain = [each for each in siblings if not outs_of(each) and inputs_of(each) == inputs_of(op)]
    return decomposition_table.get(plain[0]) if plain else None


def decomposed(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    name, decomposition, outs = op._schema.name, _decomposition(op), outs_of(op)
    has_generator = any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values()))
    if decomposition is None or name in _underway.names or has_generator:
        return on_cpu(op, args, kwargs)
    _underway.names.add(name)
    try:
        result = decomposition(*args, **{key: value for key, value in kwargs.items() if key not in outs})
    except NotImplementedError:
        result = NotImplemented
    finally:
        _underway.names.remove(name)
    if result is NotImplemented:
        return on_cpu(op, args, kwargs)
    if len(outs) > 1:
        return tuple([_write_result(kwargs[key], each) for key, each in zip(outs, result, strict=True)])
    if outs:
        return _write_result(kwargs[outs[0]], result)
    return result if op._schema.is_mutable else _apart_from(args, result)


def _apart_from(operands: Any, result: Any) -> Any:
    """A decomposition may return an operand or a broadcast, where the op returns a tensor that can be written."""
    storages = {id(each.untyped_storage()) for each in operands if isinstance(each, torch.Tensor)}

    def own(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and (id(value.untyped_storage()) in storages or 0 in value.stride()):
            return value.clone()
        return value

    return tree_map(own, result)


def on_cpu(op: Op, args: Any, kwargs: Any) -> Any:
    schema, name = op._schema, name_of(op)
    if any(each.alias_info is not None and not each.alias_info.is_write for each in schema.returns):
        raise NotImplementedError(f"{name} makes a kind of view that the {NAME} device lacks")
    if _internal.is_recording():
        raise RuntimeError(f"{name} runs on the CPU for these operands, which jit and export_web cannot record")
    copies: dict[int, torch.Tensor] = {}  # by the id of the operand
    originals: dict[int, torch.Tensor] = {}  # by the id of the copy

    def down(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and is_ours(value):
            if id(value) not in copies:
                copies[id(value)] = torch.empty_like(value, device="cpu").copy_(to_cpu(value))
                originals[id(copies[id(value)])] = value
            return copies[id(value)]
        if isinstance(value, torch.Tensor) and (value.is_floating_point() or not value.is_cpu):
            need_scalar(value)  # indices and lengths may be on the CPU
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def up(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if value.layout is not torch.strided or value.is_quantized:
            raise NotImplementedError(f"{name}: the {NAME} device has only dense tensors")
        return originals[id(value)] if id(value) in originals else value.to(DEVICE)

    cpu_args, cpu_kwargs = tree_map(down, (args, kwargs))
    result = op(*cpu_args, **cpu_kwargs)
    given = dict(zip([each.name for each in schema.arguments], args, strict=False)) | kwargs
    for argument in schema.arguments:
        if argument.alias_info is not None and argument.alias_info.is_write:
            written = given.get(argument.name)
            for tensor in written if isinstance(written, list) else [written]:
                if id(tensor) in copies:
                    _write_result(tensor, copies[id(tensor)])
    result = tree_map(up, result)
    if name not in warned:
        warned.add(name)
        warn(f"{name} has no kernel on {NAME} for these operands, so it runs on the CPU")
    return result


def warn(message: str) -> None:
    """At the first line that is neither PyTorch's nor ours."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe())]
    inside = itertools.takewhile(lambda name: name.startswith(("torch.", "lazygrad.nn._torch")), modules)
    warnings.warn(message, stacklevel=len(list(inside)) + 1)
