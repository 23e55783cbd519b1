"""The kinds of statement in a random program. `generate(seed)` gives the same program on every machine."""

import contextlib
import math

import lazygrad as lg
from fuzz.state import Function, Program, StatementError, Storage, UnsuitableError

KINDS = []
SMOOTH = (
    "{}.tanh()",
    "{}.sigmoid()",
    "({} / 8).exp()",
    "({0} * {0} + 1).log()",
    "({0} * {0} + 1).rsqrt()",
    "({0} * {0} + 1).sqrt()",
    "({} / 16).sin()",
    "{}.erf()",
    "({} / 8) ** 2",
    "({} / 16) ** 3",
    "{} / 3",
    "F.gelu({})",
    "F.gelu({}, approximate='tanh')",
    "F.silu({})",
)


def kind(weight):
    def register(function):
        KINDS.extend([function] * weight)
        return function

    return register


@kind(2)
def new_input(p):
    if p.chance(0.7):
        return p.data(p.shape())
    made = p.pick(f"lib.zeros({p.shape(2)})", f"lib.full({p.shape(2)}, 1.5)", f"lib.arange({p.size()}) % 7")
    p.result(made)


@kind(4)
def smooth(p):
    p.result(p.choice(SMOOTH).format(p.operand("float")), exact=False)


@kind(3)
def unary(p):
    x = p.operand(exact=True)
    numeric = ("-{}", "{}.abs()", "{} * 2", "{} + 1", "3 - {}", "{} * 0.5", "{} > 1", "{}.relu()", "{}.clamp(0, 2)")
    forms = {
        "bool": ("~{}", "{} * 2", "{} + 0.5"),
        "int": (*numeric, "{} // 3", "{} % 3", "{} & 5", "{} / 4"),
        "half": numeric,
        "float": (*numeric, "{}.floor()", "{}.round()", "{}.sign()", "{} % 2"),
    }
    p.result(p.choice(forms[x.kind]).format(x))


@kind(6)
def arithmetic(p):
    x = p.operand("float half int")
    y = p.partner(x.shape, p.choice(p.dtypes) if p.chance(0.3) and x.exact else x.dtype, exact=x.exact)
    # A result in half precision is rounded, and so would be its gradient.
    p.require("half" not in (x.kind, y.kind) or not (x.tensor.requires_grad or y.tensor.requires_grad))
    a, b = p.sample([x, y], 2)
    if x.kind == y.kind == "float" and p.chance(0.2):
        p.result(f"{a} / ({b} * {b} + 1)", exact=False)
    else:
        p.result(f"{a} {p.choice('+*' if y.kind == 'bool' else '+-*')} {b}")


@kind(3)
def select(p):
    x = p.operand("float half int", exact=True)
    y = p.partner(x.shape, x.dtype, exact=True)
    forms = ["lib.maximum({0}, {1})", "lib.minimum({0}, {1})", "{0} < {1}", "{0} == {1}", "{0}.masked_fill({1} > 0, 2)"]
    forms += ["lib.where({0} >= {1}, {0}, {1} * 2)"] + ["{0} // ({1} | 1)", "{0} % ({1} | 1)"] * (x.kind == "int")
    p.result(p.choice(forms).format(x, y))


@kind(2)
def cast(p):
    x, dtype = p.operand(exact=True), p.choice(p.dtypes)
    p.require(dtype != x.dtype and (dtype != "uint8" or x.values.min() >= 0))
    p.result(f"{x}.detach().to(lib.{dtype})")


