"""LoRA, sequence-to-sequence models, generation, and models given as Python functions."""

import pytest
from support import SHALLOW, TINY, TINY_T5
from workload_contract import check_contract

from autotune.inputs.factory import pack_factory
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.launch.estimator import Estimator
from autotune.spec.errors import BadInput


def run_and_dry_run(bench, knobs, **job):
    space = bench.space(knobs, **job)
    bench.start(build_trial(space.setup, space.baseline, bench.SHORT))
    record = bench.finish()
    check_contract(record)
    estimate = Estimator(bench.workers)(space.setup, space.baseline)
    assert estimate.peak_bytes == pytest.approx(record.peak_bytes, rel=0.02)
    return space.setup, record, estimate


@pytest.mark.parametrize(("stage", "model"), [(0, TINY), (1, TINY_T5), (2, TINY), (3, TINY), (3, TINY_T5)])
def test_lora_trains_with_checkpointing(bench, stage, model):
    setup, record, _ = run_and_dry_run(bench, {"zero_stage": stage, "checkpointing": True}, model=model, lora_rank=4)
    attention_blocks = 4 if model is TINY else 6
    assert setup.facts.trainable_parameters == attention_blocks * 2 * 2 * 4 * 64  # on query and value, A and B
    assert record.live["checkpointed_layers"] == 4


def test_a_misspelt_lora_target(bench):
    with pytest.raises(BadInput, match=r"no module 'k_prj'\. Did you mean 'k_proj'"):
        bench.space(lora_rank=4, lora_targets="q_proj,k_prj")


@pytest.mark.parametrize("model", [TINY, TINY_T5], ids=["causal", "seq2seq"])
def test_generation_counts_for_the_peak(bench, model):
    _, record, estimate = run_and_dry_run(bench, {"reduce_bucket_size": 4096}, model=model, generate=4000)
    cache = 2 * (4 if model is TINY else 2) * 4000 * 64 * 4
    assert record.peak_phase == estimate.peak_phase == "evaluate"
    assert cache < record.peak_bytes - record.phase_peak_bytes["start_up"] < 3 * cache


@pytest.mark.parametrize(("dropout", "kernel"), [(0.0, "flash (torch, CPU)"), (0.1, "math (unfused)")])
def test_the_attention_kernel_is_the_one_that_ran(bench, dropout, kernel):
    live = bench.run({"attention": "sdpa", "zero_stage": 0}, model=SHALLOW | {"attention_dropout": dropout}).live
    assert (live["attention"], live["attention_kernel"]) == ("sdpa", kernel)


NOTEBOOK_CELL = """
def make_model():
    from torch import nn
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1), nn.GELU()) for _ in range(4)))

def batches(size):
    import torch
    return torch.randn(size, WIDTH), torch.randn(size, WIDTH)

def loss(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()
"""


def defined_in_a_notebook(width=64, file="/tmp/ipykernel_1/1.py"):
    cell = {"__name__": "__main__", "WIDTH": width}
    exec(compile(NOTEBOOK_CELL, file, "exec"), cell)
    return {"model": cell["make_model"], "batches": cell["batches"], "loss": cell["loss"], "seq_len": None}


def test_a_factory_from_a_notebook_trains_and_is_dry_run(bench):
    knobs = {"zero_stage": 3, "micro_batch": 2, "checkpointing": 2}
    setup, record, _ = run_and_dry_run(bench, knobs, **defined_in_a_notebook())
    assert (setup.facts.parameters, setup.seq_len, record.live["checkpointed_layers"]) == (4 * 64 * 65, 1, 2)
    assert "attention" not in record.knobs
    assert "pickled" not in setup.model_dump_json()


def test_a_factory_is_checked_on_the_same_weights_and_sample(bench):
    curves = []
    for knobs in ({"zero_stage": 1, "micro_batch": 1}, {"zero_stage": 3, "micro_batch": 2}):
        space = bench.space(knobs, **defined_in_a_notebook())
        bench.start(build_trial(space.setup, space.baseline, bench.SHORT, purpose="check"))
        curves.append(bench.finish().losses)
    assert curves[0] == pytest.approx(curves[1], rel=1e-4)
    assert curves[0][-1] < curves[0][0]


def test_a_factory_is_the_same_job_in_another_session_until_it_changes():
    def identity(*arguments):
        return Inputs.read(read_job(None, defined_in_a_notebook(*arguments))).identity()

    assert identity(64, "/tmp/ipykernel_1/1.py") == identity(64, "/tmp/ipykernel_22/7.py") != identity(65)


def test_bad_factories(bench):
    job = defined_in_a_notebook()
    with pytest.raises(BadInput, match="batches: is missing"):
        pack_factory(job["model"], None, None)
    with pytest.raises(BadInput, match="was asked for 1 row, and gave 3"):
        bench.space(**job | {"batches": lambda _, batches=job["batches"]: batches(3)})
    with pytest.raises(BadInput, match="raised ZeroDivisionError"):
        bench.space(**job | {"model": lambda: 1 / 0})
