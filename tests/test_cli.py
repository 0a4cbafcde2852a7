import json
import os
import pathlib
import subprocess
import sys

import jax
import pytest

import fbsde_q as fq
from _fbsde_q_command import main
from benchmarks import practice
from fbsde_q._io import code_cache

MODEL = """
import fbsde_q as fq
print("a stray line")
problem = fq.Problem(reward=2, states=fq.Box([0], [1]), horizon=1, delta=0.5)
def broken():
    return 1 / 0
def forgetful():
    problem
"""


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my model.py").write_text(MODEL)


def test_solve_prints_the_report(capsys):
    assert main(["solve", "merton", "--eps", "1e-2"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("converged")
    assert "network" in output
    assert "layer" not in output


def test_arguments_names_and_details(capsys):
    given = ["--arg", "volatility=0.4", "--arg", "delta = .5", "--eps", "1e-2", "--out", "a.fbq"]
    assert main(["solve", "bermudan_put", *given]) == 0
    output = capsys.readouterr().out
    assert "state price" in output
    assert ", price=" in output
    assert fq.load("a.fbq", fq.gallery.bermudan_put(0.4, 0.5)).converged
    assert main(["show", "a.fbq", "--details"]) == 0
    assert "layer  defect" in capsys.readouterr().out


def test_from_a_file_to_a_file(capsys):
    options = ["--eps", "1e-3", "--method", "grid", "--out", "a.fbq", "--plot", "a.png", "--json"]
    assert main(["solve", "my model.py:problem", *options]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["converged"], facts["method"]) == (True, "grid")
    assert fq.load("a.fbq").value(0, 0.5) == pytest.approx(2)
    assert pathlib.Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert main(["show", "a.fbq", "--json", "--plot", "b.svg"]) == 0
    assert json.loads(capsys.readouterr().out) == facts


def test_other_spaces(capsys):
    command = ["solve", "my model.py", "--eps", "1e-3", "--method", "grid", "--json"]
    assert main([*command, "--representation", "sparse"]) == 0
    assert "sparse nodes" in json.loads(capsys.readouterr().out)["plan"]
    assert main([*command, "--start", "0.5"]) == 0
    assert json.loads(capsys.readouterr().out)["bounds"] == pytest.approx([2, 2], abs=1e-3)


def test_continuous_control_takes_finite_differences(capsys):
    assert main(["solve", "heston_put", "--eps", "1e-2", "--out", "a.fbq", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["method"], "finite differences" in facts["plan"]) == ("grid", True)
    true_error = practice.quoted("heston_put")[2]
    assert true_error(fq.load("a.fbq")) <= facts["error"] <= 1e-2
    assert main(["show", "a.fbq", "--json", "--plot", "a.png"]) == 0
    assert json.loads(capsys.readouterr().out) == facts


def test_list(capsys):
    assert main(["list"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == fq.gallery.__all__


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["solve", "lq", "--eps", "-1"], "eps must be"),
        (["solve", "lq", "--eps", "1e-9"], "float64"),
        (["solve", "pendulm", "--eps", "1"], "Did you mean 'pendulum'"),
        (["solve", "none.py:problem", "--eps", "1"], "no file none.py"),
        (["solve", "my model.py:other", "--eps", "1"], "It has: problem, broken, forgetful"),
        (["solve", "my model.py:forgetful", "--eps", "1"], "returned None"),
        (["solve", "lq", "--eps", "1", "--out", "a", "--checkpoint", "./a"], "different files"),
        (["solve", "my model.py:broken", "--eps", "1"], "line 6: ZeroDivisionError"),
        (["solve", "lq", "--eps", "1", "--out", "none/a"], "does not exist"),
        (["solve", "lq", "--eps", "1", "--plot", "a.xyz"], "extension"),
        (["solve", "lq", "--eps", "1", "--arg", "n"], "NAME=VALUE"),
        (["solve", "lq", "--eps", "1", "--arg", "m=2"], "It takes n,"),
        (["solve", "lq", "--eps", "1", "--arg", "n=two"], "Cannot make lq"),
        (["solve", "my model.py", "--eps", "1", "--arg", "n=2"], "needs a function"),
        (["show", "my model.py"], "not a solution"),
    ],
)
def test_a_failure_is_one_message(arguments, cause, capsys):
    assert main(arguments) == 1
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message


def test_an_interrupt_that_python_would_drop_ends_the_command():
    pathlib.Path("slow.py").write_text(
        "class Hook:\n  def __del__(self): raise KeyboardInterrupt\nHook()\nprint('went on')"
    )
    command = [pathlib.Path(sys.executable).with_name("fbsde-q"), "solve", "slow.py", "--eps", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, "", "fbsde-q: interrupted.\n")


def test_help_imports_no_jax():
    code = "import _fbsde_q_command as c, sys; c.parser().print_help(); print('jax' in sys.modules)"
    root = pathlib.Path(__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    assert "show" in output
    assert output.endswith("False\n")


def entries(cache_home):
    return sorted((cache_home / "fbsde-q" / "compiled").glob("*-cache"))


def test_a_second_run_reads_the_compiled_code_of_the_first(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(pathlib.Path(fq.__file__).parents[1]))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)

    def run(volatility):
        code = "import sys, _fbsde_q_command as x; sys.exit(x.main())"
        given = f"solve bermudan_put --arg delta=None --arg volatility={volatility} --eps 0.05"
        done = subprocess.run([sys.executable, "-c", code, *given.split()], capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        return entries(tmp_path)

    first = run(0.3)
    assert any("advanced" in x.name for x in first)
    assert run(0.31) == first


@pytest.mark.parametrize("options", [[], ["--no-cache"]])
def test_the_cache_is_optional_and_leaves_no_setting_changed(options, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "new.py").write_text(f"{MODEL}\nimport jax\njax.jit(lambda x: x)(1)")
    before = dict(jax.config.values)
    assert main(["solve", "new.py", "--eps", "1", "--method", "grid", *options]) == 0
    assert bool(entries(tmp_path)) == (tmp_path / "fbsde-q").exists() == (not options)
    assert jax.config.values == before


def test_a_cache_that_cannot_be_made_stops_no_solve(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "my model.py"))
    assert main(["solve", "my model.py", "--eps", "1", "--method", "grid"]) == 0
    assert "compiled code is not kept" in capsys.readouterr().err


def test_the_cache_drops_its_oldest_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(code_cache, "_MOST_BYTES", 25)
    (folder := tmp_path / "fbsde-q" / "compiled").mkdir(parents=True)
    for age in range(3):
        (entry := folder / f"{age}-cache").write_bytes(bytes(10))
        os.utime(entry, (0, 100 - age))
    with code_cache.code_cache(True):
        assert [x.name for x in entries(tmp_path)] == ["0-cache", "1-cache"]
