"""A device with a large GPU's limits that plans and counts everything, and computes nothing."""

from lazygrad.backends.wgpu import print_kernel
from lazygrad.codegen.target import Limits
from lazygrad.runtime.backend import DeviceInfo
from lazygrad.runtime.devices import adopt
from lazygrad.runtime.gpu.launcher import KernelBackend

LARGE_GPU = Limits(
    bindings=32, binding_bytes=1 << 30, buffer_bytes=1 << 32, shared_bytes=48 << 10, threads=1024, subgroup=32
)


class DryBackend(KernelBackend):
    def __init__(self, name, limits):
        super().__init__(DeviceInfo(name, "dry run", "none", "none"), limits)
        self.launched = []
        self.room = float("inf")

    def source(self, kernel):
        return print_kernel(kernel, self.limits)

    def build(self, kernels):
        return [source for _, source in kernels]

    def allocate(self, nbytes):
        if nbytes > self.room:
            raise MemoryError
        self.room -= nbytes
        return nbytes

    def free(self, handle):
        self.room += handle

    def allocate_parameters(self, nbytes):
        return nbytes

    def bind(self, compiled, buffers, parameters, offset):
        return compiled.kernel.name

    def with_grid(self, dispatch, groups):
        return dispatch

    def submit(self, batch):
        self.stats.submits += 1
        self.launched += batch.dispatches
        return lambda: bytes(sum(nbytes for _, nbytes in batch.reads))

    def time(self, batch):
        return [0.0] * len(batch.dispatches)

    def write(self, memory, data):
        self.stats.submits += 1

    def read(self, memory, out):
        self.stats.submits += 1
        out[:] = 0

    def copy_memory(self, source, target):
        self.stats.submits += 1

    def synchronize(self):
        pass


def dry_device(limits=LARGE_GPU):
    return adopt("wgpu", lambda name: DryBackend(name, limits))


def most_bindings(kernels):
    return max(kernel.source.count("var<storage") for kernel in kernels)
