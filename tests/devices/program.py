"""Solve on all devices, of one process or of several, and print the answers as JSON."""

import functools
import json
import sys

import jax
from jaxlib import _jax

jax.config.update("jax_num_cpu_devices", int(sys.argv[1]))
if sys.argv[3:]:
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

from tests.devices.answers import answers, on_paths

print(json.dumps((on_paths if "paths" in sys.argv else answers)(jax.devices())))
