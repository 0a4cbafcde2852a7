"""Measure each claim of the paper, draw it, and print what was found.

python -m benchmarks.paper [--out FOLDER] [claims]
"""

import argparse
import pathlib
import time

from matplotlib.figure import Figure

from . import appendix_e, blocks, operator

CLAIMS = {
    "appendix-e": appendix_e.figure_1,
    "contraction": operator.contraction,
    "lipschitz": operator.lipschitz,
    "depth": operator.depth,
    "interpolation": operator.interpolation,
    "layers": blocks.layer_errors,
    "blocks": blocks.side_by_side,
    "kernel": blocks.contributions,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=pathlib.Path, default=pathlib.Path("docs/figures"))
    parser.add_argument("claims", nargs="*", default=CLAIMS, help=", ".join(CLAIMS))
    given = parser.parse_args()
    folder, began = given.out, time.perf_counter()
    folder.mkdir(parents=True, exist_ok=True)
    for name in given.claims:
        figure = Figure(figsize=(7.5, 4), layout="constrained")
        print(f"## {name}\n\n{CLAIMS[name](figure)}\n", flush=True)
        figure.savefig(folder / f"{name}.png", dpi=100)
    print(f"{time.perf_counter() - began:.0f} s in all")


main()
