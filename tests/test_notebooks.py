import os
import re
import shutil

import nbformat
import pytest
from nbclient import NotebookClient
from support import NO_COMPILER, RECORDED, ROOT


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("tune_and_train", r"Best config.*The loss fell from \d\.\d\d to 0\."),
        ("plan_without_a_gpu", r"Fits: False.*activations.*activation_checkpointing_enable"),
        ("analyse_a_run", r"Speed-up.*peak_mib.*Slice Plot"),
    ],
)
def test_a_notebook_runs(tmp_path, name, expected):
    shutil.copytree(RECORDED, tmp_path / "trials/recorded")
    folder = tmp_path / "notebooks"
    folder.mkdir()
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    for cell in notebook.cells:  # fewer layers and longer rows need as much memory, and are dry-run far sooner
        cell.source = cell.source.replace('"num_hidden_layers": 32', '"num_hidden_layers": 6').replace("8192", "32768")
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute(
        env=os.environ | NO_COMPILER
    )
    assert re.search(expected, str([cell.get("outputs") for cell in notebook.cells]), re.DOTALL)
