"""Is true error <= reported error <= eps, and at what cost? Each row is a cold process.

    python -m benchmarks.accuracy [gallery] [random] [rough] [cold] [scaling] [--jobs N]

It prints Markdown tables, and fails if a reported error is under the true one.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

METHODS = ("grid", "dqn")
# The gallery's tolerances, as multiples of the tightest.
LOOSER = (10, 3, 1)
COLUMNS = "problem", "method", "eps", "reported", "true", "seconds", "peak MB", "converged"


def measure(name, method, looser):
    """One row. `seconds` counts the import and the solve, but not the reference answer."""
    began = time.perf_counter()
    import fbsde_q as fq

    imported = time.perf_counter() - began
    from . import cases

    case = cases.named(name)
    eps, began = looser * case.tight_eps, time.perf_counter()
    sol = fq.solve(case.problem, eps, method=method, throw=False, progress=False)
    seconds = imported + time.perf_counter() - began
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    true = case.true_error(sol)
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


def scaling():
    """Warm `solve_fixed` on the pendulum, against the number of steps and of nodes."""
    import fbsde_q as fq

    plan = fq.solve(fq.gallery.pendulum(), 0.2, method="grid").plan
    print("\nsteps | nodes a step | seconds | ns a node and step\n--- | --- | --- | ---")
    for steps, factor in [(20, 1), (80, 1), (320, 1), (20, 2), (20, 4)]:
        problem, finer, runs = fq.gallery.pendulum(delta=2 / steps), plan.refined(factor), []
        for _ in range(4):
            began = time.perf_counter()
            fq.solve_fixed(problem, finer).value(0, [0, 0])
            runs.append(time.perf_counter() - began)
        print(
            f"{steps} | {finer.size} | {min(runs):.3f} | {min(runs) / steps / finer.size * 1e9:.0f}"
        )


def main():
    from .cases import GALLERY, pendulum

    suites = {
        "gallery": [(name, m, k) for name in GALLERY for k in LOOSER for m in METHODS],
        # A seed's kind has period 2 and its size period 12, so this meets all with both methods.
        "random": [(f"random-{k}", METHODS[k // 12 % 2], 1) for k in range(204, 240)],
        "rough": [(f"rough-{k}", METHODS[k // 4 % 2], 10) for k in range(200, 212)],
        "cold": [("pendulum", m, 1e-2 / pendulum().tight_eps) for m in METHODS],
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*suites, "scaling"])
    parser.add_argument("--jobs", type=int, default=1, help="rows at a time; over 1 slows each")
    given, held = parser.parse_args(), True
    for part in given.parts:
        if part == "scaling":
            scaling()
        else:
            held &= table(suites[part], given.jobs)
    return 0 if held else 1


if __name__ == "__main__":
    sys.exit(main())
