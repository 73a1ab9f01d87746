"""A run on a tuning service. Its result comes home to a local folder."""

import json
import math
import os
import time

import httpx

from autotune.inputs.http_client import http_client
from autotune.inputs.identity import without_secrets
from autotune.inputs.inputs import Inputs
from autotune.inputs.transport import pack_job
from autotune.inputs.waiting import GaveUp, wait_for
from autotune.report.progress import Progress
from autotune.search.budget import Budget
from autotune.search.earlier_answer import is_poorer
from autotune.spec.atomic import write_json, write_text
from autotune.spec.data import Config, Data
from autotune.spec.errors import BadInput, RunFailed
from autotune.spec.outcome import FORMAT, Outcome
from autotune.spec.stop import StopCause, StopReason
from autotune.store.migrations import migrated
from autotune.store.run_folder import RunFolder
from autotune.store.stored import read_if_stored

_POLL_SECONDS = 0.5
_PATIENCE_FOR_A_RESTART = 600.0  # seconds: enough for the service's machine to boot
_SECONDS_TO_ANSWER = 60
_SECONDS_TO_WIND_UP = 45.0  # for the service to stop a job, and for its files to come home
_SECONDS_TO_ANSWER_WHEN_LATE = 5.0  # for one request, once the command should have ended
_MAX_LINE = 160  # characters of a trial's text
_NOT_THE_JOBS_FAULT = (429, 500, 503, 507)  # a full queue, a bug, a service that is stopping, a full disk
_CANCELLED = Outcome(
    status="interrupted", **StopReason.of(StopCause.INTERRUPTED, "it was cancelled before it began").fields()
)
_FILES = {"trials": "trials.csv", "report": "report.html"}
_GO_ON = "The job stays on the service: run the same command to go on watching it."


class Receipt(Data):
    """Names a job on a service while it is being watched. It is stored as server.json."""

    format: int = FORMAT
    server: str
    id: str
    job: Config  # its identity


