"""Our default search against `deepspeed --autotuning tune`, live, on the same model, ranks and machine.

Then the configs are measured again, in turns, at the same global batch. DeepSpeed's autotuner needs `tabulate`.
"""

import json
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from harness import open_harness

import autotune
from autotune.knobs.build import build_trial
from autotune.knobs.registry import describe
from autotune.spec.units import divisors
from autotune.training.compat.torch_api import cpu_has_bf16
from autotune.tuning.demo import MODEL

RANKS, SEQ_LEN, GLOBAL_BATCH, ROUNDS, FIRST_TRIALS = 2, 128, 16, 5, 2
PRECISION = "bf16" if cpu_has_bf16() else "fp32"  # the machine's best, for both tuners
JOB = {"model": MODEL, "seq_len": SEQ_LEN, "global_batch": GLOBAL_BATCH, "precision": PRECISION}
THEIR_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-5, "torch_adam": True, "fused": True}},
    "bf16": {"enabled": PRECISION == "bf16"},
    "train_micro_batch_size_per_gpu": "auto",
    "zero_optimization": {"stage": "all"},
    "autotuning": {"enabled": True, "max_train_batch_size": GLOBAL_BATCH},
}


def run_theirs(folder):
    (folder / "ds.json").write_text(json.dumps(THEIR_CONFIG))
    script = Path(__file__).resolve().with_name("autotuned_script.py")
    command = ["deepspeed", "--autotuning", "tune", f"--num_gpus={RANKS}", script, "--deepspeed_config", "ds.json"]
    command += ["--model", json.dumps(MODEL), "--seq-len", str(SEQ_LEN), "--precision", PRECISION]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "LOCAL_SIZE": str(RANKS), "OMP_NUM_THREADS": "1"}
    started = time.time()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    seconds, answer = time.time() - started, folder / "autotuning_results/ds_config_optimal.json"
    assert answer.exists(), done.stdout[-3000:] + done.stderr[-3000:]
    launches = len(list(folder.glob("autotuning_results/*/cmd.txt")))
    return json.loads(answer.read_text()), seconds, launches


def at_our_global_batch(config):
    """It changes the global batch, so its micro batch moves to the nearest that keeps ours."""
    wanted = config["train_micro_batch_size_per_gpu"]
    micro_batch = min(divisors(GLOBAL_BATCH // RANKS), key=lambda size: abs(size - wanted))
    kept = {
        key: value for key, value in config.items() if key not in ("train_batch_size", "gradient_accumulation_steps")
    }
    return kept | {"train_micro_batch_size_per_gpu": micro_batch}


def main():
    with tempfile.TemporaryDirectory() as folder:
        config, their_seconds, launches = run_theirs(Path(folder))
        print(f"DeepSpeed: {their_seconds:.0f} s, {launches} launches", flush=True)
        started = time.time()
        result = autotune.tune(**JOB, gpus=RANKS, out=f"{folder}/run").to_dict()
        our_seconds = time.time() - started
    ours = [record for record in result["trials"] + result["confirmation"] if record["launched"]]
    print(f"ours: {our_seconds:.0f} s, {len(ours)} launches, in {PRECISION}. It ended because {result['reason']}.")
    first = [trial for trial in result["trials"][1:] if trial["status"] == "ok"][:FIRST_TRIALS]
    with open_harness(RANKS) as harness:
        their_space, our_space = harness.space(**JOB, base=at_our_global_batch(config)), harness.space(**JOB)
        entries = [("DeepSpeed's answer", their_seconds, build_trial(their_space.setup, their_space.baseline))]
        entries.append(("our answer", our_seconds, build_trial(our_space.setup, result["best"]["knobs"])))
        for trial in first:
            ended = trial["started_at"] + trial["seconds"] - started
            entries.append((f"our trial {trial['number']}", ended, build_trial(our_space.setup, trial["knobs"])))
        rounds = [[harness.run(trial).tokens_per_s for _, _, trial in entries] for _ in range(ROUNDS)]
    for index, (name, seconds, trial) in enumerate(entries):
        ratios = [speeds[index] / speeds[0] for speeds in rounds]
        print(
            f"{name}: after {seconds:.0f} s ({seconds / their_seconds:.2f} of theirs), "
            f"{statistics.geometric_mean(ratios):.2f}x their speed (rounds {min(ratios):.2f} to {max(ratios):.2f})\n"
            f"  {describe(trial.knobs)}"
        )


if __name__ == "__main__":
    main()
