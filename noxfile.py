"""`nox` runs the checks and the tests. The other sessions are benchmarks: see `nox --list`."""

import nox

nox.options.sessions = ["check"]


@nox.session
def check(session):
    """ruff on everything, mypy on the source, and the tests."""
    session.install("-e", ".[test]", "mypy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("pytest", "-n", "auto", *session.posargs)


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
