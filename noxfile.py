"""`nox` runs the checks and the tests. `nox -s accuracy` runs the long accuracy benchmark."""

import nox

nox.options.sessions = ["check"]


@nox.session
def check(session):
    session.install("-e", ".[test]", "mypy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("pytest", "-n", "auto", *session.posargs)


@nox.session
def accuracy(session):
    session.install("-e", ".")
    session.run("python", "-m", "benchmarks.accuracy", *session.posargs)
