"""Jumps, regimes, interventions, constraints, domains and averages, against independent answers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import fbsde_q as fq
from benchmarks import jumping
from tests.helpers import problem

# The states, the quoted values, half a unit of their last digit or their own error, and eps.
QUOTED = {
    "jump_put": ([90, 100, 110], [10.0038, 3.24125, 1.41980], 5e-5, 3e-3),
    "huggett": (
        [[-0.1, 0.1], [-0.1, 0.2], [1, 0.1], [1, 0.2]],
        [-141.6838, -138.9962, -107.6595, -106.8285],
        5e-5,
        1e-2,
    ),
    "market_maker": ([0, 3, 5], [4.462524, 3.842752, 2.670747], 5e-7, 4e-4),
    "entry_exit": ([[1, 0], [1, 1]], [6.305927, 6.162736], 5e-7, 6e-4),
    "cash": ([0, 1], [7.901886, 8.537550], 5e-7, 1e-3),
    "de_finetti": ([0.5, 1, 2], [1.144869, 1.750705, 2.753550], 5e-7, 2e-4),
}


def solved(name):
    s, quoted, doubt, eps = QUOTED[name]
    sol = fq.solve(getattr(fq.gallery, name)(), eps)
    assert abs(sol.value(0, s) - np.array(quoted)).max() <= sol.error + doubt
    return sol


def earns(sol, s0, paths, bias, **options):
    run = sol.simulate(s0, paths, **options)
    return abs(run.mean - sol.value(0, s0)) < 4 * run.stderr + bias


def test_a_put_with_jumps():
    sol = solved("jump_put")
    assert sol.stop(0, [85, 100]).tolist() == [True, False]
    assert earns(sol, 100.0, 20_000, 0)


def test_a_household_at_its_borrowing_limit(tmp_path):
    sol = solved("huggett")
    assert sol.policy(0, [-0.1, 0.1])[0] == pytest.approx(0.097, abs=1e-6)
    law = sol.distribution()
    assert law.expect(lambda s: s) == pytest.approx([0.0201, 0.15], abs=1e-3)
    assert law.weights.min() > 0
    assert law.weights.sum() == pytest.approx(1, abs=1e-12)
    assert sol.distribution(7, law).expect(lambda s: s[0]) == pytest.approx(
        law.expect(lambda s: s[0]), abs=1e-6
    )
    assert sol.to_xarray(5)["value"].sel(t=0, income=0.2, wealth=2) == sol.value(0, [2, 0.2])
    assert sol.plot.value().get_legend().get_texts()[1].get_text() == "income = 0.2"
    assert len(law.plot("wealth").lines) == 2
    with pytest.raises(fq.DomainError, match="only its listed values"):
        sol.value(0, [1, 0.15])

    sol.save(path := tmp_path / "household.fbq")
    assert fq.load(path).policy(0, [1, 0.2]) == sol.policy(0, [1, 0.2])
    with pytest.raises(fq.StorageError, match="drift"):
        fq.load(path, fq.gallery.huggett(interest=0.031))


def test_a_market_maker():
    sol = solved("market_maker")
    value = np.asarray(sol.value(0, [2, 3, 4]))
    assert_allclose(sol.policy(0, 3), 1 / 1.5 + value[1] - value[[2, 0]], atol=2e-3)
    run = sol.simulate(3, 8000)
    assert abs(run.mean - value[1]) < 4 * run.stderr
    half = run.states[:, len(run.times) // 2, 0]
    assert sol.distribution(5, 3).expect(lambda s: s[0]) == pytest.approx(half.mean(), abs=0.07)


def test_entry_and_exit(tmp_path):
    solved("entry_exit").save(path := tmp_path / "firm.fbq")
    s = np.array([[1.82, 0], [1.855, 0], [0.585, 1], [0.6, 1]])
    for intervene in (sol := fq.load(path)).intervene, jax.jit(sol.intervene):
        assert_allclose(intervene(0, s), np.column_stack([s[:, 0], [0, 1, 0, 1]]), rtol=1e-6)


def test_a_fee_that_moves_the_state_anywhere():
    sol = solved("cash")
    assert_allclose(sol.intervene(0, [-1.6, 1.57, 3])[:, 0], [0, 1.57, 0], atol=2e-3)
    assert abs(sol.distribution().points).max() < 1.6


def test_a_barrier_for_dividends():
    sol = solved("de_finetti")
    assert_allclose(sol.intervene(0, [0.5, 2, 3])[:, 0], [0.5, 1.24645, 1.24645], atol=1e-2)
    assert earns(sol, 2.0, 1000, 0.01, until=16)


def test_the_gradient_with_a_barrier(float64):
    # The barrier sits on a node, so the gradient has order 1.
    finer = fq.solve(fq.gallery.de_finetti(), 2e-4).plan.refined(16)

    def value(discount):
        return fq.solve_fixed(fq.gallery.de_finetti(discount), finer).value(0, 1.0)

    def exact(discount):
        low, high = (-1 + sign * jnp.sqrt(1 + 2 * discount) for sign in (-1, 1))
        top = 2 * jnp.log(-low / high) / (high - low)
        slope = high * jnp.exp(high * top) - low * jnp.exp(low * top)
        return (jnp.exp(high) - jnp.exp(low)) / slope

    assert_allclose(jax.grad(value)(0.5), jax.grad(exact)(0.5), rtol=3e-3)


def test_a_move_that_is_best_at_the_last_moment():
    given = problem(
        diffusion=0.5,
        terminal=lambda s: s**2,
        interventions=fq.Impulse(0.0, 1.0),
        states=fq.Box([-2], [2]),
        delta=None,
        minimize=True,
    )
    sol, exact = fq.solve(given, 1e-2), stats.norm(1.5, 0.5).expect(lambda x: min(x**2, 1))
    assert abs(sol.value(0, 1.5) - exact) <= sol.error
    assert sol.intervene([0.5, 1], 2.0)[:, 0].tolist() == [2, 0]
    assert earns(sol, 1.5, 2000, sol.error)


def test_claims_that_jump_over_the_edge_of_a_domain():
    case = jumping.ruin(np.random.default_rng(0))
    given = case.given | {"states": fq.Box([-0.123], [3]), "domain": lambda s: s[0]}
    sol, s = fq.solve(fq.Problem(**given, delta=None), 2e-3), np.linspace(1e-4, 3, 999)[:, None]
    assert abs(sol.value(0, s) - case.exact(0, s)).max() <= sol.error


def test_the_long_run_average():
    sol = fq.solve(fq.gallery.circle(), 2e-4)
    assert abs(sol.gain - 0.464935) <= sol.error + 5e-7
    law = sol.distribution()
    cost = sol.policy(0, law.points)[:, 0] ** 2 / 2 + 1 - np.cos(law.points[:, 0])
    assert law.weights @ cost == pytest.approx(0.464935, abs=1e-3)


@pytest.mark.parametrize("eps", [1, 2000])
def test_the_relative_value_between_two_wells(eps):
    """The process takes some thousand units of time to cross. Quadrature gives 8363.82."""
    given = problem(
        drift=lambda t, s, a: s - s**3 - 0.0571,
        diffusion=0.24,
        reward=lambda t, s, a: s[0],
        states=fq.Box([-1.58], [1.6]),
        horizon=math.inf,
        delta=None,
        average=True,
    )
    sol = fq.solve(given, eps)
    assert abs(sol.value(0, 1.6) - 8363.82) <= sol.error


def test_a_curved_edge_has_order_two():
    given, errors = fq.gallery.disc(warp=2.0), []
    sol, s = fq.solve(given, 1e-2), np.random.default_rng(0).uniform(-1, 1, (4000, 2))
    squares = np.minimum((s**2).sum(axis=1), 1)
    for found in (sol, fq.solve_fixed(given, sol.plan.refined())):
        errors.append(abs(found.value(0, s) - (1 - squares) / 2 - (1 - squares**2) / 4).max())
    assert 3 * errors[1] < errors[0] <= sol.error
    assert earns(sol, [0.3, 0.4], 4000, 0)


def test_least_time_where_some_states_cannot_arrive():
    unstable = problem(
        drift=lambda t, s, a: s + a,
        reward=1,
        domain=lambda s: abs(s) - 0.1,
        states=fq.Box([-2], [2]),
        actions=fq.Discrete([-1, 1]),
        horizon=math.inf,
        delta=None,
        minimize=True,
    )
    with pytest.raises(fq.ToleranceError, match=r"cannot reach an exit.*where="):
        fq.solve(unstable, 2e-2)
    sol, s = fq.solve(unstable, 2e-2, where=fq.Box([-0.7], [0.7])), np.linspace(0.1, 0.7, 99)
    assert abs(sol.value(0, -s) - np.log(0.9 / (1 - s))).max() <= sol.error
    assert sol.value(0, [0.05, 1.5]).tolist() == [0, math.inf]


@pytest.mark.slow
def test_least_time_round_an_obstacle():
    sol = fq.solve(fq.gallery.eikonal(), 0.5, max_memory=4e8, throw=False)
    round_it = 0.91**0.5 + 0.27**0.5 + 0.3 * (np.pi - np.arccos(0.3) - np.arccos(0.5)) - 0.2
    values = sol.value(0, [[0.6, 0.9], [-1, 0]])
    assert_allclose(values, [0.7, round_it], atol=sol.error)
    if not sol.converged:
        pytest.xfail("The estimate at the kink behind the obstacle does not fall below eps.")
    assert_allclose(values, [0.7, round_it], atol=0.03)


@pytest.mark.parametrize("delta", [None, 10 / 365])
def test_a_cash_dividend(delta):
    call = problem(
        diffusion=lambda t, s, a: 0.2 * s,
        terminal=lambda s: jnp.maximum(s - 2800, 0),
        jumps=[fq.Event([27.1 / 365], lambda t, s: s - 40)],
        states=fq.Box([2700], [3200]),
        horizon=28 / 365,
        delta=delta,
    )
    sol = fq.solve(call, 3e-2, method="grid")
    assert abs(sol.value(0, 3000) - 173.72) <= sol.error + 5e-3
    assert abs(fq.solve_fixed(call, sol.plan).value(0, 3000) - 173.72) <= sol.error + 5e-3
    assert earns(sol, 3000, 10_000, 0, control_variate=True)
    for t, mean in ((27 / 365, 3000), (28 / 365, 2960)):
        assert sol.distribution(t, 3000).expect(lambda s: s[0]) == pytest.approx(mean, abs=0.05)


def test_regimes_through_the_network():
    rates, drifts = np.array([[-1, 1, 0], [2, -3, 1], [0, 0.5, -0.5]]), np.array([0.3, -0.2, 0.1])

    def wave(speed):
        return problem(
            drift=lambda t, s, a: s[0],
            diffusion=lambda t, s, a: 0.3 + s[0],
            terminal=lambda s: jnp.cos(2 * s[1]),
            jumps=[fq.Switching("drift", speed * rates)],
            states=[fq.Discrete(drifts, names="drift"), fq.Box([-1], [1])],
            delta=0.25,
        )

    def exact(speed):
        own = np.diag(2j * drifts - 2 * (0.3 + drifts) ** 2)
        return (linalg.expm(speed * rates + own).sum(axis=1) * np.exp(0.8j)).real

    sol, s = fq.solve(wave(1), 2e-3), np.column_stack([drifts, [0.4] * 3])
    assert sol.network is not None
    assert abs(sol.value(0, s) - exact(1)).max() <= sol.error
    assert earns(sol, s[0], 20_000, 0)
    assert sol.distribution(1, s[0]).expect(lambda s: jnp.cos(2 * s[1])) == pytest.approx(
        exact(1)[0], abs=2e-3
    )
    slopes = jax.jacrev(lambda x: fq.solve_fixed(wave(x), sol.plan).value(0, s))(1.0)
    assert_allclose(slopes, (exact(1.001) - exact(0.999)) / 0.002, atol=2e-3)


def test_a_call_with_jumps_and_piecewise_constant_control():
    put = fq.gallery.jump_put(american=False)
    given = {name: getattr(put, name) for name in ("drift", "diffusion", "states", "horizon")}
    crash = fq.Jump(0.1, lambda t, s, a, z: s * jnp.exp(z), marks=stats.norm(-0.9, 0.45))
    call = problem(**given, jumps=crash, terminal=lambda s: jnp.maximum(s - 100, 0), discount=0.05)
    sol = fq.solve(call, 3e-3, method="grid")
    quoted = np.array([0.527638, 4.391246, 12.643406])
    assert abs(sol.value(0, [90, 100, 110]) - quoted).max() <= sol.error


@pytest.mark.parametrize("delta", [None, 0.5])
def test_a_gear_and_a_throttle(delta):
    given = problem(
        drift=lambda t, s, a: a[0] * a[1],
        reward=lambda t, s, a: -(a[1] ** 2) - 0.6 * a[0],
        terminal=lambda s: s,
        diffusion=0 if delta else 1,
        actions=[fq.Discrete([1, 2]), fq.Box([-2], [2])],
        delta=delta,
    )
    sol = fq.solve(given, 1e-3, method="grid")
    assert abs(sol.value(0, 0.3) - 0.1) <= sol.error
    assert_allclose(sol.policy(0, 0.3), [2, 1], atol=2e-3)


def growth(boundary):
    return problem(
        drift=lambda t, s, a: s**0.3 - 0.05 * s - a,
        reward=lambda t, s, a: -1 / a,
        states=fq.Box([2.402], [7.206], boundary),
        actions=fq.Box([0.5], [2.5]),
        horizon=math.inf,
        delta=None,
        discount=0.05,
    )


def test_a_gradient_counts_the_shadow_price_of_a_constraint():
    def saver(income):
        return problem(
            drift=lambda t, s, a: income - a,
            reward=lambda t, s, a: jnp.log(a),
            states=fq.Box([0], [1], "constrain"),
            actions=fq.Box([0.1], [3]),
            horizon=math.inf,
            delta=None,
            discount=0.5,
        )

    plan = fq.solve(saver(jnp.array(0.8)), 1e-2).plan
    slope = jax.grad(lambda x: fq.solve_fixed(saver(x), plan).value(0, 0))(0.8)
    assert float(slope) == pytest.approx(1 / (0.5 * 0.8), rel=1e-3)


def test_growth_needs_a_constraint():
    sol = fq.solve(growth("constrain"), 2e-3)
    assert abs(sol.value(0, 2.402) + 16.421) <= sol.error + 5e-4
    with pytest.warns(UserWarning, match="for free.*'constrain'"):
        fq.solve(growth("reflect"), 2e-2)


def test_a_cake_that_must_last_with_piecewise_constant_control():
    cake = problem(
        drift=lambda t, s, a: -a,
        reward=lambda t, s, a: a,
        states=fq.Box([0], [1], [("constrain", "open")]),
        actions=fq.Box([0], [0.6]),
        delta=0.25,
    )
    sol, s = fq.solve(cake, 2e-2, method="grid"), np.linspace(0, 1, 401)
    assert abs(sol.value(0, s) - np.minimum(s, 0.6)).max() <= sol.error
    assert sol.policy(0.75, 0.1)[0] == pytest.approx(0.4, abs=1e-5)


def test_a_dead_end_that_only_bad_play_reaches():
    cake = problem(
        drift=lambda t, s, a: -a,
        reward=lambda t, s, a: jnp.log(a),
        feasible=lambda t, s, a: 0.1 * a <= s,
        states=fq.Box([1], [2]),
        actions=fq.Box([0.5], [4]),
    )
    sol, s = fq.solve(cake, 1e-2, method="grid", covers="value"), np.linspace(1, 2, 99)
    assert abs(sol.value(0, s) - np.log(s)).max() <= sol.error


@pytest.mark.parametrize("seed", [1, 3, 7])
def test_generated_problems_keep_the_promise(seed):
    found = jumping.outcome(seed, patience=None)
    assert found.converged, found.label
    assert found.ratio >= 1


@pytest.mark.parametrize("delta", [0.25, None])
@pytest.mark.parametrize(
    ("law", "band", "power"),
    [(stats.norm(), (0.5, 9), 0), (stats.norm(), (0.5, 0.7), 0), (stats.pareto(1.1), (0, 1e30), 1)],
    ids=["step", "band", "tail"],
)
def test_steps_and_heavy_tails_in_a_mark_are_counted(law, band, power, delta):
    low, high, slope = jnp.array([*band, power])

    def reward(t, s, a, z):
        return (low < z) * (z < high) * (1 + slope * (z - 1))

    jump = fq.Jump(1.0, lambda t, s, a, z: s, reward, marks=law)
    paid = fq.Problem(states=fq.Discrete([0, 1]), jumps=[jump], horizon=1, delta=delta)
    mean = law.mean() if power else np.ptp(law.cdf(band))
    sol = fq.solve(paid, 5e-4 * mean, method="grid", throw=False)
    assert abs(sol.value(0, 0) - mean) <= sol.error < 0.15 * mean


@pytest.mark.parametrize(("rise", "delta", "eps"), [(1.5, 0.5, 0.3), (1.8, 0.1, 1), (2.2, 0.1, 3)])
def test_a_hawkes_process_whose_rate_outgrows_the_sub_steps(rise, delta, eps):
    """Each event pays 1 and raises the rate, which is the state."""
    events = fq.Jump(lambda t, s, a: s[0], lambda t, s, a: s + rise, 1.0)
    given = {"drift": lambda t, s, a: 2 * (1 - s), "states": fq.Box([1], [5]), "horizon": 4}
    sol, k = fq.solve(problem(jumps=[events], delta=delta, **given), eps, method="grid"), 2 - rise
    assert abs(sol.value(0, 5) - 8 / k + (5 - 2 / k) * math.expm1(-4 * k) / k) <= sol.error


@pytest.mark.parametrize("eps", [0.5, 0.2])
def test_the_busy_period_of_a_queue_in_heavy_traffic(eps):
    """The far cells are much wider than a jump, and the nested grids agree by chance."""
    queue = fq.Problem(
        drift=-1.0,
        reward=1.0,
        jumps=[fq.Jump(0.9, lambda t, s, a, z: s + z, marks=stats.expon())],
        states=fq.Box([0], [5], [("absorb", "open")]),
        horizon=math.inf,
        delta=None,
    )
    sol, s = fq.solve(queue, eps), np.linspace(0, 5, 101)
    assert abs(sol.value(0, s) - 10 * s).max() <= sol.error


@pytest.mark.parametrize("delta", [None, 0.4])
def test_the_mean_count_of_uniform_draws_that_pass_one(delta):
    """Only a jump can exit, so on the face it still takes one draw."""
    draw = fq.Jump(1.0, lambda t, s, a, z: s + z, 1.0, marks=stats.uniform())
    total = fq.Box([0], [1], [("reflect", "absorb")])
    stated = fq.Problem(jumps=[draw], states=total, horizon=math.inf, delta=delta)
    sol, s = fq.solve(stated, 1e-2, method="grid"), np.linspace(0, 1, 101)
    assert abs(sol.value(0, s[:, None]) - np.exp(1 - s)).max() <= sol.error
    assert sol.simulate([1.0], 100).mean == 1


@pytest.mark.parametrize(("rate", "eps"), [(0.402, 2e-2), (0.2, 1e-2)])
def test_ruin_by_claims_of_one_size_has_a_node_where_a_claim_starts_to_ruin(rate, eps):
    """Erlang's formula, for a premium of 1."""
    claims, reserve = (
        fq.Jump(rate, lambda t, s, a: s - 1),
        fq.Box([0], [3.925], [("absorb", "open")]),
    )
    given = {"exit_value": 1.0, "states": reserve, "horizon": math.inf, "delta": None}
    sol, s = fq.solve(fq.Problem(drift=1.0, jumps=[claims], **given), eps), np.arange(3926) / 1000
    terms = (
        (s >= k) * (rate * (k - s)) ** k / math.factorial(k) * np.exp(rate * (s - k))
        for k in range(4)
    )
    assert abs(sol.value(0, s[:, None]) - 1 + (1 - rate) * sum(terms)).max() <= sol.error
