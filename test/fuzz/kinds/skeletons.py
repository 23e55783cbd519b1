"""Statements that need a kernel of their own kind: reductions, products, attention, windows, sorts and scatters."""

import math

from fuzz.flavours import kind


@kind(6, "writes", "gradients", "large", "non-finite")
def reduce(p):
    x = p.operand(rank=1)
    axes = sorted(p.sample(range(len(x.shape)), p.pick(1, 1, p.randint(1, len(x.shape)))))
    keep = p.chance(0.5)
    forms = {"float": ["sum", "sum", "mean", "var"], "half": ["sum"], "int": ["sum"], "bool": ["sum", "any", "all"]}
    forms = forms[x.kind] + ["amax", "amin", "argmax", "argmin", "max"] * (x.kind != "bool" and bool(x.exact))
    form = p.choice(forms)
    p.require(form != "var" or x.finite)
    if form == "var":
        p.result(f"{x}.var({axes}, correction=0, keepdim={keep})", exact=False)
    elif form in ("argmax", "argmin", "any", "all", "max"):
        p.result(f"{x}.{form}({axes[0]}, keepdim={keep})" + f"[{p.randrange(2)}]" * (form == "max"))
    else:
        # PyTorch rounds the partial sums of halves.
        p.result(f"{x}{'.float()' * (x.kind == 'half')}.{form}({axes}, keepdim={keep})", exact=form != "mean")


@kind(3, "writes", "large", "non-finite")
def statistics(p):
    """Reductions over the same rows that can share a kernel, and values for each element made from them."""
    x = p.operand("float", rank=1, exact=True)
    axis, y, made = p.axis(x), p.shaped(x.shape, "float32", exact=True), []
    for _ in range(p.pick(2, 2, 3, 7)):
        source = p.pick(x, x, y, f"({x} * 2 + {y})", f"{x}.flip({axis})", *[f"({x} - {each})" for each in made[-1:]])
        form = p.pick("sum", "amax", "amin", "argmax")
        made.append(p.result(f"{source}.{form}({axis}, keepdim=True)"))
        if not made[-1].exact:
            break
    each = p.choice(made)
    made.append(p.result(p.pick(f"{y} + {each}", f"{x} * 2 + {each}.flip({p.axis(x)})", f"{each} + {made[0]}")))
    p.realize_some(made)


@kind(3, "gradients", "large", "non-finite")
def normalize(p):
    x = p.operand("float", rank=1)
    axis, last = p.axis(x), x.shape[-1:]
    form = p.pick("softmax", "log_softmax", "logsumexp", "masked", "layer_norm", "rms")
    if form == "layer_norm":
        expression = f"F.layer_norm({x}, {last}, {p.shaped(last, x.dtype)}, {p.shaped(last, x.dtype)}, 0.5)"
    elif form == "rms":
        expression = f"{x} * (({x} * {x}).mean({axis}, keepdim=True) + 0.5).rsqrt()"
    elif form == "masked":
        expression = f"{x}.masked_fill(lib.arange({last[0]}) % 3 == 1, float('-inf')).softmax(-1)"
    else:
        expression = f"{x}.{form}({axis})"
    p.require(form != "layer_norm" or not p.flavour.non_finite)  # inf times a value near 0 could be anything
    if form in ("softmax", "masked"):  # small shares would hide below the tolerance
        expression += f" * {min(x.shape[axis] if form == 'softmax' else last[0], 4096) // 8 + 1}"
    p.result(expression, exact=False)


