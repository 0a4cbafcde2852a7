"""The schema of a file, and the one place that writes and reads it. See docs/files.md.

`RECORDS` gives each kind of record its name and its fields in the file. Those never change within
a format. A class or an attribute may be renamed freely, by changing what the table maps to.
"""

import dataclasses
import hashlib
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._adaptive.level import Attempt
from .._arrays import floats
from .._bellman.actions import ActionGrid
from .._bellman.scheme import Mesh
from .._bellman.splitting import Splitting, Untied
from .._bellman.time_grid import TimeGrid
from .._bellman.viable import ViableSet
from .._error.scope import ErrorTable
from .._hjb.system import Settings
from .._hjb.time_stepping import FiniteDifferences
from .._limits import MOST_STEPS
from .._meshfree.agent import ActionSearch, Regression, Rule
from .._meshfree.continuation import Continuation
from .._network.deeponet_block import Branch
from .._network.dense_block import Dense
from .._network.dqn import DQN
from .._network.family import FamilyNetwork, ResidualBranch
from .._network.field_block import FieldOperator, Heads, Scaling
from .._network.fourier_block import FourierLayers
from .._network.kernel import Frame, Kernel
from .._plan import Plan
from .._problem.choices import Choices
from .._problem.marks import Marks
from .._problem.model import Model, Sparsity
from .._problem.parametric import ParametricModel
from .._problem.product import Product
from .._problem.schedule import Schedule
from .._problem.sets import Box, Discrete, Face
from .._problem.terms import EventTerm, InterventionTerm, JumpTerm
from .._results.family_report import FamilyReport, Round
from .._results.report import Layer, Report
from .._sde.region import Interval, Region
from .._spaces.axis import Axis
from .._spaces.basis import Basis, Ellpack
from .._spaces.grid import TensorGrid
from .._spaces.kinds import DEGREES
from .._spaces.line import Line
from .._spaces.path_sample import PathSample
from .._spaces.perceptron import Perceptron
from .._spaces.spline import Spline
from .._spaces.train import Trains
from . import archive, format_1
from .exported import Exported
from .files import Unknown
from .program import Constant, Instruction, Program
from .tabulated import Tabulated


@dataclasses.dataclass(frozen=True)
class Saved:
    sign: int
    plan: Plan
    network: DQN | None
    report: Report | None
    model: Model
    values: Sequence[Any]  # The `values` argument of `table_of`.
    trains_on_use: bool = False  # Queries do not use the network, so it is trained only on demand.
    errors: ErrorTable | None = None


@dataclasses.dataclass(frozen=True)
class SavedFamily:
    sign: int
    plan: Plan
    network: FamilyNetwork
    report: FamilyReport
    model: ParametricModel


def _record(kind: type, same: str = "", **mapped: str) -> tuple[type, dict[str, str]]:
    """Pair `kind` with a map from the file's field names to its attribute names.

    `same` lists the fields that are named like their attributes, and `mapped` gives the others.
    """
    return kind, {name: name for name in same.split()} | mapped


