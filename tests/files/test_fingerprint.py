"""A fingerprint allows for the errors of the device that took it, and for little more."""

import jax
import jax.numpy as jnp
import pytest

import fbsde_q as fq
from fbsde_q._io import fingerprint
from fbsde_q._problem.model import model_of
from tests.helpers import problem


def taken(backend, payoff, factor=1.0):
    given = problem(terminal=lambda s: factor * payoff(2 + s * s))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: backend)
        return fingerprint.of_problem(given, model_of(given))


@pytest.mark.parametrize("reader", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("payoff", "rough", "other"), [(jnp.log, 1 + 4030 * 2.0**-23, 1.005), (jnp.square, 1, 1.0001)]
)
def test_a_tpu_s_file_is_of_one_problem(reader, payoff, rough, other):
    stored = taken("tpu", payoff, float(rough))
    fingerprint.check(stored, taken(reader, payoff), "It is of")
    with pytest.raises(fq.StorageError, match="differs in: terminal"):
        fingerprint.check(stored, taken(reader, payoff, other), "It is of")


def test_so_is_one_from_the_first_release():
    stored = taken("tpu", jnp.log, 1.0004) | {"rounding": 4030 * 2.0**-23}
    del stored["device errors"]
    fingerprint.check(stored, taken("cpu", jnp.log), "It is of")
    with pytest.raises(fq.StorageError, match="differs in: terminal"):
        fingerprint.check(stored, taken("cpu", jnp.log, 1.005), "It is of")