@kind(7)
def view(p):
    x = p.operand(rank=1)
    axis, rank = p.axis(x), len(x.shape)
    form = p.pick("index", "index", "permute", "permute", "unsqueeze", "expand", "unfold", "detach")
    if form == "index":
        p.view(f"{x}{p.basic_index(x.shape)}", x)
    elif form == "permute":
        p.view(f"{x}.permute({p.sample(range(rank), rank)})", x)
    elif form == "unsqueeze":
        p.require(rank < 4)
        p.view(f"{x}.unsqueeze({p.randint(0, rank)})", x)
    elif form == "expand":
        shape = (*x.shape[:axis], p.size(), *x.shape[axis:])
        p.require(p.fits(shape))
        p.view(f"{x}.unsqueeze({axis}).expand({shape})", x, overlaps=True)
    elif form == "unfold":
        size = p.randint(1, min(4, x.shape[axis]))
        p.require(p.fits((*x.shape, size)))
        p.view(f"{x}.unfold({axis}, {size}, {p.randint(1, 3)})", x, overlaps=True)
    else:
        p.view(f"{x}.detach()", x)


@kind(3)
def reshape(p):
    x = p.operand(rank=1)
    left, shape = math.prod(x.shape), []
    for _ in range(p.randint(0, 3)):
        shape.append(p.choice([size for size in range(1, min(left, 300) + 1) if left % size == 0]))
        left //= shape[-1]
    if x.contiguous:
        p.view(f"{x}.view({(*shape, left)})", x, contiguous=True)
    else:
        p.result(f"{x}.reshape({(*shape, left)}).clone()")  # whether the reshape alone is a view depends on strides


@kind(3)
def rearrange(p):
    x = p.operand(rank=1)
    axis = p.axis(x)
    form = p.pick("flip", "roll", "pad", "cat", "cat", "stack", "tril", "clone")
    p.require(p.fits((*x.shape, 3)) or form in ("flip", "roll", "clone"))
    if form == "cat":
        y = p.shaped((*x.shape[:axis], p.pick(1, 3, 4, x.shape[axis]), *x.shape[axis + 1 :]), x.dtype)
        parts = ", ".join(str(p.pick(x, y)) for _ in range(p.pick(0, 0, 1, 4)))
        p.result(f"lib.cat([{x}, {y}, {parts}], {axis})".replace(", ]", "]"))
    elif form == "stack":
        p.result(f"lib.stack([{x}, {p.shaped(x.shape, x.dtype)}], {p.randint(0, len(x.shape))})")
    elif form == "pad":
        widths = tuple(p.pick(0, 1, 2, 4) for _ in range(2 * p.randint(1, min(2, len(x.shape)))))
        p.result(f"F.pad({x}, {widths}, value=1).clone()")
    elif form == "tril":
        p.require(len(x.shape) > 1)
        p.result(f"{x}.{p.pick('tril', 'triu')}({p.randint(-2, 2)})")
    else:
        p.result({"flip": f"{x}.flip({axis})", "roll": f"{x}.roll(3, {axis})", "clone": f"{x}.clone()"}[form])


@kind(6)
def reduce(p):
    x = p.operand(rank=1)
    axes = sorted(p.sample(range(len(x.shape)), p.pick(1, 1, p.randint(1, len(x.shape)))))
    keep = p.chance(0.5)
    forms = {"float": ["sum", "sum", "mean", "var"], "half": ["sum"], "int": ["sum"], "bool": ["sum", "any", "all"]}
    forms = forms[x.kind] + ["amax", "amin", "argmax", "argmin", "max"] * (x.kind != "bool" and bool(x.exact))
    form = p.choice(forms)
    if form == "var":
        p.result(f"{x}.var({axes}, correction=0, keepdim={keep})", exact=False)
    elif form in ("argmax", "argmin", "any", "all", "max"):
        p.result(f"{x}.{form}({axes[0]}, keepdim={keep})" + f"[{p.randrange(2)}]" * (form == "max"))
    else:
        # PyTorch rounds the partial sums of halves.
        p.result(f"{x}{'.float()' * (x.kind == 'half')}.{form}({axes}, keepdim={keep})", exact=form != "mean")


