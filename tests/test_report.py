"""report.html in a real browser, and a result in a notebook, from the recorded run."""

import csv
import json
import shutil

import optuna
import pytest
from playwright.sync_api import expect
from support import RECORDED, TINY, autotune

import autotune as api
from autotune.knobs.kinds import FlagKnob
from autotune.knobs.registry import KNOBS
from autotune.report.progress import Progress
from autotune.spec.record import Record
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.store.sweep_folder import SweepFolder
from autotune.tuning.rewrite_report import write_report

MARKUP = "=</script><img src=x onerror=\"throw 'ran'\"><!--"


@pytest.fixture
def result():
    return json.loads((RECORDED / "result.json").read_text())


@pytest.fixture
def show(page, tmp_path):
    """Opens the report of a result, which may ask for nothing but its own file."""
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    def opened(result=None):
        if result:
            (tmp_path / "result.json").write_text(json.dumps(result))
        page.goto(write_report(tmp_path).as_uri())
        expect(page.locator(".chart .main-svg").first).to_be_visible()
        return page

    yield opened
    assert [url for url in asked if not url.startswith("data:")] == [(tmp_path / "report.html").as_uri()]


def column(page, number):
    return page.locator(f"tbody td:nth-child({number})").evaluate_all("cells => cells.map(c => c.dataset.order)")


def test_the_answer_is_on_the_first_screen_and_the_reasons_below(show, result):
    page, gain = show(result), result["speed_up"]
    expect(page.get_by_text("Train with this DeepSpeed config")).to_be_in_viewport()
    for text in (
        f"95% interval {gain['low']:.2f} to {gain['high']:.2f}, from",
        "of 130.0 MiB",
        "zero_optimization.stage: 3 ->",
    ):
        expect(page.get_by_text(text)).to_be_in_viewport()
    assert json.loads(page.locator(".paste").inner_text()) == result["best"]["ds_config"]
    assert page.locator(".chart").count() == page.locator(".chart.js-plotly-plot").count() == 5
    page.get_by_role("button", name="tokens/s").click()
    speeds = sorted((trial["tokens_per_s"] for trial in result["trials"] if trial["tokens_per_s"]), reverse=True)
    assert list(map(float, column(page, 3)[: len(speeds)])) == speeds


