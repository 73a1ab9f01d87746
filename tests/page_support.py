"""A real app on a port of its own, whose queue stands still, so that a test can put it into any state."""

import json
import socket
import threading
import time
import types

import httpx
import uvicorn
import yaml
from support import RECORDED, SHALLOW, wait_until

from autotune.report.page.run import save_run_reports
from autotune.report.page.sweep import save_sweep_reports
from autotune.service.admission import Admission
from autotune.service.job_process import Ended
from autotune.service.job_summary import summarise
from autotune.service.queue_runner import QueueRunner, Running
from autotune.service.server import make_app
from autotune.service.state import State
from autotune.spec.sweep_summary import JobSummary, SweepSummary
from autotune.store.run_folder import RunFolder
from autotune.store.sweep_folder import SweepFolder

TOKEN = "right"
JOB = "# for Tuesday\nmodel: tiny\nseq_len: 128\nglobal_batch: 16\n"
SWEEP = (
    "name: lengths\ntime: 2h\nmodel: tiny\njobs:\n  - {name: short, seq_len: 64}\n  - {name: très long, seq_len: 256}\n"
)
SCHEDULE = 'name: nightly\ncron: "0 22 * * *"\nuntil: "07:00"\ntimezone: UTC\njobs: [{name: main, model: tiny}]\n'
OUTCOME = RunFolder(RECORDED).outcome()
RECORDS = sorted([*OUTCOME.trials, *OUTCOME.confirmation], key=lambda record: record.number)
DAY = 24 * 3600
# Gives the words that lie on two lines although they would fit on one.
BROKEN_WORDS = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), broken = [];
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/[A-Za-z]{2,20}/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""


def assert_reads_well(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate(BROKEN_WORDS) == []


class StillService:
    """Its working directory must be `folder / "files"`, as that of any service is."""

    def __init__(self, folder):
        self.folder, self.port = folder, 0
        (folder / "files/tiny").mkdir(parents=True)
        (folder / "files/tiny/config.json").write_text(json.dumps(SHALLOW))
        self.state = State(folder / "service.db")
        self.runner = QueueRunner(self.state, folder, {})
        self.app = make_app(self.state, self.runner, Admission(), TOKEN)
        self.start()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)

    def start(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self._server = uvicorn.Server(uvicorn.Config(self.app, log_config=None))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started)

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def submit(self, text=JOB, route="jobs"):
        return self.http.post(route, content=text).raise_for_status().json()["id"]

    def count(self, route):
        return len(self.http.get(route).json())

    def running_job(self, records=RECORDS, **progress):
        id = self.submit()
        self.state.take()
        folder = self.folder / "jobs" / id
        write_trials(folder, records)
        (folder / "progress.json").write_text(json.dumps(progress))
        return id

    def finished_job(self):
        id = self.running_job()
        write_answer(self.folder / "jobs" / id)
        self.state.end(id, "ok", OUTCOME.reason, False)
        return id

    def sweep(self, is_finished):
        """Its first job has its answer. Unless it is finished, its second is running."""
        id = self.submit(SWEEP, "sweeps")
        self.state.take()
        folder = self.folder / "sweeps" / id
        short, long = yaml.safe_load(SWEEP)["jobs"]
        jobs = [answered(short["name"]), answered(long["name"]) if is_finished else JobSummary(name=long["name"])]
        for job in jobs:
            write_trials(folder / job.name, RECORDS if job.has_answer else RECORDS[:2])
            if job.has_answer:
                write_answer(folder / job.name)
        summary = SweepSummary(
            name="lengths", status="running", started_at=time.time(), deadline=time.time() + 7200, jobs=jobs
        )
        if is_finished:
            summary = summary.model_copy(update={"status": "ok"})
            save_sweep_reports(folder, summary)
            self.state.end(id, "ok", None, False)
        else:
            self.runner._current = Running(id, threading.Event(), types.SimpleNamespace(running_job=long["name"]))
        SweepFolder(folder).save(summary)
        return id

    def schedule_with_nights(self, nights):
        """Each night is a speed, or None for a failure, and a version of DeepSpeed."""
        id = self.submit(SCHEDULE, "schedules")
        folder = SweepFolder(self.folder / "schedules" / id)
        folder.path.mkdir(parents=True)
        for number, (speed, version) in enumerate(nights):
            start = time.time() - (len(nights) - number) * DAY
            (schedule,) = [each for each in self.state.schedules() if each.id == id]
            self.state.advance(schedule, schedule.handled, None, start + 3600)
            task = self.state.take()
            self.state._change("UPDATE tasks SET started_at = ? WHERE id = ?", start, task.id)
            self.state.end(task.id, "ok" if speed else "failed", None, False)
            if folder.summary():
                folder.archive(folder.summary())
            versions = {"deepspeed": version, "torch": "2.13.0"}
            job = JobSummary(name="main", status="ok" if speed else "failed", tokens_per_s=speed, versions=versions)
            folder.save(SweepSummary(name="nightly", status="ok", started_at=start, deadline=start + 3600, jobs=[job]))
        return id


def answered(name):
    return summarise(JobSummary(name=name), Ended(OUTCOME), None)


def write_trials(folder, records):
    folder.mkdir(parents=True, exist_ok=True)
    for record in records:
        trial = RunFolder(folder).trial_folder(record.number)
        trial.mkdir(parents=True)
        (trial / "record.json").write_text(record.model_dump_json())
        for rank in (0, 1):
            (trial / f"rank{rank}.log").write_text(f"<b>the log of trial {record.number}</b>")


def write_answer(folder):
    RunFolder(folder).save_outcome(OUTCOME)
    save_run_reports(folder, OUTCOME)
