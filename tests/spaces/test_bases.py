"""`Chebyshev` and `SparseGrid` keep the promise, and their solutions do all that a grid's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, stats

import fbsde_q as fq
from benchmarks import cases, many_states
from fbsde_q._smooth import basis_solver as solver
from fbsde_q._spaces import basis as spaces
from fbsde_q._spaces.hierarchy import Hierarchy
from tests.helpers import assert_promise, problem, states

CHEBYSHEV, SPARSE = fq.Chebyshev(), fq.SparseGrid()
both = pytest.mark.parametrize("basis", [CHEBYSHEV, SPARSE], ids=["chebyshev", "sparse"])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("basis", "name", "eps", "method"),
    [
        (CHEBYSHEV, "merton", 1e-4, "grid"),
        (CHEBYSHEV, "warped_lq-2", 3e-3, "grid"),
        (SPARSE, "warped_lq-3", 2e-2, "grid"),
        slow(fq.SparseGrid(degree=2), "uncertain_volatility", 2e-2, "grid"),
        slow(SPARSE, "warped_lq-2", 1e-2, "dqn"),
    ],
)
def test_known_answers(basis, name, eps, method):
    case = cases.named(name)
    sol = fq.solve(case.problem, eps, method=method, representation=basis)
    assert case.true_error(sol) <= sol.error <= eps


@pytest.mark.parametrize("eps", [1e-6, slow(1e-8)])
def test_chebyshev_needs_few_nodes_for_many_digits(eps, float64):
    case = cases.named("warped_lq")
    sol = fq.solve(case.problem, eps, method="grid", representation=CHEBYSHEV)
    assert case.true_error(sol) <= sol.error <= eps
    assert sol.plan.shape[0] < 500


def test_sum_factorisation_gives_the_same_solve(monkeypatch):
    given, s = fq.gallery.warped_lq(2), np.array([[0.3, -1.1], [1.17, 1.17]])
    formed = fq.solve(given, 5e-2, method="grid", representation=CHEBYSHEV)
    monkeypatch.setattr(spaces, "_MOST_FILL", 0)
    factored = fq.solve(given, 5e-2, method="grid", representation=CHEBYSHEV)
    assert factored.error == pytest.approx(formed.error, rel=1e-3)
    np.testing.assert_allclose(factored.gradient(0, s), formed.gradient(0, s), atol=1e-5)


@pytest.mark.slow
@both
def test_the_cosine_of_a_sum_of_six_states(basis):
    given, _, _, true_error = many_states.case("cosine", 6)
    sol = fq.solve(given, 1e-2, representation=basis)
    assert true_error(sol) <= sol.error <= 1e-2


def test_a_periodic_axis_gets_fourier_modes():
    heat = problem(diffusion=0.5, terminal=jnp.cos, states=fq.Box([-np.pi], [np.pi], "periodic"))
    sol = assert_promise(
        heat, lambda t, s: np.exp((t - 1) / 8) * np.cos(s), 1e-4, representation=CHEBYSHEV
    )
    assert sol.plan.shape[0] <= 8
    assert sol.value(0, 1 + 2 * np.pi) == pytest.approx(float(sol.value(0, 1)), abs=1e-6)


@both
def test_reflecting_heat(basis):
    box = fq.Box([0], [1], "reflect")
    heat = problem(diffusion=1, terminal=lambda s: jnp.cos(np.pi * s), states=box, horizon=0.1)
    assert_promise(heat, lambda t, s: 0.610498 * np.cos(np.pi * s), 1e-3, representation=basis)


@pytest.mark.parametrize("basis", [SPARSE, slow(CHEBYSHEV)], ids=["sparse", "chebyshev"])
def test_a_narrow_spike_is_met_or_refused(basis):
    def exact(t, s):
        def rate(u):
            return 0.01 * stats.norm.pdf(s, 0.337, np.sqrt(0.01**2 + 0.09 * u))

        return integrate.quad_vec(rate, 0, 1 - t)[0] * np.sqrt(2 * np.pi)

    spike = problem(
        diffusion=0.3, reward=lambda t, s, a: jnp.exp(-(((s - 0.337) / 0.01) ** 2) / 2), delta=0.5
    )
    sol = fq.solve(spike, 2e-2, method="grid", representation=basis, throw=False)
    s = np.linspace(-1, 1, 401)
    assert max(np.abs(sol.value(t, s) - exact(t, s)).max() for t in sol.times) <= sol.error
    assert sol.converged or "s=[0.3" in sol.report.cause


def test_stopping_and_no_horizon():
    put = fq.solve(fq.gallery.bermudan_put(), 2e-2, method="grid", representation=SPARSE)
    assert np.abs(put.value(0, [36, 38, 40]) - np.array([4.478, 3.25, 2.314])).max() <= put.error
    assert put.stop(0, [31, 40]).tolist() == [True, False]
    # E s^2 relaxes to 0.125 at rate 2.
    given = {"drift": lambda t, s, a: -s, "diffusion": 0.5, "reward": lambda t, s, a: s**2}
    endless = problem(**given, horizon=np.inf, discount=1)
    assert_promise(endless, lambda t, s: 0.125 + (s**2 - 0.125) / 3, 1e-3, representation=CHEBYSHEV)


def test_a_rate_that_is_the_state_at_listed_times():
    def vasicek(t, s):
        b = 1 - np.exp(t - 1)
        return np.exp(0.045 * (b - 1 + t) - 0.0025 * b**2 - b * s)

    given = {"drift": lambda t, s, a: 0.05 - s, "discount": lambda t, s, a: s[0], "delta": 0.25}
    bond = problem(**given, diffusion=0.1, terminal=1, states=fq.Box([0], [0.2]))
    sol = fq.solve(bond, 1e-4, method="grid", representation=SPARSE, times=[0.1])
    s = np.linspace(0, 0.2, 9)
    assert np.abs(sol.value(0.1, s) - vasicek(0.1, s)).max() <= sol.error <= 1e-4


@pytest.fixture(scope="module", params=[CHEBYSHEV, SPARSE], ids=["chebyshev", "sparse"])
def solved(request):
    """Warped LQ, answered by the network."""
    case = cases.named("warped_lq")
    return case, fq.solve(case.problem, 1e-3, representation=request.param)


def test_the_kernel_block_serves_a_basis(solved):
    case, sol = solved
    assert case.true_error(sol) <= sol.error <= 1e-3
    s = states(case.problem, 50)
    again = jax.jit(lambda net: fq.solve_fixed(case.problem, sol.plan, net).value(0, s))
    np.testing.assert_allclose(again(sol.network), sol.value(0, s), atol=1e-4)


def test_z_and_simulation(solved):
    case, sol = solved
    slope = np.diff(case.answer.value(0, np.array([[0.499], [0.501]])))[0] / 0.002
    assert sol.z(0, [0.5])[0] == pytest.approx(slope * 0.3 * np.sqrt(1.25), abs=2e-3)
    paths = sol.simulate([0.5], 4000, control_variate=True)
    assert abs(paths.mean - sol.value(0, [0.5])) <= sol.error + 4 * paths.stderr
    assert np.abs(sol.fbsde([0.5], paths=100, substeps=4).residual).mean() < 0.02


def test_it_is_stored_and_drawn(solved, tmp_path):
    case, sol = solved
    sol.save(tmp_path / "a.fbq")
    loaded, s = fq.load(tmp_path / "a.fbq"), states(case.problem, 50)
    np.testing.assert_array_equal(loaded.q(0.3, s, 1.0), sol.q(0.3, s, 1.0))
    np.testing.assert_allclose(jax.jit(loaded.policy)(0.3, s), sol.policy(0.3, s), atol=1e-3)
    x, y = loaded.plot.value(t=0).lines[0].get_data()
    np.testing.assert_allclose(y, sol.value(0, x), atol=1e-6)


def test_what_needs_a_grid_says_so(solved):
    case, sol = solved
    for call in (sol.plan.refined, lambda: fq.Bellman(case.problem, sol.plan).encode(jnp.vdot)):
        with pytest.raises(fq.ProblemError, match=r"Grid\(\)"):
            call()


@pytest.mark.slow
@both
def test_a_gradient_through_a_basis(basis):
    plan = fq.solve(fq.gallery.merton(), 1e-3, method="grid", representation=basis).plan
    found = jax.grad(lambda x: fq.solve_fixed(fq.gallery.merton(x), plan).value(0, [1.0]))(0.3)
    # V = exp(0.7 T (0.23 + 0.02^2 / (0.6 sigma^2))).
    assert found == pytest.approx(1.3942691 * 1.4 * -2 * 0.02**2 / (0.6 * 0.3**3), rel=0.02)


def test_a_prize_past_a_corner_is_seen():
    given = problem(
        states=fq.Box([-1] * 3, [1] * 3),
        diffusion=0.7 * np.eye(3),
        terminal=lambda s: 1e3 * jnp.maximum(s - 1.5, 0).prod() + s[0],
        delta=0.5,
    )
    sol = fq.solve(given, 3.0, method="grid", representation=SPARSE, throw=False)
    assert abs(sol.value(0, [1, 1, 1]) - 1.930233) <= sol.error


def test_a_checkpoint_keeps_every_sweep(tmp_path, monkeypatch):
    options = {"method": "grid", "representation": SPARSE, "checkpoint": tmp_path / "run"}
    first = fq.solve(fq.gallery.warped_lq(), 1e-3, **options)
    monkeypatch.setattr(solver, "sweep_with_residuals", None)
    monkeypatch.setattr(solver, "reference_gap", pytest.fail)
    again = fq.solve(fq.gallery.warped_lq(), 1e-3, **options)
    assert (again.error, again.value(0, 0.4)) == (first.error, first.value(0, 0.4))


@pytest.mark.parametrize("other", [CHEBYSHEV, SPARSE, fq.MeshFree(0)])
@pytest.mark.parametrize(
    ("given", "options", "named"),
    [
        ({"states": fq.Box([-1], [1], "absorb")}, {}, "absorb"),
        ({"feasible": lambda t, s, a: s[0] < 2}, {}, "feasible"),
        ({}, {"times": "all"}, "times='all'"),
        ({}, {"block": fq.FourierBlock()}, "FourierBlock"),
    ],
)
def test_what_is_not_supported_says_so(other, given, options, named):
    with pytest.raises(fq.ProblemError, match=f"{named}.* is not supported with .* Use Grid"):
        fq.solve(problem(**given), 0.1, representation=other, **options)


@pytest.mark.parametrize(("n", "named"), [(6, "TensorTrain"), (40, "MeshFree")])
def test_a_grid_that_cannot_fit_names_what_to_try(n, named):
    with pytest.raises(fq.ToleranceError, match=named):
        fq.solve(fq.gallery.warped_lq(n), 1e-2, max_memory=1e8)


def test_a_face_that_no_path_crosses_gets_no_padding():
    """Just below 0, the logistic equation runs off to minus infinity."""
    logistic = problem(
        drift=lambda t, s, a: 2 * s * (1 - s), terminal=lambda s: s[0], states=fq.Box([0], [1.5])
    )
    assert_promise(
        logistic, lambda t, s: s / (s + (1 - s) * np.exp(2 * t - 2)), 1e-2, representation=CHEBYSHEV
    )


def test_the_axis_of_a_price_ends_where_float32_does():
    axis = Hierarchy((50, 150), (0, np.inf), (0, 1e3), 5, wraps=False, is_log=True)
    used = sorted(k for group in axis.frame() for k in axis.groups[group].functions)
    assert np.isfinite(axis.part(used).surpluses).all()
