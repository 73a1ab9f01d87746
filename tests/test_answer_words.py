"""What an answer says, and in which words. Stored runs and plans stand in for new ones, so nothing is launched."""

import ast
import json
import re
import shlex
import shutil
from importlib.metadata import distribution

import pytest
from support import RECORDED, ROOT

import autotune
from autotune.cli.main import app
from autotune.report import summary
from autotune.report.baseline import baseline_name
from autotune.report.predictions import plan_headline, plan_sections
from autotune.report.sweep import sweep_text
from autotune.spec import stop
from autotune.spec.deepspeed_keys import STRICT, ZERO
from autotune.spec.learning_rate import stand_in_rate_keys
from autotune.spec.outcome import Closest, Outcome
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.spec.units import GIB, MIB, counted, format_plain
from autotune.spec.zero_stages import unused_keys
from autotune.store.migrations import in_todays_words
from autotune.store.plan_folder import PlanFolder
from autotune.store.stored import read_stored

RELEASED = ROOT / "tests/released/0.1.0/project/runs"
RATE = "optimizer.params.lr"


@pytest.fixture(scope="module")
def run():
    return read_stored(RECORDED / "result.json", Outcome)


@pytest.fixture(scope="module")
def plan():
    return PlanFolder(RELEASED / "llama-0b983646-plan").stored()


def changed(data, **fields):
    return data.model_copy(update=fields)


def by_title(sections):
    return {section.title: section.lines for section in sections}


def test_a_run_says_what_to_do_right_after_what_it_modelled(run, tmp_path):
    folder = shutil.copytree(RECORDED, tmp_path / "my run")
    modelled, what_to_do, changes, *_ = summary.sections(run, folder)
    assert (modelled.title, what_to_do.title) == ("Modelled", "What to do")
    assert what_to_do.lines[0].endswith(f"{folder}/ds_config.json")
    assert changes.lines[:3] == [
        "zero_optimization.stage: 3 -> 1",
        "train_micro_batch_size_per_gpu: 1 -> 4",
        "gradient_accumulation_steps: 8 -> 2, so the global batch stays 16",
    ]
    _, *command = shlex.split(what_to_do.lines[-1])
    app(command, standalone_mode=False)
    assert (folder / "export/trainer/ds_config.json").exists()


def test_a_scripts_run_leads_with_the_export_or_says_that_nothing_changes():
    outcome = read_stored(RELEASED / "script/result.json", Outcome)
    assert "--for command" in by_title(summary.sections(outcome))["What to do"][1]
    unchanged = by_title(summary.sections(changed(outcome, baseline=outcome.best)))
    assert unchanged["What to do"] == ["Keep your command and your config as they are."]
    assert "To do it by hand" not in unchanged


def test_a_run_without_an_answer_says_how_to_get_one():
    out_of_time = Outcome(status="failed", **stop.TIME_UP.fields())
    assert "more --time" in summary.sections(out_of_time)[0].lines[0]
    assert "same command again" in summary.sections(changed(out_of_time, status="interrupted"))[0].lines[0]


@pytest.mark.parametrize(
    ("where", "missed_by", "words"),
    [
        ("device", 10 * MIB, "is 10.00 MiB over the limit of 130.0 MiB per CPU rank"),
        ("device", 0, "ran out of memory under the limit of 130.0 MiB per CPU rank"),
        ("host", GIB, "is 1.00 GiB over the limit of 2.00 GiB of host memory per node"),
    ],
)
def test_where_nothing_fits_a_runs_first_line_has_the_limit(run, where, missed_by, words):
    closest = Closest(number=0, knobs=run.best.knobs, where=where, needed_bytes=3 * GIB, missed_by_bytes=missed_by)
    setup = changed(run.setup, host_memory_bytes=2 * GIB)
    outcome = changed(run, status="nothing_fits", best=None, closest=closest, setup=setup)
    assert summary.headline(outcome) == f"Nothing fits: the closest config {words}"
    assert summary.sections(outcome)[1].title == "To make it fit (predicted)"


def test_where_nothing_fits_a_plan_and_a_sweep_have_the_limit(plan):
    closest = changed(plan.shortlist[0], peak_bytes=80 * GIB, allowance_bytes=2 * GIB, fits=False)
    nothing = changed(plan, status="nothing_fits", shortlist=[], closest=closest)
    assert "the closest config is 3.00 GiB over the limit of 79.00 GiB per GPU" in plan_headline(nothing)
    jobs = [
        JobSummary(name="new", status="nothing_fits", shortfall="it is 1 GiB over the limit of 8 GiB"),
        JobSummary(name="old", status="nothing_fits", job={"memory": "40GiB"}),
    ]
    text = sweep_text(SweepSummary(name="night", status="ok", started_at=0, deadline=1, jobs=jobs))
    assert ("limit of 8 GiB" in text, "more than 40GiB" in text) == (True, True)


