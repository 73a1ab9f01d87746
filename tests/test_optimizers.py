import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CPU, GPU, SHALLOW, TINY_FACTS, TINY_JOB, Command, make_space

import autotune
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.knobs.build import build_config, build_trial
from autotune.knobs.registry import why_not_together
from autotune.knobs.steps import outside_config
from autotune.launch.estimator import Estimator
from autotune.report.predictions import estimate_headline, plan_headline
from autotune.report.summary import headline
from autotune.search.advisor import Advisor
from autotune.search.answer import conclude
from autotune.search.budget import Budget
from autotune.search.confirm import Confirmation
from autotune.search.loop import Search
from autotune.search.prospects import work_of
from autotune.search.starting_points import lean
from autotune.search.study import random_candidate
from autotune.search.trials import Trials
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.optimizer_config import ops_needed
from autotune.spec.optimizers import ALGORITHMS, algorithm_of
from autotune.spec.record import Record
from autotune.spec.stop import TIME_UP
from autotune.spec.trial import TrialLength
from autotune.store.run_folder import RunFolder
from autotune.tuning import planner
from autotune.tuning.local import probe
from autotune.tuning.stored_runner import StoredRunner

QWEN_JOB = Path(__file__).parents[1] / "trials/qwen2-adam-mini.yaml"
# Qwen2-0.5B's heads, which two ranks divide. And half of them, which is to two ranks what the whole is to four.
QWEN = SHALLOW | {"model_type": "qwen2", "hidden_size": 56, "num_attention_heads": 14, "num_key_value_heads": 2}
HALF_QWEN = QWEN | {"num_attention_heads": 7, "num_key_value_heads": 1}
QWEN_FACTS = TINY_FACTS.model_copy(update={"attention_heads": 14, "key_value_heads": 2, "query_key_sizes": None})
BASE = {"optimizer": {"type": "AdamW", "params": {"lr": 3e-4, "betas": [0.8, 0.9], "weight_decay": 0.1}}}
ALL = list(ALGORITHMS)
BRIEF = TrialLength(least_timed=1, most_timed=1)


def space_on(bench, **options):
    inputs = Inputs.read(read_job(None, TINY_JOB | options))
    return planner.Planner(inputs, probe(bench.workers, inputs, lambda: None), bench.hardware, None).space()


@pytest.mark.parametrize(
    ("optimizer", "knobs", "options"),
    [
        ("adafactor", {"zero_stage": 1}, {}),
        ("adam_mini", {"zero_stage": 3}, {"model": QWEN}),
        ("adamw_8bit", {"zero_stage": 2, "offload_optimizer": "cpu"}, {"precision": "bf16"}),
        ("lion", {"zero_stage": 0}, {"precision": "bf16"}),
        ("muon", {"zero_stage": 3}, {"lora_rank": 4}),
    ],
)
def test_each_trains_with_the_peak_of_its_dry_run(bench, optimizer, knobs, options):
    space = space_on(bench, **{"model": SHALLOW, "seq_len": 8, "baseline": knobs | {"optimizer": optimizer}} | options)
    assert why_not_together(space.baseline, space.setup) is None
    bench.start(build_trial(space.setup, space.baseline, BRIEF))
    estimate, record = Estimator(bench.workers)(space.setup, space.baseline), bench.finish()
    assert (record.status, record.live["optimizer"]) == ("ok", optimizer)
    assert estimate.peak_bytes == pytest.approx(record.peak_bytes, rel=0.01)


LIVE_STATE = """
import json, sys, torch
from autotune.training.optimizers import optimizer_name
from autotune.training.user_engine import start_user_engine

found = {}
for label, (config, knobs) in json.loads(sys.argv[1]).items():
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Linear(256, 256))
    weights, biases = zip(*(layer.parameters() for layer in model))
    groups = [{"params": list(weights)}, {"params": list(biases), "weight_decay": 0}]
    engine = start_user_engine(model, config, knobs, 1, groups, {})
    engine.backward(engine(torch.ones(1, 256)).square().mean())
    engine.step()
    optimizer = engine.basic_optimizer
    state = [value for values in optimizer.state.values() for value in values.values() if torch.is_tensor(value)]
    found[label] = {
        "name": optimizer_name(optimizer),
        "bytes": sum(tensor.nbytes for tensor in state) / sum(p.numel() for p in model.parameters()),
        "settings": sorted({(group["lr"], group["weight_decay"]) for group in optimizer.param_groups}),
    }
open("found.json", "w").write(json.dumps(found))
"""


