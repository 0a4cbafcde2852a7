"""Error indicators along one axis, and the cell widths that equidistribute them."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .._spaces.placement import with_samples
from .._survey.features import Features
from .budget import Budget
from .profiles import Sizes

_TINY = 1e-300


class Indicator(NamedTuple):
    error: np.ndarray  # At each end of a cell. Its peak is the axis's term.
    order: np.ndarray  # The power of the width at which that error falls.
    rough: np.ndarray  # Whether there is a kink.
    hidden: np.ndarray  # The part of the error that comes from features between the nodes.
    features: Features

    def widths(self, x: np.ndarray, allowed: float, stride: float, coarsen: bool) -> np.ndarray:
        """Return h (allowed / error)^(1 / order) at each edge `x`, with a limit on the change."""
        excess = np.maximum(self.error / allowed, 1e-30)
        # Errors add up along a path, so cells grow only where their error is far below `allowed`.
        finer = np.where(excess > 1, excess ** (1 / self.order), np.minimum(30 * excess, 1) ** 0.25)
        return np.gradient(x) / np.clip(finer, 1 / 2 if coarsen else 1, max(stride**0.5, 2))

    def resolving(
        self, x: np.ndarray, widths: np.ndarray, allowed: float, spread: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add samples to the `widths` at `x`, which resolve the hidden features at once.

        Their error does not fall until they are resolved, unless the noise's `spread` smooths them.
        """
        places, own = self.features.pieces
        is_needed = np.interp(places, x, self.hidden, 0, 0) > allowed
        is_needed &= np.interp(places, x, spread) < own
        return with_samples(x, widths, places[is_needed], own[is_needed])


def of_state(
    budget: Budget, i: int, term: float, weights: np.ndarray, spread: np.ndarray, noisy: bool
) -> Indicator:
    """Locate the error along state `i`, where one step's noise has the deviation `spread`."""
    smoothed = 3 if budget.scheme.mesh.time_grid.shortest else 1  # At T itself, g keeps its kinks.
    axis = budget.scheme.mesh.axes[i]
    x, indicators = axis.edges, budget.estimate.indicators
    edges = np.arange(len(x)) % axis.size
    passed_on, ceiling, queried = (p[..., edges] for p in budget.profiles.of_states[i])
    passed_on = passed_on * weights

    # Noise averages an error over its spread, so a narrow peak counts for less than its height.
    averaged = spread > np.gradient(x) / 4
    defect = np.where(averaged, passed_on[1], passed_on[0])
    defect = np.minimum(defect, 2 * _moving_average(x, defect, spread))
    # The sweep knows the size of what was passed on, and the profile only its shape.
    peak = float(indicators.peaks[:, i].max())
    size, (first, last) = max(peak - queried[0].max(), peak / 4), budget.scheme.mesh.box[i]
    scale, in_box = size / max(defect.max(), _TINY), slice(first, last + 1)
    # The importance of the padding is only a bound. So the box may be the cause too, up to the
    # size of its own defects.
    scales = np.full(len(x), scale)
    scales[in_box] = max(scale, min(size / max(defect[in_box].max(), _TINY), 1))
    defect = np.minimum(scales * defect, ceiling)

    carried = defect > queried[0]
    roughness = np.where(carried, _roughness(passed_on), _roughness(queried))
    slowest = np.where(averaged, np.where(carried, 2, smoothed), 1.75 if noisy else 1.25)
    hidden = budget.hidden.states[i], budget.hidden.surveyed.survey.features[1 + i]
    found = _scaled(defect + queried[0], roughness, slowest, axis.degree, term, *hidden)
    if not budget.earlier:
        return found
    # A kink of V may be smoothed before it is read, so its error may fall faster than it seems to.
    observed = _observed_order(x, budget.earlier[i], budget.profiles.sizes[i])
    observed *= found.hidden < found.error / 2
    return found._replace(order=observed.clip(found.order, axis.degree + 1))


def of_actions(budget: Budget, term: float) -> list[Indicator]:
    """Locate the error along each action axis. What the box cannot explain lies outside it."""
    profiles, actions = budget.profiles.of_actions, budget.scheme.mesh.actions
    unexplained = max(term - sum(profile[0].max() for profile in profiles), 0)
    outside = budget.estimate.indicators.past_box.reshape(actions.shape).astype(float)
    outside *= min(unexplained / max(outside.max(), _TINY), 1)
    for j, axis in enumerate(actions.axes):
        line = np.moveaxis(outside, j, 0).reshape(axis.size, -1).max(axis=1)
        added = ndimage.maximum_filter1d(line, 3) * (not axis.is_discrete)
        profiles = [*profiles[:j], profiles[j] + [added, 0 * added], *profiles[j + 1 :]]
    total = max(sum(profile[0].max() for profile in profiles), _TINY)
    features = budget.hidden.surveyed.survey.features[1 + len(budget.scheme.mesh.shape) :]
    return [
        _scaled(x[0], _roughness(x), 2, 3, x[0].max() / total * term, hidden, along)
        for x, hidden, along in zip(profiles, budget.hidden.actions, features, strict=False)
    ]


def _scaled(
    shape: np.ndarray,
    roughness: np.ndarray,
    slowest: np.ndarray | float,
    degree: int,
    term: float,
    hidden: np.ndarray,
    features: Features,
) -> Indicator:
    error = shape * max(term - hidden.max(), 0) / max(shape.max(), _TINY)
    roughness = np.where(hidden > error, 1, roughness)
    order = (degree + 1) * (1 - roughness) + slowest * roughness
    return Indicator(error + hidden, order, roughness > 0.5, hidden, features)


def _observed_order(x: np.ndarray, before: Sizes, now: Sizes) -> np.ndarray:
    """Find the power of the width at which the error has fallen, since the level `before`."""

    def logarithms(sizes: Sizes) -> np.ndarray:
        each = np.gradient(sizes.nodes), ndimage.maximum_filter1d(sizes.errors, 3) + _TINY
        return np.log([np.interp(x, sizes.nodes, y) for y in each])

    finer, fall = logarithms(before) - logarithms(now)
    return fall / np.maximum(finer, np.log(2))  # A slight refinement shows no order.


def _roughness(profile: np.ndarray) -> np.ndarray:
    """Return 0 where the error is that of a smooth function, and 1 at a kink."""
    largest, smooth = np.maximum(profile, _TINY)
    return np.clip(np.log2(largest / smooth / 2) / 2, 0, 1)


def _moving_average(x: np.ndarray, y: np.ndarray, radius: np.ndarray) -> np.ndarray:
    """Average `y` within `radius` of each node, or within its own cell if that is wider."""
    area = np.append(0, np.cumsum(np.diff(x) * (y[1:] + y[:-1]) / 2))
    radius = np.maximum(radius, np.gradient(x) / 2)
    low, high = np.maximum(x - radius, x[0]), np.minimum(x + radius, x[-1])
    return (np.interp(high, x, area) - np.interp(low, x, area)) / (high - low)
