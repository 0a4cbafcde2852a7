"""The claims about the operator and the decoder. Each function draws one, and sums it up."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import fbsde_q as fq
from fbsde_q import theory

from .. import cases

DECODERS = ("linear", "cubic")


def ring(discount=1.0):
    """A problem on a circle, which no path leaves, so that Assumption 2.1 holds as written."""
    return fq.Problem(
        drift=lambda t, s, a: a + jnp.sin(s),
        diffusion=0.5,
        reward=lambda t, s, a: jnp.cos(s) - a**2 / 4,
        terminal=lambda s: jnp.abs(jnp.sin(s)),
        states=fq.Box([-np.pi], [np.pi], "periodic"),
        actions=fq.Box([-1], [1]),
        horizon=8.0,
        delta=0.25,
        discount=discount,
    )


def contraction(figure):
    ax, rng, rates, worst = figure.subplots(), np.random.default_rng(0), np.linspace(0, 4, 9), {}
    factors = np.array([theory.contraction(ring(rate)) for rate in rates])
    for decoder, marker in zip(DECODERS, "ox", strict=True):
        ratios = []
        for problem in map(ring, rates):
            bellman = fq.Bellman(problem, fq.Plan.uniform(problem, 64, decoder=decoder))
            # From rough differences to nearly constant ones, which attain the bound.
            first, rough = rng.normal(size=(2, 24, *bellman.shape))
            gaps = [
                share * x + 1 - share
                for x, share in zip(rough, np.geomspace(1e-4, 1, 24), strict=True)
            ]
            ratios.append(
                [
                    np.abs(bellman(q + gap) - bellman(q)).max() / np.abs(gap).max()
                    for q, gap in zip(first, gaps, strict=True)
                ]
            )
        ax.plot(rates.repeat(24), np.ravel(ratios), marker, alpha=0.4, label=f"{decoder} decoder")
        worst[decoder] = (np.max(ratios, axis=1) / factors).max()
    ax.plot(rates, factors, "k", label=r"$e^{-\lambda\delta}$")
    ax.set(xlabel=r"discount rate $\lambda$", ylabel=r"$\|BQ - BQ'\| \,/\, \|Q - Q'\|$")
    ax.legend()
    return "The largest ratio over the factor: " + ", ".join(
        f"{k} {v:.4f}" for k, v in worst.items()
    )


def lipschitz(figure):
    ax, problem = figure.subplots(), ring()
    plan = fq.Plan.uniform(problem, 256)
    iterates = np.array([*fq.Bellman(problem, plan).iterates(32)])[1:]
    steps = {"t": plan.times, "s": plan.nodes[0], "a": plan.action_nodes[:, 0]}
    k, found = np.arange(1, 33), {}
    for axis, (name, x) in enumerate(steps.items(), 1):
        found[name] = np.abs(np.diff(iterates, axis=axis)).max(axis=(1, 2, 3)) / (x[1] - x[0])
        ax.semilogy(k, found[name], ".-", label=f"measured in {name}")
    bounds = theory.lipschitz_iterates(problem, theory.constants(problem))[1:]
    ax.semilogy(k, bounds, "k", label="Appendix A")
    ax.set(xlabel="iterate k", ylabel="Lipschitz constant", ylim=(0.1, 1e3))
    ax.legend()
    largest = ", ".join(f"{x.max():.2f} in {name}" for name, x in found.items())
    return f"The largest constants are {largest}. The a-priori bound reaches {bounds[-1]:.1e}."


def depth(figure):
    ax, problem, eps = figure.subplots(), ring(), 1e-2
    sol = fq.solve(problem, eps / 2)
    exact = np.array([*fq.Bellman(problem, sol.plan).iterates(32)])
    learned = np.array([*sol.network.layers(problem, sol.plan)])
    errors = [np.abs(q - exact[-1]).max(axis=(1, 2, 3)) for q in (exact, learned)]
    size, k = theory.value_bound(problem, theory.constants(problem)), np.arange(33)
    layers = theory.depth(problem, eps, size)
    ax.semilogy(
        k, size * theory.contraction(problem) ** k, "k", label=r"$M_Q e^{-\lambda\delta L}$"
    )
    ax.semilogy(k[:-1], errors[0][:-1], "o", label="value iteration")
    ax.semilogy(k, errors[1], "x", label="network")
    ax.axvline(layers, color="grey", linestyle=":", label=f"Appendix C's L for eps = {eps:g}")
    ax.set(xlabel="depth L", ylabel="sup error against the fixed point")
    ax.legend()
    return (
        f"At Appendix C's depth of {layers} the network is {errors[1][layers]:.1e} from the fixed "
        f"point, where {eps / 2:g} is allowed. At T / delta = 32 it is {errors[1][-1]:.1e}."
    )


def interpolation(figure):
    ax, slopes = figure.subplots(), []
    for n, decoder in itertools.product((1, 2), DECODERS):
        case, sizes, errors = cases.lq(n, warped=True), [], []
        box, action = case.problem.states, np.array([-4.0])
        s = np.random.default_rng(0).uniform(box.low, box.high, (20_000, n))

        def exact(s, case=case, action=action):
            return case.answer.q(0, s, np.tile(action, (len(s), 1)))

        for cells in (8, 16, 32, 64, 128):
            with jax.enable_x64():
                plan = fq.Plan.uniform(case.problem, cells, actions=4, decoder=decoder)
                nodes = np.stack(np.meshgrid(*plan.nodes, indexing="ij"), -1).reshape(-1, n)
                bellman = fq.Bellman(case.problem, plan)
                table = np.broadcast_to(exact(nodes).reshape(*plan.shape, 1), bellman.shape)
                errors.append(
                    np.abs(np.asarray(bellman.decode(table)(0, s, action)) - exact(s)).max()
                )
            sizes.append(cells**n)
        slope = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
        slopes.append(f"{decoder}, n = {n}: slope {slope:.2f}")
        ax.loglog(sizes, errors, "o-", label=slopes[-1])
    ax.set(xlabel="cells in the states, M", ylabel=r"sup $|Q^* - D_M E_M Q^*|$")
    ax.legend()
    return "; ".join(slopes)
