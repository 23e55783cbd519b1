"""Runs PyTorch's own samples of each op, its OpInfos, on the device and on the CPU.

    cd test; python -m torch_device.op_samples [--dtype float32] [--most N] [NAME ...]

It prints each op that is wrong, raises or needs the CPU, and ends with the counts.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

import lazygrad as lg

ON_DEVICE, ON_CPU, RAISES, WRONG = OUTCOMES = "runs on the device", "needs the CPU", "raises", "is wrong"
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
UNSPECIFIED = ("empty", "new_empty", "resize_", "resize_as_")  # their new elements may hold anything
# Among equal values these may pick any, and its index and the gradient follow.
PICKING = ("topk", "sort", "msort", "argsort", "median", "nanmedian", "mode", "kthvalue")


def name_of(op):
    return f"{op.name}.{op.variant_test_name}" if op.variant_test_name else op.name


def moved(value, device, widen=False):
    """A copy of nested arguments on a device, with the same strides, offsets and shared storages."""
    storages = {}

    def move(x):
        if isinstance(x, torch.device) or (isinstance(x, str) and x == "cpu"):
            return device
        if not isinstance(x, torch.Tensor):
            return x
        if x.layout is not torch.strided:
            return x.detach().to(device)
        key = x.untyped_storage().data_ptr(), x.dtype
        if key not in storages or not key[0]:
            storages[key] = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
            storages[key] = storages[key].double() if widen and x.is_floating_point() else storages[key]
        return storages[key].as_strided(x.shape, x.stride(), x.storage_offset()).requires_grad_(x.requires_grad)

    return tree_map(move, value)


def tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def run(function, sample, device, widen=False):
    """The results, the operands afterwards, which results alias an operand, and the gradients."""
    first, args, kwargs = operands = moved((sample.input, sample.args, sample.kwargs), device, widen)
    if function is torch.tensor_split:
        args = sample.args  # PyTorch wants these indices on the CPU
    result = function(first, *args, **kwargs)
    results = tree_leaves(tuple(result) if isinstance(result, tuple) else result)
    inputs = tensors(operands)
    held = {x.untyped_storage().data_ptr() for x in inputs if x.numel()}
    aliases = [x.untyped_storage().data_ptr() in held for x in tensors(results) if x.layout is torch.strided]
    outputs = [x for x in tensors(sample.output_process_fn_grad(result)) if x.requires_grad]
    leaves, gradients = [x for x in inputs if x.requires_grad], []
    if outputs and leaves:
        seeds = [torch.arange(x.numel()).add(1).sin().view(x.shape).to(x.device, x.dtype) for x in outputs]
        gradients = torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)
    found = {"results": results, "operands": inputs, "aliases": aliases, "gradients": list(gradients)}
    return tree_map(lambda x: x.detach().cpu() if isinstance(x, torch.Tensor) else x, found)


def difference(op, expected, actual, is_unspecified, tolerance, exact=None):
    """With `exact`, the outcome in float64, twice the error of the CPU itself is allowed too."""
    for part in expected:
        if len(expected[part]) != len(actual[part]):
            return f"{part}: {len(actual[part])} of them, not {len(expected[part])}"
        for i, (want, got) in enumerate(zip(expected[part], actual[part], strict=True)):
            if not isinstance(want, torch.Tensor):
                want, got = torch.tensor(want), torch.tensor(got)
            if "_norm" in op.name and part == "results" and i:
                # PyTorch's own devices differ in the statistics that they save: in dtype, and outside training.
                want, got = (want, got.to(want.dtype)) if want.numel() and got.numel() else (want, want)
            if (want.shape, want.dtype) != (got.shape, got.dtype):
                return f"{part}[{i}]: {got.dtype} {tuple(got.shape)}, not {want.dtype} {tuple(want.shape)}"
            if is_unspecified(part, i):
                continue
            is_exact = not (want.is_floating_point() or want.is_complex())
            allowed = 0 if is_exact else max(tolerance, TOLERANCES.get(want.dtype, 0))
            try:
                scale = 1 if is_exact or not want.numel() else want.to_dense().abs().nan_to_num(0, 0).max().clamp(1, 10)
                margin = allowed * float(scale)
                if exact and not is_exact and want.numel():
                    margin += 2 * (want - exact[part][i]).abs().nan_to_num(0, 0).max().item()
                torch.testing.assert_close(got, want, rtol=allowed, atol=margin, equal_nan=True)
            except AssertionError as error:
                return f"{part}[{i}]: {' '.join(str(error).split())}"
    return None


def check_sample(op, function, sample, dtype):
    """An outcome and its reason, or None if the CPU refuses the sample."""
    device = lg.torch_device()
    from lazygrad.nn._torch import fallback

    try:
        with RandomOps() as random:
            expected = run(function, sample, "cpu")
    except Exception:
        return None
    fallback.warned.clear()
    try:
        actual = run(function, sample, device)
    except Exception as error:
        return RAISES, f"{type(error).__name__}: {error}"
    has_ties = op.name in PICKING and sample.input.unique().numel() < sample.input.numel()

    def is_unspecified(part, i):
        is_choice = part == "gradients" or (part == "results" and (i == 1 or op.name == "argsort"))
        return random.was_used or op.name.startswith(UNSPECIFIED) or (has_ties and is_choice)

    compare = functools.partial(difference, op, expected, actual, is_unspecified, TOLERANCES.get(dtype, 1e-4))
    if why := compare():
        with contextlib.suppress(RuntimeError):
            why = compare(run(function, sample, "cpu", widen=True))
    if why:
        return WRONG, why
    return (ON_CPU, ", ".join(sorted(fallback.warned))) if fallback.warned else (ON_DEVICE, "")


class RandomOps:
    """Notices draws on the CPU. Most such ops' samples seed the generator, and put it back afterwards."""

    def __enter__(self):
        self._state = torch.get_rng_state()
        self.was_used, self._seed = False, torch.manual_seed
        torch.manual_seed = self._note
        return self

    def _note(self, seed):
        self.was_used = True

    def __exit__(self, *error):
        torch.manual_seed = self._seed
        self.was_used |= not torch.equal(self._state, torch.get_rng_state())


