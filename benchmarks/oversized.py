"""Gives each oversized input to the real command line and to a real service, and shows what refusing it costs.

    python benchmarks/oversized.py [NAME ...]

Each must be refused in under 2 s and 1 GB. The memory is the peak of all the command's processes together, and for
the service that of the whole service. Whatever runs on past 20 s or 2 GB is killed, so a missing guard does no harm.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

TARGET_SECONDS, TARGET_BYTES = 2, 10**9
KILL_AFTER_SECONDS, KILL_AT_BYTES = 20, 2 * 10**9
TOKEN = "oversized"
MODEL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}


class Oversized(NamedTuple):
    """A job, and the key that its refusal must name."""

    job: dict
    key: str


def job_with(key, value, named=None, **others):
    return Oversized({"model": MODEL, key: value, **others}, named or key)


def model_with(named, **changes):
    return Oversized({"model": MODEL | changes}, named)


JOBS = {
    "gpus": job_with("gpus", 1_000_000),
    "cpu_ranks": job_with("gpus", 1000),
    "global_batch": job_with("global_batch", 1e30),
    "micro_batch": job_with("set", {"micro_batch": 1e30}, "micro_batch"),
    "base_batch": job_with("base", {"train_batch_size": 1e30}, "train_batch_size"),
    "batch_product": job_with(
        "base", {"gradient_accumulation_steps": 10**7}, "global_batch", gpus=2, set=["micro_batch=8"]
    ),
    "seq_len": job_with("seq_len", 10**12),
    "generate": job_with("generate", 10**12),
    "lora_rank": job_with("lora_rank", 10**9),
    "trials": job_with("trials", 1e30),
    "seed": job_with("seed", 1e30),
    "time": job_with("time", "1e99s"),
    "memory": job_with("memory", "1e99GiB"),
    "bucket": job_with("set", {"reduce_bucket_size": 1e30}, "reduce_bucket_size"),
    "space": job_with("space", {"knobs": {"micro_batch": list(range(1, 5000))}}, "micro_batch"),
    "digits": job_with("memory", "1" * 1_000_000 + "!"),
    "model_name": job_with("model", "m" * 1_000_000),
    "module_name": job_with("lora_targets", "m" * 1000, lora_rank=8),
    "model_type": model_with("model_type", model_type="m" * 1_000_000),
    "layers": model_with("num_hidden_layers", num_hidden_layers=1_000_000),
    "gpt2_layers": model_with("n_layer", model_type="gpt2", n_layer=1e6),
    "decoder_layers": model_with("num_decoder_layers", model_type="t5", num_decoder_layers=1_000_000),
    "nested_layers": model_with("text_config.num_hidden_layers", text_config={"num_hidden_layers": 1_000_000}),
    "layer_pattern": model_with("hybrid_override_pattern", hybrid_override_pattern="M" * 1_000_000),
    "experts": model_with("num_local_experts", model_type="mixtral", num_local_experts=1_000_000),
    "heads": model_with("n_head", model_type="bloom", n_head=10**9),
    "width": model_with("hidden_size", hidden_size=10**9),
    "vocabulary": model_with("vocab_size", vocab_size=10**15),
}


class Cost(NamedTuple):
    """How one input was answered."""

    is_refused: bool
    message: str
    seconds: float
    peak_bytes: int


class Watch:
    """Follows the memory of a process and its descendants, and kills them all if they run away."""

    def __init__(self, pid):
        self.peak_bytes = 0
        self._root = psutil.Process(pid)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow)

    def __enter__(self):
        self._started = time.monotonic()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.seconds = time.monotonic() - self._started
        self._done.set()
        self._thread.join()

    def _follow(self):
        while True:
            self.peak_bytes = max(self.peak_bytes, sum(map(peak_of, tree_of(self._root))))
            if self.peak_bytes > KILL_AT_BYTES or time.monotonic() - self._started > KILL_AFTER_SECONDS:
                kill_tree(self._root)
            if self._done.wait(0.02):
                return


def tree_of(root):
    with contextlib.suppress(psutil.Error):
        return [root, *root.children(recursive=True)]
    return []


def kill_tree(root):
    for process in tree_of(root):
        with contextlib.suppress(psutil.Error):
            process.kill()


def peak_of(process):
    """Gives the kernel's own high-water mark, so that no peak between two looks is missed."""
    with contextlib.suppress(OSError):
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        return int(found[1]) * 1024 if found else 0
    return 0


def start(folder, *arguments):
    command = [sys.executable, "-m", "autotune", *arguments]
    environment = os.environ | {"AUTOTUNE_TOKEN": TOKEN, "HF_HUB_OFFLINE": "1"}
    return subprocess.Popen(
        command, cwd=folder, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def at_the_command_line(folder, job):
    (folder / "job.yaml").write_text(json.dumps(job))
    with start(folder, "run", "job.yaml") as process, Watch(process.pid) as watch:
        message, _ = process.communicate()
    return Cost(process.returncode == 2, message, watch.seconds, watch.peak_bytes)


@contextlib.contextmanager
def running_service(folder):
    """Gives the service's process, and a client for it."""
    with start(folder, "serve", "--port", "0", "--out", "service") as process:
        try:
            address = re.search(r"http://\S+", process.stdout.readline())[0]
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=address, headers=headers, trust_env=False, timeout=60) as client:
                client.get("/health")
                yield process, client
        finally:
            kill_tree(psutil.Process(process.pid))


def at_the_service(process, client, job):
    with Watch(process.pid) as watch:
        response = client.post("/jobs", json=job)
    if response.is_success:
        client.post(f"/jobs/{response.json()['id']}/cancel")
    return Cost(response.status_code == 422, response.text, watch.seconds, watch.peak_bytes)


def verdict_of(cost, key):
    if not cost.is_refused or key not in cost.message or "past the limit" not in cost.message:
        return f"NOT REFUSED: {' '.join(cost.message.split())[:100]}"
    if cost.seconds >= TARGET_SECONDS or cost.peak_bytes >= TARGET_BYTES:
        return "OVER THE TARGET"
    return "ok"


def main(names):
    verdicts = []
    print(f"{'input':16}{'given to':10}{'seconds':>8}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as scratch, running_service(scratch) as (process, client):
        for name in names or JOBS:
            job, key = JOBS[name]
            costs = {
                "command": at_the_command_line(Path(scratch), job),
                "service": at_the_service(process, client, job),
            }
            for way, cost in costs.items():
                verdicts.append(verdict_of(cost, key))
                print(f"{name:16}{way:10}{cost.seconds:8.2f}{cost.peak_bytes / 1e6:9.0f}  {verdicts[-1]}", flush=True)
    print(f"{verdicts.count('ok')} of {len(verdicts)} were refused in under {TARGET_SECONDS} s and 1 GB.")
    return 0 if set(verdicts) == {"ok"} else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
