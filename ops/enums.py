"""A base for enums that are quick to use.

Python 3.11 takes five times as long to find a member of an `Enum` as any other attribute of a class, and hashes it in
Python. Building a graph and scheduling it do both for every node.
"""

from __future__ import annotations

from enum import auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from enum import Enum as QuickEnum
else:

    class QuickEnum:
        """Each `auto()` of a subclass becomes a member, with a `name` and a `value`. `__members__` lists them."""

        def __init_subclass__(cls):
            names = [name for name, value in vars(cls).items() if isinstance(value, auto)]
            cls.__members__ = {name: cls() for name in names}
            for value, (name, member) in enumerate(cls.__members__.items(), 1):
                member.name, member.value = name, value
                setattr(cls, name, member)

        def __repr__(self):
            return f"{type(self).__name__}.{self.name}"

        def __reduce__(self):
            return getattr, (type(self), self.name)


__all__ = ["QuickEnum"]
