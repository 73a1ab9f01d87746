"""The resident memory of the tuner and of its helpers over a long run of real trials.

python benchmarks/tuner_memory.py [--trials 500]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from autotune.tuning.demo import MODEL

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 64}
# Knobs whose every value does different work, so that the search does not run out of candidates.
KNOBS = {
    "zero_stage": [0, 1, 2, 3],
    "micro_batch": [size for size in range(1, 61) if 5040 % size == 0],
    "checkpointing": [False, True],
    "attention": ["eager", "sdpa"],
    "optimizer": ["adamw_torch", "adamw_torch_fused"],
    "reduce_bucket_size": [4096],
}
JOB = {"model": MODEL | SIZES, "seq_len": 8, "gpus": 1, "global_batch": 5040, "space": {"knobs": KNOBS}}


def resident_mib(tuner):
    """Of the tuner, and of the processes that live as long as it does."""
    helpers = 0
    for process in tuner.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            helpers += process.memory_info().rss * (process.create_time() < tuner.create_time() + 60 < time.time())
    return tuner.memory_info().rss >> 20, helpers >> 20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.yaml").write_text(json.dumps(JOB | {"trials": trials + 1, "precision": "fp32"}))
        command = [sys.executable, "-m", "autotune", "run", "job.yaml", "--out", "run"]
        with psutil.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as tuner:
            print("trials  tuner MiB  helpers MiB")
            for mark in range(trials // 5, trials + 1, trials // 5):
                while not Path(folder, f"run/trials/{mark - 1:04}/record.json").exists():
                    if tuner.poll() is not None:
                        sys.exit(f"The run ended before trial {mark}.")
                    time.sleep(0.2)
                print("{:>6}  {:>9}  {:>11}".format(mark, *resident_mib(tuner)), flush=True)
            tuner.terminate()


if __name__ == "__main__":
    main()
