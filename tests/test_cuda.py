"""The CUDA path: its arithmetic against a stand-in for the hardware, and the real thing where there is a GPU."""

import inspect
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from support import TINY

from autotune.knobs.build import build_trial
from autotune.knobs.families.liger import has_liger
from autotune.spec.trial import TrialLength
from autotune.spec.units import GIB
from autotune.training.compat import memory
from autotune.training.devices import cuda

POOLS = ("allocated_bytes", "reserved_bytes")
WIDE = {"seq_len": 1024, "precision": None}


@pytest.fixture
def gpu_state(monkeypatch):
    """An 80 GiB GPU, of which another process holds 10, our context 1 and our allocator 2."""
    state = {"free": 67 * GIB, "accelerator": SimpleNamespace(available_memory=lambda: 67 * GIB)}
    monkeypatch.setattr(cuda, "_free_before_use", lambda index: 70 * GIB)
    monkeypatch.setattr(cuda.CudaDevice, "highest", lambda self, values: values)

    def replace(name, stand_in):
        signature = inspect.signature(getattr(torch.cuda, name))  # so that a call which torch would refuse fails
        monkeypatch.setattr(torch.cuda, name, lambda *a, **k: stand_in(*signature.bind(*a, **k).args))

    replace("set_device", lambda index: None)
    replace("mem_get_info", lambda index: (state["free"], 80 * GIB))
    replace("memory_reserved", lambda index: 2 * GIB)
    replace("set_per_process_memory_fraction", lambda fraction, index: state.update(fraction=fraction))
    replace("memory_allocated", lambda index: GIB)
    replace("reset_peak_memory_stats", lambda index: state.update(peak=0))
    replace("memory_stats_as_nested_dict", lambda index: {pool: {"all": {"peak": state["peak"]}} for pool in POOLS})
    # `start` replaces these for the rest of a rank's life.
    for module in (torch.cuda.memory, torch.accelerator, torch.accelerator.memory):
        monkeypatch.setattr(module, "reset_peak_memory_stats", None)
    monkeypatch.setattr(memory, "get_accelerator", lambda: state["accelerator"])
    return state


def test_the_cap_is_the_limit_less_our_memory_outside_the_allocator(gpu_state):
    device = cuda.CudaDevice(40 * GIB, 0)
    device.start()
    assert gpu_state["fraction"] == 39 / 80
    gpu_state["free"] -= GIB  # kernels are loaded
    device.end_warm_up()
    assert gpu_state["fraction"] == 38 / 80


def test_deepspeed_sees_the_cap_and_cannot_reset_the_peak(gpu_state):
    device = cuda.CudaDevice(40 * GIB, 0)
    device.start()
    assert gpu_state["accelerator"].available_memory() == 38 * GIB
    gpu_state["peak"] = 7
    torch.cuda.reset_peak_memory_stats(None)  # as its `see_memory_usage` does
    assert device.take_peak() == 7
    assert device.take_peak() == 0


