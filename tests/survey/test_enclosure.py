"""Interval evaluation holds every value, closes in on it, and reports only real roughness."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special

from fbsde_q._problem.tracing import trace
from fbsde_q._survey.enclosure import Unbounded, enclosed
from fbsde_q._survey.intervals import Interval

KNOTS, TABLE = np.array([-2, -0.5, 0.1, 0.7, 3]), np.array([[3.0, -1, 4], [1, -5, 9]])


def newton(x):
    return jax.lax.while_loop(lambda y: y[0] < 3, lambda y: (y[0] + 1, y[1] * x + 1), (0, x))[1]


FUNCTIONS = {
    "arithmetic": lambda s: [
        s[0] * s[1] - s[0] / (3 + s[1]),
        s @ s,
        1 / s[0],
        s[0] ** -2,
        s[1] ** 3,
    ],
    "powers": lambda s: [abs(s[0]) ** 0.3, 2 ** s[1], s[0] ** 2.0, abs(s[0]) ** s[1], s[1] ** 8],
    "roots": lambda s: [jnp.sqrt(s[0]), jnp.cbrt(s[1]), jax.lax.rsqrt(s[0]), jnp.linalg.norm(s)],
    "exponentials": lambda s: [f(s) for f in (jnp.exp, jnp.expm1, jnp.cosh, jnp.log, jnp.log1p)],
    "waves": lambda s: [jnp.sin(5 * s), jnp.cos(5 * s), jnp.tan(s), jnp.arctan2(s[0], s[1])],
    "inverses": lambda s: [f(s) for f in (jnp.arcsin, jnp.arccos, jnp.arctan, jnp.arctanh)],
    "sigmoids": lambda s: [f(3 * s) for f in (jnp.tanh, jax.nn.sigmoid, jax.nn.softplus)],
    "special": lambda s: [special.ndtr(s), special.gammaln(s + 3), special.logsumexp(s)],
    "steps": lambda s: [jnp.floor(s), jnp.round(3 * s), jnp.sign(s), s % 0.7, s // 0.7, s > 0.2],
    "kinks": lambda s: [jnp.clip(s, -1, 0.5), s.max(), jax.nn.relu(s), jnp.where(s > 0, s, -2 * s)],
    "logic": lambda s: [(s > 0).all(), (s[0] > 0) ^ (s[1] < 1), ~(s[0] == s[1]) | (s[0] >= 1)],
    "moves": lambda s: [
        jnp.diag(s) @ TABLE,
        s.at[1].set(2.0)[::-1],
        jnp.cumsum(s),
        jnp.outer(s, s),
    ],
    "tables": lambda s: [
        jnp.interp(s, KNOTS, KNOTS**2),
        jnp.asarray(TABLE)[(s[0] > 0).astype(int), abs(s[1]).astype(int)],
        jnp.asarray(TABLE)[:, (s > 0).astype(int)],
        s[s.argmax()],
    ],
    "loops": lambda s: [
        jax.lax.cond(s[0] > 0, jnp.sin, jnp.cos, s[1]),
        jnp.polyval(KNOTS, s[0]),
        newton(s[1]),
        jax.lax.scan(lambda x, y: (x * y + 1, x), s[0], s, reverse=True)[1],
    ],
    "constants": lambda s: [jnp.linalg.cholesky(TABLE @ TABLE.T) @ s],
}


def traced(function):
    return trace(lambda s: jnp.hstack([jnp.ravel(x) for x in function(s)]).astype(float), ((2,),))


def cells(low, high):
    return [Interval(low.astype(float), high.astype(float), np.array([[1], [2]], np.uint64))]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bounds_hold_the_values_and_close_in_on_them(name):
    f, rng = traced(FUNCTIONS[name]), np.random.default_rng(0)
    middle, radius = rng.uniform(-2, 2, (2, 400)), 10 ** rng.uniform(-3, 0, (2, 400))
    low, high = (middle - radius).astype("f"), (middle + radius).astype("f")
    points = (low + rng.random((16, 1, 1)) ** [[0.5], [2]] * (high - low)).astype("f")
    values = np.asarray(jax.jit(jax.vmap(jax.vmap(f, -1, -1)))(points))
    found, slack = enclosed(f, cells(low, high)), 1e-4 * (1 + abs(values))
    is_held = (found.low <= values + slack) & (values - slack <= found.high)
    assert (is_held | np.isnan(values)).all()
    for bound in enclosed(f, cells(points[0], points[0]))[:2]:
        np.testing.assert_allclose(bound, values[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("function", "switches", "swings"),
    [
        (lambda s: s[0] ** 2 * s[1], False, False),
        (lambda s: abs(s[0] - 0.3), True, False),
        (lambda s: abs(s[0] - 1.3), False, False),
        (lambda s: jnp.where(s[1] > 2, jnp.floor(9 * s[0]), s[0]), False, False),
        (lambda s: (s[1] > 2) * (s[0] > 0.5), False, False),
        (lambda s: jnp.exp(-(((s[0] - 0.3) / 1e-4) ** 2)), False, True),
        (lambda s: 1e-8 / (1e-8 + (s[0] - 0.3) ** 2), False, True),
        (lambda s: jnp.exp(-(((s[0] - 1.3) / 1e-2) ** 2)) + jnp.sin(s[1] / 2), False, False),
    ],
)
def test_only_roughness_that_reaches_the_result_is_reported(function, switches, swings):
    unit = cells(np.zeros((2, 1)), np.ones((2, 1)))
    found = enclosed(trace(function, ((2,),)), unit, lambda reads: reads > 0)
    assert (found.switches.item(), found.swing.item() > 0.5) == (switches, swings)


def test_a_callback_has_no_bounds():
    f = trace(lambda s: jax.pure_callback(np.sin, s, s), ((2,),))
    with pytest.raises(Unbounded, match="callback"):
        enclosed(f, cells(np.zeros((2, 1)), np.ones((2, 1))))
