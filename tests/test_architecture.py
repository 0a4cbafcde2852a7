"""The package's parts are those of docs/architecture.md, and import each other one way."""

import ast
import graphlib
import pathlib
import re

ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "fbsde_q"


def imports():
    """Map each part of the package to the other parts that it imports."""
    found = {}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).with_suffix("").parts
        nodes = ast.walk(ast.parse(path.read_text()))
        outside = (x for x in nodes if isinstance(x, ast.ImportFrom) and x.level == len(own))
        parts = {x.module.split(".")[0] if x.module else y.name for x in outside for y in x.names}
        found.setdefault(own[0], set()).update(parts)
    return found


def test_imports_run_down_the_table():
    table = (ROOT / "docs/architecture.md").read_text().split("##")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    rows = {name: k for k, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}
    graph = imports()
    del graph["__init__"]
    assert {*graph} == {*rows}
    upward = [(x, y) for x, parts in graph.items() for y in parts & {*rows} if rows[y] < rows[x]]
    assert upward == []
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a cycle within a row.
