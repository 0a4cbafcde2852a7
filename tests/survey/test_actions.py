"""Peaks, feasible sets and special values in the action, which an even scan would step over."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import fbsde_q as fq
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import Sampler
from fbsde_q._survey.actions import feasible_bands, scan_of
from fbsde_q._survey.far_field import far_spans
from fbsde_q._survey.scales import Scales
from tests.helpers import problem

ACTIONS = fq.Box([-1], [2])
# Each has a gain in the action, its largest value, the action that earns it, and any constraint.
CASES = {
    "a needle": (lambda a: jnp.exp(-(((a - 0.3137) / 3e-4) ** 2)) - a**2, 0.901592, 0.3137, None),
    "a fixed cost": (lambda a: -0.5 * (a != 0) - (a - 0.3) ** 2, -0.09, 0, None),
    "a thin piece": (lambda a: a, 0.4138, 0.4138, lambda a: (a < -0.5) | (abs(a - 0.4137) < 1e-4)),
}


def scanned(reward, actions=ACTIONS, **given):
    stated = problem(reward=reward, actions=actions, delta=None, **given)
    sampler = Sampler(stated, model_of(stated), True)
    return scan_of(sampler, Scales.of(sampler), 1e-3)


def stated(name, delta):
    gain, _, _, allows = CASES[name]
    feasible = allows and (lambda t, s, a: allows(a[0]))
    return problem(reward=lambda t, s, a: gain(a), actions=ACTIONS, feasible=feasible, delta=delta)


@pytest.mark.parametrize("name", CASES)
def test_the_best_action_is_nearly_a_candidate(name):
    given = stated(name, None)
    scan = scanned(given.reward, feasible=given.feasible)
    assert abs(scan.candidates - CASES[name][2]).min() < 3e-4  # The width of the needle.
    assert (scan.blocks, scan.missed, scan.is_bounded) == (2, 0, True)


def test_doing_nothing_is_a_candidate_in_two_actions():
    scan = scanned(lambda t, s, a: -0.5 * (a != 0).any() - a.sum(), fq.Box([-1, -1], [2, 1.3]))
    assert (scan.candidates == 0).all(axis=1).any()
    assert (scan.pieces == 0).all(axis=(1, 2)).sum() == 1


@pytest.mark.parametrize("high", [1000, math.inf])
@pytest.mark.parametrize(
    "gain", [lambda a: a - a**2 / 2 - 0.45 * (a > 0), lambda a: 2.1 * a**2 / (1 + a**2) - a]
)
def test_a_peak_that_only_just_beats_doing_nothing_has_its_own_piece(gain, high):
    _, (low, end) = scanned(lambda t, s, a: gain(a), fq.Box([0], [high])).pieces[..., 0]
    heights = gain(np.linspace(low, 5, 1000))
    assert end >= 1000
    assert heights.max() > 0.04
    assert np.count_nonzero(np.diff(np.sign(np.diff(heights)))) == 1


def test_a_fixed_cost_on_each_of_two_inputs(tmp_path):
    """The second input never pays. The first does by a little, far between the scan's points."""
    given = problem(
        drift=lambda t, s, a: a.sum() - 0.2 * s,
        diffusion=0.1,
        reward=lambda t, s, a: s[0] - (a + a**2 / 2 + jnp.array([2.65, 2.8]) * (a != 0)).sum(),
        actions=fq.Box([0, -math.inf], [1000, math.inf]),
        horizon=math.inf,
        discount=0.1,
        delta=None,
    )
    sol, s = fq.solve(given, 1e-2), np.linspace(-1, 1, 7)
    assert abs(sol.value(0, s) - s / 0.3 - ((7 / 3) ** 2 / 2 - 2.65) / 0.1).max() <= sol.error
    sol.save(tmp_path / "saved")
    assert fq.load(tmp_path / "saved").policy(0, 0.3) == pytest.approx([7 / 3, 0], abs=0.01)


@pytest.mark.parametrize("highest", [1e6, math.inf])
def test_a_price_whose_box_is_far_wider_than_its_demand(highest):
    """Gallego and van Ryzin's last item. Every price of an even scan earns nothing."""
    sale = fq.Jump(
        lambda t, s, a: s[0] * jnp.exp(-a[0]), lambda t, s, a: 0 * s, lambda t, s, a: a[0]
    )
    sets = {"states": fq.Discrete([0, 1]), "actions": fq.Box([0], [highest])}
    sol = fq.solve(fq.Problem(jumps=[sale], horizon=1.0, delta=None, **sets), 1e-3)
    assert abs(sol.value(0, 1) - math.log(1 + 1 / math.e)) <= sol.error


