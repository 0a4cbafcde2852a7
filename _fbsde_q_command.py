"""The arguments of the command `fbsde-q`.

This stands outside the package, whose import takes seconds, so that `--help` answers at once.
"""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="fbsde-q", description="Stochastic optimal control.")
    whole.add_argument("--version", action="version", version=importlib.metadata.version("fbsde-q"))
    commands = whole.add_subparsers(dest="command", required=True, metavar="COMMAND")

    solve = commands.add_parser("solve", help="solve a problem, and print the report")
    solve.add_argument(
        "problem",
        metavar="PROBLEM",
        help="a name from `fbsde-q list`, or FILE.py:NAME for a Problem, or a function that "
        "returns one, in your own file. NAME is `problem` if left out.",
    )
    solve.add_argument(
        "--arg",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an argument of the problem's function, such as delta=None. It may be repeated.",
    )
    solve.add_argument("--eps", type=float, required=True, help="the largest error in Q")
    solve.add_argument(
        "--method", choices=("dqn", "grid"), help="default: dqn, or grid if delta=None"
    )
    held = solve.add_mutually_exclusive_group()
    held.add_argument(
        "--representation", choices=("grid", "chebyshev", "sparse", "train"), help="default: grid"
    )
    held.add_argument(
        "--start", type=float, nargs="+", metavar="S", help="solve mesh-free, from this state"
    )
    solve.add_argument("--max-seconds", type=float, metavar="S", help="when to give up")
    solve.add_argument("--out", metavar="FILE", help="save the solution, even if it misses eps")
    solve.add_argument("--checkpoint", metavar="FILE", help="keep finished stages, and resume")

    commands.add_parser("list", help="list the problems of the gallery")

    show = commands.add_parser("show", help="print the report of a saved solution")
    show.add_argument("file", metavar="FILE")
    for command in (solve, show):
        command.add_argument("--plot", metavar="IMAGE", help="draw an overview: .png, .svg or .pdf")
        command.add_argument(
            "--details", action="store_true", help="add the tables of the levels and the layers"
        )
        command.add_argument("--json", action="store_true", help="print the report as JSON")
        command.add_argument(
            "--no-cache", action="store_true", help="do not keep compiled code in the cache folder"
        )
    return whole


def main(arguments: Sequence[str] | None = None) -> int:
    given = parser().parse_args(arguments)

    def interrupted() -> int:
        hint = " The same command resumes it." if getattr(given, "checkpoint", None) else ""
        print(f"fbsde-q: interrupted.{hint}", file=sys.stderr, flush=True)
        return 130

    def on_ignored(event: "sys.UnraisableHookArgs") -> None:
        # Ctrl-C often lands in JAX's hook for the garbage collector, where Python would drop it.
        if event.exc_type is KeyboardInterrupt:
            os._exit(interrupted())
        usual(event)

    usual, sys.unraisablehook = sys.unraisablehook, on_ignored
    try:
        from fbsde_q._cli import run

        return run(given)
    except KeyboardInterrupt:
        return interrupted()
    finally:
        sys.unraisablehook = usual
