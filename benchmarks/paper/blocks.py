"""The blocks side by side, with tied weights, on the gallery's `warped_lq` at eps = 5e-2."""

import functools
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import fbsde_q as fq
from fbsde_q._network import kernel_block
from fbsde_q._network.training import _forward
from fbsde_q._solvers import stages

PROBLEM = fq.gallery.warped_lq()
UNSEEN = eqx.tree_at(
    lambda problem: problem.terminal,
    PROBLEM,
    jax.tree_util.Partial(lambda s: jnp.sin(2 * s) / 4 - 1.3 * jnp.arcsinh(s - 0.2) ** 2),
)
BLOCKS = {
    "Kernel": fq.KernelBlock(),
    "Kernel, no fields": fq.KernelBlock(reads=0),
    "Dense": fq.DenseBlock(),
    "Fourier": fq.FourierBlock(tied=True),
    "DeepONet": fq.DeepONetBlock(tied=True),
}


@functools.cache
def solved(name):
    return fq.solve(PROBLEM, 5e-2, block=BLOCKS[name], throw=False)


def gap(problem, plan, network):
    """The sup distance from value iteration on the same plan, or NaN if the block refuses it."""
    rng = np.random.default_rng(0)
    s, a = (rng.uniform(box.low, box.high, (4000, 1)) for box in (problem.states, problem.actions))
    try:
        solutions = [fq.solve_fixed(problem, plan, x) for x in (None, network)]
    except fq.ProblemError:
        return np.nan
    exact, learned = (sol.q(sol.times[:, None], s, a) for sol in solutions)
    return float(np.abs(exact - learned).max())


def layer_errors(figure):
    ax, shares = figure.subplots(), []
    for name in BLOCKS:
        _, errors, bounds = np.transpose(solved(name).report.layers)
        layers = 1 + np.arange(len(errors))
        (line,) = ax.semilogy(layers, errors, "o", label=name)
        ax.semilogy(layers, bounds, color=line.get_color())
        shares.append(f"{name} {(errors / bounds).max():.2f}")
    ax.set(xlabel="layer", ylabel="error (dots) and its bound (lines)")
    figure.legend(loc="outside right center")
    return "The largest error over its bound: " + ", ".join(shares)


def contributions(figure):
    """`KernelBlock` with each part of its training: the steps of its fit, and of the last."""
    parts = {"skip alone": (0, 0), "+ Bellman": (0, 150), "+ fit": (600, 0), "+ both": (600, 150)}
    lines = [" | ".join(["problem", "reads", *parts]), " | ".join(["---"] * 6)]
    ax = figure.subplots()
    for name, eps in ("warped_lq", 5e-2), ("pendulum", 0.2):
        with mock.patch.object(stages, "train", wraps=stages.train) as train:
            fq.solve(getattr(fq.gallery, name)(), eps)
        targets = train.call_args.args[1]
        for reads in 0, 3, 4:
            errors = []
            for fit, last in parts.values():
                with mock.patch.multiple(kernel_block, _ROUNDS=(fit,), _BELLMAN_STEPS=last):
                    rounds = fq.KernelBlock(reads=reads)._rounds(targets, np.random.default_rng(0))
                    errors.append(_forward(fq.DQN(next(rounds)), targets, lambda *_: None).error)
            ax.semilogy(list(parts), errors, "o-", label=f"{name}, {reads} reads")
            lines.append(" | ".join([f"`{name}`", str(reads), *(f"{x:.1e}" for x in errors)]))
    ax.set_ylabel("sup error against value iteration")
    figure.legend(loc="outside right center")
    return "\n".join(lines)


def side_by_side(figure):
    columns = "trained", "finer grid", "unseen g", "held-out", "memorising"
    lines = [" | ".join(["block", "weights", "training s", *columns]), " | ".join(["---"] * 8)]
    ax, x = figure.subplots(), np.arange(len(columns))
    for k, name in enumerate(BLOCKS):
        plan, network, report = (getattr(solved(name), x) for x in ("plan", "network", "report"))
        errors = [
            gap(PROBLEM, plan, network),
            gap(PROBLEM, plan.refined(2), network),
            gap(UNSEEN, plan, network),
            report.operator_error,
            report.memorised_error,
        ]
        ax.bar(x + (k - 2) / 6, errors, 1 / 6, label=name, log=True)
        cells = ["refused" if np.isnan(error) else f"{error:.1e}" for error in errors]
        cost = f"{report.weights:,}", f"{report.seconds['training']:.0f}"
        lines.append(" | ".join([name, *cost, *cells]))
    ax.set_xticks(x, columns)
    ax.set_ylabel("sup error against the Bellman operator")
    figure.legend(loc="outside upper center", ncols=5)
    return "\n".join(lines)
