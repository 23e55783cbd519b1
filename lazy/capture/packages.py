"""Whose code `jit` reads.

It reads the user's own files, and the installed packages that import lazygrad. To read any other would take seconds,
and would turn up caches and registries that no tensor depends on.
"""

from __future__ import annotations

import sys
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

_WRITTEN_LIKE_USERS_CODE = ("lazygrad.nn.models", "lazygrad.nn._data", "lazygrad.examples")


class Author(Enum):
    USER = auto()
    LAZYGRAD = auto()
    STANDARD = auto()  # the standard library and numpy
    THIRD_PARTY = auto()


def _is_from_lazygrad(value: Any) -> bool:
    if type(value) is ModuleType:
        return value.__name__.partition(".")[0] == "lazygrad"
    return type(value) in (type, FunctionType) and str(value.__module__).partition(".")[0] == "lazygrad"


def _globals_of(module: object) -> dict[str, Any]:
    """Without waking a module that loads itself on first use."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _imports_lazygrad(package: str) -> bool:
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package]
    return any(_is_from_lazygrad(value) for module in modules for value in list(_globals_of(module).values()))


@lru_cache(maxsize=256)
def _is_installed(package: str, file: str) -> bool:
    """In a usual place, or wherever an installer has left a record of it, as `pip install --target` does."""
    if "site-packages" in file or "dist-packages" in file:
        return True
    path = Path(file)
    folder = path.parent.parent if path.stem == "__init__" else path.parent
    lines = [line for record in folder.glob("*.dist-info/RECORD") for line in record.read_bytes().splitlines()]
    return any(line.startswith((f"{package}/".encode(), f"{package}.".encode())) for line in lines)


@lru_cache(maxsize=256)
def _author_of_package(package: str, _loaded: int) -> Author:
    """The number of loaded modules is in the key, since a later one may be the first that imports lazygrad."""
    if package in ("lazygrad", "numpy"):
        return Author.LAZYGRAD if package == "lazygrad" else Author.STANDARD
    names = _globals_of(sys.modules.get(package))
    file = names.get("__file__") or next(iter(names.get("__path__", ())), None)
    # A user's own file may have the name of a standard module, such as code.py.
    is_with_python = file is None or file.startswith((sys.base_prefix, sys.base_exec_prefix))
    if package in sys.stdlib_module_names and is_with_python:
        return Author.STANDARD
    is_third_party = file is not None and _is_installed(package, file) and not _imports_lazygrad(package)
    return Author.THIRD_PARTY if is_third_party else Author.USER


def author_of(module: object) -> Author:
    """By the name of a module."""
    name = str(module)
    if name == "__main__" or name.startswith(_WRITTEN_LIKE_USERS_CODE):
        return Author.USER
    return _author_of_package(name.partition(".")[0], len(sys.modules))


def author_of_module(module: ModuleType) -> Author:
    return author_of(_globals_of(module).get("__name__"))


def author_of_function(function: FunctionType) -> Author:
    return author_of(function.__globals__.get("__name__"))


def is_users_function(value: Any) -> bool:
    return type(value) is FunctionType and author_of_function(value) is Author.USER


def is_our_wrapper(function: Any) -> bool:
    is_ours = type(function) is FunctionType and author_of_function(function) is Author.LAZYGRAD
    return is_ours and "__wrapped__" in vars(function)


def imported_names(name: str, package: str) -> set[str]:
    """The modules that an import of `name` may give, whether it is relative or not."""
    parts = package.split(".") if package else []
    relative = [".".join([*parts[:end], name]).rstrip(".") for end in range(1, len(parts) + 1)]
    return {name, name.partition(".")[0], *relative}
