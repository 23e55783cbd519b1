"""Takes a call's arguments or results apart, into a structure and its leaves, and puts them together again.

Besides tuples, lists and dicts it opens transformers' batches and caches. `generate` makes a new cache at each call,
and this way one recording serves them all.
"""

from __future__ import annotations

from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch

from lazygrad import Tensor

_PLAIN = frozenset((int, bool, str, type(None), torch.dtype, torch.device, torch.Size))
_LEAF, _AGAIN, _VALUE, _CONTAINER = range(4)

Structure = tuple[Any, ...]


def is_holder(value: object) -> bool:
    """Whether it is opened although it is no tuple, list or dict."""
    kind: Any = type(value)
    return _is_holder_class(kind)


@lru_cache(1024)
def _is_holder_class(kind: Any) -> bool:
    return issubclass(kind, UserDict) or any(base.__module__ == "transformers.cache_utils" for base in kind.__mro__)


@lru_cache(1024)
def _is_opened(kind: Any) -> bool:
    return issubclass(kind, (tuple, list, dict)) or _is_holder_class(kind)


def _parts(container: Any) -> tuple[tuple[Hashable, ...], list[Any], dict[str, Any]]:
    """Its keys, its items and its attributes."""
    attributes = getattr(container, "__dict__", {})
    if isinstance(container, defaultdict):
        attributes = {**attributes, "default_factory": container.default_factory}
    if isinstance(container, dict):
        return tuple(container), list(container.values()), attributes
    return (), list(container) if isinstance(container, (tuple, list)) else [], attributes


def _fill(container: Any, keys: Sequence[Hashable], items: Sequence[Any], attributes: dict[str, Any]) -> None:
    """A subclass's own methods may do more than store, or refuse, so they are not called."""
    if isinstance(container, dict):
        base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, item in zip(keys, items, strict=True):
            base.__setitem__(container, key, item)
    elif isinstance(container, list):
        list.__setitem__(container, slice(None), items)
    if isinstance(container, defaultdict):
        container.default_factory = attributes.pop("default_factory")
    if hasattr(container, "__dict__"):
        vars(container).clear()
        vars(container).update(attributes)


class Walk:
    """Numbers the containers and the leaves that it meets, so that one which comes twice stays one."""

    def __init__(self, known: Sequence[Any] = ()) -> None:
        self.met = list(known)
        self.leaves: list[Any] = []
        self._places = {id(each): place for place, each in enumerate(known)}

    def apart(self, value: Any) -> Structure:
        kind: Any = type(value)
        if kind in _PLAIN:
            return _VALUE, kind, value
        if kind is float:
            return _VALUE, kind, value.hex()  # which tells -0.0 from 0.0, and equals itself for NaN
        if id(value) in self._places:
            return _AGAIN, self._places[id(value)]
        if isinstance(value, Tensor):  # our `jit` has its own rules for one that comes twice
            self.met.append(value)
        elif not isinstance(value, tuple):  # equal tuples may or may not be one object
            self._places[id(value)] = len(self.met)
            self.met.append(value)
        if not _is_opened(kind):
            self.leaves.append(value)
            return (_LEAF,)
        keys, items, attributes = _parts(value)
        inside = tuple(map(self.apart, (*items, *attributes.values())))
        return _CONTAINER, kind, keys, tuple(attributes), inside


def together(structure: Structure, leaves: Iterator[Any], made: list[Any]) -> Any:
    """`made` starts as what the walk knew, and ends with a counterpart of all that it met."""
    tag = structure[0]
    if tag == _VALUE:
        return float.fromhex(structure[2]) if structure[1] is float else structure[2]
    if tag == _AGAIN:
        return made[structure[1]]
    if tag == _LEAF:
        made.append(next(leaves))
        return made[-1]
    _, kind, keys, names, inside = structure
    if not issubclass(kind, tuple):
        container = kind.__new__(kind)
        made.append(container)
    parts = [together(each, leaves, made) for each in inside]
    items, values = parts[: len(parts) - len(names)], parts[len(parts) - len(names) :]
    if issubclass(kind, tuple):
        container = kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    _fill(container, keys, items, dict(zip(names, values, strict=True)))
    return container


def write_back(copies: Sequence[Any], originals: Sequence[Any]) -> None:
    """Give each container among `originals` what its copy holds now."""
    by_id = {id(copy): original for copy, original in zip(copies, originals, strict=True)}

    def original_of(value: Any) -> Any:
        return tuple(map(original_of, value)) if type(value) is tuple else by_id.get(id(value), value)

    for copy, original in zip(copies, originals, strict=True):
        if isinstance(copy, (list, dict)) or is_holder(copy):
            keys, items, attributes = _parts(copy)
            _fill(original, keys, list(map(original_of, items)), {k: original_of(x) for k, x in attributes.items()})
