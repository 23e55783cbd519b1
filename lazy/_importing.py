"""Loading our support for another library only in programs that use it, whichever of the two they import first."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


class _Follower(MetaPathFinder):
    def __init__(self, theirs: str, ours: str) -> None:
        self._theirs, self._ours = theirs, ours

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname == self._theirs else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_both(module: ModuleType) -> None:
                execute(module)
                importlib.import_module(self._ours)

            vars(spec.loader)["exec_module"] = execute_both
        return spec


def import_after(theirs: str, ours: str) -> None:
    """Import the module `ours` as soon as `theirs` has been imported, which may be now or never."""
    if theirs in sys.modules:
        importlib.import_module(ours)
    else:
        sys.meta_path.insert(0, _Follower(theirs, ours))
