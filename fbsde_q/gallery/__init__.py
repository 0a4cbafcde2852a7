"""Named problems. Each function returns a `Problem`, and takes the model's parameters."""

from ._problems import (
    bermudan_put,
    dividends,
    execution,
    follower,
    heston_put,
    lq,
    lqg,
    max_call,
    merton,
    pendulum,
    two_rates,
    uncertain_volatility,
    warped_lq,
)

__all__ = [
    "bermudan_put",
    "dividends",
    "execution",
    "follower",
    "heston_put",
    "lq",
    "lqg",
    "max_call",
    "merton",
    "pendulum",
    "two_rates",
    "uncertain_volatility",
    "warped_lq",
]
