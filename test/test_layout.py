"""Each folder imports only what lies below it, and no modules import each other in a circle."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "ops": "lazygrad.ops",
    "lazy": "lazygrad",
    "backends": "lazygrad.backends",
    "nn": "lazygrad.nn",
    "examples": "lazygrad.examples",
}
BELOW_TENSOR = ("lazygrad.graph", "lazygrad.runtime", "lazygrad.schedule", "lazygrad.kernels")
ABOVE_TENSOR = tuple(
    f"lazygrad.runtime.{name}"
    for name in ("jit", "signature", "recorder", "recording", "conditions", "explain", "trace", "portable")
)
RE_EXPORTS = ("lazygrad.optim", "lazygrad.utils")
HOOKS = "lazygrad.hooks"

PATHS = {
    ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
    for folder, package in FOLDERS.items()
    for path in (ROOT / folder).rglob("*.py")
}


def within(module, *packages):
    return any(module == package or module.startswith(package + ".") for package in packages)


def is_below_tensor(module):
    return within(module, *BELOW_TENSOR) and not within(module, *ABOVE_TENSOR)


def is_public(module):
    return module == "lazygrad" or (
        within(module, "lazygrad.nn", *RE_EXPORTS) and not any(part.startswith("_") for part in module.split("."))
    )


def imports(module, node=None, at_load=True):
    """Each of our modules that `module` imports, and whether it does so as it loads."""
    for child in ast.iter_child_nodes(node or ast.parse(PATHS[module].read_text(encoding="utf-8"))):
        if isinstance(child, ast.Import):
            yield from ((alias.name, at_load) for alias in child.names if within(alias.name, "lazygrad"))
        elif isinstance(child, ast.ImportFrom):
            assert not child.level, f"{module} has a relative import"
            if within(child.module, "lazygrad"):
                names = [f"{child.module}.{alias.name}" for alias in child.names]
                yield from ((name if name in PATHS else child.module, at_load) for name in names)
        else:
            for_types = isinstance(child, ast.If) and "TYPE_CHECKING" in ast.unparse(child.test)
            yield from imports(module, child, at_load and not for_types and not isinstance(child, ast.FunctionDef))


def may_import(module, target, at_load):
    if within(module, "lazygrad.ops"):
        return within(target, "lazygrad.ops")
    if within(module, "lazygrad.backends"):
        own = ".".join(module.split(".")[:3])
        if own == "lazygrad.backends.numpy" and within(target, "lazygrad.schedule", "lazygrad.kernels"):
            return False  # the reference would share their bugs
        return within(target, "lazygrad.ops", own) or is_below_tensor(target)
    if within(module, "lazygrad.examples"):
        return is_public(target) or within(target, "lazygrad.examples")
    if within(module, "lazygrad.nn.models"):
        return is_public(target) or within(target, "lazygrad.nn.models")
    if within(module, "lazygrad.nn"):
        return target in ("lazygrad", HOOKS) or within(target, "lazygrad.nn")
    if is_below_tensor(module):
        return within(target, "lazygrad.ops") or is_below_tensor(target)
    if within(target, "lazygrad.nn", "lazygrad.backends", "lazygrad.examples"):
        # The package itself looks upward only on first use, or importing nn would import it again.
        return within(module, "lazygrad.__main__", *RE_EXPORTS) or (module == "lazygrad" and not at_load)
    return True


@pytest.mark.parametrize("folder", FOLDERS)
def test_imports_point_downward(folder):
    modules = [module for module, path in PATHS.items() if path.is_relative_to(ROOT / folder)]
    assert modules
    wrong = {
        f"{module} imports {target}"
        for module in modules
        for target, at_load in imports(module)
        if not may_import(module, target, at_load)
    }
    assert not wrong, "\n".join(sorted(wrong))


def test_no_import_cycle():
    graph = {module: {target for target, at_load in imports(module) if at_load} for module in PATHS}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # a cycle raises, and names its modules
    assert set(order) == set(PATHS)
