"""Time `solve` with `delta=None` against a tuned script for each problem, and against QuantLib.

    python -m benchmarks.continuous [names]

Each contender must find V(0) all over the box to 1e-4 of its largest size, and know that it has:
`solve` by its estimate, and a peer by doubling its grid until the change is under eps. A warm time
is the best of a few calls, each with a new value of one parameter, which `solve` finds in an array
that the problem's functions capture. The ratio is the script's time over the warm one. Where there
is no closed form, the truth is the script's answer at a smaller eps.
"""

import argparse
import functools
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import fbsde_q as fq
from fbsde_q import gallery

from . import awkward, scripts, textbook
from .suite import machine

RELATIVE_EPS = 1e-4
# Seconds: the most for one solve, and those after which two calls will do.
PATIENCE, ENOUGH = 60, 6
# The parameter in each warm call, over that in the cold one. The errors are those of the first.
FACTORS = 1.01, 0.99, 1.02, 0.98, 1.03
# Points on each axis, by the number of states: to compare a peer's levels, and to judge everyone.
COMPARED, JUDGED = {1: 101, 2: 21}, {1: 2001, 2: 101}
# The share of eps for a script's answer to count as the truth. Heston's is good to about eps / 5.
TRUTH = {1: 1 / 100, 2: 1 / 3}
COLUMNS = (
    *("problem", "eps", "reported", "true", "script's true", "QuantLib's true"),
    *("cold s", "peak MB", "warm ms", "script ms", "QuantLib ms", "ratio"),
)


class Task(NamedTuple):
    """All three take the parameter. `build` returns a problem, and its exact V or None."""

    parameter: float
    build: Callable
    script: Callable
    quantlib: Callable | None = None


def butterfly(high, low=0.15):
    """The gallery's, with the volatilities captured by the diffusion, and not in the action set."""
    given = gallery.uncertain_volatility()
    rest = ("drift", "terminal", "states", "horizon", "discount", "minimize")
    problem = fq.Problem(
        diffusion=lambda t, s, a: (low + a * (high - low)) * s,
        actions=fq.Discrete([0, 1]),
        delta=None,
        **{k: getattr(given, k) for k in rest},
    )
    return problem, None


TASKS = {
    "american_put": Task(
        0.2,
        lambda x: (gallery.bermudan_put(volatility=x, delta=None), None),
        scripts.american_put,
        scripts.quantlib_put,
    ),
    "butterfly": Task(0.25, butterfly, scripts.butterfly),
    "growth": Task(0.15, lambda x: awkward.ramsey(volatility=x), scripts.growth),
    "growth_with_shocks": Task(
        0.3, lambda x: awkward.ramsey_with_shocks(speed=x), scripts.growth_with_shocks
    ),
    "heston_put": Task(
        0.9,
        lambda x: (gallery.heston_put(swing=x), None),
        scripts.heston_put,
        scripts.quantlib_heston,
    ),
    "merton": Task(0.25, lambda x: textbook.consumption(volatility=x), scripts.merton),
}


def measure(name):
    """One row. It is cold only in a process that has solved nothing yet."""
    task, compiled = TASKS[name], []
    values = [task.parameter * x for x in FACTORS]
    first, *others = (task.build(jnp.asarray(x))[0] for x in (task.parameter, *values))
    compared, judged = (
        np.linspace(first.states.low, first.states.high, x[first.states.dim], dtype=float).T
        for x in (COMPARED, JUDGED)
    )
    eps = RELATIVE_EPS * float(np.abs(next(task.script(task.parameter))(*compared)).max())
    solve = functools.partial(fq.solve, eps=eps, times=[0], max_seconds=PATIENCE, progress=False)

    cold, _ = _best(solve, [first])
    peak = machine.peak_bytes()
    jax.monitoring.register_event_duration_secs_listener(lambda x, *_, **__: compiled.append(x))
    warm, sol = _best(solve, others)
    row = {"eps": eps, "reported": sol.error, "cold": cold, "peak": peak, "warm": warm}
    row["recompiled"] = sum("backend_compile" in x for x in compiled)

    s = np.stack(np.meshgrid(*judged, indexing="ij"), axis=-1)
    if exact := task.build(values[0])[1]:
        truth = exact(0, *np.moveaxis(s, -1, 0))
    else:
        truth = scripts.doubled(task.script(values[0]), compared, TRUTH[len(judged)] * eps)(*judged)
    found = np.reshape(sol.value(0, s.reshape(-1, len(judged))), truth.shape)
    row["true"] = float(np.abs(found - truth).max())
    quantlib = importlib.util.find_spec("QuantLib") and task.quantlib
    for key, peer in (("script", task.script), ("QuantLib", quantlib)):
        if peer:
            row[key], value = _best(lambda x, f=peer: scripts.doubled(f(x), compared, eps), values)
            row[f"{key}'s true"] = float(np.abs(value(*judged) - truth).max())
    return row


def _best(function, arguments):
    """The least seconds that a call took, and what the first one returned."""
    seconds, results = [], []
    for argument in arguments:
        began = time.perf_counter()
        results.append(function(argument))
        seconds.append(time.perf_counter() - began)
        if len(seconds) > 1 and sum(seconds) > ENOUGH:
            break
    return min(seconds), results[0]


def in_a_new_process(name):
    """A row, or None if it failed. The reason is then on stderr."""
    code = f"import json, {__spec__.name} as c; print(json.dumps(c.measure({name!r})))"
    done = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE)
    return None if done.returncode else json.loads(done.stdout)


def table(names):
    """Print the rows as they finish, and return whether every solve kept its promise."""
    print(" | ".join(COLUMNS), " | ".join(["---"] * len(COLUMNS)), sep="\n", flush=True)
    rows = {}
    for name in names:
        if not (row := in_a_new_process(name)):
            print(f"{name} | failed", flush=True)
            continue
        rows[name] = row | {"ratio": row["script"] / row["warm"]}
        errors = [f"{row[x]:.1e}" if x in row else "" for x in COLUMNS[1:6]]
        times = [f"{1e3 * row[x]:.1f}" if x in row else "" for x in ("warm", "script", "QuantLib")]
        cold = f"{row['cold']:.1f}", f"{row['peak'] / 1e6:.0f}"
        print(name, *errors, *cold, *times, f"{rows[name]['ratio']:.2g}", sep=" | ", flush=True)
    if rows:
        mean = statistics.geometric_mean(row["ratio"] for row in rows.values())
        print(f"\nThe geometric mean of the {len(rows)} ratios is {mean:.2g}.")
    for name, row in rows.items():
        if row["recompiled"]:
            print(f"{name} compiled {row['recompiled']} times in its warm calls.")
    return all(x in rows and rows[x]["true"] <= rows[x]["reported"] for x in names)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    names = parser.parse_args().names
    if unknown := [x for x in names if x not in TASKS]:
        parser.error(f"no problem is named {', '.join(unknown)}; choose from {', '.join(TASKS)}")
    return 0 if table(names) else 1


if __name__ == "__main__":
    sys.exit(main())
