"""What the suite ran on, and how fast its memory is."""

import importlib.metadata
import os
import pathlib
import platform
import resource
import subprocess
import sys
import timeit

import jax
import jax.numpy as jnp

_PACKAGES = "jax", "jaxlib", "numpy", "diffrax", "equinox", "optax", "quantecon", "bellgrid"


def describe():
    found = {x.name.lower(): x.version for x in importlib.metadata.distributions()}
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "processor": _first_line("grep -m1 'model name' /proc/cpuinfo").split(": ")[-1],
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "versions": {"python": platform.python_version()}
        | {name: found[name] for name in _PACKAGES if name in found},
        "commit": _first_line("git describe --always --dirty"),
        "bandwidth": bandwidth(),
    }


def bandwidth():
    """Bytes a second, read and written, of y <- y + x on arrays far larger than any cache."""
    x, y = (jnp.full(2**25 if jax.default_backend() == "cpu" else 2**28, k) for k in (1.0, 2.0))
    add = jax.jit(jnp.add, donate_argnums=0)

    def run():
        nonlocal y
        y = add(y, x).block_until_ready()

    return 3 * x.nbytes / min(timeit.repeat(run, number=1, repeat=10))


def peak_bytes():
    """Since the process began: of the accelerator if there is one, or else of the process."""
    stats, host = jax.devices()[0].memory_stats(), resource.getrusage(resource.RUSAGE_SELF)
    unit = 1 if sys.platform == "darwin" else 1024
    return stats["peak_bytes_in_use"] if stats else host.ru_maxrss * unit


def _first_line(command):
    here = pathlib.Path(__file__).parent
    output = subprocess.run(command, shell=True, cwd=here, capture_output=True, text=True).stdout
    return output.strip() or "unknown"
