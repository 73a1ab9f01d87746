"""What the tests of deadlines and of closed terminals share, for sweeps and the service."""

import contextlib

import psutil
import yaml

from autotune.store.sweep_folder import SweepFolder

NO_TIME = {"time": "0.000001s"}
TOKEN = {"AUTOTUNE_TOKEN": "token"}


def write_sweep(folder, jobs, **keys):
    jobs = [{"name": name} | job for name, job in jobs.items()]
    (folder / "night.yaml").write_text(yaml.safe_dump({"time": "20m", "out": "out", "jobs": jobs} | keys))


def summary_in(folder):
    return SweepFolder(folder / "out").summary()


def job_process_of(pid):
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if "autotune.service.job_process" in child.cmdline():
                return child
    return None
