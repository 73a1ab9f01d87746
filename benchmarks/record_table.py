"""Runs every candidate of a job for real, and stores the table that `replay.py` searches.

python benchmarks/record_table.py trials/tables/NAME.yaml

Each candidate runs twice, in shuffled passes. The fastest ones run up to ten times, so that the table's best
is not just its luckiest.
"""

import json
import random
import statistics
import sys
import time
from pathlib import Path

import yaml
from harness import open_harness
from table import RECORDED_ACCUMULATION

from autotune.knobs.build import build_trial
from autotune.spec.trial import TrialLength

LENGTH = TrialLength(most_accumulation=RECORDED_ACCUMULATION)
PASSES = (None, None, 24, 24, 12, 12, 12, 6, 6, 6)  # how many of the fastest run in each


def main():
    path = Path(sys.argv[1])
    job = yaml.safe_load(path.read_text())
    with open_harness(job["gpus"]) as harness:
        space, rows = harness.space(**job), []
        for knobs in space.candidates():
            started = time.perf_counter()
            estimate = harness.estimator(space.setup, knobs).model_dump(exclude={"knobs"})
            rows.append(
                {"knobs": knobs, "estimate": estimate, "dry_seconds": time.perf_counter() - started, "runs": []}
            )
        assert space.baseline in [row["knobs"] for row in rows]
        due = rows
        for number, count in enumerate(PASSES):
            due = sorted(due, key=median_seconds)[:count] if count else due
            for row in random.Random(number).sample(due, len(due)):
                record = harness.run(build_trial(space.setup, row["knobs"], LENGTH))
                row |= record.model_dump(include={"status", "peak_bytes"})
                row["runs"].append(record.model_dump(include={"seconds", "training_seconds", "update_seconds"}))
            due = [row for row in rows if row["status"] == "ok"]
            print(f"pass {number}: {len(due)} of {len(rows)} fit", flush=True)
    lines = ",\n".join(json.dumps(rounded(row), separators=(",", ":")) for row in rows)
    path.with_suffix(".json").write_text(f'{{"setup":{space.setup.model_dump_json()},\n"rows":[\n{lines}\n]}}\n')


def median_seconds(row):
    return statistics.median(statistics.median(run["update_seconds"]) for run in row["runs"])


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [rounded(item) for item in value]
    return float(f"{value:.4g}") if isinstance(value, float) else value


if __name__ == "__main__":
    main()
