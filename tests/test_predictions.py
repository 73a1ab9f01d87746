"""Dry runs of a GPU through the timeline and the allocator's model, and the plans that screen with them."""

import pytest
from support import TINY

import autotune
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.miniature import miniature_of
from autotune.launch.estimator import Estimator
from autotune.predict import fit
from autotune.search.advice import needs_room
from autotune.search.budget import Budget
from autotune.search.changes import allocator_changes
from autotune.search.explorer import Explorer
from autotune.search.frontier import fits_with
from autotune.search.gate import Gate
from autotune.search.plan import plan_in
from autotune.search.room import make_room_in_the_fastest
from autotune.search.screening import Screening
from autotune.search.shortlist import Ranking
from autotune.search.verdict import notes_on_retries, prediction_of
from autotune.spec.errors import RunFailed
from autotune.spec.estimate import NoEstimate
from autotune.spec.units import GIB
from autotune.tuning.local import in_environment, probe
from autotune.tuning.planner import Planner

# Llama-2-7B's width, with few layers so that it is quick.
WIDE = {"model_type": "llama", "num_hidden_layers": 4}
PREFETCHING = {"prefetch_bucket_size": "layer", "max_live_parameters": "2 layers", "max_reuse_distance": 0}
PREFETCHING |= {"reduce_bucket_size": "0.25 layers"}
# Just deep enough to be screened.
DEEP_JOB = {"model": WIDE | {"num_hidden_layers": 12}, "gpu": "A100-80GB", "memory": "30GiB", "baseline": PREFETCHING}
DEEP_JOB |= {"space": {"knobs": {"micro_batch": [1, 2], "checkpointing": [False, True]}}}


@pytest.fixture(scope="module")
def estimator(workers):
    return Estimator(workers)


@pytest.fixture(scope="module")
def planner_of(workers, estimator):
    planners = {}

    def planner(**options):
        job = {"model": WIDE, "gpu": "L40S", "gpus": 4, "seq_len": 4096, "global_batch": 8} | options
        if str(job) not in planners:
            inputs = in_environment(Inputs.read(read_job(None, job)), workers, None, lambda: None)
            facts = probe(workers, inputs, lambda: None)
            planners[str(job)] = Planner(inputs, facts, inputs.job.gpu.hardware(), estimator)
        return planners[str(job)]

    return planner


def with_limit(setup, limit):
    return setup.model_copy(update={"memory_bytes": int(limit)})


@pytest.fixture(scope="module")
def estimate(planner_of, estimator):
    def of(knobs, **options):
        space = planner_of(**options).space(baseline=knobs)
        return estimator(space.setup, space.baseline)

    return of


@pytest.mark.parametrize(
    "slower",
    [
        {"prefetch_bucket_size": 0},
        {"max_live_parameters": 0},
        {"overlap_comm": False},
        {"reduce_bucket_size": "model"},  # nothing is reduced until the backward pass is over
    ],
)
def test_the_same_work_in_another_order_takes_another_time(estimate, slower):
    fast, slow = (estimate(PREFETCHING | changes, seq_len=16384) for changes in ({}, slower))
    assert slow.work.flops == fast.work.flops
    assert slow.step_seconds > 1.02 * fast.step_seconds


def test_weights_that_stay_gathered_are_sent_once(estimate):
    gathered_twice, kept = (estimate(PREFETCHING | {"max_reuse_distance": size}) for size in (0, "4 models"))
    assert kept.work.collective_bytes < 0.8 * gathered_twice.work.collective_bytes
    assert kept.step_seconds < 0.95 * gathered_twice.step_seconds


def test_stage_3_with_short_micro_batches_waits_for_its_python(estimate):
    sharded, plain = (estimate({"zero_stage": stage}, model=TINY, gpu="H100", seq_len=64) for stage in (3, 2))
    assert sharded.predicted_seconds["issuing"] > 0.8 * sharded.step_seconds
    assert sharded.step_seconds > 1.5 * plain.step_seconds


def test_a_gh200_offloads_many_times_faster_than_an_h100(estimate):
    usual, superchip = (estimate({"offload_optimizer": "cpu"}, gpu=gpu).predicted_seconds for gpu in ("H100", "GH200"))
    assert usual["host_work"] > 5 * superchip["host_work"] > 0


@pytest.mark.parametrize("knobs", [{"zero_stage": 1}, {"zero_stage": 2}, {}, {"offload_optimizer": "cpu"}])
def test_the_micro_steps_that_are_left_out_change_neither_a_peak_nor_the_time(planner_of, estimator, knobs):
    space = planner_of(model=WIDE | {"num_hidden_layers": 2}, global_batch=16).space(baseline=knobs)
    short, full = (estimator(space.setup, space.baseline, shortcuts) for shortcuts in (True, False))
    assert short.phase_peak_bytes == pytest.approx(full.phase_peak_bytes, rel=1e-5)
    assert short.step_seconds == pytest.approx(full.step_seconds, rel=0.01)


