"""Each knob, read back from the live engine or model of a real trial, and by its effect where it has one."""

import pytest
from support import TINY, TINY_FACTS, TINY_MOE, TINY_T5

from autotune.spec.knobs import KNOBS

STAGE_3 = {
    "zero_stage": 3,
    "micro_batch": 2,
    "prefetch_bucket_size": 1234,
    "max_live_parameters": 0,
    "max_reuse_distance": 0,
    "param_persistence_threshold": 64,
    "reduce_bucket_size": 5000,
    "sub_group_size": 30_000,
    "overlap_comm": False,
    "attention": "eager",
    "optimizer": "adamw_torch",
}
CASES = [
    STAGE_3,
    {"zero_stage": 3, "offload_optimizer": "cpu", "offload_param": "cpu", "optimizer": "adamw_cpu"},
    {"zero_stage": 2, "overlap_comm": True, "reduce_bucket_size": 7000, "optimizer": "adamw_fused"},
    {"zero_stage": 1, "overlap_comm": False, "offload_optimizer": "cpu", "optimizer": "adamw_torch_fused"},
    {"zero_stage": 0, "attention": "sdpa"},
]


@pytest.mark.parametrize("base", [None, {"zero_optimization": {"reduce_bucket_size": 9000}}], ids=["block", "client"])
@pytest.mark.parametrize("knobs", CASES, ids=lambda knobs: f"stage{knobs['zero_stage']}")
def test_the_engine_has_the_knobs(bench, knobs, base):
    record = bench.run(knobs, base=base)
    assert record.status == "ok", record.reason
    assert {name: record.live[name] for name in knobs} == knobs
    assert record.live["micro_batch"] * record.live["accumulation"] == 2


def test_no_knob_is_left_untested():
    covered = {name for knobs in CASES for name in knobs} | {"checkpointing", "compile", "allgather_bucket_size"}
    assert set(KNOBS) - covered == {"offload_activations"}  # which needs a GPU


def test_stage_3_sizes_have_their_effect(bench):
    lean = bench.run(STAGE_3)
    roomy = bench.run(STAGE_3 | {"max_reuse_distance": "4 models"})
    assert lean.live["persistent_parameters"] == 9 * 64  # the norms
    assert lean.live["sub_groups"] == 4
    assert roomy.phase_peak_bytes["forward"] > lean.phase_peak_bytes["forward"] + TINY_FACTS.parameters * 2


def test_checkpointing_saves_memory_and_keeps_the_loss(bench):
    none, half, every = (bench.run({"zero_stage": 1, "checkpointing": n}, seq_len=256) for n in (False, 2, True))
    assert [record.live["checkpointed_layers"] for record in (none, half, every)] == [0, 2, 4]
    assert none.peak_bytes > half.peak_bytes > every.peak_bytes
    assert every.losses == pytest.approx(none.losses, rel=1e-5)


def test_the_inert_knob_is_still_inert(bench):
    def run(size):
        record = bench.run(base={"zero_optimization": {"stage": 2, "reduce_bucket_size": 9000, **size}})
        return record.live["allgather_bucket_size"], record.phase_peak_bytes["update"]

    small, large = run({"allgather_bucket_size": 2}), run({})
    assert (small[0], large[0]) == (2, 500_000_000)
    assert small[1] == pytest.approx(large[1], rel=0.01)


def test_compiled_code_runs_and_is_metered(bench):
    options = {"model": TINY | {"num_hidden_layers": 1}, "seq_len": 512}
    eager, compiled = (bench.run({"zero_stage": 0, "compile": flag}, **options) for flag in (False, True))
    assert compiled.status == "ok", compiled.reason
    assert compiled.live["compile"]
    assert compiled.losses == pytest.approx(eager.losses, rel=1e-4)
    assert 0.6 < compiled.phase_peak_bytes["forward"] / eager.phase_peak_bytes["forward"] < 0.99
    assert max(compiled.update_seconds) < 0.2 * compiled.training_seconds  # nothing was compiled in a timed step


@pytest.mark.parametrize(("model", "leaves"), [(TINY_T5, 0), (TINY_MOE, 2)], ids=["seq2seq", "experts"])
def test_other_architectures_train_under_stage_3(bench, model, leaves):
    record = bench.run({"checkpointing": True}, model=model, precision="bf16")
    assert record.status == "ok", record.reason
    assert record.live["leaf_modules"] == leaves
