"""How a guard reads each kind of value."""

from __future__ import annotations

import gc
import operator
import random
import weakref
import zlib
from collections.abc import Collection, Iterable
from contextvars import ContextVar
from types import CellType
from typing import Any

import numpy as np

from lazygrad.tensor.core import Tensor
from lazygrad.tensor.nested import leaves

MAX_ARRAY_BYTES = 1 << 20  # of a larger array, a checksum is kept instead of a copy
MAX_CACHED = 64  # a larger cache is taken to hold only what its function computes

MISSING = object()


def cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def item_of(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return MISSING


def context_value(variable: ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return MISSING


def cached_objects(function: Any) -> tuple[Any, ...]:
    """The results in a `functools.lru_cache` that can change. Only the collector is told of them."""
    if function.cache_info().currsize > MAX_CACHED:
        return ()
    found = [each for each in gc.get_referents(function) if each is not vars(function)]
    if function.cache_info().maxsize is None:
        found = [value for each in found if type(each) is dict for value in each.values()]
    return tuple(sorted([each for each in found if _can_change(each)], key=id))


def _can_change(value: Any) -> bool:
    return type(value).__hash__ is None or (bool(type(value).__dictoffset__) and not callable(value))


def any_can_change(values: Iterable[Any]) -> bool:
    """Among `values`, and in the tuples there."""
    waiting = list(values)
    while waiting:
        if any(map(_can_change, dict(zip(map(type, waiting), waiting, strict=True)).values())):  # one of each class
            return True
        waiting = [part for each in waiting if isinstance(each, (tuple, frozenset)) for part in each]
    return False


def has_cached(function: Any, objects: tuple[Any, ...]) -> bool:
    return has_entries(cached_objects(function), objects)


def has_entries(container: Collection[Any], entries: tuple[Any, ...]) -> bool:
    return len(container) == len(entries) and all(map(operator.is_, container, entries))


def bytes_compared(value: Any) -> int:
    """None of a large file that is mapped for reading: nothing here can write it, and it may be larger than memory."""
    nbytes = np.asarray(value).nbytes
    is_read_only_file = isinstance(value, np.memmap) and value.mode == "r" and value.filename is not None
    return 0 if is_read_only_file and nbytes > MAX_ARRAY_BYTES else nbytes


def array_state(value: Any) -> tuple[Any, ...]:
    array = np.asarray(value)
    if array.nbytes <= MAX_ARRAY_BYTES or array.dtype.hasobject:
        return array.shape, array.dtype.str, array.tobytes()
    if not bytes_compared(value):
        return array.shape, array.dtype.str
    return array.shape, array.dtype.str, zlib.crc32(array.ravel().view(np.uint8).data)


def tensor_state(reference: weakref.ref[Tensor]) -> tuple[Any, ...] | None:
    tensor = reference()
    if tensor is None:
        return None
    grad_fn = tensor._history()
    if grad_fn is None:
        return tensor._cell, tensor._views, None, ()
    return tensor._cell, tensor._views, grad_fn, tuple((grad_fn.hooks or {}).values())


def random_state(source: Any) -> object:
    if isinstance(source, random.Random):
        return object() if isinstance(source, random.SystemRandom) else hash(source.getstate()[1])
    state = source.get_state(legacy=False) if isinstance(source, np.random.RandomState) else source.bit_generator.state
    parts = leaves(state)
    return tuple([part.tobytes() if isinstance(part, np.ndarray) else part for part in parts])