def test_the_state_of_the_live_optimizer_on_a_plain_module(tmp_path):
    expected = {"adafactor 0": 0.05, "adafactor 2": 4, "adam_mini 2": 4, "adamw_8bit 2": 2.07, "lion 2": 4, "muon 2": 4}
    engines = {}
    for label in expected:
        knobs = dict(zip(("optimizer", "zero_stage"), label.split(), strict=True)) | {"reduce_bucket_size": 10**5}
        space = make_space(base=BASE, baseline=knobs, gpus=1, global_batch=1)
        knobs = {name: value for name, value in space.baseline.items() if name != "attention"}
        engines[label] = build_config(space.setup, knobs), knobs
    done = Command(json.dumps(engines), cwd=tmp_path, program=("-c", LIVE_STATE)).finish()
    assert done.status == 0, done.stderr
    for label, live in json.loads((tmp_path / "found.json").read_text()).items():
        assert live["name"] == label.split()[0]
        assert live["bytes"] == pytest.approx(expected[label], abs=0.03), label
        assert live["settings"] == [[3e-4, 0], [3e-4, 0.1]], label


def test_adam_mini_fails_where_the_rule_says_and_trains_where_it_says(bench, tmp_path):
    knobs = {"zero_stage": [0, 3]}
    space = space_on(bench, model=HALF_QWEN, seq_len=8, baseline={"optimizer": "adam_mini"}, space={"knobs": knobs})
    bench.start(build_trial(space.setup, space.baseline, BRIEF))
    forced = bench.finish()
    assert forced.status == "failed"
    assert "is invalid for input of size" in forced.reason

    advisor, records = Advisor(space, Estimator(bench.workers), lambda: 1), []
    runner = StoredRunner(bench.pool, RunFolder(tmp_path), None)
    reason = Search(advisor, Trials(runner, Budget(2, None), records, lambda record: None)).run()
    outcome = conclude(advisor, records, reason, None, [])
    assert [(record.status, record.launched) for record in records] == [("invalid", False), ("ok", True)]
    assert "on 1 rank, or on 2 ranks with zero_stage=0" in outcome.baseline.reason
    assert (outcome.best.knobs["zero_stage"], outcome.best.live["optimizer"]) == (0, "adam_mini")
    assert headline(outcome).startswith("Best config")


def test_qwen2_with_adam_mini_is_refused_at_full_size(warm):
    with pytest.raises(BadInput, match=r"14 attention heads and 2 key-value.* 1 or 2 ranks, or on 4 ranks with zero_s"):
        autotune.estimate(QWEN_JOB)


def test_a_plan_names_what_is_invalid_and_ranks_what_works(warm):
    small = {"model": QWEN, "seq_len": 8, "global_batch": 4, "space": {"knobs": {"zero_stage": [0, 3]}}}
    answer = autotune.plan(QWEN_JOB, **small, optimizers="lion", trials=1)
    assert any(note.startswith("Your config is invalid") and "1 or 2 ranks" in note for note in answer.notes)
    ranked = [(entry.knobs["zero_stage"], entry.knobs["optimizer"]) for entry in answer.shortlist]
    assert {(0, "adam_mini"), (3, "lion")} <= set(ranked)
    assert (3, "adam_mini") not in ranked
    assert plan_headline(answer).startswith("Another optimizer: Lion in place of Adam-mini")


def test_the_fewest_gpus_are_found_among_the_counts_that_work(warm):
    small = {"model": QWEN, "seq_len": 8, "space": {"knobs": {"zero_stage": [3]}}}
    assert autotune.plan(QWEN_JOB, **small, find="gpus", trials=1).gpus == 1


def test_a_later_adam_mini_runs_nowhere_on_cpu_ranks():
    space = make_space(with_versions(CPU, adam_mini="1.0.4"), set={"optimizer": "adam_mini"})
    assert not space.can_run
    assert "needs a GPU. Get version 1.0.3" in space.invalid[0][1]


