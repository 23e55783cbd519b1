"""Running a program that was written for PyTorch on either library: `python ports.py LIBRARY SCRIPT ARGS`.

lazygrad gets the text with its imports changed. PyTorch gets lazygrad's random numbers, so the two print the same.
"""

import contextlib
import importlib
import re
import sys
from pathlib import Path
from unittest import mock

import lazygrad as lg


def with_our_imports(source):
    source = re.sub(r"(?m)^(import|from) torch\b", r"\1 lazygrad", source)
    return source.replace("import lazygrad\n", "import lazygrad as torch\n")


@contextlib.contextmanager
def our_random_numbers(torch):
    def theirs(tensor):
        return torch.from_numpy(tensor.numpy())

    def zeros_like(tensor):
        return lg.zeros(tuple(tensor.shape))

    draws = {
        "uniform_": lambda x, *bounds: x.copy_(theirs(zeros_like(x).uniform_(*bounds))),
        "normal_": lambda x, *moments: x.copy_(theirs(zeros_like(x).normal_(*moments))),
        "bernoulli_": lambda x, kept: x.copy_(theirs(lg.nn.functional.dropout(zeros_like(x) + 1, 1 - kept) > 0)),
        "normal": lambda mean, std: mean + std * theirs(lg.randn_like(zeros_like(mean))),
        "multinomial": lambda weights, *rest: theirs(lg.tensor(weights.detach().numpy()).multinomial(*rest)),
        "randn": lambda size: theirs(lg.randn(size)),
        "randint": lambda *arguments: theirs(lg.randint(*arguments)),
    }

    class Draws(importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            draw = draws.get(op.overloadpacket.__name__)
            return op(*args, **kwargs or {}) if draw is None else draw(*args)

    # A DataLoader draws a second order, of which it uses nothing, when an epoch ends.
    def one_order(sampler):
        return iter(lg.randperm(len(sampler)).tolist())

    with (
        Draws(),
        mock.patch.object(torch, "manual_seed", lg.manual_seed),
        mock.patch.object(torch, "use_deterministic_algorithms"),  # which would outlast the program
        mock.patch.object(torch.utils.data.RandomSampler, "__iter__", one_order),
    ):
        yield


def run(library, script, *arguments):
    source = Path(script).read_text(encoding="utf-8")
    code = compile(with_our_imports(source) if library is lg else source, script, "exec")
    numbers = contextlib.nullcontext() if library is lg else our_random_numbers(library)
    with numbers, mock.patch.object(sys, "argv", [str(script), *arguments]):
        exec(code, {"__name__": "__main__", "__file__": str(script)})


if __name__ == "__main__":
    lg.set_default_device("numpy")
    run(importlib.import_module(sys.argv[1]), *sys.argv[2:])
