import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from fbsde_q._spaces.axis import Axis
from fbsde_q._spaces.grid import TensorGrid, decode


def smooth(s):
    return jnp.sin(s[0]) * jnp.exp(s[1])


@pytest.mark.parametrize("degree", [1, 3])
@pytest.mark.parametrize("place", [jax.device_get, jax.device_put], ids=["host", "device"])
def test_order_on_uneven_and_periodic_axes(degree, place, float64):
    points, errors = np.random.default_rng(0).uniform([-9, 0], [9, 1], (5000, 2)), []
    for cells in (32, 64):
        unit = np.linspace(0, 1, cells + 1)
        circle, line = 2 * np.pi * unit + 0.3 * np.sin(2 * np.pi * unit), (unit + unit**2) / 2
        axes = place([Axis.between(circle, True, degree), Axis.between(line, False, degree)])
        located = {i: axis.locate(points[:, i]) for i, axis in enumerate(axes)}
        decoded = decode(
            TensorGrid(tuple(axes), ()).encode(Partial(smooth))[None], axes, 0, located
        )
        errors.append(np.abs(decoded - smooth(points.T)).max())
    assert np.log2(errors[0] / errors[1]) == pytest.approx(degree + 1, abs=0.2)
