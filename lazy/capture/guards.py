"""Guards: the Python values that must be as they were for a recording to be replayed. `reach.py` finds them.

Most of a model's guards are on objects that report their own changes, and are read only after such a report. The rest
are read at each call. A guard keeps no tensor or module alive.
"""

from __future__ import annotations

import itertools
import re
import sys
import weakref
from collections.abc import Callable, Collection, Iterable
from numbers import Number
from operator import call, is_
from typing import Any, NamedTuple

import numpy as np

from lazygrad.runtime import changes
from lazygrad.tensor.size import Size

Read = Callable[[], object]

_PLAIN = (Number, str, bytes, range, np.generic, type(None), Size)


def is_plain(value: object) -> bool:
    """Whether `value` cannot change, and an equal one would do as well."""
    return is_plain_class(type(value))


def is_plain_class(kind: type) -> bool:
    return issubclass(kind, _PLAIN)


class _Weak(weakref.ref[Any]):
    """Stands for an object, as against a weak reference that was itself the value."""


def is_same(kept: Any, value: Any) -> bool:
    if type(kept) is _Weak:
        return kept() is value and value is not None
    if kept is value:
        return True
    if type(kept) is not type(value):
        return False
    if type(kept) is tuple:
        return len(kept) == len(value) and all(map(is_same, kept, value))
    if isinstance(kept, (float, np.floating)):
        return float(kept).hex() == float(value).hex()  # which tells -0.0 from 0.0, and finds NaN equal to itself
    return is_plain(kept) and bool(kept == value)


class Guard(NamedTuple):
    path: str  # how the user would write the value
    read: Read
    kept: Any

    def holds(self) -> bool:
        return is_same(self.kept, self.read())

    def explanation(self) -> str:
        """The value's name, and what to do if it changes often."""
        # Users reach a module's members as attributes.
        path = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", self.path)
        if isinstance(self.kept, Number) and not isinstance(self.kept, bool) and " " not in path:
            cure = f"in a tensor, as with `{path} = lazygrad.tensor({self.kept})`, and update that with fill_ or add_"
            if ".param_groups[" in path:  # our optimizers need their settings on the host
                return f"`{path}`. Use param_groups only outside the function, or in your own optimizer keep it {cure}"
            return f"`{path}`. Keep it {cure}"
        return f"`{path}`. Move that out of the function, and pass in what it needs as tensors"


class _Dicts:
    """Dicts of which every entry has a guard. One look at them all is several times quicker than those guards are.

    Each layer of PyTorch's has twenty attributes, and a dozen of them are empty dicts for hooks.
    """

    def __init__(self) -> None:
        self._dicts: dict[int, dict[Any, Any]] = {}
        self._empty: list[dict[Any, Any]] = []
        self._views: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._entries: list[Any] = []

    def add(self, holder: dict[Any, Any]) -> None:
        if id(holder) not in self._dicts:
            self._dicts[id(holder)] = holder
            self._note(holder)

    def has(self, holder: object) -> bool:
        return id(holder) in self._dicts

    def _note(self, holder: dict[Any, Any]) -> None:
        if not holder:
            self._empty.append(holder)
        for view in (holder.keys(), holder.values()) if holder else ():
            self._views.append(view)
            self._lengths.append(len(view))
            self._entries += view

    def are_untouched(self) -> bool:
        if any(self._empty) or list(map(len, self._views)) != self._lengths:
            return False
        return all(map(is_, itertools.chain.from_iterable(self._views), self._entries))

    def look_again(self) -> None:
        """For when the guards hold although an entry is another object, as an equal number is."""
        self._empty, self._views, self._lengths, self._entries = [], [], [], []
        for holder in self._dicts.values():
            self._note(holder)


