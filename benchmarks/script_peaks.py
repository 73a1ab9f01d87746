"""Dry runs of real frameworks' own commands, against the peaks of the same commands on two real CPU ranks."""

import argparse
import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile

import pandas as pd
from environments import DEFAULT_FOLDER, ROOT, build
from frameworks import CASES
from harness import open_harness

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.spec.estimate import Estimate
from autotune.tuning.planner import open_planner

TARGET_PERCENT = 2
# The first is the command as it stands, in stage 3. The small bucket keeps one buffer from being all of the peak.
CHANGES = (
    {},
    {"micro_batch": 2, "checkpointing": False},
    {"zero_stage": 2, "micro_batch": 2, "checkpointing": True, "reduce_bucket_size": 10_000},
)


def compare(name, environment):
    """Gives a row for each config. The dry runs are those of `estimate`, which has seen no real run."""
    job = read_job(None, {"command": shlex.split(CASES[name][1]), "python": str(environment), "gpus": 2})
    with open_planner(Inputs.read(job)) as planner, open_harness(2, planner.inputs.python) as harness:
        space = planner.space()
        assert space.setup.script.dry_route == "script", space.setup.script.why_not_dry
        for changes in CHANGES:
            knobs = space.nearest(space.baseline | changes) | changes if changes else space.baseline
            estimate = planner.estimator(space.setup, knobs)
            assert isinstance(estimate, Estimate), estimate
            record = harness.run(build_trial(space.setup, estimate.knobs))
            assert record.status == "ok", record.reason
            yield {
                "case": name,
                **{knob: record.knobs[knob] for knob in ("zero_stage", "micro_batch", "checkpointing")},
                "length": space.setup.seq_len,
                "real KiB": round(record.peak_bytes / 1024),
                "error %": round(100 * (estimate.peak_bytes / record.peak_bytes - 1), 2),
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["trl-sft", "trl-dpo", "llama-factory"], help=", ".join(CASES))
    parser.add_argument("--folder", default=DEFAULT_FOLDER, help="for the environments, of about 7 GB each")
    arguments = parser.parse_args()
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    rows = []
    for name in arguments.cases:
        environment = build(CASES[name][0], arguments.folder)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            shutil.copytree(ROOT / "trials/frameworks", folder, dirs_exist_ok=True)
            subprocess.run([environment / "bin/python", "prepare.py"], check=True, capture_output=True)
            for row in compare(name, environment):
                print(row, flush=True)
                rows.append(row)
    table = pd.DataFrame(rows)
    print(table.to_markdown(index=False))
    sys.exit(bool(table["error %"].abs().max() > TARGET_PERCENT))


if __name__ == "__main__":
    main()
