"""`explain`: the kernels that computing some tensors would run. What it prints may change in any release."""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.codegen.target import Limits
from lazygrad.graph.intervals import mark_32_bit_steps
from lazygrad.graph.lock import lock
from lazygrad.graph.program import linearize
from lazygrad.runtime.compute import no_collection, pending
from lazygrad.runtime.devices import backend_module
from lazygrad.runtime.gpu.launcher import KernelBackend
from lazygrad.schedule.plan import schedule
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.frontend import unwrapped


@dataclass(frozen=True)
class ExplainedKernel:
    name: str
    source: str
    reason: str  # why the kernel ends where it does


@dataclass(frozen=True, repr=False)
class Explanation:
    """A plan that has not been run."""

    kernels: list[ExplainedKernel]
    _target: str = ""
    _bytes: int = 0

    def __repr__(self) -> str:
        count = len(self.kernels)
        lines = [f"{count} kernel{'s' * (count != 1)} for {self._target}, allocating {self._bytes:,} bytes"]
        lines += [f"{i:3}. {kernel.name}: stored because {kernel.reason}" for i, kernel in enumerate(self.kernels, 1)]
        return "\n".join(lines)


def explain(*tensors: Tensor) -> Explanation:
    """The plan that `realize(*tensors)` would run, without running it.

    It prints as a list. Each of its `.kernels` has a `.name`, a `.source` and a `.reason` for ending where it does.
    The numpy backend fuses nothing, so for its tensors this is the plan for a GPU with WebGPU's default limits.
    """
    tensors = tuple(map(unwrapped, tensors))
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise TypeError("explain: pass one or more tensors, each as an argument of its own")
    devices = {tensor._cell.device for tensor in tensors}
    if len(devices) > 1:
        raise RuntimeError(
            f"explain: a plan runs on one device, and these are on {' and '.join(sorted(map(str, devices)))}"
        )
    backend = devices.pop()._backend
    with lock, no_collection():
        program = mark_32_bit_steps(*linearize(pending(tensor._cell.node for tensor in tensors)), trust_data=True)
        if isinstance(backend, KernelBackend):
            plan, target = backend.next_plan(program), backend.info.name
            sources = {kernel: backend.source(kernel) for kernel in {launch.kernel for launch in plan.launches}}
        else:
            limits, print_kernel = Limits(buffer_bytes=1 << 33, units=8), backend_module("wgpu").print_kernel
            plan, target = schedule(program, limits), "a GPU with WebGPU's default limits"
            sources = {kernel: print_kernel(kernel, limits) for kernel in {launch.kernel for launch in plan.launches}}
    kernels = [ExplainedKernel(each.kernel.name, sources[each.kernel], each.reason) for each in plan.launches]
    return Explanation(kernels, target, sum(plan.sizes))
