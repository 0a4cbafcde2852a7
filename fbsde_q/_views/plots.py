"""Plots. Axis names are the user's text, so matplotlib must not parse them as mathematics."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._arrays import floats
from .._problem.errors import ProblemError, names_its_keywords, whole_number
from .._problem.sets import Discrete
from .slices import (
    Along,
    At,
    Slice,
    Solved,
    at_members,
    covered_times,
    index_of,
    names_of,
    optional,
)

_TEXT = {"parse_math": False, "usetex": False}
_POINTS = {1: 401, 2: 161}  # The points per axis, by the number of plotted axes.
_MOST_LINES, _MOST_TIMES, _MOST_ACTIONS, _MOST_FIXED, _MOST_TICKS = 4, 200, 3, 3, 7
_MOST_REGIMES = 10  # A discrete state with up to this many values gets one line per value.
_BACKDROP = {"color": "white", "pad": 0.5}
_STOP_COLOURS = "#f0f0f0", "#d9774b"


class Plots:
    """The plots of a solution, `sol.plot`. Call it for an overview, or a method for one plot.

    The methods return matplotlib axes, and share these arguments.

    Args:
        t: one time, or several for a plot along one state. By default the first covered time for
            two states, and a spread of covered times for one.
        along: one or two states, by index or by name. By default the first two.
        at: the values of the other states: a whole state, or a dict by index or by name. By
            default the centre of the box.
        ax: the axes to draw on. By default a new figure.
    """

    def __init__(self, solution: Solved) -> None:
        self._solution = solution

    @names_its_keywords
    def __call__(
        self, t: ArrayLike | None = None, *, along: Along = None, at: At = None, ax: Any = None
    ) -> Any:
        """Return a figure of the value, the policy, any stopping or intervention, and the error.

        If `ax` is given, only the value is drawn.
        """
        if ax is not None:
            return self.value(t, along=along, at=at, ax=ax).figure
        solution, choices = self._solution, self._solution.plan._mesh.choices
        Slice.of(solution, along, at, 2)  # Validate the arguments before opening a figure.
        has_choice = not isinstance(choices, Discrete) or len(choices.values) > 1
        actions = range(min(choices.dim, _MOST_ACTIONS) * has_choice)
        panels: list[tuple[Callable[..., Any], dict[str, Any]]] = [(self.value, {})]
        panels += [(self.policy, {"action": j}) for j in actions]
        panels += [(self.stopping, {})] * (solution._table.model.stopping is not None)
        panels += [(self.intervention, {})] * bool(solution._table.model.interventions)
        count = len(panels) + (solution.report is not None)
        rows, columns = (1, count) if count < 4 else (2, (count + 1) // 2)
        figure = _pyplot().figure(figsize=(4 * columns, 3.1 * rows), layout="constrained")
        axes = [figure.add_subplot(rows, columns, 1 + k) for k in range(count)]
        for (draw, more), panel in zip(panels, axes, strict=False):
            draw(t, along=along, at=at, ax=panel, **more)
        if solution.report is not None:
            self.error(ax=axes[-1])
        return figure

    @names_its_keywords
    def value(
        self, t: ArrayLike | None = None, *, along: Along = None, at: At = None, ax: Any = None
    ) -> Any:
        """Plot the value, as lines along one state or as a colour map over two."""
        return self._field(self._solution.value, "value", False, t, along, at, ax)

    @names_its_keywords
    def policy(
        self,
        t: ArrayLike | None = None,
        *,
        action: int | str = 0,
        along: Along = None,
        at: At = None,
        ax: Any = None,
    ) -> Any:
        """Plot one entry of the best action, by index or by name, except where stopping is best."""
        solution = self._solution
        names = names_of(solution.plan._mesh.choices, "a")
        j = index_of("action", action, names)

        def entry(t: np.ndarray, s: np.ndarray) -> Any:
            return np.where(solution.stop(t, s), np.nan, np.asarray(solution.policy(t, s))[..., j])

        return self._field(entry, names[j], True, t, along, at, ax)

    @names_its_keywords
    def intervention(
        self, t: ArrayLike | None = None, *, along: Along = None, at: At = None, ax: Any = None
    ) -> Any:
        """Plot how far the best intervention moves the state, which is 0 where waiting is best.

        If only one state changes, the plot shows its signed change, and otherwise the Euclidean
        distance.
        """
        solution = self._solution
        if not solution._table.model.interventions:
            raise ProblemError("The problem has no interventions.")

        def move(t: np.ndarray, s: np.ndarray) -> Any:
            moves = np.asarray(solution.intervene(t, s)) - floats(s)
            is_moved = moves.reshape(-1, s.shape[-1]).any(axis=0)
            return moves.sum(axis=-1) if is_moved.sum() == 1 else np.linalg.norm(moves, axis=-1)

        return self._field(move, "intervention", True, t, along, at, ax)

    @names_its_keywords
    def stopping(
        self, t: ArrayLike | None = None, *, along: Along = None, at: At = None, ax: Any = None
    ) -> Any:
        """Plot the stopping region, over time and one state, or over two states at one time."""
        solution, cut = self._solution, Slice.of(self._solution, along, at, 2)
        if solution._table.model.stopping is None:
            raise ProblemError("The problem has no stopping payoff, so it has no stopping region.")
        lines = cut.lines(_POINTS[len(cut.axes)])
        if len(lines) == 2:
            times = self._times(t, cut)
            stops, labels = solution.stop(times[0], cut.box._snapped(cut.states(lines))), cut.names
        else:
            times = np.sort(self._times(t, cut, _MOST_TIMES))
            stops, labels = (
                solution.stop(times[:, None], cut.box._snapped(cut.states(lines))),
                ["t", *cut.names],
            )
            if len(times) == 1:  # One time needs a width to be seen.
                times, stops = times + np.array([0, solution.plan.delta]), np.repeat(stops, 2, 0)
            lines = [times, *lines]
        ax, colours = _axes(ax), optional("matplotlib.colors", "plot").ListedColormap(_STOP_COLOURS)
        mesh = ax.pcolormesh(*lines, np.transpose(stops), cmap=colours, vmin=-0.5, vmax=1.5)
        ax.figure.colorbar(mesh, ax=ax).set_ticks([0, 1], labels=["go on", "stop"])
        return self._labelled(ax, labels[0], labels[1], cut, times)

    @names_its_keywords
    def error(self, *, ax: Any = None) -> Any:
        """Plot each term of the error estimate, and their sum against eps."""
        report = self._solution.report
        if report is None:
            raise ProblemError("solve_fixed makes no estimate of the error. Use solve.")
        names = names_of(self._solution.plan._mesh.states, "s")
        renamed = {f"state {i}": f"nodes of {name}" for i, name in enumerate(names)}
        labels = [*(renamed.get(name, name) for name in report.terms), "in all"]
        errors = [*report.terms.values(), report.error]
        sizes = np.nan_to_num(errors, posinf=0)
        ax, places = _axes(ax), -np.arange(len(labels))
        bars = ax.barh(places, sizes, color=["C0"] * len(report.terms) + ["0.3"])
        shown = [f"{x:.1e}" if x > report.error / 1e3 or x == np.inf else "" for x in errors]
        ax.bar_label(bars, shown, padding=3, fontsize="small", bbox=_BACKDROP)
        ax.axvline(report.eps, color="C3", linestyle="--")
        ax.set_title(f"eps = {report.eps:g}", size="medium", color="C3")
        ax.set_yticks(places, labels, **_TEXT)
        ax.set(xlabel="estimated error", xlim=(0, 1.3 * max(report.eps, sizes.max())))
        ax.ticklabel_format(axis="x", scilimits=(-2, 3))
        return ax

    def _field(
        self,
        query: Callable[..., Any],
        label: str,
        is_signed: bool,
        t: ArrayLike | None,
        along: Along,
        at: At,
        ax: Any,
    ) -> Any:
        cut = Slice.of(self._solution, along, at, 2)
        lines, times = cut.lines(_POINTS[len(cut.axes)]), self._times(t, cut)
        values = np.array([at_members(query, cut.box, cut.states(lines), t=time) for time in times])
        ax, marker = _axes(ax), "o" if all(cut.is_discrete) else None
        if sorted(cut.is_discrete) == [False, True] and min(map(len, lines)) <= _MOST_REGIMES:
            k = cut.is_discrete.index(True)
            rows = zip(lines[k], np.moveaxis(values[0], k, 0), strict=True)
            _legend(ax, {f"{cut.names[k]} = {x:.4g}": ax.plot(lines[1 - k], y)[0] for x, y in rows})
            return self._labelled(ax, cut.names[1 - k], label, cut, times)
        if len(lines) == 1:
            for time, row in zip(times, values, strict=True):
                ax.plot(lines[0], row, marker=marker, label=f"t = {time:.4g}")
            if len(times) > 1:
                ax.legend(fontsize="small")
            return self._labelled(ax, cut.names[0], label, cut, times)
        style, size = {}, np.abs(np.nan_to_num(values)).max()
        if is_signed and (values < 0).any() and (values > 0).any():
            style = {"cmap": "RdBu_r", "vmin": -size, "vmax": size}
        mesh = ax.pcolormesh(*lines, values[0].T, rasterized=True, **style)
        levels = np.unique(values[~np.isnan(values)])
        ticks = levels if len(levels) <= _MOST_TICKS else None
        ax.figure.colorbar(mesh, ax=ax, ticks=ticks).set_label(label, **_TEXT)
        return self._labelled(ax, cut.names[0], cut.names[1], cut, times)

    def _times(self, t: ArrayLike | None, cut: Slice, most: int = _MOST_LINES) -> np.ndarray:
        if t is None:
            times = covered_times(self._solution)
            picked = np.linspace(0, len(times) - 1, most if len(cut.axes) == 1 else 1)
            return times[np.unique(picked.round().astype(int))]
        times = np.ravel(t)
        if times.size != 1 and (len(cut.axes) == 2 or not times.size):
            raise ProblemError(f"t must be one time or, along one state, several; got {t!r}.")
        return times

    def _labelled(self, ax: Any, x: str, y: str, cut: Slice, times: np.ndarray) -> Any:
        fixed = [f"{name} = {place:.4g}" for name, place in cut.fixed.items()]
        fixed = fixed if len(fixed) <= _MOST_FIXED else [*fixed[:_MOST_FIXED], "..."]
        is_timed = len(times) == 1 and not self._solution.plan._mesh.is_stationary
        ax.set_title(", ".join([f"t = {times[0]:.4g}"] * is_timed + fixed), size="medium", **_TEXT)
        ax.set_xlabel(x, **_TEXT)
        ax.set_ylabel(y, **_TEXT)
        return ax


def sample_paths(run: Any, entry: Any, count: int, ax: Any) -> Any:
    """Plot one state or action along the first `count` paths of the `Simulation` `run`."""
    box, names = run._box, (*names_of(run._box, "s"), *names_of(run._choices, "a"))
    i, count = index_of("state", entry, names), whole_number("paths", count, 1)
    states, actions = (x[..., :count, :, :] for x in (run.states, run.actions))
    each_action = np.concatenate([actions, actions[..., -1:, :]], axis=-2)
    ax, paths = (
        _axes(ax),
        np.concatenate([states, each_action], axis=-1)[..., i].reshape(-1, len(run.times)),
    )
    drawstyle = "default" if i < box.dim else "steps-post"
    for x, end in zip(paths, run.ends[..., : states.shape[-3]].ravel(), strict=True):
        t = np.minimum(run.times, end)
        if i < box.dim and "periodic" in box.boundary[i]:  # Leave a gap where it wraps.
            wraps = 1 + np.flatnonzero(np.abs(np.diff(x)) > (box.high - box.low)[i] / 2)
            t, x = np.insert(t, wraps, np.nan), np.insert(x, wraps, np.nan)
        marker = {"marker": "o", "markersize": 3, "markevery": [-1]} if end < run.times[-1] else {}
        ax.plot(t, x, linewidth=0.8, alpha=0.8, drawstyle=drawstyle, **marker)
    ax.set_xlabel("t")
    ax.set_ylabel(names[i], **_TEXT)
    return ax


def marginal(law: Any, state: Any, ax: Any) -> Any:
    """Plot the marginal distribution of one state under the `Distribution` `law`."""
    box, names = law._box, names_of(law._box, "s")
    i, ax = index_of("state", state, names), _axes(ax)
    x, discrete = (
        np.asarray(law._nodes[i], float),
        [k for k in range(box.dim) if k not in box._moving],
    )
    node = np.searchsorted((x[1:] + x[:-1]) / 2, law.points[:, i])
    total = np.bincount(node, law.weights, len(x))
    if i in discrete:
        ax.stem(x, total, basefmt=" ")
    else:
        regimes, regime = np.unique(law.points[:, discrete], axis=0, return_inverse=True)
        groups = {"": np.ones(len(node), bool)}
        if 1 < len(regimes) <= _MOST_REGIMES:
            labels = (
                ", ".join(f"{names[k]} = {y:.4g}" for k, y in zip(discrete, row, strict=True))
                for row in regimes
            )
            groups = {label: regime.ravel() == k for k, label in enumerate(labels)}
        densities = {
            k: np.bincount(node, law.weights * y, len(x)) / np.gradient(x)
            for k, y in groups.items()
        }
        lines = {k: ax.plot(x, y)[0] for k, y in densities.items()}
        if len(lines) > 1:
            _legend(ax, lines)
        # Limit both axes: the extended domain is wide, and a point mass on a boundary would flatten
        # the rest of the density.
        low, high = np.searchsorted(total.cumsum(), [1e-4, 1 - 1e-4]) + np.array([-1, 1])
        ax.set_xlim(x[max(low, 0)], x[min(high, len(x) - 1)])
        if (top := max(y[2:-2].max() for y in densities.values())) > 0:
            ax.set_ylim(0, 1.1 * top)
    ax.set_xlabel(names[i], **_TEXT)
    ax.set_ylabel("probability" if i in discrete else "density")
    return ax


def _legend(ax: Any, lines: dict[str, Any]) -> None:
    for text in ax.legend(lines.values(), lines, fontsize="small").get_texts():
        text.set(**_TEXT)


def _pyplot() -> Any:
    return optional("matplotlib.pyplot", "plot")


def _axes(ax: Any) -> Any:
    return _pyplot().subplots(figsize=(5, 3.6), layout="constrained")[1] if ax is None else ax
