import pathlib
import re

import pytest

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))}


@pytest.mark.parametrize("name", sorted(name for name in PAGES if "```python" in PAGES[name]))
def test_the_examples_run(name, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[name], re.DOTALL)), {})
    printed = capsys.readouterr().out
    assert printed
    assert "nan" not in printed


def test_ci_runs_the_command_of_the_readme():
    assert (ROOT / ".ci/run").read_text().splitlines()[-1] in PAGES["README.md"]
