"""The error of the user's functions on a TPU, where `exp` and `log` are far from exact."""

from typing import Any

import jax
import numpy as np

from .._arrays import rounding
from .._platform import platform
from .._problem.jaxprs import primitives
from .._problem.sampler import Sampler
from .._problem.tracing import Traced
from .._survey.scales import Scales

# The errors that JAX's own tests allow a TPU, in units in the last place.
TPU_ULPS = {"exp": 116, "log": 4030}
# The primitives that are computed through `log`, and through `exp`.
_THROUGH = {
    "log": "acosh asinh atanh cbrt digamma erf_inv igamma igammac lgamma log log1p pow",
    "exp": "cosh erf erfc exp exp2 expm1 logistic sinh tanh",
}


def function_error(sampler: Sampler) -> float:
    """Estimate the error in V, as each function's relative error times V's sensitivity to it."""
    if platform() != "tpu":
        return 0.0
    model, sample, scales = sampler.model, sampler.in_box, Scales.of(sampler)
    payoffs = {x: getattr(sample, x) for x in ("terminal", "stopping", "exit_value")}
    sizes = {name: float(abs(x).max(initial=0)) for name, x in payoffs.items()}
    sizes["reward"] = scales.lifetime * float(abs(sample.reward).max())
    value = sum(sizes.values())
    # The discount factor is itself an exponential. Functions that are not in `sizes` change the
    # speed of the process.
    total = TPU_ULPS["exp"] * value * bool(np.any(sampler.rates))
    for name, function in model.functions.items():
        if isinstance(function, Traced):
            size = sizes.get(name, value * max(1, scales.lifetime * scales.speed))
            total += device_ulps(function) * size
    return rounding() * total


def device_ulps(function: Any) -> int:
    """Return the relative error that the device adds to `function`, in units in the last place.

    `function` may be any pytree that holds traced functions.
    """
    if platform() != "tpu":
        return 0
    parts = jax.tree.leaves(function, is_leaf=lambda x: isinstance(x, Traced))
    used = {name for x in parts if isinstance(x, Traced) for name in primitives(x.code.jaxpr)}
    return max(TPU_ULPS[k] * bool(used & {*x.split()}) for k, x in _THROUGH.items())