# Gives the words that the browser has broken over two lines. It may break at a hyphen or a slash.
BROKEN_WORDS = """() => {
  const broken = [];
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.parentElement.closest("svg") || !node.parentElement.checkVisibility()) continue;
    for (const word of node.data.matchAll(/\\w+/g)) {
      const range = new Range();
      range.setStart(node, word.index);
      range.setEnd(node, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


@pytest.mark.parametrize("width", [1280, 390])
def test_details_are_in_reach_no_word_breaks_and_unused_keys_are_dimmed(show, page, result, width):
    page.set_viewport_size({"width": width, "height": 844})
    show(result)
    check_a_trials_details(page, width)
    assert page.evaluate(BROKEN_WORDS) == []
    check_the_dimmed_keys(page, result)


def check_a_trials_details(page, width):
    details = page.locator("details").nth(5)
    assert 0 <= details.bounding_box()["x"] < width - details.bounding_box()["width"]
    details.get_by_text("details").click()
    expect(details.locator("pre")).to_contain_text("zero_stage=2")
    for part in ("html", ".scrolling"):
        assert page.locator(part).evaluate("part => part.scrollWidth <= part.clientWidth"), f"{part} scrolls sideways"


def check_the_dimmed_keys(page, result):
    entries = page.locator(".paste span").evaluate_all("all => all.map(e => [e.innerText, getComputedStyle(e).color])")
    _, usual_colour = entries[0]
    dimmed = {text.split('"')[1] for text, colour in entries if colour != usual_colour}
    config = result["best"]["ds_config"]
    assert dimmed == {"sub_group_size", *(key for key in config["zero_optimization"] if key.startswith("stage3_"))}
    expect(page.get_by_text("ZeRO stage 1 does not use the dimmed keys.")).to_be_visible()
    page.get_by_role("button", name="Copy").click()
    assert json.loads(page.evaluate("getSelection().toString()")) == config


def test_predicted_figures_look_different(show, result):
    page = show(result)
    ruled_out = [trial for trial in result["trials"] if not trial["launched"]]
    assert page.locator("td", has_text="*").count() == sum(trial["extrapolated"] for trial in result["trials"]) > 0
    assert page.locator("td.predicted", has_text="~").count() == len(ruled_out) > 0
    traces = page.locator(".chart").first.evaluate("chart => chart.data")
    assert [trace["name"] for trace in traces if "open" in trace["marker"].get("symbol", "")] == [
        "ruled out (predicted)"
    ]


def test_the_memory_over_a_step_reaches_the_dry_runs_peak(result):
    timeline, peaks = result["timeline"], result["best"]["estimate"]["phase_peak_bytes"]
    totals = zip(timeline["phases"], map(sum, zip(*timeline["held"].values(), strict=True)), strict=True)
    assert max(total for phase, total in totals if phase == "backward") == pytest.approx(peaks["backward"], rel=0.02)


def test_users_text_stays_text(show, result, tmp_path):
    result["setup"]["model_name"] = MARKUP
    result["trials"][1] |= {"status": "failed", "reason": MARKUP, "log": "trials/0001/rank0.log"}
    result["trials"][2]["log"] = "../secret"
    (tmp_path / "trials/0001").mkdir(parents=True)
    (tmp_path / "trials/0001/rank0.log").write_text(f"it said {MARKUP}")
    page = show(result)
    page.locator("summary").nth(1).click()
    expect(page.get_by_text(f"it said {MARKUP}")).to_be_visible()
    failed = "{curveNumber: chart.data.findIndex(trace => trace.name == 'failed'), pointNumber: 0}"
    page.locator(".chart").first.evaluate(f"chart => Plotly.Fx.hover(chart, [{failed}])")
    expect(page.locator(".hoverlayer").first).to_contain_text("</script><img")
    assert (page.locator("img").count(), "secret" in page.content().partition("<script>")[0]) == (0, False)
    assert "<img" not in api.load(tmp_path)._repr_html_()
    with (tmp_path / "trials.csv").open() as table:
        assert list(csv.DictReader(table))[1]["reason"] == f"'{MARKUP}"


def test_a_thousand_trials(show, result):
    trials = result["trials"]
    result["trials"] += [trials[number % 10] | {"number": number} for number in range(len(trials), 1000)]
    page = show(result)
    page.get_by_role("button", name="trial", exact=True).click()
    assert column(page, 1) == [str(number) for number in reversed(range(1000))]


def test_when_nothing_fits_it_shows_what_fills_the_memory(show, result):
    refused = [trial for trial in result["trials"] if not trial["launched"]]
    closest = {key: refused[0][key] for key in ("number", "knobs")} | {"where": "device"}
    closest |= {"needed_bytes": 140 << 20, "missed_by_bytes": 10 << 20}
    changes = {"status": "nothing_fits", "best": None, "trials": refused, "advice": ["4 GPUs should fit."]}
    page = show(result | changes | {"closest": closest})
    expect(page.locator("h1")).to_contain_text("10.00 MiB over the limit of 130.0 MiB per CPU rank")
    for text in ("needs about 140.0 MiB", "4 GPUs should fit.", "What the peak is made of"):
        expect(page.get_by_text(text)).to_be_visible()


def test_a_plans_page_shows_only_predictions(show, warm, tmp_path):
    space = {"knobs": {"zero_stage": [1, 3]}}
    plan = api.plan(model=TINY, gpu="A10", gpus=2, seq_len=128, space=space, out=tmp_path)
    page = show()
    assert json.loads(page.locator(".paste").inner_text()) == plan.shortlist[0].ds_config
    expect(page.get_by_text("learning rate is only a stand-in")).to_be_in_viewport()
    assert (page.locator(".measured").count(), page.locator(".chart.js-plotly-plot").count()) == (0, 5)


def test_without_a_dry_run_it_shows_the_measured_peaks(show, result):
    result["timeline"] = result["best"]["estimate"] = None
    bars = show(result).locator(".chart").nth(1).evaluate("chart => chart.data[0].y")
    assert max(bars) == result["best"]["peak_bytes"] / (1 << 20)


def test_a_sweeps_page_leads_to_its_jobs(show, tmp_path):
    jobs = [
        JobSummary(name="a b", status="ok", trials=3, tokens_per_s=10.0),
        JobSummary(name="c", status="failed", reason=MARKUP),
    ]
    SweepFolder(tmp_path).save(SweepSummary(name=MARKUP, status="failed", started_at=0, deadline=1, jobs=jobs))
    page = show()
    expect(page.locator("h1")).to_have_text(f"Sweep {MARKUP}: 1 of 2 jobs has an answer")
    assert page.get_by_role("link").get_attribute("href") == "./a%20b/report.html"


@pytest.mark.parametrize("is_notable", [True, False])
def test_a_new_knob_is_in_the_table_and_the_progress_line_if_it_is_notable(
    result, tmp_path, monkeypatch, capsys, is_notable
):
    knob = FlagKnob()
    knob.name = "frozen"
    knob.is_notable = is_notable
    monkeypatch.setitem(KNOBS, knob.name, knob)
    trials = [trial for trial in result["trials"] if trial["launched"]][:2]
    for trial, value in zip(trials, (False, True), strict=True):
        trial["knobs"]["frozen"] = value
        Progress().trial(Record.model_validate(trial), may_win=True, seconds_left=None)
    line_when_off, line_when_on = capsys.readouterr().err.splitlines()
    assert "frozen" not in line_when_off
    assert ("frozen=true" in line_when_on) == is_notable
    (tmp_path / "result.json").write_text(json.dumps(result))
    assert ("<button>frozen</button>" in write_report(tmp_path).read_text()) == is_notable


def test_the_command(tmp_path):
    shutil.copytree(RECORDED, tmp_path / "run")
    assert autotune("report", "run", cwd=tmp_path).stdout == f"{tmp_path / 'run/report.html'}\n"
    assert autotune("report", ".", cwd=tmp_path).status == 2


def test_the_study_serves_optunas_plots_and_storage(tmp_path, result):
    loaded = api.load(RECORDED)
    assert loaded.study.best_value == max(trial["tokens_per_s"] or 0 for trial in result["trials"])
    assert optuna.visualization.plot_optimization_history(loaded.study).data
    loaded.save_study(storage := f"sqlite:///{tmp_path / 'study.db'}")
    assert loaded.save_study(storage).study_name == "recorded-2"
    assert len(optuna.load_study(study_name="recorded", storage=storage).trials) == len(result["trials"])
