"""Tunes distilgpt2 under a limit that the baseline exceeds, then trains the answer with plain DeepSpeed."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import autotune
from autotune.spec.units import format_size, parse_size

MODEL, SEQ_LEN, RANKS = "distilbert/distilgpt2", 128, 2
BASE = {
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "zero_optimization": {"stage": 2},
    "train_micro_batch_size_per_gpu": 4,
}
LIMITS = {"bf16": "1100MiB", "fp32": "1400MiB"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=LIMITS, default="bf16", help="bf16 takes hours on a CPU without it")
    parser.add_argument("--memory", help="by default, a tight limit for the precision")
    parser.add_argument("--trials", type=int, default=6)
    arguments = parser.parse_args()
    arguments.memory = arguments.memory or LIMITS[arguments.precision]
    base = BASE | {"bf16": {"enabled": arguments.precision == "bf16"}}
    with tempfile.TemporaryDirectory() as folder:
        job = {"model": MODEL, "seq_len": SEQ_LEN, "global_batch": 8, "gpus": RANKS, "base": base}
        result = autotune.tune(**job, **vars(arguments), set={"compile": False}, out=f"{folder}/run").to_dict()
        script = Path(__file__).resolve().with_name("plain_train.py")
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc_per_node={RANKS}",
            "--master_addr=127.0.0.1",
        ]
        subprocess.run(
            [*launcher, script, "run", MODEL, str(SEQ_LEN)], cwd=folder, check=True, stdout=subprocess.DEVNULL
        )
        ranks = [json.loads(path.read_text()) for path in Path(folder).glob("plain*.json")]
    peak, limit, losses = max(rank["peak_bytes"] for rank in ranks), parse_size(arguments.memory), ranks[0]["losses"]
    print(f"baseline: {result['baseline']['status']}\nanswer: {result['best']['knobs']}")
    print(f"peak in the trial {format_size(result['best']['peak_bytes'])}, in the plain script {format_size(peak)}")
    print(f"limit {format_size(limit)}; loss from {losses[0]:.2f} to {losses[-1]:.2f}")
    passed = result["baseline"]["status"] == "oom" and peak <= limit and losses[-1] < losses[0]
    sys.exit(0 if passed else "FAILED")


if __name__ == "__main__":
    main()
