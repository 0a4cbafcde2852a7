"""A file from a stranger runs only array arithmetic, and a small file takes little memory."""

import dataclasses
import io
import json
import pathlib
import re
import tracemalloc
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import fbsde_q as fq
from fbsde_q._io import files, schema, solutions
from fbsde_q._io.exported import Exported
from fbsde_q._io.program import Constant, Instruction, Program
from tests.files.samples import given

FOLDER = pathlib.Path(__file__).parent
BODY = solutions.read(FOLDER / "format_2" / "programs.fbq")[1]
HUGE = 10**9


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.fbq"


def assert_refused(file, body, cause):
    files.replace(file, "solution", body)
    tracemalloc.start()
    try:
        with pytest.raises(fq.StorageError, match=cause):
            fq.load(file)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def with_member(member, uses=1, compression=zipfile.ZIP_STORED, entries=1):
    """Add the array `extra` to a sound file, and name it in the outline so many times."""
    arrays = dict(np.load(io.BytesIO(BODY)))
    outline = json.loads(arrays["outline"].tobytes())
    outline["dict"]["extra"] = [{"array": "extra"}] * uses
    arrays["outline"] = np.frombuffer(json.dumps(outline).encode(), np.uint8)
    np.savez(body := io.BytesIO(), **arrays)
    with zipfile.ZipFile(body, "a") as archive:
        archive.writestr("extra.npy", member, compression)
        archive.filelist += archive.filelist[-1:] * (entries - 1)
    return body.getvalue()


def member(shape, size, dtype="|u1"):
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(found := io.BytesIO(), header)
    return found.getvalue() + bytes(size)


ARCHIVES = {
    "compressed": lambda: with_member(member((10**7,), 10**7), compression=zipfile.ZIP_DEFLATED),
    "named often": lambda: with_member(member((10**5,), 10**5), uses=1000),
    "listed often": lambda: with_member(member((10**5,), 10**5), entries=1000),
    "claimed": lambda: with_member(member((HUGE,), 8)),
    "empty": lambda: with_member(member((HUGE, 0), 0)),
    "of no size": lambda: with_member(member((HUGE,), 0, "|V0")),
}


@pytest.mark.parametrize("name", ARCHIVES)
def test_an_archive_that_would_swell(name, file):
    assert_refused(file, ARCHIVES[name](), "altered")


@pytest.mark.parametrize(("field", "count"), [("steps", HUGE), ("steps", 10**6), ("degree", HUGE)])
def test_a_count_that_would_swell(field, count, file):
    arrays = dict(np.load(io.BytesIO(BODY)))
    text = re.sub(rf'"{field}": \d+', f'"{field}": {count}', arrays["outline"].tobytes().decode())
    np.savez(body := io.BytesIO(), **arrays | {"outline": np.frombuffer(text.encode(), np.uint8)})
    assert_refused(file, body.getvalue(), "altered")


def with_terminal(function):
    stored = schema.loaded(files.FORMAT, BODY)
    model = stored["solution"].model.with_functions({"terminal": function})
    return schema.dumped(
        stored | {"solution": dataclasses.replace(stored["solution"], model=model)}
    )


def program(*instructions, shape=(1,)):
    return Program(((shape, "float32"),), instructions, (Constant(0.0, "float32"),))


def spread(*shape):
    return Instruction("broadcast_in_dim", (0,), {"shape": shape, "broadcast_dimensions": (0,)})


def looped(**options):
    options = {"body": program(), "counts": (1, 0), "length": 2, "reverse": False} | options
    return program(Instruction("scan", (0,), options))


PROGRAMS = {
    "one array": (program(spread(HUGE)), "needs 1,000,000,000 numbers"),
    "empty array": (program(spread(HUGE, 0)), "needs 1,000,000,000 numbers"),
    "many arrays": (
        program(*[spread(10**5)] * 9, Instruction("polynomial", tuple(range(1, 10)), {})),
        "numbers at one point",
    ),
    "many variables": (
        program(spread(HUGE), Instruction("unstack", (1,), {"axis": 0})),
        "splits an array",
    ),
    "rows of a loop": (looped(length=HUGE), "numbers at one point"),
    "body of a loop": (looped(body=program(spread(HUGE))), "numbers at one point"),
    "unrolled": (looped(unroll=True), "does not know 'unroll'"),
    "rule": (
        program(
            Instruction("custom_jvp", (0,), {"function": program(), "rule": program(spread(HUGE))})
        ),
        "numbers at one point",
    ),
    "inputs": (program(spread(HUGE), shape=(HUGE,)), "altered"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_that_would_swell(name, file):
    assert_refused(file, with_terminal(PROGRAMS[name][0]), PROGRAMS[name][1])


def code(function, *targets):
    """Export a payoff of many rows as a save does, but with none of its checks."""
    checks = [export.DisabledSafetyCheck.custom_call(x) for x in targets]
    rows = jax.ShapeDtypeStruct((*export.symbolic_shape("rows"), 1), "float32")
    whole = jax.jit(lambda s: (function(s)[:, 0], (s,), s[:, None]))
    made = export.export(whole, disabled_checks=checks)(rows)
    return Exported("terminal", bytes(made.serialize()), jax.__version__)


def foreign(s):
    return jax.ffi.ffi_call("no_such_target", jax.ShapeDtypeStruct(s.shape, s.dtype))(s)


def doubling(s):
    function = jnp.sin
    for _ in range(18):
        function = jax.jit(lambda x, inner=function: inner(inner(x)))
    return function(s)


CODES = {
    "custom call": (foreign, "calls 'no_such_target'"),
    "hidden call": (lambda s: jax.lax.cond(s.sum() > 0, foreign, jnp.sin, s), "no_such_target"),
    "array": (lambda s: jnp.sort(s * jnp.ones(HUGE))[:, :1], "numbers at one point"),
    "calls": (doubling, "operations"),
}


@pytest.mark.parametrize("name", CODES)
def test_exported_code_that_does_more_than_it_may(name, file):
    function, cause = CODES[name]
    assert_refused(file, with_terminal(code(function, "no_such_target")), cause)


def test_exported_code_that_is_small_for_one_row_only(file):
    def cubic(s):
        return jnp.sort(jnp.broadcast_to(s, (s.shape[0], s.shape[0] ** 2)))[:, :1]

    files.replace(file, "solution", with_terminal(code(cubic)))
    with pytest.raises(fq.StorageError, match="numbers at one point"):
        fq.load(file).value(1, 0)


def test_the_problem_opens_a_file_whose_functions_are_refused(file):
    files.replace(file, "solution", with_terminal(program(spread(HUGE))))
    assert fq.load(file, given("programs")).converged


def test_the_sound_versions_of_those_files_open(file):
    sound = program(spread(10**5)), looped(), code(jnp.sin)
    for body in with_member(member((8,), 8)), *map(with_terminal, sound):
        files.replace(file, "solution", body)
        assert fq.load(file).converged
