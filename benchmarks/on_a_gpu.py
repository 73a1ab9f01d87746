"""Runs all that needs a GPU within nine minutes, the most important first. It needs no network.

Each step's output goes to a log as it comes, and its outcome to results.jsonl. A run that is cut short loses nothing.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from autotune.worker import processes

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 530  # which leaves ten of the nine minutes for stopping
BUILD_OP = "import sys; from autotune.training.compat.ops import load_op; load_op(sys.argv[1])"
SECONDS_TO_ANSWER = 15  # that a run needs after its own deadline, to save its answer


class Step(NamedTuple):
    """One command, and the time by which it must have ended. What a step leaves unused goes to the next."""

    name: str
    ends_by: float  # in seconds from the start
    arguments: list


def tight_job(is_rehearsal):
    """Its baseline runs out of memory, so the limit, the gate and the search all have work to do."""
    if is_rehearsal:
        model = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        job = {"model": {"model_type": "llama", "vocab_size": 512, **model}, "seq_len": 128, "memory": "6MiB"}
    else:
        model = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
        sizes = {"num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}
        job = {"model": {"model_type": "qwen2", **model, **sizes}, "seq_len": 2048, "memory": "20GiB"}
    return job | {"baseline": {"micro_batch": 8}, "global_batch": 64, "space": "quick", "trials": 4}


def steps(out, is_rehearsal):
    job = out / "tight.yaml"
    job.write_text(json.dumps(tight_job(is_rehearsal)))
    pytest = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "tests/test_cuda.py"]
    trials = ["benchmarks/gpu_trials.py", out / "gpu_trials.jsonl"]
    return [
        Step("doctor", 160, ["-m", "autotune", "doctor", "--json"]),
        Step("run", 290, ["-m", "autotune", "run", job, "--out", out / "run"]),
        Step("tests", 420, pytest if is_rehearsal else [*pytest, "-m", "gpu"]),
        Step("trials", TOTAL_SECONDS, [*trials, "--rehearse"] if is_rehearsal else trials),
    ]


def start(name, arguments, out):
    with (out / f"{name}.log").open("w") as log:
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, stdout=log, stderr=log
        )


def run_step(step, seconds, out):
    arguments = step.arguments
    if step.name == "run":
        arguments = [*arguments, "--time", f"{max(1, seconds - SECONDS_TO_ANSWER):.0f}s"]
    process = start(step.name, arguments, out)
    try:
        return "passed" if process.wait(seconds) == 0 else "failed"
    except subprocess.TimeoutExpired:
        processes.kill_tree(process.pid)
        return "cut short"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a folder for the results")
    parser.add_argument("--rehearse", action="store_true", help="use CPU ranks and tiny models")
    arguments = parser.parse_args()
    out = arguments.out.absolute()
    out.mkdir(parents=True, exist_ok=True)
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    started = time.monotonic()
    # Each takes a minute or more, and doctor would build them one after the other.
    builders = () if arguments.rehearse else ("FusedAdamBuilder", "CPUAdamBuilder")
    builds = [start(builder, ["-c", BUILD_OP, builder], out) for builder in builders]

    outcomes = []
    for step in steps(out, arguments.rehearse):
        begun = time.monotonic()
        outcomes.append(run_step(step, step.ends_by - (begun - started), out))
        result = {"step": step.name, "outcome": outcomes[-1], "seconds": round(time.monotonic() - begun)}
        with (out / "results.jsonl").open("a") as results:
            print(json.dumps(result | {"is_rehearsal": arguments.rehearse}), file=results)
        print(result, *(out / f"{step.name}.log").read_text(errors="replace").splitlines()[-5:], sep="\n  ", flush=True)
    for build in builds:
        if build.poll() is None:
            processes.kill_tree(build.pid)
    sys.exit(1 if "failed" in outcomes else 0)


if __name__ == "__main__":
    main()
