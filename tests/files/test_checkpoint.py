import functools

import jax
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._io import schema
from fbsde_q._network import optimise
from fbsde_q._semilagrangian import solver as grid

PROBLEM, EPS, S = fq.gallery.uncertain_volatility(steps=4), 5e-3, np.linspace(70, 130, 41)
STAGES = {"refinement": (grid, "estimate"), "training": (optimise, "descend")}


def counted(monkeypatch, stage, interrupt_at=None):
    """The list of the calls of a stage. Ctrl-C may come during one of them."""
    calls, original = [], getattr(*STAGES[stage])

    def call(*args):
        calls.append(stage)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return original(*args)

    monkeypatch.setattr(*STAGES[stage], call)
    return calls


CUT_SHORT = b"fbsde_q checkpoint 1 5000 " + b"0" * 64 + b"\nPK"


@pytest.mark.parametrize(
    ("stage", "tail"),
    [("refinement", bytes(4096)), ("refinement", CUT_SHORT + bytes(4998)), ("training", CUT_SHORT)],
    ids=["zeros", "a header and zeros", "cut short"],
)
def test_a_resumed_run_is_an_unbroken_one(stage, tail, tmp_path, monkeypatch):
    # With `reads` given, the training has a fit before its last stage.
    file, solve = tmp_path / "run", functools.partial(fq.solve, block=fq.KernelBlock(reads=3))
    with monkeypatch.context() as patch:
        in_all = counted(patch, stage)
        unbroken = solve(PROBLEM, EPS)
    with monkeypatch.context() as patch:
        counted(patch, stage, interrupt_at=2)
        with pytest.raises(KeyboardInterrupt):
            solve(PROBLEM, EPS, checkpoint=file)
    with file.open("ab") as killed_while_writing:
        killed_while_writing.write(tail)
    left = counted(monkeypatch, stage)
    for _ in range(2):
        resumed = solve(PROBLEM, EPS, checkpoint=file)
        assert len(left) == len(in_all) - 1
        found, wanted = ([x.error, *x.q(0, S, 0.15)] for x in (resumed, unbroken))
        # A GPU adds up gradients in no fixed order, so even two unbroken runs differ there.
        np.testing.assert_allclose(found, wanted, 0, 0 if jax.default_backend() == "cpu" else 1e-5)


def test_no_other_file_is_used_or_overwritten(tmp_path):
    fq.solve(fq.gallery.merton(), 0.1, method="grid", checkpoint=tmp_path / "run").save(
        tmp_path / "solution"
    )
    (tmp_path / "notes").write_text("my notes\n")
    causes = {"run": "differs in: diffusion", "solution": "holds a solution", "notes": "is not a"}
    for name, cause in causes.items():
        before = (tmp_path / name).read_bytes()
        with pytest.raises(fq.StorageError, match=cause):
            fq.solve(fq.gallery.merton(0.4), 0.1, checkpoint=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_a_stored_box_names_the_same_stages_as_a_new_one():
    """A stage's key holds the structure of its inputs, and a resumed family's come from a file."""
    box = fq.Box([0], [1])
    stored = schema.loaded(2, schema.dumped(box))
    assert str(jax.tree.structure(stored)) == str(jax.tree.structure(box))
