"""A stand-in for Metal, whose compiler is a clang with fast math always on.

It rewrites our WGSL as C++, compiles that with `clang++ -ffast-math`, and runs it on the host. That shows what the
optimizer does to our kernels. It says nothing about Apple's hardware or about wgpu's own translation.

Its subgroups can have any width, where a software driver's have 4 or 8 threads and a GPU's 32 or 64. So can its
matrices have any shape, where a software driver's are 8 x 8.
"""

import ctypes
import functools
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
from support.dry_run import DryBackend

from lazygrad.backends.wgpu import print_kernel
from lazygrad.codegen.builder import grid
from lazygrad.codegen.target import Limits
from lazygrad.runtime.devices import adopt

SMALL_GPU = Limits(unroll=False)
HEADER = Path(__file__).with_name("wgsl.h")
# Without -nostdlib, loading the result could make the whole process flush subnormal numbers.
LINKING = ("-fPIC", "-shared", "-nostdlib", "-lm", "-lc")
FLAGS = ("-std=c++20", "-O2", "-w", "-ffast-math", "-fwrapv", "-march=native", "-fno-vectorize", "-fno-slp-vectorize")
BINDING = re.compile(r"@group\(0\) @binding\((\d+)\) var<.*?> (\w+): array<(.*?)(?:, \d+)?>;")
FUNCTION = re.compile(r"fn (\w+)\((.*)\)(?: -> (\S+))? \{")
REWRITES = {
    r"//.*|@compute.*|@builtin\(\w+\) |enable .*|diagnostic.*": "",
    BINDING: r"static \3* \2;",
    r"var<workgroup> (\w+): array<(.*), (\d+)>;": r"static \2 \1[\3];",
    r"var<workgroup> (\w+): atomic<u32>;": r"static u32 \1;",
    r"var<private> (\w+): u32;": r"static thread_local u32 \1;",
    r"const zero_bits": "const u32 zero_bits",
    r"var (\w+) = array\((.*)\);": r"u32 \1[] = {\2};",
    r"\b(let|var) ": "auto ",
    r"\b(\d+)i\b": r"\1",
    r"(?<![\w.])\d+\.\d+(e[-+]?\d+)?(?![\w.])": r"\g<0>f",
    r"fn main": "fn kernel",
    r", subgroup_number: u32": "",
}


@functools.cache
def find_clang():
    """The first that accepts the header, which takes release 16 or later and POSIX barriers."""
    for program in filter(None, map(shutil.which, ["clang++", *(f"clang++-{n}" for n in range(30, 15, -1))])):
        if not subprocess.run([program, "-x", "c++", HEADER, "-fsyntax-only", *FLAGS], capture_output=True).returncode:
            return program
    return None


def signature(function):
    name, parameters, result = function.groups()
    parameters = re.sub(r"(\w+): ([\w<>]+)", r"\2 \1", parameters)
    return f"INLINE {result or 'void'} {name}({parameters})"


def as_cpp(kernel, wgsl):
    binds = "".join(f"{name} = ({entry}*)buffers[{number}]; " for number, name, entry in BINDING.findall(wgsl))
    for pattern, replacement in REWRITES.items():
        wgsl = re.sub(pattern, replacement, wgsl)
    declarations = "".join(f"{signature(function)};\n" for function in FUNCTION.finditer(wgsl))
    body = FUNCTION.sub(lambda function: signature(function) + " {", wgsl)
    threads_meet = "workgroupBarrier" in wgsl or "subgroupShuffle" in wgsl
    launch = f"launch<kernel, {kernel.threads}, {int(threads_meet)}>(x, y);"
    run = f'extern "C" void run(void** buffers, u32 x, u32 y) {{ {binds}{launch} }}'
    return f'#include "{HEADER}"\n{declarations}{body}{run}\n'


class FastMathBackend(DryBackend):
    def __init__(self, name, folder, guarded, limits):
        super().__init__(name, limits)
        self.folder, self.guarded, self.fault = folder, guarded, self.allocate(4096)

    def source(self, kernel):
        source = print_kernel(kernel, self.limits)
        if self.guarded:
            return source
        source = source.replace("  zero_bits = place.z;", "")
        return source.replace("var<private> zero_bits: u32", "const zero_bits = 0u")

    def build(self, kernels):
        libraries = []
        for kernel, wgsl in kernels:
            path = self.folder / f"{len(list(self.folder.iterdir()))}.so"
            command = [
                find_clang(),
                "-x",
                "c++",
                "-",
                "-o",
                path,
                f"-DSUBGROUP={self.limits.subgroup}",
                *FLAGS,
                *LINKING,
            ]
            subprocess.run(command, input=as_cpp(kernel, wgsl), text=True, check=True)
            libraries.append(ctypes.CDLL(path))
        return libraries

    def allocate(self, nbytes):
        return np.zeros(nbytes, np.uint8)

    allocate_parameters = allocate

    def free(self, handle):
        pass

    def bind(self, compiled, buffers, parameters, offset):
        kernel, library = compiled
        arrays = [*(memory.handle for memory in buffers), self.fault][: len(kernel.buffers)]
        arrays += [parameters[offset:]] if kernel.scalars else []
        return library, (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays]), grid(kernel.groups)

    def submit(self, batch):
        if batch.parameters:
            words = np.frombuffer(batch.parameters[1], np.uint8)
            batch.parameters[0][: words.size] = words
        for library, pointers, (width, height) in batch.dispatches:
            library.run(pointers, width, height)
        data = b"".join(memory.handle[:nbytes].tobytes() for memory, nbytes in batch.reads)
        return lambda: data

    def write(self, memory, data):
        memory.handle[: data.size] = data

    def read(self, memory, out):
        out[:] = memory.handle[: out.size]

    def copy_memory(self, source, target):
        nbytes = min(source.size, target.size)
        target.handle[:nbytes] = source.handle[:nbytes]


def fast_math_device(folder, guarded=True, limits=SMALL_GPU):
    """It does not report bad indices. Unless `guarded`, its kernels are those meant for a careful compiler."""
    return adopt("wgpu", lambda name: FastMathBackend(name, folder, guarded, limits))
