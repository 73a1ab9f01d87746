"""The same-model check compares gradients, on the same samples, against a config that has no new knob."""

import collections

import pytest
from support import GPU, TINY_FACTS, make_space

from autotune.search import same_model
from autotune.search.checks import check_trial
from autotune.search.confirm import Confirmation
from autotune.spec.record import Record

FALLS = [6.0, 5.5, 5.0]
CHUNKED = {"loss_kernel": "chunked"}


def factory(head_factor):
    """Gives a job whose loss has the right value, and whose head gets `head_factor` times its gradient."""

    def model():
        from torch import nn

        return nn.Sequential(*(nn.Linear(32, 32) for _ in range(16)), nn.Linear(32, 8, bias=False))

    def batches(size):
        import torch

        return torch.randn(size, 32), torch.randint(8, (size,))

    def loss(engine, batch):
        import torch

        handle = engine.module[-1].weight.register_hook(lambda gradient: head_factor * gradient)
        if hasattr(engine, "last_handle"):
            engine.last_handle.remove()
        engine.last_handle = handle
        return torch.nn.functional.cross_entropy(engine(batch[0]).float(), batch[1])

    base = {"optimizer": {"type": "AdamW", "params": {"torch_adam": True}}, "gradient_clipping": 0}
    base["zero_optimization"] = {"reduce_bucket_size": 9000}
    return {"model": model, "batches": batches, "loss": loss, "seq_len": None, "base": base}


def check(bench, knobs, **job):
    space = bench.space(knobs, **job)
    bench.start(check_trial(space.setup, space.baseline))
    record = bench.finish()
    assert record.status == "ok", record.reason
    return record


def test_a_heads_wrong_gradient_is_caught_though_the_losses_agree(bench):
    reference = check(bench, {"zero_stage": 1}, **factory(1))
    wrong = check(bench, {"zero_stage": 1}, **factory(2))
    assert wrong.losses == pytest.approx(reference.losses, rel=1e-4)
    assert wrong.head_gradient_norms[0] == pytest.approx(2 * reference.head_gradient_norms[0])
    assert "its head's gradient has the norm" in same_model.disagreement(wrong, reference, "fp32")
    # A deep model's whole gradient hardly shows it, which is why the head has a norm of its own.
    assert wrong.gradient_norms[0] < 1.15 * reference.gradient_norms[0]
    assert same_model.disagreement(wrong, reference, "bf16")

    unclipped_stage_0 = check(bench, {"zero_stage": 0, "micro_batch": 2}, **factory(1))
    assert unclipped_stage_0.gradient_norms == pytest.approx(reference.gradient_norms, rel=1e-4)
    assert unclipped_stage_0.head_gradient_norms == pytest.approx(reference.head_gradient_norms, rel=1e-4)


def test_every_layout_has_the_same_gradient(bench):
    reference = check(bench, {"zero_stage": 1})
    for knobs in ({"zero_stage": 2, "sequence_parallel": 2, "micro_batch": 4}, {"tensor_parallel": 2}):
        record = check(bench, knobs)
        assert record.losses == pytest.approx(reference.losses, rel=1e-4)
        assert record.gradient_norms == pytest.approx(reference.gradient_norms, rel=1e-4)
        assert record.head_gradient_norms == pytest.approx(reference.head_gradient_norms, rel=1e-4)


@pytest.mark.parametrize(("gpus", "global_batch"), [(2, 2), (3, 9), (4, 4), (4, 24), (6, 6)])
def test_both_samples_weigh_the_same_under_every_config(gpus, global_batch):
    listing = {"knobs": {"micro_batch": "auto", "sequence_parallel": [1, 2, 4]}}
    space = make_space(gpus=gpus, global_batch=global_batch, space=listing)
    for knobs in space.candidates():
        trial = check_trial(space.setup, knobs)
        seen = [trial.samples_to_check(rank) for rank in range(gpus)]
        counts = collections.Counter(sample for samples in seen for sample in samples)
        assert counts[0] == counts[1] == gpus * trial.accumulation_run / 2
        assert all(samples == seen[0] for samples in seen[: trial.dims.replica])
        assert trial.dims.data == 1 or seen[0] != seen[-1]  # so that a gradient that is not reduced shows


