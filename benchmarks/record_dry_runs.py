"""Dry-runs every candidate of a job on its model's miniature, and stores the predictions that `simulated.py` uses.

python benchmarks/record_dry_runs.py trials/simulated/NAME.yaml
"""

import json
import sys
from pathlib import Path

from record_table import rounded

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.tuning.planner import open_planner

KEPT = {"peak_bytes", "peak_phase", "made_of", "host_peak_bytes", "work", "predicted_seconds"}


def row_of(planner, space, knobs):
    estimate = planner.estimator.screen(space.setup, knobs).without_save()
    varying = {name: value for name, value in knobs.items() if len(space.values[name]) > 1}
    return {"knobs": varying, "estimate": estimate.model_dump(include=KEPT, exclude_defaults=True)}


def main():
    path = Path(sys.argv[1])
    with open_planner(Inputs.read(read_job(path, {}))) as planner:
        space = planner.space()
        candidates = [knobs for knobs in space.candidates() if not knobs["compile"]]
        assert space.baseline in candidates
        rows = [row_of(planner, space, knobs) for knobs in candidates]
    lines = ",\n".join(json.dumps(rounded(row), separators=(",", ":")) for row in rows)
    path.with_suffix(".json").write_text(f'{{"setup":{space.setup.model_dump_json()},\n"rows":[\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
