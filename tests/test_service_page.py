"""What people do on the service's page, in a real browser, at a desk and on a phone."""

import json
import re
import time

import pytest
from page_support import JOB, OUTCOME, RECORDS, SCHEDULE, TOKEN, assert_reads_well
from playwright.sync_api import expect

from autotune.inputs.job_schema import job_schema

NIGHTS = [(5000, "0.20.3"), (4900, "0.20.3"), (None, "0.20.4"), (3920, "0.20.4"), (3950, "0.20.4")]


@pytest.fixture
def service(still_service):
    return still_service


@pytest.fixture(params=[1280, 390])
def tab(request, page, service):
    """Gives a page that has signed in. As a test leaves it, it must read well, and have asked nobody else."""
    asked = []
    page.set_viewport_size({"width": request.param, "height": 844})
    page.on("request", lambda sent: asked.append(sent.url))
    page.goto(f"{service.url}/#token={TOKEN}")
    yield page
    assert_reads_well(page)
    assert [url for url in asked if not url.startswith((service.url, "blob:"))] == []


def go(page, address):
    page.evaluate("address => location.hash = address", address)


def press(page, name):
    page.get_by_role("button", name=name).click()


def answer_next_question(page, is_yes):
    page.once("dialog", lambda question: question.accept() if is_yes else question.dismiss())


def test_a_wrong_token_is_called_wrong_and_the_right_one_leads_to_the_address(tab, service):
    id = service.submit()
    assert TOKEN not in tab.url
    press(tab, "Sign out")
    go(tab, f"/jobs/{id}")
    expect(tab.get_by_text("wrong")).to_have_count(0)
    for token in ("other", "pâté…"):
        tab.get_by_label("Token").fill(token)
        press(tab, "Sign in")
        expect(tab.get_by_text("That token is wrong")).to_be_visible()
        expect(tab.get_by_label("Token")).to_have_value("")
    assert_reads_well(tab)
    tab.get_by_label("Token").fill(f" {TOKEN} ")
    press(tab, "Sign in")
    expect(tab.locator("h1")).to_have_text("tiny Queued")


def test_the_form_and_the_text_are_one_job_and_a_double_click_submits_it_once(tab, service):
    (service.folder / "files/team/<b>: #2").mkdir(parents=True)
    (service.folder / "files/team/<b>: #2/config.json").write_text('{"model_type": "llama"}')
    go(tab, "/new/job")
    tab.fill("#text", "# mine\nSeq-Len: 64\nset:\n  zero_stage: 2\ntime: 5m\n")
    expect(tab.get_by_label("seq_len", exact=True)).to_have_value("64")
    refused = {"out", "ray_address", "nvme_path", "warm_start", "server", "command", "python", "trust_remote_code"}
    assert set(tab.locator(".fields label").all_text_contents()) >= job_schema()["properties"].keys() - refused
    assert not refused & set(tab.locator(".fields label").all_text_contents())

    press(tab, "team/<b>: #2")
    tab.get_by_label("seq_len", exact=True).fill("4k")
    tab.get_by_label("time", exact=True).fill("")
    tab.get_by_text("More keys").click()
    tab.get_by_label("set", exact=True).fill("zero_stage=1")
    typed = '# mine\nseq_len: 4k\nset: zero_stage=1\nmodel: "team/<b>: #2"\n'
    tab.reload()
    expect(tab.locator("#text")).to_have_value(typed)
    assert_reads_well(tab)

    tab.get_by_role("button", name="Submit the job").dblclick()
    expect(tab.locator("h1")).to_have_text("team/<b>: #2 Queued")
    expect(tab.locator("#submitted pre")).to_have_text(typed)
    (job,) = service.http.get("/jobs").json()
    assert service.state.content(job["id"])["seq_len"] == 4096


def test_the_form_changes_one_key_and_spoils_nothing_else(page, service):
    page.goto(f"{service.url}/#token={TOKEN}")
    go(page, "/new/job")
    field = page.get_by_label("seq_len", exact=True)
    for before, value, after in [
        ("  model: tiny\n  seq_len: 8\n", "9", "model: tiny\nseq_len: 9\n"),
        ("seq_len: &n 8  # p95\n  # of ours\nseed: *n\n", "9", "seq_len: &n 9  # p95\n  # of ours\nseed: *n\n"),
        ('seq_len: "a #b"\n', "[a] b", 'seq_len: "[a] b"\n'),
        ("---\nmodel: tiny\n...\n", "9", "---\nmodel: tiny\nseq_len: 9\n"),
        ('{"model": "other" "seed": 1', "9", '{"model": "other" "seed": 1'),
    ]:
        page.fill("#text", before)
        field.fill(value)
        expect(page.locator("#text")).to_have_value(after)
    page.fill("#text", '# mine\n{"model": {"model_type": "llama"}, "seed": 3}')
    expect(page.get_by_label("seed", exact=True)).to_have_value("3")
    field.fill("7")
    expect(page.locator("#text")).to_have_value('model: {"model_type": "llama"}\nseed: 3\nseq_len: 7\n')


