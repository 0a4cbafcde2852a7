"""The results as Markdown tables, and as plots of error against time."""

import itertools
import statistics

from . import representations

OURS = "fbsde_q"


def tables(rows):
    (machine,) = _of(rows, "hardware")
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    heading = (
        f"{machine['device']}; {machine['processor']}, {machine['cores']} cores; "
        f"{machine['bandwidth'] / 1e9:.1f} GB/s; {versions}; commit {machine['commit']}"
    )
    lost = [f"Not measured: {row}" for row in rows if "failure" in row]
    parts = [
        heading,
        *_peers(_of(rows, "peer")),
        _table(_value(row, _of(rows, "peer")) for row in _of(rows, "value")),
        _table(map(_solve, _of(rows, "solve"))),
        _table(map(_start, _of(rows, "start"))),
        _table(_sweep(row, machine["bandwidth"]) for row in _of(rows, "sweep")),
        _table(map(_parameters, _of(rows, "parameters"))),
        _table(representations.table(_of(rows, "representation"))),
        *(_table(map(_race, _of(rows, kind))) for kind in ("models", "reachability", "families")),
        *lost,
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def plot(rows, folder):
    _plot_speed(rows, folder / "speed.png")
    if compared := _of(rows, "representation"):
        representations.plot(compared, folder / "representations.png")


def _plot_speed(rows, file):
    import matplotlib.pyplot as plt

    lines = {}
    for row in _of(rows, "peer"):
        label = f"{OURS}, one pass" if row["solver"] == OURS else row["solver"]
        lines.setdefault(row["task"], {}).setdefault(label, []).append((row["warm"], row["error"]))
    for row, when in itertools.product(_of(rows, "solve"), ("cold", "warm")):
        if row["method"] == "grid":
            points = lines.setdefault(row["task"], {}).setdefault(f"{OURS}, {when} solve", [])
            points.append((row[when], row["error"]))
    if not lines:
        return
    size = 3.3 * len(lines), 3.7
    figure, axes = plt.subplots(1, len(lines), figsize=size, layout="constrained", squeeze=False)
    labels, handles = sorted({label for by_label in lines.values() for label in by_label}), {}
    for ax, (task, by_label) in zip(axes[0], lines.items(), strict=True):
        for label, points in by_label.items():
            style = f"C{labels.index(label)}{'o-' if OURS in label else 's--'}"
            (handles[label],) = ax.loglog(*zip(*points, strict=True), style)
        ax.set(title=task, xlabel="seconds")
    axes[0, 0].set_ylabel("true error of V(0)")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(lines) + 2)
    figure.savefig(file, dpi=90)
    plt.close(figure)


def _of(rows, kind):
    return [row for row in rows if row["kind"] == kind and "failure" not in row]


def _peers(rows):
    lines, leads = [], []
    for (task, tolerance), group in itertools.groupby(rows, lambda x: (x["task"], x["tolerance"])):
        runs = {row["solver"]: row for row in group}
        met = {name: row["warm"] for name, row in runs.items() if row["error"] <= tolerance}
        ours = met.pop(OURS, None)
        lead = min(met.values()) / ours if ours and met else None
        leads += [lead] if lead else []
        cells = {
            name: f"{row['warm']:.2g} s, {row['error']:.1e}"
            + " (misses)" * (row["error"] > tolerance)
            for name, row in runs.items()
        }
        lead = f"{lead:.1f}" if lead else ""
        lines.append({"problem": task, "tolerance": f"{tolerance:g}", **cells, "our lead": lead})
    mean = (
        f"The geometric mean of the lead is {statistics.geometric_mean(leads):.1f}."
        if leads
        else ""
    )
    return _table(lines), mean


def _value(row, peers):
    same = (x for x in peers if (x["task"], x["tolerance"]) == (row["task"], row["tolerance"]))
    met = [x["warm"] for x in same if x["solver"] != OURS and x["error"] <= x["tolerance"]]
    return {
        "problem": row["task"],
        "eps": f"{row['tolerance']:g}",
        "warm solve": f"{row['warm']:.2g} s",
        "true error": f"{row['error']:.1e}",
        "best peer's pass": f"{min(met):.2g} s" if met else "",
        "our lead": f"{min(met) / row['warm']:.2g}" if met else "",
    }


def _solve(row):
    return {
        "problem": row["task"],
        "eps": f"{row['eps']:g}",
        "method": row["method"],
        "cold": f"{row['cold']:.1f} s",
        "compiling": f"{row['compiling']:.1f} s ({row['compilations']})",
        "warm targets": f"{row['targets']:.1f} s",
        "warm training": f"{row['training']:.1f} s" if "training" in row else "",
        "final pass": f"{row['pass']:.2g} s",
        "targets / pass": f"{row['targets'] / row['pass']:.0f}",
        "peak": f"{row['peak bytes'] / 1e9:.2f} GB",
        "true error": f"{row['error']:.1e}",
    }


def _start(row):
    return {
        "problem": row["task"],
        "persistent cache": row["cache"],
        "cold": f"{row['cold']:.1f} s",
        "compiling or loading": f"{row['compiling']:.1f} s ({row['compilations']})",
    }


def _sweep(row, bandwidth):
    rate = row["backups"] / row["warm"]
    return {
        "problem": row["task"],
        "states": f"{row['states']:,}",
        "steps": row["steps"],
        "compiling": f"{row['compiling']:.1f} s",
        "warm": f"{row['warm']:.3g} s",
        "memory": f"{row['bytes'] / 1e6:,.0f} MB",
        "backups a second": f"{rate:.1e}",
        "of the ceiling": f"{rate * row['bytes a backup'] / bandwidth:.0%}",
    }


def _parameters(row):
    seconds, size = row["pass"]
    return {
        "problem": row["task"],
        "states": f"{row['states']:,}",
        "a pass": f"{seconds:.2g} s, {size / 1e6:.3g} MB",
        **{
            name: f"{row[name][0] / seconds:.1f} passes, {row[name][1] / 1e6:.3g} MB"
            for name in ("gradient", "64 sets")
        },
    }


def _race(row):
    def cell(name, x):
        if name in ("cold", "warm", "script", "peer", "pass", "seconds", "query", "sweep"):
            return f"{x:.3g} s" if x >= 1 else f"{1e3 * x:.3g} ms"
        return f"{x:.1e}" if isinstance(x, float) else x

    return {name: cell(name, x) for name, x in row.items() if name != "kind"}


def _table(lines):
    lines = list(lines)
    names = list({name: None for line in lines for name in line})
    cells = [names, ["---"] * len(names), *([x.get(name, "") for name in names] for x in lines)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in cells) if lines else ""
