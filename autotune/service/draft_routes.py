"""The routes for a job that is still being written: its form, its mistakes, and its estimate."""

from fastapi import APIRouter, HTTPException

from autotune.inputs.job_schema import job_schema
from autotune.service.admission import Admission
from autotune.service.estimates import Estimates, EstimateView
from autotune.service.job_form import JobForm, job_form
from autotune.service.mistakes import DraftKind, Mistake, as_mistake, draft_kind, find_mistakes
from autotune.service.queue_runner import QueueRunner
from autotune.service.request_body import read_body
from autotune.service.route_parts import Body, RawBody, checked, takes
from autotune.service.submission import value_as_text
from autotune.spec.data import Data
from autotune.spec.errors import BadInput, plain_word

_ANY_TEXT = {"type": "object", "description": "The keys of a job file or of a sweep file."}


class Draft(Data):
    """A text as the form shows it."""

    kind: DraftKind
    values: dict[str, str]  # by each key at its top level


def make_draft_router(runner: QueueRunner, admission: Admission) -> APIRouter:
    """Makes the routes that queue nothing."""
    router = APIRouter()
    estimates = Estimates(runner.folder, admission.own_keys)

    @router.get("/form")
    def describe_form() -> JobForm:
        """The keys that a job may have here, and the models in the service's files folder."""
        return job_form(admission)

    @router.post("/drafts/values", **takes(_ANY_TEXT, status=200))
    def read_draft(body: Body) -> Draft:
        """Reads a text without checking it, and tells whether it is a job, a sweep or a schedule."""
        content = body.document.content
        values = {plain_word(key): value_as_text(value) for key, value in content.items() if value is not None}
        return Draft(kind=draft_kind(content), values=values)

    @router.post("/drafts/mistakes", **takes(_ANY_TEXT, status=200))
    def list_mistakes(body: RawBody, kind: DraftKind | None = None) -> list[Mistake]:
        """All that is wrong with a text, each with its line. Without `kind`, its keys say what it is."""
        try:
            document = read_body(body).document
        except BadInput as error:
            return [as_mistake(error)]
        return checked(lambda: find_mistakes(admission, document, kind or draft_kind(document.content)), runner)

    @router.post("/estimates", **takes(job_schema()))
    def submit_estimate(body: Body) -> EstimateView:
        """Asks whether a job's config fits. It does not wait for the queue."""
        _, content = checked(lambda: admission.job(body.document.content, has_trials=False), runner)
        return estimates.submit(content)

    @router.get("/estimates/{id}")
    def watch_estimate(id: str) -> EstimateView:
        """An estimate's status, and at its end its answer or its reason."""
        found = estimates.find(id)
        if not found:
            raise HTTPException(404, "There is no estimate with this id. A restart forgets them, so ask again.")
        return found

    return router
