"""`lazygrad.jit`. In PyTorch that name is a module, so our function also has that module's names."""

from __future__ import annotations

import functools
from typing import Any

from lazygrad import _scripting
from lazygrad.capture.jit import jit as record


class _Jit:
    __call__ = staticmethod(record)

    def __getattr__(self, name: str) -> Any:
        return getattr(_scripting, name)

    def __reduce__(self) -> str:
        return "jit"


jit = _Jit()
functools.update_wrapper(jit, record, assigned=("__name__", "__qualname__", "__doc__"))
