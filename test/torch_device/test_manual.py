"""The samples of the device's page run, on tiny models that stand in for the hub's."""

import contextlib
import io
from pathlib import Path

import pytest
from support.language_models import write_chat_model
from test_docs import RUN_APART, commands, python_samples

from lazygrad.examples import pytorch

PAGE = f"docs/{RUN_APART}"


@pytest.fixture(autouse=True)
def _models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"):
        write_chat_model(Path(name), num_hidden_layers=1)


def test_python_samples():
    names = {}
    for sample, shown in python_samples(PAGE):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(sample, names)
        assert printed.getvalue() == shown if shown else printed.getvalue()
    assert Path("site/model/lazygrad.json").exists()


def test_the_example(capsys):
    [(_, arguments)] = commands(PAGE)
    assert pytorch.main([*arguments, arguments[0]]) == 0
    assert capsys.readouterr().out.splitlines()[:2] == [arguments[0], f"  1.00  {arguments[0]}"]
