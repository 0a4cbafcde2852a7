"""The result of `solve_family`."""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from .._arrays import floats, is_traced
from .._compiling import jit
from .._io import families, solutions
from .._io.schema import SavedFamily
from .._network.family import FamilyNetwork
from .._plan import Plan
from .._problem.errors import DomainError, ProblemError
from .._problem.parametric import ParametricModel
from .._problem.sets import Box
from .._results import queries
from .._results.family_report import FamilyReport
from .._results.queries import Points
from .tables import covered_rows, weighted_table

# The step of the policy's central difference in p, as a fraction of the parameter box. It is large
# because a search locates an action only to the square root of the rounding error.
_STEP = 0.01


@dataclasses.dataclass(frozen=True, eq=False)
class _Facts:
    """The static data of a `Family`, which JAX's transformations pass along without tracing."""

    sign: int
    rows: tuple[int, ...]
    report: FamilyReport
    fingerprint: solutions.Fingerprint


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Family:
    """A network that gives Q, the value and the policy of every member of a family of problems.

    In each query `p` has shape (..., d), and its leading axes broadcast against those of the other
    arguments, which are as for a `Solution`. Each new shape is compiled once.

    Attributes:
        network: the trained network.
        plan: the discretisation that all members share, which `solve_fixed` takes.
    """

    network: FamilyNetwork
    plan: Plan
    _model: ParametricModel
    _facts: _Facts = dataclasses.field(metadata={"static": True})

    @staticmethod
    def _of(saved: SavedFamily, fingerprint: solutions.Fingerprint) -> "Family":
        rows = tuple(np.flatnonzero(covered_rows(saved.plan)).tolist())
        facts = _Facts(saved.sign, rows, saved.report, fingerprint)
        return Family(jax.device_put(saved.network), saved.plan, saved.model, facts)

    def q(self, p: ArrayLike, t: ArrayLike, s: ArrayLike, a: ArrayLike) -> Float[Array, "..."]:
        """Evaluate Q for the member with parameters `p`, as `Solution.q` does."""
        answer = "value" if self.plan._mesh.time_grid.is_limit else "q"
        return self._facts.sign * self._query(answer, p, t, s, [a])[..., 0]

    def value(self, p: ArrayLike, t: ArrayLike, s: ArrayLike) -> Float[Array, "..."]:
        """Evaluate the value for the member with parameters `p`, as `Solution.value` does."""
        return self._facts.sign * self._query("value", p, t, s, [])[..., 0]

    def policy(self, p: ArrayLike, t: ArrayLike, s: ArrayLike) -> Float[Array, "... m"]:
        """Return the best action for the member with parameters `p`, as `Solution.policy` does.

        The derivative of a continuous action with respect to `p` is a central difference.
        """
        return self._query("policy", p, t, s, [])

    def gain(self, p: ArrayLike) -> Float[Array, "..."]:
        """Return the long-run mean reward of the member `p`. This needs `average=True`."""
        if not self._model.template.is_average:
            raise ProblemError("gain is the long-run mean reward of a problem with average=True.")
        return self._facts.sign * self._query("gain", p, 0, self.plan._mesh.states.low, [])[..., 0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the family to one file for `load`. A failed write leaves an earlier file intact."""
        solutions.save(path, self._body)

    @property
    def parameters(self) -> Box:
        """The box in which `p` must lie."""
        return self._model.parameters

    @property
    def report(self) -> FamilyReport:
        """The terms of the error, the rounds of training and timings."""
        return self._facts.report

    @property
    def error(self) -> float:
        """The estimate of the largest error in Q and in the value, over all members."""
        return self.report.error

    @property
    def converged(self) -> bool:
        """Whether `error` is within eps."""
        return self.report.cause is None

    def __repr__(self) -> str:
        accuracy = f"{'' if self.converged else 'NOT converged, '}error={self.error:.2e}"
        return f"Family({accuracy}, eps={self.report.eps:g}, {self.parameters!r})"

    def __deepcopy__(self, memo: Any) -> "Family":
        return dataclasses.replace(self)  # All that it holds is immutable.

    @property
    def _body(self) -> bytes:
        """The bytes that `save` writes after the file's header."""
        saved = SavedFamily(self._facts.sign, self.plan, self.network, self.report, self._model)
        return families.dumped(saved, self._facts.fingerprint)

    @functools.cached_property
    def _on_the_device(self) -> tuple[Any, ...]:
        with jax.ensure_compile_time_eval():
            return jax.device_put((self._model, self.plan, self.network))

    def _query(self, answer: str, p: Any, t: Any, s: Any, action: list[Any]) -> Array:
        mesh = self.plan._mesh
        checked = [
            queries.points("p", p, self.parameters),
            queries.times(t, mesh.time_grid),
            queries.points("s", s, mesh.states),
            *(queries.points("a", a, mesh.choices) for a in action),
        ]
        (p, t, s, *action), valid = zip(*checked, strict=True)
        try:
            np.broadcast_shapes(*map(np.shape, valid))
        except ValueError:
            shapes = ", ".join(str(np.shape(x)) for x in valid)
            raise DomainError(
                f"The leading shapes of p, t, s and a do not broadcast: {shapes}."
            ) from None
        given = map(floats, (p, t, s, *(action or [np.zeros(1)])))
        ask = _policy if answer == "policy" else functools.partial(_answered, answer)
        answers = ask(self._facts.rows, self._on_the_device, *map(jnp.asarray, given))
        if not is_traced(valid):
            return answers
        return jnp.where(functools.reduce(jnp.logical_and, valid)[..., None], answers, jnp.nan)


@functools.partial(jit, static_argnums=(0, 1))
def _answered(answer: str, rows: tuple[int, ...], family: tuple[Any, ...], *given: Array) -> Array:
    model, plan, network = family
    low, high = floats(model.parameters.low), floats(model.parameters.high)

    def one(p: Array, t: Array, s: Array, a: Array) -> Array:
        weights = network._branch((2 * p - low - high) / (high - low))
        table = weighted_table(model.at(p), plan, np.array(rows), network._trunk, weights)
        query = getattr(table, answer)
        return query[None] if answer == "gain" else query(Points(t[None], s[None], a[None]))[0]

    # `vectorize` maps each argument over its own axes only, so members share the interpolation at a
    # state.
    with jax.default_matmul_precision("highest"):
        return jnp.vectorize(one, signature="(d),(),(n),(m)->(k)")(*given)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _policy(rows: tuple[int, ...], family: tuple[Any, ...], *given: Array) -> Array:
    return _answered("policy", rows, family, *given)


@_policy.defjvp
def _policy_and_change(rows: tuple[int, ...], given: Any, changes: Any) -> tuple[Array, Array]:
    """Differentiate the policy, by central differences in p.

    The search over actions cannot be differentiated. A discrete action gets no derivative in p.
    """
    (family, p, *point), box = given, given[0][0].parameters
    at = functools.partial(_answered, "policy", rows, family)
    actions, change = jax.jvp(functools.partial(at, p), tuple(point), tuple(changes[2:]))
    if not isinstance(choices := family[1]._mesh.choices, Box):
        return actions, change

    def slope(step: Array) -> Array:
        ends = jnp.stack([p - step, p + step]).clip(floats(box.low), floats(box.high))
        low, high = jax.vmap(lambda p: at(p, *point))(ends)
        return (high - low) / (ends[1] - ends[0]).sum(axis=-1, keepdims=True)

    slopes = jax.vmap(slope, out_axes=-1)(floats(np.diag(_STEP * (box.high - box.low))))
    is_continuous = np.isin(np.arange(choices.dim), choices._moving)
    return actions, change + is_continuous * (slopes * changes[1][..., None, :]).sum(axis=-1)
