"""A run on a tuning service. Its result comes home to a local folder."""

import contextlib
import os
import time
from typing import Any

import httpx

from autotune.report.progress import Progress
from autotune.search.budget import Budget
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.inputs import Inputs
from autotune.spec.outcome import FORMAT, Outcome
from autotune.spec.transport import pack_job
from autotune.store.atomic import write_json, write_text
from autotune.store.run_folder import RunFolder
from autotune.store.stored import read_stored_json

_POLL_SECONDS = 0.5
_PATIENCE_FOR_A_RESTART = 600.0
_FILES = {"trials": "trials.csv", "report": "report.html"}


class RemoteRun:
    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        self._inputs, self._progress = inputs, progress
        server = str(inputs.job.server).rstrip("/")
        self._server = server if "://" in server else f"http://{server}"
        self.folder = RunFolder(inputs.folder())
        self.budget = Budget(None, None)  # the service keeps the deadline, from when the job's turn comes

    def execute(self) -> Outcome:
        token = os.environ.get("AUTOTUNE_TOKEN", "").strip()
        if not token or not token.isascii():
            raise BadInput("server: needs its token. Set AUTOTUNE_TOKEN to the one that `autotune serve` has.")
        with (
            httpx.Client(headers={"Authorization": f"Bearer {token}"}, timeout=60) as self._client,
            self.folder.claimed(self._inputs.identity()),
            self.budget.catching_signals(),
        ):
            id = self._unfinished() or self._submit()
            self._progress.say(f"Job {id} on {self._server}")
            task = self._watch(id)
            if not task["has_report"] and task["status"] == "failed":
                (self.folder.path / "server.json").unlink()
                error = BadInput if task["is_bad_input"] else RunFailed
                raise error(f"Job {id} failed on {self._server}: {task['reason']}")
            outcome = Outcome(status="interrupted", reason="it was cancelled before it began")
            if task["has_report"]:
                outcome = self._bring_home(id)
            (self.folder.path / "server.json").unlink()
            return outcome

    def _bring_home(self, id: str) -> Outcome:
        outcome = Outcome(**self._ask_patiently("GET", f"jobs/{id}/result").json())
        self.folder.take_trials(self._ask_patiently("GET", f"jobs/{id}/trial_folders").content)
        if outcome.setup:  # so that resuming here is refused, unless this is the same kind of machine
            self.folder.save_setup(outcome.setup)
        for route, name in _FILES.items():
            write_text(self.folder.path / name, self._ask_patiently("GET", f"jobs/{id}/{route}").text)
        self.folder.save_outcome(outcome)
        return outcome

    def _unfinished(self) -> str | None:
        """The job of an earlier start that lost its connection, or was killed."""
        if (path := self.folder.path / "server.json").exists():
            stored = read_stored_json(path)
            with contextlib.suppress(BadInput, httpx.HTTPError):
                if (stored["server"], stored["job"]) == (self._server, self._inputs.identity()):
                    return str(self._ask("GET", f"jobs/{stored['id']}").json()["id"])
        return None

    def _submit(self) -> str:
        try:
            id = str(self._ask("POST", "jobs", json=pack_job(self._inputs)).json()["id"])
        except (httpx.HTTPError, httpx.InvalidURL, KeyError) as error:
            raise BadInput(f"server: no tuning service answers at {self._server} ({error}). Check the URL.") from None
        stored = {"format": FORMAT, "server": self._server, "id": id, "job": self._inputs.identity()}
        write_json(self.folder.path / "server.json", stored)
        return id

    def _watch(self, id: str) -> Config:
        shown: set[int] = set()
        while True:
            if self.budget.signal:
                self._ask_patiently("POST", f"jobs/{id}/cancel")
            task: Config = self._ask_patiently("GET", f"jobs/{id}").json()
            for trial in (trial for trial in task["latest"] if trial["number"] not in shown):
                shown.add(trial["number"])
                self._progress.say(f"{trial['number']:>4} {trial['status']:<8} {trial['text'][:160]}")
            if task["ended_at"]:
                return task
            time.sleep(_POLL_SECONDS)

    def _ask_patiently(self, method: str, route: str) -> httpx.Response:
        until = time.monotonic() + _PATIENCE_FOR_A_RESTART
        while True:
            try:
                return self._ask(method, route)
            except httpx.HTTPError as error:
                if self.budget.signal or time.monotonic() > until:
                    raise RunFailed(
                        f"{self._server} no longer answers ({error}). The job stays in its queue: "
                        "run the same command to go on watching it."
                    ) from None
                time.sleep(_POLL_SECONDS)

    def _ask(self, method: str, route: str, **options: Any) -> httpx.Response:
        answer = self._client.request(method, f"{self._server}/{route}", **options)
        is_ours = answer.headers.get("content-type") == "application/json"
        if is_ours and answer.is_error:
            error = RunFailed if answer.status_code in (429, 507) else BadInput
            raise error(f"server: {answer.json().get('detail')}")
        return answer.raise_for_status()
