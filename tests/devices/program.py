"""Run on all devices, of one process or of several, and on one. Print the differences as JSON."""

import functools
import json
import sys

import jax
from jaxlib import _jax

jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
if sys.argv[2:]:
    address, process = sys.argv[2:]
    # Gloo would listen on the machine's own address, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )

import jax.numpy as jnp
import numpy as np

import fbsde_q as fq


def swing(noise=0.4):
    return fq.Problem(
        drift=lambda t, s, a: jnp.array([s[1], a[0] - jnp.sin(s[0] + t)]),
        diffusion=lambda t, s, a: jnp.array([[0.0], [noise + 0.1 * jnp.cos(s[0])]]),
        reward=lambda t, s, a: jnp.cos(s[0]) - a[0] ** 2,
        terminal=lambda s: jnp.sin(s[0] + s[1]),
        states=fq.Box([-np.pi, -1], [np.pi, 1], ["periodic", "open"]),
        actions=fq.Box([-1], [1]),
        horizon=0.3,
        delta=0.1,
    )


def gap(given, first, second):
    box = given.states
    s = np.random.default_rng(0).uniform(box.low, box.high, (500, box.dim))
    return float(np.abs(np.asarray(first.value(0, s)) - np.asarray(second.value(0, s))).max())


lq, plan = fq.gallery.warped_lq(), fq.Plan.uniform(swing(), [30, 10], padding=4, quadrature=3)
fixed = [fq.solve_fixed(swing(), plan, devices=x) for x in (jax.devices(), None)]
solved = [fq.solve(lq, 1e-2, devices=x) for x in (jax.devices(), None)]
table = fixed[0]._table.values
found = {
    "devices": jax.device_count(),
    "fixed": gap(swing(), *fixed),
    "share": table.addressable_shards[0].data.size / table.size,
    "solved": gap(lq, *solved),
    "errors": [sol.error for sol in solved],
}
print(json.dumps(found))