def check(op, dtype, most=None):
    """The outcome of each sample of an op, with gradients, and then of its in-place form."""
    if dtype not in op.supported_dtypes("cpu"):
        return []
    has_gradient = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    outcomes = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for function, requires_grad in ((op.op, has_gradient), (op.inplace_variant, False)):
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad)) if function else []
            stride = 1 if most is None else max(-(-len(samples) // most), 1)
            for sample in itertools.islice(samples, 0, None, stride):
                if outcome := check_sample(op, function, sample, dtype):
                    outcomes.append((*outcome, sample))
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--most", type=int, help="samples of each op")
    options = parser.parse_args()
    samples, ops = collections.Counter(), collections.Counter()
    for op in op_db:
        if options.names and op.name not in options.names:
            continue
        if outcomes := check(op, getattr(torch, options.dtype), options.most):
            samples.update(outcome for outcome, _, _ in outcomes)
            worst, why, sample = max(outcomes, key=lambda each: OUTCOMES.index(each[0]))
            ops[worst] += 1
            if worst != ON_DEVICE:
                count = sum(outcome == worst for outcome, _, _ in outcomes)
                shown = "" if worst == ON_CPU else f"\n    {sample.summary()[:240]}"
                print(f"{name_of(op)} {worst} ({count} of {len(outcomes)}): {why[:240]}{shown}", flush=True)
    for outcome in OUTCOMES:
        share = f"{samples[outcome] / samples.total():.1%}"
        print(f"{outcome}: {ops[outcome]} of {ops.total()} ops, {samples[outcome]} samples ({share})")


if __name__ == "__main__":
    main()