class RemoteRun:
    """Submits a job to a tuning service, shows its progress, and fetches its folder."""

    def __init__(self, inputs: Inputs, progress: Progress) -> None:
        self._inputs, self._progress = inputs, progress
        server = str(inputs.job.server).rstrip("/")
        self._server = server if "://" in server else f"http://{server}"
        self.folder = RunFolder(inputs.folder())
        self._identity = without_secrets(inputs.identity())
        self._receipt = self.folder.path / "server.json"
        self.budget = Budget(None, None)  # for its signal alone, since the service keeps the job's deadline
        self._seconds = inputs.job.time or math.inf
        self._ends_at = time.monotonic() + self._seconds
        self._signalled_at = math.inf
        self._has_begun = False
        self._has_ended = False

    def execute(self) -> Outcome:
        """Runs the job on the service, or goes on watching one that an earlier start submitted."""
        token = os.environ.get("AUTOTUNE_TOKEN", "").strip()
        if not token or not token.isascii():
            raise BadInput("server: needs its token. Set AUTOTUNE_TOKEN to the one that `autotune serve` has.")
        with (
            self._open_client(token) as self._client,
            self.folder.claimed(self._inputs.identity()),
            self.budget.catching_signals(),
        ):
            try:
                return self._run()
            except GaveUp:
                return self._leave()

    def _open_client(self, token: str) -> httpx.Client:
        try:
            return http_client(self._server, headers={"Authorization": f"Bearer {token}"}, timeout=_SECONDS_TO_ANSWER)
        except (httpx.InvalidURL, ValueError, ImportError) as error:
            fix = "Check the URL, and the proxy variables such as ALL_PROXY"
            raise BadInput(f"server: {self._server} cannot be called ({error}). {fix}.") from None

    def _run(self) -> Outcome:
        id = self._unfinished() or self._submit()
        self._progress.say(f"Job {id} on {self._server}")
        task = self._watch(id)
        outcome = self._bring_home(id) if task["has_report"] else _CANCELLED
        self._receipt.unlink()
        if not task["has_report"] and task["status"] == "failed":
            error = BadInput if task["is_bad_input"] else RunFailed
            raise error(f"Job {id} failed on {self._server}: {task['reason']}")
        return outcome

    def _leave(self) -> Outcome:
        """Ends the command without the job's result, because of a signal or because its time is up."""
        advice = _GO_ON if self._receipt.exists() else "The job may not have arrived: look at the service's queue."
        if not self.budget.signal:
            raise RunFailed(f"The time was up while waiting for {self._server}. {advice}")
        self._progress.say(f"{self._server} has not answered in time. {advice}")
        reason = StopReason.of(StopCause.INTERRUPTED, f"it was interrupted by {self.budget.signal.name}")
        return Outcome(status="interrupted", **reason.fields())

    def _bring_home(self, id: str) -> Outcome:
        content = self._ask_patiently("GET", f"jobs/{id}/result").json()
        outcome = Outcome(**migrated(Outcome, content))  # the service may be of an earlier release
        earlier = self.folder.sound_outcome()
        if earlier and self.folder.has_trials() and is_poorer(outcome, earlier):
            self._progress.say(f"Job {id} found less, so the folder keeps its answer. It ended: {outcome.reason}")
            return earlier
        self.folder.take_trials(self._ask_patiently("GET", f"jobs/{id}/trial_folders").content)
        if outcome.setup:  # so that resuming here is refused, unless this is the same kind of machine
            self.folder.save_setup(outcome.setup)
        for route, name in _FILES.items():
            write_text(self.folder.path / name, self._ask_patiently("GET", f"jobs/{id}/{route}").text)
        self.folder.save_outcome(outcome)
        return outcome

    def _unfinished(self) -> str | None:
        """Gives the job of an earlier start that lost its connection, or was killed."""
        stored = read_if_stored(self._receipt, Receipt)
        if not stored or stored.server != self._server or without_secrets(stored.job) != self._identity:
            return None
        try:
            self._ask("GET", f"jobs/{stored.id}")
        except (BadInput, httpx.HTTPStatusError, httpx.InvalidURL):  # the service no longer has it
            return None
        except httpx.HTTPError:  # the service may be restarting, and watching is patient with that
            pass
        return stored.id

    def _submit(self) -> str:
        job = json.dumps(pack_job(self._inputs))
        try:
            id = str(self._ask("POST", "jobs", job).json()["id"])
        except BadInput:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, KeyError, TypeError, ValueError) as error:
            raise BadInput(f"server: no tuning service answers at {self._server} ({error}). Check the URL.") from None
        write_json(self._receipt, Receipt(server=self._server, id=id, job=self._identity))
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
            self._has_begun = task["status"] != "queued"
            if not self._has_begun:  # a job's time counts from its turn
                self._ends_at = time.monotonic() + self._seconds
            if task["ended_at"]:
                self._has_ended = True
                return task
            if self._is_overdue():
                raise GaveUp
            time.sleep(_POLL_SECONDS)

    def _ask_patiently(self, method: str, route: str) -> httpx.Response:
        until = time.monotonic() + _PATIENCE_FOR_A_RESTART
        while True:
            try:
                return self._ask(method, route)
            except httpx.HTTPError as error:
                if self.budget.signal or self._is_overdue():
                    raise GaveUp from None
                if time.monotonic() > until:
                    raise RunFailed(f"{self._server} no longer answers ({error}). {_GO_ON}") from None
                time.sleep(_POLL_SECONDS)

    def _should_have_ended_at(self) -> float:
        """Gives the moment of the first signal, or else the end of the command's time."""
        if self.budget.signal:
            self._signalled_at = min(self._signalled_at, time.monotonic())
        return min(self._signalled_at, self._ends_at)

    def _is_overdue(self) -> bool:
        """Tells whether to stop waiting. A job that is ending is given the time to do so."""
        is_ending = self._has_begun or self.budget.signal
        allowance = _SECONDS_TO_WIND_UP if is_ending else _SECONDS_TO_ANSWER_WHEN_LATE
        return time.monotonic() > self._should_have_ended_at() + allowance

    def _ask(self, method: str, route: str, body: str | None = None) -> httpx.Response:
        asked_at = time.monotonic()

        def must_give_up() -> bool:
            late_since = max(asked_at, self._should_have_ended_at())
            is_download = self._has_ended and not self.budget.signal
            allowance = _SECONDS_TO_WIND_UP if is_download else _SECONDS_TO_ANSWER_WHEN_LATE
            return time.monotonic() > late_since + allowance

        headers = {"Content-Type": "application/json"} if body else {}
        url = f"{self._server}/{route}"
        answer = wait_for(lambda: self._client.request(method, url, content=body, headers=headers), must_give_up)
        is_ours = answer.headers.get("content-type") == "application/json"
        if is_ours and answer.is_error:
            error = RunFailed if answer.status_code in _NOT_THE_JOBS_FAULT else BadInput
            raise error(f"server: {answer.json().get('detail')}")
        return answer.raise_for_status()
