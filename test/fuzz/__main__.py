"""Runs many random programs in one process, and goes on after a failure: `cd test && python -m fuzz 1000:5000`."""

import argparse
import faulthandler
import math
import sys
import time
import traceback
from collections import Counter

from fuzz import sides
from fuzz.flavours import FLAVOURS


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("seeds", type=sides.seed_range, metavar="START:STOP")
    parser.add_argument(
        "--on",
        nargs="+",
        default=["wgpu"],
        metavar="SIDE",
        help=f"devices, or variants of wgpu ({', '.join(sides.VARIANTS)}, fenced), which share the seeds between them",
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no program after this long")
    parser.add_argument("--verbose", action="store_true", help="name each program first, to find one that crashes")
    options = parser.parse_args(argv)
    deadline, ran, failed = time.monotonic() + 60 * options.minutes, Counter(), Counter()
    try:
        for seed in options.seeds:
            if time.monotonic() > deadline:
                break
            name = options.on[seed // len(FLAVOURS) % len(options.on)]  # so that each side gets every flavour
            if options.verbose:
                print(f"seed {seed} on {name}", flush=True)
            try:
                failure = sides.check(name, seed)
            except Exception:
                failure = traceback.format_exc()
            ran[name] += 1
            if failure:
                failed[name] += 1
                print(f"FAILED seed {seed} on {name}\n{failure}\n", flush=True)
    finally:
        for name, count in ran.items():
            print(f"{name}: {count} programs, {failed[name]} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    faulthandler.enable()
    sys.exit(main())
