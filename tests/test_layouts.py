"""Sequence, tensor and expert parallel sizes: as users' files have them, in the space `wide`, and in the advice."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from support import GPU, TINY, TINY_FACTS, make_space

import autotune
from autotune.inputs.job import read_job
from autotune.knobs.build import build_config
from autotune.search.advice import Advice
from autotune.search.frontier import gpu_counts
from autotune.search.starting_points import lean, moderate
from autotune.search.study import random_candidate
from autotune.spec.errors import BadInput
from autotune.tuning.estimating import one_config

FACTS = TINY_FACTS.model_copy(update={"vocabulary": 512})
SIZES = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3}
TENSORS = {"tensor_parallel": {"autotp_size": 2}}
SPLIT = {"sequence_parallel": 2}
WIDE_KNOBS = ("loss_kernel", "tiled_mlp", "sequence_parallel", "tensor_parallel", "expert_parallel")
# Its logits and activations are far larger than its weights.
LONG = {
    "model": TINY | {"num_hidden_layers": 2, "vocab_size": 4096},
    "gpu": "H100",
    "gpus": 2,
    "seq_len": 131_072,
    "global_batch": 2,
}
FEW_DRY_RUNS = {"zero_stage": 1, "offload_optimizer": "none", "checkpointing": False, "optimizer": "adamw_torch_fused"}


def space_of(**options):
    return make_space(GPU, FACTS, **{"gpus": 4, "global_batch": None} | options)


@pytest.mark.parametrize(
    ("base", "knob", "global_batch"),
    [
        (SIZES | {"sequence_parallel_size": 2}, "sequence_parallel", 12),
        (SIZES | {"sequence_parallel_size": "2", "train_batch_size": 12}, "sequence_parallel", 12),
        (SIZES | TENSORS, "tensor_parallel", 12),
        (SIZES | TENSORS | {"train_batch_size": 24}, "tensor_parallel", 12),  # as DeepSpeed counts it
        (SIZES | TENSORS | {"train_batch_size": 12}, "tensor_parallel", 12),
        (SIZES | {"expert_parallel": {"enabled": True, "autoep_size": 2}}, "expert_parallel", 24),
    ],
)
def test_a_base_configs_size_is_the_baseline_with_its_true_global_batch(base, knob, global_batch):
    space = space_of(base=base)
    assert space.baseline[knob] == 2
    assert space.setup.global_batch == global_batch
    assert SIZES.items() <= build_config(space.setup, space.baseline).items()
    assert space.values[knob] == [2]  # the default space leaves it as the user has it


@pytest.mark.parametrize(
    "off", [{"tensor_parallel": {"autotp_size": 0}}, {"expert_parallel": {"enabled": False, "autoep_size": 2}}]
)
def test_a_size_that_is_switched_off_is_no_layout(off):
    space = space_of(base=SIZES | off)
    assert space.setup.global_batch == 24
    assert not set(WIDE_KNOBS) & set(space.baseline)


def test_an_accelerate_files_size_is_the_baseline(tmp_path):
    sizes = {"parallelism_config_sp_size": 4, "parallelism_config_sp_backend": "deepspeed"}
    launch = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"gradient_accumulation_steps": 3}}
    path = tmp_path / "accelerate.yaml"
    path.write_text(yaml.safe_dump(launch | {"parallelism_config": sizes | {"parallelism_config_cp_size": 2}}))
    space = space_of(base=str(path))
    assert (space.baseline["sequence_parallel"], space.setup.global_batch) == (4, 3)
    assert any("cp_size: is not read" in note for note in space.setup.notes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"base": {"sequence_parallel_size": 8}}, "needs a multiple of 8 ranks, and there are 4. Give --gpus 8"),
        ({"base": {"tensor_parallel": {"autotp_size": "two"}}}, "tensor_parallel.autotp_size"),
        ({"base": {"tensor_parallel": 2}}, "must be an object"),
        ({"set": {"sequence_parallel": 3}}, "Use 1 or 2 or 4"),
        ({"set": {"sequence_parallel": True}}, "Write a number"),
        ({"baseline": {"sequence_parallel": 2}, "global_batch": 3}, "2 replicas of 2 ranks cannot divide 3"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_one_that_would(options, message):
    with pytest.raises(BadInput, match=message):
        space_of(**options)


def test_eager_attention_cannot_be_split():
    space = space_of(baseline={"sequence_parallel": 2, "attention": "eager"})
    assert "Use attention=sdpa" in space.why_not(space.baseline)


@given(st.randoms(use_true_random=False), st.sampled_from([1, 2, 4, 12]))
def test_every_layout_keeps_the_global_batch(generator, global_batch):
    space = space_of(space="wide", global_batch=global_batch, memory="1MB")
    candidate = random_candidate(space, generator)
    config = build_config(space.setup, candidate)
    replicas = 4 // (candidate["sequence_parallel"] * candidate["tensor_parallel"])
    assert config["train_micro_batch_size_per_gpu"] * config["gradient_accumulation_steps"] * replicas == global_batch


@pytest.mark.parametrize(
    "options",
    [
        {"set": {"attention": "eager"}},
        {"base": {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}}},
        {"global_batch": 2},
    ],
)
@given(generator=st.randoms(use_true_random=False))
def test_no_layout_is_drawn_that_cannot_run(options, generator):
    space = space_of(space="wide", memory="1MB", **options)
    assert space.why_not(random_candidate(space, generator)) is None


def test_a_space_in_which_no_layout_makes_the_batch_says_so():
    space = space_of(space="wide", gpus=8, global_batch=1)  # the model has four heads
    assert not space.can_run
    assert "cannot divide the global batch of 1" in space.invalid[-1][1]


def test_more_gpus_than_samples_are_counted_where_they_can_share_one():
    def counts(name):
        return gpu_counts(lambda gpus: space_of(space=name, gpus=gpus, global_batch=1), global_batch=1, per_node=8)

    assert (counts("default"), counts("wide")) == ([1], [1, 2, 4])


def test_a_users_mesh_stays_while_their_size_does():
    space = space_of(base=SIZES | {"sequence_parallel_size": 2, "data_parallel_size": 2})
    assert build_config(space.setup, space.baseline)["data_parallel_size"] == 2
    assert "data_parallel_size" not in build_config(space.setup, space.baseline | {"sequence_parallel": 4})


@pytest.mark.parametrize("base", [{"train_batch_size": 32, "gradient_accumulation_steps": 4}, {"train_batch_size": 8}])
def test_an_estimate_of_a_layout_keeps_an_implied_micro_batch(base):
    inputs = one_config(read_job(None, LONG | {"gpus": 4, "global_batch": None, "base": base, "set": SPLIT}))
    space = inputs.space(inputs.setup(FACTS, GPU, 4))
    assert (space.baseline["micro_batch"], space.setup.global_batch) == (2, base["train_batch_size"])


def test_knobs_that_cannot_matter_are_not_drawn():
    roomy, tight = (space_of(space="wide", memory=memory) for memory in ("10GB", "1MB"))
    assert [name for name in WIDE_KNOBS if len(roomy.values[name]) > 1] == []
    assert all(len(tight.values[name]) > 1 for name in ("loss_kernel", "tiled_mlp", "sequence_parallel"))
    assert tight.values["expert_parallel"] == [1]


def test_the_first_look_at_stage_3_does_not_prefetch_the_whole_model():
    space = space_of(space="wide")
    assert moderate(space, lean(space, 3))["max_live_parameters"] == 2 * FACTS.layer_parameters


def test_an_estimate_with_a_layout_has_the_global_batch_that_it_has_without(warm):
    job = LONG | {"global_batch": None}
    whole, split = (autotune.estimate(**job, set=knobs) for knobs in ({}, {"sequence_parallel": 2}))
    assert split.setup.global_batch == whole.setup.global_batch == 2
    assert split.peak_bytes < 0.55 * whole.peak_bytes


def test_the_default_space_advises_wide_and_keeps_its_own_answer(warm, monkeypatch):
    monkeypatch.setattr(Advice, "where_nothing_fits", lambda *_: None)  # it is slow, and has tests of its own
    job = LONG | {"memory": "4GiB", "set": FEW_DRY_RUNS, "trials": 1}
    estimate = autotune.estimate(**LONG, memory="5GiB")
    assert estimate.fits is False
    assert any(note.startswith("With --space wide: fits") for note in estimate.notes)
    assert "loss_kernel=chunked" in " ".join(estimate.advice)

    default, wide = autotune.plan(**job), autotune.plan(**job, space="wide")
    assert default.status == "nothing_fits"
    assert any(note.startswith("With --space wide: fits") for note in default.notes)
    assert wide.shortlist[0].knobs["loss_kernel"] == "chunked"
    assert not any("--space wide" in note for note in wide.notes)
    fused = next(effect for effect in wide.effects if effect.knob == "loss_kernel")
    assert not fused.other_fits


def test_the_longest_sequence_is_not_capped_at_a_million(warm):
    job = LONG | {"model": LONG["model"] | {"num_hidden_layers": 1}, "seq_len": None, "memory": "6GiB", "trials": 1}
    knobs = {"zero_stage": [3], "loss_kernel": ["chunked"], "sequence_parallel": "auto"}
    plan = autotune.plan(**job, find="seq-len", space={"knobs": knobs})
    assert plan.seq_len > 2**20
    assert plan.shortlist[0].knobs["sequence_parallel"] == 2
