"""Inputs, and statements that work on each element or only move elements."""

import math

from fuzz.flavours import kind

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


@kind(2, "non-finite")
def new_input(p):
    if p.chance(0.7):
        return p.data(p.shape())
    made = p.pick(f"lib.zeros({p.shape(2)})", f"lib.full({p.shape(2)}, 1.5)", f"lib.arange({p.size()}) % 7")
    p.result(made)


@kind(4, "gradients", "non-finite")
def smooth(p):
    x, form = p.operand("float"), p.choice(SMOOTH)
    p.require(form != "F.gelu({})" or x.finite)  # PyTorch's CPU build makes NaN of inf
    p.result(form.format(x), exact=False)


@kind(3, "writes", "non-finite")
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


@kind(6, "writes", "gradients", "large", "non-finite")
def arithmetic(p):
    x = p.operand("float half int")
    y = p.partner(x.shape, p.choice(p.dtypes) if p.chance(0.3) and x.exact else x.dtype, exact=x.exact)
    # A result in half precision is rounded, and so would be its gradient.
    p.require("half" not in (x.kind, y.kind) or not (x.tensor.requires_grad or y.tensor.requires_grad))
    p.require(x is not y or x.finite)  # a driver may take x - x for 0
    a, b = p.sample([x, y], 2)
    if x.kind == y.kind == "float" and p.chance(0.2):
        p.result(f"{a} / ({b} * {b} + 1)", exact=False)
    else:
        p.result(f"{a} {p.choice('+*' if y.kind == 'bool' else '+-*')} {b}")


@kind(3, "non-finite")
def select(p):
    x = p.operand("float half int", exact=True)
    y = p.partner(x.shape, x.dtype, exact=True)
    forms = ["lib.maximum({0}, {1})", "lib.minimum({0}, {1})", "{0} < {1}", "{0} == {1}", "{0}.masked_fill({1} > 0, 2)"]
    forms += ["lib.where({0} >= {1}, {0}, {1} * 2)"] + ["{0} // ({1} | 1)", "{0} % ({1} | 1)"] * (x.kind == "int")
    p.result(p.choice(forms).format(x, y))


@kind(2, "non-finite")
def cast(p):
    x, dtype = p.operand(exact=True), p.choice(p.dtypes)
    p.require(dtype != x.dtype and (dtype != "uint8" or x.values.min() >= 0))
    p.require("int" not in dtype or x.finite)
    p.result(f"{x}.detach().to(lib.{dtype})")


@kind(1, "writes")
def crowd(p):
    """More operands than a kernel may bind, or more steps than it may hold."""
    x = p.operand("float", rank=1)
    p.require(math.prod(x.shape) < 5000)
    count = p.pick(7, 9, 14, 35)
    many = f"[data({x.shape}, 'float32', i) for i in range({count})]"
    forms = [
        f"sum({many}, {x})",
        f"lib.stack([{x}, *{many}]).sum(0)",
        f"sum([{x}.roll(i, -1) * (i % 2) for i in range({count})])",
    ]
    forms.append(f"sum([{x} * (i % 3 - 1) for i in range({5 * count})])")
    p.result(p.choice(forms))


@kind(7, "writes", "functions", "gradients", "large", "non-finite")
def view(p):
    x = p.operand(rank=1)
    axis, rank = p.axis(x), len(x.shape)
    form = p.pick("index", "index", "permute", "permute", "unsqueeze", "expand", "unfold", "detach", "split", "narrow")
    if form == "index":
        p.view(f"{x}{p.basic_index(x.shape)}", x)
    elif form == "split":
        p.view(p.piece(x, axis, x.shape[axis], p.randint(1, x.shape[axis])), x, writable=not x.tensor.requires_grad)
    elif form == "narrow":
        length = p.randint(1, x.shape[axis])
        p.view(f"{x}.narrow({axis}, {p.index((), x.shape[axis] - length + 1)}, {length})", x)
    elif form == "permute":
        p.view(f"{x}.permute({p.sample(range(rank), rank)})", x)
    elif form == "unsqueeze":
        p.require(rank < 4)
        p.view(f"{x}.unsqueeze({p.randint(0, rank)})", x)
    elif form == "expand":
        shape = (*x.shape[:axis], p.size(), *x.shape[axis:])
        p.require(p.fits(shape))
        p.view(f"{x}.unsqueeze({axis}).expand({shape})", x, writable=False)
    elif form == "unfold":
        size = p.randint(1, min(4, x.shape[axis]))
        p.require(p.fits((*x.shape, size)))
        p.view(f"{x}.unfold({axis}, {size}, {p.randint(1, 3)})", x, writable=False)
    else:
        p.view(f"{x}.detach()", x)


@kind(3, "writes", "gradients", "non-finite")
def reshape(p):
    x = p.operand(rank=1)
    shape = p.factors(math.prod(x.shape))
    if x.contiguous:
        p.view(f"{x}.view({shape})", x, contiguous=True)
    else:
        p.result(f"{x}.reshape({shape}).clone()")  # whether the reshape alone is a view depends on strides


@kind(1, "writes", "non-finite")
def shuffle(p):
    """Transposes and reshapes in turn, whose index expressions are full of divisions that do not cancel."""
    x = p.operand(rank=1)
    expression = str(x)
    for _ in range(p.pick(2, 2, 3, 8)):
        shape = p.factors(math.prod(x.shape))
        expression += f".reshape({shape}).permute({p.sample(range(len(shape)), len(shape))})"
        expression += f".flip({p.randrange(len(shape))})" * p.chance(0.3)
    p.result(f"{expression}.clone()")


@kind(3, "writes", "gradients", "non-finite")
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
