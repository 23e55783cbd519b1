"""Turns functions on our tensors into PyTorch's kernels.

A function is written once, with the arguments of an ATen op, and serves that op's in-place and `out=` forms too.
It raises NotImplementedError to leave a call to the CPU.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn._torch import layouts, memory
from lazygrad.nn._torch.fallback import Op, inputs_of, need_scalar, on_cpu, outs_of, resize
from lazygrad.nn._torch.generators import our_generator
from lazygrad.nn._torch.layouts import Sizes
from lazygrad.nn._torch.memory import NAME, THEIR_DTYPES, holding, our_dtype, read
from lazygrad.nn._torch.transfer import copy, downloaded, uploaded

Function = Callable[..., Any]
Given = TypeVar("Given", bound=Function)
# The strides of a result, from its shape and the op's arguments. None is row-major.
Layout = Callable[[Sizes, Sequence[Any]], Sizes | None]

aten = torch.ops.aten
KERNELS: dict[Op, Function] = {}
FUNCTIONS: dict[str, Function] = {}  # by the op's name
FOR_COMPLEX: dict[Op, Function] = {}  # tried before the CPU, on PyTorch's tensors. One may give NotImplemented

_PLAIN = frozenset((int, float, bool, str, type(None), torch.device, torch.layout, torch.memory_format))
_TheirTensor = torch.Tensor


def ours(value: Any) -> Any:
    """An argument of PyTorch's as one for us."""
    if isinstance(value, _TheirTensor):
        try:
            held = value.untyped_storage().memory
        except AttributeError:
            need_scalar(value)
            return uploaded(value)
        return read(held, value)
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return tuple([item if type(item) is int else ours(item) for item in value])
    if kind is torch.dtype:
        return our_dtype(value)
    if kind is complex:
        raise NotImplementedError("lazygrad has no complex numbers")
    return our_generator(value) if isinstance(value, torch.Generator) else value


def theirs(result: Any, layout: Layout | None = None, args: Sequence[Any] = ()) -> Any:
    """A result of ours as one for PyTorch. It is a clone, since our function may have returned a view."""
    if isinstance(result, Tensor):
        return holding(result.clone(), layout and layout(tuple(result.shape), args))
    if isinstance(result, (tuple, list)):
        return tuple([theirs(each, layout, args) for each in result])
    return result


def elementwise(shape: Sizes, args: Sequence[Any]) -> Sizes | None:
    for value in args:
        # Even a contiguous operand may order the axes that it lacks, by the strides of those of size 1.
        if isinstance(value, _TheirTensor) and (not value.is_contiguous() or (value.ndim > 2 and value.shape != shape)):
            operands = [(tuple(each.shape), each.stride()) for each in args if isinstance(each, _TheirTensor)]
            return layouts.following(shape, tuple(operands))
    return None


def like_first(shape: Sizes, args: Sequence[Any]) -> Sizes | None:
    return elementwise(shape, args[:1]) if shape == args[0].shape else None


def like_images(shape: Sizes, args: Sequence[Any]) -> Sizes | None:
    """Channels stay last if an operand has them so."""
    for value in args[:2]:
        is_image = isinstance(value, _TheirTensor) and value.ndim == len(shape) >= 4
        if is_image and not value.is_contiguous() and value.stride() == layouts.channels_last(value.shape):
            return layouts.channels_last(shape)
    return None