def test_all_mistakes_are_shown_at_once_on_their_lines_and_go_as_they_are_mended(tab, service):
    go(tab, "/new/job")
    text = "model: tiny\nseq_lne: 8\n\nmemory: 40\nset:\n  micro_batch: 1\n  zero_stage: 7\nout: here\n"
    tab.fill("#text", text)
    press(tab, "Submit the job")
    expected = ["Line 2 .*'seq_len'", "Line 4 memory: ", "Line 7 set: .*zero_stage", "Line 8 out: "]
    expect(tab.locator("#mistakes li")).to_have_text([re.compile(pattern) for pattern in expected])
    expect(tab.locator(".line-numbers .wrong")).to_have_text(["2", "4", "7", "8"])
    expect(tab.get_by_label("memory", exact=True)).to_have_attribute("aria-invalid", "true")
    press(tab, "Line 4")
    assert tab.locator("#text").evaluate("box => box.value.slice(box.selectionStart, box.selectionEnd)") == "memory: 40"

    tab.get_by_label("memory", exact=True).fill("40GiB")
    expect(tab.locator(".line-numbers .wrong")).to_have_text(["2", "7", "8"])
    assert service.count("/jobs") == 0


def test_a_sweep_with_a_cron_becomes_a_schedule_which_can_be_removed(tab, service):
    go(tab, "/new/job")
    tab.fill("#text", SCHEDULE)
    tab.locator(".editor .primary").click()  # at once, while the button may still say "job"
    expect(tab.locator("h1")).to_have_text("nightly")
    assert (service.count("/schedules"), service.count("/sweeps")) == (1, 0)

    tab.get_by_role("link", name="Schedules").click()
    start = service.http.get("/schedules").json()[0]["next_start"]
    hour = tab.evaluate("at => new Date(at * 1000).toLocaleTimeString([], {hour: '2-digit', minute: '2-digit'})", start)
    expect(tab.locator("#schedules tbody tr")).to_contain_text(f"{hour}, until")
    assert_reads_well(tab)
    answer_next_question(tab, is_yes=False)
    press(tab, "Remove")
    assert service.count("/schedules") == 1
    answer_next_question(tab, is_yes=True)
    press(tab, "Remove")
    expect(tab.get_by_text("There is no schedule yet")).to_be_visible()

    tab.get_by_role("link", name="New schedule").click()
    press(tab, "Run it once, now")
    expect(tab.locator("#standing")).to_contain_text("runs once, and its cron is not used")


def test_a_schedule_shows_its_nights_and_marks_a_drop_with_the_versions(tab, service):
    go(tab, f"/schedules/{service.schedule_with_nights(NIGHTS)}")
    expect(tab.locator(".bars a")).to_have_class(["", "", "", "drop", ""])
    expect(tab.locator(".drops li")).to_have_text([re.compile("20% slower. Changed: deepspeed 0.20.3 → 0.20.4.$")])
    tab.get_by_text("Show 5 runs").click()
    expect(tab.locator("#nights tbody tr").nth(2)).to_contain_text("Failed")
    assert_reads_well(tab)
    tab.locator(".drops a").click()
    expect(tab.locator("#tables")).to_contain_text("3,920 tokens/s")


def test_the_list_tells_jobs_apart_and_has_pages_and_places(tab, service):
    service.finished_job()
    for length in range(1, 22):
        service.submit(f"model: tiny\nseq_len: {length}\nset: {{zero_stage: 2}}\n")
    rows = tab.locator("#tasks tbody tr")
    expect(rows.first).to_contain_text(re.compile("seq_len 21, zero_stage=2.*Place 21 in the queue"))
    expect(rows).to_have_count(20)
    tab.get_by_role("link", name="Older").click()
    tab.reload()
    expect(rows).to_contain_text(["Next in the queue", f"{OUTCOME.best.speed:,.0f} tokens/s"])
    expect(tab.get_by_text("Page 2 of 2")).to_be_visible()


