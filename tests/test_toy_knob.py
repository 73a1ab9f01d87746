"""Follows the steps of "Adding a knob" in docs/architecture.md, in a copy of the product."""

import os
import shutil
import subprocess
import sys

from support import NO_COMPILER, ROOT

TOY = ROOT / "tests/toy_knob"


def test_a_knob_needs_one_file_on_each_side(tmp_path):
    product = tmp_path / "product"
    for folder in ("autotune", "search_spaces"):
        shutil.copytree(ROOT / folder, product / folder)
    shutil.copy(TOY / "tuner_side.py", product / "autotune/knobs/families/pause.py")
    shutil.copy(TOY / "worker_side.py", product / "autotune/training/patches/pause.py")
    with (product / "search_spaces/default.yaml").open("a") as default_space:
        default_space.write("  pause_ms: auto\n")

    command = [sys.executable, "-m", "pytest", TOY / "checks.py", f"--basetemp={tmp_path / 'checks'}"]
    environment = os.environ | NO_COMPILER | {"PYTHONPATH": str(product)}
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