def test_a_loss_may_call_the_model_again_with_or_without_gradients(warm):
    def step_seconds(second_call):
        def model():
            import torch

            return torch.nn.Linear(8192, 8192)

        def batches(rows):
            import torch

            return torch.ones(rows, 8192, 8192)

        def loss(engine, batch):
            import torch

            first = engine(batch).sum()
            with torch.set_grad_enabled(second_call == "trained"):
                second = engine(batch).sum() if second_call else 0
            return first + second

        job = {"gpu": "A100-80GB", "gpus": 1, "global_batch": 4, "baseline": {"zero_stage": 1, "micro_batch": 1}}
        return autotune.estimate(model=model, batches=batches, loss=loss, **job).predicted_seconds["matmuls"]

    # Its input needs no gradient, so a backward pass is one product, as a forward pass is.
    once = step_seconds(None)
    assert [step_seconds("frozen"), step_seconds("trained")] == pytest.approx([1.5 * once, 2 * once], rel=0.02)


@pytest.fixture(scope="module")
def fragmented(planner_of, estimator):
    space = planner_of().space(baseline=PREFETCHING, space={"knobs": {"expandable_segments": "auto"}})
    return space, estimator(space.setup, space.baseline)


def test_a_config_fits_from_its_least_memory_on(fragmented, estimator):
    space, roomy = fragmented
    outside = fit.outside_allocator(space.setup)
    assert roomy.peak_bytes < roomy.least_memory_bytes - outside < roomy.reserved_bytes
    assert (roomy.retries_per_update, notes_on_retries(roomy, "It"), needs_room(roomy, space.setup)) == (0, [], False)

    setup = with_limit(space.setup, roomy.least_memory_bytes)
    tight = estimator(setup, space.baseline)
    assert (prediction_of(tight, setup).fits, prediction_of(tight, setup).tight) == (True, True)
    assert tight.step_seconds > roomy.step_seconds
    assert "free its cache" in notes_on_retries(tight, "It")[0].text
    assert [change.knobs for change in allocator_changes(tight, setup)] == [{"expandable_segments": True}]


def test_run_launches_what_only_the_allocators_model_rules_out_but_later(fragmented):
    space, estimate = fragmented
    setup = with_limit(space.setup, estimate.least_memory_bytes - 1)
    assert prediction_of(estimate, setup).fits is False
    assert Gate(setup).refusal(estimate) is None
    tight = with_limit(setup, estimate.least_memory_bytes)
    assert 0 < Gate(setup).chance(estimate) < Gate(tight).chance(estimate) < Gate(space.setup).chance(estimate)


def test_expandable_segments_need_less(fragmented, estimator):
    space, usual = fragmented
    expandable = estimator(space.setup, space.baseline | {"expandable_segments": True})
    assert expandable.peak_bytes == usual.peak_bytes
    assert expandable.least_memory_bytes < usual.least_memory_bytes


def test_a_plan_takes_expandable_segments_where_only_they_make_it_fit(fragmented, planner_of, estimator):
    _, usual = fragmented
    job = {"baseline": PREFETCHING, "space": {"knobs": {"expandable_segments": "auto"}}}

    def respace(**changes):
        return planner_of().space(**job | changes, memory=usual.least_memory_bytes - 1)

    plan = plan_in(respace(), respace, Screening(estimator, estimator.screen), Budget(1, None), 8)
    assert [entry.knobs["expandable_segments"] for entry in plan.shortlist] == [True]
    assert "expandable_segments:True" in " ".join(plan.shortlist[0].outside_config)
    assert fits_with(respace, estimator)


def test_a_config_with_room_leads_however_fast_a_tight_one_is(fragmented):
    space, estimate = fragmented

    def config(micro_batch, seconds, share):
        figures = {"predicted_seconds": {"matmuls": seconds}, "least_memory_bytes": share * space.setup.memory_bytes}
        return estimate.model_copy(update=figures | {"knobs": estimate.knobs | {"micro_batch": micro_batch}})

    roomy, slower, tight, tight_twin = (
        config(1, 1.0, 0.7),
        config(4, 1.2, 0.7),
        config(2, 0.6, 0.95),
        config(1, 0.8, 0.95),
    )
    ranking = Ranking(space)
    assert ranking.shortlist([slower, tight, tight_twin, roomy]) == [roomy, tight, tight_twin, slower]
    assert ranking.led_by(tight, [tight, roomy]) == [roomy, tight]
    assert ranking.shortlist([config(1, 1.0, 0.95), roomy]) == [roomy]
    assert ranking.shortlist([tight_twin, tight]) == [tight, tight_twin]


def test_a_plan_looks_for_room_beside_a_faster_config_that_is_tight(fragmented, planner_of):
    _, dry = fragmented
    knobs = {"micro_batch": [1, 2], "offload_param": ["none", "cpu"]}
    space = planner_of().space(baseline=PREFETCHING, space={"knobs": knobs})
    seconds_and_shares = {(1, "none"): (2.0, 0.7), (2, "none"): (1.0, 0.95), (2, "cpu"): (1.2, 0.85)}

    def from_the_table(setup, candidate):
        seconds, share = seconds_and_shares[candidate["micro_batch"], candidate["offload_param"]]
        figures = {"predicted_seconds": {"matmuls": seconds}, "least_memory_bytes": share * setup.memory_bytes}
        return dry.model_copy(update=figures | {"knobs": candidate})

    explorer = Explorer(space, from_the_table, lambda _: 0, lambda: 1)
    make_room_in_the_fastest(explorer, [explorer.look(space.nearest({"micro_batch": size})) for size in (1, 2)])
    first = Ranking(space).shortlist(list(explorer.found.values()))[0]
    assert (first.knobs["micro_batch"], first.knobs["offload_param"]) == (2, "cpu")


