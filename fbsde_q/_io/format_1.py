"""The migration from format 1, whose records had the names of that release's classes."""

from typing import Any

_RECORDS = {
    **{x: x.lower() for x in ("Box", "Face", "Plan", "Region", "Interval", "Axis", "Basis")},
    **{x: x.lower() for x in ("Report", "Perceptron", "Kernel")},
    **{"Saved": "solution", "Model": "problem", "Exported": "function", "Footprint": "sparsity"},
    **{"Discrete": "finite set", "Timetable": "times", "Schedule": "decisions", "Tensor": "grid"},
    **{"ActionGrid": "action nodes", "Line": "basis axis", "Stencil": "sparse matrix"},
    **{"Cloud": "paths", "Fitted": "regression", "Rule": "decision rules", "Attempt": "level"},
    **{"Search": "action search", "Fit": "continuation value", "Layer": "layer errors"},
    **{"DQN": "network", "Untied": "untied layers", "Splitting": "kernel block"},
    **{"Frame": "kernel scaling", "Dense": "dense block", "FieldOperator": "field block"},
    **{"Heads": "field heads", "Scaling": "field scaling", "FourierLayers": "fourier layers"},
    "Branch": "deeponet branch",
}
# The renamed fields. None drops a field that the plan also holds.
_FIELDS: dict[str, dict[str, str | None]] = {
    "Saved": {"model": "problem", "tables": "values"},
    "Model": {
        "varying_discount": "discount_rate",
        "drift_part": "drift_sparsity",
        "noise_parts": "noise_sparsity",
        "exit_part": "exit_sparsity",
    },
    "Footprint": {"tallies": "integrals"},
    "Plan": {"timetable": "times"},
    "Timetable": {"is_limit": "continuous"},
    "Fitted": {"values": "rules", "region": None, "model": None},
    "Splitting": {"integrator": "kernel"},
    "FieldOperator": {"frame": "scaling"},
}
_OF_THE_MESH = ("states", "choices", "region", "space", "actions", "times")


def migrated(node: dict[str, Any]) -> Any:
    """Convert one JSON object from format 1 to format 2. Its children are already converted."""
    if node.keys() != {"record", "fields"}:
        return node
    old, names = node["record"], _FIELDS.get(node["record"], {})
    fields = {new: x for key, x in node["fields"].items() if (new := names.get(key, key))}
    if old == "Table":  # Its other fields follow from the plan.
        return fields["values"]
    if old == "Plan":
        fields["mesh"] = {"record": "mesh", "fields": {x: fields.pop(x) for x in _OF_THE_MESH}}
    return {"record": _RECORDS[old], "fields": fields}
