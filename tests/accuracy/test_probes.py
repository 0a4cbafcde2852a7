"""With a delta, the probes test the places that the survey has found between the nodes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._error.probe_points import GridSurvey
from fbsde_q._problem.model import model_of
from fbsde_q._problem.sampler import BATCH, SMALL_BATCH, Sampler
from tests.helpers import problem

EDGES, NO_BOUNDS = [np.linspace(-1, 1, 25)] * 2, np.array([[-np.inf] * 2, [np.inf] * 2])


def probed(reward):
    """The survey of a reward in two states and one action, and the reward at its test points."""
    stated = problem(reward=reward, states=fq.Box([-1, -1], [1, 1]), actions=fq.Box([-1], [1]))
    sampler = Sampler(stated, model_of(stated))
    surveyed = GridSurvey.of(sampler, EDGES, NO_BOUNDS, 1e-5)
    return surveyed.survey, sampler(surveyed.points(sampler, EDGES)).reward


NEEDLES = {
    "in time": lambda t, s, a: jnp.exp(-(((t - 0.6137) / 3e-6) ** 2)),
    "in a state": lambda t, s, a: jnp.maximum(1 - abs(s[1] + 0.2719) / 3e-6, 0),
    "one action": lambda t, s, a: a[0] == 0,
    "a window in all": lambda t, s, a: (abs(jnp.hstack([t, s, a]) - 0.4137) < 1e-3).all(),
    "a ball": lambda t, s, a: jnp.exp(-((jnp.append(s, a) - 0.3137) ** 2).sum() / 1e-7),
    "oblique": lambda t, s, a: 1 / (1 + ((s[0] - 0.7 * a[0] - 0.1234) / 1e-4) ** 2),
}


@pytest.mark.parametrize("needle", NEEDLES.values(), ids=NEEDLES)
def test_a_needle_is_tested_near_its_top(needle):
    assert probed(needle)[1].max() > 0.5


def test_a_smooth_function_needs_few_points_and_a_callback_many():
    survey, rewards = probed(lambda t, s, a: s @ s + jnp.exp(a[0] / 4))
    assert (survey.is_bounded, len(rewards)) == (True, SMALL_BATCH)
    survey, rewards = probed(
        lambda t, s, a: jax.pure_callback(np.negative, a, a, vmap_method="expand_dims")
    )
    assert not survey.is_bounded
    assert len(rewards) >= 16 * BATCH


def test_a_formula_that_is_undefined_only_on_its_switch_is_not_tested_there():
    assert np.isfinite(probed(lambda t, s, a: s[0] * jnp.log(abs(s[0])))[1]).all()