def test_knobs_without_a_clear_effect_share_one_line(run):
    unclear = [effect.knob for effect in run.effects if not effect.is_clear]
    lines = by_title(summary.sections(run))["Which knob matters"]
    assert len(lines) == len(run.effects) - len(unclear) + 1 < len(run.effects)
    assert lines[-1].startswith("No clear effect on speed: ")
    assert all(knob in lines[-1] for knob in unclear)


@pytest.mark.parametrize(
    "knobs",
    [
        {"zero_stage": 2},
        {"micro_batch": 2},
        {"checkpointing": True},
        {"offload_optimizer": "cpu"},
        {"optimizer": "adamw_torch"},
        {"sequence_parallel": 2},
    ],
)
def test_a_changed_baseline_is_not_called_stock(run, knobs):
    assert "the stock ZeRO-3 config" in summary.headline(run)
    outcome = changed(run, baseline=changed(run.baseline, knobs=run.baseline.knobs | knobs))
    assert "stock" not in summary.headline(outcome) + " ".join(by_title(summary.sections(outcome)))


def test_a_base_config_and_an_estimates_own_micro_batch_are_not_called_stock(run):
    assert baseline_name(changed(run.setup, base_is_stock=False), run.baseline.knobs) == "your config"
    estimated = changed(run.setup, base=run.setup.base | {"train_micro_batch_size_per_gpu": 2})
    assert baseline_name(estimated, run.baseline.knobs | {"micro_batch": 2}) == "your config"


def test_a_stand_in_learning_rate_is_named_in_words_and_in_json(run, plan):
    for answer, sections in ((run, summary.sections(run)), (plan, plan_sections(plan))):
        assert f"only a stand-in. Put your own in {RATE}." in " ".join(by_title(sections)["What to do"])
        assert json.loads(answer.model_dump_json())["stand_in_keys"] == [RATE]


def test_the_users_own_learning_rate_is_no_stand_in(run):
    config, own = run.best.ds_config, changed(run.setup, base_is_stock=False)
    script = autotune.load(RELEASED / "script").to_dict()["setup"]["script"]
    assert stand_in_rate_keys(config, own) == []
    assert stand_in_rate_keys(config, changed(own, assumed_keys=[RATE])) == [RATE]
    assert stand_in_rate_keys(config, changed(own, assumed_keys=[RATE], script=script)) == []
    assert stand_in_rate_keys(config, changed(own, base={})) == [RATE]
    assert stand_in_rate_keys({}, run.setup) == []


def optimizer_code_of(stage):
    """Gives the text of the branch in which DeepSpeed's engine makes a stage's optimizer."""
    engine = ast.parse(distribution("deepspeed").locate_file("deepspeed/runtime/engine.py").read_text())
    method = next(node for node in ast.walk(engine) if getattr(node, "name", "") == "_configure_zero_optimizer")
    branch = next(node for node in method.body if isinstance(node, ast.If) and "zero_stage" in ast.unparse(node.test))
    return "\n".join(map(ast.unparse, branch.orelse if stage == 3 else branch.body))


@pytest.mark.parametrize(("stage", "example"), [(2, "sub_group_size"), (3, "round_robin_gradients")])
def test_no_dimmed_key_reaches_the_optimizer_of_its_stage(stage, example):
    unused = unused_keys({ZERO: dict.fromkeys(STRICT[ZERO]) | {"stage": stage}})
    source = optimizer_code_of(stage)
    assert ("reduce_bucket_size" in source, example in unused) == (True, True)
    assert [key for key in unused if key.removeprefix("stage3_") in source] == []


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        ("its 1 trials were spent", "it reached its limit of 1 trial"),
        ("no candidate was left that should fit and does different work", stop.NOTHING_LEFT.text),
        ("the rest of the time was needed to confirm", stop.TIME_KEPT.text),
        (
            "more trials were unlikely to pay: the best one left was expected to gain 0.4%, and then the time was up",
            stop.converged(0.004).and_then(stop.TIME_UP).text,
        ),
    ],
)
def test_an_earlier_releases_reason_is_shown_in_todays_words(run, stored, shown):
    assert by_title(summary.sections(changed(run, reason=stored)))["Search"][0].endswith(f"because {shown}.")
    assert in_todays_words(shown) == shown


def test_counts_agree_with_their_nouns_and_numbers_have_no_exponent():
    assert [counted(count, "trial") for count in (0, 1, 1200)] == ["0 trials", "1 trial", "1,200 trials"]
    assert [format_plain(number, 3) for number in (4612.3, 2.5, 1.28e-5, 0)] == ["4,610", "2.5", "0.0000128", "0"]


def test_no_report_formats_a_number_in_a_way_that_can_give_an_exponent():
    sources = {path.name: path.read_text() for path in (ROOT / "autotune/report").rglob("*.py")}
    assert [name for name, source in sources.items() if re.search(r":,?\.\d+[eg]\}", source)] == []
