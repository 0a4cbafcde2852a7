"""What a solve did, and where its error comes from."""

import dataclasses

from .._accuracy.level import Level
from .._accuracy.refinement import Attempt
from .._network.dqn import Fit


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary.

    Attributes:
        method: where the answers come from. It is `"grid"` if the solve stopped before training.
        terms: the error by source. They add up to `error`.
        where: the time, state and action at which the estimated error is largest.
        history: each level of refinement, with its `plan`, `error`, `terms` and `seconds`.
        seconds: the time spent on `"targets"` and on `"training"`, compilation included.
        cause: why eps was not reached, or None.
    """

    method: str
    eps: float
    terms: dict[str, float]
    where: str
    history: tuple[Attempt, ...]
    seconds: dict[str, float]
    weights: int
    cause: str | None

    @staticmethod
    def of(
        eps: float,
        level: Level,
        history: list[Attempt],
        fit: Fit | None,
        elapsed: float,
        cause: str | None,
    ) -> "Report":
        terms, seconds = level.named_terms, {"targets": elapsed}
        if fit is None:
            return Report("grid", eps, terms, level.where, tuple(history), seconds, 0, cause)
        terms["network"] = fit.error
        seconds = {"targets": history[-1].ended, "training": elapsed - history[-1].ended}
        weights = fit.network.weights
        return Report("dqn", eps, terms, level.where, tuple(history), seconds, weights, cause)

    @property
    def error(self) -> float:
        return sum(self.terms.values())

    def __repr__(self) -> str:
        verdict = "converged" if self.cause is None else "NOT converged"
        weights = f", {self.weights:,} weights" if self.weights else ""
        seconds = ", ".join(f"{name} {value:.1f} s" for name, value in self.seconds.items())
        return "\n".join(
            [
                f"{verdict}: error {self.error:.2e}, eps {self.eps:.2e} ({self.method}{weights})",
                *filter(None, [self.cause]),
                f"largest at {self.where}",
                f"time: {seconds}",
                "",
                "error by source",
                *(f"  {name:<12}{value:.1e}" for name, value in self.terms.items()),
                "",
                "level  error    seconds  plan",
                *(
                    f"{number:>5}  {level.error:.1e}  {level.seconds:>7.1f}  {level.plan!r}"
                    for number, level in enumerate(self.history, 1)
                ),
            ]
        )