RECORDS = {
    "solution": _record(
        Saved, "sign plan network report values trains_on_use errors", problem="model"
    ),
    # A family.
    "family": _record(SavedFamily, "sign plan network report", problems="model"),
    "problems": _record(ParametricModel, "parameters template constants"),
    "family network": _record(FamilyNetwork, branch="_branch", trunk="_trunk"),
    "family branch": _record(ResidualBranch, "layers"),
    "family report": _record(
        FamilyReport, "eps terms where references history seconds cause weights scope"
    ),
    "round": _record(Round, "members width held_out uniform error"),
    # The problem.
    "problem": _record(
        Model,
        "drift diffusion reward terminal stopping exit_value feasible discount noises exits "
        "domain jumps events interventions",
        decision_reads_time="decision_reads_time",
        noise_has_slopes="noise_has_slopes",
        discount_rate="varying_discount",
        drift_sparsity="drift_part",
        noise_sparsity="noise_parts",
        exit_sparsity="exit_part",
        average="is_average",
    ),
    "jump": _record(JumpTerm, "name rate to reward marks reads_action reads_time"),
    "marks": _record(Marks, "values weights", continuous="is_continuous"),
    "event": _record(EventTerm, "name to reward dates"),
    "intervention": _record(InterventionTerm, "name to reward choices", push="is_push"),
    "program": _record(Program, "inputs instructions outputs"),
    "instruction": _record(Instruction, "operation operands options"),
    "constant": _record(Constant, "value dtype"),
    "function": _record(Exported, "name code version table"),
    "function table": _record(Tabulated, "entries grid values shape"),
    "sparsity": _record(Sparsity, "column moves reads reads_action reads_time integrals"),
    "box": _record(Box, "boundary names", low="_low", high="_high", units="_units"),
    "finite set": _record(Discrete, "names", values="_values"),
    "product": _record(Product, "boundary names parts", low="_low", high="_high", units="_units"),
    "face": _record(Face, "axis side place"),
    # The discretisation.
    "plan": _record(
        Plan,
        "substeps flow_steps quadrature max_memory",
        mesh="_mesh",
        coarser="_coarser",
        gain="_gain",
        finite_differences="_differences",
    ),
    "finite differences": _record(
        FiniteDifferences, "times restarts settings guess marks kinds candidates pieces"
    ),
    "implicit step": _record(Settings, "blocks tolerance importance walls penalty speed absorbs"),
    "mesh": _record(
        Mesh, "states choices region space actions breaks penalty viable lost", times="time_grid"
    ),
    "viable set": _record(ViableSet, "axes extent times following depths error flow_steps"),
    "region": _record(Region, "intervals"),
    "interval": _record(Interval, "low high faces"),
    "times": _record(
        TimeGrid, "decisions listed phases", continuous="is_limit", covers_all="is_whole"
    ),
    "decisions": _record(Schedule, "horizon delta steps last_duration"),
    "action nodes": _record(ActionGrid, "nodes axes density"),
    "grid": _record(TensorGrid, "axes box"),
    "axis": _record(Axis, "nodes period degree"),
    "basis": _record(Basis, "lines points hierarchise children waves factors box name"),
    "basis axis": _record(
        Line, "breaks origins widths powers branches modes spectral wraps is_log"
    ),
    "sparse matrix": _record(Ellpack, "index weights"),
    "tensor trains": _record(Trains, "splines box weights pivots visits tolerance max_rank rank"),
    "spline": _record(Spline, "axis knots continues"),
    "paths": _record(PathSample, "start samples"),
    # A mesh-free solution.
    "regression": _record(Regression, "rules search shifts flow_steps"),
    "decision rules": _record(Rule, "t duration fit"),
    "action search": _record(ActionSearch, "tries box tolerance"),
    "continuation value": _record(
        Continuation,
        "t pooled turns centre scale mlp weights ceiling wrapping shared levels trust variance",
    ),
    # The report.
    "report": _record(
        Report,
        "method eps terms where history seconds cause weights layers operator_error "
        "memorised_error order extrapolated scope simulated bounds survey",
    ),
    "error table": _record(ErrorTable, "times grid values"),
    "level": _record(Attempt, "plan error terms seconds ended"),
    "layer errors": _record(Layer, "defect error bound"),
    # The network.
    "network": _record(DQN, block="_block", coarser="_coarser", plan="_plan"),
    "untied layers": _record(Untied, "layers"),
    "perceptron": _record(Perceptron, "layers"),
    "kernel block": _record(Splitting, kernel="integrator"),
    "kernel": _record(Kernel, "mlps frames parts"),
    "kernel scaling": _record(Frame, "centre spread skip scales"),
    "dense block": _record(Dense, "centre squeeze hidden expand bound shape"),
    "field block": _record(FieldOperator, "heads bias", scaling="frame"),
    "field heads": _record(Heads, "reader trunk"),
    "field scaling": _record(Scaling, "axes mean window centre spread gain"),
    "fourier layers": _record(FourierLayers, "lift pointwise spectral"),
    "deeponet branch": _record(Branch, "skip mlp sensors"),
}
# The attributes that are arrays for compiled code, and plain numbers or sets in a file.
_TO_FILE: dict[tuple[type, str], Callable[[Any], Any]] = {
    (Face, "place"): float,
    (EventTerm, "dates"): lambda dates: tuple(dates.tolist()),
    (InterventionTerm, "choices"): Choices.given,
}
_FROM_FILE: dict[tuple[type, str], Callable[[Any], Any]] = {
    (EventTerm, "dates"): np.array,
    (InterventionTerm, "choices"): Choices.of,
}
# The counts that size an array which is not in the file. No solve exceeds these.
_MOST: dict[tuple[type, str], int] = {
    (Schedule, "steps"): MOST_STEPS,
    (ViableSet, "flow_steps"): MOST_STEPS,
    (Axis, "degree"): max(DEGREES.values()),
}
_NAMES = {kind: name for name, (kind, _) in RECORDS.items()}


