"""Appendix E: two Bellman iterations of a walk on [0, 1], and its Figure 1."""

import jax
import jax.numpy as jnp
import numpy as np

import fbsde_q as fq

STEPS = {"left": -0.1, "right": 0.1}


def operator():
    return fq.Bellman.of_transition(
        lambda s, a: jnp.clip(s + a, 0, 1),
        lambda s, a: -((s - 0.5) ** 2),
        gamma=0.9,
        states=fq.Box([0], [1]),
        actions=fq.Discrete(list(STEPS.values())),
    )


def figure_1(figure):
    with jax.enable_x64():
        bellman = operator()
        s, iterates = bellman.plan.nodes[0], [np.asarray(q) for q in bellman.iterates(2)]
    for k, (ax, q) in enumerate(zip(figure.subplots(3, sharex=True), iterates, strict=True)):
        for line, name, style in zip(q.T, STEPS, ("-", "--"), strict=True):
            ax.plot(s, line, style, label=f"move {name}")
        ax.set(ylabel=f"$Q^{{({k})}}$", ylim=(-0.5, 0.05))
    ax.set_xlabel("s")
    ax.legend()
    moved = np.clip(s[:, None] + np.array([*STEPS.values()]), 0, 1)
    exact = -((s[:, None] - 0.5) ** 2) - 0.9 * (moved - 0.5) ** 2
    return f"Iterate 2 differs from its closed form by {np.abs(iterates[2] - exact).max():.1e}."
