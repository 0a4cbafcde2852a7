"""Files of format 1, which every release must open. Never write them anew: migrate.

`expected.json` holds what the release that wrote them answered.
"""

import json
import pathlib
import shutil

import jax
import pytest

import fbsde_q as fq
from tests.files.samples import PROBLEMS, answers, given
from tests.helpers import states

FOLDER = pathlib.Path(__file__).with_name("format_1")
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.filterwarnings("ignore:.*(cannot be stored|not feasible)")
@pytest.mark.parametrize("name", PROBLEMS)
def test_it_answers_as_when_it_was_saved_and_when_saved_again(name, tmp_path):
    with jax.enable_x64(name == "float64"):
        # A later JAX may be unable to read the functions, so the problem stands in for them.
        old = fq.load(FOLDER / f"{name}.fbq", given(name))
        old.save(tmp_path / "again")
        for sol in old, fq.load(tmp_path / "again", given(name)):
            found = answers(sol, name)
            assert json.loads(json.dumps(found["facts"])) == EXPECTED[name]["facts"]
            for key, numbers in EXPECTED[name]["numbers"].items():
                assert found["numbers"][key] == pytest.approx(numbers, abs=1e-4, rel=1e-6), key


def test_a_table_answers_without_the_problem():
    sol, expected = fq.load(FOLDER / "network.fbq"), EXPECTED["network"]["numbers"]["value"]
    assert sol.value(0, states(given("network"), 5)) == pytest.approx(expected[:5], abs=1e-4)


def test_a_checkpoint_still_serves_its_problem(tmp_path):
    file = shutil.copy(FOLDER / "run.checkpoint", tmp_path)
    for _ in range(2):
        assert fq.solve(given("network"), 0.1, method="grid", checkpoint=file).converged
    with pytest.raises(fq.StorageError, match="checkpoint of another problem"):
        fq.solve(given("sparse"), 0.1, method="grid", checkpoint=file)
