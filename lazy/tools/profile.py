"""`profile`: how long each kernel takes on the device."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lazygrad.codegen.ir import Kernel
from lazygrad.runtime.devices import Device, resolve
from lazygrad.runtime.gpu.launcher import KernelBackend
from lazygrad.tensor.frontend import unwrapped


@dataclass(frozen=True)
class KernelTime:
    """One launch. `bytes` is the size of its buffers, which is more than a kernel moves if it touches only a slice."""

    name: str
    seconds: float
    bytes: int
    flops: int


@dataclass(repr=False)
class Profile:
    """The launches of a `with profile()` block, in order. It prints as a table with the slowest kernel first."""

    kernels: list[KernelTime] = field(default_factory=list)

    @property
    def seconds(self) -> float:
        """The device time of all kernels."""
        return sum(kernel.seconds for kernel in self.kernels)

    def table(self, rows: int | None = None) -> str:
        """A line for each distinct kernel, or for the slowest `rows` of them."""
        times: dict[tuple[str, int, int], list[float]] = {}
        for kernel in self.kernels:
            times.setdefault((kernel.name, kernel.bytes, kernel.flops), []).append(kernel.seconds)
        width = max([6, *(len(name) for name, _, _ in times)])
        lines = [f"{'kernel':{width}}  calls   total ms  share    each us     GB/s   GFLOP/s"]
        for (name, nbytes, flops), each in sorted(times.items(), key=lambda item: -sum(item[1]))[:rows]:
            total = max(sum(each), 1e-12)
            rate = len(each) / total / 1e9
            lines.append(
                f"{name:{width}} {len(each):6} {total * 1e3:10.3f} {total / max(self.seconds, 1e-12):6.1%} "
                f"{total / len(each) * 1e6:10.1f} {nbytes * rate:8.1f} {f'{flops * rate:.1f}' if flops else '':>9}"
            )
        return "\n".join([*lines, f"{'all':{width}} {len(self.kernels):6} {self.seconds * 1e3:10.3f}"])

    def __repr__(self) -> str:
        return self.table()

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the launches, end to end, as a file for chrome://tracing or Perfetto."""
        events, start = [], 0.0
        for kernel in self.kernels:
            details = {"bytes": kernel.bytes, "flops": kernel.flops}
            length = kernel.seconds * 1e6
            events.append(
                {"name": kernel.name, "ph": "X", "pid": 0, "tid": 0, "ts": start, "dur": length, "args": details}
            )
            start += length
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": events}, file)

    def _add(self, kernel: Kernel, seconds: float) -> None:
        self.kernels.append(KernelTime(kernel.name, seconds, kernel.nbytes, kernel.flops))


@contextmanager
def profile(device: str | Device | None = None) -> Iterator[Profile]:
    """Time each kernel that is launched inside the block, with the device's own clock.

    Work is lazy, so realize or read results inside the block. Each plan is waited for, which slows the program down.
    """
    backend = resolve(unwrapped(device))._backend
    if not isinstance(backend, KernelBackend):
        raise RuntimeError(f"profile: {backend.info.device} launches no kernels; use a GPU, or Python's cProfile")
    result, outer = Profile(), backend.on_timed

    def record(kernel: Kernel, seconds: float) -> None:
        result._add(kernel, seconds)
        if outer is not None:
            outer(kernel, seconds)

    backend.on_timed = record
    try:
        yield result
    finally:
        backend.on_timed = outer
