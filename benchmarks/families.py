"""Train a network for each of three families, and set it against the other ways to their answers.

- The true error is against a plan with half the cells and steps, at new members and some corners.
- `solve_fixed` gets the coarsest copy of the family's plan that is as accurate as the network.
- Chebyshev regression gets the targets that the network was trained on, and its best degree.
"""

import itertools
import time
from unittest import mock

import jax
import numpy as np

import fbsde_q as fq
from fbsde_q._arrays import floats
from fbsde_q._family import learning
from fbsde_q._family.plans import merged
from fbsde_q._family.references import corners

_STATES, _BATCH = 100, 1024
_TESTED = {1: 256, 2: 12}  # By the number of states.

# `make`, the parameters, eps as a share of the largest value times that value, and the times.
FAMILIES = {
    "put": (
        lambda p: fq.gallery.bermudan_put(p[0], None, p[1], p[2]),
        fq.Box([0.1, 0.01, 0], [0.5, 0.1, 0.08], names=["volatility", "rate", "yield"]),
        1e-3 * 14,
        None,
    ),
    "heston": (
        lambda p: fq.gallery.heston_put(*p),
        fq.Box(
            [1, 0.04, 0.2, -0.8, 0.01],
            [6, 0.2, 0.9, 0.2, 0.1],
            names=["speed", "mean", "swing", "correlation", "rate"],
        ),
        2e-3 * 2.2,
        None,
    ),
    "pendulum": (
        lambda p: fq.gallery.pendulum(p[2], 0.1, p[0], p[1], p[3]),
        fq.Box(
            [3, 0.1, 0.4, 0.02],
            [5, 0.4, 0.8, 0.1],
            names=["gravity", "damping", "noise", "torque cost"],
        ),
        1e-2 * 5.2,
        [0],
    ),
}


def _timed(function, *args):
    """The result, and the seconds of a second call."""
    for _ in range(2):
        began = time.perf_counter()
        found = jax.block_until_ready(function(*args))
    return np.asarray(found), time.perf_counter() - began


def _swept(make, plan, s):
    """The values of some members, one after another or at once, whichever suits the grid."""
    size = None if len(plan.shape) > 1 else 32
    return jax.jit(
        lambda p: jax.lax.map(
            lambda p: fq.solve_fixed(make(p), plan).value(0, s), p, batch_size=size
        )
    )


def _regression(known, new, counted):
    """The least worst error on the `new` members, over the total degrees."""

    def design(x, degree):
        powers = [
            k for k in itertools.product(range(degree + 1), repeat=x.shape[1]) if sum(k) <= degree
        ]
        return np.cos(np.arccos(x.clip(-1, 1))[:, None] * powers).prod(axis=-1)

    errors = []
    for degree in itertools.count(1):
        if (fitted := design(known.x, degree)).shape[1] > len(fitted):
            return min(errors)
        weights = (design(new.x, degree) @ np.linalg.pinv(fitted)).astype(np.float32)
        errors.append(abs(weights @ known.targets - new.targets)[:, counted].max())


def trained(name, **options):
    """The family, its seconds, and the worst errors of the network and of the regression."""
    make, box, eps, times = FAMILIES[name]
    fitted, tested, seen = learning.trained, learning.Learner._tested, {}

    def fitting(branch, members, *rest):
        seen["known"] = members
        return fitted(branch, members, *rest)

    def testing(self, fit, ends, count):
        found = tested(self, fit, ends, count)
        seen["last"] = ends.joined(found[0]), self.counted, float(found[1].max())
        return found

    with (
        mock.patch.object(learning, "trained", fitting),
        mock.patch.object(learning.Learner, "_tested", testing),
    ):
        began = time.perf_counter()
        family = fq.solve_family(make, box, eps, times=times, progress=False, **options)
        seconds = time.perf_counter() - began
    new, counted, worst = seen["last"]
    return family, seconds, worst, float(_regression(seen["known"], new, counted))


def compared(name, family, seconds):
    (make, box, *_), rng = FAMILIES[name], np.random.default_rng(1)
    states, kinks = family.plan._mesh.states, [family.plan.nodes[0][:0]] * len(family.plan.shape)
    s = states._draw(rng, _STATES, 0.1)
    count, ends = _TESTED[states.dim], rng.permutation(corners(box.dim))
    p = np.vstack([box._at(ends[: count // 2]), box._draw(rng, count, 0.2)])[:count].astype("f4")
    with jax.enable_x64(family.plan._differences is not None):  # Or rounding would stall it.
        exact = np.asarray(_swept(make, merged([family.plan], kinks, 0.5), s)(floats(p)))
    error = float(abs(family.value(p[:, None], 0, s) - exact).max())
    many = box._draw(rng, _BATCH).astype(np.float32)
    query = _timed(jax.jit(lambda p: family.value(p[:, None], 0, s)), many)[1] / _BATCH
    for coarsening in 1.25 ** np.arange(12):
        found, taken = _timed(_swept(make, merged([family.plan], kinks, coarsening), s), p)
        if coarsening > 1 and abs(found - exact).max() > error:
            break
        sweep = taken / len(p)
    return {
        "true": error,
        "query": query,
        "sweep": sweep,
        "pays from": round(seconds / (sweep - query)),
    }


def measure(name, **options):
    family, seconds, network, regression = trained(name, **options)
    last = family.report.history[-1]
    facts = {"eps": family.report.eps, "reported": family.error, "seconds": seconds}
    facts |= {"members": last.members, "network": network, "regression": regression}
    return facts | compared(name, family, seconds)
