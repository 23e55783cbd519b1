"""Mount a small Linear layer on CUDA, run it on a numpy array, and close it. With no CUDA it prints SKIP and why.

Another device can be named: `python examples/mount.py wgpu`.
"""

from __future__ import annotations

import argparse

import numpy as np

import lazygrad as lg


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda", help="default: %(default)s")
    device = parser.parse_args(argv).device

    layer = lg.nn.Linear(3, 2, device="numpy")
    weight, bias = lg.tensor([[1.0, 2.0, 3.0], [0.0, -1.0, 0.5]], device="numpy"), lg.tensor([0.5, 1.0], device="numpy")
    layer.load_state_dict({"weight": weight, "bias": bias})
    try:
        session = lg.mount(layer, device)
    except RuntimeError as error:
        print(f"SKIP: {error}")
        return
    with session:
        x = np.array([[1, 2, 3]], np.float32)
        print("version:", session.version)
        print("device: ", session.identity)
        print("input:  ", x.tolist())
        print("output: ", session.forward(x).tolist())
    print("closed")


if __name__ == "__main__":
    main()
