"""Named problems. Each function returns a `Problem`, and takes the model's parameters."""

from ._problems import execution, follower, lq, merton, pendulum, uncertain_volatility, warped_lq

__all__ = ["execution", "follower", "lq", "merton", "pendulum", "uncertain_volatility", "warped_lq"]
