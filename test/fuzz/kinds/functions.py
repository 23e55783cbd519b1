"""Gradients, and functions that are called several times: under `jit`, or plainly, which tests the plan cache."""

import math

from fuzz.flavours import kind
from fuzz.kinds.elementwise import SMOOTH
from fuzz.variables import Function, Storage


@kind(4, "gradients", "large")
def backward(p):
    p.backward(p.operand("float", test=lambda variable: variable.tensor.requires_grad))


@kind(1, "gradients")
def descend(p):
    leaves = [leaf for leaf in p.leaves if leaf.tensor.grad is not None]
    p.require(leaves)
    leaf = p.choice(leaves)
    for variable in [v for v in p.variables if v.tensor.requires_grad and not v.tensor.is_leaf]:
        p.drop(variable)  # PyTorch would refuse to go back through these after the write
    leaf.storage.exact = False
    p.emit(f"with lib.no_grad(): {leaf}.sub_(({leaf}.grad / 256).tanh()); {leaf}.grad = None")


def _lines(p, shape, state):
    """Choices for a line of a function of (x, y, at, gain). All keep values bounded, however often they run."""
    axis, index = p.randrange(len(shape)), p.basic_index(shape)
    a, b = p.choices(["x", "y", "t", "t", *state], k=2)
    target = p.choice(state * 3 + ["x"])
    part = f"({a} + gain).tanh()"
    places = f"(lib.arange({shape[axis]}) * 3 + at) % {shape[axis]}"  # the device must check these
    return [
        f"t = {p.choice(SMOOTH).format(f'({a} * {b}).tanh()')}",
        f"t = {a}.flip({axis}) * gain + {b}.mean({axis}, keepdim=True)",
        f"t = {a}.narrow({axis}, at, 1) - {b}",
        f"t = F.dropout({a}, dropout) + {b}.softmax({axis})",
        f"{target}{index} = {part}{index}",
        f"{target}.narrow({axis}, at, 1).copy_({part}.mean({axis}, keepdim=True))",
        f"{target}.copy_({target} / 2 + {part})",
        f"{target}.copy_({part}.roll(1, {axis}))",
        f"{target}.mul_(0.5)",
        f"t = {a}.index_select({axis}, {places})",
        f"{target}.copy_({part}.index_select({axis}, {places}))",
        f"{target}{index} = {part}.index_select({axis}, {places}){index}",
        f"{target}.mul_(0.25).index_add_({axis}, {places}, {part})",
    ]


@kind(2, "functions", "functions")
def define(p):
    """A function that reads and writes its arguments and closed-over tensors, which may all alias."""
    like = p.operand("float", rank=1, gradient=False)
    name, shape = p.new_name("f"), like.shape
    state = [p.data(shape, "float32", gradient=False) for _ in range(p.randint(1, 2))]
    names = [str(each) for each in state]
    lines = ["t = x + y", *(p.choice(_lines(p, shape, names)) for _ in range(p.randint(1, 5)))]
    results = ["t", "t", "t.mean()", "x.clone()", f"y{p.basic_index(shape)} + 1", f"{names[0]}.clone()"]
    lines.append(f"return {p.choice(results[:3])}.clone(), {p.choice(results[2:])}")
    jitted = p.chance(0.7)
    p.emit("@jit\n" * jitted + f"def {name}(x, y, at, gain):" + "".join(f"\n    {line}" for line in lines))
    p.functions.append(function := Function(name, shape, state, jitted))
    for _ in range(p.randint(2, 3)):
        _call(p, function)


def _call(p, function):
    p.require(not any(each.storage.saved for each in function.state))
    x, y = (p.shaped(function.shape, "float32", gradient=False) for _ in range(2))
    p.require(x.writable and not x.storage.saved)
    at, gain = p.randrange(min(function.shape)), p.pick(0.5, -0.5, 1.0, 0.0)
    computed = p.pick("", " * 1")
    # A new Python number makes `jit` record again, and a new tensor does not.
    numbers = f"lib.tensor({at}){computed}, lib.tensor({gain})" if function.jitted or p.chance(0.3) else f"{at}, {gain}"
    for each in (x, *function.state):
        each.storage.exact = False
    results = p.new_name("results")
    p.emit(f"{results} = {function.name}({x}, {y}, {numbers})")
    made = [p.assign(f"{results}[{i}]", Storage(False)) for i in range(2) if p.chance(0.8)]
    p.emit(f"del {results}")
    if not function.jitted:
        p.realize([*made, *function.state])
    for each in made:
        p.tame(each)


@kind(4, "functions", "functions")
def call(p):
    p.require(p.functions)
    _call(p, p.choice(p.functions))


@kind(1, "functions")
def train(p):
    """A few steps of an optimizer, with results in between that still need the older weights."""
    x = p.operand("float", rank=1, gradient=False)
    shape, w, step = (p.size(), x.shape[-1]), p.new_name("w"), p.new_name("step")
    p.require(p.fits(shape, (*x.shape[:-1], shape[0])))
    # A large eps keeps Adam from magnifying the rounding of a gradient near 0.
    optimizer = p.pick("SGD([{}], 0.25, momentum=0.5)", "SGD([{}], 0.25)", "AdamW([{}], 0.25, eps=0.125)").format(w)
    p.emit(f"{w} = data({shape}, 'float32', 2).requires_grad_(); {w}_optimizer = lib.optim.{optimizer}")
    weight = p.pick(w, f"{w}[lib.arange({shape[0]}) * 2 % {shape[0]}]")
    outputs = f"(F.linear(x, {weight}) / {4 * math.isqrt(shape[1])}).tanh()"
    lines = [f"loss = {outputs}.square().sum() / {math.prod(x.shape[:-1])}", "loss.backward()"]
    accumulates = p.chance(0.25)
    lines += [f"{w}_optimizer.step()", f"{w}_optimizer.zero_grad({p.chance(0.7)})"] * (not accumulates)
    body = "".join(f"\n    {line}" for line in [*lines, "return loss.detach()"])
    p.emit("@jit\n" * p.chance(0.7) + f"def {step}(x):{body}")
    for _ in range(p.randint(3, 4)):
        p.assign(f"{step}({p.shaped(x.shape, 'float32', gradient=False)})", Storage(False))
        if p.chance(0.5):
            p.assign(f"{w}.{'grad' if accumulates else 'detach()'} * 2", Storage(False))
    p.emit(f"read({w}.grad)" if accumulates else f"read({w})")
