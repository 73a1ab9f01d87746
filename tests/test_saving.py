"""The save as a phase of every estimate, and the host's figures."""

import pytest
from real_saves import real_save
from support import CPU, TINY, TINY_MOE

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.launch.estimator import Estimator
from autotune.predict import fit
from autotune.report.host_memory import host_lines
from autotune.report.saving import leaner_saves, save_warning
from autotune.spec.estimate import COPIES_FOR_SAVING, PINNED_PADDING, Estimate
from autotune.spec.units import MIB, format_size
from autotune.tuning.local import in_environment, probe
from autotune.tuning.planner import Planner

LLAMA = TINY | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2}
SMALL_BUFFERS = {"optimizer": "adamw_torch_fused", "reduce_bucket_size": 4096}
FIELDS_OF_THE_RELEASE = {"knobs", "peak_bytes", "peak_phase", "phase_peak_bytes", "made_of", "host_peak_bytes"}


@pytest.fixture(scope="module")
def space_of(workers):
    def make(knobs, **options):
        job = {"model": LLAMA, "gpus": 4, "seq_len": 16, "precision": "bf16", "baseline": knobs} | options
        inputs = Inputs.read(read_job(None, {"global_batch": job["gpus"]} | job))
        inputs = in_environment(inputs, workers, None, lambda: None)
        hardware = inputs.job.gpu.hardware() if inputs.job.gpu else CPU
        return Planner(inputs, probe(workers, inputs, lambda: None), hardware, None).space()

    return make


@pytest.fixture(scope="module")
def on_gpus(workers, space_of):
    def estimate(knobs, **options):
        space = space_of(knobs, gpu="H100", **options)
        found = Estimator(workers)(space.setup, space.baseline)
        assert found.save_failure is None
        return found, space.setup

    return estimate


@pytest.mark.parametrize(
    ("knobs", "job"),
    [
        ({"zero_stage": 2}, {"model": TINY_MOE}),
        ({"zero_stage": 3, "param_persistence_threshold": 0}, {"model": TINY, "lora_rank": 4}),
    ],
)
def test_the_save_equals_the_trainers_on_real_ranks(workers, space_of, knobs, job):
    space = space_of(knobs | SMALL_BUFFERS, gpus=2, **job)
    estimate = Estimator(workers)(space.setup, space.baseline)
    peaks, files = real_save(workers, space)
    assert any(name.endswith("optim_states.pt") for name in files)
    assert any(name.endswith(".safetensors") for name in files)
    assert estimate.phase_peak_bytes["save"] == pytest.approx(max(peaks), rel=0.01)
    assert estimate.host_phase_peak_bytes["save"] == pytest.approx(sum(peaks), rel=0.02)


def test_on_cpu_ranks_the_save_counts_for_the_host_alone(workers, space_of):
    space = space_of({"zero_stage": 2} | SMALL_BUFFERS, gpus=2, lora_rank=4)
    estimate = Estimator(workers)(space.setup, space.baseline)
    assert estimate.peak_phase != "save"
    assert estimate.phase_peak_bytes["save"] > 1.5 * estimate.peak_bytes  # the frozen weights, twice
    assert sum(estimate.made_of.values()) == estimate.peak_bytes
    assert estimate.host_peak_bytes == pytest.approx(2 * estimate.phase_peak_bytes["save"], rel=0.01)
    assert estimate.without_save().host_peak_bytes == pytest.approx(2 * estimate.peak_bytes, rel=0.01)


def test_before_stage_3_every_rank_copies_the_model(on_gpus):
    estimate, setup = on_gpus({"zero_stage": 2, "offload_optimizer": "cpu"})
    parameters, made_of = setup.facts.parameters, estimate.host_made_of
    assert estimate.host_peak_phase == "save"
    assert made_of[COPIES_FOR_SAVING] == 4 * 2 * parameters
    assert made_of["optimizer_state"] == pytest.approx(12 * parameters, rel=0.001)
    assert made_of["gradients"] == pytest.approx(4 * parameters, rel=0.001)
    assert made_of[PINNED_PADDING] > 0
    assert sum(made_of.values()) == estimate.host_peak_bytes
    # In the checkpoint only rank 0 writes the model, and the optimizer's state is on the host already.
    at_rest = estimate.host_peak_bytes - made_of[COPIES_FOR_SAVING]
    assert estimate.host_save_peak_bytes["checkpoint"] == pytest.approx(at_rest + 2 * parameters, rel=0.001)

    text = "\n".join(host_lines(estimate, setup))
    assert f"copies for saving: {format_size(8 * parameters)}" in text
    assert all(words in text for words in ("in save", "4 ranks on a node", "page cache", "from_pretrained"))