@kind(5, "writes", "gradients", "large", "non-finite", "halves")
def matmul(p):
    x = p.operand("float", rank=1)
    *batch, k = x.shape
    n, form = p.size(), p.pick("right", "right", "left", "linear", "linear", "vector", "batched", "gram", "by hand")
    p.require(p.fits((*batch, n)))
    if form == "right":
        p.result(f"{x} @ {p.shaped((k, n), x.dtype)}")
    elif form == "linear":
        p.result(f"F.linear({x}, {p.shaped((n, k), x.dtype)}, {p.shaped((n,), x.dtype)})")
    elif form == "vector":
        p.result(f"{x} @ {p.shaped((k,), x.dtype)}")
    elif form == "by hand":
        p.require(math.prod((*batch, n, k)) < 2e6)
        p.result(f"({x}.unsqueeze(-2) * {p.shaped((n, k), x.dtype)}).sum(-1)")
    else:
        p.require(batch and p.fits((*batch[:-1], n, k), (*batch[:-1], k, k if form == "gram" else 1)))
        if form == "left":
            p.result(f"{p.shaped((n, batch[-1]), x.dtype)} @ {x}")
        elif form == "gram":
            p.result(f"{x}.transpose(-1, -2) @ {x}")
        else:
            p.result(f"{x} @ {p.shaped((*(p.pick(1, size, size) for size in batch[:-1]), k, n), x.dtype)}")


@kind(2, "skeletons", "large", "non-finite", "halves", "halves", "halves")
def fresh_matmul(p):
    """Shapes that fill tiles, overhang them or split the sum, in any dtype, with an epilogue."""
    sides = (1, 2, 3, 16, 17, 32, 40, 64, 65, 128, 132, 200, 260)
    m, n, k = p.choice(sides), p.choice(sides), p.pick(3, 4, 16, 20, 33, 64, 136, 1100, 2048, 4100, 17000)
    m, n, k = map(p.resized, (m, n, k))
    batch, dtype = (
        p.pick((), (), (), (2,), (3,)),
        p.pick(*["float32"] * 5, "float16", "bfloat16", "float64", "int32", "int64"),
    )
    dtype = p.flavour.dtype or dtype
    p.require(math.prod((*batch, m, n, k)) < 2e7 and p.fits((*batch, m, n)))
    a, b = p.shaped((*batch, m, k), dtype), p.shaped((*p.pick(batch, ()), k, n), dtype)
    # PyTorch rounds the partial sums of long products of halves.
    product = f"({a}.float() @ {b}.float())" if a.kind == "half" and (k > 64 or p.chance(0.5)) else f"({a} @ {b})"
    epilogue = p.pick("", f" + {p.partner((m, n), dtype)}", ".mT * 2", ".sum(-1)" * (a.kind != "half"))
    p.result(product + epilogue)


@kind(2, "skeletons", "skeletons", "halves")
def attention(p):
    batch, kv_heads, group = p.randint(1, 2), p.randint(1, 2), p.randint(1, 2)
    queries, keys = p.pick(1, 1, 2, 4, 5, 33, 64, 70), p.pick(1, 7, 33, 64, 130, 300)
    batch, queries, keys = p.resized(batch), p.resized(queries), p.resized(keys)
    p.require(batch * queries * keys in range(1, 300_000))
    width, dtype = p.pick(3, 4, 8, 16, 20, 32, 64), p.pick(*["float32"] * 5, "float16", "bfloat16", "float64")
    dtype = p.flavour.dtype or dtype
    q = p.shaped((batch, kv_heads * group, queries, width), dtype)
    k = p.shaped((batch, kv_heads, keys, width), dtype)
    v = p.shaped((batch, kv_heads, keys, p.pick(width, width, 8)), dtype)
    pattern = f"(lib.arange({keys}) * lib.arange({queries})[:, None]) % 3 == 0"
    shape = p.pick((queries, keys), (batch, 1, 1, keys), (kv_heads * group, queries, keys))
    masks = [pattern, f"data({shape}, 'bool', 1)", f"data({shape}, {dtype!r}, 1)"]
    options = p.pick("", ", is_causal=True", f", attn_mask={p.choice(masks)}")
    if p.chance(0.35):
        length = p.randint(1, keys)
        options += f", key_length={p.pick(length, f'lib.tensor({length})')}"
        if p.chance(0.5) and not (k.tensor.requires_grad or v.tensor.requires_grad):
            unused = f"lib.arange({keys})[:, None] >= {length}"
            k, v = (f"{each}.masked_fill({unused}, float('nan'))" for each in (k, v))
    options += ", dropout_p=dropout" * p.chance(0.15)
    p.result(f"attend({q} / 4, {k}, {v}, enable_gqa=True{options})", exact=False)


