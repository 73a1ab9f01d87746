"""The routes of jobs and sweeps."""

import time
from pathlib import Path
from typing import Annotated, NamedTuple

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse

from autotune.inputs.job_schema import job_schema
from autotune.service.admission import Admission
from autotune.service.queue_runner import QueueRunner
from autotune.service.route_parts import SANDBOX, Body, checked, takes
from autotune.service.shares import warning_for
from autotune.service.state import Kind, State, Task
from autotune.service.submission import Submission
from autotune.service.views import TaskPage, TaskView, Views
from autotune.store.run_folder import RunFolder


class File(NamedTuple):
    """A file of a task's folder that a route sends."""

    name: str
    media_type: str


_FILES = {
    "result": File("result.json", "application/json"),
    "ds_config": File("ds_config.json", "application/json"),
    "trials": File("trials.csv", "text/csv"),
    "report": File("report.html", "text/html"),
}
_SWEEP_FILES = {
    "result": File("summary.json", "application/json"),
    "summary": File("summary.csv", "text/csv"),
    "report": _FILES["report"],
}
_RUNS_ONCE = "This sweep runs once, and its cron is not used. To repeat it, create a schedule (POST /schedules)."

Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, le=1 << 40)]


def make_task_router(state: State, runner: QueueRunner, admission: Admission, views: Views) -> APIRouter:
    """Makes the routes under /jobs, /sweeps and /tasks."""
    router = APIRouter()

    def find(kind: Kind, id: str) -> Task:
        task = state.task(id)
        if not task or task.kind != kind:
            raise HTTPException(404, f"There is no {kind} with this id. GET /{kind}s lists them.")
        return task

    @router.post("/jobs", **takes(job_schema()))
    def submit_job(body: Body) -> Task:
        """Adds a job to the end of the queue."""
        name, content = checked(lambda: admission.job(body.document.content), runner)
        return state.submit("job", name, content, Submission.of(body.document.content, body.text))

    @router.post("/sweeps", **takes({"type": "object", "description": "The keys of a sweep file."}))
    def submit_sweep(body: Body) -> Task:
        """Runs a sweep once. The answer's `reason` warns of a `cron`, and of too little time for its jobs."""
        sweep, now = checked(lambda: admission.sweep(body.document), runner), time.time()
        note = _RUNS_ONCE if sweep.cron else None
        warning = warning_for(sweep, sweep.deadline(now) - now, admission.max_job_seconds)
        submission = Submission.of(body.document.content, body.text, note)
        task = state.submit("sweep", sweep.name, sweep.model_dump(mode="json"), submission)
        return task.model_copy(update={"reason": " ".join(filter(None, (warning, note))) or None})

    @router.get("/tasks")
    def list_jobs_and_sweeps(limit: Limit = 100, offset: Offset = 0) -> TaskPage:
        """Both kinds in one list, each with its main keys and its place in the queue."""
        return views.page(limit, offset)

    def add_routes(kind: Kind, files: dict[str, File]) -> None:
        @router.get(f"/{kind}s", name=f"list {kind}s")
        def list_tasks(limit: Limit = 100, offset: Offset = 0) -> list[Task]:
            """The newest come first."""
            return state.tasks(kind, limit, offset)

        @router.get(f"/{kind}s/{{id}}", name=f"watch {kind}")
        def watch(id: str) -> TaskView:
            """Its status and its progress. It is over once `ended_at` is set."""
            return views.of_task(find(kind, id))

        @router.get(f"/{kind}s/{{id}}/submitted", name=f"submitted {kind}", response_class=PlainTextResponse)
        def show_submitted(id: str) -> PlainTextResponse:
            """Its text, as it was submitted."""
            return PlainTextResponse(state.task_text(find(kind, id)), headers=SANDBOX)

        @router.delete(f"/{kind}s/{{id}}", name=f"cancel {kind}")
        @router.post(f"/{kind}s/{{id}}/cancel", name=f"cancel {kind}")
        def cancel(id: str) -> Task:
            """What has been measured stays, with the best so far."""
            runner.cancel(find(kind, id).id)
            return find(kind, id)

        def add_file(route: str, file: File) -> None:
            about = f"Its {file.name}, or 409 while there is none."

            @router.get(f"/{kind}s/{{id}}/{route}", name=f"{kind} {file.name}", description=about)
            def fetch(id: str) -> Response:
                task = find(kind, id)
                return _send(runner.folder_of(task), file, task)

        for route, file in files.items():
            add_file(route, file)

    add_routes("job", _FILES)
    add_routes("sweep", _SWEEP_FILES)

    @router.get("/jobs/{id}/trial_folders")
    def fetch_trial_folders(id: str) -> Response:
        """Each trial's config, record and logs, as a zip file."""
        return Response(RunFolder(runner.folder_of(find("job", id))).packed_trials(), media_type="application/zip")

    @router.get("/sweeps/{id}/jobs/{name}")
    def watch_a_sweeps_job(id: str, name: str) -> TaskView:
        """One job of a sweep that has begun, with the same fields as a job of its own."""
        view = views.of_a_sweeps_job(find("sweep", id), name)
        if not view:
            raise HTTPException(404, "This sweep has no such job, or has not begun.")
        return view

    @router.get("/sweeps/{id}/jobs/{name}/{file}")
    def fetch_from_a_sweeps_job(id: str, name: str, file: str) -> Response:
        """`file` is result, ds_config, trials or report."""
        task = find("sweep", id)
        if name not in state.content(id)["jobs"] or file not in _FILES:
            raise HTTPException(404, "This sweep has no such job, or a job has no such file.")
        return _send(runner.folder_of(task) / name, _FILES[file], task)

    return router


def _send(folder: Path, file: File, task: Task) -> Response:
    try:
        return Response((folder / file.name).read_bytes(), media_type=file.media_type, headers=SANDBOX)
    except FileNotFoundError:
        raise HTTPException(409, f"There is no {file.name}: this {task.kind}'s status is {task.status}.") from None
