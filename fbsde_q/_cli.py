"""The subcommands of `fbsde-q`. `_fbsde_q_command` parses their arguments."""

import argparse
import ast
import contextlib
import inspect
import json
import math
import os
import pathlib
import runpy
import sys
import traceback
from typing import Any

import jax

from . import gallery
from ._io.code_cache import code_cache
from ._io.files import check_writable, failing_as, path_of
from ._load import load
from ._problem.errors import Error, ProblemError, StorageError, not_one_of
from ._problem.problem import Problem
from ._solution import Solution
from ._solve import solve
from ._spaces.kinds import Chebyshev, Grid, MeshFree, SparseGrid, TensorTrain
from ._views.slices import names_of, optional

_REPRESENTATIONS = {
    "grid": Grid,
    "chebyshev": Chebyshev,
    "sparse": SparseGrid,
    "train": TensorTrain,
}


def run(given: argparse.Namespace) -> int:
    """Run the subcommand, and return the exit status."""
    try:
        with code_cache(given.command != "list" and not given.no_cache):
            {"solve": _solve, "list": _list, "show": _show}[given.command](given)
    except (Error, ImportError) as error:
        print(f"fbsde-q: {error}", file=sys.stderr)
        return 1
    return 0


def _solve(given: argparse.Namespace) -> None:
    # A solve may take minutes, so its files are checked first.
    _check_image(given.plot)
    _check_writable(given.out)
    files = [os.path.realpath(path_of(x)) for x in (given.out, given.plot, given.checkpoint) if x]
    if len({*files}) < len(files):
        raise StorageError("--out, --plot and --checkpoint must name different files.")
    if given.checkpoint and path_of(given.checkpoint).is_file():
        print(f"fbsde-q: resuming from {given.checkpoint}", file=sys.stderr)
    with contextlib.redirect_stdout(sys.stderr if given.json else sys.stdout):
        problem = _problem(given.problem, _arguments(given.arg))
        options = {name: getattr(given, name) for name in ("method", "checkpoint", "max_seconds")}
        named = _REPRESENTATIONS[given.representation or "grid"]
        representation = MeshFree(given.start) if given.start else named()
        solution = solve(problem, given.eps, representation=representation, throw=False, **options)
    try:
        if given.out is not None:
            solution.save(given.out)
    finally:
        _present(solution, given)
    if solution.report is not None and solution.report.cause is not None:
        cause = solution.report._named(solution.report.cause)
        raise Error(f"eps={given.eps:g} was not reached. {cause}")


def _list(given: argparse.Namespace) -> None:
    width = max(map(len, gallery.__all__))
    for name in gallery.__all__:
        print(f"{name:<{width}}  {(inspect.getdoc(getattr(gallery, name)) or '').splitlines()[0]}")


def _show(given: argparse.Namespace) -> None:
    _check_image(given.plot)
    with jax.enable_x64():  # In this mode, a file of either precision opens.
        solution = load(given.file)
        if isinstance(solution, Solution):
            _present(solution, given)
        elif given.json or given.plot:
            raise ProblemError(f"{given.file} holds a family, which has no --json or --plot.")
        else:
            print(solution.report)


def _present(solution: Solution, given: argparse.Namespace) -> None:
    report = solution.report
    text = report.details() if report and given.details else report or solution
    print(json.dumps(_facts(solution), indent=2) if given.json else text)
    if given.plot is not None:
        with failing_as("write", path := path_of(given.plot)):
            solution.plot().savefig(path)


def _facts(solution: Solution) -> dict[str, Any]:
    def plain(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: plain(entry) for key, entry in x.items()}
        if isinstance(x, tuple):
            return list(map(plain, x))
        return None if isinstance(x, float) and not math.isfinite(x) else x  # JSON has no NaN.

    names = ("error", "eps", "method", "cause", "terms", "seconds", "where", "scope", "bounds")
    facts = {name: plain(getattr(solution.report, name, None)) for name in names}
    mesh = solution.plan._mesh
    axes = {"states": names_of(mesh.states, "s"), "actions": names_of(mesh.choices, "a")}
    return {"converged": solution.converged, **facts, "plan": repr(solution.plan), **axes}


def _arguments(given: list[str]) -> dict[str, Any]:
    """Parse NAME=VALUE entries. A value is a Python literal, a number such as inf, or text."""
    arguments: dict[str, Any] = {}
    for entry in given:
        name, equals, text = (x.strip() for x in entry.partition("="))
        if not (name and equals and text) or name in arguments:
            raise ProblemError(f"--arg takes NAME=VALUE, once for each name; got {entry!r}.")
        arguments[name] = {"none": None, "true": True, "false": False}.get(text.lower(), text)
        for parse in (float, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError):
                arguments[name] = parse(text)
    return arguments


def _called(made: Any, name: str, arguments: dict[str, Any]) -> Any:
    if not callable(made):
        if arguments and made is not None:
            raise ProblemError(
                f"--arg needs a function that returns a Problem, and {name} is none."
            )
        return made
    signature = inspect.signature(made)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise ProblemError(f"{name}: {error}. It takes {takes}, by --arg NAME=VALUE.") from None
    return made(**arguments)


def _problem(text: str, arguments: dict[str, Any]) -> Problem:
    if text in gallery.__all__:
        try:
            return _called(getattr(gallery, text), text, arguments)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise ProblemError(f"Cannot make {text} with {arguments}: {error}") from error
    file, _, name = (text, "", "problem") if text.endswith(".py") else text.rpartition(":")
    if not file:
        raise ProblemError(f"{not_one_of('PROBLEM', text, gallery.__all__)} Or give FILE.py:NAME.")
    if not (path := path_of(file)).is_file():
        raise ProblemError(f"There is no file {path}." + " Is .py missing?" * (not path.suffix))
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, so it finds its neighbours.
    try:
        defined = runpy.run_path(str(path))
        problem = _called(defined.get(name), name, arguments)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        kind = "" if isinstance(error, Error) else f"{type(error).__name__}: "
        raise ProblemError(f"{path}{''.join(lines[-1:])}: {kind}{error}") from error
    if name not in defined:
        own = (key for key, x in defined.items() if isinstance(x, Problem) or _is_from(path, x))
        raise ProblemError(f"{path} defines no {name!r}. It has: {', '.join(own) or 'no Problem'}.")
    if not isinstance(problem, Problem):
        verb = "returned" if callable(defined[name]) else "is"
        raise ProblemError(f"{path}: {name} {verb} {problem!r}, and not a Problem.")
    return problem


def _is_from(path: pathlib.Path, x: Any) -> bool:
    return inspect.isfunction(x) and x.__code__.co_filename == str(path)


def _check_writable(given: str | None) -> None:
    if given is None:
        return
    check_writable(path := path_of(given))
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise StorageError(f"Cannot write {path}: its folder does not exist, or is read-only.")


def _check_image(given: str | None) -> None:
    if given is None:
        return
    _check_writable(given)
    optional("matplotlib", "plot").use("agg")
    formats = optional(
        "matplotlib.backend_bases", "plot"
    ).FigureCanvasBase.get_supported_filetypes()
    if (suffix := pathlib.Path(given).suffix.lower().lstrip(".")) not in formats:
        raise ProblemError(not_one_of("The extension of --plot", suffix, sorted(formats)))