def call(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs:
        return function(*map(ours, args), **{name: ours(value) for name, value in kwargs.items()})
    return function(*map(ours, args))


def store(name: str, target: torch.Tensor, result: Tensor) -> None:
    """Write an op's result, with the checks that PyTorch makes."""
    if target.shape != result.shape:
        have, room = tuple(result.shape), tuple(target.shape)
        raise RuntimeError(f"{name}: a result of shape {have} does not fit a tensor of shape {room}")
    dtype = THEIR_DTYPES[result.dtype]
    if dtype is not target.dtype and not torch.can_cast(dtype, target.dtype):
        raise RuntimeError(f"{name}: result type {dtype} can't be cast to the desired output type {target.dtype}")
    if not hasattr(target.untyped_storage(), "memory"):
        raise RuntimeError(f"{name}: cannot write a result on {NAME}:0 to a tensor on {target.device}: use to()")
    try:
        memory.write(target, result)
    except NotImplementedError:
        copy(target, downloaded(result))


def _functional(op: Op, function: Function, layout: Layout | None) -> Function:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            result = call(function, args, kwargs)
        except NotImplementedError:
            result = FOR_COMPLEX[op](*args, **kwargs) if op in FOR_COMPLEX else NotImplemented
            return on_cpu(op, args, kwargs) if result is NotImplemented else result
        return theirs(result, layout, args)

    return kernel


def _in_place(op: Op, function: Function) -> Function:
    name = op._schema.name

    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            result = call(function, args, kwargs)
        except NotImplementedError:
            return on_cpu(op, args, kwargs)
        store(name, args[0], result)
        return args[0]

    return kernel


def _with_out(op: Op, function: Function, layout: Layout | None) -> Function:
    name, outs = op._schema.name, outs_of(op)
    takes_dtype = any(argument.name == "dtype" for argument in op._schema.arguments)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        options = {key: value for key, value in kwargs.items() if key not in outs}
        targets = tuple([kwargs[key] for key in outs])
        if takes_dtype and options.get("dtype") is None:
            options["dtype"] = targets[0].dtype
        try:
            results = call(function, args, options)
        except NotImplementedError:
            return on_cpu(op, args, kwargs)
        for target, result in zip(targets, results if len(outs) > 1 else [results], strict=True):
            shape = tuple(result.shape)
            store(name, resize(target, shape, (layout and layout(shape, args)) or layouts.row_major(shape)), result)
        return targets if len(outs) > 1 else targets[0]

    return kernel


def overloads(name: str) -> Iterator[Op]:
    """Those of an op that need a kernel. The others PyTorch turns into other ops first."""
    packet = getattr(aten, name, None)
    for op in [getattr(packet, each) for each in packet.overloads()] if packet else ():
        is_dispatched = torch._C._dispatch_has_kernel(op.name())
        if is_dispatched and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            yield op


def named(name: str) -> Op:
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def implement(names: str, function: Function, layout: Layout | None = None) -> None:
    """Serve ops with `function`. "add" names all overloads, and "max.dim" those with the arguments of that one."""
    for name in names.split():
        base = name.partition(".")[0]
        FUNCTIONS[name] = function
        for op in (*overloads(base), *overloads(f"{base}_")):
            if base != name and inputs_of(op) != inputs_of(named(name)):
                continue
            if outs_of(op):
                KERNELS[op] = _with_out(op, function, layout)
            elif op._schema.name.endswith("_") and not op._schema.name.endswith("__"):
                KERNELS[op] = _in_place(op, function)
            else:
                KERNELS[op] = _functional(op, function, layout)


def implements(names: str, layout: Layout | None = None) -> Callable[[Given], Given]:
    def decorate(function: Given) -> Given:
        implement(names, function, layout)
        return function

    return decorate


def kernel(names: str) -> Callable[[Given], Given]:
    """For a function that takes PyTorch's own tensors, and serves exactly these overloads."""

    def decorate(function: Given) -> Given:
        KERNELS.update(dict.fromkeys(map(named, names.split()), function))
        return function

    return decorate


def gradients(function: Function, gradient: Tensor, inputs: Sequence[Any], wanted: Sequence[bool]) -> tuple[Any, ...]:
    """A backward op, from our own gradient of the forward one. The forward result is never computed."""
    with lg.enable_grad():
        leaves = [x.clone().requires_grad_() if want else x for x, want in zip(inputs, wanted, strict=True)]
        targets = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
        found = iter(lg.autograd.grad(function(*leaves), targets, gradient, materialize_grads=True) if targets else ())
    return tuple([next(found) if want else None for want in wanted])


def serve_whole(name: str, function: Function) -> None:
    """Serve an op that PyTorch would otherwise turn into others. It must have a backward op of its own."""
    KERNELS[named(name)] = _functional(named(name), function, None)
