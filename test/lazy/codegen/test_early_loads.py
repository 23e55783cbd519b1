"""Which loads a kernel starts together."""

from dataclasses import replace

from support.dry_run import LARGE_GPU

from lazygrad.codegen.builder import Builder
from lazygrad.codegen.early_loads import start_loads_together
from lazygrad.codegen.ir import Array, Do, walk
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op

MATRIX, BIAS, OUT = (Array(name, dtypes.float32, size) for name, size in (("matrix", 256), ("bias", 16), ("out", 16)))
HALVES, IDS = Array("halves", dtypes.float16, 64), Array("ids", dtypes.uint32, 64)


def started(limits=LARGE_GPU):
    """A kernel that has loaded a word of the matrix."""
    code = Builder(limits)
    code.launch(1, 64)
    code.load(MATRIX, code.thread, 4)
    return code


def loaded_first(code, most_words=8):
    """The names of the arrays in the branch that the pass adds, and its statements."""
    before = list(code.body)
    start_loads_together(code, 0, most_words, required=1)
    if code.body == before:
        return [], []
    branch = next(each.body for each in code.body if each.op is Do.IF)
    assert len([each for each in walk(code.body) if each.op is Do.LOAD]) == len(
        [each for each in walk(before) if each.op is Do.LOAD]
    )
    return [each.detail.name for each in branch if each.op is Do.LOAD], branch


def add_bias(code):
    code.barrier()
    with code.when(code.below(code.thread, 16)):
        place = code.variable(code.index(code.thread), 16)
        code.store(OUT, place, code.load(BIAS, place))


def test_a_load_that_leaves_its_condition_stays_inside_its_buffer():
    code = started()
    add_bias(code)
    names, (clamp, load, *_) = loaded_first(code)
    assert names == ["bias", "matrix"]
    assert (clamp.op, clamp.args[1].number, load.args) == (Op.MIN, 15, (clamp.result,))


def test_the_narrowest_loads_get_the_registers():
    code = started()
    code.load(OUT, code.thread % 4, 4)
    add_bias(code)
    assert loaded_first(code, most_words=4)[0] == ["bias", "matrix"]


def test_what_must_stay():
    code = started()
    code.store(OUT, code.thread % 16, code.load(IDS, code.thread))
    code.load(OUT, code.thread % 16)  # after a store
    code.load(BIAS, code.variable(code.load(IDS, code.thread // 2), 16))  # at a position from memory
    code.load(code.share("sums", "f32", 64), code.thread)
    code.load(HALVES, code.thread)
    with code.loop(16) as step:
        code.load(BIAS, step)
    assert loaded_first(code)[0] == ["ids", "ids", "matrix"]


def test_a_compiler_that_schedules_loads_well_is_left_to_it():
    code = started(replace(LARGE_GPU, is_shader=False))
    add_bias(code)
    assert loaded_first(code)[0] == []
