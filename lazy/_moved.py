"""The modules that pickles from earlier releases name, and where their contents are now.

A pickle refers to a class or a function by its module. So each module that has moved can still be imported, as an
empty one that passes lookups on.
"""

from __future__ import annotations

import importlib
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_FUNCTIONS = (
    "arithmetic", "attention", "bounds", "composites", "creation", "diagonals", "einsum", "gathering", "generator",
    "indexing", "joining", "legacy", "logic", "methods", "moments", "ordering", "padding", "products", "random",
    "reductions", "softmaxes", "statistics", "unary",
)  # fmt: skip

# Within `lazygrad`. What none of the new modules has is looked for among the public names.
MOVED: dict[str, tuple[str, ...]] = {
    "frontend": (),
    **{f"frontend.{name}": (f"functions.{name}",) for name in _FUNCTIONS},
    **{f"frontend.{name}": (f"tensor.{name}",) for name in ("mutation", "printing", "promotion", "size", "views")},
    "frontend.amp": ("tensor.autocast",),
    "frontend.autograd": ("gradients.backward",),
    "frontend.basics": (),
    "frontend.checkpoint": ("gradients.checkpoint",),
    "frontend.cuda": ("cuda",),
    "frontend.derived": ("functions.diagonals",),
    "frontend.function": ("gradients.function",),
    "frontend.host": ("tensor.host", "tensor.conversion", "tensor.copying", "functions.legacy"),
    "frontend.limits": ("tensor.ranges",),
    "frontend.shaping": ("functions.shaping", "functions.splitting"),
    "frontend.tape": ("tensor.tape",),
    "frontend.tensor": ("tensor.core",),
    "nn.models.checkpoints": ("nn.models.training.run_folder",),
    "nn.models.config": ("nn.models.pretrained.gpt2_config",),
    "nn.models.decoder": ("nn.models.generation.decoder",),
    "nn.models.evaluation": ("nn.models.training.evaluation",),
    "nn.models.files": ("nn.models.pretrained.files",),
    "nn.models.gpt2_page": ("nn.models.pages.gpt2_page",),
    "nn.models.hub": ("nn.models.pretrained.hub",),
    "nn.models.inspection": ("nn.models.pages.inspection",),
    "nn.models.layout": ("nn.models.pretrained.gpt2_files",),
    "nn.models.sampling": ("nn.models.generation.sampling",),
    "nn.models.token_data": ("nn.models.text.token_data",),
    "nn.models.tokenizer": ("nn.models.text.tokenizer",),
    "nn.models.tokenizer_files": ("nn.models.pretrained.tokenizer_files",),
    "nn.models.web_mlp": ("nn.models.pretrained.web_mlp",),
    "runtime.explain": ("tools.explain",),
    "runtime.jit": ("_jit", "capture.jit"),
    "runtime.pool": ("runtime.gpu.pool",),
    "runtime.profile": ("tools.profile",),
    "runtime.tuning": ("tools.autotune",),
}


class Finder(MetaPathFinder, Loader):
    """Python asks it last, so only for modules that no longer exist."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        return ModuleSpec(fullname, self, is_package=True) if package == "lazygrad" and name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        homes = [f"lazygrad.{name}" for name in MOVED[module.__name__.removeprefix("lazygrad.")]]

        def look_up(name: str) -> object:
            if not name.startswith("__"):  # or it would pass on a home's `__file__`
                for home in map(importlib.import_module, [*homes, "lazygrad"]):
                    if hasattr(home, name):
                        return getattr(home, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = look_up
