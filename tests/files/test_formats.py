"""Files of each format, which every release must open. Never write them anew: migrate.

`expected.json` holds what the release that wrote them answered.
"""

import json
import pathlib
import shutil
import zipfile

import jax
import pytest

import fbsde_q as fq
from tests.files.samples import answers, given
from tests.helpers import states

FOLDER = pathlib.Path(__file__).with_name("format_1")
EXPECTED = {
    (folder.name, name): found
    for folder in sorted(FOLDER.parent.glob("format_*"))
    for name, found in json.loads((folder / "expected.json").read_text()).items()
}


@pytest.mark.filterwarnings("ignore:.*(cannot be stored|not feasible)")
@pytest.mark.parametrize(("folder", "name"), EXPECTED)
def test_it_answers_as_when_it_was_saved_and_when_saved_again(folder, name, tmp_path):
    with jax.enable_x64(name == "float64"):
        # A later JAX may be unable to read the functions, so the problem stands in for them.
        old = fq.load(FOLDER.with_name(folder) / f"{name}.fbq", given(name))
        old.save(tmp_path / "again")
        with zipfile.ZipFile(tmp_path / "again") as saved:
            assert not any(b"samples.py" in saved.read(x) for x in saved.namelist())
        for sol in old, fq.load(tmp_path / "again", given(name)):
            found = answers(sol, name)
            assert json.loads(json.dumps(found["facts"])) == EXPECTED[folder, name]["facts"]
            for key, numbers in EXPECTED[folder, name]["numbers"].items():
                assert found["numbers"][key] == pytest.approx(numbers, abs=1e-4, rel=1e-6), key


def test_a_table_answers_without_the_problem():
    sol = fq.load(FOLDER / "network.fbq")
    expected = EXPECTED["format_1", "network"]["numbers"]["value"]
    assert sol.value(0, states(given("network"), 5)) == pytest.approx(expected[:5], abs=1e-4)


def test_stored_programs_answer_without_the_problem():
    found = answers(fq.load(FOLDER.with_name("format_2") / "programs.fbq"), "programs")
    for key, numbers in EXPECTED["format_2", "programs"]["numbers"].items():
        assert found["numbers"][key] == pytest.approx(numbers, abs=1e-4), key


def test_a_checkpoint_still_serves_its_problem(tmp_path):
    file = shutil.copy(FOLDER / "run.checkpoint", tmp_path)
    for _ in range(2):
        assert fq.solve(given("network"), 0.1, method="grid", checkpoint=file).converged
    with pytest.raises(fq.StorageError, match="checkpoint of another problem"):
        fq.solve(given("sparse"), 0.1, method="grid", checkpoint=file)


@pytest.mark.parametrize("path", sorted(FOLDER.parent.glob("*/*.fbq")), ids=lambda x: x.stem)
def test_every_file_passes_the_checks_of_its_functions(path):
    with jax.enable_x64(path.stem == "float64"):
        assert fq.load(path).plan.max_memory > 0
