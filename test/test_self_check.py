"""`python -m lazygrad`."""

import os
import subprocess
import sys

import numpy as np

import lazygrad as lg
from lazygrad.__main__ import main


def run(backend):
    environment = {**os.environ, "BACKEND": backend}
    return subprocess.run([sys.executable, "-m", "lazygrad"], env=environment, capture_output=True, text=True)


def test_every_device_is_listed_and_passes(adapter):
    result = run("wgpu")
    assert (result.returncode, result.stderr) == (0, "")
    headings = [line for line in result.stdout.splitlines() if not line.startswith(" ")]
    assert [line.split(": ")[0] for line in headings] == [info.device for info in lg.devices()]
    assert [line for line in headings if line.endswith("the default")] == headings[:1]
    assert result.stdout.count(": ok") == 9 * len(headings)
    assert "max-storage-buffer-binding-size=" in result.stdout


def test_a_wrong_result_fails(monkeypatch, capsys):
    monkeypatch.setattr(lg, "devices", lambda devices=lg.devices: [i for i in devices() if i.device == "numpy"])
    monkeypatch.setattr(lg.Tensor, "relu", lambda x: lg.tensor(np.fmax(x.numpy(), 0)))
    assert main([]) == 1
    out, err = capsys.readouterr()
    assert "NaN: FAILED: relu gave 0.0 in place of nan" in out
    assert out.count(": ok") == 8
    assert "failed on numpy" in err


def test_an_unknown_backend_is_named_without_a_traceback():
    result = run("metal")
    assert result.returncode == 1
    assert "BACKEND=metal" in result.stderr and "Traceback" not in result.stderr
    assert "numpy: " in result.stdout
