"""`nox` runs the checks and builds the manual. For the other sessions, see `nox --list`."""

import pathlib
import re
import shutil

import nox

nox.options.sessions = ["check", "docs"]

PYTEST = "pytest", "-n", "auto", "--dist=worksteal"
# Most installed modules are never imported, so each is compiled on its first import instead.
LAZY_BYTECODE = {"PIP_COMPILE": "0", "PYTHONDONTWRITEBYTECODE": ""}
NEEDED = nox.project.load_toml("pyproject.toml")["project"]["dependencies"]
VERSIONS = {
    "oldest": ("3.11", [x.replace(">=", "==") for x in NEEDED]),
    "colab": ("3.13", ["jax==0.11.2", "numpy==2.1.3", "optax==0.2.8", "chex==0.1.90"]),
    "newest": ("3.13", []),
}


@nox.session
def check(session):
    """ruff on everything, mypy on the source, and the quick tests."""
    session.env.update(LAZY_BYTECODE)
    session.install("-e", ".[test]", "mypy", "ruff")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run(*PYTEST, "-m", "not slow", "--quick-compile", *session.posargs)


@nox.session
def long(session):
    """The tests that `check` leaves out, and the notebook with the quick suite."""
    session.install("-e", ".[test]", "nbclient", "ipykernel")
    session.run(*PYTEST, "-m", "slow", *session.posargs)
    session.run("jupyter-execute", "notebooks/colab.ipynb", env={"FBSDE_Q_SOURCE": ".."})


@nox.session(venv_backend="none")
def docs(session):
    """Run the README's install command in a clean copy, and there build the site, to build/docs."""
    copy, site = pathlib.Path(".nox/docs").resolve(), pathlib.Path("build/docs").resolve()
    shutil.rmtree(copy, ignore_errors=True)
    shutil.copytree(".", copy, ignore=shutil.ignore_patterns(".*", "build"))
    session.chdir(copy)
    session.env.update(LAZY_BYTECODE)
    session.run("sh", "-ec", re.findall(r"```sh\n(.*)", (copy / "README.md").read_text())[0])
    session.run(".venv/bin/pip", "install", "-q", "sphinx", "myst-parser", "furo")
    session.run(".venv/bin/sphinx-build", "-q", "--fail-on-warning", "docs", str(site))


@nox.session
@nox.parametrize(("python", "pins"), VERSIONS.values(), ids=list(VERSIONS))
def matrix(session, pins):
    """All the tests and the quick suite, on three versions of JAX."""
    session.install("-e", ".[test]", *pins)
    session.run("pytest", "-n", "auto", *session.posargs)
    session.run("python", "-m", "benchmarks.suite", "--quick")


@nox.session
def exchange(session):
    """Send saved solutions from each of those versions to the others, and back."""
    pythons = []
    for name, (version, pins) in VERSIONS.items():
        folder = pathlib.Path(session.create_tmp(), name).resolve()
        session.run(f"python{version}", "-m", "venv", folder, external=True)
        pythons.append(python := str(folder / "bin" / "python"))
        session.run(python, "-m", "pip", "install", "-q", "-e", ".[test]", *pins, external=True)
    for k, python in enumerate(pythons[:-1]):
        test, others = "tests/files/test_portability.py", " ".join(pythons[k + 1 :])
        command = python, "-m", "pytest", test, "-k", "installation"
        session.run(*command, env={"FBSDE_Q_PYTHONS": others}, external=True)


@nox.session
def fuzz(session):
    """Odd problem statements, each of which must end in a solution or a named cause."""
    session.install("-e", ".")
    session.run("python", "-m", "benchmarks.fuzz", *session.posargs)


@nox.session
def suite(session):
    """Speed, against peers too. Pass `-- --help` for the other modes."""
    session.install("-e", ".[peers]" if {*session.posargs} <= {"--models"} else ".", "matplotlib")
    session.run("python", "-m", "benchmarks.suite", *session.posargs)


@nox.session
def accuracy(session):
    """True against reported error, on the gallery and on random problems."""
    session.install("-e", ".")
    session.run("python", "-m", "benchmarks.accuracy", *session.posargs)
    if not session.posargs:
        session.run("python", "-m", "benchmarks.generated")
        session.run("python", "-m", "benchmarks.jumping", "0", "270")
        session.run("python", "-m", "benchmarks.rescaled")


@nox.session
def paper(session):
    """Measure the paper's claims, and draw docs/figures."""
    session.install("-e", ".", "matplotlib")
    session.run("python", "-m", "benchmarks.paper", *session.posargs)