def test_the_state_of_compiled_optimizers_on_a_gpu(warm):
    job = {"model": SHALLOW | {"vocab_size": 50_000}, "gpu": "A100-80GB", "gpus": 1, "seq_len": 8}
    adam, *others = (
        autotune.estimate(**job, set={"optimizer": name, "zero_stage": 1, "reduce_bucket_size": 10**5})
        for name in ("adamw_fused", "adamw_8bit", "lion")
    )
    saved = [(adam.made_of["optimizer_state"] - other.made_of["optimizer_state"]) / adam.parameters for other in others]
    assert saved == pytest.approx([8 - 2.03, 8 - 4], abs=0.02)
    assert estimate_headline(adam).startswith("Should fit")
    assert estimate_headline(others[0]).startswith("Another optimizer: 8-bit AdamW in place of AdamW")


@pytest.mark.parametrize(
    ("options", "algorithms"),
    [
        ({}, {"adamw"}),
        ({"optimizers": "lion,muon", "space": "quick"}, {"adamw", "lion", "muon"}),
        ({"set": {"optimizer": "lion"}, "optimizers": "muon"}, {"lion"}),
        ({"space": {"knobs": {"optimizer": ["auto", "muon"]}}}, {"adamw", "muon"}),
        ({"baseline": {"optimizer": "adafactor"}}, {"adafactor"}),
        ({"baseline": {"optimizer": "adafactor"}, "optimizers": "adamw"}, {"adafactor", "adamw"}),
        ({"base": {"optimizer": {"type": "Muon"}}}, {"muon"}),
        ({"base": {"train_batch_size": 4, "client_optimizer": {"type": "lion"}}}, {"lion"}),
    ],
)
def test_other_algorithms_are_drawn_only_on_request(options, algorithms):
    space = make_space(GPU, **options)
    assert set(map(algorithm_of, space.choices("optimizer", space.baseline))) == algorithms


def test_an_optimizer_that_is_not_a_knob_stays():
    space = make_space(base={"optimizer": {"type": "SGD"}}, optimizers=ALL)
    assert "optimizer" not in lean(space, 3)
    assert "--optimizers has no effect" in space.notes[0].text
    scripts_own = type(space)(space.setup.model_copy(update={"base": {}, "absent_knobs": ["optimizer"]}), {}, {}, {})
    assert list(scripts_own.candidates()) == [scripts_own.baseline]
    assert "optimizer" not in scripts_own.baseline


@given(st.randoms(use_true_random=False), st.sampled_from([CPU, GPU]), st.sampled_from([BASE, {}]))
def test_every_candidate_gets_a_config_that_suits_its_optimizer(generator, hardware, base):
    space = make_space(hardware, QWEN_FACTS, base=base, optimizers=ALL, gpus=4)
    knobs = random_candidate(space, generator)
    name, config = knobs["optimizer"], build_config(space.setup, knobs)
    assert why_not_together(knobs, space.setup) is None
    is_deepspeeds = name == "muon" or (base and (name not in ALGORITHMS or (name, hardware) == ("lion", GPU)))
    assert ("optimizer" in config) == bool(is_deepspeeds)
    if base:
        settings = config["optimizer" if is_deepspeeds else "client_optimizer"]["params"]
        assert (settings["lr"], settings["weight_decay"]) == (3e-4, 0.1)
        assert ("betas" in settings) == (name not in ("lion", "adafactor"))
    if name in ALGORITHMS and not is_deepspeeds:
        assert ops_needed(config, knobs) == []
        assert config.get("zero_allow_untested_optimizer", False) == (knobs["zero_stage"] > 0)
        assert any("lr=0.0003" in step for step in outside_config(space.setup, knobs, config, {})) == bool(base)


def with_versions(hardware, **versions):
    return hardware.model_copy(update={"versions": {name.replace("_", "-"): v for name, v in versions.items()}})


LARGE = TINY_FACTS.model_copy(update={"trainable_parameters": 7 * 10**9})
OFFLOADED = {"zero_stage": 3, "offload_optimizer": "cpu"}
PARTIAL = {"zero_optimization": {"offload_optimizer": {"ratio": 0.5}}}
QUANTIZED = {"zero_optimization": {"zero_quantized_gradients": True}}


