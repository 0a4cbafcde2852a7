import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from benchmarks import cases
from fbsde_q._network import backups, kernel_block, targets
from tests.helpers import states

PENDULUM = fq.gallery.pendulum()


@pytest.fixture(scope="module")
def trained():
    return fq.solve(PENDULUM, 0.2)


def gap(problem, plan, network):
    s = states(problem)
    exact, learned = (fq.solve_fixed(problem, plan, net).value(0, s) for net in (None, network))
    return np.abs(exact - learned).max()


@pytest.mark.parametrize("name", ["warped_lq", "uncertain_volatility", "random-120"])
def test_the_promise(name):
    case = cases.named(name)
    sol = fq.solve(case.problem, case.tight_eps)
    assert case.true_error(sol) <= sol.error <= case.tight_eps
    assert sol.report.terms["network"] > 0


def test_answers_come_from_the_forward_pass():
    merton, s = fq.gallery.merton(), np.linspace(0.5, 2, 9)
    sol = fq.solve(merton, 0.1, block=fq.KernelBlock(reads=0, width=3))
    forward, exact = (fq.solve_fixed(merton, sol.plan, n).value(0, s) for n in (sol.network, None))
    assert np.abs(sol.value(0, s) - forward).max() < 1e-5 < np.abs(exact - forward).max() / 10


def test_it_transfers_to_a_finer_grid_and_another_terminal_reward(trained):
    assert trained.network.weights < 50_000
    other = eqx.tree_at(
        lambda p: p.terminal,
        PENDULUM,
        jax.tree_util.Partial(lambda s: jnp.sin(2 * s[0]) - abs(s[1])),
    )
    assert gap(other, trained.plan.refined(2), trained.network) < 1e-3


def test_training_helps(trained):
    kernel = trained.network._block.integrator
    untrained = dataclasses.replace(kernel, mlps=jax.tree.map(np.zeros_like, kernel.mlps))
    untrained = eqx.tree_at(lambda n: n._block.integrator, trained.network, untrained)
    assert gap(PENDULUM, trained.plan, untrained) > 2 * gap(PENDULUM, trained.plan, trained.network)


def test_the_last_stage_trains_on_bellman_targets(monkeypatch):
    losses, fitted = [], targets.Targets.fitted

    def is_relevant(self, residuals, weights, data, *rest, **options):
        found = fitted(self, residuals, weights, data, *rest, **options)
        losses.append((residuals, *(np.std(residuals(x, data)) for x in (weights, found))))
        return found

    monkeypatch.setattr(targets.Targets, "fitted", is_relevant)
    monkeypatch.setattr(kernel_block, "_ROUNDS", (3,))  # A long first fit would leave it little.
    fq.solve(fq.gallery.merton(), 0.1, block=fq.KernelBlock(reads=0, width=3), throw=False)
    residuals, before, after = losses[-1]
    assert residuals is backups.bellman_residuals
    assert after < 0.5 * before


def test_the_loss_has_one_shape_for_every_grid_and_number_of_steps(monkeypatch):
    """So the training compiles once."""
    found, shapes, rounds = [], [], fq.KernelBlock._rounds
    monkeypatch.setattr(fq.KernelBlock, "_rounds", lambda *x: found.append(x[1]) or rounds(*x))
    for eps in 0.3, 3e-4:
        fq.solve(fq.gallery.warped_lq(), eps)
    assert found[0].scheme.mesh.shape != found[-1].scheme.mesh.shape

    def recorded(self, residuals, weights, data, steps, is_brief):
        shapes.append(jax.tree.map(np.shape, (weights, data)))
        return weights

    monkeypatch.setattr(targets.Targets, "fitted", recorded)
    for given, substeps, flow_steps in (found[0], 1, 1), (found[-1], 3, 2), (found[-1], 5, 7):
        scheme = given.scheme.with_steps(substeps=substeps, flow_steps=flow_steps)
        given = dataclasses.replace(given, scheme=scheme)
        next(rounds(fq.KernelBlock(), given, np.random.default_rng(0)))
    assert shapes == [shapes[0]] * 3


def test_the_same_key_gives_the_same_result():
    keys = jax.random.key(1), jax.random.PRNGKey(1), 2
    first, again, other = (fq.solve(fq.gallery.lq(), 1e-2, key=key) for key in keys)
    assert eqx.tree_equal(first.network, again.network)
    assert np.array_equal(first.value(0, [[0.3], [0.9]]), again.value(0, [[0.3], [0.9]]))
    assert not eqx.tree_equal(first.network, other.network)


def test_a_block_too_small_says_so():
    with pytest.raises(fq.ToleranceError, match="network stays") as caught:
        fq.solve(fq.gallery.lq(), 1e-3, block=fq.KernelBlock(reads=0, width=1))
    assert caught.value.solution.network is not None


def test_other_sde_are_refused(trained):
    still = fq.Problem(states=PENDULUM.states, actions=PENDULUM.actions, horizon=2, delta=0.1)
    with pytest.raises(fq.ProblemError, match="trained on other dynamics"):
        fq.solve_fixed(still, trained.plan, trained.network)
