"""Measure speed on whichever backend JAX finds, and write JSON, tables and plots as it goes.

    python -m benchmarks.suite [--quick | --gpu | --representations | --models | --families]
                               [--only NAME] [--out FOLDER]

Each row is a new process, and this one leaves the device alone. The quick mode runs in one
process instead, because a notebook that holds a TPU cannot share it.
"""

import argparse
import importlib.util
import json
import math
import pathlib
import subprocess
import sys
import tempfile
import time

from .. import families, models, reachability
from . import report, representations

_GPU_SECONDS = 460
_TOLERANCES = {
    task: list(map(float, by_tolerance))
    for task, by_tolerance in json.loads(
        pathlib.Path(__file__).with_name("settings.json").read_text()
    ).items()
}
_PARAMETERS = {"butterfly": 200, "pendulum": 48, "timed-lq-2": 16}
_OPTIONAL = [name for name in ("quantecon", "bellgrid") if importlib.util.find_spec(name)]
_HAS_REACHABILITY = importlib.util.find_spec("hj_reachability")
_RACES = {"models": models, "reachability": reachability, "families": families}


def _peers(tolerances, others):
    return [
        {"kind": "peer", "task": task, "tolerance": tolerance, "solver": solver}
        for task in tolerances
        for tolerance in tolerances[task]
        for solver in (report.OURS, "plain JAX", *others)
    ]


def _solve(task, eps, method="grid"):
    return {"kind": "solve", "task": task, "eps": eps, "method": method}


def _sweep(task, nodes, steps):
    return {"kind": "sweep", "task": task, "nodes": nodes, "steps": steps}


MODES = {
    "full": [
        *_peers(_TOLERANCES, _OPTIONAL),
        *(
            {"kind": "value", "task": k, "tolerance": x}
            for k in _TOLERANCES
            for x in _TOLERANCES[k]
        ),
        *(_solve(task, _TOLERANCES[task][-1]) for task in _TOLERANCES),
        _solve("pendulum", 1e-2, "dqn"),
        *({"kind": "start", "task": "pendulum", "eps": 0.1, "cache": x} for x in ("empty", "full")),
        *(_sweep("pendulum", *size) for size in ((3e4, 20), (3e5, 20), (3e4, 200))),
        _sweep("warped-lq-3", 3e5, 10),
        *({"kind": "parameters", "task": x, "cells": k} for x, k in _PARAMETERS.items()),
    ],
    "quick": [
        *_peers({"timed-lq-2": [3e-2]}, []),
        _solve("butterfly", 1e-2),
        _sweep("pendulum", 1e4, 20),
    ],
    "representations": representations.ROWS,
    "models": [
        *({"kind": "models", "name": name} for name in models.MODELS),
        *(
            {"kind": "reachability", "name": name}
            for name in reachability.TASKS
            if _HAS_REACHABILITY
        ),
    ],
    "families": [{"kind": "families", "name": name} for name in families.FAMILIES],
    # The most wanted come first, in case time runs out.
    "gpu": [
        _solve("pendulum", 1e-2, "dqn"),
        _solve("warped-lq-3", 1e-2),
        _solve("pendulum", 2e-3),
        _sweep("pendulum", None, 20),
        _sweep("warped-lq-3", None, 10),
        *_peers({"pendulum": [1e-2], "warped-lq-3": [5e-2]}, {"bellgrid"} & {*_OPTIONAL}),
        _solve("timed-lq-2", 1e-3, "dqn"),
        _sweep("warped-lq-4", None, 10),
        _solve("warped-lq-4", 1e-1),
    ],
}


def measure(scratch, kind, **arguments):
    if kind == "representation":
        return representations.measure(scratch, **arguments)
    if kind in _RACES:
        return _RACES[kind].measure(**arguments)
    from . import measures

    return getattr(measures, kind)(scratch, **arguments)


def in_a_new_process(scratch, row, seconds):
    code = (
        f"import json, {__spec__.name} as m; print(json.dumps(m.measure({scratch!r}, **{row!r})))"
    )
    timeout = None if seconds == math.inf else seconds
    try:
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return {"failure": "out of time"}
    if done.returncode:
        return {"failure": f"exit status {done.returncode}: {done.stderr[-300:]}"}
    return json.loads(done.stdout.splitlines()[-1])


def run(mode, out, only=None):
    """The rows of results, which are also in the folder `out`."""
    out, rows = pathlib.Path(out), []
    out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + (_GPU_SECONDS if mode == "gpu" else math.inf)
    with tempfile.TemporaryDirectory() as scratch:
        wanted = (x for x in MODES[mode] if only in (None, x.get("name"), x.get("task")))
        for row in [{"kind": "hardware"}, *wanted]:
            print(row, file=sys.stderr, flush=True)
            # No one row may take more than a third of what is left.
            seconds = (deadline - time.monotonic()) / 3
            found = (
                measure(scratch, **row)
                if mode == "quick"
                else in_a_new_process(scratch, row, seconds)
            )
            rows.append(row | found)
            (out / "results.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
            (out / "results.md").write_text(report.tables(rows))
    if importlib.util.find_spec("matplotlib"):
        report.plot(rows, out)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    for mode in ("quick", "gpu", "representations", "models", "families"):
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode)
    parser.add_argument("--out", default="build/suite", help="default: %(default)s")
    parser.add_argument("--only", help="the rows of this one problem")
    given = parser.parse_args()
    rows = run(given.mode or "full", given.out, given.only)
    print(report.tables(rows))
    return int(any("failure" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