def test_a_running_job_shows_its_phase_and_its_trials_and_cancelling_asks_first(tab, service):
    id = service.running_job(phase="confirming", expected_end=time.time() + 320)
    go(tab, f"/jobs/{id}")
    tab.reload()
    expect(tab.locator("#standing")).to_contain_text("Confirming the answer. About 5 min left.")
    expect(tab.locator("#tables h2")).to_have_text(["Trials that confirm the answer", "Trials of the search"])
    expect(tab.locator("#tables th")).to_have_text(["Trial", "Outcome", "Config", "Measured"] * 2)
    expect(tab.locator("#tables tbody tr")).to_have_count(sum(record.launched for record in RECORDS))
    expect(tab.locator("#submitted pre")).to_have_text(JOB)
    answer_next_question(tab, is_yes=False)
    press(tab, "Cancel this job")
    assert service.state.task(id).status == "running"
    answer_next_question(tab, is_yes=True)
    press(tab, "Cancel this job")
    expect(tab.locator("h1")).to_have_text("tiny Stopping")


def test_a_finished_job_gives_its_reports_answer_and_the_reports_links_work(tab, service):
    id = service.finished_job()
    assert max(record.speed for record in OUTCOME.trials) > OUTCOME.best.speed  # or this would show nothing
    go(tab, f"/jobs/{id}")
    expect(tab.locator("#answer h2")).to_contain_text(f"Best config: {OUTCOME.best.speed:,.0f} tokens/s")
    expect(tab.get_by_text("so far")).to_have_count(0)
    with tab.expect_download() as download:
        press(tab, "Download ds_config.json")
    assert download.value.path().read_bytes() == (service.folder / "jobs" / id / "ds_config.json").read_bytes()
    with tab.expect_popup() as popup:
        tab.get_by_role("link", name="Open the report").click()
    report = popup.value
    expect(report.locator("h1")).to_have_text(tab.locator("#answer h2").inner_text())
    report.locator("a[href$='0000/rank0.log']").click()
    expect(report.locator("body")).to_have_text("<b>the log of trial 0</b>")


def test_a_sweep_shows_which_job_is_running_and_each_job_has_an_address(tab, service):
    go(tab, f"/sweeps/{service.sweep(is_finished=False)}")
    expect(tab.locator("#tables .badge")).to_have_text(["Done", "Running"])
    expect(tab.locator("#standing")).to_contain_text("for the job très long. At most 2 h left.")
    assert_reads_well(tab)
    tab.get_by_role("link", name="très long").click()
    tab.reload()
    expect(tab.locator("h1")).to_have_text("très long Running")
    expect(tab.locator("#tables tbody tr")).to_have_count(sum(record.launched for record in RECORDS[:2]))


def test_a_slow_answer_never_appears_under_another_job(tab, service):
    slow, other = service.finished_job(), service.submit("model: tiny\nseq_len: 7\n")
    held = []
    tab.route(re.compile(f"/jobs/{slow}"), lambda route: held.append(route))
    with tab.expect_request(re.compile(f"/jobs/{slow}$")):
        go(tab, f"/jobs/{slow}")
    go(tab, f"/jobs/{other}")
    expect(tab.locator("#submitted pre")).to_contain_text("seq_len: 7")
    with tab.expect_response(re.compile(f"/jobs/{slow}$")) as late:
        for route in held:
            route.continue_()
    late.value.finished()
    expect(tab.locator("h1")).to_have_text("tiny Queued")
    assert (tab.locator("#answer").inner_text(), tab.get_by_text("Open the report").count()) == ("", 0)


def test_a_lost_connection_is_said_plainly_and_clears(tab, service):
    go(tab, "/new/job")
    expect(tab.get_by_label("model", exact=True)).to_have_value("tiny")
    service.stop()
    press(tab, "Submit the job")
    expect(tab.get_by_text("The service does not answer")).to_be_visible()
    assert_reads_well(tab)
    service.start()
    expect(tab.get_by_text("The service does not answer")).to_be_hidden()
    press(tab, "Submit the job")
    expect(tab.locator("h1")).to_have_text("tiny Queued")


def test_the_api_page_lists_every_route_and_every_key(tab, service):
    tab.get_by_role("link", name="API").click()
    paths = json.loads(service.http.get("/openapi.json").text)["paths"]
    routes = [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]
    expect(tab.locator("dt code")).to_have_text([*routes, *job_schema()["properties"]])