def dumped(tree: Any) -> bytes:
    text, arrays = _outlined(tree)
    np.savez(body := io.BytesIO(), *arrays, outline=np.frombuffer(text, np.uint8))
    return body.getvalue()


def digest(tree: Any) -> bytes:
    text, arrays = _outlined(tree)
    parts = (f"{x.dtype}{x.shape}".encode() + x.tobytes() for x in arrays)
    return hashlib.sha256(b"".join([text, *parts])).digest()


def _outlined(tree: Any) -> tuple[bytes, list[np.ndarray]]:
    arrays: list[np.ndarray] = []

    def aside(array: Any) -> str:
        arrays.append(np.asarray(array))
        return f"arr_{len(arrays) - 1}"

    def outline(node: Any) -> Any:
        if name := _NAMES.get(type(node)):
            fields = RECORDS[name][1].items()
            return {"record": name, "fields": {k: outline(_stored(node, x)) for k, x in fields}}
        match node:
            case tuple():
                return list(map(outline, node))
            case list():
                return {"list": list(map(outline, node))}
            case dict():
                return {"dict": {key: outline(x) for key, x in node.items()}}
            case complex() | np.complexfloating():
                return {"complex": [float(node.real), float(node.imag)]}
            case bytes():
                return {"bytes": aside(np.frombuffer(node, np.uint8))}
        if isinstance(node, np.ndarray | np.float32 | jax.Array):
            return {"array": aside(node)}
        return node.item() if isinstance(node, np.generic) else node

    return json.dumps(outline(tree)).encode(), arrays


def _stored(record: Any, attribute: str) -> Any:
    convert, value = _TO_FILE.get((type(record), attribute)), getattr(record, attribute)
    return value if convert is None else convert(value)


def loaded(version: int, body: bytes) -> Any:
    """Decode a body. Only the records in `RECORDS` are built, and any other raises `Unknown`."""
    arrays = archive.arrays_of(body)  # Each is taken out once, so no copies can pile up.

    def built(node: Any) -> Any:
        match node:
            case list():
                return tuple(map(built, node))
            case {"list": items}:
                return list(map(built, items))
            case {"dict": items}:
                return {key: built(x) for key, x in items.items()}
            case {"complex": [real, imaginary]}:
                return complex(real, imaginary)
            case {"bytes": name}:
                return arrays.pop(name).tobytes()
            case {"array": name}:
                array = arrays.pop(name)
                return floats(array) if array.dtype == np.float32 else array
            case {"record": name, "fields": fields}:
                kind, attributes = RECORDS.get(name, (None, {}))
                for key in sorted(fields.keys() - attributes)[:1]:
                    raise Unknown(name if kind is None else key)
                return _made(kind, {attributes[key]: built(x) for key, x in fields.items()})
        return node

    hook = format_1.migrated if version == 1 else None
    return built(json.loads(arrays.pop("outline").tobytes(), object_hook=hook))


def _made(kind: Any, attributes: dict[str, Any]) -> Any:
    if issubclass(kind, tuple):
        return kind(**attributes)
    record = object.__new__(kind)  # Its own `__init__` may take other arguments than its fields.
    for field in dataclasses.fields(kind):
        value = attributes.get(field.name, field.default)
        if value is dataclasses.MISSING:
            raise ValueError(f"A {_NAMES[kind]} lacks a field.")
        if (most := _MOST.get((kind, field.name))) and not 0 <= value <= most:
            raise ValueError(f"A {_NAMES[kind]} has a count that is out of range.")
        convert = _FROM_FILE.get((kind, field.name))
        object.__setattr__(record, field.name, value if convert is None else convert(value))
    return record
