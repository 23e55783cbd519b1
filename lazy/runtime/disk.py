"""The folder in which results are cached between processes. Whatever goes wrong here, the work is just done again."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path


def cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or os.path.expanduser("~/.cache")
    if home.startswith("~"):  # an account with no home, as in some containers, caches nothing
        home = os.devnull
    return Path(os.environ.get("LAZYGRAD_CACHE") or Path(home) / "lazygrad")


def read_cached(path: Path, most_bytes: int) -> bytes:
    """Empty if there is no such file, or if it is too large to be ours. The caller checks what is in it."""
    with contextlib.suppress(OSError):
        if path.is_file() and path.stat().st_size <= most_bytes:
            return path.read_bytes()
    return b""


def write_cached(path: Path, data: bytes) -> None:
    """Another process sees the whole file or none."""
    unfinished = path.with_name(f"{secrets.token_hex(8)}.tmp")
    with contextlib.suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished.write_bytes(data)
            os.replace(unfinished, path)
        finally:
            unfinished.unlink(missing_ok=True)
