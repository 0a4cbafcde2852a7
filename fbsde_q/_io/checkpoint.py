"""Checkpoints. A solve is deterministic, so it resumes by restarting and reusing stored stages.

The file is a list of entries: the problem's fingerprint, and then each stage as it is finished.
"""

import hashlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._problem.errors import StorageError
from .._problem.model import Model
from .._problem.parametric import ParametricModel
from . import files, fingerprint, schema
from .program import Program, Untranslatable

_KIND = "checkpoint"
# Any release that changes what a stage computes from the same inputs must change this.
_METHOD = 14


class Checkpoint:
    def __init__(self, path: Any, expected: dict[str, Any], model: Model | ParametricModel) -> None:
        """Open or create the checkpoint of the problem whose fingerprint is `expected`."""
        path = files.path_of(path)
        self.path = path / "checkpoint.fbq" if path.is_dir() else path
        self.stages: dict[str, Any] = {}
        self.writing = threading.Lock()  # Stages may be computed side by side.
        with files.failing_as("use", self.path):
            if files.is_file(self.path) and self.path.stat().st_size:
                self._read(expected)
            else:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                files.replace(self.path, _KIND, schema.dumped(expected))
        self.model = _exactly(model)

    def __call__(self, inputs: Any, compute: Callable[[], Any]) -> Any:
        """Return the stored result for `inputs`, or else call `compute` and store its result.

        The result must consist of tuples, lists and arrays, and depend only on `inputs`.
        """
        if self.model is None:
            return compute()
        leaves, tree = jax.tree.flatten((_METHOD, self.model, inputs))
        digest = hashlib.sha256(str(tree).encode())
        for x in leaves:
            is_array = isinstance(x, np.ndarray | jax.Array)
            digest.update(
                f"{x.dtype}{x.shape}".encode() + x.tobytes() if is_array else repr(x).encode()
            )
        if (key := digest.hexdigest()) in self.stages:
            return self.stages[key]
        result = compute()
        with self.writing, files.failing_as("write", self.path), open(self.path, "ab") as file:
            files.write(file, _KIND, schema.dumped((key, result)))
        return result

    def _read(self, expected: dict[str, Any]) -> None:
        with open(self.path, "r+b") as file, files.parsing(self.path):
            stored = schema.loaded(*files.read(file, _KIND))
            fingerprint.check(stored, expected, f"{self.path} is the checkpoint of")
            while True:
                whole = file.tell()
                try:
                    self.stages.update([schema.loaded(*files.read(file, _KIND))])
                except StorageError:  # The file ends here, or a crash has corrupted this stage.
                    file.truncate(whole)
                    return


def _exactly(model: Model | ParametricModel) -> bytes | None:
    """Hash the model's code and data, or warn and return None if a function cannot be hashed.

    A fingerprint only samples the functions, so it could miss a change in a small region.
    """
    programs: dict[str, Any] = {}
    for name, function in model.functions.items():
        try:
            programs[name] = Program.of(function)
        except Untranslatable as primitive:
            warnings.warn(
                f"checkpoint keeps nothing: {name} uses {primitive}, so a change in it could go "
                "unseen.",
                stacklevel=8,
            )
            return None
    return schema.digest(model.with_functions(programs))