def test_a_pole_and_a_moving_kink_cost_no_further_points():
    scan = scanned(lambda t, s, a: jnp.log(a) - abs(a - s), fq.Box([0], [math.inf]))
    assert (scan.candidates, scan.pieces, scan.blocks, scan.missed) == (None, None, 1, 0)


def test_a_peak_that_moves_gets_a_denser_scan_or_counts_as_error():
    wide, thin = (
        scanned(lambda t, s, a, width=width: jnp.exp(-(((a - s / 2 - 0.1234) / width) ** 2)))
        for width in (1e-2, 1e-4)
    )
    assert wide.missed == 0
    assert 3 / (9 * wide.blocks) < 4e-2
    assert thin.missed >= 1


@pytest.mark.parametrize(
    ("name", "delta"), [("a fixed cost", None), ("a needle", 0.5), ("a thin piece", 0.5)]
)
def test_the_value_and_the_policy_find_it_and_a_file_keeps_it(name, delta, tmp_path):
    sol = fq.solve(stated(name, delta), 1e-3, method="grid", covers="value")
    sol.save(tmp_path / "saved")
    _, best, action, _ = CASES[name]
    assert abs(sol.value(0, np.array([-0.7, 0.2])) - best).max() <= sol.error + 1e-6
    assert fq.load(tmp_path / "saved").policy(0, 0.2) == pytest.approx(action, abs=2e-5)


def moving_piece(half_width, delta):
    def feasible(t, s, a):
        return (a[0] < 0) | (abs(a[0] - 0.6 - 0.1 * s[0]) < half_width)

    given = {"reward": lambda t, s, a: a[0], "actions": fq.Box([-1], [1])}
    return problem(feasible=feasible, delta=delta, **given)


@pytest.mark.parametrize("delta", [None, 0.5])
def test_a_thin_detached_piece_that_moves_with_the_state_is_found(delta):
    sol, s = fq.solve(moving_piece(4e-3, delta), 1e-2, method="grid"), np.linspace(-1, 1, 101)
    assert abs(sol.value(0, s) - (0.604 + 0.1 * s)).max() <= sol.error


def test_a_moving_piece_that_is_too_thin_for_any_scan_is_refused():
    with pytest.raises(fq.ProblemError, match="detached piece"):
        fq.solve(moving_piece(2e-5, 0.5), 1e-2, method="grid")


def banded(feasible):
    """The action moves nothing, and earns 10 wherever it is feasible."""
    given = {"diffusion": 0.3, "reward": lambda t, s, a: 10 * a[0], "feasible": feasible}
    sets = {"states": fq.Box([-1], [1]), "actions": fq.Box([0], [1])}
    return fq.Problem(**given, **sets, horizon=1.0, delta=0.25)


def test_a_thin_band_of_states_with_fewer_actions_is_resolved():
    sol = fq.solve(
        banded(lambda t, s, a: (abs(s[0] - 0.313) > 0.0015) | (a[0] < 0.5)), 1e-3, method="grid"
    )
    s, spreads = np.linspace(-0.99, 0.99, 100), 0.3 * np.sqrt([[0.25], [0.5], [0.75]])
    chances = np.diff(special.ndtr((np.reshape([0.3115, 0.3145], (2, 1, 1)) - s) / spreads), axis=0)
    assert abs(sol.value(0, s) - (10 - 1.25 * chances[0].sum(axis=0))).max() <= sol.error


def test_a_window_of_actions_that_moves_with_the_state_is_no_band():
    given = banded(lambda t, s, a: abs(a[0] - 0.5 - 0.4 * s[0]) < 1e-3)
    spans = far_spans(given.states, (), 1e-3)
    ((places, _),) = feasible_bands(Sampler(given, model_of(given)), spans, 1e-3)
    assert not len(places)


@pytest.mark.parametrize("most", [1.0, math.inf])
def test_the_last_crumbs_of_a_cake_are_eaten_ever_more_slowly(most):
    """The constraint cuts the actions at 0, and the best ones fall within that cut."""
    cake = fq.Problem(
        drift=lambda t, s, a: -a,
        reward=lambda t, s, a: a[0] ** 0.3 / 0.3,
        states=fq.Box([0], [2], [("constrain", "open")]),
        actions=fq.Box([0], [most]),
        discount=0.1,
        horizon=math.inf,
        delta=None,
    )
    sol, s = fq.solve(cake, 1e-2), np.geomspace(1e-14, 2, 999)
    assert abs(sol.value(0, s) - 7**0.7 * s**0.3 / 0.3).max() <= sol.error
