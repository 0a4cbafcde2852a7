"""A stored program gives the values and the slopes of the function that it came from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import ndimage, special, stats

from fbsde_q._io import schema
from fbsde_q._io.files import FORMAT
from fbsde_q._io.program import Program, Untranslatable
from fbsde_q._problem.tracing import trace

TABLE = np.linspace(0, 1, 300, dtype="f")


def elementary(s):
    x, y, z = s
    unary = jnp.exp, jnp.log1p, jnp.tanh, jnp.arcsin, jnp.sqrt, jnp.cbrt, jnp.floor, jnp.round
    binary = jnp.hypot, jnp.arctan2, jnp.power, jnp.logaddexp, jnp.mod, jnp.heaviside, jnp.copysign
    others = x**-2, jnp.clip(x, y, 0.9), (x > y) & ~(y > z), jnp.select([x > y], [y], z)
    return [*(f(s) for f in unary), *(f(x, y) for f in binary), *others]


def special_functions(s):
    smooth = jax.nn.relu, jax.nn.softplus, jax.nn.sigmoid, jax.nn.softmax, jax.nn.gelu
    found = stats.norm.cdf, special.ndtri, special.gammaln, special.logsumexp, special.erf
    return [*(f(s) for f in (*smooth, *found)), jnp.polyval(TABLE[:4], s)]


def indexing(s):
    k, square = jnp.argmax(s), jnp.outer(s, s[::-1])
    written = s.at[0].set(1), s.at[k].add(s[1]), s.at[1:].multiply(2), jnp.pad(s, 1), jnp.diag(s)
    moved = jnp.tile(s, 2), jnp.roll(s, 1), jnp.stack(jnp.split(s, 3)), square.T[k], jnp.sort(s)
    return [*written, *moved, s[np.array([2, 0])], s.cumsum(), s.prod(), square @ s]


def tables(s):
    looked_up = jnp.asarray(TABLE)[(299 * s[0]).astype(int)]
    plane = ndimage.map_coordinates(np.outer(TABLE[:9], TABLE[:9]), list(8 * s[:2]), order=1)
    return [jax.jit(lambda x: jnp.interp(x, TABLE, TABLE**2))(s), looked_up, plane]


def loops(s):
    x, y, _ = s
    counted = lax.fori_loop(0, 3, lambda k, total: total * y + k, x)
    carry, rows = lax.scan(lambda total, row: (total + row * x, total), y, s, reverse=True)
    doubled = lax.while_loop(lambda total: total < 3 + y, lambda total: 2 * total + y, x)
    branch = lax.cond(x > y, jnp.sin, lambda x: x * y, x)
    return [counted, carry, rows, doubled, branch, jax.checkpoint(jnp.sin)(s)]


def constants(s):
    correlation = jnp.eye(3) / 2 + 0.5
    return [jnp.linalg.cholesky(correlation) @ s, jnp.linalg.inv(correlation) @ s]


def complex_numbers(s):
    z = 1 + 0.5 * jnp.exp(1j * s)
    picked = jnp.array([1j, 2, 3 - 1j]).at[jnp.argmax(s)].get(mode="fill", fill_value=1j)
    spectrum = jnp.fft.fft(z * np.array([1, 1j, -2]))
    return [abs(z), jnp.angle(z), (z.conj() * picked).real, jnp.log(z).imag, abs(spectrum)]


def rare_types(s):
    names = "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int4", "uint8"
    tables = (np.array([1, 2, 6]).astype(name) for name in names)
    half, k = np.array([1, 0.5, 3], jnp.bfloat16), jnp.argmax(s)
    product = jnp.dot(half, s.astype(half.dtype), preferred_element_type=float)
    return [*(jnp.asarray(x)[k].astype(float) * s for x in tables), half * s, product * s]


def flat(function):
    return lambda s: jnp.concatenate([jnp.ravel(x).astype(float) for x in function(s)])


def saved(function, shape=(3,)):
    return schema.loaded(FORMAT, schema.dumped(Program.of(trace(function, (shape,))))).traced()


@pytest.mark.parametrize(
    "kind",
    [
        elementary,
        special_functions,
        indexing,
        tables,
        loops,
        constants,
        complex_numbers,
        rare_types,
    ],
)
def test_it_survives_a_file(kind):
    function = flat(kind)
    s = np.random.default_rng(0).uniform(0.05, 0.95, (20, 3)).astype("f")

    def with_slopes(f):
        return jax.jit(jax.vmap(lambda s: jnp.column_stack([f(s), jax.jacfwd(f)(s)])))(s)

    np.testing.assert_allclose(
        with_slopes(saved(function).__call__), with_slopes(function), 2e-4, 1e-5
    )


@jax.custom_jvp
def rounded(x, k):
    """Round `x`, but with the derivatives of a sine. `k` and the second result have no tangent."""
    return jnp.round(x), k + 1


@rounded.defjvp
def rounded_change(point, changes):
    slope = point[1] * jnp.cos(point[0]) + jax.nn.softplus(point[0])
    return rounded(*point), (slope * changes[0], np.zeros((), jax.dtypes.float0))


@jax.custom_gradient
def steep(x):
    return x, lambda cotangent: (3 + x * x + x) * cotangent


RULES = {
    "softplus": jax.nn.softplus,
    "tie": lambda x: jnp.logaddexp(x + 1, 1) * jax.nn.relu(x + 1) + jax.nn.relu(x),
    "own": lambda x: jnp.multiply(*rounded(x + 1, (x + 2).astype(int))),
    "in a loop": lambda x: lax.fori_loop(0, 2, lambda k, y: jax.nn.softplus(y) - jnp.log(2), x),
    "reverse": steep,
}


@pytest.mark.parametrize("name", RULES)
def test_a_custom_rule_survives_two_saves(name):
    def derivatives(f):
        slope = jax.grad(lambda x: f(x))
        bend = (jax.grad if name == "reverse" else jax.jacfwd)(slope)
        return jax.jit(lambda x: jnp.stack([f(x), slope(x), bend(x)]))(0.0)

    stored = saved(saved(RULES[name], ()), ())
    np.testing.assert_allclose(derivatives(stored), derivatives(RULES[name]), 1e-6, 1e-7)


def test_a_rule_that_cannot_be_used_leaves_the_values():
    def function(s):
        scaled = jax.custom_jvp(lambda x: s[1] * x)
        scaled.defjvps(lambda change, result, x: s[1] * change)  # `s` dies with its trace.
        return scaled(s[0])

    assert saved(function)(jnp.array([2.0, 3, 0])) == 6


@pytest.mark.parametrize("is_wide", [False, True])
def test_it_runs_in_the_other_precision(is_wide):
    function, s = flat(lambda s: indexing(s) + tables(s) + loops(s)), np.array([0.3, 0.7, 0.45])
    with jax.enable_x64(is_wide):
        body, wanted = schema.dumped(Program.of(trace(function, ((3,),)))), function(jnp.array(s))
    with jax.enable_x64(not is_wide):
        found = jax.jit(schema.loaded(FORMAT, body).traced().__call__)(s)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda s: jax.pure_callback(np.sin, s, s), lambda s: s.at[0].apply(jnp.negative)],
)
def test_what_it_cannot_hold_is_named(function):
    with pytest.raises(Untranslatable, match=r"pure_callback|scatter"):
        Program.of(trace(function, ((3,),)))
