"""A basis is the same function in JAX, as a sparse matrix and by sum factorisation."""

import jax
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._spaces.basis import applied
from fbsde_q._spaces.hierarchy import Hierarchy
from fbsde_q._spaces.selection import Selection

WEIGHTS = np.array([0.2, 0.5, 0.3])


@pytest.fixture(scope="module", params=[(1, 5), (2, None), (3, 3), (4, None)], ids=str)
def basis(request):
    """Grown at random. Its second axis is periodic, and its third is a price."""
    (n, degree), rng = request.param, np.random.default_rng(0)
    axes = [
        Hierarchy((1, 2), (1, 2), (1, 2), degree, True, False)
        if i == 1
        else Hierarchy((1, 2), (0, np.inf), (0.3, 4), degree, False, i == 2)
        for i in range(n)
    ]
    selection = Selection.first(axes, fq.Box([1] * n, [2] * n), "random")
    while selection.count(selection.blocks).sum() < 150 * n:
        selection = selection.adding(x for x in selection.candidates() if rng.random() < 0.3)
    return selection.basis()


def by_jax(basis, surpluses, feet, weights, slope=None):
    with jax.enable_x64():
        read = jax.jit(lambda basis, s, x: basis.reader(s, weights, slope) @ x)
        return np.asarray(read(basis, feet, surpluses))


@pytest.mark.parametrize(("moved", "slope"), [(slice(1), None), (slice(None), None), (slice(0), 0)])
def test_all_forms_agree(basis, moved, slope):
    rng = np.random.default_rng(1)
    feet = np.tile(rng.uniform(0.3, 3, (700, len(basis.lines))), (3, 1, 1))
    feet[..., moved] *= rng.uniform(0.9, 1.1, feet[..., moved].shape)
    surpluses = rng.normal(size=(basis.size, 2))
    wanted = by_jax(basis, surpluses, feet, WEIGHTS, slope)
    assert not basis.is_factored
    for form in (basis, basis.products)[: len(basis.lines)]:  # One state has no two halves.
        found = form.reader(feet, WEIGHTS, slope) @ surpluses
        np.testing.assert_allclose(found, wanted, atol=1e-11 * abs(wanted).max())


def test_nodes_that_move_along_one_axis(basis):
    surpluses = np.random.default_rng(2).normal(size=(basis.size, 2))
    for i in range(len(basis.lines)):
        feet = np.tile(basis.points, (3, 1, 1))
        feet[..., i] *= np.array([[0.8], [1.05], [1.3]])
        found = applied(basis.products.unidirectional(i, feet[..., i], WEIGHTS), surpluses)
        wanted = basis.reader(feet, WEIGHTS) @ surpluses
        np.testing.assert_allclose(found, wanted, atol=1e-11 * abs(wanted).max())


def test_each_point_reads_its_own_rows(basis):
    rng = np.random.default_rng(3)
    values, rows = rng.normal(size=(4, basis.size, 3)), rng.integers(4, size=(basis.size, 2))
    found = basis.decode(np.stack([basis.kept(x) for x in values]), rows, basis.points)
    np.testing.assert_allclose(found, values[rows, np.arange(basis.size)[:, None]], atol=1e-5)
    assert basis.decode(values, rows[:0], basis.points[:0]).shape == (0, 2, 3)
