"""The command `fbsde-q`."""

import argparse
import sys
from collections.abc import Sequence

from . import gallery
from ._options import METHODS
from ._problem.errors import Error, ToleranceError
from ._solver import solve


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fbsde-q", description="Stochastic optimal control.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("solve", help="solve a problem of the gallery, and report")
    command.add_argument("name", choices=gallery.__all__, metavar="NAME", help="one of %(choices)s")
    command.add_argument("--eps", type=float, required=True, help="the largest error in Q")
    command.add_argument("--method", choices=METHODS, default="dqn", help="default: %(default)s")
    given = parser.parse_args(arguments)
    try:
        print(solve(getattr(gallery, given.name)(), given.eps, method=given.method).report)
    except Error as error:
        if isinstance(error, ToleranceError) and error.solution is not None:
            print(error.solution.report)
        print(f"fbsde-q: {error}", file=sys.stderr)
        return 1
    return 0
