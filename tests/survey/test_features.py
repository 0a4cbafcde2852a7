"""The survey finds dates, kinks, spikes and thin walls, however they are written."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import Sampler
from fbsde_q._survey.far_field import sides_of
from fbsde_q._survey.features import features_of, may_be_rough, time_span
from fbsde_q._survey.indices import check_indices
from fbsde_q._survey.lines import Span
from fbsde_q._survey.scales import Scales
from tests.helpers import problem

SQUARE, KNOTS = fq.Box([-1, -1], [1, 1]), np.array([-2, -0.61, 0.2, 0.45, 3])


def sampler_of(**given):
    stated = problem(**given, delta=None)
    return Sampler(stated, model_of(stated), True)


def surveyed(**given):
    """The features in time, and then in each state."""
    sampler, x = sampler_of(**given), np.linspace(-1, 1, 13)
    spans = [Span(1 + i, x, np.full(len(x), 1e-5)) for i in sampler.problem.states._moving]
    return features_of(sampler, Scales.of(sampler), [time_span(1, 1e-3), *spans])


@pytest.mark.parametrize(
    ("is_due", "dates"),
    [
        (lambda t: abs(7 * t - jnp.round(7 * t)) < 1e-5, np.arange(8) / 7),
        (lambda t: jnp.cos(10 * t) < 1e-6 - 1, [math.pi / 10, 3 * math.pi / 10]),
        (lambda t: t == 0.3, [0.3]),
        (lambda t: jnp.tanh(2 + t / 20) > 0.9655, [20 * (math.atanh(0.9655) - 2)]),
    ],
)
def test_a_brief_right_to_stop_gets_a_node_within_it(is_due, dates):
    given = {"stopping": lambda t, s: is_due(t) * (2 + s[0])}
    sides = surveyed(**given)[0].jumps
    inner, outer = (sampler_of(**given)(np.outer([1, 0, 0], t)).stopping for t in sides.T)
    assert (inner == 2).all()
    assert (outer == 0).all()
    assert abs(sides[:, :1] - dates).min(axis=0).max() < 2e-4


def test_the_knots_of_a_table_are_kinks_and_softplus_has_none():
    found = surveyed(terminal=lambda s: jnp.interp(s[0], KNOTS, KNOTS**2) + jax.nn.softplus(s[0]))
    np.testing.assert_allclose(found[1].kinks, KNOTS[1:-1], atol=1e-6)
    assert (len(found[1].jumps), len(found[1].places), found[1].is_bounded) == (0, 0, True)


def test_each_regime_has_its_own_strike():
    states = [fq.Box([-1], [1]), fq.Discrete([0.1, 0.6])]
    found = surveyed(states=states, terminal=lambda s: jnp.maximum(s[0] - s[1], 0))
    np.testing.assert_allclose(found[1].kinks, [0.1, 0.6], atol=1e-6)


def test_a_tiny_window_in_time_and_two_states_has_nodes_on_all_its_sides():
    def reward(t, s, a):
        return 1e6 * (abs(t - 0.62) < 1e-3) * (abs(s - jnp.array([0.31, -0.77])) < 1e-3).all()

    found = surveyed(states=SQUARE, reward=reward)
    for along, middle in zip(found, (0.62, 0.31, -0.77), strict=True):
        np.testing.assert_allclose(along.jumps[:, 0], [middle - 1e-3, middle + 1e-3], atol=1e-6)


CENTRE = np.array([0.3137, -0.5772])
SPIKES = {
    "bell": lambda x: jnp.exp(-(x @ x)),
    "pole": lambda x: 1 / (1 + x @ x),
    "disc": lambda x: x @ x < 1,
    "cone": lambda x: jnp.maximum(1 - jnp.linalg.norm(x), 0),
}


@pytest.mark.parametrize("spike", SPIKES.values(), ids=SPIKES)
def test_a_spike_on_a_slope_gets_cells_that_resolve_it(spike):
    width = 2e-4
    found = surveyed(states=SQUARE, terminal=lambda s: 3 * s[0] + spike((s - CENTRE) / width))
    for along, middle in zip(found[1:], CENTRE, strict=True):
        is_near = abs(along.places - middle) < 4 * width
        assert width / 50 < along.widths[is_near].min() < width
        assert abs(along.places - middle).max() < 0.1


def test_an_oblique_wall_is_resolved_all_along_and_a_curved_edge_needs_nothing():
    wall = surveyed(states=SQUARE, domain=lambda s: abs(s[0] - 0.7 * s[1] - 0.1) - 0.003)[1]
    assert np.diff(np.sort([-0.6, 0.8, *wall.places[wall.widths < 0.002]])).max() < 0.05
    circle = surveyed(states=SQUARE, domain=lambda s: 0.8 - jnp.linalg.norm(s - 0.03))
    assert all(x.widths.min(initial=1) > 0.1 and x.is_bounded for x in circle)


def test_a_small_hole_at_round_coordinates_is_found_beside_a_large_one():
    def domain(s):
        return jnp.minimum(
            jnp.linalg.norm(s) - 0.3, jnp.linalg.norm(s - jnp.array([0.5, 0])) - 1e-3
        )

    for along, middle in zip(surveyed(states=SQUARE, domain=domain)[1:], (0.5, 0), strict=True):
        assert along.widths[abs(along.places - middle) < 2e-3].min() < 1e-3


def test_a_callback_is_sampled():
    def paid(s):
        return jax.pure_callback(
            lambda x: abs(x - np.float32(0.3)), s, s, vmap_method="expand_dims"
        )

    found = surveyed(terminal=paid)[1]
    assert not found.is_bounded
    np.testing.assert_allclose(found.kinks, [0.3], atol=1e-5)


def test_an_index_past_a_table_is_refused_unless_it_changes_nothing():
    table, states = jnp.array([0.1, 0.2, 0.3]), [fq.Box([-1], [1]), fq.Discrete([1, 2, 3])]
    with pytest.raises(fq.ProblemError, match=r"diffusion uses an index that is out of range.*3\]"):
        fq.solve(problem(states=states, diffusion=lambda t, s, a: table[s[1].astype(int)]), 1)
    for harmless in (
        lambda t, s, a: jnp.where(s[1] < 3, table[s[1].astype(int)], 0),
        lambda t, s, a: table[s[1].astype(int).clip(0, 2)],
        lambda t, s, a: table[(3 * t).astype(int)],
    ):
        assert check_indices(sampler_of(states=states, reward=harmless)) is None


def test_zero_bounds_the_far_field_only_if_no_other_state_can_push_past_it():
    def lowest(drift):
        sampler = sampler_of(states=fq.Box([1, 0], [2, 1]), drift=lambda t, s, a: [drift(s), 0])
        return sides_of(sampler, Scales.of(sampler), 1e-3)[0].places[-1]

    assert 0 <= lowest(lambda s: -s[0] * s[1]) < 1e-6
    assert lowest(lambda s: -s[0] + jnp.minimum(s[1], 0)) < -1e6


@pytest.mark.parametrize(
    ("reward", "is_rough"),
    [
        (lambda t, s, a: jnp.abs(s[0]) - s[1] ** 2, False),
        (lambda t, s, a: jnp.exp(-1e4 * (s[1] - 0.3) ** 2), True),
        (lambda t, s, a: s[0] + 0.1 * s[1] > 0.2, True),
        (lambda t, s, a: jnp.sort(s)[0], True),
    ],
    ids=["along the other state", "a spike", "a slanting step", "no interval form"],
)
def test_a_quick_check_tells_whether_one_state_needs_a_survey(reward, is_rough):
    spans = [Span(row, np.array([-1.0, 1]), np.full(2, 1e-5)) for row in (1, 2)]
    assert may_be_rough(sampler_of(reward=reward, states=SQUARE), spans, [1]) == is_rough


def test_a_state_constraint_is_surveyed_on_its_face_but_not_along_the_flow():
    stated = problem(
        drift=lambda t, s, a: a,
        feasible=lambda t, s, a: a[0] > -0.5,
        states=fq.Box([-1], [1], "constrain"),
        actions=fq.Box([-1], [1]),
    )
    sampler = Sampler(stated, model_of(stated))
    points = np.array([[0, 0, 0], [1, 0.99, 0], [1, 1, -0.6]], "f")
    surveyed = jax.vmap(sampler.surveyed_functions["feasible"])(points[0], *points[1:, :, None])
    assert surveyed.tolist() == [0, 1, 0]
    assert not sampler.is_feasible(points).any()
