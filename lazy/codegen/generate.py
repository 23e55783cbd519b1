"""From the description of a kernel to its IR."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

from lazygrad.codegen import spec as specs
from lazygrad.codegen.builder import Builder, prune
from lazygrad.codegen.ir import FAULT, Array, Do, Kernel, Statement, Value
from lazygrad.codegen.skeletons.attention.one_token import write_one_token
from lazygrad.codegen.skeletons.attention.passes import write_attention
from lazygrad.codegen.skeletons.attention.slabs import SlabBlock
from lazygrad.codegen.skeletons.map import write_map
from lazygrad.codegen.skeletons.matmul import write_matmul
from lazygrad.codegen.skeletons.matvec import write_matvec
from lazygrad.codegen.skeletons.reduce import write_reduce
from lazygrad.codegen.skeletons.scan import write_scan
from lazygrad.codegen.skeletons.scatter import write_scatter
from lazygrad.codegen.skeletons.sort import write_sort
from lazygrad.codegen.skeletons.tensor_cores.attention import TensorCoreBlock
from lazygrad.codegen.skeletons.tensor_cores.matmul import write_tensor_core_matmul
from lazygrad.codegen.skeletons.tensor_cores.opaque.attention import OpaqueBlock
from lazygrad.codegen.skeletons.tensor_cores.opaque.matmul import write_opaque_matmul
from lazygrad.codegen.stores import Writer, parameter_words
from lazygrad.codegen.target import Limits
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import varies


def _write_skeleton(writer: Writer, skeleton: specs.SkeletonSpec) -> None:
    is_opaque = writer.code.limits.matrix_unit is not None
    match skeleton:
        case specs.MapSpec():
            write_map(writer, skeleton)
        case specs.ReduceSpec():
            write_reduce(writer, skeleton)
        case specs.MatvecSpec():
            write_matvec(writer, skeleton)
        case specs.MatmulSpec(tensor_core_dtype=None):
            write_matmul(writer, skeleton)
        case specs.MatmulSpec() if is_opaque:
            write_opaque_matmul(writer, skeleton)
        case specs.MatmulSpec():
            write_tensor_core_matmul(writer, skeleton)
        case specs.AttentionSpec(tensor_core_dtype=None):
            write_attention(SlabBlock(writer, skeleton))
        case specs.AttentionSpec() if is_opaque:
            write_attention(OpaqueBlock(writer, skeleton))
        case specs.AttentionSpec():
            write_attention(TensorCoreBlock(writer, skeleton))
        case specs.OneTokenSpec():
            write_one_token(writer, skeleton)
        case specs.ScatterSpec():
            write_scatter(writer, skeleton)
        case specs.ScanSpec():
            write_scan(writer, skeleton)
        case specs.SortSpec():
            write_sort(writer, skeleton)


def _arrays(spec: specs.KernelSpec) -> dict[Node, Array]:
    arrays = {node: Array(f"in{i}", node.dtype, node.size) for i, node in enumerate(spec.inputs)}
    others = [node for node in spec.buffers if node not in arrays]
    return arrays | {node: Array(f"out{i}", node.dtype, node.size) for i, node in enumerate(others)}


def _with_named_sizes(body: Sequence[Statement], names: dict[Value, Value]) -> list[Statement]:
    """`body`, with a name in place of each literal that is a run-time size. It adds those to `names`."""

    def named(value: Value) -> Value:
        return names.setdefault(value, Value(f"size{len(names)}", value.type)) if varies(value.number) else value

    return [
        Statement(op, result, tuple(map(named, args)), detail, _with_named_sizes(inner, names) if inner else ())
        for op, result, args, detail, inner in body
    ]


def generate(spec: specs.KernelSpec, limits: Limits) -> Kernel:
    code, arrays = Builder(limits), _arrays(spec)
    _write_skeleton(Writer(code, spec, arrays), spec.skeleton)
    if code.loop_steps > limits.loop_steps:
        raise RuntimeError(
            f"{spec.name} is too large: this driver ends a thread's loops after {limits.loop_steps:,} steps"
        )
    buffers = list(arrays.values())
    if spec.has_checks or spec.has_commits:
        buffers.append(FAULT)
    body, scalars = prune(code.body, set()), sum(map(parameter_words, spec.scalars))
    sizes: dict[Value, Value] = {}
    if spec.has_extents:
        body = _with_named_sizes(body, sizes)
        body[:0] = [Statement(Do.SCALAR, name, (), word) for word, name in enumerate(sizes.values(), scalars)]
    return Kernel(
        name=f"check_indices_{spec.name}" if spec.checks_only else spec.name,
        buffers=tuple(buffers),
        shared=tuple(code.shared),
        scalars=scalars + len(sizes),
        threads=code.threads,
        groups=code.groups,
        body=body,
        flops=spec.flops,
        sizes=tuple(cast(int, size.number) for size in sizes),
    )
