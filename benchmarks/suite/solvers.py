"""Each solver takes a task and its settings, and returns two functions.

The first does the work that is timed. The second reads V(0) at the task's points from its result.
"""

import functools
import importlib.util
import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import fbsde_q as fq

from .stepping import Mesh, accurate, euler

# A peer with more entries than this in its transition matrix would not fit in memory.
_MOST_ENTRIES = 2.5e8


class TooLarge(Exception):
    pass


def uniform_plan(task, settings):
    rest = {k: v for k, v in settings.items() if not k.startswith("cells") and k != "padding"}
    cells = [v for k, v in sorted(settings.items()) if k.startswith("cells")]
    padding = math.ceil(settings["padding"] * cells[-1])
    return fq.Plan.uniform(task.problem, cells if cells[1:] else cells[0], padding=padding, **rest)


def fixed_pass(problem):
    """The plan is an argument, so that the compiler can compute nothing ahead of the clock."""
    return jax.jit(functools.partial(fq.solve_fixed, problem))


def ours(task, settings):
    run, plan = fixed_pass(task.problem), jax.device_put(uniform_plan(task, settings))
    return lambda: jax.block_until_ready(run(plan)), lambda sol: sol.value(0, task.points)


def _mesh(task, settings):
    mesh = Mesh(task, settings)
    if mesh.entries > _MOST_ENTRIES:
        raise TooLarge
    return mesh


def plain_jax(task, settings):
    mesh = _mesh(task, settings)
    odds = mesh.odds[:, None, None]

    @jax.jit
    def sweep(s, a, normals):
        def tables(t):
            ends, reward = euler(task, t, s, a, normals, settings["euler_steps"])
            return task.to_grid(jnp, ends), mesh.mean(reward)

        steady = tables(0.0) if task.steady else None

        def step(v, t):
            ends, reward = steady or tables(t)
            terms = sum(
                w * v.at[i].get(mode="promise_in_bounds") for i, w in mesh.corners(ends, odds)
            )
            return (reward + mesh.gamma * terms.sum(axis=0)).max(axis=0), None

        return jax.lax.scan(step, task.terminal(jnp, s), mesh.times, reverse=True)[0]

    inputs = mesh.inputs()
    return lambda: sweep(*inputs).block_until_ready(), mesh.at_points


def quantecon(task, settings):
    """The matrix is assembled by jitted JAX."""
    from quantecon.markov import DiscreteDP, backward_induction

    mesh = _mesh(task, settings)
    states, actions, inputs = len(mesh.states[0]), len(mesh.actions), mesh.inputs()

    @jax.jit  # Apart from `entries`, or XLA would take the step again for each corner.
    def step(t, s, a, normals):
        ends, reward = accurate(jnp, task, t, s, a, normals)
        return task.to_grid(jnp, ends), reward

    @jax.jit
    def entries(ends, reward):
        ends = [jnp.broadcast_to(y, (len(mesh.odds), actions, states)) for y in ends]
        corners = zip(*mesh.corners([y.T for y in ends], mesh.odds), strict=True)
        indices, weights = (jnp.stack(x, axis=-1).ravel() for x in corners)
        reward = mesh.mean(reward)
        return indices, weights, reward.T.ravel()

    def assemble(t):
        indices, weights, reward = map(np.asarray, entries(*step(t, *inputs)))
        starts = np.arange(0, len(indices) + 1, len(indices) // len(reward), dtype="int32")
        matrix = sparse.csr_matrix((weights.astype(float), indices, starts), (len(reward), states))
        pairs = np.divmod(np.arange(len(reward)), actions)
        return DiscreteDP(reward.astype(float), matrix, mesh.gamma, *pairs)

    def run():
        v = task.terminal(np, mesh.states)
        if task.steady:
            return backward_induction(assemble(0.0), len(mesh.times), v)[0][0]
        for t in mesh.times[::-1]:
            v = assemble(t).bellman_operator(v)
        return v

    return run, mesh.at_points


def bellgrid(task, settings):
    """It runs on a GPU if PyTorch finds one. Steps of a steady problem are computed only once."""
    import bellgrid as bg
    import torch
    from bellgrid.grids import GoldenSearch, RegularGrid
    from bellgrid.shocks import Normal
    from bellgrid.solvers import BackwardInduction

    mesh, golden, known = _mesh(task, settings), settings.get("golden", 0), {}
    names, shocks = (
        [f"{x}{i}" for i in range(k)] for x, k in (("s", len(mesh.axes)), ("z", mesh.dimensions))
    )

    def step(state, action, shock, k):
        s, a, z = (
            [_compact(x[name]) for name in keys]
            for x, keys in ((state, names), (action, "a"), (shock, shocks))
        )
        key = (
            tuple((x.shape, x.sum().item()) for x in (*s, *a, *z)),
            0 if task.steady and not golden else k,
        )
        if key not in known:
            if golden or not task.steady:
                known.clear()
            t = torch.tensor(mesh.times[k]).float()
            ends, reward = accurate(torch, task, t, task.from_grid(torch, s), a[0], z)
            known[key] = task.to_grid(torch, ends), reward
        shape = torch.broadcast_shapes(
            *(x.shape for x in (*state.values(), action["a"], *shock.values()))
        )
        ends, reward = known[key]
        return {name: y.expand(shape) for name, y in zip(names, ends, strict=True)}, reward.expand(
            shape
        )

    problem = bg.Problem(
        states=[
            bg.ContinuousState(k, (x[0], x[-1])) for k, x in zip(names, mesh.axes, strict=True)
        ],
        actions=[bg.ContinuousAction("a", bounds=tuple(mesh.actions[[0, -1]].tolist()))],
        transition=lambda state, action, shock, t: step(state, action, shock, t)[0],
        reward=lambda state, action, shock, t: step(state, action, shock, t)[1],
        shocks=[Normal(name, sigma=1.0) for name in shocks],
        horizon=range(len(mesh.times)),
        discount=mesh.gamma,
        terminal_reward=lambda state: task.terminal(
            torch, task.from_grid(torch, [state[name] for name in names])
        ),
    )
    count = len(mesh.actions)

    def run():
        known.clear()
        _, value = bg.solve(
            problem,
            state_grid={k: RegularGrid(n=len(x)) for k, x in zip(names, mesh.axes, strict=True)},
            action_grid={"a": GoldenSearch(count, golden) if golden else RegularGrid(n=count)},
            solver=BackwardInduction(n_quad=settings["quadrature"], boundary_check=False),
            dtype=torch.float32,
        )
        return value(dict(zip(names, torch.tensor(np.array(mesh.nodes)).float(), strict=True)), 0)

    return run, mesh.at_points


def _compact(x):
    """A tensor without the axes along which it only repeats."""
    return x[tuple(slice(None if stride else 1) for stride in x.stride())]


SOLVERS = {"fbsde_q": ours, "plain JAX": plain_jax, "quantecon": quantecon, "bellgrid": bellgrid}


def installed():
    optional = ("quantecon", "bellgrid")
    return [name for name in SOLVERS if name not in optional or importlib.util.find_spec(name)]
