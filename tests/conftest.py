import gc
import os
import pathlib

# Workers run side by side, and would only fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _room_for_compiled_code():
    """Each kernel maps memory. Linux allows a process 65,530 maps, and past that XLA crashes."""
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()
