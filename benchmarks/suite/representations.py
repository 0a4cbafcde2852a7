"""The four representations, and least-squares Monte Carlo, on one smooth and one kinked family."""

import itertools
import pathlib
import time

LEAST_SQUARES = "least squares"
NAMES = "Grid", "Chebyshev", "SparseGrid", "MeshFree"
# Half a percent of the value, by the number of assets.
_CALL_EPS = {2: 0.07, 3: 0.09, 5: 0.13, 10: 0.19, 50: 0.35}
# Each series gets harder from row to row: a family, and its pairs of states and eps.
_SERIES = {
    "warped LQ, 3 states": ("warped_lq", [(3, eps) for eps in (1e-1, 1e-2, 1e-3)]),
    "max_call, 2 assets": ("max_call", [(2, eps) for eps in (0.3, 0.03, 0.003)]),
    "warped LQ, eps = 0.01": ("warped_lq", [(n, 1e-2) for n in (1, 2, 4, 6, 10)]),
    "max_call, eps = 0.5%": ("max_call", list(_CALL_EPS.items())),
}
_SECONDS = {"warped LQ, eps = 0.01": 240, "": 600}  # Otherwise 100.
ROWS = [
    {"kind": "representation", "series": series, "name": name, "family": family, "n": n, "eps": eps}
    for series, (family, cases) in _SERIES.items()
    for name in (*NAMES, *[LEAST_SQUARES] * (family == "max_call"))
    for n, eps in cases
] + [
    {"kind": "representation", "series": "", "name": "MeshFree", "family": x, "n": n, "eps": eps}
    for x, n, eps in (("lqg", 10, 0.01), ("lqg, L = 10", 100, 0.02))
]


def measure(scratch, series, name, family, n, eps):
    """A cold solve. Once one misses eps in the time allowed, the rest of its series is left out."""
    import numpy as np

    import fbsde_q as fq

    from .. import cases, many_states

    if (missed := pathlib.Path(scratch, f"{series} {name}")).exists():
        return {"left out": True}
    case = cases.lq(n, warped=True) if family == "warped_lq" else None
    if case:
        problem, start = case.problem, np.full(n, 0.5)
        known = case.answer.value(0, start[None]).tolist()
    elif family == "max_call":
        problem, start, known = fq.gallery.max_call(n), [100] * n, many_states.MAX_CALL.get(n)
    else:
        start, strength = np.zeros(n), 1 if family == "lqg" else 10
        problem, known = fq.gallery.lqg(n, strength), [many_states.lqg_value(start, strength)]
    seconds, began = _SECONDS.get(series, 100), time.perf_counter()
    if name == LEAST_SQUARES:
        # Enough paths for sampling to take half of eps. Its bias is unknown to it.
        paths = 2**13 * (many_states.least_squares(n, 2**13)[1] / (eps / 2)) ** 2
        value, reported = many_states.least_squares(n, int(np.clip(paths, 2**13, 2**25)) // 16 * 16)
    else:
        representation = getattr(fq, name)(*[start] * (name == "MeshFree"))
        options = {"representation": representation, "max_seconds": seconds, "progress": False}
        try:
            sol = fq.solve(problem, eps, method="grid", **options)
        except fq.ToleranceError as error:
            missed.touch()
            return {"missed": str(error)}
        value, reported = float(sol.value(0, start)), sol.error
    found = {"seconds": time.perf_counter() - began, "value": value, "reported": reported}
    if case and name != "MeshFree":
        return found | {"error": case.true_error(sol)}
    return found | {"error": known and float(max(min(known) - value, value - max(known), 0))}


def table(rows):
    """A line for each problem, and a column for each representation."""
    lines = {}
    for row in rows:
        problem = {"problem": row["family"], "states": row["n"], "eps": f"{row['eps']:g}"}
        lines.setdefault(tuple(problem.values()), problem)[row["name"]] = _cell(row)
    return list(lines.values())


def plot(rows, file):
    import matplotlib.pyplot as plt
    from matplotlib import ticker

    figure, axes = plt.subplots(2, 2, figsize=(8.5, 6.5), layout="constrained")
    rows, handles = [row for row in rows if "seconds" in row and row["series"]], {}
    for (series, name), found in itertools.groupby(rows, lambda x: (x["series"], x["name"])):
        group, k = list(found), list(_SERIES).index(series)
        x, y = ("seconds", "reported") if k < 2 else ("n", "seconds")
        style = f"C{(*NAMES, LEAST_SQUARES).index(name)}o-"
        (handles[name],) = axes.flat[k].loglog(*([row[z] for row in group] for z in (x, y)), style)
        if k < 2:
            true = [row["seconds"] for row in group], [row["error"] or None for row in group]
            axes.flat[k].loglog(*true, style[:-1] + ":", fillstyle="none")
        words = {"n": "states", "reported": "reported error, and true (dotted)"}
        axes.flat[k].set(title=series, xlabel=words.get(x, x), ylabel=words.get(y, y))
    for ax in axes.flat:
        ax.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_formatter="")
        ax.xaxis.set_major_formatter("{x:g}")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5)
    figure.savefig(file, dpi=90)
    plt.close(figure)


def _cell(row):
    if "seconds" not in row:
        return "missed" if "missed" in row else ""
    true = "" if row["error"] is None else f", {row['error']:.0e}".replace("0e+00", "0")
    return f"{row['seconds']:.{int(row['seconds'] < 1)}f} s{true}"
