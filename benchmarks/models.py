"""Time `solve` on the gallery's models with jumps or interventions, against a script for each.

Both must find the known values to 1e-4 of the largest. A script doubles its grid until they change
by less, and uses what `solve` is not told: the first-order conditions, the symmetries, and how far
its grid must reach. A warm solve is a second call.
"""

import itertools
import time

import numpy as np
from scipy import integrate, linalg, signal, sparse, stats
from scipy.sparse.linalg import spsolve

import fbsde_q as fq


def _generator(x, drift, variance):
    """Central differences on even nodes, with reflecting ends."""
    h = x[1] - x[0]
    down, up = (variance / (2 * h**2) + way * drift / (2 * h) + 0 * x for way in (-1, 1))
    down[0] = up[-1] = 0
    return sparse.diags_array([down[1:], -down - up, up[:-1]], offsets=[-1, 0, 1], format="csr")


def _howard(waiting, reward, moves, acts):
    """For min(waiting v - reward, v - P v - r) = 0. `moves(v)` gives the best P and r."""
    v = np.zeros(len(reward))
    for _ in reward:
        moved, paid = moves(v)
        acting = sparse.eye_array(len(v)) - moved
        matrix = sparse.diags_array(1.0 * acts) @ acting + sparse.diags_array(1.0 - acts) @ waiting
        v, last = spsolve(matrix.tocsc(), np.where(acts, paid, reward)), acts
        acts = acting @ v - paid < waiting @ v - reward
        if (acts == last).all():
            break
    return v, acts


def _intervening(s, low, high, system):
    """Each level starts from the policy of the last. `system` gives the arguments of `_howard`."""
    acts = None
    for k in itertools.count(5):
        x = np.linspace(low, high, 2**k + 1)
        *parts, first = system(x)
        acts = first if acts is None else acts.repeat(2, axis=1)[:, :-1]
        v, acts = _howard(*parts, acts.ravel())
        v, acts = v.reshape(first.shape), acts.reshape(first.shape)
        yield np.ravel([np.interp(s, x, row) for row in v])


def cash():
    def system(x):
        count = len(x)
        reset = sparse.csr_array((np.ones(count), (range(count), [0] * count)), (count, count))
        generator = _generator(x, 0, 1.0).tolil()
        generator[0] *= 2  # The mirror image at 0.
        waiting = 0.1 * sparse.eye_array(count) - generator.tocsr()
        return waiting, -(x**2), lambda v: (reset, -np.ones(count)), x[None] > 2

    return (-v for v in _intervening([0, 1], 0, 4, system))


def de_finetti():
    def system(x):
        waiting = (0.5 * sparse.eye_array(len(x)) - _generator(x, 1.0, 1.0)).tolil()
        waiting[0, 1], paid = 0, np.append(-1, np.diff(x))
        return waiting.tocsr(), 0 * x, lambda v: (sparse.eye_array(len(x), k=-1), paid), x[None] > 2

    return _intervening([0.5, 1, 2], 0, 4, system)


def entry_exit():
    def system(x):
        one = 0.04 * sparse.eye_array(len(x)) - _generator(x, -0.02, 0.04)
        flip = sparse.kron([[0, 1], [1, 0]], sparse.eye_array(len(x)))
        paid, reward = np.repeat([-3.0, -2.0], len(x)), np.append(0 * x, np.exp(x) - 1)
        return (
            sparse.block_diag([one, one]),
            reward,
            lambda v: (flip, paid),
            np.array([x > 1, x < -1]),
        )

    return _intervening([0], -12, 12, system)


def circle():
    for k in itertools.count(4):
        x = np.linspace(0, 2 * np.pi, 2**k, endpoint=False)
        second = linalg.circulant([-2, 1, *[0] * (len(x) - 3), 1]) / x[1] ** 2
        yield linalg.eigvalsh(np.diag(1 - np.cos(x)) - second / 2)[:1]


def market_maker():
    q = np.arange(-5, 6)

    def rate(t, v):
        up, down = (np.exp(1.5 * way * np.diff(v) - 1) / 1.5 for way in (1, -1))
        return np.append(up, 0) + np.append(0, down) - 0.01 * q**2

    for k in itertools.count(4):
        yield integrate.solve_ivp(rate, (0, 10), -0.05 * q**2, rtol=0.1**k).y[[5, 8, 10], -1]


