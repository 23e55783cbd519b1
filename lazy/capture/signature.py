"""The nested arguments and results of a function under `jit`, and what about them a replay needs to be the same."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from functools import partial
from itertools import repeat
from typing import Any

from lazygrad.capture.classes import attributes_of, describe_class
from lazygrad.capture.guards import is_plain
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.nested import fold, with_items


def _items(container: Any) -> list[Any]:
    return [item for pair in container.items() for item in pair] if isinstance(container, dict) else list(container)


class Passed:
    """A copy of a call's arguments, in which tensors have stand-ins."""

    def __init__(self, arguments: Any, stand_ins: list[tuple[Tensor, Tensor]]) -> None:
        copies: dict[int, tuple[Any, Any]] = {}  # each container with its copy, by its id
        by_id = {id(real): stand_in for real, stand_in in stand_ins}

        def copy_once(container: Any, items: list[Any]) -> Any:
            return copies.setdefault(id(container), (container, with_items(container, items)))[1]

        self.value = fold(arguments, lambda value: by_id.get(id(value), value), copy_once)
        self._originals = {id(each): original for original, each in (*stand_ins, *copies.values())}
        self._containers = [(original, each, _items(each)) for original, each in copies.values()]

    def write_back(self) -> bool:
        """Do to the caller's lists and dicts what the function did to their copies. False if that is nothing."""
        changed = False
        for original, each, before in self._containers:
            now = _items(each)
            if list(map(id, now)) != list(map(id, before)):
                changed = True
                items = [self._originals.get(id(item), item) for item in now]
                original.clear()
                if isinstance(original, dict):
                    for key, item in zip(items[::2], items[1::2], strict=True):
                        original[key] = item
                else:
                    original.extend(items)
        return changed


class _Same:
    """Stands for one very object in a signature."""

    def __init__(self, value: object) -> None:
        self._id = id(value)
        self._value = weakref.ref(value) if type(value).__weakrefoffset__ else repeat(value).__next__

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value() is other._value() is not None


def is_trainable(tensor: Tensor) -> bool:
    """Such an argument is treated as if the function had closed over it, since gradients must find it."""
    return tensor._grad_fn is not None and tensor.is_leaf


def signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """What a replay needs to be the same. The tensors that may differ are added to `tensors`, which starts empty."""
    if type(value) is tuple and len(value) == 1 and isinstance(value[0], Tensor):  # the usual call, made quickly
        return tuple, (), (_leaf_signature(tensors, {}, value[0]),)
    return fold(value, partial(_leaf_signature, tensors, {}), _container_signature)


def _container_signature(container: Any, items: list[Hashable]) -> Hashable:
    keys = tuple(container) if isinstance(container, dict) else ()
    kind: type = type(container)
    if kind in (tuple, list, dict):
        return kind, keys, tuple(items)
    # A subclass may have attributes besides its items.
    own = [(name, value) for name, value in getattr(container, "__dict__", {}).items() if name not in keys]
    return kind, keys, tuple(items), tuple([(name, _exactly(value)) for name, value in own])


def _exactly(value: Any) -> Hashable:
    """An attribute's value. The guards cover what is inside one that stands for itself."""
    if type(value) is tuple:
        return tuple(map(_exactly, value))
    if isinstance(value, Tensor) or not has_value_equality(value):
        return _Same(value)
    return _typed(value)


def _typed(value: Any) -> tuple[Any, ...]:
    """This tells 1 from 1.0, and 0.0 from -0.0."""
    return type(value), value.hex() if isinstance(value, float) else value


def has_value_equality(value: Any) -> bool:
    return isinstance(value, Hashable) and (is_plain(value) or type(value).__eq__ is not object.__eq__)


def _leaf_signature(tensors: list[Tensor], places: dict[int, int], value: Any) -> Hashable:
    """`places` says where each of `tensors` is, by its id."""
    if isinstance(value, Tensor):
        if is_trainable(value):
            return _Same(value)
        if id(value) in places:
            return places[id(value)]
        places[id(value)] = len(tensors)
        tensors.append(value)
        attributes = tuple([(name, _exactly(each)) for name, each in vars(value).items()]) if vars(value) else ()
        kind: type = type(value)
        return kind, value._shape, value._dtype, id(value._cell.device), value.requires_grad, attributes
    if is_plain(value):
        return _typed(value)
    if has_value_equality(value):
        # Equal objects share a recording, whose guards are on the first. So what `==` overlooks must be in here.
        own = attributes_of(value).values() if describe_class(type(value)).users else ()
        return _typed(value), *map(_exactly, own)
    if isinstance(value, Hashable) or hasattr(value, "__dict__") or hasattr(value, "__slots__"):
        return _Same(value)  # the guards cover its attributes
    raise TypeError(
        f"jit: cannot tell whether an argument of type {type(value).__name__} has changed since the recording: "
        "pass a tensor, or a hashable value"
    )