@pytest.mark.parametrize(
    ("optimizer", "knobs", "options", "reason"),
    [
        ("adam_mini", {}, {"hardware": with_versions(GPU, adam_mini="1.1.1")}, "version 1.1.1 needs whole matrices"),
        ("adam_mini", OFFLOADED, {"hardware": GPU}, "Use offload_optimizer=none"),
        ("adamw_8bit", OFFLOADED, {"hardware": with_versions(GPU, bitsandbytes="0.49.2")}, "cannot run on the host"),
        ("adamw_8bit", {"zero_stage": 2}, {"hardware": GPU, "facts": LARGE}, "3,500,000,000 parameters at once"),
        ("adafactor", OFFLOADED, {"base": PARTIAL}, "cannot be offloaded in part"),
        ("muon", {"zero_stage": 3}, {"base": QUANTIZED}, "Use zero_stage 0 to 2"),
    ],
)
def test_what_cannot_work_has_a_reason_and_a_way_out(optimizer, knobs, options, reason):
    space = make_space(baseline=knobs | {"optimizer": optimizer}, **options)
    assert reason in why_not_together(space.baseline, space.setup)
    assert why_not_together(lean(space, 3), space.setup) is None


@pytest.mark.parametrize(("sizes", "options"), [([], {}), ([4 * (64 * 64 // 14)], {}), (None, {"lora_rank": 4})])
def test_adam_mini_minds_only_the_matrices_that_it_splits_by_head(sizes, options):
    facts = QWEN_FACTS.model_copy(update={"query_key_sizes": sizes})
    space = make_space(facts=facts, gpus=4, baseline={"optimizer": "adam_mini"}, **options)
    assert why_not_together(space.baseline, space.setup) is None


def search_without_trials(space, records):
    runner = SimpleNamespace(skip=lambda trial, record: None)
    Search(Advisor(space, None, lambda: 0), Trials(runner, Budget(2, None), records, lambda record: None)).run()


def test_pins_that_cannot_run_are_recorded_and_end_the_run():
    space, records = make_space(facts=QWEN_FACTS, gpus=4, set={"optimizer": "adam_mini", "zero_stage": 3}), []
    with pytest.raises(RunFailed, match="1 or 2 ranks"):
        search_without_trials(space, records)
    assert [(r.status, r.launched, r.knobs["optimizer"]) for r in records] == [("invalid", False, "adam_mini")]


def test_a_missing_package_names_its_extra():
    lacking = make_space(with_versions(CPU, torch="2"), optimizers="muon,adam_mini")
    assert 'pip install ".[adam-mini]"' in lacking.why_not_installed()
    assert make_space(with_versions(GPU, torch="2"), optimizers="lion,muon,adafactor").why_not_installed() is None


def test_the_leanest_optimizer_depends_on_the_stage():
    space = make_space(GPU, optimizers="adafactor")
    assert [lean(space, stage)["optimizer"] for stage in (0, 2, 3)] == [
        "adafactor",
        "adamw_torch_fused",
        "adafactor",
    ]


def test_the_same_work_by_two_algorithms_is_not_the_same():
    names = ("adamw_torch_fused", "adamw_fused", "adamw_8bit")
    works = [
        work_of(SimpleNamespace(work=1, knobs={"zero_stage": 1, "optimizer": name}), make_space()) for name in names
    ]
    assert works[0] == works[1] != works[2]


def test_losses_are_compared_only_within_an_algorithm():
    space = make_space(optimizers="lion")
    found = [(space.baseline, 100, [6, 5, 4]), (space.nearest({"optimizer": "lion"}), 200, [6, 4, 2])]

    def conclusion():
        records = []
        for purpose in ("search", "check"):
            for knobs, speed, losses in found:
                fields = {"knobs": knobs, "tokens_per_s": speed, "losses": losses, "purpose": purpose}
                records.append(Record(number=len(records), status="ok", **fields))
        assert Confirmation(space, records).winner().found.number == 1
        return conclude(Advisor(space, None, lambda: 0), records, TIME_UP, None, [])

    outcome = conclusion()
    assert outcome.best.same_model == "not checked"
    assert headline(outcome).startswith("Another optimizer: Lion in place of AdamW")
    assert "learning rate needs your attention" in headline(outcome)

    found.append((space.nearest({"optimizer": "lion", "zero_stage": 1}), 50, [6, 4, 2]))
    found.append((space.nearest({"optimizer": "lion", "zero_stage": 0}), 300, [6, 5, 4]))
    outcome = conclusion()
    assert "trial 2" in outcome.best.same_model
    assert [trial.status for trial in outcome.trials] == ["ok", "ok", "ok", "wrong"]
