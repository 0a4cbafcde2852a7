import functools
import json
import math
import os
import pathlib
import socket
import subprocess
import sys

import jax
import pytest

import fbsde_q as fq
from tests.devices.answers import answers
from tests.helpers import problem


def run(*commands):
    """Each command in a process of its own, all at once."""
    settings = {"cwd": pathlib.Path(__file__).parents[2], "stdout": subprocess.PIPE}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.devices.program", *command],
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
            **settings,
        )
        for command in commands
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [json.loads(line) for text in outputs for line in text.splitlines() if line[:1] == b"{"]


@functools.cache
def on_one_device():
    return answers(None)


def assert_the_one_device_answer(found, devices):
    wanted = on_one_device()
    assert found["share"] == 1 / devices
    assert found["fixed"] == pytest.approx(wanted["fixed"], abs=1e-5)
    assert found["solved"] == pytest.approx(wanted["solved"], abs=1e-5)
    assert found["error"] == pytest.approx(wanted["error"], rel=0.05)


def test_four_devices():
    (found,) = run(["4"])
    assert_the_one_device_answer(found, 4)


def test_devices_share_the_paths():
    (found,) = run(["4", "paths"])
    assert found["shares"] == [1 / 4]
    assert abs(found["value"] - math.exp(-1 / 2)) <= found["error"] <= 0.02


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = run(["1", address, "0"], ["1", address, "1"])
    assert first == second
    assert_the_one_device_answer(first, 2)


@pytest.mark.parametrize("devices", ["gpu", [], 0, 10**6, "twice"])
def test_faulty_devices(devices):
    with pytest.raises(fq.ProblemError, match="devices must be"):
        fq.solve(problem(), 0.1, devices=jax.devices()[:1] * 2 if devices == "twice" else devices)
