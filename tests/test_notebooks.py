from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"), key=lambda path: int(path.stem.partition("-")[0]))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
@pytest.mark.slow
@pytest.mark.sampled(4, rest="long")
def test_notebook_runs(path, model_folder):
    notebook = nbformat.read(path, as_version=4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert any(cell.outputs for cell in code) and path.stat().st_size < 500_000
    assert code[0].source.startswith("MODEL = ")
    if "/" in code[0].source.splitlines()[0]:  # A checkpoint, not a model type: use a small one.
        code[0].source += f"\nMODEL, STEPS = {model_folder!r}, 2"
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": FOLDER}}).execute()
