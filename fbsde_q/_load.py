"""`load`, which opens what `save` wrote, and pickling."""

import copyreg
import os
from typing import Any

from ._family.family import Family
from ._io import families, files, functions, schema, solutions
from ._io.schema import Saved
from ._limits import no_tick
from ._network.dqn import DQN
from ._options import Options, checked_limits
from ._problem.errors import names_its_keywords
from ._problem.parametric import Make
from ._problem.problem import Problem
from ._solution import Opaque, Solution
from ._solve import network_for


@names_its_keywords
def load(path: str | os.PathLike[str], problem: Problem | Make | None = None) -> Solution | Any:
    """Open a file that `Solution.save` or `Family.save` wrote. It answers as the original did.

    Args:
        problem: if given, it is checked against the file, and replaces the stored functions. For a
            family, pass its `make` function.

    Raises:
        StorageError: the file is missing, damaged or of a newer format, or of another problem.
            Or it would take too much memory, or run more than array arithmetic.
    """
    return _opened(solutions.read(path), str(path), problem)


def _opened(entry: tuple[int, bytes], name: str, problem: Any = None) -> Solution | Family:
    with files.parsing(name):
        if "family" in (stored := schema.loaded(*entry)):
            return Family._of(*families.loaded(stored, name, problem))
        saved, fingerprint = solutions.loaded(stored, name, problem)
        network, train = saved.network, None
        if saved.trains_on_use:
            network, train = None, lambda: saved.network or _trained(saved)
        opaque = Opaque(saved.report, train, saved.errors, fingerprint)
        return Solution._of(saved.sign, saved.model, saved.plan, saved.values, network, opaque)


def _trained(saved: Saved) -> DQN:
    assert saved.report is not None
    functions.require(saved.model)
    mesh, eps = saved.plan._mesh, saved.report.eps
    # The model holds the functions, so this problem supplies only the sets and the settings.
    frame = Problem(
        states=mesh.states,
        actions=mesh.choices,
        horizon=mesh.time_grid.decisions.horizon,
        delta=None,
        discount=1.0,
        stopping=None if saved.model.stopping is None else lambda t, s: 0.0,
        minimize=saved.sign < 0,
    )
    limits = checked_limits(None, saved.plan.max_memory, None, lambda label, total: no_tick)
    options = Options.checked(frame, eps, "dqn", None, None, mesh.time_grid.listed, 0, limits)
    return network_for(frame, saved.model, options)


def _reduced(result: Solution | Family) -> tuple[Any, ...]:
    """Pickle a result as the body of its file, which only this module can open again."""
    return _opened, ((files.FORMAT, result._body), "The pickle")


copyreg.pickle(Solution, _reduced)
copyreg.pickle(Family, _reduced)
