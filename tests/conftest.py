import os

# Workers run side by side, and would only fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
