import dataclasses
import io
import os
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fbsde_q as fq
from fbsde_q._io import files
from fbsde_q._io.schema import RECORDS
from tests.helpers import problem

MODEL = {
    "drift": lambda t, s, a: a - s,
    "diffusion": lambda t, s, a: 0.3 + 0.1 * jnp.sin(s),
    "reward": lambda t, s, a: s**2 + a**2,
    "terminal": lambda s: jnp.cos(s),
    "states": fq.Box([-1], [1], names="x"),
    "actions": fq.Box([-1], [1]),
    "delta": 0.25,
    "minimize": True,
}
S = np.linspace(-1, 1, 23)


def answers(sol):
    t = np.append(sol.times, 1)[:, None]
    found = sol.q(t, S, -0.2), sol.value(t, S), sol.policy(t, S), sol.stop(t, S), sol.z(t, S)
    return np.concatenate([np.ravel(x) for x in found])


@pytest.fixture(scope="module")
def sol():
    return fq.solve(problem(**MODEL), 1e-2)


@pytest.fixture
def file(sol, tmp_path):
    sol.save(tmp_path / "a.fbq")
    return tmp_path / "a.fbq"


def test_a_loaded_solution_needs_no_problem(sol, file):
    loaded = fq.load(str(file))
    np.testing.assert_allclose(answers(loaded), answers(sol), atol=1e-6)
    assert (repr(loaded), repr(loaded.report)) == (repr(sol), repr(sol.report))
    assert abs(jax.jit(loaded.value)(0.0, 0.3) - sol.value(0, 0.3)) < 1e-6
    assert loaded.simulate(0.3, 99).mean == pytest.approx(sol.simulate(0.3, 99).mean, abs=1e-4)
    again = fq.solve_fixed(problem(**MODEL), loaded.plan, loaded.network)
    np.testing.assert_allclose(again.value(0, S), sol.value(0, S), atol=1e-5)
    loaded.save(file)
    np.testing.assert_array_equal(answers(fq.load(file, problem(**MODEL))), answers(sol))


@pytest.mark.parametrize(
    "more",
    [
        {"stopping": lambda t, s: 1.1 - s * t, "feasible": lambda t, s, a: a[0] <= s[0] ** 2},
        {"delta": None, "states": fq.Box([-1], [1], [("absorb", "reflect")]), "exit_value": 0.5},
    ],
)
def test_every_feature_is_stored(more, tmp_path):
    sol = fq.solve(problem(**MODEL | more), 0.1, method="grid")
    sol.save(tmp_path / "a")
    np.testing.assert_allclose(answers(fq.load(tmp_path / "a")), answers(sol), atol=1e-6)


@pytest.mark.parametrize("block", [fq.DenseBlock, fq.FourierBlock, fq.DeepONetBlock])
def test_every_block_is_stored(block, tmp_path):
    given = problem(**MODEL | {"actions": fq.Discrete([-0.2, 0.2]), "delta": 0.5})
    sol = fq.solve(given, 0.3, block=block(), throw=False)
    sol.save(tmp_path / "a")
    loaded = fq.load(tmp_path / "a")
    again = fq.solve_fixed(given, loaded.plan, loaded.network)
    np.testing.assert_allclose(again.value(0, S), sol.value(0, S), atol=1e-4)


def test_the_schema_names_every_field_and_no_class():
    classes = {kind.__name__ for kind, _ in RECORDS.values()}
    for name, (kind, fields) in RECORDS.items():
        assert name not in classes
        assert not any(field.startswith("_") for field in fields)
        if dataclasses.is_dataclass(kind):
            stored = (x for x in dataclasses.fields(kind) if x.metadata.get("stored", True))
            needed = {x.name for x in stored if not callable(x.default)}
            assert needed <= {*fields.values()}
        else:
            assert {*kind._fields} == {*fields.values()}


def flipped(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:30], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: flipped(data, len(data) // 2), "checksum"),
        (lambda data: flipped(data, 2), "not a solution"),
        (lambda data: data + b"\n", "altered"),
        (lambda data: data.replace(b"solution 2 ", b"solution 3 ", 1), "newer format 3"),
    ],
)
def test_a_damaged_file_names_the_cause(file, damage, cause):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(fq.StorageError, match=cause):
        fq.load(file)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"diffusion": lambda t, s, a: 0.301 + 0.1 * jnp.sin(s)}, "diffusion"),
        ({"discount": 0.01}, "discount"),
        ({"stopping": 5}, "stopping"),
        ({"delta": 0.5}, "delta"),
        ({"minimize": False}, "minimize"),
    ],
)
def test_another_problem_is_refused(file, change, name):
    with pytest.raises(fq.StorageError, match=f"another problem, which differs in: {name}.$"):
        fq.load(file, problem(**MODEL | change))


def test_the_same_problem_in_other_words_is_not(file):
    reworded = {"reward": lambda t, s, a: a @ a + s[0] * s[0], "states": fq.Box(-1, 1)}
    assert fq.load(file, problem(**MODEL | reworded)).converged


def test_a_failed_save_leaves_the_old_file_whole(sol, file, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(fq.StorageError, match="No space left"):
        sol.save(file)
    assert file.read_bytes() == before
    assert list(file.parent.iterdir()) == [file]


def test_a_missing_place(sol, tmp_path):
    for action in (fq.load, sol.save):
        with pytest.raises(fq.StorageError, match="No such file"):
            action(tmp_path / "nowhere" / "a")


def test_precisions(sol, file):
    single = answers(sol)
    with jax.enable_x64():
        np.testing.assert_allclose(answers(fq.load(file)), single, atol=1e-4)
        fq.solve(problem(reward=1), 1e-9, method="grid").save(file)
    with pytest.raises(fq.StorageError, match="jax_enable_x64"):
        fq.load(file)


def test_what_is_not_a_plain_writable_file_is_left_alone(sol, file, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (loop := tmp_path / "loop").symlink_to("loop")
    file.chmod(0o444)
    causes = {pipe: "not a regular file", loop: "symbolic links", file: "read-only"}
    for path, cause in causes.items():
        with pytest.raises(fq.StorageError, match=cause):
            sol.save(path)
    assert (pipe.is_fifo(), loop.is_symlink()) == (True, True)
    with pytest.raises(fq.StorageError, match="not a regular file"):
        fq.load(pipe)


def test_a_tilde_and_a_disk_without_modes(sol, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "chmod", refuse)
    for _ in range(2):
        sol.save("~old.fbq")
    assert fq.load(tmp_path / "~old.fbq").error == sol.error


def test_a_body_that_was_altered_and_signed_again_opens_or_is_refused(file):
    rng, outcomes = np.random.default_rng(0), set()
    arrays = dict(np.load(io.BytesIO(file.read_bytes().partition(b"\n")[2])))
    text = arrays["outline"].tobytes().decode()
    words = list(re.finditer(r'"[^"]*"|[-\d.e]+|null|true|false', text))
    for _ in range(150):
        word, other = (words[k] for k in rng.integers(len(words), size=2))
        changed = text[: word.start()] + other[0] + text[word.end() :]
        altered = arrays | {"outline": np.frombuffer(changed.encode(), np.uint8)}
        np.savez(body := io.BytesIO(), **altered)
        files.replace(file, "solution", body.getvalue()[: None if rng.random() < 0.9 else 999])
        try:
            outcomes.add(type(fq.load(file)))
        except fq.StorageError:
            outcomes.add(fq.StorageError)
    assert outcomes == {fq.Solution, fq.StorageError}
