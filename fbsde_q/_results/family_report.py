"""What `solve_family` did, and where its error comes from."""

import dataclasses
from typing import NamedTuple

_CONFIDENCE = 0.95


class Round(NamedTuple):
    """One round of training, as `family.report.history` lists it."""

    members: int  # The number of training members.
    width: int
    held_out: int  # The number of other members on which the error was measured.
    uniform: int  # How many of those were drawn uniformly.
    error: float  # The largest error against the targets, times the safety factor.


@dataclasses.dataclass(frozen=True, repr=False)
class FamilyReport:
    """The error estimate and the history of `solve_family`. Print it for a summary.

    Attributes:
        terms: the error by source. `"references"` is the error of the members that `solve` solved
            on their own grids, `"targets"` is their gap to the shared grid's solutions, and
            `"network"` is the gap between that grid and the network. They add up to `error`.
        where: the parameters at which the network is worst.
        references: how many members `solve` solved on their own grids.
        history: each round of training, with its `members`, `width`, `held_out` and `error`.
        seconds: the time spent on `"references"`, `"targets"` and `"training"`.
        cause: why eps was not reached, or None.
        scope: in words, what `error` holds for.
    """

    eps: float
    terms: dict[str, float]
    where: str
    references: int
    history: tuple[Round, ...]
    seconds: dict[str, float]
    cause: str | None
    weights: int
    scope: str

    @property
    def error(self) -> float:
        return sum(self.terms.values())

    @property
    def coverage(self) -> float:
        """The fraction of the parameter box that is within `error`, as a 95% lower bound."""
        count = self._kept.uniform
        return (1 - _CONFIDENCE) ** (1 / count) if count else 0.0

    @property
    def _kept(self) -> Round:
        return min(self.history, key=lambda x: x.error)

    def __repr__(self) -> str:
        verdict, kept = "converged" if self.cause is None else "NOT converged", self._kept
        lines = [
            f"{verdict}: error {self.error:.2e}, eps {self.eps:.2e} ({self.weights:,} weights)",
            *filter(None, [self.cause]),
            f"eps applies to {self.scope}.",
            f"largest at {self.where}",
            f"members: {kept.members} trained on, {kept.held_out} held out, "
            f"{self.references} solved alone",
            "time: " + ", ".join(f"{name} {x:.1f} s" for name, x in self.seconds.items()),
            "",
            "error by source",
            *(f"  {name:<12}{x:.1e}" for name, x in self.terms.items()),
        ]
        return "\n".join(lines)
