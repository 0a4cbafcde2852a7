"""`nox` runs the checks and the tests. The other sessions are benchmarks: see `nox --list`."""

import nox

nox.options.sessions = ["check"]

COLAB = ["jax==0.11.2", "numpy==2.1.3", "optax==0.2.8", "chex==0.1.90"]


@nox.session
def check(session):
    """ruff on everything, mypy on the source, the tests, and the notebook with the quick suite."""
    session.install("-e", ".[test]", "mypy", "ruff", "nbclient", "ipykernel")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("pytest", "-n", "auto", "--dist=worksteal", "-m", "not slow", *session.posargs)
    session.run("jupyter-execute", "notebooks/colab.ipynb", env={"FBSDE_Q_SOURCE": ".."})


@nox.session
@nox.parametrize(
    ("python", "pins"),
    [("3.11", ["jax==0.10.*"]), ("3.13", COLAB), ("3.13", [])],
    ids=["oldest", "colab", "newest"],
)
def matrix(session, pins):
    """All the tests and the quick suite, on three versions of JAX."""
    session.install("-e", ".[test]", *pins)
    session.run("pytest", "-n", "auto", *session.posargs)
    session.run("python", "-m", "benchmarks.suite", "--quick")


@nox.session
def suite(session):
    """Speed, against peers too. Pass `-- --quick` or `-- --gpu` for the other modes."""
    session.install("-e", "." if session.posargs else ".[peers]", "matplotlib")
    session.run("python", "-m", "benchmarks.suite", *session.posargs)


@nox.session
def accuracy(session):
    """True against reported error, on the gallery and on random problems."""
    session.install("-e", ".")
    session.run("python", "-m", "benchmarks.accuracy", *session.posargs)


@nox.session
def paper(session):
    """Measure the paper's claims, and draw docs/figures."""
    session.install("-e", ".", "matplotlib")
    session.run("python", "-m", "benchmarks.paper", *session.posargs)
