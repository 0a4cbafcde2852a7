"""Where JAX computes by default. `jax.default_backend` alone would ignore `jax.default_device`."""

from typing import Any

import jax


def platform() -> str:
    """Return "cpu", "gpu" or "tpu", for the work that this thread gives no device."""
    chosen = jax.default_device.value
    return getattr(chosen, "platform", chosen) or jax.default_backend()


def default_device() -> Any:
    """Return the device that runs the work that this thread gives no device."""
    chosen = jax.default_device.value
    if isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen or jax.local_devices()[0]
