"""The API reference is current and covers every public name."""

import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

maker = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent.parent / "docs" / "make_api.py")))


def test_the_page_is_current_and_every_name_has_a_docstring():
    is_current = maker.PAGE.read_text(encoding="utf-8") == maker.page()
    assert is_current, "run python docs/make_api.py"


def test_a_missing_docstring_is_refused():
    class Undocumented(dict):
        pass

    with pytest.raises(ValueError, match="Undocumented has no docstring"):
        maker.entry("Undocumented", Undocumented)


def test_every_public_module_is_on_the_page():
    for suffix in maker.MODULES:
        module = maker.module_named(suffix)
        inner = {f"{suffix}.{name}" for name in module.__all__ if inspect.ismodule(getattr(module, name))}
        assert inner - {".utils"} <= set(maker.MODULES)
