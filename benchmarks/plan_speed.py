"""The CPU time of a default `plan`, and its first config against that of a search by full dry runs.

python benchmarks/plan_speed.py [JOB.yaml ...] [--compare]    (by default Qwen3-8B at 8k, and a model of 126 layers)

The time is that of the command and all of its processes, with their imports. The search by full dry runs is the same
plan with no screening, which then refines for 48 dry runs. It takes many minutes.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import autotune
from autotune.knobs.registry import describe
from autotune.launch.estimator import Estimator
from autotune.worker import processes

TRIALS = Path(__file__).parents[1] / "trials"
JOBS = [TRIALS / "qwen3-8b-8k.yaml", TRIALS / "llama3.1-405b-8k.yaml"]


def cpu_seconds():
    """Gives the time of all processes that have ended. Only those that have been waited for are counted."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def show(title, plan, cpu, started):
    first = plan["shortlist"][0]
    print(f"  {title}: {cpu:.0f} CPU s, {time.monotonic() - started:.0f} s, {plan['dry_runs']} dry runs")
    tight = ", tight" if first["tight"] else ""
    print(f"    {first['predicted_tokens_per_s']:,.0f} tokens/s{tight}: {describe(first['knobs'])}", flush=True)
    return first["predicted_tokens_per_s"]


def default_plan(job, folder):
    before, started = cpu_seconds(), time.monotonic()
    command = [sys.executable, "-m", "autotune", "plan", job, "--json", "--out", folder]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return show("default", plan, cpu_seconds() - before, started)


def plan_by_full_dry_runs(job, folder):
    before, started = cpu_seconds() + time.process_time(), time.monotonic()
    with mock.patch.object(Estimator, "screen", return_value=None):
        plan = autotune.plan(job, out=folder, quiet=True).model_dump()
    return show("by full dry runs", plan, cpu_seconds() + time.process_time() - before, started)


def main():
    processes.adopt_orphans()  # a fork server is killed at the end, and nobody else would wait for it
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=Path, nargs="*", default=JOBS)
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    for job in arguments.jobs:
        print(job.name)
        with tempfile.TemporaryDirectory() as folder:
            speed = default_plan(job, Path(folder, "default"))
            if arguments.compare:
                ratio = speed / plan_by_full_dry_runs(job, Path(folder, "full"))
                print(f"  the default plan's first config has {ratio:.3f} of the other's speed")


if __name__ == "__main__":
    main()
