"""Q* by methods that share nothing with the solver. All are NumPy and SciPy, in float64.

An answer is `q(step, s, a)` and `value(step, s)`, for one decision time and rows of points.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import integrate, interpolate, optimize, signal, sparse, special
from scipy.sparse.linalg import splu


@dataclasses.dataclass(frozen=True)
class Answer:
    q: Callable
    value: Callable


def knots(problem):
    """The decision times, and then the horizon."""
    return np.append(np.arange(0, problem.horizon * (1 - 1e-9), problem.delta), problem.horizon)


def riccati(problem, drift, noises, reward, terminal, unwarp=lambda s: s):
    """For dx = drift(t) z dt + sum of noises(t)[j] z dW_j, with z = (x, a, 1) and x = unwarp(s).

    The reward is z' reward(t) z and the terminal reward x' terminal x. No bound on a may bind.
    """
    n, m, times = problem.states.dim, problem.actions.dim, knots(problem)
    size, free, rest = n + m + 1, np.arange(n, n + m), np.r_[:n, n + m]

    def lyapunov(t, flat):
        p, (f, *gs) = flat.reshape(size, size), np.zeros((1 + len(noises(t)), size, size))
        for square, rows in zip((f, *gs), (drift(t), *noises(t)), strict=True):
            square[:n] = rows
        change = f.T @ p + p @ f + sum(g.T @ p @ g for g in gs) - problem.discount * p
        return -(change + reward(t)).ravel()

    v = np.zeros((size, size))
    v[:n, :n] = terminal
    qs, vs = [], []
    for span in zip(times[:0:-1], times[-2::-1], strict=True):
        path = integrate.solve_ivp(lyapunov, span, v.ravel(), "DOP853", rtol=1e-12, atol=1e-13)
        q, v = path.y[:, -1].reshape(size, size), np.zeros((size, size))
        cross = q[np.ix_(free, rest)]
        gain = np.linalg.solve(q[np.ix_(free, free)], cross)
        v[np.ix_(rest, rest)] = q[np.ix_(rest, rest)] - cross.T @ gain
        qs, vs = [q, *qs], [v, *vs]

    def form(matrix, s, a):
        z = np.column_stack([unwarp(s), a, np.ones(len(s))])
        return np.einsum("pi,ij,pj->p", z, matrix, z)

    return Answer(
        lambda k, s, a: form(qs[k], s, a), lambda k, s: form(vs[k], s, np.zeros((len(s), m)))
    )


def convolution(problem, terminal, mean, deviation, span, to_x=lambda s: s, nodes=2**17):
    """For dx = mean(a) dt + deviation(a) dW, a finite set of actions, and only terminal(x)."""
    x, h = np.linspace(*span, nodes, retstep=True)
    actions = problem.actions.values[:, 0]
    best = np.min if problem.minimize else np.max
    v, tables = terminal(x), []
    for duration in np.diff(knots(problem))[::-1]:
        rows = []
        for a in actions:
            centre, width = mean(a) * duration, deviation(a) * np.sqrt(duration)
            reach = int((abs(centre) + 9 * width) / h)
            density = np.exp(-(((np.arange(-reach, reach + 1) * h - centre) / width) ** 2) / 2)
            rows.append(
                signal.correlate(np.pad(v, reach, "edge"), density / density.sum(), "valid")
            )
        tables.insert(0, np.exp(-problem.discount * duration) * np.array(rows))
        v = best(tables[0], axis=0)
    return _tabulated(problem, x, tables, to_x)


def _tabulated(problem, x, tables, to_x=np.asarray):
    actions, best = problem.actions.values[:, 0], np.min if problem.minimize else np.max

    def by_action(k, s):
        return interpolate.make_interp_spline(x, tables[k].T, k=1)(to_x(s[:, 0]))

    return Answer(
        lambda k, s, a: by_action(k, s)[np.arange(len(s)), np.abs(a - actions).argmin(axis=1)],
        lambda k, s: best(by_action(k, s), axis=1),
    )


def finite_differences(problem, drift, deviation, reward, terminal, pad=7.0, h=1e-3, pieces=120):
    """For one state, a finite set of actions, and steady functions of (s, a) that take arrays."""
    box, actions = problem.states, problem.actions.values[:, 0]
    faces = box.boundary[0]
    low, high = box.low[0] - pad * (faces[0] == "open"), box.high[0] + pad * (faces[1] == "open")
    x, h = np.linspace(low, high, round((high - low) / h) + 1, retstep=True)
    wraps = faces[0] == "periodic"
    size = len(x) - wraps
    index = np.arange(size)
    below, above = np.abs(index - 1), size - 1 - np.abs(size - 2 - index)  # Mirrored at the ends.
    if wraps:
        below, above = (index - 1) % size, (index + 1) % size

    def held(a, v, duration):
        mean, half = drift(x[:size], a) / (2 * h), (deviation(x[:size], a) / h) ** 2 / 2
        entries = np.concatenate([half - mean, -2 * half - problem.discount, half + mean])
        generator = sparse.csc_array((entries, (np.tile(index, 3), np.r_[below, index, above])))
        dt, rate = duration / pieces, reward(x[:size], a)
        implicit = splu(sparse.eye_array(size, format="csc") - dt / 2 * generator).solve
        for _ in range(4):  # Implicit half-steps damp the kinks, before Crank-Nicolson takes over.
            v = implicit(v + dt / 2 * rate)
        for _ in range(pieces - 2):
            v = 2 * implicit(v + dt / 2 * rate) - v
        return v

    v, tables = terminal(x[:size]), []
    for duration in np.diff(knots(problem))[::-1]:
        rows = np.array([held(a, v, duration) for a in actions])
        tables.insert(0, np.pad(rows, [(0, 0), (0, int(wraps))], "wrap"))
        v = (np.min if problem.minimize else np.max)(rows, axis=0)
    return _tabulated(problem, x, tables)


def lognormal(problem, growth, variance, best_action, expected):
    """For a price that is the product of the states, when one action is best everywhere.

    `expected(forward, total variance)` is the mean terminal reward.
    """
    times = knots(problem)

    def q(k, s, a):
        now, later = times[k + 1] - times[k], problem.horizon - times[k + 1]
        best = np.broadcast_to(best_action, a.shape)
        forward = s.prod(axis=1) * np.exp(growth(a) * now + growth(best) * later)
        total = variance(a) * now + variance(best) * later
        return np.exp(-problem.discount * (now + later)) * expected(forward, total)

    return Answer(q, lambda k, s: q(k, s, np.tile(best_action, (len(s), 1))))


def black_call(forward, strike, variance):
    d = np.log(forward / strike) / np.sqrt(variance) + np.sqrt(variance) / 2
    return forward * special.ndtr(d) - strike * special.ndtr(d - np.sqrt(variance))


def least_squares_execution(problem):
    """The gallery's `execution`. Its cost is a sum of squares, linear in the bounded actions."""
    delta, steps, limit = problem.delta, len(knots(problem)) - 1, problem.actions.high[0]

    def value_at(k, q):
        held = np.tril(np.ones((steps - k, steps - k))) * delta
        middles = held - delta / 2 * np.eye(steps - k)
        # Over a step, the mean of q^2 is its value in the middle plus (a delta)^2 / 12.
        effort = np.sqrt(delta * (0.1 + delta**2 / 12)) * np.eye(steps - k)
        matrix = np.vstack([effort, np.sqrt(delta) * middles, np.sqrt(10) * held[-1:]])
        target = q * np.r_[np.zeros(steps - k), np.full(steps - k, np.sqrt(delta)), np.sqrt(10)]
        return 2 * optimize.lsq_linear(matrix, target, (-limit, limit), "bvls").cost

    def value(k, s):
        return 10 * s[:, 0] ** 2 if k == steps else np.array([value_at(k, q) for q in s[:, 0]])

    def q(k, s, a):
        running = (0.1 + delta**2 / 12) * a**2 + (s - a * delta / 2) ** 2
        return delta * running[:, 0] + value(k + 1, s - a * delta)

    return Answer(q, value)


def true_error(solution, problem, answer, points=4000, seed=0):
    """The largest error in Q and in the value, off the grid and on the faces, at every time."""
    rng, worst = np.random.default_rng(seed), 0.0
    count = max(points // len(solution.times), 400)
    for k, t in enumerate(solution.times):
        s, a = (draw(rng, space, count) for space in (problem.states, problem.actions))
        misses = solution.q(t, s, a), solution.value(t, s)
        exact = answer.q(k, s, a), answer.value(k, s)
        worst = np.max([worst, np.abs(np.asarray(misses, float) - exact).max()])
    return float(worst)


def draw(rng, space, count):
    if hasattr(space, "values"):
        return rng.choice(space.values, count)
    unit = rng.random((count, space.dim))
    unit = np.where(rng.random(unit.shape) < 0.15, unit.round(), unit)
    return space.low * (1 - unit) + space.high * unit
