"""Check a problem before any sweep, and refuse it if no refinement could solve it."""

import numpy as np

from .._arrays import floats
from .._bellman.time_grid import TimeGrid
from .._limits import MOST_STEPS, Failure, more_precision
from .._problem.check_terms import check_terms
from .._problem.errors import ProblemError, show
from .._problem.sampler import BATCH, Sampler
from .._problem.sets import Face
from .._sde.degenerate import unreflected
from .._sde.region import Region
from .._survey.boundaries import bounds, find_boundaries, roots
from .._survey.indices import check_indices
from .pilot_paths import PilotPaths
from .scope import Scope
from .truncation import NEGLIGIBLE, Truncation


def survey(
    sampler: Sampler,
    time_grid: TimeGrid,
    eps: float,
    known: Truncation | None,
    scope: Scope,
    kind: type[PilotPaths] = PilotPaths,
) -> tuple[PilotPaths, Region, Truncation] | Failure:
    """Check the problem. Return its pilot paths, its region and, unless `known`, its truncation."""
    if failure := unsolvable(sampler, time_grid.decisions.steps):
        return failure
    if (needed := sampler.stiffness * time_grid.longest) > MOST_STEPS:
        return Failure(
            f"drift or discount is so fast that one decision needs {needed:.2g} steps, and the "
            f"limit is {MOST_STEPS:.0e}. Use a smaller delta, or rescale the problem."
        )
    boundaries = find_boundaries(sampler)
    pilots = kind(sampler, time_grid.schedules[0], boundaries, scope)
    truncation = known.afresh() if known else pilots.truncation(NEGLIGIBLE * eps)
    if not abs(truncation.extent()).max() < np.finfo(floats(0).dtype).max ** 0.5:
        return Failure(
            "drift or diffusion carries the state so far from the box that it overflows. Shorten "
            "the horizon, or give the faces a boundary."
        )
    if (point := _noise_jump(sampler, truncation)) is not None:
        return Failure(
            f"diffusion jumps at s={show(point[1 : 1 + sampler.n])}, along a state that it moves. "
            "Smooth the jump, with jnp.tanh for example."
        )
    region = Region.of(sampler.problem.states, bounds(sampler, boundaries))
    return pilots, unreflected(region, roots(sampler, region)), truncation


def unsolvable(sampler: Sampler, steps: int) -> Failure | None:
    """Return the reason, if there is one, why no scheme on a box could solve the problem."""
    problem, box = sampler.problem, sampler.problem.states
    if steps > MOST_STEPS:
        return Failure(
            f"horizon / delta is {steps:.3g} steps, and the limit is {MOST_STEPS:.0e}. Use a "
            "larger delta."
        )
    if (np.spacing(floats(np.abs(box.high))) * 1024 > box.high - box.low).any():
        return Failure(
            f"The box is too narrow for so far from zero. Shift the state. {more_precision()}"
        )
    _ = sampler.in_box, sampler.checked(sampler.draw(BATCH, 0.5), "That point is in the box.")
    if (face := _degenerate_exit(sampler)) is not None:
        raise ProblemError(
            f"The noise of state {face.axis} fades like a square root at its absorbing face, "
            "where the drift points inward. That is not supported: move the face a little."
        )
    check_indices(sampler)
    check_terms(sampler)
    if not (problem._can_end or problem.average) and sampler.rates.max() <= 0:
        raise ProblemError(
            "horizon=inf is not supported, as discount is nowhere above 0 and nothing ends "
            "the process."
        )
    return None


def _noise_jump(sampler: Sampler, truncation: Truncation) -> np.ndarray | None:
    """Find a discontinuity of a noise column along a state that the column changes, if any.

    With one, the splitting would converge to a process with the wrong drift.
    """
    extent, lines = truncation.extent(margin=0.0), sampler.draw(4)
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
                # Only a discontinuity keeps its height in a cell thousands of times narrower.
                if rises[1] > max(rises[0] / 2, 1e-4 * np.abs(sigma).max()):
                    return points[:, k]
    return None


def _degenerate_exit(sampler: Sampler) -> Face | None:
    """Find an absorbing boundary at which a square-root process breaks Feller's condition.

    The process reaches that boundary, though the noise vanishes and the drift points inward. The
    scheme would reflect the process there.
    """
    box, points = sampler.problem.states, sampler.draw(64)
    for face in sampler.model.exits:
        inward, gap = 1 - 2 * face.side, 1e-4 * (box.high - box.low)[face.axis]
        samples = []
        for distance in (0, gap):
            points[1 + face.axis] = face.place + inward * distance
            samples.append(sampler(points))
        on, near = ((x.diffusion[face.axis].astype(float) ** 2).sum(axis=0) for x in samples)
        drift = inward * samples[0].drift[face.axis]
        if ((on < near / 100) & (drift > 0) & (2 * drift * gap < 0.999 * near)).any():
            return face
    return None
