"""Dry runs against two real CPU ranks, for a small model of each kind in kinds/*.json, under stages 2 and 3."""

import argparse
import json
import sys
from pathlib import Path

import pandas as pd
from harness import open_harness

from autotune.knobs.build import build_trial
from autotune.spec.errors import BadInput
from autotune.spec.estimate import Estimate
from autotune.spec.trial import TrialLength

TARGET_PERCENT = 1
JOB = {"seq_len": 64, "global_batch": 4, "precision": "bf16"}
# A bucket of the usual size would be nearly all of a small model's peak, and hide any error in the rest.
KNOBS = {"micro_batch": 2, "optimizer": "adamw_torch", "reduce_bucket_size": 10_000}


def read_kinds():
    kinds = {}
    for path in sorted((Path(__file__).parent / "kinds").glob("*.json")):
        kinds |= json.loads(path.read_text())
    return kinds


def compare(harness, job, stage):
    try:
        space = harness.space(**JOB | job | {"baseline": KNOBS | job.get("baseline", {}) | {"zero_stage": stage}})
    except BadInput as error:
        return {"problem": f"refused: {error}"}
    estimate = harness.estimator(space.setup, space.baseline)
    if not isinstance(estimate, Estimate):
        return {"problem": f"no estimate: {estimate.reason}"}
    record = harness.run(build_trial(space.setup, space.baseline, TrialLength(least_timed=1, most_timed=1)))
    if record.status != "ok":
        return {"problem": f"the trial failed: {record.reason}"}
    return {
        "phase": record.peak_phase,
        "MiB": record.peak_bytes / 2**20,
        "error %": 100 * (estimate.peak_bytes / record.peak_bytes - 1),
    }


def main():
    kinds = read_kinds()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help="a part of a kind's name (default: all)")
    wanted = parser.parse_args().kinds or [""]
    names = [name for name in kinds if any(part in name for part in wanted)]
    if not names:
        parser.error(f"the kinds are: {'; '.join(kinds)}")
    with open_harness(2) as harness:
        rows = [
            {"kind": name, "stage": stage} | compare(harness, kinds[name], stage) for name in names for stage in (2, 3)
        ]
    table = pd.DataFrame(rows, columns=["kind", "stage", "phase", "MiB", "error %", "problem"])
    errors = table["error %"].abs()
    missed, failed = (errors > TARGET_PERCENT).sum(), table["problem"].notna().sum()
    print(table.round(2).to_string(index=False, na_rep=""))
    print(f"{len(table)} configs: median {errors.median():.3f}%, worst {errors.max():.2f}%")
    print(f"{missed} over {TARGET_PERCENT}%, {failed} not compared")
    sys.exit(bool(missed or failed))


if __name__ == "__main__":
    main()
