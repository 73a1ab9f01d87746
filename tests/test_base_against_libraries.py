"""Holds our reading of a base config to that of the installed DeepSpeed, Trainer and Accelerate."""

import json

import pytest
from in_worker import in_worker

from autotune import BadInput
from autotune.inputs.base.base_config import FILLED_KEYS, filled
from autotune.inputs.base.base_file import read_base
from autotune.spec.data import flatten, set_key
from autotune.spec.deepspeed_keys import BATCH_KEYS, LENIENT, REMOVED, RENAMED, STRICT
from autotune.worker import calls

READ_BY_INITIALIZE = {"sequence_parallel_size", "data_parallel_size"}
NO_LONGER_TAKEN = {"zero_optimization.cpu_offload_params"}


def dotted(sections):
    return {f"{section}.{key}".removeprefix(".") for section, keys in sections.items() for key in keys}


def test_the_known_keys_are_deepspeeds(workers):
    keys, removed = in_worker(workers, "library_readings:deepspeed_keys", list(LENIENT))
    ours = dotted(LENIENT | STRICT) | set(RENAMED)
    assert ours - READ_BY_INITIALIZE - NO_LONGER_TAKEN == dotted(keys) - set(removed)
    assert set(REMOVED) == set(removed)


def test_auto_is_filled_as_the_trainer_fills_it(workers):
    config = {"zero_optimization": {"stage": 3}}
    for key in set(FILLED_KEYS) - set(BATCH_KEYS):
        set_key(config, key, "auto")
    ours, assumed = filled(config, 100, "bf16")
    steps = assumed["scheduler.params.total_num_steps"]
    theirs = in_worker(workers, "library_readings:filled_by_the_trainer", config, 100, steps)
    assert ours == {key: value for key, value in theirs.items() if key not in (*BATCH_KEYS, "steps_per_print")}


@pytest.mark.parametrize(
    "text",
    [
        "deepspeed_config: {zero3_init_flag: false}",
        "mixed_precision: fp16\ndeepspeed_config: {zero_stage: 3, offload_param_device: cpu, gradient_clipping: 0.5,"
        " offload_optimizer_device: none, gradient_accumulation_steps: 4, zero3_save_16bit_model: true}",
    ],
    ids=["defaults", "everything"],
)
def test_a_launch_config_gives_what_accelerate_builds(workers, tmp_path, text):
    path = tmp_path / "launch.yaml"
    path.write_text(f"distributed_type: DEEPSPEED\nnum_processes: 1\n{text}")
    theirs = flatten(in_worker(workers, "library_readings:built_by_accelerate", str(path)))
    assert flatten(read_base(str(path)).config) == {key: value for key, value in theirs.items() if value is not None}


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ({"fp16": {"min_loss_scale": 1e-10}}, "line 4: fp16.min_loss_scale: .*whole number"),
        ({"zero_optimization": {"turbo": True}}, "line 4: zero_optimization.turbo: .*Remove it"),
        ({"amp": {"enabled": True}}, "line 3: amp: DeepSpeed refuses it, because this feature has been removed"),
        ({"tensorboard": {"enabled": "maybe"}}, "line 4: tensorboard.enabled: "),
        ({"communication_data_type": "fp8"}, "line 3: communication_data_type: DeepSpeed refuses it"),
        ({"optimizer": {"type": "OneBitAdam"}}, "line 4: optimizer.type: .*'OneBitAdam'"),
        ({"optimizer": {"type": "Adam", "params": {"beta": 0.9}}}, "line 6: optimizer.params.beta: .*'betas'"),
        ({"scheduler": {"type": "WarmupDecayLR"}}, "line 3: scheduler.params: .*needs total_num_steps"),
    ],
)
def test_what_deepspeed_refuses_gets_its_line(workers, tmp_path, config, complaint):
    (tmp_path / "ds.json").write_text(json.dumps({"steps_per_print": 1} | config, indent=1))
    base = read_base(str(tmp_path / "ds.json"))
    with pytest.raises(BadInput) as caught:
        workers.start(calls.CHECK_BASE, base.config).answer()
    with pytest.raises(BadInput, match=f"ds.json, {complaint}"):
        raise base.blamed(caught.value)
