"""How the statements on opaque fragments are written: with Chromium's subgroup matrices, as Dawn has them."""

from __future__ import annotations

from lazygrad.codegen.ir import SUBGROUP_NUMBER, Do, Statement, Type
from lazygrad.codegen.target import MatrixUnit

STATEMENTS = frozenset((Do.MATRIX_ZERO, Do.MATRIX_LOAD, Do.MATRIX_MULTIPLY, Do.MATRIX_STORE))
BUILTIN = f"@builtin(subgroup_id) {SUBGROUP_NUMBER.name}: u32"
# For `Do.VOTE`. A barrier may stand under its answer, since that is known to be the same for all threads.
VOTING = """var<workgroup> last_vote: atomic<u32>;

fn vote(yes: bool, number: u32) -> bool {
  if (yes) {
    atomicStore(&last_vote, number);
  }
  return workgroupUniformLoad(&last_vote) == number;
}"""


def directives(unit: MatrixUnit) -> str:
    extensions = "chromium_experimental_subgroup_matrix" + (", subgroup_size_control" if unit.pins_width else "")
    return f"enable {extensions};\ndiagnostic(off, chromium.subgroup_matrix_uniformity);\n"


def attribute(unit: MatrixUnit) -> str:
    return f" @subgroup_size({unit.threads})" if unit.pins_width else ""


def _type_name(type: Type, unit: MatrixUnit) -> str:
    """As in all of WGSL, the columns come before the rows."""
    return {
        "left": f"subgroup_matrix_left<f16, {unit.k}, {unit.m}>",
        "right": f"subgroup_matrix_right<f16, {unit.n}, {unit.k}>",
        "sums": f"subgroup_matrix_result<f32, {unit.n}, {unit.m}>",
    }[type]


def expression(statement: Statement, args: list[str], unit: MatrixUnit | None) -> str:
    op, result, _, layout, _ = statement
    assert unit is not None
    if op is Do.MATRIX_ZERO:
        return f"{_type_name('sums', unit)}()"
    if op is Do.MATRIX_MULTIPLY:
        return f"subgroupMatrixMultiplyAccumulate({', '.join(args)})"
    order = "col_major" if layout.by_columns else "row_major"
    operands = ", ".join([f"&{layout.array.name}", *args, f"{layout.stride}u"])
    if result is None:
        return f"subgroupMatrixStore<{order}>({operands})"
    return f"subgroupMatrixLoad<{_type_name(result.type, unit)}, {order}>({operands})"
