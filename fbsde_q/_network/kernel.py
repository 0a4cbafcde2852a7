"""The kernel of `KernelBlock`: small networks that give the offsets and the reward of each stage.

The block is an integral operator, rho + gamma * sum_k w_k V(s + xi_k), with the stages and the
quadrature of the operator that it stands in for. Its weights w_k are positive and sum to 1, so it
is stable at any depth, and nothing in it knows the size of the grid.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._arrays import AnyArray, add_up
from .._problem.errors import ProblemError
from .._problem.model import Sparsity
from .._sde.flows import Field, Move, Start
from .._spaces.perceptron import Perceptron

MOST_READS = 4
# For each number of reads (evaluations of the field): the Butcher matrix of Kutta's rule, and the
# finite differences of its stages, which are of rising order in the step.
_READS = {
    3: ([[0, 0, 0], [0.5, 0, 0], [-1, 2, 0]], [[1, 0, 0], [-1, 1, 0], [1, -2, 1]]),
    4: (
        [[0, 0, 0, 0], [0.5, 0, 0, 0], [0, 0.5, 0, 0], [0, 0, 1, 0]],
        [[1, 0, 0, 0], [-1, 1, 0, 0], [0, -1, 1, 0], [1, -1, -1, 1]],
    ),
}


class Inputs(eqx.Module):
    """The inputs of a stage's network at one point."""

    coordinates: Float[Array, " inputs"]
    # The coefficient fields at the point, and then their differences of rising order further on.
    fields: Float[Array, "reads n+1"]

    @staticmethod
    def at(field: Field, part: Sparsity, start: Start, reads: int) -> "Inputs":
        # What the stage cannot depend on is hidden, so the operator's fast paths stay valid.
        s = jnp.where(np.isin(np.arange(start.s.size), part.spans), start.s, 0)
        t, a = start.t * part.reads_time, start.a * part.reads_action
        count = reads if part.column is None or part.is_multiplicative else min(reads, 1)
        fields = _read(lambda u, y: start.length * field(u, start, y), start.no_move(part), count)
        fields = jnp.pad(fields, [(0, reads - len(fields)), (0, 0)])
        return Inputs(jnp.hstack([t, s, a, start.length, fields[:1].ravel()]), fields)


def _read(field: Callable[..., Move], origin: Move, reads: int) -> Float[Array, "reads n+1"]:
    """Evaluate the field at the stages of a Runge-Kutta step, and return finite differences."""
    ahead, differences = (np.array(x, float)[:reads, :reads] for x in _READS[max(reads, 3)])

    def read(j: Array, values: Array) -> Array:
        weights = jnp.asarray(ahead)[j]
        return values.at[j].set(field(weights.sum(), add_up(weights[:, None] * values)))

    values = jnp.zeros((reads, len(origin)))
    values = jax.lax.fori_loop(0, reads, read, values) if reads else values
    return add_up(differences.T[..., None] * values[:, None])


class Frame(eqx.Module):
    """The scaling and the skip connection of a stage's network, fitted by least squares."""

    centre: Float[Array, " inputs"]
    spread: Float[Array, " inputs"]
    skip: Float[Array, " reads"]  # The skip connection from each field to the output.
    # The sizes of the perceptron's two outputs: a gate on the last field, and a shift.
    scales: Float[Array, "2 n+1"]

    def standardised(self, coordinates: Float[AnyArray, "*b inputs"]) -> AnyArray:
        """Scale the perceptron's inputs, and squash them to within 3 standard deviations."""
        x = (coordinates - self.centre) / self.spread
        return x / (np.sqrt if isinstance(x, np.ndarray) else jnp.sqrt)(1 + x * x / 9)


def move(mlp: Perceptron, frame: Frame, inputs: Inputs) -> Move:
    """Predict a stage's move: the skip connection, plus the perceptron's correction to it."""
    gate, shift = frame.scales * mlp(frame.standardised(inputs.coordinates)).reshape(2, -1)
    skipped = add_up(frame.skip[:, None] * inputs.fields)
    return skipped + gate * inputs.fields[-1:].sum(axis=0) + shift


class Kernel(eqx.Module):
    """A learned `Integrator`: one network for the flow of each stage."""

    mlps: tuple[Perceptron, ...]
    frames: tuple[Frame, ...]
    parts: tuple[Sparsity, ...] = eqx.field(static=True)

    def __call__(self, field: Field, part: Sparsity, start: Start) -> Move:
        return start.at_each(lambda one: self._move(field, part, one))

    def _move(self, field: Field, part: Sparsity, start: Start) -> Move:
        for known, mlp, frame in zip(self.parts, self.mlps, self.frames, strict=True):
            if known == part:
                inputs = Inputs.at(field, part, start, len(frame.skip))
                if inputs.coordinates.shape == frame.centre.shape:
                    return move(mlp, frame, inputs)
        raise ProblemError(
            "network was trained on other dynamics: the states, the actions, or what the drift, "
            "diffusion and reward depend on differ. Train one on this problem with solve."
        )
