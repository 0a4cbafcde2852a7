import os
import pathlib
import re
import subprocess
import sys

import matplotlib.pyplot as plt
import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}
BLOCKS = {name: re.findall(r"```(\S+).*?\n(.*?)```", x, re.DOTALL) for name, x in PAGES.items()}
# Sphinx's directives run in `nox -s docs`, and so does the README's install command.
PROGRAMS = {name: [x for x in blocks if x[0][0] != "{"] for name, blocks in BLOCKS.items()}


SLOW = {"calibration.md": pytest.mark.slow}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=SLOW.get(x, ())) for x in sorted(PROGRAMS) if PROGRAMS[x]]
)
def test_the_examples_run(name, capfd, tmp_path, monkeypatch, request):
    request.addfinalizer(lambda: plt.close("all"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    names = {}
    for language, code in PROGRAMS[name]:
        assert language in ("python", "sh")
        if file := re.match(r"# (\w+\.py)\n", code):
            (tmp_path / file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif name != "README.md":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            continue
        printed = capfd.readouterr().out
        assert printed or file or "print(" not in code
        assert not re.search(r"\bnan\b", printed)
        if published := re.search(r"sol\.error\)  # .* give ([\d.]+)\.$", code, re.MULTILINE):
            value, error = map(float, printed.splitlines()[0].split())
            assert abs(value - float(published[1])) <= error
        if "throw=False" not in code:
            made = (x for key, x in names.items() if re.search(rf"\b{key} = fq\.solve\(", code))
            assert all(0 <= sol.error <= sol.report.eps for sol in made)


def test_the_list_of_long_tests_names_only_tests_that_exist():
    for line in (ROOT / "tests/long.txt").read_text().splitlines()[1:]:
        file, name = line.partition("[")[0].split("::")
        assert f"def {name}(" in (ROOT / "tests" / file).read_text()


def test_ci_runs_the_commands_of_the_readme():
    install, test = (code.strip() for language, code in BLOCKS["README.md"] if language == "sh")
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] == test
    assert "pip install" in install
