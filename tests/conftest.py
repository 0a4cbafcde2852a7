import os
import pathlib

# Workers run side by side, and would only fight over the cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax
import pytest

LONG = set(pathlib.Path(__file__).with_name("long.txt").read_text().splitlines())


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
