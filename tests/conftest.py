import gc
import os
import pathlib

# Workers run side by side, and would only fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

from fbsde_q import _compiling

LONG = set(pathlib.Path(__file__).with_name("long.txt").read_text().splitlines())


def pytest_addoption(parser):
    parser.addoption("--quick-compile", action="store_true", help="optimise programs less")


def pytest_configure(config):
    """Most tests compile for far longer than they run, so less optimising saves a fifth."""
    if config.getoption("--quick-compile"):
        quick = _compiling.FOR_ELEMENTWISE | {"xla_cpu_parallel_codegen_split_count": 1}
        _compiling._SAFE_OPTIONS |= _compiling.compiler_options(quick, jax.default_backend())


def pytest_collection_finish():
    gc.freeze()  # Each full collection would go through all the imported modules again.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        name = item.nodeid.removeprefix("tests/")
        if name in LONG or name.partition("[")[0] in LONG:
            item.add_marker(pytest.mark.slow)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True)
def _private_cache_folder(monkeypatch, tmp_path_factory):
    """Keep the command's compiled code out of the real home folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
