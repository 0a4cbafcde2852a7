"""The problems whose solutions are kept in the `format_*` folders, and what is asked of each."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import fbsde_q as fq
from tests.helpers import problem, states

COMMON = {
    "drift": lambda t, s, a: a - s,
    "diffusion": lambda t, s, a: 0.3 + 0.1 * jnp.sin(s),
    "reward": lambda t, s, a: s**2 + a**2,
    "terminal": lambda s: jnp.cos(s),
    "actions": fq.Discrete([-0.5, 0.5]),
    "delta": 0.5,
    "minimize": True,
}
BOXED = COMMON | {"actions": fq.Box([-1], [1], names="push")}
CLOSED = COMMON | {"states": fq.Box([-1], [1], "reflect")}
PLANE = {
    "drift": lambda t, s, a: jnp.array([s[1] + a[0], a[1] - s[1]]),
    "diffusion": lambda t, s, a: jnp.array([[0.0], [0.3]]),
    "reward": lambda t, s, a: jnp.cos(s[0]) - a @ a,
    "states": fq.Box([-math.pi, -1], [math.pi, 1], ["periodic", "open"], names=["x", "v"]),
    "actions": fq.Box([-0.2, -0.2], [0.2, 0.2]),
    "delta": 0.5,
}
PRICE = {
    "drift": lambda t, s, a: 0.05 * s,
    "diffusion": lambda t, s, a: 0.2 * s,
    "terminal": jnp.sqrt,
    "states": fq.Box([1], [2]),
    "delta": 0.5,
}
PROBLEMS = {
    "network": COMMON | {"states": fq.Box([-1], [1], [("absorb", "reflect")], names="x")},
    "continuous": BOXED | {"delta": None},
    "chebyshev": COMMON,
    "sparse": COMMON | {"stopping": 1.3},
    "mesh-free": COMMON,
    **dict.fromkeys(("dense", "fourier", "deeponet"), CLOSED),
    **dict.fromkeys(("kernel-untied", "dense-untied", "fourier-untied", "deeponet-untied"), CLOSED),
    **dict.fromkeys(("all-times", "listed-times", "linear", "fixed", "missed", "float64"), BOXED),
    "plane": PLANE,
    "programs": COMMON
    | {
        "terminal": lambda s: jnp.interp(s, np.array([-3, 0.2, 3]), np.array([1, 0.5, 2])),
        "stopping": lambda t, s: jax.lax.cond(t > 0.2, jax.nn.softplus, jnp.cosh, s.at[0].add(1)),
    },
    "jumps": {
        "states": [fq.Box([0], [1], [("constrain", "reflect")]), fq.Discrete([1, 2], names="mode")],
        "actions": [fq.Box([-1], [1]), fq.Discrete([0, 1])],
        "drift": lambda t, s, a: a[0],
        "reward": lambda t, s, a: s[0] * s[1] + a[1] * (s[0] - 0.4) - a[0] ** 2,
        "domain": lambda s: 3 - s[0] - s[1] / 2,
        "jumps": [
            fq.Switching("mode", [[-1, 1], [2, -2]]),
            fq.Jump(1, lambda t, s, a, z: s.at[0].multiply(z), marks=stats.uniform()),
            fq.Event(0.6, lambda t, s: s, lambda t, s: s[0]),
        ],
        "interventions": [fq.Impulse(lambda t, s: s.at[1].set(2), -0.2), fq.Push(1, -2)],
        "delta": None,
    },
    "stationary": BOXED | {"horizon": math.inf, "discount": 0.5},
    "constrained": BOXED
    | {
        "stopping": lambda t, s: 1.1 - s * t,
        "feasible": lambda t, s, a: a[0] <= s[0] ** 2,
        "discount": lambda t, s, a: 0.1 + a**2,
    },
    "extrapolated": PRICE
    | {
        "diffusion": lambda t, s, a: a * s,
        "terminal": lambda s: jnp.sin(4 * s),
        "actions": fq.Discrete([0.1, 0.3]),
        "delta": None,
    },
    "chebyshev-plane": PLANE | {"actions": fq.Discrete([[0.0, 0.1], [0.2, 0.0]])},
    "sparse-price": PRICE,
    "train": PLANE | {"actions": fq.Discrete([[0.0, 0.1], [0.2, 0.0]])},
    "mesh-free-volatility": PRICE
    | {"diffusion": lambda t, s, a: a * s, "actions": fq.Discrete([0.1, 0.3])},
    "mesh-free-plane": PLANE | {"stopping": 0.2, "delta": None},
    "callback": COMMON
    | {"reward": lambda t, s, a: jax.pure_callback(np.square, s, s, vmap_method="expand_dims")},
}


def given(name):
    return problem(**PROBLEMS[name])


def answers(sol, name):
    """All that a user can read from a solution."""
    asked = given(name)
    s, actions = asked.states._snapped(states(asked, 5)), asked.actions
    a = actions.low if isinstance(actions, fq.Box) else actions.values[0]
    t = np.array([0, 0.3 if name.endswith("times") else sol.times[-1]])[:, None]
    numbers = {
        "q": sol.q(t, s, a),
        **{query: getattr(sol, query)(t, s) for query in ("value", "policy", "stop", "z")},
        "times": sol.plan.times,
        "node sums": [np.sum(x) for x in (*sol.plan.nodes, sol.plan.action_nodes)],
        "steps": [sol.plan.substeps, sol.plan.flow_steps, sol.plan.quadrature],
    }
    if not name.startswith(("mesh-free", "train")):
        numbers["again"] = fq.solve_fixed(asked, sol.plan, sol.network).value(t, s)
    report = sol.report and {
        field: getattr(sol.report, field)
        for field in (
            *("method", "eps", "terms", "where", "seconds", "cause", "weights", "layers", "order"),
            *("operator_error", "memorised_error", "extrapolated", "scope", "simulated", "bounds"),
        )
    }
    history = sol.report and [(repr(x.plan), x.error, x.terms) for x in sol.report.history]
    return {
        "numbers": {k: np.ravel(x).astype(float).round(6).tolist() for k, x in numbers.items()},
        "facts": [repr(sol), sol.network and sol.network.tied, report, history],
    }
