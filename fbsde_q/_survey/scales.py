"""The typical sizes in a problem, against which its features are judged."""

from typing import NamedTuple

import numpy as np

from .._problem.sampler import Sampler


class Scales(NamedTuple):
    """The typical sizes of the value and of the time scales, in the box."""

    value: float
    lifetime: float
    speed: float  # The rate at which the process crosses the box.
    rate: float  # The least discount rate, or 0.
    horizon: float

    @property
    def travel(self) -> float:
        """About how many widths of the box the process covers while it matters."""
        return self.speed * self.lifetime

    @staticmethod
    def of(sampler: Sampler) -> "Scales":
        sample, box, horizon = sampler.in_box, sampler.problem.states, sampler.problem.horizon
        width, count = (box.high - box.low)[:, None], slice(256)
        variance = (sample.diffusion[..., count].astype(float) ** 2).sum(axis=1)
        shares = np.minimum(abs(sample.jump_move[..., count]) / width, 1)
        jumping = (sample.jump_rate[:, None, count] * shares).sum(axis=0)
        speeds = abs(sample.drift[:, count]) / width + variance / width**2 + jumping
        speed = float(np.median(speeds.max(axis=0)))
        rates = sample.discount[:, count].sum(axis=0) + float(sampler.model.discount)
        usual = max(float(np.median(rates)), 0)
        lifetime = min(
            horizon, 1 / usual if usual else horizon if horizon < np.inf else 1 / (speed or 1)
        )
        payoffs = np.vstack([sample.terminal, sample.stopping, sample.exit_value])
        rewards = abs(sample.reward[count]) + abs(sample.jump_rate * sample.jump_reward)[
            :, count
        ].sum(0)
        fees = np.median(abs(sample.intervention_reward[:, count]).max(axis=0, initial=0))
        value = float(abs(payoffs).max() + lifetime * np.median(rewards) + fees)
        return Scales(
            value or 1.0, lifetime, speed or 1 / lifetime, max(float(rates.min()), 0), horizon
        )
