"""V for one state and a finite set of actions, from a Markov chain on a fine grid.

It takes every feature: absorbing faces, stopping, constraints, a varying discount, an infinite
horizon and continuous control. The functions are steady, and take (s, a) or s as arrays.
"""

import numpy as np
from scipy import interpolate, linalg

from .answers import knots

_TIME_STEPS = 1000


class Chain:
    def __init__(self, problem, functions, pad=2.0):
        # A held action takes a dense exponential. Without one, afford the thin layers at exits.
        # A constraint's switch is misplaced by half a cell, which no horizon makes count most.
        # So does the error in the layer at an exit.
        of_held, of_continuous = (4e-3, 1e-3) if problem.horizon < np.inf else (2e-3, 1e-4)
        h = of_held if problem.delta else of_continuous
        self.problem, self.f, box = problem, functions, problem.states
        self.faces, self.actions = box.boundary[0], problem.actions.values[:, 0]
        low, high = (
            x + k * pad * (face == "open")
            for x, k, face in zip((*box.low, *box.high), (-1, 1), self.faces, strict=True)
        )
        self.x, h = np.linspace(low, high, round((high - low) / h) + 1, retstep=True)
        x, a = np.broadcast_arrays(self.x, self.actions[:, None])
        mean, half = self.f["drift"](x, a) / (2 * h), (self.f["deviation"](x, a) / h) ** 2 / 2
        # By action: the rates of moving down, of staying and of moving up, and the reward.
        self.rates = np.stack(
            [half - mean, -2 * half - self.f["discount"](x, a), half + mean], axis=1
        )
        self.reward = self.f["reward"](x, a)
        self.ends = np.zeros(len(self.x), bool)
        for end, outward, face in zip((0, -1), (0, 2), self.faces, strict=True):
            self.rates[:, 2 - outward, end] += self.rates[:, outward, end]
            self.rates[:, outward, end] = 0
            if face == "absorb":
                self.rates[..., end], self.reward[:, end], self.ends[end] = 0, 0, True
        self.exit_value = self.f["exit_value"](self.x)
        self.payoff = (
            self.f["stopping"](self.x) if problem.stopping else np.full(len(self.x), -np.inf)
        )
        self.barred = np.where(self.f["feasible"](x, a), 0, -np.inf) if problem.feasible else 0 * x

    def values(self, times):
        """A function of rows of states, for each of the solution's times."""
        if self.problem.delta is None:
            found = self._continuous(times)
            return [lambda s, v=v: np.interp(s[:, 0], self.x, v) for v in found]
        return [lambda s, q=q: self._decide(q, s[:, 0]) for q in self._held()]

    def _decide(self, q, s):
        q = interpolate.make_interp_spline(self.x, q.T)(s).T
        if self.problem.feasible:
            q = np.where(self.f["feasible"](s, self.actions[:, None]), q, -np.inf)
        return np.maximum(
            q.max(axis=0), self.f["stopping"](s) if self.problem.stopping else -np.inf
        )

    def _start(self, v):
        return np.where(self.ends, self.exit_value, v)

    def _held(self):
        size, index, steps = len(self.x), np.arange(len(self.x)), []
        for (down, stay, up), reward in zip(self.rates, self.reward, strict=True):
            generator = np.diag(down[1:], -1) + np.diag(stay) + np.diag(up[:-1], 1)
            whole = np.block([[generator, reward[:, None]], [np.zeros(size + 1)]])
            steps.append(linalg.expm(self.problem.delta * whole)[:size])
        steps = np.array(steps)
        steps[..., -1] += steps[..., :-1][..., self.ends] @ self.exit_value[self.ends]
        steps[..., :-1][..., self.ends] = 0

        v, tables = self.f["terminal"](self.x), []
        if self.problem.horizon < np.inf:
            for _ in knots(self.problem)[1:]:
                tables.insert(0, steps @ np.append(v, 1))
                v = np.maximum((tables[0] + self.barred).max(axis=0), self.payoff)
            return tables
        for _ in range(60):  # Policy iteration.
            q = steps @ np.append(v, 1)
            held, stops = (
                steps[(q + self.barred).argmax(axis=0), index],
                self.payoff > (q + self.barred).max(axis=0),
            )
            held[stops] = 0
            before, v = (
                v,
                linalg.solve(
                    np.eye(size) - held[:, :-1], np.where(stops, self.payoff, held[:, -1])
                ),
            )
            if np.allclose(v, before, rtol=0, atol=1e-10):
                return [q]
        raise ArithmeticError

    def _continuous(self, times):
        v = self._start(self.f["terminal"](self.x))
        if self.problem.horizon == np.inf:
            return [self._implicit(0 * v, 0, v)]
        dt, history = self.problem.horizon / _TIME_STEPS, [v]
        for k in range(_TIME_STEPS):  # Backward differences of order 2, after the first step.
            known, rate = ((4 * v - history[-2]) / 2 / dt, 1.5 / dt) if k else (v / dt, 1 / dt)
            history.append(v := self._implicit(known, rate, v))
        return [history[_TIME_STEPS - round(t / dt)] for t in times]

    def _implicit(self, known, rate, v):
        """Howard's method on max(stopping - v, known - rate v + max over a of (L v + r)) = 0."""
        index, is_fixed = np.arange(len(v)), self.ends
        for _ in range(len(v)):
            near = np.stack([np.roll(v, 1), v, np.roll(v, -1)])
            gains = (self.rates * near).sum(axis=1) + self.reward + self.barred
            best = gains.argmax(axis=0)
            is_fixed = self.ends | (self.payoff - v > known - rate * v + gains.max(axis=0))
            down, stay, up = -self.rates[best, :, index].T * ~is_fixed
            bands = np.stack(
                [np.roll(up, 1), np.where(is_fixed, 1, stay + rate), np.roll(down, -1)]
            )
            fixed = np.where(self.ends, self.exit_value, self.payoff)
            source = np.where(is_fixed, fixed, known + self.reward[best, index])
            before, v = v, linalg.solve_banded((1, 1), bands, source)
            if np.abs(v - before).max() < 1e-9:
                return v
        raise ArithmeticError
