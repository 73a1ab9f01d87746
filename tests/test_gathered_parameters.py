"""Advice on what stage 3 keeps gathered, which more GPUs do not shrink."""

import pytest
from support import TINY

import autotune
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.launch.estimator import Estimator
from autotune.search import changes
from autotune.search.advice import what_dominates
from autotune.spec.units import GIB
from autotune.tuning.local import probe

MANY_EXPERTS = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 151936,
}
FEW_EXPERTS = TINY | {"model_type": "qwen3_moe", "moe_intermediate_size": 64, "num_experts": 32}
RELEASES_AT_ONCE = {"max_reuse_distance": 0, "prefetch_bucket_size": 0, "param_persistence_threshold": 0}


def test_held_experts_are_named_and_the_advice_cures_them(warm):
    held = autotune.estimate(model=MANY_EXPERTS, gpu="H100", gpus=64, seq_len=4096)
    assert held.made_of["parameters"] > 19 * GIB
    assert held.advice[0].startswith("Stage 3 leaves 19.30 GiB of parameters gathered on every rank")
    cure = next(remedy for remedy in held.remedies if remedy.knobs == {"checkpointing": True})
    assert cure.saved_bytes > 15 * GIB
    assert not any("gpus" in remedy.job for remedy in held.remedies)


def test_real_ranks_hold_the_experts_too(bench):
    peaks, advice = [], []
    for checkpointing in (False, True):
        knobs = RELEASES_AT_ONCE | {"checkpointing": checkpointing}
        space = bench.space(knobs, model=FEW_EXPERTS, seq_len=2)  # so that the activations are next to nothing
        dry = bench.estimator(space.setup, space.baseline)
        record = bench.run(knobs, model=FEW_EXPERTS, seq_len=2)
        assert dry.phase_peak_bytes["forward"] == pytest.approx(record.phase_peak_bytes["forward"], rel=0.01)
        peaks.append(record.phase_peak_bytes["forward"])
        advice.append(" ".join(what_dominates(dry, space.setup)))
    experts_of_a_layer = 4 * 32 * 3 * 64 * 64
    assert peaks[0] - peaks[1] == pytest.approx(3 * experts_of_a_layer, rel=0.1)  # all but the layer in use
    assert "each layer's experts" not in advice[1]


def guesses(workers, model, knobs, **options):
    """Gives the changes that advice would dry-run."""
    job = read_job(None, {"model": model, "gpu": "H100", "baseline": knobs, "memory": "3GiB"} | options)
    inputs = Inputs.read(job)
    space = inputs.space(inputs.setup(probe(workers, inputs, lambda: None), job.gpu.hardware(), job.gpus))
    dry = Estimator(workers)(space.setup, space.baseline)
    return changes.config_changes(dry, space.setup) + changes.more_gpus(dry, space.setup)


def test_more_gpus_are_not_tried_for_what_the_config_keeps_gathered(workers):
    dense = {"model_type": "llama", "num_hidden_layers": 2}
    tried = guesses(workers, dense, {"max_reuse_distance": "4 models"}, gpus=512, seq_len=16)
    assert {"max_reuse_distance": 0} in [change.knobs for change in tried]
    assert not any(change.job for change in tried)


def test_sequence_parallelism_is_how_more_gpus_help(workers):
    wide = TINY | {"vocab_size": 32000, "num_hidden_layers": 1}
    tried = guesses(workers, wide, {}, gpus=1, seq_len=2**16)
    assert [(change.knobs, change.job) for change in tried if change.job] == [({"sequence_parallel": 2}, {"gpus": 2})]
    assert not any(
        change.job for change in guesses(workers, wide | {"num_attention_heads": 1}, {}, gpus=1, seq_len=2**16)
    )