@kind(3)
def normalize(p):
    x = p.operand("float", rank=1)
    axis, last = p.axis(x), x.shape[-1:]
    form = p.pick("softmax", "log_softmax", "logsumexp", "masked", "layer_norm", "rms")
    if form == "layer_norm":
        expression = f"F.layer_norm({x}, {last}, {p.shaped(last, 'float32')}, {p.shaped(last, 'float32')}, 0.5)"
    elif form == "rms":
        expression = f"{x} * (({x} * {x}).mean({axis}, keepdim=True) + 0.5).rsqrt()"
    elif form == "masked":
        expression = f"{x}.masked_fill(lib.arange({last[0]}) % 3 == 1, float('-inf')).softmax(-1)"
    else:
        expression = f"{x}.{form}({axis})"
    p.result(expression, exact=False)


@kind(5)
def matmul(p):
    x = p.operand("float", rank=1)
    *batch, k = x.shape
    n, form = p.size(), p.pick("right", "right", "left", "linear", "linear", "vector", "batched", "gram", "by hand")
    p.require(p.fits((*batch, n)))
    if form == "right":
        p.result(f"{x} @ {p.shaped((k, n), 'float32')}")
    elif form == "linear":
        p.result(f"F.linear({x}, {p.shaped((n, k), 'float32')}, {p.shaped((n,), 'float32')})")
    elif form == "vector":
        p.result(f"{x} @ {p.shaped((k,), 'float32')}")
    elif form == "by hand":
        p.require(math.prod((*batch, n, k)) < 2e6)
        p.result(f"({x}.unsqueeze(-2) * {p.shaped((n, k), 'float32')}).sum(-1)")
    else:
        p.require(batch and p.fits((*batch[:-1], n, k), (*batch[:-1], k, k if form == "gram" else 1)))
        if form == "left":
            p.result(f"{p.shaped((n, batch[-1]), 'float32')} @ {x}")
        elif form == "gram":
            p.result(f"{x}.transpose(-1, -2) @ {x}")
        else:
            p.result(f"{x} @ {p.shaped((*(p.pick(1, size, size) for size in batch[:-1]), k, n), 'float32')}")


@kind(1)
def attention(p):
    batch, kv_heads, group = p.randint(1, 2), p.randint(1, 2), p.randint(1, 2)
    queries, keys, width = p.pick(1, 1, 5, 33, 70), p.pick(1, 7, 33, 64, 130), p.pick(3, 4, 8, 16, 20, 64)
    q = p.shaped((batch, kv_heads * group, queries, width), "float32")
    k, v = (p.shaped((batch, kv_heads, keys, width), "float32") for _ in range(2))
    mask = f"(lib.arange({keys}) * lib.arange({queries})[:, None]) % 3 == 0"
    options = p.pick(
        "", ", is_causal=True", f", attn_mask={mask}", f", attn_mask=data({(queries, keys)}, 'float32', 1)"
    )
    p.result(f"F.scaled_dot_product_attention({q} / 4, {k}, {v}, enable_gqa=True{options})", exact=False)


@kind(1)
def convolution(p):
    channels, groups = p.pick(1, 3, 4), p.pick(1, 1, 2)
    x = p.shaped((p.randint(1, 3), channels * groups, p.randint(5, 12), p.randint(5, 17)), "float32", exact=True)
    if p.chance(0.3):
        return p.result(f"F.{p.pick('max', 'avg')}_pool2d({x}, {p.pick(2, 4)}, {p.randint(1, 2)}, {p.randint(0, 1)})")
    weight = p.shaped((groups * p.pick(1, 5, 8), channels, p.randint(1, 3), p.randint(1, 3)), "float32")
    p.result(f"F.conv2d({x}, {weight}, None, {p.randint(1, 2)}, {p.randint(0, 2)}, {p.randint(1, 2)}, {groups})")


@kind(1)
def cross_entropy(p):
    x = p.operand("float", test=lambda variable: len(variable.shape) == 2)
    targets, reduction = p.index(x.shape[:1], x.shape[1]), p.pick("mean", "sum", "none")
    p.result(f"F.cross_entropy({x}, {targets}, reduction={reduction!r})", exact=False)