def huggett():
    """Upwind differences on nodes that gather at the limit, with Richardson's extrapolation."""
    v, x, last = None, None, np.inf
    for k in itertools.count(6):
        before, x = x, -0.1 + 2.1 * np.linspace(0, 1, 2**k + 1) ** 2
        income, h = np.array([[0.1], [0.2]]) + 0.03 * x, np.diff(x)
        v = -20 / income if v is None else np.array([np.interp(x, before, row) for row in v])
        switching = sparse.kron([[-1.2, 1.2], [1.2, -1.2]], sparse.eye_array(len(x)))
        for _ in range(50):
            spent = (np.diff(v) / h).clip(1e-9) ** -0.5
            up = np.pad((income[:, :-1] - spent).clip(0), [(0, 0), (0, 1)])
            down = np.pad((spent - income[:, 1:]).clip(0), [(0, 0), (1, 0)]) * (up == 0)
            reward = -1 / (income - up + down)
            up, down = (up / np.append(h, 1)).ravel(), (down / np.append(1, h)).ravel()
            matrix = sparse.diags_array([-down[1:], 0.05 + up + down, -up[:-1]], offsets=[-1, 0, 1])
            old, v = v, spsolve((matrix - switching).tocsc(), reward.ravel()).reshape(v.shape)
            if abs(v - old).max() < 1e-6:
                break
        found = np.transpose([np.interp([-0.1, 1], x, row) for row in v]).ravel()
        yield 2 * found - last
        last = found


def jump_put():
    """BDF2 in the logarithm, with the jumps extrapolated in time, and a penalty for exercise."""
    growth = 0.05 - 0.1 * np.expm1(-0.9 + 0.45**2 / 2) - 0.15**2 / 2
    for k in itertools.count(8):
        x, dt = np.linspace(-4, 1.12, 2**k + 1), 0.25 / 2 ** (k - 4)
        payoff, h = np.maximum(100 - 100 * np.exp(x), 0), x[1] - x[0]
        moves = h * np.arange(-len(x) + 1, len(x))
        chances, generator = h * stats.norm(0.9, 0.45).pdf(moves), _generator(x, growth, 0.15**2)
        bands = -np.array(
            [np.pad(generator.diagonal(j), (max(j, 0), max(-j, 0))) for j in (1, 0, -1)]
        )
        v = earlier = payoff
        for step in range(2 ** (k - 4)):
            ahead, weight = 2 * v - earlier, (1.5 if step else 1) / dt
            jumps = signal.fftconvolve(np.pad(ahead, len(x) - 1, "edge"), chances, "valid")
            known = weight * v + (v - earlier) / (2 * dt) + 0.1 * jumps
            earlier, stops = v, ahead <= payoff
            for _ in x:
                matrix = bands + np.outer([0, 1, 0], weight + 0.15 + 1e9 * stops)
                v, last = linalg.solve_banded((1, 1), matrix, known + 1e9 * stops * payoff), stops
                if ((stops := v < payoff) == last).all():
                    break
        yield np.interp(np.log([0.9, 1, 1.1]), x, v)


# The script, the states, and the known values there. With no states, the gain.
MODELS = {
    "jump_put": (jump_put, [90, 100, 110], [10.0038, 3.24125, 1.41980]),
    "huggett": (
        huggett,
        [[-0.1, 0.1], [-0.1, 0.2], [1, 0.1], [1, 0.2]],
        [-141.6838, -138.9962, -107.6595, -106.8285],
    ),
    "market_maker": (market_maker, [0, 3, 5], [4.462524, 3.842752, 2.670747]),
    "entry_exit": (entry_exit, [[1, 0], [1, 1]], [6.305927, 6.162736]),
    "cash": (cash, [0, 1], [7.901886, 8.537550]),
    "de_finetti": (de_finetti, [0.5, 1, 2], [1.144869, 1.750705, 2.753550]),
    "circle": (circle, None, [0.464935]),
}


def measure(name):
    script, s, known = MODELS[name]
    eps, seconds = 1e-4 * np.abs(known).max(), []

    def solve():
        sol = fq.solve(getattr(fq.gallery, name)(), eps, times=[0], progress=False)
        return sol.error, sol.gain if s is None else sol.value(0, s)

    def doubled():
        return next(y for x, y in itertools.pairwise(script()) if abs(y - x).max() < eps)

    results = []
    for run in (solve, solve, doubled, doubled):
        began = time.perf_counter()
        results.append(run())
        seconds.append(time.perf_counter() - began)
    miss, theirs = (float(abs(x - np.array(known)).max()) for x in (results[1][1], results[3]))
    errors = {"eps": eps, "reported": results[1][0], "miss": miss, "script's miss": theirs}
    return errors | {"cold": seconds[0], "warm": seconds[1], "script": seconds[3]}
