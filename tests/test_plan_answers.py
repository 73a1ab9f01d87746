"""What users see of `plan` and `estimate`: progress, hours and cost, comparisons, earlier plans, and the words."""

import io
import json
import os
import re
import signal
import sys
from pathlib import Path

import pytest
from released_support import NO_TIME, command_line, read_json
from support import SHALLOW, wait_until

import autotune
from autotune.inputs.gpu_list import read_job_and_gpus
from autotune.inputs.inputs import Inputs
from autotune.inputs.job import read_job
from autotune.predict.gpu_table import GPUS
from autotune.report import plan_progress
from autotune.report.page.plan import plan_page
from autotune.report.page.render import render_page
from autotune.report.plan_progress import PlanProgressLine
from autotune.report.predictions import estimate_headline, estimate_sections, plan_headline, plan_sections
from autotune.search.budget import Budget
from autotune.spec.plan_progress import PlanProgress
from autotune.spec.units import GIB
from autotune.store.plan_folder import PlanFolder
from autotune.tuning import comparing, plan_saving, planner, run, start
from autotune.tuning.earlier_plan import hash_of_plan, is_poorer

ONE_CONFIG = {"model": SHALLOW, "seq_len": 32, "global_batch": 4, "gpus": 2, "set": {"zero_stage": 1}}
JOB = ONE_CONFIG | {"space": {"knobs": {}}, "out": "out"}
# Its capability is an H100's, so that the two share their dry runs.
CARD = {"name": "<b>Mine</b>/1", "memory": "12GiB", "tflops": 100, "memory_gb_per_s": 500, "capability": 9.0}


def plan(**options):
    return autotune.plan(**JOB | {"gpu": "H100"} | options, quiet=True)


def plan_command(*words, **keys):
    Path("job.yaml").write_text(json.dumps(JOB | keys))
    return command_line("plan", "job.yaml", *words)


def text_of(sections):
    return "\n".join(line for section in sections for line in (section.title, *section.lines))


def earlier_folders():
    return sorted(path.name for path in Path("out/earlier").glob("[!.]*"))


@pytest.mark.parametrize(
    ("typed", "tokens"),
    [
        ("1e9", 10**9),
        ("10B", 10**10),
        ("500M", 5 * 10**8),
        ("1.5T tokens", 15 * 10**11),
        ("2 billion", 2 * 10**9),
        ("1_000_000", 10**6),
        ("1,000,000", 10**6),
    ],
)
def test_tokens_as_people_write_them(tmp_path, typed, tokens):
    (tmp_path / "job.yaml").write_text(f"tokens: {typed}")
    assert read_job(tmp_path / "job.yaml", {}).tokens == read_job(None, {"tokens": typed}).tokens == tokens


