"""Seeded problem statements, valid or not, from odd parts.

    python -m benchmarks.fuzz [first seed] [count]

Each must end in a solution with a finite error, or in an exception that names its cause.
"""

import math
import sys
import time
import traceback

import jax
import jax.numpy as jnp
import numpy as np

import fbsde_q as fq

PATIENCE = 5  # Seconds for one solve.

# Of the first state, with the first action added where there is one.
SHAPES = [
    *(jnp.sin, jnp.abs, jnp.square, jnp.negative, jnp.exp, jnp.log, jnp.sqrt, jnp.sign, jnp.tan),
    lambda x: 1 / x,
    lambda x: -(x**3),
    lambda x: 1e30 * x,
    lambda x: 1e-30 * x,
    lambda x: jnp.exp(x**2),
    lambda x: jnp.where(x > 0.5, -jnp.inf, x),
    lambda x: (5 * x).astype(int),
    lambda x: x > 0,
]
CONSTANTS = [0, 1, -1, 0.2, 1e6, 1e-12]
NONSENSE = [math.nan, math.inf, -1, 0, "1", "x", None, [], [1, 2], {}, 1j, True, 1e300, np.eye(2)]
SETTINGS = {
    "states": [
        *(fq.Box(-1, 1, x) for x in ("open", "open", "reflect", "absorb", "periodic")),
        *(fq.Box(*x) for x in ((0, 2), (1, 1e6), (1e-9, 2e-9), (-1e20, 1e20))),
        fq.Box(0, 1, ("absorb", "open")),
    ],
    "actions": [None, None, fq.Box(-1, 1), fq.Box(0, 1e9), fq.Box(0, np.inf), fq.Discrete([0, 1])],
    "horizon": [1, 1, 1, 1e-9, 1e4, math.inf],
    "delta": [0.5, 0.5, 0.3, 7, 1e-3, None, None],
    "discount": [0, 0.1, 0.1, -0.5, 1e5, 1e-9],
    "minimize": [False, True],
}
OPTIONS = {
    "eps": [0.1, 0.1, 1e-3, 1e-12, 1e9],
    "method": ["grid", "grid", "grid", None],
    "representation": [None] * 6 + [fq.Chebyshev(), fq.SparseGrid(), fq.MeshFree([1.0])],
    "times": [None] * 4 + ["all", [0], [1]],
    "covers": ["q", "value"],
}


def statement(seed):
    """The arguments of `Problem`, and those of `solve`."""
    rng = np.random.default_rng(seed)

    def any_of(choices):
        return choices[rng.integers(len(choices))]

    def function(name):
        shape, share = any_of(SHAPES), any_of([0, 1])
        by_name = {
            "terminal": lambda s: shape(s[0]),
            "stopping": lambda t, s: shape(s[0]),
            "feasible": lambda t, s, a: shape(s[0]) <= a[0],
        }
        usual = by_name.get(name, lambda t, s, a: shape(s[0]) + share * a[0])
        return usual if name == "feasible" or rng.random() < 0.6 else any_of(CONSTANTS)

    given, options = ({k: any_of(x) for k, x in kind.items()} for kind in (SETTINGS, OPTIONS))
    odds = dict.fromkeys(("drift", "diffusion", "reward", "terminal"), 0.5)
    odds |= dict.fromkeys(("stopping", "feasible", "discount"), 0.12)
    given |= {name: function(name) for name, x in odds.items() if rng.random() < x}
    if rng.random() < 0.2:
        spoilt = any_of([given, options])
        spoilt[any_of([*spoilt])] = any_of(NONSENSE)
    return given, options


def outcome(seed):
    """Return "Solution", or the refusal's type and message. Any other outcome raises."""
    given, options = statement(seed)
    try:
        sol = fq.solve(fq.Problem(**given), max_seconds=PATIENCE, progress=False, **options)
    except (fq.ProblemError, fq.ToleranceError) as error:
        return f"{type(error).__name__}: {error}"
    assert sol.error <= float(options["eps"])
    assert np.isfinite(sol.value(sol.times[0], given["states"].high))
    return "Solution"


def main(first=0, count=300):
    faults = 0
    for seed in range(first, first + count):
        began = time.perf_counter()
        try:
            found = outcome(seed)[:100]
        except Exception as error:
            frames = traceback.extract_tb((error.__cause__ or error).__traceback__)
            found, faults = f"FAULT {error!r:.200} in {frames[-3:]}", faults + 1
        print(f"{seed} {time.perf_counter() - began:.0f} s {found}", flush=True)
        if seed % 32 == 0:
            jax.clear_caches()  # Or the process would run out of memory maps.
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
