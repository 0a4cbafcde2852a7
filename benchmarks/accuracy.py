"""Is true error <= reported error <= eps, and at what cost? Each row is a cold process.

    python -m benchmarks.accuracy [gallery] [random] [rough] [quoted] [textbook] [mixed] [bases]
        [continuous] [starts] [cold] [spacing] [--jobs N] [--draw N]

It prints Markdown tables, and fails if a reported error is under the true one.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

METHODS, BASES = ("grid", "dqn"), ("Chebyshev", "SparseGrid")
# The gallery's tolerances, as multiples of the tightest.
LOOSER = (10, 3, 1)
# A representation, or the halving of delta, is given so long: it may be ill suited to the problem.
PATIENCE = 150
SEEDS_IN_A_DRAW = 960  # A multiple of each period with which a seed picks its kind and size.
COLUMNS = "problem", "method", "eps", "reported", "true", "seconds", "peak MB", "converged"


def measure(name, method, looser):
    """One row. `seconds` counts the import and the solve, but not the reference answer.

    `method` may also be the name of a representation.
    """
    began = time.perf_counter()
    import fbsde_q as fq

    imported = time.perf_counter() - began
    from . import awkward, cases, practice, textbook

    if name in textbook.PROBLEMS:
        problem, eps, true_error = textbook.named(name)
    elif name in awkward.PROBLEMS:
        problem, eps, true_error = awkward.named(name)
        eps *= looser
    elif name in practice.QUOTED or name.startswith("mixed"):
        problem, eps, true_error = practice.named(name)
    else:
        case = cases.named(name)
        problem, eps, true_error = case.problem, looser * case.tight_eps, case.true_error
    options = {"method": method}
    if method == "MeshFree":
        start, true_error = case.at_a_start(name)
        eps, options = looser * case.size, {"representation": fq.MeshFree(start)}
    elif method not in METHODS:
        options = {"method": "grid", "representation": getattr(fq, method)()}
    is_halved = method == "dqn" and problem.delta is None
    patience = None if method in METHODS and not is_halved else PATIENCE
    patience = PATIENCE / 3 if name in awkward.PROBLEMS else patience
    began = time.perf_counter()
    sol = fq.solve(problem, eps, throw=False, progress=False, max_seconds=patience, **options)
    seconds = imported + time.perf_counter() - began
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    true = true_error(sol)
    return name, method, eps, sol.error, true, seconds, megabytes, sol.converged


def in_a_new_process(row):
    code = f"import json, {__spec__.name} as a; print(json.dumps(a.measure(*{row!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code]))


def table(rows, jobs):
    """Print the rows as they finish, and return whether the promise held in all."""
    print("", " | ".join(COLUMNS), " | ".join(["---"] * len(COLUMNS)), sep="\n")
    ratios, held = [], True
    with ThreadPoolExecutor(jobs) as pool:
        for name, method, eps, reported, true, *rest in pool.map(in_a_new_process, rows):
            seconds, megabytes, converged = rest
            errors = f"{eps:.1e} | {reported:.1e} | {true:.1e}"
            verdict = "yes" if converged else "no"
            print(f"{name} | {method} | {errors} | {seconds:.1f} | {megabytes:.0f} | {verdict}")
            sys.stdout.flush()
            held &= true <= reported and (reported <= eps or not converged)
            ratios.append(reported / true)
    low, middle, high = (sorted(ratios)[i] for i in (0, len(ratios) // 2, -1))
    print(f"\nreported / true: least {low:.2f}, median {middle:.1f}, most {high:.1f}")
    return held


def spacing(eps=1e-3):
    """The nodes that `solve` places in the box, against even ones of the same true error."""
    import numpy as np

    import fbsde_q as fq

    print("\nproblem | true error | placed nodes | even nodes\n--- | --- | --- | ---")
    for name in ("uncertain_volatility", "bermudan_put"):
        problem = getattr(fq.gallery, name)()
        sol, finest = (fq.solve(problem, x, method="grid") for x in (eps, eps / 8))
        (nodes,), (low,), (high,) = sol.plan.nodes, problem.states.low, problem.states.high
        points = sol.times[:, None], np.linspace(low, high, 2001)
        exact = finest.value(*points)
        true, span = np.abs(sol.value(*points) - exact).max(), np.ptp(nodes) / (high - low)
        for cells in (round(64 * 2 ** (k / 3)) for k in range(16)):
            padding = round(cells * min(span - 1, 0.99 * low / (high - low)))
            plan = fq.Plan.uniform(problem, cells, padding=padding, quadrature=sol.plan.quadrature)
            if np.abs(fq.solve_fixed(problem, plan).value(*points) - exact).max() <= true:
                break
        in_box = ((low <= nodes) & (nodes <= high)).sum()
        print(f"{name} | {true:.1e} | {in_box} | {cells + 1}")


def main():
    from . import awkward
    from .cases import GALLERY, pendulum
    from .practice import QUOTED
    from .textbook import PROBLEMS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--jobs", type=int, default=1, help="rows at a time; over 1 slows each")
    parser.add_argument("--draw", type=int, default=0, help="each number gives other seeds")
    given, held = parser.parse_args(), True

    def seeds(first, count):
        first += SEEDS_IN_A_DRAW * given.draw
        return range(first, first + count)

    suites = {
        "gallery": [(name, m, k) for name in GALLERY for k in LOOSER for m in METHODS],
        # A seed's kind has period 2 and its size period 12, so this meets all with both methods.
        "random": [(f"random-{k}", METHODS[k // 12 % 2], 1) for k in seeds(204, 36)],
        "rough": [(f"rough-{k}", METHODS[k // 4 % 2], 10) for k in seeds(200, 12)],
        "quoted": [(name, "grid", 1) for name in QUOTED],
        "textbook": [(name, m, 1) for name in PROBLEMS for m in METHODS],
        "mixed": [(f"mixed-{k}", METHODS[k % 3 == 0], 1) for k in seeds(64, 64)],
        "continuous": [(name, "grid", 10) for name in awkward.PROBLEMS],
        "bases": [(f"random-{k}", BASES[k // 12 % 2], 3) for k in seeds(300, 24)]
        + [(f"rough-{k}", BASES[k // 4 % 2], 30) for k in seeds(300, 16)],
        "starts": [(f"random-{k}", "MeshFree", 1e-2) for k in seeds(400, 24)]
        + [(f"rough-{k}", "MeshFree", 1e-2) for k in seeds(400, 12)],
        "cold": [("pendulum", m, 1e-2 / pendulum().tight_eps) for m in METHODS],
    }
    for part in given.parts or [*suites, "spacing"]:
        if part == "spacing":
            spacing()
        else:
            held &= table(suites[part], given.jobs)
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
