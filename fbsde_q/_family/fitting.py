"""Train a family's network on the targets of some members, by variable projection.

For a given branch, the best trunk solves a ridge regression. L-BFGS therefore optimises only the
branch, to minimise the residual of that regression. Between rounds, the table entries and members
with the largest errors gain weight. As in Lawson's algorithm, this takes the least-squares fit
toward the minimax fit.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Bool, Float
from scipy import linalg

from .._arrays import floats
from .._devices import Layout
from .._limits import Limits
from .._network.family import ResidualBranch
from .._network.optimise import fitted

_ROUNDS, _STEPS = 4, 250
_ENTRIES = 512  # How many table entries one round of training samples.
_SCANNED = 2**12  # How many random parameters `steepest` scans.
_BISECTIONS = 8
_CHUNK = 2**10  # How many table entries one matrix product handles.
# The ridge acts like noise of this size in the branch. It prevents cancellation in the trunk.
_RIDGE = 1e-4
_WEIGHTS = 0.3, 6.0  # The smallest and the largest weight of a member.


class Members(NamedTuple):
    x: Float[np.ndarray, "count d"]  # The parameters, scaled to [-1, 1].
    targets: Float[np.ndarray, "count entries"]  # NaN where the member's queries use no entry.

    def joined(self, *others: "Members") -> "Members":
        return Members(*map(np.concatenate, zip(self, *others, strict=True)))


class Fit(NamedTuple):
    branch: ResidualBranch
    trunk: Float[np.ndarray, "width+1 entries"]
    weights: Float[np.ndarray, " count"]  # The weight of each training member.

    @staticmethod
    def of(branch: ResidualBranch, members: Members, weights: np.ndarray) -> "Fit":
        features = weights[:, None] * np.asarray(branch.on_host(members.x), float)
        ridge = _RIDGE * math.sqrt(len(weights)) * np.eye(features.shape[1])
        q, r = np.linalg.qr(np.vstack([features, ridge]))
        q, known = q[: len(weights)], ~np.isnan(members.targets)
        mean = members.targets.sum(axis=0, where=known) / floats(known.sum(axis=0).clip(1))
        pieces = (weights[:, None] * (members.targets[:, k] - mean[k]) for k in _chunks(len(mean)))
        trunk = np.hstack([floats(linalg.solve_triangular(r, _projected(q, x))) for x in pieces])
        trunk[0] += mean
        return Fit(branch, trunk, weights)

    def errors(
        self, members: Members, counted: Bool[np.ndarray, " entries"]
    ) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, " entries"]]:
        """Return the largest error of each member and of each entry, over `counted` entries."""
        features, by_member, by_entry = self.branch.on_host(members.x), 0, []
        for k in _chunks(len(counted)):
            gaps = np.fmax(abs(features @ self.trunk[:, k] - members.targets[:, k]), 0) * counted[k]
            by_member = np.maximum(by_member, gaps.max(axis=1))
            by_entry.append(gaps.max(axis=0))
        return np.asarray(by_member), np.concatenate(by_entry)

    def steepest(
        self, counted: Bool[np.ndarray, " entries"], count: int, rng: np.random.Generator
    ) -> Float[np.ndarray, "count d"]:
        """Find the `count` parameter vectors at which the network's output changes fastest.

        If the value is discontinuous between two members, the network is only guessing there.
        """
        x = rng.uniform(-1, 1, (_SCANNED, len(self.branch.layers[0][0])))
        step = rng.choice([-1, 1], x.shape) * 4 / _SCANNED
        trunk = self.trunk[:, rng.choice(np.flatnonzero(counted), _ENTRIES)]

        def change(start: np.ndarray, end: np.ndarray) -> np.ndarray:
            return abs((self.branch.on_host(end) - self.branch.on_host(start)) @ trunk).max(axis=1)

        top = np.argsort(change(x - step, x + step))[-count:]
        x, step = x[top], step[top]
        for _ in range(_BISECTIONS):  # The steep region may be narrower than a step.
            is_ahead, step = change(x, x + step) > change(x - step, x), step / 2
            x = x + np.where(is_ahead[:, None], step, -step)
        return x.clip(-1, 1)


def trained(
    branch: ResidualBranch,
    members: Members,
    weights: np.ndarray,
    counted: np.ndarray,
    enough: float,
    rng: np.random.Generator,
    limits: Limits,
) -> tuple[Fit, float]:
    """Train in rounds, and return the best fit with its largest error.

    `weights` belong to the first members, and any further members start with weight 1. Training
    ends early once the error is at most `enough`.
    """
    tick = limits.phase(f"training on {len(members.x)} members", _ROUNDS)
    fit = Fit.of(branch, members, np.append(weights, np.ones(len(members.x) - len(weights))))
    (by_member, by_entry), fits = fit.errors(members, counted), []
    for _ in range(_ROUNDS):
        weights = fit.weights * np.sqrt(0.5 + by_member / (by_member.mean() or 1))
        weights = (weights / np.sqrt(np.mean(weights**2))).clip(*_WEIGHTS)
        wanted = _components(fit, members, counted, by_entry, rng)
        data = members.x, wanted, weights
        branch = fitted(
            _residuals, fit.branch, data, _STEPS, Layout.of(), limits.checkpointed, is_wide=True
        )
        fit = Fit.of(branch, members, weights)
        by_member, by_entry = fit.errors(members, counted)
        fits.append((fit, float(by_member.max())))
        tick()
        if by_member.max() <= enough:
            break
    return min(fits, key=lambda x: x[1])


def _projected(
    q: Float[np.ndarray, "members width+1"], y: Float[np.ndarray, "members entries"]
) -> Float[np.ndarray, "width+1 entries"]:
    """Solve q x = y by least squares for orthonormal `q`, leaving out NaNs column by column."""
    missing = np.isnan(y)
    coefficients, (some,) = (
        q.T @ np.where(missing, 0, y),
        np.nonzero(missing.any(0) & ~missing.all(0)),
    )
    if len(some):
        lost = np.tensordot(1.0 * missing[:, some].T, q[:, :, None] * q[:, None], 1)
        coefficients[:, some] = np.linalg.solve(
            np.eye(len(coefficients)) - lost, coefficients.T[some, :, None]
        )[..., 0].T
    return coefficients


def _components(
    fit: Fit, members: Members, counted: np.ndarray, errors: np.ndarray, rng: np.random.Generator
) -> Float[np.ndarray, "members components"]:
    """Sample table entries, and return their leading principal components over the members.

    Half of the probability is uniform, and half is proportional to an entry's squared error.
    """
    squares = counted * (errors.astype(float) ** 2 + 1e-300)
    chances = (counted / counted.sum() + squares / squares.sum()) / 2
    k = rng.choice(len(chances), _ENTRIES, p=chances)
    picked, guessed = members.targets[:, k], fit.branch.on_host(members.x) @ fit.trunk[:, k]
    picked = np.where(np.isnan(picked), guessed, picked).astype(float)
    picked -= picked.mean(axis=0)
    components = picked @ np.linalg.eigh(picked.T @ picked)[1][:, -2 * fit.branch.width :]
    return components / (components.std() or 1)


def _residuals(branch: ResidualBranch, data: tuple[Array, Array, Array]) -> Array:
    """Return the residuals of the ridge regression of the targets on the branch's outputs.

    By the envelope theorem, the gradient need not pass through the regression's solution.
    """
    x, wanted, weights = data
    features, wanted = weights[:, None] * branch(x), weights[:, None] * wanted
    frozen, ridge = jax.lax.stop_gradient(features), _RIDGE * math.sqrt(len(x))
    gram = frozen.T @ frozen
    # In float32 a smaller ridge would be lost in rounding.
    least = jnp.maximum(ridge**2, 4 * jnp.finfo(x.dtype).eps * jnp.trace(gram))
    trunk = cho_solve(cho_factor(gram + least * jnp.eye(len(gram))), frozen.T @ wanted)
    return jnp.vstack([features @ trunk - wanted, jnp.sqrt(least) * trunk])


def _chunks(count: int) -> list[slice]:
    return [slice(k, k + _CHUNK) for k in range(0, count, _CHUNK)]
