"""The constants of Assumption 2.1, estimated by sampling."""

import dataclasses

import numpy as np

from .._problem.errors import ProblemError, whole_number
from .._problem.model import model_of
from .._problem.problem import Problem
from .._problem.sampler import Coefficients, Sampler
from .._problem.sets import Box

# How far apart the points of a pair lie, as a share of the way to another point. In float32 a
# smaller share would measure rounding.
_NEAR = 1 / 64


@dataclasses.dataclass(frozen=True)
class Constants:
    """Lipschitz constants Lambda and bounds M of the drift h, diffusion sigma and rewards r, g."""

    lipschitz_h: float
    lipschitz_sigma: float
    lipschitz_r: float
    lipschitz_g: float
    bound_h: float
    bound_sigma: float
    bound_r: float
    bound_g: float


def check_diffusion(problem: Problem) -> None:
    if problem.jumps or problem.interventions:
        raise ProblemError("The paper's bounds are for diffusions, with no jumps or interventions.")


def constants(problem: Problem, samples: int = 2**15) -> Constants:
    """The largest values and difference quotients at `samples` points of K_Q, faces included.

    A sample can only fall short of a supremum, and says nothing of states outside the box.
    """
    sampler = Sampler(problem, model_of(problem))
    check_diffusion(problem)
    points = sampler.draw(whole_number("samples", samples, 2, 2**22), on_faces=0.3)
    points[0, ::4] = np.where(points[0, ::4] > problem.horizon / 2, problem.horizon, 0)
    here, other, n = sampler.checked(points), np.roll(points, 1, axis=1), sampler.n
    # The metric is a sum over t, s and a, so the steepest pairs differ in just one of them.
    shares = _NEAR, _NEAR, _NEAR if isinstance(problem.actions, Box) else 1
    slopes = []
    for part, share in zip((slice(1), slice(1, 1 + n), slice(1 + n, None)), shares, strict=True):
        moved = points.copy()
        moved[part] += share * (other - points)[part]
        distance = np.linalg.norm(moved - points, axis=0)
        apart = distance > distance.max() / 8
        rises = _norms(Coefficients(*map(np.subtract, sampler.checked(moved), here)))
        slopes.append((rises[:, apart] / distance[apart]).max(axis=1, initial=0))
    return Constants(*np.max(slopes, axis=0).tolist(), *_norms(here).max(axis=1).tolist())


def _norms(x: Coefficients) -> np.ndarray:
    entries = x.drift, x.diffusion, x.reward, x.terminal
    columns = (y.reshape(-1, len(x.reward)).astype(float) for y in entries)
    return np.stack([np.linalg.norm(y, axis=0) for y in columns])