def test_under_stage_3_rank_0_alone_has_the_weights(on_gpus):
    estimate, setup = on_gpus({"zero_stage": 3}, gpus=64)
    assert estimate.host_first_rank_bytes == pytest.approx(2 * setup.facts.parameters, rel=0.001)
    assert estimate.host_other_rank_bytes < MIB / 10
    # Each of a node's 8 ranks writes its shards through the host, one at a time.
    assert estimate.host_save_peak_bytes["checkpoint"] == pytest.approx(8 * 4 * setup.facts.parameters / 64, rel=0.01)


FACTORY = """
def model():
    import torch
    layer = torch.nn.Linear(1024, 1024)
    if REFUSES_TO_SAVE:
        layer.register_state_dict_pre_hook(lambda *_: 1 / 0)
    return layer

def batches(size):
    import torch
    return torch.randn(size, 1024)

def loss(model, batch):
    return model(batch).square().mean()
"""


def test_a_factory_saves_as_deepspeed_does_and_keeps_its_estimate_if_it_cannot(workers, space_of):
    def estimate(refuses_to_save):
        cell = {"__name__": "__main__", "REFUSES_TO_SAVE": refuses_to_save}
        exec(FACTORY, cell)
        functions = {name: cell[name] for name in ("model", "batches", "loss")}
        space = space_of({"zero_stage": 1}, gpu="H100", seq_len=None, **functions)
        return Estimator(workers)(space.setup, space.baseline), space.setup

    (saved, _), (failed, setup) = estimate(False), estimate(True)
    assert saved.saver == "deepspeed"
    assert saved.host_save_peak_bytes["weights"] == pytest.approx(
        2 * 1024 * 1025, rel=0.01
    )  # in rank 0, beside batches
    assert (failed.peak_bytes, failed.step_seconds) == (saved.peak_bytes, saved.step_seconds)
    assert any("ZeroDivisionError" in line for line in host_lines(failed, setup))


def test_a_save_that_does_not_fit_is_named(on_gpus):
    estimate, setup = on_gpus({"zero_stage": 2, "offload_optimizer": "cpu"})

    def with_host(size):
        return setup.model_copy(update={"host_memory_bytes": size})

    limited = with_host(estimate.host_save_peak_bytes["checkpoint"])
    assert fit.share_of_limit(estimate, limited) > 1 >= fit.share_of_limit(estimate.without_save(), limited)
    assert format_size(estimate.host_peak_bytes) in save_warning(estimate, limited)
    (remedy,) = leaner_saves(estimate, limited)
    assert f"needs {format_size(limited.host_memory_bytes)}" in remedy
    assert "still over" not in remedy
    assert save_warning(estimate, with_host(estimate.host_peak_bytes)) is None
    assert save_warning(estimate, with_host(MIB)) is None  # training does not fit either


def test_a_miniature_scales_its_save(workers, space_of):
    space = space_of({"zero_stage": 3}, gpu="H100", model=LLAMA | {"num_hidden_layers": 12, "vocab_size": 8192})
    estimator = Estimator(workers)
    rough, exact = estimator.screen(space.setup, space.baseline), estimator(space.setup, space.baseline)
    assert rough.phase_peak_bytes["save"] == pytest.approx(exact.phase_peak_bytes["save"], rel=0.03)
    assert rough.host_save_peak_bytes == pytest.approx(exact.host_save_peak_bytes, rel=0.03)


def test_an_estimate_of_the_first_release_says_that_it_lacks_the_save(on_gpus):
    estimate, setup = on_gpus({"zero_stage": 3}, gpus=64)
    stored = Estimate(**estimate.model_dump(include=FIELDS_OF_THE_RELEASE | {"work", "predicted_seconds"}))
    assert stored.without_save() == stored
    assert "not counted: saving" in host_lines(stored, setup)[1]