def test_a_busy_gpu_is_noticed_before_the_trial(gpu_state):
    with pytest.raises(cuda.DeviceBusy, match=r"70\.00 GiB free"):
        cuda.CudaDevice(75 * GIB, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", range(4))
def test_a_trial_on_gpus(gpu_bench, stage):
    record = gpu_bench.run({"zero_stage": stage}, **WIDE)
    assert record.status == "ok", record.reason
    assert 0 < record.peak_bytes <= record.reserved_bytes <= record.cap_bytes
    assert record.allocator_retries == 0
    assert len(set(record.devices)) == gpu_bench.gpus


@pytest.mark.gpu
def test_the_limit_holds_on_gpus(gpu_bench):
    trial = gpu_bench.trial({"zero_stage": 2, "reduce_bucket_size": 500_000_000}, **WIDE)
    gpu_bench.start(trial)
    fitting = gpu_bench.finish()
    outside = trial.memory_bytes - fitting.cap_bytes
    gpu_bench.start(trial.model_copy(update={"memory_bytes": outside + fitting.peak_bytes // 2}))
    assert gpu_bench.finish().status == "oom"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "knobs",
    [
        {"offload_optimizer": "cpu", "offload_param": "cpu", "optimizer": "adamw_cpu"},
        {"zero_stage": 1, "compile": True, "optimizer": "adamw_fused"},
        {"attention": "flash_attention_2"},
    ],
    ids=["offload", "compile", "flash"],
)
def test_knobs_on_gpus(gpu_bench, knobs):
    if "attention" in knobs and not gpu_bench.hardware.has_flash_attention:
        pytest.skip("needs flash-attn")
    record = gpu_bench.run(knobs, **WIDE)
    assert record.status == "ok", record.reason
    assert {name: record.live[name] for name in knobs} == knobs


@pytest.mark.gpu
def test_offloaded_activations_on_gpus(gpu_bench):
    knobs = {"zero_stage": 1, "checkpointing": True}
    kept, offloaded = (gpu_bench.run(knobs | {"offload_activations": flag}, **WIDE) for flag in (False, True))
    assert offloaded.live["offload_activations"]
    assert offloaded.phase_peak_bytes["forward"] < kept.phase_peak_bytes["forward"]


@pytest.mark.gpu
def test_fp16_on_gpus(gpu_bench):
    record = gpu_bench.run(precision="fp16", length=TrialLength(most_timed=3))
    assert record.status == "ok", record.reason
    assert len(record.update_seconds) == 3


# Large enough for the kernels' own buffers to show in the peak, and with heads that every flash attention takes.
ROOMY = TINY | {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 8, "vocab_size": 32_000}
PLAIN = {"zero_stage": 3, "reduce_bucket_size": 10**7}


def skip_without_its_package(gpu_bench, knobs):
    if "attention" in knobs and not gpu_bench.hardware.has_flash_attention_3:
        pytest.skip("needs flash-attn-3")
    if {"loss_kernel", "liger_layers"} & set(knobs) and not has_liger(gpu_bench.space().setup):
        pytest.skip("needs liger-kernel")


def checked(gpu_bench, knobs, **options):
    """Runs a same-model check, which starts from the same weights and samples whatever the knobs."""
    space = gpu_bench.space(PLAIN | knobs, model=ROOMY, **WIDE | options)
    gpu_bench.start(build_trial(space.setup, space.baseline, TrialLength(least_timed=2, most_timed=2), "check"))
    record = gpu_bench.finish()
    assert record.status == "ok", record.reason
    return record


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("knobs", "options"),
    [
        ({"loss_kernel": "liger"}, {}),
        ({"liger_layers": True}, {}),
        ({"loss_kernel": "liger", "liger_layers": True, "tiled_mlp": True, "checkpointing": True}, {"lora_rank": 8}),
        ({"compile": "deepcompile"}, {}),
        ({"compile": "deepcompile", "zero_stage": 1}, {}),
        ({"attention": "flash_attention_3"}, {}),
        ({"expandable_segments": True}, {}),
    ],
    ids=["liger_loss", "liger_layers", "liger_lora", "deepcompile", "deepcompile_stage_1", "flash_3", "expandable"],
)
def test_a_knob_that_needs_a_gpu_arrives_and_trains_the_same_model(gpu_bench, knobs, options):
    skip_without_its_package(gpu_bench, knobs)
    record, reference = checked(gpu_bench, knobs, **options), checked(gpu_bench, {}, **options)
    assert {name: record.live[name] for name in knobs} == knobs
    assert record.losses == pytest.approx(reference.losses, rel=0.02)  # in 16 bits
    assert record.gradient_norms == pytest.approx(reference.gradient_norms, rel=0.05)
    if "attention" in knobs:
        assert record.live["attention_kernel"] == "flash (flash-attn 3)"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "knobs",
    [
        {"loss_kernel": "liger"},
        {"liger_layers": True},
        {"attention": "flash_attention_3"},
        {"expandable_segments": True},
    ],
    ids=lambda knobs: next(iter(knobs)),
)
def test_the_dry_run_of_a_knob_that_needs_a_gpu_has_the_real_peak(gpu_bench, knobs):
    skip_without_its_package(gpu_bench, knobs)
    job = WIDE | {"model": ROOMY, "seq_len": 4096}
    space = gpu_bench.space(PLAIN | knobs, **job)
    record = gpu_bench.run(PLAIN | knobs, **job)
    assert record.status == "ok", record.reason
    assert gpu_bench.estimator(space.setup, space.baseline).peak_bytes == pytest.approx(record.peak_bytes, rel=0.03)


@pytest.mark.gpu
def test_deepcompile_has_compiled_twice_before_the_timed_updates(gpu_bench):
    record = gpu_bench.run(PLAIN | {"compile": "deepcompile"}, length=TrialLength(least_timed=6), model=ROOMY, **WIDE)
    assert record.status == "ok", record.reason
    assert max(record.update_seconds) < 5 * min(record.update_seconds)


@pytest.mark.gpu
def test_a_process_that_has_used_its_gpu_gets_expandable_segments(gpu_bench):
    program = (
        "import torch; from autotune.training.devices import cuda; first = torch.ones(1, device='cuda'); "
        "cuda.expand_segments(); second = torch.ones(1 << 24, device='cuda'); "
        "print(sorted(segment['is_expandable'] for segment in torch.cuda.memory_snapshot()))"
    )
    environment = {name: value for name, value in os.environ.items() if not name.endswith("ALLOC_CONF")}
    printed = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True).stdout
    assert printed.splitlines()[-1] == "[False, True]"
