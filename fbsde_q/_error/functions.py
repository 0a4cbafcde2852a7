"""The error of the user's functions on a TPU, where `exp` and `log` are far from exact."""

import jax
import numpy as np

from .._arrays import TPU_ULPS, rounding
from .._problem.jaxprs import primitives
from .._problem.sampler import Sampler
from .._problem.tracing import Traced
from .escape import Scales

# The primitives that are computed through `log`, and through `exp`.
_THROUGH = {
    "log": "acosh asinh atanh cbrt digamma erf_inv igamma igammac lgamma log log1p pow",
    "exp": "cosh erf erfc exp exp2 expm1 logistic sinh tanh",
}


def function_error(sampler: Sampler) -> float:
    """Estimate the error in V, as each function's relative error times V's sensitivity to it."""
    if jax.default_backend() != "tpu":
        return 0.0
    model, found, scales = sampler.model, sampler.in_box, Scales.of(sampler)
    payoffs = {x: getattr(found, x) for x in ("terminal", "stopping", "exit_value")}
    sizes = {name: float(abs(x).max(initial=0)) for name, x in payoffs.items()}
    sizes["reward"] = scales.lifetime * float(abs(found.reward).max())
    value = sum(sizes.values())
    # The discount factor is itself an exponential. Functions that are not in `sizes` change the
    # speed of the process.
    total = TPU_ULPS["exp"] * value * bool(np.any(sampler.rates))
    for name, function in model.functions.items():
        if isinstance(function, Traced):
            used = set(primitives(function.code.jaxpr))
            ulps = max(TPU_ULPS[k] * bool(used & {*x.split()}) for k, x in _THROUGH.items())
            total += ulps * sizes.get(name, value * max(1, scales.lifetime * scales.speed))
    return rounding() * total
