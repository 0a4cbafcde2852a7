"""The payoff that tempts a policy toward far places, on arrays."""

import numpy as np

from fbsde_q._hjb.optimism import hopeful_payoff

X = np.linspace(0, 4, 41)
ASKED = [X <= 1]


def test_a_slope_that_rises_with_each_refinement_may_rise_as_much_again():
    fine = 5 * X[None]
    payoff = hopeful_payoff(fine, fine - 0.5 * (X > 2), ASKED, [0], 0.01)[0]
    np.testing.assert_allclose(payoff[21:37], fine[0, 21:37] + 0.5)
    assert (payoff[:21] == -np.inf).all()


def test_a_dead_end_that_the_fine_grid_avoids_is_no_prize():
    fine = -X[None]
    payoff = hopeful_payoff(fine, fine - 1e3 * (X > 3), ASKED, [0], 0.01)
    assert -3 < payoff.max() < -2


def test_changes_in_the_box_or_near_the_error_raise_no_hope():
    fine = X[None]
    assert hopeful_payoff(fine, fine - np.where(X <= 1, 1, 0.05), ASKED, [0], 0.01) is None