@kind(2)
def order(p):
    x = p.operand("float int", rank=1, exact=True)
    axis = p.axis(x)
    top = f"{x}.detach().topk({p.randint(1, min(x.shape[axis], 50))}, {axis})[0]"  # ties may pick any index
    p.result(p.pick(f"{x}.cumsum({axis})", top, f"{x}.sort(dim={axis}, descending={p.chance(0.5)}, stable=True)[1]"))


@kind(4)
def gather(p):
    x = p.operand(rank=1)
    axis, count = p.axis(x), p.size()
    size, shape = x.shape[axis], (*x.shape[:axis], count, *x.shape[axis + 1 :])
    p.require(p.fits((*shape, 2)))
    forms = [f"{x}.gather({axis}, {p.index(shape, size)})", f"{x}.index_select({axis}, {p.index((count,), size)})"]
    forms.append(f"{x}[{':, ' * axis}{p.index((count, 2), size)} - {p.pick(0, size)}]")
    if axis + 1 < len(x.shape):
        forms.append(f"{x}[{':, ' * axis}{p.index((count,), size)}, {p.index((count,), x.shape[axis + 1])}]")
    p.result(p.choice(forms))


@kind(2)
def scatter(p):
    x = p.operand("float int", rank=1)
    axis, count = p.axis(x), p.size()
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    values = p.shaped(shape, x.dtype)
    if p.chance(0.5):
        p.result(f"{x}.scatter_add({axis}, {p.index(shape, x.shape[axis])}, {values})")
    else:
        p.result(f"{x}.index_add({axis}, {p.index((count,), x.shape[axis])}, {values})")


def _target(p, kinds="float half int bool"):
    return p.operand(kinds, rank=1, gradient=False, test=lambda v: v.writable and not v.storage.saved)


def _source(p, target, shape, gradient=False):
    """A value to write. One that may overlap the target is cloned, since PyTorch leaves that undefined."""
    value = p.partner(shape, target.dtype, gradient=gradient)
    return f"{value}.clone()" if value.storage is target.storage else str(value)


@kind(7)
def write(p):
    x = _target(p)
    index, axis = p.basic_index(x.shape), p.axis(x)
    shape = tuple(eval(f"x{index}", {"x": x.tensor}).shape)
    p.require(0 not in shape)
    form = p.pick("set", "set", "fill", "whole", "part", "self", "mask", "rows")
    operator = "^=" if x.kind == "bool" else p.pick("+=", "-=")
    if form == "set":
        statement = f"{x}{index} = {_source(p, x, shape)}"
    elif form == "fill":
        statement = f"{x}{index} = {p.randint(0, 1)}"
    elif form == "part":
        statement = f"{x}{index} {operator} {_source(p, x, shape)}"
    elif form == "self":
        statement = p.pick(f"{x} {operator} {x}.flip({axis})", f"{x}[1:] = {x}[:-1].clone()")
    elif form == "mask":
        statement = f"{x}[{p.shaped(x.shape, 'bool')}.clone()] = {p.randint(0, 1)}"
    elif form == "rows":
        rows = p.sample(range(x.shape[0]), p.randint(1, min(x.shape[0], 5)))
        statement = f"{x}[lib.tensor({rows})] = {_source(p, x, (len(rows), *x.shape[1:]))}"
    else:
        statement = p.pick("{}.copy_({})", f"{{}} {operator} {{}}").format(x, _source(p, x, x.shape))
    x.storage.exact = all(operand.exact for operand in p.used)
    p.emit(statement)


@kind(1)
def write_with_gradient(p):
    x = p.operand("float", rank=1)
    index = p.basic_index(x.shape)
    shape = tuple(eval(f"x{index}", {"x": x.tensor}).shape)
    p.require(0 not in shape)
    value, name = p.partner(shape, "float32"), p.new_name("copy")
    p.emit(f"{name} = {x}.clone(); {name}{index} {p.pick('=', '+=')} {value}")
    p.result(f"{name}.clone(); del {name}")


