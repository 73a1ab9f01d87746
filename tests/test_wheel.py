import subprocess
import sys
from pathlib import Path

from support import WITH_COMPILER, autotune


def test_the_wheel_runs_the_built_in_job_outside_the_checkout(tmp_path):
    checkout, site = Path(__file__).parents[1], tmp_path / "site-packages"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, checkout], check=True)
    environment = {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1", "TORCH_EXTENSIONS_DIR": str(tmp_path / "ops")}
    environment |= WITH_COMPILER  # as a user has it
    where = autotune(cwd=tmp_path, environment=environment, program=["-c", "import autotune; print(autotune.__file__)"])
    assert where.stdout.startswith(str(site))
    arguments = ["run", "--trials", 1, "--baseline", "zero_stage=1", "--global-batch", 2, "--space", "quick"]
    done = autotune(*arguments, cwd=tmp_path, environment=environment, program=[site / "bin/autotune"])
    assert done.status == 0, done.stderr
    assert not (tmp_path / "ops").exists()  # nothing had to be compiled
    assert "built-in job" in done.stderr
    assert "which is your config" in done.stdout  # with --baseline it is no longer the stock one
    assert len(list(tmp_path.glob("runs/*/report.html"))) == 1
