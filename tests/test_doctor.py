"""`doctor`, and Ray's start, on a machine that is too loaded for Ray's own patience."""

import contextlib
import re
from pathlib import Path

from support import autotune

from autotune.launch.pool import Pool


def test_ray_starts_however_long_its_agents_take(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\n"
        "if any(word.endswith(('dashboard/agent.py', 'agent/main.py')) for word in sys.orig_argv[:3]):\n"
        f"    open('{tmp_path}/stalled', 'w')\n"
        "    time.sleep(600)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with contextlib.closing(Pool(None, tmp_path / "ray.log")) as pool:
        assert pool.connect(1, 1, lambda: None) == 1
        assert pool.reserve(1, lambda: None).device == "cpu"
    assert (tmp_path / "stalled").exists()


def test_doctor_tries_ray_three_times_and_keeps_the_log_that_it_names(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'autotune.launch.ray_driver' in sys.orig_argv:\n"
        "    print('last words', flush=True)\n"
        "    os._exit(1)\n"
    )
    done = autotune("doctor", cwd=tmp_path, environment={"PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)})
    assert (done.status, done.stderr.count("Trying again."), "Traceback" in done.stderr) == (1, 2, False)
    named = Path(re.search(r"Error: .*see (\S+ray\.log)", done.stderr)[1])
    assert named.read_text() == "last words\n" * 3
