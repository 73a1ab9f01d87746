"""Advice is dry-run before it is given."""

import re

import pytest
from support import SHALLOW, TINY, TINY_FACTS, make_space

import autotune
from autotune.launch.estimator import Estimator
from autotune.search import frontier, remedies
from autotune.search.budget import Budget, Stopped
from autotune.spec.errors import RunFailed
from autotune.spec.images import Images
from autotune.spec.stop import TIME_UP
from autotune.spec.task import Modelled
from autotune.spec.units import GIB, parse_size

MOSTLY_LOGITS = {"model": SHALLOW | {"vocab_size": 2**18}, "gpu": "H100", "gpus": 1, "seq_len": 1024}
MOSTLY_LOGITS |= {"global_batch": 4, "baseline": {"micro_batch": 4}}
# Llama-2-7B's width, with one layer: 0.86 GiB of weights, and six times as much for Adam.
MOSTLY_STATE = {"model": {"model_type": "llama", "num_hidden_layers": 1}, "gpu": "H100", "gpus": 1, "seq_len": 64}


def test_a_remedy_has_the_figures_of_its_own_estimate(warm):
    answer = autotune.estimate(**MOSTLY_LOGITS, memory="10GiB")
    assert answer.fits is False
    on_one_gpu = [remedy for remedy in answer.remedies if not remedy.job]
    assert sorted(name for remedy in on_one_gpu for name in remedy.knobs) == ["loss_kernel", "micro_batch"]
    for remedy in on_one_gpu:
        changed = autotune.estimate(**MOSTLY_LOGITS, set=remedy.knobs, memory="10GiB")
        assert (changed.fits, changed.advice) == (True, [])
        assert remedy.saved_bytes == answer.least_memory_bytes - changed.least_memory_bytes
        assert remedy.speed_ratio == pytest.approx(changed.predicted_tokens_per_s / answer.predicted_tokens_per_s)
    enough, roomy = map(parse_size, re.findall(r"[\d.]+GiB", answer.advice[-1]))
    assert answer.least_memory_bytes <= enough < 1.001 * answer.least_memory_bytes
    assert answer.least_memory_bytes <= 0.9 * roomy


def test_one_gpu_gets_no_higher_stage_and_what_changes_training_comes_last(warm):
    answer = autotune.estimate(**MOSTLY_STATE, baseline={"zero_stage": 2}, memory="1.9GiB")
    assert all(remedy.saved_bytes > 0 for remedy in answer.remedies)
    for remedy in answer.remedies:
        assert "zero_stage" not in remedy.knobs or "offload_param" in remedy.knobs or "gpus" in remedy.job
    marks = [remedy.changes_training for remedy in answer.remedies]
    assert (marks == sorted(marks), marks[0], marks[-1]) == (True, False, True)
    assert "--lora-rank 8, which changes what is learned: saves" in " ".join(answer.advice)
    combined, alone = (
        next(each for each in answer.remedies if (len(each.knobs) > 1) == many) for many in (True, False)
    )
    assert combined.least_memory_bytes < alone.least_memory_bytes


def test_a_full_host_is_relieved(warm):
    offloaded = {"offload_optimizer": "cpu"}
    answer = autotune.estimate(**MOSTLY_STATE, baseline=offloaded, host_memory="8GiB")
    first = answer.remedies[0]
    assert (answer.fits, first.fits, first.knobs) == (False, True, {"offload_optimizer": "none"})
    assert first.saved_host_bytes > GIB > 0 > first.saved_bytes
    assert "would fit with --host-memory" in answer.advice[-1]


def test_what_was_only_screened_is_marked_as_rough(warm, monkeypatch):
    monkeypatch.setattr(remedies, "_LAYERS_IN_ALL", 0)
    monkeypatch.setattr(remedies, "_MIN_FULL_RUNS", 1)
    deep = TINY | {"num_hidden_layers": 12, "hidden_size": 1024, "intermediate_size": 4096}
    knobs = {"zero_stage": 0, "micro_batch": 4}
    answer = autotune.estimate(model=deep, gpu="H100", gpus=1, seq_len=8192, baseline=knobs, memory="20GiB")
    exact, *screened = answer.remedies
    assert (exact.is_rough, exact.fits, {remedy.is_rough for remedy in screened}) == (False, True, {True})
    assert sum("rough" in line for line in answer.advice) == len(screened)


def test_an_estimate_whose_time_runs_out_in_the_advice_still_answers(warm, monkeypatch):
    def time_is_up(_):
        raise Stopped(TIME_UP)

    monkeypatch.setattr(Budget, "check", time_is_up)  # which is not asked before the config's own dry run is done
    answer = autotune.estimate(**MOSTLY_LOGITS, memory="10GiB")
    assert (answer.fits, answer.remedies) == (False, [])
    assert "would fit with --memory" in answer.advice[-1]
    assert "before all advice was dry-run" in answer.notes[-1]


def test_a_config_with_room_costs_one_dry_run(warm, monkeypatch):
    candidates, dry_runs = [], Estimator.dry_runs
    monkeypatch.setattr(Estimator, "dry_runs", lambda *given: candidates.append(given[2]) or dry_runs(*given))
    monkeypatch.setattr(Estimator, "screen", None)
    answer = autotune.estimate(**MOSTLY_STATE)
    assert (answer.advice, answer.remedies, candidates) == ([], [], [answer.knobs])


def test_a_job_whose_probe_fails_or_that_models_less_is_no_advice():
    def respace(error=None, **facts):
        if error:
            raise error
        return make_space(facts=TINY_FACTS.model_copy(update=facts))

    checked = frontier.for_advice(respace, make_space().setup)
    assert frontier.changed_space(checked)
    assert not frontier.changed_space(checked, error=RunFailed("No module named 'peft'"))
    assert not frontier.changed_space(checked, modelled=Modelled(left_out=["images"]))
    assert not frontier.changed_space(checked, images=Images(count=1, width=28, height=28, tokens=1))
    with pytest.raises(Stopped):
        frontier.changed_space(checked, error=Stopped(TIME_UP))


@pytest.mark.parametrize(("limit", "longest"), [(9000, 8192), (4100, 4097), (4000, None)])
def test_a_length_that_is_too_short_for_the_images_is_not_taken_for_too_long(limit, longest):
    images = Images(count=4, width=896, height=896, tokens=1023)
    assert frontier.longest_sequence(2**14, lambda length: 4097 <= length <= limit, images) == longest
