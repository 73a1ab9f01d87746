"""Small jobs, and ways to run and watch the product as a user does."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import yaml

from autotune import load
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_config
from autotune.spec.facts import Hardware, ModelFacts
from autotune.spec.outcome import Best, Outcome
from autotune.store.run_folder import RunFolder

ROOT = Path(__file__).parents[1]
OLDER = ROOT / "build/older"  # an environment that scripts/test builds
RECORDED = ROOT / "trials/recorded"  # in format 1, which every release must open
TINY = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 512,
}
TINY_T5 = {
    "model_type": "t5",
    "d_model": 64,
    "d_ff": 128,
    "d_kv": 16,
    "num_layers": 2,
    "num_decoder_layers": 2,
    "num_heads": 4,
    "vocab_size": 512,
    "tie_word_embeddings": False,
}
TINY_MOE = TINY | {"model_type": "mixtral", "num_hidden_layers": 2, "num_key_value_heads": 2, "num_local_experts": 4}
TINY_JOB = {"model": TINY, "seq_len": 32, "global_batch": 4, "gpus": 2, "precision": "fp32"}
SHALLOW = TINY | {"num_hidden_layers": 1}
QUICK_JOB = TINY_JOB | {"model": SHALLOW, "gpus": 1, "global_batch": 1, "trials": 1, "space": {"knobs": {}}}
TINY_FACTS = ModelFacts(
    parameters=229_952,
    trainable_parameters=229_952,
    parameter_sizes=[64, 4096, 8192, 32768],
    layers=4,
    layer_parameters=41_088,
    hidden_size=64,
    max_positions=2048,
    positions_are_learned=False,
    attentions=["sdpa", "eager", "flash_attention_2"],
    can_checkpoint=True,
    can_offload_activations=True,
    expert_blocks=[],
    attention_heads=4,
    key_value_heads=4,
    query_key_sizes=[4096],
)
CPU = Hardware(
    device="cpu",
    name="CPU",
    precisions=["bf16", "fp32"],
    free_bytes=8 << 30,
    host_free_bytes=8 << 30,
    can_build_device_ops=True,
    can_build_host_ops=True,
    has_async_io=False,
    has_flash_attention=False,
)
GPU = CPU.model_copy(
    update={"device": "cuda", "name": "Test GPU", "precisions": ["bf16", "fp16", "fp32"], "has_flash_attention": True}
)
# Without this, DeepSpeed imports torch's compiler at every start, which is a fifth of a worker's imports.
NO_COMPILER = {"TORCHDYNAMO_DISABLE": "1"}
WITH_COMPILER = {"TORCHDYNAMO_DISABLE": "0"}
KNOBS_OF_A_WINNER = {
    "zero_stage": 3,
    "micro_batch": 2,
    "checkpointing": 2,
    "attention": "eager",
    "optimizer": "adamw_torch_fused",
}


def make_space(hardware=CPU, facts=TINY_FACTS, **options):
    inputs = Inputs.read(read_job(None, TINY_JOB | options))
    return inputs.space(inputs.setup(facts, hardware, inputs.job.gpus))


def finished_run(folder, knobs=None, hardware=CPU, changes=None, environment=None, **options):
    """A run folder with this winner, and no trials."""
    options = {"gpus": 1, "precision": "bf16", "base": {}, "baseline": KNOBS_OF_A_WINNER | (knobs or {})} | options
    space = make_space(hardware, **options)
    setup = space.setup.model_copy(update=changes)
    winner = {name: value for name, value in space.baseline.items() if name not in setup.absent_knobs}
    best = Best(
        number=0,
        knobs=winner,
        status="ok",
        tokens_per_s=1,
        ds_config=build_config(setup, winner),
        outside_config=[],
        confirmed=True,
        same_model="not checked",
        environment=environment or {"OMP_NUM_THREADS": "1"},
    )
    folder.mkdir(exist_ok=True)
    RunFolder(folder).save_outcome(Outcome(status="ok", reason="done", best=best, setup=setup))
    return load(folder)


def write_job(folder, **options):
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump(TINY_JOB | options))
    return path


def wait_until(condition, seconds=240):
    """Gives the condition's first true value."""
    deadline = time.monotonic() + seconds
    while True:
        started = time.monotonic()
        value = condition()
        if value:
            return value
        assert started < deadline, "waited in vain"
        time.sleep(min(0.5, 0.05 + 10 * (time.monotonic() - started)))  # looking must leave the core to the product


def ranks_among(processes):
    """By rank. A forked rank is known by its log, because its command line is its server's."""
    ranks = {}
    for process in processes:
        with contextlib.suppress(psutil.Error, OSError):
            log = os.readlink(f"/proc/{process.pid}/fd/1").rpartition("/")[2]  # noqa: PTH115
            if log.startswith("rank") and log.endswith(".log"):
                ranks.setdefault(int(log[4:-4]), process)
    return ranks


class Command:
    """This runs `python -m autotune ...` in the background, and finds its processes by a mark in their environment.

    A command that is to try the `compile` knob needs `environment=WITH_COMPILER`.
    """

    started = []

    def __init__(self, *arguments, cwd, environment=None, program=("-m", "autotune")):
        self._mark = uuid.uuid4().hex
        self._out, self._err = cwd / f"{self._mark}.out", cwd / f"{self._mark}.err"
        with self._out.open("w") as out, self._err.open("w") as err:
            self.process = subprocess.Popen(
                [sys.executable, *program, *map(str, arguments)],
                cwd=cwd,
                env=os.environ | {"TEST_MARK": self._mark, "SPT_NOENV": "1"} | NO_COMPILER | (environment or {}),
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        self.started.append(self.process)

    def finish(self):
        self.status = self.process.wait(600)
        return self

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def json(self):
        return json.loads(self.stdout)

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found


def autotune(*arguments, cwd, **options):
    return Command(*arguments, cwd=cwd, **options).finish()
