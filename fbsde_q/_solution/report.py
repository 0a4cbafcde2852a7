"""What a solve did, and where its error comes from."""

import dataclasses
import itertools
import math
from typing import NamedTuple

import numpy as np

from .._accuracy.ladder import Attempt, Measured
from .._network.audit import Audit
from .._network.dqn import Fit

_MOST_LINES = 24


class Layer(NamedTuple):
    """One layer of the network, measured as in Appendix C."""

    defect: float  # Its block against the Bellman operator, on the layer's own input.
    error: float  # Its output against the exact iterate, on the box.
    bound: float  # What the defects so far allow that error to be.


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it for a summary.

    Attributes:
        method: where the answers come from. It is `"grid"` if the solve stopped before training,
            and `"mesh-free"` with `MeshFree`.
        terms: the error by source. They add up to `error`.
        where: the time, state and action at which the estimated error is largest.
        history: each level of refinement, with its `plan`, `error`, `terms` and `seconds`.
        seconds: the time spent on `"targets"` and on `"training"`, compilation included.
        cause: why eps was not reached, or None.
        layers: the `defect`, `error` and `bound` of each layer of the network.
        operator_error: the block's largest error on inputs around the iterates that it was not
            trained on (Lemma 4.3). None without a network.
        memorised_error: what a block that had only memorised the iterates would make of those.
        order: for continuous control, the measured order of convergence in delta.
        extrapolated: whether the value is extrapolated from the last two deltas.
        scope: in words, what `error` holds for.
        simulated: with `MeshFree`, the policy's mean return, and three standard errors of it.
        bounds: with `MeshFree`, the least and the most that the value at the start can be.
    """

    method: str
    eps: float
    terms: dict[str, float]
    where: str
    history: tuple[Attempt, ...]
    seconds: dict[str, float]
    cause: str | None
    weights: int = 0
    layers: tuple[Layer, ...] = ()
    operator_error: float | None = None
    memorised_error: float | None = None
    order: float | None = None
    extrapolated: bool = False
    scope: str = "Q and the value, all over the box, at the covered times"
    simulated: tuple[float, float] | None = None
    bounds: tuple[float, float] | None = None

    @staticmethod
    def of(
        eps: float,
        level: Measured,
        history: list[Attempt],
        fit: Fit | None,
        audit: Audit | None,
        contraction: float,
        elapsed: float,
        cause: str | None,
    ) -> "Report":
        terms, seconds = level.named_terms, {"targets": elapsed}
        if fit is None:
            return Report("grid", eps, terms, level.where, tuple(history), seconds, cause)
        terms["network"] = fit.error
        seconds = {"targets": history[-1].ended, "training": elapsed - history[-1].ended}
        report = Report(
            "dqn", eps, terms, level.where, tuple(history), seconds, cause, fit.network.weights
        )
        if audit is None:
            return report
        bounds = list(
            itertools.accumulate(audit.defects, lambda e, defect: contraction * e + defect)
        )
        if level.plan._is_stationary:  # One layer stands for all of them.
            bounds = [bounds[0] / (1 - contraction) if contraction < 1 else math.inf]
        columns = np.array([audit.defects, audit.errors, bounds])
        layers = tuple(map(Layer, *columns.tolist()))
        return dataclasses.replace(
            report, layers=layers, operator_error=audit.held_out, memorised_error=audit.memorised
        )

    @property
    def error(self) -> float:
        return sum(self.terms.values())

    def __repr__(self) -> str:
        verdict = "converged" if self.cause is None else "NOT converged"
        weights = f", {self.weights:,} weights" if self.weights else ""
        seconds = ", ".join(f"{name} {value:.1f} s" for name, value in self.seconds.items())
        how = "extrapolated" if self.extrapolated else "not extrapolated"
        return "\n".join(
            [
                f"{verdict}: error {self.error:.2e}, eps {self.eps:.2e} ({self.method}{weights})",
                *filter(None, [self.cause]),
                *self._scope_lines(),
                *([f"order {self.order:.2f} in delta, {how}"] if self.order is not None else []),
                f"time: {seconds}",
                "",
                "error by source",
                *(
                    f"  {k:<12}{x:.1e}"
                    for k, x in self.terms.items()
                    if x > self.error * 1e-9 or x == math.inf
                ),
                "",
                "level  error    seconds  plan",
                *(
                    f"{number:>5}  {level.error:.1e}  {level.seconds:>7.1f}  {level.plan!r}"
                    for number, level in enumerate(self.history, 1)
                ),
                *self._network_lines(),
            ]
        )

    def _scope_lines(self) -> list[str]:
        if self.bounds is None or self.simulated is None:
            return [f"largest at {self.where}"]
        return [
            f"eps applies to {self.scope}.",
            "The policy earns {:.6g} +- {:.2g} in simulation.".format(*self.simulated),
            "With the dual bound, the value lies in [{:.6g}, {:.6g}].".format(*self.bounds),
        ]

    def _network_lines(self) -> list[str]:
        if not self.layers:
            return []
        shown = np.unique(np.linspace(0, len(self.layers) - 1, _MOST_LINES).round().astype(int))
        return [
            "",
            f"operator error on held-out inputs {self.operator_error:.1e} "
            f"(memorising would give {self.memorised_error:.1e})",
            "layer  defect   error    bound",
            *(f"{k + 1:>5}  " + "  ".join(f"{x:.1e}" for x in self.layers[k]) for k in shown),
        ]
