"""What a solve did, and where its error comes from."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import numpy as np

from .._adaptive.level import Attempt
from .._network.dqn import DQN
from .._network.layer_errors import LayerErrors
from .._plan import Plan

_MOST_LINES = 24


class Layer(NamedTuple):
    """The errors of one layer of the network, measured as in the paper's Appendix C."""

    defect: float  # The block's distance from the Bellman operator, on the layer's own input.
    error: float  # The output's distance from the exact iterate, on the box.
    bound: float  # The bound on `error` that follows from the defects up to this layer.


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The error estimate and the history of a solve. Print it for a summary, or its `details()`.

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
        memorised_error: the error, on the same inputs, of a block that had only memorised the
            iterates.
        order: for continuous control, the measured order of convergence: in delta or, with finite
            differences, in the steps and the cells.
        extrapolated: whether the value is extrapolated from the last two deltas.
        scope: in words, what `error` holds for.
        simulated: with `MeshFree`, the policy's mean return, and three standard errors of it.
        bounds: with `MeshFree`, a lower and an upper bound on the value at the start.
        survey: how the functions were searched between the nodes: `"bounded"` by interval
            arithmetic, or only `"sampled"`.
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
    survey: str = "sampled"

    def _trained(
        self, network: DQN, error: float, layers: LayerErrors | None, contraction: float, plan: Plan
    ) -> "Report":
        """Add a trained network to the report. `error` is its distance from its targets."""
        ended = self.history[-1].ended
        seconds = {"targets": ended, "training": self.seconds["targets"] - ended}
        terms = self.terms | {"network": error}
        facts: dict[str, Any] = {"method": "dqn", "terms": terms, "seconds": seconds}
        if layers is not None:
            columns = np.array(
                [layers.defects, layers.errors, layers.bounds(contraction, plan._mesh)]
            )
            facts |= {"operator_error": layers.held_out, "memorised_error": layers.memorised}
            facts |= {"layers": tuple(map(Layer, *columns.tolist()))}
        return dataclasses.replace(self, weights=network.weights, **facts)

    @property
    def error(self) -> float:
        return sum(self.terms.values())

    def __repr__(self) -> str:
        verdict = "converged" if self.cause is None else "NOT converged"
        weights = f", {self.weights:,} weights" if self.weights else ""
        seconds = ", ".join(f"{name} {value:.1f} s" for name, value in self.seconds.items())
        how = "extrapolated" if self.extrapolated else "not extrapolated"
        uses_differences = any(x.plan._differences is not None for x in self.history)
        of_what = "in the steps and the cells" if uses_differences else f"in delta, {how}"
        shown = ((k, x) for k, x in self.terms.items() if x > self.error * 1e-9 or x == math.inf)
        terms = [(self._named(name), x) for name, x in shown]
        width = max([10, *(len(name) for name, _ in terms)]) + 2
        lines = [
            f"{verdict}: error {self.error:.2e}, eps {self.eps:.2e} ({self.method}{weights})",
            *map(self._named, [*filter(None, [self.cause]), *self._scope_lines()]),
            *([f"order {self.order:.2f} {of_what}"] if self.order is not None else []),
            f"between the nodes, the functions were {self.survey}",
            f"time: {seconds}",
            *(f"level {len(self.history)}: {x.plan!r}" for x in self.history[-1:]),
            "",
            "error by source",
            *(f"  {name:<{width}}{x:.1e}" for name, x in terms),
        ]
        return "\n".join(lines)

    def details(self) -> str:
        """Return the summary, with tables of the refinement levels and the network's layers."""
        levels = [f"{x.error:.1e}  {x.seconds:>7.1f}  {x.plan!r}" for x in self.history]
        numbered = (f"{number:>5}  {level}" for number, level in enumerate(levels, 1))
        lines = [repr(self), "", "level  error    seconds  plan", *numbered]
        return "\n".join([*lines, *self._network_lines()])

    def _named(self, text: Any) -> str:
        """Replace the axis numbers in `text` by the user's names for the axes, if there are any."""
        mesh = self.history[-1].plan._mesh
        names = {"s": mesh.states.names, "a": mesh.choices.names}

        def named(match: re.Match[str]) -> str:
            if not (axes := names[match["letter"] or "s"]):
                return match[0]
            if match["index"]:
                return f"state {axes[int(match['index'])]}"
            return ", ".join(map("{}={}".format, axes, match["point"].split(", ")))

        return re.sub(r"\bstate (?P<index>\d+)|\b(?P<letter>[sa])=\[(?P<point>.*?)\]", named, text)

    def _scope_lines(self) -> list[str]:
        if self.bounds is None or self.simulated is None:
            is_narrowed = self.scope != Report.scope
            return [f"eps applies to {self.scope}."] * is_narrowed + [f"largest at {self.where}"]
        gap = "an estimate of its regret" if "fit" in self.terms else "the dual bound"
        return [
            f"eps applies to {self.scope}.",
            "The policy earns {:.6g} +- {:.2g} in simulation.".format(*self.simulated),
            "With {}, the value lies in [{:.6g}, {:.6g}].".format(gap, *self.bounds),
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
