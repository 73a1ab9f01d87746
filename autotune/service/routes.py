"""The HTTP API."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response

from autotune.inputs.job_schema import job_schema
from autotune.inputs.text import file_limits
from autotune.inputs.text.document import Document
from autotune.inputs.waiting import GaveUp, wait_for
from autotune.service.admission import Admission
from autotune.service.queue_runner import QueueRunner
from autotune.service.request_body import as_bad_input, read_body
from autotune.service.schedule import check_cron
from autotune.service.shares import warning_for
from autotune.service.state import Kind, State, Task
from autotune.service.views import ScheduleView, TaskView, schedule_view, task_view
from autotune.spec.units import format_size
from autotune.store.run_folder import RunFolder

Checked = TypeVar("Checked")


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
# A report holds users' text, so it gets an origin of its own.
_SANDBOX = {"Content-Security-Policy": "sandbox allow-scripts", "X-Content-Type-Options": "nosniff"}


async def _body(request: Request) -> bytes:
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        if len(received) > file_limits.MAX_BYTES:
            raise HTTPException(413, f"The request is larger than {format_size(file_limits.MAX_BYTES)}.")
    return bytes(received)


def _document(body: Annotated[bytes, Depends(_body)]) -> Document:
    return read_body(body)


Body = Annotated[Document, Depends(_document)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Offset = Annotated[int, Query(ge=0, le=1 << 40)]


def _takes(schema: dict[str, Any]) -> dict[str, Any]:
    """Gives the options of a route that reads its own body, so that the OpenAPI docs still show its schema."""
    content = {kind: {"schema": schema} for kind in ("application/json", "application/yaml")}
    return {"status_code": 201, "openapi_extra": {"requestBody": {"required": True, "content": content}}}


def make_router(state: State, runner: QueueRunner, admission: Admission) -> APIRouter:
    """Makes all routes that need the token."""
    router = APIRouter()
    sweep_body = _takes({"type": "object", "description": "The keys of a sweep file."})

    def find(kind: Kind, id: str) -> Task:
        task = state.task(id)
        if not task or task.kind != kind:
            raise HTTPException(404, f"There is no {kind} with this id. GET /{kind}s lists them.")
        return task

    def checked(check: Callable[[], Checked]) -> Checked:
        """Runs a check that reads files or asks the Hub. One that hangs must not keep the service from stopping."""
        try:
            return wait_for(as_bad_input()(check), lambda: runner.is_closing)
        except GaveUp:
            raise HTTPException(503, "The service is stopping. Submit this again once it is back.") from None

    @router.post("/jobs", **_takes(job_schema()))
    def submit_job(body: Body) -> Task:
        name, content = checked(lambda: admission.job(body.content))
        return state.submit("job", name, content)

    @router.post("/sweeps", **sweep_body)
    def submit_sweep(body: Body) -> Task:
        """The answer's `reason` warns of a sweep that has too little time for its jobs."""
        sweep, now = checked(lambda: admission.sweep(body)), time.time()
        warning = warning_for(sweep, sweep.deadline(now) - now, admission.max_job_seconds)
        task = state.submit("sweep", sweep.name, sweep.model_dump(mode="json"))
        return task.model_copy(update={"reason": warning})

    def add_routes(kind: Kind, files: dict[str, File]) -> None:
        @router.get(f"/{kind}s", name=f"list {kind}s")
        def list_tasks(limit: Limit = 100, offset: Offset = 0) -> list[Task]:
            return state.tasks(kind, limit, offset)

        @router.get(f"/{kind}s/{{id}}", name=f"watch {kind}")
        def watch(id: str) -> TaskView:
            task = find(kind, id)
            return task_view(task, runner.folder_of(task))

        @router.delete(f"/{kind}s/{{id}}", name=f"cancel {kind}")
        @router.post(f"/{kind}s/{{id}}/cancel", name=f"cancel {kind}")
        def cancel(id: str) -> Task:
            """What has been measured stays, with the best so far."""
            runner.cancel(find(kind, id).id)
            return find(kind, id)

        def add_file(route: str, file: File) -> None:
            @router.get(f"/{kind}s/{{id}}/{route}", name=f"{kind} {file.name}")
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

    @router.get("/sweeps/{id}/jobs/{name}/{file}")
    def fetch_from_a_sweeps_job(id: str, name: str, file: str) -> Response:
        """`file` is result, ds_config, trials or report."""
        task = find("sweep", id)
        if name not in state.content(id)["jobs"] or file not in _FILES:
            raise HTTPException(404, "This sweep has no such job, or a job has no such file.")
        return _send(runner.folder_of(task) / name, _FILES[file], task)

    @router.post("/schedules", **sweep_body)
    def add_schedule(body: Body) -> ScheduleView:
        """A sweep with a `cron`. Each of its runs appears under /sweeps."""
        sweep = checked(lambda: admission.sweep(body))
        check_cron(sweep, body.name)
        return schedule_view(state.add_schedule(sweep.model_dump(mode="json")))

    @router.get("/schedules")
    def list_schedules() -> list[ScheduleView]:
        return list(map(schedule_view, state.schedules()))

    @router.delete("/schedules/{id}", status_code=204)
    def delete_schedule(id: str) -> None:
        if not state.delete_schedule(id):
            raise HTTPException(404, "There is no schedule with this id. GET /schedules lists them.")

    return router


def _send(folder: Path, file: File, task: Task) -> Response:
    try:
        return Response((folder / file.name).read_bytes(), media_type=file.media_type, headers=_SANDBOX)
    except FileNotFoundError:
        raise HTTPException(409, f"There is no {file.name}: this {task.kind}'s status is {task.status}.") from None
