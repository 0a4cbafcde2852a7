"""Noise that the splitting would get wrong however fine it were, and that is therefore refused."""

import numpy as np

from .._problem.spaces import Face
from .coefficients import BATCH, Sampler
from .reach import Reach


def noise_jump(sampler: Sampler, reach: Reach) -> np.ndarray | None:
    """A point where the noise jumps in a direction that it moves, if there is one.

    The splitting would then converge, but to a process with another drift.
    """
    extent, lines = reach.extent(margin=0.0), sampler.draw(4)
    for part in sampler.model.noise_parts:
        for i in {*part.moves} & {*part.reads}:
            for line in lines.T:
                points, x, rises = np.tile(line[:, None], BATCH), extent[:, i], []
                for _ in range(2):
                    points[1 + i] = x = np.linspace(x[0], x[-1], BATCH)
                    sigma = sampler(points).diffusion[i, part.column]
                    steps = np.abs(np.diff(sigma))
                    k = (steps - np.minimum(np.roll(steps, 1), np.roll(steps, -1))).argmax()
                    x = x[k : k + 2]
                    rises.append(steps[k])
                # Only a jump is as high in a cell thousands of times narrower.
                if rises[1] > max(rises[0] / 2, 1e-4 * np.abs(sigma).max()):
                    return points[:, k]
    return None


def fading_exit(sampler: Sampler) -> Face | None:
    """An absorbing face that the process can reach though its noise ends and its drift points away.

    That is a square-root process without Feller's condition, which the scheme would reflect.
    """
    box, points = sampler.problem.states, sampler.draw(64)
    for face in sampler.model.exits:
        inward, gap = 1 - 2 * face.side, 1e-4 * (box.high - box.low)[face.axis]
        found = []
        for distance in (0, gap):
            points[1 + face.axis] = face.place + inward * distance
            found.append(sampler(points))
        on, near = ((x.diffusion[face.axis].astype(float) ** 2).sum(axis=0) for x in found)
        drift = inward * found[0].drift[face.axis]
        if ((on < near / 100) & (drift > 0) & (2 * drift * gap < 0.999 * near)).any():
            return face
    return None
