"""The jobs of docs/cases.md: counted at full size, and trained for real at small size."""

from pathlib import Path

import pytest
import yaml

from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_trial
from autotune.launch.estimator import Estimator
from autotune.search.advice import what_dominates
from autotune.spec.trial import TrialLength
from autotune.tuning.local import probe

TRIALS = Path(__file__).parents[1] / "trials"
BRIEF = TrialLength(least_timed=1, most_timed=1)


def shrunk(name, model, **changes):
    """The job file, for the bench's CPU ranks."""
    job = yaml.safe_load((TRIALS / f"{name}.yaml").read_text())
    kept = {key: job[key] for key in ("base", "baseline", "lora_rank", "generate") if key in job}
    return kept | {"model": job["model"] | model} | changes


def space_of(bench, job, knobs=None, **options):
    return bench.space(**job | {"baseline": job.get("baseline", {}) | (knobs or {})} | options)


def train(bench, space):
    bench.start(build_trial(space.setup, space.baseline, BRIEF))
    return bench.finish()


@pytest.mark.parametrize(
    ("name", "parameters", "trainable"),
    [
        ("mt0-xxl", 12_921_057_280, 12_921_057_280),
        ("llama2-7b-32k", 6_738_415_616, 6_738_415_616),
        ("llama2-13b-32k", 13_015_864_320, 13_015_864_320),
        ("llama3.1-8b-128k", 8_030_261_248, 8_030_261_248),
        ("qwen3-30b-a3b", 30_532_122_624, 30_532_122_624),
        ("opt-1.3b", 1_315_758_080, 1_315_758_080),
        ("bloomz-7b1-lora", 7_072_948_224, 3_932_160),
    ],
)
def test_the_full_size_models(workers, name, parameters, trainable):
    facts = probe(workers, Inputs.read(read_job(TRIALS / f"{name}.yaml", {})), lambda: None)
    assert (facts.parameters, facts.trainable_parameters) == (parameters, trainable)


def test_mt0_fits_with_fewer_gathers_than_its_workaround(bench, workers):
    small = {"d_model": 64, "d_ff": 160, "d_kv": 16, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2}
    job = shrunk("mt0-xxl", small | {"vocab_size": 512}, seq_len=32, generate=33, memory="4.5MB")
    usual = space_of(bench, job, baseline={})
    workaround = space_of(bench, job)
    faster = space_of(bench, job, {"micro_batch": 2, "prefetch_bucket_size": "layer", "max_live_parameters": 1e9})
    records = [train(bench, space) for space in (usual, workaround, faster)]
    assert [record.status for record in records] == ["oom", "ok", "ok"]
    assert all(record.live["optimizer"] == "adafactor" for record in records[1:])
    slow, fast = (Estimator(workers)(space.setup, space.baseline) for space in (workaround, faster))
    assert fast.work.collective_bytes < 0.6 * slow.work.collective_bytes
    assert fast.phase_peak_bytes["evaluate"] == pytest.approx(records[2].phase_peak_bytes["evaluate"], rel=0.02)


def test_long_sequences_need_checkpointing_or_ranks_that_share_them(bench, workers):
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    small = {"hidden_size": 32, "intermediate_size": 86, "num_hidden_layers": 4, "vocab_size": 64, **heads}
    job = shrunk("llama2-7b-32k", small, seq_len=512, global_batch=2)
    space = space_of(bench, job)
    plain, checkpointed = train(bench, space), train(bench, space_of(bench, job, {"checkpointing": True}))
    assert checkpointed.peak_bytes < 0.5 * plain.peak_bytes
    many = space.setup.model_copy(update={"gpus": 16, "global_batch": 16})
    on_two, on_many = (Estimator(workers)(setup, space.baseline) for setup in (space.setup, many))
    assert on_two.peak_bytes == pytest.approx(plain.peak_bytes, rel=0.02)
    assert on_two.made_of["activations"] > 0.8 * plain.peak_bytes
    assert on_many.peak_bytes > 0.9 * plain.peak_bytes
    split = train(bench, space_of(bench, job, {"sequence_parallel": 2}))
    assert split.peak_bytes < 0.65 * plain.peak_bytes


def test_opt_needs_more_than_a_sharded_optimizer(bench):
    small = {"hidden_size": 64, "word_embed_proj_dim": 64, "ffn_dim": 256, "num_hidden_layers": 3}
    small |= {"num_attention_heads": 4, "vocab_size": 512, "max_position_embeddings": 16}
    job = shrunk("opt-1.3b", small, seq_len=16, memory="2.4MB")
    lean = {"reduce_bucket_size": "layer", "checkpointing": True, "optimizer": "adamw_torch_fused"}
    sharded = {"zero_stage": 3, "max_reuse_distance": 0, "prefetch_bucket_size": 0, "sub_group_size": "layer"}
    sharded["param_persistence_threshold"] = 0
    records = [train(bench, space_of(bench, job, knobs)) for knobs in (lean, lean | sharded)]
    assert [(record.knobs["zero_stage"], record.status) for record in records] == [(1, "oom"), (3, "ok")]


def test_bloomz_trains_only_its_adapters_under_offload(bench, workers):
    job = shrunk("bloomz-7b1-lora", {"hidden_size": 64, "n_layer": 2, "n_head": 4, "vocab_size": 512})
    space = space_of(bench, job, {"optimizer": "adamw_torch_fused", "param_persistence_threshold": 0})
    record = train(bench, space)
    assert record.status == "ok", record.reason
    assert [record.live[name] for name in ("zero_stage", "offload_optimizer", "offload_param")] == [3, "cpu", "cpu"]
    adapters = 2 * 8 * (64 + 3 * 64)  # on each layer's fused query, key and value
    assert space.setup.facts.trainable_parameters == adapters
    estimate = Estimator(workers)(space.setup, space.baseline)
    assert estimate.peak_bytes == pytest.approx(record.peak_bytes, rel=0.02)
    assert estimate.made_of["optimizer_state"] <= 4 * 4 * adapters


def on_its_card(workers, name, model, **options):
    job = read_job(TRIALS / f"{name}.yaml", options)
    inputs = Inputs.read(job.model_copy(update={"model": job.model | model}))
    space = inputs.space(inputs.setup(probe(workers, inputs, lambda: None), job.gpu.hardware(), job.gpus))
    return Estimator(workers)(space.setup, space.baseline), space.setup


def test_adapters_are_dry_run_on_a_card(workers):
    estimate, setup = on_its_card(workers, "bloomz-7b1-lora", {"n_layer": 1})
    assert estimate.host_peak_bytes > 2 * setup.facts.parameters  # the frozen weights, in bf16
    assert estimate.made_of.get("optimizer_state", 0) < 4 * setup.facts.trainable_parameters


def test_the_advice_says_what_stage_1_leaves_whole(workers):
    estimate, setup = on_its_card(workers, "opt-1.3b", {"num_hidden_layers": 1}, memory="2.5GiB")
    assert "zero_stage=1 does not shard parameters or gradients" in what_dominates(estimate, setup)[-1]
