import math

import pytest
from support import SHALLOW, TINY_T5

from autotune.search import same_model
from autotune.search.checks import check_trial
from autotune.spec.errors import BadInput

# More words than one tile has, and a cap on the logits.
MODEL = SHALLOW | {"model_type": "gemma2", "head_dim": 16, "num_key_value_heads": 2, "vocab_size": 9000}
DPO = {"model": MODEL, "objective": "dpo", "seq_len": 16}
SMALL_BUCKET = {"reduce_bucket_size": 10_000}


@pytest.mark.parametrize(
    ("knobs", "options"),
    [
        ({"zero_stage": 3} | SMALL_BUCKET, {}),
        ({"zero_stage": 2, "loss_kernel": "chunked", "checkpointing": True} | SMALL_BUCKET, {"lora_rank": 4}),
    ],
)
def test_a_trial_starts_at_its_reference_and_equals_its_dry_run(bench, knobs, options):
    space = bench.space(knobs, **DPO | options)
    record = bench.run(knobs, **DPO | options)
    assert record.status == "ok"
    assert record.losses[0] == pytest.approx(math.log(2), abs=1e-5)
    estimate = bench.estimator(space.setup, space.baseline)
    assert estimate.peak_bytes == pytest.approx(record.peak_bytes, rel=0.01)
    assert "evaluate" not in estimate.phase_peak_bytes


def test_the_policy_learns_alike_with_logits_and_without(bench):
    checks = []
    for knobs in ({"zero_stage": 1}, {"zero_stage": 3, "loss_kernel": "chunked", "micro_batch": 2}):
        space = bench.space(knobs | SMALL_BUCKET, **DPO)
        bench.start(check_trial(space.setup, space.baseline))
        checks.append(bench.finish())
    with_logits, in_tiles = checks
    assert with_logits.losses[0] == pytest.approx(math.log(2), abs=1e-5)
    assert same_model.can_be_reference(with_logits, "fp32")
    assert in_tiles.losses == pytest.approx(with_logits.losses, abs=1e-4)
    assert in_tiles.gradient_norms[0] == pytest.approx(with_logits.gradient_norms[0], rel=1e-4)


def test_a_pair_has_twice_the_weights_and_twice_the_rows(bench):
    job = DPO | {"model": MODEL | {"model_type": "llama"}, "seq_len": 512}
    spaces = [bench.space({"zero_stage": 1} | SMALL_BUCKET, **job | {"objective": each}) for each in ("sft", "dpo")]
    plain, pairs = (bench.estimator(space.setup, space.baseline) for space in spaces)
    assert pairs.made_of["parameters"] == pytest.approx(2 * plain.made_of["parameters"], rel=0.001)
    assert pairs.made_of["logits"] == pytest.approx(2 * plain.made_of["logits"], rel=0.001)
    assert spaces[1].setup.facts.parameters == spaces[0].setup.facts.parameters
    assert spaces[1].setup.tokens_per_update == 2 * spaces[0].setup.tokens_per_update


def test_what_cannot_have_a_reference_is_refused(bench):
    with pytest.raises(BadInput, match=r"objective: dpo needs a causal .* T5ForConditionalGeneration"):
        bench.space(**DPO | {"model": TINY_T5})
    with pytest.raises(BadInput, match="reference model is not split"):
        bench.space({"tensor_parallel": 2}, **DPO)
