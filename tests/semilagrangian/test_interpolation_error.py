"""The estimate of the interpolation error, on arrays."""

import numpy as np
import pytest

from fbsde_q._error.interpolation import KINK_MARGIN, SMOOTH_MARGIN, Differences, mean_error
from fbsde_q._semilagrangian.propagation import _FULL_TRAVEL
from fbsde_q._spaces.axis import Axis

pytestmark = pytest.mark.usefixtures("float64")


def errors(function, x):
    """Return the true error in each inner cell, and the estimate at each inner node."""
    values, inside = function(x), np.linspace(x[:-1], x[1:], 41)
    first, weights = Axis.between(x, False, 3).locate(inside)
    cubic = sum(weight * values[first + j] for j, weight in enumerate(weights))
    true = abs(cubic - function(inside)).max(axis=0)
    return true[1:-1], Differences.at(x, 3).error(values, 0).largest[1:-1]


@pytest.mark.parametrize("seed", range(5))
def test_a_cell_that_is_wider_than_its_neighbours_has_a_larger_error(seed):
    x = np.cumsum(np.random.default_rng(seed).uniform(0.8, 1.25, 40))
    true, found = errors(lambda x: (x - 20) ** 4, x)
    true *= SMOOTH_MARGIN
    # The estimate reads the node polynomial at three points of a cell, which are near its top.
    assert (true <= 1.01 * np.minimum(found[:-1], found[1:])).all()
    assert found.max() <= 1.01 * true.max()


@pytest.mark.parametrize("function", [abs, np.sign], ids=["kink", "discontinuity"])
def test_the_largest_error_is_found_wherever_in_a_cell_it_lies(function):
    for place in np.linspace(0.02, 0.98, 25):
        true, found = errors(function, np.arange(-20.0, 20) + place)
        assert true.max() <= found.max() <= 16 * true.max()


@pytest.mark.parametrize("function", [abs, np.sign], ids=["kink", "discontinuity"])
def test_the_largest_error_is_found_on_graded_cells(function):
    rng = np.random.default_rng(0)
    for _ in range(200):
        turns = np.sign(np.sin(rng.uniform(0, 7) + rng.uniform(0.2, 1.5) * np.arange(17)))
        x = np.cumsum(np.exp(np.cumsum(rng.uniform(0, 0.3) * turns)))
        true, found = errors(function, x - rng.uniform(x[8], x[9]))
        assert true.max() <= found.max()


@pytest.mark.parametrize("degree", [1, 3])
def test_the_mean_error_keeps_its_margin_wherever_a_kink_lies(degree):
    for place in np.linspace(0, 1, 11):
        x, inside = np.arange(-20.0, 20) + place, np.arange(-10, 10, 1e-3) + 5e-4
        first, weights = Axis.between(x, False, degree).locate(inside)
        curve = sum(weight * abs(x)[first + j] for j, weight in enumerate(weights))
        lower = np.diff(abs(x), degree + 1)
        found = mean_error(degree, (0 * lower,) * 3, lower, 0.0, 0.0).sum()
        assert KINK_MARGIN * abs(1e-3 * (curve - abs(inside)).sum()) <= found + 1e-5


@pytest.mark.parametrize("spread", [0.1, 0.35, 0.7, 1.5])
def test_the_mean_error_covers_a_kink_under_noise_of_any_width(spread):
    """The spread is in cells. Each foot meets its own share of the error, as in a noise stage."""
    z = np.linspace(-5, 5, 1001)
    odds, met = np.exp(-(z**2) / 2), np.minimum(abs(spread * z) / _FULL_TRAVEL, 1)
    odds, near = odds / odds.sum(), odds @ (met * (abs(spread * z) < 1)) / (odds @ met)
    for place in np.linspace(0, 0.5, 6):
        x = np.arange(-20.0, 20) + place
        feet = x[15:25, None] + spread * z
        first, weights = Axis.between(x, False, 3).locate(feet)
        lower, second = (np.pad(np.diff(abs(x), k), k // 2) for k in (4, 2))
        defect = mean_error(3, (np.roll(second, 1), second, np.roll(second, -1)), lower, 0.0, near)
        curve, found = (
            sum(weight * u[first + j] for j, weight in enumerate(weights)) @ odds
            for u in (abs(x), defect * (odds @ met))
        )
        true = abs(curve - abs(feet) @ odds)
        assert 1.25 * true.max() <= found[true.argmax()]


def test_runs_of_nodes_have_the_differences_of_their_axis():
    x = np.cumsum(np.random.default_rng(0).uniform(0.8, 1.25, 40))
    known, values, runs = Differences.at(x, 3), abs(x - 20), np.arange(13)[:, None] + [12, 14]
    found = known.within(runs).error(values[runs], 0).largest
    np.testing.assert_allclose(found[4:-4], known.error(values, 0).largest[runs[4:-4]], atol=1e-12)


@pytest.mark.parametrize("rate", [0.1, 0.3, 0.5, 1.0])
def test_a_boundary_layer_in_an_end_cell(rate):
    x, between = np.arange(20.0), np.linspace(0, 1, 101)
    cubic = np.polynomial.Polynomial.fit(x[:4], np.exp(-rate * x[:4]), 3)
    true = abs(cubic(between) - np.exp(-rate * between)).max()
    assert true < Differences.at(x, 3).error(np.exp(-rate * x), 0).largest[0] < 2 * true


@pytest.mark.parametrize("width", [1.5, 2.0, 3.0, 6.0])
def test_a_smooth_peak_that_is_a_few_cells_wide(width):
    x = np.arange(-20.5, 21)
    u = np.exp(-((x / width) ** 2) / 2)
    true = 1 - u[19:23] @ np.array([-1, 9, 9, -1]) / 16
    assert true < Differences.at(x, 3).error(u, 0).largest.max() < 2 * true


def test_both_ends_of_a_cell_cover_a_kink_in_it():
    for place in np.linspace(0.02, 0.98, 49):
        true, found = errors(abs, np.arange(-20.0, 20) - place)
        assert (true <= np.minimum(found[:-1], found[1:]) + 1e-12)[true.argmax()]
