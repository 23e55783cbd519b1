"""Finds the Python state that a function can reach, and puts a guard on each value in it.

It starts from the function's arguments, closure and globals, and follows what `uses.py` says that the code takes from
them, into methods and other functions too. A value that is used whole may be asked for any loose attribute.
"""

from __future__ import annotations

import array
import builtins
import gc
import io
import operator
import os
import random
import sys
import warnings
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, cached_property, partial, partialmethod
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from lazygrad.capture.classes import (
    attributes_of,
    describe_class,
    has_attributes,
    members_of,
    offered_names,
)
from lazygrad.capture.guards import Guards, is_plain, is_plain_class
from lazygrad.capture.packages import (
    Author,
    author_of_function,
    author_of_module,
    imported_names,
    is_our_wrapper,
    is_users_function,
)
from lazygrad.capture.readers import (
    MISSING,
    any_can_change,
    array_state,
    bytes_compared,
    cached_objects,
    cell_contents,
    context_value,
    has_cached,
    has_entries,
    item_of,
    random_state,
    tensor_state,
)
from lazygrad.capture.signature import is_trainable
from lazygrad.capture.uses import ANY_ATTRIBUTE, ANY_DATA, Use, uses_of
from lazygrad.runtime.cell import Cell
from lazygrad.runtime.changes import ReportingDict
from lazygrad.tensor import frontend
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.nested import fold

MAX_ENTRIES = 4096  # the entries of a longer container are compared, but what they hold is not
SLOW_BYTES = 16 << 20  # of an array, whose checksum then takes several milliseconds
MAX_NAMED = 64  # more numbers or strings than this in one container share one guard

_WHOLE = Use(whole=True)
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, bytearray)
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
_CACHED_FUNCTION = type(cache(len))


def _is_bare(kind: type) -> bool:
    """Whether its instances lead nowhere. A user's IntEnum may have methods."""
    return is_plain_class(kind) and not describe_class(kind).users


def _all_bare(values: Any) -> bool:
    return all(map(_is_bare, set(map(type, values))))


def _is_table(container: dict[Any, Any] | list[Any]) -> bool:
    return len(container) > MAX_NAMED and _all_bare(container.values() if isinstance(container, dict) else container)


class _Whole(NamedTuple):
    """An object that may be asked for loose attributes, with those that it has and those that were followed."""

    path: str
    value: Any
    data: set[str]
    methods: set[str]
    asked: set[str]


def _warn_if_slow_to_compare(path: str, value: Any) -> None:
    if (nbytes := bytes_compared(value)) > SLOW_BYTES:
        warnings.warn(
            f"jit must read all {nbytes >> 20:,} MiB of {path} at each call, to see whether it has changed. "
            "Keep that array out of the function's reach, or make it a tensor",
            stacklevel=1,
        )


def _warn_if_entries_can_change(path: str, container: Any) -> None:
    if any_can_change([*container, *container.values()] if isinstance(container, dict) else container):
        warnings.warn(
            f"jit does not look inside the {len(container):,} entries of {path}, so it will miss a change within one. "
            "Keep that container out of the function's reach, and pass the entries that it needs",
            stacklevel=1,
        )