@pytest.mark.parametrize(
    "knobs",
    [
        {"zero_stage": 1, "checkpointing": 2, "reduce_bucket_size": "layer"},
        PREFETCHING | {"checkpointing": True, "micro_batch": 2},  # which the plans below dry-run too
        {"max_reuse_distance": "4 models", "max_live_parameters": "model"},
        PREFETCHING | {"checkpointing": True, "max_live_parameters": "model"},
        {"zero_stage": 2, "tensor_parallel": 4, "reduce_bucket_size": "0.25 layers"},
    ],
)
def test_a_miniature_stands_for_the_whole_model(planner_of, estimator, knobs):
    space = planner_of(**DEEP_JOB).space(baseline=knobs)
    rough, exact = estimator.screen(space.setup, space.baseline), estimator(space.setup, space.baseline)
    assert (rough.is_rough, exact.is_rough) == (True, False)
    assert rough.peak_bytes == pytest.approx(exact.peak_bytes, rel=0.06)
    assert rough.step_seconds == pytest.approx(exact.step_seconds, rel=0.04)


def test_a_miniature_keeps_the_pattern_of_the_layers(planner_of):
    kinds = ["sliding_attention"] * 2 + ["full_attention"]
    gemma = TINY | {
        "model_type": "gemma3_text",
        "num_hidden_layers": 36,
        "layer_types": kinds * 12,
        "vocab_size": 50257,
    }
    space = planner_of(model=gemma).space()
    setup, _, miniature = miniature_of(space.setup, space.baseline)
    assert (setup.model["layer_types"], miniature.scale) == (kinds * 2, 6)
    assert setup.model["vocab_size"] == pytest.approx(50257 / 6, rel=0.01)
    assert setup.model["vocab_size"] % 8 == 1  # so the head stays as badly aligned
    shallow = planner_of().space()
    assert miniature_of(shallow.setup, shallow.baseline) is None
    assert miniature_of(space.setup.model_copy(update={"generate": 100}), space.baseline) is None


@pytest.fixture(scope="module")
def plan(planner_of, estimator):
    planner = planner_of(**DEEP_JOB)

    def make(in_miniature=estimator.screen, in_full=estimator, stop_at=None):
        clock, reports = [0], []

        def report(progress):
            reports.append(progress)
            if progress.activity == stop_at:
                clock[0] = 1000

        def exactly(*arguments):
            budget.check()
            return in_full(*arguments)

        budget = Budget(None, 100, clock=lambda: clock[0])
        screening = Screening(exactly, in_miniature)
        return plan_in(planner.space(), planner.space, screening, budget, 8, progress=report), reports

    return make


def test_a_screened_plan_lists_what_full_dry_runs_list(plan):
    (screened, reports), (full, _) = plan(), plan(in_miniature=lambda *_: None)
    assert len(screened.shortlist) > 1
    assert screened.shortlist == full.shortlist
    assert {effect.knob for effect in screened.effects} == {"micro_batch", "checkpointing"}
    assert (reports[0].activity, reports[-1].activity) == ("screening the space", "dry-running your config")
    assert reports[-1].best.knobs == screened.shortlist[0].knobs


def test_a_config_that_only_seemed_to_fit_makes_way_for_the_next(plan, estimator):
    def too_hopeful(setup, candidate):
        return estimator.screen(setup, candidate).model_copy(update={"peak_bytes": GIB, "made_of": {"other": GIB}})

    assert plan(in_miniature=too_hopeful)[0].shortlist == plan()[0].shortlist


def test_a_config_that_only_seemed_too_large_gets_its_place(plan, estimator):
    def just_over_the_limit(setup, candidate):
        rough = estimator.screen(setup, candidate)
        return rough.model_copy(update={"peak_bytes": max(rough.peak_bytes, fit.room_for_tensors(setup))})

    assert plan(in_miniature=just_over_the_limit)[0].shortlist[0] == plan()[0].shortlist[0]


def test_a_model_that_runs_only_in_miniature_is_not_said_not_to_fit(plan):
    with pytest.raises(RunFailed, match="only `run` can tell: its last layer needs data"):
        plan(in_full=lambda *_: NoEstimate("its last layer needs data"))


def test_a_plan_that_is_cut_short_keeps_what_it_screened_and_says_what_is_missing(plan):
    cut, _ = plan(stop_at="screening the space")
    assert cut.shortlist
    assert all("of a few layers, scaled up" in entry.caveat for entry in cut.shortlist)
    assert (cut.baseline, cut.shortlist[0].reserved_bytes) == (None, None)
    assert "did not finish: dry-running the shortlist in full; dry-running your config" in cut.notes[-1]