def _leaves(p):
    return [variable for variable in p.variables if variable.tensor.requires_grad and variable.tensor.is_leaf]


@kind(4)
def backward(p):
    x = p.operand("float", test=lambda variable: variable.tensor.requires_grad)
    weights = f"data({x.shape}, 'float32', {p.randrange(1000)})"
    p.emit(f"({x} * {weights}).sum().backward(retain_graph=True)")
    for leaf in p.sample(_leaves(p), len(_leaves(p))):  # one at a time, so each plan leaves work for the next
        if leaf.tensor.grad is not None and p.chance(0.7):
            p.emit(f"read({leaf}.grad)")


@kind(1)
def descend(p):
    leaves = [leaf for leaf in _leaves(p) if leaf.tensor.grad is not None]
    p.require(leaves)
    leaf = p.choice(leaves)
    for variable in [v for v in p.variables if v.tensor.requires_grad and not v.tensor.is_leaf]:
        p.drop(variable)  # PyTorch would refuse to go back through these after the write
    leaf.storage.exact = False
    p.emit(f"with lib.no_grad(): {leaf}.sub_(({leaf}.grad / 256).tanh()); {leaf}.grad = None")


@kind(2)
def define_jit(p):
    """A function that reads a closed-over tensor, and may write another."""
    x = p.operand("float", rank=1, gradient=False)
    y, name = p.partner(x.shape, "float32", gradient=False), p.new_name("f")
    inner = p.choice(SMOOTH).format(f"(x * {y}).tanh()")
    body = p.pick(inner, f"({inner}).mean({p.axis(x)})", f"({inner}).softmax(-1)", f"x{p.basic_index(x.shape)} + 1")
    function = Function(name, x, [y])
    if p.chance(0.5):
        function.writes = state = p.data(x.shape, "float32", gradient=False)
        function.closes_over.append(state)
        state.storage.exact, index = False, p.basic_index(x.shape)
        body = f"({state}{index}.add_(x{index}.tanh()), ({body}) + {state}.mean())[1]"
    p.emit(f"{name} = jit(lambda x: {body})")
    p.functions.append(function)
    for _ in range(2):
        _call(p, function)


def _call(p, function):
    p.require(not (function.writes and function.writes.storage.saved))
    argument = p.shaped(function.argument.shape, "float32", gradient=False)
    shared = function.writes and argument.storage is function.writes.storage
    if function.writes:
        function.writes.storage.exact = False
    result = p.assign(f"{function.name}({argument}{'.clone()' * bool(shared)})", Storage(False))
    p.tame(result)


@kind(3)
def call_jit(p):
    p.require(p.functions)
    _call(p, p.choice(p.functions))


@kind(4)
def read(p):
    p.require(p.variables)
    chosen = p.sample(p.variables, min(len(p.variables), p.pick(1, 1, 2, 3)))
    p.emit(f"read({chosen[0]})" if len(chosen) == 1 else f"realize({', '.join(map(str, chosen))})")


def generate(seed):
    """The statements of a program. It leaves numpy as the default device."""
    lg.set_default_device("numpy")
    p = Program(seed)
    try:
        p.data(p.shape(p.randint(1, 3)), "float32")
        length = p.randint(10, p.pick(30, 30, 70))
        while len(p.statements) < length:
            p.used = []
            try:
                p.choice(KINDS)(p)
            except UnsuitableError:
                continue
            # What the program no longer names may be fused away, or overwritten.
            needed = _leaves(p) + [v for f in p.functions for v in (f.argument, *f.closes_over)] + p.variables[-1:]
            for variable in p.used:
                if variable not in needed and p.chance(0.5):
                    p.drop(variable)
        p.used = []
        with contextlib.suppress(UnsuitableError):
            backward(p)
        if p.chance(0.5):
            p.emit(f"realize({', '.join(map(str, p.variables))})")
        for variable in p.sample(p.variables, len(p.variables)):
            p.emit(f"read({variable})")
    except StatementError:
        pass
    return p.statements
