"""The example at the top of each pass is what that pass does."""

import pytest
from support.dry_run import LARGE_GPU

import lazygrad as lg
from lazygrad.graph import build
from lazygrad.graph.node import computed
from lazygrad.graph.program import linearize
from lazygrad.ops.primitives import Op
from lazygrad.schedule import tiles
from lazygrad.schedule.arguments import list_arguments
from lazygrad.schedule.contraction import recognize
from lazygrad.schedule.describe import describe
from lazygrad.schedule.duplicates import find_duplicates
from lazygrad.schedule.fusion import fuse
from lazygrad.schedule.lower import lower
from lazygrad.schedule.plan import schedule
from lazygrad.schedule.prologues import add_prologues
from lazygrad.schedule.reductions import list_work
from lazygrad.schedule.storage import choose_storage


def given(*shape):
    return computed(None, shape, lg.float32)


def program_of(*roots):
    return linearize(roots)[0]


def stored(root):
    program = program_of(root)
    lowered = lower(program, LARGE_GPU)
    return lowered, choose_storage(lowered, [lowered.steps[step] for step in program.roots], set(), LARGE_GPU)


def work_of(root):
    lowered, storage = stored(root)
    return list_work(lowered.nodes, storage, LARGE_GPU, lambda each: tiles.candidates(each, LARGE_GPU)[0]), storage


def softmax(function=Op.EXP):
    x = given(64, 256)
    powers = build.unary(function, build.binary(Op.SUB, x, build.reduce("max", x, (1,))))
    return build.binary(Op.DIV, powers, build.reduce("sum", powers, (1,)))


def test_lower():
    nodes = lower(program_of(build.scan(Op.ADD, given(3000))), LARGE_GPU).nodes
    found = [(node.op, node.shape) for node in nodes if node.op in (Op.SCAN, Op.STORE)]
    assert found == [(Op.SCAN, (3, 1024)), (Op.SCAN, (2,)), (Op.STORE, (3000,))]


def test_contraction():
    product = recognize(build.reduce("sum", build.binary(Op.MUL, given(8, 1, 64), given(1, 32, 64)), (2,))).arg
    assert (product.m, product.n, product.k, product.sizes) == ((0,), (1,), (2,), (1, 8, 32, 64))


@pytest.mark.parametrize(("function", "also_stored"), [(Op.EXP, []), (Op.TANH, ["several kernels read it"])])
def test_storage(function, also_stored):
    lowered, storage = stored(softmax(function))
    reasons = [storage.reasons[node] for node in lowered.nodes if node in storage.reasons]
    assert reasons == ["it is a reduction", *also_stored, "it is a reduction", "it is a result"]


def test_reductions():
    works, _ = work_of(build.reduce("sum", given(1 << 20), (0,)))
    found = [(work.node.op, work.node.shape) for work in works]
    assert found == [(Op.REDUCE, (32, 1)), (Op.REDUCE, (1, 1)), (Op.STORE, (1,))]


def test_duplicates():
    x, w = given(8), given(8)
    y = build.binary(Op.ADD, build.binary(Op.MUL, x, w), build.binary(Op.MUL, x, w))
    assert find_duplicates(program_of(y)) == {3: 2}


def product_of(rows, matrix):
    (m, k), (n, _) = rows.shape, matrix.shape
    terms = build.binary(Op.MUL, build.reshape(rows, (m, 1, k)), build.reshape(matrix, (1, n, k)))
    return build.reshape(build.reduce("sum", terms, (2,)), (m, n))


def test_prologues():
    x = given(4, 768)
    h = build.binary(Op.SUB, x, build.binary(Op.DIV, build.reduce("sum", x, (1,)), build.const(768, lg.float32)))
    works, storage = work_of(product_of(h, given(100, 768)).srcs[0])
    (work,) = add_prologues(works, storage, LARGE_GPU)
    assert (len(works), {node.op for node in work.prologue}) == (3, {Op.REDUCE, Op.SUB})


def test_matvec():
    (group,), _ = fuse(*work_of(product_of(given(8, 768), given(3072, 768)).srcs[0]), LARGE_GPU)
    threads, (section,), _ = describe(group, list_arguments(group, {}), {}, False, LARGE_GPU).skeleton
    teams = section.teams
    assert (threads, teams.in_group, teams.lanes, teams.leads_each, teams.width) == (256, 8, 32, 3, 4)


def test_fusion():
    works, storage = work_of(build.reduce("sum", build.store(softmax()), (0,)))
    (first, second), reasons = fuse(works, storage, LARGE_GPU)
    assert (first.rows, first.columns, second.rows, second.columns) == (64, 256, 256, 64)
    assert [member.per_column for member in first.members] == [False, False, True]
    (y,) = first.outputs
    assert reasons[y.node].endswith("loops over another shape")


def test_donation():
    g = given(4096)
    y = build.binary(Op.SUB, given(4096), build.binary(Op.MUL, build.scalar(0.1, lg.float32), g))
    z = build.binary(Op.ADD, build.flip(given(4096), (0,)), build.scalar(1, lg.float32))
    plan = schedule(program_of(y, z), LARGE_GPU)
    _g_slot, w_slot, _v_slot, new_slot = range(4)
    assert (plan.overwrites, list(plan.outputs.values())) == ((w_slot,), [w_slot, new_slot])


def test_memory():
    c = build.scan(Op.ADD, build.scan(Op.ADD, build.scan(Op.ADD, given(8, 8))))
    assert [launch.slots for launch in schedule(program_of(c), LARGE_GPU).launches] == [(0, 1), (1, 2), (2, 1)]


def test_describe():
    works, storage = work_of(softmax())
    (group,), _ = fuse(works, storage, LARGE_GPU)
    spec = describe(group, list_arguments(group, {}), {}, False, LARGE_GPU)
    geometry = spec.skeleton.geometry
    assert spec.name == "max_sum_64x256"
    assert [[node.arg.kind for node in nodes] for nodes in spec.skeleton.passes] == [["max"], ["sum"]]
    assert (geometry.lanes, geometry.width, geometry.is_looped) == (32, 4, False)