class Guards:
    def __init__(self) -> None:
        self.dicts = _Dicts()
        self._polled: list[Guard] = []
        # The same again, in a form that can be compared with no loop in Python.
        self._reads: list[Read] = []
        self._values: list[Read] = []
        self._computed: list[Guard] = []
        self._reported: dict[int, list[Guard]] = {}  # by the id of the object that reports
        self._inbox: changes.Inbox = set()
        self._lost: list[Guard] = []  # those whose object no longer exists
        self._subscribed: list[int] = []
        self._needed: list[Any] = []
        weakref.finalize(self, changes.unsubscribe, self._inbox, self._subscribed).atexit = False

    def add(self, path: str, read: Read, reporter: object = None, holder: object = None) -> Any:
        """Guard on a stored value, and give it.

        `reporter` is an object that reports each change of it, and `holder` the dict from which it is read.
        """
        value = read()
        guard = Guard(path, read, self._keep(path, value))
        if reporter is not None:
            self._reported_by(reporter).append(guard)
        elif self.dicts.has(holder):
            self._polled.append(guard)
        else:
            self._polled.append(guard)
            self._reads.append(read)
            self._values.append(guard.kept if type(guard.kept) is _Weak else itertools.repeat(value).__next__)
        return value

    def add_computed(self, path: str, read: Read, value: object) -> None:
        """Guard on a value that `read` makes anew at each call."""
        self._computed.append(Guard(path, read, self._keep(path, value)))

    def add_unchanged(self, path: str, reporters: Iterable[object]) -> None:
        """For objects that have no guard yet: any report of theirs counts as a change."""
        for reporter in reporters:
            if id(reporter) not in self._reported:
                self._reported_by(reporter).append(Guard(path, object, None))

    def add_alive(self, path: str, value: object) -> None:
        """For an argument: the guards on its attributes must not keep them once it is gone."""
        self._needed.append(self._keep(path, value))

    def _reported_by(self, reporter: object) -> list[Guard]:
        if id(reporter) not in self._reported:
            self._subscribed.append(id(reporter))
            changes.subscribe(self._inbox, [id(reporter)])
        return self._reported.setdefault(id(reporter), [])

    def _keep(self, path: str, value: Any) -> Any:
        if type(value) is tuple:
            return tuple([self._keep(path, item) for item in value])
        if is_plain(value) or not type(value).__weakrefoffset__:
            return value
        return _Weak(value, _on_loss(weakref.ref(self), path))

    def hold(self) -> bool:
        """The check before each replay."""
        is_identical = all(map(is_, map(call, self._reads), map(call, self._values)))
        are_untouched = self.dicts.are_untouched()
        if is_identical and are_untouched and not self._inbox and not self._lost:
            return all(map(Guard.holds, self._computed))
        if self.broken() is not None:
            return False
        if not are_untouched:
            self.dicts.look_again()
        return True

    def broken(self) -> Guard | None:
        """A guard that does not hold, if there is one."""
        for reporter in list(self._inbox):
            self._inbox.discard(reporter)  # first, so that a report from another thread is not lost
            for guard in self._reported.get(reporter, ()):
                if not guard.holds():
                    self._inbox.add(reporter)
                    return guard
        failed = (guard for guard in (*self._polled, *self._computed) if not guard.holds())
        return next(itertools.chain(failed, self._lost), None)

    def may_hold_again(self) -> bool:
        """A flag or a number may well go back. An object that was replaced seldom does, and may be large."""
        guard = self.broken()
        return guard is None or (not self._lost and guard.read is not object and _only_plain_differ(guard))


def _only_plain_differ(guard: Guard) -> bool:
    kept, value = guard.kept, guard.read()
    if type(kept) is tuple and type(value) is tuple and len(kept) == len(value):
        return all(is_plain(old) or is_same(old, new) for old, new in zip(kept, value, strict=True))
    return is_plain(kept)


def _on_loss(reference: weakref.ref[Guards], path: str) -> Callable[[object], None]:
    is_exiting = sys.is_finalizing  # by then, this module's globals may be gone

    def let_go(_: object) -> None:
        # The guards can never hold again, and the dicts that they read may be all that keeps a model's weights.
        guards = reference()
        if guards is not None and not is_exiting():
            guards._lost.append(Guard(path, object, None))
            guards._reported, guards.dicts = {}, _Dicts()
            guards._polled, guards._reads, guards._values, guards._computed = [], [], [], []

    return let_go
