import io

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import fbsde_q as fq
from tests.helpers import problem

AWKWARD = r"$\cost$ <b>&"


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def line():
    given = problem(
        diffusion=0.3,
        reward=lambda t, s, a: a * s,
        stopping=lambda t, s: 0.3,
        states=fq.Box([-1], [1], names=AWKWARD),
        actions=fq.Discrete([-1, 1], names=AWKWARD),
        delta=0.25,
    )
    return fq.solve(given, 1e-2, method="grid")


@pytest.fixture(scope="module")
def cube():
    given = problem(
        reward=lambda t, s, a: -jnp.sum((a - s[:2] / 2) ** 2),
        terminal=lambda s: s @ jnp.array([1.0, 2, 4]),
        states=fq.Box([0, 0, 0], [1, 1, 1], names=["x", "y", "z"]),
        actions=fq.Box([0, 0], [1, 1], names=["u", "v"]),
        delta=1,
    )
    return fq.solve_fixed(given, fq.Plan.uniform(given, 4))


def test_lines_show_the_answers_on_the_given_axes(line):
    ax = plt.subplots()[1]
    assert line.plot.value([0, 0.5], ax=ax) is ax
    s, shown = ax.lines[1].get_data()
    np.testing.assert_allclose(shown, line.value(0.5, s))
    region = line.plot.stopping().collections[0].get_array()
    np.testing.assert_array_equal(region.T, line.stop(line.times[:, None], s))
    bars = [bar.get_width() for bar in line.plot.error().patches]
    assert bars == pytest.approx([*line.report.terms.values(), line.error])
    run = line.simulate(0.9, paths=5)
    np.testing.assert_array_equal(run.plot().lines[4].get_ydata(), run.states[4, :, 0])


def test_slices(cube):
    ax = cube.plot.value(along=["z", "x"], at={"y": 0.25})
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title()) == ("z", "x", "t = 0, y = 0.25")
    assert ax.collections[0].get_array()[0, -1] == pytest.approx(4.5, abs=1e-3)
    y, v = cube.plot.policy(action="v", along=1).lines[0].get_data()
    np.testing.assert_allclose(v, y / 2, atol=2e-3)
    run = cube.simulate([0.5, 1, 0], paths=1)
    np.testing.assert_allclose(run.plot("u").lines[0].get_ydata(), 0.25, atol=2e-3)
    with pytest.raises(fq.ProblemError, match="one of 'x', 'y', 'z'"):
        cube.plot(along="w")
    with pytest.raises(fq.ProblemError, match="no stopping"):
        cube.plot.stopping()


def test_names_stay_text(line):
    figure = line.plot()
    figure.savefig(io.BytesIO())  # Mathtext would fail here, on the unknown command.
    assert figure.axes[0].get_xlabel() == AWKWARD
    page = line._repr_html_()
    assert r"$\cost$ &lt;b&gt;&amp;" in page
    assert AWKWARD not in page


def test_xarray(line, cube):
    data = line.to_xarray(points=5)
    assert (data.attrs["error"], data["q"].shape) == (line.error, (4, 5, 2))
    assert data["stop"].sel({"t": 0.75, AWKWARD: [0, 1]}).values.tolist() == [True, True]
    assert data["stop"].sel({"t": 0.0, AWKWARD: [1]}).values.tolist() == [False]
    corner = cube.to_xarray([3, 2, 5]).sel(t=0, x=0.5, y=1, z=0.25)
    assert corner["value"] == pytest.approx(3.5, abs=1e-3)
    assert corner["policy"].sel(action="u") == pytest.approx(0.25, abs=2e-3)
    with pytest.raises(fq.ProblemError, match="GB"):
        cube.to_xarray(10**4)