@kind(1, "gradients")
def dropout(p):
    p.result(f"F.dropout({p.operand('float')}, dropout).clone()")


@kind(2, "skeletons", "halves", "halves")
def convolution(p):
    channels, groups = p.pick(1, 3, 4, 16), p.pick(1, 1, 2)
    dtype, more = ("float32", 0) if p.flavour.dtype is None else (p.flavour.dtype, 16)  # more than a few rows
    channels += more
    batch, height, width = (p.resized(p.randint(*ends)) for ends in ((1, 3), (5, 12), (5, 17)))
    p.require(batch and min(height, width) >= 5)
    x = p.shaped((batch, channels * groups, height, width), dtype, exact=True)
    form, kernel = p.pick("pool", "plain", "plain", "transposed"), (p.randint(1, 3), p.randint(1, 3))
    if form == "pool":
        p.result(f"F.{p.pick('max', 'avg')}_pool2d({x}, {p.pick(2, 4)}, {p.randint(1, 2)}, {p.randint(0, 1)})")
    elif form == "transposed":
        weight = p.shaped((channels * groups, p.pick(1, 5) + more, *kernel), dtype)
        p.result(f"F.conv_transpose2d({x}, {weight}, None, {p.randint(1, 2)}, {p.randint(0, 1)}, groups={groups})")
    else:
        weight = p.shaped((groups * (p.pick(1, 5, 8, 16) + more), channels, *kernel), dtype)
        p.result(f"F.conv2d({x}, {weight}, None, {p.randint(1, 2)}, {p.randint(0, 2)}, {p.randint(1, 2)}, {groups})")


@kind(1, "gradients", "large")
def cross_entropy(p):
    x = p.operand("float", test=lambda variable: len(variable.shape) == 2)
    targets, reduction = p.index(x.shape[:1], x.shape[1]), p.pick("mean", "sum", "none")
    p.result(f"F.cross_entropy({x}, {targets}, reduction={reduction!r})", exact=False)


@kind(2, "skeletons", "large", "non-finite")
def order(p):
    x = p.operand("float int", rank=1, exact=True)
    axis = p.axis(x)
    count = p.randint(1, min(x.shape[axis], p.pick(50, 50, 5000)))
    top = f"{x}.detach().topk({count}, {axis})[0]"  # ties may pick any index
    p.result(p.pick(f"{x}.cumsum({axis})", top, f"{x}.sort(dim={axis}, descending={p.chance(0.5)}, stable=True)[1]"))


@kind(1, "skeletons", "large")
def product_of_signs(p):
    x = p.operand("float int", rank=1, exact=True)
    p.result(f"lib.where({x} > 1, -1, 1).to({x}.dtype).{p.pick('prod', 'cumprod')}({p.axis(x)})")


@kind(4, "gradients", "large", "non-finite")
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


@kind(2, "skeletons", "large", "non-finite")
def scatter(p):
    x = p.operand("float int", rank=1)
    axis, count = p.axis(x), p.pick(p.size(), p.size(), 66_000)
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    values = p.shaped(shape, x.dtype)
    if p.chance(0.6):  # of repeated indices in `scatter`, the last wins in PyTorch's CPU build too
        p.result(f"{x}.{p.pick('scatter', 'scatter_add')}({axis}, {p.index(shape, x.shape[axis])}, {values})")
    else:
        p.result(f"{x}.index_add({axis}, {p.index((count,), x.shape[axis])}, {values})")