class Reach:
    """One search. Use it before the function runs, so that the guards also show what the function changes."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()  # of the tensors that it found
        self._todo: deque[tuple[str, Any, Use]] = deque()
        self._seen: dict[tuple[Any, ...], Any] = {}  # it keeps each value, so that no id is used again
        self._loose: set[str] = set()
        self._optional: set[str] = set()
        self._whole: dict[int, _Whole] = {}
        self._foreign: list[tuple[str, Any]] = []  # the objects of another library that only it can guard
        # The function may put one object in the place of another of its class for a while, as a `with` block does.
        self._uses_by_class: defaultdict[type, set[Use]] = defaultdict(set)

    def has_seen(self, value: object) -> bool:
        return id(value) in self._whole

    def has_entry(self, holder: object, key: object) -> bool:
        return (id(holder), "entry", key) in self._seen

    def search(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], others: Sequence[Any]) -> None:
        """`others` are objects that the function is known to use, by a way that cannot be followed."""
        name = getattr(function, "__name__", type(function).__name__)
        given = [("an argument", value) for value in args] + list(kwargs.items())
        # The signature covers plain arguments, tensors, and the containers that hold them.
        for path, value in given:
            if isinstance(value, (Tensor, tuple, list, dict)):
                fold(value, partial(self._in_argument, path), partial(self._copied_argument, path))
            else:
                self.guards.add_alive(path, value)
        known = [MISSING if isinstance(value, (Tensor, tuple, list, dict)) else value for _, value in given]
        self._call(name, function, known[: len(args)], dict(zip(kwargs, known[len(args) :], strict=True)))
        for other in others:
            self._visit(type(other).__name__, other)
        is_growing = True
        while is_growing:
            while self._todo:
                self._follow(*self._todo.popleft())
            asked = [self._loose_attributes(whole) for whole in list(self._whole.values())]
            is_growing = any(asked) or bool(self._todo)
        for path, read in frontend.current.guards(self._foreign) if frontend.current else ():
            self.guards.add_computed(path, read, read())

    def _in_argument(self, path: str, leaf: Any) -> None:
        if not isinstance(leaf, Tensor) or is_trainable(leaf):
            self.guards.add_alive(path, leaf)
            self._visit(f"a part of {path}", leaf)
        else:
            self._copied_argument(path, leaf, [])

    def _copied_argument(self, path: str, value: Any, _items: list[None]) -> None:
        """The function gets a copy of a container or a tensor, with the same class and attributes."""
        if describe_class(type(value)).users:
            self._visit(type(value).__name__, type(value))  # for its methods
        for name, attribute in attributes_of(value).items():
            if not (isinstance(value, dict) and name in value):
                self._visit(f"{path}.{name}", attribute)

    def _is_new(self, value: Any, *key: Any) -> bool:
        is_new = (id(value), *key) not in self._seen
        self._seen[id(value), *key] = value
        return is_new

    def _visit(self, path: str, value: Any, use: Use = _WHOLE) -> None:
        if value is MISSING or _is_bare(type(value)):
            self._loose |= use.names()  # the function may put something else there first
        elif self._is_new(value, "use", use):
            self._todo.append((path, value, use))

    def _entry(self, path: str, holder: Mapping[Any, Any], key: Any, owner: Any = None) -> Any:
        """Guard on an entry of a dict, and give it."""
        read = partial(holder.get, key, MISSING)
        if self._is_new(holder if owner is None else owner, "entry", key):
            self.guards.add(path, read, holder if type(holder) is ReportingDict else None, holder)
        return read()

    def _follow(self, path: str, value: Any, use: Use) -> None:
        kind = type(value)  # `isinstance` would ask the object, and could run its code
        if kind in weakref.ProxyTypes:
            with suppress(ReferenceError):
                self._visit(path, value.__getattribute__.__self__, use)
            return
        if issubclass(kind, Tensor) and self._is_new(value, "tensor"):
            self._tensor(path, value)
        elif frontend.current and issubclass(kind, frontend.current.stateful) and self._is_new(value, "foreign"):
            self._foreign.append((path, value))
            for hook in frontend.current.hooks(value):
                self._visit(f"a hook of {path}", hook)
        for name, inner in use.attributes.items():
            self._attribute(path, value, name, inner)
        for key, inner in use.items.items():
            self._subscript(path, value, key, inner)
        if use.attributes and not issubclass(kind, (Tensor, ModuleType, type, FunctionType)):
            self._uses_by_class[kind].add(use)
        is_whole = use.whole or (use.loops and kind not in (list, tuple))
        for each in () if is_whole else use.loops:
            self._container(path, value, each)
        if is_whole and self._is_new(value, "whole"):
            self._follow_whole(path, value)

    # Functions

    def _call(self, path: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Follow a function whose first arguments are known, unless they are `MISSING`."""
        kind = type(function)
        if kind is MethodType:
            self._call(path, function.__func__, [function.__self__, *args], kwargs)
        elif is_users_function(function):
            self._code(path, function, args, kwargs)
        elif is_our_wrapper(function):
            self._call(path, function.__wrapped__, args, kwargs)  # as under `no_grad()` or another `jit`
        else:
            for name, value in ((path, function), *[("an argument", value) for value in args], *kwargs.items()):
                self._visit(name, value)

    def _code(self, path: str, function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        code = function.__code__
        uses, names = uses_of(code), code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        bound = dict(zip(names[: code.co_argcount], args, strict=False))
        bound |= {name: value for name, value in kwargs.items() if name in names}
        for value in (*args[code.co_argcount :], *[value for name, value in kwargs.items() if name not in names]):
            self._visit("an argument", value)
        for name, use in uses.variables.items():
            if name not in code.co_freevars:
                is_self = name == "self" and "." in path
                self._visit(path.rpartition(".")[0] if is_self else name, bound.get(name, MISSING), use)
        if not self._is_new(function, "code"):
            return
        self._loose |= uses.loose
        self._optional |= uses.optional
        self.guards.add(f"the code of {path}", partial(getattr, function, "__code__"))  # notebooks reload it in place
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != "__class__":
                self._visit(name, self.guards.add(name, partial(cell_contents, cell)), uses.variables.get(name, _WHOLE))
        for name, use in uses.globals.items():
            is_builtin = name not in function.__globals__ and hasattr(builtins, name)
            self._visit(name, MISSING if is_builtin else self._entry(name, function.__globals__, name), use)
        for name in uses.imports:
            for module in imported_names(name, function.__globals__.get("__package__") or ""):
                self._visit(module, self._entry(module, sys.modules, module))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._visit(f"{path}.{name}", self.guards.add(f"{path}.{name}", partial(getattr, function, name)))

    def _unread_function(self, path: str, function: FunctionType) -> None:
        """Follow what it may wrap."""
        self._visit(path, vars(function).get("__wrapped__"))
        if function is os.getenv:
            self._visit("os.environ", os.environ)
        if author_of_function(function) is not Author.LAZYGRAD:
            for cell in function.__closure__ or ():
                self._visit(path, cell_contents(cell))

    def _cached_function(self, path: str, function: Any) -> None:
        """A small cache is how a program often keeps its one object of settings."""
        self._visit(path, function.__wrapped__)
        held = cached_objects(function)
        self.guards.add(f"the cache of {path}", partial(has_cached, function, held))
        for each in held:
            self._visit(f"{path}()", each)

    # Attributes

    def _attribute(self, path: str, value: Any, name: str, use: Use) -> None:
        kind, inner_path = type(value), f"{path}.{name}"
        is_class, own = issubclass(kind, type), attributes_of(value)
        if issubclass(kind, ModuleType) and author_of_module(value) in (Author.LAZYGRAD, Author.STANDARD):
            self._visit(inner_path, own.get(name, MISSING), use)
            return
        if name == "__len__" and (kind in _CONTAINERS or (kind is np.ndarray and value.ndim)):
            self.guards.add(f"the length of {path}", value.__len__)
            return
        cls = value if is_class else kind
        described = describe_class(cls)
        if name in described.getters:
            self._attribute(path, value, described.getters[name], _WHOLE)
        is_own = not is_class and name in own
        # A tensor's methods cannot be replaced, and a guard for each would be the most of all.
        is_tensors = issubclass(kind, Tensor) and hasattr(kind, name)
        if is_own or (has_attributes(kind) and not is_class and not is_tensors):
            self._visit(inner_path, self._entry(inner_path, own, name), use if is_own else Use())
        is_found = self._class_attribute(inner_path, MISSING if is_class else value, cls, name, use) or is_own
        if not is_found:
            self._loose |= use.names()
            if is_class and describe_class(kind).users:
                self._loose.add(name)  # its metaclass may have it
        if described.followed or not (is_found or described.guards_itself):
            self._visit(path, value)  # code that is not read gets the object

    def _class_attribute(self, path: str, instance: Any, cls: type, name: str, use: Use) -> bool:
        """Follow `name` in all the bases, since a method may call the one that it overrides. False if none has it."""
        described, is_own = describe_class(cls), name in attributes_of(instance)
        found = [members_of(base, described).get(name, MISSING) for base in described.users + described.third_parties]
        members = [member for member in found if member is not MISSING and not (is_own and is_plain(member))]
        is_field = issubclass(cls, tuple) and name in getattr(cls, "_fields", ())
        # A base may also get it later, unless it is hidden by the instance's, or is one of a module's members.
        if not is_field and (members or not (is_own or described.followed)):
            for base in described.users:
                self._entry(f"{base.__name__}.{name}", vars(base), name, owner=base)
        for member in members:
            self._member(path, member, instance, cls, use)
        return bool(members)

    def _member(self, path: str, member: Any, instance: Any, cls: type, use: Use) -> None:
        """Follow what a class defines."""
        kind = type(member)
        if kind is MemberDescriptorType and instance is not MISSING:  # a slot
            if self._is_new(instance, "slot", member):
                self.guards.add(path, partial(getattr, instance, member.__name__, MISSING))
            self._visit(path, getattr(instance, member.__name__, MISSING), use)
            return
        if not hasattr(kind, "__get__"):
            self._visit(path, member, use)
            return
        self._loose |= use.names()  # they are taken from whatever it returns
        if kind in (staticmethod, classmethod):
            self._call(path, member.__func__, [cls] if kind is classmethod else [], {})
        elif issubclass(kind, property):
            for function in filter(None, (member.fget, member.fset)):
                self._call(path, function, [instance], {})
        else:
            self._call(path, member.func if kind is cached_property else member, [instance], {})

    def _loose_attributes(self, whole: _Whole) -> bool:
        """False if there is none that is new."""
        for use in self._uses_by_class.get(type(whole.value), ()):
            self._visit(whole.path, whole.value, use)
        wanted = self._loose & (whole.data | whole.methods) | self._optional
        if not describe_class(type(whole.value)).guards_itself:
            if ANY_ATTRIBUTE in self._loose:
                wanted |= whole.data | whole.methods
            elif ANY_DATA in self._loose:
                wanted |= whole.data
        wanted -= whole.asked
        whole.asked.update(wanted)
        for name in sorted(wanted):
            self._attribute(whole.path, whole.value, name, _WHOLE)
        return bool(wanted)

    # Values

    def _subscript(self, path: str, container: Any, key: int | str, use: Use) -> None:
        kind, inner_path = type(container), f"{path}[{key!r}]"
        if kind in (dict, ReportingDict):
            self._visit(inner_path, self._entry(inner_path, container, key), use)
        elif kind in (list, tuple):
            self._visit(inner_path, self.guards.add(inner_path, partial(item_of, container, key)), use)
        else:
            self._loose |= use.names()
            self._visit(path, container)

    def _tensor(self, path: str, tensor: Tensor) -> None:
        self.cells.add(tensor._cell)
        self.guards.add(path, partial(tensor_state, weakref.ref(tensor)), reporter=tensor._cell)
        for hook in ((tensor._grad_fn and tensor._grad_fn.hooks) or {}).values():
            self._visit(f"a hook of {path}", hook)

    def _container(self, path: str, container: Any, use: Use = _WHOLE) -> None:
        """`use` is what is done with each entry."""
        is_long = len(container) > MAX_ENTRIES
        if is_long:
            _warn_if_entries_can_change(path, container)
        if isinstance(container, (tuple, frozenset)):
            found = [] if is_long else [(f"{path}[{i}]", entry) for i, entry in enumerate(container)]
        elif type(container) is set and not container:
            found = []  # a length is quicker to read
            self.guards.add(f"the length of {path}", container.__len__)
        elif is_long or not isinstance(container, (dict, list)) or _is_table(container):
            found = []
            for part in (container.keys(), container.values()) if isinstance(container, dict) else (container,):
                self.guards.add(path, partial(has_entries, part, tuple(part)))
                if not is_long and not _all_bare(part):
                    found += [(f"an entry of {path}", entry) for entry in part]
        elif isinstance(container, dict):
            if type(container) is ReportingDict:
                self._keys(path, container)
            else:
                self.guards.add(
                    f"the keys of {path}", partial(has_entries, container, tuple(container)), holder=container
                )
            found = [(f"{path}[{key!r}]" if is_plain(key) else f"{path}[...]", key) for key in container]
            found += [(inner, self._entry(inner, container, key)) for inner, key in found]
        else:
            found = [(f"{path}[{i}]", entry) for i, entry in enumerate(container)]
            self.guards.add(f"the length of {path}", container.__len__)
            for i, (inner, _) in enumerate(found):  # these are read only if the length is the same
                self.guards.add(inner, partial(operator.getitem, container, i))
        for inner, entry in found:
            self._visit(inner, entry, use)

    def _keys(self, path: str, holder: Mapping[Any, Any]) -> None:
        if type(holder) is ReportingDict:
            self.guards.add(path, partial(tuple, holder), reporter=holder)
        else:
            self.guards.add(f"the length of {path}", holder.__len__, holder=holder)

    def _follow_whole(self, path: str, value: Any) -> None:
        kind = type(value)
        described = describe_class(kind)
        if issubclass(kind, _CONTAINERS):
            self._container(path, value)
            if issubclass(kind, defaultdict):
                self._visit(f"{path}.default_factory", value.default_factory)
        elif issubclass(kind, (np.ndarray, array.array)):
            self.guards.add_computed(path, partial(array_state, value), array_state(value))
            _warn_if_slow_to_compare(path, value)
            if kind is np.ndarray and value.dtype == object:
                self._visit(path, tuple(value.flat))
        elif issubclass(kind, (random.Random, np.random.RandomState, np.random.Generator)):
            self.guards.add_computed(f"the random state of {path}", partial(random_state, value), random_state(value))
        elif issubclass(kind, Iterator) and not issubclass(kind, io.IOBase) and not described.users:
            self.guards.add_computed(f"the position of {path}", object, None)  # it cannot be read, so it never holds
        elif issubclass(kind, (operator.attrgetter, operator.methodcaller)) or value is getattr or value is vars:
            self._loose.add(ANY_ATTRIBUTE)
        elif issubclass(kind, weakref.ref):
            self._visit(f"{path}()", value())
        elif kind is ContextVar:
            self._visit(f"{path}.get()", self.guards.add(f"the value of {path}", partial(context_value, value)))
        elif kind in _VIEWS:
            for viewed in gc.get_referents(value):
                self._visit(path, viewed)
        elif kind is _CACHED_FUNCTION:
            self._cached_function(path, value)
        elif kind is partialmethod:
            self._call(path, value.func, [MISSING, *value.args], value.keywords)
        elif issubclass(kind, partial):
            self._call(path, value.func, value.args, value.keywords)
        elif kind is MethodType or is_users_function(value):
            self._call(path, value, [], {})
        elif kind is FunctionType:
            self._unread_function(path, value)
            return
        elif kind in (BuiltinMethodType, MethodWrapperType):
            self._visit(path.rpartition(".")[0] or path, value.__self__)
            return
        elif issubclass(kind, type) and described.users:
            self._visit(kind.__name__, kind)  # its metaclass
        elif issubclass(kind, ModuleType) and author_of_module(value) is not Author.USER:
            return
        if described.third_parties or kind is OrderedDict:  # all its attributes are about to get guards
            holders: list[Any] = [attributes_of(value), *attributes_of(value).values()]
            for holder in holders:
                if type(holder) in (dict, OrderedDict) and len(holder) <= MAX_ENTRIES:
                    self.guards.dicts.add(holder)
        sure, data, methods = offered_names(value)
        self._whole[id(value)] = _Whole(path, value, data, methods, sure)
        for name in sorted(sure):
            self._attribute(path, value, name, _WHOLE)
        if has_attributes(kind) and not issubclass(kind, (type, FunctionType)) and not described.guards_itself:
            self._keys(f"{path}.__dict__", attributes_of(value))
