"""The blocks side by side, with tied weights, on the gallery's `warped_lq` at eps = 5e-2."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import fbsde_q as fq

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
# The arrays through which anything learned reaches a block's output.
_OUTPUTS = {"skip", "scales", "expand", "gain", "bias"}


@functools.cache
def solved(name):
    return fq.solve(PROBLEM, 5e-2, block=BLOCKS[name], throw=False)


def untrained(network):
    """Every block starts with its outputs at zero."""
    return jax.tree.map_with_path(
        lambda path, x: 0 * x if getattr(path[-1], "name", None) in _OUTPUTS else x, network
    )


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


def side_by_side(figure):
    columns = "untrained", "trained", "finer grid", "unseen g", "held-out", "memorising"
    lines = [" | ".join(["block", "weights", "training s", *columns]), " | ".join(["---"] * 9)]
    ax, x = figure.subplots(), np.arange(len(columns))
    for k, name in enumerate(BLOCKS):
        plan, network, report = (getattr(solved(name), x) for x in ("plan", "network", "report"))
        errors = [
            gap(PROBLEM, plan, untrained(network)),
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