def test_a_record_without_norms_is_judged_by_its_losses():
    old = Record(number=0, knobs={}, status="ok", losses=FALLS)
    new = old.model_copy(update={"gradient_norms": [3.0, 2.0, 1.0]})
    assert same_model.disagreement(new, old, "fp32") is None
    assert same_model.disagreement(new, new.model_copy(update={"gradient_norms": [6.0, 4.0, 2.0]}), "fp32")


def confirm(space, found, outcome=lambda trial: {}, earlier=()):
    """Confirms the candidates that a search found, the fastest first. `outcome` changes a check's record."""
    records = [Record(number=i, knobs=knobs, status="ok", tokens_per_s=100 - i) for i, knobs in enumerate(found)]
    records += earlier
    checks = []
    while trial := Confirmation(space, records).next_trial():
        fields = {"status": "ok", "tokens_per_s": 100, "losses": FALLS} | trial.record_fields()
        if trial.has_check:
            checks.append(trial)
            fields |= {"gradient_norms": [3.0]} | outcome(trial)
        records.append(Record(number=len(records), **fields))
    return Confirmation(space, records), checks


def pinned(pins, **job):
    space = make_space(GPU, TINY_FACTS, set=pins, space={"knobs": {"micro_batch": "auto"}}, **job)
    return space, list(space.candidates())[:2]


def test_a_plain_config_is_run_where_every_contender_has_a_new_knob():
    confirmation, checks = confirm(*pinned(CHUNKED))
    assert [(trial.is_reference, trial.knobs["loss_kernel"]) for trial in checks] == [
        (False, "chunked"),
        (True, "stock"),
    ]
    assert confirmation.same_model(confirmation.winner()).endswith("their gradients have the same norm")


def test_contenders_that_are_wrong_alike_do_not_vouch_for_each_other():
    confirmation, _ = confirm(*pinned(CHUNKED), lambda trial: {} if trial.is_reference else {"gradient_norms": [6.0]})
    assert confirmation.winner() is None
    assert [contender.out.status for contender in confirmation.contenders.values()] == ["wrong", "wrong"]


def test_a_plain_contender_serves_as_the_reference():
    space, found = pinned(CHUNKED)
    confirmation, checks = confirm(space, [*found, space.baseline])
    assert not any(trial.is_reference for trial in checks)
    assert "as that of trial 2" in confirmation.same_model(confirmation.winner())


def test_the_check_is_shortened_until_a_plain_config_fits():
    space, found = pinned({"sequence_parallel": 2}, seq_len=2**16)
    confirmation, checks = confirm(
        space, found[:1], lambda trial: {"status": "oom"} if trial.is_reference and trial.seq_len > 2**13 else {}
    )
    assert [(trial.dims.sequence, trial.seq_len) for trial in checks] == [
        (2, 2**16),
        (1, 2**16),
        (1, 2**13),
        (2, 2**13),
    ]
    assert "on 8192 tokens" in confirmation.same_model(confirmation.winner())


def test_it_is_not_checked_where_no_plain_config_runs():
    confirmation, _ = confirm(*pinned(CHUNKED), lambda trial: {"status": "oom"} if trial.is_reference else {})
    assert confirmation.same_model(confirmation.winner()) is None


def test_a_stored_check_on_other_samples_is_made_again():
    space, found = pinned({}, gpus=4, global_batch=8)
    stored = Record(number=2, knobs=found[0], status="ok", purpose="check", losses=[9.0, 7.0, 5.0])
    confirmation, checks = confirm(space, found, earlier=[stored])
    assert len(checks) == 2
    assert not any(contender.out for contender in confirmation.contenders.values())
