"""The model of a family of problems: `make`, traced once with its parameters as arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from .._arrays import AnyArray, Record, floats
from .errors import ProblemError, show
from .jaxprs import pruned
from .model import Model, model_of
from .problem import Problem
from .sets import Box
from .tracing import trace

Make = Callable[[Array], Problem]

_MOST_PARAMETERS = 8


class ParametricModel(Record):
    """A `Model` whose functions, in `template`, take the parameters p as a first argument.

    The template has the discount and the discrete marks of one member of the family. `constants(p)`
    gives them for any member.
    """

    parameters: Box
    template: Model
    constants: Any

    @staticmethod
    def of(make: Make, parameters: Box) -> "ParametricModel":
        p = example(parameters)
        one = model_of(member(make, parameters, p))
        _check_indices(make, p)
        try:
            outline = jax.eval_shape(lambda p: model_of(make(p)), p)
        except Exception as error:
            raise ProblemError(
                "make must take traced parameters, as under jax.jit, so write it with jax.numpy. "
                "The sets, the horizon, delta, the dates of an Event and a scipy.stats law cannot "
                f"depend on them: rescale the state, the time or the mark instead. {error}"
            ) from error

        def opened(part: Callable[..., Array], *shapes: tuple[int, ...]) -> Any:
            return trace(lambda p, *x: part(model_of(make(p)), *x), (p.shape, *shapes), pruned)

        functions = {
            name: opened(
                lambda model, *x, name=name: model.functions[name](*x),
                *(x.shape for x in f.inputs),
            )
            for name, f in outline.functions.items()
        }
        # These fields hold numbers that no parameter may change. `outline` has only their shapes.
        fixed = {x: getattr(one, x) for x in ("exits", "events", "interventions")}
        template = _with_constants(
            dataclasses.replace(outline, **fixed), one.discount, [x.marks for x in one.jumps]
        )
        constants = opened(lambda model: ravel_pytree(_constants(model))[0])
        return ParametricModel(parameters, template.with_functions(functions), constants)

    @property
    def functions(self) -> dict[str, Any]:
        return self.template.functions | {"constants": self.constants}

    def with_functions(self, new: dict[str, Any]) -> "ParametricModel":
        constants = new.get("constants", self.constants)
        return ParametricModel(self.parameters, self.template.with_functions(new), constants)

    def at(self, p: Float[AnyArray, " d"]) -> Model:
        each = self.template.functions.items()
        model = self.template.with_functions({name: _Bound(f, p) for name, f in each})
        discount, listed = ravel_pytree(_constants(model))[1](self.constants(p))
        marks = [x or term.marks for x, term in zip(listed, model.jumps, strict=True)]
        return _with_constants(model, discount, marks)


class _Bound(Record):
    function: Any
    p: Float[AnyArray, " d"]

    def __call__(self, *point: Array) -> Array:
        return self.function(jnp.asarray(self.p), *point)

    @property
    def inputs(self) -> list[Any]:
        return self.function.inputs[1:]


def checked_box(parameters: Any) -> Box:
    if type(parameters) is not Box or not parameters._is_bounded:
        raise ProblemError(f"parameters must be a finite Box; got {parameters!r}.")
    if parameters.dim > _MOST_PARAMETERS:
        raise ProblemError(
            f"parameters has {parameters.dim} axes; the limit is {_MOST_PARAMETERS}."
        )
    if not np.isinf(parameters._bounds).all():
        raise ProblemError("parameters take no boundary: it describes what the state does.")
    return parameters


def example(parameters: Box) -> Float[np.ndarray, " d"]:
    """Return parameters near the centre, where none is likely to be 0 or equal to another."""
    return floats(parameters._at(0.4 + 0.2 * (np.sqrt(2.5 + np.arange(parameters.dim)) % 1)))


def named(parameters: Box, p: AnyArray) -> str:
    if parameters.names is None:
        return f"p={show(p)}"
    return ", ".join(map("{}={:.6g}".format, parameters.names, np.asarray(p)))


def member(make: Make, parameters: Box, p: AnyArray) -> Problem:
    if not callable(make):
        raise ProblemError(f"make must be a function from parameters to a Problem; got {make!r}.")
    try:
        problem = make(jnp.asarray(floats(p)))
    except Exception as error:
        kind = "" if isinstance(error, ProblemError) else f"{type(error).__name__}: "
        raise ProblemError(f"make failed at {named(parameters, p)}. {kind}{error}") from error
    if not isinstance(problem, Problem):
        raise ProblemError(f"make must return a Problem; got {problem!r}.")
    return problem


def _check_indices(make: Make, p: np.ndarray) -> None:
    """Raise if `make` indexes `p` out of range. NumPy detects that, where JAX clamps the index."""
    try:
        make(p)  # type: ignore[arg-type]
    except Exception as error:
        if "is out of bounds" in str(error):
            raise ProblemError(
                f"make uses an index that is out of range: p has shape {p.shape}. {error}"
            ) from None


def _constants(model: Model) -> tuple[Any, list[Any]]:
    return model.discount, [None if x.marks.is_continuous else x.marks for x in model.jumps]


def _with_constants(model: Model, discount: Any, marks: list[Any]) -> Model:
    jumps = (dataclasses.replace(x, marks=y) for x, y in zip(model.jumps, marks, strict=True))
    return dataclasses.replace(model, discount=discount, jumps=tuple(jumps))
