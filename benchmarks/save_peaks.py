"""The dry run's save against real saves on two CPU ranks, by the Trainer and by DeepSpeed's own functions."""

import contextlib
import os
import sys
from pathlib import Path

import pandas as pd

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.launch.estimator import Estimator
from autotune.tuning.local import in_environment, local_workers, probe
from autotune.tuning.planner import Planner
from autotune.worker import calls

TESTS = str(Path(__file__).parents[1] / "tests")  # which has the real saves
LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 2000,
}
EXPERTS = LLAMA | {
    "model_type": "qwen3_moe",
    "num_key_value_heads": 2,
    "moe_intermediate_size": 128,
    "num_experts": 8,
    "num_experts_per_tok": 2,
}
OFFLOAD = {"offload_optimizer": "cpu"}
CASES = {  # the stage, other knobs, and other keys of the job
    "stage 0": (0, {}, {}),
    "stage 1, fp32": (1, {}, {"precision": "fp32"}),
    "stage 2": (2, {}, {}),
    "stage 2, LoRA": (2, {}, {"lora_rank": 8}),
    "stage 2, experts, offload": (2, OFFLOAD, {"model": EXPERTS}),
    "stage 3": (3, {}, {}),
    "stage 3, tied embeddings": (3, {}, {"model": LLAMA | {"tie_word_embeddings": True}}),
    "stage 3, LoRA": (3, {}, {"lora_rank": 8}),
    "stage 3, experts": (3, {}, {"model": EXPERTS}),
    "stage 3, all offloaded": (3, OFFLOAD | {"offload_param": "cpu"}, {}),
    "stage 3, no gathering": (3, {}, {"base": {"zero_optimization": {"stage": 3}}}),
}


class SavingBy:
    """Has these workers dry-run the save of another loop than the Trainer's."""

    def __init__(self, workers, saver):
        self._workers, self._saver = workers, saver

    def start(self, call, request):
        return self._workers.start(call, request.model_copy(update={"saver": self._saver}))


def compare(workers, hardware, name, saver):
    from real_saves import real_save

    stage, knobs, options = CASES[name]
    baseline = {"zero_stage": stage, "optimizer": "adamw_torch_fused", "reduce_bucket_size": 10**5} | knobs
    job = {"model": LLAMA, "gpus": 2, "seq_len": 16, "global_batch": 2, "precision": "bf16", "baseline": baseline}
    inputs = in_environment(Inputs.read(read_job(None, job | options)), workers, None, lambda: None)
    space = Planner(inputs, probe(workers, inputs, lambda: None), hardware, None).space()
    estimate = Estimator(SavingBy(workers, saver))(space.setup, space.baseline)
    peaks, _ = real_save(workers, space, saver)
    return {
        "case": name,
        "saved by": saver,
        "MiB": max(peaks) / 2**20,
        "error %": 100 * (estimate.phase_peak_bytes["save"] / max(peaks) - 1),
        "node MiB": sum(peaks) / 2**20,
        "node error %": 100 * (estimate.host_phase_peak_bytes["save"] / sum(peaks) - 1),
    }


def main():
    sys.path.append(TESTS)
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTHONPATH=TESTS)
    with contextlib.closing(local_workers()) as workers:
        hardware = workers.start(calls.DESCRIBE_HARDWARE, None).answer()
        rows = [compare(workers, hardware, name, saver) for name in CASES for saver in ("trainer", "deepspeed")]
    table = pd.DataFrame(rows)
    print(table.round(2).to_string(index=False))
    errors, node_errors = table["error %"].abs(), table["node error %"].abs()
    print(f"{len(table)} saves: worst {errors.max():.2f}% for the fullest rank, {node_errors.max():.2f}% for the node")


if __name__ == "__main__":
    main()
