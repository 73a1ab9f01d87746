"""The routes of schedules."""

from fastapi import APIRouter, HTTPException
from fastapi.responses import PlainTextResponse

from autotune.service.admission import Admission
from autotune.service.queue_runner import QueueRunner
from autotune.service.route_parts import SANDBOX, Body, checked, takes
from autotune.service.schedule import check_cron
from autotune.service.schedule_views import MAX_RUNS, ScheduleDetail, ScheduleView, schedule_detail, schedule_view
from autotune.service.state import State, StoredSchedule
from autotune.service.submission import Submission


def make_schedule_router(state: State, runner: QueueRunner, admission: Admission) -> APIRouter:
    """Makes the routes under /schedules."""
    router = APIRouter()

    def find(id: str) -> StoredSchedule:
        for schedule in state.schedules():
            if schedule.id == id:
                return schedule
        raise HTTPException(404, "There is no schedule with this id. GET /schedules lists them.")

    @router.post("/schedules", **takes({"type": "object", "description": "The keys of a sweep file."}))
    def add_schedule(body: Body) -> ScheduleView:
        """A sweep with a `cron`. Each of its runs appears under /sweeps."""
        sweep = checked(lambda: admission.sweep(body.document), runner)
        check_cron(sweep, body.document.name)
        submission = Submission.of(body.document.content, body.text)
        return schedule_view(state.add_schedule(sweep.model_dump(mode="json"), submission))

    @router.get("/schedules")
    def list_schedules() -> list[ScheduleView]:
        """All schedules, each with its next start."""
        return list(map(schedule_view, state.schedules()))

    @router.get("/schedules/{id}")
    def show_schedule(id: str) -> ScheduleDetail:
        """Each job's speed over the schedule's latest runs, with drops and the versions that changed."""
        return schedule_detail(find(id), state.ended_runs(id, MAX_RUNS), runner.folder_of_schedule(id))

    @router.get("/schedules/{id}/submitted", response_class=PlainTextResponse)
    def show_submitted_schedule(id: str) -> PlainTextResponse:
        """Its text, as it was submitted."""
        return PlainTextResponse(state.schedule_text(find(id)), headers=SANDBOX)

    @router.delete("/schedules/{id}", status_code=204)
    def delete_schedule(id: str) -> None:
        """Its runs stay, and one that has begun goes on."""
        state.delete_schedule(find(id).id)

    return router