@pytest.mark.parametrize(
    ("gpu", "price", "prices"),
    [
        ("H100", "$2.49", [2.49]),
        ("H100", "2.49 USD/h", [2.49]),
        ("H100", 2, [2.0]),
        ("H100", {"NVIDIA H100 80GB HBM3": 2.5, "L40S": 1}, [2.5]),
        ("H100,L40S,H200", "2.5,0.9,3", [2.5, 0.9, 3]),
        ("H100, L40S", "3, 1", [3, 1]),
        ("H100,L40S", "l40s=$1,h100=3", [3, 1]),
        (["8xH100", "16xH100", CARD], {"H100": 3, "16xH100": 2, CARD["name"]: 1}, [3, 2, 1]),
    ],
)
def test_prices_as_people_write_them(gpu, price, prices):
    job, choices = read_job_and_gpus(None, {"gpu": gpu, "price": price})
    assert ([choice.price for choice in choices] or [job.price]) == prices


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ("tokens: 1,5B", "tokens: '1,5B' has a comma"),
        ("tokens: 1,500B", "tokens: '1,500B' has a comma"),
        ("tokens: 1.000", "tokens: '1.000' has a point"),
        ("tokens: 10GB", "tokens: '10GB' is a size in bytes"),
        ("price: 2,49\ngpu: H100,L40S", "price: '2,49' has a comma"),
        ("price: 2,5,1,4\ngpu: H100,L40S", "price: has 4 prices, and 2 GPUs"),
        ("price: {H100: 2,49}\ngpu: H100", "price: '49' is not a GPU with its price"),
        ("price: '.49'", "price: '.49' does not start with a digit. A shell"),
        ("price: 0", "price: '0' must be more than zero"),
        ("price: .nan", "price: 'nan' is not the price"),
        ("price: {H100: 2}\ngpu: H100,L40S", "price: has none for L40S"),
        ("gpu: [H100, H100-80GB]", "gpu: H100-80GB is listed twice"),
        ("gpu: [H100, H999]", "gpu: 'H999' is not a known GPU"),
        ("gpu: []", "gpu: is empty"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_place(tmp_path, lines, complaint):
    (tmp_path / "job.yaml").write_text(lines)
    with pytest.raises(autotune.BadInput) as refusal:
        read_job_and_gpus(tmp_path / "job.yaml", {})
    assert f"job.yaml, line 1: {complaint}" in str(refusal.value)


def test_a_files_prices_stay_with_its_gpus_when_an_option_names_others(tmp_path):
    (tmp_path / "job.yaml").write_text("gpu: [H100, L40S]\nprice: [2.5, 0.9]")
    job, _ = read_job_and_gpus(tmp_path / "job.yaml", {"gpu": "L40S"}, may_compare=False)
    assert (job.gpu.name, job.price) == ("L40S", 0.9)


@pytest.mark.parametrize("call", [autotune.estimate, autotune.tune])
def test_only_plan_takes_several_gpus(call):
    with pytest.raises(autotune.BadInput, match="gpu: names several GPUs, which only `autotune plan` compares"):
        call(model=SHALLOW, gpu="H100,L40S")


def test_tokens_and_price_make_no_other_job_and_a_run_says_that_it_ignores_them(monkeypatch):
    plain, priced = (Inputs.read(read_job(None, ONE_CONFIG | keys)) for keys in ({}, {"tokens": "1B", "price": 2}))
    assert (priced.folder(), hash_of_plan(priced, None)) == (plain.folder(), hash_of_plan(plain, None))
    monkeypatch.setattr(run, "Run", lambda inputs, *_: inputs)
    assert start.start_run(priced, None).notes == ["`run` does not use these keys of the job: tokens, price."]


def test_a_known_cards_corrected_rates_make_no_other_question(monkeypatch):
    def question(gpu):
        return hash_of_plan(Inputs.read(read_job(None, ONE_CONFIG | {"gpu": gpu})), None)

    before = question("H100")
    monkeypatch.setitem(GPUS, "H100-80GB", GPUS["H100-80GB"].model_copy(update={"tflops": 900}))
    assert question("H100") == before
    assert question(CARD) == question(CARD | {"per_node": 8}) != question(CARD | {"tflops": 90})


def test_an_estimate_gives_hours_and_cost(warm):
    both = autotune.estimate(**ONE_CONFIG, gpu="H100", tokens="10B", price="$2.50")
    hours = 1e10 / both.predicted_tokens_per_s / 3600
    assert (both.hours, both.gpu_hours, both.cost) == pytest.approx((hours, 2 * hours, 5 * hours))
    alone = autotune.estimate(**ONE_CONFIG, gpu="H100", price=2.5)
    assert (alone.hours, alone.gpu_hours, alone.cost) == (None, None, None)
    assert alone.cost_per_billion_tokens == pytest.approx(both.cost / 10)
    assert "a billion tokens cost" in text_of(estimate_sections(alone))


def test_an_estimates_words(warm):
    figures = {
        "peak_bytes": 70 * GIB,
        "allowance_bytes": 5 * GIB,
        "least_memory_bytes": 75 * GIB,
        "reserved_bytes": 90 * GIB,
        "tight": True,
        "advice": ["Use stage 3."],
        "predicted_seconds": {"attention": 2.0, "allocator_retries": 0.0},
        "predicted_step_seconds": 2.0,
        "predicted_step_seconds_range": (1.6, 2.5),
        "predicted_tokens_per_s": 12_345.6,
        "hours": 100.0,
    }
    answer = autotune.estimate(**ONE_CONFIG, gpu="H100", memory="79GiB", tokens="1B").model_copy(update=figures)
    assert estimate_headline(answer).startswith("Should fit, but it is tight: needs 75.00 GiB, limit 79.00 GiB (peak")
    text = text_of(estimate_sections(answer))
    assert "2.00 s per optimizer step (1.6 to 2.5), 12,300 tokens/s (9,900 to 15,000)\nattention 100%\n" in text
    for words in ("reserved: 90.00 GiB", "To gain room\nUse stage 3.", "1B tokens take 100 hours (80 to 120)"):
        assert words in text


def test_the_first_line_names_a_host_that_is_too_small(warm, monkeypatch):
    monkeypatch.setattr("autotune.search.advice.Advice.for_one_config", lambda _: None)  # it takes many dry runs
    job = ONE_CONFIG | {"gpu": "H100", "host_memory": "1KiB", "set": {"zero_stage": 1, "offload_optimizer": "cpu"}}
    estimate = autotune.estimate(**job)
    assert estimate_headline(estimate).startswith("Does not fit: the host needs ")
    assert re.search(r", limit 1.00 KiB, [\d.]+ \w+ too much. Each GPU", estimate_headline(estimate))
    nothing = plan().model_copy(update={"shortlist": [], "closest": estimate, "setup": estimate.setup})
    assert "over the limit of 1.00 KiB of host memory per node" in plan_headline(nothing)


def test_a_plan_shows_its_advice_and_each_configs_caveat(warm):
    answer = plan()
    first = answer.shortlist[0].model_copy(update={"tight": True, "caveat": None})
    second = first.model_copy(update={"caveat": "it was only screened", "predicted_seconds": {"attention": 1.0}})
    answer = answer.model_copy(update={"shortlist": [first, second], "advice": ["Use stage 3."]})
    for shown in (text_of(plan_sections(answer)), render_page(plan_page(answer))):
        for words in ("To gain room", "Use stage 3.", "Only a trial can tell for config 2: it was only screened."):
            assert words in shown


def test_a_kept_plan_is_priced_anew(warm):
    first = plan(tokens="1B", price=1).shortlist[0]
    assert plan(tokens="2B", price=3, time=NO_TIME).shortlist[0].cost == pytest.approx(6 * first.cost)
    assert plan(time=NO_TIME).shortlist[0].cost is read_json("out/plan.json")["shortlist"][0]["cost"] is None
    assert earlier_folders() == []


def test_which_of_two_plans_for_one_question_stays(warm):
    usual = plan().model_copy(update={"dry_runs": 20})
    (first,) = usual.shortlist

    def changed(plan, **fields):
        return plan.model_copy(update=fields)

    longer = changed(usual, dry_runs=50)
    rough = changed(longer, shortlist=[changed(first, reserved_bytes=None)])
    screened = changed(rough, is_cut_short=True)
    nothing_fits = changed(usual, shortlist=[], closest=first)
    faster = changed(usual, shortlist=[changed(first, predicted_tokens_per_s=2 * first.predicted_tokens_per_s)])
    new_and_earlier = {
        "fewer trials": (usual, longer, "earlier"),
        "more trials": (longer, usual, "new"),
        "the same again": (usual, usual, "new"),
        "fewer dry runs, and a faster config": (faster, longer, "new"),
        "fewer dry runs, and more configs": (changed(usual, shortlist=[first, first]), longer, "new"),
        "after release 0.1.0": (usual, rough, "new"),
        "after one that was cut short": (usual, changed(longer, is_cut_short=True), "new"),
        "a screened config does not fit after all": (nothing_fits, screened, "new"),
        "only a screened config seems to fit": (screened, nothing_fits, "earlier"),
        "cut short early": (changed(usual, is_cut_short=True), longer, "earlier"),
    }
    for case, (new, earlier, stays) in new_and_earlier.items():
        assert ("earlier" if is_poorer(new, earlier) else "new") == stays, case


def test_a_plan_for_other_gpus_moves_the_earlier_one_and_leaves_a_run_alone(warm):
    first = plan()
    runs_files = {"out/job.json": "{}", "out/report.html": "a run's", "out/ds_config.json": "{}"}
    for name, text in runs_files.items():
        Path(name).write_text(text)

    second = plan(gpu="H200")

    moved = Path("out/earlier/2xH100-80GB-seq32").absolute()
    assert f"It is now in {moved}." in second.notes[-1]
    assert PlanFolder(moved).stored().answer == first.model_copy(update={"report": str(moved / "report.html")})
    assert read_json(moved / "planned_ds_config.json") == first.shortlist[0].ds_config
    assert "2 x H100-80GB" in (moved / "report.html").read_text()
    assert command_line("report", moved) == (0, f"{moved / 'report.html'}\n")
    assert {name: Path(name).read_text() for name in runs_files} == runs_files
    plan(seed=1)
    plan(gpu="H200")
    assert earlier_folders() == ["2xH100-80GB-seq32", "2xH100-80GB-seq32-2", "2xH200-seq32"]


def test_a_plan_that_fails_or_dies_halfway_loses_nothing(warm, monkeypatch):
    plan()
    before = Path("out/plan.json").read_text()
    with pytest.raises(autotune.RunFailed, match="The time was up"):
        plan(gpu="H200", time=NO_TIME)
    assert (Path("out/plan.json").read_text(), earlier_folders()) == (before, [])

    for owner, name in ((Path, "rename"), (plan_saving, "render_page"), (PlanFolder, "save")):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(owner, name, lambda *_: sys.exit())
            plan(gpu="H200")
        assert Path("out/plan.json").read_text() == before
    plan(gpu="H200")

    assert earlier_folders() == ["2xH100-80GB-seq32"]
    assert "2 x H100-80GB" in Path("out/earlier/2xH100-80GB-seq32/report.html").read_text()
    assert Path("out/earlier/2xH100-80GB-seq32/planned_ds_config.json").exists()


def test_a_comparison_is_ranked_by_speed_or_by_cost_on_one_set_of_workers(warm, monkeypatch):
    starts, lend = [], planner.local_workers
    monkeypatch.setattr(planner, "local_workers", lambda python: starts.append(python) or lend(python))
    gpus = [CARD, "H100", "T4"]

    by_speed = plan(gpu=gpus, precision="bf16")

    assert (len(starts), by_speed.ranked_by) == (1, "speed")
    fastest, second, last = by_speed.comparison
    assert fastest.first == by_speed.shortlist[0]
    assert fastest.first.predicted_tokens_per_s >= second.first.predicted_tokens_per_s
    assert (last.gpu, last.status, "cannot train in bf16" in last.reason) == ("T4", "cannot_run", True)

    by_cost = plan(gpu=gpus, precision="bf16", price=[0.01, 100, 1], tokens="1B", time=NO_TIME)

    assert (by_cost.ranked_by, by_cost.setup.card.name, by_cost.price) == ("cost", CARD["name"], 0.01)
    for row in by_cost.comparison[:2]:
        own = PlanFolder(Path("out", row.folder)).stored()
        assert (own.shortlist[0], own.comparison) == (row.first, [])
        assert row.first.cost == pytest.approx(row.price * row.first.gpu_hours)
    assert PlanFolder(Path("out")).stored().answer == by_cost

    one_price = plan(gpu=gpus, precision="bf16", price=2, time=NO_TIME)
    assert (one_price.ranked_by, "the same price" in text_of(plan_sections(one_price))) == ("speed", True)


def test_a_comparisons_page_leads_to_each_plan_also_once_it_is_moved(warm, page):
    plan(gpu=[CARD, "H100"], price=[0.01, 100], tokens="1B")
    plan()
    (moved,) = Path("out/earlier").absolute().iterdir()
    assert not Path("out/by-gpu").exists()

    page.goto((moved / "report.html").as_uri())
    names = page.locator("table").first.locator("td:first-child")
    assert names.all_inner_texts() == [f"2 x {CARD['name']}", "2 x H100-80GB"]
    page.get_by_role("button", name="price").click()
    assert names.all_inner_texts() == ["2 x H100-80GB", f"2 x {CARD['name']}"]
    page.get_by_role("link", name="Mine").click()
    assert page.url == Path(read_json(moved / "by-gpu/b-Mine-b-1/plan.json")["report"]).as_uri()


def test_a_comparison_finds_the_fewest_of_each_and_keeps_its_json_clean(warm, capsys):
    status, printed = plan_command("--gpu=H100,H200", "--find=gpus", "--json", global_batch=2)
    rows = json.loads(printed)["comparison"]
    assert (status, {(row["gpu"], row["gpus"]) for row in rows}) == (0, {("H100-80GB", 1), ("H200", 1)})
    assert "Planning for H200 (2 of 2)" in capsys.readouterr().err


def test_a_comparison_exits_3_only_if_nothing_fits_on_any(warm, monkeypatch):
    monkeypatch.setattr("autotune.search.advice.Advice.where_nothing_fits", lambda *_: None)  # it takes many dry runs
    small, smaller = CARD | {"name": "Small", "memory": "2MiB"}, CARD | {"name": "Smaller", "memory": "1MiB"}
    status, printed = plan_command(gpu=[small, "H100"])
    assert (status, printed.split("\n")[1].startswith("The fastest of the 2 compared: 2 x H100-80GB")) == (0, True)
    status, printed = plan_command(gpu=[smaller, small])
    assert (status, "on any GPU" in printed, read_json("out/plan.json")["setup"]["card"]["name"]) == (3, True, "Small")


def test_ctrl_c_keeps_the_finished_gpus_and_names_the_missing(warm, monkeypatch):
    search_plan = comparing.search_plan

    def interrupt_the_second(planner, *arguments):
        if planner.hardware.name == "H200":
            assert read_json("out/plan.json")["comparison"][0]["status"] == "ok"  # which a kill would leave too
            os.kill(os.getpid(), signal.SIGINT)
            return None
        return search_plan(planner, *arguments)

    monkeypatch.setattr(comparing, "search_plan", interrupt_the_second)
    status, printed = plan_command("--gpu=H100,H200,4xL40S")

    assert status == 130
    assert "4 x L40S has no plan. It was not planned, because it was interrupted by SIGINT." in printed
    assert [row["status"] for row in read_json("out/plan.json")["comparison"]] == ["ok", "missing", "missing"]


def test_a_gpu_outstays_its_share_of_the_time_only_until_something_fits():
    found = []
    whole = Budget(None, 100)
    share = comparing._Share(whole, 10**9, lambda: bool(found))
    wait_until(lambda: share.seconds_left <= 0)
    assert share.stop_reason is None
    found.append("a config")
    assert (share.stop_reason is not None, whole.stop_reason) == (True, None)


def test_the_python_call_shows_progress_unless_it_is_quiet(warm, capsys):
    plan()
    assert capsys.readouterr() == ("", "")
    autotune.plan(**JOB, gpu="H100")
    printed = capsys.readouterr()
    assert (printed.out, printed.err.startswith("[0s] Planning")) == ("", True)


def test_a_log_gets_a_line_now_and_then_whatever_the_dry_runs_do(monkeypatch, capsys):
    seconds = iter(range(10**6))
    monkeypatch.setattr(plan_progress, "_SECONDS_A_TICK", 0)
    monkeypatch.setattr(PlanProgressLine, "_elapsed", lambda _: min(next(seconds, 1800), 1800))
    line, printed = PlanProgressLine(), []
    for count in range(1000):
        line.report(PlanProgress("screening", count + 1, None))
    with line.shown():
        wait_until(lambda: printed.append(capsys.readouterr().err) or "[29m" in "".join(printed), 20)
    assert 30 <= "".join(printed).count("Planning: screening, 1,000 dry runs\n") <= 50


def test_a_terminal_gets_one_live_line(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    line = PlanProgressLine()
    with line.shown():
        line.turn_to("H200", 2, 3)
        line.report(PlanProgress("screening", 7, None))
        wait_until(lambda: "Planning for H200 (2 of 3): screening, 7 dry runs" in terminal.getvalue(), 20)
        assert "\n" not in terminal.getvalue()
