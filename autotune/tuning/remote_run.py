"""A run on a tuning service. Its result comes home to a local folder."""

import contextlib
import os
import time
from typing import Any

import httpx

from autotune.inputs.inputs import Inputs
from autotune.inputs.transport import pack_job
from autotune.report.progress import Progress
from autotune.search.budget import Budget
from autotune.spec.atomic import write_json, write_text
from autotune.spec.data import Config
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.outcome import FORMAT, Outcome
from autotune.spec.stop import StopCause, StopReason
from autotune.store.migrations import migrated
from autotune.store.run_folder import RunFolder
from autotune.store.stored import read_stored_json

_POLL_SECONDS = 0.5
_PATIENCE_FOR_A_RESTART = 600.0  # seconds: enough for the service's machine to boot
_SECONDS_TO_ANSWER = 60
_MAX_LINE = 160  # characters of a trial's text
_QUEUE_OR_DISK_IS_FULL = (429, 507)
_CANCELLED = Outcome(
    status="interrupted", **StopReason.of(StopCause.INTERRUPTED, "it was cancelled before it began").fields()
)
_FILES = {"trials": "trials.csv", "report": "report.html"}


class RemoteRun:
    """Submits a job to a tuning service, shows its progress, and fetches its folder."""

    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        self._inputs, self._progress = inputs, progress
        server = str(inputs.job.server).rstrip("/")
        self._server = server if "://" in server else f"http://{server}"
        self.folder = RunFolder(inputs.folder())
        self._receipt = self.folder.path / "server.json"  # names the job while it is being watched
        self.budget = Budget(None, None)  # the service keeps the deadline, from when the job's turn comes

    def execute(self) -> Outcome:
        """Runs the job on the service, or goes on watching one that an earlier start submitted."""
        token = os.environ.get("AUTOTUNE_TOKEN", "").strip()
        if not token or not token.isascii():
            raise BadInput("server: needs its token. Set AUTOTUNE_TOKEN to the one that `autotune serve` has.")
        with (
            httpx.Client(headers={"Authorization": f"Bearer {token}"}, timeout=_SECONDS_TO_ANSWER) as self._client,
            self.folder.claimed(self._inputs.identity()),
            self.budget.catching_signals(),
        ):
            id = self._unfinished() or self._submit()
            self._progress.say(f"Job {id} on {self._server}")
            task = self._watch(id)
            outcome = self._bring_home(id) if task["has_report"] else _CANCELLED
            self._receipt.unlink()
            if not task["has_report"] and task["status"] == "failed":
                error = BadInput if task["is_bad_input"] else RunFailed
                raise error(f"Job {id} failed on {self._server}: {task['reason']}")
            return outcome

    def _bring_home(self, id: str) -> Outcome:
        content = self._ask_patiently("GET", f"jobs/{id}/result").json()
        outcome = Outcome(**migrated(Outcome, content))  # the service may be of an earlier release
        self.folder.take_trials(self._ask_patiently("GET", f"jobs/{id}/trial_folders").content)
        if outcome.setup:  # so that resuming here is refused, unless this is the same kind of machine
            self.folder.save_setup(outcome.setup)
        for route, name in _FILES.items():
            write_text(self.folder.path / name, self._ask_patiently("GET", f"jobs/{id}/{route}").text)
        self.folder.save_outcome(outcome)
        return outcome

    def _unfinished(self) -> str | None:
        """Gives the job of an earlier start that lost its connection, or was killed."""
        if not self._receipt.exists():
            return None
        stored = read_stored_json(self._receipt)
        if stored["server"] != self._server or stored["job"] != self._inputs.identity():
            return None
        with contextlib.suppress(BadInput, httpx.HTTPError):  # the service no longer has it
            return str(self._ask("GET", f"jobs/{stored['id']}").json()["id"])
        return None

    def _submit(self) -> str:
        try:
            id = str(self._ask("POST", "jobs", json=pack_job(self._inputs)).json()["id"])
        except (httpx.HTTPError, httpx.InvalidURL, KeyError) as error:
            raise BadInput(f"server: no tuning service answers at {self._server} ({error}). Check the URL.") from None
        stored = {"format": FORMAT, "server": self._server, "id": id, "job": self._inputs.identity()}
        write_json(self._receipt, stored)
        return id

    def _watch(self, id: str) -> Config:
        shown: set[int] = set()
        while True:
            if self.budget.signal:
                self._ask_patiently("POST", f"jobs/{id}/cancel")
            task: Config = self._ask_patiently("GET", f"jobs/{id}").json()
            for trial in task["latest"]:
                if trial["number"] not in shown:
                    shown.add(trial["number"])
                    self._progress.say(f"{trial['number']:>4} {trial['status']:<8} {trial['text'][:_MAX_LINE]}")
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
            error = RunFailed if answer.status_code in _QUEUE_OR_DISK_IS_FULL else BadInput
            raise error(f"server: {answer.json().get('detail')}")
        return answer.raise_for_status()
