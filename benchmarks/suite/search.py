"""Find the fastest settings at which a solver's true error is within a tolerance.

    python -m benchmarks.suite.search [--solver NAME] [--task NAME] [--seconds S]

Each search starts from the best settings in `settings.json`, and writes its own there.
"""

import argparse
import contextlib
import json
import math
import pathlib
import time

import jax

from . import problems
from .solvers import SOLVERS, TooLarge, installed

FILE = pathlib.Path(__file__).with_name("settings.json")
_CELLS = sorted({round(4 * 2 ** (k / 6)) for k in range(70)})
_ENOUGH_SECONDS = 2  # Of warm runs. Longer ones vary too little to repeat.
LADDERS = {
    "cells0": _CELLS,
    "cells1": _CELLS,
    "padding": [0, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0, 1.3],
    "actions": [4, 5, 7, 9, 13, 17, 23, 31, 41, 55, 73, 97, 129],
    "quadrature": [2, 3, 5, 7, 11, 15, 21, 31, 45, 65, 91, 129, 181, 257, 361],
    "substeps": [1, 2, 3, 4],
    "flow_steps": [1, 2],
    "kicks": [1, 2],
    "euler_steps": [1, 2, 4, 8, 16, 32, 64, 128, 256],
    "golden": [0, 4, 6, 9],
}


def stored():
    """By task, tolerance and solver."""
    return json.loads(FILE.read_text())


def trial(solver, task, settings, repeats=1, clock=time.perf_counter):
    """The true error, the seconds of the first run, and the least of the runs after it."""
    run, read = SOLVERS[solver](task, settings)
    seconds = []
    for _ in range(1 + repeats):
        began, result = clock(), run()
        seconds.append(clock() - began)
        if sum(seconds[1:]) > _ENOUGH_SECONDS:
            break
    return task.true_error(read(result)), seconds[0], min(seconds[1:] or seconds)


def search(solver, task, tolerance, start, seconds):
    deadline, tried = time.perf_counter() + seconds, {}

    def score(settings):
        key = json.dumps(settings)
        if key not in tried and time.perf_counter() < deadline:
            with contextlib.suppress(TooLarge):
                # Processor time, which other work on the machine disturbs less.
                error, _, warm = trial(solver, task, settings, clock=time.process_time)
                tried[key] = max(error, tolerance), warm
                print(f"  {error:.2e} {warm:8.4f} s  {key}", flush=True)
            jax.clear_caches()
        return tried.get(key, (math.inf, math.inf))

    def moved(settings, **steps):
        places = {
            k: LADDERS[k].index(settings[k]) + step for k, step in steps.items() if k in settings
        }
        return settings | {
            k: LADDERS[k][min(max(i, 0), len(LADDERS[k]) - 1)] for k, i in places.items()
        }

    best, others = start, [knob for knob in start if not knob.startswith("cells")]
    while score(best)[0] > tolerance:  # Climb, on whichever knob helps most.
        tries = [moved(best, cells0=3, cells1=3), *(moved(best, **{k: 1}) for k in others)]
        better = min(tries, key=score)
        if score(better)[0] > 0.98 * score(best)[0]:
            break
        best = better
    # Then trim each knob, and trade the others against the cells, for as long as that is faster.
    moves = [{"cells0": -1, "cells1": -1}, *({knob: -1} for knob in start)]
    moves += [{knob: k, "cells0": -k, "cells1": -k} for knob in others for k in (1, -1)]
    while True:
        before = best
        for move in moves:
            while score(candidate := moved(best, **move)) < score(best):
                best = candidate
        if best is before:
            return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--solver", nargs="*", default=installed())
    parser.add_argument("--task", nargs="*", default=list(stored()))
    parser.add_argument("--seconds", type=float, default=120, help="for each search")
    given = parser.parse_args()
    for name in given.task:
        task = problems.named(name)
        for solver in given.solver:
            for tolerance in task.tolerances:
                print(name, solver, tolerance, task.exact.shape, flush=True)
                start = stored()[name][str(tolerance)][solver]
                found, everything = search(solver, task, tolerance, start, given.seconds), stored()
                everything[name][str(tolerance)][solver] = found
                FILE.write_text(json.dumps(everything, indent=1) + "\n")


if __name__ == "__main__":
    main()
