"""Warn if the policy exploits a reflecting boundary, which pushes the state back at no cost."""

import warnings
from typing import Any

import numpy as np

from .._arrays import floats
from .._problem.errors import show
from .._problem.sampler import Sampler
from .._survey.scales import Scales
from .fitted import Fitted
from .queries import Points, answered

_POINTS, _ACTIONS = 16, 32


def warn_if_exploited(sampler: Sampler, table: Any, eps: float) -> None:
    """Warn if the policy earns more by driving into a reflecting boundary of a noiseless state."""
    box, n = sampler.problem.states, sampler.n
    for i, side in np.argwhere(np.array(box.boundary) == "reflect").tolist():
        if isinstance(table, Fitted) or any(i in x.moves for x in sampler.model.noise_parts):
            continue
        inward, points = 1 - 2 * side, sampler.draw(_POINTS * _ACTIONS, 0.3)
        points[: 1 + n] = np.tile(points[: 1 + n, :_POINTS], _ACTIONS)
        points[0], points[1 + i] = table.mesh.times[0], (box.low, box.high)[side][i]
        sample, is_feasible = sampler(points), sampler.is_feasible(points)
        stays = (is_feasible & (inward * sample.drift[i] >= 0)).reshape(_ACTIONS, -1)
        leaves = (is_feasible & (inward * sample.drift[i] < 0)).reshape(_ACTIONS, -1)
        if not (has_choice := stays.any(axis=0) & leaves.any(axis=0)).any():
            continue
        honest = sample.reward.reshape(_ACTIONS, -1).max(axis=0, where=stays, initial=-np.inf)
        points = points[:, :_POINTS]
        at = Points(points[0], floats(points[1 : 1 + n].T), np.zeros(1))
        points[1 + n :] = answered(table, "policy", at).T
        sample, further = (
            sampler(points),
            at.s + inward * (box.high - box.low) / 4 * (np.arange(n) == i),
        )
        near, far = (answered(table, "value", at._replace(s=s))[:, 0] for s in (at.s, further))
        # If the value falls inward, as for a queue, being pushed back is no gain.
        is_given = has_choice & (inward * sample.drift[i] < 0) & (far >= near - eps)
        pays = (sample.reward - honest) * Scales.of(sampler).lifetime > eps
        for k in np.flatnonzero(is_given & pays & ~answered(table, "stop", at)[:, 0])[:1]:
            warnings.warn(
                f"At s={show(at.s[k])} the policy pushes against a reflecting face, which gives "
                f"back state {i} for free. If that is a limit on what may be spent, make the face "
                "'constrain'.",
                stacklevel=7,
            )
