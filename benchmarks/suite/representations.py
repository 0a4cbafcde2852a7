"""The five representations, and least-squares Monte Carlo, on one smooth and one kinked family."""

import itertools
import pathlib
import resource
import time

LEAST_SQUARES = "least squares"
NAMES = "Grid", "Chebyshev", "SparseGrid", "TensorTrain", "MeshFree"
# Half a percent of the value, by the number of assets.
_CALL_EPS = {2: 0.07, 3: 0.09, 5: 0.13, 10: 0.19, 50: 0.35}
# Each series gets harder from row to row: a family, and its pairs of states and eps.
_SERIES = {
    "warped LQ, 3 states": ("warped_lq", [(3, eps) for eps in (1e-1, 1e-2, 1e-3)]),
    "max_call, 2 assets": ("max_call", [(2, eps) for eps in (0.3, 0.03, 0.003)]),
    "warped LQ, eps = 0.01": ("warped_lq", [(n, 1e-2) for n in (1, 2, 4, 6, 10, 20)]),
    "max_call, eps = 0.5%": ("max_call", list(_CALL_EPS.items())),
}
_SECONDS = {"warped LQ, eps = 0.01": 240, "": 600}  # Otherwise 100.
_LONGEST = 900  # For 20 states.
_NETWORKS = [("warped_lq, with the network", 3, 1e-3), ("cosine, with the network", 6, 1e-2)]
_OTHERS = {
    "Chebyshev": _NETWORKS,
    "SparseGrid": _NETWORKS,
    "TensorTrain": [
        ("warped_lq, with the network", 6, 1e-2),
        ("warped_lq, with the network", 10, 1e-2),
        ("cosine, with the network", 6, 1e-2),
        ("oscillators", 6, 1e-2),
        ("oscillators", 10, 1e-2),
    ],
    "MeshFree": [
        ("merton", 1, 2.8e-3),
        ("uncertain_volatility", 1, 4.7e-3),
        ("basket put", 5, 3e-2),
        ("geometric put", 10, 3e-2),
        ("put on a minimum", 3, 6e-2),
        ("spread", 2, 3e-2),
        ("lqg, L = 10", 100, 2e-2),
    ],
}
ROWS = [
    {"kind": "representation", "series": series, "name": name, "family": family, "n": n, "eps": eps}
    for series, (family, cases) in _SERIES.items()
    for name in (*NAMES, *[LEAST_SQUARES] * (family == "max_call"))
    for n, eps in cases
] + [
    {"kind": "representation", "series": "", "name": name, "family": x, "n": n, "eps": eps}
    for name, cases in _OTHERS.items()
    for x, n, eps in cases
]


def measure(scratch, series, name, family, n, eps):
    """A cold solve. Once one misses eps in the time allowed, the rest of its series is left out."""
    import jax

    import fbsde_q as fq

    from .. import many_states

    if series and pathlib.Path(scratch, f"{series} {name}").exists():
        return {"left out": True}
    problem, start, known, true_error = many_states.case(
        family.removesuffix(", with the network"), n
    )
    seconds, compiling = _LONGEST if n == 20 else _SECONDS.get(series, 100), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, spent, **_: compiling.append(spent * ("backend_compile" in event))
    )
    began = time.perf_counter()
    if name == LEAST_SQUARES:
        value, reported, spent = many_states.least_squares(n, eps, seconds)
        found = {"seconds": spent} if reported <= eps else {"missed": f"It reached {reported:.2g}."}
    else:
        representation = getattr(fq, name)(*[start] * (name == "MeshFree"))
        options = {"representation": representation, "max_seconds": seconds, "progress": False}
        try:
            sol = fq.solve(problem, eps, method="dqn" if "network" in family else "grid", **options)
            found = {"seconds": time.perf_counter() - began, "compiling": sum(compiling)}
            found["GB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            value, reported = float(sol.value(0, start)), sol.error
        except fq.ToleranceError as error:
            found = {"missed": str(error)}
    if "missed" in found:
        pathlib.Path(scratch, f"{series} {name}").touch()
        return found
    if (name, family) == ("MeshFree", "max_call"):
        began = time.perf_counter()
        fq.solve(problem, eps, key=1, throw=False, **options)
        found["warm"] = time.perf_counter() - began
    found |= {"value": value, "reported": reported}
    if true_error and name != "MeshFree":
        return found | {"error": true_error(sol)}
    known = known()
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
    for ax in filter(plt.Axes.has_data, axes.flat):
        ax.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), minor_formatter="")
        ax.xaxis.set_major_formatter("{x:g}")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=6)
    figure.savefig(file, dpi=90)
    plt.close(figure)


def _cell(row):
    if "seconds" not in row:
        return "missed" if "missed" in row else ""
    true = "" if row["error"] is None else f", {row['error']:.0e}".replace("0e+00", "0")
    return f"{row['seconds']:.{int(row['seconds'] < 1)}f} s{true}"
