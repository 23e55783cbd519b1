"""Writes api.md, beside this file, from the docstrings: `python docs/make_api.py`."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import lazygrad as lg

PAGE = Path(__file__).with_name("api.md")
MODULES = (
    "", ".accelerator", ".amp", ".autograd", ".backends.cuda", ".backends.cudnn", ".backends.mps", ".cuda", ".cuda.amp",
    ".distributed", ".distributions", ".jit", ".linalg", ".nn", ".nn.einops", ".nn.functional", ".nn.init",
    ".nn.parallel", ".nn.utils", ".nn.utils.parametrizations", ".nn.utils.parametrize", ".nn.utils.rnn", ".optim",
    ".optim.lr_scheduler", ".utils.data", ".utils.data.distributed", ".utils.checkpoint", ".nn.distributed",
    ".nn.lora", ".nn.models",
)  # fmt: skip
INTRODUCTION = """# API reference

Every public name, with its arguments. Names shared with PyTorch act as they do there, except as listed in
[Differences from PyTorch](differences.md). To remake this page from the docstrings, run `python docs/make_api.py`.
"""


def module_named(suffix: str) -> ModuleType:
    return importlib.import_module(f"lazygrad{suffix}")


def docstring(value: Any) -> str:
    """Its own, and not one that it inherits or that a dataclass makes up."""
    text = inspect.cleandoc((vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__) or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def arguments(value: Any, skip_first: bool) -> str:
    """The signature without its annotations, which print differently from one Python version to the next."""
    if isinstance(value, property):
        return ""
    if inspect.isclass(value):
        makers = [vars(base).get(name) for base in value.__mro__[:-1] for name in ("__init__", "__new__")]
        value, skip_first = next(filter(None, (inspect.unwrap(m) for m in makers if m)), None), True
        if not inspect.isfunction(value):
            return ""
    parameters = list(inspect.signature(value).parameters.values())[skip_first:]
    shown = [each.replace(annotation=each.empty) for each in parameters if not each.name.startswith("_")]
    return str(inspect.Signature(shown))


def entry(name: str, value: Any, indent: str = "", skip_first: bool = False) -> str:
    text = "\n".join(f"{indent}  {line}".rstrip() for line in docstring(value).splitlines()).strip()
    if not text:
        raise ValueError(f"{name} has no docstring")
    return f"{indent}- **`{name}{arguments(value, skip_first)}`**: {text}"


def members(cls: type, public: set[Any]) -> Iterator[tuple[str, Any, bool]]:
    """(name, function or property, whether it takes `self`), less what is listed under a public base class."""
    own, covered = {}, set()
    for base in reversed(cls.__mro__):
        if base is not cls and base in public:
            covered.update(dir(base))
        elif base.__module__.startswith("lazygrad"):
            own.update(vars(base))
    for name, member in sorted(own.items()):
        value = getattr(member, "__func__", member)
        if name.startswith("_") or not (inspect.isfunction(value) or isinstance(value, property)):
            continue
        if name not in covered or docstring(value):
            yield name, value, not isinstance(member, staticmethod)


def listed(names: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def tensor_section() -> Iterator[str]:
    everything = list(members(lg.Tensor, set()))
    functions = [name for name, value, _ in everything if name in lg.__all__ and getattr(lg, name) is value]
    in_place = [name for name, value, _ in everything if docstring(value).endswith("`, in place.")]
    yield f"\n## Tensor\n\nThese methods are the functions above, with the tensor first: {listed(functions)}."
    yield f"\nThese write their result to the tensor: {listed(in_place)}.\n"
    for name, value, takes_self in everything:
        if name not in functions + in_place:
            yield entry(name, value, skip_first=takes_self)


def section(suffix: str, public: set[Any]) -> Iterator[str]:
    module = module_named(suffix)
    values = {name: getattr(module, name) for name in sorted(module.__all__, key=lambda name: (name.lower(), name))}
    yield f"\n## lazygrad{suffix}\n"
    constants = [name for name, value in values.items() if not callable(value) and not inspect.ismodule(value)]
    if constants:
        yield f"Constants: {listed(constants)}.\n"
    for name, value in values.items():
        if callable(value):
            yield entry(name, value)
        if inspect.isclass(value) and value is not lg.Tensor:
            yield from (entry(*member[:2], "  ", member[2]) for member in members(value, public))
    if module is lg:
        yield from tensor_section()


def page() -> str:
    modules = [module_named(suffix) for suffix in MODULES]
    public = {value for module in modules for name in module.__all__ if inspect.isclass(value := getattr(module, name))}
    titles = ["lazygrad", "Tensor", *(f"lazygrad{suffix}" for suffix in MODULES[1:])]
    contents = ", ".join(f"[{title}](#{title.lower().replace('.', '')})" for title in titles)
    return "\n".join([INTRODUCTION, contents, *(line for suffix in MODULES for line in section(suffix, public)), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
