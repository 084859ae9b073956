"""Both notebooks run from top to bottom, with the shipped agents."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from support import TESTS

DOCS = TESTS.parent / "docs"


def run_notebook(notebook):
    """Returns the source that it showed."""
    NotebookClient(notebook, timeout=600, startup_timeout=300, resources={"metadata": {"path": DOCS}}).execute()
    outputs = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output for output in outputs) >= 5
    return "".join(output.get("text/markdown", "") for output in outputs)


def losses(script):
    return re.findall(r"^def \w+_loss\(.*", (TESTS.parent / script).read_text(), re.MULTILINE)


def test_mssa_shows_every_loss():
    shown = run_notebook(nbformat.read(DOCS / "mssa.ipynb", 4))
    assert [loss for loss in losses("mssa_sac.py") if loss not in shown] == []


def test_unreal_shows_every_loss_and_its_exercise_trains(tmp_path):
    notebook, called = nbformat.read(DOCS / "unreal.ipynb", 4), tmp_path / "called"
    exercise = re.search(r"```python\n(.*)```", notebook.cells[-1].source, re.DOTALL)[1]
    exercise = exercise.replace("100_000", f"20, workers=1, num_envs=1, run_dir={str(tmp_path / 'run')!r}")
    exercise = exercise.replace("    return", f"    Path({str(called)!r}).touch()\n    return")
    notebook.cells.append(nbformat.v4.new_code_cell(exercise))
    shown = run_notebook(notebook)
    assert [loss for loss in losses("unreal_a3c.py") if loss not in shown] == []
    assert called.exists()  # the worker used the replaced function


@pytest.mark.parametrize("name", ["mssa", "unreal"])
def test_a_notebook_is_small_enough_for_github(name):
    assert (DOCS / f"{name}.ipynb").stat().st_size < 1e6
