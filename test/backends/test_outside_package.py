"""A backend in another package is found by its entry point, and this suite can be pointed at it."""

import os
import subprocess
import sys
from pathlib import Path

BACKEND = """
from lazygrad.backends.numpy.backend import NumpyBackend
from lazygrad.runtime.backend import DeviceInfo

def list_devices():
    return [DeviceInfo("abacus", "beads", "host", "cpu")]

def open_device(index):
    open(__file__ + ".opened", "w").close()
    return NumpyBackend(list_devices()[0])
"""


def test_the_suite_runs_on_it(tmp_path):
    (tmp_path / "abacus.py").write_text(BACKEND)
    metadata = tmp_path / "abacus-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: abacus\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[lazygrad.backends]\nabacus = abacus\n")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    files = ["test/backends/test_primitives.py", "test/fuzz"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", "--device=abacus", "--seeds=0:2", *files],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    ran = [line for line in result.stdout.splitlines() if "PASSED" in line]
    assert result.returncode == 0, result.stdout
    assert len(ran) > 10 and all("abacus" in line for line in ran) and any("fuzz" in line for line in ran)
    assert (tmp_path / "abacus.py.opened").exists()
