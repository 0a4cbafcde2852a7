import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from tests.helpers import problem, states

SIGMA = np.array([[0.3, 0.1, 0.0], [0.0, 0.4, 0.2]])
WAVE = problem(
    diffusion=SIGMA,
    terminal=lambda s: jnp.sin(s[0] + 2 * s[1]),
    states=fq.Box([-np.pi, -1], [np.pi, 1], ["periodic", "open"]),
    horizon=0.5,
    delta=0.2,
    discount=0.3,
    minimize=True,
)


def wave_y_and_z(t, s):
    loading, angle = np.array([1, 2]) @ SIGMA, s[..., 0] + 2 * s[..., 1]
    size = np.exp(-(0.3 + loading @ loading / 2) * (0.5 - t))
    return size * np.sin(angle), (size * np.cos(angle))[..., None] * loading


@pytest.fixture(scope="module")
def wave():
    return fq.solve(WAVE, 1e-3, method="grid")


@pytest.mark.parametrize("t", [0, 0.4, 0.5])
def test_z_with_three_noises(wave, t):
    s = states(WAVE, 200)
    np.testing.assert_allclose(wave.z(t, s), wave_y_and_z(t, s)[1], atol=3e-3)
    np.testing.assert_allclose(jax.jit(wave.z)(t, s), wave.z(t, s), atol=1e-5)


def test_z_takes_the_diffusion_of_the_best_action():
    w, best = np.linspace(0.5, 2, 31), 0.740741
    exact = 0.7 * 1.3942691 * w**0.7 * 0.3 * best
    np.testing.assert_allclose(fq.solve(fq.gallery.merton(), 1e-4).z(0, w)[:, 0], exact, rtol=5e-3)


def test_z_without_noise_is_zero():
    assert fq.solve(problem(terminal=jnp.sin), 0.1, method="grid").z(0, 0.5).tolist() == [0]


def test_y_and_z_between_decisions(wave):
    paths = wave.fbsde([3, 0.5], paths=200, substeps=4)
    y, z = wave_y_and_z(paths.times, paths.states)
    np.testing.assert_allclose(paths.y, y, atol=2e-3)
    np.testing.assert_allclose(paths.z, z[:, :-1], atol=1e-2)
    np.testing.assert_allclose(
        np.diff(paths.states[..., 1]), paths.increments @ SIGMA[1], atol=1e-5
    )


@pytest.mark.parametrize(("method", "action"), [("grid", None), ("dqn", [2.0])])
def test_the_residual_falls_as_the_root_of_the_step(method, action):
    sol = fq.solve(fq.gallery.warped_lq(), 1e-3, method=method)
    coarse, fine = (sol.fbsde(0.8, substeps=k, first_action=action) for k in (4, 16))
    start = sol.value(0, 0.8) if action is None else sol.q(0, 0.8, action)
    np.testing.assert_allclose(fine.y[:, 0], start, atol=1e-5)
    np.testing.assert_allclose(fine.y[:, -1], -(np.arcsinh(fine.states[:, -1, 0]) ** 2), atol=1e-6)
    for decisions in (1, 10):  # Equation 7 over one step, and equation 4 up to T.
        sizes = [
            np.sqrt(np.mean(x.residual[:, k * decisions] ** 2))
            for x, k in ((coarse, 4), (fine, 16))
        ]
        assert sizes[0] / sizes[1] > 1.8
        martingale = (fine.z * fine.increments)[:, : 16 * decisions].sum(axis=(1, 2))
        assert sizes[1] < martingale.std() / 10


def test_faults_are_named(wave):
    with pytest.raises(fq.DomainError, match="s0 must be one point"):
        wave.fbsde(np.zeros((3, 2)))
    with pytest.raises(fq.ProblemError, match="fewer paths"):
        wave.fbsde([0, 0], paths=10**10)
